//! Scratch memory. `tiling` reserves regions, and the kernel takes the same regions in the same
//! order, so one routine yields both the size and the offsets.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use opwright_simd::CACHE_LINE;

use crate::error::Result;
use crate::memory::Buffer;
use crate::plan::Plan;

/// A workspace of up to this size is kept for good.
const ALWAYS_KEPT: usize = 16 << 20;
/// A larger one is kept for this many calls that do not need it. A layer of a model makes about a dozen.
const GRACE_CALLS: usize = 64;

/// Scratch memory that a caller keeps between calls, so that a steady loop allocates none.
///
/// Up to 16 MiB are kept for good. A call that takes more frees it as it returns, unless one of the 64 calls before
/// it took more too. It is then freed once 64 calls in a row have needed no more than 16 MiB, or a quarter of it.
#[derive(Default)]
pub struct Workspace {
    buffer: Option<Buffer>,
    /// What is left of [`GRACE_CALLS`] since the last call that needed a large buffer.
    grace: usize,
}

impl Workspace {
    /// A workspace that has allocated nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes that it holds now.
    pub fn capacity(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| buffer.bytes().len())
    }

    /// Enough bytes to run `plan`. Unlike [`Plan::run_in`], it frees nothing afterwards.
    pub fn fit(&mut self, plan: &Plan) -> Result<&mut [u8]> {
        self.reserve(plan.workspace_size()).map_err(|error| plan.cannot_prepare(error))
    }

    /// At least `size` bytes, such as a [`Program`](crate::Program) needs. It frees nothing afterwards.
    pub fn reserve(&mut self, size: usize) -> Result<&mut [u8]> {
        if self.capacity() < size {
            self.buffer = None;
            self.buffer = Some(Buffer::zeroed(size, "workspace")?);
        }
        Ok(self.buffer.as_mut().map_or(&mut [], Buffer::bytes_mut))
    }

    /// Ends a call that has used `size` bytes.
    #[doc(hidden)]
    pub fn release_after(&mut self, size: usize) {
        let is_in_a_loop = self.grace > 0;
        let is_needed = size > ALWAYS_KEPT.max(self.capacity() / 4);
        self.grace = if is_needed { GRACE_CALLS } else { self.grace.saturating_sub(1) };
        if self.capacity() > ALWAYS_KEPT && !(is_in_a_loop && self.grace > 0) {
            self.buffer = None;
        }
    }
}

/// Hands out regions, each on a cache line. Sizes saturate, and a plan refuses a saturated total.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkspaceLayout {
    size: usize,
}

/// The place of `len` elements in a workspace.
#[derive(Clone, Copy, Debug)]
pub struct Region<T> {
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Region<T> {
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.len * size_of::<T>()
    }
}

/// The place of one scratch slot for each worker.
#[derive(Clone, Copy, Debug)]
pub struct SlotsRegion {
    all: Region<u8>,
    size: usize,
}

impl WorkspaceLayout {
    /// Reserves an array with these extents.
    pub fn reserve<T>(&mut self, extents: &[usize]) -> Region<T> {
        let len = extents.iter().fold(1, |len: usize, &extent| len.saturating_mul(extent));
        let region = Region { offset: self.size, len, element: PhantomData };
        let bytes = len.saturating_mul(size_of::<T>()).checked_next_multiple_of(CACHE_LINE);
        self.size = self.size.saturating_add(bytes.unwrap_or(usize::MAX));
        region
    }

    /// Reserves a slot for each of `workers`, laid out as `slot`.
    pub fn reserve_slots(&mut self, workers: usize, slot: Self) -> SlotsRegion {
        SlotsRegion { all: self.reserve(&[workers, slot.size]), size: slot.size }
    }

    /// The bytes reserved so far.
    pub fn size(self) -> usize {
        self.size
    }

    /// Room for either layout, for phases that take turns with one slot.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self { size: self.size.max(other.size) }
    }
}

/// A workspace, or one slot of it, while a kernel runs. Its contents start out arbitrary.
pub struct Arena<'a> {
    rest: &'a mut [u8],
    taken: usize,
}

impl<'a> Arena<'a> {
    /// Starts at the first cache line of `bytes`.
    pub fn new(bytes: &'a mut [u8]) -> Self {
        let skip = bytes.as_ptr().align_offset(CACHE_LINE).min(bytes.len());
        Self { rest: &mut bytes[skip..], taken: 0 }
    }

    /// Takes a region. Panics if one that was reserved after it has been taken already.
    pub fn take<T: Pod>(&mut self, region: Region<T>) -> &'a mut [T] {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        if region.len == 0 {
            // SAFETY: an empty slice needs only alignment. It gets that of every region, as kernels cast bytes to wider types.
            return unsafe {
                std::slice::from_raw_parts_mut(std::ptr::without_provenance_mut(CACHE_LINE), 0)
            };
        }
        let skip = region.offset.checked_sub(self.taken).expect("regions are taken in order");
        let (bytes, rest) = std::mem::take(&mut self.rest)[skip..].split_at_mut(region.len * size_of::<T>());
        *self = Self { rest, taken: region.offset + bytes.len() };
        bytemuck::cast_slice_mut(bytes)
    }

    /// Takes the workers' slots, for [`Context::for_each_with`](crate::Context::for_each_with).
    pub fn take_slots(&mut self, region: SlotsRegion) -> Slots<'a> {
        Slots { bytes: self.take(region.all), size: region.size }
    }

    /// Borrows what has not been taken, so that the same regions can be taken again later.
    pub fn reborrow(&mut self) -> Arena<'_> {
        Arena { rest: self.rest, taken: self.taken }
    }
}

/// One scratch slot for each worker of a phase.
#[derive(Default)]
pub struct Slots<'a> {
    pub(crate) bytes: &'a mut [u8],
    pub(crate) size: usize,
}
