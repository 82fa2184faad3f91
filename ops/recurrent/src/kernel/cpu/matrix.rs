//! A bounds-checked matrix of any strides: a piece of a state, of an input or of scratch memory.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use opwright_core::{Device, Element, View, ViewMut};
use opwright_simd::{Float, LANES, Number, Simd, Span, SpanMut};

/// Like a [`Span`], it may be unaligned and stays on its thread.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a, T> {
    start: *const T,
    rows: usize,
    columns: usize,
    row_stride: isize,
    column_stride: isize,
    borrow: PhantomData<Span<'a, T>>,
}

/// A matrix that can also be written, through any copy.
#[derive(Clone, Copy)]
pub(super) struct MatrixMut<'a, T>(Matrix<'a, T>);

impl<'a, T: Element> Matrix<'a, T> {
    /// The last two axes at one index of the others. Panics if there is no such index.
    #[inline(always)]
    pub(super) fn of<const N: usize>(tensor: &View<'a>, index: [usize; N]) -> Self {
        assert!(
            tensor.dtype().size() == size_of::<T>()
                && tensor.device() == Device::Cpu
                && tensor.rank() == N + 2
        );
        let (shape, strides) = (tensor.shape(), tensor.strides());
        let mut start = tensor.as_ptr().cast::<T>();
        for axis in 0..N {
            assert!(index[axis] < shape[axis], "index outside a tensor");
            start = start.wrapping_offset((index[axis] as isize).wrapping_mul(strides[axis]));
        }
        let (rows, columns) = (shape[N], shape[N + 1]);
        Self {
            start,
            rows,
            columns,
            row_stride: strides[N],
            column_stride: strides[N + 1],
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub(super) fn extents(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    #[inline(always)]
    pub(super) fn has_dense_rows(self) -> bool {
        self.column_stride == 1
    }

    #[inline(always)]
    pub(super) fn transposed(self) -> Self {
        let Self { rows, columns, row_stride, column_stride, .. } = self;
        Self { rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride, ..self }
    }

    #[inline(always)]
    pub(super) fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows, "range outside a matrix");
        Self { start: self.address(range.start, 0), rows: range.len(), ..self }
    }

    #[inline(always)]
    pub(super) fn columns(self, range: Range<usize>) -> Self {
        self.transposed().rows(range).transposed()
    }

    /// Panics unless the row exists and is dense.
    #[inline(always)]
    pub(super) fn row(self, row: usize) -> Span<'a, T> {
        assert!(row < self.rows && self.has_dense_rows());
        // SAFETY: the row exists, and its elements are consecutive.
        unsafe { Span::from_raw(self.address(row, 0), self.columns) }
    }

    /// A whole vector of a row. Panics as [`Matrix::row`] does, or if the row ends before it.
    #[inline(always)]
    pub(super) fn load<S: Simd>(self, simd: S, row: usize, column: usize) -> S::Vector
    where
        T: Number,
    {
        self.row(row).slice(column..column + LANES).load(simd, 0)
    }

    /// Where an element is, or would be.
    #[inline(always)]
    pub(super) fn address(self, row: usize, column: usize) -> *const T {
        let in_row = (column as isize).wrapping_mul(self.column_stride);
        self.start.wrapping_offset((row as isize).wrapping_mul(self.row_stride)).wrapping_offset(in_row)
    }
}

impl<'a, T: Element> MatrixMut<'a, T> {
    /// The start of `memory`, row after row. Panics if it is too short.
    #[inline(always)]
    pub(super) fn dense(memory: SpanMut<'a, T>, [rows, columns]: [usize; 2]) -> Self {
        assert!(rows.checked_mul(columns).is_some_and(|len| len <= memory.len()));
        let start = memory.as_ptr();
        Self(Matrix {
            start,
            rows,
            columns,
            row_stride: columns as isize,
            column_stride: 1,
            borrow: PhantomData,
        })
    }

    /// As [`Matrix::of`], for a tensor that threads share.
    ///
    /// # Safety
    /// While it lives, no other thread may touch the elements that it writes, or write those that it reads.
    #[inline(always)]
    pub(super) unsafe fn claim<const N: usize>(tensor: &'a ViewMut, index: [usize; N]) -> Self {
        Self(Matrix::of(&tensor.view(), index))
    }

