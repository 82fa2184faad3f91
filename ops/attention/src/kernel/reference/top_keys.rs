//! The choice of keys. Where rounding may decide it, an id may be anything between two choices.

use opwright_core::reference::{Array, Expected, round_to};

use super::latent::one_head;
use super::{rounding, sequence};
use crate::TopKeys;
use crate::host::spec::Spec;

pub(crate) fn top_keys(args: &TopKeys<&Array>) -> [Vec<Expected>; 1] {
    let TopKeys { q, weights, k_cache, k, .. } = *args;
    let heads = q.shape[1];
    let keys = one_head(k_cache, q.width());
    // One head of queries finds the sequences, even where there is none.
    let tokens = Array { dtype: q.dtype, shape: vec![q.shape[0], 1, 0], data: Vec::new(), quantised: None };
    let spec = Spec { q: &tokens, ..args.spec(&keys, &keys) };
    let scale = args.scale.unwrap_or(1.0 / (q.width().max(1) as f64).sqrt());
    let element = |value: f64| Expected { value, slack: (value - round_to(rounding(&spec), value)).abs() };

    let mut ids = Vec::new();
    for token in 0..q.shape[0] {
        let (position, queries, mut rows) = sequence(&spec, &[token, 0]).unwrap_or_default();
        if args.causal {
            rows.truncate((rows.len() + position + 1).saturating_sub(queries));
        }
        let score = |&row: &usize| {
            Expected::sum((token * heads..(token + 1) * heads).map(|q_row| {
                let terms = q.row(q_row).iter().zip(keys.row(row)).map(|(&q, &key)| element(q).times(key));
                let product = Expected::sum(terms).times(scale);
                let value = if product.value < 0.0 { 0.0 } else { product.value };
                Expected { value, ..product }.times(weights.data[q_row])
            }))
        };
        ids.extend(choose(&rows.iter().map(score).collect::<Vec<_>>(), k));
    }
    [ids]
}

fn choose(scores: &[Expected], k: usize) -> Vec<Expected> {
    if scores.len() <= k || k == 0 {
        return (0..k).map(|id| Expected::exact(if id < scores.len() { id as f64 } else { -1.0 })).collect();
    }
    if !scores.iter().all(|score| (score.value + score.slack).is_finite()) {
        return vec![Expected::ANY; k];
    }
    let descending = |sign: f64| {
        let mut bounds: Vec<_> = scores.iter().map(|score| score.value + sign * score.slack).collect();
        bounds.sort_by(|a, b| b.total_cmp(a));
        bounds
    };
    let (floor, ceiling) = (descending(-1.0)[k - 1], descending(1.0)[k]);
    let possible = (0..scores.len()).filter(|&id| scores[id].value + scores[id].slack >= floor);
    let (certain, doubtful): (Vec<_>, Vec<_>) =
        possible.partition(|&id| scores[id].value - scores[id].slack > ceiling);
    let wanted = k - certain.len();
    let [earliest, latest] = [&doubtful[..wanted], &doubtful[doubtful.len() - wanted..]].map(|more| {
        let mut ids = [&certain, more].concat();
        ids.sort_unstable();
        ids
    });
    let between = |(low, high): (usize, usize)| Expected {
        value: (low + high) as f64 / 2.0,
        slack: (high - low) as f64 / 2.0,
    };
    earliest.into_iter().zip(latest).map(between).collect()
}
