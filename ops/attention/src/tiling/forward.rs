//! The forward pass. A KV head with few query rows is also cut along its keys into *chunks*, whose partial
//! results are merged. The kernel and the chunks depend on nothing but the KV head's own shape, which
//! is why neither the batch nor the number of threads can change a result.
//!
//! For [`Hardware::invariant`], every query row goes through the decode kernel, in one chunk. That kernel sums each row
//! by itself, in blocks of keys that start at fixed multiples.

use std::ops::Range;

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_gemm::tile::{Format, Line};

use opwright_simd::LANES;

use super::geometry::{Extents, Geometry};
use super::scratch::{
    DECODE_KEYS, DECODE_ROWS, DecodeScratch, MOST_TILES, PREFILL_KEYS, PrefillScratch, TILE_WIDTH, TileRow,
};
use crate::host::spec::{Batch, Lower, Spec};

/// The fewest keys in a chunk of each kernel. Partial results then add a few percent to the memory traffic.
const DECODE_CHUNK: usize = 4 * DECODE_KEYS;
const PREFILL_CHUNK: usize = 4 * PREFILL_KEYS;
/// Chunks grow so that a KV head has at most about this many.
const MOST_CHUNKS: usize = 64;
/// The most query rows of a KV head that is cut into chunks: the heads of latent attention.
const CHUNKED_ROWS: usize = 2 * TILE_WIDTH;
/// Over up to so many keys of small heads, the prefill kernel is the faster one even with lanes to spare.
const SHORT_KEYS: usize = 64;
/// A task of short items does at least about this much of one or the other, which takes a few microseconds.
const TASK: Work = Work { bytes: 1e5, flops: 1e6 };
/// Sequences are taken in *waves* whose partial results fit this many bytes, or one by one.
const WAVE_BYTES: usize = 16 << 20;

/// How one sequence is cut into *items*: by heads, then blocks of query rows, then chunks.
pub(crate) struct Cut {
    pub(crate) decode: bool,
    /// KV heads in an item.
    pub(crate) heads: usize,
    pub(crate) blocks: usize,
    /// Keys in a chunk, and the chunks that any query row can see.
    pub(crate) chunk: usize,
    pub(crate) chunks: Range<usize>,
    pub(crate) items: usize,
    /// Rows of `q` that have to be merged: all or none.
    pub(crate) merged_rows: usize,
}

/// For a sequence and those before it in its wave: the items, the merged rows and the partial results.
pub(crate) type Totals = [usize; 3];

/// The tiling of a forward pass.
pub struct ForwardTiling {
    pub(crate) extents: Extents,
    /// Query rows in a block.
    pub(crate) block: usize,
    /// KV heads that the decode kernel takes together.
    heads: usize,
    /// The fewest query rows that the prefill kernel takes, if they have few keys.
    short_rows: usize,
    workers: usize,
    hardware: Hardware,
    pub(crate) totals: Region<Totals>,
    pub(crate) partials: Region<f32>,
    pub(crate) slots: SlotsRegion,
    /// One row of merged sums, and the scratch for recomputing one query row.
    pub(crate) merged: Region<Line>,
    pub(crate) repair: DecodeScratch,
    pub(crate) decode: Option<DecodeScratch>,
    pub(crate) prefill: Option<PrefillScratch>,
    workspace: WorkspaceLayout,
}

pub(crate) fn forward(args: &impl Lower<Layout>, _: &[Layout], hardware: &Hardware) -> Result<ForwardTiling> {
    Ok(tile(&args.spec(), hardware))
}

pub(super) fn tile(spec: &Spec<Layout>, hardware: &Hardware) -> ForwardTiling {
    tile_extents(spec, Extents::new(spec), hardware)
}

