use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator};

use super::rms_norm::{SAMPLE_SHAPES, check_eps};
use crate::{kernel, tiling};

operator! {
    /// Brings each row to a mean of 0 and a variance of 1, then applies a weight and a bias.
    ///
    /// The whole formula is computed in f32 and rounded once. A mean that is far larger than the
    /// deviations costs no accuracy.
    pub fn layer_norm -> LayerNorm, LAYER_NORM;
    formula: "out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias",
    required {
        /// `[..., H]`, normalised over the last axis.
        x: tensor(FLOAT),
    }
    optional {
        /// `[H]`, of x's dtype or f32.
        weight: tensor(FLOAT),
        /// `[H]`, of x's dtype or f32, and of the weight's if there is one.
        bias: tensor(FLOAT),
        /// Added to the variance. It must not be negative.
        eps: value(f64) = 1e-5,
    }
    outputs {
        /// The normalised rows.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::layer_norm,
    cpu: kernel::cpu::layer_norm::layer_norm,
    cuda: tiling::cuda::layer_norm => kernel::cuda::norm::layer_norm,
    reference: kernel::reference::norm::layer_norm,
    samples: samples,
}

pub(super) fn infer(LayerNorm { x, weight, bias, eps }: &LayerNorm<Layout>) -> Result<[Layout; 1]> {
    let width = expect::width("x", x)?;
    for (name, parameter) in [("weight", weight), ("bias", bias)] {
        parameter.iter().try_for_each(|parameter| expect::parameter(name, parameter, x.dtype(), &[width]))?;
    }
    if let (Some(weight), Some(bias)) = (weight, bias) {
        let expected = || format!("{}, like the weight", weight.dtype());
        ensure!(bias.dtype() == weight.dtype(), Type, "bias", expected(), bias);
    }
    check_eps(*eps)?;
    Ok([x.dense()])
}

pub(super) fn samples(draw: &mut Draw) -> Vec<LayerNorm<Tensor>> {
    let mut cases = Vec::new();
    for (index, shape) in SAMPLE_SHAPES.into_iter().chain([&[7, 96][..]]).enumerate() {
        let width = &shape[shape.len() - 1..];
        let weight = draw.parameter(width);
        let bias = draw.tensor(weight.dtype(), width, |draw, _| draw.number());
        cases.push(LayerNorm::new(draw.scaled(shape, 1000.0)).weight(weight).bias(bias));
        // The deviations are a few of the mean's last bits.
        let spread = 1000.0 * 64.0 * opwright_core::reference::unit_roundoff(draw.dtype);
        let offset =
            LayerNorm::new(draw.tensor(draw.dtype, shape, |draw, _| 1000.0 + spread * draw.number()));
        cases.push(match index % 3 {
            0 => offset.eps(1e-12),
            1 => offset.weight(draw.parameter(width)),
            _ => offset.bias(draw.parameter(width)),
        });
    }
    cases
}
