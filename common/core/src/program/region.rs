//! One parallel region for many loops.
//!
//! The first thread to enter *leads*: it runs the work, on an executor whose loops go to whichever *followers* have
//! come. A loop never waits for a follower that has not joined it. So the host's pool may start the threads late or one
//! after another, and a follower that has lost its core holds up only a task that it has claimed.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::context::{Context, Executor};

// The fields of `Region::state`.
/// How many followers are inside the loop.
const INSIDE: u64 = 0xffff;
/// How many may join it. With none, it is closed.
const SEATS: u64 = INSIDE << 16;
/// The leader sleeps until the last of them wakes it.
const AWAITED: u64 = 1 << 32;
const ENDED: u64 = 1 << 33;
/// The higher bits count the loops.
const LOOP: u64 = 1 << 34;

/// Turns of a spinning wait between two looks at the clock or offers of the core: a few microseconds.
const TURNS: u32 = 256;
/// How long the leader spins for a follower, beyond the share of the loop that a task may take.
const PATIENCE: Duration = Duration::from_micros(200);

type Worker<'a> = &'a (dyn Fn() + Sync);

/// Two cache lines of its own, because processors prefetch them in pairs.
#[repr(align(128))]
#[derive(Default)]
struct Region {
    state: AtomicU64,
    /// The address of the open loop's [`Worker`].
    worker: AtomicPtr<()>,
    threads: usize,
    /// What a follower has panicked with. The leader also sleeps on this lock.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    left: Condvar,
}

/// Calls `work` once, with a context whose loops share one region of up to `workers` of this context's threads.
pub(super) fn run(context: &Context, workers: usize, work: &(dyn Fn(&Context) + Sync)) {
    let threads = workers.min(context.executor().threads()).min(INSIDE as usize);
    if threads < 2 {
        return work(context);
    }
    let region = Region { threads, ..Region::default() };
    let arrivals = AtomicUsize::new(0);
    let enter = || match arrivals.fetch_add(1, Relaxed) {
        0 => {
            let _end = End(&region);
            work(&Context::with_token(&region, context.token()));
        }
        seat if seat < threads => region.follow(seat as u64),
        _ => {}
    };
    context.executor().run_region(threads, &enter);
    // A faulty executor may have called nobody.
    if arrivals.load(Relaxed) == 0 {
        enter();
    }
}

/// Lets the followers go, also if the leader panics.
struct End<'a>(&'a Region);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_or(ENDED, Release);
    }
}

impl Region {
    /// Seats count from one.
    fn follow(&self, seat: u64) {
        let has_seat = |state: u64| seat <= (state & SEATS) >> SEATS.trailing_zeros();
        let mut last_loop = 0;
        let mut turns = 0u32;
        loop {
            let state = self.state.load(Relaxed);
            if state & ENDED != 0 {
                return;
            }
            if !has_seat(state) || state / LOOP == last_loop {
                turns = turns.wrapping_add(1);
                // On a busy machine it so loses its core between two loops, and not inside one.
                if turns.is_multiple_of(TURNS) {
                    std::thread::yield_now()
                } else {
                    std::hint::spin_loop()
                }
                continue;
            }
            let state = self.state.fetch_add(1, Acquire);
            if has_seat(state) {
                // SAFETY: the loop was open, and the leader keeps its worker until nobody is inside.
                self.work(unsafe { *self.worker.load(Relaxed).cast::<Worker>() });
            }
            if self.state.fetch_sub(1, Release) & (AWAITED | INSIDE) == AWAITED | 1 {
                // The leader holds the lock until it sleeps.
                drop(self.panic.lock());
                self.left.notify_one();
            }
            (last_loop, turns) = (state / LOOP, 0);
        }
    }

    fn work(&self, worker: Worker) {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(worker)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }

    /// Waits until no follower is inside the loop, which is closed and began at `start`.
    fn wait(&self, start: Instant) {
        let is_empty = || self.state.load(Acquire) & INSIDE == 0;
        let mut deadline = None;
        loop {
            for _ in 0..TURNS {
                if is_empty() {
                    return;
                }
                std::hint::spin_loop();
            }
            // A follower that is running has one task left, which is about an eighth of a thread's share.
            let now = Instant::now();
            if now > *deadline.get_or_insert(now + PATIENCE + (now - start) / 4) {
                break;
            }
        }
        let lock = self.panic.lock().unwrap_or_else(PoisonError::into_inner);
        self.state.fetch_or(AWAITED, Relaxed);
        drop(self.left.wait_while(lock, |_| !is_empty()));
        self.state.fetch_and(!AWAITED, Relaxed);
    }
}

impl Executor for Region {
    fn threads(&self) -> usize {
        self.threads
    }

    /// Only the leader calls it: kernels start no loop inside another.
    fn run(&self, workers: usize, worker: Worker) {
        assert!(self.state.load(Relaxed) & SEATS == 0, "a parallel loop inside another");
        let seats = workers.clamp(1, self.threads) as u64 - 1;
        self.worker.store((&raw const worker).cast_mut().cast(), Relaxed);
        self.state.fetch_add(LOOP + (seats << SEATS.trailing_zeros()), Release);
        let start = Instant::now();
        self.work(worker);
        self.state.fetch_and(!SEATS, AcqRel);
        self.wait(start);
        if let Some(payload) = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            panic::resume_unwind(payload);
        }
    }
}
