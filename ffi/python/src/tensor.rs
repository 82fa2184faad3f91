//! Borrowing any library's tensors, and making results of the same kind.

use opwright::{DType, Device, Error, ErrorKind, Layout, View, ViewMut};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCapsule, PyDict, PyTuple};

use crate::array::Array;
use crate::dlpack::{self, Description, LegacyManaged, Managed};
use crate::error::{Failure, Result};
use crate::torch::{Lazy, Resolved, Torch};

/// Keeps the memory of a Python tensor in place.
pub(crate) struct Owner<'py> {
    pub(crate) object: Bound<'py, PyAny>,
    pub(crate) torch: Option<&'static Torch>,
    pub(crate) is_written: bool,
    is_read_only: bool,
    /// The DLPack capsule. It is never marked as used, so its own destructor ends the loan.
    _loan: Option<Bound<'py, PyCapsule>>,
    /// What is viewed in place of a lazy tensor.
    resolved: Option<Resolved<'py>>,
}

impl Owner<'_> {
    /// Refuses a tensor that autograd could not be told the writing of.
    pub(crate) fn check_not_frozen(&self, argument: &str) -> Result<()> {
        if self.torch.map_or(Ok(false), |torch| torch.is_frozen(&self.object))? {
            return Err(not_writable(argument, "an inference tensor outside inference mode"));
        }
        Ok(())
    }

    /// Hands what the kernel wrote to the tensor itself, and tells autograd.
    pub(crate) fn finish_writing(&self) -> PyResult<()> {
        match (&self.resolved, self.torch) {
            (Some(resolved), _) => self.object.call_method1("copy_", (&resolved.copy,)).map(drop),
            (None, Some(torch)) => torch.mark_written(&self.object),
            _ => Ok(()),
        }
    }
}

#[cold]
fn not_writable(argument: &str, got: &str) -> Failure {
    Error::new(ErrorKind::Value, argument, "a tensor that can be written", got).into()
}

/// Views a tensor, and adds its owner to `owners`. Errors name `argument`.
///
/// # Safety
/// The view must not be used once its owner is dropped. As with any extension that releases the GIL,
/// keeping other threads from writing the tensor meanwhile is left to the program.
#[inline]
pub(crate) unsafe fn borrow<'py>(
    object: Bound<'py, PyAny>,
    argument: &str,
    owners: &mut Vec<Owner<'py>>,
) -> Result<View<'py>> {
    let named = |error: Error| error.of_argument(argument);
    let torch = Torch::of(&object);
    let described = match torch {
        Some(torch) => {
            torch.describe(&object).map(|(description, resolved)| (description, 0, None, resolved))
        }
        None => export(&object).map(|(description, flags, loan)| (description, flags, Some(loan), None)),
    };
    let (description, flags, _loan, resolved) = described.map_err(|failure| failure.amend(named))?;
    let is_read_only = flags & (dlpack::READ_ONLY | dlpack::IS_COPY) != 0
        || resolved.as_ref().is_some_and(|resolved| resolved.kind == Lazy::Zero);
    owners.push(Owner { object, torch, is_written: false, is_read_only, _loan, resolved });
    // SAFETY: the description is fresh, and the caller answers for the elements.
    unsafe { description.view() }.map_err(|error| named(error).into())
}

/// As [`borrow`], for writing.
///
/// # Safety
/// As for [`borrow`]. Other views of the memory may only be arguments of the same call.
#[inline]
pub(crate) unsafe fn borrow_mut<'py>(
    object: Bound<'py, PyAny>,
    argument: &str,
    owners: &mut Vec<Owner<'py>>,
) -> Result<ViewMut<'py>> {
    // SAFETY: the caller's promise.
    let view = unsafe { borrow(object, argument, owners) }?;
    let owner = owners.last_mut().expect("`borrow` has added one");
    if owner.is_read_only {
        return Err(not_writable(argument, "one that is read-only"));
    }
    owner.is_written = true;
    // SAFETY: the producer allows writing, and the caller answers for other views.
    unsafe { ViewMut::from_raw(view.as_ptr().cast_mut(), *view.layout()) }
        .map_err(|error| error.of_argument(argument).into())
}

/// What torch may take over by DLPack, in place of another library's tensor. torch itself would ignore
/// that it is read-only, cannot hold negative strides, and would not notice a write before `backward`.
/// So one that is only read is copied.
pub(crate) fn for_torch<'py>(
    object: Bound<'py, PyAny>,
    argument: &str,
    is_written: bool,
) -> Result<Bound<'py, PyAny>> {
    let mut owners = Vec::new();
    if !is_written {
        // SAFETY: `owners` outlives the view.
        let view = unsafe { borrow(object.clone(), argument, &mut owners) }?;
        let copy = view.to_tensor().map_err(|error| error.of_argument(argument))?;
        return Ok(Bound::new(object.py(), Array::from(copy))?.into_any());
    }
    // SAFETY: only the layout is read.
    let layout = *unsafe { borrow_mut(object.clone(), argument, &mut owners) }?;
    if layout.strides().iter().any(|&stride| stride < 0) {
        let expected = "no negative stride in a call that torch has to see";
        return Err(Error::new(ErrorKind::Value, argument, expected, format!("{layout:?}")).into());
    }
    Ok(object)
}

