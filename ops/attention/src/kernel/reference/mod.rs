//! The formulas in plain `f64`, one query at a time.

pub(crate) mod block_sparse;
mod latent;
pub(crate) mod prologue;
pub(crate) mod top_blocks;
mod top_keys;
pub(crate) mod window_pool;

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, indices, round_to, unit_roundoff};

pub(crate) use self::latent::latent_attention;
pub(crate) use self::prologue::mla_prologue;
pub(crate) use self::top_keys::top_keys;
use super::dropout::Pattern;
use crate::WriteCache;
use crate::host::spec::{Batch, Lower, LowerBackward, Options, Paged, Spec, Upstream};

/// A key that a query sees.
struct Seen {
    /// Its row in `k` and `v`.
    row: usize,
    score: f64,
    /// The derivative of the score by the product of query and key.
    slope: f64,
    /// What dropout multiplies its probability by.
    dropout: f64,
}

/// The keys that one row of `q` sees.
struct Query {
    keys: Vec<Seen>,
    sink: Option<f64>,
    /// The bound on the error of a score.
    error: f64,
}

/// For the query at `index`: its position, its sequence's queries, and the row of each of that sequence's keys.
fn sequence(&Spec { q, k, batch, .. }: &Spec<&Array>, index: &[usize]) -> Option<(usize, usize, Vec<usize>)> {
    let kv_heads = k.shape[if matches!(batch, Batch::Paged(_)) { 2 } else { 1 }];
    let kv_head = index[1] / (q.shape[1] / kv_heads);
    let bounds =
        |ends: &Array, b: usize| (if b == 0 { 0 } else { ends.data[b - 1] as usize }, ends.data[b] as usize);
    let find = |ends: &Array| {
        let b = ends.data.iter().position(|&end| (index[0] as f64) < end)?;
        let (start, end) = bounds(ends, b);
        Some((b, index[0] - start, end - start))
    };
    Some(match batch {
        Batch::Dense { .. } => (
            index[2],
            q.shape[2],
            (0..k.shape[2]).map(|j| (index[0] * kv_heads + kv_head) * k.shape[2] + j).collect(),
        ),
        Batch::Packed { q_ends, kv_ends } => {
            let (b, position, queries) = find(q_ends)?;
            let (start, end) = bounds(kv_ends, b);
            (position, queries, (start..end).map(|j| j * kv_heads + kv_head).collect())
        }
        Batch::Paged(Paged { table, lengths, q_ends, .. }) => {
            let (b, position, queries) = q_ends.map_or(Some((index[0], 0, 1)), find)?;
            let slot = |j: usize| table.at(&[b, j / k.shape[1]]) as usize * k.shape[1] + j % k.shape[1];
            (position, queries, (0..lengths.data[b] as usize).map(|j| slot(j) * kv_heads + kv_head).collect())
        }
        Batch::Ragged(_) => unreachable!("no definition has it"),
    })
}

/// The factor of a row of the keys (0) or the values (1).
fn factor(spec: &Spec<&Array>, which: usize, row: usize) -> f64 {
    if let Batch::Paged(Paged { scales: Some(scales), .. }) = spec.batch {
        scales[which].data[row]
    } else {
        1.0
    }
}

/// The type to which queries and probabilities may be rounded.
fn rounding(spec: &Spec<&Array>) -> DType {
    if spec.k.dtype == DType::Bf16 { DType::Bf16 } else { spec.q.dtype }
}

/// The terms of a position bias, for a key that is so far after its query.
fn position_bias(options: &Options<&Array>, head: usize, distance: i128) -> [f64; 2] {
    let entry = |table: &Array| {
        let reach = (table.width() / 2) as i128;
        table.row(head)[(distance.clamp(-reach, reach) + reach) as usize]
    };
    [
        options.relative_bias.map_or(0.0, entry),
        options.alibi_slopes.map_or(0.0, |slopes| -slopes.data[head] * distance.abs() as f64),
    ]
}

