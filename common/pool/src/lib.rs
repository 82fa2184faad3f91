//! The [`Executor`] for programs that have no thread pool of their own.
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

mod crew;

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, Once, OnceLock, TryLockError};

use opwright_core::{Context, Error, ErrorKind, Executor, Result};

use crate::crew::Crew;

/// More threads than this is taken for a typing mistake.
const MAX_THREADS: usize = 4096;

/// How many forks separate this process from the one that first made a pool.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process's shared pool, with the instruction set that [`Context::new`] picks.
///
/// It has `OPWRIGHT_NUM_THREADS` threads, or else as many as the affinity mask and the cgroup's CPU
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
        return Ok(std::thread::available_parallelism().map_or(1, NonZero::get));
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
    /// The workers, and the value of [`FORKS`] when they started.
    crew: Mutex<Option<(Crew, usize)>>,
}

impl Pool {
    /// A pool in which `threads` work on a call, the caller among them.
    pub fn new(threads: usize) -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed in the child of a fork.
        REGISTER.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(count_fork)) });
        Self { threads: threads.clamp(1, MAX_THREADS), crew: Mutex::new(None) }
    }
}

/// A child inherits the parent's crew without its threads, so it can neither use nor join it.
fn forget_inherited(crew: &mut Option<(Crew, usize)>) {
    std::mem::forget(crew.take_if(|(_, forks)| *forks != FORKS.load(Relaxed)));
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        let mut crew = match self.crew.try_lock() {
            Ok(crew) => crew,
            // A job that panicked was still joined, so the crew is sound.
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return worker(),
        };
        forget_inherited(&mut crew);
        let (crew, _) = crew.get_or_insert_with(|| (Crew::start(self.threads - 1), FORKS.load(Relaxed)));
        crew.run(workers.saturating_sub(1), worker);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        forget_inherited(self.crew.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner()));
    }
}
