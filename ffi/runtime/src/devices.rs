//! Devices and contexts. Unless they are GPUs, every device is the host, and all that they decide is a
//! thread's default stream.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use opwright_abi::{Failure, Opaque, Status};

use crate::errors::status;
use crate::handles::Handles;
use crate::tensor::Out;
use crate::{gpu, streams};

/// As many as one Ascend server has at most, so that programs which number its devices run.
pub(crate) const DEVICES: usize = 16;

static INITIALISED: AtomicBool = AtomicBool::new(false);
/// The device of each.
static CONTEXTS: Handles<usize> = Handles::new();
/// The context that `aclrtSetDevice` selects on each device.
static PRIMARY: LazyLock<[usize; DEVICES]> =
    LazyLock::new(|| std::array::from_fn(|device| CONTEXTS.add(device).addr()));

thread_local! {
    /// A context and its device.
    static CURRENT: Cell<Option<(Opaque, usize)>> = const { Cell::new(None) };
}

/// The calling thread's device.
pub(crate) fn current() -> usize {
    CURRENT.get().map_or(0, |(_, device)| device)
}

pub(crate) fn check(status: Status, argument: &str, device: i32) -> Result<usize, Failure> {
    let count = count()?;
    let known = usize::try_from(device).ok().filter(|&device| device < count);
    known.ok_or_else(|| Failure::refusal(status, argument, format!("0 to {}", count - 1), device))
}

fn count() -> Result<usize, Failure> {
    Ok(gpu::runtime()?.map_or(DEVICES, |runtime| runtime.count().min(DEVICES)))
}

/// Where a function of `acl.h` is to store a result.
pub(crate) fn result<'a, T>(
    argument: &str,
    place: Option<&'a mut Out<T>>,
) -> Result<&'a mut Out<T>, Failure> {
    Failure::unless_null(Status::INVALID_PARAM, argument, place)
}

fn selected() -> Result<(Opaque, usize), Failure> {
    CURRENT
        .get()
        .ok_or_else(|| Failure::new(Status::RT_CONTEXT_NULL, "this thread has set no device or context"))
}

fn device_of(context: Opaque) -> Result<usize, Failure> {
    let unknown = || {
        let got = if context.is_null() { "null" } else { "one that was destroyed or never made" };
        Failure::refusal(Status::RT_CONTEXT_NULL, "context", "a live one", got)
    };
    CONTEXTS.get(context).ok_or_else(unknown)
}

#[unsafe(no_mangle)]
extern "C" fn aclInit(_configuration: *const c_char) -> Status {
    status("aclInit", || match INITIALISED.swap(true, Relaxed) {
        true => Err(Failure::new(Status::REPEAT_INITIALIZE, "it has been called already")),
        false => Ok(()),
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclFinalize() -> Status {
    INITIALISED.store(false, Relaxed);
    Status::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn aclnnInit(_configuration: *const c_char) -> Status {
    Status::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn aclnnFinalize() -> Status {
    Status::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetDeviceCount(count: Option<&mut Out<u32>>) -> Status {
    status("aclrtGetDeviceCount", || {
        result("count", count)?.write(self::count()? as u32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSetDevice(device: i32) -> Status {
    status("aclrtSetDevice", || {
        let device = check(Status::RT_INVALID_DEVICEID, "device", device)?;
        CURRENT.set(Some((std::ptr::without_provenance(PRIMARY[device]), device)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetDevice(device: Option<&mut Out<i32>>) -> Status {
    status("aclrtGetDevice", || {
        result("device", device)?.write(selected()?.1 as i32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtResetDevice(device: i32) -> Status {
    status("aclrtResetDevice", || {
        let device = check(Status::RT_INVALID_DEVICEID, "device", device)?;
        CURRENT.set(CURRENT.get().filter(|&(_, current)| current != device));
        streams::default_of(device).wait(None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtCreateContext(context: Option<&mut Out<Opaque>>, device: i32) -> Status {
    status("aclrtCreateContext", || {
        let (context, device) =
            (result("context", context)?, check(Status::RT_INVALID_DEVICEID, "device", device)?);
        CURRENT.set(Some((*context.write(CONTEXTS.add(device)), device)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSetCurrentContext(context: Opaque) -> Status {
    status("aclrtSetCurrentContext", || device_of(context).map(|device| CURRENT.set(Some((context, device)))))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetCurrentContext(context: Option<&mut Out<Opaque>>) -> Status {
    status("aclrtGetCurrentContext", || {
        result("context", context)?.write(selected()?.0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtDestroyContext(context: Opaque) -> Status {
    status("aclrtDestroyContext", || {
        if PRIMARY[device_of(context)?] == context.addr() {
            let (expected, got) = ("one from aclrtCreateContext", "a device's own");
            return Err(Failure::refusal(Status::RT_PARAM_INVALID, "context", expected, got));
        }
        CONTEXTS.remove(context);
        CURRENT.set(CURRENT.get().filter(|&(current, _)| current != context));
        Ok(())
    })
}
