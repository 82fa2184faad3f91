//! An item is a block of one sequence's channels.

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_simd::LANES;

use super::SlotUse;
use crate::CausalConv;

/// The channels that the kernel sums side by side.
pub(crate) const UNROLL: usize = 4 * LANES;
/// The most channels in a block: with four taps, its weights and its window stay in the first-level cache.
const MAX_BLOCK: usize = 512;
/// The tokens that enter the window together, unless a state is longer.
const CHUNK: usize = 16;

pub(crate) struct ConvTiling {
    /// Over blocks, and within each over sequences, so that a long sequence is shared among the tasks.
    pub(crate) split: Split,
    /// In channels: a multiple of [`UNROLL`].
    pub(crate) block: usize,
    pub(crate) chunk: usize,
    pub(crate) uses: Region<SlotUse>,
    pub(crate) slots: SlotsRegion,
    /// In a slot: `[W, block]` of the weight's dtype.
    pub(crate) transposed: Region<u8>,
    /// `[1 + W, block]`: the bias, and then the taps.
    pub(crate) coefficients: Region<f32>,
    /// `[L + chunk, block]` of x's dtype.
    pub(crate) window: Region<u8>,
    workspace: WorkspaceLayout,
}

pub(crate) fn plan(args: &CausalConv<Layout>, outputs: &[Layout], hardware: &Hardware) -> Result<ConvTiling> {
    let CausalConv { x, weight, states, .. } = args;
    let (tokens, channels) = (x.rows(), x.width());
    let (taps, history) = (weight.width(), states.width());
    let state_bytes = args.slots.len() as f64 * channels as f64 * history as f64 * x.dtype().size() as f64;
    let work = Work {
        bytes: 2.0 * (x.bytes() as f64 + state_bytes) + weight.bytes() as f64,
        flops: 2.0 * x.len() as f64 * taps as f64,
    };
    let block = channels.div_ceil(hardware.workers(work)).clamp(1, MAX_BLOCK).next_multiple_of(UNROLL);
    let batch = args.batch();
    let split = Split::even(batch.items(channels.div_ceil(block), &outputs[0], states), work, hardware);
    let chunk = CHUNK.max(history).min(tokens);

    // A call without elements only copies states, and its other axes may be of any length.
    let width = if x.is_empty() { 0 } else { block };
    let mut slot = WorkspaceLayout::default();
    let transposed = slot.reserve(&[taps, width, weight.dtype().size()]);
    let coefficients = slot.reserve(&[1 + taps, width]);
    let window = slot.reserve(&[history + chunk, width, x.dtype().size()]);
    let mut workspace = WorkspaceLayout::default();
    let uses = batch.reserve_uses(&mut workspace);
    let slots = workspace.reserve_slots(split.workers, slot);
    Ok(ConvTiling { split, block, chunk, uses, slots, transposed, coefficients, window, workspace })
}

impl Tiling for ConvTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![
            Phase::new("convolve", "window", self.split)
                .block("channels", self.block)
                .block("tokens", self.chunk),
        ]
    }
}
