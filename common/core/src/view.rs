//! Borrowed tensors: a layout and an address.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use opwright_simd::{Span, SpanMut};

use crate::dtype::{DType, Device, Element};
use crate::error::Result;
use crate::indices::Indices;
use crate::layout::Layout;
use crate::strided::StridedRowMut;
use crate::{ensure, overlap, with_element};

/// A tensor that is borrowed for reading. It dereferences to its [`Layout`].
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// The element at index zero. It may be unaligned, and null if the tensor is empty.
    data: *const u8,
    layout: Layout,
    /// Set by [`ViewMut::into_updated`] alone.
    updated: bool,
    borrow: PhantomData<&'a [u8]>,
}

/// A tensor that is borrowed for writing. No two of its elements share memory.
///
/// It is also the one way in which threads share an output: each claims its own part by an unsafe
/// method, or is handed its rows by [`Context::for_rows`](crate::Context::for_rows).
pub struct ViewMut<'a>(View<'a>, PhantomData<&'a mut [u8]>);

// SAFETY: a view is a shared borrow of plain data. Writing through a shared view is an unsafe call.
unsafe impl Send for View<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// Views a slice as a dense tensor.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        let layout = Layout::new(T::DTYPE, shape)?;
        ensure!(layout.len() == data.len(), Shape, "data", format!("{} elements", layout.len()), data.len());
        Self::from_bytes(bytemuck::cast_slice(data), layout)
    }

    /// Views bytes of any alignment. The lowest address of `layout` is the first byte.
    pub fn from_bytes(bytes: &'a [u8], layout: Layout) -> Result<Self> {
        let first = first_element(bytes.len(), &layout)?;
        // SAFETY: the layout's reach lies within the borrowed bytes.
        Ok(unsafe { Self::from_raw(bytes.as_ptr().add(first), layout) })
    }

    /// Views foreign memory, given the address of the element at index zero.
    ///
    /// # Safety
    /// For `'a`, every element of `layout` must be readable on its device. Nothing may write them
    /// but an operator that is given both this view and the output that overlaps it.
    pub unsafe fn from_raw(data: *const u8, layout: Layout) -> Self {
        Self { data, layout, updated: false, borrow: PhantomData }
    }

    /// The address of the element at index zero.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.data
    }

    /// Everything but the address.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// See [`Layout::broadcast_to`].
    pub fn broadcast_to(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.broadcast_to(shape)?, updated: false, ..self })
    }

    /// See [`Layout::transpose`].
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.transpose(first, second)?, ..self })
    }

    /// See [`Layout::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.reshape(shape)?, ..self })
    }

    /// Keeps `range` of one axis.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (layout, offset) = self.layout.slice(axis, range)?;
        Ok(Self { data: self.address(offset), layout, ..self })
    }

    /// One element of a row, whatever the strides. Panics if there is none in host memory, or if `T`
    /// has another size.
    #[inline]
    pub fn get<T: Element>(&self, row: usize, column: usize) -> T {
        assert!(size_of::<T>() == self.dtype().size());
        // SAFETY: `element` checks that it exists.
        unsafe { self.element(self.row_offset(row), column).cast::<T>().read_unaligned() }
    }

    /// The elements in row-major order. Panics unless they are in host memory.
    pub fn to_f64(&self) -> Vec<f64> {
        let width = self.width();
        with_element!(self.dtype(), T => (0..self.len()).map(|i| self.get::<T>(i / width, i % width).to_f64()).collect())
    }

    #[inline]
    fn address(&self, offset: isize) -> *const u8 {
        self.data.wrapping_offset(offset * self.dtype().size() as isize)
    }

    #[inline]
    fn element(&self, row_offset: isize, column: usize) -> *const u8 {
        assert!(column < self.width() && self.device() == Device::Cpu);
        self.address(row_offset + column as isize * self.strides().last().unwrap_or(&0))
    }
}

// For kernels.
#[doc(hidden)]
impl<'a> View<'a> {
    /// The last two axes at one index of all the others. Panics if there is no such index.
    pub fn matrix(self, index: &[usize]) -> Self {
        let (layout, offset) = self.layout.matrix(index);
        Self { data: self.address(offset), layout, ..self }
    }

