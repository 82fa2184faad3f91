//! The instruction sets by name, and what each offers to a kernel.

use std::fmt;
use std::str::FromStr;

use crate::amx::Refusal;
use crate::token::Token;

/// An instruction set, whether or not this processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Portable code, which the compiler vectorises for the target's baseline.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// [`Isa::Avx2`] with dot products of bytes.
    AvxVnni,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// [`Isa::Avx512`] with dot products of bytes.
    Avx512Vnni,
    /// [`Isa::Avx512Vnni`] with BF16 dot products.
    Avx512Bf16,
    /// [`Isa::Avx512Bf16`] with AMX's tiles, for bf16 and for bytes.
    Amx,
    /// AArch64's Advanced SIMD.
    Neon,
    /// [`Isa::Neon`] with dot products of bytes.
    NeonDot,
    /// [`Isa::NeonDot`] with BF16 dot products.
    NeonBf16,
    /// [`Isa::NeonBf16`] with the matrix instructions for bytes and for bf16.
    NeonI8mm,
    /// The kernels of [`Isa::Amx`] on a software model of its tile instructions, beside the best vectors of
    /// this processor. It is slow, runs anywhere, and is used only when it is asked for by name.
    AmxModel,
}

/// An extension that a microkernel may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// [`Simd::dot_bytes`](crate::Simd::dot_bytes).
    ByteDot,
    /// [`Vector::dot_bf16`](crate::Vector::dot_bf16) as an instruction.
    Bf16Dot,
    /// The instructions of [`amx`](crate::amx).
    Amx,
    /// Arm's `smmla`, `usmmla` and `bfmmla`.
    Mmla,
}

/// How an instruction set's vectors multiply bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteProduct {
    /// Four unsigned bytes by four signed ones, into 32 bits.
    UnsignedDot,
    /// Four signed bytes by four more, into 32 bits.
    SignedDot,
    /// Two bytes by two, into 16 bits.
    Pairs,
}

impl Isa {
    /// Every instruction set, slowest first within an architecture, and then the model.
    pub const ALL: &[Self] = &[
        Self::Scalar,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Amx,
        Self::Neon,
        Self::NeonDot,
        Self::NeonBf16,
        Self::NeonI8mm,
        Self::AmxModel,
    ];

    /// The name that `OPWRIGHT_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avxvnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512vnni",
            Self::Avx512Bf16 => "avx512bf16",
            Self::Amx => "amx",
            Self::Neon => "neon",
            Self::NeonDot => "neondot",
            Self::NeonBf16 => "neonbf16",
            Self::NeonI8mm => "neoni8mm",
            Self::AmxModel => "amxmodel",
        }
    }
}

// For tilings and kernels.
#[doc(hidden)]
impl Isa {
    /// Whether microkernels should use `feature`.
    #[inline]
    pub fn has(self, feature: Feature) -> bool {
        match (self, feature) {
            // AMX is Intel's, where a BF16 dot product is no faster than widening to `f32`.
            (Self::Amx | Self::AmxModel, Feature::Bf16Dot) => false,
            (_, Feature::Bf16Dot) => self.vectors().has_bf16_dot(),
            (_, Feature::ByteDot) => self.vectors().has_byte_dot(),
            (_, Feature::Amx) => matches!(self, Self::Amx | Self::AmxModel),
            (_, Feature::Mmla) => self == Self::NeonI8mm,
        }
    }

    /// How many vectors fit in the registers.
    #[inline]
    pub fn registers(self) -> usize {
        self.vectors().vector_registers()
    }

    /// What [`Simd::dot_bytes`](crate::Simd::dot_bytes) takes off each unsigned byte. Arm multiplies only
    /// like with like.
    #[inline]
    pub fn byte_dot_bias(self) -> i32 {
        if matches!(self.vectors(), Self::NeonDot | Self::NeonBf16) { 128 } else { 0 }
    }
}

impl Isa {
    /// This set less its matrix instructions. The functions below take only such a one.
    #[inline]
    pub(crate) fn vectors(self) -> Self {
        match self {
            Self::Amx => Self::Avx512Bf16,
            Self::NeonI8mm => Self::NeonBf16,
            Self::AmxModel => crate::token::widest_vectors(),
            _ => self,
        }
    }

    pub(crate) const fn vector_registers(self) -> usize {
        match self {
            Self::Scalar => 4,
            Self::Avx512 | Self::Avx512Vnni | Self::Avx512Bf16 => 32,
            _ => 8,
        }
    }

    pub(crate) const fn has_bf16_dot(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::NeonBf16)
    }

    pub(crate) const fn has_byte_dot(self) -> bool {
        self.has_bf16_dot() || matches!(self, Self::AvxVnni | Self::Avx512Vnni | Self::NeonDot)
    }

    pub(crate) const fn byte_product(self) -> ByteProduct {
        match self {
            Self::Avx2 | Self::Avx512 => ByteProduct::Pairs,
            Self::AvxVnni | Self::Avx512Vnni | Self::Avx512Bf16 => ByteProduct::UnsignedDot,
            _ => ByteProduct::SignedDot,
        }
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
    /// The processor has AMX, but the operating system does not let this process use it.
    #[error("this processor has amx, but {0}")]
    Refused(Refusal),
}

fn list(sets: impl Iterator<Item = Isa>) -> String {
    sets.map(Isa::name).collect::<Vec<_>>().join(", ")
}
