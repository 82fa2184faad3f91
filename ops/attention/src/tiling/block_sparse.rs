//! Block-sparse attention. The forward pass makes each token and KV head a sequence, whose keys are those of its list.
//!
//! The backward pass turns the lists around. Its tiles are a block of keys by the query rows that have chosen it, so they
//! are full however small a group of heads is. A key's gradient sums them by ascending query rows, and a query's by
//! ascending blocks, however they are shared out. As in dense attention a KV head is one task if there are enough of them.
//! Otherwise each *span* of its keys and each of its queries is one.

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_gemm::tile::Format;

use super::backward::{BackwardScratch, fuses};
use super::forward::{ForwardTiling, tile_extents};
use super::geometry::{Extents, Geometry};
use super::scratch::{PREFILL_KEYS, TILE_WIDTH, TileRow};
use crate::BlockSparseAttentionBackward;
use crate::host::block_sparse::LowerSparse;
use crate::host::spec::{Lower, Options, Spec};

/// The most keys that one list can have.
pub(crate) fn most_selected_keys(args: &impl LowerSparse<Layout>) -> usize {
    let blocks = args.blocks();
    blocks.lists.width().saturating_mul(blocks.size.min(Extents::new(&args.spec()).longest.keys))
}

/// Those of the same call without causality.
fn unmasked_extents(spec: &Spec<Layout>) -> Extents {
    Extents::new(&Spec { options: Options::plain(false, spec.options.scale), ..*spec })
}

/// Those of a batch with a sequence for each list.
fn selected_extents(args: &impl LowerSparse<Layout>) -> Extents {
    let batch = unmasked_extents(&args.spec());
    let lists = args.blocks().lists.rows();
    let one = batch.longest.with_lengths(1, most_selected_keys(args));
    Extents { sequences: lists, kv_heads: 1, queries: lists, longest: one, typical: one, ..batch }
}

/// The tiling of the forward pass.
pub struct BlockSparseTiling {
    /// Those of the caller's sequences.
    pub(crate) batch: Extents,
    /// Over the lists.
    pub(crate) sort: Split,
    /// Each list in ascending order.
    pub(crate) sorted: Region<usize>,
    pub(crate) attention: ForwardTiling,
    pub(crate) attention_workspace: Region<u8>,
    workspace: WorkspaceLayout,
}

pub(crate) fn forward(
    args: &impl LowerSparse<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<BlockSparseTiling> {
    let spec = args.spec();
    let lists = args.blocks().lists;
    let attention = tile_extents(&spec, selected_extents(args), hardware);
    let mut workspace = WorkspaceLayout::default();
    Ok(BlockSparseTiling {
        batch: Extents::new(&spec),
        sort: Split::even(lists.rows(), sorting(&lists), hardware),
        sorted: workspace.reserve(&[lists.len()]),
        attention_workspace: workspace.reserve(&[attention.workspace()]),
        attention,
        workspace,
    })
}

/// Each entry takes about as long as a cache line does to read.
fn sorting(lists: &Layout) -> Work {
    Work::bytes(lists.len().saturating_mul(64))
}

impl Tiling for BlockSparseTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        [Phase::new("sort the lists", "rows", self.sort)].into_iter().chain(self.attention.phases()).collect()
    }
}

/// A block, and a query of its sequence that has listed it. They sort by blocks first.
pub(crate) type Choice = [usize; 2];

