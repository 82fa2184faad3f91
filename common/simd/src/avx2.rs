//! AVX2 with FMA and F16C, with or without AVX-VNNI: a vector is two registers.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use crate::isa::Isa;
use crate::number::{Float, FloatKind};
use crate::token::{Features, features};
use crate::vector::{LANES, Simd, Vector};

/// The token of [`Isa::Avx2`] and [`Isa::AvxVnni`].
#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool = false>(());

features!(Avx2, is_x86_feature_detected: "avx2" "fma" "f16c" "bmi1" "bmi2");
features!(Avx2<true>, is_x86_feature_detected: "avx2" "fma" "f16c" "bmi1" "bmi2" "avxvnni");

/// The vector and the mask of [`Avx2`]: lanes 0 to 7, then 8 to 15.
#[derive(Clone, Copy)]
pub struct Ymm2(pub(crate) [__m256; 2]);

/// Evaluates intrinsics that touch no memory.
macro_rules! registers {
    ($($body:tt)*) => {
        // SAFETY: used only where a token or a vector is at hand, and either proves the features.
        unsafe { $($body)* }
    };
}

/// Evaluates an expression on the low registers of the named vectors, then on the high ones.
macro_rules! halves {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        Ymm2(registers!([{ $(let $name = $vector.0[0];)+ $body }, { $(let $name = $vector.0[1];)+ $body }]))
    };
}

#[inline(always)]
fn bits(register: __m256) -> __m256i {
    registers!(_mm256_castps_si256(register))
}

#[inline(always)]
fn floats(register: __m256i) -> __m256 {
    registers!(_mm256_castsi256_ps(register))
}

/// The mask, for one half of a vector, of its 32-bit words below `count`.
#[inline(always)]
fn words_below(count: usize, half: usize) -> __m256i {
    registers!(_mm256_cmpgt_epi32(
        _mm256_set1_epi32(count as i32 - 8 * half as i32),
        _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)
    ))
}

/// Leaves the nearest bf16 in the upper half of each lane.
#[inline(always)]
fn round_upper_halves(x: __m256) -> __m256i {
    registers! {
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits(x)), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(bits(x), _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
        // Rounding could carry a NaN into an infinity. The comparison's all-ones lane is a NaN.
        _mm256_or_si256(rounded, bits(_mm256_cmp_ps::<_CMP_UNORD_Q>(x, x)))
    }
}

