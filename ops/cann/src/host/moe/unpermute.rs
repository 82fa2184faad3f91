use std::ops::Range;
use std::sync::Arc;

use moe::variants::{Addends, UnpermuteBackwardTiling, UnpermuteTiling, unpermute, unpermute_backward};
use opwright_core::DType::{Bf16, F32, I32};
use opwright_core::{FLOAT, Result, ensure, expect};

use super::index_in;
use crate::host::{INT32, absent, like, only, present, selector, typed, unsupported};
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
        MOE_FINALIZE_ROUTING_V2 = "aclnnMoeFinalizeRoutingV2" in "aclnn_moe_finalize_routing_v2.h";
    }
    parameters {
        /// `[R * K, H]`, or in modes 1 and 3 `[E, C, H]`.
        rows "expandedX": tensor(FLOAT),
        /// `[R * K]`. It has `row(t, j)` at `j * R + t` in modes 0 and 1, and at `t * K + j` in modes 2 and
        /// 3.
        slots "expandedRowIdx": tensor(INT32),
        /// Like `out`.
        x1 "x1Optional": tensor(FLOAT) = null,
        /// Like `out`. It needs `x1Optional`.
        x2 "x2Optional": tensor(FLOAT) = null,
        /// `[E, H]`, of the rows' dtype. It needs `expertIdxOptional`.
        bias "biasOptional": tensor(FLOAT) = null,
        /// `[R, K]`, of the rows' dtype, or f32 with bf16. Without them K is 1, and so is every weight.
        weights "scalesOptional": tensor(FLOAT) = null,
        /// `[R, K]`. An expert outside 0 to E - 1 adds no bias.
        ids "expertIdxOptional": tensor(INT32) = null,
        /// 0 to 3. Only 1 and 3 allow a row of -1. After `aclnnMoeInitRoutingV2`, it is that operator's mode
        /// plus 2.
        mode "dropPadMode": value(usize),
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
        /// Null.
        restore_shape "restoreShapeOptional": value(Arc<[i64]>) = null,
        /// `[R, H]`, of the rows' dtype.
        out "out": output(FLOAT),
    }
    lower: token_unpermute,
    reference: reference::routing::token_unpermute,
    samples: reference::routing::token_unpermute_samples,
}

entry_points! {
    /// The gradients of `aclnnMoeTokenUnpermuteWithEp`.
    ///
    /// A row gets the gradient of the last slot that names it, and is left alone if none does.
    struct UnpermuteGrad, UnpermuteGradValues;
    formula: "row = sortedIndices[t * K + j] - first row\npermutedTokensGrad[row] = probs[t, j] * grad[t]\n\
              probsGrad[t, j] = dot(grad[t], permutedTokens[row]), or 0 outside the range",
    versions {
        MOE_TOKEN_UNPERMUTE_WITH_EP_GRAD = "aclnnMoeTokenUnpermuteWithEpGrad"
            in "aclnn_moe_token_unpermute_with_ep_grad.h";
    }
    parameters {
        /// `[R, H]`.
        grad "unpermutedTokensGrad": tensor(FLOAT),
        /// `[R * K]`.
        slots "sortedIndices": tensor(INT32),
        /// Like their gradient. `probsOptional` needs them.
        rows "permutedTokensOptional": tensor(FLOAT) = null,
        /// `[R, K]`, of any floating type. Without them every weight is 1.
        weights "probsOptional": tensor(FLOAT) = null,
        /// False.
        padded "paddedMode": value(bool) = (false),
        /// Null.
        restore_shape "restoreShapeOptional": value(Arc<[i64]>) = null,
        /// The first row and the one after the last, by default all. A negative one counts from `R * K`.
        range "rangeOptional": value(Arc<[i64]>) = null,
        /// K, if there are no weights.
        k "topkNum": value(i64) = (1),
        /// `[rows in the range, H]`, of the gradient's dtype.
        grad_rows "permutedTokensGradOut": output(FLOAT),
        /// Like the weights. Without them it is null or empty.
        grad_weights "probsGradOut": output(FLOAT) = null,
    }
    lower: unpermute_grad,
    reference: reference::routing::unpermute_grad,
    samples: reference::routing::unpermute_grad_samples,
}

