//! A queue of work on one device.

use std::ptr::{from_ref, null_mut, slice_from_raw_parts};

use opwright_core::gpu::{Gpu, Grid, Kernel, Queue, TensorMap};
use opwright_core::{
    Attempt, DType, Definition, Error, ErrorKind, Hardware, Layout, Plan, Result, Value, View, ViewMut,
    ensure, kernel,
};

use crate::memory::DeviceTensor;
use crate::params::{COPY_THREADS, StridedCopy};
use crate::reports::StreamKey;
use crate::runtime::{Api, Boxes, Card, Entry, Launch, Raw, Runtime};

/// A stream of the vendor's runtime. Hand it to [`Plan::enqueue`].
pub struct Stream {
    pub(crate) card: &'static Card,
    pub(crate) raw: Raw,
    owned: bool,
}

// SAFETY: the runtime's calls may come from any thread.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream on the device with this ordinal.
    pub fn new(ordinal: u16) -> Result<Self> {
        Self::on(Runtime::linked()?.card(ordinal)?)
    }

    /// A new stream on this device.
    pub fn on(card: &'static Card) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        let status = unsafe { (card.runtime.api.create_stream)(card.ordinal, &mut raw) };
        card.runtime.check(status, "a new stream")?;
        // A stream that was destroyed may have had the same handle.
        while card.take_fault_at(StreamKey::of(raw)).is_err() {}
        Ok(Self { card, raw, owned: true })
    }

    /// Borrows a `cudaStream_t` of the host program. Null is the device's default stream.
    ///
    /// # Safety
    /// It must belong to that device, and outlive the result.
    pub unsafe fn from_raw(card: &'static Card, raw: *mut std::ffi::c_void) -> Self {
        Self { card, raw, owned: false }
    }

    /// The `cudaStream_t`.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.raw
    }

    /// Its device.
    pub fn card(&self) -> &'static Card {
        self.card
    }

    /// The description to plan for.
    pub fn hardware(&self) -> Hardware {
        self.card.gpu.into()
    }

    /// Waits for all its work. Returns an error that the work has met, such as a bad index.
    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        self.card.take_fault_of(self.raw)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.try_to("work that ends", |api, device| unsafe { (api.synchronize)(device, self.raw) })
    }

    /// Makes its later work wait for what is on `other` now. The host does not wait.
    pub fn follow(&self, other: &Self) -> Result<()> {
        // SAFETY: both streams are alive.
        self.try_to("an event", |api, device| unsafe { (api.follow)(device, self.raw, other.raw) })
    }

    /// Plans, allocates the outputs and a workspace, runs and waits.
    pub fn call(&self, definition: &'static Definition, args: &[Value<View>]) -> Result<Vec<DeviceTensor>> {
        Attempt::call(args).run(|| {
            let plan = Plan::for_views(definition, args, None, &self.hardware())?;
            let mut outputs =
                plan.outputs().iter().map(|layout| self.allocate(layout)).collect::<Result<Vec<_>>>()?;
            let mut workspace = self.allocate(&Layout::new(DType::U8, &[plan.workspace_size()])?)?;
            let mut views: Vec<_> = outputs.iter_mut().map(DeviceTensor::view_mut).collect();
            // SAFETY: everything is borrowed until the wait below, which follows an error too.
            let queued = unsafe { plan.enqueue(self, args, &mut views, workspace.view_mut()) };
            queued.and(self.synchronize())?;
            Ok(outputs)
        })
    }

    /// Who hears of an error in the work that it is given now.
    pub(crate) fn report_key(&self) -> Result<StreamKey> {
        let mut captures = false;
        // SAFETY: the stream is alive, and the call writes one flag.
        self.try_to("a stream", |api, device| unsafe {
            (api.is_capturing)(device, self.raw, &mut captures)
        })?;
        Ok(if captures { StreamKey::GRAPHS } else { StreamKey::of(self.raw) })
    }

    pub(crate) fn try_to(
        &self,
        expected: impl std::fmt::Display,
        call: impl FnOnce(&Api, i32) -> i32,
    ) -> Result<()> {
        self.card.runtime.check(call(self.card.runtime.api, self.card.ordinal), expected)
    }
}

// SAFETY: a card is a GPU and is never dropped. It has zeroed the words of its records, and tells only kernels of them.
unsafe impl Queue for Stream {
    fn gpu(&self) -> Gpu {
        self.card.gpu
    }

