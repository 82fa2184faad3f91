//! The kernel for a few query rows, which is bound by reading the keys and values.
//!
//! Both are read once, where they lie, for all the query rows: keys by inner products, and values as
//! the plain right operand of a tile. Reading a block's keys prefetches its values, and reading
//! those the next keys. Several heads can take turns on each block, so that memory which holds them
//! side by side is fetched in order.

use std::ops::Range;

use opwright_core::{Arena, DType, bf16};
use opwright_gemm::tile::{Columns, InPlaceKernel, Left, PlainRows, RowBuffer, Run, Walk};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::blocks;
use super::cache::{Cache, Side};
use super::finish::Partials;
use super::mask::{MaskRow, clear};
use super::problem::{KvHead, Problem, Sequence};
use super::scoring::{Scoring, hide_outside};
use crate::tiling::scratch::{DECODE_KEYS, DECODE_ROWS, DecodeScratch, TILE_WIDTH, TileRow};

/// Its rows are the query rows of each head in turn.
pub(super) struct Decode<'a> {
    problem: &'a Problem<'a>,
    kernel: InPlaceKernel,
    queries: RowBuffer<'a>,
    /// Each row's running softmax: the greatest score in every lane, and the total spread over the lanes.
    states: &'a mut [[[f32; LANES]; 2]],
    /// For each tile's width of keys, one head's query rows.
    scores: &'a mut [TileRow],
    /// For each row, in the type that the kernel reads.
    weights: &'a mut [[f32; DECODE_KEYS]],
    values: &'a mut [u8],
    /// For each head and each tile's width of the values' features, the query rows.
    sums: &'a mut [TileRow],
    gathered: SpanMut<'a, u8>,
    /// One query row's mask for one block, where it has to be computed.
    mask: &'a mut [f32],
}

/// One head's turn on one block of keys.
struct Turn<'a> {
    kv: KvHead<'a>,
    /// Its sequence as it lies in memory, if the block has been gathered.
    source: Option<&'a Sequence<'a>>,
    /// Which of the heads that take turns it is.
    index: usize,
    heads: &'a Range<usize>,
    query_rows: &'a Range<usize>,
    block: &'a Range<usize>,
}

impl Turn<'_> {
    fn rows(&self) -> Range<usize> {
        self.index * self.query_rows.len()..(self.index + 1) * self.query_rows.len()
    }

    /// The walk over this head's share of a whole block from `first` on, for one of its `calls`. No walk finds
    /// keys that have been picked, so those are asked for at once.
    fn walk(&self, cache: &Cache, first: usize, call: usize, calls: usize) -> Walk {
        if cache.is_picked() {
            let key = |call| first + (self.index * calls + call) * DECODE_KEYS / (self.heads.len() * calls);
            cache.prefetch(self.heads, key(call)..key(call + 1));
            return Walk::straight([cache.start(self.kv.head); Walk::STREAMS], 0);
        }
        let share = DECODE_KEYS / Walk::STREAMS;
        let first = first + (self.index * calls + call) * share / (self.heads.len() * calls);
        cache.walk(self.heads, std::array::from_fn(|stream| first + stream * share))
    }

    /// A block that has been gathered is in the cache already, so its calls prefetch the next one, if it is in strips.
    #[inline]
    fn walk_source(&self, side: Side, call: usize, calls: usize) -> Option<Walk> {
        self.source?.cache(side).walk_strips(self.kv.head, self.block.end, call, calls)
    }
}

impl<'a> Decode<'a> {
    pub(super) fn new<'s: 'a>(problem: &'a Problem, scratch: DecodeScratch, slot: &mut Arena<'s>) -> Self {
        Self {
            problem,
            kernel: InPlaceKernel::new(problem.token, problem.extents.stored),
            queries: scratch.queries.take(slot),
            states: slot.take(scratch.states),
            scores: slot.take(scratch.scores),
            weights: slot.take(scratch.weights),
            values: slot.take(scratch.values),
            sums: slot.take(scratch.sums),
            gathered: slot.take(scratch.gathered).into(),
            mask: slot.take(scratch.mask),
        }
    }