/// `doubts` bounds the error of each element of a `q` that was itself computed. Otherwise it is empty.
fn queries<'a>(spec: &'a Spec<&Array>, doubts: &'a [f64]) -> impl Iterator<Item = Query> + 'a {
    let (Spec { q, k, options, .. }, rank) = (spec, spec.q.shape.len());
    let scale = options.scale.unwrap_or(1.0 / (q.width().max(1) as f64).sqrt());
    let pattern = options
        .dropout
        .and_then(|dropout| Some(Pattern::new(dropout.probability, dropout.seed?.data[0] as i64)));
    indices(&q.shape[..rank - 1]).zip(q.rows()).enumerate().map(move |(q_row, (index, query))| {
        let Some((position, queries, rows)) = sequence(spec, &index) else {
            return Query { keys: Vec::new(), sink: None, error: 0.0 };
        };
        let last =
            position as i128 + options.causal_offset.map_or(rows.len() as i128 - queries as i128, i128::from);
        let (mut keys, mut largest) = (Vec::new(), 0.0f64);
        // The most that rounding the query or a position bias moves a score. A q of the cache's type is exact.
        let mut shift = 0.0f64;
        let residue = |(d, &q): (usize, &f64)| match doubts.get(q_row * query.len() + d) {
            Some(doubt) => doubt + unit_roundoff(rounding(spec)) * (q.abs() + doubt),
            None => (q - round_to(rounding(spec), q)).abs(),
        };
        let residues: Vec<_> = query.iter().enumerate().map(residue).collect();
        let listed: Vec<usize> = match spec.indices() {
            Some(indices) => {
                indices.row(index[0]).iter().filter(|&&j| j >= 0.0).map(|&j| j as usize).collect()
            }
            None => (0..rows.len()).collect(),
        };
        for j in listed {
            let row = rows[j];
            let behind = last - j as i128;
            let in_window = !options.causal
                || (behind >= 0 && options.window.is_none_or(|window| behind < window as i128));
            let added = spec.mask().map_or(0.0, |mask| {
                match (mask.dtype, mask.at(&[index[0], index[1], index[2], j])) {
                    (DType::Bool, 0.0) => f64::NEG_INFINITY,
                    (DType::Bool, _) => 0.0,
                    (_, added) => added,
                }
            });
            let [entry, alibi] = position_bias(options, index[1], -behind);
            if in_window && added != f64::NEG_INFINITY && added + (entry + alibi) != f64::NEG_INFINITY {
                let products =
                    || query.iter().zip(k.row(row)).map(|(q, k)| scale * q * k * factor(spec, 0, row));
                let score = scale
                    * factor(spec, 0, row)
                    * query.iter().zip(k.row(row)).map(|(q, k)| q * k).sum::<f64>();
                let capped = options.softcap.map_or(score, |cap| cap * (score / cap).tanh());
                let slope = scale * options.softcap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2));
                let dropout = pattern.map_or(1.0, |pattern| {
                    f64::from(pattern.dropped(q_row, j / 64) >> (j % 64) & 1 == 0) / f64::from(pattern.kept())
                });
                keys.push(Seen { row, score: capped + added + entry + alibi, slope, dropout });
                largest = largest.max(products().map(f64::abs).sum::<f64>() + added.abs());
                let moves = residues.iter().zip(k.row(row)).map(|(residue, k)| (scale * residue * k).abs());
                let of_bias = 4.0 * (entry.abs() + alibi.abs()) * unit_roundoff(DType::F32);
                shift = shift.max(moves.sum::<f64>() * factor(spec, 0, row).abs() + of_bias);
            }
        }
        let sink = options.sinks.map(|sinks| sinks.data[index[1]]);
        // A probability is a ratio, and the shift may move both of its terms.
        Query { keys, sink, error: 4.0 * largest * unit_roundoff(DType::F32) + (2.0 * shift).exp_m1() }
    })
}

