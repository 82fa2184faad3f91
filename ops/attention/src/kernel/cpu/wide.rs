//! The kernel for many columns, which is bound by arithmetic.
//!
//! Both products are computed transposed, with a query in each lane:
//!
//! ```text
//! scores[key, column]    = keys[key, :]      . queries[:, column]
//! sums[feature, column] += values[:, feature] . weights[:, column]
//! ```
//!
//! Keys and values are then left operands, which need no transposing, and the softmax runs down the
//! rows with no reduction across lanes. Blocks of keys and strips of columns start at fixed
//! multiples, so a column is summed the same way whichever task it falls in.

use std::ops::Range;

use opwright_core::{Arena, DType};
use opwright_gemm::format::{self, LINE, PANEL};
use opwright_gemm::micro::{Kernels, Panels, STRIP, STRIP_PANELS, Start, Sums};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch};

use super::blocks;
use super::finish::Partial;
use super::mask::clear;
use super::problem::{Problem, Unit};
use super::scoring::Scoring;
use super::tile::{Staged, Tile, from_even, lanes, set_lanes};
use crate::tiling::scratch::{WIDE_KEYS, WideScratch};

/// The rows of a strip's state that come before its sums.
const GREATEST: usize = 0;
const TOTAL: usize = 1;
const SUMS: usize = 2;

pub(super) struct Wide<'a> {
    problem: &'a Problem<'a>,
    kernels: &'static Kernels,
    scratch: WideScratch,
    /// Keys in a step over the weights, and steps over a query.
    depth: usize,
    steps: usize,
    queries: &'a mut [u8],
    states: &'a mut [Sums],
    keys: Staged<'a>,
    /// For bf16, each row interleaves two keys' values.
    values: Staged<'a>,
    mask: &'a mut [Sums],
    scores: &'a mut [Sums],
    weights: &'a mut [f32],
    rows: &'a mut [u8],
}

impl<'a> Wide<'a> {
    pub(super) fn new<'s: 'a>(problem: &'a Problem, scratch: WideScratch, slot: &mut Arena<'s>) -> Self {
        let depth = format::depth(problem.compute);
        Self {
            problem,
            kernels: Kernels::new(problem.token, problem.compute),
            scratch,
            depth,
            steps: problem.extents.size.div_ceil(depth),
            queries: slot.take(scratch.queries),
            states: slot.take(scratch.states),
            keys: Staged::new(scratch.keys, slot),
            values: Staged::new(scratch.values, slot),
            mask: slot.take(scratch.mask),
            scores: slot.take(scratch.scores),
            weights: slot.take(scratch.weights),
            rows: slot.take(scratch.rows.region),
        }
    }

    /// Emits each column's softmax over `keys`.
    pub(super) fn attend(
        &mut self,
        unit: Unit,
        columns: Range<usize>,
        keys: Range<usize>,
        emit: &mut dyn FnMut(Unit, usize, Partial),
    ) {
        let (problem, strips) = (self.problem, || blocks(columns.clone(), STRIP).enumerate());
        for (strip, columns) in strips() {
            self.begin(unit, strip, columns);
        }
        for block in blocks(from_even(keys), WIDE_KEYS) {
            let mut copied = false;
            for (strip, columns) in strips() {
                let Some(tile) = Tile::new(problem, unit, columns, block.clone(), self.mask) else {
                    continue;
                };
                if !std::mem::replace(&mut copied, true) {
                    self.copy_block(unit, block.clone());
                }
                self.absorb(strip, &tile, tile.keys.start - block.start);
            }
        }
        for (strip, columns) in strips() {
            self.end(unit, strip, columns, emit);
        }
    }

    fn state_rows(&self, strip: usize) -> Range<usize> {
        let rows = SUMS + self.problem.extents.value_size;
        strip * rows..(strip + 1) * rows
    }

    /// Packs a strip's queries into panels, by way of the buffer for keys, and clears its state.
    fn begin(&mut self, unit: Unit, strip: usize, columns: Range<usize>) {
        let (problem, panels) = (self.problem, &mut self.queries[strip * STRIP_PANELS * self.steps * LINE..]);
        self.keys.load_columns(problem, &problem.spec.q, unit, columns.clone());
        self.keys.pack(problem, [columns.len(), problem.extents.size], false, panels, self.steps);
        let rows = self.state_rows(strip);
        self.states[rows.clone()].fill([0.0; STRIP]);
        self.states[rows][GREATEST] = [f32::NEG_INFINITY; STRIP];
    }

    /// Copies a block's keys and values into the form and the cache sets that suit the microkernels.
    fn copy_block(&mut self, unit: Unit, block: Range<usize>) {
        self.keys.load_block(self.problem, unit, 0, block.clone());
        match self.problem.compute {
            DType::F32 => self.values.load_block(self.problem, unit, 1, block),
            _ => self.values.load_paired_values(self.problem, unit, block),
        }
    }