    /// Emits the softmax over `runs` of keys for each query row of each head.
    pub(super) fn attend(
        &mut self,
        sequence: &Sequence,
        heads: Range<usize>,
        query_rows: Range<usize>,
        runs: impl Iterator<Item = Range<usize>>,
        emit: &mut dyn FnMut(KvHead, &Partials),
    ) {
        let problem = self.problem;
        let count = query_rows.len();
        let tiles = problem.extents.value_size.div_ceil(TILE_WIDTH);
        let kv_heads = || heads.clone().map(|head| KvHead { sequence, head }).enumerate();
        for (index, kv) in kv_heads() {
            problem.stage_queries(
                kv,
                &query_rows,
                self.kernel.left_dtype(),
                &mut self.queries,
                index * count,
            );
        }
        self.sums[..heads.len() * count * tiles].fill([0.0; TILE_WIDTH]);
        self.states[..heads.len() * count].fill([[f32::NEG_INFINITY; LANES], [0.0; LANES]]);

        let (mut offsets, mut found) = ([0; DECODE_KEYS], [Run::default(); DECODE_KEYS]);
        for block in runs.flat_map(|run| blocks(run, DECODE_KEYS)) {
            let (heads, query_rows, block) = (&heads, &query_rows, &block);
            sequence.prefetch_scales(heads, block.end..block.end + DECODE_KEYS);
            let source = problem.extents.gathers.then_some(sequence);
            let gathered;
            let sequence = if problem.extents.gathers {
                assert!(heads.len() == 1);
                gathered = sequence.gather(problem, heads.start, block, self.gathered);
                &gathered
            } else {
                sequence
            };
            let turns = || {
                heads.clone().enumerate().map(|(index, head)| Turn {
                    kv: KvHead { sequence, head },
                    source,
                    index,
                    heads,
                    query_rows,
                    block,
                })
            };
            let keys = sequence.cache(Side::Keys).offsets(block.clone(), &mut offsets);
            for turn in turns() {
                self.score(&turn, keys);
                if let Some(rope) = &sequence.rope {
                    self.add_rope_scores(&turn, rope);
                }
                self.weigh(&turn);
            }
            let runs = sequence.cache(Side::Values).runs(block.clone(), self.kernel.depth(), &mut found);
            turns().for_each(|turn| self.add_values(&turn, runs));
        }

        for (index, kv) in kv_heads() {
            let mut partials = Partials {
                query_rows: query_rows.clone(),
                greatest: [0.0; LANES],
                totals: [0.0; LANES],
                sums: self.sums[index * tiles * count..].as_flattened(),
                row_stride: TILE_WIDTH,
                tile_stride: count * TILE_WIDTH,
            };
            dispatch!(problem.token, |simd| for (row, [greatest, totals]) in
                self.states[index * count..][..count].iter().enumerate()
            {
                partials.greatest[row] = greatest[0] * problem.scoring.late;
                partials.totals[row] = simd.vector(*totals).reduce_sum();
            });
            emit(kv, &partials);
        }
    }

    /// Multiplies the queries by the block's keys, which lie at `offsets`.
    fn score(&mut self, turn: &Turn, offsets: &[isize]) {
        let keys = turn.kv.sequence.cache(Side::Keys);
        let values = turn.kv.sequence.cache(Side::Values);
        let queries = self.queries.left(turn.rows().start);
        for (tile, (offsets, scores)) in
            offsets.chunks(TILE_WIDTH).zip(self.scores.chunks_exact_mut(turn.query_rows.len())).enumerate()
        {
            let calls = DECODE_KEYS / TILE_WIDTH;
            let next = turn
                .walk_source(Side::Values, tile, calls)
                .unwrap_or_else(|| turn.walk(values, turn.block.start, tile, calls));
            let right = Columns { start: keys.start(turn.kv.head), offsets, inner: keys.width, next };
            // SAFETY: these keys exist.
            unsafe { self.kernel.dots(queries, &right, scores) };
        }
    }

