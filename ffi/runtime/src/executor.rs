//! `aclOpExecutor`: a planned call between its two phases.
//!
//! A handle is a number that is never given out again, not an address. The second phase frees its
//! executor, so using one twice is an easy mistake, and this way it is an error instead of a crash.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use opwright_abi::{Failure, Job, Launch, Opaque, Status};

use crate::errors::status;

struct Executor {
    operator: &'static CStr,
    /// Threads that run one repeatable executor take turns.
    job: Mutex<Owned>,
    repeatable: AtomicBool,
}

struct Owned(Job);

// SAFETY: a job's functions may be called from any thread.
unsafe impl Send for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the job's only owner, and its last use.
        unsafe { (self.0.release)(self.0.state) };
    }
}

static LIVE: Mutex<BTreeMap<usize, Arc<Executor>>> = Mutex::new(BTreeMap::new());
static NEXT: AtomicUsize = AtomicUsize::new(1);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find(handle: Opaque, status_if_null: Status) -> Result<Arc<Executor>, Failure> {
    if handle.is_null() {
        return Err(Failure::new(status_if_null, "executor: expected a pointer, got null"));
    }
    let gone = "executor: expected a live one, got one that has run, was destroyed or was never made";
    lock(&LIVE).get(&handle.addr()).cloned().ok_or_else(|| Failure::new(Status::INNER, gone))
}

/// # Safety
/// `job` must be as [`Job`] describes it.
pub(crate) unsafe extern "C" fn create(job: Job) -> Opaque {
    // SAFETY: a job's name lasts as long as the process.
    let operator = unsafe { CStr::from_ptr(job.operator) };
    let executor = Executor { operator, job: Mutex::new(Owned(job)), repeatable: AtomicBool::new(false) };
    let number = NEXT.fetch_add(1, Relaxed);
    lock(&LIVE).insert(number, Arc::new(executor));
    std::ptr::without_provenance(number)
}

/// Runs on the calling thread, whatever the stream.
///
/// # Safety
/// `operator` must be a C string, and the workspace and the job's tensors valid memory.
pub(crate) unsafe extern "C" fn launch(operator: *const c_char, launch: Launch) -> Status {
    // SAFETY: the caller promises it.
    let operator = unsafe { CStr::from_ptr(operator) };
    status(&operator.to_string_lossy(), || {
        let executor = find(launch.executor, Status::PARAM_NULLPTR)?;
        if executor.operator != operator {
            let other = executor.operator.to_string_lossy();
            let message = format!("executor: expected one of this operator, got one of {other}");
            return Err(Failure::new(Status::PARAM_INVALID, message));
        }
        if !executor.repeatable.load(Relaxed) {
            lock(&LIVE).remove(&launch.executor.addr());
        }
        let Owned(job) = &*lock(&executor.job);
        // SAFETY: the lock keeps other threads out of the job, and the caller promises the memory.
        Failure::check(unsafe { (job.run)(job.state, launch.workspace, launch.workspace_size) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclSetAclOpExecutorRepeatable(executor: Opaque) -> Status {
    status("aclSetAclOpExecutorRepeatable", || {
        find(executor, Status::INNER_NULLPTR)?.repeatable.store(true, Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclDestroyAclOpExecutor(executor: Opaque) -> Status {
    status("aclDestroyAclOpExecutor", || {
        // Held until the table is unlocked, so that the job is not released under the lock.
        let _last = find(executor, Status::INNER_NULLPTR)?;
        lock(&LIVE).remove(&executor.addr());
        Ok(())
    })
}
