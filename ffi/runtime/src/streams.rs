//! Streams. Work is done at once, on the caller's thread, unless the stream is busy.
//!
//! Only a collective makes it busy. It waits for the other ranks, and the caller may be the very thread
//! that is to start them, so it goes to a thread of the stream's own. What follows it queues there.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, LazyLock, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use opwright_abi::{Failure, Opaque, Status, catch};

use crate::devices::{self, DEVICES};
use crate::errors::{status, take_pending};
use crate::gpu;
use crate::handles::{Handles, lock};
use crate::tensor::Out;

type Work = Box<dyn FnOnce() -> Result<(), Failure> + Send>;

/// The way to a stream's thread, and the process that has that thread.
type Queue = (Sender<Work>, u32);

/// The child of a `fork` inherits a queue without its thread, so it can neither use nor close it.
fn forget_inherited(queue: &mut Option<Queue>) {
    std::mem::forget(queue.take_if(|(_, process)| *process != std::process::id()));
}

pub(crate) struct Stream {
    pub(crate) device: usize,
    /// Where all its work goes instead, if the device is a GPU.
    gpu: OnceLock<opwright_device::Stream>,
    /// The stream's thread starts with its first collective, and ends when this is dropped.
    queue: Mutex<Option<Queue>>,
    progress: Arc<(Mutex<Progress>, Condvar)>,
}

#[derive(Default)]
struct Progress {
    unfinished: usize,
    /// The first since the stream was last waited for.
    failure: Option<Failure>,
}

static CREATED: Handles<Arc<Stream>> = Handles::new();
static DEFAULTS: LazyLock<[Arc<Stream>; DEVICES]> = LazyLock::new(|| std::array::from_fn(Stream::new));

pub(crate) fn default_of(device: usize) -> Arc<Stream> {
    DEFAULTS[device].clone()
}

pub(crate) fn all() -> impl Iterator<Item = Arc<Stream>> {
    DEFAULTS.iter().cloned().chain(CREATED.all())
}

/// The stream that a handle stands for, or a failure with this status.
pub(crate) fn find(handle: Opaque, status: Status) -> Result<Arc<Stream>, Failure> {
    let found = if handle.is_null() { Some(default_of(devices::current())) } else { CREATED.get(handle) };
    let got = "one that was destroyed or never made";
    found.ok_or_else(|| Failure::refusal(status, "stream", "null or a live one", got))
}

/// The handle of a new stream that is this one of a GPU.
pub(crate) fn around(device: usize, gpu: opwright_device::Stream) -> Opaque {
    let stream = Stream::new(device);
    stream.gpu.get_or_init(|| gpu);
    CREATED.add(stream)
}

impl Stream {
    fn new(device: usize) -> Arc<Self> {
        Arc::new(Self { device, gpu: OnceLock::new(), queue: Mutex::default(), progress: Arc::default() })
    }

    /// The GPU's stream, which is made when it is first needed.
    pub(crate) fn gpu(&self) -> Result<Option<&opwright_device::Stream>, Failure> {
        if let (None, Some(card)) = (self.gpu.get(), gpu::card(self.device)?) {
            _ = self.gpu.set(opwright_device::Stream::on(card)?);
        }
        Ok(self.gpu.get())
    }

    pub(crate) fn is_busy(&self) -> bool {
        lock(&self.progress.0).unfinished > 0
    }

    /// Does `work` in its turn: now if that is possible, unless it is `deferred`.
    pub(crate) fn submit(
        &self,
        deferred: bool,
        work: impl FnOnce() -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        if !deferred && !self.is_busy() {
            return work();
        }
        let mut queue = lock(&self.queue);
        forget_inherited(&mut queue);
        let (sender, _) = match &mut *queue {
            Some(queue) => queue,
            none => none.insert((self.start()?, std::process::id())),
        };
        lock(&self.progress.0).unfinished += 1;
        sender.send(Box::new(work)).expect("the thread lasts as long as its queue");
        Ok(())
    }

    fn start(&self) -> Result<Sender<Work>, Failure> {
        let ((sender, queue), progress) = (channel::<Work>(), self.progress.clone());
        // Work that follows a failure is still done: other ranks may be waiting for it.
        let serve = move || {
            for work in queue {
                let failure = catch(work).err().map(|Failure { status, message }| {
                    Failure::new(status, if message.is_empty() { take_pending() } else { message })
                });
                let mut state = lock(&progress.0);
                (state.unfinished, state.failure) = (state.unfinished - 1, state.failure.take().or(failure));
                progress.1.notify_all();
            }
        };
        let unable =
            |error| Failure::new(Status::RUNTIME_ERROR, format!("cannot start the stream's thread: {error}"));
        std::thread::Builder::new().name("opwright stream".into()).spawn(serve).map_err(unable)?;
        Ok(sender)
    }

    /// Waits until it is idle, and takes the first failure of its deferred work.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Result<(), Failure> {
        if let Some(stream) = self.gpu.get() {
            return gpu::wait(stream, self.device);
        }
        let ((progress, changed), timeout) = (&*self.progress, timeout.unwrap_or(Duration::MAX));
        let waited = changed.wait_timeout_while(lock(progress), timeout, |state| state.unfinished > 0);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.unfinished > 0 {
            let message =
                format!("a collective is still unfinished after {timeout:?}; has every rank started it?");
            return Err(Failure::new(Status::RT_STREAM_SYNC_TIMEOUT, message));
        }
        state.failure.take().map_or(Ok(()), Err)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        forget_inherited(&mut lock(&self.queue));
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtCreateStream(stream: Option<&mut Out<Opaque>>) -> Status {
    status("aclrtCreateStream", || {
        devices::result("stream", stream)?.write(CREATED.add(Stream::new(devices::current())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSynchronizeStream(stream: Opaque) -> Status {
    status("aclrtSynchronizeStream", || find(stream, Status::RT_PARAM_INVALID)?.wait(None))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSynchronizeStreamWithTimeout(stream: Opaque, milliseconds: i32) -> Status {
    status("aclrtSynchronizeStreamWithTimeout", || {
        if milliseconds < -1 {
            return Err(Failure::refusal(
                Status::RT_PARAM_INVALID,
                "milliseconds",
                "-1 or more",
                milliseconds,
            ));
        }
        find(stream, Status::RT_PARAM_INVALID)?.wait(milliseconds.try_into().ok().map(Duration::from_millis))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSynchronizeDevice() -> Status {
    status("aclrtSynchronizeDevice", || {
        let own = all().filter(|stream| stream.device == devices::current());
        own.map(|stream| stream.wait(None)).collect::<Vec<_>>().into_iter().collect()
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtDestroyStream(stream: Opaque) -> Status {
    status("aclrtDestroyStream", || {
        Failure::unless_null(Status::INVALID_PARAM, "stream", (!stream.is_null()).then_some(()))?;
        let outcome = find(stream, Status::RT_PARAM_INVALID)?.wait(None);
        CREATED.remove(stream);
        outcome
    })
}
