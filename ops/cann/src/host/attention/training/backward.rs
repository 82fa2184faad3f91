//! The backward pass.

use std::sync::Arc;

use attention::variants::Call;
use opwright_core::DType::F32;
use opwright_core::{FLOAT, Result};

use super::problem::{Problem, Query};
use super::{BITS, MASK, StatisticsLayout, TrainingLayout, training};
use crate::host::attention::{clear_unless_covered, extents};
use crate::host::{ANY, FLOAT32, like};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

entry_points! {
    /// The backward pass of `aclnnFlashAttentionScore`, whose page has the sparse modes and the forms of the pse.
    ///
    /// The probabilities and their gradients may be rounded to the query's dtype.
    struct Backward, BackwardValues;
    formula: "P = exp((query @ key^T + pse) * scaleValue - softmaxMax) / softmaxSum\n\
              Z = dropMask / keepProb\n\
              dv = (P * Z)^T @ dy\n\
              dS = P * (Z * (dy @ value^T) - rowsum(dy * out)) * scaleValue\n\
              dq = dS @ key\n\
              dk = dS^T @ query",
    versions {
        FLASH_ATTENTION_SCORE_GRAD = "aclnnFlashAttentionScoreGrad" in "aclnn_flash_attention_score_grad.h",
            Version::without("q_ends kv_ends q_start kv_start pse_type statistics_layout");
        FLASH_ATTENTION_SCORE_GRAD_V2 = "aclnnFlashAttentionScoreGradV2"
            in "aclnn_flash_attention_score_grad.h",
            Version::without("q_ends kv_ends statistics_layout");
        ///
        /// The sequences lie end to end.
        FLASH_ATTENTION_UNPADDING_SCORE_GRAD = "aclnnFlashAttentionUnpaddingScoreGrad"
            in "aclnn_flash_attention_score_grad.h",
            Version::without("q_start kv_start pse_type statistics_layout").requiring("q_ends kv_ends");
        ///
        /// The sequences lie end to end.
        FLASH_ATTENTION_UNPADDING_SCORE_GRAD_V4 = "aclnnFlashAttentionUnpaddingScoreGradV4"
            in "aclnn_flash_attention_score_grad.h",
            Version::without("q_start kv_start pse_type").requiring("q_ends kv_ends");
    }
    parameters {
        /// As in the forward call.
        q "query": tensor(FLOAT),
        /// As in the forward call.
        k "keyIn": tensor(FLOAT),
        /// As in the forward call.
        v "value": tensor(FLOAT),
        /// The gradient of the result.
        dy "dy": tensor(FLOAT),
        /// The forward call's `realShiftOptional`.
        pse "pseShiftOptional": tensor(FLOAT) = null,
        /// As in the forward call.
        drop_mask "dropMaskOptional": tensor(BITS) = null,
        /// Null or empty.
        padding_mask "paddingMaskOptional": tensor(ANY) = null => Reserved,
        /// As in the forward call.
        mask "attenMaskOptional": tensor(MASK) = null,
        /// The forward call's `softmaxMaxOut`.
        max "softmaxMaxOptional": tensor(FLOAT32),
        /// The forward call's `softmaxSumOut`.
        sum "softmaxSumOptional": tensor(FLOAT32),
        /// Null or empty.
        softmax "softmaxInOptional": tensor(ANY) = null => Reserved,
        /// The forward call's result.
        out "attentionInOptional": tensor(FLOAT),
        /// As in the forward call.
        prefix "prefixOptional": value(Arc<[i64]>) = null,
        /// Where each sequence's queries end.
        q_ends "actualSeqQLenOptional": value(Arc<[i64]>) = null,
        /// Where each sequence's keys end.
        kv_ends "actualSeqKvLenOptional": value(Arc<[i64]>) = null,
        /// As in the forward call.
        q_start "qStartIdxOptional": value(Arc<[i64]>) = null,
        /// As in the forward call.
        kv_start "kvStartIdxOptional": value(Arc<[i64]>) = null,
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        keep "keepProb": value(f64) = (1.0),
        /// As in the forward call.
        pre "preTokens": value(i64) = (i32::MAX.into()),
        /// As in the forward call.
        next "nextTokens": value(i64) = (i32::MAX.into()),
        /// N.
        heads "headNum": value(usize),
        /// `TND` exactly for the versions that take the sequences' lengths. H is `N * D`.
        layout "inputLayout" mut: value(TrainingLayout),
        /// It changes nothing.
        precision "innerPrecise": value(usize) = (0) => Ignored,
        /// As in the forward call.
        mode "sparseMode": value(usize) = (0),
        /// As in the forward call.
        pse_type "pseType": value(usize) = (1),
        /// Like the query.
        dq "dqOut": output(FLOAT),
        /// Like the keys.
        dk "dkOut": output(FLOAT),
        /// Like the values.
        dv "dvOut": output(FLOAT),
        /// Like the pse. For ALiBi, as slopes or as its last rows, it gets NaN: that is a constant.
        dpse "dpseOut": output(FLOAT) = null,
        /// The forward call's `softmaxOutLayout`.
        statistics_layout "softmaxInLayout" mut: value(StatisticsLayout) = (StatisticsLayout::Blocks),
    }
    lower: backward,
    reference: reference::training::backward,
    samples: reference::training::backward_samples,
}

