use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, expect, operator};

use super::layer_norm;
use crate::{LayerNorm, kernel, tiling};

operator! {
    /// Adds a residual and applies `layer_norm` to the sum, in one pass over memory.
    ///
    /// The sum is rounded to x's dtype before it is normalised, so the results have the same bits as
    /// `add` followed by `layer_norm`.
    pub fn add_layer_norm -> AddLayerNorm, ADD_LAYER_NORM;
    formula: "summed = x + residual\nnormed = (summed - mean(summed)) / sqrt(variance(summed) + eps) * weight + bias",
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
        /// Of x's shape and dtype.
        residual: tensor(FLOAT),
    }
    optional {
        /// `[H]`, of x's dtype or f32.
        weight: tensor(FLOAT),
        /// `[H]`, of x's dtype or f32, and of the weight's if there is one.
        bias: tensor(FLOAT),
        /// Added to the variance. It must not be negative.
        eps: value(f64) = 1e-5,
        /// Whether the sum is a result too. A post-norm encoder has no use for it.
        return_sum: value(bool) = false,
    }
    outputs {
        /// The normalised sum.
        normed: Output::new("x", "x.shape").may_replace(&["x", "residual"]),
    }
    optional_outputs {
        /// The sum, which in a pre-norm model is the next residual.
        summed if return_sum: Output::new("x", "x.shape").may_replace(&["x", "residual"]),
    }
    infer: infer,
    tiling: tiling::add_layer_norm,
    cpu: kernel::cpu::layer_norm::add_layer_norm,
    cuda: tiling::cuda::add_layer_norm => kernel::cuda::norm::add_layer_norm,
    reference: kernel::reference::norm::add_layer_norm,
    samples: samples,
}

impl<T: Copy> AddLayerNorm<T> {
    /// The same call without its residual.
    pub(crate) fn norm(&self) -> LayerNorm<T> {
        LayerNorm { x: self.x, weight: self.weight, bias: self.bias, eps: self.eps }
    }
}

fn infer(args: &AddLayerNorm<Layout>) -> Result<Vec<Layout>> {
    expect::dtype("residual", &args.residual, args.x.dtype())?;
    expect::shape("residual", &args.residual, args.x.shape())?;
    let [out] = layer_norm::infer(&args.norm())?;
    Ok(vec![out; 1 + usize::from(args.return_sum)])
}

fn samples(draw: &mut Draw) -> Vec<AddLayerNorm<Tensor>> {
    let norms = layer_norm::samples(draw);
    let case = |(index, LayerNorm { x, weight, bias, eps }): (usize, LayerNorm<Tensor>)| {
        let residual = draw.floats(x.shape());
        AddLayerNorm { x, residual, weight, bias, eps, return_sum: index % 3 != 0 }
    };
    norms.into_iter().enumerate().map(case).collect()
}
