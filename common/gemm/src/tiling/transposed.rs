//! How `left^T * right` is cut up. A task owns a block of one group's result, and passes down the
//! group's rows KC at a time.

use opwright_core::{Hardware, Layout, Phase, Region, SlotsRegion, Split, Work, WorkspaceLayout};

use crate::tile::{Format, PanelsRegion, TransposedRegion};

/// The columns that are multiplied at once.
pub(crate) const NR: usize = 64;

/// The tiling of `out[g] = left[rows of g]^T * right[rows of g]`.
#[derive(Clone, Debug)]
pub struct Transposed {
    /// The side of a block, a multiple of [`NR`], and how many blocks there are down and across a result.
    pub(crate) side: usize,
    pub(crate) blocks: [usize; 2],
    pub(crate) split: Split,
    pub(crate) slots: SlotsRegion,
    pub(crate) format: Format,
    /// The rows that are copied at once, and their copies.
    pub(crate) kc: usize,
    pub(crate) left: TransposedRegion,
    pub(crate) right: PanelsRegion,
    pub(crate) sums: Region<[f32; NR]>,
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
        let mut side = ((hardware.cache / 4 / size_of::<f32>()).isqrt() / NR).max(1) * NR;
        while side > NR && tasks(side) < 4 * (workers - 1) {
            side -= NR;
        }
        let split = Split::each(tasks(side), workers);
        let format = Format::new(hardware.isa, left.dtype());
        let kc = format.kc(NR);
        let mut slot = WorkspaceLayout::default();
        let left = format.reserve_transposed(&mut slot, side, kc);
        // An odd number of lines from one panel to the next spreads them over the cache's sets.
        let right = format.reserve_panels(&mut slot, side, kc + format.depth());
        let (sums, totals) = (slot.reserve(&[side / NR, side]), slot.reserve(&[side]));
        Self {
            side,
            blocks: blocks(side),
            split,
            slots: workspace.reserve_slots(split.workers, slot),
            format,
            kc,
            left,
            right,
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
        Phase::new(name, "transposed_tiles", self.split).block("side", self.side).block("kc", self.kc)
    }
}
