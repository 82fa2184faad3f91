//! A lane is a column of the state, so nothing is summed across lanes. One pass over a tile updates it, multiplies it by
//! the query, and multiplies it by the next token's key: four multiplications for each load and store.

use opwright_core::{Arena, Context, Result, View, ViewMut};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, math};

use super::matrix::{Matrix, MatrixMut};
use super::number;
use super::scan::{self, Chunk, Recurrence, Tile, widen};
use crate::GatedDeltaRule;
use crate::tiling::scan::{CHUNK, ScanTiling, WIDE_TILE};

pub(crate) fn run(
    args: &GatedDeltaRule<View>,
    outputs: &mut [ViewMut],
    tiling: &ScanTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    // SAFETY: this is the kernel that was given the states.
    unsafe { scan::run(args, args.batch(), args.states, &mut outputs[0], tiling, context, workspace) }
}

/// A token's number for each row of the state.
#[derive(Clone, Copy)]
struct Operands<'a> {
    /// Scaled.
    query: SpanMut<'a, f32>,
    key: SpanMut<'a, f32>,
    decay: SpanMut<'a, f32>,
    /// Its product with the state before the token is the key's with the decayed state.
    decayed_key: SpanMut<'a, f32>,
}

impl<'a> Operands<'a> {
    /// Those of a chunk's token number `index`, padded to whole vectors.
    #[inline(always)]
    fn of(chunk: &Chunk<'a>, index: usize, key_size: usize) -> Self {
        let len = key_size.next_multiple_of(LANES);
        let rows = MatrixMut::dense(chunk.operands.slice(4 * index * len..chunk.operands.len()), [4, len]);
        Self { query: rows.row(0), key: rows.row(1), decay: rows.row(2), decayed_key: rows.row(3) }
    }
}

impl Recurrence for GatedDeltaRule<View<'_>> {
    /// Beta.
    type Gates = [f32; CHUNK];

    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, chunk: &Chunk) -> [f32; CHUNK] {
        let (key_heads, key_size) = (self.q.shape()[1], self.q.width());
        let heads = self.v.shape()[1];
        let key_head = chunk.head / (heads / key_heads);
        let scale = self.scale.unwrap_or(1.0 / (key_size as f64).sqrt()) as f32;
        let mut betas = [0.0; CHUNK];
        for (index, token) in chunk.tokens.clone().enumerate() {
            let Operands { query, key, decay, decayed_key } = Operands::of(chunk, index, key_size);
            widen(simd, &self.q, [token, key_head], 0..key_size, query);
            widen(simd, &self.k, [token, key_head], 0..key_size, key);
            widen(simd, &self.v, [token, chunk.head], chunk.features.clone(), chunk.values.row(index));
            betas[index] = number(&self.beta, token, chunk.head);

            let head_decay = if self.g.rank() == 2 {
                Some(math::exp(simd, simd.splat(number(&self.g, token, chunk.head))))
            } else {
                widen(simd, &self.g, [token, chunk.head], 0..key_size, decay);
                None
            };
            let (query_factor, key_factor) = match self.normalize {
                true => (scale * inverse_norm(simd, *query), inverse_norm(simd, *key)),
                false => (scale, 1.0),
            };
            for at in (0..key.len()).step_by(LANES) {
                let keys = key.load(simd, at) * simd.splat(key_factor);
                let decays = match head_decay {
                    Some(decays) => decays,
                    None => math::exp(simd, decay.load(simd, at)),
                };
                query.store(simd, at, query.load(simd, at) * simd.splat(query_factor));
                key.store(simd, at, keys);
                decay.store(simd, at, decays);
                decayed_key.store(simd, at, keys * decays);
            }
        }
        betas
    }

    #[inline(always)]
    fn advance<S: Simd>(
        &self,
        simd: S,
        chunk: &Chunk,
        betas: &[f32; CHUNK],
        tile: &Tile,
        values: MatrixMut<f32>,
    ) {
        match values.extents() {
            [_, LANES] => advance::<S, 1>(simd, chunk, betas, tile, values),
            [_, WIDE_TILE] if S::REGISTERS >= 32 => {
                advance::<S, { WIDE_TILE / LANES }>(simd, chunk, betas, tile, values)
            }
            _ => unreachable!("a tile is wide only with AVX-512"),
        }
    }
}

