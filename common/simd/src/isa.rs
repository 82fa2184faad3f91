//! Naming, detecting and entering an instruction set.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

#[cfg(target_arch = "aarch64")]
use crate::neon::Neon;
#[cfg(target_arch = "x86_64")]
use crate::{avx2::Avx2, avx512::Avx512};
use crate::{scalar::Scalar, vector::Simd};

/// Declares what a token needs. The one list yields both the run-time check and the compile-time
/// attribute, so the two cannot disagree.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! features {
    ($token:ty, $detected:ident: $($feature:tt)+) => {
        impl $crate::isa::Features for $token {
            fn detected() -> bool {
                $(std::arch::$detected!($feature))&&+
            }

            #[inline(always)]
            unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: the caller has seen `detected` return true.
                unsafe { enabled(body) }
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use features;

/// The processor features behind a token. Private, which also seals [`Simd`].
pub trait Features {
    /// Whether the processor has the features, and the operating system has enabled them.
    fn detected() -> bool;

    /// Calls `body` from a function that is compiled with the features.
    ///
    /// # Safety
    /// [`Features::detected`] must be true.
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R;
}

/// An instruction set, whether or not this processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Portable code, which the compiler vectorises for the target's baseline.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// [`Isa::Avx512`] with dot products of bytes.
    Avx512Vnni,
    /// [`Isa::Avx512Vnni`] with BF16 dot products.
    Avx512Bf16,
    /// AArch64's Advanced SIMD.
    Neon,
    /// [`Isa::Neon`] with dot products of bytes.
    NeonDot,
    /// [`Isa::NeonDot`] with BF16 dot products.
    NeonBf16,
}

impl Isa {
    /// Every instruction set, slowest first within an architecture.
    pub const ALL: &[Self] = &[
        Self::Scalar,
        Self::Avx2,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Neon,
        Self::NeonDot,
        Self::NeonBf16,
    ];

    /// The name that `OPWRIGHT_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512vnni",
            Self::Avx512Bf16 => "avx512bf16",
            Self::Neon => "neon",
            Self::NeonDot => "neondot",
            Self::NeonBf16 => "neonbf16",
        }
    }
}

// For tilings and kernels.
#[doc(hidden)]
impl Isa {
    /// [`Simd::REGISTERS`] of this instruction set.
    pub const fn registers(self) -> usize {
        match self {
            Self::Scalar => 4,
            Self::Avx2 | Self::Neon | Self::NeonDot | Self::NeonBf16 => 8,
            Self::Avx512 | Self::Avx512Vnni | Self::Avx512Bf16 => 32,
        }
    }

    /// [`Simd::BF16_DOT`] of this instruction set.
    pub const fn has_bf16_dot(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::NeonBf16)
    }

    /// [`Simd::BYTE_DOT`] of this instruction set.
    pub const fn has_byte_dot(self) -> bool {
        self.has_bf16_dot() || matches!(self, Self::Avx512Vnni | Self::NeonDot)
    }

    /// What [`Simd::dot_bytes`] takes off each unsigned byte. Arm multiplies only like with like.
    pub const fn byte_dot_bias(self) -> i32 {
        if matches!(self, Self::NeonDot | Self::NeonBf16) { 128 } else { 0 }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = IsaError;

    /// Ignores letter case, spaces, `-` and `_`, so `AVX-512 BF16` is understood.
    fn from_str(text: &str) -> Result<Self, IsaError> {
        let name = text.to_lowercase().replace(|c: char| c.is_whitespace() || c == '-' || c == '_', "");
        Self::ALL.iter().copied().find(|isa| isa.name() == name).ok_or_else(|| IsaError::Unknown(text.into()))
    }
}

/// Why an instruction set cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IsaError {
    /// No instruction set has this name.
    #[error("unknown instruction set {0:?}; expected one of {names}", names = list(Isa::ALL.iter().copied()))]
    Unknown(String),
    /// The processor lacks it.
    #[error("this processor lacks {0}; it has {names}", names = list(Token::available().map(Token::isa)))]
    Unavailable(Isa),
}

