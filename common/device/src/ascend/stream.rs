//! A queue of work on one NPU.

use std::ffi::c_int;
use std::ptr::{from_ref, null_mut, slice_from_raw_parts};

use opwright_core::npu::{Launch, Npu, Queue, Tiles};
use opwright_core::{
    DType, Definition, Error, ErrorKind, Hardware, Layout, Plan, Result, Tensor, Value, View, ViewMut, ensure,
};

use super::card::{Allocation, Card, Raw};
use super::params::CopyParams;
use crate::copies::call_with_copies;

/// `ACL_RT_THREAD_LEVEL`.
const THIS_THREAD: c_int = 0;

/// `Call` of `base.h`.
#[repr(C)]
struct Call {
    tiles: *const Tiles,
    params: *const u8,
    stream: Raw,
    params_size: u32,
    key: u32,
}

/// A stream of CANN's runtime. Hand it to [`Plan::enqueue_on_npu`]. Like CANN's contexts, it stays on one thread.
pub struct Stream {
    card: &'static Card,
    npu: Npu,
    raw: Raw,
    owned: bool,
}

impl Stream {
    /// A new stream on this device, which must be the thread's own.
    pub fn on(card: &'static Card) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        card.acl.check(unsafe { (card.acl.create_stream)(&mut raw) }, "a new stream")?;
        Ok(Self { card, npu: card.npu, raw, owned: true })
    }

    /// Borrows an `aclrtStream` of the host program.
    ///
    /// # Safety
    /// It must belong to that device, and outlive the result.
    pub unsafe fn from_raw(card: &'static Card, raw: *mut std::ffi::c_void) -> Self {
        Self { card, npu: card.npu, raw, owned: false }
    }

    /// Makes its plans for other counts of cores and sizes of buffers than the device has.
    #[doc(hidden)]
    #[must_use]
    pub fn planning_for(mut self, npu: Npu) -> Self {
        (self.npu.cube_cores, self.npu.vector_cores) = (npu.cube_cores, npu.vector_cores);
        self.npu.kibibytes = npu.kibibytes;
        self
    }

    /// Its device.
    pub fn card(&self) -> &'static Card {
        self.card
    }

    /// The description to plan for.
    pub fn hardware(&self) -> Hardware {
        self.npu.into()
    }

    /// Waits for all its work. Returns the error of a bad index that one of its own kernels has met since the last wait.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive, and has no work left when its report is taken.
        unsafe {
            self.card.acl.check((self.card.acl.synchronize)(self.raw), "work that ends")?;
            self.card.take_report(self.raw)
        }
    }

    /// Runs a call whose tensors are in host memory: it copies them to the device, and copies back the outputs
    /// and the arguments that are updated in place.
    pub fn call_with_copies(
        &self,
        definition: &'static Definition,
        args: &[Value<View>],
    ) -> Result<Vec<Tensor>> {
        let upload = |view: View| {
            Ok(Resident(self.card.copy_of(view.to_tensor()?.as_bytes())?, view.dense().on(self.npu.device)))
        };
        let download = |Resident(memory, layout): &Resident| {
            let mut tensor = Tensor::zeros(layout.dtype(), layout.shape())?;
            memory.read(tensor.as_bytes_mut()).map(|()| tensor)
        };
        call_with_copies(definition, args, upload, |args| self.call(definition, args), download)
    }

    /// Plans, allocates the outputs and a workspace, runs and waits.
    fn call(&self, definition: &'static Definition, args: &[Value<View>]) -> Result<Vec<Resident>> {
        let plan = Plan::for_views(definition, args, None, &self.hardware())?;
        let allocate =
            |layout: &Layout| Ok(Resident(self.card.allocate(layout.bytes())?, layout.on(self.npu.device)));
        let mut outputs = plan.outputs().iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let mut workspace = allocate(&Layout::new(DType::U8, &[plan.workspace_size()])?)?;
        let mut views: Vec<_> = outputs.iter_mut().map(ViewMut::from).collect();
        // SAFETY: everything is borrowed until the wait below, which follows an error too.
        let queued = unsafe { plan.enqueue_on_npu(self, args, &mut views, (&mut workspace).into()) };
        queued.and(self.synchronize())?;
        Ok(outputs)
    }
}

/// A dense tensor on the device, whose memory has its layout's size.
struct Resident(Allocation, Layout);

impl<'a> From<&'a Resident> for View<'a> {
    fn from(Resident(memory, layout): &'a Resident) -> Self {
        // SAFETY: the memory has the layout's size, and is borrowed.
        unsafe { Self::from_raw(memory.as_ptr(), *layout) }
    }
}

impl<'a> From<&'a mut Resident> for ViewMut<'a> {
    fn from(Resident(memory, layout): &'a mut Resident) -> Self {
        // SAFETY: the memory has the layout's size, and is borrowed exclusively.
        unsafe { Self::from_raw(memory.as_ptr(), *layout) }.expect("dense elements are apart")
    }
}

impl Queue for Stream {
    fn npu(&self) -> Npu {
        self.npu
    }

    unsafe fn launch(&self, launch: &Launch, params: *const [u8]) -> Result<()> {
        let (name, key) = (launch.kernel, launch.key.map_or(0, |dtype| dtype as u32));
        let lacking = |what: String| {
            Error::new(ErrorKind::Unsupported, "device", format!("a build with {what}"), "one without it")
        };
        // SAFETY: `OW_KERNEL` gives every function of such a name this type.
        let entry = unsafe {
            self.card.kernels.get::<unsafe extern "C" fn(&Call) -> c_int>(format!("ow_ascend_{name}"))
        };
        let entry = entry.map_err(|_| lacking(format!("the kernel {name}")))?;
        let call = Call {
            tiles: &launch.tiles,
            params: params.cast(),
            stream: self.raw,
            params_size: params.len() as u32,
            key,
        };
        let acl = &self.card.acl;
        // A launch returns nothing: it leaves its failure in the thread, where an older one may be waiting.
        // SAFETY: the entry copies the parameters, and the caller answers for what the kernel touches.
        let (outcome, status) = unsafe {
            (acl.last_error)(THIS_THREAD);
            (entry(&call), (acl.last_error)(THIS_THREAD))
        };
        acl.check(status, format_args!("a runtime that takes the launch of {name}"))?;
        if let (1, Some(dtype)) = (outcome, launch.key) {
            return Err(lacking(format!("the tiling key {key}, for {dtype}")));
        }
        ensure!(
            outcome == 0,
            Device,
            "device",
            "kernels of this version of opwright",
            format!("another's {name}")
        );
        Ok(())
    }

    unsafe fn copy(&self, to: &ViewMut, from: &View) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let params = CopyParams {
            to: to.into(),
            from: from.into(),
            dense: to.has_dense_rows() && from.has_dense_rows(),
        };
        let bytes = slice_from_raw_parts(from_ref(&params).cast(), size_of_val(&params));
        // SAFETY: the tiles are those of both tensors.
        unsafe { self.launch(&Launch::copy(&self.npu, to, from)?, bytes) }
    }

    fn report_address(&self) -> Result<u64> {
        self.card.record_of(self.raw).map(|address| address as u64)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            self.card.release_record(self.raw);
            // SAFETY: it is ours, and the runtime lets its work finish.
            unsafe { (self.card.acl.destroy_stream)(self.raw) };
        }
    }
}
