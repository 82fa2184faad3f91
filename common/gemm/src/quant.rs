//! The ways in which a weight can be quantised. [`mod@crate::format`] says how each is stored.

use std::fmt;
use std::ops::Range;

use opwright_core::choice;

use crate::blocks::{BLOCK, BLOCKS, Blocks, SUPERBLOCK};
use crate::format::LINE;

choice! {
    /// How a weight is quantised. Each element stands for `scale * (code - offset)`.
    pub enum Quant {
        /// 8-bit codes, with a scale for each output channel.
        Int8 = "int8",
        /// 4-bit codes, with a scale and an offset for each group along K.
        Int4 = "int4",
        /// 8-bit codes, with a scale for each output channel or each group. The input is quantised too, and products
        /// are of integers.
        W8a8 = "w8a8",
        /// As [`Quant::Int4`]. The input is rounded to 8 bits in blocks, and products are of integers.
        W4a8 = "w4a8",
        /// Codes that are 8-bit floats (E4M3), with a scale for each output channel or each group, and no offsets.
        Fp8 = "fp8",
    }
}

impl Quant {
    /// Bits in a code.
    pub(crate) fn bits(self) -> u32 {
        if matches!(self, Self::Int4 | Self::W4a8) { 4 } else { 8 }
    }
}

/// How a quantised weight is stored and multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// Codes that multiply floats, or bytes with one scale for the whole row.
    Affine(Affine),
    /// Codes that multiply bytes with a scale for each block.
    Blocks(Blocks),
}

impl Coding {
    /// Values of k in a step of its kernels.
    pub(crate) fn depth(self) -> usize {
        match self {
            Self::Affine(coding) => coding.depth(),
            Self::Blocks(_) => SUPERBLOCK,
        }
    }

    /// The bytes of a panel before a step.
    pub(crate) fn bytes_before(self, step: usize) -> usize {
        match self {
            Self::Affine(coding) => coding.lines_before(step) * LINE,
            Self::Blocks(coding) => step * coding.superblock_bytes(BLOCKS),
        }
    }

    /// The bytes of a whole panel.
    pub(crate) fn panel_bytes(self, inner: usize) -> usize {
        match self {
            Self::Affine(coding) => (inner.div_ceil(coding.depth())
                + coding.scales(inner) * coding.scale_lines())
            .saturating_mul(LINE),
            Self::Blocks(coding) => coding.panel_bytes(inner.div_ceil(BLOCK)),
        }
    }

    /// The name of its mode or format.
    pub fn name(self) -> &'static str {
        match self {
            Self::Affine(coding) => coding.quant.name(),
            Self::Blocks(coding) => coding.definition.name,
        }
    }
}

/// All that decides where a weight of [`Coding::Affine`] keeps its codes, its scales and its offsets (zero points).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affine {
    pub(crate) quant: Quant,
    /// Values of k that share a scale, or 0 for all of them.
    pub(crate) group: usize,
    /// Whether scales and offsets are `f32`. Otherwise they are bf16.
    pub(crate) f32_scales: bool,
}

impl Affine {
    /// The group sizes that floats can be quantised in. The first is the default for 4 bits.
    pub const GROUPS: [usize; 3] = [32, 64, 128];
    /// The greatest K of [`Quant::W8a8`] with a scale for each channel: its sums then fit 32 bits.
    pub const MOST_BYTE_PRODUCTS: usize = 1 << 17;

    /// Bytes, with a scale for each channel.
    pub(crate) const fn per_channel(quant: Quant) -> Self {
        Self { quant, group: 0, f32_scales: true }
    }

    /// FP8 for channels of `inner` codes, of which `span`, a power of two from a block up, or else all share a scale.
    pub(crate) fn fp8(span: Option<usize>, inner: usize) -> Self {
        let [least, .., greatest] = Self::GROUPS;
        let most = if inner.is_multiple_of(BLOCK) { greatest } else { least };
        Self { group: span.map_or(0, |span| span.min(most)), ..Self::per_channel(Quant::Fp8) }
    }

    /// The mode.
    pub fn quant(self) -> Quant {
        self.quant
    }

    /// Bits in a code.
    pub fn bits(self) -> u32 {
        self.quant.bits()
    }

    /// How many scales a channel of `inner` elements has.
    pub fn scales(self, inner: usize) -> usize {
        if self.group == 0 { 1 } else { inner.div_ceil(self.group) }
    }

    /// Values of k in a line.
    pub(crate) fn depth(self) -> usize {
        32 / self.bits() as usize
    }

    /// The lines of scales and offsets before each group of a panel.
    pub(crate) fn scale_lines(self) -> usize {
        1 + usize::from(self.f32_scales && self.quant != Quant::Fp8)
    }

    /// Lines of codes in a group. With per-channel scales, one group spans all of K.
    pub(crate) fn group_steps(self) -> usize {
        if self.group == 0 { 1 << 60 } else { self.group / self.depth() }
    }

    /// The line in a panel at which the scales of a step's group start.
    pub(crate) fn scale_line(self, step: usize) -> usize {
        step / self.group_steps() * (self.group_steps() + self.scale_lines())
    }

    /// The line in a panel that holds the codes of a step.
    pub(crate) fn code_line(self, step: usize) -> usize {
        step + (step / self.group_steps() + 1) * self.scale_lines()
    }

    /// For each group that `steps` touch, the line of its scales and those of its codes.
    #[inline(always)]
    pub(crate) fn runs(self, mut steps: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        std::iter::from_fn(move || {
            let first = steps.start;
            let run = steps.len().min(self.group_steps() - first % self.group_steps());
            steps.start += run;
            (run > 0).then(|| (self.scale_line(first), self.code_line(first)..self.code_line(first) + run))
        })
    }

    /// How many lines the steps before this one take, with their scales.
    pub(crate) fn lines_before(self, step: usize) -> usize {
        step + step.div_ceil(self.group_steps()) * self.scale_lines()
    }
}

/// The lowest bit of a line's `k`th code, in a channel's 32 bits. Neighbours lie 16 bits apart,
/// where dot-product instructions want a pair.
#[inline(always)]
pub(crate) const fn field_at(bits: u32, k: usize) -> u32 {
    k as u32 / 2 * bits + k as u32 % 2 * 16
}

impl fmt::Display for Coding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
