use gmm::Activation;
use opwright_core::DType::I8;
use opwright_core::{FLOAT, Result, ensure, expect};

use super::groups::{Encoding, Groups};
use super::layer::Parts;
use super::product::{Product, Weights};
use crate::host::{ANY, FLOAT32, INT8, INT64};
use crate::lowering::Steps;
use crate::reference;

entry_points! {
    /// A grouped product of integers, a SwiGLU of its result, and a new quantisation of each row.
    ///
    /// Rows past the last group are not written.
    struct SwigluQuant, SwigluQuantValues;
    formula: "gate, up = split((x @ weight[g]) * xScale * weightScale[g])\ns = silu(gate) * up\n\
              outputScale = max(abs(s)) / 127\noutput = i8(s / outputScale)",
    versions {
        GROUPED_MATMUL_SWIGLU_QUANT = "aclnnGroupedMatmulSwigluQuant"
            in "aclnn_grouped_matmul_swiglu_quant.h";
    }
    parameters {
        /// `[M, K]`.
        x "x": tensor(INT8),
        /// `[G, K, N]` with N even, or as `FRACTAL_NZ` stores it, `[G, N / 32, K / 16, 16, 32]`.
        weight "weight": tensor(INT8.any_strides().coded()),
        /// Null.
        bias "bias": tensor(ANY) = null => Reserved,
        /// Null.
        offset "offset": tensor(ANY) = null => Reserved,
        /// `[G, N]`.
        weight_scale "weightScale": tensor(FLOAT),
        /// `[M]`.
        x_scale "xScale": tensor(FLOAT32),
        /// `[G]`: cumulative ends.
        group_list "groupList": tensor(INT64),
        /// `[M, N / 2]`.
        out "output" mut: output(INT8),
        /// `[M]`.
        out_scale "outputScale" mut: output(FLOAT32),
        /// Null.
        out_offset "outputOffset" mut: output(ANY) = null => Reserved,
    }
    lower: swiglu_quant,
    reference: reference::grouped::swiglu_quant,
    samples: reference::grouped::swiglu_quant_samples,
}

fn swiglu_quant<'a>(args: &SwigluQuant<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &SwigluQuant { x, weight, weight_scale, x_scale, group_list, out, out_scale, .. } = args;
    let ([rows, inner], none) = (expect::axes("x", &x, ["M", "K"])?, ("", None));
    let parts = Parts {
        stacked: true,
        weight: ("weight", weight),
        bias: none,
        scale: ("weight_scale", Some(weight_scale)),
        antiquant: [none; 2],
    };
    let layer = parts.check(I8, inner)?;
    let half = layer.columns / 2;
    ensure!(layer.columns.is_multiple_of(2), Shape, "weight", "an even N", weight);
    expect::shape("x_scale", &x_scale, &[rows])?;
    expect::shape("out", &out, &[rows, half])?;
    expect::shape("out_scale", &out_scale, &[rows])?;

    let groups =
        Some(Groups::read(("group_list", group_list), Encoding::Ends, [layer.groups(), rows], false, steps)?);
    let product = Product { x, weights: Weights::Stack(&layer), groups };
    let values = product.scaled(layer.columns, Some(x_scale), steps)?;
    product.for_rows(
        "gate and quantise",
        [values, out, out_scale.with_axis(1)?],
        steps,
        |_, _, _, [values, codes, scale]| {
            let (gates, ups) = (values.slice(0..half), values.slice(half..2 * half));
            gates.activate(Activation::Silu);
            gates.compute([gates.numbers(), ups.numbers()], |[gate, up]| gate * up);
            scale.set(0, codes.quantise(gates.numbers()));
        },
    )
}
