//! A tensor that opwright owns, for callers whose library it cannot allocate in.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use opwright::{Layout, Tensor};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::dlpack::{self, Description, LegacyManaged, Managed};
use crate::error::Result;

/// A dense tensor in host memory. Any library takes it over by `from_dlpack`, without a copy.
#[pyclass(frozen, module = "opwright")]
pub(crate) struct Array(Arc<Memory>);

/// Shared with each consumer, which may free it on any thread and without the GIL.
struct Memory {
    data: *mut u8,
    tensor: Tensor,
}

// SAFETY: `data` points into `tensor`, whose bytes Rust reaches by no other way.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl From<Tensor> for Array {
    fn from(mut tensor: Tensor) -> Self {
        Self(Arc::new(Memory { data: tensor.as_bytes_mut().as_mut_ptr(), tensor }))
    }
}

impl Array {
    pub(crate) fn zeros<'py>(py: Python<'py>, layout: &Layout) -> Result<Bound<'py, PyAny>> {
        Ok(Bound::new(py, Self::from(Tensor::zeros(layout.dtype(), layout.shape())?))?.into_any())
    }
}

#[pymethods]
impl Array {
    /// The extent of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.tensor.shape())
    }

    /// The name of the elements' type, such as `"bfloat16"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.tensor.dtype().long_name()
    }

    fn __repr__(&self) -> String {
        format!("opwright.Array({})", self.0.tensor.layout())
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (dlpack::CPU, 0)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        if stream.is_some() || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(
                PyBufferError::new_err("an opwright.Array stays on the cpu, which has no streams").into()
            );
        }
        let (memory, flags) = match copy {
            Some(true) => (Self::from(self.0.tensor.view().to_tensor()?).0, dlpack::IS_COPY),
            _ => (self.0.clone(), 0),
        };
        let (tensor, manager) = (Description::new(memory.data, memory.tensor.layout()), null_mut());
        Ok(if max_version.is_some_and(|(major, _)| major >= dlpack::MAJOR_VERSION) {
            let version = [dlpack::MAJOR_VERSION, 0];
            lend(py, Managed { version, manager, deleter: Some(release), flags, tensor }, memory, true)?
        } else {
            lend(py, LegacyManaged { tensor, manager, deleter: Some(release) }, memory, false)?
        })
    }
}

/// Either of DLPack's structures, followed by what keeps its pointers valid.
#[repr(C)]
struct Loan<T>(T, Arc<Memory>);

unsafe extern "C" fn release<T>(managed: *mut T) {
    // SAFETY: it is the first field of a loan that `lend` boxed, and DLPack releases it once.
    drop(unsafe { Box::from_raw(managed.cast::<Loan<T>>()) });
}

fn lend<T>(
    py: Python<'_>,
    managed: T,
    memory: Arc<Memory>,
    versioned: bool,
) -> PyResult<Bound<'_, PyCapsule>> {
    /// A consumer that takes the loan over renames the capsule.
    unsafe extern "C" fn release_unless_taken<T>(capsule: *mut ffi::PyObject) {
        for name in [dlpack::VERSIONED_CAPSULE, dlpack::LEGACY_CAPSULE] {
            // SAFETY: the capsule is being destroyed, and under its first name still owns its loan.
            unsafe {
                if ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1 {
                    release::<T>(ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast());
                }
            }
        }
    }
    let name = if versioned { dlpack::VERSIONED_CAPSULE } else { dlpack::LEGACY_CAPSULE };
    let loan = NonNull::from(Box::leak(Box::new(Loan(managed, memory)))).cast();
    // SAFETY: the loan lives until the destructor or the consumer releases it.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, loan, name, Some(release_unless_taken::<T>)) }
}
