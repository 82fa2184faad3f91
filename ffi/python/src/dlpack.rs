//! The C structures of DLPack 1, and their meaning as a [`Layout`].

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use opwright::{DType, Device, Error, ErrorKind, Layout, MAX_RANK, Result, View};
use opwright_core::{advise_huge_pages, ensure};
use pyo3::ffi::PyObject;

pub(crate) const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";
pub(crate) const LEGACY_CAPSULE: &CStr = c"dltensor";
pub(crate) const EXCHANGE_CAPSULE: &CStr = c"dlpack_exchange_api";

pub(crate) const MAJOR_VERSION: u32 = 1;
pub(crate) const READ_ONLY: u64 = 1;
pub(crate) const IS_COPY: u64 = 2;

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
const CUDA_PINNED_HOST: i32 = 3;

/// The names of DLPack's first type codes, without their widths.
const TYPE_CODES: [&str; 7] = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];

fn type_code(dtype: DType) -> u8 {
    match dtype {
        DType::U8 => 1,
        DType::F32 | DType::F16 => 2,
        DType::Bf16 => 4,
        DType::Bool => 6,
        _ => 0,
    }
}

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

// Shapes and strides are lent to DLPack, and borrowed from it, in place.
const _: () = assert!(size_of::<usize>() == size_of::<i64>());

impl Description {
    /// Describes host memory. The result points into `layout`.
    pub(crate) fn new(data: *mut u8, layout: &Layout) -> Self {
        Self {
            data,
            device_type: CPU,
            device_id: 0,
            rank: layout.rank() as i32,
            code: type_code(layout.dtype()),
            bits: 8 * layout.dtype().size() as u8,
            lanes: 1,
            shape: layout.shape().as_ptr().cast(),
            strides: layout.strides().as_ptr().cast(),
            byte_offset: 0,
        }
    }

    /// The address of the first element.
    pub(crate) fn address(&self) -> usize {
        self.data.addr().wrapping_add(self.byte_offset as usize)
    }

    pub(crate) fn element_size(&self) -> usize {
        usize::from(self.bits / 8) * usize::from(self.lanes)
    }

    pub(crate) fn without_memory(self) -> Self {
        Self { data: null_mut(), byte_offset: 0, ..self }
    }

    /// # Safety
    /// The shape, and the strides unless they are null, must point to one number for each axis. The
    /// elements must be as [`View::from_raw`] asks.
    #[inline]
    pub(crate) unsafe fn view<'a>(&self) -> Result<View<'a>> {
        let rank = self.rank as usize;
        ensure!(rank <= MAX_RANK, Shape, "tensor", format!("at most {MAX_RANK} axes"), self.rank);
        let (dtype, device) = (self.dtype()?, self.device()?);
        let shape = match rank {
            0 => &[],
            // SAFETY: the caller's promise. A negative extent reads as one too large for a layout.
            _ => unsafe { std::slice::from_raw_parts(self.shape.cast(), rank) },
        };
        ensure!(
            !self.data.is_null() || shape.contains(&0),
            Value,
            "tensor",
            "a tensor with memory",
            "one without"
        );
        let layout = if rank == 0 || self.strides.is_null() {
            Layout::new(dtype, shape)
        } else {
            // SAFETY: the caller's promise.
            Layout::strided(dtype, shape, unsafe { std::slice::from_raw_parts(self.strides.cast(), rank) })
        };
        // SAFETY: the caller's promise.
        layout.map(|layout| unsafe {
            View::from_raw(self.data.wrapping_add(self.byte_offset as usize), layout.on(device))
        })
    }

    fn dtype(&self) -> Result<DType> {
        let bytes = usize::from(self.bits / 8);
        let matches =
            |dtype: &&DType| (type_code(**dtype), dtype.size(), 1) == (self.code, bytes, self.lanes);
        DType::ALL.iter().find(matches).copied().ok_or_else(|| {
            let name = TYPE_CODES.get(usize::from(self.code)).unwrap_or(&"float");
            let known: Vec<_> = DType::ALL.iter().map(|dtype| dtype.long_name()).collect();
            let expected = format!("one of the dtypes {}", known.join(", "));
            Error::new(ErrorKind::Type, "tensor", expected, format!("{name}{}", self.bits))
        })
    }

    fn device(&self) -> Result<Device> {
        match self.device_type {
            CPU | CUDA_PINNED_HOST => Ok(Device::Cpu),
            CUDA => Ok(Device::Cuda(self.device_id as u16)),
            other => {
                let got = format!("one on a device of DLPack type {other}");
                Err(Error::new(ErrorKind::Unsupported, "tensor", "a tensor on the cpu or a CUDA device", got))
            }
        }
    }
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub(crate) struct Managed {
    pub(crate) version: [u32; 2],
    pub(crate) manager: *mut c_void,
    pub(crate) deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub(crate) flags: u64,
    pub(crate) tensor: Description,
}

/// The head of one allocation. The elements follow, from the next cache line.
#[repr(C)]
struct Block {
    managed: Managed,
    layout: Layout,
}

impl Managed {
    /// A dense tensor with arbitrary contents, and their address. Its deleter frees it.
    pub(crate) fn allocate(layout: &Layout) -> Result<(*mut Self, *mut u8)> {
        const ALIGNMENT: usize = 64;
        unsafe extern "C" fn free(managed: *mut Managed) {
            // SAFETY: it is the start of the block below, and DLPack deletes it once.
            unsafe { libc::free(managed.cast()) }
        }
        // SAFETY: any size may be asked for. A layout's fits 63 bits, so the sum cannot overflow.
        let block = unsafe { libc::malloc(size_of::<Block>() + ALIGNMENT + layout.bytes()) }.cast::<Block>();
        ensure!(!block.is_null(), Memory, "output", "a size that can be allocated", layout);
        let data = block.wrapping_add(1).cast::<u8>().map_addr(|address| address.next_multiple_of(ALIGNMENT));
        advise_huge_pages(data, layout.bytes());
        // SAFETY: the allocation starts with room for a `Block`, aligned for any type.
        unsafe {
            (&raw mut (*block).layout).write(*layout);
            let (version, tensor) = ([MAJOR_VERSION, 0], Description::new(data, &(*block).layout));
            block.cast::<Self>().write(Self {
                version,
                manager: null_mut(),
                deleter: Some(free),
                flags: 0,
                tensor,
            });
        }
        Ok((block.cast(), data))
    }
}

/// `DLManagedTensor`, from before DLPack had versions.
#[repr(C)]
pub(crate) struct LegacyManaged {
    pub(crate) tensor: Description,
    pub(crate) manager: *mut c_void,
    pub(crate) deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLPackExchangeAPI`: a library's tensors, reached with no Python call.
#[repr(C)]
pub(crate) struct Exchange {
    pub(crate) version: [u32; 2],
    older: *const c_void,
    allocate: *const c_void,
    export: unsafe extern "C" fn(*mut PyObject, *mut *mut Managed) -> c_int,
    pub(crate) import: unsafe extern "C" fn(*mut Managed, *mut *mut PyObject) -> c_int,
    pub(crate) describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int>,
    pub(crate) current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

// SAFETY: the table is constant, and lives as long as the process.
unsafe impl Sync for Exchange {}