/// Transposes the 4x4 square in each 128-bit half of four registers.
#[inline(always)]
fn transpose_squares([a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
    registers! {
        let (ab0, ab1) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let (cd0, cd1) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
        [
            _mm256_shuffle_ps::<0x44>(ab0, cd0),
            _mm256_shuffle_ps::<0xee>(ab0, cd0),
            _mm256_shuffle_ps::<0x44>(ab1, cd1),
            _mm256_shuffle_ps::<0xee>(ab1, cd1),
        ]
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI>
where
    Self: Features,
{
    type Vector = Ymm2;
    type Base = Avx2;
    const ISA: Isa = if VNNI { Isa::AvxVnni } else { Isa::Avx2 };

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Ymm2 {
        Ymm2([registers!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> Ymm2 {
        let mut vector = self.zero();
        for (half, register) in vector.0.iter_mut().enumerate() {
            // SAFETY: the caller vouches for `LANES` elements, eight for each half.
            *register = unsafe {
                let from = from.add(8 * half);
                match T::KIND {
                    FloatKind::F32 => _mm256_loadu_ps(from.cast()),
                    FloatKind::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                    FloatKind::Bf16 => {
                        floats(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
                    }
                }
            };
        }
        vector
    }

    #[inline(always)]
    unsafe fn load_prefix<T: Float>(self, from: *const T, count: usize) -> Ymm2 {
        // SAFETY: the caller vouches for `count` elements, and masked words are not touched.
        unsafe {
            let mut words = self.zero().0;
            let whole = count * size_of::<T>() / 4;
            for (half, words) in words[..size_of::<T>() / 2].iter_mut().enumerate() {
                *words =
                    _mm256_maskload_ps(from.cast::<f32>().wrapping_add(8 * half), words_below(whole, half));
            }
            if size_of::<T>() == 2 && count % 2 == 1 {
                let last = _mm256_set1_epi32(from.cast::<u16>().add(count - 1).read_unaligned().into());
                words[0] = _mm256_blendv_ps(floats(last), words[0], floats(words_below(whole, 0)));
                words[0] = _mm256_and_ps(words[0], floats(words_below(whole + 1, 0)));
            }
            self.load(words.as_ptr().cast::<T>())
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Ymm2 {
        // SAFETY: the caller vouches for `LANES` bytes, eight for each half.
        Ymm2(unsafe {
            let (low, high) = (_mm_loadl_epi64(from.cast()), _mm_loadl_epi64(from.add(8).cast()));
            [_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(low)), _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(high))]
        })
    }

    #[inline(always)]
    unsafe fn load_e4m3_over_256(self, from: *const u8) -> Ymm2 {
        // SAFETY: the caller vouches for `LANES` bytes.
        Ymm2(unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000));
            [
                _mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)),
            ]
        })
    }

    #[inline(always)]
    unsafe fn load_pairs(self, even: *const u16, odd: *const u16) -> Ymm2 {
        // SAFETY: the caller vouches for `LANES` elements behind each pointer.
        Ymm2(unsafe {
            // Unpacking works within 128-bit halves, so the middle quarters are exchanged first.
            let even = _mm256_permute4x64_epi64::<0xd8>(_mm256_loadu_si256(even.cast()));
            let odd = _mm256_permute4x64_epi64::<0xd8>(_mm256_loadu_si256(odd.cast()));
            [floats(_mm256_unpacklo_epi16(even, odd)), floats(_mm256_unpackhi_epi16(even, odd))]
        })
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, vector: Ymm2) {
        for (index, &register) in vector.narrow::<T>()[..size_of::<T>() / 2].iter().enumerate() {
            // SAFETY: the caller vouches for `LANES` elements, which fill these registers.
            unsafe { _mm256_storeu_si256(to.cast::<__m256i>().add(index), register) }
        }
    }

    #[inline(always)]
    unsafe fn store_prefix<T: Float>(self, to: *mut T, vector: Ymm2, count: usize) {
        let (words, whole) = (vector.narrow::<T>(), count * size_of::<T>() / 4);
        // SAFETY: the caller vouches for `count` elements, and masked words are not touched.
        unsafe {
            for (half, &words) in words[..size_of::<T>() / 2].iter().enumerate() {
                _mm256_maskstore_epi32(
                    to.cast::<i32>().wrapping_add(8 * half),
                    words_below(whole, half),
                    words,
                );
            }
            if size_of::<T>() == 2 && count % 2 == 1 {
                let last = _mm256_permutevar8x32_epi32(words[0], _mm256_set1_epi32(whole as i32));
                to.cast::<u16>().add(count - 1).write_unaligned(_mm256_cvtsi256_si32(last) as u16);
            }
        }
    }

    #[inline(always)]
    unsafe fn store_around_caches<T: Float>(self, to: *mut T, vector: Ymm2) {
        for (index, &register) in vector.narrow::<T>()[..size_of::<T>() / 2].iter().enumerate() {
            // SAFETY: as in `store`, and the caller vouches for the alignment and the fence.
            unsafe { _mm256_stream_si256(to.cast::<__m256i>().add(index), register) }
        }
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Ymm2, unsigned: Ymm2, signed: Ymm2) -> Ymm2 {
        assert!(VNNI);
        halves!(sum = sum, a = unsigned, b = signed => floats(_mm256_dpbusd_avx_epi32(bits(sum), bits(a), bits(b))))
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl $trait for Ymm2 {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                halves!(a = self, b = other => $intrinsic(a, b))
            }
        }
    )+};
}
arithmetic!(Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Ymm2 {
    /// The bits to store. Those of a 16-bit type are all in the first register.
    #[inline(always)]
    fn narrow<T: Float>(self) -> [__m256i; 2] {
        let [low, high] = self.0;
        registers!(match T::KIND {
            FloatKind::F32 => [bits(low), bits(high)],
            FloatKind::F16 => {
                let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low);
                [_mm256_set_m128i(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high), low); 2]
            }
            FloatKind::Bf16 => {
                let low = _mm256_srli_epi32::<16>(round_upper_halves(low));
                let high = _mm256_srli_epi32::<16>(round_upper_halves(high));
                [_mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi32(low, high)); 2]
            }
        })
    }

    #[inline(always)]
    fn add_halves(self) -> __m256 {
        registers!(_mm256_add_ps(self.0[0], self.0[1]))
    }
}

