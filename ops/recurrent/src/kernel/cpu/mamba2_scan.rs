//! A lane is a column of the state. One pass over a tile updates it and multiplies it by C, four rows at a time, as
//! four sums across lanes cost about as much as one. Where there are the registers, a pass takes two tokens.

use opwright_core::{Arena, Context, Result, View, ViewMut};
use opwright_simd::{LANES, Simd, Vector, math, prefetch};

use super::matrix::{Matrix, MatrixMut};
use super::number;
use super::scan::{self, Chunk, Recurrence, Tile, widen};
use crate::Mamba2Scan;
use crate::tiling::scan::{CHUNK, ScanTiling};

const ROWS: usize = 4;
/// How far ahead a state is prefetched. Measured on Zen 5, with N = 128.
const PREFETCH_ROWS: usize = 16;

pub(crate) fn run(
    args: &Mamba2Scan<View>,
    outputs: &mut [ViewMut],
    tiling: &ScanTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    // SAFETY: this is the kernel that was given the states.
    unsafe { scan::run(args, args.batch(), args.states, &mut outputs[0], tiling, context, workspace) }
}

/// By token.
pub(super) struct Gates {
    steps: [f32; CHUNK],
    decays: [f32; CHUNK],
    /// The head's `d`.
    skip: Option<f32>,
}

/// Two rows for each of a chunk's tokens: B, and then C.
#[inline(always)]
fn operands<'a>(chunk: &Chunk<'a>, state_size: usize) -> MatrixMut<'a, f32> {
    MatrixMut::dense(chunk.operands, [2 * chunk.tokens.len(), state_size.next_multiple_of(LANES)])
}

impl Recurrence for Mamba2Scan<View<'_>> {
    type Gates = Gates;

    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, chunk: &Chunk) -> Gates {
        let (groups, state_size) = (self.b.shape()[1], self.b.width());
        let heads = self.x.shape()[1];
        let group = chunk.head / (heads / groups);
        let operands = operands(chunk, state_size);
        let mut dt = [0.0; CHUNK];
        for (index, token) in chunk.tokens.clone().enumerate() {
            widen(simd, &self.b, [token, group], 0..state_size, operands.row(2 * index));
            widen(simd, &self.c, [token, group], 0..state_size, operands.row(2 * index + 1));
            widen(simd, &self.x, [token, chunk.head], chunk.features.clone(), chunk.values.row(index));
            dt[index] = number(&self.dt, token, chunk.head);
        }

        let of_head = |parameter: &View| number(parameter, 0, chunk.head);
        let steps =
            math::softplus(simd, simd.vector(dt) + simd.splat(self.dt_bias.as_ref().map_or(0.0, of_head)));
        // In this order NaN stays NaN.
        let steps = simd.splat(self.dt_min as f32).max(steps);
        let steps = simd.splat(self.dt_max.unwrap_or(f64::INFINITY) as f32).min(steps);
        let a = simd.zero() - math::exp(simd, simd.splat(of_head(&self.a_log)));
        Gates {
            steps: steps.to_array(),
            decays: math::exp(simd, a * steps).to_array(),
            skip: self.d.as_ref().map(of_head),
        }
    }

    #[inline(always)]
    fn advance<S: Simd>(&self, simd: S, chunk: &Chunk, gates: &Gates, tile: &Tile, values: MatrixMut<f32>) {
        let count = chunk.tokens.len();
        let mut pass = Pass {
            operands: *operands(chunk, self.b.width()),
            decays: &gates.decays,
            inputs: [[0.0; LANES]; CHUNK],
            sums: [[0.0; LANES]; CHUNK],
        };
        for index in 0..count {
            pass.inputs[index] = (values.load(simd, index, 0) * simd.splat(gates.steps[index])).to_array();
        }
        let mut state = tile.before(chunk);
        let mut index = 0;
        while index < count {
            let is_pair =
                S::REGISTERS >= 32 && index + 1 < count && !tile.is_wanted(chunk.tokens.start + index);
            let last = index + usize::from(is_pair);
            let next = tile.after(chunk.tokens.start + last);
            if is_pair {
                pass.update::<S, 2>(simd, index, state, next);
            } else {
                pass.update::<S, 1>(simd, index, state, next);
            }
            tile.save(chunk.tokens.start + last);
            state = *next;
            index = last + 1;
        }
        // A vector that was read straight after its quarters were written would wait for them to reach the cache.
        for (index, &sums) in pass.sums[..count].iter().enumerate() {
            let results = match gates.skip {
                Some(skip) => simd.splat(skip).mul_add(values.load(simd, index, 0), simd.vector(sums)),
                None => simd.vector(sums),
            };
            values.store(simd, index, 0, results);
        }
    }
}

/// A chunk's tokens, for one tile.
struct Pass<'a> {
    operands: Matrix<'a, f32>,
    decays: &'a [f32; CHUNK],
    /// By token and row: x times the step.
    inputs: [[f32; LANES]; CHUNK],
    /// Likewise: the state times C.
    sums: [[f32; LANES]; CHUNK],
}

impl Pass<'_> {
    /// Takes a tile through `TOKENS` tokens from number `first`, with one load and one store of each vector.
    #[inline(always)]
    fn update<S: Simd, const TOKENS: usize>(
        &mut self,
        simd: S,
        first: usize,
        from: Matrix<f32>,
        to: MatrixMut<f32>,
    ) {
        let [_, columns] = from.extents();
        // With all the lengths known to be equal, the loop has one bound to check.
        let to = to.columns(0..columns);
        let operands = self.operands.rows(2 * first..2 * (first + TOKENS)).columns(0..columns);
        for top in (0..LANES).step_by(ROWS) {
            let (from, to) = (from.rows(top..top + ROWS), to.rows(top..top + ROWS));
            let mut decays = [simd.zero(); TOKENS];
            let mut inputs = [[simd.zero(); ROWS]; TOKENS];
            for token in 0..TOKENS {
                decays[token] = simd.splat(self.decays[first + token]);
                for (input, &x) in inputs[token].iter_mut().zip(&self.inputs[first + token][top..top + ROWS])
                {
                    *input = simd.splat(x);
                }
            }
            let mut sums = [[simd.zero(); ROWS]; TOKENS];
            for at in (0..columns / LANES).map(|vector| vector * LANES) {
                if TOKENS == 1 {
                    // A decoded token reads from memory, in an order that the hardware's prefetcher follows badly.
                    (0..ROWS).for_each(|row| prefetch(from.address(PREFETCH_ROWS + row, at)));
                }
                let mut states = [simd.zero(); ROWS];
                for (row, state) in states.iter_mut().enumerate() {
                    *state = from.load(simd, row, at);
                }
                for (token, sums) in sums.iter_mut().enumerate() {
                    let (b, c) = (operands.load(simd, 2 * token, at), operands.load(simd, 2 * token + 1, at));
                    for (row, (state, sum)) in states.iter_mut().zip(sums).enumerate() {
                        *state = decays[token].mul_add(*state, inputs[token][row] * b);
                        *sum = state.mul_add(c, *sum);
                    }
                }
                for (row, state) in states.into_iter().enumerate() {
                    to.store(simd, row, at, state);
                }
            }
            for (token, sums) in sums.into_iter().enumerate() {
                self.sums[first + token][top..top + ROWS].copy_from_slice(&Vector::reduce_sums(sums));
            }
        }
    }
}
