use moe::variants::{PermuteTiling, permute};
use opwright_core::DType::{Bf16, F16, F32, I8, I32, I64};
use opwright_core::{Accepts, FLOAT, INDEX, Result, ensure, expect};

use super::{index_in, write_counts};
use crate::host::{FLOAT32, HALVES_OR_I8, INT32, like, only, present, selector, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

const ROWS: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I8]);

entry_points! {
    /// Copies each token's row once for each of its experts, sorted by expert.
    ///
    /// The sort is stable. A slot is one choice j of one token t, and has the number `t * K + j`.
    struct InitRouting, InitRoutingValues;
    formula: "expandedX[expandedRowIdx[t * K + j]] = x[t]",
    versions {
        MOE_INIT_ROUTING_V2 = "aclnnMoeInitRoutingV2" in "aclnn_moe_init_routing_v2.h";
    }
    parameters {
        /// `[R, H]`.
        x "x": tensor(FLOAT),
        /// `[R, K]`: 0 or more, and below E if there are counts or a capacity.
        ids "expertIdx": tensor(INT32),
        /// In mode 0, how many rows are kept. 0 keeps all.
        active "activeNumOptional": value(usize) = (0),
        /// In mode 1, the rows C of each expert: 1 to R.
        capacity "expertCapacityOptional": value(usize) = (0),
        /// E. It may be 0 if there are neither counts nor a capacity.
        experts "expertNumOptional": value(usize) = (0),
        /// 0 drops nothing. 1 drops each expert's slots after the first C, and pads it with zeros.
        mode "dropPadModeOptional": value(usize) = (0),
        /// No counts (0), cumulative ones (1) or each expert's own (2).
        count_kind "expertTokensCountOrCumsumFlagOptional": value(usize) = (0),
        /// Whether the counts before dropping are written.
        counts_before "expertTokensBeforeCapacityFlagOptional": value(bool) = (false),
        /// `[rows kept, H]`, or in mode 1 `[E, C, H]`, of x's dtype.
        rows "expandedXOut": output(FLOAT),
        /// `[R * K]`: each slot's row, even past those that are kept; or -1 if mode 1 has dropped it.
        slots "expandedRowIdxOut": output(INT32),
        /// `[E]`, whatever rows are kept or dropped. In mode 1 it may be null, whatever its flag.
        counts "expertTokensCountOrCumsumOutOptional": output(INT32) = null,
        /// `[E]`. In mode 0 it may be null, whatever its flag.
        before "expertTokensBeforeCapacityOutOptional": output(INT32) = null,
    }
    lower: init_routing,
    reference: reference::routing::init_routing,
    samples: reference::routing::init_routing_samples,
}

entry_points! {
    /// Copies each token's row once for each of its experts, in a stable sort by expert.
    struct TokenPermute, TokenPermuteValues;
    formula: "permuteTokens[sortedIndices[t * K + j]] = tokens[t]",
    versions {
        MOE_TOKEN_PERMUTE = "aclnnMoeTokenPermute" in "aclnn_moe_token_permute.h";
    }
    parameters {
        /// `[R, H]`.
        x "tokens": tensor(ROWS),
        /// `[R, K]` or `[R]`: experts, 0 or more.
        ids "indices": tensor(INDEX),
        /// How many rows are kept. 0 keeps all, and a negative number drops so many from the end.
        kept "numOutTokens": value(i64) = (0),
        /// False.
        padded "paddedMode": value(bool) = (false),
        /// `[rows kept, H]`, of the tokens' dtype.
        rows "permuteTokensOut": output(ROWS),
        /// `[R * K]`: each slot's row, even past those that are kept. It is the inverse of an argsort.
        slots "sortedIndicesOut": output(INT32),
    }
    lower: token_permute,
    reference: reference::routing::token_permute,
    samples: reference::routing::token_permute_samples,
}

entry_points! {
    /// Finds where each expert's run ends among sorted ids.
    struct ExpertTokens, ExpertTokensValues;
    formula: "out[e] = count(sortedExperts <= e)",
    versions {
        MOE_COMPUTE_EXPERT_TOKENS = "aclnnMoeComputeExpertTokens" in "aclnn_moe_compute_expert_tokens.h";
    }
    parameters {
        /// `[n]`, ascending.
        ids "sortedExperts": tensor(INT32),
        /// E, 1 or more.
        experts "numExperts": value(usize),
        /// `[E]`, cumulative.
        out "out": output(INT32),
    }
    lower: expert_tokens,
    reference: reference::routing::expert_tokens,
    samples: reference::routing::expert_tokens_samples,
}

