//! A row of a tensor whose elements need not be consecutive.

use std::marker::PhantomData;

use opwright_simd::{Span, SpanMut};

use crate::dtype::Element;

/// Evenly spaced elements that can be written. Like a [`SpanMut`], it stays on its thread.
#[derive(Clone, Copy)]
pub struct StridedRowMut<'a, T> {
    start: *mut T,
    stride: isize,
    len: usize,
    borrow: PhantomData<SpanMut<'a, T>>,
}

impl<T: Element> StridedRowMut<'_, T> {
    /// # Safety
    /// While it lives, `len` elements `stride` apart must be writable, and no other thread may touch those that it writes.
    #[inline]
    pub(crate) unsafe fn from_raw(start: *mut T, stride: isize, len: usize) -> Self {
        Self { start, stride, len, borrow: PhantomData }
    }

    /// Copies `source` to the elements from `first` on. Panics if it does not fit.
    #[inline]
    pub fn write(self, first: usize, source: Span<T>) {
        assert!(first <= self.len && source.len() <= self.len - first, "range outside a row");
        let start = self.start.wrapping_offset(first as isize * self.stride);
        if self.stride == 1 {
            // SAFETY: these elements are within the row, and consecutive.
            return unsafe { SpanMut::from_raw(start, source.len()) }.copy_from(source);
        }
        for (index, element) in source.iter().enumerate() {
            // SAFETY: this element is within the row.
            unsafe { start.offset(index as isize * self.stride).write_unaligned(element) }
        }
    }
}
