//! The kernel for a few columns, which is bound by reading the keys and values.
//!
//! Both are read once, where they lie, for all the columns: keys by inner products, and values as
//! the plain right operand of a tile. Reading a block's keys prefetches its values, and reading
//! those the next keys. Several heads can take turns on each block, so that memory which holds them
//! side by side is fetched in order.

use std::ops::Range;

use opwright_core::{Arena, DType, bf16};
use opwright_gemm::format::PANEL;
use opwright_gemm::micro::{Columns, Kernels, Panels, Run, STRIP, STRIP_PANELS, Start, Steps, Sums, Walk};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::blocks;
use super::cache::Cache;
use super::finish::Partial;
use super::mask::clear;
use super::problem::{Problem, Sequence, Unit};
use super::scoring::{Scoring, hide_outside};
use crate::tiling::scratch::{NARROW_KEYS, NarrowScratch};

/// A *row* is one column of one head.
pub(super) struct Narrow<'a> {
    problem: &'a Problem<'a>,
    kernels: &'static Kernels,
    queries: &'a mut [u8],
    query_stride: usize,
    /// Each row's running softmax: the greatest score in every lane, and the total spread over the lanes.
    states: &'a mut [[[f32; LANES]; 2]],
    /// For each strip of keys, one head's columns.
    scores: &'a mut [Sums],
    /// For each row, in the type [`Problem::compute`].
    weights: &'a mut [[f32; NARROW_KEYS]],
    values: &'a mut [u8],
    /// For each head and each strip of the values' features, the columns.
    sums: &'a mut [Sums],
    row: &'a mut [f32],
}

/// One head's turn on one block of keys.
struct Turn<'a> {
    unit: Unit<'a>,
    /// Which of the heads that take turns it is.
    index: usize,
    heads: &'a Range<usize>,
    columns: &'a Range<usize>,
    block: &'a Range<usize>,
}

impl Turn<'_> {
    fn rows(&self) -> Range<usize> {
        self.index * self.columns.len()..(self.index + 1) * self.columns.len()
    }

    /// The walk over this head's share of a whole block from `first` on, for one of its `calls`.
    fn walk(&self, cache: &Cache, first: usize, call: usize, calls: usize) -> Walk {
        let quarter = NARROW_KEYS / STRIP_PANELS;
        let first = first + (self.index * calls + call) * quarter / (self.heads.len() * calls);
        cache.walk(self.heads, std::array::from_fn(|stream| first + stream * quarter))
    }

    /// The factors of the block's keys (0) or values (1), if they are codes.
    fn scales(&self, which: usize) -> Option<[f32; NARROW_KEYS]> {
        let (scales, mut factors) = (&self.unit.sequence.scales.as_ref()?[which], [0.0; NARROW_KEYS]);
        factors
            .iter_mut()
            .zip(scales.bytes(self.unit.head, self.block.clone()))
            .for_each(|(to, row)| *to = row.cast().get(0));
        Some(factors)
    }
}

impl<'a> Narrow<'a> {
    pub(super) fn new<'s: 'a>(problem: &'a Problem, scratch: NarrowScratch, slot: &mut Arena<'s>) -> Self {
        Self {
            problem,
            kernels: Kernels::new(problem.token, problem.extents.stored),
            queries: slot.take(scratch.queries.region),
            query_stride: scratch.queries.stride,
            states: slot.take(scratch.states),
            scores: slot.take(scratch.scores),
            weights: slot.take(scratch.weights),
            values: slot.take(scratch.values),
            sums: slot.take(scratch.sums),
            row: slot.take(scratch.row),
        }
    }

