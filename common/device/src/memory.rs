//! Memory on a device, and moving tensors to and from it.

use std::ops::Deref;
use std::ptr::null_mut;

use opwright_core::{
    Definition, Device, Error, ErrorKind, Layout, Result, Tensor, Value, View, ViewMut, ensure,
};

use crate::copies::call_with_copies;
use crate::runtime::Card;
use crate::stream::Stream;

/// A dense tensor that owns its memory on a device. It dereferences to its [`Layout`].
pub struct DeviceTensor {
    data: *mut u8,
    layout: Layout,
    card: &'static Card,
}

// SAFETY: it owns plain memory, which the host never touches.
unsafe impl Send for DeviceTensor {}
// SAFETY: as for `Send`.
unsafe impl Sync for DeviceTensor {}

impl DeviceTensor {
    /// Borrows it for reading.
    pub fn view(&self) -> View<'_> {
        // SAFETY: the memory has the layout's size.
        unsafe { View::from_raw(self.data, self.layout) }
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        // SAFETY: as in `view`, and it is borrowed exclusively.
        unsafe { ViewMut::from_raw(self.data, self.layout) }.expect("dense elements are apart")
    }
}

impl Deref for DeviceTensor {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl<'a> From<&'a DeviceTensor> for View<'a> {
    fn from(tensor: &'a DeviceTensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut DeviceTensor> for ViewMut<'a> {
    fn from(tensor: &'a mut DeviceTensor) -> Self {
        tensor.view_mut()
    }
}

impl Drop for DeviceTensor {
    fn drop(&mut self) {
        // SAFETY: it is null or ours. The runtime waits for the device before it frees.
        unsafe { (self.card.runtime.api.release)(self.card.ordinal, self.data.cast()) };
    }
}

impl Stream {
    /// A tensor of this dtype and shape on its device, with arbitrary contents.
    pub fn allocate(&self, like: &Layout) -> Result<DeviceTensor> {
        let (layout, mut data) = (like.dense().on(self.card.gpu.device), null_mut());
        if !layout.is_empty() {
            // SAFETY: it writes one address.
            let status =
                unsafe { (self.card.runtime.api.allocate)(self.card.ordinal, &mut data, layout.bytes()) };
            if status != 0 {
                let expected = format!("a size that {} has room for", layout.device());
                return Err(Error::new(
                    ErrorKind::Memory,
                    "tensor",
                    expected,
                    format!("{} bytes", layout.bytes()),
                ));
            }
        }
        Ok(DeviceTensor { data: data.cast(), layout, card: self.card })
    }

    /// Copies a tensor from the host, and waits.
    pub fn upload(&self, from: View) -> Result<DeviceTensor> {
        if !from.is_dense() {
            return self.upload(from.to_tensor()?.view());
        }
        let to = self.allocate(&from)?;
        // SAFETY: both have these bytes, and are borrowed until the wait.
        unsafe { self.transfer(to.data, from.as_ptr(), to.bytes()) }.and(self.wait())?;
        Ok(to)
    }

    /// Waits for the stream's work, and copies a dense tensor to the host.
    pub fn download(&self, from: View) -> Result<Tensor> {
        ensure!(
            from.is_dense() && from.device() != Device::Cpu,
            Shape,
            "tensor",
            "a dense one on a GPU",
            format!("{from:?}")
        );
        let mut to = Tensor::zeros(from.dtype(), from.shape())?;
        // SAFETY: both have these bytes, and are borrowed until the wait.
        unsafe { self.transfer(to.view_mut().as_mut_ptr(), from.as_ptr(), from.bytes()) }
            .and(self.synchronize())?;
        Ok(to)
    }

    /// As [`Stream::call`], for tensors in host memory: it copies them to the device, and copies back the
    /// outputs and the arguments that are updated in place.
    pub fn call_with_copies(
        &self,
        definition: &'static Definition,
        args: &[Value<View>],
    ) -> Result<Vec<Tensor>> {
        let (upload, download) =
            (|view: View| self.upload(view), |copy: &DeviceTensor| self.download(copy.view()));
        call_with_copies(definition, args, upload, |args| self.call(definition, args), download)
    }

    /// Queues a copy of bytes between any two of host and device memory.
    ///
    /// # Safety
    /// Both ranges must stay valid, and free of other writers, until it is done.
    #[doc(hidden)]
    pub unsafe fn transfer(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.try_to("a copy", |api, device| unsafe { (api.transfer)(device, self.raw, to, from, bytes) })
    }

    /// Queues the filling of device memory with one byte.
    ///
    /// # Safety
    /// As for [`Stream::transfer`].
    #[doc(hidden)]
    pub unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.try_to("a fill", |api, device| unsafe { (api.fill)(device, self.raw, to, byte.into(), bytes) })
    }
}
