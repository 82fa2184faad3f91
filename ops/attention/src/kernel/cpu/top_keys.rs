//! Scoring and selecting the keys of sparse attention.
//!
//! A key lies in each lane and a head in each row, so the sum over the heads needs no reduction across lanes.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_gemm::tile::{Format, Kernel, PanelBuffer, RowBuffer, Start};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch};

use super::cache::Side;
use super::problem::{KvHead, Problem, Sequence};
use super::query_rows::{Origin, QueryRows};
use super::tile::lanes;
use super::{blocks, overlap};
use crate::TopKeys;
use crate::host::spec::Paged;
use crate::tiling::scratch::{TILE_VECTORS, TILE_WIDTH, TileRow};
use crate::tiling::top_keys::{CHUNK, ScoreScratch, TopKeysTiling};

pub(crate) fn top_keys(
    args: &TopKeys<View>,
    outputs: &mut [ViewMut],
    tiling: &TopKeysTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let &[pages, page_size, size] = args.k_cache.shape() else { unreachable!("it has been checked") };
    let keys = args.k_cache.reshape(&[pages, page_size, 1, size])?;
    let spec = args.spec(keys, keys.slice(3, 0..0)?);
    let problem = Problem::new(&spec, &tiling.extents, context.token())?;
    let indexer = Indexer { problem: &problem, batch: args.batch(), weights: args.weights, k: args.k };

    let longest = tiling.extents.longest.keys;
    let scores = workspace.take(tiling.scores);
    let mut slots = workspace.take_slots(tiling.slots);
    for block in blocks(0..args.q.shape()[0], tiling.block) {
        let most = block.clone().map(|token| indexer.scored(token)).max().unwrap_or(0);
        let chunks = most.div_ceil(CHUNK);
        let shared = ViewMut::new(scores, &[tiling.block, longest])?;
        context.for_each_with(tiling.score_split(block.len(), most), &mut slots, |task, mut slot| {
            let (first, chunk) = (block.start + task.start / chunks * tiling.tile, task.start % chunks);
            let tokens = first..block.end.min(first + tiling.tile);
            // SAFETY: no other task has this chunk of these tokens' rows.
            let row = |token: usize| unsafe { shared.claim_row(token - block.start) };
            Kernel::with(problem.token, &tiling.scratch.format, |kernel| {
                let mut scorer = Scorer::new(&indexer, kernel, tiling.scratch, &mut slot);
                scorer.score(tokens, chunk * CHUNK..(chunk + 1) * CHUNK, &row);
            });
        });

        let scores = &*scores;
        let mut ids = outputs[0].reborrow().slice(0, block.clone())?;
        context.for_rows_with(
            tiling.select_split(block.len()),
            [&mut ids],
            &mut slots,
            |rows, [ids], mut slot| {
                let ranks = slot.take(tiling.ranks);
                for row in rows {
                    let visible = indexer.visible(block.start + row);
                    select(&scores[row * longest..][..visible], ranks, ids.row(row));
                }
            },
        );
    }
    Ok(())
}

struct Indexer<'a> {
    problem: &'a Problem<'a>,
    batch: Paged<View<'a>>,
    weights: View<'a>,
    k: usize,
}

impl Indexer<'_> {
    /// How many keys a token sees. They are the first of its sequence.
    fn visible(&self, token: usize) -> usize {
        if token >= self.batch.tokens() {
            return 0;
        }
        let sequence = self.batch.sequence_of(token);
        self.problem.geometry(sequence).visible_from(token - self.batch.queries(sequence).start).end
    }

    /// How many of those need a score: none, if all will be chosen.
    fn scored(&self, token: usize) -> usize {
        Some(self.visible(token)).filter(|&visible| visible > self.k).unwrap_or(0)
    }
}

struct Scorer<'a> {
    indexer: &'a Indexer<'a>,
    format: Format,
    kernel: &'a Kernel,
    queries: RowBuffer<'a>,
    weights: &'a mut [f32],
    keys: RowBuffer<'a>,
    panels: PanelBuffer<'a>,
    products: &'a mut [TileRow],
    gathered: SpanMut<'a, u8>,
}

impl<'a> Scorer<'a> {
    fn new<'s: 'a>(
        indexer: &'a Indexer,
        kernel: &'a Kernel,
        scratch: ScoreScratch,
        slot: &mut Arena<'s>,
    ) -> Self {
        Self {
            indexer,
            format: scratch.format,
            kernel,
            queries: scratch.queries.take(slot),
            weights: slot.take(scratch.weights),
            keys: scratch.keys.take(slot),
            panels: scratch.panels.take(slot),
            products: slot.take(scratch.products),
            gathered: slot.take(scratch.gathered).into(),
        }
    }

