//! This library's side of the runtime: its services, its error text and its threads.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};

use opwright::cuda::{Card, Runtime};
use opwright::{Context, Executor, Hardware};
use opwright_abi::{Failure, GpuStream, Opaque, RUNTIME_LIBRARY, Services, Status, VERSION, catch};

unsafe extern "C" {
    safe fn owrtServices() -> *const Services;
}

/// Runs the body of a C function, and reports its failure.
pub(crate) fn status(body: impl FnOnce(&'static Services) -> Result<(), Failure>) -> Status {
    let table = owrtServices();
    // SAFETY: the table is static, and every version of it starts with these two members.
    let (version, report) = unsafe { ((*table).version, (*table).report) };
    let result = if version != VERSION {
        let message = format!("this process has loaded the {RUNTIME_LIBRARY} of another release of opwright");
        Err(Failure::new(Status::INNER, message))
    } else {
        // SAFETY: the table is of this version.
        catch(|| body(unsafe { &*table }))
    };
    let Err(Failure { status, message }) = result else { return Status::SUCCESS };
    if !message.is_empty() {
        // SAFETY: the pointer and length are a string's.
        unsafe { report(message.as_ptr(), message.len()) };
    }
    status
}

/// The runtime's pool, with the instruction set that `Context::new` picks.
pub(crate) fn context(services: &'static Services) -> Result<Context<'static>, Failure> {
    static POOL: OnceLock<Pool> = OnceLock::new();
    static CONTEXT: OnceLock<opwright::Result<Context>> = OnceLock::new();
    let mut threads = 0;
    Failure::check((services.threads)(&mut threads))?;
    Ok(CONTEXT.get_or_init(|| Context::new(POOL.get_or_init(|| Pool { services, threads }))).clone()?)
}

/// What the calling thread's calls are planned for.
pub(crate) fn hardware(services: &'static Services) -> Result<Hardware, Failure> {
    let cpu = context(services)?.hardware();
    Ok(if cfg!(feature = "ascend") {
        crate::npu::card()?.npu.into()
    } else {
        gpu(services)?.map_or(cpu, |card| card.gpu.into())
    })
}

/// The calling thread's GPU, unless every device is the host.
fn gpu(services: &Services) -> Result<Option<&'static Card>, Failure> {
    extern "C" fn faults(stream: GpuStream) -> Status {
        status(|_| Ok(card(stream.ordinal)?.take_fault_of(stream.raw)?))
    }
    let mut ordinal = -1;
    Failure::check((services.gpu)(&mut ordinal, faults))?;
    Ok(u16::try_from(ordinal).ok().map(card).transpose()?)
}

pub(crate) fn card(ordinal: u16) -> opwright::Result<&'static Card> {
    Runtime::linked()?.card(ordinal)
}

struct Pool {
    services: &'static Services,
    threads: usize,
}

/// A panic must not unwind into the runtime, so it is carried around it.
struct Work<'a> {
    worker: &'a (dyn Fn() + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn enter(work: Opaque) {
            // SAFETY: it is the `Work` below, which outlasts the call of `parallel`.
            let work = unsafe { &*work.cast::<Work>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(work.worker))
                && let Ok(mut slot) = work.panic.lock()
            {
                *slot = Some(panic);
            }
        }
        let work = Work { worker, panic: Mutex::new(None) };
        // SAFETY: `Work` is `Sync`, and `parallel` returns only when every worker has.
        unsafe { (self.services.parallel)(workers, enter, (&raw const work).cast()) };
        if let Ok(Some(panic)) = work.panic.into_inner() {
            resume_unwind(panic);
        }
    }
}
