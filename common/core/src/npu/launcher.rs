//! What the host side of an Ascend C kernel is handed.

use std::ptr::{from_ref, slice_from_raw_parts};

use super::{Launch, Npu, Temporary};
use crate::definition::Definition;
use crate::error::Result;
use crate::gpu::Report;
use crate::layout::Layout;
use crate::view::{View, ViewMut};
use crate::workspace::Region;

/// A stream of an NPU. Work is done in order, and later.
///
/// The methods are unsafe for one reason: the memory that they are given must stay valid, and free of
/// other writers, until the device has done the work.
#[allow(clippy::missing_safety_doc, reason = "said once above")]
pub trait Queue {
    /// Its device.
    fn npu(&self) -> Npu;

    /// Launches a kernel, whose parameters are the launch's tiles and the bytes at `params`.
    unsafe fn launch(&self, launch: &Launch, params: *const [u8]) -> Result<()>;

    /// Copies between tensors of one shape and dtype on the device, whatever their strides.
    unsafe fn copy(&self, to: &ViewMut, from: &View) -> Result<()>;

    /// Where this stream's kernels report a bad index: the device address of a [`LINE`](super::LINE) for each core.
    fn report_address(&self) -> Result<u64>;
}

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

    /// Launches a kernel, unless it has no tiles.
    ///
    /// # Safety
    /// `params` must be the kernel's own type. With these tiles, it must lead the kernel to read only the
    /// call's memory, and to write only its outputs, updated arguments and workspace.
    pub unsafe fn launch<P>(&self, launch: &Launch, params: &P) -> Result<()> {
        if launch.tiles.count() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise, and that of the plan's caller.
        unsafe { self.queue.launch(launch, slice_from_raw_parts(from_ref(params).cast(), size_of::<P>())) }
    }

    /// A tensor that the plan has reserved.
    pub fn tensor(&self, temporary: &Temporary) -> ViewMut<'a> {
        self.region(temporary.region, temporary.layout)
    }

    pub(crate) fn region(&self, region: Region<u8>, dense: Layout) -> ViewMut<'a> {
        // SAFETY: the plan has checked the workspace's size. Only kernels, one after another, touch it.
        unsafe { ViewMut::from_raw(self.workspace.wrapping_add(region.bytes().start), dense) }
            .expect("dense elements are apart")
    }

    /// How to report a bad index, given the argument's name and what was expected of it.
    pub fn report(&self, expectation: &'static [&'static str; 2]) -> Report {
        Report::new(self.report_address, self.definition, expectation)
    }
}

/// The error that the start of a core's line reports, if any.
///
/// # Safety
/// The words must be zeros, or what a kernel stored for a [`Launcher::report`] of this process.
pub unsafe fn reported(words: [u64; 3]) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { Report::read(words, "the NPU") }
}
