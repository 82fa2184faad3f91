//! The derivatives of the activations, and of a gate.

use std::f32::consts::{FRAC_2_PI, PI};

use opwright_core::{Arena, Context, DType, Element, Result, View, ViewMut, with_float};
use opwright_simd::math::{self, Clamp};
use opwright_simd::{Float, LANES, Simd, SpanMut, Vector, dispatch};

use super::map::Operation;
use crate::tiling::RowTiling;
use crate::{GateBackward, Nonlinearity};

pub(crate) fn run(
    args: &GateBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &RowTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let [grad_gate, grad_up] = outputs else { unreachable!("the definition has two outputs") };
    context.for_rows(tiling.split, [grad_gate, grad_up], |rows, outputs| {
        with_float!(args.gate.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
            match args.grad.dtype() {
                DType::F32 => differentiate::<_, T, f32>(simd, args, row, outputs.each_ref().map(|output| output.row(row))),
                _ => differentiate::<_, T, T>(simd, args, row, outputs.each_ref().map(|output| output.row(row))),
            }
        }))
    });
    Ok(())
}

#[inline(always)]
fn differentiate<S: Simd, T: Float + Element, G: Float + Element>(
    simd: S,
    args: &GateBackward<View>,
    row: usize,
    [grad_gate, grad_up]: [SpanMut<G>; 2],
) {
    // Cutting every row to one length leaves the loop a single test for its tail.
    let all = || 0..grad_gate.len();
    let grad = args.grad.row::<G>(row).slice(all());
    let [gate, up] = [&args.gate, &args.up].map(|tensor| tensor.row::<T>(row).slice(all()));
    let grad_up = grad_up.slice(all());

    // The gate is multiplied by alpha and up divided by it, which cancel in the gate's gradient.
    let clamp = Clamp::new(args.limit, args.up_offset, args.alpha);
    let unscaled = Clamp::new(args.limit, args.up_offset, None);
    let over_alpha = simd.splat(args.alpha.map_or(1.0, |alpha| alpha.recip() as f32));
    let limit = simd.splat(args.limit.map_or(f32::INFINITY, |limit| limit as f32));
    for at in all().step_by(LANES) {
        let grad = grad.load(simd, at);
        let gate = gate.load(simd, at);
        let up = up.load(simd, at);
        let (value, slope) = value_and_slope(simd, args.activation, clamp.gate(simd, gate));
        let of_gate = grad * slope * unscaled.up(simd, up);
        let of_up = grad * (value * over_alpha);
        grad_gate.store(simd, at, Vector::select(limit.less(gate), simd.zero(), of_gate));
        grad_up.store(simd, at, Vector::select(limit.less(up.max(simd.zero() - up)), simd.zero(), of_up));
    }
}

#[inline(always)]
fn value_and_slope<S: Simd>(simd: S, function: Nonlinearity, x: S::Vector) -> (S::Vector, S::Vector) {
    let one = simd.splat(1.0);
    // For `x * sigmoid(z)`: that sigmoid, and x times the derivative of z.
    let (share, rate) = match function {
        Nonlinearity::Silu => (math::sigmoid(simd, x), x),
        Nonlinearity::QuickGelu => (math::sigmoid(simd, x * simd.splat(1.702)), x * simd.splat(1.702)),
        Nonlinearity::GeluTanh => {
            let slope = 2.0 * FRAC_2_PI.sqrt();
            (
                math::normal_cdf_tanh(simd, x),
                x * (x * x).mul_add(simd.splat(3.0 * slope * 0.044_715), simd.splat(slope)),
            )
        }
        _ => {
            let value = function.apply(simd, [x]);
            let slope = match function {
                Nonlinearity::Relu => Vector::select(simd.zero().less(x), one, value),
                Nonlinearity::Relu2 => math::relu(simd, x + x),
                Nonlinearity::Gelu => {
                    let density =
                        math::exp(simd, x * x * simd.splat(-0.5)) * simd.splat((2.0 * PI).sqrt().recip());
                    x.mul_add(density, math::normal_cdf(simd, x))
                }
                Nonlinearity::Sigmoid => value * (one - value),
                Nonlinearity::Tanh => one - value * value,
                Nonlinearity::Softplus => math::sigmoid(simd, x),
                _ => value,
            };
            return (value, slope);
        }
    };
    (x * share, (share * (one - share)).mul_add(rate, share))
}
