//! What happens to finished sums while they are in the first-level cache.

use std::ops::Range;

use opwright_core::{Context, Element, Token, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch, math};

use super::{Addend, Combine, Gates, Input, Operands};
use crate::format::PANEL;
use crate::micro::{Accumulators, CodePanels, Microkernel, load_scales};
use crate::tiling::{NC, Product};
use crate::{Activation, Clamp};

/// Sums that are complete.
pub(super) struct Finished<'a> {
    pub(super) group: usize,
    pub(super) rows: Range<usize>,
    /// Output columns. Their sums start each row of `sums`.
    pub(super) columns: Range<usize>,
    /// Where in each row the sums of the matching up columns start, if the product is gated.
    pub(super) up_at: usize,
    pub(super) sums: &'a Accumulators<'a>,
}

/// Takes the codes' excess off the `i32` sums of a product of bytes. Sums may have wrapped, and come right again
/// without it. With `panels` they are then scaled into floats; those of a [`Source`](super::Source) stay exact.
pub(super) fn correct_integers(
    token: Token,
    kernel: &Microkernel,
    panels: Option<&CodePanels>,
    input: &Input,
    rows: Range<usize>,
    sums: &mut Accumulators,
) {
    dispatch!(token, |simd| for (index, row) in rows.enumerate() {
        let row_scale = input.row_scale(row);
        let excess = row_scale.sum.wrapping_mul(kernel.code_excess);
        let exact = |sum: f32| (sum.to_bits() as i32).wrapping_sub(excess);
        let sums = sums.row_mut(index);
        let Some(panels) = panels else {
            sums.iter_mut().for_each(|sum| *sum = f32::from_bits(exact(*sum) as u32));
            continue;
        };
        for (sums, &panel) in sums.as_chunks_mut::<PANEL>().0.iter_mut().zip(&panels.starts[..panels.count]) {
            for sum in &mut *sums {
                *sum = exact(*sum) as f32;
            }
            // SAFETY: every panel of this coding starts with its scales.
            let (scale, offset) = unsafe { load_scales(simd, panels.coding, panel) };
            let centred = offset.mul_add(simd.splat(-(row_scale.sum as f32)), simd.vector(*sums));
            *sums = (centred * scale * simd.splat(row_scale.scale)).to_array();
        }
    })
}

/// Bias, activation, gating and the one rounding.
pub(super) struct Epilogue<'a> {
    token: Token,
    bias: Option<View<'a>>,
    activation: Option<Activation>,
    clamp: Clamp,
    gated: bool,
    interleaved: bool,
    gate_last: bool,
    gates: Option<Gates<'a>>,
}

impl<'a> Epilogue<'a> {
    pub(super) fn new(context: &Context, product: &Product, operands: &Operands<'a>) -> Self {
        Self {
            token: context.token(),
            bias: operands.bias,
            activation: operands.activation,
            clamp: operands.clamp,
            gated: product.problem.gated,
            interleaved: product.problem.interleaved,
            gate_last: operands.gate_last,
            gates: operands.gates,
        }
    }

    /// # Safety
    /// No other thread may touch the tile's rows and columns of `out`.
    pub(super) unsafe fn store(&self, tile: &Finished, out: &ViewMut) {
        if let Some(gates) = self.gates {
            // SAFETY: the caller's promise.
            return unsafe { self.store_times_gates(tile, gates, out) };
        }
        if self.interleaved {
            // SAFETY: the caller's promise.
            return unsafe { self.store_interleaved(tile, out) };
        }
        // SAFETY: the caller's promise.
        unsafe {
            with_float!(out.dtype(), T => dispatch!(self.token, |simd| self.store_as::<_, T>(simd, tile, out)), _ => {
                for (index, row) in tile.rows.clone().enumerate() {
                    let integers = Span::from(&tile.sums.row(index)[..tile.columns.len()]).cast();
                    out.claim_row::<i32>(row).slice(tile.columns.clone()).copy_from(integers);
                }
            })
        }
    }

    /// # Safety
    /// As for [`Epilogue::store`].
    #[inline(never)]
    unsafe fn store_times_gates(&self, tile: &Finished, gates: Gates, out: &ViewMut) {
        assert!(self.activation.is_none() && !self.gated);
        let bias = bias_of(self.token, self.bias.as_ref(), tile);
        let bias = Span::from(&bias[..]);
        with_float!(out.dtype(), T => dispatch!(self.token, |simd| for (index, row) in tile.rows.clone().enumerate() {
            let gates = match gates {
                Gates::InOutput => out.view().row::<f32>(row),
                Gates::In(gates) => gates.row::<f32>(row),
            };
            let gates = gates.slice(tile.columns.clone());
            let sums = Span::from(tile.sums.row(index));
            // SAFETY: the caller has given the tile's elements to this thread.
            let out = unsafe { out.claim_row::<T>(row) }.slice(tile.columns.clone());
            for at in (0..out.len()).step_by(LANES) {
                let up = self.clamp.up(simd, sums.load(simd, at) + bias.load(simd, at));
                out.store(simd, at, gates.load(simd, at) * up);
            }
        }))
    }

