//! NEON, with or without its dot products: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use crate::isa::Isa;
use crate::number::{Float, FloatKind};
use crate::token::{Features, features};
use crate::vector::{LANES, Simd, Vector, dot_by_widening};

/// The token of [`Isa::Neon`], [`Isa::NeonDot`] and [`Isa::NeonBf16`].
#[derive(Clone, Copy, Debug)]
pub struct Neon<const BF16: bool, const DOT: bool = BF16>(());

features!(Neon<false>, is_aarch64_feature_detected: "neon");
features!(Neon<false, true>, is_aarch64_feature_detected: "neon" "dotprod");
features!(Neon<true>, is_aarch64_feature_detected: "neon" "dotprod" "bf16");

/// The vector and the mask of [`Neon`], lowest lanes first.
#[derive(Clone, Copy)]
pub struct Quads<const BF16: bool>(pub(crate) [float32x4_t; 4]);

/// Evaluates intrinsics or instructions that touch no memory.
macro_rules! registers {
    ($($body:tt)*) => {
        // SAFETY: NEON is part of AArch64. Each dot product stands behind a test of its flag, in a
        // method of a token or a vector, which proves the feature.
        unsafe { $($body)* }
    };
}

/// Evaluates an expression on each quarter of the named vectors.
macro_rules! quarters {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        Quads(registers!([
            { $(let $name = $vector.0[0];)+ $body },
            { $(let $name = $vector.0[1];)+ $body },
            { $(let $name = $vector.0[2];)+ $body },
            { $(let $name = $vector.0[3];)+ $body },
        ]))
    };
}

#[inline(always)]
fn bits(register: float32x4_t) -> uint32x4_t {
    registers!(vreinterpretq_u32_f32(register))
}

#[inline(always)]
fn floats(register: uint32x4_t) -> float32x4_t {
    registers!(vreinterpretq_f32_u32(register))
}

/// Leaves the nearest bf16 in the upper half of each lane.
#[inline(always)]
fn round_upper_halves(x: float32x4_t) -> uint32x4_t {
    registers! {
        let odd = vandq_u32(vshrq_n_u32::<16>(bits(x)), vdupq_n_u32(1));
        let rounded = vaddq_u32(bits(x), vaddq_u32(odd, vdupq_n_u32(0x7fff)));
        // Rounding could carry a NaN into an infinity. A lane of all ones is a NaN.
        vornq_u32(rounded, vceqq_f32(x, x))
    }
}

/// Widens eight 16-bit floats. The f16 conversions have no stable intrinsics.
#[inline(always)]
fn widen<T: Float>(halves: uint16x8_t) -> [float32x4_t; 2] {
    registers!(if T::KIND == FloatKind::F16 {
        let (low, high);
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) low, in(vreg) halves, options(pure, nomem, nostack));
        asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) high, in(vreg) halves, options(pure, nomem, nostack));
        [low, high]
    } else {
        [floats(vshll_n_u16::<16>(vget_low_u16(halves))), floats(vshll_high_n_u16::<16>(halves))]
    })
}

#[inline(always)]
fn narrow<T: Float>(low: float32x4_t, high: float32x4_t) -> uint16x8_t {
    registers!(if T::KIND == FloatKind::F16 {
        let halves;
        asm!(
            "fcvtn {0:v}.4h, {1:v}.4s",
            "fcvtn2 {0:v}.8h, {2:v}.4s",
            out(vreg) halves, in(vreg) low, in(vreg) high, options(pure, nomem, nostack),
        );
        halves
    } else {
        vuzp2q_u16(
            vreinterpretq_u16_u32(round_upper_halves(low)),
            vreinterpretq_u16_u32(round_upper_halves(high)),
        )
    })
}

#[inline]
#[target_feature(enable = "bf16")]
fn bfdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    registers!(
        asm!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    );
    sum
}

#[inline]
#[target_feature(enable = "dotprod")]
pub(crate) fn sdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    registers!(
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    );
    sum
}