    unsafe fn launch(&self, kernel: &Kernel, dtype: u32, grid: Grid, params: *const [u8]) -> Result<()> {
        let (name, most) = (kernel.name, self.card.gpu.shared_memory);
        // SAFETY: the function takes any numbers, and returns null or a static entry.
        let entry =
            self.card.runtime.select(kernel).map(|select| unsafe { select(dtype, grid.variant as u32) });
        let entry =
            entry.map(<*const _>::cast::<Entry>).filter(|entry| !entry.is_null()).ok_or_else(|| {
                Error::new(
                    ErrorKind::Unsupported,
                    "device",
                    format!("a build with the kernel {name}"),
                    "one without it",
                )
            })?;
        // SAFETY: as above, and these fields never change.
        let (size, shared) = unsafe { ((*entry).params as usize, (*entry).shared as usize + grid.shared) };
        assert_eq!(size, params.len(), "the parameters of {name} differ between Rust and C++");
        let expected = || format!("{shared} bytes of shared memory, for the kernel {name} at these sizes");
        ensure!(shared <= most, Unsupported, "device", expected(), most);
        let mut launch = Launch {
            entry,
            params: params.cast(),
            blocks: grid.blocks as u32,
            threads: grid.threads as u32,
            shared: shared as u32,
            most_shared: most as u32,
            generation: self.card.generation,
        };
        // SAFETY: the caller answers for what the kernel touches.
        self.try_to(format_args!("a launch of {name}"), |api, device| unsafe {
            (api.launch)(device, self.raw, &mut launch)
        })
    }

    unsafe fn copy(&self, to: &ViewMut, from: &View) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let params =
            StridedCopy { to: to.into(), from: from.into(), width: to.width() as u64, len: to.len() as u64 };
        let grid = Grid::covering(to.len(), COPY_THREADS);
        let bytes = slice_from_raw_parts(from_ref(&params).cast(), size_of_val(&params));
        // SAFETY: each thread copies one element of the two tensors.
        unsafe { self.launch(kernel!(strided_copy), 0, grid.variant(to.dtype().size()), bytes) }
    }

    unsafe fn matmul(
        &self,
        operands: [&View; 2],
        bias: Option<&View>,
        out: &ViewMut,
        scratch: &ViewMut,
    ) -> Result<bool> {
        let Some(blas) = &self.card.blas else { return Ok(false) };
        // SAFETY: the caller's promise.
        self.card.enter(|| unsafe { blas.matmul(self.raw, operands, bias, out, scratch) })?
    }

    fn tensor_map(&self, tensor: &View, box_rows: usize) -> Result<Option<TensorMap>> {
        assert!(tensor.rank() == 4 && tensor.dtype().size() == 2 && tensor.has_dense_rows());
        let extents: [u64; 4] = std::array::from_fn(|axis| tensor.shape()[3 - axis] as u64);
        // The stride of an axis with one index is never used, but the driver checks it.
        let stride =
            |axis: usize| if extents[axis] == 1 { 16 } else { 2 * tensor.strides()[3 - axis] as i64 };
        let strides = [1, 2, 3].map(stride);
        let suits = self.card.gpu.warpgroups
            && tensor.as_ptr().addr().is_multiple_of(16)
            && extents.iter().all(|extent| (1..=1 << 32).contains(extent))
            && strides.iter().all(|&stride| (1..1 << 40).contains(&stride) && stride % 16 == 0);
        if !suits {
            return Ok(None);
        }
        let boxes = Boxes {
            data: tensor.as_ptr(),
            extents,
            strides: strides.map(|stride| stride as u64),
            box_extents: [64, box_rows as u32, 1, 1],
        };
        let mut map = TensorMap { words: [0; _] };
        // SAFETY: it writes one map, and does not touch the tensor.
        self.try_to("a tensor map", |api, device| unsafe { (api.map_tensor)(device, &mut map, &boxes) })?;
        Ok(Some(map))
    }

    fn take_fault(&self) -> Result<()> {
        self.card.take_fault_at(StreamKey::of(self.raw))
    }

    fn report_address(&self) -> Result<*mut u64> {
        self.card.record_of(self.report_key()?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: it is ours, and the runtime lets its work finish.
            unsafe { (self.card.runtime.api.destroy_stream)(self.card.ordinal, self.raw) };
        }
    }
}