/// The output before its gate, and the log-sum-exp. See [`queries`] for `doubts`.
pub(crate) fn attend(spec: &Spec<&Array>, doubts: &[f64]) -> [Vec<Expected>; 2] {
    let (mut out, mut lse, v) = (Vec::new(), Vec::new(), spec.v);
    for Query { keys, sink, error } in queries(spec, doubts) {
        let all = || keys.iter().map(|key| key.score).chain(sink);
        let top = all().fold(f64::NEG_INFINITY, f64::max);
        if top == f64::NEG_INFINITY && !all().any(f64::is_nan) {
            out.extend(vec![Expected::exact(0.0); v.width()]);
            lse.push(Expected::exact(top));
            continue;
        }
        let total: f64 = all().map(|score| (score - top).exp()).sum();
        if total.is_nan() {
            // An infinite sink may also take all the weight.
            let spoilt = if sink == Some(f64::INFINITY) { Expected::ANY } else { Expected::exact(total) };
            out.extend(vec![spoilt; v.width()]);
            lse.push(spoilt);
            continue;
        }
        let weight = |key: &Seen| {
            let value = (key.score - top).exp() / total;
            Expected { value, slack: error * value }
                .rounded(rounding(spec))
                .times(factor(spec, 1, key.row) * key.dropout)
        };
        let weights: Vec<_> = keys.iter().map(weight).collect();
        let feature = |d: usize| {
            Expected::sum(keys.iter().zip(&weights).map(|(key, weight)| weight.times(v.row(key.row)[d])))
        };
        out.extend((0..v.width()).map(feature));
        let log_error =
            4.0 * ((keys.len() as f64).sqrt() + total.ln() + top.abs()) * unit_roundoff(DType::F32);
        lse.push(Expected { value: top + total.ln(), slack: error + log_error });
    }
    [out, lse]
}

pub(crate) fn forward<'a>(args: &impl Lower<&'a Array>) -> Vec<Vec<Expected>> {
    let spec = args.spec();
    let [mut out, lse] = attend(&spec, &[]);
    if let Some(gate) = spec.gate {
        // Rows past the last sequence are zero, whatever their gates.
        let rows = indices(&gate.shape[..gate.shape.len() - 1]);
        let used = rows.take_while(|index| sequence(&spec, index).is_some()).count();
        for (out, gate) in out.iter_mut().zip(&gate.data[..used * gate.width()]) {
            let value = 1.0 / (1.0 + (-gate).exp());
            let slack = 12.0 * unit_roundoff(DType::F32) * value + 2.0 * f64::from(f32::MIN_POSITIVE);
            *out = if *out == Expected::ANY { *out } else { out.times(Expected { value, slack }) };
        }
    }
    [out, lse].into_iter().take(1 + usize::from(args.returns_all())).collect()
}

