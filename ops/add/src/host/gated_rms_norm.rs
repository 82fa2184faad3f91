use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, choice, ensure, expect, operator};

use super::rms_norm::{SAMPLE_SHAPES, check};
use crate::{kernel, tiling};

choice! {
    /// The function that [`gated_rms_norm()`] applies to its gate.
    pub enum NormGate {
        /// `x * sigmoid(x)`.
        Silu = "silu",
        /// `1 / (1 + e^-x)`.
        Sigmoid = "sigmoid",
    }
}

operator! {
    /// An RMS norm with a gate, which follows the recurrence in a gated delta net or in Mamba2.
    ///
    /// The whole formula is computed in f32 and rounded once.
    pub fn gated_rms_norm -> GatedRmsNorm, GATED_RMS_NORM;
    formula: "rms(y) = y / sqrt(mean(y^2) + eps), in each group\nout = weight * rms(x) * activation(gate), or with gate_first: weight * rms(x * activation(gate))",
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
        /// Of x's shape and dtype.
        gate: tensor(FLOAT),
        /// `[H]`, of x's dtype or f32.
        weight: tensor(FLOAT),
    }
    optional {
        /// Added to the mean square. It must not be negative.
        eps: value(f64) = 1e-6,
        /// Whether the gate applies before the norm, as in Mamba2, and not after it, as in Qwen3.5.
        gate_first: value(bool) = false,
        /// How many consecutive elements of a row are normalised together: a divisor of H. Without it, all.
        group_size: value(usize),
        /// The function of the gate.
        activation: value(NormGate) = NormGate::Silu,
    }
    outputs {
        /// The gated and normalised rows.
        out: Output::new("x", "x.shape").may_replace(&["x", "gate"]),
    }
    infer: infer,
    tiling: tiling::gated_rms_norm,
    cpu: kernel::cpu::gated_norm::run,
    cuda: tiling::cuda::gated_rms_norm => kernel::cuda::norm::gated_rms_norm,
    reference: kernel::reference::norm::gated_rms_norm,
    samples: samples,
}

fn infer(
    GatedRmsNorm { x, gate, weight, eps, group_size, .. }: &GatedRmsNorm<Layout>,
) -> Result<[Layout; 1]> {
    expect::dtype("gate", gate, x.dtype())?;
    expect::shape("gate", gate, x.shape())?;
    check(x, weight, *eps)?;
    if let Some(size) = *group_size {
        let divides = size > 0 && x.width().is_multiple_of(size);
        ensure!(
            divides,
            Value,
            "group_size",
            format!("a divisor of {}, the length of a row", x.width()),
            size
        );
    }
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<GatedRmsNorm<Tensor>> {
    let whole_rows = SAMPLE_SHAPES.map(|shape| (shape, None));
    let groups: [(&[usize], _); 3] = [(&[2, 5], Some(1)), (&[3, 51], Some(17)), (&[2, 2, 128], Some(64))];
    let mut cases = Vec::new();
    for ((shape, group_size), &activation) in
        whole_rows.into_iter().chain(groups).zip(NormGate::ALL.iter().cycle())
    {
        for gate_first in [false, true] {
            let weight = draw.parameter(&shape[shape.len() - 1..]);
            let call = GatedRmsNorm::new(draw.scaled(shape, 300.0), draw.scaled(shape, 6.0), weight);
            cases.push(
                call.eps([1e-6, 0.5][draw.below(2)])
                    .gate_first(gate_first)
                    .group_size(group_size)
                    .activation(activation),
            );
        }
    }
    cases
}
