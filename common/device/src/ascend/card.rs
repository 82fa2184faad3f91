//! CANN's runtime, and one device with its kernels.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

use libloading::Library;
use opwright_core::npu::Npu;
use opwright_core::{DType, Device, Error, ErrorKind, Result, ensure};

use super::VERSION;
use super::reports::Records;

pub(super) type Raw = *mut c_void;

/// What `aclInit` returns if the program has called it before.
const ALREADY_INITIALISED: c_int = 100_002;
const HOST_TO_DEVICE: c_int = 1;
const DEVICE_TO_HOST: c_int = 2;
/// `ACL_DEV_ATTR_AICORE_CORE_NUM`.
const AI_CORES: c_int = 101;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)+) => {
        /// The part of `libascendcl.so` that we call.
        pub(super) struct Acl {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Acl {
            /// # Safety
            /// The library must be CANN's, and never be unloaded.
            unsafe fn new(library: &Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: these are the types in CANN's headers.
                unsafe { Ok(Self { $($field: *library.get(stringify!($symbol))?,)+ }) }
            }
        }
    };
}
functions! {
    init = aclInit(*const c_char) -> c_int;
    set_device = aclrtSetDevice(i32) -> c_int;
    get_device = aclrtGetDevice(*mut i32) -> c_int;
    soc_name = aclrtGetSocName() -> *const c_char;
    device_info = aclrtGetDeviceInfo(u32, c_int, *mut i64) -> c_int;
    last_error = aclrtGetLastError(c_int) -> c_int;
    message = aclGetRecentErrMsg() -> *const c_char;
    allocate = aclrtMalloc(*mut Raw, usize, c_int) -> c_int;
    release = aclrtFree(*mut u8) -> c_int;
    transfer = aclrtMemcpy(*mut u8, usize, *const u8, usize, c_int) -> c_int;
    create_stream = aclrtCreateStream(*mut Raw) -> c_int;
    destroy_stream = aclrtDestroyStream(Raw) -> c_int;
    synchronize = aclrtSynchronizeStream(Raw) -> c_int;
}

impl Acl {
    /// Loads the runtime of `ASCEND_HOME_PATH`, or else the one on the loader's path.
    fn load() -> Result<Self> {
        let home = std::env::var_os("ASCEND_HOME_PATH").filter(|home| !home.is_empty());
        let path = home.map_or(PathBuf::new(), |home| Path::new(&home).join("lib64")).join("libascendcl.so");
        // SAFETY: that is CANN's library, and it is leaked.
        let loaded =
            unsafe { Library::new(&path).and_then(|library| Self::new(Box::leak(Box::new(library)))) };
        loaded.map_err(|error| missing(format!("CANN's runtime, as {}", path.display()), &error))
    }

    /// Turns a status into an error in CANN's words.
    pub(super) fn check(&self, status: c_int, expected: impl Display) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns null or this thread's latest message.
        let reason = unsafe { text((self.message)()) };
        Err(Error::new(ErrorKind::Device, "device", expected, format!("error {status} {:?}", reason.trim())))
    }
}

/// # Safety
/// It must be null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

fn missing(expected: String, error: &libloading::Error) -> Error {
    let cause = std::error::Error::source(error).unwrap_or(error);
    Error::new(ErrorKind::Device, "device", expected, format!("none ({cause})"))
}

/// One NPU, with the kernels of its SoC. It lasts as long as the process.
#[non_exhaustive]
pub struct Card {
    /// CANN's name for its variant.
    pub name: String,
    /// What plans are made for.
    pub npu: Npu,
    pub(super) acl: Acl,
    pub(super) kernels: Library,
    /// A bit for each tiling key that they were built with.
    keys: u32,
    pub(super) records: Mutex<Records>,
}

/// Bytes that are owned on a device.
pub struct Allocation {
    card: &'static Card,
    bytes: *mut [u8],
}