    /// Emits the softmax over `runs` of keys for each column of each head.
    pub(super) fn attend(
        &mut self,
        sequence: &Sequence,
        heads: Range<usize>,
        columns: Range<usize>,
        runs: impl Iterator<Item = Range<usize>>,
        emit: &mut dyn FnMut(Unit, usize, Partial),
    ) {
        let (problem, count, strips) = (self.problem, columns.len(), self.row.len().div_ceil(STRIP));
        let rows = || {
            heads
                .clone()
                .flat_map(|head| columns.clone().map(move |column| (Unit { sequence, head }, column)))
        };
        let queries = rows().zip(self.queries.chunks_exact_mut(self.query_stride));
        dispatch!(problem.token, |simd| for ((unit, column), to) in queries {
            problem.load_row(simd, &problem.spec.q, unit.row(column), to);
        });
        self.sums[..heads.len() * count * strips].fill([0.0; STRIP]);
        self.states[..heads.len() * count].fill([[f32::NEG_INFINITY; LANES], [0.0; LANES]]);

        let (mut offsets, mut found) = ([0; NARROW_KEYS], [Run::default(); NARROW_KEYS]);
        for block in runs.flat_map(|run| blocks(run, NARROW_KEYS)) {
            let (heads, columns, block) = (&heads, &columns, &block);
            let turns = || {
                heads.clone().enumerate().map(|(index, head)| Turn {
                    unit: Unit { sequence, head },
                    index,
                    heads,
                    columns,
                    block,
                })
            };
            let keys = sequence.caches[0].offsets(block.clone(), &mut offsets);
            for turn in turns() {
                self.score(&turn, keys);
                self.weigh(&turn);
            }
            let runs = sequence.caches[1].runs(block.clone(), self.kernels.depth(), &mut found);
            turns().for_each(|turn| self.add_values(&turn, runs));
        }

        for (row, (unit, column)) in rows().enumerate() {
            for (strip, part) in self.row.chunks_mut(STRIP).enumerate() {
                part.copy_from_slice(
                    &self.sums[(row / count * strips + strip) * count + row % count][..part.len()],
                );
            }
            let [greatest, totals] = self.states[row];
            emit(
                unit,
                column,
                Partial {
                    greatest: greatest[0] * problem.scoring.late,
                    total: totals.iter().sum(),
                    sums: self.row,
                },
            );
        }
    }

    /// Multiplies the queries by the block's keys, which lie at `offsets`.
    fn score(&mut self, turn: &Turn, offsets: &[isize]) {
        let ([keys, values], first) = (&turn.unit.sequence.caches, turn.rows().start);
        let query = |row: usize| self.queries[(first + row) * self.query_stride..].as_ptr();
        for (strip, (offsets, scores)) in
            offsets.chunks(STRIP).zip(self.scores.chunks_exact_mut(turn.columns.len())).enumerate()
        {
            let next = turn.walk(values, turn.block.start, strip, NARROW_KEYS / STRIP);
            let right = Columns { start: keys.start(turn.unit.head), offsets, inner: keys.width, next };
            // SAFETY: these keys exist, and each query has been loaded with as many features.
            unsafe { self.kernels.dots(query, &right, scores, 0) };
        }
    }

    /// Turns a block's products into weights, and rescales the sums where the greatest has grown.
    fn weigh(&mut self, turn: &Turn) {
        let scales = turn.unit.sequence.scales.and_then(|_| turn.scales(0).zip(turn.scales(1)));
        dispatch!(self.problem.token, |simd| for index in 0..turn.columns.len() {
            self.weigh_column(simd, turn, index, scales.as_ref());
        });
        let (size, weights) = (self.problem.compute.size(), &mut self.weights[turn.rows()]);
        self.problem.for_each_dropped(turn.unit, turn.columns, turn.block, |row, key| {
            clear(&mut weights[row], key, size);
        });
    }

