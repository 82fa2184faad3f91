//! Scoring and selecting the blocks of block-sparse attention.
//!
//! A compressed key lies in each lane and a query row in each row, so the sum over a group's heads needs no reduction
//! across lanes.

use std::cmp::Reverse;
use std::ops::Range;

use opwright_core::{Arena, Context, Result, View, ViewMut, ensure};
use opwright_gemm::tile::{Format, Kernel, PanelBuffer, RowBuffer, Start};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch};

use super::backward::of_query;
use super::cache::Side;
use super::problem::{KvHead, Problem};
use super::tile::lanes;
use super::{blocks, overlap};
use crate::host::top_blocks::{LowerRanking, Ranking};
use crate::tiling::geometry::Geometry;
use crate::tiling::scratch::{TILE_WIDTH, TileRow};
use crate::tiling::top_blocks::{RankScratch, TopBlocksTiling};

pub(crate) fn top_blocks<'a>(
    args: &impl LowerRanking<View<'a>>,
    outputs: &mut [ViewMut],
    tiling: &TopBlocksTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let ranking = &args.ranking();
    let problem = &Problem::new(&ranking.spec, &tiling.extents, context.token())?;
    ranking.check_contents(problem)?;

    let kv_heads = tiling.extents.kv_heads;
    let used = problem.tokens();
    for row in used * kv_heads..outputs[0].rows() {
        fill(outputs[0].row(row), &[]);
    }
    let out = &outputs[0];
    let tiles = tiling.split.items / kv_heads;
    context.for_each_with(tiling.split, &mut workspace.take_slots(tiling.slots), |items, mut slot| {
        Kernel::with(problem.token, &tiling.scratch.format, |kernel| {
            let mut scorer = Scorer::new(problem, ranking, kernel, tiling.scratch, &mut slot);
            let probabilities = slot.take(tiling.scratch.probabilities);
            let candidates = slot.take(tiling.scratch.candidates);
            for item in items {
                let head = item / tiles;
                // Under a causal mask later tokens see more keys, so they go first.
                let first = (tiles - 1 - item % tiles) * tiling.tile;
                let mut rest = overlap(first..first + tiling.tile, 0..used);
                while !rest.is_empty() {
                    let index = problem.sequence_of(rest.start);
                    let all = problem.tokens_of(index);
                    let queries = rest.start - all.start..rest.end.min(all.end) - all.start;
                    rest.start += queries.len();

                    let sequence = &problem.sequence(index);
                    let keys = sequence.geometry.keys;
                    let blocks = ranking.blocks_of(index, keys);
                    scorer.score(KvHead { sequence, head }, &queries, probabilities);
                    for (place, query) in queries.enumerate() {
                        let chosen =
                            ranking.choose(query, &probabilities[place * keys..][..keys], blocks, candidates);
                        // SAFETY: no other item has this token and KV head.
                        fill(unsafe { out.claim_row((all.start + query) * kv_heads + head) }, chosen);
                    }
                }
            }
        });
    });
    Ok(())
}

/// A block's rank in the high half, and its number, inverted, in the low one. The greater is the better.
type Candidate = u64;

/// Scores are not negative, so their bits are in order. These two are above those of infinity.
const NAN_RANK: u32 = u32::MAX - 1;
const FORCED_RANK: u32 = u32::MAX;

/// Writes the numbers of the `chosen` blocks, and then -1.
fn fill(row: SpanMut<i32>, chosen: &[Candidate]) {
    (0..row.len()).for_each(|place| row.set(place, chosen.get(place).map_or(-1, |&block| !block as i32)));
}

