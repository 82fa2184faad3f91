//! How attention is cut up.
//!
//! A *unit* is one key head of one sequence. Its *columns* are all the queries that read that head,
//! position by position and within a position head by head, so its keys are loaded once for the
//! whole group. A unit with few columns is also cut along its keys into *chunks*, whose partial
//! results are merged. The kernel and the chunks depend on nothing but the unit's own shape, which
//! is why neither the batch nor the number of threads can change a result.

use std::ops::Range;

use opwright_core::{
    DType, Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_gemm::format::{self, LINE, PANEL};
use opwright_gemm::micro::{STRIP, STRIP_PANELS, Sums, input_dtype};

use crate::Attention;

/// The most columns of the narrow kernel. One more, and the wide kernel has a panel to fill.
pub(crate) const NARROW_COLUMNS: usize = PANEL;
/// Keys in a block of the narrow kernel. A longer one would start a short sequence's prefetching too late.
pub(crate) const NARROW_KEYS: usize = 2 * STRIP;
/// Keys in a block of the wide kernel: whole tiles of rows. The sums are reloaded once for each block.
pub(crate) const WIDE_KEYS: usize = 192;
/// Keys in a chunk of each kernel. Partial results then add a few percent to the memory traffic.
const NARROW_CHUNK: usize = 4 * NARROW_KEYS;
const WIDE_CHUNK: usize = 4 * WIDE_KEYS;
/// The most strips of columns that share one copy of each block of keys.
const MOST_STRIPS: usize = 8;

/// The extents of a call, and which keys each position can see.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub(crate) units: usize,
    /// Query heads for each key head.
    pub(crate) group: usize,
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) size: usize,
    pub(crate) value_size: usize,
    /// The first position sees the keys before this one. Wide enough not to overflow.
    horizon: i128,
    window: i128,
}

impl Geometry {
    fn new(args: &Attention<Layout>) -> Self {
        let (q, k) = (args.q.shape(), args.k.shape());
        let (queries, keys) = (q[2], k[2]);
        let offset = args.causal_offset.map_or(keys as i128 - queries as i128, i128::from);
        Self {
            units: k[0] * k[1],
            group: q[1] / k[1].max(1),
            queries,
            keys,
            size: q[3],
            value_size: args.v.width(),
            horizon: if args.causal { offset + 1 } else { keys as i128 },
            window: args.window.map_or(1 << 100, |window| window as i128),
        }
    }

    pub(crate) fn columns(&self) -> usize {
        self.queries * self.group
    }

    /// The keys that a column can see. Both ends only grow with the column.
    #[inline]
    pub(crate) fn visible(&self, column: usize) -> Range<usize> {
        let end = self.horizon + (column / self.group) as i128;
        let clamp = |key: i128| key.clamp(0, self.keys as i128) as usize;
        clamp(end - self.window)..clamp(end)
    }

    /// The keys that any of some columns can see.
    pub(crate) fn visible_to_any(&self, columns: &Range<usize>) -> Range<usize> {
        if columns.is_empty() {
            0..0
        } else {
            self.visible(columns.start).start..self.visible(columns.end - 1).end
        }
    }

    /// The row of `q` and of the output that a column of a unit stands for.
    #[inline]
    pub(crate) fn row(&self, unit: usize, column: usize) -> usize {
        (unit * self.group + column % self.group) * self.queries + column / self.group
    }
}

/// Rows that a kernel has converted, an odd number of lines apart so that they spread over the cache's sets.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) region: Region<u8>,
    pub(crate) stride: usize,
}

impl Rows {
    fn reserve(slot: &mut WorkspaceLayout, rows: usize, bytes: usize) -> Self {
        let stride = (bytes.div_ceil(LINE) | 1).saturating_mul(LINE);
        Self { region: slot.reserve(&[rows, stride]), stride }
    }
}

/// The scratch memory of the narrow kernel.
#[derive(Clone, Copy)]
pub(crate) struct NarrowScratch {
    pub(crate) queries: Rows,
    pub(crate) scores: Region<Sums>,
    pub(crate) weights: Region<[f32; NARROW_KEYS]>,
    pub(crate) values: Region<u8>,
    pub(crate) sums: Region<Sums>,
    pub(crate) row: Region<f32>,
}

impl NarrowScratch {
    fn reserve(slot: &mut WorkspaceLayout, geometry: &Geometry, columns: usize, dtype: DType) -> Self {
        Self {
            queries: Rows::reserve(slot, columns, geometry.size.saturating_mul(4)),
            scores: slot.reserve(&[NARROW_KEYS / STRIP, columns]),
            weights: slot.reserve(&[columns]),
            values: slot.reserve(&[NARROW_KEYS, STRIP, dtype.size()]),
            sums: slot.reserve(&[geometry.value_size.div_ceil(STRIP), columns]),
            row: slot.reserve(&[geometry.value_size]),
        }
    }
}

/// The scratch memory of the wide kernel.
#[derive(Clone, Copy)]
pub(crate) struct WideScratch {
    /// For each strip: its queries as panels, and its running maxima and totals above its sums.
    pub(crate) queries: Region<u8>,
    pub(crate) states: Region<Sums>,
    pub(crate) keys: Rows,
    pub(crate) values: Rows,
    pub(crate) mask: Region<Sums>,
    pub(crate) scores: Region<Sums>,
    pub(crate) weights: Region<f32>,
    pub(crate) rows: Rows,
}

