//! Rounds over any library that can send and receive without blocking.

use std::convert::Infallible;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use opwright_core::{Error, Result};

use crate::interrupt;
use crate::transport::{DEPTH, OUTBOX, Parts, Transport, missing, silent, slot, unable};

/// Why a message did not go through.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Mishap {
    /// The time ran out.
    Timeout,
    /// A signal has ended the wait.
    Interrupted,
    /// The library's own account.
    Failed(String),
}

/// Messages between two ranks, for [`Group::over`](crate::Group::over). A receive matches the oldest
/// send from that rank with its tag, and has its length. No message is empty or goes to its sender.
///
/// # Safety
/// The bytes of a request must not be touched once [`Messenger::wait`] has returned `Ok` for it. After
/// a failure they stay valid for good.
pub unsafe trait Messenger: Send + 'static {
    /// What the transport is called.
    const NAME: &'static str;
    /// A message on its way.
    type Request: Send;

    /// Starts sending. `tag` is below [`DEPTH`].
    ///
    /// # Safety
    /// The bytes must stay readable and unchanged until the request has been waited for.
    unsafe fn send(&mut self, to: usize, tag: usize, bytes: *const [u8]) -> Result<Self::Request, Mishap>;

    /// Starts receiving.
    ///
    /// # Safety
    /// The bytes must stay writable, and otherwise untouched, until the request has been waited for.
    unsafe fn receive(&mut self, from: usize, tag: usize, bytes: *mut [u8]) -> Result<Self::Request, Mishap>;

    /// Waits until a request is complete.
    fn wait(&mut self, request: Self::Request, timeout: Duration) -> Result<(), Mishap>;

    /// Fails if the calling thread may not send and receive. The call is then refused, and the group stays usable.
    fn check_thread(&self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Messages<M: Messenger> {
    messenger: M,
    rank: usize,
    size: usize,
    timeout: Duration,
    /// By rank and slot: this rank's outboxes, and images of the others' in which only the parts for
    /// this rank are ever touched.
    memory: ManuallyDrop<MmapRaw>,
    /// For each slot, the requests and the rank at the other end of each.
    requests: [Vec<(usize, M::Request)>; DEPTH],
    /// How many rounds have started and not completed.
    open: usize,
}

impl<M: Messenger> Messages<M> {
    pub(crate) fn new(messenger: M, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let memory = MmapOptions::new().len(size * DEPTH * OUTBOX).no_reserve_swap().map_anon();
        let memory = ManuallyDrop::new(memory.map_err(|error| unable("map its buffers", error))?.into());
        let requests = std::array::from_fn(|_| Vec::with_capacity(2 * size));
        Ok(Self { messenger, rank, size, timeout, memory, requests, open: 0 })
    }

    fn blame(&self, peer: usize, mishap: Mishap) -> Error {
        match mishap {
            Mishap::Timeout => silent([peer], self.timeout),
            Mishap::Interrupted => interrupt::error(),
            Mishap::Failed(cause) => missing([peer], format!("an error from {} ({cause})", M::NAME)),
        }
    }
}

impl<M: Messenger> Transport for Messages<M> {
    /// The sends from this slot were waited for with its receives.
    fn claim(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn can_claim_at_once(&self, _: u64) -> bool {
        true
    }

    fn check_thread(&self) -> Result<()> {
        self.messenger.check_thread()
    }

    fn post(&mut self, round: u64, parts: Parts) -> Result<()> {
        let (rank, size, tag) = (self.rank, self.size, slot(round));
        self.open += 1;
        // Receives come first, so that no message has to be buffered. Each rank starts at its neighbour.
        let peers = (1..size).map(|step| (rank + step) % size);
        for (from, to) in peers.clone().map(|peer| (peer, rank)).chain(peers.map(|peer| (rank, peer))) {
            let (part, peer) = (parts(from, to), if from == rank { to } else { from });
            if part.is_empty() {
                continue;
            }
            assert!(part.end <= OUTBOX, "a part outside the outbox");
            let bytes = std::ptr::slice_from_raw_parts_mut(
                self.outbox(round, from).wrapping_add(part.start),
                part.len(),
            );
            // SAFETY: the slot is not used again before `wait`, and `drop` keeps the memory if that never comes.
            let request = unsafe {
                if from == rank {
                    self.messenger.send(to, tag, bytes)
                } else {
                    self.messenger.receive(from, tag, bytes)
                }
            };
            let request = request.map_err(|mishap| self.blame(peer, mishap))?;
            self.requests[tag].push((peer, request));
        }
        Ok(())
    }

    fn wait(&mut self, round: u64) -> Result<()> {
        let start = Instant::now();
        self.requests[slot(round)].reverse();
        while let Some((peer, request)) = self.requests[slot(round)].pop() {
            let left = self.timeout.saturating_sub(start.elapsed());
            self.messenger.wait(request, left).map_err(|mishap| self.blame(peer, mishap))?;
        }
        self.open -= 1;
        Ok(())
    }

    fn release(&mut self, _: u64) {}

    fn outbox(&self, round: u64, rank: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add((rank * DEPTH + slot(round)) * OUTBOX)
    }
}

impl<M: Messenger> Drop for Messages<M> {
    fn drop(&mut self) {
        if self.open == 0 {
            // SAFETY: no request refers to it, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) }
        } else {
            // A late message may still land, and neither MPI nor gloo can be sure to cancel one.
            self.requests.iter_mut().for_each(|requests| std::mem::forget(std::mem::take(requests)));
        }
    }
}

/// The messenger of a group of one.
pub(crate) struct Nobody;

// SAFETY: it touches no bytes.
unsafe impl Messenger for Nobody {
    const NAME: &'static str = "no transport";
    type Request = Infallible;

    unsafe fn send(&mut self, _: usize, _: usize, _: *const [u8]) -> Result<Infallible, Mishap> {
        unreachable!("a rank sends itself no message")
    }

    unsafe fn receive(&mut self, _: usize, _: usize, _: *mut [u8]) -> Result<Infallible, Mishap> {
        unreachable!("a rank sends itself no message")
    }

    fn wait(&mut self, request: Infallible, _: Duration) -> Result<(), Mishap> {
        match request {}
    }
}
