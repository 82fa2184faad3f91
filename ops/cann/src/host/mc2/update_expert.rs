//! The choice among an expert's replicas, before a dispatch.

use opwright_core::{FLOAT, INDEX, Result, ensure, expect};

use crate::host::moe::index_in;
use crate::host::{FLAGS, FLOAT32, INT32, like, present, selector};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Replaces each logical expert by one of its replicas, and prunes the slots that have little weight.
    ///
    /// It does not communicate. Its outputs are the ids and the mask of a dispatch. Without thresholds, every slot of an
    /// active token is kept.
    struct UpdateExpert, UpdateExpertValues;
    formula: "n, *replicas = eplbTable[expertIds[t, j]]\n\
              balancedExpertIds[t, j] = replicas[localRankId // ceil(worldSize / n) if balanceMode == 0 else t % n]\n\
              balancedActiveMask[t, j] = activeMask[t] and expertScales[t, j] >= pruningThreshold[j] * sum(expertScales[t])",
    versions {
        MOE_UPDATE_EXPERT = "aclnnMoeUpdateExpert" in "aclnn_moe_update_expert.h";
    }
    parameters {
        /// `[Bs, K]`, below E.
        ids "expertIds": tensor(INDEX),
        /// `[E, F]`: for each expert a count n, from 1 to F - 1, and then the ids of its n replicas.
        table "eplbTable": tensor(INT32),
        /// `[Bs, K]`, for pruning.
        weights "expertScalesOptional": tensor(FLOAT) = null,
        /// `[K]` or `[1, K]`: the least share of a token's weight that keeps each slot. It comes with the scales.
        thresholds "pruningThresholdOptional": tensor(FLOAT32) = null,
        /// `[Bs]`, true for the tokens that take part.
        active "activeMaskOptional": tensor(FLAGS) = null,
        /// For mode 0: the caller's rank.
        rank "localRankId": value(i64) = (-1),
        /// For mode 0: the number of ranks.
        size "worldSize": value(i64) = (-1),
        /// Whether the replica is chosen by the rank (0) or by the token (1).
        mode "balanceMode": value(usize) = (0),
        /// Like `expertIds`.
        balanced "balancedExpertIds": output(INDEX),
        /// `[Bs, K]`, true for the slots that are kept.
        kept "balancedActiveMask": output(FLAGS) = null,
    }
    lower: update_expert,
    reference: reference::collectives::experts::update_expert,
    samples: reference::collectives::experts::update_expert_samples,
}

fn update_expert<'a>(args: &UpdateExpert<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &UpdateExpert { ids, table, rank, size, balanced, .. } = args;
    let [tokens, k] = expect::axes("ids", &ids, ["Bs", "K"])?;
    let [experts, columns] = expect::axes("table", &table, ["E", "F"])?;
    ensure!(columns >= 2, Shape, "table", "a count and at least one replica in each row", table);
    like("balanced", &balanced, &ids)?;
    args.active.iter().try_for_each(|active| expect::shape("active", active, &[tokens]))?;
    let by_rank = selector("mode", args.mode, 1)? == 0;
    if by_rank {
        ensure!(size > 0, Value, "size", "1 or more in mode 0", size);
        ensure!((0..size).contains(&rank), Value, "rank", format!("0 to {} in mode 0", size - 1), rank);
    }
    let pruning = pruning(args)?;

    steps.serial("check the ids", [], |[]| {
        (0..ids.len()).try_for_each(|slot| {
            let expert = index_in("ids", &ids, slot, 0..experts as i64)? as usize;
            index_in("table", &table, expert * columns, 1..columns as i64).map(drop)
        })
    })?;
    steps.rows("choose the replicas", [balanced], &|token, [to]| {
        let ids = ids.row(token);
        for choice in 0..k {
            let entry = table.row(ids.integer(choice) as usize);
            let count = entry.integer(0) as usize;
            let replica =
                if by_rank { rank as usize / (size as usize).div_ceil(count) } else { token % count };
            to.set_integer(choice, entry.integer(1 + replica));
        }
    })?;

    let Some(kept) = args.kept else { return Ok(()) };
    expect::shape("kept", &kept, &[tokens, k])?;
    steps.rows("prune the slots", [kept], &|token, [to]| {
        let is_active = args.active.is_none_or(|active| active.integer(token) != 0);
        (0..k).for_each(|choice| to.set_integer(choice, is_active.into()));
        if let Some([weights, thresholds]) = pruning.filter(|_| is_active) {
            let (weights, thresholds) = (weights.row(token), thresholds.row(0));
            let total: f32 = (0..k).map(|choice| weights.get(choice)).sum();
            (0..k).for_each(|choice| {
                to.set_integer(choice, (weights.get(choice) >= thresholds.get(choice) * total).into())
            });
        }
    })
}

/// The scales and the thresholds, if the call prunes.
fn pruning<'a>(args: &UpdateExpert<'a>) -> Result<Option<[Operand<'a>; 2]>> {
    // With no slots, either may be empty, and so have been taken for a placeholder.
    if args.ids.is_empty() || args.weights.is_none() && args.thresholds.is_none() {
        return Ok(None);
    }
    let weights = present("weights", args.weights, "with the thresholds")?;
    let thresholds = present("thresholds", args.thresholds, "with the scales")?;
    present("kept", args.kept, "for pruning")?;
    expect::shape("weights", &weights, args.ids.shape())?;
    let k = args.ids.width();
    ensure!(
        thresholds.shape() == [k] || thresholds.shape() == [1, k],
        Shape,
        "thresholds",
        format!("[{k}] or [1, {k}]"),
        thresholds
    );
    Ok(Some([weights, thresholds]))
}
