//! The backward pass of block-sparse attention: the tiles of [`gradients`](super::gradients), with the query rows that have
//! chosen a block gathered into their lanes.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, Split, View, ViewMut, with_float};
use opwright_gemm::tile::{Kernel, Start};
use opwright_simd::{Simd, dispatch};

use super::backward::{clear_spare_rows, find_shifts};
use super::block_sparse::{NO_BLOCK, claim, share};
use super::gradients::{Gradients, Shared, Wanted};
use super::problem::{KvHead, Problem};
use super::tile::{Tile, lanes, set_lanes};
use super::{blocks, overlap};
use crate::BlockSparseAttentionBackward;
use crate::host::block_sparse::{Blocks, LowerSparse};
use crate::host::spec::{Lower, LowerBackward};
use crate::tiling::backward::fuses;
use crate::tiling::block_sparse::{BlockGradientsTiling, Choice};
use crate::tiling::geometry::Geometry;
use crate::tiling::scratch::{PREFILL_KEYS, TILE_VECTORS, TILE_WIDTH, TileRow};

pub(crate) fn backward(
    args: &BlockSparseAttentionBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &BlockGradientsTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let spec = args.spec();
    let problem = &Problem::new(&spec, &tiling.extents, context.token())?;
    let lists = Lists { problem, blocks: LowerSparse::blocks(args) };
    lists.blocks.check_contents(problem)?;

    let upstream = &args.upstream();
    let shifts = workspace.take(tiling.shifts);
    find_shifts(upstream, shifts, tiling.rows, context)?;
    clear_spare_rows(problem, outputs);

    let kv_heads = tiling.extents.kv_heads;
    let geometries = || (0..tiling.extents.sequences).map(|index| problem.geometry(index));
    let costs = || geometries().map(|geometry| geometry.queries as f64);
    let fused = fuses(tiling.workers, costs().sum::<f64>() * kv_heads as f64, costs().fold(0.0, f64::max));
    let task_ends = workspace.take(tiling.task_ends);
    let mut tasks = 0;
    for (end, geometry) in task_ends.iter_mut().zip(geometries()) {
        tasks += kv_heads * tiling.tasks(&geometry, fused);
        *end = tasks;
    }

    let widths = tiling.extents.size.div_ceil(TILE_WIDTH);
    let query_sums = ViewMut::new(workspace.take(tiling.query_sums), &[widths, shifts.len() * TILE_WIDTH])?;
    let choices = workspace.take(tiling.choices);
    lists.sort_all(choices, tiling.sort, context)?;

    let shared = Shared { problem, upstream, shifts, query_sums, outputs, grad_scores: None };
    let mut slots = workspace.take_slots(tiling.slots);
    context.for_each_with(Split::each(tasks, tiling.workers), &mut slots, |task, mut slot| {
        let index = task_ends.partition_point(|&end| end <= task.start);
        let task = task.start - index.checked_sub(1).map_or(0, |before| task_ends[before]);
        let sequence = &problem.sequence(index);
        let Geometry { queries, keys, .. } = sequence.geometry;
        let kv = KvHead { sequence, head: task % kv_heads };
        let span = task / kv_heads;
        let all_blocks = 0..keys.div_ceil(lists.blocks.size);
        let choices = &choices[lists.place(index, kv.head)];
        Kernel::with(problem.token, &tiling.scratch.format, |kernel| {
            let mut task = Task {
                gradients: Gradients::new(&shared, kv, kernel, &tiling.scratch, &mut slot),
                terms: slot.take(tiling.terms),
                problem,
                kernel,
                kv,
                visibility: tiling.visibility.with_lengths(queries, keys),
                block_size: lists.blocks.size,
            };
            match span.checked_sub(tiling.key_spans(&sequence.geometry)) {
                // SAFETY: no other task has this KV head.
                _ if fused => unsafe { task.run(all_blocks, 0..queries, choices, Wanted::All) },
                None => {
                    let own = overlap(all_blocks, span * tiling.span_blocks..(span + 1) * tiling.span_blocks);
                    // SAFETY: no other task writes the gradients of these keys.
                    unsafe { task.run(own, 0..0, choices, Wanted::KeysAndValues) }
                }
                Some(span) => {
                    let own =
                        overlap(0..queries, span * tiling.span_queries..(span + 1) * tiling.span_queries);
                    let choices = &mut slot.take(tiling.span_choices)[..own.len() * args.blocks.width()];
                    lists.sort(index, kv.head, own.clone(), choices);
                    let chosen = choices.chunk_by(|[a, _], [b, _]| a == b).map(|run| run[0][0]);
                    // SAFETY: no other task writes the gradients of these queries, and only they are among the choices.
                    unsafe {
                        task.run(chosen.filter(|&block| block != NO_BLOCK), own, choices, Wanted::Queries)
                    }
                }
            }
        });
    });
    Ok(())
}

