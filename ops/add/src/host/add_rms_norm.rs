use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, expect, operator};

use super::rms_norm::{SAMPLE_SHAPES, check};
use crate::{kernel, tiling};

operator! {
    /// Adds a residual and normalises the sum, in one pass over memory.
    ///
    /// The sum is rounded to x's dtype before it is normalised, so the results have the same bits as
    /// `add` followed by `rms_norm`.
    pub fn add_rms_norm -> AddRmsNorm, ADD_RMS_NORM;
    formula: "summed = x + residual\nnormed = summed / sqrt(mean(summed^2) + eps) * weight",
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
        /// Of x's shape and dtype.
        residual: tensor(FLOAT),
        /// `[H]`, of x's dtype or f32.
        weight: tensor(FLOAT),
    }
    optional {
        /// Added to the mean square. It must not be negative.
        eps: value(f64) = 1e-6,
    }
    outputs {
        /// The normalised sum.
        normed: Output::new("x", "x.shape").may_replace(&["x", "residual"]),
        /// The sum, which is the next layer's residual.
        summed: Output::new("x", "x.shape").may_replace(&["x", "residual"]),
    }
    infer: infer,
    tiling: tiling::add_rms_norm,
    cpu: kernel::cpu::norm::add_rms_norm,
    cuda: tiling::cuda::add_rms_norm => kernel::cuda::norm::add_rms_norm,
    ascend: tiling::ascend::add_rms_norm => kernel::ascend::add_rms_norm,
    reference: kernel::reference::norm::add_rms_norm,
    samples: samples,
}

fn infer(AddRmsNorm { x, residual, weight, eps }: &AddRmsNorm<Layout>) -> Result<[Layout; 2]> {
    expect::dtype("residual", residual, x.dtype())?;
    expect::shape("residual", residual, x.shape())?;
    check(x, weight, *eps)?;
    Ok([x.dense(); 2])
}

fn samples(draw: &mut Draw) -> Vec<AddRmsNorm<Tensor>> {
    let case = |shape: &[usize]| {
        let weight = draw.parameter(&shape[shape.len() - 1..]);
        AddRmsNorm::new(draw.floats(shape), draw.scaled(shape, 4.0), weight).eps([1e-6, 0.5][draw.below(2)])
    };
    SAMPLE_SHAPES.map(case).into()
}
