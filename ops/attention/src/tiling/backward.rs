//! The backward pass. A *tile* is a block of keys and a strip of columns. A key's gradient sums its
//! tiles by ascending strip, and a query's by ascending block, however they are shared out.
//!
//! With units enough for the threads, a task is a unit, and each tile is visited once, for five
//! products. Otherwise each block and each strip is a task, and a tile is visited twice, for seven.

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_gemm::format::{self, LINE, PANEL};
use opwright_gemm::micro::{STRIP, STRIP_PANELS, Sums, input_dtype};

use super::geometry::{Extents, Geometry};
use super::scratch::{Rows, WIDE_KEYS};
use crate::host::spec::LowerBackward;

/// One of the two products of the forward pass: the scores (0), or the values' (1).
#[derive(Clone, Copy)]
pub(crate) struct SideScratch {
    /// The block's keys or values.
    pub(crate) block: Rows,
    /// The strip's queries or gradients: with a column in each lane, and with a feature in each lane.
    pub(crate) by_column: Region<u8>,
    pub(crate) by_feature: Region<u8>,
    /// A row for each key of the tile.
    pub(crate) products: Region<Sums>,
    /// For each strip of features, the gradient of each key or value in the block.
    pub(crate) sums: Region<Sums>,
}

#[derive(Clone, Copy)]
pub(crate) struct BackwardScratch {
    pub(crate) sides: [SideScratch; 2],
    pub(crate) staging: Rows,
    /// The block's keys, with a feature in each lane.
    pub(crate) key_panels: Region<u8>,
    pub(crate) mask: Region<Sums>,
    /// The gradients of the scores, with two keys in each lane, for bf16.
    pub(crate) paired: Region<Sums>,
}

/// The tiling of a backward pass.
pub struct BackwardTiling {
    pub(crate) extents: Extents,
    pub(crate) workers: usize,
    /// Over the rows of `q`.
    pub(crate) rows: Split,
    /// For each row of `q`, what is added to each of its `grad . value`.
    pub(crate) shifts: Region<f32>,
    /// For each sequence, its tasks and those of all before it.
    pub(crate) task_ends: Region<usize>,
    /// For each strip of features, the gradient of each column of each unit.
    pub(crate) query_sums: Region<f32>,
    pub(crate) slots: SlotsRegion,
    pub(crate) scratch: BackwardScratch,
    workspace: WorkspaceLayout,
}

pub(crate) fn backward(
    args: &impl LowerBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<BackwardTiling> {
    let spec = args.spec();
    let (extents, rows) = (Extents::new(&spec), spec.q.rows());
    let Work { bytes, flops } = extents.work();
    let workers = hardware.workers(Work { bytes: 2.0 * bytes, flops: 2.5 * flops });
    let depth = format::depth(input_dtype(hardware.isa, extents.stored));

    let (mut workspace, mut slot) = (WorkspaceLayout::default(), WorkspaceLayout::default());
    let sides = [extents.size, extents.value_size].map(|size| SideScratch {
        block: Rows::reserve(&mut slot, WIDE_KEYS, size.div_ceil(depth)),
        by_column: slot.reserve(&[STRIP_PANELS * LINE, size.div_ceil(depth)]),
        by_feature: slot.reserve(&[size.div_ceil(PANEL), STRIP / depth, LINE]),
        products: slot.reserve(&[WIDE_KEYS]),
        sums: slot.reserve(&[size.div_ceil(STRIP), WIDE_KEYS]),
    });
    let scratch = BackwardScratch {
        sides,
        staging: Rows::reserve(&mut slot, STRIP, extents.size.max(extents.value_size)),
        key_panels: slot.reserve(&[extents.size.div_ceil(PANEL), WIDE_KEYS / depth, LINE]),
        mask: slot.reserve(&[usize::from(spec.is_masked()), WIDE_KEYS]),
        paired: slot.reserve(&[depth - 1, WIDE_KEYS / 2]),
    };
    Ok(BackwardTiling {
        extents,
        workers,
        rows: Split::even(rows, Work::bytes(args.upstream().grad.bytes().saturating_mul(2)), hardware),
        shifts: workspace.reserve(&[rows]),
        task_ends: workspace.reserve(&[extents.sequences]),
        query_sums: workspace.reserve(&[extents.size.div_ceil(STRIP), rows, STRIP]),
        slots: workspace.reserve_slots(workers, slot),
        scratch,
        workspace,
    })
}

impl BackwardTiling {
    /// Whether whole units make the better tasks, given the cost of all of them and of the dearest.
    pub(crate) fn fuses(&self, total: f64, dearest: f64) -> bool {
        let share = total / self.workers as f64;
        self.workers == 1 || total == 0.0 || (share / dearest).ceil() * dearest <= 7.0 / 5.0 * share
    }

    /// The tasks of one unit.
    pub(crate) fn tasks(geometry: &Geometry, fused: bool) -> usize {
        if fused { 1 } else { geometry.keys.div_ceil(WIDE_KEYS) + geometry.columns().div_ceil(STRIP) }
    }
}

impl Tiling for BackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let (units, fused) = (self.extents.units(), self.fuses(self.extents.units() as f64, 1.0));
        let split =
            Split::each(units.saturating_mul(Self::tasks(&self.extents.typical, fused)), self.workers);
        let tiles = Phase::new("differentiate", if fused { "units" } else { "blocks_and_strips" }, split);
        vec![
            Phase::new("weigh the results", "rows", self.rows),
            tiles.block("columns", STRIP).block("keys", WIDE_KEYS),
        ]
    }
}
