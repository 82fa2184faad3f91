use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect};
use opwright_gemm::Activation;

use super::batch::{Batch, SampleBatch, recurrent_operator};
use crate::{kernel, tiling};

recurrent_operator! {
    /// Convolves each channel over time, as the layers of Qwen3.5, Mamba2 and LFM2 do.
    ///
    /// A state holds its sequence's last L inputs, oldest first. They stand in for the tokens before the call's first.
    pub fn causal_conv -> CausalConv, CAUSAL_CONV;
    formula: "out[t, c] = activation(bias[c] + sum over j of weight[c, j] * x[t - (W - 1) + j, c])",
    required {
        /// `[T, C]`.
        x: tensor(FLOAT),
        /// `[C, W]` of x's dtype or f32.
        weight: tensor(FLOAT.any_strides()),
        /// `[S, C, L]` of x's dtype, with L of W - 1 or more. It is fastest with consecutive channels, as the
        /// transpose of `[S, L, C]`.
        states: updated(FLOAT.any_strides().picked_by(&["slots"])),
    }
    optional {
        /// `[C]` of x's dtype or f32.
        bias: tensor(FLOAT),
        /// Applied to each sum.
        activation: value(Activation),
    }
    outputs {
        /// `[T, C]`.
        out: Output::new("x", "x.shape"),
    }
    infer: infer,
    tiling: tiling::causal_conv::plan,
    cpu: kernel::cpu::causal_conv::run,
    cuda: tiling::cuda::causal_conv => kernel::cuda::causal_conv,
    reference: kernel::reference::causal_conv::run,
    samples: samples,
}

fn infer(args: &CausalConv<Layout>) -> Result<[Layout; 1]> {
    let CausalConv { x, weight, states, .. } = args;
    let [tokens, channels] = expect::axes("x", x, ["T", "C"])?;
    let [_, taps] = expect::axes("weight", weight, ["C", "W"])?;
    expect::parameter("weight", weight, x.dtype(), &[channels, taps])?;
    ensure!(taps > 0, Shape, "weight", "a W of 1 or more", weight);
    let [slots, _, history] = expect::axes("states", states, ["S", "C", "L"])?;
    expect::dtype("states", states, x.dtype())?;
    expect::shape("states", states, &[slots, channels, history])?;
    ensure!(history >= taps - 1, Shape, "states", format!("an L of {} or more", taps - 1), states);
    if let Some(bias) = &args.bias {
        expect::parameter("bias", bias, x.dtype(), &[channels])?;
    }
    args.batch().check(tokens)?;
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<CausalConv<Tensor>> {
    use SampleBatch::{Decode, Mixed, Prompt};
    // The batch, then C, W and L.
    let cases = [
        (Decode(0), [8, 4, 3]),
        (Prompt(0), [8, 4, 3]),
        (Decode(2), [0, 2, 1]),
        (Decode(1), [1, 1, 0]),
        (Decode(3), [65, 4, 4]),
        (Decode(1), [530, 3, 3]),
        (Prompt(2), [15, 2, 7]),
        (Prompt(35), [17, 4, 3]),
        (Prompt(41), [3, 6, 19]),
        (Mixed, [70, 3, 2]),
        (Mixed, [16, 5, 5]),
    ];
    let sample = |(index, (batch, [channels, taps, history])): (usize, (SampleBatch, [usize; 3]))| {
        let (tokens, slots, batch) = batch.draw(draw);
        let x = draw.scaled(&[tokens, channels], 3.0);
        let weight = draw.parameter(&[channels, taps]);
        let states = draw.floats(&[slots, channels, history]);
        CausalConv {
            bias: (index % 2 == 0).then(|| draw.parameter(&[channels])),
            activation: [None, Some(Activation::Silu), Some(Activation::Gelu)][index % 3],
            ..CausalConv::with_batch(batch, |slots| CausalConv::new(x, weight, states, slots))
        }
    };
    cases.into_iter().enumerate().map(sample).collect()
}
