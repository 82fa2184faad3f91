//! Tensors in awkward places, surrounded by guard bytes.

use std::cell::UnsafeCell;

use opwright_core::{DType, Layout, Result, View, ViewMut};

/// Bytes before and after each tensor: more than a vector, so a stray one lands inside.
pub(super) const GUARD: usize = 128;
/// Fills whatever is not an input. It is NaN in every floating type, and -1 as an index.
pub(super) const POISON: u8 = 0xff;

/// Where a tensor's elements lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// Row-major, on a cache line.
    Dense,
    /// Row-major, at an odd address.
    Unaligned,
    /// With a gap after every row and plane, at an odd address.
    Padded,
    /// With the last two axes exchanged, so that rows are not dense.
    Transposed,
    /// With every axis running backwards over every other element.
    Reversed,
}

impl Placement {
    pub(super) const ALL: [Self; 4] = [Self::Dense, Self::Padded, Self::Transposed, Self::Reversed];

    /// The nearest placement that leaves no gaps, which packed weights need.
    pub(super) fn contiguous(self) -> Self {
        if self == Self::Dense { self } else { Self::Unaligned }
    }

    fn layout(self, like: &Layout) -> Result<Layout> {
        let mut fastest_first: Vec<usize> = (0..like.rank()).rev().collect();
        if self == Self::Transposed && like.rank() >= 2 {
            fastest_first.swap(0, 1);
        }
        let (mut strides, mut stride) = (vec![0; like.rank()], if self == Self::Reversed { -2 } else { 1 });
        for axis in fastest_first {
            strides[axis] = stride;
            stride = stride * like.shape()[axis] as isize + if self == Self::Padded { 3 } else { 0 };
        }
        Layout::strided(like.dtype(), like.shape(), &strides)
    }
}

/// How far an odd address is from a cache line.
#[derive(Clone, Copy)]
pub(super) enum Skew {
    Byte,
    /// A GPU takes nothing less.
    Element,
}

impl Skew {
    fn bytes(self, of: &Layout) -> usize {
        if matches!(self, Self::Byte) { 1 } else { of.dtype().size() }
    }
}

/// A tensor inside a poisoned buffer. Views of it may alias, as those of a C caller do.
pub(super) struct Placed {
    memory: Box<[UnsafeCell<u8>]>,
    /// The offset of the lowest element.
    start: usize,
    layout: Layout,
}

impl Placed {
    pub(super) fn new(like: &Layout, placement: Placement, skew: Skew) -> Result<Self> {
        let layout = placement.layout(like)?;
        let memory: Box<[_]> =
            (0..layout.reach().len() + 3 * GUARD).map(|_| UnsafeCell::new(POISON)).collect();
        let odd = matches!(placement, Placement::Unaligned | Placement::Padded);
        let start = GUARD + memory.as_ptr().align_offset(GUARD) + usize::from(odd) * skew.bytes(like);
        Ok(Self { memory, start, layout })
    }

    pub(super) fn copy_of(view: View, placement: Placement, skew: Skew) -> Result<Self> {
        let placed = Self::new(&view, placement, skew)?;
        // SAFETY: there is no other view yet.
        unsafe { placed.alias() }.copy_from(view)?;
        Ok(placed)
    }

    pub(super) fn bytes(len: usize) -> Result<Self> {
        Self::new(&Layout::new(DType::U8, &[len])?, Placement::Unaligned, Skew::Byte)
    }

    fn origin(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.memory.as_ptr())
            .wrapping_add(self.start + self.layout.reach().start.unsigned_abs())
    }

    pub(super) fn view(&self) -> View<'_> {
        // SAFETY: the layout lies within the buffer, which is written only through `alias`.
        unsafe { View::from_raw(self.origin(), self.layout) }
    }

    /// # Safety
    /// While the view lives, other views may be used only as arguments of the call that takes it.
    pub(super) unsafe fn alias(&self) -> ViewMut<'_> {
        // SAFETY: the layout lies within the buffer, whose cells may be written; the caller answers for aliases.
        unsafe { ViewMut::from_raw(self.origin(), self.layout) }.expect("placements keep elements apart")
    }

    pub(super) fn as_bytes(&mut self) -> &mut [u8] {
        // SAFETY: the layout's reach lies within the buffer, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.origin(), self.layout.reach().len()) }
    }

    /// The buffer from its first cache line on, guards and all.
    pub(super) fn buffer(&self) -> *mut [u8] {
        let skip = self.memory.as_ptr().align_offset(GUARD);
        std::ptr::slice_from_raw_parts_mut(
            UnsafeCell::raw_get(&raw const self.memory[skip]),
            self.memory.len() - skip,
        )
    }

    /// Whether everything but the tensor's own elements is still poison.
    pub(super) fn guards_are_intact(&self) -> bool {
        // SAFETY: no call is running, so nothing writes the cells.
        let mut bytes: Vec<u8> = self.memory.iter().map(|cell| unsafe { *cell.get() }).collect();
        if self.layout.is_dense() {
            return bytes[..self.start]
                .iter()
                .chain(&bytes[self.start + self.layout.bytes()..])
                .all(|&byte| byte == POISON);
        }
        let poison = [POISON; 8];
        let erased = Layout::new(self.layout.dtype(), &[])
            .and_then(|scalar| View::from_bytes(&poison, scalar)?.broadcast_to(self.layout.shape()))
            .and_then(|poison| ViewMut::from_bytes(&mut bytes[self.start..], self.layout)?.copy_from(poison));
        erased.is_ok() && bytes.iter().all(|&byte| byte == POISON)
    }
}