entry_points! {
    /// Takes rows in blocks by rank and then expert, and orders them by expert and then rank.
    struct ReRouting, ReRoutingValues;
    formula: "permuteTokens[i] = tokens[permuteTokenIdx[i]]",
    versions {
        MOE_RE_ROUTING = "aclnnMoeReRouting" in "aclnn_moe_re_routing.h";
    }
    parameters {
        /// `[A, H]`.
        x "tokens": tensor(HALVES_OR_I8),
        /// `[ranks, E]`: the rows in each block, which add up to A.
        blocks "expertTokenNumPerRank": tensor(INDEX),
        /// `[A]`.
        scales "perTokenScalesOptional": tensor(FLOAT32) = null,
        /// Whether `expertTokenNumOut` is cumulative (0), or has each expert's own count (1).
        count_kind "expertTokenNumType": value(usize) = (1),
        /// Whether the index gives each output row's input row (0), or the reverse (1).
        index_kind "idxType": value(usize) = (0),
        /// Like the tokens.
        rows "permuteTokensOut": output(HALVES_OR_I8),
        /// `[A]`: the scales in the new order, or zeros without any.
        moved_scales "permutePerTokenScalesOut": output(FLOAT32),
        /// `[A]`.
        index "permuteTokenIdxOut": output(INT32),
        /// `[E]`, of the dtype of `expertTokenNumPerRank`.
        counts "expertTokenNumOut": output(INDEX),
    }
    lower: re_routing,
    reference: reference::routing::re_routing,
    samples: reference::routing::re_routing_samples,
}

/// The native `permute` of `[x, ids]` into `[rows, slots]`. Returns where each expert's rows end.
fn sort<'a>(
    [x, ids, rows, slots]: [Operand<'a>; 4],
    experts: usize,
    capacity: Option<usize>,
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    expect::shape("slots", &slots, &[ids.len()])?;
    ensure!(i32::try_from(rows.rows()).is_ok(), Shape, "rows", "fewer than 2^31 rows", rows);
    let ends = steps.scratch(I32, &[experts])?;
    let tile = |hardware: &_| PermuteTiling::new([&x, &ids, &rows], experts, capacity, hardware);
    steps.kernel(
        [rows, slots.reshape(ids.shape())?, ends],
        tile,
        |tiling, outputs, context, workspace| {
            permute(&moe::permute(x.view(), ids.view(), experts), outputs, tiling, context, workspace)
        },
    )?;
    Ok(ends)
}

/// For ids with no stated bound: ids in the same order that are below their count, as a counting sort needs.
fn renumber<'a>(ids: Operand<'a>, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
    let (small, len) = (steps.scratch(I64, &[ids.len()])?, ids.len());
    let sorted = steps.scratch(I64, &[len])?;
    steps.serial("renumber the experts", [small, sorted], |[small, sorted]| {
        let (small, sorted) = (small.as_mut_slice::<i64>(), sorted.as_mut_slice::<i64>());
        for (at, id) in small.iter_mut().enumerate() {
            *id = index_in("ids", &ids, at, 0..i64::MAX)?;
        }
        if small.iter().any(|&id| id >= len as i64) {
            sorted.copy_from_slice(small);
            sorted.sort_unstable();
            small.iter_mut().for_each(|id| *id = sorted.partition_point(|other| other < id) as i64);
        }
        Ok(())
    })?;
    small.reshape(ids.shape())
}