    /// # Safety
    /// As for [`Epilogue::store`], where column `i` of `out` belongs to the tile that has sums `2i` and `2i + 1`.
    #[inline(never)]
    unsafe fn store_interleaved(&self, tile: &Finished, out: &ViewMut) {
        assert!(tile.columns.start.is_multiple_of(2) && tile.columns.end.is_multiple_of(2));
        let activation = self.activation.expect("a gate has an activation");
        let bias = bias_of(self.token, self.bias.as_ref(), tile);
        let bias = Span::from(&bias[..]);
        with_float!(out.dtype(), T => dispatch!(self.token, |simd| for (index, row) in tile.rows.clone().enumerate() {
            let sums = Span::from(&tile.sums.row(index)[..tile.columns.len()]);
            // SAFETY: the caller has given the tile's elements to this thread.
            let out = unsafe { out.claim_row::<T>(row) }.slice(tile.columns.start / 2..tile.columns.end / 2);
            for at in (0..out.len()).step_by(LANES) {
                let first = sums.load(simd, 2 * at) + bias.load(simd, 2 * at);
                let second = sums.load(simd, 2 * at + LANES) + bias.load(simd, 2 * at + LANES);
                let [gate, up] = math::deinterleave(simd, [first, second]);
                out.store(simd, at, activation.apply(simd, self.clamp.gate(simd, gate)) * self.clamp.up(simd, up));
            }
        }))
    }

    #[inline(always)]
    unsafe fn store_as<S: Simd, T: Float + Element>(&self, simd: S, tile: &Finished, out: &ViewMut) {
        // Adding -0 changes no sum, not even a zero's sign.
        let mut given;
        let mut bias = &[-0.0; NC];
        if let Some(view) = &self.bias {
            given = *bias;
            for (at, first) in
                [(0, 0), (tile.up_at, out.width())].into_iter().take(1 + usize::from(self.gated))
            {
                let (to, columns) =
                    (SpanMut::from(&mut given[at..]), first + tile.columns.start..first + tile.columns.end);
                with_float!(view.dtype(), B => to.convert_from(simd, view.row::<B>(tile.group).slice(columns)));
            }
            bias = &given;
        }
        let (gate, up) = if self.gated && self.gate_last { (tile.up_at, 0) } else { (0, tile.up_at) };
        // SAFETY: the caller has given the tile's elements to this thread.
        let out_row = unsafe { out.row_claimer::<T>() };
        if self.activation.is_none() && !self.gated {
            // After a matrix unit, a short K leaves little more time for a row than its stores take.
            for index in 0..tile.rows.len() {
                let out = out_row(tile.rows.start + index).slice(tile.columns.clone());
                let (sums, bias) = (tile.sums.row(index).as_chunks().0, bias.as_chunks().0);
                for panel in 0..out.len().div_ceil(PANEL) {
                    out.store(simd, panel * PANEL, simd.vector(sums[panel]) + simd.vector(bias[panel]));
                }
            }
            return;
        }
        let bias = Span::from(&bias[..]);
        for index in 0..tile.rows.len() {
            let out = out_row(tile.rows.start + index).slice(tile.columns.clone());
            let sums = Span::from(tile.sums.row(index));
            for at in (0..out.len()).step_by(LANES) {
                let mut value = sums.load(simd, gate + at) + bias.load(simd, gate + at);
                if let Some(activation) = self.activation {
                    value = activation.apply(simd, self.clamp.gate(simd, value));
                }
                if self.gated {
                    value = value * self.clamp.up(simd, sums.load(simd, up + at) + bias.load(simd, up + at));
                }
                out.store(simd, at, value);
            }
        }
    }
}

/// The bias of a tile's columns. Without one it is -0, which changes no sum, not even a zero's sign.
fn bias_of(token: Token, bias: Option<&View>, tile: &Finished) -> [f32; NC] {
    let mut widened = [-0.0; NC];
    if let Some(bias) = bias {
        let to = SpanMut::from(&mut widened[..tile.columns.len()]);
        with_float!(bias.dtype(), B => {
            let from = bias.row::<B>(tile.group).slice(tile.columns.clone());
            dispatch!(token, |simd| to.convert_from(simd, from))
        });
    }
    widened
}

/// Sets `totals`, whose rows are `stride` apart, to `columns` of the scaled addend.
pub(super) fn load_totals(
    token: Token,
    addend: &Addend,
    columns: Range<usize>,
    totals: &mut [f32],
    stride: usize,
) {
    for (row, totals) in totals.chunks_exact_mut(stride).enumerate() {
        let scale = addend
            .scales
            .map_or(1.0, |scales| with_float!(scales.dtype(), T => scales.get::<T>(0, row).widen()));
        let from = addend.rows.row::<f32>(row).slice(columns.clone());
        let total = SpanMut::from(&mut totals[..columns.len()]);
        dispatch!(token, |simd| for at in (0..total.len()).step_by(LANES) {
            total.store(simd, at, from.load(simd, at) * simd.splat(scale));
        });
    }
}

/// Adds each row of `tile`, with its bias and scaled, to its target among `totals`, whose rows are `stride` apart.
pub(super) fn accumulate(
    token: Token,
    tile: &Finished,
    bias: Option<&View>,
    combine: &Combine,
    totals: &mut [f32],
    stride: usize,
) {
    let widened;
    let bias = match bias {
        Some(_) => {
            widened = bias_of(token, bias, tile);
            Span::from(&widened[..])
        }
        None => Span::from([-0.0; NC].as_slice()),
    };
    dispatch!(token, |simd| for (index, row) in tile.rows.clone().enumerate() {
        let total =
            SpanMut::from(&mut totals[combine.targets[row] as usize * stride..][..tile.columns.len()]);
        let sums = Span::from(tile.sums.row(index));
        let scale = simd.splat(combine.scales[row]);
        for at in (0..total.len()).step_by(LANES) {
            let sum = sums.load(simd, at) + bias.load(simd, at);
            total.store(simd, at, sum.mul_add(scale, total.load(simd, at)));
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