    /// Adds the products with the second part of the block's keys, and prefetches that of the next block.
    #[inline(never)]
    fn add_rope_scores(&mut self, turn: &Turn, rope: &Cache) {
        let count = turn.query_rows.len();
        let skipped = turn.kv.sequence.cache(Side::Keys).width * self.kernel.left_dtype().size();
        let queries = self.queries.left(turn.rows().start).skip_steps(skipped / size_of::<f32>());
        let mut offsets = [0; DECODE_KEYS];
        let offsets = rope.offsets(turn.block.clone(), &mut offsets);
        let products = &mut [[0.0; TILE_WIDTH]; DECODE_ROWS][..count];
        for (tile, (offsets, scores)) in
            offsets.chunks(TILE_WIDTH).zip(self.scores.chunks_exact_mut(count)).enumerate()
        {
            let next = turn.walk(rope, turn.block.end, tile, DECODE_KEYS / TILE_WIDTH);
            let right = Columns { start: rope.start(turn.kv.head), offsets, inner: rope.width, next };
            // SAFETY: these keys exist.
            unsafe { self.kernel.dots(queries, &right, products) };
            let scores = SpanMut::from(scores.as_flattened_mut());
            let products = Span::from(products.as_flattened());
            dispatch!(self.problem.token, |simd| for at in (0..scores.len()).step_by(LANES) {
                scores.store(simd, at, scores.load(simd, at) + products.load(simd, at));
            });
        }
    }

    /// Turns a block's products into weights, and rescales the sums where the greatest has grown.
    fn weigh(&mut self, turn: &Turn) {
        /// The vectors of a short block.
        const SHORT: usize = 2;
        let mut scales;
        let scales = if turn.kv.sequence.has_scales() {
            scales = [[0.0; DECODE_KEYS]; 2];
            turn.kv.read_scales(turn.block, &mut scales).then_some(&scales)
        } else {
            None
        };
        // Keys that are not there weigh zero, so leaving them out changes no bit.
        dispatch!(self.problem.token, |simd| for index in 0..turn.query_rows.len() {
            if turn.block.len() <= SHORT * LANES {
                self.weigh_column::<_, SHORT>(simd, turn, index, scales);
            } else {
                self.weigh_column::<_, { DECODE_KEYS / LANES }>(simd, turn, index, scales);
            }
        });
        let (size, weights) = (self.kernel.left_dtype().size(), &mut self.weights[turn.rows()]);
        self.problem.for_each_dropped(turn.kv, turn.query_rows, turn.block, |row, key| {
            clear(&mut weights[row], key, size);
        });
    }

