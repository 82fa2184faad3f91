//! Arm's matrix instructions. Each multiplies two rows of eight bytes by two more, into 2 by 2 sums.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::token::{Features, features};

/// Proof that this processor has `smmla`, `usmmla` and `bfmmla`.
#[derive(Clone, Copy, Debug)]
pub struct Mmla(());

features!(Mmla, is_aarch64_feature_detected: "neon" "i8mm" "bf16");

/// One register, as four 32-bit words.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Words(uint32x4_t);

// SAFETY: any sixteen bytes are a register.
unsafe impl bytemuck::Zeroable for Words {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for Words {}

impl Words {
    /// All zeros.
    pub const ZERO: Self = Self::new([0; 4]);

    /// The register with these words.
    #[inline(always)]
    pub const fn new(words: [u32; 4]) -> Self {
        // SAFETY: any sixteen bytes are a register.
        Self(unsafe { std::mem::transmute::<[u32; 4], uint32x4_t>(words) })
    }

    /// # Safety
    /// `from` must be readable for sixteen bytes.
    #[inline(always)]
    pub unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { from.cast::<uint32x4_t>().read_unaligned() })
    }

    /// # Safety
    /// `to` must be writable for sixteen bytes.
    #[inline(always)]
    pub unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<uint32x4_t>().write_unaligned(self.0) }
    }

    /// Takes a word from each in turn.
    #[inline(always)]
    pub fn zip([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: NEON is part of AArch64.
        unsafe { [Self(vzip1q_u32(a, b)), Self(vzip2q_u32(a, b))] }
    }

    /// The inverse of [`Words::zip`].
    #[inline(always)]
    pub fn unzip([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: NEON is part of AArch64.
        unsafe { [Self(vuzp1q_u32(a, b)), Self(vuzp2q_u32(a, b))] }
    }

    /// The low halves of both, and then their high halves. It is its own inverse.
    #[inline(always)]
    pub fn zip_halves([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: NEON is part of AArch64.
        unsafe {
            let (a, b) = (vreinterpretq_u64_u32(a), vreinterpretq_u64_u32(b));
            [Self(vreinterpretq_u32_u64(vzip1q_u64(a, b))), Self(vreinterpretq_u32_u64(vzip2q_u64(a, b)))]
        }
    }

    /// The register with these bits in each half.
    #[inline(always)]
    pub fn splat_half(half: u64) -> Self {
        // SAFETY: NEON is part of AArch64.
        Self(unsafe { vreinterpretq_u32_u64(vdupq_n_u64(half)) })
    }

    /// Subtracts `byte` from each byte, and wraps.
    #[inline(always)]
    pub fn sub_byte(self, byte: u8) -> Self {
        // SAFETY: NEON is part of AArch64.
        Self(unsafe { vreinterpretq_u32_u8(vsubq_u8(vreinterpretq_u8_u32(self.0), vdupq_n_u8(byte))) })
    }

    /// `self * factor + addend`, as integers that wrap.
    #[inline(always)]
    pub fn mul_add_ints(self, factor: Self, addend: Self) -> Self {
        // SAFETY: NEON is part of AArch64.
        Self(unsafe { vmlaq_u32(addend.0, self.0, factor.0) })
    }

    /// Signed integers as floats, times the floats of `factor`.
    #[inline(always)]
    pub fn scale_ints(self, factor: Self) -> Self {
        // SAFETY: NEON is part of AArch64.
        Self(unsafe {
            let floats = vcvtq_f32_s32(vreinterpretq_s32_u32(self.0));
            vreinterpretq_u32_f32(vmulq_f32(floats, vreinterpretq_f32_u32(factor.0)))
        })
    }

    /// `self * factor + addend`, as floats that are rounded once.
    #[inline(always)]
    pub fn mul_add_floats(self, factor: Self, addend: Self) -> Self {
        // SAFETY: NEON is part of AArch64.
        Self(unsafe {
            let (a, b) = (vreinterpretq_f32_u32(self.0), vreinterpretq_f32_u32(factor.0));
            vreinterpretq_u32_f32(vfmaq_f32(vreinterpretq_f32_u32(addend.0), a, b))
        })
    }
}

impl Mmla {
    pub(crate) fn detect() -> Option<Self> {
        Self::detected().then_some(Self(()))
    }

    /// Runs `body`, which must be `#[inline(always)]`, with the instructions enabled.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` is the proof that the features were detected.
        unsafe { Self::enter(body) }
    }

    /// Adds the dot product of half `i` of `first` and half `j` of `second` to sum `2 * i + j`.
    ///
    /// With `BYTES` those of `first` are unsigned, those of `second` are signed, and the sums are `i32`.
    /// Otherwise both hold bf16, and the sums have the bits of two `bfdot`.
    #[inline(always)]
    pub fn multiply<const BYTES: bool>(self, sums: Words, first: Words, second: Words) -> Words {
        // SAFETY: `self` proves both features.
        Words(unsafe {
            if BYTES { usmmla(sums.0, first.0, second.0) } else { bfmmla(sums.0, first.0, second.0) }
        })
    }

    /// As [`Mmla::multiply`] with `BYTES`, where all the bytes are signed.
    #[inline(always)]
    pub fn multiply_signed(self, sums: Words, first: Words, second: Words) -> Words {
        // SAFETY: `self` proves the feature.
        Words(unsafe { smmla(sums.0, first.0, second.0) })
    }
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only registers, and the function has its feature.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "i8mm")]
fn usmmla(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only registers, and the function has its feature.
    unsafe {
        asm!(
            "usmmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "bf16")]
fn bfmmla(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only registers, and the function has its feature.
    unsafe {
        asm!(
            "bfmmla {:v}.4s, {:v}.8h, {:v}.8h",
            inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack),
        );
    }
    sums
}
