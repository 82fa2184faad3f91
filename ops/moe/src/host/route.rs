use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, choice, ensure, expect, operator};

use crate::{kernel, tiling};

choice! {
    /// How [`route()`] turns logits into scores.
    pub enum Scoring {
        /// Over all the experts of a token.
        Softmax = "softmax",
        /// Of each logit alone.
        Sigmoid = "sigmoid",
    }
}

operator! {
    /// Chooses the `k` best experts of each token, and weighs them.
    ///
    /// Experts are ranked by score plus bias, best first, and ties go to the lower index. Without a
    /// bias the logits themselves are ranked, so scores that round to the same f32 keep their true
    /// order. NaN ranks last, so a token always gets `k` distinct ids, whatever its weights are.
    pub fn route -> Route, ROUTE;
    formula: "scores = scoring(logits)\nids = top_k(scores + bias)\nweights = scores[ids] * scale",
    required {
        /// `[..., E]`, a row for each token.
        logits: tensor(FLOAT),
        /// How many experts each token gets: at least 1, and no more than the kept groups hold.
        k: value(usize),
    }
    optional {
        /// How logits become scores.
        scoring: value(Scoring) = Scoring::Softmax,
        /// Divides each token's weights by their sum, before `scale`. If all are zero, they stay so.
        renormalize: value(bool) = false,
        /// `[E]`, of the logits' dtype or f32. It steers the choice, and is no part of the weights.
        bias: tensor(FLOAT),
        /// Cuts the experts into this many equal, consecutive groups. A group counts as its best
        /// expert or, with a bias, as the sum of its best two.
        groups: value(usize) = 1,
        /// How many of its best groups a token chooses from.
        keep_groups: value(usize) = 1,
        /// Multiplies the weights.
        scale: value(f64) = 1.0,
        /// Added to the sum that `renormalize` divides by, as in LFM2. Only the CPU takes any but 0.
        eps: value(f64) = 0.0,
    }
    outputs {
        /// The weight of each chosen expert.
        weights: Output::new("f32", "[*logits.shape[:-1], k]"),
        /// The chosen experts, best first.
        ids: Output::new("i32", "[*logits.shape[:-1], k]"),
    }
    infer: infer,
    tiling: tiling::route::route,
    cpu: kernel::cpu::route::run,
    cuda: tiling::cuda::route => kernel::cuda::route,
    ascend: tiling::ascend::route => kernel::ascend::route,
    reference: kernel::reference::route::route,
    samples: samples,
}

/// The kernel counts experts in f32 lanes.
const MAX_EXPERTS: usize = 1 << f32::MANTISSA_DIGITS;

fn infer(args: &Route<Layout>) -> Result<[Layout; 2]> {
    let &Route { ref logits, k, groups, keep_groups, .. } = args;
    let experts = expect::width("logits", logits)?;
    ensure!((1..=MAX_EXPERTS).contains(&experts), Shape, "logits", "1 to 2^24 experts in a row", logits);
    if let Some(bias) = &args.bias {
        expect::parameter("bias", bias, logits.dtype(), &[experts])?;
    }
    expect::finite("scale", args.scale)?;
    expect::finite("eps", args.eps)?;
    ensure!(args.eps >= 0.0, Value, "eps", "0 or more", args.eps);
    ensure!(args.renormalize || args.eps == 0.0, Value, "eps", "0 without renormalize", args.eps);
    ensure!(
        experts.is_multiple_of(groups),
        Value,
        "groups",
        format!("a divisor of {experts} experts"),
        groups
    );
    let from_one_to = |most, what| format!("1 to {most}, the number of {what}");
    ensure!(
        (1..=groups).contains(&keep_groups),
        Value,
        "keep_groups",
        from_one_to(groups, "groups"),
        keep_groups
    );
    let candidates = experts / groups * keep_groups;
    let pool = if keep_groups < groups { "experts in the kept groups" } else { "experts" };
    ensure!((1..=candidates).contains(&k), Value, "k", from_one_to(candidates, pool), k);

    let chosen = logits.with_width(k)?;
    Ok([Layout::new(DType::F32, chosen.shape())?, Layout::new(DType::I32, chosen.shape())?])
}

fn samples(draw: &mut Draw) -> Vec<Route<Tensor>> {
    // The logits' shape, k, groups and keep_groups.
    let problems: [(&[usize], usize, usize, usize); 10] = [
        (&[0, 8], 2, 1, 1),
        (&[1], 1, 1, 1),
        (&[3, 3], 3, 1, 1),
        (&[15, 15], 4, 5, 2),
        (&[16, 16], 2, 16, 3),
        (&[17, 17], 17, 1, 1),
        (&[2, 3, 60], 4, 2, 1),
        (&[50, 128], 8, 1, 1),
        (&[5, 256], 8, 8, 4),
        (&[2, 385], 33, 7, 7),
    ];
    let mut cases = Vec::new();
    for (shape, k, groups, keep_groups) in problems {
        let call = |logits| Route::new(logits, k).groups(groups).keep_groups(keep_groups);
        for &scoring in Scoring::ALL {
            // Small integers tie often, and large logits underflow the softmax and saturate the sigmoid.
            let tied = draw.integers(draw.dtype, shape, -2..3);
            cases.push(call(tied).scoring(scoring).renormalize(draw.below(2) == 0));
            cases.push(call(draw.scaled(shape, 80.0)).scoring(scoring).scale(-0.5));
            let biased = call(draw.scaled(shape, 4.0)).bias(draw.parameter(&shape[shape.len() - 1..]));
            cases.push(biased.scoring(scoring).renormalize(draw.below(2) == 0).scale(2.5));
        }
    }
    cases.push(
        Route::new(draw.scaled(&[5, 12], 4.0), 3).scoring(Scoring::Sigmoid).renormalize(true).eps(0.25),
    );
    cases
}
