use opwright_core::{Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, operator};
use opwright_gemm::WeightShape;

use super::{grouped_linear, linear_backward};
use crate::{GroupedLinear, kernel, tiling};

operator! {
    /// The gradients of `grouped_linear`.
    ///
    /// An empty group's weight and bias get zeros, and so do the rows past the last group. The gradient of
    /// x alone is `grouped_linear(grad, weight^T, ends)`.
    pub fn grouped_linear_backward -> GroupedLinearBackward, GROUPED_LINEAR_BACKWARD;
    formula: "grad_x[r] = grad[r] @ weight[g]   for ends[g-1] <= r < ends[g]\n\
              grad_weight[g] = grad[those rows]^T @ x[those rows]\n\
              grad_bias[g] = sum of grad[those rows]",
    required {
        /// `[M, N]`: the gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        x: tensor(FLOAT),
        /// As in the forward pass, and not packed.
        weight: tensor(FLOAT.any_strides()),
        /// As in the forward pass.
        ends: tensor(INDEX),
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
    tiling: tiling::grouped_linear_backward,
    cpu: kernel::cpu::grouped_linear_backward,
    reference: kernel::reference::grouped_linear_backward,
    samples: samples,
}

fn infer(args: &GroupedLinearBackward<Layout>) -> Result<Vec<Layout>> {
    grouped_linear::infer(&GroupedLinear::new(args.x, args.weight, args.ends))?;
    WeightShape::stack("weight", &args.weight, &args.x)?.expect_same_dtype("weight")?;
    linear_backward::gradients(&args.grad, &args.x, &args.weight, args.return_grad_bias)
}

fn samples(draw: &mut Draw) -> Vec<GroupedLinearBackward<Tensor>> {
    let forward = grouped_linear::samples_of_one_dtype(draw).into_iter();
    let case = |GroupedLinear { x, weight, ends, bias }: GroupedLinear<Tensor>| {
        let grad = draw.floats(&[x.rows(), weight.shape()[1]]);
        GroupedLinearBackward::new(grad, x, weight, ends).return_grad_bias(bias.is_some())
    };
    forward.map(case).collect()
}
