//! What a way of moving bytes must provide.

use std::ops::Range;
use std::time::{Duration, Instant};

use opwright_core::{Error, ErrorKind, Result};

/// Bytes in an outbox. Only the pages that a program touches take memory.
pub const OUTBOX: usize = 8 << 20;
/// How many rounds may be posted and not yet read.
pub const DEPTH: usize = 4;

/// The bytes of the outbox of the first rank that go to the second.
pub(crate) type Parts<'a> = &'a dyn Fn(usize, usize) -> Range<usize>;

/// Each method is called for rounds 0, 1, 2 and so on, in order, and for one round in the order below.
/// A round is claimed only once the one [`DEPTH`] before it has been released.
pub(crate) trait Transport: Send {
    /// Waits until this rank's outbox for the round may be written.
    fn claim(&mut self, round: u64) -> Result<()>;

    /// Whether [`Transport::claim`] would not wait.
    fn can_claim_at_once(&self, round: u64) -> bool;

    /// Fails if the calling thread may not use it.
    fn check_thread(&self) -> Result<()>;

    /// Sends this rank's parts on their way.
    fn post(&mut self, round: u64, parts: Parts) -> Result<()>;

    /// Waits until the parts for this rank are in their places.
    fn wait(&mut self, round: u64) -> Result<()>;

    /// Says that this rank has read its parts.
    fn release(&mut self, round: u64);

    /// Where this rank sees the outbox of `rank`: [`OUTBOX`] bytes that start on a page.
    fn outbox(&self, round: u64, rank: usize) -> *mut u8;
}

pub(crate) fn slot(round: u64) -> usize {
    (round % DEPTH as u64) as usize
}

/// Names the ranks that a call could not go on without.
pub(crate) fn missing(ranks: impl IntoIterator<Item = usize>, got: impl std::fmt::Display) -> Error {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| format!("rank {rank}")).collect();
    Error::new(ErrorKind::Communication, "group", format!("{} to take part", ranks.join(" and ")), got)
}

pub(crate) fn silent(ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> Error {
    missing(ranks, no_answer(timeout))
}

pub(crate) fn no_answer(timeout: Duration) -> String {
    format!("no answer within the timeout of {timeout:?}")
}

/// A system call that failed.
pub(crate) fn unable(what: &str, error: impl Into<std::io::Error>) -> Error {
    Error::new(ErrorKind::Communication, "group", format!("to {what}"), error.into())
}

/// Polls until `ready`, for about as long as it takes to wake a sleeping thread a few times over.
///
/// Ranks in step meet within that time. It yields between polls, so where ranks outnumber cores the
/// time goes to one that has work.
pub(crate) fn poll_briefly(mut ready: impl FnMut() -> bool) -> bool {
    const PATIENCE: Duration = Duration::from_micros(300);
    let mut start = None;
    loop {
        for _ in 0..16 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
        std::thread::yield_now();
    }
}

/// A short stand-in for some bytes, the same in every process and every version: 64-bit FNV-1a.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
