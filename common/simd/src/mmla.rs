//! Arm's matrix instructions. Each multiplies two rows of eight bytes by two more, into 2 by 2 sums.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::token::{Features, features};

/// Proof that this processor has `usmmla` and `bfmmla`.
#[derive(Clone, Copy, Debug)]
pub struct Mmla(());

features!(Mmla, is_aarch64_feature_detected: "neon" "i8mm" "bf16");

/// One register, as four 32-bit words.
#[derive(Clone, Copy)]
pub struct Words(uint32x4_t);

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
