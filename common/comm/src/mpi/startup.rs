//! Initialising and finalising MPI, for a program that has not.
//!
//! `MPI_Init_thread` waits for every rank, with no timeout and deaf to signals. So it gets a thread of its
//! own, which then stays, since MPI wants the same thread to finalise it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Barrier, Mutex, OnceLock, PoisonError};

use mpi::{Threading, environment};
use opwright_core::Result;

use super::{ABANDONED, serialized};
use crate::transport::unable;

/// The process that has the thread. A child of `fork` must not finalise its parent's MPI.
static PROCESS: OnceLock<u32> = OnceLock::new();
static INITIALISED: AtomicBool = AtomicBool::new(false);
/// The thread meets the exiting one before it finalises, and again afterwards.
static EXIT: Barrier = Barrier::new(2);

/// Starts initialising MPI, unless somebody has.
pub(super) fn begin() -> Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _turn = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
    if PROCESS.get().is_none() && !environment::is_initialized() {
        let thread = std::thread::Builder::new().name("opwright mpi".into());
        thread.spawn(keep_running).map_err(|error| unable("start a thread", error))?;
        PROCESS.get_or_init(std::process::id);
    }
    Ok(())
}

/// Whether what [`begin`] has started is done.
pub(super) fn is_over() -> bool {
    PROCESS.get().is_none() || INITIALISED.load(Acquire)
}

/// MPI cannot start twice, so it has to outlive every group.
fn keep_running() {
    extern "C" fn at_exit() {
        if PROCESS.get() == Some(&std::process::id()) {
            EXIT.wait();
            EXIT.wait();
        }
    }
    let Some(universe) = mpi::initialize_with_threading(Threading::Serialized) else {
        // The program has been quicker.
        return INITIALISED.store(true, Release);
    };
    std::mem::forget(universe);
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(at_exit) };
    INITIALISED.store(true, Release);

    EXIT.wait();
    let turn = serialized();
    if !ABANDONED.load(Relaxed) && !environment::is_finalized() {
        // SAFETY: this thread has initialised MPI, and the process is exiting.
        unsafe { mpi::ffi::MPI_Finalize() };
    }
    drop(turn);
    EXIT.wait();
}
