//! `opwright.Group`.

use std::time::{Duration, Instant};

use opwright::{Error, ErrorKind, Messenger, Mishap};
use pyo3::intern;
use pyo3::prelude::*;

use crate::argument::Handle;
use crate::error::Result;

/// One rank's membership of a group, for the operators that communicate.
///
/// All ranks must make the same calls in the same order. A rank that waits more than `timeout` seconds
/// for another raises a RuntimeError that names it, and the group is then closed.
#[pyclass(frozen, extends = Handle, module = "opwright")]
pub(crate) struct Group(opwright::Group);

#[pymethods]
impl Group {
    /// Joins the processes or threads of this machine that give the same name, through shared memory.
    /// It returns once all of them have joined.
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

    /// Joins the ranks of a `torch.distributed` process group, by default the whole world.
    #[staticmethod]
    #[pyo3(signature = (process_group = None, timeout = 30.0))]
    fn from_torch(py: Python, process_group: Option<Bound<PyAny>>, timeout: f64) -> Result<Py<Self>> {
        let messenger = py.import("opwright._distributed")?.call_method1("Messenger", (process_group,))?;
        let (rank, size) =
            (messenger.getattr("rank")?.extract()?, messenger.getattr("world_size")?.extract()?);
        let messenger = Distributed(messenger.unbind());
        Self::join(py, timeout, |timeout| opwright::Group::over(messenger, rank, size, timeout))
    }

    /// This rank's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many ranks there are.
    #[getter]
    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// Leaves the group. It waits for nobody, and may be called again.
    fn close(&self) -> Result<()> {
        Ok(self.0.close()?)
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    fn __exit__(&self, _kind: Bound<PyAny>, _value: Bound<PyAny>, _traceback: Bound<PyAny>) -> Result<()> {
        self.close()
    }

    fn __repr__(&self) -> String {
        format!("<opwright.Group: {:?}>", self.0)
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
        let group = py.detach(|| join(timeout))?;
        Ok(Py::new(py, PyClassInitializer::from(Handle((&group).into())).add_subclass(Self(group)))?)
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
        Python::attach(|py| {
            self.0.call_method1(py, method, args).map_err(|error| Mishap::Failed(error.to_string()))
        })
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

    fn wait(&mut self, work: Py<PyAny>, timeout: Duration) -> std::result::Result<(), Mishap> {
        let start = Instant::now();
        Python::attach(|py| {
            match self.0.call_method1(py, intern!(py, "wait"), (work, timeout.as_secs_f64())) {
                Ok(_) => Ok(()),
                // torch raises the same class for a timeout as for anything else.
                Err(_) if start.elapsed() >= timeout => Err(Mishap::Timeout),
                Err(error) => Err(Mishap::Failed(error.to_string())),
            }
        })
    }
}
