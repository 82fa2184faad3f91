use opwright_core::{Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Adds up each token's rows, weighted, after the experts have worked on them.
    ///
    /// The sum is kept in f32, in the order of the slots, and rounded once. An empty slot adds nothing,
    /// whatever its weight, so a token with no expert comes out zero.
    pub fn unpermute -> Unpermute, UNPERMUTE;
    formula: "out[t] = sum(weights[t, j] * rows[slots[t, j]] for j in range(k))",
    required {
        /// `[R, H]`.
        rows: tensor(FLOAT),
        /// `[T, k]`, as `permute` returns them: each a row, or -1 for an empty slot.
        slots: tensor(INDEX),
    }
    optional {
        /// `[T, k]`, of the rows' dtype or f32. Without them, every weight is 1.
        weights: tensor(FLOAT),
    }
    outputs {
        /// A row for each token.
        out: Output::new("rows", "[slots.shape[0], rows.shape[1]]"),
    }
    infer: infer,
    tiling: tiling::unpermute::unpermute,
    cpu: kernel::cpu::unpermute::run,
    cuda: tiling::cuda::unpermute => kernel::cuda::unpermute,
    ascend: tiling::ascend::unpermute => kernel::ascend::unpermute,
    reference: kernel::reference::unpermute::unpermute,
    samples: samples,
}

pub(super) fn infer(Unpermute { rows, slots, weights }: &Unpermute<Layout>) -> Result<[Layout; 1]> {
    let [_, hidden] = expect::axes("rows", rows, ["R", "H"])?;
    let [tokens, _] = expect::axes("slots", slots, ["T", "k"])?;
    if let Some(weights) = weights {
        expect::parameter("weights", weights, rows.dtype(), slots.shape())?;
    }
    Ok([Layout::new(rows.dtype(), &[tokens, hidden])?])
}

pub(super) fn samples(draw: &mut Draw) -> Vec<Unpermute<Tensor>> {
    // T, H, k and R. Widths lie around one vector and around the unrolled four.
    let problems = [
        [0, 8, 2, 4],
        [3, 0, 2, 6],
        [3, 5, 0, 2],
        [2, 3, 2, 0],
        [1, 1, 1, 1],
        [4, 15, 2, 8],
        [2, 16, 3, 2],
        [3, 63, 8, 24],
        [1, 64, 17, 40],
        [29, 145, 4, 116],
    ];
    let mut cases = Vec::new();
    for [tokens, hidden, k, rows] in problems {
        let slots: Vec<_> = (0..tokens * k).map(|_| draw.below(rows + 1) as i64 - 1).collect();
        let mut call = || Unpermute::new(draw.floats(&[rows, hidden]), draw.indices(&[tokens, k], &slots));
        cases.extend([call(), call().weights(draw.parameter(&[tokens, k]))]);
    }
    cases
}
