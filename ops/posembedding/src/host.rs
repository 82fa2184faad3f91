//! The definition, its argument checks and its sample cases.

use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator};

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
        cos: tensor(FLOAT),
        /// Of the shape and dtype of `cos`.
        sin: tensor(FLOAT),
    }
    optional {
        /// Pairs feature 2i with 2i + 1, for tables `[c0, c0, c1, c1, ...]`. Otherwise feature i
        /// pairs with i + R/2, for tables `[c0, c1, ..., c0, c1, ...]`.
        interleaved: value(bool) = false,
    }
    outputs {
        /// The rotated features.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::rope,
    cpu: kernel::cpu::rope,
    reference: kernel::reference::rope,
    samples: samples,
}

fn infer(Rope { x, cos, sin, .. }: &Rope<Layout>) -> Result<[Layout; 1]> {
    let (features, rotated) = (expect::width("x", x)?, expect::width("cos", cos)?);
    let fits = rotated <= features && rotated.is_multiple_of(2);
    ensure!(fits, Shape, "cos", format!("an even width of at most {features}, like x's"), cos);
    expect::dtype_or_f32("cos", cos, x.dtype())?;
    expect::broadcasts("cos", cos, x.with_width(rotated)?.shape())?;
    ensure!(sin.dtype() == cos.dtype(), Type, "sin", format!("{}, like cos", cos.dtype()), sin);
    expect::shape("sin", sin, cos.shape())?;
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<Rope<Tensor>> {
    // Halves lie around one vector. The two entries of an angle differ, which shows a kernel that reads one.
    let shapes: [(&[usize], &[usize]); 12] = [
        (&[0, 4, 8], &[0, 1, 8]),
        (&[3, 5], &[0]),
        (&[2], &[2]),
        (&[3, 30], &[3, 30]),
        (&[3, 1, 32], &[3, 1, 32]),
        (&[2, 3, 34], &[34]),
        (&[2, 3, 5, 64], &[5, 64]),
        (&[2, 3, 5, 16], &[2, 1, 5, 16]),
        (&[4, 3, 1, 80], &[4, 1, 1, 32]),
        (&[5, 2, 67], &[5, 1, 18]),
        (&[2, 1, 2, 1, 2, 1, 2, 6], &[2, 1, 1, 1, 2, 4]),
        (&[19, 7, 128], &[19, 1, 128]),
    ];
    let mut cases = Vec::new();
    for (x, table) in shapes {
        for interleaved in [false, true] {
            let cos = draw.parameter(table);
            let sin = draw.tensor(cos.dtype(), table, |draw, _| draw.number());
            cases.push(Rope::new(draw.scaled(x, 4.0), cos, sin).interleaved(interleaved));
        }
    }
    cases
}
