//! The kernel for a few columns, which is bound by reading the keys and values.
//!
//! Both are read once, where they lie, for all the columns: keys by inner products, and values as
//! the plain right operand of a tile. Reading keys prefetches their values, and
//! reading values the next keys.

use std::ops::Range;

use opwright_core::{Arena, DType, View, bf16};
use opwright_gemm::format::{self, PANEL};
use opwright_gemm::micro::{Columns, Kernels, Matrix, Panels, STRIP, Start, Sums, Walk};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::blocks;
use super::finish::Partial;
use super::problem::{Problem, Scoring, hide_outside};
use crate::tiling::{NARROW_COLUMNS, NARROW_KEYS, NarrowScratch};

pub(super) struct Narrow<'a> {
    problem: &'a Problem<'a>,
    kernels: &'static Kernels,
    queries: &'a mut [u8],
    query_stride: usize,
    /// For each strip of keys, a row for each column.
    scores: &'a mut [Sums],
    /// A row for each column, in the type [`Problem::compute`].
    weights: &'a mut [[f32; NARROW_KEYS]],
    values: &'a mut [u8],
    /// For each strip of the values' features, a row for each column.
    sums: &'a mut [Sums],
    row: &'a mut [f32],
}

/// One column's running softmax. The total stays spread over the lanes until the end.
#[derive(Clone, Copy)]
struct State {
    greatest: f32,
    totals: [f32; LANES],
}

impl<'a> Narrow<'a> {
    pub(super) fn new<'s: 'a>(problem: &'a Problem, scratch: NarrowScratch, slot: &mut Arena<'s>) -> Self {
        Self {
            problem,
            kernels: Kernels::new(problem.token, problem.dtype),
            queries: slot.take(scratch.queries.region),
            query_stride: scratch.queries.stride,
            scores: slot.take(scratch.scores),
            weights: slot.take(scratch.weights),
            values: slot.take(scratch.values),
            sums: slot.take(scratch.sums),
            row: slot.take(scratch.row),
        }
    }

    /// Emits each column's softmax over `runs` of keys. There must be as many columns as were reserved.
    pub(super) fn attend(
        &mut self,
        unit: usize,
        columns: Range<usize>,
        runs: impl Iterator<Item = Range<usize>>,
        emit: &mut dyn FnMut(usize, Partial),
    ) {
        let (problem, count) = (self.problem, columns.len());
        assert!(count == self.weights.len());
        let [keys, values] = problem.unit(unit);
        self.load_queries(unit, columns.clone());
        self.sums.fill([0.0; STRIP]);
        let mut states = [State { greatest: f32::NEG_INFINITY, totals: [0.0; LANES] }; NARROW_COLUMNS];

        for block in runs.flat_map(|run| blocks(run, NARROW_KEYS)) {
            for (first, scores) in block.clone().step_by(STRIP).zip(self.scores.chunks_exact_mut(count)) {
                let (start, stride, next) = (address(&keys, first), row_stride(&keys), walk(&values, first));
                let right =
                    Columns { start, stride, count: STRIP.min(block.end - first), inner: keys.width(), next };
                let query = |row: usize| self.queries[row * self.query_stride..].as_ptr();
                // SAFETY: these keys exist, and each query has been loaded with as many features.
                unsafe { self.kernels.dots(query, &right, scores, 0) };
            }
            self.weigh(unit, columns.clone(), &block, &mut states);
            self.add_values(&values, &block, |first| {
                walk(&keys, block.end + first * NARROW_KEYS / values.width())
            });
        }

        for (index, (column, state)) in columns.zip(&states).enumerate() {
            for (strip, part) in self.row.chunks_mut(STRIP).enumerate() {
                part.copy_from_slice(&self.sums[strip * count + index][..part.len()]);
            }
            emit(
                column,
                Partial {
                    greatest: state.greatest * problem.scoring.late,
                    total: state.totals.iter().sum(),
                    sums: self.row,
                },
            );
        }
    }

    fn load_queries(&mut self, unit: usize, columns: Range<usize>) {
        let rows = self.queries.chunks_exact_mut(self.query_stride);
        dispatch!(self.problem.token, |simd| for (column, row) in columns.zip(rows) {
            self.problem.load_query(simd, unit, column, row);
        })
    }

    /// Turns a block's products into weights, and rescales the sums where the greatest has grown.
    fn weigh(&mut self, unit: usize, columns: Range<usize>, block: &Range<usize>, states: &mut [State]) {
        dispatch!(
            self.problem.token,
            |simd| for (index, (column, state)) in columns.zip(states).enumerate() {
                self.weigh_column(simd, unit, (index, column), block, state);
            }
        )
    }

