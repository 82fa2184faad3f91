//! A task is one head of one sequence.

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};

use crate::ScanBackward;

pub(crate) struct ScanBackwardTiling {
    pub(crate) split: Split,
    /// The tokens from one kept state to the next. The square root of all keeps the fewest at once.
    pub(crate) chunk: usize,
    pub(crate) slots: SlotsRegion,
    /// The state before each chunk.
    pub(crate) checkpoints: Region<f32>,
    /// For each token of one chunk: the decayed state, and then a row with `v - k @ S`.
    pub(crate) history: Region<f32>,
    /// The state, and then its gradient.
    pub(crate) current: Region<f32>,
    workspace: WorkspaceLayout,
}

pub(crate) fn plan(
    args: &ScanBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<ScanBackwardTiling> {
    let &[tokens, heads, key_size] = args.q.shape() else { unreachable!("q has been checked") };
    let value_size = args.v.width();
    let chunk = tokens.isqrt().max(1);
    let tasks = args.ends.len() * heads;
    let work = Work { bytes: 0.0, flops: 32.0 * args.q.len() as f64 * value_size as f64 };
    let split = Split::each(tasks, hardware.workers(work));

    let mut slot = WorkspaceLayout::default();
    let checkpoints = slot.reserve(&[tokens.div_ceil(chunk), key_size, value_size]);
    let history = slot.reserve(&[chunk, key_size + 1, value_size]);
    let current = slot.reserve(&[2, key_size, value_size]);
    let mut workspace = WorkspaceLayout::default();
    let slots = workspace.reserve_slots(split.workers, slot);
    Ok(ScanBackwardTiling { split, chunk, slots, checkpoints, history, current, workspace })
}

impl Tiling for ScanBackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("differentiate", "checkpoints", self.split).block("tokens", self.chunk)]
    }
}
