//! Detecting and entering an instruction set.

use std::sync::LazyLock;

use crate::amx;
use crate::isa::{Isa, IsaError};
#[cfg(target_arch = "x86_64")]
use crate::{avx2::Avx2, avx512::Avx512};
#[cfg(target_arch = "aarch64")]
use crate::{mmla::Mmla, neon::Neon};
use crate::{scalar::Scalar, vector::Simd};

/// Declares what a token needs. The one list yields both the run-time check and the compile-time
/// attribute, so the two cannot disagree.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! features {
    ($token:ty, $detected:ident: $($feature:tt)+) => {
        impl $crate::token::Features for $token {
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

/// Proof that this processor has an instruction set. Open it with [`dispatch!`](crate::dispatch).
#[derive(Clone, Copy, Debug)]
pub struct Token {
    isa: Isa,
    vectors: Vectors,
    matrix_unit: Option<MatrixUnit>,
}

/// The vector instructions of a [`Token`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Vectors {
    Scalar(Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2, Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<false>, Avx512<false, true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>, Avx512<false, true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(Neon<false>, Neon<false, true>),
    #[cfg(target_arch = "aarch64")]
    NeonBf16(Neon<true>, Neon<false, true>),
}

/// The matrix instructions of a [`Token`].
#[derive(Clone, Copy, Debug)]
pub enum MatrixUnit {
    /// Intel's tiles.
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Hardware),
    /// The same in software.
    AmxModel(amx::Model),
    /// Arm's products of 2 by 2.
    #[cfg(target_arch = "aarch64")]
    Mmla(Mmla),
}

impl Vectors {
    fn detect(isa: Isa) -> Option<Self> {
        match isa {
            Isa::Scalar => detect().map(Self::Scalar),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => Some(Self::AvxVnni(detect()?, detect()?)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => Some(Self::Avx512Vnni(detect()?, detect()?)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => Some(Self::Avx512Bf16(detect()?, detect()?)),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => detect().map(Self::Neon),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => Some(Self::NeonDot(detect()?, detect()?)),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonBf16 => Some(Self::NeonBf16(detect()?, detect()?)),
            _ => None,
        }
    }
}

fn detect<S: Simd>() -> Option<S> {
    // SAFETY: the check has just passed.
    S::detected().then(|| unsafe { S::assume() })
}

/// The last instruction set without a matrix unit that this processor has.
pub(crate) fn widest_vectors() -> Isa {
    Isa::ALL.iter().copied().rfind(|&isa| Vectors::detect(isa).is_some()).unwrap_or(Isa::Scalar)
}

impl Token {
    /// The token of `isa`, if this processor has it.
    ///
    /// For [`Isa::Amx`] alone, this asks Linux to let the process use the tiles. From then on Linux refuses
    /// signal stacks that are too small to hold them.
    pub fn new(isa: Isa) -> Result<Self, IsaError> {
        let lacking = IsaError::Unavailable(isa);
        let vectors = Vectors::detect(isa.vectors()).ok_or(lacking.clone())?;
        let matrix_unit = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx => {
                Some(MatrixUnit::Amx(amx::Hardware::detect().ok_or(lacking)?.map_err(IsaError::Refused)?))
            }
            #[cfg(target_arch = "aarch64")]
            Isa::NeonI8mm => Some(MatrixUnit::Mmla(Mmla::detect().ok_or(lacking)?)),
            Isa::AmxModel => Some(MatrixUnit::AmxModel(amx::Model)),
            _ => None,
        };
        Ok(Self { isa, vectors, matrix_unit })
    }

    /// Every instruction set that this processor has, slowest first. Each is tried only when it is reached.
    pub fn available() -> impl Iterator<Item = Self> {
        Isa::ALL.iter().filter(|&&isa| isa != Isa::AmxModel).filter_map(|&isa| Self::new(isa).ok())
    }

    /// The fastest instruction set that this processor has.
    pub fn best() -> Self {
        static BEST: LazyLock<Token> = LazyLock::new(|| {
            let pays = |token: &Token| token.isa() != Isa::Avx512Bf16 || !is_intel();
            Token::available().filter(pays).last().expect("every processor runs scalar code")
        });
        *BEST
    }

    /// Why this processor's AMX could not be used, if it has been tried and refused.
    pub fn amx_refusal() -> Option<IsaError> {
        #[cfg(target_arch = "x86_64")]
        return amx::Hardware::refusal().map(IsaError::Refused);
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// Which instruction set this is.
    #[inline]
    pub fn isa(self) -> Isa {
        self.isa
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn vectors(self) -> Vectors {
        self.vectors
    }

    #[doc(hidden)]
    pub fn matrix_unit(self) -> Option<MatrixUnit> {
        self.matrix_unit
    }
}

/// The first four letters of the vendor's name on x86-64. Under a hypervisor, asking takes microseconds.
static VENDOR: LazyLock<[u8; 4]> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes();
    #[cfg(not(target_arch = "x86_64"))]
    [0; 4]
});

/// On Intel's cores a BF16 dot product does at best as many multiply-adds in a cycle as plain `f32` does,
/// and on Sapphire Rapids half as many.
fn is_intel() -> bool {
    *VENDOR == *b"Genu"
}

/// Whether the processor is AMD's. Only choices that change no result may depend on it.
#[inline]
pub fn is_amd() -> bool {
    *VENDOR == *b"Auth"
}

/// The family number on x86-64.
static FAMILY: LazyLock<u32> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    {
        let signature = std::arch::x86_64::__cpuid(1).eax;
        (signature >> 8 & 0xf) + (signature >> 20 & 0xff)
    }
    #[cfg(not(target_arch = "x86_64"))]
    0
});

/// Whether it is. As for [`is_amd`], no result may depend on it.
#[inline]
pub fn is_zen5_or_later() -> bool {
    is_amd() && *FAMILY >= 0x1a
}

/// Evaluates an expression with a [`Token`]'s [`Simd`] value, without enabling its features.
/// Use it to pick function pointers, and [`dispatch!`](crate::dispatch) to compute.
///
/// A set that adds nothing but [`Simd::dot_bytes`] shares the code of the one below it.
#[macro_export]
macro_rules! select {
    ($token:expr, |$simd:ident| $body:expr) => {
        match $token.vectors() {
            $crate::Vectors::Scalar($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::Avx2($simd) | $crate::Vectors::AvxVnni($simd, _) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::Avx512($simd) | $crate::Vectors::Avx512Vnni($simd, _) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::Avx512Bf16($simd, _) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Vectors::Neon($simd) | $crate::Vectors::NeonDot($simd, _) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Vectors::NeonBf16($simd, _) => $body,
        }
    };
}

/// As [`select!`](crate::select), for the kernels that multiply bytes. They gain nothing from BF16, so a set that
/// adds only that shares the code of the one below it.
#[macro_export]
macro_rules! select_exact {
    ($token:expr, |$simd:ident| $body:expr) => {
        match $token.vectors() {
            $crate::Vectors::Scalar($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::AvxVnni(_, $simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Vectors::Avx512Vnni(_, $simd) | $crate::Vectors::Avx512Bf16(_, $simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Vectors::Neon($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Vectors::NeonDot(_, $simd) | $crate::Vectors::NeonBf16(_, $simd) => $body,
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
