use opwright_core::DType;
use opwright_core::reference::{Array, Expected, unit_roundoff};

use crate::{Route, Scoring};

pub(crate) fn route(args: &Route<&Array>) -> [Vec<Expected>; 2] {
    let (weights, ids) = args.logits.rows().flat_map(|logits| token(args, logits)).unzip();
    [weights, ids]
}

/// The weight and the id of each choice.
fn token(args: &Route<&Array>, logits: &[f64]) -> Vec<(Expected, Expected)> {
    let scores = scores(args.scoring, logits);
    let key = |expert: usize| match args.bias {
        Some(bias) => Expected::sum([scores[expert], bias.data[expert].into()]),
        None => Expected::exact(logits[expert]),
    };
    let size = logits.len() / args.groups;
    let members = |group: usize| group * size..(group + 1) * size;
    let rating = |group: usize| {
        let (order, _) = best(members(group), if args.bias.is_some() { 2 } else { 1 }, key);
        if let [only] = order[..] { key(only) } else { Expected::sum(order.into_iter().map(key)) }
    };
    let (groups, groups_are_clear) = best(0..args.groups, args.keep_groups, rating);
    let (ids, ids_are_clear) = best(groups.into_iter().flat_map(members), args.k, key);

    let sum =
        Expected::sum(ids.iter().map(|&id| scores[id]).chain((args.eps > 0.0).then_some(args.eps.into())));
    let factor = if args.renormalize && sum.value != 0.0 { reciprocal(sum) } else { Expected::exact(1.0) };
    // Where f32 cannot tell two biased scores apart, either choice is right.
    let leeway = if groups_are_clear && ids_are_clear { 0.0 } else { f64::INFINITY };
    let choice = |id: usize| {
        let weight = scores[id].times(factor).times(Expected::exact(args.scale).rounded(DType::F32));
        (Expected { slack: weight.slack + leeway, ..weight }, Expected { value: id as f64, slack: leeway })
    };
    ids.into_iter().map(choice).collect()
}

fn scores(scoring: Scoring, logits: &[f64]) -> Vec<Expected> {
    // The kernel's exponential is within 3 ULP of a rounded argument, and is zero below the normal range.
    let exp = |x: f64| {
        let relative = (6.0 + x.abs().min(88.0)) * unit_roundoff(DType::F32);
        Expected { value: x.exp(), slack: relative * x.exp() + 2.0 * f64::from(f32::MIN_POSITIVE) }
    };
    match scoring {
        Scoring::Softmax => {
            let greatest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let factor = reciprocal(Expected::sum(logits.iter().map(|logit| exp(logit - greatest))));
            logits.iter().map(|logit| exp(logit - greatest).times(factor).rounded(DType::F32)).collect()
        }
        Scoring::Sigmoid => {
            let sigmoid = |&logit: &f64| {
                let rest = reciprocal(Expected::sum([1.0.into(), exp(-logit.abs())]));
                if logit < 0.0 { exp(logit).times(rest) } else { rest }
            };
            logits.iter().map(sigmoid).collect()
        }
    }
}

fn reciprocal(x: Expected) -> Expected {
    Expected { value: x.value.recip(), slack: x.slack / (x.value * x.value) }.rounded(DType::F32)
}

/// The `count` candidates with the greatest keys, and whether rounding leaves no doubt about them.
fn best(
    candidates: impl Iterator<Item = usize>,
    count: usize,
    key: impl Fn(usize) -> Expected,
) -> (Vec<usize>, bool) {
    let rank = |key: &Expected| key.value.max(f32::MIN.into());
    let mut order: Vec<_> = candidates.map(|index| (index, key(index))).collect();
    order.sort_by(|(i, a), (j, b)| rank(b).partial_cmp(&rank(a)).expect("no rank is NaN").then(i.cmp(j)));
    let close = |a: Expected, b: Expected| (a.value - b.value).abs() < a.slack + b.slack;
    let clear = !order.windows(2).take(count).any(|pair| close(pair[0].1, pair[1].1));
    (order.into_iter().take(count).map(|(index, _)| index).collect(), clear)
}
