//! The formula in plain `f64`, one query at a time.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, indices, unit_roundoff};

use crate::Attention;

pub(crate) fn attention(args: &Attention<&Array>) -> Vec<Vec<Expected>> {
    let (mut out, mut lse) = (Vec::new(), Vec::new());
    for index in indices(&args.q.shape[..3]) {
        let (row, log_sum) = query(args, index[0], index[1], index[2]);
        out.extend(row);
        lse.push(log_sum);
    }
    if args.return_lse { vec![out, lse] } else { vec![out] }
}

fn query(args: &Attention<&Array>, batch: usize, head: usize, i: usize) -> (Vec<Expected>, Expected) {
    let Attention { q, k, v, .. } = args;
    let ([_, heads, queries, size], [_, kv_heads, keys, _]) = (extents(q), extents(k));
    let kv_row = |j: usize| (batch * kv_heads + head / (heads / kv_heads)) * keys + j;
    let last = i as i128 + args.causal_offset.map_or(keys as i128 - queries as i128, i128::from);
    let scale = args.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt());

    // The visible keys with their scores, and the largest magnitude that a score is rounded at.
    let (mut scores, mut largest) = (Vec::new(), 0.0f64);
    for j in 0..keys {
        let behind = last - j as i128;
        let in_window =
            !args.causal || (behind >= 0 && args.window.is_none_or(|window| behind < window as i128));
        let added = args.mask.map_or(0.0, |mask| match (mask.dtype, mask.at(&[batch, head, i, j])) {
            (DType::Bool, 0.0) => f64::NEG_INFINITY,
            (DType::Bool, _) => 0.0,
            (_, added) => added,
        });
        if in_window && added != f64::NEG_INFINITY {
            let products = || {
                q.row((batch * heads + head) * queries + i)
                    .iter()
                    .zip(k.row(kv_row(j)))
                    .map(|(q, k)| scale * q * k)
            };
            let score: f64 = products().sum();
            scores.push((j, args.softcap.map_or(score, |cap| cap * (score / cap).tanh()) + added));
            largest = largest.max(products().map(f64::abs).sum::<f64>() + added.abs());
        }
    }

    let all = || scores.iter().map(|&(_, score)| score).chain(args.sinks.map(|sinks| sinks.data[head]));
    let top = all().fold(f64::NEG_INFINITY, f64::max);
    if top == f64::NEG_INFINITY && !all().any(f64::is_nan) {
        return (vec![Expected::exact(0.0); v.width()], Expected::exact(top));
    }
    let total: f64 = all().map(|score| (score - top).exp()).sum();
    let score_error = 4.0 * largest * unit_roundoff(DType::F32);
    let feature = |d: usize| {
        Expected::sum(scores.iter().map(|&(j, score)| {
            let value = (score - top).exp() / total;
            Expected { value, slack: score_error * value }.rounded(q.dtype).times(v.row(kv_row(j))[d])
        }))
    };
    let log_error = 4.0 * ((scores.len() as f64).sqrt() + total.ln() + top.abs()) * unit_roundoff(DType::F32);
    (
        (0..v.width()).map(feature).collect(),
        Expected { value: top + total.ln(), slack: score_error + log_error },
    )
}

fn extents(array: &Array) -> [usize; 4] {
    std::array::from_fn(|axis| array.shape[axis])
}