    /// One step of the online softmax. The tile's keys start `skip` rows into the copied block.
    fn absorb(&mut self, strip: usize, tile: &Tile, skip: usize) {
        let (count, panels) = (tile.keys.len(), tile.panels());
        let queries = self.queries[strip * STRIP_PANELS * self.steps * LINE..].as_ptr();
        let (queries, key) =
            (Panels::consecutive(queries, panels, self.steps, self.steps), |row| self.keys.row(skip + row));
        // SAFETY: `begin` packed these panels, and `copy_block` padded these keys to whole steps.
        unsafe {
            self.kernels.multiply((key, 4), &queries, &mut self.scores[..count], Start::Zero, |_, _| ())
        };

        let mut factors = [1.0; STRIP];
        dispatch!(self.problem.token, |simd| {
            for panel in 0..panels {
                tile.adjust(simd, self.problem, panel, self.scores, self.mask);
            }
            // Whole rows at a time use every set of the cache, where the registers allow it.
            if panels == STRIP_PANELS && self.problem.token.isa().registers() >= 32 {
                self.weigh::<_, STRIP_PANELS>(simd, strip, count, 0, &mut factors);
            } else {
                for panel in 0..panels {
                    self.weigh::<_, 1>(simd, strip, count, panel, &mut factors);
                }
            }
        });

        self.problem.for_each_dropped(tile.unit, &tile.columns, &tile.keys, |column, key| {
            let word = (column / PANEL * WIDE_KEYS + key / self.depth) * PANEL + column % PANEL;
            clear(self.weights, word * self.depth + key % self.depth, self.problem.compute.size());
        });

        let (stride, rows) = (self.values.stride, self.state_rows(strip));
        let weights =
            Panels::consecutive(self.weights.as_ptr().cast(), panels, WIDE_KEYS, count.div_ceil(self.depth));
        let values = self.values.row(skip / self.depth);
        let feature = |feature: usize| values.wrapping_add(4 * feature);
        // SAFETY: `weigh` wrote these panels, and `copy_block` a row of features for each of their steps.
        unsafe {
            self.kernels.multiply(
                (feature, stride as isize),
                &weights,
                &mut self.states[rows][SUMS..],
                Start::Scaled(&factors),
                |_, _| (),
            )
        };
    }

    /// Turns `P` panels of products into panels of weights, and finds the factors for their old sums.
    #[inline(always)]
    fn weigh<S: Simd, const P: usize>(
        &mut self,
        simd: S,
        strip: usize,
        count: usize,
        first: usize,
        factors: &mut Sums,
    ) {
        let (scoring, rows) = (self.problem.scoring, self.state_rows(strip));
        let (state, scores) = (&mut self.states[rows], &self.scores[..count]);
        let (mut origins, mut totals) = ([simd.zero(); P], [simd.zero(); P]);

        let mut greatest = [simd.splat(f32::NEG_INFINITY); P];
        for row in scores {
            for (panel, greatest) in (first..).zip(&mut greatest) {
                *greatest = lanes(simd, row, panel).max(*greatest);
            }
        }
        for (index, panel) in (first..first + P).enumerate() {
            let before = lanes(simd, &state[GREATEST], panel);
            let greatest = greatest[index].max(before);
            origins[index] = Scoring::origin(simd, greatest);
            set_lanes(simd, &mut state[GREATEST], panel, greatest);
            set_lanes(simd, factors, panel, scoring.weight(simd, before, origins[index]));
        }

        // An odd last key is paired with a hidden one.
        let (pairs, paired) = (count.div_ceil(2), S::BF16_DOT && self.depth == 2);
        self.scores[count..2 * pairs].fill([f32::NEG_INFINITY; STRIP]);
        let lines = &mut self.weights.as_chunks_mut::<LANES>().0[first * WIDE_KEYS..][..P * WIDE_KEYS];
        for (pair, [even, odd]) in
            self.scores.as_chunks::<2>().0.iter().take(pairs.min(WIDE_KEYS / 2)).enumerate()
        {
            for (index, panel) in (first..first + P).enumerate() {
                let even = scoring.weight(simd, lanes(simd, even, panel), origins[index]);
                let odd = scoring.weight(simd, lanes(simd, odd, panel), origins[index]);
                totals[index] = totals[index] + (even + odd);
                let lines = &mut lines[index * WIDE_KEYS..][..WIDE_KEYS];
                if paired {
                    lines[pair] = S::Vector::zip_bf16(even, odd).to_array();
                } else {
                    (lines[2 * pair], lines[2 * pair + 1]) = (even.to_array(), odd.to_array());
                }
            }
        }
        for (panel, total) in (first..).zip(totals) {
            let total = lanes(simd, &state[TOTAL], panel).mul_add(lanes(simd, factors, panel), total);
            set_lanes(simd, &mut state[TOTAL], panel, total);
        }
    }

    /// Transposes a strip's sums back into a row for each column, and emits them.
    fn end(
        &mut self,
        unit: Unit,
        strip: usize,
        columns: Range<usize>,
        emit: &mut dyn FnMut(Unit, usize, Partial),
    ) {
        let (problem, state) = (self.problem, &self.states[self.state_rows(strip)]);
        let (rows, stride) = (bytemuck::cast_slice_mut::<u8, f32>(self.rows), self.scratch.rows.stride / 4);
        for (columns, at) in blocks(columns, PANEL).zip((0..).step_by(PANEL)) {
            dispatch!(problem.token, |simd| for (features, first) in
                state[SUMS..].chunks(LANES).zip((0..).step_by(LANES))
            {
                let mut square = [simd.zero(); LANES];
                for (vector, feature) in square.iter_mut().zip(features) {
                    *vector = lanes(simd, feature, at / PANEL);
                }
                Vector::transpose(&mut square);
                for (row, vector) in rows.chunks_exact_mut(stride).zip(square) {
                    SpanMut::from(row).store(simd, first, vector);
                }
            });
            for ((column, lane), row) in columns.zip(at..).zip(rows.chunks_exact(stride)) {
                let (greatest, total) = (state[GREATEST][lane] * problem.scoring.late, state[TOTAL][lane]);
                emit(unit, column, Partial { greatest, total, sums: &row[..problem.extents.value_size] });
            }
        }
    }
}