    #[inline(always)]
    fn weigh_column<S: Simd>(
        &mut self,
        simd: S,
        unit: usize,
        (index, column): (usize, usize),
        block: &Range<usize>,
        state: &mut State,
    ) {
        let (problem, scoring, mask) = (self.problem, self.problem.scoring, self.problem.mask(unit, column));
        let visible = super::overlap(problem.geometry.visible(column), block.clone());
        let bounds = [
            simd.splat((visible.start - block.start) as f32),
            simd.splat((visible.end - block.start) as f32),
        ];

        let mut scores = [simd.zero(); NARROW_KEYS / LANES];
        let mut greatest = simd.splat(state.greatest);
        for (score, at) in scores.iter_mut().zip((0..).step_by(LANES)) {
            *score =
                Span::from(&self.scores[at / STRIP * self.weights.len() + index][..]).load(simd, at % STRIP);
        }
        if mask.is_some() || scoring.adjusts() || visible.len() < NARROW_KEYS {
            for (score, at) in scores.iter_mut().zip((0..).step_by(LANES)) {
                let mut added = None;
                if let Some(mask) = mask {
                    added = Some(mask.load(simd, block.start + at));
                }
                *score = hide_outside(
                    simd,
                    scoring.adjust(simd, *score, added),
                    simd.lane_numbers() + simd.splat(at as f32),
                    bounds,
                );
            }
        }
        for score in scores {
            greatest = score.max(greatest);
        }
        let greatest = greatest.reduce_max();
        let (origin, mut totals) = (Scoring::origin(simd, simd.splat(greatest)), simd.vector(state.totals));
        if greatest > state.greatest {
            let factor = scoring.weight(simd, simd.splat(state.greatest), origin);
            totals = totals * factor;
            for sums in self.sums.iter_mut().skip(index).step_by(self.weights.len()) {
                let sums = SpanMut::from(&mut sums[..]);
                for at in (0..STRIP).step_by(LANES) {
                    sums.store(simd, at, sums.load(simd, at) * factor);
                }
            }
        }

        let weights = SpanMut::from(&mut self.weights[index][..]);
        for (&score, at) in scores.iter().zip((0..).step_by(LANES)) {
            let weight = scoring.weight(simd, score, origin);
            totals = totals + weight;
            if problem.compute == DType::Bf16 {
                weights.cast::<bf16>().store(simd, at, weight)
            } else {
                weights.store(simd, at, weight)
            }
        }
        *state = State { greatest, totals: totals.to_array() };
    }

    /// Adds the block's weighted values to the sums. `next` is what to prefetch from a feature on.
    fn add_values(&mut self, values: &View, block: &Range<usize>, next: impl Fn(usize) -> Walk) {
        let (size, depth) = (self.problem.dtype.size(), format::depth(self.problem.dtype));
        let (steps, stride) = (block.len().div_ceil(depth), row_stride(values));
        let weights =
            (|row: usize| self.weights[row].as_ptr().cast(), (depth * self.problem.compute.size()) as isize);
        for (sums, first) in self.sums.chunks_exact_mut(self.weights.len()).zip((0..).step_by(STRIP)) {
            let (features, start) =
                (STRIP.min(values.width() - first), address(values, block.start).wrapping_add(first * size));
            let panel_start = |panel: usize| start.wrapping_add(panel * PANEL * size);
            let mut panels = Panels::consecutive(self.values.as_ptr(), features.div_ceil(PANEL), steps);
            if features.is_multiple_of(PANEL) && block.len().is_multiple_of(depth) {
                let starts = std::array::from_fn(panel_start);
                panels = Panels { starts, row_stride: Some(stride), next: Some(next(first)), ..panels };
            } else {
                // Reading in place would run past the last key or feature.
                for (panel, to) in self.values.chunks_mut(steps * format::LINE).take(panels.count).enumerate()
                {
                    let columns = PANEL.min(features - panel * PANEL);
                    let source = Matrix {
                        start: panel_start(panel),
                        columns,
                        column_stride: size as isize,
                        inner: block.len(),
                        inner_stride: stride,
                    };
                    // SAFETY: these keys and features exist, and `to` has a line for each step.
                    unsafe { self.kernels.pack(&source, to.as_mut_ptr()) };
                }
                panels = Panels::consecutive(self.values.as_ptr(), panels.count, steps);
            }
            // SAFETY: the panels are whole, and a row of weights has one for every key of a full block.
            unsafe { self.kernels.multiply(weights, &panels, sums, Start::Resume, |_, _| ()) };
        }
    }
}

/// Where a row of a matrix starts. Panics if there is none.
fn address(matrix: &View, row: usize) -> *const u8 {
    matrix.as_ptr().wrapping_offset(matrix.row_offset(row) * matrix.dtype().size() as isize)
}

fn row_stride(matrix: &View) -> isize {
    matrix.strides()[0] * matrix.dtype().size() as isize
}

/// The walk over a matrix from a row on, which need not exist.
fn walk(matrix: &View, row: usize) -> Walk {
    let (stride, bytes) = (row_stride(matrix), matrix.width() * matrix.dtype().size());
    Walk::along_rows(matrix.as_ptr().wrapping_offset(stride.wrapping_mul(row as isize)), bytes, stride)
}
