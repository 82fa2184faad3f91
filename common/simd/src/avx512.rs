//! AVX-512, with or without its dot products: a vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use crate::isa::Isa;
use crate::number::{Float, FloatKind};
use crate::token::features;
use crate::vector::{LANES, Simd, Vector, dot_by_widening};

/// The token of [`Isa::Avx512`], [`Isa::Avx512Vnni`] and [`Isa::Avx512Bf16`].
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const BF16: bool, const VNNI: bool = BF16>(());

features!(Avx512<false>, is_x86_feature_detected: "avx512f" "avx512bw" "avx512dq" "avx512vl" "bmi1" "bmi2");
features!(Avx512<false, true>, is_x86_feature_detected:
    "avx512f" "avx512bw" "avx512dq" "avx512vl" "bmi1" "bmi2" "avx512vnni");
features!(Avx512<true>, is_x86_feature_detected:
    "avx512f" "avx512bw" "avx512dq" "avx512vl" "bmi1" "bmi2" "avx512vnni" "avx512bf16");

/// The vector of [`Avx512`].
#[derive(Clone, Copy)]
pub struct Zmm<const BF16: bool>(__m512);

/// Evaluates intrinsics that touch no memory.
macro_rules! registers {
    ($($body:tt)*) => {
        // SAFETY: used only where a token or a vector is at hand, and either proves the features.
        // Those of an extension stand behind a test of its flag.
        unsafe { $($body)* }
    };
}

/// For `vpermw`: word `first + i`, then word `second + i`.
const fn interleave(first: usize, second: usize) -> __m512i {
    let (mut indices, mut i) = ([0; 32], 0);
    while i < 32 {
        indices[i] = (i / 2 + if i % 2 == 0 { first } else { second }) as u16;
        i += 1;
    }
    // SAFETY: any 64 bytes are a vector.
    unsafe { transmute::<[u16; 32], __m512i>(indices) }
}

/// What each signed nibble stands for.
const NIBBLES: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., -8., -7., -6., -5., -4., -3., -2., -1.];

/// [`NIBBLES`] as bf16, and twice over, because `vpermw` reads five bits of each index.
const NIBBLE_WORDS: [u16; 32] = {
    let (mut words, mut i) = ([0; 32], 0);
    while i < 32 {
        words[i] = (NIBBLES[i % 16].to_bits() >> 16) as u16;
        i += 1;
    }
    words
};

#[inline(always)]
fn prefix(count: usize) -> u16 {
    ((1u32 << count) - 1) as u16
}

impl<const BF16: bool> Zmm<BF16> {
    #[inline(always)]
    pub(crate) fn from_bits(bits: __m512i) -> Self {
        Self(registers!(_mm512_castsi512_ps(bits)))
    }

    #[inline(always)]
    pub(crate) fn to_bits(self) -> __m512i {
        registers!(_mm512_castps_si512(self.0))
    }

    #[inline(always)]
    fn shifted_down(self, bits: u32) -> __m512i {
        registers!(_mm512_srlv_epi32(self.to_bits(), _mm512_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn widen<T: Float>(halves: __m256i) -> Self {
        registers!(match T::KIND {
            FloatKind::F16 => Self(_mm512_cvtph_ps(halves)),
            _ => Self::from_bits(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))),
        })
    }

    #[inline(always)]
    fn narrow<T: Float>(self) -> __m256i {
        registers!(match T::KIND {
            FloatKind::F16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0),
            _ if BF16 => transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0)),
            _ => _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(self.round_upper_halves())),
        })
    }

    /// Leaves the nearest bf16 in the upper half of each lane.
    #[inline(always)]
    fn round_upper_halves(self) -> __m512i {
        let bits = self.to_bits();
        registers! {
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            // Rounding could carry a NaN into an infinity, so a NaN is only made quiet.
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            _mm512_mask_or_epi32(rounded, nan, bits, _mm512_set1_epi32(0x0040_0000))
        }
    }

    #[inline(always)]
    fn interleave_halves(halves: __m512i) -> Self {
        Self::from_bits(registers!(_mm512_permutexvar_epi16(const { interleave(0, 16) }, halves)))
    }
}