/// The `[R, K]` slots of the native operators, given the row of each token and choice, or -1.
fn native_slots<'a>(
    [tokens, k]: [usize; 2],
    steps: &mut Steps<'a>,
    row: &dyn Fn(usize, usize) -> Result<i64>,
) -> Result<Operand<'a>> {
    ensure!(i32::try_from(tokens * k).is_ok(), Shape, "slots", "fewer than 2^31 slots", tokens * k);
    let slots = steps.scratch(I32, &[tokens, k])?;
    steps.serial("renumber the rows", [slots], |[slots]| {
        slots
            .as_mut_slice::<i32>()
            .iter_mut()
            .enumerate()
            .try_for_each(|(slot, to)| row(slot / k, slot % k).map(|row| *to = row as i32))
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
    weights.iter().try_for_each(|weights| {
        typed("weights", weights, &[dtype, F32][..1 + usize::from(dtype == Bf16)], &choices)
    })?;
    ids.iter().try_for_each(|ids| expect::shape("ids", ids, &choices))?;
    x1.iter().try_for_each(|x1| like("x1", x1, &out))?;
    x2.iter().try_for_each(|x2| present("x1", x1, "with x2Optional").and_then(|_| like("x2", x2, &out)))?;
    bias.iter().try_for_each(|bias| typed("bias", bias, &[dtype], &[bias.rows(), hidden]))?;
    let bias =
        bias.map(|bias| present("ids", ids, "with biasOptional").map(|ids| [bias, ids])).transpose()?;

    let known = -i64::from(drops)..rows.rows() as i64;
    let place = |token, choice| if by_token { token * k + choice } else { choice * tokens + token };
    let slots = native_slots(choices, steps, &|token, choice| {
        index_in("slots", &slots, place(token, choice), known.clone())
    })?;
    add_rows([rows, slots, out], weights, [x1, x2], bias, steps)
}

fn bounds(range: &[i64]) -> Result<[i64; 2]> {
    ensure!(range.len() == 2, Value, "range", "two numbers", format!("{range:?}"));
    Ok([range[0], range[1]])
}

/// `[R, K]`: the shape of the weights, or else of `slots` in rows of `k`.
fn choices(slots: &Operand, weights: Option<Operand>, k: i64) -> Result<[usize; 2]> {
    let [len] = expect::axes("slots", slots, ["R * K"])?;
    let Some(weights) = weights else {
        ensure!(k > 0 && len.is_multiple_of(k as usize), Value, "k", format!("a divisor of {len} slots"), k);
        return Ok([len / k as usize, k as usize]);
    };
    expect::shape("slots", slots, &[weights.len()])?;
    expect::axes("weights", &weights, ["R", "K"])
}

/// A slot's row among those in `range`, or -1.
fn row_within(range: &Range<i64>, slots: &Operand, slot: usize) -> i64 {
    Some(slots.integer(slot)).filter(|row| range.contains(row)).map_or(-1, |row| row - range.start)
}

fn token_unpermute<'a>(args: &Unpermute<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &Unpermute { rows, slots, weights, out, .. } = args;
    only("padded", args.padded, false)?;
    absent("restore_shape", &args.restore_shape, "")?;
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

    let slots = native_slots(choices, steps, &|token, choice| {
        let counts = weights.is_none_or(|weights| weights.row(token).get(choice) != 0.0);
        Ok(if counts { row_within(&range, &slots, token * k + choice) } else { -1 })
    })?;
    add_rows([rows, slots, out], weights, [None; 2], None, steps)
}

fn unpermute_grad<'a>(args: &UnpermuteGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &UnpermuteGrad { grad, slots, weights, grad_rows, .. } = args;
    only("padded", args.padded, false)?;
    absent("restore_shape", &args.restore_shape, "")?;
    let (choices @ [tokens, k], all) = (choices(&slots, weights, args.k)?, slots.len() as i64);
    expect::shape("grad", &grad, &[tokens, expect::width("grad", &grad)?])?;
    let given = args.range.as_deref().map_or(Ok([0, all]), bounds)?;
    let [first, end] = given.map(|bound| if bound < 0 { bound + all } else { bound }.clamp(0, all));
    ensure!(first <= end, Value, "range", "a first row that is not after the end", format!("{given:?}"));
    typed("grad_rows", &grad_rows, &[grad.dtype()], &[(end - first) as usize, grad.width()])?;
    let (mut rows, mut grad_weights) = (steps.scratch(grad.dtype(), &[grad_rows.rows(), 0])?, None);
    if let Some(weights) = &weights {
        rows = present("rows", args.rows, "with probsOptional")?;
        like("rows", &rows, &grad_rows)?;
        like(
            "grad_weights",
            grad_weights.insert(present("grad_weights", args.grad_weights, "with probsOptional")?),
            weights,
        )?;
    } else {
        absent("grad_weights", &args.grad_weights, " without probsOptional")?;
    }

    let slots = native_slots(choices, steps, &|token, choice| {
        Ok(row_within(&(first..end), &slots, token * k + choice))
    })?;
    let (weights, products) =
        (weights.map(|weights| steps.in_dtype(weights, F32)).transpose()?, steps.scratch(F32, &choices)?);
    let tile = |hardware: &_| UnpermuteBackwardTiling::new(&grad_rows, &slots, true, hardware);
    steps.kernel([grad_rows, products], tile, |tiling, outputs, context, workspace| {
        let call = moe::unpermute_backward(grad.view(), rows.view(), slots.view());
        unpermute_backward(
            &weights.iter().fold(call, |call, weights| call.weights(weights.view())),
            outputs,
            tiling,
            context,
            workspace,
        )
    })?;
    grad_weights.map_or(Ok(()), |to| steps.convert(products, to))
}
