//! `opwright.Group`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use opwright::{Attempt, Error, ErrorKind, Messenger, Mishap, Value};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::argument::Handle;
use crate::error::Result;
use crate::interrupt;

/// One rank's membership of a group, for the operators that communicate.
///
/// All ranks must make the same calls in the same order. A call that fails on one rank fails on all. A rank
/// that waits more than `timeout` seconds for another raises a RuntimeError that names it, and the group is
/// then closed.
#[pyclass(frozen, weakref, extends = Handle, module = "opwright")]
pub(crate) struct Group {
    member: opwright::Group,
    /// What `torch.ops.opwright` takes in its place, as a graph can hold only plain values.
    #[pyo3(get)]
    key: String,
}

static JOINED: AtomicU64 = AtomicU64::new(0);

#[pymethods]
impl Group {
    /// Joins the processes or threads of this machine and this job that give the same name, through shared
    /// memory. It returns once all of them have joined.
    #[staticmethod]
    #[pyo3(signature = (name, rank, world_size, timeout = 30.0))]
    fn local(py: Python, name: &str, rank: i64, world_size: i64, timeout: f64) -> Result<Py<Self>> {
        let (rank, world_size) = (count("rank", rank)?, count("world_size", world_size)?);
        Self::join(py, timeout, |timeout| opwright::Group::local(name, rank, world_size, timeout))
    }

    /// Joins the ranks that `mpirun` started. It needs a build with the cargo feature `mpi`.
    #[staticmethod]
    #[pyo3(signature = (timeout = 30.0))]
    fn mpi(py: Python, timeout: f64) -> Result<Py<Self>> {
        Self::join(py, timeout, opwright::Group::mpi)
    }

    /// Joins the ranks of a `torch.distributed` process group, by default the whole world. It returns once
    /// all of them have joined.
    #[staticmethod]
    #[pyo3(signature = (process_group = None, timeout = 30.0))]
    fn from_torch(py: Python, process_group: Option<Bound<PyAny>>, timeout: f64) -> Result<Py<Self>> {
        let messenger = py.import("opwright._distributed")?.call_method1("Messenger", (process_group,))?;
        let (rank, size) =
            (messenger.getattr("rank")?.extract()?, messenger.getattr("world_size")?.extract()?);
        let identity = messenger.getattr("identity")?.extract()?;
        let transport = Distributed(messenger.clone().unbind());
        let mut identities = Vec::new();
        let group = Self::join(py, timeout, |timeout| {
            let group = opwright::Group::over(transport, rank, size, timeout)?;
            let mut session = group.begin(format_args!("Group.from_torch"), identity)?;
            identities.extend_from_slice(session.notes()?);
            session.finish()?;
            Ok(group)
        })?;
        messenger.call_method1("watch", (identities,))?;
        Ok(group)
    }

    /// This rank's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.member.rank()
    }

    /// How many ranks there are.
    #[getter]
    fn world_size(&self) -> usize {
        self.member.world_size()
    }

    /// Leaves the group. It waits for nobody, and may be called again.
    fn close(&self) -> Result<()> {
        Ok(self.member.close()?)
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    fn __exit__(&self, _kind: Bound<PyAny>, _value: Bound<PyAny>, _traceback: Bound<PyAny>) -> Result<()> {
        self.close()
    }

    fn __repr__(&self) -> String {
        format!("<opwright.Group: {:?}>", self.member)
    }
}

impl Group {
    /// Other ranks may be threads of this interpreter, so it lets them run.
    fn join(
        py: Python,
        timeout: f64,
        join: impl FnOnce(Duration) -> opwright::Result<opwright::Group> + Send,
    ) -> Result<Py<Self>> {
        let timeout = opwright::Group::timeout_from_seconds(timeout)?;
        let member = py.detach(|| join(timeout))?;
        // torch keeps compiled graphs on disk by their text, and their shapes depend on the number of ranks.
        let key =
            format!("group {} of {} ranks", JOINED.fetch_add(1, Ordering::Relaxed), member.world_size());
        let handle = PyClassInitializer::from(Handle((&member).into()));
        let group = Py::new(py, handle.add_subclass(Self { member, key }))?;
        py.import("opwright._collective")?.call_method1("remember", (&group,))?;
        Ok(group)
    }
}

/// Calls the function of a collective. Whatever it raises, the other ranks of its groups hear of it.
#[pyfunction]
pub(crate) fn call_collective<'py>(
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let group = |object: Bound<PyAny>| Some(Value::Handle(object.cast::<Handle>().ok()?.get().0.clone()));
    let given = args.iter().chain(keywords.iter().map(|(_, value)| value));
    let groups: Vec<Value<()>> = given.filter_map(group).collect();
    let attempt = Attempt::call(&groups);
    match function.call(args, Some(keywords)) {
        Ok(result) => {
            attempt.end(None);
            Ok(result)
        }
        Err(exception) => {
            let text = exception.to_string();
            function.py().detach(|| attempt.end(Some(&text)));
            Err(interrupt::take().unwrap_or(exception))
        }
    }
}

fn count(argument: &str, value: i64) -> opwright::Result<usize> {
    value.try_into().map_err(|_| Error::new(ErrorKind::Value, argument, "0 or more", value))
}

/// An `opwright._distributed.Messenger`.
struct Distributed(Py<PyAny>);

type Started = std::result::Result<Py<PyAny>, Mishap>;

impl Distributed {
    fn start(&self, method: &str, peer: usize, tag: usize, bytes: *const [u8]) -> Started {
        let args = (peer, tag, bytes.expose_provenance(), bytes.len());
        Python::attach(|py| self.0.call_method1(py, method, args).map_err(|error| mishap(py, error)))
    }
}

/// torch raises RuntimeErrors. Any other exception, such as a signal handler's, is for the caller.
fn mishap(py: Python, error: PyErr) -> Mishap {
    if error.is_instance_of::<PyRuntimeError>(py) {
        return Mishap::Failed(error.to_string());
    }
    interrupt::keep(error);
    Mishap::Interrupted
}

impl Drop for Distributed {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            // A group may be freed while an exception is on its way up.
            let raised = PyErr::take(py);
            _ = self.0.call_method0(py, "close");
            raised.into_iter().for_each(|raised| raised.restore(py));
        });
    }
}

// SAFETY: torch leaves the tensor of a completed work alone.
unsafe impl Messenger for Distributed {
    const NAME: &'static str = "torch.distributed";
    type Request = Py<PyAny>;

    unsafe fn send(&mut self, to: usize, tag: usize, bytes: *const [u8]) -> Started {
        self.start("send", to, tag, bytes)
    }

    unsafe fn receive(&mut self, from: usize, tag: usize, bytes: *mut [u8]) -> Started {
        self.start("receive", from, tag, bytes)
    }

    fn wait(&mut self, request: Py<PyAny>, timeout: Duration) -> std::result::Result<(), Mishap> {
        let in_time = Python::attach(|py| {
            let in_time = self.0.call_method1(py, intern!(py, "wait"), (request, timeout.as_secs_f64()));
            in_time.and_then(|in_time| in_time.is_truthy(py)).map_err(|error| mishap(py, error))
        })?;
        if in_time { Ok(()) } else { Err(Mishap::Timeout) }
    }
}
