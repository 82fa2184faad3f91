use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, expect, operator};
use opwright_gemm::WeightShape;

use crate::{kernel, tiling};

operator! {
    /// The gradients of `linear` without an activation.
    ///
    /// The gradient of x alone is `linear(grad, weight^T)`, which takes the transposed view as it is.
    pub fn linear_backward -> LinearBackward, LINEAR_BACKWARD;
    formula: "grad_x = grad @ weight\ngrad_weight = grad^T @ x\ngrad_bias = sum over rows of grad",
    required {
        /// `[..., N]`: the gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        x: tensor(FLOAT),
        /// As in the forward pass, and not packed.
        weight: tensor(FLOAT.any_strides()),
    }
    optional {
        /// Whether `grad_bias` is returned too.
        return_grad_bias: value(bool) = false,
    }
    outputs {
        /// The gradient of `x`.
        grad_x: Output::new("x", "x.shape"),
        /// The gradient of `weight`.
        grad_weight: Output::new("x", "weight.shape"),
    }
    optional_outputs {
        /// The gradient of the bias, in f32.
        grad_bias if return_grad_bias: Output::new("f32", "weight.shape[:-1]"),
    }
    infer: infer,
    tiling: tiling::linear_backward,
    cpu: kernel::cpu::linear_backward,
    reference: kernel::reference::linear_backward,
    samples: samples,
}

fn infer(
    LinearBackward { grad, x, weight, return_grad_bias }: &LinearBackward<Layout>,
) -> Result<Vec<Layout>> {
    WeightShape::matrix("weight", weight, x)?.expect_same_dtype("weight")?;
    gradients(grad, x, weight, *return_grad_bias)
}

/// Checks `grad` against a forward call that has been checked.
pub(super) fn gradients(grad: &Layout, x: &Layout, weight: &Layout, of_bias: bool) -> Result<Vec<Layout>> {
    let channels = &weight.shape()[..weight.rank() - 1];
    expect::dtype("x", x, grad.dtype())?;
    expect::shape("grad", grad, x.with_width(channels[channels.len() - 1])?.shape())?;
    let all = [x.dense(), weight.dense(), Layout::new(DType::F32, channels)?];
    Ok(all[..2 + usize::from(of_bias)].to_vec())
}

fn samples(draw: &mut Draw) -> Vec<LinearBackward<Tensor>> {
    // Rows around a step and KC; N and K around a panel, NR and a block.
    let shapes: [(&[usize], usize, usize); 9] = [
        (&[0], 5, 4),
        (&[2], 0, 4),
        (&[3], 18, 0),
        (&[], 1, 1),
        (&[2, 3], 15, 31),
        (&[7], 65, 258),
        (&[97], 16, 17),
        (&[5], 270, 19),
        (&[193], 7, 64),
    ];
    let mut cases = Vec::new();
    for (rows, columns, inner) in shapes {
        let shapes = [[rows, &[columns]].concat(), [rows, &[inner]].concat(), vec![columns, inner]];
        // Small integers make the sums exact, so that one dropped row cannot hide in the tolerance.
        let [grad, x, weight] = shapes.each_ref().map(|shape| draw.integers(draw.dtype, shape, -1..2));
        cases.push(LinearBackward::new(grad, x, weight));
        let [grad, x, weight] = shapes.each_ref().map(|shape| draw.floats(shape));
        cases.push(LinearBackward::new(grad, x, weight).return_grad_bias(true));
    }
    cases
}
