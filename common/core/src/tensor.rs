//! Owned tensors.

use std::fmt;
use std::ops::Deref;

use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::view::{View, ViewMut};
use crate::{ensure, with_element};

/// A dense tensor in host memory of its own. It dereferences to its [`Layout`].
pub struct Tensor {
    buffer: Buffer,
    layout: Layout,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        Ok(Self { buffer: Buffer::zeroed(layout.bytes(), "tensor")?, layout })
    }

    /// A copy of `data`.
    pub fn from_slice<T: Element>(data: &[T], shape: &[usize]) -> Result<Self> {
        View::new(data, shape)?.to_tensor()
    }

    /// A tensor whose element `i`, in row-major order, is `value(i)` converted to `dtype`.
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Result<Self> {
        let mut tensor = Self::zeros(dtype, shape)?;
        with_element!(dtype, T => {
            for (i, element) in bytemuck::cast_slice_mut::<u8, T>(tensor.as_bytes_mut()).iter_mut().enumerate() {
                *element = <T as Element>::from_f64(value(i));
            }
        });
        Ok(tensor)
    }

    /// A copy in another dtype.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.view().cast(dtype)
    }

    /// Everything but the contents.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Borrows it for reading.
    pub fn view(&self) -> View<'_> {
        // SAFETY: the buffer has the layout's size, and is borrowed for as long as the view lives.
        unsafe { View::from_raw(self.buffer.bytes().as_ptr(), self.layout) }
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::from_bytes(self.buffer.bytes_mut(), self.layout).expect("the buffer has the layout's size")
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        ensure!(T::DTYPE == self.dtype(), Type, "tensor", T::DTYPE, self.layout);
        Ok(bytemuck::cast_slice(self.as_bytes()))
    }

    /// The elements' bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.buffer.bytes()
    }

    /// The elements' bytes, for writing.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.bytes_mut()
    }

    /// The elements in row-major order.
    pub fn to_f64(&self) -> Vec<f64> {
        self.view().to_f64()
    }
}

impl View<'_> {
    /// A dense copy.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.dtype(), self.shape())?;
        tensor.view_mut().copy_from(*self)?;
        Ok(tensor)
    }

    /// A dense copy in another dtype. It suits loading a model, and is no tuned kernel.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        let copy = self.to_tensor()?;
        if dtype == self.dtype() {
            return Ok(copy);
        }
        with_element!(self.dtype(), T => {
            let elements: &[T] = bytemuck::cast_slice(copy.as_bytes());
            Tensor::from_fn(dtype, self.shape(), |i| elements[i].to_f64())
        })
    }
}

impl Deref for Tensor {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}
