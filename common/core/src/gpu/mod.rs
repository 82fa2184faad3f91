//! What operators know of a GPU: a description to plan for, and a queue to put kernels on.
//!
//! Nothing here calls a vendor's library. `opwright-device` implements [`Queue`], for real devices
//! and for the emulator that runs the same kernel sources on the CPU.

mod launcher;
mod params;

use std::any::Any;
use std::ffi::c_void;

pub use launcher::Launcher;
pub use params::{Report, Rows, TensorMap};

use crate::dtype::{DType, Device};
use crate::error::Result;
use crate::layout::Layout;
use crate::tiling::{Phase, Split, Tiling};
use crate::view::{View, ViewMut};

/// A description of a GPU, which need not be in this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Gpu {
    /// Where its tensors are.
    pub device: Device,
    /// How many multiprocessors run blocks.
    pub multiprocessors: usize,
    /// Threads in a warp.
    pub warp: usize,
    /// The most shared memory of one block, in bytes.
    pub shared_memory: usize,
    /// Whether 16-bit products run on tensor cores. If not, kernels have their portable form.
    pub tensor_cores: bool,
    /// Whether [`Queue::matmul`] is there for dense products.
    pub blas: bool,
    /// Whether it has Hopper's `wgmma` and bulk copies.
    pub warpgroups: bool,
    /// Whether kernels that have not yet passed on hardware take the place of those that have.
    pub experimental: bool,
}

impl Gpu {
    /// An NVIDIA H100 with cuBLASLt. Change the fields to describe another.
    pub const H100: Self = Self {
        device: Device::Cuda(0),
        multiprocessors: 132,
        warp: 32,
        shared_memory: 227 << 10,
        tensor_cores: true,
        blas: true,
        warpgroups: true,
        experimental: false,
    };
}

/// A `__global__` function in all its variants, as [`kernel!`](crate::kernel) declares it.
pub struct Kernel {
    /// The name that `OW_KERNEL` gives it.
    pub name: &'static str,
    /// Finds a variant. `None` in a build without the feature `cuda`.
    pub linked: Option<Select>,
}

/// Takes a dtype's code and a variant's number, and returns an entry of `launch.cuh`, or null.
pub type Select = unsafe extern "C" fn(u32, u32) -> *const c_void;

/// The [`Kernel`] that a `.cu` file of the calling crate exports under this name.
#[macro_export]
macro_rules! kernel {
    ($name:ident) => {{
        #[cfg(feature = "cuda")]
        unsafe extern "C" {
            #[link_name = concat!("ow_kernel_", stringify!($name))]
            fn select(dtype: u32, variant: u32) -> *const ::std::ffi::c_void;
        }
        #[cfg(feature = "cuda")]
        const LINKED: Option<$crate::gpu::Select> = Some(select);
        #[cfg(not(feature = "cuda"))]
        const LINKED: Option<$crate::gpu::Select> = None;
        &$crate::gpu::Kernel { name: stringify!($name), linked: LINKED }
    }};
}

/// Bytes in the widest load of one thread.
pub const VECTOR: usize = 16;
/// Threads in a *team*, which kernels treat as a warp whatever the warp's size.
pub const LANES: usize = 32;

/// How many vectors cover a row of `tensor`.
pub fn vectors(tensor: &Layout) -> usize {
    (tensor.width() * tensor.dtype().size()).div_ceil(VECTOR)
}

/// Whether the rows of all these tensors start on a vector, and `width` elements of `dtype`
/// are whole vectors. It depends on addresses, so a variant for it is chosen at the launch.
pub fn whole_vectors(dtype: DType, width: usize, tensors: &[Rows]) -> bool {
    let aligned = |rows: &Rows| {
        let offsets = rows.strides.iter().fold(rows.data, |bits, &stride| bits | stride as u64);
        offsets.is_multiple_of(VECTOR as u64)
    };
    (width * dtype.size()).is_multiple_of(VECTOR) && tensors.iter().all(aligned)
}

/// How one kernel is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// How many blocks there are, along one axis. Where work depends on tensor contents, its bound.
    pub blocks: usize,
    /// Threads in each.
    pub threads: usize,
    /// Which of the kernel's variants runs: the tiling key.
    pub variant: usize,
    /// Bytes of shared memory beyond those that the variant declares.
    pub shared: usize,
}

