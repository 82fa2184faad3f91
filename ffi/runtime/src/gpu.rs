//! With `OPWRIGHT_DEVICE=cuda`, the devices of `acl.h` are this machine's GPUs.

use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use opwright_abi::{Failure, GpuStream, Opaque, Status};
use opwright_core::{Device, Error, ErrorKind, Result};
use opwright_device::{Card, Runtime, Stream};

use crate::errors::status;
use crate::tensor::Out;
use crate::{devices, streams};

/// How an operator library reports a bad index that one of its kernels has met on a stream.
type Faults = extern "C" fn(GpuStream) -> Status;

/// That of each library, as several bundles may share this runtime.
static FAULTS: Mutex<Vec<Faults>> = Mutex::new(Vec::new());

fn faults() -> MutexGuard<'static, Vec<Faults>> {
    FAULTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The GPUs' runtime, unless every device is the host.
pub(crate) fn runtime() -> Result<Option<&'static Runtime>> {
    static CHOSEN: LazyLock<Result<Option<&Runtime>>> = LazyLock::new(|| {
        let text = std::env::var_os("OPWRIGHT_DEVICE").unwrap_or_default();
        let text = text.to_string_lossy();
        let device = if text.trim().is_empty() { Ok(Device::Cpu) } else { text.parse() };
        match device {
            Ok(Device::Cpu) => Ok(None),
            Ok(Device::Cuda(0)) => Runtime::linked().map(Some),
            _ => Err(Error::new(ErrorKind::Value, "OPWRIGHT_DEVICE", "cpu or cuda", format!("{text:?}"))),
        }
    });
    CHOSEN.clone()
}

pub(crate) fn card(device: usize) -> Result<Option<&'static Card>> {
    runtime()?.map(|runtime| runtime.card(device as u16)).transpose()
}

/// Waits for a stream, and fails if one of its kernels has met a bad index.
pub(crate) fn wait(stream: &Stream, device: usize) -> Result<(), Failure> {
    stream.synchronize()?;
    let stream = GpuStream { ordinal: device as u16, raw: stream.as_raw() };
    faults().iter().try_for_each(|report| Failure::check(report(stream)))
}

/// [`Services::gpu`](opwright_abi::Services::gpu).
pub(crate) extern "C" fn current(ordinal: &mut i32, report: Faults) -> Status {
    status("opwright", || {
        *ordinal = if runtime()?.is_some() { devices::current() as i32 } else { -1 };
        if *ordinal >= 0 {
            let mut known = faults();
            if !known.iter().any(|&other| std::ptr::fn_addr_eq(other, report)) {
                known.push(report);
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn owrtBorrowCudaStream(stream: Option<&mut Out<Opaque>>, cuda: *mut c_void) -> Status {
    status("owrtBorrowCudaStream", || {
        let (stream, device) = (devices::result("stream", stream)?, devices::current());
        let card = card(device)?
            .ok_or_else(|| Failure::refusal(Status::RT_PARAM_INVALID, "OPWRIGHT_DEVICE", "cuda", "cpu"))?;
        // SAFETY: the header asks for a stream of this device that outlives the handle.
        stream.write(streams::around(device, unsafe { Stream::from_raw(card, cuda) }));
        Ok(())
    })
}