/// For a call whose sequences are not those of its batch.
pub(super) fn tile_extents(spec: &Spec<Layout>, extents: Extents, hardware: &Hardware) -> ForwardTiling {
    let Extents { longest, typical, kv_heads, group, .. } = extents;
    let (workers, features) = (hardware.workers(extents.work()), extents.size + extents.value_size);
    let wanted = workers * Split::TASKS_PER_WORKER;

    // A tile keeps its queries and sums in the second-level cache while the keys pass.
    let by_cache = hardware.cache / 2 / size_of::<TileRow>() / features.max(1);
    let by_threads =
        extents.all_kv_heads().saturating_mul(typical.query_rows().div_ceil(TILE_WIDTH)) / wanted;
    let tiles = if workers == 1 { by_cache } else { by_cache.min(by_threads) };
    let tiles = tiles.min(longest.query_rows().div_ceil(TILE_WIDTH)).clamp(1, MOST_TILES);

    // Where a token's heads lie side by side, one head alone is a few lines here and there. Taken
    // together they are read in order, with a block of keys and one of values in the cache.
    let paged =
        matches!(spec.batch, Batch::Paged(_)) || spec.ragged().is_some_and(|ragged| ragged.table.is_some());
    let head_axis = if paged { 2 } else { 1 };
    let adjacent = [spec.k, spec.v].iter().all(|cache| cache.strides()[head_axis] == cache.width() as isize);
    let by_cache = hardware.cache / 2 / DECODE_KEYS / (features * extents.stored.size()).max(1);
    let chunks = typical.keys.div_ceil(DECODE_CHUNK).min(MOST_CHUNKS);
    let by_threads =
        if workers == 1 { kv_heads } else { extents.all_kv_heads().saturating_mul(chunks) / (2 * workers) };
    let most = if adjacent && !extents.gathers { by_cache.min(by_threads).min(kv_heads).max(1) } else { 1 };
    let heads = kv_heads.div_ceil(kv_heads.div_ceil(most).max(1)).max(1);

    let chunked_queries = match longest.queries.min(CHUNKED_ROWS / group.max(1)) {
        _ if hardware.invariant => 0,
        queries if longest.keys <= DECODE_CHUNK || (extents.uniform && queries < longest.queries) => 0,
        queries => queries,
    };
    let width = extents.value_size + 2;
    let per_query = extents.heads().saturating_mul(longest.keys.div_ceil(DECODE_CHUNK).min(MOST_CHUNKS + 1));
    let all =
        extents.queries.min(chunked_queries.saturating_mul(extents.sequences)).saturating_mul(per_query);
    let partials =
        all.min(chunked_queries.saturating_mul(per_query).max(WAVE_BYTES / size_of::<f32>() / width));

    let (mut workspace, mut slot) = (WorkspaceLayout::default(), WorkspaceLayout::default());
    let (merged, repair) = (
        slot.reserve(&[extents.value_size.div_ceil(LANES)]),
        DecodeScratch::reserve(&mut slot, &extents, 1, 1),
    );
    let fewest_rows = if extents.uniform { longest.query_rows() } else { group };
    let decode = (fewest_rows <= DECODE_ROWS || hardware.invariant)
        .then(|| DecodeScratch::reserve(&mut slot, &extents, heads, longest.query_rows().min(DECODE_ROWS)));
    let format = Format::new(hardware.isa, extents.multiplied);
    // On Zen 5 the kernels tie near 11 rows for heads of 32, as the decode kernel reduces each score across lanes.
    let short_rows = (DECODE_ROWS / 2 + features / 20).min(DECODE_ROWS + 1);
    let prefill = (longest.query_rows() >= short_rows && !hardware.invariant)
        .then(|| PrefillScratch::reserve(&mut slot, &extents, tiles, format, spec.is_masked()));
    ForwardTiling {
        extents,
        block: if hardware.invariant { DECODE_ROWS } else { tiles * TILE_WIDTH },
        heads,
        short_rows,
        workers,
        hardware: *hardware,
        totals: workspace.reserve(&[extents.sequences]),
        partials: workspace.reserve(&[partials, width]),
        slots: workspace.reserve_slots(workers, slot),
        merged,
        repair,
        decode,
        prefill,
        workspace,
    }
}

