//! Messages over MPI.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mpi::raw::FromRaw;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};
use mpi::{Threading, environment, ffi};
use opwright_core::{Error, ErrorKind, Result, ensure};

use crate::group::Group;
use crate::interrupt;
use crate::messages::{Messenger, Mishap};
use crate::transport::{no_answer, poll_briefly};

mod startup;

/// Whether a message has been given up on. Finalising would then wait for the missing rank, whereas
/// leaving without it makes the launcher end the job.
static ABANDONED: AtomicBool = AtomicBool::new(false);

/// Held for every call into MPI, as `Threading::Serialized` asks.
fn serialized() -> MutexGuard<'static, ()> {
    static CALLS: Mutex<()> = Mutex::new(());
    CALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Below `MPI_THREAD_SERIALIZED`, which a plain `MPI_Init` does not give, only the main thread may call.
fn check_thread() -> Result<()> {
    ensure!(!environment::is_finalized(), Communication, "group", "MPI to be running", "it finalised");
    let level = environment::threading_support();
    let mut is_main = 0;
    // SAFETY: MPI is running, and any thread may ask this.
    unsafe { ffi::MPI_Is_thread_main(&raw mut is_main) };
    ensure!(
        level >= Threading::Serialized || is_main != 0,
        Value,
        "group",
        format!("the thread that initialised MPI, as its thread level is {level:?}"),
        "another; ask MPI_Init_thread for MPI_THREAD_SERIALIZED"
    );
    Ok(())
}

/// `MPI_Wait` has no timeout and spins, so this polls, and naps for longer the longer it has waited.
fn poll(mut complete: impl FnMut() -> bool, timeout: Duration) -> Result<(), Mishap> {
    let start = Instant::now();
    if poll_briefly(&mut complete) {
        return Ok(());
    }
    let mut next_check = interrupt::PERIOD;
    // Large messages move only while MPI is being called, so each nap is followed by a burst of calls.
    while !(0..32).any(|_| complete()) {
        let waited = start.elapsed();
        if waited > timeout {
            return Err(Mishap::Timeout);
        }
        if waited > next_check {
            interrupt::check().map_err(|_| Mishap::Interrupted)?;
            next_check = waited + interrupt::PERIOD;
        }
        std::thread::sleep((waited / 16).min(Duration::from_millis(1)));
    }
    Ok(())
}

/// As [`poll`], for a request, which cannot be taken back.
fn poll_request(complete: impl FnMut() -> bool, timeout: Duration) -> Result<(), Mishap> {
    poll(complete, timeout).inspect_err(|_| ABANDONED.store(true, Relaxed))
}

pub(crate) fn join(timeout: Duration) -> Result<Group> {
    let blame = |mishap| match mishap {
        Mishap::Interrupted => interrupt::error(),
        _ => Error::new(ErrorKind::Communication, "group", "every rank to join", no_answer(timeout)),
    };
    startup::begin()?;
    poll(startup::is_over, timeout).map_err(blame)?;
    check_thread()?;
    let communicator = duplicate_world(timeout).map_err(blame)?;
    let (rank, size) = {
        let _turn = serialized();
        (communicator.rank() as usize, communicator.size() as usize)
    };
    Group::over(Mpi(ManuallyDrop::new(communicator)), rank, size, timeout)
}

/// A communicator of its own keeps a group's messages apart from the program's, and from other groups'.
fn duplicate_world(timeout: Duration) -> Result<SimpleCommunicator, Mishap> {
    // MPI may write it at any time until the request completes, so it is leaked if that is given up on.
    let communicator = Box::into_raw(Box::new(MaybeUninit::<ffi::MPI_Comm>::uninit()));
    let mut request = MaybeUninit::uninit();
    {
        let _turn = serialized();
        // SAFETY: this thread may call MPI, and both results have room.
        unsafe { ffi::MPI_Comm_idup(ffi::RSMPI_COMM_WORLD, communicator.cast(), request.as_mut_ptr()) };
    }
    let complete = || {
        let _turn = serialized();
        let mut is_complete = 0;
        // SAFETY: the call above has written the request.
        unsafe { ffi::MPI_Test(request.as_mut_ptr(), &raw mut is_complete, ffi::RSMPI_STATUS_IGNORE) };
        is_complete != 0
    };
    poll_request(complete, timeout)?;
    let _turn = serialized();
    // SAFETY: the request is complete, so the box holds a new communicator that nothing else refers to.
    Ok(unsafe { SimpleCommunicator::from_raw(Box::from_raw(communicator).assume_init_read()) })
}

struct Mpi(ManuallyDrop<SimpleCommunicator>);

/// Dropping a request that is not complete would panic.
struct Pending(ManuallyDrop<Request<'static, [u8]>>);

// SAFETY: MPI's handles belong to the process, and every call on them is serialised.
unsafe impl Send for Mpi {}
// SAFETY: as for `Mpi`.
unsafe impl Send for Pending {}

// SAFETY: MPI leaves the buffer of a completed request alone.
unsafe impl Messenger for Mpi {
    const NAME: &'static str = "MPI";
    type Request = Pending;

    unsafe fn send(&mut self, to: usize, tag: usize, bytes: *const [u8]) -> Result<Pending, Mishap> {
        // SAFETY: the caller keeps the bytes for as long as the request lives.
        let (_turn, bytes) = (serialized(), unsafe { &*bytes });
        let request =
            self.0.process_at_rank(to as i32).immediate_send_with_tag(StaticScope, bytes, tag as i32);
        Ok(Pending(ManuallyDrop::new(request)))
    }

    unsafe fn receive(&mut self, from: usize, tag: usize, bytes: *mut [u8]) -> Result<Pending, Mishap> {
        // SAFETY: as in `send`.
        let (_turn, bytes) = (serialized(), unsafe { &mut *bytes });
        let source = self.0.process_at_rank(from as i32);
        Ok(Pending(ManuallyDrop::new(source.immediate_receive_into_with_tag(StaticScope, bytes, tag as i32))))
    }

    fn wait(&mut self, request: Pending, timeout: Duration) -> Result<(), Mishap> {
        let mut pending = Some(request.0);
        let complete = || {
            let _turn = serialized();
            pending = pending
                .take()
                .and_then(|request| ManuallyDrop::into_inner(request).test().err())
                .map(ManuallyDrop::new);
            pending.is_none()
        };
        poll_request(complete, timeout)
    }

    fn check_thread(&self) -> Result<()> {
        let _turn = serialized();
        check_thread()
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        let _turn = serialized();
        if !ABANDONED.load(Relaxed) && check_thread().is_ok() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
