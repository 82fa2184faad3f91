//! The worker threads, and how a job is handed to them.
//!
//! Each helper has a mailbox on a cache line of its own. The caller posts the job there, works on
//! it too, and then takes back every copy that was not picked up. So it never waits for a helper
//! that is parked or descheduled, only for one that is inside the job.
//!
//! On a busy machine an idle helper yields, so that it loses its core between jobs and not inside one.
//! The caller never yields, which would cost it a whole time slice. It sleeps if a helper is overdue.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::cpus::Cpus;

/// How long an idle helper spins. It covers the gap between two operators of a model; waking a
/// parked thread costs 30 to 60 microseconds.
const SPIN: Duration = Duration::from_micros(200);

/// A mailbox holds one of these marks, or the address of a [`Job`].
const IDLE: *mut Job = null_mut();
const BUSY: *mut Job = std::ptr::without_provenance_mut(1);
const STOP: *mut Job = std::ptr::without_provenance_mut(2);
/// As [`BUSY`], and the caller sleeps until the helper wakes it.
const AWAITED: *mut Job = std::ptr::without_provenance_mut(3);

struct Job<'a> {
    work: &'a (dyn Fn() + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn run(&self) {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(self.work)) {
            *self.panic.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) = Some(payload);
        }
    }
}

/// Two lines, because processors prefetch them in pairs.
#[repr(align(128))]
struct Mailbox {
    state: AtomicPtr<Job<'static>>,
    lock: Mutex<()>,
    finished: Condvar,
}

impl Mailbox {
    /// Waits for the helper to leave its job, and spins for at most `limit`.
    fn wait(&self, limit: Duration) {
        let mut spinner = Spinner::default();
        while self.state.load(Acquire) != IDLE {
            if spinner.spin().is_some_and(|spun| spun > limit) {
                let lock = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
                _ = self.state.compare_exchange(BUSY, AWAITED, Relaxed, Relaxed);
                drop(self.finished.wait_while(lock, |()| self.state.load(Relaxed) == AWAITED));
            }
        }
    }

    fn finish(&self) {
        if self.state.swap(IDLE, Release) == AWAITED {
            // The caller holds the lock until it sleeps.
            drop(self.lock.lock());
            self.finished.notify_one();
        }
    }
}

#[derive(Default)]
pub(crate) struct Crew {
    helpers: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
    /// How many were asked for, which is more if the system refused some.
    wanted: usize,
}

impl Crew {
    /// Starts threads until there are `helpers`, or as many as the system allows.
    pub(crate) fn grow(&mut self, helpers: usize) {
        if helpers <= self.wanted {
            return;
        }
        let cpus = Cpus::of_process();
        let spawn = |index| {
            let state = AtomicPtr::new(IDLE);
            let mailbox = Arc::new(Mailbox { state, lock: Mutex::new(()), finished: Condvar::new() });
            let own = Arc::clone(&mailbox);
            let thread = thread::Builder::new().name(format!("opwright-{index}")).spawn(move || serve(&own));
            let thread = thread.ok()?;
            cpus.inspect(|cpus| cpus.bind(&thread));
            Some((mailbox, thread))
        };
        self.helpers.extend((self.helpers.len() + 1..=helpers).map_while(spawn));
        self.wanted = helpers;
    }

    /// Runs `work` here and on up to `helpers` threads. A panic in any of them resumes here.
    pub(crate) fn run(&mut self, helpers: usize, work: &(dyn Fn() + Sync)) {
        let job = Job { work, panic: Mutex::new(None) };
        let address = std::ptr::from_ref(&job).cast_mut().cast::<Job<'static>>();
        let helpers = &self.helpers[..helpers.min(self.helpers.len())];
        for (mailbox, thread) in helpers {
            mailbox.state.store(address, Release);
            thread.thread().unpark();
        }
        let start = Instant::now();
        job.run();
        // A helper that is running has one task left, which is about an eighth of a thread's share.
        let overdue = SPIN + start.elapsed() / 4;
        for (mailbox, _) in helpers {
            if mailbox.state.compare_exchange(address, IDLE, Relaxed, Acquire).is_err() {
                mailbox.wait(overdue);
            }
        }
        if let Ok(Some(payload)) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for (mailbox, thread) in self.helpers.drain(..) {
            mailbox.state.store(STOP, Release);
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

fn serve(mailbox: &Mailbox) {
    let mut spinner = Spinner::default();
    loop {
        let posted = mailbox.state.load(Relaxed);
        if posted == STOP {
            return;
        }
        if posted == IDLE {
            match spinner.spin() {
                Some(spun) if spun > SPIN => {
                    // `unpark` leaves a token, so a job posted since the load above is not slept through.
                    thread::park();
                    spinner = Spinner::default();
                }
                Some(_) => thread::yield_now(),
                None => {}
            }
        } else if mailbox.state.compare_exchange(posted, BUSY, AcqRel, Relaxed).is_ok() {
            // SAFETY: the job was still posted, and its caller now waits until the mailbox is idle.
            unsafe { &*posted }.run();
            mailbox.finish();
            spinner = Spinner::default();
        }
    }
}

/// Times a spinning wait without reading the clock on every turn.
#[derive(Default)]
struct Spinner {
    turns: u32,
    since: Option<Instant>,
}

impl Spinner {
    /// One turn. Every few microseconds it tells how long the wait has lasted.
    fn spin(&mut self) -> Option<Duration> {
        std::hint::spin_loop();
        self.turns = self.turns.wrapping_add(1);
        self.turns.is_multiple_of(256).then(|| self.since.get_or_insert_with(Instant::now).elapsed())
    }
}
