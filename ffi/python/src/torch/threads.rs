//! torch's intra-op threads, by its stable C functions.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use libloading::Library;
use opwright::Executor;

type Task = unsafe extern "C" fn(i64, i64, *mut c_void);

pub(super) struct Threads {
    parallel_for: unsafe extern "C" fn(i64, i64, i64, Task, *mut c_void) -> i32,
    count: unsafe extern "C" fn(*mut u32) -> i32,
}

impl Threads {
    pub(super) fn find(torch: &'static Library) -> Result<Self, libloading::Error> {
        // SAFETY: the types are those of `stable/c/shim.h`, and the library stays loaded.
        unsafe {
            Ok(Self {
                parallel_for: *torch.get("torch_parallel_for")?,
                count: *torch.get("torch_get_num_threads")?,
            })
        }
    }
}

impl Executor for Threads {
    fn threads(&self) -> usize {
        let mut count = 1;
        // SAFETY: it writes one number, or nothing.
        unsafe { (self.count)(&mut count) };
        count as usize
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        struct Job<'a> {
            worker: &'a (dyn Fn() + Sync),
            panic: Mutex<Option<Box<dyn Any + Send>>>,
        }
        unsafe extern "C" fn work(_begin: i64, _end: i64, job: *mut c_void) {
            // SAFETY: it is the job below, which outlives the parallel loop.
            let job = unsafe { &*job.cast::<Job>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(job.worker)) {
                *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
        }
        let job = Job { worker, panic: Mutex::new(None) };
        // SAFETY: `work` only shares the job and never unwinds. If torch fails, the context runs the tasks.
        unsafe { (self.parallel_for)(0, workers as i64, 1, work, (&raw const job).cast_mut().cast()) };
        if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }
}
