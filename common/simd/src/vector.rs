//! The operations that every instruction set provides.

use std::ops::{Add, Div, Mul, Sub};

use crate::isa::Isa;
use crate::number::{Float, FloatKind};
use crate::token::Features;

/// Lanes in a [`Vector`], on every instruction set.
pub const LANES: usize = 16;

/// An instruction set that this processor has: a value exists only once the check has passed.
///
/// No pointer passed to these methods needs any alignment.
pub trait Simd: Features + Copy + Send + Sync + 'static {
    /// Sixteen `f32` lanes.
    type Vector: Vector;
    /// This instruction set less its dot products. Kernels that gain nothing from those can share code.
    type Base: Simd;
    /// Which instruction set this is.
    const ISA: Isa;
    /// How many vectors fit in the registers.
    const REGISTERS: usize = Self::ISA.vector_registers();
    /// Whether [`Vector::dot_bf16`] is an instruction, and so faster than two multiply-adds.
    const BF16_DOT: bool = Self::ISA.has_bf16_dot();
    /// Whether there is [`Simd::dot_bytes`].
    const BYTE_DOT: bool = Self::ISA.has_byte_dot();

    /// Makes the token without a check.
    ///
    /// # Safety
    /// A value of this type must have been obtained from a [`Token`](crate::Token) before.
    unsafe fn assume() -> Self;

    /// Runs `body`, which must be `#[inline(always)]`, with this instruction set enabled.
    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` is the proof that the features were detected.
        unsafe { Self::enter(body) }
    }

    /// Copies the bits of `value` to every lane.
    fn splat(self, value: f32) -> Self::Vector;

    /// Zero in every lane.
    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// The vector with these lanes.
    #[inline(always)]
    fn vector(self, lanes: [f32; LANES]) -> Self::Vector {
        // SAFETY: the array has `LANES` elements.
        unsafe { self.load(lanes.as_ptr()) }
    }

    /// The numbers 0 to 15.
    #[inline(always)]
    fn lane_numbers(self) -> Self::Vector {
        self.vector([0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.0, 15.0])
    }

    /// Loads and widens. For `f32` every bit is kept, so it also moves packed 16-bit pairs.
    ///
    /// # Safety
    /// `from` must be readable for [`LANES`] elements.
    unsafe fn load<T: Float>(self, from: *const T) -> Self::Vector;

    /// Loads and widens the first `count` lanes. The others are zero.
    ///
    /// # Safety
    /// `count` must be below [`LANES`], and `from` readable for that many elements.
    #[inline(always)]
    unsafe fn load_prefix<T: Float>(self, from: *const T, count: usize) -> Self::Vector {
        let mut lanes = [T::zeroed(); LANES];
        // SAFETY: the caller vouches for `count` elements, and `lanes` holds more.
        unsafe {
            lanes.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(from.cast(), count * size_of::<T>());
            self.load(lanes.as_ptr())
        }
    }

    /// Loads the first `count` bytes of a vector as they are. The others are zero.
    ///
    /// # Safety
    /// `count` must be below a vector's size, and `from` readable for that many bytes.
    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> Self::Vector {
        let mut lanes = [0.0; LANES];
        // SAFETY: the caller vouches for `count` bytes, and `lanes` holds more.
        unsafe { lanes.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(from, count) };
        self.vector(lanes)
    }

    /// Loads bytes as the numbers -128 to 127.
    ///
    /// # Safety
    /// `from` must be readable for [`LANES`] bytes.
    unsafe fn load_i8(self, from: *const i8) -> Self::Vector;

    /// Loads bytes of FP8 E4M3, each divided by 256. Its codes for NaN are read as numbers.
    ///
    /// With a zero bit after its sign, such a byte is the start of that f16. Subnormal ones are no slower.
    ///
    /// # Safety
    /// `from` must be readable for [`LANES`] bytes.
    #[inline(always)]
    unsafe fn load_e4m3_over_256(self, from: *const u8) -> Self::Vector {
        let mut halves = [0i16; LANES];
        // SAFETY: the caller vouches for the bytes, and `halves` has an f16 for each lane.
        unsafe {
            for (half, byte) in halves.iter_mut().zip(from.cast::<[i8; LANES]>().read()) {
                *half = i16::from(byte) << 7 & !0x4000;
            }
            self.load::<crate::f16>(halves.as_ptr().cast())
        }
    }

    /// Interleaves two rows: lane `i` holds the pair `(even[i], odd[i])`, bit for bit.
    ///
    /// # Safety
    /// Both pointers must be readable for [`LANES`] elements.
    unsafe fn load_pairs(self, even: *const u16, odd: *const u16) -> Self::Vector;

    /// [`Simd::load_pairs`] of two vectors' worth of each row.
    ///
    /// # Safety
    /// Both pointers must be readable for twice [`LANES`] elements.
    #[inline(always)]
    unsafe fn load_pairs_twice(self, even: *const u16, odd: *const u16) -> [Self::Vector; 2] {
        // SAFETY: the caller vouches for both halves.
        unsafe { [self.load_pairs(even, odd), self.load_pairs(even.add(LANES), odd.add(LANES))] }
    }

    /// Rounds to nearest even and stores. Subnormal bf16 results may become zero.
    ///
    /// # Safety
    /// `to` must be writable for [`LANES`] elements.
    unsafe fn store<T: Float>(self, to: *mut T, vector: Self::Vector);

    /// As [`Simd::store`], without reading the line into the caches first.
    ///
    /// # Safety
    /// `to` must also be aligned to [`LANES`] elements, and a store fence must come before any other access.
    #[inline(always)]
    unsafe fn store_around_caches<T: Float>(self, to: *mut T, vector: Self::Vector) {
        // SAFETY: the caller promises more than `store` needs.
        unsafe { self.store(to, vector) }
    }

    /// What [`Simd::store`] would write, widened again.
    #[inline(always)]
    fn round<T: Float>(self, vector: Self::Vector) -> Self::Vector {
        if T::KIND == FloatKind::Bf16 {
            return Vector::zip_bf16(self.zero(), vector);
        }
        let mut lanes = [T::zeroed(); LANES];
        // SAFETY: the array has `LANES` elements.
        unsafe {
            self.store(lanes.as_mut_ptr(), vector);
            self.load(lanes.as_ptr())
        }
    }

    /// Rounds and stores the first `count` lanes, to the same bits as [`Simd::store`].
    ///
    /// # Safety
    /// `count` must be below [`LANES`], and `to` writable for that many elements.
    #[inline(always)]
    unsafe fn store_prefix<T: Float>(self, to: *mut T, vector: Self::Vector, count: usize) {
        let mut lanes = [T::zeroed(); LANES];
        // SAFETY: `lanes` holds a vector, and the caller vouches for `count` elements.
        unsafe {
            self.store(lanes.as_mut_ptr(), vector);
            to.cast::<u8>().copy_from_nonoverlapping(lanes.as_ptr().cast(), count * size_of::<T>());
        }
    }

    /// Reads each lane of `sum` as an `i32`, and adds the four products of the lane's bytes in
    /// `unsigned`, less [`Isa::byte_dot_bias`], and in `signed`. Panics without [`Simd::BYTE_DOT`].
    #[inline(always)]
    fn dot_bytes(self, _sum: Self::Vector, _unsigned: Self::Vector, _signed: Self::Vector) -> Self::Vector {
        unreachable!("{} has no dot product of bytes", Self::ISA)
    }
}

/// Sixteen `f32` lanes. Holding one proves its instruction set, so its operations are safe.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// One truth value for each lane.
    type Mask: Copy;

    /// The lanes.
    fn to_array(self) -> [f32; LANES];
    /// `self * factor + addend`, fused on every instruction set but [`Isa::Scalar`].
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self` where it is greater, else `other`. A NaN on either side gives `other`.
    fn max(self, other: Self) -> Self;
    /// `self` where it is less, else `other`. A NaN on either side gives `other`.
    fn min(self, other: Self) -> Self;
    /// Where `self < other`. False for NaN.
    fn less(self, other: Self) -> Self::Mask;
    /// Where `self == other`. False for NaN.
    fn equal(self, other: Self) -> Self::Mask;
    /// `yes` where `mask` is true, else `no`.
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;
    /// Bit `i` is lane `i` of `mask`.
    fn bits(mask: Self::Mask) -> u16;
    /// Moves the low nine bits of each lane into its sign and exponent, and clears the fraction.
    fn low_bits_as_exponent(self) -> Self;

    /// The sum of the lanes, in an order that is fixed for the instruction set.
    fn reduce_sum(self) -> f32;
    /// The greatest lane. Unspecified if one is NaN.
    fn reduce_max(self) -> f32;
    /// The sums of four vectors, for about the price of one. Each is summed in the same order.
    fn reduce_sums(vectors: [Self; 4]) -> [f32; 4];

    /// Exchanges lanes 0 and 1, 2 and 3, and so on.
    fn swap_neighbours(self) -> Self;
    /// Transposes a square of lanes, bit for bit.
    fn transpose(rows: &mut [Self; LANES]);

    /// Reads each lane as a pair of bf16, and widens the first and the second of each.
    fn unzip_bf16(self) -> (Self, Self);
    /// Rounds both vectors to bf16, as [`Simd::store`] does, and pairs them lane by lane.
    fn zip_bf16(even: Self, odd: Self) -> Self;

    /// Adds the products of the bf16 pairs in `a` and `b` to each lane of `self`.
    /// As an instruction, it reads subnormal numbers as zero, and on Arm it rounds to odd.
    #[inline(always)]
    fn dot_bf16(self, a: Self, b: Self) -> Self {
        dot_by_widening(self, a, b)
    }

    /// The signed integer in `BITS` bits of each lane, from bit `at`, which should be a constant.
    fn field<const BITS: u32>(self, at: u32) -> Self;

    /// The [`Vector::field`]s at `at` and 16 bits further on, as a pair of bf16. Exact up to 8 bits.
    #[inline(always)]
    fn field_pair<const BITS: u32>(self, at: u32) -> Self {
        Self::zip_bf16(self.field::<BITS>(at), self.field::<BITS>(at + 16))
    }

    /// Half of [`Simd::dot_bytes`], with no bias: bytes `first` and `first + 2` of each lane of
    /// `unsigned`, times the two signed bytes that `words` holds widened to `i16`. Nothing saturates.
    fn dot_words(self, unsigned: Self, first: u32, words: Self) -> Self;
}

/// [`Vector::dot_bf16`] where it is no instruction.
#[inline(always)]
pub(crate) fn dot_by_widening<V: Vector>(sum: V, a: V, b: V) -> V {
    let ((a0, a1), (b0, b1)) = (a.unzip_bf16(), b.unzip_bf16());
    a1.mul_add(b1, a0.mul_add(b0, sum))
}
