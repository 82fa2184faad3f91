//! The forward pass.

use std::sync::Arc;

use opwright_core::{FLOAT, Result};

use super::problem::{COPIES, Problem, Query};
use super::{BITS, MASK, StatisticsLayout, TrainingLayout, training};
use crate::host::attention::{attend, clear_unless_covered, statistics};
use crate::host::{ANY, FLOAT32};
use crate::lowering::Steps;
use crate::reference;

entry_points! {
    /// Attention for training, which keeps the statistics of its softmax for the backward pass.
    ///
    /// Nothing scales the scores but `scaleValue`. The probabilities may be rounded to the query's dtype. A
    /// query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics. With
    /// `d = Skv - Sq`, query i sees key j if there is no mask, and otherwise:
    ///
    /// | `sparseMode` | If | The mask is |
    /// |---|---|---|
    /// | 0 | the mask is 0, and `i - preTokens <= j <= i + nextTokens` | full |
    /// | 1 | the mask is 0 | full |
    /// | 2 | `j <= i` | `[2048, 2048]`, or empty; not read |
    /// | 3 | `j <= i + d` | as for 2 |
    /// | 4 | `i + d - preTokens <= j <= i + d + nextTokens` | as for 2 |
    /// | 5 | the mask is 0, and `j <= i + d` or `j < prefix[b]` | full |
    /// | 6 | `j <= i + d` or `j < prefix[b]` | `[3072, 2048]`, or empty; not read |
    /// | 7 | as for 4 in the last sequence that has queries, and as for 3 in the others | as for 2 |
    /// | 8 | as for 4 in the first sequence that has queries, and as for 2 in the others | as for 2 |
    ///
    /// The pse has one of three forms:
    ///
    /// | Form | Shape | `pse[i, j]` is |
    /// |---|---|---|
    /// | Full | `[B or 1, N, Sq or 1, Skv]` | that element |
    /// | ALiBi's last rows | `[B or 1, N, 1024, S]` | `j - i + S - 1` of the last row |
    /// | Slopes of f32 | `[N]` or `[B, N]` | `-slope * abs(i + qStartIdx - j - kvStartIdx)` |
    ///
    /// The second needs a causal rule and an Sq of Skv. Packed sequences take no other, with an S of at least the
    /// longest length, and S rows if that is fewer. Slopes go with `pseType` 2, or with 3, which takes the square
    /// root of the distance.
    struct Forward, ForwardValues;
    formula: "P = softmax((query @ key^T + pse) * scaleValue)\n\
              out = (P * dropMask / keepProb) @ value",
    versions {
        FLASH_ATTENTION_SCORE = "aclnnFlashAttentionScore" in "aclnn_flash_attention_score.h",
            Version::without("q_ends kv_ends q_start kv_start pse_type statistics_layout");
        FLASH_ATTENTION_SCORE_V2 = "aclnnFlashAttentionScoreV2" in "aclnn_flash_attention_score.h",
            Version::without("q_ends kv_ends statistics_layout");
        ///
        /// The sequences lie end to end. One that has no keys gets zeros as its statistics.
        FLASH_ATTENTION_VAR_LEN_SCORE = "aclnnFlashAttentionVarLenScore" in "aclnn_flash_attention_score.h",
            Version::without("q_start kv_start pse_type statistics_layout").requiring("q_ends kv_ends");
        ///
        /// The sequences lie end to end. One that has no keys gets zeros as its statistics.
        FLASH_ATTENTION_VAR_LEN_SCORE_V4 = "aclnnFlashAttentionVarLenScoreV4"
            in "aclnn_flash_attention_score.h",
            Version::without("q_start kv_start pse_type").requiring("q_ends kv_ends");
    }
    parameters {
        /// As the layout says.
        q "query": tensor(FLOAT),
        /// Of the query's dtype, with a number of heads that divides N.
        k "key": tensor(FLOAT),
        /// Like the keys, with Dv for D.
        v "value": tensor(FLOAT),
        /// The pse. Unless it is slopes, it has the query's dtype.
        pse "realShiftOptional": tensor(FLOAT) = null,
        /// A bit for each sequence, head, query and key, from the lowest of each byte. 1 keeps the
        /// probability.
        drop_mask "dropMaskOptional": tensor(BITS) = null,
        /// Null or empty.
        padding_mask "paddingMaskOptional": tensor(ANY) = null => Reserved,
        /// Not 0 where a key is hidden. A full one is `[Sq, Skv]` or `[B or 1, N or 1, Sq, Skv]`, and for
        /// packed sequences `[longest Sq, longest Skv]`. If that is empty, there is no mask.
        mask "attenMaskOptional": tensor(MASK) = null,
        /// `[B]`. Only sparse modes 5 and 6 with a mask read it.
        prefix "prefixOptional": value(Arc<[i64]>) = null,
        /// Where each sequence's queries end. Zeros at the end of both lists are sequences that take no part.
        q_ends "actualSeqQLenOptional": value(Arc<[i64]>) = null,
        /// Where each sequence's keys end.
        kv_ends "actualSeqKvLenOptional": value(Arc<[i64]>) = null,
        /// One number, by default 0: the position of the first query. Only slopes read it.
        q_start "qStartIdxOptional": value(Arc<[i64]>) = null,
        /// Likewise for the first key.
        kv_start "kvStartIdxOptional": value(Arc<[i64]>) = null,
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        keep "keepProb": value(f64) = (1.0),
        /// For sparse modes 0, 4, 7 and 8.
        pre "preTokens": value(i64) = (i32::MAX.into()),
        /// For sparse modes 0, 4, 7 and 8.
        next "nextTokens": value(i64) = (i32::MAX.into()),
        /// N.
        heads "headNum": value(usize),
        /// `TND` exactly for the versions that take the sequences' lengths. H is `N * D`.
        layout "inputLayout" mut: value(TrainingLayout),
        /// It changes nothing.
        precision "innerPrecise": value(usize) = (0) => Ignored,
        /// 0 to 6; for packed sequences, 0 to 4 or 6 to 8.
        mode "sparseMode": value(usize) = (0),
        /// The pse is added before the scores are scaled (1), or after (0, and for slopes 2 and 3).
        pse_type "pseType": value(usize) = (1),
        /// `same_as_input` stores the statistics in the order of their shape.
        statistics_layout "softmaxOutLayout" mut: value(StatisticsLayout) = (StatisticsLayout::Blocks),
        /// `[B, N, Sq, 8]`: each query's greatest score, eight times. For packed sequences the shape is
        /// `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]` for each.
        max "softmaxMaxOut": output(FLOAT32),
        /// Likewise: the sum of `exp(score - greatest)`, before dropout.
        sum "softmaxSumOut": output(FLOAT32),
        /// Null or empty.
        softmax "softmaxOutOut": output(ANY) = null => Reserved,
        /// Like the query, with Dv for D.
        out "attentionOutOut": output(FLOAT),
    }
    lower: forward,
    reference: reference::training::forward,
    samples: reference::training::forward_samples,
}

fn forward<'a>(args: &Forward<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let problem = Problem::new(&training!(args), steps)?;
    let out = problem.like_result("out", args.out)?;
    problem.check_statistics("max", &args.max)?;
    problem.check_statistics("sum", &args.sum)?;

    let found = statistics(&problem.q, steps)?;
    clear_unless_covered(out, problem.queries(), steps)?;
    problem.calls().try_for_each(|call| attend(call, out, Some(found), steps))?;
    steps.serial("store the statistics", [args.max, args.sum], |outputs| {
        let mut store = |row, pair: [f32; 2]| {
            for (to, value) in outputs.iter_mut().zip(pair) {
                to.row::<f32>(row).cast().set(0, [value; COPIES]);
            }
        };
        (problem.queries() * args.heads..args.max.rows()).for_each(|row| store(row, [0.0; 2]));
        problem.for_each_query(|Query { row, stored, has_keys }| {
            match [0, 1].map(|column| found.row(row).get(column)) {
                _ if !has_keys && args.layout == TrainingLayout::Tnd => store(stored, [0.0; 2]),
                [f32::NEG_INFINITY, 0.0] => store(stored, [f32::MIN, f32::MAX]),
                pair => store(stored, pair),
            }
        });
        Ok(())
    })
}
