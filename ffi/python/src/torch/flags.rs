//! What a tensor's description in DLPack leaves out.

use std::ffi::c_void;
use std::ptr::null_mut;

use libloading::Library;
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

use super::Torch;

type Handle = *mut c_void;
type Query = unsafe extern "C" fn(Handle, *mut bool) -> i32;

/// The stable C functions of torch 2.16. The methods that older ones are asked by take 0.1 µs and release
/// the GIL, which is slow whenever another thread wants it.
struct Shim {
    is_neg: Query,
    is_inference: Query,
}

impl Shim {
    /// Opening and closing a handle costs as much as a method, and would add 1% to decoding. But a handle
    /// points to an `at::Tensor`, and so does [`embedded`]. This checks that on a sample.
    fn find(library: &'static Library, sample: &Bound<PyAny>) -> Option<Self> {
        type Open = unsafe extern "C" fn(*mut ffi::PyObject, *mut Handle) -> i32;
        type Close = unsafe extern "C" fn(Handle) -> i32;
        let implementation: usize = sample.getattr("_cdata").ok()?.extract().ok()?;
        let mut handle = null_mut();
        // SAFETY: the types are those of `stable/c/shim.h`, and the library stays loaded. The GIL is held, a
        // tensor is larger than a bare object, and the handle is read before it is closed.
        unsafe {
            let open: Open = *library.get("torch_tensor_from_pyobject").ok()?;
            let close: Close = *library.get("aoti_torch_delete_tensor_object").ok()?;
            let is_neg = *library.get("torch_is_neg").ok()?;
            let is_inference = *library.get("torch_is_inference").ok()?;
            (open(sample.as_ptr(), &mut handle) == 0).then_some(())?;
            let agree =
                [handle, embedded(sample)].map(|one| one.cast::<usize>().read()) == [implementation; 2];
            close(handle);
            agree.then_some(Self { is_neg, is_inference })
        }
    }
}

/// The first field of a tensor's Python object.
fn embedded(tensor: &Bound<PyAny>) -> Handle {
    tensor.as_ptr().wrapping_add(1).cast()
}

pub(super) struct Flags(Option<Shim>);

impl Flags {
    pub(super) fn find(library: &'static Library, torch: &Bound<PyModule>) -> PyResult<Self> {
        Ok(Self(Shim::find(library, &torch.getattr("Tensor")?.call0()?)))
    }

    fn ask(
        &self,
        query: fn(&Shim) -> Query,
        method: &Bound<PyString>,
        tensor: &Bound<PyAny>,
    ) -> PyResult<bool> {
        let mut answer = false;
        match self.0.as_ref().filter(|_| Torch::of(tensor).is_some()) {
            // SAFETY: every tensor is laid out as the sample was, and the query only reads it.
            Some(shim) if unsafe { query(shim)(embedded(tensor), &mut answer) } == 0 => Ok(answer),
            _ => tensor.call_method0(method)?.is_truthy(),
        }
    }

    /// Whether its values are the negatives of what its memory holds.
    pub(super) fn is_neg(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        self.ask(|shim| shim.is_neg, intern!(tensor.py(), "is_neg"), tensor)
    }

    /// Whether it was made in inference mode.
    pub(super) fn is_inference(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        self.ask(|shim| shim.is_inference, intern!(tensor.py(), "is_inference"), tensor)
    }
}
