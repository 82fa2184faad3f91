//! `aclOpExecutor`: a planned call between its two phases.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use opwright_abi::{Binding, Failure, GpuStream, Job, Launch, Opaque, Receive, Status};

use crate::devices;
use crate::errors::status;
use crate::handles::{Handles, lock};
use crate::rebinding::Bindings;
use crate::streams;

pub(crate) struct Executor {
    operator: &'static CStr,
    workspace_size: u64,
    deferred: bool,
    is_collective: bool,
    /// Threads that run one repeatable executor take turns.
    job: Mutex<Owned>,
    pub(crate) bindings: Mutex<Bindings>,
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

static LIVE: Handles<Arc<Executor>> = Handles::new();

pub(crate) fn find(handle: Opaque, status_if_null: Status) -> Result<Arc<Executor>, Failure> {
    Failure::unless_null(status_if_null, "executor", (!handle.is_null()).then_some(()))?;
    let gone = "one that has run, was destroyed or was never made";
    LIVE.get(handle).ok_or_else(|| Failure::refusal(Status::INNER, "executor", "a live one", gone))
}

/// # Safety
/// `job` must be as [`Job`] describes it, and `bindings` point to `len` of them.
pub(crate) unsafe extern "C" fn create(job: Job, bindings: *const Binding, len: usize) -> Opaque {
    // SAFETY: a job's name lasts as long as the process, and the caller promises the bindings.
    let (operator, bindings) =
        unsafe { (CStr::from_ptr(job.operator), std::slice::from_raw_parts(bindings, len)) };
    LIVE.add(Arc::new(Executor {
        operator,
        workspace_size: job.workspace_size,
        deferred: job.deferred,
        is_collective: job.refuse.is_some(),
        job: Mutex::new(Owned(job)),
        bindings: Mutex::new(Bindings::new(bindings)),
        repeatable: AtomicBool::new(false),
    }))
}

/// What can be checked is checked at once, even if the job has to wait for its turn.
///
/// # Safety
/// `operator` must be a C string. The workspace and the job's tensors must be valid memory until the
/// stream has been waited for.
pub(crate) unsafe extern "C" fn launch(operator: *const c_char, launch: Launch) -> Status {
    // SAFETY: the caller promises it.
    let operator = unsafe { CStr::from_ptr(operator) };
    status(&operator.to_string_lossy(), || {
        let executor = find(launch.executor, Status::PARAM_NULLPTR)?;
        // SAFETY: the caller promises it.
        unsafe { executor.start(operator, launch) }.inspect_err(|failure| {
            // A failure without a message is the job's own, which has told the other ranks.
            if executor.is_collective && !failure.message.is_empty() {
                executor.refuse(operator, launch.stream, &failure.message);
            }
        })
    })
}

/// # Safety
/// `receive` must be safe to call with `to`.
pub(crate) unsafe extern "C" fn hand_over(handle: Opaque, receive: Receive, to: *mut c_void) -> Status {
    status("owProgramAddCall", || {
        let executor = find(handle, Status::PARAM_NULLPTR)?;
        if !executor.repeatable.load(Relaxed) {
            LIVE.remove(handle);
        }
        let addresses = lock(&executor.bindings).addresses();
        let Owned(job) = &*lock(&executor.job);
        // SAFETY: the lock keeps other threads out of the job, and the caller promises the rest.
        Failure::check(unsafe { receive(job, addresses.as_ptr(), to) })
    })
}

impl Executor {
    /// # Safety
    /// As for [`launch`].
    unsafe fn start(self: &Arc<Self>, operator: &CStr, launch: Launch) -> Result<(), Failure> {
        let executor = self.clone();
        if executor.operator != operator {
            let other = format!("one of {}", executor.operator.to_string_lossy());
            return Err(Failure::refusal(Status::PARAM_INVALID, "executor", "one of this operator", other));
        }
        if !executor.repeatable.load(Relaxed) {
            LIVE.remove(launch.executor);
        }
        let (given, needed) = (launch.workspace_size, executor.workspace_size);
        let lent = given == 0 || !launch.workspace.is_null();
        Failure::unless_null(Status::PARAM_NULLPTR, "workspace", lent.then_some(()))?;
        if given < needed {
            return Err(Failure::refusal(
                Status::PARAM_INVALID,
                "workspace",
                format!("at least {needed} bytes"),
                given,
            ));
        }

        let (addresses, workspace) =
            (lock(&executor.bindings).addresses(), launch.workspace.expose_provenance());
        if cfg!(feature = "ascend") {
            let (Owned(job), stream) =
                (&*lock(&executor.job), GpuStream { ordinal: 0, raw: launch.stream.cast_mut() });
            // SAFETY: as below. The stream is CANN's, and only the job looks at it.
            return Failure::check(unsafe {
                (job.run)(job.state, addresses.as_ptr(), launch.workspace, stream)
            });
        }
        let stream = streams::find(launch.stream, Status::RUNTIME_ERROR)?;
        let (ordinal, raw) =
            (stream.device as u16, stream.gpu()?.map_or(0, |gpu| gpu.as_raw().expose_provenance()));
        stream.submit(executor.deferred, move || {
            let stream = GpuStream { ordinal, raw: std::ptr::with_exposed_provenance_mut(raw) };
            let (Owned(job), workspace) =
                (&*lock(&executor.job), std::ptr::with_exposed_provenance_mut(workspace));
            // SAFETY: the lock keeps other threads out of the job, and the caller promises the memory.
            Failure::check(unsafe { (job.run)(job.state, addresses.as_ptr(), workspace, stream) })
        })
    }

    /// Tells the other ranks of a launch that has failed, at its place in the stream if it has one.
    fn refuse(self: &Arc<Self>, operator: &CStr, stream: Opaque, message: &str) {
        let refusal = |in_turn: bool| {
            let executor = self.clone();
            let message = message.to_owned();
            move || {
                let Owned(job) = &*lock(&executor.job);
                if let Some(refuse) = job.refuse {
                    // SAFETY: the lock keeps other threads out of the job, and the text is a string's.
                    unsafe { refuse(job.state, message.as_ptr(), message.len(), in_turn) };
                }
                Ok(())
            }
        };
        let stream = streams::find(stream, Status::RUNTIME_ERROR);
        let in_turn = stream.is_ok() && self.operator == operator;
        let stream = stream.unwrap_or_else(|_| streams::default_of(devices::current()));
        _ = stream.submit(self.deferred, refusal(in_turn)).or_else(|_| refusal(false)());
    }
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
        find(executor, Status::INNER_NULLPTR).map(|_| _ = LIVE.remove(executor))
    })
}
