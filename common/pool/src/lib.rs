//! Executors: a [`Pool`] for programs that have no threads to lend, and [`Team`] for those that lend OpenMP's.
//!
//! Decoding runs hundreds of parallel loops a token, each a few microseconds long, so workers spin
//! briefly after a job and park only when no other follows.
//!
//! ```
//! use std::sync::atomic::{AtomicUsize, Ordering};
//! use opwright_core::{Context, Split};
//!
//! let pool = opwright_pool::Pool::new(4);
//! let sum = AtomicUsize::new(0);
//! Context::new(&pool)?.for_each(Split::each(100, 4), |items| {
//!     sum.fetch_add(items.sum(), Ordering::Relaxed);
//! });
//! assert_eq!(sum.into_inner(), 4950);
//! # Ok::<(), opwright_core::Error>(())
//! ```

mod backoff;
mod cpus;
mod crew;
mod fork;
mod openmp;
mod team;

use std::sync::{Mutex, OnceLock, TryLockError};

use opwright_core::{Context, Error, ErrorKind, Executor, Result};

use crate::cpus::Allowance;
use crate::crew::Crew;
pub use crate::team::Team;

/// More threads than this is taken for a typing mistake.
const MAX_THREADS: usize = 4096;

/// The process's shared pool, with the instruction set that [`Context::new`] picks.
///
/// It has `OPWRIGHT_NUM_THREADS` threads, or else as many as the process's CPUs and the cgroup's
/// quota allow. Both variables are read once.
pub fn context() -> Result<Context<'static>> {
    static POOL: OnceLock<Pool> = OnceLock::new();
    static CONTEXT: OnceLock<Result<Context>> = OnceLock::new();
    CONTEXT
        .get_or_init(|| {
            default_threads().and_then(|threads| Context::new(POOL.get_or_init(|| Pool::new(threads))))
        })
        .clone()
}

fn default_threads() -> Result<usize> {
    let text = std::env::var_os("OPWRIGHT_NUM_THREADS").unwrap_or_default();
    let text = text.to_string_lossy();
    if text.trim().is_empty() {
        return Ok(Allowance::of_process().threads);
    }
    text.trim().parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads)).ok_or_else(|| {
        let expected = format!("a whole number from 1 to {MAX_THREADS}");
        Error::new(ErrorKind::Value, "OPWRIGHT_NUM_THREADS", expected, format!("{text:?}"))
    })
}

/// A pool whose threads start on first use, and start again in the child of a `fork`.
///
/// It serves one call at a time. A call that finds it busy runs on its own thread, with the same result.
pub struct Pool {
    threads: usize,
    /// The workers, and the value of [`fork::count`] when they started.
    crew: Mutex<Option<(Crew, usize)>>,
}

impl Pool {
    /// A pool in which `threads` work on a call, the caller among them.
    pub fn new(threads: usize) -> Self {
        fork::watch();
        Self { threads: threads.clamp(1, MAX_THREADS), crew: Mutex::new(None) }
    }

    /// As [`Executor::run`], having started enough helpers for `threads` to work at once.
    fn run_among(&self, threads: usize, workers: usize, worker: &(dyn Fn() + Sync)) {
        let mut crew = match self.crew.try_lock() {
            Ok(crew) => crew,
            // A job that panicked was still joined, so the crew is sound.
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return worker(),
        };
        forget_inherited(&mut crew);
        let (crew, _) = crew.get_or_insert_with(|| (Crew::default(), fork::count()));
        crew.grow(threads.clamp(1, self.threads) - 1);
        crew.run(workers.saturating_sub(1), worker);
    }
}

/// A child inherits the parent's crew without its threads, so it can neither use nor join it.
fn forget_inherited(crew: &mut Option<(Crew, usize)>) {
    std::mem::forget(crew.take_if(|(_, forks)| *forks != fork::count()));
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        self.run_among(self.threads, workers, worker);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        forget_inherited(self.crew.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner()));
    }
}
