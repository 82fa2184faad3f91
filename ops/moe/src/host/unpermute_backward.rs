use opwright_core::{DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, expect, operator};

use super::unpermute;
use crate::{Unpermute, kernel, tiling};

operator! {
    /// The gradients of `unpermute`.
    ///
    /// A row that no slot names, and the weight of an empty slot, get zeros. So with an expert range, the
    /// gradients of the weights add up over the ranks.
    pub fn unpermute_backward -> UnpermuteBackward, UNPERMUTE_BACKWARD;
    formula: "grad_rows[r] = sum(weights[t, j] * grad[t] where slots[t, j] = r)\n\
              grad_weights[t, j] = grad[t] . rows[slots[t, j]]",
    required {
        /// `[T, H]`: the gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        rows: tensor(FLOAT),
        /// As in the forward pass.
        slots: tensor(INDEX),
    }
    optional {
        /// As in the forward pass.
        weights: tensor(FLOAT),
    }
    outputs {
        /// The gradient of `rows`.
        grad_rows: Output::new("rows", "rows.shape"),
        /// The gradient of the weights, in f32.
        grad_weights: Output::new("f32", "slots.shape"),
    }
    infer: infer,
    tiling: tiling::unpermute_backward::unpermute_backward,
    cpu: kernel::cpu::unpermute_backward::run,
    reference: kernel::reference::unpermute_backward::unpermute_backward,
    samples: samples,
}

fn infer(
    &UnpermuteBackward { grad, rows, slots, weights }: &UnpermuteBackward<Layout>,
) -> Result<[Layout; 2]> {
    expect::dtype("rows", &rows, grad.dtype())?;
    expect::shape("grad", &grad, unpermute::infer(&Unpermute { rows, slots, weights })?[0].shape())?;
    Ok([rows.dense(), Layout::new(DType::F32, slots.shape())?])
}

fn samples(draw: &mut Draw) -> Vec<UnpermuteBackward<Tensor>> {
    let forward = unpermute::samples(draw).into_iter();
    let case = |Unpermute { rows, slots, weights }: Unpermute<Tensor>| UnpermuteBackward {
        grad: draw.floats(&[slots.shape()[0], rows.width()]),
        rows,
        slots,
        weights,
    };
    forward.map(case).collect()
}
