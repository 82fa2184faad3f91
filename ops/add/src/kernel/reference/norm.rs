use opwright_core::DType;
use opwright_core::reference::{Array, Expected, round_to, unit_roundoff};

use super::elementwise::function;
use crate::{
    AddLayerNorm, AddRmsNorm, GatedRmsNorm, LayerNorm, Nonlinearity, NormGate, RmsNorm, RmsNormBackward,
};

/// One over a row's root mean square.
fn scale_of(row: &[impl Into<Expected> + Copy], eps: f64) -> Expected {
    let squares = Expected::sum(row.iter().map(|&x| x.into().times(x)));
    let mean = squares.value / row.len() as f64 + eps;
    if mean < f32::MIN_POSITIVE.into() {
        // Only with no eps: the squares vanish in f32.
        return Expected::ANY;
    }
    // The root halves the relative error of the sum. Six more roundings follow it.
    let relative = squares.slack / row.len() as f64 / mean / 2.0 + 6.0 * 2f64.powi(-24);
    Expected { value: mean.sqrt().recip(), slack: relative / mean.sqrt() }
}

pub(crate) fn rms_norm(RmsNorm { x, weight, eps }: &RmsNorm<&Array>) -> [Vec<Expected>; 1] {
    let normalise = |row: &[f64]| {
        let scale = scale_of(row, *eps);
        row.iter().zip(&weight.data).map(|(x, weight)| scale.times(x * weight)).collect::<Vec<_>>()
    };
    [x.rows().flat_map(normalise).collect()]
}

pub(crate) fn rms_norm_backward(
    RmsNormBackward { grad, x, weight, eps }: &RmsNormBackward<&Array>,
) -> [Vec<Expected>; 2] {
    let (mut grad_x, mut terms) = (Vec::new(), vec![Vec::new(); x.width()]);
    for (x, grad) in x.rows().zip(grad.rows()) {
        let (scale, weighted) = (scale_of(x, *eps), |i: usize| grad[i] * weight.data[i]);
        let mean = Expected::sum((0..x.len()).map(|i| x[i] * weighted(i) / x.len() as f64));
        for (i, terms) in terms.iter_mut().enumerate() {
            grad_x.push(Expected::sum([
                scale.times(weighted(i)),
                scale.times(scale).times(scale).times(mean).times(-x[i]),
            ]));
            terms.push(scale.times(x[i] * grad[i]));
        }
    }
    [grad_x, terms.into_iter().map(Expected::sum).collect()]
}

pub(crate) fn add_rms_norm(
    AddRmsNorm { x, residual, weight, eps }: &AddRmsNorm<&Array>,
) -> [Vec<Expected>; 2] {
    let summed = rounded_sum(x, residual);
    let [normed] = rms_norm(&RmsNorm::new(&summed, weight).eps(*eps));
    [normed, summed.data.into_iter().map(Expected::exact).collect()]
}

fn rounded_sum(x: &Array, residual: &Array) -> Array {
    let sums = x.data.iter().zip(&residual.data).map(|(a, b)| round_to(x.dtype, round_to(DType::F32, a + b)));
    Array { data: sums.collect(), ..x.clone() }
}

pub(crate) fn gated_rms_norm(args: &GatedRmsNorm<&Array>) -> [Vec<Expected>; 1] {
    let GatedRmsNorm { x, gate, weight, eps, gate_first, group_size, activation } = *args;
    let activation = if activation == NormGate::Silu { Nonlinearity::Silu } else { Nonlinearity::Sigmoid };
    let size = group_size.unwrap_or(x.width()).max(1);
    let normalise = |(x, gate): (&[f64], &[f64])| {
        let times_gate = |(&x, &gate): (&f64, &f64)| function(activation, gate).times(x).rounded(DType::F32);
        let gated: Vec<_> = x.iter().zip(gate).map(times_gate).collect();
        let scale = if gate_first { scale_of(&gated, eps) } else { scale_of(x, eps) };
        gated.into_iter().map(move |gated| scale.times(gated))
    };
    let normalised = x.data.chunks(size).zip(gate.data.chunks(size)).flat_map(normalise);
    [normalised.zip(weight.data.iter().cycle()).map(|(value, &weight)| value.times(weight)).collect()]
}

/// Every error is in proportion to the deviations, and none to the mean.
pub(crate) fn layer_norm(&LayerNorm { x, weight, bias, eps }: &LayerNorm<&Array>) -> [Vec<Expected>; 1] {
    let normalise = |row: &[f64]| {
        let count = row.len() as f64;
        let mean = row.iter().sum::<f64>() / count;
        let spread = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt();
        // A kernel sums about a pivot, which may be off the mean by the spread or by the error of an f32 sum.
        let sum_error = 4.0 * count.sqrt() * unit_roundoff(DType::F32);
        let slack = sum_error * 2.0 * spread.max(sum_error * mean.abs());
        let deviations: Vec<_> =
            row.iter().map(|x| Expected { value: x - mean, slack }.rounded(DType::F32)).collect();
        let scale = scale_of(&deviations, eps);
        deviations.into_iter().enumerate().map(move |(i, deviation)| {
            let weighted = scale.times(deviation).times(weight.map_or(1.0, |weight| weight.data[i]));
            bias.map_or(weighted, |bias| Expected::sum([weighted, bias.data[i].into()]))
        })
    };
    [x.rows().flat_map(normalise).collect()]
}

pub(crate) fn add_layer_norm(args: &AddLayerNorm<&Array>) -> Vec<Vec<Expected>> {
    let summed = rounded_sum(args.x, args.residual);
    let mut outputs = Vec::from(layer_norm(&LayerNorm { x: &summed, ..args.norm() }));
    outputs.extend(args.return_sum.then(|| summed.data.into_iter().map(Expected::exact).collect()));
    outputs
}
