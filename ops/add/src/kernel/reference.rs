//! The formulas in plain `f64`.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, indices, round_to};

use crate::{Add, AddRmsNorm, RmsNorm, RmsNormBackward};

pub(crate) fn add(Add { x, y, alpha }: &Add<&Array>) -> [Vec<Expected>; 1] {
    let (mut shape, other) =
        if x.shape.len() < y.shape.len() { (y.shape.clone(), x) } else { (x.shape.clone(), y) };
    for (extent, &other) in shape.iter_mut().rev().zip(other.shape.iter().rev()) {
        *extent = if *extent == 1 { other } else { *extent };
    }
    let element = |index: Vec<usize>| {
        let (left, right) = (x.at(&index), y.at(&index));
        if x.dtype.is_float() {
            return Expected::sum([left, alpha * right]);
        }
        let [left, alpha, right] = [left, *alpha, right].map(|integer| i128::from(integer as i64));
        Expected::exact(wrap(left + alpha * right, x.dtype))
    };
    [indices(&shape).map(element).collect()]
}

fn wrap(value: i128, dtype: DType) -> f64 {
    let period = 1i128 << (8 * dtype.size());
    let lowest = if dtype == DType::U8 { 0 } else { -period / 2 };
    ((value - lowest).rem_euclid(period) + lowest) as f64
}

/// One over a row's root mean square.
fn scale_of(row: &[f64], eps: f64) -> Expected {
    let squares = Expected::sum(row.iter().map(|x| x * x));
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
    let sums = x.data.iter().zip(&residual.data).map(|(a, b)| round_to(x.dtype, round_to(DType::F32, a + b)));
    let summed = Array { data: sums.collect(), ..(*x).clone() };
    let [normed] = rms_norm(&RmsNorm::new(&summed, weight).eps(*eps));
    [normed, summed.data.into_iter().map(Expected::exact).collect()]
}
