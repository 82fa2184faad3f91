use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Divides each row by its root mean square, then multiplies by a weight.
    ///
    /// The whole formula is computed in f32 and rounded once.
    pub fn rms_norm -> RmsNorm, RMS_NORM;
    formula: "out = x / sqrt(mean(x^2) + eps) * weight",
    required {
        /// `[..., H]`, normalised over the last axis.
        x: tensor(FLOAT),
        /// `[H]`, of x's dtype or f32.
        weight: tensor(FLOAT),
    }
    optional {
        /// Added to the mean square. It must not be negative.
        eps: value(f64) = 1e-6,
    }
    outputs {
        /// The normalised rows.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::rms_norm,
    cpu: kernel::cpu::norm::rms_norm,
    cuda: tiling::cuda::rms_norm => kernel::cuda::norm::rms_norm,
    ascend: tiling::ascend::rms_norm => kernel::ascend::rms_norm,
    reference: kernel::reference::norm::rms_norm,
    samples: samples,
}

/// Widths around one vector and around the unrolled four, and the odd shapes.
pub(super) const SAMPLE_SHAPES: [&[usize]; 10] =
    [&[0, 8], &[3, 0], &[1], &[2, 15], &[3, 16], &[2, 3, 17], &[5, 63], &[1, 64], &[4, 65], &[33, 577]];

pub(super) fn check(x: &Layout, weight: &Layout, eps: f64) -> Result<()> {
    expect::parameter("weight", weight, x.dtype(), &[expect::width("x", x)?])?;
    check_eps(eps)
}

pub(super) fn check_eps(eps: f64) -> Result<()> {
    expect::finite("eps", eps)?;
    ensure!(eps >= 0.0, Value, "eps", "0 or more", eps);
    Ok(())
}

fn infer(RmsNorm { x, weight, eps }: &RmsNorm<Layout>) -> Result<[Layout; 1]> {
    check(x, weight, *eps)?;
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<RmsNorm<Tensor>> {
    let mut cases = Vec::new();
    for shape in SAMPLE_SHAPES {
        let width = &shape[shape.len() - 1..];
        // Squares of the larger values overflow f16, and those of the smaller vanish beside eps.
        cases.push(RmsNorm::new(draw.scaled(shape, 1000.0), draw.parameter(width)));
        cases.push(RmsNorm::new(draw.scaled(shape, 0.01), draw.parameter(width)).eps(1e-3));
    }
    cases
}
