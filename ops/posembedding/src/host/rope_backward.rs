use opwright_core::{Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, operator};

use super::angles::{self, Angles, TABLE, has_angles};
use crate::{kernel, tiling};

operator! {
    /// The gradient of `rope` with respect to x: the rotation back.
    pub fn rope_backward -> RopeBackward, ROPE_BACKWARD;
    formula: "grad_x = grad * cos - rotate(grad * sin)",
    required {
        /// The gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        cos: tensor(TABLE),
        /// As in the forward pass.
        sin: tensor(TABLE),
    }
    optional {
        /// As in the forward pass.
        interleaved: value(bool) = false,
        /// As in the forward pass.
        positions: tensor(INDEX.any_strides()),
    }
    outputs {
        /// The gradient of `x`.
        grad_x: Output::new("grad", "grad.shape").may_replace(&["grad"]),
    }
    infer: infer,
    tiling: tiling::rope_backward,
    cpu: kernel::cpu::rope_backward,
    reference: kernel::reference::rope_backward,
    samples: samples,
}

has_angles!(RopeBackward);

fn infer(args: &RopeBackward<Layout>) -> Result<[Layout; 1]> {
    args.angles().check("grad", &args.grad)?;
    Ok([args.grad.dense()])
}

fn samples(draw: &mut Draw) -> Vec<RopeBackward<Tensor>> {
    let case = |(grad, Angles { cos, sin, positions, interleaved })| RopeBackward {
        grad,
        cos,
        sin,
        interleaved,
        positions,
    };
    angles::samples(draw).into_iter().map(case).collect()
}
