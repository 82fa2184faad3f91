use opwright_core::DType::{Bool, F32, I32};
use opwright_core::Draw;
use opwright_core::reference::Expected;

use super::{Case, Results, Samples, case};
use crate::host::moe::gating::{TopKSoftmaxValues, TopKValues};

/// A score or a weight, which is good to some units of f32's roundoff for each term behind it.
fn near(value: f64, terms: usize) -> Expected {
    Expected { value, slack: (16.0 + 4.0 * (terms as f64).sqrt()) * 2f64.powi(-24) * value.abs() }
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let greatest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let terms = || logits.iter().map(|logit| (logit - greatest).exp());
    let total: f64 = terms().sum();
    terms().map(|term| term / total).collect()
}

/// The `count` best of `candidates`, which come in ascending order.
fn best(candidates: impl Iterator<Item = usize>, count: usize, key: impl Fn(usize) -> f64) -> Vec<usize> {
    let mut order: Vec<_> = candidates.collect();
    let rank = |index| key(index).max(f32::MIN.into());
    order.sort_by(|&a, &b| rank(b).partial_cmp(&rank(a)).expect("no rank is NaN"));
    order[..count].to_vec()
}

pub(crate) fn top_k_softmax(args: &TopKSoftmaxValues, results: &mut Results) {
    let (k, experts, tokens) = (args.k, args.x.width(), args.x.rows().count());
    for (t, logits) in args.x.rows().enumerate() {
        let (all, ids) = (softmax(logits), best(0..experts, k, |e| logits[e]));
        let pick = |values: &[f64]| ids.iter().map(|&e| values[e]).collect::<Vec<_>>();
        let weights = if args.renorm == 1 { softmax(&pick(logits)) } else { pick(&all) };
        results.put("y", t * k, weights.into_iter().map(|weight| near(weight, experts)));
        let finished = args.finished.is_some_and(|finished| finished.data[t] != 0.0);
        results.put("expert_idx", t * k, ids.iter().map(|&e| if finished { experts } else { e } as f64));
        if args.row_idx.is_some() {
            results.put("row_idx", t * k, (0..k).map(|j| (j * tokens + t) as f64));
        }
        if args.returns_softmax && args.softmax.is_some_and(|softmax| !softmax.data.is_empty()) {
            results.put("softmax", t * experts, all.into_iter().map(|score| near(score, experts)));
        }
    }
}

pub(crate) fn top_k_softmax_samples(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for (tokens, experts, k) in [(&[0][..], 4, 2), (&[19], 37, 3), (&[2, 3], 5, 5)] {
        let (all, chosen) = ([tokens, &[experts]].concat(), [tokens, &[k]].concat());
        let case = |draw: &mut Draw| {
            let (x, finished) = (draw.scaled(&all, 3.0), (k == 3).then(|| draw.integers(Bool, tokens, 0..2)));
            case! {
                x: x, finished: finished, k: k, y: draw.result(&chosen),
                expert_idx: draw.output(I32, &chosen),
            }
        };
        cases.push(case!(case(draw); row_idx: draw.output(I32, &chosen)));
        for (renorm, flag) in [(0, true), (1, true), (0, false)] {
            cases.push(
                case!(case(draw); renorm: renorm, returns_softmax: flag, softmax: draw.output(F32, &all)),
            );
        }
    }
    cases
}

pub(crate) fn top_k(args: &TopKValues, results: &mut Results) {
    let (k, experts) = (args.k, args.x.width());
    let size = experts / args.groups;
    for (t, logits) in args.x.rows().enumerate() {
        let sigmoids = || logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        let scores: Vec<f64> = if args.norm_type == 1 { sigmoids() } else { softmax(logits) };
        let key = |e: usize| scores[e] + args.bias.map_or(0.0, |bias| bias.data[e]);
        let rating = |g: usize| {
            best(g * size..(g + 1) * size, size.min(1 + args.select_mode), key).into_iter().map(key).sum()
        };
        let kept = best(0..args.groups, args.keep_groups, rating);
        let ids = best((0..experts).filter(|e| kept.contains(&(e / size))), k, key);
        let divisor = if args.norm_type == 1 || args.renorm == 1 {
            ids.iter().map(|&e| scores[e]).sum::<f64>() + args.eps
        } else {
            1.0
        };
        results.put("y", t * k, ids.iter().map(|&e| near(scores[e] / divisor * args.factor, experts)));
        // One NaN among the logits leaves a softmax no order, and f32 has none for keys that are very close.
        let are_close =
            |a: f64, b: f64| a != b && (a - b).abs() < 2.0 * near(a.abs().max(b.abs()), experts).slack;
        let is_ordered = (args.norm_type == 1 || !scores[0].is_nan())
            && !ids.iter().any(|&id| (0..experts).any(|other| are_close(key(id), key(other))));
        results.put(
            "expert_idx",
            t * k,
            ids.iter().map(|&e| if is_ordered { Expected::exact(e as f64) } else { Expected::ANY }),
        );
        if args.returns_scores {
            results.put("scores", t * experts, scores.iter().map(|&score| near(score, experts)));
        }
    }
}

pub(crate) fn top_k_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |variant: usize| {
        let (tokens, experts, k, bit) =
            (if variant == 0 { 0 } else { 17 }, 24, 4, |bit: usize| variant >> bit & 1);
        case! {
            x: draw.scaled(&[tokens, experts], 3.0),
            bias: (bit(0) == 1).then(|| draw.scaled(&[experts], 0.25)),
            k: k, keep_groups: 2, groups: 4, select_mode: bit(1), norm_type: bit(2), renorm: variant % 3 % 2,
            returns_scores: variant.is_multiple_of(3), factor: 2.5, eps: 0.125,
            y: draw.result(&[tokens, k]),
            expert_idx: draw.output(I32, &[tokens, k]),
            scores: draw.output(F32, &[tokens, experts]),
        }
    };
    (0..9).map(case).collect()
}