fn init_routing<'a>(args: &InitRouting<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &InitRouting { x, ids, active, capacity, experts, rows, slots, .. } = args;
    let ([tokens, hidden], [_, k]) =
        (expect::axes("x", &x, ["R", "H"])?, expect::axes("ids", &ids, ["R", "K"])?);
    expect::shape("ids", &ids, &[tokens, k])?;
    let (pads, count_kind) =
        (selector("mode", args.mode, 1)? == 1, selector("count_kind", args.count_kind, 2)?);
    // Each mode needs only its own kind of counts.
    let counts = match (count_kind > 0, pads) {
        (false, _) => None,
        (true, false) => Some(present("counts", args.counts, "with expertTokensCountOrCumsumFlagOptional")?),
        (true, true) => args.counts,
    };
    let before = match (args.counts_before, pads) {
        (false, _) => None,
        (true, false) => args.before,
        (true, true) => Some(present("before", args.before, "with expertTokensBeforeCapacityFlagOptional")?),
    };
    let bounded = pads || counts.is_some() || before.is_some();
    let fits = !bounded || (1..=i32::MAX as usize).contains(&experts);
    ensure!(fits, Value, "experts", "1 to 2^31 - 1, for counts or a capacity", experts);
    if pads {
        ensure!(
            tokens == 0 || (1..=tokens).contains(&capacity),
            Value,
            "capacity",
            format!("1 to {tokens}"),
            capacity
        );
        typed("rows", &rows, &[x.dtype()], &[experts, capacity, hidden])?;
    } else {
        typed(
            "rows",
            &rows,
            &[x.dtype()],
            &[if active == 0 { ids.len() } else { active.min(ids.len()) }, hidden],
        )?;
    }
    if !bounded {
        let ids = renumber(ids, steps)?;
        return sort([x, ids, rows, slots], ids.len(), None, steps).map(drop);
    }

    steps.serial("check the experts", [], |[]| {
        (0..ids.len()).try_for_each(|at| index_in("ids", &ids, at, 0..experts as i64).map(drop))
    })?;
    sort([x, ids, rows, slots], experts, pads.then_some(capacity), steps)?;
    for (name, out, cumulative) in [("counts", counts, count_kind == 1), ("before", before, false)] {
        let Some(out) = out else { continue };
        expect::shape(name, &out, &[experts])?;
        steps.serial("count the slots", [out], |[out]| {
            let counts = out.row::<i32>(0);
            let add = |expert: usize, count: i32| counts.set(expert, counts.get(expert) + count);
            counts.clear();
            for token in 0..if ids.is_empty() { 0 } else { tokens } {
                ids.view().indices(token).iter().for_each(|expert| add(expert as usize, 1));
            }
            if cumulative {
                (1..experts).for_each(|expert| add(expert, counts.get(expert - 1)));
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn token_permute<'a>(
    &TokenPermute { x, ids, kept, padded, rows, slots, .. }: &TokenPermute<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    only("padded", padded, false)?;
    let [tokens, hidden] = expect::axes("x", &x, ["R", "H"])?;
    let fits = matches!(*ids.shape(), [own] | [own, _] if own == tokens);
    ensure!(fits, Shape, "ids", format!("the shape [{tokens}, K] or [{tokens}]"), ids);
    let all = ids.len() as i64;
    typed(
        "rows",
        &rows,
        &[x.dtype()],
        &[if kept > 0 { kept.min(all) } else { (all + kept).max(0) } as usize, hidden],
    )?;
    let ids = renumber(if ids.rank() == 1 { ids.with_axis(1)? } else { ids }, steps)?;
    sort([x, ids, rows, slots], ids.len(), None, steps).map(drop)
}

fn expert_tokens<'a>(
    &ExpertTokens { ids, experts, out, .. }: &ExpertTokens<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let [len] = expect::axes("ids", &ids, ["n"])?;
    ensure!(i32::try_from(len).is_ok(), Shape, "ids", "fewer than 2^31 ids", ids);
    ensure!(experts > 0, Value, "experts", "1 or more", experts);
    expect::shape("out", &out, &[experts])?;
    steps.serial("count the ids", [out], |[out]| {
        let (out, mut total) = (out.row::<i32>(0), 0);
        out.clear();
        for id in ids.view().indices(0).iter().map(|id| id.max(0) as usize).filter(|&id| id < experts) {
            out.set(id, out.get(id) + 1);
        }
        for expert in 0..experts {
            total += out.get(expert);
            out.set(expert, total);
        }
        Ok(())
    })
}

fn re_routing<'a>(args: &ReRouting<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &ReRouting { x, blocks, scales, rows, moved_scales, index, counts, .. } = args;
    let ([len, _], [_, experts]) =
        (expect::axes("x", &x, ["A", "H"])?, expect::axes("blocks", &blocks, ["ranks", "E"])?);
    let (cumulative, scatters) =
        (selector("count_kind", args.count_kind, 1)? == 0, selector("index_kind", args.index_kind, 1)? == 1);
    like("rows", &rows, &x)?;
    typed("counts", &counts, &[blocks.dtype()], &[experts])?;
    for (name, tensor) in [("scales", scales), ("moved_scales", Some(moved_scales)), ("index", Some(index))] {
        tensor.iter().try_for_each(|tensor| expect::shape(name, tensor, &[len]))?;
    }

    let (ids, slots) = (steps.scratch(I64, &[len])?, steps.scratch(I32, &[len])?);
    steps.serial("find each row's expert", [ids], |[ids]| {
        let mut left = ids.as_mut_slice::<i64>();
        for block in 0..blocks.len() {
            let count = index_in("blocks", &blocks, block, 0..left.len() as i64 + 1)?;
            left.split_off_mut(..count as usize).unwrap_or_default().fill((block % experts) as i64);
        }
        ensure!(left.is_empty(), Index, "blocks", format!("counts that add up to {len}"), len - left.len());
        Ok(())
    })?;
    let ends = sort([x, ids.with_axis(1)?, rows, slots], experts, None, steps)?;
    write_counts(ends, cumulative, counts, steps)?;
    steps.rows("move the scales", [moved_scales, index], &|_, [moved, index]| {
        for (from, to) in (0..len).map(|from| (from, slots.integer(from) as usize)) {
            moved.set(to, scales.map_or(0.0, |scales| scales.float(from)));
            if scatters { index.set_integer(from, to as i64) } else { index.set_integer(to, from as i64) }
        }
    })
}
