//! The vendor's runtime, and the devices that it finds.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::sync::{LazyLock, Mutex, OnceLock};
use std::thread::{Builder, JoinHandle};

use opwright_core::gpu::{Gpu, Kernel, Select, TensorMap};
use opwright_core::{Device, Error, ErrorKind, Result, ensure};

use crate::blas::Blas;
use crate::channel::Nccl;
use crate::reports::Records;

pub(crate) type Raw = *mut c_void;

/// The functions of `runtime.cu`, in its order.
#[repr(C)]
pub(crate) struct Api {
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    describe: unsafe extern "C" fn(c_int, *mut Properties) -> c_int,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    enter: unsafe extern "C" fn(c_int, unsafe extern "C" fn(Raw) -> c_int, Raw) -> c_int,
    pub(crate) allocate: unsafe extern "C" fn(c_int, *mut Raw, usize) -> c_int,
    pub(crate) release: unsafe extern "C" fn(c_int, Raw) -> c_int,
    pub(crate) allocate_mapped: unsafe extern "C" fn(c_int, *mut Raw, usize) -> c_int,
    pub(crate) transfer: unsafe extern "C" fn(c_int, Raw, *mut u8, *const u8, usize) -> c_int,
    pub(crate) fill: unsafe extern "C" fn(c_int, Raw, *mut u8, c_int, usize) -> c_int,
    pub(crate) create_stream: unsafe extern "C" fn(c_int, *mut Raw) -> c_int,
    pub(crate) destroy_stream: unsafe extern "C" fn(c_int, Raw) -> c_int,
    pub(crate) synchronize: unsafe extern "C" fn(c_int, Raw) -> c_int,
    pub(crate) follow: unsafe extern "C" fn(c_int, Raw, Raw) -> c_int,
    pub(crate) launch: unsafe extern "C" fn(c_int, Raw, *mut Launch) -> c_int,
    pub(crate) map_tensor: unsafe extern "C" fn(c_int, *mut TensorMap, &Boxes) -> c_int,
    pub(crate) is_capturing: unsafe extern "C" fn(c_int, Raw, &mut bool) -> c_int,
}

/// A tensor of 16-bit elements, and the boxes in which it is copied. Axes are innermost first.
#[repr(C)]
pub(crate) struct Boxes {
    pub(crate) data: *const u8,
    pub(crate) extents: [u64; 4],
    /// In bytes, of all axes but the innermost.
    pub(crate) strides: [u64; 3],
    pub(crate) box_extents: [u32; 4],
}

#[repr(C)]
struct Properties {
    name: [u8; 256],
    memory: u64,
    multiprocessors: u32,
    warp: u32,
    shared_memory: u32,
    generation: u32,
    tensor_cores: u32,
}

/// The start of an entry of `launch.cuh`.
#[repr(C)]
pub(crate) struct Entry {
    function: *const c_void,
    pub(crate) params: u32,
    pub(crate) shared: u32,
}

#[repr(C)]
pub(crate) struct Launch {
    pub(crate) entry: *const Entry,
    pub(crate) params: *const u8,
    pub(crate) blocks: u32,
    pub(crate) threads: u32,
    pub(crate) shared: u32,
    pub(crate) most_shared: u32,
    pub(crate) generation: u32,
}

type Spawn = fn(Builder, Box<dyn FnOnce() + Send>) -> std::io::Result<JoinHandle<()>>;

/// A vendor's runtime that has found its driver. It lasts as long as the process.
pub struct Runtime {
    pub(crate) api: &'static Api,
    /// Holds the kernels, unless they are linked in.
    library: Option<libloading::Library>,
    nccl: OnceLock<Result<Nccl>>,
    /// Only a runtime leads to it, so an operator library for the CPU links nothing that starts a thread.
    pub(crate) spawn: Spawn,
    cards: Vec<OnceLock<Result<Card>>>,
}

/// One device, ready for use.
#[non_exhaustive]
pub struct Card {
    /// The vendor's name for it.
    pub name: String,
    /// Its memory, in bytes.
    pub memory: u64,
    /// What plans are made for.
    pub gpu: Gpu,
    pub(crate) runtime: &'static Runtime,
    pub(crate) ordinal: c_int,
    pub(crate) generation: u32,
    pub(crate) blas: Option<Blas>,
    pub(crate) records: Mutex<Records>,
}

impl Runtime {
    /// The back end that this build has kernels for, such as `nvidia`.
    pub const BACKEND: Option<&str> = option_env!("OPWRIGHT_LINKED_BACKEND");

