//! The arithmetic of a word of 32 bits, in every lane.

use opwright_simd::{IntSimd, Ints, Vector};

/// Its results are pinned where they are written: the compiler would put all additions first, and spill them.
pub(super) trait Word {
    fn add<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn mul_add<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector;
    fn subtract_sums<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn reduce_sums<S: IntSimd>(simd: S, sums: S::Vector) -> f32;
    fn sums_to_floats<S: IntSimd>(simd: S, sums: S::Vector) -> S::Vector;
}

impl Word for f32 {
    #[inline(always)]
    fn add<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.compute_now(a + b)
    }

    #[inline(always)]
    fn mul_add<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.mul_add_in_place(a, b, sum)
    }

    #[inline(always)]
    fn subtract_sums<S: IntSimd>(_: S, a: S::Vector, b: S::Vector) -> S::Vector {
        a - b
    }

    #[inline(always)]
    fn reduce_sums<S: IntSimd>(_: S, sums: S::Vector) -> f32 {
        sums.reduce_sum()
    }

    #[inline(always)]
    fn sums_to_floats<S: IntSimd>(_: S, sums: S::Vector) -> S::Vector {
        sums
    }
}

/// Two consecutive k. Their sums are the bits of `i32`.
pub(super) struct TwoI16;

impl Word for TwoI16 {
    #[inline(always)]
    fn add<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.as_floats(simd.as_ints(a).add_i16(simd.as_ints(b)))
    }

    #[inline(always)]
    fn mul_add<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.as_floats(simd.dot_i16_at_peak(simd.as_ints(sum), simd.as_ints(a), simd.as_ints(b)))
    }

    #[inline(always)]
    fn subtract_sums<S: IntSimd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.as_floats(simd.as_ints(a) - simd.as_ints(b))
    }

    #[inline(always)]
    fn reduce_sums<S: IntSimd>(_: S, sums: S::Vector) -> f32 {
        f32::from_bits(sums.to_array().iter().fold(0, |all: u32, sum| all.wrapping_add(sum.to_bits())))
    }

    #[inline(always)]
    fn sums_to_floats<S: IntSimd>(simd: S, sums: S::Vector) -> S::Vector {
        simd.to_floats(simd.as_ints(sums))
    }
}