impl<const BF16: bool, const DOT: bool> Simd for Neon<BF16, DOT>
where
    Self: Features,
{
    type Vector = Quads<BF16>;
    type Base = Neon<false>;
    const ISA: Isa = [Isa::Neon, Isa::NeonDot, Isa::NeonBf16][DOT as usize + BF16 as usize];

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Quads<BF16> {
        Quads([registers!(vdupq_n_f32(value)); 4])
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> Quads<BF16> {
        // SAFETY: the caller vouches for `LANES` elements.
        unsafe {
            if T::KIND == FloatKind::F32 {
                return Quads(from.cast::<[float32x4_t; 4]>().read_unaligned());
            }
            let [low, high] = from.cast::<[uint16x8_t; 2]>().read_unaligned();
            let ([a, b], [c, d]) = (widen::<T>(low), widen::<T>(high));
            Quads([a, b, c, d])
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Quads<BF16> {
        // SAFETY: the caller vouches for `LANES` bytes.
        Quads(unsafe {
            let bytes = vld1q_s8(from);
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            [
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(low))),
                vcvtq_f32_s32(vmovl_high_s16(low)),
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(high))),
                vcvtq_f32_s32(vmovl_high_s16(high)),
            ]
        })
    }

    #[inline(always)]
    unsafe fn load_pairs(self, even: *const u16, odd: *const u16) -> Quads<BF16> {
        // SAFETY: the caller vouches for `LANES` elements behind each pointer.
        unsafe {
            let ([a, b], [c, d]) = (
                even.cast::<[uint16x8_t; 2]>().read_unaligned(),
                odd.cast::<[uint16x8_t; 2]>().read_unaligned(),
            );
            let zipped = [vzip1q_u16(a, c), vzip2q_u16(a, c), vzip1q_u16(b, d), vzip2q_u16(b, d)];
            Quads(transmute::<[uint16x8_t; 4], [float32x4_t; 4]>(zipped))
        }
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, Quads(all @ [a, b, c, d]): Quads<BF16>) {
        // SAFETY: the caller vouches for `LANES` elements.
        unsafe {
            match T::KIND {
                FloatKind::F32 => to.cast::<[float32x4_t; 4]>().write_unaligned(all),
                _ => to.cast::<[uint16x8_t; 2]>().write_unaligned([narrow::<T>(a, b), narrow::<T>(c, d)]),
            }
        }
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Quads<BF16>, unsigned: Quads<BF16>, signed: Quads<BF16>) -> Quads<BF16> {
        assert!(DOT);
        quarters!(sum = sum, a = unsigned, b = signed => sdot(sum, floats(veorq_u32(bits(a), vdupq_n_u32(0x8080_8080))), b))
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl<const BF16: bool> $trait for Quads<BF16> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                quarters!(a = self, b = other => $intrinsic(a, b))
            }
        }
    )+};
}
arithmetic!(Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl<const BF16: bool> Quads<BF16> {
    #[inline(always)]
    fn add_quarters(self) -> float32x4_t {
        let [a, b, c, d] = self.0;
        registers!(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d)))
    }
}

