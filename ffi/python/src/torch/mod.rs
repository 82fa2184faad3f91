//! What is borrowed from a torch that the process has loaded: its tensors, its threads and its profiler.

mod flags;
mod profiler;
mod threads;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;
use opwright::{Context, Layout};
use opwright_pool::Team;
use pyo3::exceptions::PyImportError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple, PyType};

use self::flags::Flags;
use self::profiler::{Event, Profiler};
use self::threads::Threads;
use crate::dlpack::{self, Description, Exchange, Managed};
use crate::error::{Failure, Result};

static TORCH: OnceLock<Torch> = OnceLock::new();

pub(crate) struct Torch {
    module: Py<PyModule>,
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
    is_inference_mode_enabled: Py<PyAny>,
    increment_version: Py<PyAny>,
    exchange: &'static Exchange,
    flags: Flags,
    /// It takes private names, without which calls only lack their events.
    profiler: Option<Profiler>,
    threads: Team<Threads>,
}

/// A way in which a tensor's values differ from its memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lazy {
    /// Such as the imaginary part of a conjugate view.
    Negated,
    /// Zeros with no memory, which autograd makes.
    Zero,
}

/// An ordinary tensor with the values of a lazy one.
pub(crate) struct Resolved<'py> {
    pub(crate) copy: Bound<'py, PyAny>,
    pub(crate) kind: Lazy,
}

/// Makes calls accept this torch's tensors.
#[pyfunction]
pub(crate) fn attach_torch(torch: &Bound<PyModule>) -> PyResult<()> {
    let extension = torch.getattr("_C")?;
    let tensor = torch.getattr("Tensor")?;
    let capsule = tensor.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
    // SAFETY: a capsule of this name holds a table that starts with its version and is never freed.
    let exchange =
        unsafe { capsule.pointer_checked(Some(dlpack::EXCHANGE_CAPSULE))?.cast::<Exchange>().as_ref() };
    if exchange.version[0] != dlpack::MAJOR_VERSION || exchange.describe.is_none() {
        return Err(PyImportError::new_err("torch does not offer version 1 of DLPack's exchange API"));
    }
    let not_found = |error: libloading::Error| PyImportError::new_err(error.to_string());
    let path: PathBuf = extension.getattr("__file__")?.extract()?;
    // SAFETY: it is initialised already. A search of it covers torch's libraries, wherever they lie.
    let library = &*Box::leak(Box::new(unsafe { Library::new(path) }.map_err(not_found)?));
    let attached = Torch {
        module: torch.clone().unbind(),
        tensor: tensor.cast_into::<PyType>()?.unbind(),
        parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into::<PyType>()?.unbind(),
        is_grad_enabled: torch.getattr("is_grad_enabled")?.unbind(),
        is_inference_mode_enabled: torch.getattr("is_inference_mode_enabled")?.unbind(),
        increment_version: extension.getattr("_increment_version")?.unbind(),
        exchange,
        flags: Flags::find(library, torch)?,
        profiler: Profiler::find(torch).ok(),
        threads: Team::new(Threads::find(library).map_err(not_found)?),
    };
    TORCH.get_or_init(|| attached);
    Ok(())
}

