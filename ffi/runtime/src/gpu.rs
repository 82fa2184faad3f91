//! With `OPWRIGHT_DEVICE=cuda`, the devices of `acl.h` are this machine's GPUs.

use std::ffi::c_void;
use std::sync::{LazyLock, OnceLock};

use opwright_abi::{Failure, GpuStream, Opaque, Status};
use opwright_core::{Device, Error, ErrorKind, Result};
use opwright_device::{Card, Runtime, Stream};

use crate::errors::status;
use crate::tensor::Out;
use crate::{devices, streams};

/// Set by the operator library, whose kernels they are, to report a bad index that one has met.
static FAULTS: OnceLock<extern "C" fn(GpuStream) -> Status> = OnceLock::new();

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
    FAULTS.get().map_or(Ok(()), |report| Failure::check(report(stream)))
}

/// [`Services::gpu`](opwright_abi::Services::gpu).
pub(crate) extern "C" fn current(ordinal: &mut i32, faults: extern "C" fn(GpuStream) -> Status) -> Status {
    status("opwright", || {
        *ordinal = if runtime()?.is_some() { devices::current() as i32 } else { -1 };
        FAULTS.get_or_init(|| faults);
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