    /// One row, counted over all axes but the last.
    ///
    /// Panics unless the row exists, is dense and in host memory, and `T` has the elements' size.
    #[inline]
    pub fn row<T: Element>(&self, row: usize) -> Span<'a, T> {
        assert!(
            size_of::<T>() == self.dtype().size() && self.has_dense_rows() && self.device() == Device::Cpu
        );
        // SAFETY: `row_offset` checks that the row exists, and its elements are consecutive.
        unsafe { Span::from_raw(self.address(self.row_offset(row)).cast(), self.width()) }
    }

    /// One row of an `i32` or `i64` tensor. Panics as [`View::row`] does.
    #[inline]
    pub fn indices(&self, row: usize) -> Indices<'a> {
        if self.dtype() == DType::I32 { Indices::I32(self.row(row)) } else { Indices::I64(self.row(row)) }
    }

    /// Writable access to an argument that the operator updates in place. Panics on any other view.
    ///
    /// # Safety
    /// Only the kernel that was given this argument may call this, once.
    pub unsafe fn updated(self) -> ViewMut<'a> {
        assert!(self.updated, "not an argument that is updated in place");
        ViewMut(Self { updated: false, ..self }, PhantomData)
    }

    /// Whether it came from [`ViewMut::into_updated`].
    pub fn is_updated(&self) -> bool {
        self.updated
    }
}

/// Checks that `layout` fits in `len` bytes of host memory, and finds its element at index zero.
fn first_element(len: usize, layout: &Layout) -> Result<usize> {
    let reach = layout.reach();
    ensure!(
        layout.device() == Device::Cpu,
        Unsupported,
        "layout",
        "one in host memory",
        format!("{layout:?}")
    );
    ensure!(reach.len() <= len, Shape, "data", format!("{} bytes for {layout:?}", reach.len()), len);
    Ok(reach.start.unsigned_abs())
}

impl<'a> ViewMut<'a> {
    /// Views a slice as a dense tensor.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let layout = *View::new(data, shape)?.layout();
        Self::from_bytes(bytemuck::cast_slice_mut(data), layout)
    }

    /// Views bytes of any alignment. The lowest address of `layout` is the first byte.
    pub fn from_bytes(bytes: &'a mut [u8], layout: Layout) -> Result<Self> {
        let first = first_element(bytes.len(), &layout)?;
        // SAFETY: the layout's reach lies within the borrowed bytes.
        unsafe { Self::from_raw(bytes.as_mut_ptr().add(first), layout) }
    }

    /// Views foreign memory, given the address of the element at index zero. Fails if elements
    /// could share memory.
    ///
    /// # Safety
    /// For `'a`, every element of `layout` must be writable on its device. Other views of them may
    /// be used only as arguments of the call that takes this one, which checks the overlap.
    pub unsafe fn from_raw(data: *mut u8, layout: Layout) -> Result<Self> {
        let distinct = !overlap::with_itself(&layout);
        ensure!(distinct, Overlap, "output", "strides that keep the elements apart", format!("{layout:?}"));
        // SAFETY: the caller promises more than a `View` needs.
        Ok(Self(unsafe { View::from_raw(data, layout) }, PhantomData))
    }

    /// # Safety
    /// As for [`ViewMut::from_raw`], and no two elements may share memory.
    #[inline]
    pub(crate) unsafe fn unchecked(view: View<'a>) -> Self {
        Self(view, PhantomData)
    }

    /// The address of the element at index zero.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.0.data.cast_mut()
    }

    /// Borrows it for reading.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.0
    }

    /// Borrows it for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0, PhantomData)
    }

    /// Turns it into the argument for a parameter that is updated in place.
    ///
    /// # Safety
    /// The view and its copies may be used only as that argument, of one call at a time.
    pub unsafe fn into_updated(self) -> View<'a> {
        View { updated: true, ..self.0 }
    }

    /// See [`Layout::transpose`].
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        Ok(Self(self.0.transpose(first, second)?, PhantomData))
    }

    /// See [`Layout::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self(self.0.reshape(shape)?, PhantomData))
    }

    /// Keeps `range` of one axis.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        Ok(Self(self.0.slice(axis, range)?, PhantomData))
    }

    /// Copies a tensor of the same shape and dtype in host memory, whatever the strides of either.
    pub fn copy_from(&mut self, source: View) -> Result<()> {
        let alike = source.dense() == self.dense() && self.device() == Device::Cpu;
        ensure!(alike, Shape, "source", format!("{} in host memory", **self), format!("{:?}", *source));
        // SAFETY: the exclusive borrow keeps other threads out.
        unsafe { self.copy_rows(&source, 0..if self.is_empty() { 0 } else { self.rows() }) };
        Ok(())
    }

    /// # Safety
    /// `source` must have this dtype and shape, and no other thread may touch `rows` of `self`.
    pub(crate) unsafe fn copy_rows(&self, source: &View, rows: Range<usize>) {
        with_element!(self.dtype(), T => for row in rows {
            if self.has_dense_rows() && source.has_dense_rows() {
                // SAFETY: the caller has given these rows to this thread.
                unsafe { self.claim_row::<T>(row) }.copy_from(source.row(row));
                continue;
            }
            let (to, from) = (self.row_offset(row), source.row_offset(row));
            for column in 0..self.width() {
                let (to, from) = (self.0.element(to, column).cast_mut(), source.element(from, column));
                // SAFETY: `element` checks both addresses, and the row is this thread's.
                unsafe { to.copy_from(from, size_of::<T>()) };
            }
        })
    }
}

