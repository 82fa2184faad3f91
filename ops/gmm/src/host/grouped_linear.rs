use opwright_core::{DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, WEIGHT, expect, operator};
use opwright_gemm::WeightShape;

use crate::{kernel, tiling};

operator! {
    /// Multiplies each run of rows by a weight of its own.
    ///
    /// Groups may be empty, and their weights are then not read. Rows past the last group come out zero.
    /// Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    pub fn grouped_linear -> GroupedLinear, GROUPED_LINEAR;
    formula: "out[r] = x[r] @ weight[g]^T + bias[g]   for ends[g-1] <= r < ends[g]",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[M, K]`, sorted by group.
        x: tensor(FLOAT),
        /// `[E, N, K]` of x's dtype, or of any if that is f32, with any strides, or packed.
        weight: tensor(WEIGHT),
        /// `[E]`: the rows in each group and all before it, with no leading zero.
        ends: tensor(INDEX),
    }
    optional {
        /// `[E, N]`, of x's dtype or f32.
        bias: tensor(FLOAT),
    }
    outputs {
        /// `[M, N]`.
        out: Output::new("x", "[x.shape[0], weight.shape[1]]"),
    }
    infer: infer,
    tiling: tiling::grouped_linear,
    cpu: kernel::cpu::grouped_linear,
    cuda: tiling::cuda::grouped_linear => kernel::cuda::grouped_linear,
    ascend: tiling::ascend::grouped_linear => kernel::ascend::grouped_linear,
    reference: kernel::reference::grouped_linear,
    samples: samples,
}

pub(super) fn infer(GroupedLinear { x, weight, ends, bias }: &GroupedLinear<Layout>) -> Result<[Layout; 1]> {
    expect::axes("x", x, ["M", "K"])?;
    let weight = WeightShape::stack("weight", weight, x)?;
    expect::shape("ends", ends, &[weight.groups])?;
    if let Some(bias) = bias {
        expect::parameter("bias", bias, x.dtype(), &[weight.groups, weight.columns])?;
    }
    Ok([x.with_width(weight.columns)?])
}

fn samples(draw: &mut Draw) -> Vec<GroupedLinear<Tensor>> {
    let mut cases = Vec::new();
    if draw.dtype != DType::F32 {
        let x = draw.tensor(DType::F32, &[66, 35], |draw, _| draw.number());
        cases.push(GroupedLinear::new(x, draw.floats(&[4, 19, 35]), draw.indices(&[4], &[2, 2, 15, 65])));
    }
    cases.extend(samples_of_one_dtype(draw));
    cases
}

pub(super) fn samples_of_one_dtype(draw: &mut Draw) -> Vec<GroupedLinear<Tensor>> {
    let shapes: [(usize, &[i64], usize, usize); 8] = [
        (0, &[0, 0], 5, 4),
        (3, &[], 5, 4),
        (4, &[0, 0, 0], 17, 3),
        (1, &[1], 1, 1),
        (9, &[0, 3, 3, 3, 5, 5], 33, 18),
        (4, &[1, 1, 3], 3, 256),
        (33, &[1, 7, 14, 33], 70, 65),
        (171, &[49, 49, 50, 169], 19, 34),
    ];
    let mut cases = Vec::new();
    for (rows, ends, columns, inner) in shapes {
        let groups = ends.len();
        let mut case = || {
            GroupedLinear::new(
                draw.floats(&[rows, inner]),
                draw.floats(&[groups, columns, inner]),
                draw.indices(&[groups], ends),
            )
        };
        cases.extend([case(), case().bias(draw.parameter(&[groups, columns]))]);
    }
    cases
}
