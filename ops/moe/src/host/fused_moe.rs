use opwright_core::{
    DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, WEIGHT, ensure, expect, operator,
};
use opwright_gemm::{Activation, UpWeights, WeightShape};

use crate::{kernel, tiling};

operator! {
    /// A whole layer of gated experts: each token goes through its experts, and their results are
    /// summed with its weights.
    ///
    /// The tokens are never permuted. The first product gathers its rows as it loads them, and the
    /// second adds into each token's f32 sum, in the order of the experts. The weights of an expert with
    /// no tokens are not read. The gated intermediate may be rounded to x's dtype.
    /// Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    pub fn fused_moe -> FusedMoe, FUSED_MOE;
    formula: "out[t] = sum over j of weights[t, j] * gated_ffn(x[t], gate_up[ids[t, j]], down[ids[t, j]])",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[E, 2I, H]` of x's dtype, or of any if that is f32, the gate's rows first, with any strides,
        /// or packed. With `up`, it holds the gates alone: `[E, I, H]`.
        gate_up: tensor(WEIGHT),
        /// `[E, H, I]`, likewise.
        down: tensor(WEIGHT),
        /// `[T, k]`: the experts of each token, or -1 for an empty slot.
        ids: tensor(INDEX),
        /// `[T, k]`, of x's dtype or f32. Those of empty slots are ignored.
        weights: tensor(FLOAT),
    }
    optional {
        /// The function of the gate.
        activation: value(Activation) = Activation::Silu,
        /// `[E, I, H]`, for gates and up projections that are kept apart. Each of the two may be plain,
        /// or packed in a format of its own. Only the CPU takes it.
        up: tensor(WEIGHT),
    }
    outputs {
        /// `[T, H]`.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::fused_moe::fused_moe,
    cpu: kernel::cpu::fused_moe::run,
    cuda: tiling::cuda::fused_moe => kernel::cuda::fused_moe,
    ascend: tiling::ascend::fused_moe => kernel::ascend::fused_moe,
    reference: kernel::reference::fused_moe::fused_moe,
    samples: samples,
}

fn infer(FusedMoe { x, gate_up, down, ids, weights, up, .. }: &FusedMoe<Layout>) -> Result<[Layout; 1]> {
    let [tokens, hidden] = expect::axes("x", x, ["T", "H"])?;
    let up = UpWeights::gated(gate_up, up.as_ref(), |name, weight| WeightShape::stack(name, weight, x))?;
    let gate_up = up.first();
    let inner = up.hidden_columns()?;
    let down = WeightShape::stack("down", down, &x.with_width(inner)?)?;
    let expected = [gate_up.groups, hidden, inner];
    ensure!(
        [down.groups, down.columns, down.inner] == expected,
        Shape,
        "down",
        format!("the shape {expected:?}"),
        down
    );
    ensure!(i32::try_from(gate_up.groups).is_ok(), Shape, "gate_up", "fewer than 2^31 experts", gate_up);
    let [_, k] = expect::axes("ids", ids, ["T", "k"])?;
    expect::shape("ids", ids, &[tokens, k])?;
    expect::parameter("weights", weights, x.dtype(), &[tokens, k])?;
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<FusedMoe<Tensor>> {
    // T, H, I, k and E. In the last two, experts have rows enough for every route and for two blocks.
    let problems = [
        [0, 8, 4, 2, 4],
        [3, 5, 4, 0, 2],
        [2, 5, 0, 1, 2],
        [2, 3, 4, 2, 0],
        [1, 1, 1, 1, 1],
        [1, 130, 48, 4, 9],
        // Every block format fits the weights up, and then the weight down.
        [2, 256, 3, 2, 2],
        [3, 4, 256, 2, 2],
        [5, 33, 17, 3, 6],
        [23, 70, 32, 2, 5],
        [85, 18, 7, 2, 2],
    ];
    let mut cases = Vec::new();
    if draw.dtype != DType::F32 {
        for tokens in [2, 60] {
            let [x, weights] =
                [18, 2].map(|width| draw.tensor(DType::F32, &[tokens, width], |draw, _| draw.number()));
            let ids = draw.integers(DType::I32, &[tokens, 2], 0..2);
            cases.push(FusedMoe::new(x, draw.floats(&[2, 14, 18]), draw.floats(&[2, 18, 7]), ids, weights));
        }
    }
    for ([tokens, hidden, inner, k, experts], &activation) in
        problems.into_iter().zip(Activation::ALL.iter().cycle())
    {
        let mut case = |first_rows: usize| {
            // Ids may repeat within a token, and some slots are empty.
            let ids: Vec<_> = (0..tokens * k).map(|_| draw.below(experts + 1) as i64 - 1).collect();
            let (gate_up, down) =
                (draw.floats(&[experts, first_rows, hidden]), draw.floats(&[experts, hidden, inner]));
            let (ids, weights) = (draw.indices(&[tokens, k], &ids), draw.parameter(&[tokens, k]));
            FusedMoe::new(draw.floats(&[tokens, hidden]), gate_up, down, ids, weights).activation(activation)
        };
        cases.push(case(2 * inner));
        // Separate gates: with no hidden columns or no experts, and with few rows and many.
        if [2, 5, 85].contains(&tokens) {
            cases.push(case(inner).up(draw.floats(&[experts, inner, hidden])));
        }
    }
    cases
}
