//! A lane is a column of the state. One pass over a tile updates it and multiplies it by C, four rows at a time, as
//! four sums across lanes cost about as much as one.

use opwright_core::{Arena, Context, Result, View, ViewMut};
use opwright_simd::{LANES, Simd, Vector, math};

use super::matrix::{Matrix, MatrixMut};
use super::scan::{self, Chunk, Recurrence, Tile};
use super::{number, widen_row};
use crate::Mamba2Scan;
use crate::tiling::scan::{CHUNK, ScanTiling};

const ROWS: usize = 4;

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

/// B and C of a chunk's token number `index`, as two rows.
#[inline(always)]
fn operands<'a>(chunk: &Chunk<'a>, index: usize, state_size: usize) -> MatrixMut<'a, f32> {
    let len = state_size.next_multiple_of(LANES);
    MatrixMut::dense(chunk.operands.slice(2 * index * len..chunk.operands.len()), [2, len])
}

impl Recurrence for Mamba2Scan<View<'_>> {
    type Gates = Gates;

    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, chunk: &Chunk) -> Gates {
        let (groups, state_size) = (self.b.shape()[1], self.b.width());
        let heads = self.x.shape()[1];
        let group = chunk.head / (heads / groups);
        let mut dt = [0.0; CHUNK];
        for (index, token) in chunk.tokens.clone().enumerate() {
            let operands = operands(chunk, index, state_size);
            widen_row(simd, &self.b, token * groups + group, 0..state_size, operands.row(0));
            widen_row(simd, &self.c, token * groups + group, 0..state_size, operands.row(1));
            widen_row(
                simd,
                &self.x,
                token * heads + chunk.head,
                chunk.features.clone(),
                chunk.values.row(index),
            );
            dt[index] = number(&self.dt, token, chunk.head);
        }

        let of_head = |parameter: &View| number(parameter, 0, chunk.head);
        let steps = softplus(simd, simd.vector(dt) + simd.splat(self.dt_bias.as_ref().map_or(0.0, of_head)));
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
        let mut state = tile.before(chunk);
        let mut sums = [[0.0; LANES]; CHUNK];
        for (index, token) in chunk.tokens.clone().enumerate() {
            let inputs = (values.load(simd, index, 0) * simd.splat(gates.steps[index])).to_array();
            let operands = operands(chunk, index, self.b.width());
            let decay = simd.splat(gates.decays[index]);
            let next = tile.after(token);
            for (group, (sums, inputs)) in
                sums[index].as_chunks_mut().0.iter_mut().zip(inputs.as_chunks().0).enumerate()
            {
                let rows = group * ROWS..(group + 1) * ROWS;
                *sums = update(simd, state.rows(rows.clone()), next.rows(rows), *operands, decay, inputs);
            }
            tile.save(token);
            state = *next;
        }
        // A vector that was read straight after its quarters were written would wait for them to reach the cache.
        for (index, &sums) in sums[..chunk.tokens.len()].iter().enumerate() {
            let results = match gates.skip {
                Some(skip) => simd.splat(skip).mul_add(values.load(simd, index, 0), simd.vector(sums)),
                None => simd.vector(sums),
            };
            values.store(simd, index, 0, results);
        }
    }
}

/// Writes `decay * from + outer(inputs, B)`, and returns its product with C.
#[inline(always)]
fn update<S: Simd>(
    simd: S,
    from: Matrix<f32>,
    to: MatrixMut<f32>,
    operands: Matrix<f32>,
    decay: S::Vector,
    inputs: &[f32; ROWS],
) -> [f32; ROWS] {
    let [_, columns] = from.extents();
    // With all the lengths known to be equal, the loop has one bound to check.
    let (to, operands) = (to.columns(0..columns), operands.columns(0..columns));
    let mut sums = [simd.zero(); ROWS];
    for at in (0..columns / LANES).map(|vector| vector * LANES) {
        let (b, c) = (operands.load(simd, 0, at), operands.load(simd, 1, at));
        for (row, sum) in sums.iter_mut().enumerate() {
            let state = decay.mul_add(from.load(simd, row, at), simd.splat(inputs[row]) * b);
            to.store(simd, row, at, state);
            *sum = state.mul_add(c, *sum);
        }
    }
    Vector::reduce_sums(sums)
}

/// `ln(1 + e^x)`, as `max(x, 0) + 2 atanh(z / (2 + z))` with `z = e^-|x|`. The argument of atanh is at most 1/3, where
/// seven terms of its series leave a relative error of 2e-8.
#[inline(always)]
fn softplus<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let z = math::exp(simd, x.min(simd.zero() - x));
    let ratio = z / (simd.splat(2.0) + z);
    let mut series = simd.zero();
    for term in (0..7).rev() {
        series = series.mul_add(ratio * ratio, simd.splat(2.0 / (2 * term + 1) as f32));
    }
    series.mul_add(ratio, simd.zero().max(x))
}
