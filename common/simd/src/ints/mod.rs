//! Vectors of integers, for products of quantised numbers.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use crate::isa::ByteProduct;
use crate::vector::{LANES, Simd, Vector};

/// An instruction set's integer operations. [`select_exact!`](crate::select_exact) gives the one with the most.
pub trait IntSimd: Simd {
    /// Sixteen 32-bit lanes.
    type Ints: Ints;
    /// Which of [`IntSimd::dot`] and [`Ints::pair_products`] it has, and for which bytes.
    const PRODUCT: ByteProduct = Self::ISA.byte_product();

    /// The bits of each lane.
    fn as_ints(self, floats: Self::Vector) -> Self::Ints;
    /// The inverse of [`IntSimd::as_ints`].
    fn as_floats(self, ints: Self::Ints) -> Self::Vector;
    /// The nearest float to each signed lane.
    fn to_floats(self, ints: Self::Ints) -> Self::Vector;

    /// Copies `value` to every lane.
    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        self.as_ints(self.splat(f32::from_bits(value as u32)))
    }

    /// A lane for each unsigned byte.
    fn widen_u8(self, bytes: [u8; LANES]) -> Self::Ints;
    /// A lane for each unsigned word.
    fn widen_u16(self, words: [u16; LANES]) -> Self::Ints;

    /// Adds to each lane of `sum` the four products of its bytes in `codes` and in `signed`. The codes are
    /// unsigned for [`ByteProduct::UnsignedDot`], and signed for [`ByteProduct::SignedDot`]. Panics otherwise.
    #[inline(always)]
    fn dot(self, _sum: Self::Ints, _codes: Self::Ints, _signed: Self::Ints) -> Self::Ints {
        unreachable!("{} sums its products in pairs", Self::ISA)
    }

    /// [`IntSimd::dot`] with one of `words` in every lane. `index` should be a constant. NEON picks the word from a
    /// register, so that four products share a load.
    #[inline(always)]
    fn dot_word(self, sum: Self::Ints, codes: Self::Ints, words: &[i32; 4], index: usize) -> Self::Ints {
        self.dot(sum, codes, self.splat_int(words[index]))
    }

    /// Returns `floats`, and keeps the compiler from putting off their computation until after a later AMX
    /// instruction. It would have to spill their inputs for that.
    #[inline(always)]
    fn compute_now(self, floats: Self::Vector) -> Self::Vector {
        floats
    }

    /// Adds to each lane of `sum` the two products of its signed 16-bit halves in `a` and in `b`.
    fn dot_i16(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    /// [`IntSimd::dot_i16`], for a loop that is nothing else. It may take one register more.
    #[inline(always)]
    fn dot_i16_at_peak(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        self.dot_i16(sum, a, b)
    }

    /// `a * b + sum`, for a loop that has no register to spare: the result stays in that of `sum`.
    #[inline(always)]
    fn mul_add_in_place(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        a.mul_add(b, sum)
    }
}

/// Sixteen 32-bit lanes. Arithmetic wraps, `>>` brings in zeros, and a shift should be by a constant below 32.
pub trait Ints:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
    /// As `>>`, bringing in the sign.
    fn shift_right_signed(self, bits: u32) -> Self;

    /// The signed integer in `bits` bits of each lane, from bit `at`.
    #[inline(always)]
    fn signed_field(self, at: u32, bits: u32) -> Self {
        (self << (32 - bits - at)).shift_right_signed(32 - bits)
    }

    /// `self * factor + addend` in each 16-bit half apart.
    fn mul_add_i16(self, factor: Self, addend: Self) -> Self;

    /// The lowest byte of each lane.
    fn low_bytes(self) -> [u8; LANES];

    /// Replaces each byte, which must be below 16, by that entry of `table`.
    fn look_up(self, table: [u8; 16]) -> Self;

    /// In each 16-bit half of a lane, the sum of the products of its two bytes in `self` and in `signed`, none of
    /// which may be -128. Those of `self` are signed if `SIGNED`, and otherwise at most 129. Nothing then saturates.
    ///
    /// Panics unless the instruction set has [`ByteProduct::Pairs`].
    #[inline(always)]
    fn pair_products<const SIGNED: bool>(self, _signed: Self) -> Self {
        unreachable!("this instruction set has a dot product")
    }

    /// Adds the 16-bit halves apart. Panics as [`Ints::pair_products`] does.
    #[inline(always)]
    fn add_i16(self, _other: Self) -> Self {
        unreachable!("this instruction set has a dot product")
    }
}

/// Implements the operators of [`Ints`], each from an expression in one register of its operands.
macro_rules! operators {
    ($Ints:ident, $each:ident, |$a:ident, $b:ident| { $($trait:ident $method:ident: $body:expr,)+ },
        |$bits:ident| { $($shift:ident $shift_method:ident: $shift_body:expr,)+ }) => {
        $(impl std::ops::$trait for $Ints {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                $each!($a = self, $b = other => $body)
            }
        })+
        $(impl std::ops::$shift<u32> for $Ints {
            type Output = Self;
            #[inline(always)]
            fn $shift_method(self, $bits: u32) -> Self {
                $each!($a = self => $shift_body)
            }
        })+
    };
}
use operators;