    /// The runtime of [`Runtime::BACKEND`], or the reason why no GPU can be used.
    pub fn linked() -> Result<&'static Self> {
        static LINKED: LazyLock<Result<Runtime>> = LazyLock::new(|| {
            #[cfg(feature = "cuda")]
            {
                unsafe extern "C" {
                    safe fn ow_runtime_api() -> &'static Api;
                }
                Runtime::new(ow_runtime_api(), None)
            }
            #[cfg(not(feature = "cuda"))]
            Err(Error::new(
                ErrorKind::Unsupported,
                "device",
                "a build with the feature `cuda`",
                "one without it",
            ))
        });
        LINKED.as_ref().map_err(Error::clone)
    }

    /// The runtime and the kernels in a shared library, which is how the emulator comes.
    ///
    /// # Safety
    /// The library must have been built from these sources, by `toolchain::build_emulator`.
    #[doc(hidden)]
    pub unsafe fn load(path: &Path) -> Result<&'static Self> {
        let unusable = |error: libloading::Error| {
            Error::new(ErrorKind::Value, path.display(), "a library of kernels", error)
        };
        // SAFETY: the caller's promise. The library is never unloaded.
        let (api, library) = unsafe {
            let library = libloading::Library::new(path).map_err(unusable)?;
            (library.get::<extern "C" fn() -> &'static Api>("ow_runtime_api").map_err(unusable)?(), library)
        };
        Ok(Box::leak(Box::new(Self::new(api, Some(library))?)))
    }

    fn new(api: &'static Api, library: Option<libloading::Library>) -> Result<Self> {
        let mut runtime =
            Self { api, library, nccl: OnceLock::new(), spawn: Builder::spawn, cards: Vec::new() };
        let mut count = 0;
        // SAFETY: it writes one number.
        runtime.check(unsafe { (api.count)(&mut count) }, "a GPU and its driver")?;
        runtime.cards.resize_with(count as usize, OnceLock::new);
        Ok(runtime)
    }

    /// How many devices there are.
    pub fn count(&self) -> usize {
        self.cards.len()
    }

    /// The device with this ordinal. The first call starts it, which must not happen during a graph's capture.
    pub fn card(&'static self, ordinal: u16) -> Result<&'static Card> {
        let count = self.count();
        ensure!(
            usize::from(ordinal) < count,
            Value,
            "device",
            format!("one of {count} GPUs"),
            Device::Cuda(ordinal)
        );
        self.cards[usize::from(ordinal)].get_or_init(|| self.open(ordinal)).as_ref().map_err(Error::clone)
    }

    fn open(&'static self, device: u16) -> Result<Card> {
        let ordinal = c_int::from(device);
        // SAFETY: zeros are valid properties, and the call writes only those.
        let found = unsafe {
            let mut found: Properties = std::mem::zeroed();
            self.check((self.api.describe)(ordinal, &mut found), "a device that answers")?;
            found
        };
        let mut gpu = Gpu::H100;
        (gpu.device, gpu.multiprocessors) = (Device::Cuda(device), found.multiprocessors as usize);
        (gpu.warp, gpu.shared_memory) = (found.warp as usize, found.shared_memory as usize);
        gpu.tensor_cores = found.tensor_cores != 0;
        // Later GPUs run the PTX of `compute_90`, which lacks what only `sm_90a` has.
        gpu.warpgroups = gpu.tensor_cores && found.generation == 9;
        gpu.experimental = wants_experimental_kernels()?;
        let mut card = Card {
            name: CStr::from_bytes_until_nul(&found.name).unwrap_or_default().to_string_lossy().into(),
            memory: found.memory,
            gpu,
            runtime: self,
            ordinal,
            generation: found.generation,
            blas: None,
            records: Mutex::default(),
        };
        card.stock(&mut card.records())?;
        // The emulator brings its own.
        if let Some(library) = self.library.as_ref().or_else(|| gpu.tensor_cores.then(Blas::library)?) {
            card.blas = card.enter(|| Blas::open(library))?;
        }
        card.gpu.blas = card.blas.is_some();
        Ok(card)
    }

    /// The emulator brings its own.
    pub(crate) fn nccl(&'static self) -> Result<&'static Nccl> {
        // SAFETY: NCCL's start-up is sound, and neither library is ever unloaded.
        let load = || unsafe {
            match &self.library {
                Some(library) => Nccl::new(library),
                None => Nccl::new(Box::leak(Box::new(libloading::Library::new("libnccl.so.2")?))),
            }
        };
        let missing = |error| {
            Error::new(
                ErrorKind::Device,
                "device",
                "NCCL 2.14 or later, as libnccl.so.2",
                format!("none ({error})"),
            )
        };
        self.nccl.get_or_init(|| load().map_err(missing)).as_ref().map_err(Error::clone)
    }

    pub(crate) fn select(&self, kernel: &Kernel) -> Option<Select> {
        let Some(library) = &self.library else { return kernel.linked };
        // SAFETY: `OW_KERNEL` gives every function of such a name this type.
        unsafe { library.get(format!("ow_kernel_{}", kernel.name)) }.ok().map(|select| *select)
    }

    /// Turns a status into an error in the vendor's words.
    pub(crate) fn check(&self, status: c_int, expected: impl std::fmt::Display) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns static text for any status.
        let reason = unsafe { CStr::from_ptr((self.api.explain)(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::Device, "device", expected, format!("\"{reason}\"")))
    }
}

fn wants_experimental_kernels() -> Result<bool> {
    const VARIABLE: &str = "OPWRIGHT_GPU_KERNELS";
    let text = std::env::var_os(VARIABLE).unwrap_or_default();
    match text.to_string_lossy().trim().to_lowercase().as_str() {
        "" | "stable" => Ok(false),
        "experimental" => Ok(true),
        _ => Err(Error::new(ErrorKind::Value, VARIABLE, "stable or experimental", format!("{text:?}"))),
    }
}

// For the back end.
#[doc(hidden)]
impl Card {
    /// Runs `work` with this as the thread's current device, which vendors' libraries take for theirs.
    pub fn enter<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        unsafe extern "C" fn call(work: Raw) -> c_int {
            // SAFETY: it is the closure below, which outlives the call.
            unsafe { (*work.cast::<&mut dyn FnMut()>())() };
            0
        }
        let (mut work, mut result) = (Some(work), None);
        let mut once: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
        // SAFETY: `call` takes what it is given here.
        let status = unsafe { (self.runtime.api.enter)(self.ordinal, call, (&raw mut once).cast()) };
        self.runtime.check(status, "a device that can be made current")?;
        Ok(result.expect("the work has run"))
    }
}
