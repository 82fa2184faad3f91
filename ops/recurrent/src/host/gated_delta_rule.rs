use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect};

use super::batch::{Batch, F32_STATES, SampleBatch, check_groups, recurrent_operator};
use crate::{kernel, tiling};

recurrent_operator! {
    /// Linear attention by the gated delta rule, as in Qwen3.5, Qwen3-Next and Kimi Linear.
    ///
    /// Each value head has a state S of `[Dk, Dv]`. A head of q and k serves consecutive value heads.
    pub fn gated_delta_rule -> GatedDeltaRule, GATED_DELTA_RULE;
    formula: "S = exp(g[t]) * S\nS = S + outer(k[t], beta[t] * (v[t] - k[t] @ S))\nout[t] = scale * q[t] @ S",
    required {
        /// `[T, Hk, Dk]`, where Hk divides Hv.
        q: tensor(FLOAT),
        /// Of q's shape and dtype.
        k: tensor(FLOAT),
        /// `[T, Hv, Dv]` of q's dtype.
        v: tensor(FLOAT),
        /// The logarithm of the decay, of q's dtype or f32: `[T, Hv]`, or `[T, Hv, Dk]` with one for each row of S.
        g: tensor(FLOAT),
        /// `[T, Hv]` of q's dtype or f32.
        beta: tensor(FLOAT),
        /// `[S, Hv, Dk, Dv]`.
        states: updated(F32_STATES),
    }
    optional {
        /// Whether each head of q and k is first divided by `sqrt(sum of its squares + 1e-6)`.
        normalize: value(bool) = true,
        /// By default `1 / sqrt(Dk)`.
        scale: value(f64),
    }
    outputs {
        /// `[T, Hv, Dv]`.
        out: Output::new("q", "v.shape"),
    }
    infer: infer,
    tiling: tiling::scan::gated_delta_rule,
    cpu: kernel::cpu::gated_delta_rule::run,
    cuda: tiling::cuda::gated_delta_rule => kernel::cuda::gated_delta_rule,
    reference: kernel::reference::gated_delta_rule::run,
    samples: samples,
}

fn infer(args: &GatedDeltaRule<Layout>) -> Result<[Layout; 1]> {
    let GatedDeltaRule { q, k, v, g, beta, states, .. } = args;
    let [tokens, key_heads, key_size] = expect::axes("q", q, ["T", "Hk", "Dk"])?;
    expect::dtype("k", k, q.dtype())?;
    expect::shape("k", k, q.shape())?;
    let [_, heads, value_size] = expect::axes("v", v, ["T", "Hv", "Dv"])?;
    expect::dtype("v", v, q.dtype())?;
    expect::shape("v", v, &[tokens, heads, value_size])?;
    check_groups("q", q, heads, key_heads)?;

    expect::dtype_or_f32("g", g, q.dtype())?;
    let by_row = [tokens, heads, key_size];
    let expected = || format!("the shape {:?} or {by_row:?}", &by_row[..2]);
    ensure!(g.shape() == &by_row[..2] || g.shape() == by_row, Shape, "g", expected(), g);
    expect::parameter("beta", beta, q.dtype(), &[tokens, heads])?;
    let [slots, ..] = expect::axes("states", states, ["S", "Hv", "Dk", "Dv"])?;
    expect::shape("states", states, &[slots, heads, key_size, value_size])?;
    args.scale.map_or(Ok(()), |scale| expect::finite("scale", scale))?;
    args.batch().check(tokens)?;
    Ok([v.dense()])
}

fn samples(draw: &mut Draw) -> Vec<GatedDeltaRule<Tensor>> {
    use SampleBatch::{Decode, Mixed, Prompt};
    // The batch, then Hk, Hv, Dk and Dv.
    let cases = [
        (Decode(0), [1, 1, 4, 4]),
        (Prompt(0), [1, 2, 4, 4]),
        (Decode(2), [1, 1, 0, 3]),
        (Decode(2), [1, 1, 3, 0]),
        (Decode(1), [1, 1, 1, 1]),
        (Decode(3), [2, 4, 17, 15]),
        (Decode(1), [1, 2, 32, 128]),
        (Prompt(35), [1, 1, 16, 65]),
        (Prompt(33), [2, 2, 5, 17]),
        (Mixed, [1, 1, 3, 80]),
        (Mixed, [1, 2, 7, 16]),
    ];
    let sample =
        |(index, (batch, [key_heads, heads, key_size, value_size])): (usize, (SampleBatch, [usize; 4]))| {
            let (tokens, slots, batch) = batch.draw(draw);
            let normalize = index % 3 != 2;
            // Keys that are longer than 1 would make the state grow.
            let q = draw.floats(&[tokens, key_heads, key_size]);
            let k = draw.scaled(&[tokens, key_heads, key_size], if normalize { 2.0 } else { 0.25 });
            let v = draw.floats(&[tokens, heads, value_size]);
            let mut gate = |shape: &[usize], factor: f64| {
                let dtype = [draw.dtype, DType::F32][draw.below(2)];
                draw.tensor(dtype, shape, |draw, _| factor * draw.number().abs())
            };
            let g = gate(&[tokens, heads, key_size][..2 + index % 2], -0.5);
            let beta = gate(&[tokens, heads], 1.0);
            let states =
                draw.tensor(DType::F32, &[slots, heads, key_size, value_size], |draw, _| draw.number());
            GatedDeltaRule {
                normalize,
                scale: (index % 4 == 1).then_some(0.75),
                ..GatedDeltaRule::with_batch(batch, |slots| {
                    GatedDeltaRule::new(q, k, v, g, beta, states, slots)
                })
            }
        };
    cases.into_iter().enumerate().map(sample).collect()
}
