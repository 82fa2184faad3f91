//! Pooling windows. The forward passes share out the windows. The backward pass shares out *chunks* of tokens, whose size
//! follows from the window alone, so the weight's gradient has the same bits on any number of threads.

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_gemm::tile::Line;
use opwright_simd::LANES;

use crate::{PagedWindowPool, WindowPool, WindowPoolBackward};

/// The fewest tokens in a chunk.
const CHUNK: usize = 128;

pub(crate) struct PoolTiling {
    phase: &'static str,
    pub(crate) split: Split,
    /// Tokens in a chunk.
    pub(crate) chunk: usize,
    /// The weight as `[heads, window]`.
    pub(crate) weights: Region<f32>,
    /// For packed sequences, the windows of each and all before it.
    pub(crate) window_ends: Region<usize>,
    /// For paged ones, the slot and the number of each that writes.
    pub(crate) writers: Region<[usize; 2]>,
    /// Each chunk's part in the weight's gradient, as `[heads, window]`.
    pub(crate) partials: Region<f32>,
    pub(crate) slots: SlotsRegion,
    /// One head's features.
    pub(crate) sums: Region<Line>,
    /// One head's window, if the cache's rows are not dense.
    pub(crate) gathered: Region<u8>,
    workspace: WorkspaceLayout,
}

/// How many of each thing a call needs room for.
#[derive(Default)]
struct Counts {
    packed_sequences: usize,
    paged_sequences: usize,
    chunks: usize,
}

fn chunk(weight: &Layout) -> usize {
    // With at least a window in each chunk, the partial sums grow no faster than the tokens.
    weight.shape()[0].max(CHUNK)
}

fn tile(phase: &'static str, tokens: &Layout, weight: &Layout, split: Split, counts: Counts) -> PoolTiling {
    let gathered_rows = if tokens.has_dense_rows() { 0 } else { weight.shape()[0] };
    let mut slot = WorkspaceLayout::default();
    let sums = slot.reserve(&[tokens.width().div_ceil(LANES)]);
    let gathered = slot.reserve(&[gathered_rows, tokens.width(), tokens.dtype().size()]);
    let mut workspace = WorkspaceLayout::default();
    PoolTiling {
        phase,
        split,
        chunk: chunk(weight),
        weights: workspace.reserve(&[weight.len()]),
        window_ends: workspace.reserve(&[counts.packed_sequences]),
        writers: workspace.reserve(&[counts.paged_sequences]),
        partials: workspace.reserve(&[counts.chunks, weight.len()]),
        slots: workspace.reserve_slots(split.workers, slot),
        sums,
        gathered,
        workspace,
    }
}

/// That of reading so many windows.
fn work(windows: usize, tokens: &Layout, weight: &Layout) -> Work {
    let bytes = windows as f64 * weight.len() as f64 * tokens.width() as f64 * tokens.dtype().size() as f64;
    Work { bytes, flops: 0.0 }
}

pub(crate) fn forward(args: &WindowPool<Layout>, _: &[Layout], hardware: &Hardware) -> Result<PoolTiling> {
    let split = Split::even(args.rows, work(args.rows, &args.x, &args.weight), hardware);
    Ok(tile(
        "pool",
        &args.x,
        &args.weight,
        split,
        Counts { packed_sequences: args.ends.len(), ..Counts::default() },
    ))
}

pub(crate) fn paged(args: &PagedWindowPool<Layout>, _: &[Layout], hardware: &Hardware) -> Result<PoolTiling> {
    let sequences = args.slots.len();
    let split = Split::even(sequences, work(sequences, &args.cache, &args.weight), hardware);
    Ok(tile(
        "pool",
        &args.cache,
        &args.weight,
        split,
        Counts { paged_sequences: sequences, ..Counts::default() },
    ))
}

pub(crate) fn backward(
    args: &WindowPoolBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<PoolTiling> {
    let chunks = args.x.shape()[0].div_ceil(chunk(&args.weight));
    let split = Split::even(chunks, Work::bytes(args.x.bytes().saturating_mul(2)), hardware);
    let counts = Counts { packed_sequences: args.ends.len(), chunks, ..Counts::default() };
    Ok(tile("differentiate", &args.x, &args.weight, split, counts))
}

impl Tiling for PoolTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new(self.phase, "windows", self.split)]
    }
}
