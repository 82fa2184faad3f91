//! Shared memory between the processes or threads of one machine.
//!
//! Each rank writes one segment, which holds its outboxes and two counts, and reads everyone else's.
//! A segment is a `memfd`: it has no name, so no other user can open it, and it goes with its last
//! mapping, so no crash can leave it behind. The sockets that handed it round stay open only so that
//! the kernel can tell when a rank has gone.

mod claim;
mod name;
mod rendezvous;
mod socket;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use opwright_core::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, Mode, fchmod, fstat, ftruncate, memfd_create};
use rustix::thread::futex;

use self::claim::Claim;
use self::name::Name;
use self::rendezvous::Meeting;
use self::socket::Socket;
use crate::interrupt;
use crate::transport::{DEPTH, OUTBOX, Parts, Transport, missing, poll_briefly, silent, slot, unable};

/// Every pair of ranks holds a socket open, and a process may usually have 1024 files.
const MAX_RANKS: usize = 256;
/// The outboxes start here, which is on a page for every page size in use.
const CONTROL: usize = 64 << 10;
const SEGMENT: usize = CONTROL + DEPTH * OUTBOX;
/// How long a sleeping rank goes without asking whether the others are still there.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: interrupt::PERIOD.as_nanos() as _ };
/// How long a busy rank goes without looking for rivals, which takes a system call.
const RIVAL_PERIOD: Duration = Duration::from_millis(1);

/// A value with a pair of cache lines to itself.
#[repr(C, align(128))]
struct Apart<T>(T);

/// The start of a segment. The counts are of rounds, and wrap around.
#[repr(C)]
struct Control {
    posted: Apart<AtomicU32>,
    released: Apart<AtomicU32>,
    /// Whether this rank may be asleep on another's count. If none is, nobody makes a system call.
    sleeping: Apart<AtomicBool>,
}

type Count = fn(&Control) -> &AtomicU32;

pub(crate) struct Local {
    rank: usize,
    timeout: Duration,
    segments: Arc<[MmapRaw]>,
    /// To each rank but this one.
    sockets: Vec<Option<Socket>>,
    /// With the time when it was last checked. A group within one process has none.
    claim: Option<(Claim, Instant)>,
}

fn create_segment() -> Result<OwnedFd> {
    let create = || {
        let file = memfd_create("opwright-group", MemfdFlags::CLOEXEC)?;
        fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        ftruncate(&file, SEGMENT as u64).map(|()| file)
    };
    create().map_err(|error| unable("create shared memory", error))
}

/// Writable throughout, as atomics must be. Only its owner writes to a segment.
fn map(segment: &OwnedFd) -> Result<MmapRaw> {
    MmapOptions::new().map_raw(segment).map_err(|error| unable("map shared memory", error))
}

impl Local {
    pub(crate) fn join(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        ensure!(
            size <= MAX_RANKS,
            Value,
            "world_size",
            format!("at most {MAX_RANKS} on shared memory"),
            size
        );
        let own = create_segment()?;
        let Meeting { peers, claim } = rendezvous::meet(&Name::new(name), rank, size, &own, timeout)?;

        let (mut segments, mut sockets) = (Vec::new(), Vec::new());
        for (index, peer) in peers.into_iter().enumerate() {
            let file = peer.as_ref().map_or(&own, |peer| &peer.segment);
            if fstat(file).map(|status| status.st_size) != Ok(SEGMENT as i64) {
                return Err(missing([index], "a version of opwright with another layout of shared memory"));
            }
            segments.push(map(file)?);
            sockets.push(peer.map(|peer| peer.socket));
        }
        let claim = claim.map(|claim| (claim, Instant::now()));
        Ok(Self { rank, timeout, segments: segments.into(), sockets, claim })
    }

    /// Every rank of a group within this process. They need no name, and nobody waits.
    pub(crate) fn all(size: usize, timeout: Duration) -> Result<Vec<Self>> {
        // They share their mappings too, which is what lets ThreadSanitizer follow them.
        let segments = (0..size).map(|_| map(&create_segment()?)).collect::<Result<Arc<_>>>()?;
        let mut ranks: Vec<Self> = Vec::new();
        for rank in 0..size {
            let mut sockets = Vec::new();
            for earlier in &mut ranks {
                let [own, other] = Socket::pair().map_err(|error| unable("connect two ranks", error))?;
                sockets.push(Some(own));
                earlier.sockets.push(Some(other));
            }
            sockets.push(None);
            ranks.push(Self { rank, timeout, segments: segments.clone(), sockets, claim: None });
        }
        Ok(ranks)
    }

    fn control(&self, rank: usize) -> &Control {
        // SAFETY: a segment starts on a page, with zeros, which are a valid `Control` of atomics alone.
        unsafe { &*self.segments[rank].as_ptr().cast() }
    }

    fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.segments.len()).filter(|&peer| peer != self.rank)
    }

    /// Says that this rank has finished with `round`. A sleeper sets its flag before it reads the count,
    /// and this reads the flag after it sets the count, so one of the two sees the other.
    fn advance(&self, count: Count, round: u64) {
        let own = count(self.control(self.rank));
        own.store((round + 1) as u32, SeqCst);
        if self.peers().any(|peer| self.control(peer).sleeping.0.load(SeqCst)) {
            _ = futex::wake(own, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// The count of `peer`, unless it has finished with `round`.
    fn behind(&self, count: Count, round: u64, peer: usize) -> Option<u32> {
        let seen = count(self.control(peer)).load(SeqCst);
        (seen.wrapping_sub(round as u32) as i32 <= 0).then_some(seen)
    }

    /// Waits until every other rank has finished with `round`.
    fn wait_for(&self, count: Count, round: u64) -> Result<()> {
        let behind = |peer: usize| self.behind(count, round, peer).map(|seen| (peer, seen));
        if poll_briefly(|| self.peers().all(|peer| behind(peer).is_none())) {
            return Ok(());
        }
        let (start, sleeping) = (Instant::now(), &self.control(self.rank).sleeping.0);
        sleeping.store(true, SeqCst);
        while let Some((peer, seen)) = self.peers().find_map(behind) {
            let woken = futex::wait(count(self.control(peer)), futex::Flags::empty(), seen, Some(&NAP));
            if woken.is_err_and(|error| error != rustix::io::Errno::AGAIN) {
                interrupt::check()?;
                self.claim.iter().try_for_each(|(claim, _)| claim.check())?;
                self.check_on(|peer| behind(peer).is_some(), start.elapsed())?;
            }
        }
        sleeping.store(false, SeqCst);
        Ok(())
    }

    /// Fails if a rank that holds things up has left, or the time is up.
    ///
    /// Only the ranks that are furthest behind count: the rest may be waiting for those, or may have
    /// left because of them.
    fn check_on(&self, behind: impl Fn(usize) -> bool, waited: Duration) -> Result<()> {
        // Asked first, so that a rank which did its part and then left is seen to have done it.
        let gone: Vec<_> = self.peers().filter(|&peer| self.has_left(peer)).collect();
        let steps = |rank: usize| {
            let Control { posted, released, .. } = self.control(rank);
            posted.0.load(SeqCst).wrapping_add(released.0.load(SeqCst))
        };
        let lag = |peer: usize| (peer, steps(self.rank).wrapping_sub(steps(peer)) as i32);
        let late: Vec<_> = self.peers().filter(|&peer| behind(peer)).map(lag).collect();
        let Some(most) = late.iter().map(|&(_, lag)| lag).max() else { return Ok(()) };
        let last = late.iter().filter(|&&(_, lag)| lag == most).map(|&(peer, _)| peer);
        if last.clone().any(|peer| gone.contains(&peer)) {
            return Err(missing(
                last.filter(|peer| gone.contains(peer)),
                "word that it has left the group or died",
            ));
        }
        if waited > self.timeout { Err(silent(last, self.timeout)) } else { Ok(()) }
    }

    fn has_left(&self, peer: usize) -> bool {
        self.sockets[peer].as_ref().is_some_and(|socket| {
            let mut polled = [PollFd::new(socket, PollFlags::empty())];
            poll(&mut polled, Some(&Timespec::default())).is_ok()
                && polled[0].revents().contains(PollFlags::HUP)
        })
    }
}

impl Transport for Local {
    fn claim(&mut self, round: u64) -> Result<()> {
        if let Some((claim, checked)) =
            self.claim.as_mut().filter(|(_, checked)| checked.elapsed() > RIVAL_PERIOD)
        {
            *checked = Instant::now();
            claim.check()?;
        }
        round
            .checked_sub(DEPTH as u64)
            .map_or(Ok(()), |last| self.wait_for(|control| &control.released.0, last))
    }

    fn can_claim_at_once(&self, round: u64) -> bool {
        let has_released = |last, peer| self.behind(|control| &control.released.0, last, peer).is_none();
        round.checked_sub(DEPTH as u64).is_none_or(|last| self.peers().all(|peer| has_released(last, peer)))
    }

    fn check_thread(&self) -> Result<()> {
        Ok(())
    }

    fn post(&mut self, round: u64, _: Parts) -> Result<()> {
        self.advance(|control| &control.posted.0, round);
        Ok(())
    }

    fn wait(&mut self, round: u64) -> Result<()> {
        self.wait_for(|control| &control.posted.0, round)
    }

    fn release(&mut self, round: u64) {
        self.advance(|control| &control.released.0, round);
    }

    fn outbox(&self, round: u64, rank: usize) -> *mut u8 {
        self.segments[rank].as_mut_ptr().wrapping_add(CONTROL + slot(round) * OUTBOX)
    }
}
