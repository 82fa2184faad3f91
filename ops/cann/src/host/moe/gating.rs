use moe::Scoring;
use moe::variants::{RouteTiling, route};
use opwright_core::DType::{Bool, F32, I32};
use opwright_core::{FLOAT, Result, ensure, expect};

use crate::host::{FLAGS, FLOAT32, INT32, like, present, selector, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Takes the softmax of each token's logits, and chooses its `k` best experts.
    ///
    /// They come best first, and ties go to the lower index.
    struct TopKSoftmax, TopKSoftmaxValues;
    formula: "y, expertIdx = top_k(softmax(x))",
    versions {
        MOE_GATING_TOP_K_SOFTMAX = "aclnnMoeGatingTopKSoftmax" in "aclnn_moe_gating_top_k_softmax.h",
            Version::without("renorm returns_softmax softmax").requiring("row_idx");
        MOE_GATING_TOP_K_SOFTMAX_V2 = "aclnnMoeGatingTopKSoftmaxV2" in "aclnn_moe_gating_top_k_softmax_v2.h",
            Version::without("row_idx");
    }
    parameters {
        /// `[R, E]` or `[B, S, E]`.
        x "x": tensor(FLOAT),
        /// x's shape without E. A finished token gets the expert E in every place, and its usual weights.
        finished "finishedOptional": tensor(FLAGS) = null,
        /// 1 to E.
        k "k": value(usize),
        /// With 1, the softmax is over the `k` best logits alone.
        renorm "renorm": value(usize) = (0),
        /// Whether the softmax over all experts is written.
        returns_softmax "outputSoftmaxResultFlag": value(bool) = (false),
        /// Like x, with `k` for E.
        y "yOut": output(FLOAT),
        /// Of y's shape.
        expert_idx "expertIdxOut": output(INT32),
        /// Of y's shape: `j * R + t` for choice j of token t.
        row_idx "rowIdxOut": output(INT32) = null,
        /// Of x's shape. If `renorm` is 1 it may be null, whatever the flag.
        softmax "softmaxResultOutOptional": output(FLOAT32) = null,
    }
    lower: top_k_softmax,
    reference: reference::gating::top_k_softmax,
    samples: reference::gating::top_k_softmax_samples,
}

entry_points! {
    /// Chooses each token's `k` best experts from its best groups of experts.
    ///
    /// The bias steers the choice, and is no part of any output. Ties go to the lower index.
    struct TopK, TopKValues;
    formula: "s = norm(x)\nexpertIdx = top_k(s + bias, within the best kGroup groups)\n\
              w = s[expertIdx], for a sigmoid or with renorm divided by sum(w) + eps\ny = w * routedScalingFactor",
    versions {
        MOE_GATING_TOP_K = "aclnnMoeGatingTopK" in "aclnn_moe_gating_top_k.h";
    }
    parameters {
        /// `[R, E]`.
        x "x": tensor(FLOAT),
        /// `[E]`, of x's dtype.
        bias "biasOptional": tensor(FLOAT) = null,
        /// From 1 to the experts in the kept groups.
        k "k": value(usize),
        /// How many groups are kept.
        keep_groups "kGroup": value(usize) = (1),
        /// How many consecutive groups there are. It divides E.
        groups "groupCount": value(usize) = (1),
        /// A group counts as its best expert (0), or as the sum of its best two (1).
        select_mode "groupSelectMode": value(usize) = (0),
        /// With 1, the weights of a softmax are divided by their sum, as those of a sigmoid always are.
        renorm "renorm": value(usize) = (0),
        /// 0 for a softmax, 1 for a sigmoid.
        norm_type "normType": value(usize) = (0),
        /// Whether `outOut` is written.
        returns_scores "outFlag": value(bool) = (false),
        /// Multiplies the weights.
        factor "routedScalingFactor": value(f64) = (1.0),
        /// Added to the divisor.
        eps "eps": value(f64) = (1e-20),
        /// `[R, k]`, of x's dtype.
        y "yOut": output(FLOAT),
        /// `[R, k]`.
        expert_idx "expertIdxOut": output(INT32),
        /// `[R, E]`: every s.
        scores "outOut": output(FLOAT32) = null,
    }
    lower: top_k,
    reference: reference::gating::top_k,
    samples: reference::gating::top_k_samples,
}

/// The arguments of the native `route`.
struct Choice<'a> {
    x: Operand<'a>,
    bias: Option<Operand<'a>>,
    k: usize,
    groups: [usize; 2],
    best_two: bool,
    scoring: Scoring,
    renormalize: bool,
}

