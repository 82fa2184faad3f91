//! Borrowing any library's tensors, and making results of the same kind.

use opwright::{Error, ErrorKind, Layout, View, ViewMut};
use opwright_core::{advise_huge_pages, ensure};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCapsule, PyDict, PyTuple};

use crate::array::Array;
use crate::dlpack::{self, LegacyManaged, Managed};
use crate::error::{Failure, Result};
use crate::torch::Torch;

/// A Python tensor whose memory stays in place while this lives.
#[derive(Clone)]
pub(crate) struct Borrowed<'py> {
    pub(crate) object: Bound<'py, PyAny>,
    pub(crate) torch: Option<&'static Torch>,
    pub(crate) layout: Layout,
    data: *mut u8,
    writable: bool,
    /// The DLPack capsule. It is never marked as used, so its own destructor ends the loan.
    _loan: Option<Bound<'py, PyCapsule>>,
}

impl<'py> Borrowed<'py> {
    /// Errors name `argument`.
    pub(crate) fn new(object: Bound<'py, PyAny>, argument: &str) -> Result<Self> {
        let borrowed = match Torch::of(&object) {
            Some(torch) => torch.describe(&object).map(|(data, layout)| Self {
                object,
                torch: Some(torch),
                layout,
                data,
                writable: true,
                _loan: None,
            }),
            None => Self::by_capsule(object),
        };
        borrowed.map_err(|failure| failure.amend(|error| error.of_argument(argument)))
    }

    fn by_capsule(object: Bound<'py, PyAny>) -> Result<Self> {
        static VERSIONED: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
            return Err(Failure::wrong_type("tensor", "a tensor (torch, NumPy or any with DLPack)", &object));
        };
        let keywords = VERSIONED.get_or_try_init(py, || {
            [("max_version", (dlpack::MAJOR_VERSION, 0))].into_py_dict(py).map(Bound::unbind)
        })?;
        let capsule = match export.call((), Some(keywords.bind(py))) {
            // The protocol's own way to tell a producer from before version 1.
            Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0(),
            other => other,
        };
        let capsule = capsule.map_err(|error| not_exported(py, error))?;
        let capsule = capsule.cast_into::<PyCapsule>().map_err(PyErr::from)?;

        let (description, flags) = if capsule.is_valid_checked(Some(dlpack::VERSIONED_CAPSULE)) {
            let managed = capsule.pointer_checked(Some(dlpack::VERSIONED_CAPSULE))?.cast::<Managed>();
            // SAFETY: a capsule of this name holds such a structure, of no later version than was asked for.
            let managed = unsafe { managed.as_ref() };
            (&managed.tensor, managed.flags)
        } else {
            let managed = capsule.pointer_checked(Some(dlpack::LEGACY_CAPSULE))?.cast::<LegacyManaged>();
            // SAFETY: a capsule of this name holds such a structure.
            (unsafe { &managed.as_ref().tensor }, 0)
        };
        // SAFETY: the capsule keeps the description whole.
        let (data, layout) = unsafe { description.read() }?;
        let writable = flags & (dlpack::READ_ONLY | dlpack::IS_COPY) == 0;
        Ok(Self { object, torch: None, layout, data, writable, _loan: Some(capsule) })
    }

    pub(crate) fn view(&self) -> View<'_> {
        // SAFETY: `self` keeps the memory alive. As for any extension that releases the GIL, keeping
        // other threads from writing it meanwhile is left to the program.
        unsafe { View::from_raw(self.data, self.layout) }
    }

    /// Errors name `argument`.
    pub(crate) fn view_mut(&self, argument: &str) -> opwright::Result<ViewMut<'_>> {
        ensure!(self.writable, Value, argument, "a tensor that can be written", "one that is read-only");
        // SAFETY: as in `view`. Other views of the memory are arguments, whose overlap the plan checks.
        unsafe { ViewMut::from_raw(self.data, self.layout) }.map_err(|error| error.of_argument(argument))
    }
}

/// The producer would not lend the tensor, as with a sparse one or one of the other byte order.
#[cold]
pub(crate) fn not_exported(py: Python, reason: PyErr) -> Failure {
    if !reason.is_instance_of::<PyException>(py) {
        return reason.into();
    }
    let reason = reason.value(py).to_string();
    let got = format!("one that it cannot ({})", reason.lines().next().unwrap_or_default());
    Error::new(ErrorKind::Type, "tensor", "a tensor that DLPack can describe", got).into()
}

/// The library that results belong to.
pub(crate) enum Library<'py> {
    Torch(&'static Torch),
    /// Holds `numpy.empty`. Older NumPy imports DLPack as read-only, so it allocates for itself.
    NumPy(Bound<'py, PyAny>),
    /// Holds the `from_dlpack` of an array API namespace.
    ArrayApi(Bound<'py, PyAny>),
    /// Results stay [`Array`]s.
    Unknown,
}

impl<'py> Library<'py> {
    pub(crate) fn of(tensor: &Borrowed<'py>) -> PyResult<Self> {
        static NUMPY: PyOnceLock<(Py<PyAny>, Py<PyAny>)> = PyOnceLock::new();
        if let Some(torch) = tensor.torch {
            return Ok(Self::Torch(torch));
        }
        let (object, py) = (&tensor.object, tensor.object.py());
        if NUMPY.get(py).is_none()
            && let Ok(numpy) = py.import("sys")?.getattr("modules")?.get_item("numpy")
        {
            _ = NUMPY.set(py, (numpy.getattr("ndarray")?.unbind(), numpy.getattr("empty")?.unbind()));
        }
        if let Some((ndarray, empty)) = NUMPY.get(py)
            && object.is_instance(ndarray.bind(py))?
        {
            return Ok(Self::NumPy(empty.bind(py).clone()));
        }
        Ok(match object.getattr_opt("__array_namespace__")? {
            Some(namespace) => Self::ArrayApi(namespace.call0()?.getattr("from_dlpack")?),
            None => Self::Unknown,
        })
    }

    /// A dense output for the kernel to fill. Errors name `output`.
    pub(crate) fn allocate(&self, py: Python<'py>, layout: &Layout, output: &str) -> Result<Borrowed<'py>> {
        let object = match self {
            Self::Torch(torch) => torch.allocate(py, layout),
            Self::NumPy(_) if layout.dtype() == opwright::DType::Bf16 => {
                Err(Error::new(ErrorKind::Type, output, "a dtype that NumPy has", layout).into())
            }
            Self::NumPy(empty) => {
                Ok(empty.call1((PyTuple::new(py, layout.shape())?, layout.dtype().long_name()))?)
            }
            Self::ArrayApi(_) | Self::Unknown => Array::zeros(py, layout),
        };
        let tensor =
            Borrowed::new(object.map_err(|failure| failure.amend(|e| e.of_argument(output)))?, output)?;
        advise_huge_pages(tensor.data, layout.bytes());
        Ok(tensor)
    }

    /// Hands over an output once it is filled: some libraries copy on import.
    pub(crate) fn adopt(&self, output: Borrowed<'py>) -> PyResult<Bound<'py, PyAny>> {
        if let Self::ArrayApi(from_dlpack) = self {
            from_dlpack.call1((output.object,))
        } else {
            Ok(output.object)
        }
    }
}
