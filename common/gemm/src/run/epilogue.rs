//! What happens to finished sums while they are in the first-level cache.

use std::ops::Range;

use opwright_core::{Context, Element, Token, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::sweep::Finished;
use super::{Combine, Operands};
use crate::Activation;
use crate::micro::{STRIP, Sums};
use crate::tiling::Product;

/// Bias, activation, gating and the one rounding.
pub(super) struct Epilogue<'a> {
    token: Token,
    bias: Option<View<'a>>,
    activation: Option<Activation>,
    gated: bool,
    gate_last: bool,
}

impl<'a> Epilogue<'a> {
    pub(super) fn new(context: &Context, product: &Product, operands: &Operands<'a>) -> Self {
        Self {
            token: context.token(),
            bias: operands.bias,
            activation: operands.activation,
            gated: product.problem.gated,
            gate_last: operands.gate_last,
        }
    }

    /// # Safety
    /// No other thread may touch the tile's rows and columns of `out`.
    pub(super) unsafe fn store(&self, tile: &Finished, out: &ViewMut) {
        // SAFETY: the caller's promise.
        unsafe {
            with_float!(out.dtype(), T => dispatch!(self.token, |simd| self.store_as::<_, T>(simd, tile, out)), _ => {
                for (row, sums) in tile.rows.clone().zip(tile.sums) {
                    let integers = Span::from(&sums[..tile.columns.len()]).cast();
                    out.claim_row::<i32>(row).slice(tile.columns.clone()).copy_from(integers);
                }
            })
        }
    }

    #[inline(always)]
    unsafe fn store_as<S: Simd, T: Float + Element>(&self, simd: S, tile: &Finished, out: &ViewMut) {
        // Adding -0 changes no sum, not even a zero's sign.
        let mut bias: Sums = [-0.0; STRIP];
        if let Some(view) = &self.bias {
            for (at, first) in
                [(0, 0), (tile.up_at, out.width())].into_iter().take(1 + usize::from(self.gated))
            {
                let (to, columns) =
                    (SpanMut::from(&mut bias[at..]), first + tile.columns.start..first + tile.columns.end);
                with_float!(view.dtype(), B => to.convert_from(simd, view.row::<B>(tile.group).slice(columns)));
            }
        }
        let (gate, up) = if self.gated && self.gate_last { (tile.up_at, 0) } else { (0, tile.up_at) };
        let bias = Span::from(&bias[..]);
        for (row, sums) in tile.rows.clone().zip(tile.sums) {
            // SAFETY: the caller has given the tile's elements to this thread.
            let (out, sums) =
                (unsafe { out.claim_row::<T>(row) }.slice(tile.columns.clone()), Span::from(&sums[..]));
            for at in (0..out.len()).step_by(LANES) {
                let mut value = sums.load(simd, gate + at) + bias.load(simd, gate + at);
                if let Some(activation) = self.activation {
                    value = activation.apply(simd, value);
                }
                if self.gated {
                    value = value * (sums.load(simd, up + at) + bias.load(simd, up + at));
                }
                out.store(simd, at, value);
            }
        }
    }
}

/// Adds each row of `tile`, scaled, to its target among `totals`, whose rows are `stride` apart.
pub(super) fn accumulate(token: Token, tile: &Finished, combine: Combine, totals: &mut [f32], stride: usize) {
    dispatch!(token, |simd| for (row, sums) in tile.rows.clone().zip(tile.sums) {
        let total =
            SpanMut::from(&mut totals[combine.targets[row] as usize * stride..][..tile.columns.len()]);
        let (sums, scale) = (Span::from(&sums[..]), simd.splat(combine.scales[row]));
        for at in (0..total.len()).step_by(LANES) {
            total.store(simd, at, sums.load(simd, at).mul_add(scale, total.load(simd, at)));
        }
    })
}

/// Rounds `totals` into `columns` of every row of `out`.
///
/// # Safety
/// No other thread may touch these columns.
pub(super) unsafe fn store_totals(
    token: Token,
    totals: &[f32],
    stride: usize,
    out: &ViewMut,
    columns: Range<usize>,
) {
    with_float!(out.dtype(), T => dispatch!(token, |simd| for (row, totals) in totals.chunks_exact(stride).enumerate() {
        // SAFETY: the caller has given these columns to this thread.
        let out = unsafe { out.claim_row::<T>(row) }.slice(columns.clone());
        out.convert_from(simd, Span::from(&totals[..columns.len()]));
    }))
}
