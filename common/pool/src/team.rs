//! Borrowing a host's OpenMP threads, for as long as that pays.
//!
//! On an idle machine they are the fastest: they spin between the host's own loops, and a second pool would
//! fight them for the cores. But each of their loops ends in a barrier that all must reach, so one thread
//! without a core costs a time slice a loop. A [`Pool`] waits only for threads that have taken a task.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use opwright_core::Executor;

use crate::backoff::{Backoff, Timing, Work};
use crate::cpus::Allowance;
use crate::openmp::SpinBrake;
use crate::{MAX_THREADS, Pool, fork};

/// Wraps an executor whose loops are OpenMP parallel regions.
///
/// Loops move to a pool of the calling thread, with no more threads than the host allows:
/// - for a while, when the team's barrier stalls;
/// - when the team is larger than the cgroup's CPU quota;
/// - on the thread that came through a `fork`, whose team would never answer.
///
/// Meanwhile the team does not spin, so the host's own loops do not collapse either.
pub struct Team<E> {
    host: E,
    brake: Option<SpinBrake>,
}

/// OpenMP gives each calling thread a team of its own, and so does this.
struct Caller {
    pool: Pool,
    backoff: Cell<Backoff>,
    allowance: Cell<Allowance>,
    /// The value of [`fork::count`] when this thread had a team, or `None` if it never had.
    forks: Option<usize>,
}

thread_local! {
    static CALLER: Caller = Caller {
        pool: Pool::new(MAX_THREADS),
        backoff: Cell::default(),
        allowance: Cell::new(Allowance::of_process()),
        forks: (!fork::made_this_thread()).then(fork::count),
    };
}

impl<E: Executor> Team<E> {
    /// The host's OpenMP runtime must be loaded already.
    pub fn new(host: E) -> Self {
        fork::watch();
        Self { host, brake: SpinBrake::find() }
    }

    fn run_work(&self, work: Work, workers: usize, worker: &(dyn Fn() + Sync)) {
        // It is gone only while the thread is ending.
        CALLER.try_with(|caller| self.run_as(caller, work, workers, worker)).unwrap_or_else(|_| worker());
    }

    fn run_as(&self, caller: &Caller, work: Work, workers: usize, worker: &(dyn Fn() + Sync)) {
        let start = Instant::now();
        let mut backoff = caller.backoff.get();
        if !backoff.is_paused(start) {
            let allowance = caller.allowance.get();
            let exceeds_quota = allowance.is_quota && self.host.threads() > allowance.threads;
            if !exceeds_quota && caller.forks == Some(fork::count()) {
                let timing = self.run_on_host(work, start, workers, worker);
                let stalls = backoff.record(timing);
                caller.backoff.set(backoff);
                if stalls {
                    self.pause(caller, timing.end);
                }
                return;
            }
            self.pause(caller, start);
        }
        let workers = workers.min(self.host.threads()).min(caller.allowance.get().threads);
        caller.pool.run_among(workers, workers, worker);
    }

    fn run_on_host(&self, work: Work, start: Instant, workers: usize, worker: &(dyn Fn() + Sync)) -> Timing {
        let nanoseconds = AtomicU64::new(0);
        self.host.run(workers, &|| {
            worker();
            if nanoseconds.load(Relaxed) == 0 {
                _ = nanoseconds.compare_exchange(0, start.elapsed().as_nanos() as u64, Relaxed, Relaxed);
            }
        });
        let drained = start + Duration::from_nanos(nanoseconds.into_inner());
        Timing { work, start, drained, end: Instant::now() }
    }

    #[cold]
    fn pause(&self, caller: &Caller, now: Instant) {
        let mut backoff = caller.backoff.get();
        let end = backoff.pause(now);
        caller.backoff.set(backoff);
        caller.allowance.set(Allowance::of_process());
        if let Some(brake) = self.brake {
            brake.hold(self.host.threads(), end);
        }
    }
}

impl<E: Executor> Executor for Team<E> {
    fn threads(&self) -> usize {
        self.host.threads()
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        self.run_work(Work::Loop, workers, worker);
    }

    fn run_region(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        self.run_work(Work::Region, workers, worker);
    }

    /// Every loop wakes the whole team, and its barrier takes longer with each thread. A quarter is an
    /// estimate: a worker's least share is 2 µs, and a barrier costs under 0.5 µs a thread.
    fn min_workers(&self) -> usize {
        (self.host.threads() / 4).max(2)
    }
}