    /// [`Decode::weigh`] for one query row, and a block of at most `V` vectors.
    #[inline(always)]
    fn weigh_column<S: Simd, const V: usize>(
        &mut self,
        simd: S,
        turn: &Turn,
        index: usize,
        scales: Option<&[[f32; DECODE_KEYS]; 2]>,
    ) {
        let (problem, block, count) = (self.problem, turn.block, turn.query_rows.len());
        let (query_row, row) = (turn.query_rows.start + index, turn.rows().start + index);
        let scoring = problem.scoring;
        let mask = problem.mask(turn.kv, query_row);
        let visible = super::overlap(turn.kv.sequence.geometry.visible(query_row), block.clone());
        let bounds = [
            simd.splat((visible.start - block.start) as f32),
            simd.splat((visible.end - block.start) as f32),
        ];

        let mut scores = [simd.zero(); V];
        for (score, at) in scores.iter_mut().zip((0..).step_by(LANES)) {
            *score =
                Span::from(&self.scores[at / TILE_WIDTH * count + index][..]).load(simd, at % TILE_WIDTH);
            if let Some([key_scales, _]) = scales {
                *score = *score * Span::from(&key_scales[..]).load(simd, at);
            }
        }
        if mask.is_some() || scoring.adjusts() || visible.len() < V * LANES {
            let stored = mask.as_ref().and_then(MaskRow::if_only_stored);
            if let (Some(mask), None) = (&mask, stored) {
                mask.write(simd, block.clone(), self.mask);
            }
            for (score, at) in scores.iter_mut().zip((0..).step_by(LANES)) {
                let mut added = None;
                if let Some(stored) = stored {
                    added = Some(stored.load(simd, block.start + at));
                } else if mask.is_some() {
                    added = Some(Span::from(&*self.mask).load(simd, at));
                }
                let keys = simd.lane_numbers() + simd.splat(at as f32);
                *score = hide_outside(simd, scoring.adjust(simd, *score, added), keys, bounds);
            }
        }
        let [before, totals] = self.states[row];
        let mut greatest = simd.vector(before);
        for score in scores {
            greatest = score.max(greatest);
        }
        let greatest = greatest.reduce_max();
        let (origin, mut totals) = (Scoring::origin(simd, simd.splat(greatest)), simd.vector(totals));
        // Before the first visible key, the sums are zero or NaN whatever multiplies them.
        if greatest > before[0] && before[0] != f32::NEG_INFINITY {
            let (factor, tiles) = (
                scoring.weight(simd, simd.vector(before), origin),
                problem.extents.value_size.div_ceil(TILE_WIDTH),
            );
            totals = totals * factor;
            for tile in 0..tiles {
                let sums = SpanMut::from(&mut self.sums[(turn.index * tiles + tile) * count + index][..]);
                for at in (0..TILE_WIDTH).step_by(LANES) {
                    sums.store(simd, at, sums.load(simd, at) * factor);
                }
            }
        }

        let weights = SpanMut::from(&mut self.weights[row][..]);
        for (&score, at) in scores.iter().zip((0..).step_by(LANES)) {
            let mut weight = scoring.weight(simd, score, origin);
            totals = totals + weight;
            if let Some([_, value_scales]) = scales {
                weight = weight * Span::from(&value_scales[..]).load(simd, at);
            }
            match self.kernel.left_dtype() {
                DType::Bf16 => weights.cast::<bf16>().store(simd, at, weight),
                _ => weights.store(simd, at, weight),
            }
        }
        self.states[row] = [[greatest; LANES], totals.to_array()];
    }

    /// Adds the block's weighted values, which lie in `runs`, to the sums.
    fn add_values(&mut self, turn: &Turn, runs: &[Run]) {
        let keys = turn.kv.sequence.cache(Side::Keys);
        let values = turn.kv.sequence.cache(Side::Values);
        let size = values.dtype.size();
        let depth = self.kernel.depth();
        let tiles = values.width.div_ceil(TILE_WIDTH);
        let weights = Left::from_rows(&self.weights[turn.rows()]);
        let steps = turn.block.len().div_ceil(depth);
        let padded_run = [Run { offset: 0, step: (depth * TILE_WIDTH * size) as isize, steps }];
        for (tile, features) in blocks(0..values.width, TILE_WIDTH).enumerate() {
            let next = turn
                .walk_source(Side::Keys, tile, tiles)
                .unwrap_or_else(|| turn.walk(keys, turn.block.end, tile, tiles));
            let mut right = PlainRows {
                start: values.start(turn.kv.head).wrapping_add(features.start * size),
                columns: features.len().next_multiple_of(LANES),
                runs,
                // A step over bytes reads half as many lines.
                next: if values.dtype == DType::I8 { at_half_pace(next) } else { next },
            };
            if right.columns != features.len() || steps * depth != turn.block.len() {
                // Reading in place would run past the last key or feature.
                let padded = &mut self.values[..steps * depth * TILE_WIDTH * size];
                padded.fill(0);
                let rows = values.bytes(turn.kv.head, turn.block.clone());
                for (to, row) in padded.chunks_exact_mut(TILE_WIDTH * size).zip(rows) {
                    SpanMut::from(&mut to[..features.len() * size])
                        .copy_from(row.slice(features.start * size..features.end * size));
                }
                right = PlainRows { start: padded.as_ptr(), runs: &padded_run, ..right };
            }
            let count = turn.query_rows.len();
            let sums = &mut self.sums[(turn.index * tiles + tile) * count..][..count];
            // SAFETY: every step of the runs is whole, in the cache or in the padded copy.
            unsafe { self.kernel.accumulate(weights, &right, sums) };
        }
    }
}

/// Asking for each line twice costs less than skipping every other step.
fn at_half_pace(walk: Walk) -> Walk {
    Walk { step: walk.step / 2, run: walk.run.saturating_mul(2), ..walk }
}
