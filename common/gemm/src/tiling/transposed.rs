//! How `left^T * right` is cut up. A task owns a block of one group's result, and passes down the
//! group's rows a *slab* at a time.

use opwright_core::{Hardware, Layout, Phase, Region, SlotsRegion, Split, Work, WorkspaceLayout};

use crate::format::PANEL;
use crate::micro::{STRIP, Sums};

/// Steps in a slab. A strip of it then fits the first-level cache.
pub(crate) const SLAB: usize = 96;

/// The tiling of `out[g] = left[rows of g]^T * right[rows of g]`.
#[derive(Clone, Debug)]
pub struct Transposed {
    /// The side of a block, in whole strips, and how many blocks there are down and across a result.
    pub(crate) side: usize,
    pub(crate) blocks: [usize; 2],
    pub(crate) split: Split,
    pub(crate) slots: SlotsRegion,
    /// A slab of each operand, as panels.
    pub(crate) slabs: [Region<[f32; PANEL]>; 2],
    pub(crate) sums: Region<Sums>,
    pub(crate) totals: Region<f32>,
    pub(crate) accumulates: bool,
}

impl Transposed {
    /// Tiles the product of `[M, N]` and `[M, K]` in `groups`, and reserves its scratch memory.
    pub fn new(
        left: &Layout,
        right: &Layout,
        groups: usize,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Self {
        let (extents, result) = ([left.width(), right.width()], left.width() as f64 * right.width() as f64);
        let workers = hardware
            .workers(Work { bytes: 2.0 * groups as f64 * result, flops: 2.0 * left.rows() as f64 * result });
        // Without columns there are still the totals.
        let blocks = |side: usize| [extents[0].div_ceil(side), extents[1].div_ceil(side).max(1)];
        let tasks = |side| blocks(side).into_iter().fold(groups, usize::saturating_mul);
        // The sums take a quarter of the cache.
        let mut side = ((hardware.cache / 4 / size_of::<f32>()).isqrt() / STRIP).max(1) * STRIP;
        while side > STRIP && tasks(side) < 4 * (workers - 1) {
            side -= STRIP;
        }
        let (split, mut slot) = (Split::each(tasks(side), workers), WorkspaceLayout::default());
        let slabs = [(); 2].map(|()| slot.reserve(&[side / PANEL, SLAB + 1]));
        let (sums, totals) = (slot.reserve(&[side / STRIP, side]), slot.reserve(&[side]));
        Self {
            side,
            blocks: blocks(side),
            split,
            slots: workspace.reserve_slots(split.workers, slot),
            slabs,
            sums,
            totals,
            accumulates: false,
        }
    }

    /// Has it add to an output of `f32`, instead of overwriting one.
    #[must_use]
    pub fn accumulating(self, accumulates: bool) -> Self {
        Self { accumulates, ..self }
    }

    /// Describes it.
    pub fn phase(&self, name: &'static str) -> Phase {
        Phase::new(name, "transposed_tiles", self.split).block("side", self.side).block("steps", SLAB)
    }
}
