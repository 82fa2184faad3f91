//! Passing over more memory than the caches hold.

use std::marker::PhantomData;

use crate::cache::{CACHE_LINE, prefetch_far};
use crate::number::{Float, FloatKind};
use crate::span::{Span, SpanMut};
use crate::vector::{LANES, Simd, Vector};

/// How far ahead of a sequential read to prefetch, in bytes. On Zen 4, 1 to 4 KiB do equally well.
const AHEAD: usize = 2048;

/// Loads and stores for one task of an elementwise kernel.
///
/// When streaming, loads prefetch and stores go around the caches. An ordinary store first reads the
/// line that it is about to overwrite, which is a third of the traffic of a copy.
///
/// Such stores are ordered only by the fence that dropping this runs, so safe code cannot ask for them:
///
/// ```compile_fail,E0133
/// let stream = opwright_simd::NonTemporal::new(true);
/// ```
pub struct NonTemporal {
    streams: bool,
    on_one_thread: PhantomData<*mut u8>,
}

impl NonTemporal {
    /// Without `streams`, loads and stores are ordinary ones.
    ///
    /// # Safety
    /// An element that has been stored through it must not be read, written or freed until it has been dropped.
    #[inline(always)]
    pub unsafe fn new(streams: bool) -> Self {
        Self { streams, on_one_thread: PhantomData }
    }

    /// Ordinary loads and stores.
    #[inline(always)]
    pub fn off() -> Self {
        Self { streams: false, on_one_thread: PhantomData }
    }

    /// As [`Span::load`].
    #[inline(always)]
    pub fn load<S: Simd, T: Float>(&self, simd: S, from: Span<T>, at: usize) -> S::Vector {
        self.prefetch(from.as_ptr().wrapping_add(at).wrapping_byte_add(AHEAD));
        from.load(simd, at)
    }

    /// Asks for the line at any address, if this streams.
    #[inline(always)]
    pub fn prefetch<T>(&self, address: *const T) {
        if self.streams {
            prefetch_far(address);
        }
    }

    /// As [`SpanMut::store`].
    #[inline(always)]
    pub fn store<S: Simd, T: Float>(&self, simd: S, to: SpanMut<T>, at: usize, vector: S::Vector) {
        let address = to.as_mut_ptr().wrapping_add(at);
        if self.streams
            && to.len().saturating_sub(at) >= LANES
            && address.addr().is_multiple_of(size_of::<[T; LANES]>())
        {
            // SAFETY: the vector is within the span and aligned, and the caller of `new` leaves it alone until the fence.
            unsafe { simd.store_around_caches(address, vector) }
        } else {
            to.store(simd, at, vector);
        }
    }

    /// As [`Span::load_two`].
    #[inline(always)]
    pub fn load_two<const ZIPPED: bool, S: Simd, T: Float>(
        &self,
        simd: S,
        from: Span<T>,
        at: usize,
    ) -> [S::Vector; 2] {
        for line in (0..2 * LANES).step_by(CACHE_LINE / size_of::<T>()) {
            self.prefetch(from.as_ptr().wrapping_add(at + line).wrapping_byte_add(AHEAD));
        }
        from.load_two::<ZIPPED, S>(simd, at)
    }

    /// The inverse of [`Span::load_two`].
    #[inline(always)]
    pub fn store_two<const ZIPPED: bool, S: Simd, T: Float>(
        &self,
        simd: S,
        to: SpanMut<T>,
        at: usize,
        [first, second]: [S::Vector; 2],
    ) {
        assert!(T::KIND == FloatKind::Bf16 || !ZIPPED);
        if ZIPPED {
            self.store(simd, to.cast::<f32>(), at / 2, Vector::zip_bf16(first, second));
        } else {
            self.store(simd, to, at, first);
            self.store(simd, to, at + LANES, second);
        }
    }
}

impl Drop for NonTemporal {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if self.streams {
            // SAFETY: SSE is part of x86-64.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }
}