    #[inline(always)]
    fn weigh_column<S: Simd>(
        &mut self,
        simd: S,
        turn: &Turn,
        index: usize,
        scales: Option<&([f32; NARROW_KEYS], [f32; NARROW_KEYS])>,
    ) {
        let (problem, block, count) = (self.problem, turn.block, turn.columns.len());
        let (column, row) = (turn.columns.start + index, turn.rows().start + index);
        let (scoring, mask) = (problem.scoring, problem.mask(turn.unit, column));
        let visible = super::overlap(turn.unit.sequence.geometry.visible(column), block.clone());
        let bounds = [
            simd.splat((visible.start - block.start) as f32),
            simd.splat((visible.end - block.start) as f32),
        ];

        let mut scores = [simd.zero(); NARROW_KEYS / LANES];
        for (score, at) in scores.iter_mut().zip((0..).step_by(LANES)) {
            *score = Span::from(&self.scores[at / STRIP * count + index][..]).load(simd, at % STRIP);
            if let Some((key_scales, _)) = scales {
                *score = *score * Span::from(&key_scales[..]).load(simd, at);
            }
        }
        if mask.is_some() || scoring.adjusts() || visible.len() < NARROW_KEYS {
            for (score, at) in scores.iter_mut().zip((0..).step_by(LANES)) {
                let mut added = None;
                if let Some(mask) = mask {
                    added = Some(mask.load(simd, block.start + at));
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
        if greatest > before[0] {
            let (factor, strips) =
                (scoring.weight(simd, simd.vector(before), origin), self.row.len().div_ceil(STRIP));
            totals = totals * factor;
            for strip in 0..strips {
                let sums = SpanMut::from(&mut self.sums[(turn.index * strips + strip) * count + index][..]);
                for at in (0..STRIP).step_by(LANES) {
                    sums.store(simd, at, sums.load(simd, at) * factor);
                }
            }
        }

        let weights = SpanMut::from(&mut self.weights[row][..]);
        for (&score, at) in scores.iter().zip((0..).step_by(LANES)) {
            let weight = scoring.weight(simd, score, origin);
            totals = totals + weight;
            match scales {
                Some((_, value_scales)) => {
                    weights.store(simd, at, weight * Span::from(&value_scales[..]).load(simd, at))
                }
                None if problem.compute == DType::Bf16 => weights.cast::<bf16>().store(simd, at, weight),
                None => weights.store(simd, at, weight),
            }
        }
        self.states[row] = [[greatest; LANES], totals.to_array()];
    }

    /// Adds the block's weighted values, which lie in `runs`, to the sums.
    fn add_values(&mut self, turn: &Turn, runs: &[Run]) {
        let ([keys, values], block) = (&turn.unit.sequence.caches, turn.block);
        let (size, depth, strips) = (values.dtype.size(), self.kernels.depth(), values.width.div_ceil(STRIP));
        let weights = &self.weights[turn.rows()];
        let weights =
            (|row: usize| weights[row].as_ptr().cast(), (depth * self.problem.compute.size()) as isize);
        for strip in 0..strips {
            let features = strip * STRIP..values.width.min((strip + 1) * STRIP);
            let (mut start, mut steps) =
                (values.start(turn.unit.head).wrapping_add(features.start * size), Steps::Runs(runs));
            if !(features.len().is_multiple_of(PANEL) && block.len().is_multiple_of(depth)) {
                // Reading in place would run past the last key or feature.
                let padded = &mut self.values[..block.len().next_multiple_of(depth) * STRIP * size];
                padded.fill(0);
                for (to, row) in
                    padded.chunks_exact_mut(STRIP * size).zip(values.bytes(turn.unit.head, block.clone()))
                {
                    SpanMut::from(&mut to[..features.len() * size])
                        .copy_from(row.slice(features.start * size..features.end * size));
                }
                (start, steps) =
                    (padded.as_ptr(), Steps::Rows(block.len().div_ceil(depth), (STRIP * size) as isize));
            }
            let starts = std::array::from_fn(|panel| start.wrapping_add(panel * PANEL * size));
            // A step over bytes reads half as many lines.
            let next = Some(Walk {
                pace: if size == 1 { 2 } else { 1 },
                ..turn.walk(keys, block.end, strip, strips)
            });
            let panels = Panels { starts, count: features.len().div_ceil(PANEL), steps, next };
            let sums =
                &mut self.sums[(turn.index * strips + strip) * turn.columns.len()..][..turn.columns.len()];
            // SAFETY: the panels are whole, and a row of weights has one for every key of a full block.
            unsafe { self.kernels.multiply(weights, &panels, sums, Start::Resume, |_, _| ()) };
        }
    }
}
