use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, operator};
use opwright_gemm::{Activation, UpWeights, WeightShape};

use super::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// A gated feed-forward network, such as SwiGLU or GeGLU.
    ///
    /// Gate and up stay in f32. Their product may be rounded to x's dtype.
    /// Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    pub fn gated_ffn -> GatedFfn, GATED_FFN;
    formula: "g, u = split(x @ gate_up^T), or with up: g, u = x @ gate_up^T, x @ up^T\nout = (activation(g) * u) @ down^T",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
        /// `[2I, H]` of x's dtype, or of any if that is f32, the gate's rows first, with any strides, or
        /// packed. With `up`, it is the gate alone: `[I, H]`.
        gate_up: tensor(WEIGHT),
        /// `[N, I]`, likewise. N is usually H.
        down: tensor(WEIGHT),
    }
    optional {
        /// The function of the gate.
        activation: value(Activation) = Activation::Silu,
        /// `[I, H]`, for a gate and an up projection that are kept apart. Each may be plain, or packed
        /// in a format of its own. Only the CPU takes it.
        up: tensor(WEIGHT),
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

fn infer(GatedFfn { x, gate_up, down, up, .. }: &GatedFfn<Layout>) -> Result<[Layout; 1]> {
    let weights =
        UpWeights::gated(gate_up, up.as_ref(), |name, weight| WeightShape::matrix(name, weight, x))?;
    let inner = weights.hidden_columns()?;
    let down = WeightShape::matrix("down", down, &x.with_width(inner)?)?;
    Ok([x.with_width(down.columns)?])
}

fn samples(draw: &mut Draw) -> Vec<GatedFfn<Tensor>> {
    let mut cases = Vec::new();
    if draw.dtype != DType::F32 {
        let wide = |draw: &mut Draw, shape: &[usize]| draw.tensor(DType::F32, shape, |draw, _| draw.number());
        for rows in [2, 50] {
            cases.push(GatedFfn::new(
                wide(draw, &[rows, 18]),
                draw.floats(&[42, 18]),
                draw.floats(&[18, 21]),
            ));
        }
        // With an odd H, a 16-bit gate reads padded rows and an f32 up projection does not.
        let apart = GatedFfn::new(wide(draw, &[3, 19]), draw.floats(&[16, 19]), draw.floats(&[19, 16]));
        cases.push(apart.up(wide(draw, &[16, 19])));
    }
    for ((rows, hidden, inner), &activation) in SAMPLE_SHAPES.into_iter().zip(Activation::ALL.iter().cycle())
    {
        let mut case = |first_rows: usize| {
            let (gate_up, down) = (draw.floats(&[first_rows, hidden]), draw.floats(&[hidden, inner]));
            GatedFfn::new(draw.floats(&[rows, hidden]), gate_up, down).activation(activation)
        };
        cases.push(case(2 * inner));
        // A separate gate has no edges but its products', so one shape for each route will do.
        if [2, 3, 14, 53].contains(&rows) {
            cases.push(case(inner).up(draw.floats(&[inner, hidden])));
        }
    }
    cases
}
