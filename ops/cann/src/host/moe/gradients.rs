use std::sync::Arc;

use moe::variants::{UnpermuteBackwardTiling, unpermute_backward_listed};
use opwright_core::DType::F32;
use opwright_core::{FLOAT, Result, ensure, expect};

use super::unpermute::{add_rows, bounds, choices, native_slots, row_within};
use crate::host::{INT32, like, only, present, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// The gradient of `aclnnMoeTokenPermute`.
    ///
    /// The sum is kept in f32 and rounded once. A slot whose row was not kept adds nothing.
    struct PermuteGrad, PermuteGradValues;
    formula: "out[t] = sum(permutedOutputGrad[sortedIndices[t * K + j]] for j in range(K))",
    versions {
        MOE_TOKEN_PERMUTE_GRAD = "aclnnMoeTokenPermuteGrad" in "aclnn_moe_token_permute_grad.h";
    }
    parameters {
        /// `[rows kept, H]`.
        grad "permutedOutputGrad": tensor(FLOAT),
        /// `[R * K]`.
        slots "sortedIndices": tensor(INT32),
        /// K.
        k "numTopk": value(i64),
        /// False.
        padded "paddedMode": value(bool) = (false),
        /// `[R, H]`, of the gradient's dtype.
        out "out": output(FLOAT),
    }
    lower: permute_grad,
    reference: reference::routing::permute_grad,
    samples: reference::routing::permute_grad_samples,
}

entry_points! {
    /// The gradients of adding up each token's rows, weighted.
    ///
    /// A row gets the gradient of the last slot that names it, and is left alone if none does.
    struct UnpermuteGrad, UnpermuteGradValues;
    formula: "row = sortedIndices[t * K + j] - first row\npermutedTokensGrad[row] = probs[t, j] * grad[t]\n\
              probsGrad[t, j] = dot(grad[t], permutedTokens[row]), or 0 if there is no such row",
    versions {
        ///
        /// It follows `aclnnMoeTokenUnpermute`, so the first row is 0, and without weights K is 1.
        MOE_TOKEN_UNPERMUTE_GRAD = "aclnnMoeTokenUnpermuteGrad" in "aclnn_moe_token_unpermute_grad.h",
            Version::taking("rows grad slots weights padded restore_shape grad_rows grad_weights")
                .requiring("rows")
                .renaming(&[("rows", "permutedTokens")]);
        ///
        /// It follows `aclnnMoeTokenUnpermuteWithEp`.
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
        /// Ignored, as it serves only `paddedMode`.
        restore_shape "restoreShapeOptional": value(Arc<[i64]>) = null => Ignored,
        /// The first row and the one after the last, by default all that have a gradient. A negative one counts from `R * K`.
        range "rangeOptional": value(Arc<[i64]>) = null,
        /// K, if there are no weights.
        k "topkNum": value(i64) = (1),
        /// `[rows, H]`, of the gradient's dtype.
        grad_rows "permutedTokensGradOut": output(FLOAT),
        /// Like the weights. Without them it is left alone.
        grad_weights "probsGradOut": output(FLOAT) = null,
    }
    lower: unpermute_grad,
    reference: reference::routing::unpermute_grad,
    samples: reference::routing::unpermute_grad_samples,
}

/// The arguments of the native `unpermute_backward`.
pub(super) struct Backward<'a> {
    pub(super) grad: Operand<'a>,
    /// Those of the forward pass, if the gradient of the weights is wanted.
    pub(super) rows: Option<Operand<'a>>,
    pub(super) slots: Operand<'a>,
    /// Of any floating type.
    pub(super) weights: Option<Operand<'a>>,
    /// The token of each row of the slots, if that is not its number.
    pub(super) tokens: Option<Operand<'a>>,
    /// Whether a row gets only the gradient of its last slot, and is left alone without one.
    pub(super) assigns: bool,
}

impl<'a> Backward<'a> {
    /// Returns the gradient of the weights, as `f32`.
    pub(super) fn lower(self, grad_rows: Operand<'a>, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let Self { grad, slots, tokens, assigns, .. } = self;
        let rows = self.rows.map_or_else(|| steps.scratch(grad.dtype(), &[grad_rows.rows(), 0]), Ok)?;
        let weights = self.weights.map(|weights| steps.in_dtype(weights, F32)).transpose()?;
        let grad_weights = steps.scratch(F32, slots.shape())?;
        let tile = |hardware: &_| UnpermuteBackwardTiling::new(&grad_rows, &slots, assigns, hardware);
        steps.kernel([grad_rows, grad_weights], tile, |tiling, outputs, context, workspace| {
            let mut call = moe::unpermute_backward(grad.view(), rows.view(), slots.view());
            if let Some(weights) = &weights {
                call = call.weights(weights.view());
            }
            unpermute_backward_listed(
                &call,
                tokens.map(|tokens| *tokens.view()),
                outputs,
                tiling,
                context,
                workspace,
            )
        })?;
        Ok(grad_weights)
    }
}

fn permute_grad<'a>(args: &PermuteGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &PermuteGrad { grad, slots, out, .. } = args;
    only("padded", args.padded, false)?;
    let [kept, hidden] = expect::axes("grad", &grad, ["rows kept", "H"])?;
    let choices @ [tokens, k] = choices(&slots, None, args.k)?;
    typed("out", &out, &[grad.dtype()], &[tokens, hidden])?;
    let slots = native_slots(choices, steps, |token, choice| {
        Ok(row_within(0..kept as i64, &slots, token * k + choice))
    })?;
    add_rows([grad, slots, out], None, [None; 2], None, steps)
}

fn unpermute_grad<'a>(args: &UnpermuteGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &UnpermuteGrad { grad, slots, weights, grad_rows, .. } = args;
    only("padded", args.padded, false)?;
    let choices @ [tokens, k] = choices(&slots, weights, args.k)?;
    expect::shape("grad", &grad, &[tokens, expect::width("grad", &grad)?])?;
    let mut range = 0..grad_rows.rows() as i64;
    if let Some(given) = &args.range {
        let all = slots.len() as i64;
        let [first, end] =
            bounds(given)?.map(|bound| if bound < 0 { bound + all } else { bound }.clamp(0, all));
        ensure!(first <= end, Value, "range", "a first row that is not after the end", format!("{given:?}"));
        range = first..end;
    }
    typed("grad_rows", &grad_rows, &[grad.dtype()], &[(range.end - range.start) as usize, grad.width()])?;
    let rows = weights.map(|_| present("rows", args.rows, "with probsOptional")).transpose()?;
    rows.iter().try_for_each(|rows| like("rows", rows, &grad_rows))?;

    let slots = native_slots(choices, steps, |token, choice| {
        Ok(row_within(range.clone(), &slots, token * k + choice))
    })?;
    let products =
        Backward { grad, rows, slots, weights, tokens: None, assigns: true }.lower(grad_rows, steps)?;
    let Some(weights) = weights else { return Ok(()) };
    let grad_weights = present("grad_weights", args.grad_weights, "with probsOptional")?;
    like("grad_weights", &grad_weights, &weights)?;
    steps.convert(products, grad_weights)
}
