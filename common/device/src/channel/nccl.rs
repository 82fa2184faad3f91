//! NCCL, which is loaded at run time, and one of its communicators. No call of the host waits for another rank
//! without a deadline.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use opwright_core::{Error, ErrorKind, Result};

use super::{ChannelId, Parcel};
use crate::runtime::Raw;

#[repr(C)]
struct UniqueId(ChannelId);

/// `ncclConfig_t` as NCCL 2.14 has it, which later versions know by its size and its version.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    /// What a later version reads here is unset.
    padding: c_int,
}

const NON_BLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 21400,
    blocking: 0,
    padding: c_int::MIN,
};
const BYTES: c_int = 1;
const IN_PROGRESS: c_int = 7;

type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Raw, Raw) -> c_int;

pub(crate) struct Nccl {
    new_id: unsafe extern "C" fn(&mut ChannelId) -> c_int,
    join: unsafe extern "C" fn(&mut Raw, c_int, UniqueId, c_int, &mut Config) -> c_int,
    state: unsafe extern "C" fn(Raw, &mut c_int) -> c_int,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
    abort: unsafe extern "C" fn(Raw) -> c_int,
    start: unsafe extern "C" fn() -> c_int,
    end: unsafe extern "C" fn() -> c_int,
    send: Transfer,
    receive: Transfer,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Nccl {
    /// # Safety
    /// The library must have NCCL's interface, and stay loaded.
    pub(crate) unsafe fn new(library: &libloading::Library) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the types are those of `nccl.h`.
        unsafe {
            Ok(Self {
                new_id: *library.get("ncclGetUniqueId")?,
                join: *library.get("ncclCommInitRankConfig")?,
                state: *library.get("ncclCommGetAsyncError")?,
                destroy: *library.get("ncclCommDestroy")?,
                abort: *library.get("ncclCommAbort")?,
                start: *library.get("ncclGroupStart")?,
                end: *library.get("ncclGroupEnd")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                explain: *library.get("ncclGetErrorString")?,
            })
        }
    }

    pub(super) fn new_id(&self) -> Result<ChannelId> {
        let mut id = [0; _];
        // SAFETY: it writes one id.
        self.check(unsafe { (self.new_id)(&mut id) })?;
        Ok(id)
    }

    /// Work that is still in progress has not failed.
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it returns static text for any status.
        let reason = unsafe { CStr::from_ptr((self.explain)(status)) }.to_string_lossy();
        Err(unreached(format!("\"{reason}\"")))
    }
}

fn unreached(got: String) -> Error {
    Error::new(ErrorKind::Communication, "group", "NCCL to reach every rank", got)
}

pub(super) fn timed_out(timeout: Duration) -> Error {
    unreached(format!("no answer within the timeout of {timeout:?}"))
}

/// Its device must be current in every call but those that ask for its state. It lasts until [`Communicator::release`].
pub(super) struct Communicator {
    nccl: &'static Nccl,
    raw: Raw,
}

// SAFETY: NCCL lets any one thread at a time use it.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Starts to join the other ranks.
    pub(super) fn new(nccl: &'static Nccl, id: ChannelId, rank: usize, world_size: usize) -> Result<Self> {
        let (mut raw, mut config) = (null_mut(), NON_BLOCKING);
        // SAFETY: it writes one handle.
        nccl.check(unsafe {
            (nccl.join)(&mut raw, world_size as c_int, UniqueId(id), rank as c_int, &mut config)
        })?;
        Ok(Self { nccl, raw })
    }

    /// Whether the host's part of the last call is done, or else what has gone wrong, on the host or on a link.
    pub(super) fn is_ready(&self) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and the call writes one status.
        self.nccl.check(unsafe { (self.nccl.state)(self.raw, &mut state) })?;
        self.nccl.check(state).map(|()| state != IN_PROGRESS)
    }

    /// Waits until it is ready.
    pub(super) fn await_ready(&self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        while !self.is_ready()? {
            match start.elapsed() {
                waited if waited > timeout => return Err(timed_out(timeout)),
                waited if waited > Duration::from_millis(1) => std::thread::sleep(Duration::from_micros(200)),
                _ => std::thread::yield_now(),
            }
        }
        Ok(())
    }

    /// Starts to queue transfers on `stream`. They are all on it once the communicator is ready.
    ///
    /// # Safety
    /// It must be ready, and the memory must stay valid, and free of other writers, until they are done.
    pub(super) unsafe fn exchange(
        &self,
        sends: impl Iterator<Item = Parcel>,
        receives: impl Iterator<Item = Parcel>,
        stream: Raw,
    ) -> Result<()> {
        let nccl = self.nccl;
        let all =
            sends.map(|parcel| (nccl.send, parcel)).chain(receives.map(|parcel| (nccl.receive, parcel)));
        // SAFETY: the caller's promise.
        unsafe {
            nccl.check((nccl.start)())?;
            let queued = all.filter(|(_, parcel)| parcel.bytes > 0).try_for_each(|(transfer, parcel)| {
                nccl.check(transfer(
                    parcel.address,
                    parcel.bytes,
                    BYTES,
                    parcel.peer as c_int,
                    self.raw,
                    stream,
                ))
            });
            queued.and(nccl.check((nccl.end)()))
        }
    }

    /// Frees it. If it `aborts`, transfers that are under way end at once, with anything in their buffers.
    /// Either way, this returns only when no graph holds it any more.
    pub(super) fn release(self, aborts: bool) {
        // SAFETY: it is ours, and is not used again.
        unsafe { (if aborts { self.nccl.abort } else { self.nccl.destroy })(self.raw) };
    }
}
