//! Messages over MPI.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};
use mpi::{Threading, environment};
use opwright_core::{Result, ensure};

use crate::group::Group;
use crate::messages::{Messenger, Mishap};
use crate::transport::poll_briefly;

/// Whether a message has been given up on. Finalising would then wait for the missing rank, whereas
/// leaving without it makes the launcher end the job.
static ABANDONED: AtomicBool = AtomicBool::new(false);

/// Held for every call into MPI, as `Threading::Serialized` asks.
fn serialized() -> MutexGuard<'static, ()> {
    static CALLS: Mutex<()> = Mutex::new(());
    CALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn join(timeout: Duration) -> Result<Group> {
    extern "C" fn finalize() {
        if !ABANDONED.load(Relaxed) && !environment::is_finalized() {
            // SAFETY: MPI is initialised, and the process is exiting.
            unsafe { mpi::ffi::MPI_Finalize() };
        }
    }
    let communicator = {
        let _turn = serialized();
        ensure!(!environment::is_finalized(), Communication, "group", "MPI to be running", "it finalised");
        // MPI cannot start twice, so it has to outlive every group.
        if let Some((universe, _)) = mpi::initialize_with_threading(Threading::Serialized) {
            std::mem::forget(universe);
            // SAFETY: the handler is a plain function that does not unwind.
            unsafe { libc::atexit(finalize) };
        }
        // A communicator of its own keeps these messages apart from the program's.
        SimpleCommunicator::world().duplicate()
    };
    let (rank, size) = (communicator.rank() as usize, communicator.size() as usize);
    Group::over(Mpi(ManuallyDrop::new(communicator)), rank, size, timeout)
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

    /// `MPI_Wait` has no timeout and spins, so this polls, and naps for longer the longer it has waited.
    fn wait(&mut self, request: Pending, timeout: Duration) -> Result<(), Mishap> {
        let (start, mut pending) = (Instant::now(), Some(request.0));
        let mut complete = || {
            let _turn = serialized();
            pending = pending
                .take()
                .and_then(|request| ManuallyDrop::into_inner(request).test().err())
                .map(ManuallyDrop::new);
            pending.is_none()
        };
        if poll_briefly(&mut complete) {
            return Ok(());
        }
        // Large messages move only while MPI is being called, so each nap is followed by a burst of calls.
        while !(0..32).any(|_| complete()) {
            if start.elapsed() > timeout {
                ABANDONED.store(true, Relaxed);
                return Err(Mishap::Timeout);
            }
            std::thread::sleep((start.elapsed() / 16).min(Duration::from_millis(1)));
        }
        Ok(())
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        let _turn = serialized();
        if !ABANDONED.load(Relaxed) && !environment::is_finalized() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
