//! The kernels for runs that have a [step](crate::precision) each: [`pack`] writes their operands, a [`tile`] multiplies
//! them, and a [`word`] is what differs between integers and floats.
//!
//! Zen 4 and 5 have two adders that idle beside their two multipliers. Winograd's inner product (1968) puts them to work:
//!
//! ```text
//! x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
//! ```
//!
//! The last two terms depend on one operand each, so they are summed once as it is packed, into its *correction*. The
//! first third of a run is paired with the second in this way, and the last is multiplied as usual. Three terms then take
//! two multiply-adds and two additions. Integers wrap, so their sums are the same with it as without.

mod pack;
mod tile;
mod word;

use opwright_core::Isa;
use opwright_simd::LANES;

pub(crate) use self::tile::RightRuns;
use crate::precision::{Precision, RUN_WORDS};
use crate::tile::Line;

/// A run of one row, and a line that has its step and its correction. Odd numbers of lines spread over the cache's sets.
pub(crate) type LeftRun = [f32; RUN_WORDS + LANES];
/// A run of one panel, and then a line for each of those.
pub(crate) type RightRun = [Line; RIGHT_LINES];
pub(crate) const RIGHT_LINES: usize = RUN_WORDS + 3;
const STEP: usize = RUN_WORDS;
const CORRECTION: usize = RUN_WORDS + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaledKernel {
    Int16,
    WinogradInt16,
    WinogradF32,
}

impl ScaledKernel {
    /// The one that beats plain `f32` on `isa` at this precision, if any does.
    pub(crate) fn new(isa: Isa, precision: Precision) -> Option<Self> {
        // Only AMD's processors choose this set. Intel's add and multiply on the same two ports.
        let has_adders = isa == Isa::Avx512Bf16;
        match precision {
            Precision::Int16 if has_adders => Some(Self::WinogradInt16),
            Precision::Int16 => Some(Self::Int16),
            Precision::Winograd if has_adders => Some(Self::WinogradF32),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Int16 => "dot_int16_pairs",
            Self::WinogradInt16 => "winograd_int16",
            Self::WinogradF32 => "winograd_f32",
        }
    }

    /// The values of k in a word.
    pub(crate) fn depth(self) -> usize {
        if self == Self::WinogradF32 { 1 } else { 2 }
    }
}
