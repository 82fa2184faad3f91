//! The stored form that a mode and a group size get.

use opwright_core::{DType, Result, ensure};

use crate::blocks::formats::grouped::Entry;
use crate::blocks::{BLOCK, Blocks, SUPERBLOCK};
use crate::quant::{Affine, Coding, Quant};

/// How a weight is to be quantised, or how it has been.
#[derive(Clone, Copy, Debug)]
pub struct Quantisation {
    quant: Quant,
    /// Values of k that share a scale, if not all of them. The coding may store that scale several times.
    pub(crate) group: Option<usize>,
    coding: Coding,
}

/// What decides the stored form of a weight that comes quantised.
#[derive(Clone, Copy, Debug)]
pub struct Given {
    /// `i8` or `u8`.
    pub codes: DType,
    /// A floating type.
    pub scales: DType,
    /// A floating type, `i8`, `u8` or `i32`.
    pub offsets: Option<DType>,
    /// Whether the groups are scattered along K.
    pub permuted: bool,
}

impl Given {
    /// The smallest that holds any scales and zero points of these types exactly.
    fn entry(&self) -> Entry {
        let is_unsigned = self.codes == DType::U8;
        match self.offsets {
            None if !is_unsigned => Entry::Scale(self.scales),
            // Even when they have moved with unsigned codes, these are integers of -256 to 255, which bf16 holds.
            None | Some(DType::I8 | DType::U8) => Entry::ZeroPoint(self.scales),
            Some(offsets) if is_unsigned && offsets.is_float() => Entry::Shifted,
            Some(offsets) if offsets == self.scales => Entry::ZeroPoint(offsets),
            Some(_) => Entry::ZeroPoint(DType::F32),
        }
    }
}

impl Quantisation {
    /// For channels of `inner` floats, or of codes that are `given`. Without a `group`, each has one scale.
    pub fn new(quant: Quant, group: Option<usize>, inner: usize, given: Option<Given>) -> Result<Self> {
        check_group(quant, group, inner, given.is_some())?;
        let permuted = given.is_some_and(|given| given.permuted);
        // The most values that share a scale and that a power of two divides into, if there are several scales.
        let span = group
            .filter(|&group| group < inner || group >= BLOCK && group.is_power_of_two())
            .map(|group| 1 << group.trailing_zeros());
        let coding = match (quant, group) {
            (Quant::W4a8, _) | (Quant::W8a8, Some(_)) => {
                let bits = quant.bits() as usize;
                let searched =
                    if bits == 4 { Entry::ZeroPoint(DType::Bf16) } else { Entry::Scale(DType::F32) };
                let entry = given.map_or(searched, |given| given.entry());
                let coding = match inner.is_multiple_of(BLOCK) {
                    true => Blocks::grouped(bits, entry, span.unwrap_or(SUPERBLOCK).min(SUPERBLOCK)),
                    false => Blocks::ragged(bits),
                };
                Coding::Blocks(Blocks { permuted, ..coding })
            }
            (Quant::Fp8, _) => Coding::Affine(Affine::fp8(span, inner)),
            (Quant::Int4, _) => {
                Coding::Affine(Affine { quant, group: group.unwrap_or(0), f32_scales: given.is_some() })
            }
            _ => Coding::Affine(Affine::per_channel(quant)),
        };
        let can_permute = matches!(coding, Coding::Blocks(_));
        let expected = "w4a8, or w8a8 with a group_size";
        ensure!(!permuted || can_permute, Value, "group_indices", expected, quant.name());
        Ok(Self { quant, group, coding })
    }

    /// How it is stored.
    pub fn coding(self) -> Coding {
        self.coding
    }

    /// How many scales a channel of `inner` elements has.
    pub fn groups(self, inner: usize) -> usize {
        self.group.map_or(1, |group| inner.div_ceil(group))
    }

    pub(crate) fn quant(self) -> Quant {
        self.quant
    }

    pub(crate) fn bits(self) -> u32 {
        self.quant.bits()
    }

    /// The lowest code and the highest.
    pub(crate) fn code_range(self) -> [f32; 2] {
        let half = (1 << (self.bits() - 1)) as f32;
        if self.quant == Quant::Fp8 { [-crate::fp8::MAX, crate::fp8::MAX] } else { [-half, half - 1.0] }
    }

    /// Whether the scales and offsets that are chosen for floats are `f32`. Otherwise they are bf16.
    pub(crate) fn chooses_f32(self) -> bool {
        self.bits() == 8
    }

    /// Whether the offsets that are chosen for floats must be zero.
    pub(crate) fn is_symmetric(self) -> bool {
        self.bits() == 8 && self.group.is_some()
    }
}

fn check_group(quant: Quant, group: Option<usize>, inner: usize, is_given: bool) -> Result<()> {
    let searched = || format!("one of {:?}", Affine::GROUPS);
    let Some(group) = group else {
        let has_groups = quant == Quant::Int4 || quant == Quant::W4a8 && !is_given;
        ensure!(!has_groups, Value, "group_size", searched(), "none");
        return Ok(());
    };
    ensure!(
        quant != Quant::Int8,
        Value,
        "group_size",
        "none, since int8 has a scale for each channel",
        group
    );
    if quant == Quant::Int4 || !is_given {
        ensure!(Affine::GROUPS.contains(&group), Value, "group_size", searched(), group);
    } else {
        let fits = group > 0 && (group.is_multiple_of(BLOCK) || group >= inner);
        let expected = || format!("a positive multiple of {BLOCK}, or at least K = {inner} for one group");
        ensure!(fits, Value, "group_size", expected(), group);
    }
    Ok(())
}
