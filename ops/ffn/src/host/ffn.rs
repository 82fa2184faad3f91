use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, expect, operator};
use opwright_gemm::{Activation, WeightShape};

use super::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// A feed-forward network: a projection up, an activation and a projection down.
    ///
    /// The activated intermediate may be rounded to x's dtype.
    /// Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    pub fn ffn -> Ffn, FFN;
    formula: "out = activation(x @ up^T + up_bias) @ down^T + down_bias",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
        /// `[I, H]` of x's dtype, or of any if that is f32, with any strides, or packed.
        up: tensor(WEIGHT),
        /// `[N, I]`, likewise. N is usually H.
        down: tensor(WEIGHT),
    }
    optional {
        /// `[I]`, of x's dtype or f32.
        up_bias: tensor(FLOAT),
        /// `[N]`, of x's dtype or f32.
        down_bias: tensor(FLOAT),
        /// The function between the projections.
        activation: value(Activation) = Activation::Gelu,
    }
    outputs {
        /// `[..., N]`.
        out: Output::new("x", "[*x.shape[:-1], down.shape[0]]").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::ffn,
    cpu: kernel::cpu::ffn,
    cuda: tiling::cuda::ffn => kernel::cuda::ffn,
    ascend: tiling::ascend::ffn => kernel::ascend::ffn,
    reference: kernel::reference::ffn,
    samples: samples,
}

fn infer(Ffn { x, up, down, up_bias, down_bias, .. }: &Ffn<Layout>) -> Result<[Layout; 1]> {
    let up = WeightShape::matrix("up", up, x)?;
    let down = WeightShape::matrix("down", down, &x.with_width(up.columns)?)?;
    for (name, bias, columns) in [("up_bias", up_bias, up.columns), ("down_bias", down_bias, down.columns)] {
        bias.iter().try_for_each(|bias| expect::parameter(name, bias, x.dtype(), &[columns]))?;
    }
    Ok([x.with_width(down.columns)?])
}

fn samples(draw: &mut Draw) -> Vec<Ffn<Tensor>> {
    let mut cases = Vec::new();
    if draw.dtype != DType::F32 {
        for rows in [2, 50] {
            let x = draw.tensor(DType::F32, &[rows, 18], |draw, _| draw.number());
            cases.push(Ffn::new(x, draw.floats(&[21, 18]), draw.floats(&[18, 21])));
        }
    }
    for ((rows, hidden, inner), &activation) in SAMPLE_SHAPES.into_iter().zip(Activation::ALL.iter().cycle())
    {
        let mut case = |out| {
            Ffn::new(
                draw.floats(&[1, rows, hidden]),
                draw.floats(&[inner, hidden]),
                draw.floats(&[out, inner]),
            )
        };
        let (plain, biased) = (case(hidden + 3), case(hidden).activation(activation));
        cases.extend([plain, biased.up_bias(draw.parameter(&[inner])).down_bias(draw.parameter(&[hidden]))]);
    }
    cases
}