impl<const BF16: bool> Vector for Quads<BF16> {
    type Mask = Self;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        registers!(transmute::<[float32x4_t; 4], [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        quarters!(a = self, b = factor, c = addend => vfmaq_f32(c, a, b))
    }

    // Neither of NEON's own maxima treats NaN as the trait asks.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::select(other.less(self), self, other)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::select(self.less(other), self, other)
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self {
        quarters!(a = self, b = other => floats(vcltq_f32(a, b)))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self {
        quarters!(a = self, b = other => floats(vceqq_f32(a, b)))
    }

    #[inline(always)]
    fn select(mask: Self, yes: Self, no: Self) -> Self {
        quarters!(mask = mask, yes = yes, no = no => vbslq_f32(bits(mask), yes, no))
    }

    #[inline(always)]
    fn bits(mask: Self) -> u16 {
        let places: [u32; LANES] =
            const { [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768] };
        let places = Self(registers!(transmute::<[u32; LANES], [float32x4_t; 4]>(places)));
        let Self([a, b, c, d]) =
            quarters!(mask = mask, place = places => floats(vandq_u32(bits(mask), bits(place))));
        registers!(vaddvq_u32(vorrq_u32(vorrq_u32(bits(a), bits(b)), vorrq_u32(bits(c), bits(d))))) as u16
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        quarters!(x = self => floats(vshlq_n_u32::<23>(bits(x))))
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        registers!(vaddvq_f32(self.add_quarters()))
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        let [a, b, c, d] = self.0;
        registers!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))))
    }

    #[inline(always)]
    fn reduce_sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        registers! {
            let (ab, cd) = (vpaddq_f32(a.add_quarters(), b.add_quarters()), vpaddq_f32(c.add_quarters(), d.add_quarters()));
            transmute::<float32x4_t, [f32; 4]>(vpaddq_f32(ab, cd))
        }
    }

    #[inline(always)]
    fn swap_neighbours(self) -> Self {
        quarters!(x = self => vrev64q_f32(x))
    }

    #[inline(always)]
    fn transpose(rows: &mut [Self; LANES]) {
        let from = *rows;
        for (down, [a, b, c, d]) in from.as_chunks::<4>().0.iter().enumerate() {
            for (across, to) in rows.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let (a, b, c, d) = (a.0[across], b.0[across], c.0[across], d.0[across]);
                registers! {
                    let (ac0, ac1, bd0, bd1) = (vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d));
                    (to[0].0[down], to[1].0[down]) = (vzip1q_f32(ac0, bd0), vzip2q_f32(ac0, bd0));
                    (to[2].0[down], to[3].0[down]) = (vzip1q_f32(ac1, bd1), vzip2q_f32(ac1, bd1));
                }
            }
        }
    }

    #[inline(always)]
    fn unzip_bf16(self) -> (Self, Self) {
        (
            quarters!(x = self => floats(vshlq_n_u32::<16>(bits(x)))),
            quarters!(x = self => floats(vandq_u32(bits(x), vdupq_n_u32(0xffff_0000)))),
        )
    }

    #[inline(always)]
    fn zip_bf16(even: Self, odd: Self) -> Self {
        quarters!(even = even, odd = odd => floats(vsriq_n_u32::<16>(round_upper_halves(odd), round_upper_halves(even))))
    }

    #[inline(always)]
    fn dot_bf16(self, a: Self, b: Self) -> Self {
        if BF16 {
            quarters!(sum = self, a = a, b = b => bfdot(sum, a, b))
        } else {
            dot_by_widening(self, a, b)
        }
    }

    #[inline(always)]
    fn field<const BITS: u32>(self, at: u32) -> Self {
        quarters!(x = self => {
            let top = vshlq_s32(vreinterpretq_s32_f32(x), vdupq_n_s32((32 - BITS - at) as i32));
            vcvtq_f32_s32(vshlq_s32(top, vdupq_n_s32(BITS as i32 - 32)))
        })
    }

    #[inline(always)]
    fn field_pair<const BITS: u32>(self, at: u32) -> Self {
        let (even, odd) = (self.field::<BITS>(at), self.field::<BITS>(at + 16));
        quarters!(even = even, odd = odd => floats(vsriq_n_u32::<16>(bits(odd), bits(even))))
    }

    #[inline(always)]
    fn dot_words(self, unsigned: Self, first: u32, words: Self) -> Self {
        quarters!(sum = self, bytes = unsigned, words = words => {
            let (bytes, words) = (vreinterpretq_u16_f32(bytes), vreinterpretq_s16_f32(words));
            let wide = vreinterpretq_s16_u16(if first == 0 { vandq_u16(bytes, vdupq_n_u16(0xff)) } else { vshrq_n_u16::<8>(bytes) });
            // A byte times a code of at most 8 bits fits a word.
            vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sum), vmulq_s16(wide, words)))
        })
    }
}
