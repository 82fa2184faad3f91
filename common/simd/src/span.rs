//! Bounds-checked runs of elements in other people's memory.
//!
//! A caller's tensor cannot be a Rust slice: it may be unaligned, and an output may be the very
//! memory of an input. A span allows both, and keeps kernels in safe code.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use bytemuck::Pod;
use half::bf16;

use crate::cache::CACHE_LINE;
use crate::number::{Float, Number};
use crate::vector::{LANES, Simd, Vector};

/// Consecutive elements that can be read. It stays on its thread, as a `&[Cell<T>]` does.
#[derive(Clone, Copy)]
pub struct Span<'a, T> {
    start: *const T,
    len: usize,
    borrow: PhantomData<&'a [T]>,
}

/// Consecutive elements that can also be written, through any copy, as in a `&[Cell<T>]`.
#[derive(Clone, Copy)]
pub struct SpanMut<'a, T>(Span<'a, T>);

impl<'a, T: Pod> Span<'a, T> {
    /// # Safety
    /// For `'a`, `start` must be readable for `len` elements, and no other thread may write them.
    #[inline(always)]
    pub unsafe fn from_raw(start: *const T, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The address of the first element, which may be unaligned.
    #[inline(always)]
    pub fn as_ptr(self) -> *const T {
        self.start
    }

    /// How many elements there are.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The elements in `range`. Panics if that is out of bounds.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "range outside a span");
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    /// The same bytes as whole elements of another type.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Span<'a, U> {
        Span {
            start: self.start.cast(),
            len: self.len * size_of::<T>() / size_of::<U>(),
            borrow: PhantomData,
        }
    }

    /// One element. Panics if it is out of bounds.
    #[inline(always)]
    pub fn get(self, index: usize) -> T {
        assert!(index < self.len, "index outside a span");
        // SAFETY: in bounds, and any bits are a `T`.
        unsafe { self.start.add(index).read_unaligned() }
    }

    /// The elements in order.
    #[inline(always)]
    pub fn iter(self) -> impl ExactSizeIterator<Item = T> {
        (0..self.len).map(move |index| self.get(index))
    }

    /// The vector that starts at element `at`. Lanes past the end are zero.
    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, at: usize) -> S::Vector
    where
        T: Number,
    {
        // SAFETY: only the elements between `at` and the end are read.
        unsafe {
            match self.len.saturating_sub(at) {
                LANES.. => T::load(simd, self.start.add(at)),
                left => T::load_prefix(simd, self.start.add(self.len - left), left),
            }
        }
    }

    /// The two vectors that start at `at`. `ZIPPED` gives the even and the odd elements instead, for half
    /// the instructions. It is for bf16 alone, and for whole pairs of them.
    #[inline(always)]
    pub fn load_two<const ZIPPED: bool, S: Simd>(self, simd: S, at: usize) -> [S::Vector; 2]
    where
        T: Number,
    {
        assert!(T::BF16 || !ZIPPED);
        match ZIPPED {
            true => self.cast::<f32>().load(simd, at / 2).unzip_bf16().into(),
            false => [self.load(simd, at), self.load(simd, at + LANES)],
        }
    }
}

impl Span<'_, bf16> {
    /// The elements from `at`, each paired with the same one of `odd`. Those past either's end are zero.
    #[inline(always)]
    pub fn load_paired_with<S: Simd>(self, simd: S, odd: Self, at: usize) -> S::Vector {
        if self.len.min(odd.len).saturating_sub(at) < LANES {
            return Vector::zip_bf16(self.load(simd, at), odd.load(simd, at));
        }
        // SAFETY: both have `LANES` elements from `at`.
        unsafe { simd.load_pairs(self.start.add(at).cast(), odd.start.add(at).cast()) }
    }
}