impl WideScratch {
    fn reserve(
        slot: &mut WorkspaceLayout,
        geometry: &Geometry,
        strips: usize,
        compute: DType,
        masked: bool,
    ) -> Self {
        let (steps, key_steps) =
            (geometry.size.div_ceil(format::depth(compute)), WIDE_KEYS / format::depth(compute));
        Self {
            queries: slot.reserve(&[strips, STRIP_PANELS * LINE, steps]),
            states: slot.reserve(&[strips, geometry.value_size + 2]),
            keys: Rows::reserve(slot, WIDE_KEYS, steps.saturating_mul(4)),
            values: Rows::reserve(slot, key_steps, geometry.value_size.saturating_mul(4)),
            mask: slot.reserve(&[usize::from(masked), WIDE_KEYS]),
            scores: slot.reserve(&[WIDE_KEYS]),
            weights: slot.reserve(&[WIDE_KEYS, STRIP]),
            rows: Rows::reserve(slot, PANEL, geometry.value_size.saturating_mul(4)),
        }
    }
}

pub(crate) struct AttentionTiling {
    pub(crate) geometry: Geometry,
    /// Columns in a block, and how many blocks a unit has.
    pub(crate) block: usize,
    pub(crate) blocks: usize,
    /// Keys in a chunk, and the chunks that any column can see.
    pub(crate) chunk: usize,
    pub(crate) chunks: Range<usize>,
    /// Over units, then blocks, then chunks.
    pub(crate) attend: Split,
    /// Over the columns of every unit, if there are several chunks.
    pub(crate) merge: Option<Split>,
    pub(crate) partials: Region<f32>,
    pub(crate) slots: SlotsRegion,
    /// One row of merged sums, and the scratch for recomputing one column.
    pub(crate) merged: Region<f32>,
    pub(crate) repair: NarrowScratch,
    pub(crate) scratch: Scratch,
    workspace: WorkspaceLayout,
}

/// The kernel, as the scratch memory that it takes.
#[derive(Clone, Copy)]
pub(crate) enum Scratch {
    Narrow(NarrowScratch),
    Wide(WideScratch),
}

pub(crate) fn attention(
    args: &Attention<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<AttentionTiling> {
    let (geometry, dtype) = (Geometry::new(args), args.q.dtype());
    let (units, columns, features) =
        (geometry.units, geometry.columns(), geometry.size + geometry.value_size);
    let (seen, narrow) = (geometry.visible_to_any(&(0..columns)), columns <= NARROW_COLUMNS);
    let chunk = if narrow {
        NARROW_CHUNK
    } else if columns <= STRIP {
        WIDE_CHUNK
    } else {
        usize::MAX
    };
    let first = seen.start / chunk;
    let chunks = first..seen.end.div_ceil(chunk).max(first + 1);

    let elements = units as f64 * (seen.len() + 1) as f64 * features as f64;
    let workers = hardware
        .workers(Work { bytes: elements * dtype.size() as f64, flops: 2.0 * elements * columns as f64 });

    // A strip keeps its queries and sums in the second-level cache while the keys pass.
    let by_cache = hardware.cache / 2 / size_of::<Sums>() / features.max(1);
    let all_strips = columns.div_ceil(STRIP);
    let by_threads = if workers == 1 {
        all_strips
    } else {
        units.saturating_mul(all_strips) / (workers * Split::TASKS_PER_WORKER)
    };
    let strips = by_cache.min(by_threads).min(all_strips).clamp(1, MOST_STRIPS);
    let (block, blocks) = (strips * STRIP, all_strips.div_ceil(strips));

    // Consecutive chunks make one task, so that prefetching runs on from each into the next.
    let items = units.saturating_mul(blocks).saturating_mul(chunks.len());
    let attend = Split {
        tasks: if narrow { items.min(workers * 4 * Split::TASKS_PER_WORKER) } else { items },
        ..Split::each(items, workers)
    };
    let mut workspace = WorkspaceLayout::default();
    let split_chunks = if chunks.len() > 1 { chunks.len() } else { 0 };
    let partials = workspace.reserve(&[units, columns, split_chunks, geometry.value_size + 2]);
    let merge =
        (split_chunks > 0).then(|| Split::even(units * columns, Work::bytes(workspace.size()), hardware));

    let mut slot = WorkspaceLayout::default();
    let (merged, repair) =
        (slot.reserve(&[geometry.value_size]), NarrowScratch::reserve(&mut slot, &geometry, 1, dtype));
    let scratch = if narrow {
        Scratch::Narrow(NarrowScratch::reserve(&mut slot, &geometry, columns, dtype))
    } else {
        Scratch::Wide(WideScratch::reserve(
            &mut slot,
            &geometry,
            strips,
            input_dtype(hardware.isa, dtype),
            args.mask.is_some(),
        ))
    };
    let slots = workspace.reserve_slots(attend.workers.max(merge.map_or(0, |merge| merge.workers)), slot);
    Ok(AttentionTiling {
        geometry,
        block,
        blocks,
        chunk,
        chunks,
        attend,
        merge,
        partials,
        slots,
        merged,
        repair,
        scratch,
        workspace,
    })
}

impl Tiling for AttentionTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let (kernel, keys) = match self.scratch {
            Scratch::Narrow(_) => ("narrow", NARROW_KEYS),
            Scratch::Wide(_) => ("wide", WIDE_KEYS),
        };
        let attend = Phase::new("attend", kernel, self.attend)
            .block("columns", self.block.min(self.geometry.columns()))
            .block("keys", keys)
            .block("chunks", self.chunks.len());
        [attend]
            .into_iter()
            .chain(self.merge.map(|split| Phase::new("merge the chunks", "log_sum_exp", split)))
            .collect()
    }
}