impl<const BF16: bool, const VNNI: bool> Simd for Avx512<BF16, VNNI>
where
    Self: crate::token::Features,
{
    type Vector = Zmm<BF16>;
    type Base = Avx512<false>;
    const ISA: Isa = [Isa::Avx512, Isa::Avx512Vnni, Isa::Avx512Bf16][VNNI as usize + BF16 as usize];

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Zmm<BF16> {
        Zmm(registers!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> Zmm<BF16> {
        // SAFETY: the caller vouches for `LANES` elements.
        unsafe {
            match T::KIND {
                FloatKind::F32 => Zmm(_mm512_loadu_ps(from.cast())),
                _ => Zmm::widen::<T>(_mm256_loadu_si256(from.cast())),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_prefix<T: Float>(self, from: *const T, count: usize) -> Zmm<BF16> {
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not touched.
        unsafe {
            match T::KIND {
                FloatKind::F32 => Zmm(_mm512_maskz_loadu_ps(prefix(count), from.cast())),
                _ => Zmm::widen::<T>(_mm256_maskz_loadu_epi16(prefix(count), from.cast())),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> Zmm<BF16> {
        // SAFETY: the caller vouches for `count` bytes, and masked lanes are not touched.
        Zmm::from_bits(unsafe { _mm512_maskz_loadu_epi8((1 << count) - 1, from.cast()) })
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Zmm<BF16> {
        // SAFETY: the caller vouches for `LANES` bytes.
        unsafe { Zmm(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))) }
    }

    #[inline(always)]
    unsafe fn load_e4m3_over_256(self, from: *const u8) -> Zmm<BF16> {
        // SAFETY: the caller vouches for `LANES` bytes.
        Zmm(unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)))
        })
    }

    #[inline(always)]
    unsafe fn load_pairs(self, even: *const u16, odd: *const u16) -> Zmm<BF16> {
        // SAFETY: the caller vouches for `LANES` elements behind each pointer.
        Zmm::interleave_halves(unsafe {
            let low = _mm512_castsi256_si512(_mm256_loadu_si256(even.cast()));
            _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(odd.cast()))
        })
    }

    #[inline(always)]
    unsafe fn load_pairs_twice(self, even: *const u16, odd: *const u16) -> [Zmm<BF16>; 2] {
        // SAFETY: the caller vouches for twice `LANES` elements behind each pointer.
        unsafe {
            let (even, odd) = (_mm512_loadu_si512(even.cast()), _mm512_loadu_si512(odd.cast()));
            [
                Zmm::from_bits(_mm512_permutex2var_epi16(even, const { interleave(0, 32) }, odd)),
                Zmm::from_bits(_mm512_permutex2var_epi16(even, const { interleave(16, 48) }, odd)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, vector: Zmm<BF16>) {
        // SAFETY: the caller vouches for `LANES` elements.
        unsafe {
            match T::KIND {
                FloatKind::F32 => _mm512_storeu_ps(to.cast(), vector.0),
                _ => _mm256_storeu_si256(to.cast(), vector.narrow::<T>()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_around_caches<T: Float>(self, to: *mut T, vector: Zmm<BF16>) {
        // SAFETY: the caller vouches for `LANES` aligned elements, and for the fence.
        unsafe {
            match T::KIND {
                FloatKind::F32 => _mm512_stream_ps(to.cast(), vector.0),
                _ => _mm256_stream_si256(to.cast(), vector.narrow::<T>()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_prefix<T: Float>(self, to: *mut T, vector: Zmm<BF16>, count: usize) {
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not touched.
        unsafe {
            match T::KIND {
                FloatKind::F32 => _mm512_mask_storeu_ps(to.cast(), prefix(count), vector.0),
                _ => _mm256_mask_storeu_epi16(to.cast(), prefix(count), vector.narrow::<T>()),
            }
        }
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Zmm<BF16>, unsigned: Zmm<BF16>, signed: Zmm<BF16>) -> Zmm<BF16> {
        assert!(VNNI);
        Zmm::from_bits(registers!(_mm512_dpbusd_epi32(sum.to_bits(), unsigned.to_bits(), signed.to_bits())))
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl<const BF16: bool> $trait for Zmm<BF16> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(registers!($intrinsic(self.0, other.0)))
            }
        }
    )+};
}
arithmetic!(Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl<const BF16: bool> Vector for Zmm<BF16> {
    type Mask = __mmask16;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        registers!(transmute::<__m512, [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(registers!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(registers!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(registers!(_mm512_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn less(self, other: Self) -> __mmask16 {
        registers!(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> __mmask16 {
        registers!(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn select(mask: __mmask16, yes: Self, no: Self) -> Self {
        Self(registers!(_mm512_mask_blend_ps(mask, no.0, yes.0)))
    }

    #[inline(always)]
    fn bits(mask: __mmask16) -> u16 {
        mask
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self::from_bits(registers!(_mm512_slli_epi32::<23>(self.to_bits())))
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        registers!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        registers!(_mm512_reduce_max_ps(self.0))
    }

    #[inline(always)]
    fn reduce_sums([Self(a), Self(b), Self(c), Self(d)]: [Self; 4]) -> [f32; 4] {
        registers! {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let half = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half)))
        }
    }

    #[inline(always)]
    fn swap_neighbours(self) -> Self {
        Self(registers!(_mm512_permute_ps::<0xb1>(self.0)))
    }

    #[inline(always)]
    fn transpose(rows: &mut [Self; LANES]) {
        registers! {
            // Transposes every 4x4 square in place, then the 4x4 arrangement of those squares.
            for [Self(a), Self(b), Self(c), Self(d)] in rows.as_chunks_mut::<4>().0 {
                let (ab0, ab1) = (_mm512_unpacklo_ps(*a, *b), _mm512_unpackhi_ps(*a, *b));
                let (cd0, cd1) = (_mm512_unpacklo_ps(*c, *d), _mm512_unpackhi_ps(*c, *d));
                (*a, *b) = (_mm512_shuffle_ps::<0x44>(ab0, cd0), _mm512_shuffle_ps::<0xee>(ab0, cd0));
                (*c, *d) = (_mm512_shuffle_ps::<0x44>(ab1, cd1), _mm512_shuffle_ps::<0xee>(ab1, cd1));
            }
            for i in 0..4 {
                let (a, b, c, d) = (rows[i].0, rows[i + 4].0, rows[i + 8].0, rows[i + 12].0);
                let (ab0, ab1) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                let (cd0, cd1) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                rows[i].0 = _mm512_shuffle_f32x4::<0x88>(ab0, cd0);
                rows[i + 4].0 = _mm512_shuffle_f32x4::<0x88>(ab1, cd1);
                rows[i + 8].0 = _mm512_shuffle_f32x4::<0xdd>(ab0, cd0);
                rows[i + 12].0 = _mm512_shuffle_f32x4::<0xdd>(ab1, cd1);
            }
        }
    }

    #[inline(always)]
    fn unzip_bf16(self) -> (Self, Self) {
        let bits = self.to_bits();
        let (even, odd) =
            registers!((_mm512_slli_epi32::<16>(bits), _mm512_and_si512(bits, _mm512_set1_epi32(-0x1_0000))));
        (Self::from_bits(even), Self::from_bits(odd))
    }

    #[inline(always)]
    fn zip_bf16(even: Self, odd: Self) -> Self {
        registers!(if BF16 {
            Self::interleave_halves(transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd.0, even.0)))
        } else {
            let low = _mm512_srli_epi32::<16>(even.round_upper_halves());
            Self::from_bits(_mm512_mask_blend_epi16(0xaaaa_aaaa, low, odd.round_upper_halves()))
        })
    }

    #[inline(always)]
    fn dot_bf16(self, a: Self, b: Self) -> Self {
        if BF16 {
            Self(registers!(_mm512_dpbf16_ps(
                self.0,
                transmute::<__m512, __m512bh>(a.0),
                transmute::<__m512, __m512bh>(b.0)
            )))
        } else {
            dot_by_widening(self, a, b)
        }
    }

    #[inline(always)]
    fn field<const BITS: u32>(self, at: u32) -> Self {
        Self(registers!(if BITS == 4 {
            // A permutation ignores the higher bits of an index, so this needs no mask and no conversion.
            _mm512_permutexvar_ps(self.shifted_down(at), transmute::<[f32; 16], __m512>(NIBBLES))
        } else {
            let top = _mm512_sllv_epi32(self.to_bits(), _mm512_set1_epi32((32 - BITS - at) as i32));
            _mm512_cvtepi32_ps(_mm512_srav_epi32(top, _mm512_set1_epi32(32 - BITS as i32)))
        }))
    }

    #[inline(always)]
    fn field_pair<const BITS: u32>(self, at: u32) -> Self {
        Self::from_bits(registers!(if BITS == 4 {
            _mm512_permutexvar_epi16(self.shifted_down(at), transmute::<[u16; 32], __m512i>(NIBBLE_WORDS))
        } else {
            // The lower half of so small an integer's float is zero.
            _mm512_or_si512(self.field::<BITS>(at).shifted_down(16), self.field::<BITS>(at + 16).to_bits())
        }))
    }

    #[inline(always)]
    fn dot_words(self, unsigned: Self, first: u32, words: Self) -> Self {
        registers! {
            let wide = match first {
                0 => _mm512_and_si512(unsigned.to_bits(), _mm512_set1_epi16(0xff)),
                _ => _mm512_srli_epi16::<8>(unsigned.to_bits()),
            };
            Self::from_bits(_mm512_add_epi32(self.to_bits(), _mm512_madd_epi16(wide, words.to_bits())))
        }
    }
}