impl Ranking<View<'_>> {
    fn check_contents(&self, problem: &Problem) -> Result<()> {
        if let Some(ends) = &self.block_ends {
            ends.indices(0).check_ends("block_ends", isize::MAX as usize)?;
        }
        for sequence in 0..problem.extents.sequences {
            let Geometry { queries, keys, .. } = problem.geometry(sequence);
            let masks =
                [("hidden", &self.hidden, keys), ("forced", &self.forced, self.blocks_of(sequence, keys))];
            for (name, mask, columns) in masks {
                let Some(mask) = mask else { continue };
                let expected = || format!("at least the shape [{queries}, {columns}] of sequence {sequence}");
                ensure!(
                    queries <= mask.rows() && columns <= mask.width(),
                    Shape,
                    name,
                    expected(),
                    mask.layout()
                );
            }
        }
        Ok(())
    }

    /// How many blocks a sequence of so many compressed keys has.
    fn blocks_of(&self, sequence: usize, keys: usize) -> usize {
        match &self.block_ends {
            Some(ends) => ends.indices(0).run(sequence).len(),
            None if keys == 0 => 0,
            // In strides, so that nothing overflows.
            None => (keys - 1 + self.window.div_ceil(self.stride)).div_ceil(self.block_size / self.stride),
        }
    }

    /// The score of a block, given the probabilities of its sequence's compressed keys.
    fn score(&self, block: usize, probabilities: &[f32]) -> f32 {
        let per_block = self.block_size / self.stride;
        let per_window = self.window / self.stride;
        let last = (block + 1).saturating_mul(per_block);
        let reach = per_block - 1 + per_window;
        let keys = block.saturating_mul(per_block).saturating_add(2).saturating_sub(per_window)
            ..last.saturating_add(1);
        overlap(keys, 0..probabilities.len()).fold(0.0, |sum, key| {
            // The ways in which an offset within the block and one within the window add up to this distance.
            let distance = last - key;
            let ways = (distance + 1).min(per_window).min(reach - distance);
            sum + ways as f32 * probabilities[key]
        })
    }

    /// The best of a sequence's `blocks` for one query, in order.
    fn choose<'c>(
        &self,
        query: usize,
        probabilities: &[f32],
        blocks: usize,
        candidates: &'c mut [Candidate],
    ) -> &'c [Candidate] {
        let forced = self.forced.as_ref().map(|forced| forced.row::<u8>(query));
        let reached = probabilities.len().div_ceil(self.block_size / self.stride) + 1;
        let ranked = if forced.is_some() { blocks } else { blocks.min(reached.max(self.count)) };
        let candidates = &mut candidates[..ranked];
        for (block, candidate) in candidates.iter_mut().enumerate() {
            let is_kept = block < self.keep_first || blocks - block <= self.keep_last;
            let rank = if is_kept || forced.is_some_and(|forced| forced.get(block) != 0) {
                FORCED_RANK
            } else {
                let score = self.score(block, probabilities);
                if score.is_nan() { NAN_RANK } else { score.to_bits() }
            };
            *candidate = u64::from(rank) << 32 | u64::from(!(block as u32));
        }
        let count = self.count.min(ranked);
        if count < ranked {
            candidates.select_nth_unstable_by_key(count, |&candidate| Reverse(candidate));
        }
        candidates[..count].sort_unstable_by_key(|&candidate| Reverse(candidate));
        &candidates[..count]
    }
}

struct Scorer<'a> {
    problem: &'a Problem<'a>,
    ranking: &'a Ranking<View<'a>>,
    format: Format,
    kernel: &'a Kernel,
    queries: RowBuffer<'a>,
    minus_lse: &'a mut [f32],
    keys: RowBuffer<'a>,
    panels: PanelBuffer<'a>,
    products: &'a mut [TileRow],
    gathered: SpanMut<'a, u8>,
}

impl<'a> Scorer<'a> {
    fn new<'s: 'a>(
        problem: &'a Problem,
        ranking: &'a Ranking<View>,
        kernel: &'a Kernel,
        scratch: RankScratch,
        slot: &mut Arena<'s>,
    ) -> Self {
        Self {
            problem,
            ranking,
            format: scratch.format,
            kernel,
            queries: scratch.queries.take(slot),
            minus_lse: slot.take(scratch.minus_lse),
            keys: scratch.keys.take(slot),
            panels: scratch.panels.take(slot),
            products: slot.take(scratch.products),
            gathered: slot.take(scratch.gathered).into(),
        }
    }

