//! AVX2's integers: two registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{IntSimd, Ints, operators};
use crate::avx2::{Avx2, Ymm2};
use crate::token::Features;
use crate::vector::LANES;

#[derive(Clone, Copy)]
pub struct Ymm2Ints([__m256i; 2]);

/// Evaluates intrinsics that touch no memory, on the low halves of the named values and then on the high ones.
macro_rules! halves {
    ($($name:ident = $value:expr),+ => $body:expr) => {
        // SAFETY: a token or a vector is at hand, and either proves the features. VNNI stands behind its flag.
        Ymm2Ints(unsafe { [{ $(let $name = $value.0[0];)+ $body }, { $(let $name = $value.0[1];)+ $body }] })
    };
}

operators!(Ymm2Ints, halves, |a, b| {
    Add add: _mm256_add_epi32(a, b),
    Sub sub: _mm256_sub_epi32(a, b),
    Mul mul: _mm256_mullo_epi32(a, b),
    BitAnd bitand: _mm256_and_si256(a, b),
    BitOr bitor: _mm256_or_si256(a, b),
    BitXor bitxor: _mm256_xor_si256(a, b),
}, |bits| {
    Shl shl: _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)),
    Shr shr: _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)),
});

/// Keeps a sum where it is written. The compiler would add a tile's products one sum after another, and spill their
/// operands for that.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction. As it is not `pure`, it keeps its place among other assembly.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Has both halves of a product issued before either is added. Zen 3 then picks their pipes better, and gains 5%.
#[inline]
#[target_feature(enable = "avx2")]
fn together(Ymm2Ints([mut low, mut high]): Ymm2Ints) -> Ymm2Ints {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nomem, nostack, preserves_flags))
    };
    Ymm2Ints([low, high])
}

impl<const VNNI: bool> IntSimd for Avx2<VNNI>
where
    Self: Features,
{
    type Ints = Ymm2Ints;

    #[inline(always)]
    fn as_ints(self, floats: Ymm2) -> Ymm2Ints {
        halves!(a = floats => _mm256_castps_si256(a))
    }

    #[inline(always)]
    fn as_floats(self, ints: Ymm2Ints) -> Ymm2 {
        // SAFETY: any bits are floats.
        Ymm2(unsafe { transmute::<[__m256i; 2], [__m256; 2]>(ints.0) })
    }

    #[inline(always)]
    fn to_floats(self, ints: Ymm2Ints) -> Ymm2 {
        self.as_floats(halves!(a = ints => _mm256_castps_si256(_mm256_cvtepi32_ps(a))))
    }

    #[inline(always)]
    fn widen_u8(self, bytes: [u8; LANES]) -> Ymm2Ints {
        let bytes = (bytemuck::cast::<_, [i64; 2]>(bytes),);
        halves!(eight = bytes => _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(eight)))
    }

    #[inline(always)]
    fn widen_u16(self, words: [u16; LANES]) -> Ymm2Ints {
        let words = (bytemuck::cast::<_, [__m128i; 2]>(words),);
        halves!(eight = words => _mm256_cvtepu16_epi32(eight))
    }

    #[inline(always)]
    fn dot(self, sum: Ymm2Ints, codes: Ymm2Ints, signed: Ymm2Ints) -> Ymm2Ints {
        assert!(VNNI);
        halves!(sum = sum, a = codes, b = signed => _mm256_dpbusd_avx_epi32(sum, a, b))
    }

    #[inline(always)]
    fn dot_i16(self, sum: Ymm2Ints, a: Ymm2Ints, b: Ymm2Ints) -> Ymm2Ints {
        halves!(sum = sum, a = a, b = b => match VNNI {
            true => _mm256_dpwssd_avx_epi32(sum, a, b),
            false => in_order(_mm256_add_epi32(sum, _mm256_madd_epi16(a, b))),
        })
    }

    #[inline(always)]
    fn dot_i16_at_peak(self, sum: Ymm2Ints, a: Ymm2Ints, b: Ymm2Ints) -> Ymm2Ints {
        if VNNI {
            return self.dot_i16(sum, a, b);
        }
        let products = halves!(a = a, b = b => _mm256_madd_epi16(a, b));
        // SAFETY: holding a vector proves AVX2.
        let products = unsafe { together(products) };
        halves!(sum = sum, products = products => in_order(_mm256_add_epi32(sum, products)))
    }
}

impl Ints for Ymm2Ints {
    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        halves!(a = self => _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn mul_add_i16(self, factor: Self, addend: Self) -> Self {
        halves!(a = self, b = factor, c = addend => _mm256_add_epi16(_mm256_mullo_epi16(a, b), c))
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        let Self([low, high]) = halves!(a = self => _mm256_and_si256(a, _mm256_set1_epi32(0xff)));
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            // Packing works within 128-bit halves, so the middle quarters change places.
            let words = _mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi32(low, high));
            _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words))
        })
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        halves!(a = self => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), a))
    }

    #[inline(always)]
    fn pair_products<const SIGNED: bool>(self, signed: Self) -> Self {
        halves!(a = self, b = signed => match SIGNED {
            true => _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)),
            false => _mm256_maddubs_epi16(a, b),
        })
    }

    #[inline(always)]
    fn add_i16(self, other: Self) -> Self {
        // SAFETY: `self` proves the features.
        let other = unsafe { together(other) };
        halves!(a = self, b = other => in_order(_mm256_add_epi16(a, b)))
    }
}
