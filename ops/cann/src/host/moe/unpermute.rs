use std::ops::Range;
use std::sync::Arc;

use moe::variants::{Addends, UnpermuteTiling, unpermute};
use opwright_core::DType::{F32, I32};
use opwright_core::{FLOAT, Result, ensure, expect};

use super::index_in;
use crate::host::{INT32, like, only, present, selector, typed, unsupported};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Adds up each token's rows, with a bias for each expert, weights and residuals.
    ///
    /// The sum is kept in f32 and rounded once. A row of -1 removes its whole term.
    struct Finalize, FinalizeValues;
    formula: "out[t] = x1[t] + x2[t] \
              + sum(scales[t, j] * (expandedX[row(t, j)] + bias[expertIdx[t, j]]) for j in range(K))",
    versions {
        ///
        /// It follows `aclnnMoeInitRouting`, and has only mode 0.
        MOE_FINALIZE_ROUTING = "aclnnMoeFinalizeRouting" in "aclnn_moe_finalize_routing.h",
            Version::taking("rows x1 x2 bias weights slots ids out").requiring("x1").renaming(&[("x1", "x1")]);
        MOE_FINALIZE_ROUTING_V2 = "aclnnMoeFinalizeRoutingV2" in "aclnn_moe_finalize_routing_v2.h",
            Version::ALL.requiring("mode");
    }
    parameters {
        /// `[R * K, H]`, or in modes 1 and 3 `[E, C, H]`.
        rows "expandedX": tensor(FLOAT),
        /// `[R * K]`. It has `row(t, j)` at `j * R + t` in modes 0 and 1, and at `t * K + j` in modes 2 and
        /// 3.
        slots "expandedRowIdx": tensor(INT32),
        /// Like `out`.
        x1 "x1Optional": tensor(FLOAT) = null,
        /// Like `out`. It needs x1.
        x2 "x2Optional": tensor(FLOAT) = null,
        /// `[E, H]`, of the rows' dtype. It needs `expertIdxOptional`.
        bias "biasOptional": tensor(FLOAT) = null,
        /// `[R, K]`, of any floating type. Without them K is 1, and so is every weight.
        weights "scalesOptional": tensor(FLOAT) = null,
        /// `[R, K]`. An expert outside 0 to E - 1 adds no bias.
        ids "expertIdxOptional": tensor(INT32) = null,
        /// 0 to 3. After `aclnnMoeInitRoutingV2` or V3, it is that operator's mode plus 2.
        mode "dropPadMode": value(usize) = (0),
        /// `[R, H]`, of the rows' dtype.
        out "out": output(FLOAT),
    }
    lower: finalize,
    reference: reference::routing::finalize,
    samples: reference::routing::finalize_samples,
}

entry_points! {
    /// Adds up each token's rows, weighted.
    ///
    /// The sum is kept in f32 and rounded once. A term whose row is not there, or whose weight is 0, is
    /// skipped.
    struct Unpermute, UnpermuteValues;
    formula: "out[t] = sum(probs[t, j] * permutedTokens[sortedIndices[t * K + j] - first row] for j in range(K))",
    versions {
        MOE_TOKEN_UNPERMUTE = "aclnnMoeTokenUnpermute" in "aclnn_moe_token_unpermute.h",
            Version::without("k range").unconst("out");
        ///
        /// It has only a range of the sorted rows, as one rank does.
        MOE_TOKEN_UNPERMUTE_WITH_EP = "aclnnMoeTokenUnpermuteWithEp" in "aclnn_moe_token_unpermute_with_ep.h";
    }
    parameters {
        /// `[rows, H]`.
        rows "permutedTokens": tensor(FLOAT),
        /// `[R * K]`.
        slots "sortedIndices": tensor(INT32),
        /// `[R, K]`, of any floating type. Without them every weight is 1, and K is 1 unless there is a
        /// range.
        weights "probsOptional": tensor(FLOAT) = null,
        /// K, if there is a range.
        k "numTopk": value(i64) = (1),
        /// The first of the sorted rows that `permutedTokens` holds, and the one after its last.
        range "rangeOptional": value(Arc<[i64]>) = null,
        /// False.
        padded "paddedMode": value(bool) = (false),
        /// Ignored, as it serves only `paddedMode`.
        restore_shape "restoreShapeOptional": value(Arc<[i64]>) = null => Ignored,
        /// `[R, H]`, of the rows' dtype.
        out "out": output(FLOAT),
    }
    lower: token_unpermute,
    reference: reference::routing::token_unpermute,
    samples: reference::routing::token_unpermute_samples,
}

/// The `[R, K]` slots of the native operators, given the row of each token and choice, or -1.
pub(super) fn native_slots<'a>(
    [tokens, k]: [usize; 2],
    steps: &mut Steps<'a>,
    row: impl Fn(usize, usize) -> Result<i64>,
) -> Result<Operand<'a>> {
    ensure!(i32::try_from(tokens * k).is_ok(), Shape, "slots", "fewer than 2^31 slots", tokens * k);
    let slots = steps.scratch(I32, &[tokens, k])?;
    steps.serial("renumber the rows", [slots], |[slots]| {
        for (token, own) in slots.as_mut_slice::<i32>().chunks_mut(k.max(1)).enumerate() {
            for (choice, slot) in own.iter_mut().enumerate() {
                *slot = row(token, choice)? as i32;
            }
        }
        Ok(())
    })?;
    Ok(slots)
}