    /// Writes a row for each of some queries: the probability of each of the sequence's keys, summed over the group.
    fn score(&mut self, kv: KvHead, queries: &Range<usize>, probabilities: &mut [f32]) {
        let Geometry { group, keys: length, .. } = kv.sequence.geometry;
        let query_rows = queries.start * group..queries.end * group;
        self.problem.stage_queries(kv, &query_rows, self.format.dtype(), &mut self.queries, 0);
        for (to, query_row) in self.minus_lse.iter_mut().zip(query_rows.clone()) {
            // A query that saw nothing gets probabilities of zero.
            let lse = of_query(&self.ranking.lse, kv.row(query_row));
            *to = if lse == f32::NEG_INFINITY { lse } else { -lse };
        }
        let probabilities = &mut probabilities[..queries.len() * length];
        for keys in blocks(0..length, TILE_WIDTH) {
            let rows = probabilities.chunks_exact_mut(length).map(|row| &mut row[keys.clone()]);
            if self.hides_all(queries, &keys) {
                rows.for_each(|row| row.fill(0.0));
                continue;
            }
            self.multiply(kv, query_rows.len(), &keys);
            for ((place, query), row) in queries.clone().enumerate().zip(rows) {
                self.sum_group(place * group..(place + 1) * group, query, keys.start, row);
            }
        }
    }

    fn hides_all(&self, queries: &Range<usize>, keys: &Range<usize>) -> bool {
        self.ranking.hidden.as_ref().is_some_and(|hidden| {
            queries
                .clone()
                .all(|query| hidden.row::<u8>(query).slice(keys.clone()).iter().all(|flag| flag != 0))
        })
    }

    /// Multiplies the first staged query rows by a tile of keys.
    fn multiply(&mut self, kv: KvHead, query_rows: usize, keys: &Range<usize>) {
        let problem = self.problem;
        let gathered =
            problem.extents.gathers.then(|| kv.sequence.gather(problem, kv.head, keys, self.gathered));
        let kv = KvHead { sequence: gathered.as_ref().unwrap_or(kv.sequence), head: kv.head };
        problem.stage_block(kv, Side::Keys, keys.clone(), self.format.dtype(), &mut self.keys);
        let size = self.format.padded(problem.extents.size);
        self.panels.pack_rows_as_columns(self.kernel, &self.keys, 0..keys.len(), size);
        let right = self.panels.right(0..keys.len(), 0..size);
        self.kernel.multiply(self.queries.left(0), right, &mut self.products[..query_rows], Start::Zero);
    }

    /// Sums the probabilities in one query's `rows` of the products, for the keys from `first_key` on.
    fn sum_group(&self, rows: Range<usize>, query: usize, first_key: usize, to: &mut [f32]) {
        let scoring = self.problem.scoring;
        let hidden = self.ranking.hidden.as_ref().map(|hidden| hidden.row::<u8>(query).cast::<i8>());
        let to = SpanMut::from(to);
        dispatch!(self.problem.token, |simd| for at in (0..to.len()).step_by(LANES) {
            let mut sum = simd.zero();
            for (products, &minus_lse) in
                self.products[rows.clone()].iter().zip(&self.minus_lse[rows.clone()])
            {
                let score = scoring.adjust(simd, lanes(simd, products, at / LANES), None);
                sum = sum + scoring.probability(simd, score, simd.splat(minus_lse));
            }
            if let Some(hidden) = hidden {
                sum = Vector::select(hidden.load(simd, first_key + at).equal(simd.zero()), sum, simd.zero());
            }
            to.store(simd, at, sum);
        })
    }
}
