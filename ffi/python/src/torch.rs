//! What is borrowed from a torch that the process has loaded: its tensors and its threads.

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};

use opwright::{Context, Executor, Layout};
use pyo3::exceptions::PyImportError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple, PyType};

use crate::dlpack::{self, Description, Exchange, Managed};
use crate::error::Result;

static TORCH: OnceLock<Torch> = OnceLock::new();

pub(crate) struct Torch {
    module: Py<PyModule>,
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    is_grad_enabled: Py<PyAny>,
    increment_version: Py<PyAny>,
    exchange: &'static Exchange,
    threads: Threads,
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
    let attached = Torch {
        module: torch.clone().unbind(),
        tensor: tensor.cast_into::<PyType>()?.unbind(),
        parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into::<PyType>()?.unbind(),
        is_grad_enabled: torch.getattr("is_grad_enabled")?.unbind(),
        increment_version: extension.getattr("_increment_version")?.unbind(),
        exchange,
        threads: Threads::find(extension.getattr("__file__")?.extract()?)
            .map_err(|error| PyImportError::new_err(error.to_string()))?,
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

    /// Whether only torch's dispatcher knows what `tensor` means: a subclass may redefine every
    /// operation, and a lazily negated tensor differs from its memory.
    pub(crate) fn is_special(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        let (py, class) = (tensor.py(), tensor.get_type_ptr().cast());
        Ok((class != self.tensor.as_ptr() && class != self.parameter.as_ptr())
            || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?)
    }

    pub(crate) fn records_gradients(&self, py: Python) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    /// Tells autograd that `tensor` was overwritten, so that it refuses a backward pass that saved it.
    pub(crate) fn mark_written(&self, tensor: &Bound<PyAny>) -> PyResult<()> {
        self.increment_version.bind(tensor.py()).call1(((tensor,),)).map(drop)
    }

    /// One of this torch's tensors. The description's pointers last until Python code next runs.
    pub(crate) fn describe(&self, tensor: &Bound<PyAny>) -> Result<Description> {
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

type Task = unsafe extern "C" fn(i64, i64, *mut c_void);

/// torch's intra-op pool, by its stable C functions. A second pool would fight it for the cores.
struct Threads {
    parallel_for: unsafe extern "C" fn(i64, i64, i64, Task, *mut c_void) -> i32,
    count: unsafe extern "C" fn(*mut u32) -> i32,
    _library: libloading::Library,
}

impl Threads {
    /// `path` is torch's extension module. A search of it covers its libraries, wherever they lie.
    fn find(path: PathBuf) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the library is initialised already, and the types are those of `stable/c/shim.h`.
        unsafe {
            let library = libloading::Library::new(path)?;
            let (parallel_for, count) =
                (*library.get("torch_parallel_for")?, *library.get("torch_get_num_threads")?);
            Ok(Self { parallel_for, count, _library: library })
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
