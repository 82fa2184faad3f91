use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, expect, operator};

use super::activate::SAMPLE_SHAPES;
use crate::{Nonlinearity, kernel, tiling};

operator! {
    /// The gradients of `gate`, in one pass over memory.
    ///
    /// They are computed in f32 and rounded once. A limit passes the gradient of a value that equals it.
    pub fn gate_backward -> GateBackward, GATE_BACKWARD;
    formula: "grad_gate = grad * activation'(gate) * (clamp(up, -limit, limit) + up_offset), or 0 above the limit\n\
              grad_up = grad * activation(min(gate, limit)), or 0 beyond the limit",
    required {
        /// The gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass, with grad's shape. It may have 16 bits where grad is f32.
        gate: tensor(FLOAT),
        /// Of the gate's shape and dtype.
        up: tensor(FLOAT),
    }
    optional {
        /// As in the forward pass.
        activation: value(Nonlinearity) = Nonlinearity::Silu,
        /// As in the forward pass.
        limit: value(f64),
        /// As in the forward pass.
        up_offset: value(f64),
        /// As in the forward pass.
        alpha: value(f64),
    }
    outputs {
        /// The gradient of `gate`.
        grad_gate: Output::new("grad", "grad.shape"),
        /// The gradient of `up`.
        grad_up: Output::new("grad", "grad.shape"),
    }
    infer: infer,
    tiling: tiling::gate_backward,
    cpu: kernel::cpu::gate_backward::run,
    reference: kernel::reference::elementwise::gate_backward,
    samples: samples,
}

fn infer(args: &GateBackward<Layout>) -> Result<[Layout; 2]> {
    let GateBackward { grad, gate, up, .. } = args;
    expect::parameter("grad", grad, gate.dtype(), gate.shape())?;
    expect::dtype("up", up, gate.dtype())?;
    expect::shape("up", up, gate.shape())?;
    expect::clamp(args.activation.name(), args.limit, args.up_offset, args.alpha)?;
    Ok([grad.dense(); 2])
}

fn samples(draw: &mut Draw) -> Vec<GateBackward<Tensor>> {
    let mut call = |shape: &[usize]| {
        GateBackward::new(draw.floats(shape), draw.scaled(shape, 6.0), draw.scaled(shape, 6.0))
    };
    let mut cases = Vec::from(SAMPLE_SHAPES.map(&mut call));
    cases.push(call(&[4, 33]).alpha(1.702).limit(3.3).up_offset(1.0));
    cases.extend(Nonlinearity::ALL.iter().map(|&activation| call(&[2, 19]).activation(activation)));
    let mut mixed = call(&[3, 35]).limit(2.5);
    mixed.grad = draw.tensor(DType::F32, &[3, 35], |draw, _| draw.number());
    cases.push(mixed);
    cases
}
