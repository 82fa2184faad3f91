//! AVX-512's integers: one register.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{IntSimd, Ints, operators};
use crate::avx512::{Avx512, Zmm};
use crate::token::Features;
use crate::vector::LANES;

#[derive(Clone, Copy)]
pub struct ZmmInts(__m512i);

/// Evaluates intrinsics that touch no memory, on the registers of the named vectors.
macro_rules! register {
    ($($name:ident = $vector:expr),* => $body:expr) => {{
        $(let $name = $vector.0;)*
        // SAFETY: a token or a vector is at hand, and either proves the features. VNNI stands behind its flag.
        ZmmInts(unsafe { $body })
    }};
}

operators!(ZmmInts, register, |a, b| {
    Add add: _mm512_add_epi32(a, b),
    Sub sub: _mm512_sub_epi32(a, b),
    Mul mul: _mm512_mullo_epi32(a, b),
    BitAnd bitand: _mm512_and_si512(a, b),
    BitOr bitor: _mm512_or_si512(a, b),
    BitXor bitxor: _mm512_xor_si512(a, b),
}, |bits| {
    Shl shl: _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)),
    Shr shr: _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)),
});

/// Keeps a value where it is written. The compiler would put off or regroup its computation, and spill the operands.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction. As it is not `pure`, it keeps its place among other assembly.
    unsafe { asm!("/* {} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// Where two products follow each other, the compiler would split one into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction has these features, and touches only its operands.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

/// The compiler would choose a form that overwrites a factor, and then move the sums about.
#[inline]
#[target_feature(enable = "avx512f")]
fn vfmadd231ps(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction has this feature, and touches only its operands and the floating-point flags.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack));
    }
    sum
}

impl<const BF16: bool, const VNNI: bool> IntSimd for Avx512<BF16, VNNI>
where
    Self: Features,
{
    type Ints = ZmmInts;

    #[inline(always)]
    fn as_ints(self, floats: Zmm<BF16>) -> ZmmInts {
        ZmmInts(floats.to_bits())
    }

    #[inline(always)]
    fn as_floats(self, ints: ZmmInts) -> Zmm<BF16> {
        Zmm::from_bits(ints.0)
    }

    #[inline(always)]
    fn to_floats(self, ints: ZmmInts) -> Zmm<BF16> {
        self.as_floats(register!(a = ints => _mm512_castps_si512(_mm512_cvtepi32_ps(a))))
    }

    #[inline(always)]
    fn widen_u8(self, bytes: [u8; LANES]) -> ZmmInts {
        register!(=> _mm512_cvtepu8_epi32(transmute::<[u8; LANES], __m128i>(bytes)))
    }

    #[inline(always)]
    fn widen_u16(self, words: [u16; LANES]) -> ZmmInts {
        register!(=> _mm512_cvtepu16_epi32(transmute::<[u16; LANES], __m256i>(words)))
    }

    #[inline(always)]
    fn dot(self, sum: ZmmInts, codes: ZmmInts, signed: ZmmInts) -> ZmmInts {
        assert!(VNNI);
        register!(sum = sum, a = codes, b = signed => _mm512_dpbusd_epi32(sum, a, b))
    }

    #[inline(always)]
    fn compute_now(self, floats: Zmm<BF16>) -> Zmm<BF16> {
        self.as_floats(register!(a = self.as_ints(floats) => in_order(a)))
    }

    #[inline(always)]
    fn dot_i16(self, sum: ZmmInts, a: ZmmInts, b: ZmmInts) -> ZmmInts {
        register!(sum = sum, a = a, b = b => match VNNI {
            true => _mm512_dpwssd_epi32(sum, a, b),
            false => in_order(_mm512_add_epi32(sum, _mm512_madd_epi16(a, b))),
        })
    }

    #[inline(always)]
    fn dot_i16_at_peak(self, sum: ZmmInts, a: ZmmInts, b: ZmmInts) -> ZmmInts {
        if VNNI { register!(sum = sum, a = a, b = b => vpdpwssd(sum, a, b)) } else { self.dot_i16(sum, a, b) }
    }

    #[inline(always)]
    fn mul_add_in_place(self, a: Zmm<BF16>, b: Zmm<BF16>, sum: Zmm<BF16>) -> Zmm<BF16> {
        let (a, b, sum) = (self.as_ints(a), self.as_ints(b), self.as_ints(sum));
        self.as_floats(register!(sum = sum, a = a, b = b => vfmadd231ps(sum, a, b)))
    }
}

impl Ints for ZmmInts {
    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        register!(a = self => _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn mul_add_i16(self, factor: Self, addend: Self) -> Self {
        register!(a = self, b = factor, c = addend => _mm512_add_epi16(_mm512_mullo_epi16(a, b), c))
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        // SAFETY: `self` proves the features, and any register is sixteen bytes.
        unsafe { transmute::<__m128i, [u8; LANES]>(_mm512_cvtepi32_epi8(self.0)) }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        register!(a = self => _mm512_shuffle_epi8(_mm512_broadcast_i32x4(transmute::<[u8; 16], __m128i>(table)), a))
    }

    #[inline(always)]
    fn pair_products<const SIGNED: bool>(self, signed: Self) -> Self {
        register!(a = self, b = signed => match SIGNED {
            true => {
                let with_sign = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), _mm512_setzero_si512(), b);
                _mm512_maddubs_epi16(_mm512_abs_epi8(a), with_sign)
            }
            false => _mm512_maddubs_epi16(a, b),
        })
    }

    #[inline(always)]
    fn add_i16(self, other: Self) -> Self {
        register!(a = self, b = other => in_order(_mm512_add_epi16(a, b)))
    }
}