impl SpanMut<'_, u8> {
    /// Copies a short `source` by vectors, and pads it with zeros to a whole one. Panics if that does not fit.
    #[inline(always)]
    pub fn copy_lines<S: Simd>(self, simd: S, source: Span<u8>) {
        let to = self.slice(0..source.len.next_multiple_of(CACHE_LINE));
        for at in (0..source.len).step_by(CACHE_LINE) {
            // SAFETY: only the source's own bytes are read, and `to` has a whole vector from `at`.
            unsafe {
                let line = match source.len - at {
                    CACHE_LINE.. => simd.load(source.start.add(at).cast::<f32>()),
                    left => simd.load_bytes(source.start.add(at), left),
                };
                simd.store(to.as_mut_ptr().add(at).cast::<f32>(), line);
            }
        }
    }
}

impl<'a, T: Pod> SpanMut<'a, T> {
    /// # Safety
    /// For `'a`, `start` must be writable for `len` elements, and no other thread may touch them.
    #[inline(always)]
    pub unsafe fn from_raw(start: *mut T, len: usize) -> Self {
        // SAFETY: the caller promises more than a `Span` needs.
        Self(unsafe { Span::from_raw(start, len) })
    }

    /// The address of the first element, which may be unaligned.
    #[inline(always)]
    pub fn as_mut_ptr(self) -> *mut T {
        self.0.start.cast_mut()
    }

    /// The elements in `range`. Panics if that is out of bounds.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    /// The same bytes as whole elements of another type.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> SpanMut<'a, U> {
        SpanMut(self.0.cast())
    }

    /// Writes one element. Panics if it is out of bounds.
    #[inline(always)]
    pub fn set(self, index: usize, value: T) {
        assert!(index < self.len, "index outside a span");
        // SAFETY: in bounds.
        unsafe { self.as_mut_ptr().add(index).write_unaligned(value) }
    }

    /// Sets every byte to zero.
    #[inline(always)]
    pub fn clear(self) {
        // SAFETY: exactly the span's bytes.
        unsafe { self.as_mut_ptr().cast::<u8>().write_bytes(0, self.len * size_of::<T>()) }
    }

    /// Copies `source`, which may overlap. Panics if the lengths differ.
    #[inline(always)]
    pub fn copy_from(self, source: Span<T>) {
        assert!(self.len == source.len, "spans of different lengths");
        // SAFETY: both spans have this many bytes.
        unsafe { self.as_mut_ptr().cast::<u8>().copy_from(source.start.cast(), self.len * size_of::<T>()) }
    }

    /// Converts `source` into the start of this span. Lanes up to the next whole vector become zero.
    #[inline(always)]
    pub fn convert_from<S: Simd, U: Number>(self, simd: S, source: Span<U>)
    where
        T: Float,
    {
        for at in (0..source.len).step_by(LANES) {
            self.store(simd, at, source.load(simd, at));
        }
    }

    /// Rounds `vector` and writes it from element `at`. Lanes past the end are dropped.
    #[inline(always)]
    pub fn store<S: Simd>(self, simd: S, at: usize, vector: S::Vector)
    where
        T: Float,
    {
        // SAFETY: only the elements between `at` and the end are written.
        unsafe {
            match self.len.saturating_sub(at) {
                LANES.. => simd.store(self.as_mut_ptr().add(at), vector),
                left => simd.store_prefix(self.as_mut_ptr().add(self.len - left), vector, left),
            }
        }
    }
}

impl<'a, T> Deref for SpanMut<'a, T> {
    type Target = Span<'a, T>;

    #[inline(always)]
    fn deref(&self) -> &Span<'a, T> {
        &self.0
    }
}

impl<'a, T: Pod> From<&'a [T]> for Span<'a, T> {
    #[inline(always)]
    fn from(slice: &'a [T]) -> Self {
        // SAFETY: a shared slice is readable and not written while it is borrowed.
        unsafe { Self::from_raw(slice.as_ptr(), slice.len()) }
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for SpanMut<'a, T> {
    #[inline(always)]
    fn from(slice: &'a mut [T]) -> Self {
        // SAFETY: the exclusive borrow passes to the span, which cannot leave this thread.
        unsafe { Self::from_raw(slice.as_mut_ptr(), slice.len()) }
    }
}