impl Torch {
    pub(crate) fn attached() -> Option<&'static Self> {
        TORCH.get()
    }

    /// The torch that `object` is a tensor of.
    pub(crate) fn of(object: &Bound<PyAny>) -> Option<&'static Self> {
        TORCH.get().filter(|torch| {
            // SAFETY: both are live type objects. Unlike `isinstance`, this runs no metaclass code.
            unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), torch.tensor.as_ptr().cast()) != 0 }
        })
    }

    /// Whether `tensor` is of a subclass, which may redefine every operation.
    pub(crate) fn is_subclass(&self, tensor: &Bound<PyAny>) -> bool {
        let class = tensor.get_type_ptr().cast();
        class != self.tensor.as_ptr() && class != self.parameter.as_ptr()
    }

    /// Whether it is an inference tensor outside inference mode, which torch lets nothing write.
    pub(crate) fn is_frozen(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        Ok(self.flags.is_inference(tensor)?
            && !self.is_inference_mode_enabled.bind(tensor.py()).call0()?.is_truthy()?)
    }

    /// An event that lasts until it is dropped, if a profiler is on.
    pub(crate) fn profile<'py>(&self, py: Python<'py>, operator: &str) -> PyResult<Option<Event<'py>>> {
        self.profiler.as_ref().map_or(Ok(None), |profiler| profiler.start(py, operator))
    }

    pub(crate) fn records_gradients(&self, py: Python) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    /// Tells autograd that `tensor` was overwritten, so that it refuses a backward pass that saved it.
    pub(crate) fn mark_written(&self, tensor: &Bound<PyAny>) -> PyResult<()> {
        self.increment_version.bind(tensor.py()).call1(((tensor,),)).map(drop)
    }

    /// Where the values of one of this torch's tensors lie. If its own memory does not hold them, that is
    /// in the copy which comes with the description. The pointers last until Python code next runs.
    #[inline]
    pub(crate) fn describe<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
    ) -> Result<(Description, Option<Resolved<'py>>)> {
        let py = tensor.py();
        let resolve = |method, kind| {
            let copy = tensor.call_method0(method)?;
            Self::of(&copy).ok_or_else(|| Failure::wrong_type("tensor", "a copy that is a tensor", &copy))?;
            Ok((self.describe_memory(&copy)?, Some(Resolved { copy, kind })))
        };
        if self.flags.is_neg(tensor)? {
            return resolve("resolve_neg", Lazy::Negated);
        }
        let description = self.describe_memory(tensor)?;
        // torch adds a view's offset even to a null pointer. Memory is seldom at so low an address.
        if description.address() >> 40 != 0 {
            return Ok((description, None));
        }
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        let description = self.describe_memory(tensor)?;
        if description.address() != offset.wrapping_mul(description.element_size()) {
            return Ok((description, None));
        }
        if tensor.call_method0("numel")?.is_truthy()? && tensor.call_method0("_is_zerotensor")?.is_truthy()? {
            return resolve("clone", Lazy::Zero);
        }
        Ok((self.describe_memory(tensor)?.without_memory(), None))
    }

    fn describe_memory(&self, tensor: &Bound<PyAny>) -> Result<Description> {
        let describe = self.exchange.describe.expect("checked on attaching");
        let mut description = MaybeUninit::uninit();
        // SAFETY: `tensor` is a torch tensor, as `Torch::of` found.
        if unsafe { describe(tensor.as_ptr(), description.as_mut_ptr()) } != 0 {
            return Err(crate::tensor::not_exported(tensor.py(), PyErr::fetch(tensor.py())));
        }
        // SAFETY: success fills it in.
        Ok(unsafe { description.assume_init() })
    }

    /// A dense tensor with arbitrary contents, and their address.
    ///
    /// The memory is ours. The exchange's allocator makes two tensors for one, and doubles the cost.
    pub(crate) fn allocate<'py>(
        &self,
        py: Python<'py>,
        layout: &Layout,
    ) -> Result<(Bound<'py, PyAny>, *mut u8)> {
        let (managed, data) = Managed::allocate(layout)?;
        let mut object = null_mut();
        // SAFETY: `import` takes over `managed`, and leaves either a new reference or an exception.
        unsafe {
            (self.exchange.import)(managed, &mut object);
            Ok((Bound::from_owned_ptr_or_err(py, object)?, data))
        }
    }

    /// A dense tensor with arbitrary contents, on the device of `like`.
    pub(crate) fn allocate_beside<'py>(
        &self,
        like: &Bound<'py, PyAny>,
        layout: &Layout,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = like.py();
        let dtype = self.module.bind(py).getattr(layout.dtype().long_name())?;
        let keywords = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
        like.call_method(intern!(py, "new_empty"), (PyTuple::new(py, layout.shape())?,), Some(&keywords))
    }

    /// The `cudaStream_t` that this thread's work on the device goes on.
    pub(crate) fn current_stream(&self, py: Python, ordinal: u16) -> PyResult<*mut c_void> {
        let mut stream = null_mut();
        // SAFETY: it writes one handle, or sets an exception.
        let status = unsafe { (self.exchange.current_stream)(dlpack::CUDA, ordinal.into(), &mut stream) };
        if status == 0 { Ok(stream) } else { Err(PyErr::fetch(py)) }
    }

    /// The standalone context's instruction set, on torch's threads.
    pub(crate) fn context(&'static self) -> opwright::Result<Context<'static>> {
        Ok(Context::with_token(&self.threads, opwright::context()?.token()))
    }
}
