//! The backward pass. A tile is a block of keys by [`TILE_WIDTH`] query rows. A key's gradient sums its tiles by
//! ascending query rows, and a query's by ascending keys, however they are shared out.
//!
//! With KV heads enough for the threads, each is a task, and each tile is visited once, for five products. Otherwise
//! each block of keys and each tile's query rows are a task, and a tile is visited twice, for seven.

use opwright_core::{
    DType, Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_gemm::tile::{Format, PanelsRegion, RowsRegion, TransposedRegion};

use super::geometry::{Extents, Geometry};
use super::scratch::{PREFILL_KEYS, TILE_WIDTH, TileRow};
use crate::host::spec::LowerBackward;

/// One of the two products of the forward pass: keys with queries, or values with the output's gradient.
pub(crate) struct SideScratch {
    /// The block's keys or values.
    pub(crate) block: RowsRegion,
    /// The tile's queries or gradients: with a query row in each lane, and with a feature in each lane.
    pub(crate) by_query: PanelsRegion,
    pub(crate) by_feature: PanelsRegion,
    /// A row for each key of the tile.
    pub(crate) products: Region<TileRow>,
    /// For each tile's width of features, the gradient of each key or value in the block.
    pub(crate) sums: Region<TileRow>,
}

pub(crate) struct BackwardScratch {
    pub(crate) format: Format,
    pub(crate) keys: SideScratch,
    pub(crate) values: SideScratch,
    pub(crate) staging: RowsRegion,
    /// The block's keys, with a feature in each lane.
    pub(crate) key_panels: PanelsRegion,
    pub(crate) mask: Region<TileRow>,
    /// For bf16, the gradients of the scores with two keys in each word.
    pub(crate) paired: Option<TransposedRegion>,
}

impl BackwardScratch {
    pub(super) fn reserve(
        slot: &mut WorkspaceLayout,
        extents: &Extents,
        format: Format,
        masked: bool,
    ) -> Self {
        let [keys, values] = [extents.size, extents.value_size].map(|size| SideScratch {
            block: format.reserve_rows(slot, PREFILL_KEYS, size),
            by_query: format.reserve_panels(slot, TILE_WIDTH, format.padded(size)),
            by_feature: format.reserve_panels(slot, size, TILE_WIDTH),
            products: slot.reserve(&[PREFILL_KEYS]),
            sums: slot.reserve(&[size.div_ceil(TILE_WIDTH), PREFILL_KEYS]),
        });
        Self {
            format,
            keys,
            values,
            staging: format.reserve_rows(slot, TILE_WIDTH, extents.size.max(extents.value_size)),
            key_panels: format.reserve_panels(slot, extents.size, PREFILL_KEYS),
            mask: slot.reserve(&[usize::from(masked), PREFILL_KEYS]),
            paired: (format.dtype() == DType::Bf16)
                .then(|| format.reserve_transposed(slot, TILE_WIDTH, PREFILL_KEYS)),
        }
    }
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
    /// For each tile's width of features, the gradient of each query row of each KV head.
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
    let format = Format::new(hardware.isa, extents.stored);

    let (mut workspace, mut slot) = (WorkspaceLayout::default(), WorkspaceLayout::default());
    let scratch = BackwardScratch::reserve(&mut slot, &extents, format, spec.is_masked());
    Ok(BackwardTiling {
        extents,
        workers,
        rows: Split::even(rows, Work::bytes(args.upstream().grad.bytes().saturating_mul(2)), hardware),
        shifts: workspace.reserve(&[rows]),
        task_ends: workspace.reserve(&[extents.sequences]),
        query_sums: workspace.reserve(&[extents.size.div_ceil(TILE_WIDTH), rows, TILE_WIDTH]),
        slots: workspace.reserve_slots(workers, slot),
        scratch,
        workspace,
    })
}

/// Whether whole KV heads make the better tasks, given the cost of all of them and of the dearest.
pub(crate) fn fuses(workers: usize, total: f64, dearest: f64) -> bool {
    let share = total / workers as f64;
    workers == 1 || total == 0.0 || (share / dearest).ceil() * dearest <= 7.0 / 5.0 * share
}

impl BackwardTiling {
    /// The tasks of one KV head.
    pub(crate) fn tasks(geometry: &Geometry, fused: bool) -> usize {
        if fused {
            1
        } else {
            geometry.keys.div_ceil(PREFILL_KEYS) + geometry.query_rows().div_ceil(TILE_WIDTH)
        }
    }
}

impl Tiling for BackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let (all_kv_heads, fused) =
            (self.extents.all_kv_heads(), fuses(self.workers, self.extents.all_kv_heads() as f64, 1.0));
        let split =
            Split::each(all_kv_heads.saturating_mul(Self::tasks(&self.extents.typical, fused)), self.workers);
        let tiles =
            Phase::new("differentiate", if fused { "whole_heads" } else { "keys_then_queries" }, split);
        vec![
            Phase::new("weigh the results", "rows", self.rows),
            tiles
                .block("query_rows", TILE_WIDTH)
                .block("keys", PREFILL_KEYS)
                .block("kr", self.scratch.format.k_multiple()),
        ]
    }
}
