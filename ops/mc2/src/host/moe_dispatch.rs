use opwright_comm::OUTBOX;
use opwright_core::{DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, ensure, expect, operator};

use super::receipt::Receipt;
use super::{alone, world_size};
use crate::{kernel, tiling};

operator! {
    /// Sends each token's row to the ranks of its experts, and returns the rows for this rank's.
    ///
    /// With W ranks and E experts, each rank has L = E / W, and expert e is on rank `e / L`. Rows arrive
    /// sorted by expert, then by the rank that sent them, then by token: `rows` and `ends` are what
    /// `grouped_linear` takes. Ranks may have different numbers of tokens, or none. If one rank's rows
    /// do not fit its capacity, every rank gets an error, and no row is dropped.
    pub fn moe_dispatch -> MoeDispatch, MOE_DISPATCH;
    formula: "rows = concat(x[r][t] for e in own experts for r in ranks for t, j where ids[r][t, j] == e)",
    needs: ["moe_combine"],
    required {
        /// `[T, H]`: this rank's tokens.
        x: tensor(FLOAT),
        /// `[T, k]`: the experts of each token among all E, or -1 for an empty slot.
        ids: tensor(INDEX),
        /// E, a multiple of W.
        experts: value(usize),
        /// The ranks.
        group: handle("Group"),
    }
    optional {
        /// How many rows this rank has room for. The default, `W * T * k`, is enough whenever no other
        /// rank has more tokens than this one.
        capacity: value(usize),
    }
    outputs {
        /// `[capacity, H]`: the rows that arrived, and then zeros.
        rows: Output::new("x", ""),
        /// `[L]`: where the rows of each of this rank's experts end.
        ends: Output::new("i32", "[experts // group.world_size]"),
        /// Opaque: what this rank's `moe_combine` needs to send the results back.
        handle: Output::new("i32", ""),
    }
    infer: infer,
    tiling: tiling::experts::dispatch,
    cpu: kernel::cpu::experts::dispatch,
    ascend: tiling::ascend::dispatch,
    reference: kernel::reference::dispatch,
    samples: samples,
}

fn infer(MoeDispatch { x, ids, experts, group, capacity }: &MoeDispatch<Layout>) -> Result<[Layout; 3]> {
    let ([tokens, hidden], [_, k]) =
        (expect::axes("x", x, ["T", "H"])?, expect::axes("ids", ids, ["T", "k"])?);
    expect::shape("ids", ids, &[tokens, k])?;
    let (ranks, most) = (world_size(group)?, OUTBOX / size_of::<i32>());
    let shared = (1..=most).contains(experts) && experts.is_multiple_of(ranks);
    ensure!(shared, Value, "experts", format!("1 to {most}, and a multiple of the {ranks} ranks"), experts);
    let capacity = capacity.unwrap_or(ranks.saturating_mul(ids.len()));
    ensure!(i32::try_from(capacity).is_ok(), Value, "capacity", "fewer than 2^31 rows", capacity);
    Ok([
        Layout::new(x.dtype(), &[capacity, hidden])?,
        Layout::new(DType::I32, &[experts / ranks])?,
        Layout::new(DType::I32, &[Receipt { ranks, experts: *experts, tokens, k }.len()])?,
    ])
}

pub(super) fn samples(draw: &mut Draw) -> Vec<MoeDispatch<Tensor>> {
    // T, H, k and E.
    let problems = [[0, 8, 2, 4], [3, 0, 2, 4], [3, 5, 0, 2], [1, 1, 1, 1], [1, 17, 8, 32], [37, 67, 3, 5]];
    let group = alone();
    let case = |[tokens, hidden, k, experts]: [usize; 4]| {
        let ids: Vec<_> = (0..tokens * k).map(|_| draw.below(experts + 1) as i64 - 1).collect();
        let filled = ids.iter().filter(|&&id| id >= 0).count();
        let capacity = [None, Some(filled), Some(filled + 9)][draw.below(3)];
        let (x, ids) = (draw.floats(&[tokens, hidden]), draw.indices(&[tokens, k], &ids));
        MoeDispatch::new(x, ids, experts, group.clone()).capacity(capacity)
    };
    problems.map(case).into()
}
