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

use opwright_core::{Arena, DType, View, bf16};
use opwright_gemm::format::{self, LINE, PANEL};
use opwright_gemm::micro::{Kernels, Matrix, Panels, STRIP, STRIP_PANELS, Start, Sums};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch};

use super::finish::Partial;
use super::problem::{Problem, Scoring, hide_outside};
use super::{blocks, overlap};
use crate::tiling::{WIDE_KEYS, WideScratch};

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
    keys: &'a mut [u8],
    /// For bf16, each row interleaves two keys' values.
    values: &'a mut [u8],
    mask: &'a mut [Sums],
    scores: &'a mut [Sums],
    weights: &'a mut [f32],
    rows: &'a mut [u8],
}

/// A strip of columns, and the keys of one block that any of them can see.
struct Tile {
    strip: usize,
    columns: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Wide<'a> {
    pub(super) fn new<'s: 'a>(problem: &'a Problem, scratch: WideScratch, slot: &mut Arena<'s>) -> Self {
        let depth = format::depth(problem.compute);
        Self {
            problem,
            kernels: Kernels::new(problem.token, problem.compute),
            scratch,
            depth,
            steps: problem.geometry.size.div_ceil(depth),
            queries: slot.take(scratch.queries),
            states: slot.take(scratch.states),
            keys: slot.take(scratch.keys.region),
            values: slot.take(scratch.values.region),
            mask: slot.take(scratch.mask),
            scores: slot.take(scratch.scores),
            weights: slot.take(scratch.weights),
            rows: slot.take(scratch.rows.region),
        }
    }

    /// Emits each column's softmax over `keys`.
    pub(super) fn attend(
        &mut self,
        unit: usize,
        columns: Range<usize>,
        keys: Range<usize>,
        emit: &mut dyn FnMut(usize, Partial),
    ) {
        let (problem, strips) = (self.problem, || blocks(columns.clone(), STRIP).enumerate());
        for (strip, columns) in strips() {
            self.begin(unit, strip, columns);
        }
        let operands = problem.unit(unit);
        for block in blocks(from_even(keys), WIDE_KEYS) {
            let mut copied = false;
            for (strip, columns) in strips() {
                let keys = from_even(overlap(problem.geometry.visible_to_any(&columns), block.clone()));
                let tile = Tile { strip, columns, keys };
                if tile.keys.is_empty() || (problem.is_masked() && !self.load_mask(unit, &tile)) {
                    continue;
                }
                if !std::mem::replace(&mut copied, true) {
                    self.copy_block(&operands, block.clone());
                }
                self.absorb(&tile, tile.keys.start - block.start);
            }
        }
        for (strip, columns) in strips() {
            self.end(strip, columns, emit);
        }
    }

    fn state_rows(&self, strip: usize) -> Range<usize> {
        let rows = SUMS + self.problem.geometry.value_size;
        strip * rows..(strip + 1) * rows
    }

    /// Packs a strip's queries into panels, by way of the buffer for keys, and clears its state.
    fn begin(&mut self, unit: usize, strip: usize, columns: Range<usize>) {
        let (problem, stride, bytes) = (self.problem, self.scratch.keys.stride, self.steps * LINE);
        for (panel, columns) in blocks(columns, PANEL).enumerate() {
            let rows = columns.clone().zip(self.keys.chunks_exact_mut(stride));
            dispatch!(problem.token, |simd| for (column, row) in rows {
                problem.load_query(simd, unit, column, row);
            });
            let source = Matrix {
                start: self.keys.as_ptr(),
                columns: columns.len(),
                column_stride: stride as isize,
                inner: problem.geometry.size,
                inner_stride: problem.compute.size() as isize,
            };
            let to = &mut self.queries[(strip * STRIP_PANELS + panel) * bytes..][..bytes];
            // SAFETY: the rows have just been written, and `to` has a line for each step.
            unsafe { self.kernels.pack(&source, to.as_mut_ptr()) };
        }
        let rows = self.state_rows(strip);
        self.states[rows.clone()].fill([0.0; STRIP]);
        self.states[rows][GREATEST] = [f32::NEG_INFINITY; STRIP];
    }

    /// Copies a block's keys and values into the form and the cache sets that suit the microkernels.
    fn copy_block(&mut self, [keys, values]: &[View; 2], block: Range<usize>) {
        let problem = self.problem;
        let key_rows = block.clone().zip(self.keys.chunks_exact_mut(self.scratch.keys.stride));
        let value_rows =
            block.clone().step_by(self.depth).zip(self.values.chunks_exact_mut(self.scratch.values.stride));
        dispatch!(problem.token, |simd| {
            for (key, row) in key_rows {
                problem.load_row(simd, keys, key, row);
            }
            for (key, row) in value_rows {
                if problem.compute == DType::F32 {
                    problem.load_row(simd, values, key, row);
                    continue;
                }
                let (to, even) = (SpanMut::from(row).cast::<f32>(), values.row::<bf16>(key));
                let odd = if key + 1 < block.end { values.row(key + 1) } else { even.slice(0..0) };
                for at in (0..even.len()).step_by(LANES) {
                    to.store(simd, at, even.load_paired_with(simd, odd, at));
                }
            }
        })
    }