/// Calls `__dlpack__`. Returns the description, its flags, and the capsule that keeps it valid.
fn export<'py>(object: &Bound<'py, PyAny>) -> Result<(Description, u64, Bound<'py, PyCapsule>)> {
    static VERSIONED: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        return Err(Failure::wrong_type("tensor", "a tensor (torch, NumPy or any with DLPack)", object));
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

    if capsule.is_valid_checked(Some(dlpack::VERSIONED_CAPSULE)) {
        let managed = capsule.pointer_checked(Some(dlpack::VERSIONED_CAPSULE))?.cast::<Managed>();
        // SAFETY: in every version, what a capsule of this name holds starts with the version.
        let [major, minor] = unsafe { managed.cast::<[u32; 2]>().read() };
        if major != dlpack::MAJOR_VERSION {
            let expected = format!("a tensor of DLPack {}", dlpack::MAJOR_VERSION);
            return Err(
                Error::new(ErrorKind::Type, "tensor", expected, format!("one of {major}.{minor}")).into()
            );
        }
        // SAFETY: this is the structure of that version.
        let managed = unsafe { managed.as_ref() };
        return Ok((managed.tensor, managed.flags, capsule));
    }
    let managed = capsule.pointer_checked(Some(dlpack::LEGACY_CAPSULE))?.cast::<LegacyManaged>();
    // SAFETY: a capsule of this name holds such a structure.
    Ok((unsafe { managed.as_ref() }.tensor, 0, capsule))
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
    /// Holds one of torch's tensors on that device.
    TorchOnGpu(&'static Torch, Bound<'py, PyAny>),
    /// Holds `numpy.empty`. Older NumPy imports DLPack as read-only, so it allocates for itself.
    NumPy(Bound<'py, PyAny>),
    /// Holds the `from_dlpack` of an array API namespace.
    ArrayApi(Bound<'py, PyAny>),
    /// Results stay [`Array`]s.
    Unknown,
}

impl<'py> Library<'py> {
    pub(crate) fn of(tensor: &Owner<'py>, device: Device) -> PyResult<Self> {
        static NUMPY: PyOnceLock<(Py<PyAny>, Py<PyAny>)> = PyOnceLock::new();
        if let Some(torch) = tensor.torch {
            return Ok(if device == Device::Cpu {
                Self::Torch(torch)
            } else {
                Self::TorchOnGpu(torch, tensor.object.clone())
            });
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

    /// A dense output for the kernel to fill, whose owner is added to `owners`. Errors name `output`.
    ///
    /// # Safety
    /// The view must not be used once its owner is dropped.
    #[inline]
    pub(crate) unsafe fn allocate(
        &self,
        py: Python<'py>,
        layout: &Layout,
        output: &str,
        owners: &mut Vec<Owner<'py>>,
    ) -> Result<ViewMut<'py>> {
        let named = |failure: Failure| failure.amend(|error| error.of_argument(output));
        let object = match self {
            &Self::Torch(torch) => {
                let (object, data) = torch.allocate(py, layout).map_err(named)?;
                owners.push(Owner {
                    object,
                    torch: Some(torch),
                    is_written: true,
                    is_read_only: false,
                    _loan: None,
                    resolved: None,
                });
                // SAFETY: the memory is new, has the layout's size, and lasts as long as its owner.
                return Ok(unsafe { ViewMut::from_raw(data, *layout) }?);
            }
            Self::TorchOnGpu(torch, like) => torch.allocate_beside(like, layout)?,
            Self::NumPy(_) if layout.dtype() == DType::Bf16 => {
                return Err(Error::new(ErrorKind::Type, output, "a dtype that NumPy has", layout).into());
            }
            Self::NumPy(empty) => {
                empty.call1((PyTuple::new(py, layout.shape())?, layout.dtype().long_name()))?
            }
            Self::ArrayApi(_) | Self::Unknown => Array::zeros(py, layout).map_err(named)?,
        };
        // SAFETY: the tensor is new, and the caller answers for its owner.
        unsafe { borrow_mut(object, output, owners) }
    }

    /// Hands over an output once it is filled: some libraries copy on import.
    pub(crate) fn adopt(&self, output: Owner<'py>) -> PyResult<Bound<'py, PyAny>> {
        if let Self::ArrayApi(from_dlpack) = self {
            from_dlpack.call1((output.object,))
        } else {
            Ok(output.object)
        }
    }
}