/// Turns the lists around.
struct Lists<'a> {
    problem: &'a Problem<'a>,
    blocks: Blocks<View<'a>>,
}

impl Lists<'_> {
    /// Where the choices of one KV head of a sequence are among all.
    fn place(&self, sequence: usize, kv_head: usize) -> Range<usize> {
        let tokens = self.problem.tokens_of(sequence);
        let first = tokens.start * self.problem.extents.kv_heads + kv_head * tokens.len();
        let width = self.blocks.lists.width();
        first * width..(first + tokens.len()) * width
    }

    /// Fills `to` with the choices of some of a sequence's queries.
    fn sort(&self, sequence: usize, kv_head: usize, queries: Range<usize>, to: &mut [Choice]) {
        let first_token = self.problem.tokens_of(sequence).start;
        let choices = queries.flat_map(|query| {
            let list = (first_token + query) * self.problem.extents.kv_heads + kv_head;
            self.blocks.list(list).map(move |block| [block, query])
        });
        to.iter_mut().zip(choices).for_each(|(to, choice)| *to = choice);
        to.sort_unstable();
    }

    fn sort_all(&self, choices: &mut [Choice], split: Split, context: &Context) -> Result<()> {
        let kv_heads = self.problem.extents.kv_heads;
        let shared = share(choices)?;
        context.for_each(split, |items| {
            for item in items {
                let sequence = item / kv_heads;
                let kv_head = item % kv_heads;
                // SAFETY: no other item has this place.
                let to = unsafe { claim(&shared, self.place(sequence, kv_head)) };
                self.sort(sequence, kv_head, 0..self.problem.tokens_of(sequence).len(), to);
            }
        });
        Ok(())
    }
}

/// Some of the gradients of one KV head.
struct Task<'a> {
    gradients: Gradients<'a>,
    terms: &'a mut [TileRow],
    problem: &'a Problem<'a>,
    kernel: &'a Kernel,
    kv: KvHead<'a>,
    /// The sequence with its causality, which `kv` lacks.
    visibility: Geometry,
    block_size: usize,
}

