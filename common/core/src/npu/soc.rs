//! The chips.

use std::fmt;
use std::str::FromStr;

use crate::dtype::{DType, Device};
use crate::error::{Error, ErrorKind, Result, alternatives};

/// A kind of chip. Its variants run the same kernels, and differ in how many cores they have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is CANN's SoC of the same name")]
pub enum Soc {
    Ascend310p,
    Ascend910b,
    Ascend910_93,
    Ascend950,
    KirinX90,
}

/// One of the buffers of a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// The unified buffer, which the vector unit works in.
    Ub,
    /// Where both matrices of a product wait.
    L1,
    /// The cube unit's left matrix.
    L0a,
    /// Its right matrix.
    L0b,
    /// Its sums.
    L0c,
}

impl Memory {
    /// All of them.
    pub const ALL: [Self; 5] = [Self::Ub, Self::L1, Self::L0a, Self::L0b, Self::L0c];

    /// As CANN's manual writes it.
    pub fn name(self) -> &'static str {
        ["UB", "L1", "L0A", "L0B", "L0C"][self as usize]
    }
}

impl Soc {
    /// All of them.
    pub const ALL: &[Self] =
        &[Self::Ascend310p, Self::Ascend910b, Self::Ascend910_93, Self::Ascend950, Self::KirinX90];

    /// Its name in options and paths.
    pub fn name(self) -> &'static str {
        ["ascend310p", "ascend910b", "ascend910_93", "ascend950", "kirinx90"][self as usize]
    }
}

// For tilings and the packager.
#[doc(hidden)]
impl Soc {
    /// Its known variants, with their cube and vector cores. Kernels are compiled for the first.
    ///
    /// On the 310P one core is both, and we leave its separate vector cores, which lack most calls, alone.
    pub fn variants(self) -> &'static [(&'static str, [u16; 2])] {
        match self {
            Self::Ascend310p => &[("Ascend310P3", [8, 8]), ("Ascend310P1", [10, 10])],
            Self::Ascend910b => &[
                ("Ascend910B1", [24, 48]),
                ("Ascend910B2", [24, 48]),
                ("Ascend910B2C", [24, 48]),
                ("Ascend910B3", [20, 40]),
                ("Ascend910B4", [20, 40]),
                ("Ascend910B4-1", [20, 40]),
            ],
            Self::Ascend910_93 => &[
                ("Ascend910_9391", [24, 48]),
                ("Ascend910_9392", [24, 48]),
                ("Ascend910_9381", [24, 48]),
                ("Ascend910_9382", [24, 48]),
                ("Ascend910_9372", [20, 40]),
                ("Ascend910_9362", [20, 40]),
                ("Ascend910_9363", [20, 40]),
            ],
            Self::Ascend950 => &[
                ("Ascend950PR_9599", [36, 72]),
                ("Ascend950PR_9589", [32, 64]),
                ("Ascend950PR_9579", [28, 56]),
            ],
            Self::KirinX90 => &[("KirinX90", [1, 1])],
        }
    }

    /// The folders of kernel sources that it is built from, its own first.
    pub fn architectures(self) -> &'static [&'static str] {
        match self {
            Self::Ascend310p => &["arch22"],
            Self::Ascend910b | Self::Ascend910_93 | Self::KirinX90 => &["arch32", "arch22"],
            Self::Ascend950 => &["arch35"],
        }
    }

    /// Its architecture, as the compiler names it. The manual lists none for the KirinX90.
    pub fn npu_arch(self) -> Option<&'static str> {
        match self {
            Self::Ascend310p => Some("dav-2002"),
            Self::Ascend910b | Self::Ascend910_93 => Some("dav-2201"),
            Self::Ascend950 => Some("dav-3510"),
            Self::KirinX90 => None,
        }
    }

    /// How many vector cores an AI core has, beside its cube core.
    pub fn vectors_per_core(self) -> u16 {
        let [cube_cores, vector_cores] = self.variants()[0].1;
        vector_cores / cube_cores
    }

    /// The types that its vector unit computes on.
    pub fn vector_dtypes(self) -> &'static [DType] {
        match self {
            Self::Ascend310p | Self::KirinX90 => &[DType::F32, DType::F16, DType::I16, DType::I32],
            _ => &[DType::F32, DType::F16, DType::Bf16, DType::I16, DType::I32],
        }
    }

    /// The types that its cube unit multiplies into `f32` sums. The KirinX90 has only `f16` sums.
    pub fn cube_dtypes(self) -> &'static [DType] {
        match self {
            Self::Ascend310p => &[DType::F16],
            Self::KirinX90 => &[],
            _ => DType::FLOATS,
        }
    }

    /// Whether it moves any number of bytes to and from global memory, and not only whole blocks.
    pub fn moves_bytes(self) -> bool {
        !matches!(self, Self::Ascend310p | Self::KirinX90)
    }
}

