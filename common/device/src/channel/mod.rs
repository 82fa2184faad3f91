//! Moving bytes between GPUs by NCCL. Sums are left to our own kernels, so that every rank gets the same bits.

mod nccl;
mod watchdog;

use std::ptr::{from_ref, slice_from_raw_parts};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use opwright_core::gpu::{Grid, Queue};
use opwright_core::{DType, Error, ErrorKind, Layout, Result, kernel};

use self::nccl::Communicator;
pub(crate) use self::nccl::Nccl;
use self::watchdog::{State, Watched};
use crate::params::{CLOSED, MARK_THREADS, MARKED_RANGES, MARKS, MarkParams};
use crate::runtime::Card;
use crate::stream::Stream;

/// How long a drop waits for NCCL to free the communicator. A graph that holds it puts that off until it is dropped too.
const PATIENCE: Duration = Duration::from_secs(2);

/// NCCL's abort of a transfer lets a late receiver finish with stale bytes, but starts no further transfer. So each parcel
/// is followed by a *seal* of so many bytes, for which that receiver waits until its own timeout.
const SEAL_BYTES: usize = 16;

/// What the ranks of one [`Channel`] have in common. One makes it, and the host sends it to the others.
pub type ChannelId = [u8; 128];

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
///
/// If a rank dies, or a transfer outlasts the timeout, what was to be received becomes NaN. The error comes from the
/// next wait for each stream that has used the channel, and from every later use.
pub struct Channel {
    watched: Arc<Watched>,
    stream: Stream,
    rank: usize,
    /// Only the drop takes it.
    watchdog: Option<JoinHandle<()>>,
}

impl Channel {
    /// Loads NCCL. On rank 0 alone, it also makes the id of a new channel, for which NCCL starts to listen.
    pub fn prepare(card: &Card, rank: usize) -> Result<Option<ChannelId>> {
        let nccl = card.runtime.nccl()?;
        (rank == 0).then(|| card.enter(|| nccl.new_id())?).transpose()
    }

    /// Returns once all ranks have joined, or the timeout has passed. Each must have a GPU of its own.
    pub fn join(
        card: &'static Card,
        id: ChannelId,
        rank: usize,
        world_size: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let nccl = card.runtime.nccl()?;
        let stream = Stream::on(card)?;
        let signals = card.mapped_words()?;
        let seals = stream.allocate(&Layout::new(DType::U8, &[2, SEAL_BYTES])?)?;
        let communicator = card.enter(|| Communicator::new(nccl, id, rank, world_size))??;
        let state = State { communicator: Some(communicator), failure: None, clients: Default::default() };
        let watched = Arc::new(Watched { card, timeout, signals, seals, state: state.into() });

        let shared = watched.clone();
        let watch = Box::new(move || _ = card.enter(|| shared.watch()));
        let watchdog = (card.runtime.spawn)(thread::Builder::new().name("opwright-nccl".into()), watch)
            .map_err(|error| Error::new(ErrorKind::Device, "group", "a thread to watch NCCL", error))?;
        let channel = Self { watched, stream, rank, watchdog: Some(watchdog) };
        channel.watched.with_communicator(|communicator| communicator.await_ready(timeout))?;
        Ok(channel)
    }

    /// Returns the error that it has failed with, if it has.
    pub fn check(&self) -> Result<()> {
        self.watched.state().failure.clone().map_or(Ok(()), Err)
    }

    /// Where its transfers are queued.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Queues transfers that all proceed at once, when the work that is on `client` now is done. Each must meet its
    /// like on the other rank.
    ///
    /// # Safety
    /// The memory must stay valid, and free of other writers, until they are done. Only one thread at a
    /// time may use the channel.
    pub unsafe fn exchange(
        &self,
        client: &Stream,
        sends: impl Iterator<Item = Parcel>,
        receives: impl Iterator<Item = Parcel>,
    ) -> Result<()> {
        let receives: Vec<_> = receives.collect();
        let client_key = client.report_key()?;
        self.watched.state().clients.insert(client_key);
        self.stream.follow(client)?;
        // SAFETY: the caller's promise. Every use of the communicator leaves it ready or failed.
        unsafe {
            self.mark(MARKS, &[])?;
            self.watched.with_communicator(|communicator| {
                let sends = self.sealed(sends, 0);
                let receives = self.sealed(receives.iter().copied(), SEAL_BYTES);
                self.stream.card.enter(|| communicator.exchange(sends, receives, self.stream.raw))??;
                communicator.await_ready(self.watched.timeout)
            })?;
            self.mark(MARKS, &receives)
        }
    }

    /// Follows each parcel that travels with a seal, at this offset into their memory.
    fn sealed(&self, parcels: impl Iterator<Item = Parcel>, offset: usize) -> impl Iterator<Item = Parcel> {
        let address = (self.watched.seals.view().as_ptr().expose_provenance() + offset) as u64;
        parcels.flat_map(move |parcel| {
            let travels = parcel.bytes > 0 && parcel.peer != self.rank;
            [parcel, Parcel { address, bytes: if travels { SEAL_BYTES } else { 0 }, ..parcel }]
        })
    }

    /// Queues the adding of one to a signal. If the channel has failed by then, what was `received` becomes NaN.
    ///
    /// # Safety
    /// As for [`Channel::exchange`].
    unsafe fn mark(&self, signal: u32, received: &[Parcel]) -> Result<()> {
        let mut batches = received.chunks(MARKED_RANGES as usize);
        loop {
            let mut params = MarkParams {
                signals: from_ref(self.watched.signals).expose_provenance() as u64,
                ranges: Default::default(),
                signal,
                step: 0,
            };
            for (range, parcel) in params.ranges.iter_mut().zip(batches.next().unwrap_or_default()) {
                *range = [parcel.address, parcel.bytes as u64];
            }
            params.step = u32::from(batches.len() == 0);
            let bytes = slice_from_raw_parts(from_ref(&params).cast(), size_of_val(&params));
            // SAFETY: the signals are never freed, and the caller answers for the ranges.
            unsafe { self.stream.launch(kernel!(mark), 0, Grid::new(1, MARK_THREADS as usize), bytes) }?;
            if params.step == 1 {
                return Ok(());
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // The watchdog stays for the transfers that are still queued.
        // SAFETY: there are no ranges.
        if unsafe { self.mark(CLOSED, &[]) }.is_err() {
            self.watched.signals[CLOSED as usize].store(1, SeqCst);
        }
        let Some(watchdog) = self.watchdog.take() else { return };
        let start = Instant::now();
        while !watchdog.is_finished() && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
        if watchdog.is_finished() {
            _ = watchdog.join();
        }
    }
}
