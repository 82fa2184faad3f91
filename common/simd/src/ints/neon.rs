//! NEON's integers: four registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{IntSimd, Ints, operators};
use crate::neon::{Neon, Quads, sdot};
use crate::token::Features;
use crate::vector::LANES;

#[derive(Clone, Copy)]
pub struct QuadInts([int32x4_t; 4]);

/// Evaluates intrinsics that touch no memory, on each quarter of the named values.
macro_rules! quarters {
    ($($name:ident = $value:expr),+ => $body:expr) => {
        // SAFETY: NEON is part of AArch64, and the dot product stands behind its flag.
        QuadInts(unsafe {
            [
                { $(let $name = $value.0[0];)+ $body },
                { $(let $name = $value.0[1];)+ $body },
                { $(let $name = $value.0[2];)+ $body },
                { $(let $name = $value.0[3];)+ $body },
            ]
        })
    };
}

operators!(QuadInts, quarters, |a, b| {
    Add add: vaddq_s32(a, b),
    Sub sub: vsubq_s32(a, b),
    Mul mul: vmulq_s32(a, b),
    BitAnd bitand: vandq_s32(a, b),
    BitOr bitor: vorrq_s32(a, b),
    BitXor bitxor: veorq_s32(a, b),
}, |bits| {
    Shl shl: vshlq_s32(a, vdupq_n_s32(bits as i32)),
    Shr shr: vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32)))),
});

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_by_element<const INDEX: usize>(mut sum: int32x4_t, a: int32x4_t, words: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only registers, and the function has its feature.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sum, in(vreg) a, in(vreg) words, const INDEX, options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl<const BF16: bool, const DOT: bool> IntSimd for Neon<BF16, DOT>
where
    Self: Features,
{
    type Ints = QuadInts;

    #[inline(always)]
    fn as_ints(self, floats: Quads<BF16>) -> QuadInts {
        quarters!(a = floats => vreinterpretq_s32_f32(a))
    }

    #[inline(always)]
    fn as_floats(self, ints: QuadInts) -> Quads<BF16> {
        // SAFETY: any bits are floats.
        Quads(unsafe { transmute::<[int32x4_t; 4], [float32x4_t; 4]>(ints.0) })
    }

    #[inline(always)]
    fn to_floats(self, ints: QuadInts) -> Quads<BF16> {
        self.as_floats(quarters!(a = ints => vreinterpretq_s32_f32(vcvtq_f32_s32(a))))
    }

    #[inline(always)]
    fn widen_u8(self, bytes: [u8; LANES]) -> QuadInts {
        // SAFETY: NEON is part of AArch64, and any bytes are a register.
        self.widen_u16(unsafe {
            let bytes = transmute::<[u8; LANES], uint8x16_t>(bytes);
            transmute::<[uint16x8_t; 2], [u16; LANES]>([vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)])
        })
    }

    #[inline(always)]
    fn widen_u16(self, words: [u16; LANES]) -> QuadInts {
        let words = (bytemuck::cast::<_, [u64; 4]>(words),);
        quarters!(four = words => vreinterpretq_s32_u32(vmovl_u16(vcreate_u16(four))))
    }

    #[inline(always)]
    fn dot(self, sum: QuadInts, codes: QuadInts, signed: QuadInts) -> QuadInts {
        quarters!(sum = sum, a = codes, b = signed => if DOT {
            let floats = |register| vreinterpretq_f32_s32(register);
            vreinterpretq_s32_f32(sdot(floats(sum), floats(a), floats(b)))
        } else {
            let (a, b) = (vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
            let (low, high) = (vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
            vaddq_s32(sum, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
        })
    }

    #[inline(always)]
    fn dot_word(self, sum: QuadInts, codes: QuadInts, words: &[i32; 4], index: usize) -> QuadInts {
        if !DOT {
            return self.dot(sum, codes, self.splat_int(words[index]));
        }
        quarters!(sum = sum, a = codes => {
            let words = transmute::<[i32; 4], int32x4_t>(*words);
            match index {
                0 => sdot_by_element::<0>(sum, a, words),
                1 => sdot_by_element::<1>(sum, a, words),
                2 => sdot_by_element::<2>(sum, a, words),
                3 => sdot_by_element::<3>(sum, a, words),
                _ => panic!("a register has four words"),
            }
        })
    }

    #[inline(always)]
    fn dot_i16(self, sum: QuadInts, a: QuadInts, b: QuadInts) -> QuadInts {
        quarters!(sum = sum, a = a, b = b => {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        })
    }
}

impl Ints for QuadInts {
    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        quarters!(a = self => vshlq_s32(a, vdupq_n_s32(-(bits as i32))))
    }

    #[inline(always)]
    fn mul_add_i16(self, factor: Self, addend: Self) -> Self {
        quarters!(a = self, b = factor, c = addend => {
            vreinterpretq_s32_s16(vmlaq_s16(vreinterpretq_s16_s32(c), vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)))
        })
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        // SAFETY: NEON is part of AArch64, and any bits are a register.
        unsafe {
            let [a, b, c, d] = transmute::<[int32x4_t; 4], [uint8x16_t; 4]>(self.0);
            transmute::<uint8x16_t, [u8; LANES]>(vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d)))
        }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        quarters!(a = self => {
            vreinterpretq_s32_u8(vqtbl1q_u8(transmute::<[u8; 16], uint8x16_t>(table), vreinterpretq_u8_s32(a)))
        })
    }
}
