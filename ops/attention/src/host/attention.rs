use opwright_core::{Accepts, DType, FLOAT, Layout, Output, Result, ensure, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.
    ///
    /// Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    /// probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    /// no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    /// result does not depend on the others in its batch.
    pub fn attention -> Attention, ATTENTION;
    formula: "scores = softcap * tanh(scale * q @ k^T / softcap) + mask\n\
              out = softmax([scores, sinks]) @ [v, 0]\n\
              lse = log(sum(exp([scores, sinks])))",
    required {
        /// `[B, heads, Lq, D]`, with any strides.
        q: tensor(FLOAT),
        /// `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        k: tensor(FLOAT),
        /// `[B, kv_heads, Lk, Dv]` of q's dtype.
        v: tensor(FLOAT),
    }
    optional {
        /// Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
        /// dtype or f32 and added to the scores.
        mask: tensor(Accepts::dtypes(&[DType::Bool, DType::F32, DType::F16, DType::Bf16])),
        /// Whether query `i` sees only the keys `j <= i + causal_offset`.
        causal: value(bool) = false,
        /// By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
        /// `is_causal` is an offset of 0. It needs `causal`.
        causal_offset: value(i64),
        /// The factor of the scores, by default `1 / sqrt(D)`.
        scale: value(f64),
        /// Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        window: value(usize),
        /// A positive bound on the scaled scores. Without it they are not capped.
        softcap: value(f64),
        /// `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
        /// has no value.
        sinks: tensor(FLOAT),
        /// Whether `lse` is returned too.
        return_lse: value(bool) = false,
    }
    outputs {
        /// `[B, heads, Lq, Dv]`.
        out: Output::new("q", "[*q.shape[:3], v.shape[3]]"),
    }
    optional_outputs {
        /// `[B, heads, Lq]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
        lse if return_lse: Output::new("f32", "q.shape[:3]"),
    }
    infer: infer,
    tiling: tiling::attention,
    cpu: kernel::cpu::attention,
    reference: kernel::reference::attention,
    samples: super::samples::attention,
}

fn infer(args: &Attention<Layout>) -> Result<Vec<Layout>> {
    let Attention { q, k, v, .. } = args;
    let [batch, heads, queries, size] = expect::axes("q", q, ["B", "heads", "Lq", "D"])?;
    let [_, kv_heads, keys, _] = expect::axes("k", k, ["B", "kv_heads", "Lk", "D"])?;
    let [.., value_size] = expect::axes("v", v, ["B", "kv_heads", "Lk", "Dv"])?;
    expect::dtype("k", k, q.dtype())?;
    expect::dtype("v", v, q.dtype())?;
    expect::shape("k", k, &[batch, kv_heads, keys, size])?;
    expect::shape("v", v, &[batch, kv_heads, keys, value_size])?;
    ensure!(
        heads.is_multiple_of(kv_heads),
        Shape,
        "k",
        format!("a number of heads that divides q's {heads}"),
        k
    );

    if let Some(mask) = &args.mask {
        if mask.dtype() != DType::Bool {
            expect::dtype_or_f32("mask", mask, q.dtype())?;
        }
        expect::broadcasts("mask", mask, &[batch, heads, queries, keys])?;
    }
    if let Some(sinks) = &args.sinks {
        expect::parameter("sinks", sinks, q.dtype(), &[heads])?;
    }
    for (name, given) in [("causal_offset", args.causal_offset.is_some()), ("window", args.window.is_some())]
    {
        ensure!(args.causal || !given, Value, name, "causal to be set with it", "causal = false");
    }
    ensure!(args.window != Some(0), Value, "window", "1 or more", 0);
    args.scale.map_or(Ok(()), |scale| expect::finite("scale", scale))?;
    if let Some(cap) = args.softcap {
        ensure!(
            cap > 0.0 && (cap as f32).is_normal(),
            Value,
            "softcap",
            "a positive number within f32's range",
            cap
        );
    }

    let mut outputs = vec![q.with_width(value_size)?];
    if args.return_lse {
        outputs.push(Layout::new(DType::F32, &[batch, heads, queries])?);
    }
    Ok(outputs)
}