fn backward<'a>(args: &Backward<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let problem = Problem::new(&training!(args), steps)?;
    let dy = problem.like_result("dy", args.dy)?;
    let out = problem.like_result("out", args.out)?;
    problem.check_statistics("max", &args.max)?;
    problem.check_statistics("sum", &args.sum)?;
    let dq = problem.like("dq", args.dq, &problem.q)?;
    let dk = problem.like("dk", args.dk, &problem.k)?;
    let dv = problem.like("dv", args.dv, &problem.v)?;
    let dpse = args.dpse.filter(|dpse| !dpse.is_empty() && args.pse.is_some());
    dpse.zip(args.pse).iter().try_for_each(|(dpse, pse)| like("dpse", dpse, pse))?;
    let learnt =
        problem.calls().find_map(|call| call.batch.added).filter(|_| dpse.is_some() && !problem.has_alibi);
    let grad_scores = steps.scratch(F32, learnt.as_ref().map_or(&[0], |(bias, _)| bias.shape()))?;
    steps.rows("clear the scores' gradient", [grad_scores], &|_, [row]| row.clear())?;

    let lse = steps.scratch(F32, &problem.q.shape()[..3])?;
    steps.serial("join the statistics", [lse], |[lse]| {
        let lse = lse.as_mut_slice::<f32>();
        problem.for_each_query(|Query { row, stored, .. }| {
            let [max, sum] = [args.max, args.sum].map(|tensor| tensor.row(stored).get(0));
            lse[row] = if max == f32::MIN { f32::NEG_INFINITY } else { max + sum.ln() };
        });
        Ok(())
    })?;
    clear_unless_covered(dq, problem.queries(), steps)?;
    clear_unless_covered(dk, problem.keys(), steps)?;
    clear_unless_covered(dv, problem.keys(), steps)?;
    problem
        .calls()
        .try_for_each(|call| differentiate(call, [dy, out, lse], [dq, dk, dv, grad_scores], steps))?;
    match (dpse, learnt) {
        (Some(dpse), Some((_, factor))) => sum_over_repeats(grad_scores, factor, dpse, steps),
        (Some(dpse), None) => {
            // Zeros would pass for a gradient, which they are only if there are no scores.
            let filling = if problem.has_alibi { f32::NAN } else { 0.0 };
            steps.rows("fill the pse's gradient", [dpse], &|_, [row]| {
                row.compute([Numbers::all(filling)], |[value]| value)
            })
        }
        (None, _) => Ok(()),
    }
}

/// Writes `factor` times the sum of `grad` over the sequences and heads that share each row of the pse.
fn sum_over_repeats<'a>(
    grad: Operand<'a>,
    factor: f32,
    dpse: Operand<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let [batch, heads, rows, _] = extents(&grad);
    let [own_batch, own_heads, _, _] = extents(&dpse);
    let sums = steps.scratch(F32, dpse.shape())?;
    steps.rows("sum the pse's gradient", [sums, dpse], &|row, [sums, to]| {
        let sharing =
            |own: usize, all: usize, index: usize| if own == all { index..index + 1 } else { 0..all };
        sums.clear();
        for entry in sharing(own_batch, batch, row / rows / own_heads) {
            for head in sharing(own_heads, heads, row / rows % own_heads) {
                let terms = grad.row((entry * heads + head) * rows + row % rows);
                sums.compute([sums.numbers(), terms], |[sum, term]| sum + term);
            }
        }
        to.compute([sums.numbers()], |[sum]| sum * factor);
    })
}

/// The native backward pass.
fn differentiate<'a>(
    call: &Call<Operand<'a>>,
    upstream: [Operand<'a>; 3],
    gradients: [Operand<'a>; 4],
    steps: &mut Steps<'a>,
) -> Result<()> {
    if gradients[..3].iter().all(|gradient| gradient.is_empty()) {
        return Ok(());
    }
    steps.kernel(
        gradients,
        |hardware| call.map(|tensor| *tensor).tile_backward(upstream.map(|tensor| *tensor), hardware),
        |tiling, gradients, context, workspace| {
            let upstream = upstream.map(|tensor| *tensor.view());
            call.map(|tensor| *tensor.view()).differentiate(upstream, gradients, tiling, context, workspace)
        },
    )
}
