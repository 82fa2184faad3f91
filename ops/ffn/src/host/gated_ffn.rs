use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, operator};
use opwright_gemm::{Activation, WeightShape};

use super::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// A gated feed-forward network, such as SwiGLU or GeGLU.
    ///
    /// Gate and up stay in f32. Their product may be rounded to x's dtype.
    pub fn gated_ffn -> GatedFfn, GATED_FFN;
    formula: "gate, up = split(x @ gate_up^T)\nout = (activation(gate) * up) @ down^T",
    needs: ["pack", "unpack"],
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
        /// `[2I, H]` of x's dtype, the gate's rows first, with any strides, or packed.
        gate_up: tensor(WEIGHT),
        /// `[N, I]`, likewise. N is usually H.
        down: tensor(WEIGHT),
    }
    optional {
        /// The function of the gate.
        activation: value(Activation) = Activation::Silu,
    }
    outputs {
        /// `[..., N]`.
        out: Output::new("x", "[*x.shape[:-1], down.shape[0]]").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::gated_ffn,
    cpu: kernel::cpu::gated_ffn,
    cuda: tiling::cuda::gated_ffn => kernel::cuda::gated_ffn,
    ascend: tiling::ascend::gated_ffn => kernel::ascend::gated_ffn,
    reference: kernel::reference::gated_ffn,
    samples: samples,
}

fn infer(GatedFfn { x, gate_up, down, .. }: &GatedFfn<Layout>) -> Result<[Layout; 1]> {
    let inner = WeightShape::matrix("gate_up", gate_up, x)?.gated_columns("gate_up")?;
    let down = WeightShape::matrix("down", down, &x.with_width(inner)?)?;
    Ok([x.with_width(down.columns)?])
}

fn samples(draw: &mut Draw) -> Vec<GatedFfn<Tensor>> {
    let case = |((rows, hidden, inner), &activation)| {
        let (gate_up, down) = (draw.floats(&[2 * inner, hidden]), draw.floats(&[hidden, inner]));
        GatedFfn::new(draw.floats(&[rows, hidden]), gate_up, down).activation(activation)
    };
    SAMPLE_SHAPES.into_iter().zip(Activation::ALL.iter().cycle()).map(case).collect()
}