impl fmt::Display for Soc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A description of an NPU, which need not be in this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Npu {
    /// Its kind.
    pub soc: Soc,
    /// Where its tensors are.
    pub device: Device,
    /// How many cores multiply matrices.
    pub cube_cores: u16,
    /// How many work on vectors.
    pub vector_cores: u16,
    /// The size of each [`Memory`] of one core, in KiB.
    #[doc(hidden)]
    pub kibibytes: [u16; 5],
}

impl Npu {
    /// The bytes of a buffer that kernels may use. Some of CANN's calls take 8 KiB of UB for themselves.
    #[doc(hidden)]
    pub fn room(&self, memory: Memory) -> usize {
        let reserved = if memory == Memory::Ub { 8 } else { 0 };
        usize::from(self.kibibytes[memory as usize].saturating_sub(reserved)) << 10
    }
}

impl From<Soc> for Npu {
    fn from(soc: Soc) -> Self {
        let [ub, l1, l0c] = match soc {
            Soc::Ascend310p => [256, 1024, 256],
            Soc::Ascend910b | Soc::Ascend910_93 => [192, 512, 128],
            Soc::Ascend950 => [248, 512, 256],
            Soc::KirinX90 => [128, 1024, 128],
        };
        let [cube_cores, vector_cores] = soc.variants()[0].1;
        Self { soc, device: Device::Ascend(0), cube_cores, vector_cores, kibibytes: [ub, l1, 64, 64, l0c] }
    }
}

impl FromStr for Npu {
    type Err = Error;

    /// Takes a SoC or a variant, in any letter case, with or without `ascend` and separators.
    /// A variant that is not listed gets the cores of the one whose name is most like its own.
    fn from_str(text: &str) -> Result<Self> {
        // Spelt just so, it is what CANN calls a chip of the first generation.
        if text.trim() == "Ascend910B" {
            let expected = "ascend910b, or a variant such as Ascend910B3, for an Atlas A2";
            let got = "\"Ascend910B\", which with no digit is a first-generation chip";
            return Err(Error::new(ErrorKind::Value, "soc", expected, got));
        }
        for &soc in Soc::ALL {
            let Some(typed) = suffix(soc, text) else { continue };
            let likeness = |name: &str| {
                let listed = suffix(soc, name).unwrap_or_default();
                let common = listed.bytes().zip(typed.bytes()).take_while(|(a, b)| a == b).count();
                (listed == typed, common)
            };
            // Of equals, the last is taken.
            let nearest = soc.variants().iter().rev().max_by_key(|(name, _)| likeness(name));
            let [cube_cores, vector_cores] = nearest.expect("every SoC has a variant").1;
            return Ok(Self { cube_cores, vector_cores, ..soc.into() });
        }
        let expected = format!("{}, or a variant such as Ascend910B3", alternatives(Soc::ALL));
        Err(Error::new(ErrorKind::Value, "soc", expected, format!("{text:?}")))
    }
}

/// What follows the SoC in the name of one of its variants, in lower case: `957b` of `Ascend950PR_957b`, or `3vir01` of
/// `Ascend310P3vir01`, which is a share of a card.
fn suffix(soc: Soc, name: &str) -> Option<String> {
    let plain = |name: &str| {
        let name = name.to_ascii_lowercase().replace(['_', '-', ' '], "");
        let name = name.trim().trim_start_matches("ascend");
        name.strip_prefix("91095").map_or(name.into(), |rest| format!("950{rest}"))
    };
    let name = plain(name);
    let rest = name.strip_prefix(&plain(soc.name()))?;
    let number = rest.strip_prefix("pr").or(rest.strip_prefix("dt")).filter(|_| soc == Soc::Ascend950);
    let rest = number.unwrap_or(rest);
    let is_variant = soc != Soc::KirinX90
        && (rest.starts_with(|first: char| first.is_ascii_digit()) || rest.starts_with("vir"))
        && rest.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (rest.is_empty() || is_variant).then(|| rest.into())
}

impl fmt::Display for Npu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, cube cores {}, vector cores {}", self.soc, self.cube_cores, self.vector_cores)
    }
}
