use opwright_core::DType::{F32, I32, I64};
use opwright_core::{FLOAT, INDEX, Result, ensure, expect};

use super::sort::Sort;
use super::{ROWS, check_choices, check_indices, elements, flat, index_in, token_scales, write_counts};
use crate::host::{FLOAT32, HALVES_OR_I8, INT32, like, needed, only, or_scalar, selector, typed};
use crate::lowering::Steps;
use crate::reference;

entry_points! {
    /// Copies each token's row once for each of its experts, sorted by expert, and numbers the slots as the caller does.
    ///
    /// The sort is stable in the order of `t * K + j`, for choice j of token t.
    struct FirstRouting, FirstRoutingValues;
    formula: "row = expandedRowIdx[rowIdx[t, j]]\nexpandedX[row] = x[rowIdx[t, j] % R]\nexpandedExpertIdx[row] = expertIdx[t, j]",
    versions {
        MOE_INIT_ROUTING = "aclnnMoeInitRouting" in "aclnn_moe_init_routing.h";
    }
    parameters {
        /// `[R, H]`.
        x "x": tensor(FLOAT),
        /// `[R, K]`: a permutation of the numbers below `R * K`, usually `j * R + t`.
        numbers "rowIdx": tensor(INT32),
        /// `[R, K]`: any numbers.
        ids "expertIdx": tensor(INT32),
        /// K rows are kept for each of so many tokens, so 0 keeps none.
        active "activeNum": value(usize),
        /// `[min(activeNum, R) * K, H]`, of x's dtype.
        rows "expandedXOut": output(FLOAT),
        /// `[R * K]`: the row for each number of `rowIdx`, even past those that are kept.
        index "expandedRowIdxOut": output(INT32),
        /// `[R * K]`: the sorted experts.
        sorted_ids "expandedExpertIdxOut": output(INT32),
    }
    lower: first_routing,
    reference: reference::init_routing::first,
    samples: reference::init_routing::first_samples,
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
        scales "perTokenScalesOptional": tensor(or_scalar(FLOAT32)) = null,
        /// Whether `expertTokenNumOut` is cumulative (0), or has each expert's own count (1).
        count_kind "expertTokenNumType": value(usize) = (1),
        /// Whether the index gives each output row's input row (0), or the reverse (1).
        index_kind "idxType": value(usize) = (0),
        /// Like the tokens.
        rows "permuteTokensOut": output(HALVES_OR_I8),
        /// `[A]`: the scales in the new order, or zeros without any. Then it may be null.
        moved_scales "permutePerTokenScalesOut": output(FLOAT32) = null,
        /// `[A]`.
        index "permuteTokenIdxOut": output(INT32),
        /// `[E]`, of the dtype of `expertTokenNumPerRank`.
        counts "expertTokenNumOut": output(INDEX),
    }
    lower: re_routing,
    reference: reference::routing::re_routing,
    samples: reference::routing::re_routing_samples,
}

fn first_routing<'a>(args: &FirstRouting<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &FirstRouting { x, numbers, ids, active, rows, index, sorted_ids, .. } = args;
    check_choices(&x, &ids)?;
    let (tokens, k) = (ids.rows(), ids.width());
    expect::shape("numbers", &numbers, ids.shape())?;
    typed("rows", &rows, &[x.dtype()], &[active.min(tokens) * k, x.width()])?;
    expect::shape("index", &index, &[ids.len()])?;
    expect::shape("sorted_ids", &sorted_ids, &[ids.len()])?;

    let (numbers, listed_ids) = (flat(numbers, steps)?, flat(ids, steps)?);
    check_indices("numbers", numbers, ids.len(), steps)?;
    let places = Sort::unbounded(ids, i64::MIN, steps)?.places(steps)?;
    let own_rows = steps.scratch(I32, ids.shape())?;
    steps.serial(
        "find each token's rows",
        [own_rows, index, sorted_ids],
        |[own_rows, index, sorted_ids]| {
            let own_rows = own_rows.as_mut_slice::<i32>();
            own_rows.fill(-1);
            for (number, row) in elements(&numbers).zip(elements(&places)) {
                let (choice, token) = (number as u32 / tokens as u32, number as u32 % tokens as u32);
                let own = &mut own_rows[token as usize * k + choice as usize];
                ensure!(*own < 0, Index, "numbers", "a permutation", format!("{number} twice"));
                *own = row as i32;
            }
            let (index, sorted_ids) = (index.row::<i32>(0), sorted_ids.row::<i32>(0));
            for ((number, id), row) in elements(&numbers).zip(elements(&listed_ids)).zip(elements(&places)) {
                index.set(number as usize, row as i32);
                sorted_ids.set(row as usize, id as i32);
            }
            Ok(())
        },
    )?;
    // As if each row were an expert, so that a token is still read once for all its rows.
    Sort::new(own_rows, ids.len()).copy(x, rows, places, steps).map(drop)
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
    let ids = if ids.rank() == 1 { ids.with_axis(1)? } else { ids };
    Sort::unbounded(ids, 0, steps)?.copy(x, rows, slots, steps).map(drop)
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
    let &ReRouting { x, blocks, scales, rows, index, counts, .. } = args;
    let ([len, _], [_, experts]) =
        (expect::axes("x", &x, ["A", "H"])?, expect::axes("blocks", &blocks, ["ranks", "E"])?);
    let (cumulative, scatters) =
        (selector("count_kind", args.count_kind, 1)? == 0, selector("index_kind", args.index_kind, 1)? == 1);
    like("rows", &rows, &x)?;
    typed("counts", &counts, &[blocks.dtype()], &[experts])?;
    let scales = token_scales("scales", scales, len)?;
    expect::shape("index", &index, &[len])?;
    let moved_scales = match (scales, args.moved_scales) {
        (None, None) => steps.scratch(F32, &[len])?,
        (_, given) => needed("moved_scales", given, (F32, &[len]), "with perTokenScalesOptional", steps)?,
    };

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
    let ends = Sort::new(ids.with_axis(1)?, experts).copy(x, rows, slots, steps)?;
    write_counts(ends, cumulative, counts, steps)?;
    steps.rows("move the scales", [moved_scales, index], &|_, [moved, index]| {
        for (from, to) in (0..len).map(|from| (from, slots.integer(from) as usize)) {
            moved.set(to, scales.map_or(0.0, |scales| scales.float(from)));
            if scatters { index.set_integer(from, to as i64) } else { index.set_integer(to, from as i64) }
        }
    })
}
