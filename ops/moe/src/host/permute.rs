use opwright_core::{DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, ensure, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Copies each token's row once for each of its experts, sorted by expert.
    ///
    /// The sort is stable: an expert's rows are in the order of their tokens. `rows` and `ends` are
    /// what `grouped_linear` takes, and `unpermute` undoes the move. `unpermute` is also its backward pass.
    ///
    /// A slot that is dropped, for its expert is full or not among the local ones, counts as empty.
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
    optional {
        /// The most rows of an expert. It keeps its first tokens, and the others are dropped.
        capacity: value(usize),
        /// Whether rows of zeros fill each expert up to `capacity`, so that `rows` is `[experts, capacity, H]` flattened.
        pad: value(bool) = false,
        /// For expert parallelism, the first of the experts that are local. The outputs cover only those.
        first_expert: value(usize) = 0,
        /// How many are local. By default, all from `first_expert` on.
        local_experts: value(usize),
    }
    outputs {
        /// The sorted rows, and then a row of zeros for each empty slot; or, with `pad`, `capacity` rows for each expert.
        rows: Output::new(
            "x",
            "[capacity * (experts - first_expert if local_experts is None else local_experts) if pad else ids.shape[0] * ids.shape[1], x.shape[1]]",
        ),
        /// The row that each slot went to, or -1 if it is empty.
        slots: Output::new("i32", "ids.shape"),
        /// Where each expert's rows end, its padding included.
        ends: Output::new("i32", "[experts - first_expert if local_experts is None else local_experts]"),
    }
    infer: infer,
    tiling: tiling::permute::permute,
    cpu: kernel::cpu::permute::run,
    cuda: tiling::cuda::permute => kernel::cuda::permute,
    ascend: tiling::ascend::permute => kernel::ascend::permute,
    reference: kernel::reference::permute::permute,
    samples: samples,
}

pub(super) fn infer(args: &Permute<Layout>) -> Result<[Layout; 3]> {
    let Permute { x, ids, experts, capacity, pad, first_expert, local_experts } = *args;
    let [tokens, hidden] = expect::axes("x", &x, ["T", "H"])?;
    let [_, k] = expect::axes("ids", &ids, ["T", "k"])?;
    expect::shape("ids", &ids, &[tokens, k])?;
    ensure!(i32::try_from(experts).is_ok(), Value, "experts", "fewer than 2^31", experts);
    ensure!(first_expert <= experts, Value, "first_expert", format!("at most {experts}"), first_expert);
    let (most, local) = (experts - first_expert, local_experts.unwrap_or(experts - first_expert));
    ensure!(
        local <= most,
        Value,
        "local_experts",
        format!("at most {most}, from expert {first_expert} on"),
        local
    );
    ensure!(capacity.is_some() || !pad, Value, "pad", "capacity to be set with it", "no capacity");
    let rows = capacity.filter(|_| pad).map_or(ids.len(), |capacity| capacity.saturating_mul(local));
    ensure!(!pad || i32::try_from(rows).is_ok(), Value, "capacity", "fewer than 2^31 rows in all", rows);
    Ok([
        Layout::new(x.dtype(), &[rows, hidden])?,
        Layout::new(DType::I32, ids.shape())?,
        Layout::new(DType::I32, &[local])?,
    ])
}

pub(super) fn samples(draw: &mut Draw) -> Vec<Permute<Tensor>> {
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
            let mut call =
                || Permute::new(draw.floats(&[tokens, hidden]), draw.indices(&[tokens, k], &ids), experts);
            // About half of the experts are then full.
            let capacity = tokens * k / experts.max(1);
            cases.extend([
                call(),
                call().capacity(capacity),
                call().first_expert(experts / 2),
                call().capacity(capacity + 1).pad(true).first_expert(experts / 4).local_experts(experts / 2),
            ]);
        }
    }
    cases
}
