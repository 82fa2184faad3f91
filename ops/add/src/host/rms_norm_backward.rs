use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, expect, operator};

use super::rms_norm::{SAMPLE_SHAPES, check};
use crate::{kernel, tiling};

operator! {
    /// The gradients of `rms_norm`, in one pass over memory.
    ///
    /// For `add_rms_norm`, pass its `summed` as x, and add the gradient of `summed` to `grad_x`.
    pub fn rms_norm_backward -> RmsNormBackward, RMS_NORM_BACKWARD;
    formula: "r = 1 / sqrt(mean(x^2) + eps)\n\
              grad_x = r * grad * weight - r^3 * x * mean(x * grad * weight)\n\
              grad_weight = sum over rows of r * x * grad",
    required {
        /// The gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        x: tensor(FLOAT),
        /// As in the forward pass.
        weight: tensor(FLOAT),
    }
    optional {
        /// As in the forward pass.
        eps: value(f64) = 1e-6,
    }
    outputs {
        /// The gradient of `x`.
        grad_x: Output::new("x", "x.shape").may_replace(&["grad"]),
        /// The gradient of `weight`.
        grad_weight: Output::new("weight", "weight.shape"),
    }
    infer: infer,
    tiling: tiling::rms_norm_backward,
    cpu: kernel::cpu::norm_backward::run,
    reference: kernel::reference::norm::rms_norm_backward,
    samples: samples,
}

fn infer(RmsNormBackward { grad, x, weight, eps }: &RmsNormBackward<Layout>) -> Result<[Layout; 2]> {
    expect::dtype("x", x, grad.dtype())?;
    check(x, weight, *eps)?;
    expect::shape("grad", grad, x.shape())?;
    Ok([x.dense(), weight.dense()])
}

fn samples(draw: &mut Draw) -> Vec<RmsNormBackward<Tensor>> {
    let mut cases = Vec::new();
    for (shape, scale) in SAMPLE_SHAPES.into_iter().zip([1000.0, 1.0, 0.01].into_iter().cycle()) {
        let weight = draw.parameter(&shape[shape.len() - 1..]);
        cases.push(RmsNormBackward::new(draw.floats(shape), draw.scaled(shape, scale), weight).eps(1e-4));
    }
    cases
}