fn list(sets: impl Iterator<Item = Isa>) -> String {
    sets.map(Isa::name).collect::<Vec<_>>().join(", ")
}

/// Proof that this processor has an instruction set. Open it with [`dispatch!`](crate::dispatch).
#[derive(Clone, Copy, Debug)]
pub enum Token {
    #[doc(hidden)]
    Scalar(Scalar),
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<false>, Avx512<false, true>),
    #[doc(hidden)]
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>),
    #[doc(hidden)]
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    #[doc(hidden)]
    #[cfg(target_arch = "aarch64")]
    NeonDot(Neon<false>, Neon<false, true>),
    #[doc(hidden)]
    #[cfg(target_arch = "aarch64")]
    NeonBf16(Neon<true>),
}

impl Token {
    /// The token of `isa`, if this processor has it.
    pub fn new(isa: Isa) -> Result<Self, IsaError> {
        Self::available().find(|token| token.isa() == isa).ok_or(IsaError::Unavailable(isa))
    }

    /// Every instruction set that this processor has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            detect().map(Self::Scalar),
            #[cfg(target_arch = "x86_64")]
            detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            detect().zip(detect()).map(|(base, exact)| Self::Avx512Vnni(base, exact)),
            #[cfg(target_arch = "x86_64")]
            detect().map(Self::Avx512Bf16),
            #[cfg(target_arch = "aarch64")]
            detect().map(Self::Neon),
            #[cfg(target_arch = "aarch64")]
            detect().zip(detect()).map(|(base, exact)| Self::NeonDot(base, exact)),
            #[cfg(target_arch = "aarch64")]
            detect().map(Self::NeonBf16),
        ]
        .into_iter()
        .flatten()
    }

    /// The fastest instruction set that this processor has.
    pub fn best() -> Self {
        static BEST: LazyLock<Token> = LazyLock::new(|| {
            let pays = |token: &Token| token.isa() != Isa::Avx512Bf16 || !is_intel();
            Token::available().filter(pays).last().unwrap_or(Token::Scalar(Scalar))
        });
        *BEST
    }

    /// Which instruction set this is.
    pub fn isa(self) -> Isa {
        fn isa_of<S: Simd>(_: S) -> Isa {
            S::ISA
        }
        crate::select_exact!(self, |simd| isa_of(simd))
    }
}

/// On Intel's cores a BF16 dot product does at best as many multiply-adds in a cycle as plain `f32` does,
/// and on Sapphire Rapids half as many.
fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn detect<S: Simd>() -> Option<S> {
    // SAFETY: the check has just passed.
    S::detected().then(|| unsafe { S::assume() })
}

/// Evaluates an expression with a [`Token`]'s [`Simd`] value, without enabling its features.
/// Use it to pick function pointers, and [`dispatch!`](crate::dispatch) to compute.
///
/// A set that adds nothing but [`Simd::dot_bytes`] shares the code of the one below it.
#[macro_export]
macro_rules! select {
    ($token:expr, |$simd:ident| $body:expr) => {
        match $token {
            $crate::Token::Scalar($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Token::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Token::Avx512($simd) | $crate::Token::Avx512Vnni($simd, _) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Token::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Token::Neon($simd) | $crate::Token::NeonDot($simd, _) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Token::NeonBf16($simd) => $body,
        }
    };
}

/// As [`select!`](crate::select), for the few kernels that use [`Simd::dot_bytes`].
#[macro_export]
macro_rules! select_exact {
    ($token:expr, |$simd:ident| $body:expr) => {
        match $token {
            #[cfg(target_arch = "x86_64")]
            $crate::Token::Avx512Vnni(_, $simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Token::NeonDot(_, $simd) => $body,
            token => $crate::select!(token, |$simd| $body),
        }
    };
}

/// Compiles an expression once for each instruction set, and runs the one that a [`Token`] proves.
/// It costs a branch and a call, so use it once per task, never per vector.
#[macro_export]
macro_rules! dispatch {
    ($token:expr, |$simd:ident| $body:expr) => {
        $crate::select!($token, |$simd| $crate::Simd::vectorize(
            $simd,
            #[inline(always)]
            || $body
        ))
    };
}
