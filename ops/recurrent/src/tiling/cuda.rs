//! The same operators on a GPU. No length comes back to the host, so grids are bounds.

use opwright_core::gpu::{Gpu, Grid, LANES};
use opwright_core::{Layout, Phase, Region, Result, Tiling, WorkspaceLayout, ensure};

use crate::host::batch::Batch;
use crate::kernel::cuda::params::{
    CHECK_THREADS, CONV_THREADS, CONV_TOKENS, SCAN_DEPTH, SCAN_FEATURES, SCAN_THREADS, SCAN_VARIANTS,
    SEQUENCE_WORDS,
};
use crate::{CausalConv, GatedDeltaRule, Mamba2Scan};

/// Kernels count along each axis in 32 bits, and add two such counts.
const LONGEST_AXIS: usize = 1 << 29;

pub(crate) struct RecurrentTiling {
    /// A lone sequence without `token_slots` needs no launch to check it.
    pub(crate) check: Option<CheckTiling>,
    pub(crate) grid: Grid,
    phase: Phase,
    workspace: WorkspaceLayout,
}

pub(crate) struct CheckTiling {
    pub(crate) sequences: Region<u32>,
    /// By slot.
    pub(crate) writers: Region<u32>,
    pub(crate) grid: Grid,
}

impl RecurrentTiling {
    fn new(batch: Batch<Layout>, states: &Layout, grid: Grid, phase: Phase) -> Self {
        let sequences = batch.slots.len();
        let mut workspace = WorkspaceLayout::default();
        let check = (sequences != 1 || batch.token_slots.is_some()).then(|| {
            let entries = sequences.max(batch.token_slots.map_or(1, |slots| slots.len())).max(1);
            CheckTiling {
                sequences: workspace.reserve(&[sequences + 1, SEQUENCE_WORDS as usize]),
                writers: workspace.reserve(&[states.shape()[0]]),
                grid: Grid::new(1, entries.next_multiple_of(LANES).min(CHECK_THREADS as usize)),
            }
        });
        Self { check, grid, phase, workspace }
    }
}

impl Batch<Layout> {
    /// With `ends`, the tokens after the last sequence count as one more.
    fn sequences_with_spare(&self) -> usize {
        self.slots.len() + usize::from(self.ends.is_some())
    }
}

fn check_axes(tensors: [(&str, &Layout); 3]) -> Result<()> {
    for (name, tensor) in tensors {
        let fits = tensor.shape().iter().all(|&extent| extent <= LONGEST_AXIS);
        ensure!(fits, Unsupported, name, "axes of at most 2^29, on a GPU", tensor);
    }
    Ok(())
}

pub(crate) fn causal_conv(args: &CausalConv<Layout>, _: &[Layout], _: &Gpu) -> Result<RecurrentTiling> {
    check_axes([("x", &args.x), ("states", &args.states), ("slots", &args.slots)])?;
    let batch = args.batch();
    let tokens = args.x.shape()[0];
    let decodes = tokens <= args.slots.len();
    let chunk = if decodes { 1 } else { CONV_TOKENS as usize };
    // Each sequence has one chunk, and one more for each multiple of a chunk that it passes.
    let chunks = batch.sequences_with_spare() + if batch.ends.is_some() { tokens / chunk } else { 0 };
    let blocks = chunks.saturating_mul(args.x.width().div_ceil(CONV_THREADS as usize));
    let grid = Grid::new(blocks, CONV_THREADS as usize).variant(decodes.into());
    let phase = grid.phase("convolve", "thread_of_channel").block("tokens", chunk);
    Ok(RecurrentTiling::new(batch, &args.states, grid, phase))
}

pub(crate) fn gated_delta_rule(
    args: &GatedDeltaRule<Layout>,
    _: &[Layout],
    _: &Gpu,
) -> Result<RecurrentTiling> {
    scan(args.batch(), ("k", &args.k), ("v", &args.v), &args.states)
}

pub(crate) fn mamba2_scan(args: &Mamba2Scan<Layout>, _: &[Layout], _: &Gpu) -> Result<RecurrentTiling> {
    scan(args.batch(), ("b", &args.b), ("x", &args.x), &args.states)
}

/// The keys are `[T, groups, depth]`, and the values `[T, heads, features]`.
fn scan(
    batch: Batch<Layout>,
    (keys_name, keys): (&str, &Layout),
    (values_name, values): (&str, &Layout),
    states: &Layout,
) -> Result<RecurrentTiling> {
    check_axes([(values_name, values), ("states", states), ("slots", &batch.slots)])?;
    let greatest_depth = (SCAN_DEPTH as usize) << (SCAN_VARIANTS - 1);
    let expected = || format!("a last axis of at most {greatest_depth}, on a GPU");
    ensure!(keys.width() <= greatest_depth, Unsupported, keys_name, expected(), keys);

    let variant = keys.width().div_ceil(SCAN_DEPTH as usize).next_power_of_two().ilog2() as usize;
    let parts = values.shape()[1].saturating_mul(values.width().div_ceil(SCAN_FEATURES as usize));
    let grid =
        Grid::new(batch.sequences_with_spare().saturating_mul(parts), SCAN_THREADS as usize).variant(variant);
    let phase = grid.phase("scan", "in_registers").block("features", SCAN_FEATURES as usize);
    Ok(RecurrentTiling::new(batch, states, grid, phase.block("depth", (SCAN_DEPTH as usize) << variant)))
}

impl Tiling for RecurrentTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let check = self.check.iter().map(|check| check.grid.phase("check the batch", "one_block"));
        check.chain([self.phase.clone()]).collect()
    }
}