impl Grid {
    /// Blocks of the first variant.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, variant: 0, shared: 0 }
    }

    /// Enough blocks of `threads` to give each of `items` a thread.
    pub fn covering(items: usize, threads: u32) -> Self {
        Self::new(items.div_ceil(threads as usize), threads as usize)
    }

    /// Sets [`variant`](#structfield.variant).
    #[must_use]
    pub fn variant(self, variant: usize) -> Self {
        Self { variant, ..self }
    }

    /// The launch as a plan prints it: a task is a block, and a worker one of its threads.
    pub fn phase(&self, name: &'static str, kernel: &'static str) -> Phase {
        Phase::new(name, kernel, Split { items: self.blocks, tasks: self.blocks, workers: self.threads })
    }
}

/// The tiling of an operator that is one launch with no workspace.
pub struct OneLaunch {
    /// The launch.
    pub grid: Grid,
    /// What it does, and its kernel.
    pub names: [&'static str; 2],
}

impl Tiling for OneLaunch {
    fn phases(&self) -> Vec<Phase> {
        vec![self.grid.phase(self.names[0], self.names[1])]
    }
}

/// A stream of a GPU. Work is done in order, and later; no method but `synchronize` waits for it.
///
/// The methods are unsafe for one reason: the memory that they are given must stay valid, and free of
/// other writers, until the device has done the work.
///
/// # Safety
/// [`Queue::gpu`] must name a device other than the CPU. [`Queue::report_address`] must give three aligned words that
/// last as long as the process and start as zeros. Only kernels that are given a [`Report`] may write them, and
/// [`Report::take`].
///
/// ```compile_fail,E0200
/// # use opwright_core::gpu::{Gpu, Grid, Kernel, Queue, TensorMap};
/// # use opwright_core::{Result, View, ViewMut};
/// struct Dangling;
///
/// impl Queue for Dangling {
///     fn report_address(&self) -> Result<*mut u64> {
///         Ok(std::ptr::dangling_mut())
///     }
/// #   fn gpu(&self) -> Gpu { Gpu::H100 }
/// #   unsafe fn launch(&self, _: &Kernel, _: u32, _: Grid, _: *const [u8]) -> Result<()> { Ok(()) }
/// #   unsafe fn copy(&self, _: &ViewMut, _: &View) -> Result<()> { Ok(()) }
/// #   unsafe fn matmul(&self, _: [&View; 2], _: Option<&View>, _: &ViewMut, _: &ViewMut) -> Result<bool> { Ok(false) }
/// #   fn tensor_map(&self, _: &View, _: usize) -> Result<Option<TensorMap>> { Ok(None) }
/// #   fn take_fault(&self) -> Result<()> { Ok(()) }
/// }
/// ```
#[allow(clippy::missing_safety_doc, reason = "said once above")]
pub unsafe trait Queue: Any + Sync {
    /// Its device.
    fn gpu(&self) -> Gpu;

    /// Launches a kernel, whose one parameter is the bytes at `params`.
    unsafe fn launch(&self, kernel: &Kernel, dtype: u32, grid: Grid, params: *const [u8]) -> Result<()>;

    /// Copies between tensors of one shape and dtype on the device, whatever their strides.
    unsafe fn copy(&self, to: &ViewMut, from: &View) -> Result<()>;

    /// `out = x @ weight^T + bias` by the vendor's library, summed in `f32`. All have two axes but the
    /// bias. `x` and `out` have dense rows, and `weight` dense rows or columns; none overlaps itself.
    /// Returns false, and does nothing, if the library has no kernel for them.
    unsafe fn matmul(
        &self,
        operands: [&View; 2],
        bias: Option<&View>,
        out: &ViewMut,
        scratch: &ViewMut,
    ) -> Result<bool>;

    /// Describes 16-bit elements `[A, B, rows, columns]` for bulk copies of `box_rows` rows by 128 bytes, which
    /// arrive swizzled as `wgmma` reads them. `None` if the device cannot take these strides or this address.
    fn tensor_map(&self, tensor: &View, box_rows: usize) -> Result<Option<TensorMap>>;

    /// Returns an error that its earlier work has met so far, and forgets it.
    fn take_fault(&self) -> Result<()>;

    /// Where the kernels that it is given now report a bad index: three words that both the host and the device can reach.
    fn report_address(&self) -> Result<*mut u64>;
}
