//! What the host side of a GPU kernel is handed.

use std::ptr::{from_ref, slice_from_raw_parts};
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Grid, Kernel, Queue, Report, Rows};
use crate::definition::Definition;
use crate::dtype::{DType, Device};
use crate::ensure;
use crate::error::Result;
use crate::layout::Layout;
use crate::view::{View, ViewMut};
use crate::workspace::Region;

/// The queue and the workspace of one call. Only a plan makes one, and the caller of that plan has
/// promised that the call's memory outlives the work.
#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub(crate) queue: &'a dyn Queue,
    pub(crate) definition: &'static Definition,
    pub(crate) workspace: *mut u8,
    pub(crate) report_address: u64,
}

impl<'a> Launcher<'a> {
    /// The stream.
    pub fn queue(&self) -> &'a dyn Queue {
        self.queue
    }

    /// Launches the variant of `kernel` for `dtype`, unless the grid is empty.
    ///
    /// # Safety
    /// `params` must be the kernel's own type. With this grid, it must lead the kernel to read only the
    /// call's memory, and to write only its outputs, updated arguments and workspace.
    pub unsafe fn launch<P>(&self, kernel: &Kernel, dtype: DType, grid: Grid, params: &P) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        let fits = i32::try_from(grid.blocks).is_ok();
        ensure!(fits, Unsupported, "arguments", "work for fewer than 2^31 blocks", grid.blocks);
        let bytes = slice_from_raw_parts(from_ref(params).cast(), size_of::<P>());
        // SAFETY: the caller's promise, and that of the plan's caller.
        unsafe { self.queue.launch(kernel, dtype as u32, grid, bytes) }
    }

    /// A tensor in the workspace. Panics unless `layout` fits the region.
    pub fn tensor<T>(&self, region: Region<T>, layout: Layout) -> ViewMut<'a> {
        let (bytes, layout) = (region.bytes(), layout.dense().on(self.queue.gpu().device));
        assert!(layout.bytes() <= bytes.len());
        // SAFETY: the plan has checked the workspace's size. Only kernels, one after another, touch it.
        unsafe { ViewMut::from_raw(self.workspace.wrapping_add(bytes.start), layout) }
            .expect("dense elements are apart")
    }

    /// The device address of a region of the workspace.
    pub fn address<T>(&self, region: Region<T>) -> u64 {
        (self.workspace.expose_provenance() + region.bytes().start) as u64
    }

    /// How to report a bad index, given the argument's name and what was expected of it.
    pub fn report(&self, expectation: &'static [&'static str; 2]) -> Report {
        Report::new(self.report_address, self.definition, expectation)
    }
}

impl Report {
    /// Returns the error of a bad index that a kernel on `device` has stored in `words`, and forgets it.
    ///
    /// # Safety
    /// `words` must be a [`Queue::report_address`].
    pub unsafe fn take(words: *mut u64, device: Device) -> Result<()> {
        // SAFETY: a `Queue` promises that the words are aligned, and last.
        let [index, definition, expectation] = unsafe { &*words.cast::<[AtomicU64; 3]>() };
        if expectation.load(Ordering::Relaxed) == 0 {
            return Ok(());
        }
        let expectation = expectation.swap(0, Ordering::Acquire);
        let words = [index.load(Ordering::Relaxed), definition.load(Ordering::Relaxed), expectation];
        // SAFETY: kernels store only the tags of `Launcher::report` there.
        unsafe { Self::read(words, format_args!("an earlier call on {device}")) }
    }
}

impl From<&View<'_>> for Rows {
    fn from(view: &View) -> Self {
        let size = view.dtype().size() as i64;
        let mut rows = Self {
            data: view.as_ptr().expose_provenance() as u64,
            dtype: view.dtype() as u32,
            step: view.strides().last().map_or(size, |&stride| stride as i64 * size),
            ..Self::default()
        };
        let above = view.shape().iter().zip(view.strides()).rev().skip(1);
        for (&extent, &stride) in above.filter(|(extent, _)| **extent > 1) {
            let (next, stride) = (rows.axes as usize, stride as i64 * size);
            match next.checked_sub(1) {
                Some(last) if rows.strides[last].checked_mul(rows.extents[last] as i64) == Some(stride) => {
                    rows.extents[last] *= extent as u64;
                }
                _ => {
                    (rows.extents[next], rows.strides[next], rows.axes) =
                        (extent as u64, stride, rows.axes + 1)
                }
            }
        }
        rows
    }
}

impl From<&ViewMut<'_>> for Rows {
    fn from(view: &ViewMut) -> Self {
        Self::from(&view.view())
    }
}

impl From<&Option<View<'_>>> for Rows {
    fn from(view: &Option<View>) -> Self {
        view.as_ref().map(Self::from).unwrap_or_default()
    }
}
