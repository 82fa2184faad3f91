//! Moving bytes between GPUs by NCCL, which is loaded at run time. Sums are left to our own kernels, so
//! that every rank gets the same bits.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use opwright_core::{Error, ErrorKind, Result};

use crate::runtime::{Card, Raw};
use crate::stream::Stream;

/// What the ranks of one [`Channel`] have in common. One makes it, and the host sends it to the others.
pub type ChannelId = [u8; 128];

#[repr(C)]
struct UniqueId(ChannelId);

type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Raw, Raw) -> c_int;

const BYTES: c_int = 1;

pub(crate) struct Nccl {
    new_id: unsafe extern "C" fn(&mut ChannelId) -> c_int,
    join: unsafe extern "C" fn(&mut Raw, c_int, UniqueId, c_int) -> c_int,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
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
                join: *library.get("ncclCommInitRank")?,
                destroy: *library.get("ncclCommDestroy")?,
                start: *library.get("ncclGroupStart")?,
                end: *library.get("ncclGroupEnd")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                explain: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns static text for any status.
        let reason = unsafe { CStr::from_ptr((self.explain)(status)) }.to_string_lossy();
        Err(Error::new(
            ErrorKind::Communication,
            "group",
            "NCCL to reach every rank",
            format!("\"{reason}\""),
        ))
    }
}

/// Bytes on the device that go to a rank, or come from one.
#[derive(Clone, Copy, Debug)]
pub struct Parcel {
    /// The other rank, which may be this one.
    pub peer: usize,
    /// Their device address.
    pub address: u64,
    /// How many there are.
    pub bytes: usize,
}

/// One rank's communicator, with a stream of its own on which transfers overlap other work.
pub struct Channel {
    nccl: &'static Nccl,
    raw: usize,
    stream: Stream,
}

impl Channel {
    /// The id of a new channel.
    pub fn new_id(card: &Card) -> Result<ChannelId> {
        let (nccl, mut id) = (card.runtime.nccl()?, [0; _]);
        // SAFETY: it writes one id.
        nccl.check(unsafe { (nccl.new_id)(&mut id) })?;
        Ok(id)
    }

    /// Returns once all ranks have joined. Each must have a GPU of its own.
    pub fn join(card: &'static Card, id: ChannelId, rank: usize, world_size: usize) -> Result<Self> {
        let (nccl, stream, mut raw) = (card.runtime.nccl()?, Stream::on(card)?, null_mut());
        nccl.check(
            // SAFETY: it writes one handle.
            card.enter(|| unsafe {
                (nccl.join)(&mut raw, world_size as c_int, UniqueId(id), rank as c_int)
            })?,
        )?;
        Ok(Self { nccl, raw: raw.expose_provenance(), stream })
    }

    /// Where its transfers are queued.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Queues transfers that all proceed at once. Each must meet its like on the other rank.
    ///
    /// # Safety
    /// The memory must stay valid, and free of other writers, until they are done. Only one thread at a
    /// time may use the channel.
    pub unsafe fn exchange(
        &self,
        sends: impl Iterator<Item = Parcel>,
        receives: impl Iterator<Item = Parcel>,
    ) -> Result<()> {
        let (nccl, raw) = (self.nccl, std::ptr::with_exposed_provenance_mut(self.raw));
        let all =
            sends.map(|parcel| (nccl.send, parcel)).chain(receives.map(|parcel| (nccl.receive, parcel)));
        // SAFETY: the caller's promise.
        self.stream.card.enter(|| unsafe {
            nccl.check((nccl.start)())?;
            let queued = all.filter(|(_, parcel)| parcel.bytes > 0).try_for_each(|(transfer, parcel)| {
                nccl.check(transfer(
                    parcel.address,
                    parcel.bytes,
                    BYTES,
                    parcel.peer as c_int,
                    raw,
                    self.stream.raw,
                ))
            });
            queued.and(nccl.check((nccl.end)()))
        })?
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: it is ours, and NCCL lets its work finish.
        unsafe { (self.nccl.destroy)(std::ptr::with_exposed_provenance_mut(self.raw)) };
    }
}