impl Card {
    /// Makes the device with this ordinal the thread's own, or with `None` takes the one that is.
    /// Its kernels are in `folder`. If that is empty, the loader looks for them.
    ///
    /// # Safety
    /// The library that [`library_name`](super::library_name) names there must have been built from these sources.
    pub unsafe fn open(ordinal: Option<u16>, folder: &Path) -> Result<&'static Self> {
        let acl = Acl::load()?;
        let mut current = 0;
        let mut cores = 0;
        // SAFETY: each call writes only what it is given, and the name is null or static.
        let name = unsafe {
            if let Some(ordinal) = ordinal {
                let status = (acl.init)(null());
                acl.check(if status == ALREADY_INITIALISED { 0 } else { status }, "a runtime that starts")?;
                acl.check((acl.set_device)(ordinal.into()), format!("the NPU {}", Device::Ascend(ordinal)))?;
            }
            acl.check((acl.get_device)(&mut current), "a thread that has an NPU")?;
            acl.check((acl.device_info)(current as u32, AI_CORES, &mut cores), "a count of its cores")?;
            text((acl.soc_name)())
        };
        let mut npu: Npu = name.parse()?;
        npu.device = Device::Ascend(current as u16);
        // A name does not tell the cores of a new variant, or of a share of a card.
        ensure!((1..1 << 14).contains(&cores), Device, "device", "an NPU with AI cores", cores);
        npu.cube_cores = cores as u16;
        npu.vector_cores = npu.cube_cores * npu.soc.vectors_per_core();
        let path = folder.join(super::library_name(npu.soc));
        // SAFETY: the caller's promise. `Sources` gives both functions these types.
        let load = || unsafe {
            let kernels = Library::new(&path)?;
            let version = text(kernels.get::<extern "C" fn() -> *const c_char>("ow_ascend_version")?());
            let keys = kernels.get::<extern "C" fn() -> u32>("ow_ascend_keys")?();
            Ok((kernels, version, keys))
        };
        let expected = format!("kernels for this {name}, from `packaging --soc {}` or `compile.sh`", npu.soc);
        let (kernels, version, keys) = load().map_err(|error| missing(expected, &error))?;
        ensure!(
            version == VERSION,
            Device,
            path.display(),
            format!("kernels of opwright {VERSION}"),
            version
        );
        Ok(Box::leak(Box::new(Self { name, npu, acl, kernels, keys, records: Mutex::default() })))
    }

    /// As [`Card::open`] for the thread's own device, which is opened only once.
    ///
    /// # Safety
    /// As for [`Card::open`].
    pub unsafe fn current(folder: &Path) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Card>> = Mutex::new(Vec::new());
        let (mut open, mut ordinal) = (OPEN.lock().unwrap_or_else(PoisonError::into_inner), -1);
        if let Some(Self { acl, .. }) = open.first() {
            // SAFETY: it writes one number.
            acl.check(unsafe { (acl.get_device)(&mut ordinal) }, "a thread that has an NPU")?;
        }
        if let Some(card) = open.iter().find(|card| card.npu.device == Device::Ascend(ordinal as u16)) {
            return Ok(card);
        }
        // SAFETY: the caller's promise.
        unsafe { Self::open(None, folder) }.inspect(|card| open.push(card))
    }

    /// Whether its kernels were built with the tiling key of this dtype.
    #[doc(hidden)]
    pub fn has_key(&self, dtype: DType) -> bool {
        self.keys >> dtype as u32 & 1 == 1
    }

    /// A copy of `bytes` on the device.
    pub fn copy_of(&'static self, bytes: &[u8]) -> Result<Allocation> {
        let allocation = self.allocate(bytes.len())?;
        // SAFETY: the memory is new, and has this size.
        unsafe { self.upload(allocation.as_ptr(), bytes) }?;
        Ok(allocation)
    }

    /// Memory with arbitrary contents.
    pub fn allocate(&'static self, len: usize) -> Result<Allocation> {
        let mut data = null_mut();
        // SAFETY: it writes one address. CANN refuses a size of zero.
        let status = unsafe { (self.acl.allocate)(&mut data, len.max(1), 0) };
        self.acl.check(status, format_args!("room for {len} bytes"))?;
        Ok(Allocation { card: self, bytes: std::ptr::slice_from_raw_parts_mut(data.cast(), len) })
    }

    /// # Safety
    /// `to` must be as many bytes of the device, which no kernel is using.
    pub(super) unsafe fn upload(&self, to: *mut u8, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(to, from.as_ptr(), from.len(), HOST_TO_DEVICE) }
    }

    /// # Safety
    /// `from` must be as many bytes of the device.
    pub(super) unsafe fn download(&self, to: &mut [u8], from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(to.as_mut_ptr(), from, to.len(), DEVICE_TO_HOST) }
    }

    unsafe fn transfer(&self, to: *mut u8, from: *const u8, len: usize, kind: c_int) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: both callers have that many bytes at either end.
        self.acl.check(unsafe { (self.acl.transfer)(to, len, from, len, kind) }, "a copy")
    }
}

impl Allocation {
    /// Its address on the device.
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes.cast()
    }

    /// Copies all of it to the host, without waiting for any stream. Panics unless the sizes agree.
    pub fn read(&self, to: &mut [u8]) -> Result<()> {
        assert_eq!(to.len(), self.bytes.len());
        // SAFETY: it has these bytes.
        unsafe { self.card.download(to, self.as_ptr()) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it is ours, and whoever queued work on it has promised to wait for that.
        unsafe { (self.card.acl.release)(self.as_ptr()) };
    }
}