    /// Writes the scores of a `chunk` of keys in the `row` of each token that needs them.
    fn score<'r>(
        &mut self,
        tokens: Range<usize>,
        chunk: Range<usize>,
        row: &dyn Fn(usize) -> SpanMut<'r, f32>,
    ) {
        let Indexer { problem, batch, .. } = self.indexer;
        let mut rest = overlap(tokens, 0..batch.tokens());
        while !rest.is_empty() {
            let index = batch.sequence_of(rest.start);
            let mut tokens = overlap(batch.queries(index), rest.clone());
            rest.start = tokens.end;
            // A later token sees no fewer keys.
            let Some(first) = tokens.clone().find(|&token| self.indexer.scored(token) > chunk.start) else {
                continue;
            };
            tokens.start = first;
            let keys = overlap(0..self.indexer.scored(tokens.end - 1), chunk.clone());

            let sequence = problem.sequence(index);
            self.stage_tokens(&tokens);
            for keys in blocks(keys, TILE_WIDTH) {
                self.pack_keys(&sequence, &keys);
                for (place, token) in tokens.clone().enumerate() {
                    self.score_token(place, row(token).slice(keys.clone()));
                }
            }
        }
    }

    fn stage_tokens(&mut self, tokens: &Range<usize>) {
        let Indexer { problem, weights, .. } = self.indexer;
        let heads = self.products.len();
        let q = &problem.spec.q;
        if heads > 0 {
            let rows = QueryRows::new(
                q,
                Origin { entry: 0, position: tokens.start },
                0..heads,
                &(0..tokens.len() * heads),
            );
            problem.stage_rows(rows, 0, [q.dtype(), self.format.dtype()], &mut self.queries, 0);
        }
        with_float!(weights.dtype(), T => dispatch!(problem.token, |simd| for (place, token) in tokens.clone().enumerate() {
            SpanMut::from(&mut self.weights[place * heads..][..heads]).convert_from(simd, weights.row::<T>(token));
        }))
    }

    fn pack_keys(&mut self, sequence: &Sequence, keys: &Range<usize>) {
        let problem = self.indexer.problem;
        let gathered = problem.extents.gathers.then(|| sequence.gather(problem, 0, keys, self.gathered));
        let kv = KvHead { sequence: gathered.as_ref().unwrap_or(sequence), head: 0 };
        problem.stage_block(kv, Side::Keys, keys.clone(), self.format.dtype(), &mut self.keys);
        let size = self.format.padded(problem.extents.size);
        self.panels.pack_rows_as_columns(self.kernel, &self.keys, 0..keys.len(), size);
    }

    /// Scores the packed keys for the token at a `place` among the staged ones.
    fn score_token(&mut self, place: usize, scores: SpanMut<f32>) {
        let problem = self.indexer.problem;
        let heads = self.products.len();
        let keys = self.panels.right(0..scores.len(), 0..self.format.padded(problem.extents.size));
        self.kernel.multiply(self.queries.left(place * heads), keys, self.products, Start::Zero);
        dispatch!(problem.token, |simd| {
            let scale = simd.splat(problem.scoring.scale);
            let mut sums = [simd.zero(); TILE_VECTORS];
            for (products, &weight) in self.products.iter().zip(&self.weights[place * heads..]) {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = simd
                        .zero()
                        .max(lanes(simd, products, vector) * scale)
                        .mul_add(simd.splat(weight), *sum);
                }
            }
            for (vector, sum) in sums.into_iter().enumerate() {
                scores.store(simd, vector * LANES, sum);
            }
        })
    }
}

/// An integer that orders as the score does, with both zeros equal and NaN above all else.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if score.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

/// Fills `ids` with the positions of the greatest scores. If it has room for all, the scores are not read.
fn select(scores: &[f32], ranks: &mut [u32], ids: SpanMut<i32>) {
    let k = ids.len();
    if scores.len() <= k {
        return (0..k).for_each(|id| ids.set(id, if id < scores.len() { id as i32 } else { -1 }));
    }
    let ranks = &mut ranks[..scores.len()];
    ranks.iter_mut().zip(scores).for_each(|(to, &score)| *to = rank(score));
    let (_, &mut least, others) = ranks.select_nth_unstable(scores.len() - k);
    let mut ties = 1 + others.iter().filter(|&&rank| rank == least).count();

    let mut count = 0;
    for (id, &score) in scores.iter().enumerate() {
        if count == k {
            break;
        }
        // An id that is not chosen is written over, which spares a branch that cannot be predicted.
        let is_tie = rank(score) == least && ties > 0;
        ids.set(count, id as i32);
        ties -= usize::from(is_tie);
        count += usize::from(is_tie || rank(score) > least);
    }
}