impl<'a> Choice<'a> {
    /// Checks y, writes the ids and perhaps all scores, and returns the weights as `f32`.
    fn lower(
        &self,
        [y, ids]: [Operand<'a>; 2],
        scores: Option<Operand<'a>>,
        steps: &mut Steps<'a>,
    ) -> Result<Operand<'a>> {
        let &Self { x, bias, k, groups: [groups, keep_groups], best_two, scoring, renormalize } = self;
        let experts = x.width();
        ensure!((1..=1 << 24).contains(&experts), Shape, "x", "1 to 2^24 experts in a row", x);
        ensure!(
            experts.is_multiple_of(groups),
            Value,
            "groups",
            format!("a divisor of {experts} experts"),
            groups
        );
        ensure!(
            (1..=groups).contains(&keep_groups),
            Value,
            "keep_groups",
            format!("1 to {groups}"),
            keep_groups
        );
        let candidates = experts / groups * keep_groups;
        ensure!((1..=candidates).contains(&k), Value, "k", format!("1 to {candidates}"), k);
        like("y", &y, &x.with_width(k)?)?;
        expect::shape("expert_idx", &ids, y.shape())?;

        let weights = steps.scratch(F32, y.shape())?;
        let all = scores.map_or_else(|| steps.scratch(F32, &[0]), Ok)?;
        let tile = |hardware: &_| Ok(RouteTiling::new(&x, k, groups, hardware));
        steps.kernel([weights, ids, all], tile, |tiling, outputs, context, workspace| {
            let mut call = moe::route(x.view(), k)
                .scoring(scoring)
                .renormalize(renormalize)
                .groups(groups)
                .keep_groups(keep_groups);
            if let Some(bias) = &bias {
                call = call.bias(bias.view());
            }
            route(
                &call,
                best_two,
                &mut outputs[..2 + usize::from(scores.is_some())],
                tiling,
                context,
                workspace,
            );
            Ok(())
        })?;
        Ok(weights)
    }
}

fn top_k_softmax<'a>(args: &TopKSoftmax<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &TopKSoftmax { x, finished, k, y, expert_idx, row_idx, .. } = args;
    ensure!(matches!(x.rank(), 2 | 3), Shape, "x", "the shape [R, E] or [B, S, E]", x);
    finished
        .iter()
        .try_for_each(|finished| typed("finished", finished, &[Bool], &x.shape()[..x.rank() - 1]))?;
    let renormalize = selector("renorm", args.renorm, 1)? == 1;
    let softmax = match (args.returns_softmax, renormalize) {
        (false, _) => None,
        (true, false) => Some(present("softmax", args.softmax, "with outputSoftmaxResultFlag")?),
        (true, true) => args.softmax,
    };
    softmax.iter().try_for_each(|softmax| expect::shape("softmax", softmax, x.shape()))?;

    let choice =
        Choice { x, bias: None, k, groups: [1, 1], best_two: false, scoring: Scoring::Softmax, renormalize };
    let weights = choice.lower([y, expert_idx], softmax, steps)?;
    steps.convert(weights, y)?;
    if let Some(finished) = finished {
        steps.rows("mark the finished tokens", [expert_idx], &|token, [ids]| {
            (0..if finished.integer(token) != 0 { k } else { 0 })
                .for_each(|choice| ids.set_integer(choice, x.width() as i64));
        })?;
    }
    let Some(row_idx) = row_idx else { return Ok(()) };
    typed("row_idx", &row_idx, &[I32], y.shape())?;
    ensure!(i32::try_from(y.len()).is_ok(), Shape, "row_idx", "fewer than 2^31 elements", row_idx);
    steps.rows("number the choices", [row_idx], &|token, [numbers]| {
        (0..k).for_each(|choice| numbers.set_integer(choice, (choice * x.rows() + token) as i64));
    })
}

fn top_k<'a>(args: &TopK<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &TopK { x, bias, k, keep_groups, groups, factor, eps, y, expert_idx, .. } = args;
    let [_, experts] = expect::axes("x", &x, ["R", "E"])?;
    bias.iter().try_for_each(|bias| typed("bias", bias, &[x.dtype()], &[experts]))?;
    expect::finite("factor", factor)?;
    expect::finite("eps", eps)?;
    let best_two = selector("select_mode", args.select_mode, 1)? == 1;
    let scoring = [Scoring::Softmax, Scoring::Sigmoid][selector("norm_type", args.norm_type, 1)?];
    let divides = selector("renorm", args.renorm, 1)? == 1 || scoring == Scoring::Sigmoid;
    let scores = args.returns_scores.then(|| present("scores", args.scores, "with outFlag")).transpose()?;
    scores.iter().try_for_each(|scores| expect::shape("scores", scores, x.shape()))?;

    let choice = Choice { x, bias, k, groups: [groups, keep_groups], best_two, scoring, renormalize: false };
    let weights = choice.lower([y, expert_idx], scores, steps)?;
    steps.rows("scale the weights", [y], &|token, [y]| {
        let weights = weights.row(token);
        let sum = || (0..k).map(|choice| weights.get(choice)).sum::<f32>() + eps as f32;
        let divisor = if divides { sum() } else { 1.0 };
        (0..k).for_each(|choice| y.set(choice, weights.get(choice) / divisor * factor as f32));
    })
}
