//! The worker threads, and how a job is handed to them.
//!
//! Each helper has a mailbox on a cache line of its own. The caller posts the job there, works on
//! it too, and then takes back every copy that was not picked up. So it never waits for a helper
//! that is parked or descheduled, only for one that is inside the job.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long an idle helper spins. It covers the gap between two operators of a model; waking a
/// parked thread costs 30 to 60 microseconds.
const SPIN: Duration = Duration::from_micros(200);

/// A mailbox holds one of these marks, or the address of a [`Job`].
const IDLE: *mut Job = null_mut();
const BUSY: *mut Job = std::ptr::without_provenance_mut(1);
const STOP: *mut Job = std::ptr::without_provenance_mut(2);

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
struct Mailbox(AtomicPtr<Job<'static>>);

pub(crate) struct Crew(Vec<(Arc<Mailbox>, JoinHandle<()>)>);

impl Crew {
    /// Starts as many of `helpers` threads as the system allows.
    pub(crate) fn start(helpers: usize) -> Self {
        let spawn = |index| {
            let mailbox = Arc::new(Mailbox(AtomicPtr::new(IDLE)));
            let own = Arc::clone(&mailbox);
            let thread = thread::Builder::new().name(format!("opwright-{index}")).spawn(move || serve(&own));
            Some((mailbox, thread.ok()?))
        };
        Self((1..=helpers).map_while(spawn).collect())
    }

    /// Runs `work` here and on up to `helpers` threads. A panic in any of them resumes here.
    pub(crate) fn run(&mut self, helpers: usize, work: &(dyn Fn() + Sync)) {
        let job = Job { work, panic: Mutex::new(None) };
        let address = std::ptr::from_ref(&job).cast_mut().cast::<Job<'static>>();
        let helpers = &self.0[..helpers.min(self.0.len())];
        for (mailbox, thread) in helpers {
            mailbox.0.store(address, Release);
            thread.thread().unpark();
        }
        job.run();
        for (mailbox, _) in helpers {
            if mailbox.0.compare_exchange(address, IDLE, Relaxed, Acquire).is_err() {
                let mut patience = Patience::new();
                while mailbox.0.load(Acquire) != IDLE {
                    patience.spin_until_spent();
                }
            }
        }
        if let Ok(Some(payload)) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for (mailbox, thread) in self.0.drain(..) {
            mailbox.0.store(STOP, Release);
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

fn serve(mailbox: &Mailbox) {
    let mut patience = Patience::new();
    loop {
        let posted = mailbox.0.load(Relaxed);
        if posted == STOP {
            return;
        }
        if posted == IDLE {
            if patience.spin_until_spent() {
                // `unpark` leaves a token, so a job posted since the load above is not slept through.
                thread::park();
                patience = Patience::new();
            }
        } else if mailbox.0.compare_exchange(posted, BUSY, AcqRel, Relaxed).is_ok() {
            // SAFETY: the job was still posted, and its caller now waits until the mailbox is idle.
            unsafe { &*posted }.run();
            mailbox.0.store(IDLE, Release);
            patience = Patience::new();
        }
    }
}

/// Counts down [`SPIN`] without reading the clock on every turn.
struct Patience {
    turns: u32,
    since: Option<Instant>,
}

impl Patience {
    fn new() -> Self {
        Self { turns: 0, since: None }
    }

    fn spin_until_spent(&mut self) -> bool {
        std::hint::spin_loop();
        self.turns = self.turns.wrapping_add(1);
        if !self.turns.is_multiple_of(256) {
            return false;
        }
        // With more threads than cores, the thread that is being waited for needs this one's.
        thread::yield_now();
        self.since.get_or_insert_with(Instant::now).elapsed() > SPIN
    }
}
