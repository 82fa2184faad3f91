//! What is done to one row of sums.

use opwright_core::{DType, RowsMut, Token, View, with_float};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};
use posembedding::variants::rotate_to_halves;

use super::{Norm, Projection};

/// The projected queries of a block. Rows lie head by head, which makes each head a group of the last product.
pub(super) struct Heads<'a> {
    pub(super) token: Token,
    pub(super) q_up: Projection<'a>,
    pub(super) row_scales: Option<View<'a>>,
    /// For each token, its cosines and then its sines.
    pub(super) angles: &'a [f32],
    pub(super) interleaved: bool,
    pub(super) tokens: usize,
    pub(super) rotary: usize,
}

/// Rows that are written, with their type.
#[derive(Clone, Copy)]
pub(super) struct Target<'a>(pub(super) &'a RowsMut<'a>, pub(super) DType);

impl Heads<'_> {
    /// Writes a row's plain features to the start of its row of `plain`, and its rotated ones to the end of `rotated`.
    pub(super) fn split(&self, row: usize, sums: SpanMut<f32>, plain: Target, rotated: Target) {
        let (head, token) = (row / self.tokens, row % self.tokens);
        let (size, rotary) = (sums.len(), self.rotary);
        let (cos, sin) = self.angles[token * 2 * rotary..][..2 * rotary].split_at(rotary);
        dispatch!(self.token, |simd| {
            let values = self.q_up.values(simd, sums, head * size, self.row_scales.as_ref(), token);
            with_float!(plain.1, U => {
                plain.0.row::<U>(row).slice(0..size - rotary).convert_from(simd, *values.slice(0..size - rotary));
            });
            with_float!(rotated.1, U => {
                let to = rotated.0.row::<U>(row);
                let pairs = *values.slice(size - rotary..size);
                rotate_to_halves(simd, self.interleaved, pairs, [cos.into(), sin.into()], to.slice(to.len() - rotary..to.len()));
            });
        });
    }
}

impl Projection<'_> {
    /// Scales a token's exact `sums` in place. They are those of the columns from `column` on.
    #[inline(always)]
    pub(super) fn values<'s, S: Simd>(
        &self,
        simd: S,
        sums: SpanMut<'s, f32>,
        column: usize,
        row_scales: Option<&View>,
        token: usize,
    ) -> SpanMut<'s, f32> {
        let Some((scales, row_scales)) = self.scales.zip(row_scales) else { return sums };
        let scales = scales.row::<f32>(0).slice(column..column + sums.len());
        let own = simd.splat(row_scales.get(token, 0));
        for at in (0..sums.len()).step_by(LANES) {
            let mut lanes = sums.load(simd, at).to_array();
            for lane in &mut lanes {
                *lane = lane.to_bits() as i32 as f32;
            }
            sums.store(simd, at, simd.vector(lanes) * scales.load(simd, at) * own);
        }
        sums
    }
}

impl Norm<'_> {
    /// `to` may be `from`.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, simd: S, from: Span<f32>, to: SpanMut<f32>) {
        let mut squares = simd.zero();
        for at in (0..from.len()).step_by(LANES) {
            let value = from.load(simd, at);
            squares = value.mul_add(value, squares);
        }
        let scale = simd.splat(self.factor / (squares.reduce_sum() / from.len() as f32 + self.eps).sqrt());
        with_float!(self.weight.dtype(), W => for at in (0..from.len()).step_by(LANES) {
            to.store(simd, at, from.load(simd, at) * scale * self.weight.row::<W>(0).load(simd, at));
        });
    }
}

#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, values: SpanMut<f32>, factors: Span<f32>) {
    for at in (0..values.len()).step_by(LANES) {
        values.store(simd, at, values.load(simd, at) * factors.load(simd, at));
    }
}