pub(crate) fn backward<'a>(args: &impl LowerBackward<&'a Array>) -> Vec<Vec<Expected>> {
    let (spec, Upstream { grad, out, lse, grad_lse }) = (args.spec(), args.upstream());
    let (Spec { q, k, v, .. }, dtype) = (spec, spec.q.dtype);
    let scale = spec.options.scale.unwrap_or(1.0 / (q.width().max(1) as f64).sqrt());
    // The terms of each element of the four gradients.
    let mut terms = [q.data.len(), k.data.len(), v.data.len(), q.shape[1]].map(|len| vec![Vec::new(); len]);
    let mut sinks_are_in_lse = true;
    let heads = indices(&q.shape[..q.shape.len() - 1]).map(|index| index[1]);
    for (row, (Query { keys, sink, error }, head)) in queries(&spec, &[]).zip(heads).enumerate() {
        let dot = |with: &[f64]| Expected::sum(grad.row(row).iter().zip(with).map(|(a, b)| a * b));
        let shift = Expected::sum([
            dot(out.row(row)).times(-1.0),
            grad_lse.map_or(0.0, |grad| grad.data[row]).into(),
        ]);
        let probability = |score: f64| {
            if lse.data[row] == f64::NEG_INFINITY {
                return Expected::exact(0.0);
            }
            let value = (score - lse.data[row]).exp().clamp(0.0, 1.0);
            let rounding = 4.0 * (1.0 + score.abs() + lse.data[row].abs()) * unit_roundoff(DType::F32);
            Expected { value, slack: (error + rounding) * value }
        };
        for key in keys {
            let p = probability(key.score);
            let capped =
                spec.options.softcap.map_or(0.0, |cap| error / cap + 32.0 * unit_roundoff(DType::F32));
            let slope = Expected { value: key.slope, slack: capped * scale.abs() };
            let grad_product = p
                .times(Expected::sum([dot(v.row(key.row)).times(key.dropout), shift]))
                .times(slope)
                .rounded(dtype);
            for d in 0..q.width() {
                terms[0][row * q.width() + d].push(grad_product.times(k.row(key.row)[d]));
                terms[1][key.row * q.width() + d].push(grad_product.times(q.row(row)[d]));
            }
            for (d, &grad) in grad.row(row).iter().enumerate() {
                terms[2][key.row * v.width() + d].push(p.rounded(dtype).times(grad * key.dropout));
            }
        }
        sinks_are_in_lse &= sink.is_none_or(|sink| sink <= lse.data[row]);
        terms[3][head].extend(sink.map(|sink| probability(sink).times(shift)));
    }
    let is_hiding = |array: &Array| array.data.iter().all(|&x| x < f64::INFINITY);
    let saved_are_sound = sinks_are_in_lse
        && [q, k, v, out]
            .into_iter()
            .chain(spec.options.sinks)
            .chain(spec.options.alibi_slopes)
            .all(Array::is_finite)
        && spec.mask().into_iter().chain(spec.options.relative_bias).chain([lse]).all(is_hiding);
    let grads_are_finite = grad_lse.into_iter().chain([grad]).all(Array::is_finite);
    let sum = |terms: Vec<Expected>| match (saved_are_sound, grads_are_finite) {
        (true, true) => Expected::sum(terms),
        (true, false) => Expected::sum(terms).or_spoilt(),
        (false, _) => Expected::ANY,
    };
    let sums = terms.into_iter().map(|terms| terms.into_iter().map(sum).collect());
    sums.take(3 + usize::from(args.returns_all())).collect()
}

pub(crate) fn write_cache(args: &WriteCache<&Array>) -> Vec<Vec<Expected>> {
    let exact = |array: &Array| array.data.iter().copied().map(Expected::exact).collect::<Vec<_>>();
    let (mut caches, mut all_scales, heads) = (Vec::new(), Vec::new(), args.k.shape[1]);
    for (new, cache, scales) in [(args.k, args.k_cache, args.k_scales), (args.v, args.v_cache, args.v_scales)]
    {
        let (mut cache, mut scales) = (exact(cache), scales.map(exact));
        for (row, values) in new.rows().enumerate().filter(|(row, _)| args.slots.data[row / heads] >= 0.0) {
            let to = args.slots.data[row / heads] as usize * heads + row % heads;
            let step = (values.iter().fold(0.0, |top, value| value.abs().max(top)) / 127.0)
                .max(f32::MIN_POSITIVE.into());
            let step = if values.iter().all(|value| value.is_finite()) { step } else { f64::NAN };
            for (to, &value) in cache[to * values.len()..].iter_mut().zip(values) {
                *to = match scales {
                    None => value.into(),
                    Some(_) if step.is_nan() => Expected::ANY,
                    Some(_) => Expected { value: value / step, slack: 0.5001 },
                };
            }
            scales.iter_mut().for_each(|scales| scales[to] = step.into());
        }
        caches.push(cache);
        all_scales.extend(scales);
    }
    [caches, all_scales].concat()
}