impl Task<'_> {
    /// Visits the tiles of some blocks, in ascending order. It writes the gradients of `queries`, and those of the
    /// blocks' keys if they are wanted.
    ///
    /// # Safety
    /// No other thread may write the same gradients. If those of queries are wanted, all the choices must be by `queries`.
    unsafe fn run(
        &mut self,
        blocks: impl Iterator<Item = usize>,
        queries: Range<usize>,
        mut choices: &[Choice],
        wanted: Wanted,
    ) {
        let Geometry { group, keys, .. } = self.visibility;
        let query_rows = queries.start * group..queries.end * group;
        // SAFETY: the caller's promise.
        unsafe { self.gradients.clear_queries(&query_rows) };
        for block in blocks {
            choices = &choices[choices.partition_point(|&[chosen, _]| chosen < block)..];
            let own = &choices[..choices.partition_point(|&[chosen, _]| chosen == block)];
            let start = block * self.block_size;
            let end = start + self.block_size.min(keys - start);
            for first in (start..end).step_by(PREFILL_KEYS) {
                // A later query sees no fewer keys.
                let blind =
                    own.partition_point(|&[_, query]| self.visibility.visible_from(query).end <= first);
                // SAFETY: the caller's promise.
                unsafe { self.visit(first..end.min(first + PREFILL_KEYS), &own[blind..], wanted) };
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.gradients.store_queries(&query_rows) };
    }

    /// The tiles of some keys of a block, by the query rows of its `choices`. Its safety is that of [`Task::run`].
    unsafe fn visit(&mut self, keys: Range<usize>, choices: &[Choice], wanted: Wanted) {
        let of_keys = wanted != Wanted::Queries;
        let of_queries = wanted != Wanted::KeysAndValues;
        let kv = self.kv;
        let group = self.visibility.group;
        if of_keys {
            self.gradients.clear_keys(keys.len());
        }
        if !choices.is_empty() {
            self.gradients.load_block(keys.clone(), of_queries);
        }
        let mut all_rows = choices.iter().flat_map(|&[_, query]| query * group..(query + 1) * group);
        for tile in blocks(0..choices.len() * group, TILE_WIDTH) {
            let query_rows = &mut [0; TILE_WIDTH][..tile.len()];
            query_rows.iter_mut().zip(&mut all_rows).for_each(|(to, query_row)| *to = query_row);
            let rows = || query_rows.iter().map(|&query_row| kv.row(query_row));
            self.gradients.load_rows(
                rows(),
                |from| rows().map(move |row| with_float!(from.dtype(), T => from.row::<T>(row).cast())),
                of_keys,
            );

            let mut sequence = *kv.sequence;
            sequence.is_masked = self.hide_later_keys(query_rows, &keys);
            let tile = Tile {
                kv: KvHead { sequence: &sequence, ..kv },
                query_rows: 0..tile.len(),
                keys: keys.clone(),
            };
            self.gradients.differentiate(&tile, 0);
            if of_keys {
                self.add_to_keys(&tile);
            }
            if of_queries {
                // SAFETY: the caller's promise.
                unsafe { self.add_to_queries(&tile, query_rows) };
            }
        }
        if of_keys {
            // SAFETY: the caller's promise.
            unsafe { self.gradients.store_keys(keys) };
        }
    }

    /// Writes a tile's mask if the diagonal crosses it, and returns whether it does.
    fn hide_later_keys(&mut self, query_rows: &[usize], keys: &Range<usize>) -> bool {
        if self.visibility.visible(query_rows[0]).end >= keys.end {
            return false;
        }
        let mut seen = [0; TILE_WIDTH];
        for (seen, &query_row) in seen.iter_mut().zip(query_rows) {
            *seen = overlap(self.visibility.visible(query_row), keys.clone()).len() as u32;
        }
        for (key, row) in (0..).zip(&mut self.gradients.mask[..keys.len()]) {
            *row = seen.map(|seen| if key < seen { 0.0 } else { f32::NEG_INFINITY });
        }
        true
    }

    /// Each tile is summed apart. Every token may choose one block, and a single chain of so many terms would drift.
    fn add_to_keys(&mut self, tile: &Tile) {
        let terms = &mut self.terms[..tile.keys.len()];
        self.gradients.with_key_products(tile, 0, |left, right, sums| {
            self.kernel.multiply(left, right, terms, Start::Zero);
            dispatch!(self.problem.token, |simd| for (sums, terms) in sums.iter_mut().zip(&*terms) {
                add_row(simd, sums, terms);
            });
        });
    }

    /// # Safety
    /// The query rows must be this thread's.
    unsafe fn add_to_queries(&mut self, tile: &Tile, query_rows: &[usize]) {
        let terms = &mut self.terms[..query_rows.len()];
        self.gradients.with_query_products(tile, 0, |gradients, features, left, right| {
            self.kernel.multiply(left, right, terms, Start::Zero);
            dispatch!(self.problem.token, |simd| for (terms, &query_row) in terms.iter().zip(query_rows) {
                // SAFETY: the caller's promise, and the slice is dropped before the next is taken.
                let sums = unsafe { &mut gradients.query_sums(features, &(query_row..query_row + 1))[0] };
                add_row(simd, sums, terms);
            });
        });
    }
}

#[inline(always)]
fn add_row<S: Simd>(simd: S, sums: &mut TileRow, terms: &TileRow) {
    for vector in 0..TILE_VECTORS {
        set_lanes(simd, sums, vector, lanes(simd, sums, vector) + lanes(simd, terms, vector));
    }
}
