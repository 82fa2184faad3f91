use opwright_core::{Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, ensure, operator};

use super::angles::{self, Angles, TABLE, has_angles};
use crate::{kernel, tiling};

operator! {
    /// Rotates pairs of features by the angles of their position.
    ///
    /// The tables hold each of their R/2 angles twice, once for each feature of a pair. `rotate` takes
    /// a pair `(a, b)` to `(-b, a)`. Features beyond the first R are copied. The formula is computed in
    /// f32 and rounded once. Work out the angles in f32 or better: bf16 cannot count past 256.
    pub fn rope -> Rope, ROPE;
    formula: "out = x * cos + rotate(x) * sin",
    required {
        /// `[..., D]`, such as `[B, heads, S, D]` or `[T, heads, D]`.
        x: tensor(FLOAT),
        /// `[..., R]` with R even and at most D, of x's dtype or f32. Its other axes broadcast
        /// against x's, so `[T, heads, D]` takes `[T, 1, R]`.
        cos: tensor(TABLE),
        /// Of the shape and dtype of `cos`.
        sin: tensor(TABLE),
    }
    optional {
        /// Pairs feature 2i with 2i + 1, for tables `[c0, c0, c1, c1, ...]`. Otherwise feature i
        /// pairs with i + R/2, for tables `[c0, c1, ..., c0, c1, ...]`.
        interleaved: value(bool) = false,
        /// Makes the tables `[positions, R]`, and picks a row of them for each row of x. It has all but
        /// the last one or two axes of x, each whole or 1: `[T]` for `[T, heads, D]`, and `[B, 1, S]`
        /// for `[B, heads, S, D]`.
        positions: tensor(INDEX.any_strides()),
        /// Puts the even ones of the first R features before the odd ones, and then pairs the halves, as DeepSeek's
        /// models do. The result stays in that order. Only the CPU takes it, and not with `interleaved`.
        deinterleave: value(bool) = false,
    }
    outputs {
        /// The rotated features.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::rope,
    cpu: kernel::cpu::rope,
    cuda: tiling::cuda::rope => kernel::cuda::rope,
    ascend: tiling::ascend::rope => kernel::ascend::rope,
    reference: kernel::reference::rope,
    samples: samples,
}

has_angles!(Rope);

fn infer(args: &Rope<Layout>) -> Result<[Layout; 1]> {
    args.angles().check("x", &args.x)?;
    ensure!(!(args.deinterleave && args.interleaved), Value, "deinterleave", "false, with interleaved", true);
    Ok([args.x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<Rope<Tensor>> {
    let case = |(x, Angles { cos, sin, positions, interleaved }), deinterleave| Rope {
        x,
        cos,
        sin,
        interleaved,
        positions,
        deinterleave,
    };
    let usual = angles::samples(draw).into_iter().map(|sample| case(sample, false));
    let in_halves = angles::samples(draw).into_iter().filter(|(_, angles)| !angles.interleaved);
    in_halves.map(|sample| case(sample, true)).chain(usual).collect()
}