    #[inline(always)]
    pub(super) fn transposed(self) -> Self {
        Self(self.0.transposed())
    }

    #[inline(always)]
    pub(super) fn rows(self, range: Range<usize>) -> Self {
        Self(self.0.rows(range))
    }

    #[inline(always)]
    pub(super) fn columns(self, range: Range<usize>) -> Self {
        Self(self.0.columns(range))
    }

    #[inline(always)]
    pub(super) fn row(self, row: usize) -> SpanMut<'a, T> {
        let row = self.0.row(row);
        // SAFETY: both constructors take memory that this thread may write.
        unsafe { SpanMut::from_raw(row.as_ptr().cast_mut(), row.len()) }
    }

    /// Panics as [`Matrix::load`] does.
    #[inline(always)]
    pub(super) fn store<S: Simd>(self, simd: S, row: usize, column: usize, vector: S::Vector)
    where
        T: Float,
    {
        self.row(row).slice(column..column + LANES).store(simd, 0, vector);
    }

    /// Copies `source`, or else zeros.
    #[inline(always)]
    pub(super) fn assign(self, source: Option<Matrix<T>>) {
        let zero = T::zeroed();
        let zeros = Matrix { start: &raw const zero, row_stride: 0, column_stride: 0, ..self.0 };
        match source {
            None if self.has_dense_rows() => (0..self.rows).for_each(|row| self.row(row).clear()),
            _ => self.copy_from(source.unwrap_or(zeros)),
        }
    }

    /// Copies bit for bit, and dense rows in order, so that they may move up within a matrix. Panics if the extents differ.
    #[inline(always)]
    pub(super) fn copy_from(self, source: Matrix<T>) {
        assert!(self.extents() == source.extents());
        if self.has_dense_rows() && source.has_dense_rows() {
            return (0..self.rows).for_each(|row| self.row(row).copy_from(source.row(row)));
        }
        // A convolution's weight, and often its state, has the few rows of a column side by side.
        let is_interleaved =
            |matrix: Matrix<T>| matrix.row_stride == 1 && matrix.column_stride == matrix.rows as isize;
        let splits = self.has_dense_rows() && is_interleaved(source);
        let merges = source.has_dense_rows() && is_interleaved(self.0);
        match self.rows {
            2 if splits || merges => self.copy_interleaved::<2>(source),
            3 if splits || merges => self.copy_interleaved::<3>(source),
            4 if splits || merges => self.copy_interleaved::<4>(source),
            _ => {
                for row in 0..self.rows {
                    for column in 0..self.columns {
                        // SAFETY: both have this element.
                        unsafe { self.copy_element(source, row, column) };
                    }
                }
            }
        }
    }

    /// One matrix has dense rows, and the other interleaves its `ROWS`. With their strides as constants, the compiler
    /// turns the loop into shuffles.
    #[inline(always)]
    fn copy_interleaved<const ROWS: usize>(self, source: Matrix<T>) {
        #[inline(always)]
        fn copy<const ROWS: usize, T: Element>(to: MatrixMut<T>, from: Matrix<T>) {
            for column in 0..to.columns {
                for row in 0..ROWS {
                    // SAFETY: `copy_from` has checked that both have these extents, and these very strides.
                    unsafe { to.copy_element(from, row, column) };
                }
            }
        }
        let column_stride = ROWS as isize;
        if self.has_dense_rows() {
            copy::<ROWS, T>(self, Matrix { row_stride: 1, column_stride, ..source });
        } else {
            let to = Self(Matrix { row_stride: 1, column_stride, ..self.0 });
            copy::<ROWS, T>(to, Matrix { column_stride: 1, ..source });
        }
    }

    /// # Safety
    /// Both matrices must have this element.
    #[inline(always)]
    unsafe fn copy_element(self, source: Matrix<T>, row: usize, column: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            self.address(row, column).cast_mut().write_unaligned(source.address(row, column).read_unaligned())
        }
    }
}

impl<'a, T> Deref for MatrixMut<'a, T> {
    type Target = Matrix<'a, T>;

    #[inline(always)]
    fn deref(&self) -> &Matrix<'a, T> {
        &self.0
    }
}
