//! The delta rule and Mamba2. Each output feature of a head depends on one column or one row of its state, so a state is
//! cut into *tiles* that go through time on their own, in the first-level cache.

use opwright_core::{
    Hardware, Isa, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_simd::LANES;

use super::SlotUse;
use crate::host::batch::Batch;
use crate::{GatedDeltaRule, Mamba2Scan};

/// The tokens that are converted to f32 together, and then pass by each tile.
pub(crate) const CHUNK: usize = LANES;

/// Decoding is bound by memory, which is fastest in long runs. So a task has about this many states, or more.
const DECODE_RUN: usize = 16;

/// The columns in the delta rule's tile with AVX-512. Each vector of them takes three registers, so elsewhere it has one.
pub(crate) const WIDE_TILE: usize = 4 * LANES;

/// The axis of a state that has the output's features.
#[derive(Clone, Copy)]
pub(crate) enum Features {
    Rows,
    Columns,
}

/// How a head's state is cut.
#[derive(Clone, Copy)]
pub(crate) struct TileShape {
    pub(crate) axis: Features,
    /// The features in a tile: whole vectors.
    pub(crate) features: usize,
    /// The length of the other axis. A tile's rows are padded to whole vectors.
    pub(crate) depth: usize,
}

impl TileShape {
    /// Rows and columns.
    pub(crate) fn extents(self) -> [usize; 2] {
        match self.axis {
            Features::Rows => [self.features, self.depth],
            Features::Columns => [self.depth, self.features],
        }
    }
}

pub(crate) struct ScanTiling {
    /// Over the parts of every head of every sequence.
    pub(crate) split: Split,
    /// Whether a sequence's parts are consecutive, as in memory. If not, the sequences of a part are, so that a long one
    /// is shared among the tasks.
    pub(crate) by_sequence: bool,
    pub(crate) tile: TileShape,
    /// The features in a part of a head: whole tiles.
    pub(crate) part: usize,
    pub(crate) uses: Region<SlotUse>,
    pub(crate) slots: SlotsRegion,
    /// In a slot: a part of a state, tile after tile.
    pub(crate) state: Region<f32>,
    /// `[chunk, part]`: a chunk's values or inputs, each of which is replaced by its result.
    pub(crate) values: Region<f32>,
    /// `[chunk, vectors, depth]`, with `depth` padded: what else a token brings.
    pub(crate) operands: Region<f32>,
    workspace: WorkspaceLayout,
}

pub(crate) fn gated_delta_rule(
    args: &GatedDeltaRule<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<ScanTiling> {
    let is_wide = matches!(hardware.isa, Isa::Avx512 | Isa::Avx512Vnni | Isa::Avx512Bf16 | Isa::Amx);
    let features = if is_wide { WIDE_TILE } else { LANES };
    let tile = TileShape { axis: Features::Columns, features, depth: args.q.width() };
    // The query, the key, the decay, and the key times the decay.
    Ok(plan(args.batch(), &args.states, &outputs[0], tile, 4, hardware))
}

pub(crate) fn mamba2_scan(
    args: &Mamba2Scan<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<ScanTiling> {
    let depth = args.b.width().next_multiple_of(LANES);
    let tile = TileShape { axis: Features::Rows, features: LANES, depth };
    // B and C.
    Ok(plan(args.batch(), &args.states, &outputs[0], tile, 2, hardware))
}

fn plan(
    batch: Batch<Layout>,
    states: &Layout,
    out: &Layout,
    tile: TileShape,
    operands: usize,
    hardware: &Hardware,
) -> ScanTiling {
    let &[tokens, heads, features] = out.shape() else { unreachable!("`infer` gives three axes") };
    let state_len = heads as f64 * features as f64 * tile.depth as f64;
    let work = Work {
        bytes: 8.0 * batch.slots.len() as f64 * state_len + 2.0 * out.bytes() as f64,
        flops: 2.0 * operands.max(3) as f64 * tokens as f64 * state_len,
    };
    // Each part converts the tokens again, so heads are cut only if threads would go short. With `ends`, one
    // sequence may have all the work.
    let whole_heads = heads.saturating_mul(if batch.ends.is_some() { 1 } else { tokens });
    let wanted_parts = (2 * hardware.workers(work) - 1).div_ceil(whole_heads.max(1));
    let part = features.div_ceil(wanted_parts).max(1).next_multiple_of(tile.features);
    let items = batch.items(heads.saturating_mul(features.div_ceil(part)), out, states);
    let mut split = Split::even(items, work, hardware);
    let by_sequence = tokens <= batch.slots.len();
    if by_sequence {
        split.tasks =
            split.tasks.min((items / DECODE_RUN).next_multiple_of(split.workers).max(split.workers));
    }

    // A call without results only copies states, and its other axes may be of any length.
    let chunk = if out.is_empty() { 0 } else { CHUNK.min(tokens) };
    let mut slot = WorkspaceLayout::default();
    let state = slot.reserve(&[chunk.min(1), part, tile.depth]);
    let values = slot.reserve(&[chunk, part]);
    let operands = slot.reserve(&[chunk, operands, tile.depth.next_multiple_of(LANES)]);
    let mut workspace = WorkspaceLayout::default();
    let uses = batch.reserve_uses(&mut workspace);
    let slots = workspace.reserve_slots(split.workers, slot);
    ScanTiling { split, by_sequence, tile, part, uses, slots, state, values, operands, workspace }
}

impl Tiling for ScanTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let phase = Phase::new("scan", "recurrent", self.split);
        vec![phase.block("features", self.part).block("tile", self.tile.features).block("tokens", CHUNK)]
    }
}
