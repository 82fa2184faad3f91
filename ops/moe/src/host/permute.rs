use opwright_core::{DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, ensure, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Copies each token's row once for each of its experts, sorted by expert.
    ///
    /// The sort is stable: an expert's rows are in the order of their tokens. `rows` and `ends` are
    /// what `grouped_linear` takes, and `unpermute` undoes the move.
    pub fn permute -> Permute, PERMUTE;
    formula: "rows[slots[t, j]] = x[t]",
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[T, k]`: the experts of each token, or -1 for an empty slot.
        ids: tensor(INDEX),
        /// How many experts there are.
        experts: value(usize),
    }
    optional {}
    outputs {
        /// The sorted rows, and then a row of zeros for each empty slot.
        rows: Output::new("x", "[ids.shape[0] * ids.shape[1], x.shape[1]]"),
        /// The row that each slot went to, or -1 if it is empty.
        slots: Output::new("i32", "ids.shape"),
        /// Where each expert's rows end.
        ends: Output::new("i32", "[experts]"),
    }
    infer: infer,
    tiling: tiling::permute::permute,
    cpu: kernel::cpu::permute::run,
    reference: kernel::reference::permute::permute,
    samples: samples,
}

fn infer(Permute { x, ids, experts }: &Permute<Layout>) -> Result<[Layout; 3]> {
    let [tokens, hidden] = expect::axes("x", x, ["T", "H"])?;
    let [_, k] = expect::axes("ids", ids, ["T", "k"])?;
    expect::shape("ids", ids, &[tokens, k])?;
    ensure!(i32::try_from(*experts).is_ok(), Value, "experts", "fewer than 2^31", experts);
    Ok([
        Layout::new(x.dtype(), &[ids.len(), hidden])?,
        Layout::new(DType::I32, ids.shape())?,
        Layout::new(DType::I32, &[*experts])?,
    ])
}

fn samples(draw: &mut Draw) -> Vec<Permute<Tensor>> {
    // T, H, k and E.
    let problems = [
        [0, 8, 2, 4],
        [3, 0, 2, 4],
        [3, 5, 0, 2],
        [2, 3, 2, 0],
        [1, 1, 1, 1],
        [1, 17, 8, 128],
        [37, 67, 3, 5],
    ];
    let mut cases = Vec::new();
    for [tokens, hidden, k, experts] in problems {
        // Ids may repeat within a token. The second draw also has empty slots.
        for lowest in [if experts == 0 { -1 } else { 0 }, -1] {
            let choices = (experts as i64 - lowest) as usize;
            let ids: Vec<_> = (0..tokens * k).map(|_| lowest + draw.below(choices) as i64).collect();
            cases.push(Permute::new(
                draw.floats(&[tokens, hidden]),
                draw.indices(&[tokens, k], &ids),
                experts,
            ));
        }
    }
    cases
}