pub(crate) struct BlockGradientsTiling {
    /// Without causality, which a tile's mask brings.
    pub(crate) extents: Extents,
    /// Which keys a query can see. Its lengths mean nothing.
    pub(crate) visibility: Geometry,
    pub(crate) workers: usize,
    /// Over the rows of `q`, and over the KV heads of all sequences.
    pub(crate) rows: Split,
    pub(crate) sort: Split,
    block_size: usize,
    /// Blocks in a span of keys, and tokens in a span of queries.
    pub(crate) span_blocks: usize,
    pub(crate) span_queries: usize,
    /// As in [`BackwardTiling`](super::backward::BackwardTiling).
    pub(crate) shifts: Region<f32>,
    pub(crate) task_ends: Region<usize>,
    pub(crate) query_sums: Region<f32>,
    /// Those of each KV head of each sequence, sorted.
    pub(crate) choices: Region<Choice>,
    pub(crate) slots: SlotsRegion,
    pub(crate) scratch: BackwardScratch,
    /// One tile's part in the gradients of its keys or of its queries, for a tile's width of features.
    pub(crate) terms: Region<TileRow>,
    /// Those of one span of queries, sorted.
    pub(crate) span_choices: Region<Choice>,
    workspace: WorkspaceLayout,
}

pub(crate) fn backward(
    args: &BlockSparseAttentionBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<BlockGradientsTiling> {
    let spec = args.spec();
    let extents = unmasked_extents(&spec);
    let rows = args.q.rows();
    let Work { bytes, flops } = selected_extents(args).work();
    let written = args.k.bytes() as f64 + args.v.bytes() as f64;
    let workers = hardware.workers(Work { bytes: 2.0 * bytes + written, flops: 2.5 * flops });
    // The longer a span, the more of its queries share each block that it loads.
    let span_queries =
        args.blocks.rows().div_ceil(workers * Split::TASKS_PER_WORKER).min(extents.queries).max(1);

    let mut slot = WorkspaceLayout::default();
    let format = Format::new(hardware.isa, extents.stored);
    let scratch = BackwardScratch::reserve(&mut slot, &extents, format, args.causal);
    let terms = slot.reserve(&[PREFILL_KEYS.max(TILE_WIDTH)]);
    let span_choices = slot.reserve(&[usize::from(workers > 1), span_queries, args.blocks.width()]);
    let mut workspace = WorkspaceLayout::default();
    Ok(BlockGradientsTiling {
        extents,
        visibility: Extents::new(&spec).visibility,
        workers,
        rows: Split::even(rows, Work::bytes(args.grad.bytes().saturating_mul(2)), hardware),
        sort: Split::even(extents.all_kv_heads(), sorting(&args.blocks), hardware),
        block_size: args.block_size,
        span_blocks: TILE_WIDTH.div_ceil(args.block_size),
        span_queries,
        shifts: workspace.reserve(&[rows]),
        task_ends: workspace.reserve(&[extents.sequences]),
        query_sums: workspace.reserve(&[extents.size.div_ceil(TILE_WIDTH), rows, TILE_WIDTH]),
        choices: workspace.reserve(&[args.blocks.len()]),
        slots: workspace.reserve_slots(workers, slot),
        scratch,
        terms,
        span_choices,
        workspace,
    })
}

impl BlockGradientsTiling {
    pub(crate) fn key_spans(&self, geometry: &Geometry) -> usize {
        geometry.keys.div_ceil(self.block_size).div_ceil(self.span_blocks)
    }

    /// The tasks of one KV head.
    pub(crate) fn tasks(&self, geometry: &Geometry, fused: bool) -> usize {
        if fused { 1 } else { self.key_spans(geometry) + geometry.queries.div_ceil(self.span_queries) }
    }
}

impl Tiling for BlockGradientsTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let all_kv_heads = self.extents.all_kv_heads();
        let fused = fuses(self.workers, all_kv_heads as f64, 1.0);
        let split =
            Split::each(all_kv_heads.saturating_mul(self.tasks(&self.extents.typical, fused)), self.workers);
        vec![
            Phase::new("weigh the results", "rows", self.rows),
            Phase::new("list each block's queries", "sort", self.sort),
            Phase::new("differentiate", if fused { "whole_heads" } else { "keys_then_queries" }, split)
                .block("query_rows", TILE_WIDTH)
                .block("keys", self.block_size.min(PREFILL_KEYS)),
        ]
    }
}