/// The native `unpermute` of `[rows, slots]`, with weights of any floating type.
pub(crate) fn add_rows<'a>(
    [rows, slots, out]: [Operand<'a>; 3],
    weights: Option<Operand<'a>>,
    residuals: [Option<Operand>; 2],
    bias: Option<[Operand; 2]>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let weights = weights.map(|weights| steps.in_dtype(weights, F32)).transpose()?;
    steps.kernel(
        [out],
        |hardware| Ok(UnpermuteTiling::new(&slots, &out, hardware)),
        |tiling, [out], context, _| {
            let view = |operand: Operand<'a>| *operand.view();
            let call = weights
                .into_iter()
                .fold(moe::unpermute(view(rows), view(slots)), |call, weights| call.weights(view(weights)));
            let residuals =
                residuals.each_ref().map(|residual| residual.as_ref().map(|residual| *residual.view()));
            unpermute(
                &call,
                &Addends { residuals, bias: bias.map(|pair| pair.map(|tensor| *tensor.view())) },
                out,
                tiling,
                context,
            )
        },
    )
}

fn finalize<'a>(
    &Finalize { rows, slots, x1, x2, bias, weights, ids, mode, out, .. }: &Finalize<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let (drops, by_token) = (selector("mode", mode, 3)? % 2 == 1, mode >= 2);
    let [len] = expect::axes("slots", &slots, ["R * K"])?;
    let choices @ [tokens, k] =
        weights.map_or(Ok([len, 1]), |weights| expect::axes("weights", &weights, ["R", "K"]))?;
    expect::shape("slots", &slots, &[tokens * k])?;
    if drops {
        expect::axes("rows", &rows, ["E", "C", "H"])?;
    } else {
        expect::axes("rows", &rows, ["R * K", "H"])?;
    }
    let (dtype, hidden) = (rows.dtype(), rows.width());
    typed("out", &out, &[dtype], &[tokens, hidden])?;
    ids.iter().try_for_each(|ids| expect::shape("ids", ids, &choices))?;
    x1.iter().try_for_each(|x1| like("x1", x1, &out))?;
    x2.iter().try_for_each(|x2| present("x1", x1, "with x2Optional").and_then(|_| like("x2", x2, &out)))?;
    bias.iter().try_for_each(|bias| typed("bias", bias, &[dtype], &[bias.rows(), hidden]))?;
    let bias =
        bias.map(|bias| present("ids", ids, "with biasOptional").map(|ids| [bias, ids])).transpose()?;

    // V3 gives -1 to the slots of other ranks' experts, in any mode.
    let known = -1..rows.rows() as i64;
    let place = |token, choice| if by_token { token * k + choice } else { choice * tokens + token };
    let slots = native_slots(choices, steps, |token, choice| {
        index_in("slots", &slots, place(token, choice), known.clone())
    })?;
    add_rows([rows, slots, out], weights, [x1, x2], bias, steps)
}

pub(super) fn bounds(range: &[i64]) -> Result<[i64; 2]> {
    ensure!(range.len() == 2, Value, "range", "two numbers", format!("{range:?}"));
    Ok([range[0], range[1]])
}

/// `[R, K]`: the shape of the weights, or else of `slots` in rows of `k`.
pub(super) fn choices(slots: &Operand, weights: Option<Operand>, k: i64) -> Result<[usize; 2]> {
    let [len] = expect::axes("slots", slots, ["R * K"])?;
    let Some(weights) = weights else {
        ensure!(k > 0 && len.is_multiple_of(k as usize), Value, "k", format!("a divisor of {len} slots"), k);
        return Ok([len / k as usize, k as usize]);
    };
    expect::shape("slots", slots, &[weights.len()])?;
    expect::axes("weights", &weights, ["R", "K"])
}

/// A slot's row among those in `range`, or -1.
pub(super) fn row_within(range: Range<i64>, slots: &Operand, slot: usize) -> i64 {
    let row = slots.view().get::<i32>(0, slot).into();
    if range.contains(&row) { row - range.start } else { -1 }
}

fn token_unpermute<'a>(args: &Unpermute<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &Unpermute { rows, slots, weights, out, .. } = args;
    only("padded", args.padded, false)?;
    let [len, hidden] = expect::axes("rows", &rows, ["rows", "H"])?;
    let choices @ [tokens, k] = choices(&slots, weights, if args.range.is_some() { args.k } else { 1 })?;
    let mut range = 0..len as i64;
    if let Some(given) = &args.range {
        let [first, end] = bounds(given)?;
        if first < 0 || end < first {
            return Err(unsupported("range", "0 <= first <= end", format!("{given:?}")));
        }
        ensure!(args.k == k as i64, Value, "k", format!("{k}, as the weights have"), args.k);
        expect::shape("rows", &rows, &[(end - first) as usize, hidden])?;
        range = first..end;
    }
    typed("out", &out, &[rows.dtype()], &[tokens, hidden])?;

    let slots = native_slots(choices, steps, |token, choice| {
        let counts = weights.is_none_or(|weights| weights.row(token).get(choice) != 0.0);
        Ok(if counts { row_within(range.clone(), &slots, token * k + choice) } else { -1 })
    })?;
    add_rows([rows, slots, out], weights, [None; 2], None, steps)
}