    /// Transposes a tile's mask, and returns whether it leaves anything visible.
    fn load_mask(&mut self, unit: usize, tile: &Tile) -> bool {
        let mut hides_all = true;
        for (panel, columns) in blocks(tile.columns.clone(), PANEL).enumerate() {
            let rows: [_; PANEL] =
                std::array::from_fn(|i| self.problem.mask(unit, (columns.start + i).min(columns.end - 1)));
            let squares =
                self.mask[..tile.keys.len()].chunks_mut(LANES).zip(tile.keys.clone().step_by(LANES));
            dispatch!(self.problem.token, |simd| for (to, key) in squares {
                let (mut square, hidden) = ([simd.zero(); LANES], simd.splat(f32::NEG_INFINITY));
                let mut highest = hidden;
                for (vector, row) in square.iter_mut().zip(rows.iter().flatten()) {
                    *vector = row.load(simd, key);
                }
                Vector::transpose(&mut square);
                for (to, vector) in to.iter_mut().zip(square) {
                    set_lanes(simd, to, panel, vector);
                    highest = Vector::select(vector.equal(hidden), highest, simd.zero());
                }
                hides_all &= highest.reduce_max() < 0.0;
            });
        }
        !hides_all
    }

    /// One step of the online softmax. The tile's keys start `skip` rows into the copied block.
    fn absorb(&mut self, tile: &Tile, skip: usize) {
        let (count, panels) = (tile.keys.len(), tile.columns.len().div_ceil(PANEL));
        let queries = Panels::consecutive(
            self.queries[tile.strip * STRIP_PANELS * self.steps * LINE..].as_ptr(),
            panels,
            self.steps,
        );
        let key = |row: usize| self.keys[(skip + row) * self.scratch.keys.stride..].as_ptr();
        // SAFETY: `begin` packed these panels, and `copy_block` padded these keys to whole steps.
        unsafe {
            self.kernels.multiply((key, 4), &queries, &mut self.scores[..count], Start::Zero, |_, _| ())
        };

        let mut factors = [1.0; STRIP];
        dispatch!(self.problem.token, |simd| {
            for panel in 0..panels {
                self.adjust(simd, tile, panel);
            }
            // Whole rows at a time use every set of the cache, where the registers allow it.
            if panels == STRIP_PANELS && self.problem.token.isa().registers() >= 32 {
                self.weigh::<_, STRIP_PANELS>(simd, tile, 0, &mut factors);
            } else {
                for panel in 0..panels {
                    self.weigh::<_, 1>(simd, tile, panel, &mut factors);
                }
            }
        });

        let (stride, rows) = (self.scratch.values.stride, self.state_rows(tile.strip));
        let weights = Panels {
            steps: count.div_ceil(self.depth),
            ..Panels::consecutive(self.weights.as_ptr().cast(), panels, WIDE_KEYS)
        };
        let values = self.values[skip / self.depth * stride..].as_ptr();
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
    fn weigh<S: Simd, const P: usize>(&mut self, simd: S, tile: &Tile, first: usize, factors: &mut Sums) {
        let (scoring, count, rows) = (self.problem.scoring, tile.keys.len(), self.state_rows(tile.strip));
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

    /// Applies the cap, the mask and the causal edges to one panel, unless it has none of them.
    #[inline(always)]
    fn adjust<S: Simd>(&mut self, simd: S, tile: &Tile, panel: usize) {
        let (problem, at) = (self.problem, panel * PANEL);
        let visible = |lane: usize| {
            overlap(
                problem.geometry.visible((tile.columns.start + at + lane).min(tile.columns.end - 1)),
                tile.keys.clone(),
            )
        };
        let has_edge = visible(0) != tile.keys || visible(PANEL - 1) != tile.keys;
        if !(has_edge || problem.is_masked() || problem.scoring.adjusts()) {
            return;
        }
        let (mut starts, mut ends) = ([0.0; LANES], [WIDE_KEYS as f32; LANES]);
        for lane in 0..if has_edge { PANEL } else { 0 } {
            let keys = visible(lane);
            (starts[lane], ends[lane]) =
                ((keys.start - tile.keys.start) as f32, (keys.end - tile.keys.start) as f32);
        }
        let bounds = [simd.vector(starts), simd.vector(ends)];
        for (key, row) in self.scores[..tile.keys.len()].iter_mut().enumerate() {
            let mut added = None;
            if let Some(mask) = self.mask.get(key) {
                added = Some(lanes(simd, mask, panel));
            }
            let score = problem.scoring.adjust(simd, lanes(simd, row, panel), added);
            set_lanes(simd, row, panel, hide_outside(simd, score, simd.splat(key as f32), bounds));
        }
    }

    /// Transposes a strip's sums back into a row for each column, and emits them.
    fn end(&mut self, strip: usize, columns: Range<usize>, emit: &mut dyn FnMut(usize, Partial)) {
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
                emit(column, Partial { greatest, total, sums: &row[..problem.geometry.value_size] });
            }
        }
    }
}

/// One panel of a row. The remainder tells the compiler that it is in bounds.
#[inline(always)]
fn lanes<S: Simd>(simd: S, row: &Sums, panel: usize) -> S::Vector {
    simd.vector(row.as_chunks().0[panel % STRIP_PANELS])
}

#[inline(always)]
fn set_lanes<S: Simd>(_: S, row: &mut Sums, panel: usize, vector: S::Vector) {
    row.as_chunks_mut().0[panel % STRIP_PANELS] = vector.to_array();
}

/// Starts a range that is not empty at an even key, since bf16 keys go in pairs.
fn from_even(keys: Range<usize>) -> Range<usize> {
    if keys.is_empty() { keys } else { keys.start & !1..keys.end }
}