// For kernels.
#[doc(hidden)]
impl<'a> ViewMut<'a> {
    /// One row. Panics as [`View::row`] does.
    #[inline]
    pub fn row<T: Element>(&mut self, row: usize) -> SpanMut<'_, T> {
        // SAFETY: the exclusive borrow keeps other threads out.
        unsafe { self.claim_row(row) }
    }

    /// All its elements. Panics unless they are dense, aligned, of type `T` and in host memory.
    ///
    /// It is for scratch memory: a caller's tensor may be the very memory of an input.
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        if self.is_empty() {
            return &mut [];
        }
        let first = self.as_mut_ptr().cast::<T>();
        // `Element` is a safe trait, so its dtype says nothing of its size.
        assert!(size_of::<T>() == self.dtype().size());
        assert!(
            self.dtype() == T::DTYPE && self.is_dense() && self.device() == Device::Cpu && first.is_aligned()
        );
        // SAFETY: the elements are consecutive and aligned, and the view is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(first, self.len()) }
    }

    /// One row of a view that threads share. Panics as [`View::row`] does.
    ///
    /// # Safety
    /// While the span lives, no other thread may touch the elements that it is used on.
    #[inline]
    pub unsafe fn claim_row<T: Element>(&self, row: usize) -> SpanMut<'_, T> {
        let row = self.0.row::<T>(row);
        // SAFETY: the view is writable, and the caller rules out races.
        unsafe { SpanMut::from_raw(row.as_ptr().cast_mut(), row.len()) }
    }

    /// As [`ViewMut::claim_row`], whatever the stride along the row.
    ///
    /// # Safety
    /// While the row lives, no other thread may touch the elements that it is used on.
    #[inline]
    pub unsafe fn claim_strided_row<T: Element>(&self, row: usize) -> StridedRowMut<'_, T> {
        assert!(size_of::<T>() == self.dtype().size() && self.device() == Device::Cpu);
        let start = self.0.address(self.row_offset(row)).cast_mut().cast();
        let stride = self.strides().last().copied().unwrap_or(1);
        // SAFETY: `row_offset` checks that the row exists, the view is writable, and the caller rules out races.
        unsafe { StridedRowMut::from_raw(start, stride, self.width()) }
    }

    /// [`ViewMut::claim_row`] as a function that is cheap to call for many rows of a matrix.
    ///
    /// # Safety
    /// While the spans live, no other thread may touch the elements that are read or written through them.
    #[inline(always)]
    pub unsafe fn row_claimer<'s, T: Element>(&'s self) -> impl Fn(usize) -> SpanMut<'s, T> {
        // SAFETY: the caller's promise.
        let claim = move |row| unsafe { self.claim_row::<T>(row) };
        let (first, rows, stride) = match (self.shape(), self.strides()) {
            (&[rows, _], &[stride, _]) if rows > 0 => (claim(0), rows, stride),
            _ => (SpanMut::from(&mut [][..]), 0, 0),
        };
        #[inline(always)]
        move |row| match row < rows {
            // SAFETY: the matrix has this row, which is as long as the first.
            true => unsafe {
                SpanMut::from_raw(first.as_mut_ptr().wrapping_offset(row as isize * stride), first.len())
            },
            false => claim(row),
        }
    }
}

/// Some rows of an output, which belong to one task.
pub struct RowsMut<'a> {
    view: &'a ViewMut<'a>,
    rows: Range<usize>,
    on_one_thread: PhantomData<*mut u8>,
}

impl<'a> RowsMut<'a> {
    /// # Safety
    /// While it lives, no other thread may touch these rows.
    pub(crate) unsafe fn claim(view: &'a ViewMut<'a>, rows: Range<usize>) -> Self {
        Self { view, rows, on_one_thread: PhantomData }
    }

    /// One row, by its index in the whole tensor. Panics if it belongs to another task.
    #[inline]
    pub fn row<T: Element>(&self, row: usize) -> SpanMut<'_, T> {
        assert!(self.rows.contains(&row), "row of another task");
        // SAFETY: the row is one of those that were claimed.
        unsafe { self.view.claim_row(row) }
    }
}

impl Deref for View<'_> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl Deref for ViewMut<'_> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        &self.0.layout
    }
}

impl<'a> From<&View<'a>> for View<'a> {
    fn from(view: &View<'a>) -> Self {
        *view
    }
}

impl<'a> From<ViewMut<'a>> for View<'a> {
    fn from(view: ViewMut<'a>) -> Self {
        view.0
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}

impl fmt::Debug for ViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
