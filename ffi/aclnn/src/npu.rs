//! In a bundle for Ascend, every call is for the thread's NPU, on CANN's memory and streams.

use std::ffi::c_void;
use std::path::Path;

use opwright::ascend::{Card, Stream};
use opwright::{DType, Layout, Plan, Result, Value, View, ViewMut};

/// The thread's device. Its kernels are beside this library, where the loader looks first.
pub(crate) fn card() -> Result<&'static Card> {
    // SAFETY: the bundle has put them there.
    unsafe { Card::current(Path::new("")) }
}

/// CANN's own wait knows nothing of a bad index, so C has this one. The packager declares it.
///
/// # Safety
/// `stream` must be one of CANN's, on the thread's device.
#[cfg(feature = "ascend")]
#[unsafe(export_name = "owSynchronizeStream")]
unsafe extern "C" fn synchronize(stream: *mut c_void) -> opwright_abi::Status {
    // SAFETY: the caller's promise.
    crate::runtime::status(|_| Ok(unsafe { Stream::from_raw(card()?, stream) }.synchronize()?))
}

/// # Safety
/// `stream` must be one of CANN's, and the caller must lend all the memory until that has been waited for.
pub(crate) unsafe fn enqueue(
    plan: &Plan,
    args: &[Value<View>],
    outputs: &mut [ViewMut],
    workspace: *mut u8,
    stream: *mut c_void,
) -> Result<()> {
    let layout = Layout::new(DType::U8, &[plan.workspace_size()])?.on(plan.hardware().device());
    // SAFETY: the caller's promise.
    unsafe {
        plan.enqueue_on_npu(
            &Stream::from_raw(card()?, stream),
            args,
            outputs,
            ViewMut::from_raw(workspace, layout)?,
        )
    }
}