impl ForwardTiling {
    pub(crate) fn cut(&self, geometry: &Geometry) -> Cut {
        let query_rows = geometry.query_rows();
        let seen = geometry.visible_to_any(&(0..query_rows));
        let is_short = seen.len() <= SHORT_KEYS && query_rows >= self.short_rows;
        let decode = (query_rows <= DECODE_ROWS && !is_short) || self.hardware.invariant;
        let least = if decode { DECODE_CHUNK } else { PREFILL_CHUNK };
        let chunk = if query_rows <= CHUNKED_ROWS && !self.hardware.invariant {
            seen.len().div_ceil(MOST_CHUNKS * least).max(1) * least
        } else {
            usize::MAX
        };
        let chunks = seen.start / chunk..seen.end.div_ceil(chunk).max(seen.start / chunk + 1);
        let (heads, blocks) = (if decode { self.heads } else { 1 }, query_rows.div_ceil(self.block));
        let items = self.extents.kv_heads.div_ceil(heads) * blocks * chunks.len();
        let merged_rows = if chunks.len() > 1 { self.extents.kv_heads * query_rows } else { 0 };
        Cut { decode, heads, blocks, chunk, chunks, items, merged_rows }
    }

    /// The keys that the decode kernel passes over for these visible ones.
    pub(crate) fn decoded_keys(&self, visible: Range<usize>) -> Range<usize> {
        let skipped =
            if self.hardware.invariant && !visible.is_empty() { visible.start % DECODE_KEYS } else { 0 };
        visible.start - skipped..visible.end
    }

    /// If all items are for the decode kernel, consecutive ones make one task, so that prefetching runs on from
    /// each into the next. So do those of short sequences, which would take longer to claim than to compute.
    pub(crate) fn attend_split(&self, items: usize, decode: bool) -> Split {
        let Work { bytes, flops } = self.extents.work();
        let by_work = ((bytes / TASK.bytes).max(flops / TASK.flops) as usize).max(2 * self.workers);
        let most = if decode { self.workers * 4 * Split::TASKS_PER_WORKER } else { usize::MAX };
        let tasks = if self.workers == 1 { 1 } else { by_work.min(most) }.min(items);
        Split { tasks, ..Split::each(items, self.workers) }
    }

    pub(crate) fn merge_split(&self, rows: usize, partials: usize) -> Split {
        let work = Work::bytes(partials.saturating_mul(4 * self.extents.value_size));
        let split = Split::even(rows, work, &self.hardware);
        Split { workers: split.workers.min(self.workers), ..split }
    }
}

impl Tiling for ForwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    /// Where lengths are inside tensors, it describes sequences that are all alike.
    fn phases(&self) -> Vec<Phase> {
        let (Extents { typical, sequences, .. }, cut) = (self.extents, self.cut(&self.extents.typical));
        let (kernel, keys) = if cut.decode { ("decode", DECODE_KEYS) } else { ("prefill", PREFILL_KEYS) };
        let attend =
            Phase::new("attend", kernel, self.attend_split(cut.items.saturating_mul(sequences), cut.decode))
                .block("heads", cut.heads)
                .block("query_rows", self.block.min(typical.query_rows()))
                .block("keys", keys)
                .block("chunks", cut.chunks.len());
        let attend = match self.prefill.filter(|_| !cut.decode) {
            Some(scratch) => attend.block("kr", scratch.format.k_multiple()),
            None => attend,
        };
        let rows = cut.merged_rows.saturating_mul(sequences);
        let merge = Phase::new(
            "merge the chunks",
            "log_sum_exp",
            self.merge_split(rows, rows.saturating_mul(cut.chunks.len())),
        );
        [attend, merge].into_iter().take(1 + usize::from(rows > 0)).collect()
    }
}