impl Vector for Ymm2 {
    type Mask = Self;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        registers!(transmute::<[__m256; 2], [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        halves!(a = self, b = factor, c = addend => _mm256_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        halves!(a = self, b = other => _mm256_max_ps(a, b))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        halves!(a = self, b = other => _mm256_min_ps(a, b))
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self {
        halves!(a = self, b = other => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self {
        halves!(a = self, b = other => _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b))
    }

    #[inline(always)]
    fn select(mask: Self, yes: Self, no: Self) -> Self {
        halves!(mask = mask, yes = yes, no = no => _mm256_blendv_ps(no, yes, mask))
    }

    #[inline(always)]
    fn bits(Self([low, high]): Self) -> u16 {
        registers!(_mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8) as u16
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        halves!(x = self => floats(_mm256_slli_epi32::<23>(bits(x))))
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        let eight = self.add_halves();
        registers! {
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        registers! {
            let eight = _mm256_max_ps(self.0[0], self.0[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn reduce_sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let (a, b, c, d) = (a.add_halves(), b.add_halves(), c.add_halves(), d.add_halves());
        registers! {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }
    }

    #[inline(always)]
    fn swap_neighbours(self) -> Self {
        halves!(x = self => _mm256_permute_ps::<0xb1>(x))
    }

    #[inline(always)]
    fn transpose(rows: &mut [Self; LANES]) {
        let from = *rows;
        for (row_half, eight) in from.as_chunks::<8>().0.iter().enumerate() {
            for half in 0..2 {
                let [a, b, c, d, e, f, g, h] = eight;
                let top = transpose_squares([a.0[half], b.0[half], c.0[half], d.0[half]]);
                let bottom = transpose_squares([e.0[half], f.0[half], g.0[half], h.0[half]]);
                for i in 0..4 {
                    registers! {
                        rows[8 * half + i].0[row_half] = _mm256_permute2f128_ps::<0x20>(top[i], bottom[i]);
                        rows[8 * half + i + 4].0[row_half] = _mm256_permute2f128_ps::<0x31>(top[i], bottom[i]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn unzip_bf16(self) -> (Self, Self) {
        (
            halves!(x = self => floats(_mm256_slli_epi32::<16>(bits(x)))),
            halves!(x = self => floats(_mm256_and_si256(bits(x), _mm256_set1_epi32(-0x1_0000)))),
        )
    }

    #[inline(always)]
    fn zip_bf16(even: Self, odd: Self) -> Self {
        halves!(even = even, odd = odd => floats(_mm256_blend_epi16::<0xaa>(
            _mm256_srli_epi32::<16>(round_upper_halves(even)),
            round_upper_halves(odd),
        )))
    }

    #[inline(always)]
    fn field<const BITS: u32>(self, at: u32) -> Self {
        halves!(x = self => {
            let top = _mm256_sllv_epi32(bits(x), _mm256_set1_epi32((32 - BITS - at) as i32));
            _mm256_cvtepi32_ps(_mm256_srav_epi32(top, _mm256_set1_epi32(32 - BITS as i32)))
        })
    }

    #[inline(always)]
    fn dot_words(self, unsigned: Self, first: u32, words: Self) -> Self {
        halves!(sum = self, bytes = unsigned, words = words => {
            let wide = match first {
                0 => _mm256_and_si256(bits(bytes), _mm256_set1_epi16(0xff)),
                _ => _mm256_srli_epi16::<8>(bits(bytes)),
            };
            floats(_mm256_add_epi32(bits(sum), _mm256_madd_epi16(wide, bits(words))))
        })
    }
}
