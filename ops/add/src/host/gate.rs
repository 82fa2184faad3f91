use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, expect, operator};

use super::activate::SAMPLE_SHAPES;
use crate::{Nonlinearity, kernel, tiling};

operator! {
    /// Multiplies one tensor by a function of another, as in SwiGLU or a gated attention.
    ///
    /// It is computed in f32 and rounded once.
    /// GPT-OSS's clamped gate is `limit=7, up_offset=1, alpha=1.702`.
    pub fn gate -> Gate, GATE;
    formula: "out = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)",
    required {
        /// Any shape.
        gate: tensor(FLOAT),
        /// Of the gate's dtype, with a shape that broadcasts against the gate's.
        up: tensor(FLOAT),
    }
    optional {
        /// The function of the gate.
        activation: value(Nonlinearity) = Nonlinearity::Silu,
        /// The most that the gate may be, and the magnitude of up.
        limit: value(f64),
        /// Added to up, after the limit.
        up_offset: value(f64),
        /// With SiLU, makes the function `g * sigmoid(alpha * g)`. It is from 1e-6 to 1e6.
        alpha: value(f64),
    }
    outputs {
        /// The product.
        out: Output::new("gate", "broadcast_shapes(gate.shape, up.shape)").may_replace(&["gate", "up"]),
    }
    infer: infer,
    tiling: tiling::elementwise::gate,
    cpu: kernel::cpu::elementwise::gate,
    cuda: tiling::cuda::gate => kernel::cuda::map::gate,
    reference: kernel::reference::elementwise::gate,
    samples: samples,
}

fn infer(Gate { gate, up, activation, limit, up_offset, alpha }: &Gate<Layout>) -> Result<[Layout; 1]> {
    expect::dtype("up", up, gate.dtype())?;
    expect::clamp(activation.name(), *limit, *up_offset, *alpha)?;
    Ok([super::add::broadcast(gate, up).map_err(|error| error.of_argument("up"))?])
}

fn samples(draw: &mut Draw) -> Vec<Gate<Tensor>> {
    let mut call = |gate: &[usize], up: &[usize]| Gate::new(draw.scaled(gate, 6.0), draw.scaled(up, 6.0));
    let mut cases = Vec::from(SAMPLE_SHAPES.map(|shape| call(shape, shape)));
    cases.push(call(&[4, 1], &[4, 33]).activation(Nonlinearity::Sigmoid));
    cases.push(call(&[4, 33], &[33]).limit(2.5));
    cases.push(call(&[4, 33], &[4, 33]).alpha(1.702).limit(3.3).up_offset(1.0));
    cases.extend(Nonlinearity::ALL.iter().map(|&activation| call(&[2, 19], &[2, 19]).activation(activation)));
    cases
}
