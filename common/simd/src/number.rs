//! The types that vectors are loaded from. In registers, all of them are `f32`.

use half::{bf16, f16};

use crate::vector::{LANES, Simd};

/// Tells the [`Float`] types apart in a `match` that the compiler resolves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatKind {
    /// `f32`.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

/// A floating type in memory.
///
/// # Safety
/// `KIND` must name the implementing type: loads and stores take their width from it.
pub unsafe trait Float: bytemuck::Pod + Send + Sync {
    /// Which type this is.
    const KIND: FloatKind;
    /// Converts exactly.
    fn widen(self) -> f32;
    /// Rounds to nearest, ties to even.
    fn narrow(value: f32) -> Self;
}

macro_rules! float {
    ($type:ty, $kind:ident, $narrow:path) => {
        // SAFETY: each use below pairs a type with its own kind.
        unsafe impl Float for $type {
            const KIND: FloatKind = FloatKind::$kind;
            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }
            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
        }
    };
}
float!(f32, F32, f32::from);
float!(f16, F16, f16::from_f32);
float!(bf16, Bf16, bf16::from_f32);

/// What can be loaded: a [`Float`], or the `i8` codes of a quantised tensor.
pub trait Number: bytemuck::Pod {
    /// Whether it is bf16, whose pairs [`Vector::dot_bf16`](crate::Vector::dot_bf16) takes as they are.
    const BF16: bool = false;

    /// As [`Simd::load`].
    ///
    /// # Safety
    /// `from` must be readable for [`LANES`] elements.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector;

    /// As [`Simd::load_prefix`].
    ///
    /// # Safety
    /// `count` must be below [`LANES`], and `from` readable for that many elements.
    unsafe fn load_prefix<S: Simd>(simd: S, from: *const Self, count: usize) -> S::Vector;
}

impl<T: Float> Number for T {
    const BF16: bool = matches!(T::KIND, FloatKind::Bf16);

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const T) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { simd.load(from) }
    }

    #[inline(always)]
    unsafe fn load_prefix<S: Simd>(simd: S, from: *const T, count: usize) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { simd.load_prefix(from, count) }
    }
}

impl Number for i8 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const i8) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { simd.load_i8(from) }
    }

    #[inline(always)]
    unsafe fn load_prefix<S: Simd>(simd: S, from: *const i8, count: usize) -> S::Vector {
        let mut lanes = [0i8; LANES];
        // SAFETY: the caller vouches for `count` bytes, and `lanes` holds more.
        unsafe {
            lanes.as_mut_ptr().copy_from_nonoverlapping(from, count);
            simd.load_i8(lanes.as_ptr())
        }
    }
}
