use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, expect, operator};
use opwright_gemm::{Activation, UpWeights, WeightShape};

use super::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// A gated feed-forward network, such as SwiGLU or GeGLU.
    ///
    /// Gate and up stay in f32. Their product may be rounded to x's dtype.
    /// Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    /// GPT-OSS's clamped gate is `limit=7, up_offset=1, alpha=1.702`.
    pub fn gated_ffn -> GatedFfn, GATED_FFN;
    formula: "g, u = split(x @ concat(gate_up, up)^T + gate_up_bias)\ng, u = min(g, limit), clamp(u, -limit, limit) + up_offset\nout = (activation(g) * u) @ down^T + down_bias",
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
        /// in a format of its own. An NPU refuses it.
        up: tensor(WEIGHT),
        /// `[2I]`, of x's dtype or f32, the gate's half first, even with `up`. An NPU refuses it.
        gate_up_bias: tensor(FLOAT),
        /// `[N]`, of x's dtype or f32. An NPU refuses it.
        down_bias: tensor(FLOAT),
        /// The most that the gate may be, and the up projection's magnitude. An NPU refuses it.
        limit: value(f64),
        /// Added to the up projection, after the limit. An NPU refuses it.
        up_offset: value(f64),
        /// With SiLU, makes the function `g * sigmoid(alpha * g)`. It is from 1e-6 to 1e6. An NPU refuses it.
        alpha: value(f64),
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

impl GatedFfn<Layout> {
    /// Refuses the options that an NPU has no kernel for.
    pub(crate) fn expect_basic(&self, device: &str) -> Result<()> {
        UpWeights::expect_stacked(self.up, device)?;
        let options = [
            ("gate_up_bias", self.gate_up_bias.is_some()),
            ("down_bias", self.down_bias.is_some()),
            ("limit", self.limit.is_some()),
            ("up_offset", self.up_offset.is_some()),
            ("alpha", self.alpha.is_some()),
        ];
        expect::only_on_cpu(&options, device)
    }
}

fn infer(args: &GatedFfn<Layout>) -> Result<[Layout; 1]> {
    let GatedFfn { x, gate_up, down, up, gate_up_bias, down_bias, .. } = args;
    let weights =
        UpWeights::gated(gate_up, up.as_ref(), |name, weight| WeightShape::matrix(name, weight, x))?;
    let inner = weights.hidden_columns()?;
    let down = WeightShape::matrix("down", down, &x.with_width(inner)?)?;
    let biases = [("gate_up_bias", gate_up_bias, weights.columns()), ("down_bias", down_bias, down.columns)];
    for (name, bias, columns) in biases {
        bias.iter().try_for_each(|bias| expect::parameter(name, bias, x.dtype(), &[columns]))?;
    }
    expect::clamp(args.activation.name(), args.limit, args.up_offset, args.alpha)?;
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
    for (rows, hidden, inner) in [(2, 5, 0), (1, 32, 96), (5, 18, 21), (53, 24, 40)] {
        for apart in [false, true] {
            let gate_up = draw.floats(&[if apart { inner } else { 2 * inner }, hidden]);
            let mut case =
                GatedFfn::new(draw.floats(&[rows, hidden]), gate_up, draw.floats(&[hidden, inner]))
                    .gate_up_bias(draw.parameter(&[2 * inner]))
                    .down_bias(draw.parameter(&[hidden]));
            case.up = apart.then(|| draw.floats(&[inner, hidden]));
            cases.push(if rows == 1 { case } else { case.alpha(1.702).limit(1.3).up_offset(1.0) });
        }
    }
    cases
}
