//! Views and owned tensors, as C++ holds them.

use opwright::{DType, Error, ErrorKind, Layout, Slot, Tensor, View, ViewMut};

use crate::bridge::RawView;
use crate::error::{Result, guard};

/// What a C++ `Tensor` owns.
pub(crate) enum Buffer {
    Memory(Tensor),
    /// The output of a call that was recorded.
    Slot(Slot),
}

impl Buffer {
    pub(crate) fn view(&mut self) -> RawView {
        RawView::of(match self {
            Self::Memory(tensor) => tensor.view_mut().into(),
            Self::Slot(slot) => slot.view(),
        })
    }
}

impl RawView {
    pub(crate) fn of(view: View) -> Self {
        Self {
            address: view.as_ptr().expose_provenance(),
            dtype: opwright_abi::data_type(view.dtype()),
            rank: view.rank(),
            shape: std::array::from_fn(|axis| view.shape().get(axis).map_or(0, |&extent| extent as i64)),
            strides: std::array::from_fn(|axis| view.strides().get(axis).map_or(0, |&stride| stride as i64)),
        }
    }

    fn layout(&self) -> opwright::Result<Layout> {
        let (shape, strides) = (self.shape.map(|x| x as usize), self.strides.map(|x| x as isize));
        Layout::strided(dtype(self.dtype)?, &shape[..self.rank], &strides[..self.rank])
    }

    /// # Safety
    /// Whenever the view's elements are used, they must be readable.
    pub(crate) unsafe fn view(&self) -> opwright::Result<View<'static>> {
        // SAFETY: the caller promises it.
        let view = unsafe { View::from_raw(std::ptr::with_exposed_provenance(self.address), self.layout()?) };
        // On a slot's own device, whatever would touch its elements refuses it.
        Ok(Slot::of(&view).map_or(view, Slot::view))
    }

    /// # Safety
    /// Whenever the view's elements are used, they must be writable.
    pub(crate) unsafe fn view_mut(&self) -> opwright::Result<ViewMut<'static>> {
        // SAFETY: the caller promises it, and a plan checks for overlap before it runs.
        unsafe { ViewMut::from_raw(std::ptr::with_exposed_provenance_mut(self.address), *self.view()?) }
    }

    fn rearranged(&self, change: impl FnOnce(View) -> opwright::Result<View>) -> Result<Self> {
        // SAFETY: rearranging a view touches no element.
        guard(|| change(unsafe { self.view() }?).map(Self::of))
    }
}

fn dtype(code: i32) -> opwright::Result<DType> {
    opwright_abi::dtype(code).ok_or_else(|| Error::new(ErrorKind::Type, "dtype", "a DType", code))
}

fn extents(shape: &[i64]) -> opwright::Result<Vec<usize>> {
    let extents: std::result::Result<_, _> = shape.iter().map(|&extent| extent.try_into()).collect();
    extents.map_err(|_| Error::new(ErrorKind::Shape, "shape", "no negative number", format!("{shape:?}")))
}

pub(crate) fn dense_layout(code: i32, shape: &[i64]) -> opwright::Result<Layout> {
    Layout::new(dtype(code)?, &extents(shape)?)
}

/// No strides means dense.
pub(crate) fn make_view(address: usize, code: i32, shape: &[i64], strides: &[i64]) -> Result<RawView> {
    guard(|| {
        let mut layout = dense_layout(code, shape)?;
        if !strides.is_empty() {
            let strides: Vec<_> = strides.iter().map(|&stride| stride as isize).collect();
            layout = Layout::strided(layout.dtype(), layout.shape(), &strides)?;
        }
        if address == 0 && !layout.is_empty() {
            return Err(Error::new(ErrorKind::Missing, "data", format!("the elements of {layout}"), "null"));
        }
        // SAFETY: the view is only described.
        Ok(RawView::of(unsafe { View::from_raw(std::ptr::with_exposed_provenance(address), layout) }))
    })
}

pub(crate) fn transpose(view: &RawView, first: usize, second: usize) -> Result<RawView> {
    view.rearranged(|view| view.transpose(first, second))
}

pub(crate) fn reshape(view: &RawView, shape: &[i64]) -> Result<RawView> {
    view.rearranged(|view| view.reshape(&extents(shape)?))
}

pub(crate) fn slice(view: &RawView, axis: usize, begin: usize, end: usize) -> Result<RawView> {
    view.rearranged(|view| view.slice(axis, begin..end))
}

pub(crate) fn zeros(code: i32, shape: &[i64]) -> Result<Box<Buffer>> {
    guard(|| Ok(Box::new(Buffer::Memory(Tensor::zeros(dtype(code)?, &extents(shape)?)?))))
}

/// # Safety
/// The view's elements must be readable.
pub(crate) unsafe fn cast(view: &RawView, code: i32) -> Result<Box<Buffer>> {
    guard(|| {
        // SAFETY: the caller promises it.
        let (view, dtype) = (unsafe { view.view() }?, dtype(code)?);
        Ok(Box::new(Buffer::Memory(if dtype == view.dtype() { view.to_tensor() } else { view.cast(dtype) }?)))
    })
}