#[inline(always)]
fn inverse_norm<S: Simd>(simd: S, x: Span<f32>) -> f32 {
    let mut squares = simd.zero();
    for at in (0..x.len()).step_by(LANES) {
        let x = x.load(simd, at);
        squares = x.mul_add(x, squares);
    }
    1.0 / (squares.reduce_sum() + 1e-6).sqrt()
}

/// For a tile whose rows have `N` vectors.
#[inline(always)]
fn advance<S: Simd, const N: usize>(
    simd: S,
    chunk: &Chunk,
    betas: &[f32; CHUNK],
    tile: &Tile,
    values: MatrixMut<f32>,
) {
    let mut state = tile.before(chunk);
    let [key_size, _] = state.extents();
    let mut recalled = recall::<S, N>(simd, state, *Operands::of(chunk, 0, key_size).decayed_key);
    for (index, token) in chunk.tokens.clone().enumerate() {
        let mut deltas = recalled;
        for (vector, delta) in deltas.iter_mut().enumerate() {
            *delta = (values.load(simd, index, vector * LANES) - *delta) * simd.splat(betas[index]);
        }
        let operands = Operands::of(chunk, index, key_size);
        let next = tile.after(token);
        let results;
        (results, recalled) = if token + 1 < chunk.tokens.end {
            let next_key = Operands::of(chunk, index + 1, key_size).decayed_key;
            update(simd, state, next, operands, deltas, Some(*next_key))
        } else {
            update(simd, state, next, operands, deltas, None)
        };
        for (vector, result) in results.into_iter().enumerate() {
            values.store(simd, index, vector * LANES, result);
        }
        tile.save(token);
        state = *next;
    }
}

/// `key @ state`, summed in the same order as by [`update`].
#[inline(always)]
fn recall<S: Simd, const N: usize>(simd: S, state: Matrix<f32>, key: Span<f32>) -> [S::Vector; N] {
    let mut sums = [simd.zero(); N];
    let [rows, _] = state.extents();
    let key = key.slice(0..rows);
    for row in 0..rows {
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = simd.splat(key.get(row)).mul_add(state.load(simd, row, vector * LANES), *sum);
        }
    }
    sums
}

/// Writes `decay * from + outer(key, deltas)`, and returns its products with the query and with `next_key`.
#[inline(always)]
fn update<S: Simd, const N: usize>(
    simd: S,
    from: Matrix<f32>,
    to: MatrixMut<f32>,
    operands: Operands,
    deltas: [S::Vector; N],
    next_key: Option<Span<f32>>,
) -> ([S::Vector; N], [S::Vector; N]) {
    let [rows, _] = from.extents();
    // With all the lengths known to be equal, the loop has no bounds to check.
    let (from, to) = (from.columns(0..N * LANES), to.rows(0..rows).columns(0..N * LANES));
    let [query, key, decay] = [operands.query, operands.key, operands.decay].map(|span| span.slice(0..rows));
    let next_key = next_key.map(|span| span.slice(0..rows));
    let mut results = [simd.zero(); N];
    let mut recalled = [simd.zero(); N];
    for row in 0..rows {
        let query = simd.splat(query.get(row));
        let key = simd.splat(key.get(row));
        let decay = simd.splat(decay.get(row));
        let next_key = next_key.map(|span| span.get(row));
        for vector in 0..N {
            let state = decay.mul_add(from.load(simd, row, vector * LANES), key * deltas[vector]);
            to.store(simd, row, vector * LANES, state);
            results[vector] = query.mul_add(state, results[vector]);
            if let Some(next_key) = next_key {
                recalled[vector] = simd.splat(next_key).mul_add(state, recalled[vector]);
            }
        }
    }
    (results, recalled)
}
