//! The portable fallback: plain loops over sixteen lanes.

use std::ops::{Add, Div, Mul, Sub};

use half::bf16;

use crate::isa::Isa;
use crate::number::Float;
use crate::token::Features;
use crate::vector::{LANES, Simd, Vector};

/// The token of [`Isa::Scalar`].
#[derive(Clone, Copy, Debug)]
pub struct Scalar;

/// The vector of [`Scalar`].
#[derive(Clone, Copy)]
pub struct Lanes([f32; LANES]);

#[inline(always)]
fn lanes(lane: impl Fn(usize) -> f32) -> Lanes {
    Lanes(std::array::from_fn(lane))
}

impl Features for Scalar {
    fn detected() -> bool {
        true
    }

    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
}

impl Simd for Scalar {
    type Vector = Lanes;
    type Base = Self;
    const ISA: Isa = Isa::Scalar;

    unsafe fn assume() -> Self {
        Self
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        Lanes([value; LANES])
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> Lanes {
        // SAFETY: the caller vouches for `LANES` elements.
        Lanes(unsafe { from.cast::<[T; LANES]>().read_unaligned() }.map(T::widen))
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Lanes {
        // SAFETY: the caller vouches for `LANES` bytes.
        Lanes(unsafe { from.cast::<[i8; LANES]>().read() }.map(f32::from))
    }

    #[inline(always)]
    unsafe fn load_pairs(self, even: *const u16, odd: *const u16) -> Lanes {
        // SAFETY: the caller vouches for `LANES` elements behind each pointer.
        let [even, odd] = [even, odd].map(|row| unsafe { row.cast::<[u16; LANES]>().read_unaligned() });
        lanes(|i| pair(even[i], odd[i]))
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, vector: Lanes) {
        // SAFETY: the caller vouches for `LANES` elements.
        unsafe { to.cast::<[T; LANES]>().write_unaligned(vector.0.map(T::narrow)) }
    }
}

#[inline(always)]
fn pair(even: u16, odd: u16) -> f32 {
    f32::from_bits(u32::from(even) | u32::from(odd) << 16)
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident),+) => {$(
        impl $trait for Lanes {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                lanes(|i| self.0[i].$method(other.0[i]))
            }
        }
    )+};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Lanes {
    /// Folds halves together, so that the compiler can use vectors.
    #[inline(always)]
    fn fold(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let v = self.0;
        let quarter = |i: usize| combine(combine(v[i], v[i + 8]), combine(v[i + 4], v[i + 12]));
        combine(combine(quarter(0), quarter(2)), combine(quarter(1), quarter(3)))
    }
}

impl Vector for Lanes {
    type Mask = [bool; LANES];

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        lanes(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        lanes(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] })
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        std::array::from_fn(|i| self.0[i] < other.0[i])
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        std::array::from_fn(|i| self.0[i] == other.0[i])
    }

    #[inline(always)]
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
        lanes(|i| if mask[i] { yes.0[i] } else { no.0[i] })
    }

    #[inline(always)]
    fn bits(mask: Self::Mask) -> u16 {
        mask.iter().rfold(0, |bits, &lane| bits << 1 | u16::from(lane))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        lanes(|i| f32::from_bits(self.0[i].to_bits() << 23))
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        self.fold(f32::add)
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        self.fold(f32::max)
    }

    #[inline(always)]
    fn reduce_sums(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(Self::reduce_sum)
    }

    #[inline(always)]
    fn swap_neighbours(self) -> Self {
        lanes(|i| self.0[i ^ 1])
    }

    #[inline]
    fn transpose(rows: &mut [Self; LANES]) {
        *rows = std::array::from_fn(|column| lanes(|row| rows[row].0[column]));
    }

    #[inline(always)]
    fn unzip_bf16(self) -> (Self, Self) {
        let bits = self.0.map(f32::to_bits);
        (lanes(|i| f32::from_bits(bits[i] << 16)), lanes(|i| f32::from_bits(bits[i] & 0xffff_0000)))
    }

    #[inline(always)]
    fn zip_bf16(even: Self, odd: Self) -> Self {
        lanes(|i| pair(bf16::from_f32(even.0[i]).to_bits(), bf16::from_f32(odd.0[i]).to_bits()))
    }

    #[inline(always)]
    fn field<const BITS: u32>(self, at: u32) -> Self {
        lanes(|i| ((self.0[i].to_bits() << (32 - BITS - at)) as i32 >> (32 - BITS)) as f32)
    }

    #[inline(always)]
    fn dot_words(self, unsigned: Self, first: u32, words: Self) -> Self {
        lanes(|i| {
            let (bytes, words) = (unsigned.0[i].to_bits() >> (8 * first), words.0[i].to_bits());
            let product = |at: u32| i32::from((bytes >> at) as u8) * i32::from((words >> at) as i16);
            f32::from_bits(self.0[i].to_bits().wrapping_add_signed(product(0) + product(16)))
        })
    }
}
