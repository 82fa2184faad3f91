use opwright_core::DType::{Bool, F32, U8};
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::attention::{Softmax, dot, extent, features, given, mask, probability, sees, shape, template};
use super::{Case, Results, Samples, case};
use crate::host::attention::training::backward::BackwardValues;
use crate::host::attention::training::forward::ForwardValues;
use crate::host::attention::training::{Training, training};

/// One key that a query sees.
struct Seen {
    /// Its position in the sequence.
    key: usize,
    /// Where its features and its value's are.
    rows: [std::ops::Range<usize>; 2],
    score: Expected,
    /// The factor of dropout.
    kept: f64,
}

/// One query.
struct Query {
    /// Its entry, head and position.
    index: [usize; 3],
    /// The first of its eight statistics.
    stored: usize,
    has_keys: bool,
    seen: Vec<Seen>,
}

/// The pse of a sequence and a head, for its query `i` of `queries` and its key `j`, as it joins the scaled score.
fn bias(args: &Training<&Array>, [b, n, i, j]: [usize; 4], queries: usize) -> Expected {
    let Some(pse) = args.pse else { return Expected::exact(0.0) };
    if args.pse_type >= 2 {
        let position =
            |start: Option<&[i64]>, index| i128::from(start.map_or(0, |start| start[0])) + index as i128;
        let distance = (position(args.q_start, i) - position(args.kv_start, j)).abs() as f64;
        let distance = if args.pse_type == 3 { distance.sqrt() } else { distance };
        return Expected::exact(-pse.at(&[b, n]) * distance).rounded(F32).rounded(F32).rounded(F32);
    }
    let rows = pse.shape[2];
    let is_compressed = args.q_ends.is_some() || (1 < rows && rows < queries);
    let element = if is_compressed { [b, n, rows - 1, pse.width() - 1 - (i - j)] } else { [b, n, i, j] };
    Expected::exact(pse.at(&element) * if args.pse_type == 1 { args.scale } else { 1.0 })
}

fn queries(args: &Training<&Array>) -> Vec<Query> {
    let (layout, heads) = (args.layout.name(), args.heads);
    let size = features(layout, args.q, heads, [0; 3]).len();
    let kv_heads = if layout.ends_with('H') { args.k.width() / size } else { extent(layout, args.k, 'N') };
    let run = |ends: &[i64], b: usize| {
        (if b == 0 || ends[b] == 0 { 0 } else { ends[b - 1] as usize }, ends[b] as usize)
    };
    let by_token = args.statistics_layout.name() == "same_as_input";
    let (mut queries, mut bit) = (Vec::new(), 0);
    for b in 0..args.q_ends.as_ref().map_or_else(|| extent(layout, args.q, 'B'), |ends| ends.len()) {
        let [(q_first, q_end), (k_first, k_end)] =
            [(&args.q_ends, args.q), (&args.kv_ends, args.k)].map(|(ends, array)| {
                ends.as_ref().map_or_else(|| (0, extent(layout, array, 'S')), |ends| run(ends, b))
            });
        let (sq, skv) = (q_end - q_first, k_end - k_first);
        let all_queries = args.q_ends.and_then(|ends| ends.iter().max()).map_or(0, |&end| end as usize);
        let mode = match args.mode {
            7 if q_end < all_queries => 3,
            8 if q_first > 0 => 2,
            7 | 8 => 4,
            mode => mode,
        };
        for (n, i) in (0..heads).flat_map(|n| (0..sq).map(move |i| (n, i))) {
            let (index, mut seen) = ([b, n, q_first + i], Vec::new());
            for j in 0..skv {
                let bounds =
                    [args.pre, args.next, args.prefix.iter().flat_map(|prefix| prefix.get(b)).copied().sum()];
                let kept = args
                    .drop_mask
                    .map_or(1.0, |bits| f64::from(bits.data[bit / 8] as u8 >> (bit % 8) & 1) / args.keep);
                bit += 1;
                if given(args.mask, mode).is_none_or(|mask| {
                    sees(mode, bounds, [i, j], [sq, skv], || mask.at(&[b, n, i, j]) != 0.0)
                }) {
                    let rows = [args.k, args.v].map(|array| {
                        features(layout, array, kv_heads, [b, n / (heads / kv_heads), k_first + j])
                    });
                    let product = dot(
                        &args.q.data[features(layout, args.q, heads, index)],
                        args.k.data[rows[0].clone()].to_vec(),
                    );
                    seen.push(Seen {
                        key: j,
                        rows,
                        score: Expected::sum([product.times(args.scale), bias(args, [b, n, i, j], sq)]),
                        kept,
                    });
                }
            }
            let stored = 8 * match layout {
                "TND" if by_token => (q_first + i) * heads + n,
                "TND" => q_first * heads + n * sq + i,
                _ => (b * heads + n) * sq + i,
            };
            queries.push(Query { index, stored, has_keys: skv > 0, seen });
        }
    }
    queries
}

pub(crate) fn forward(values: &ForwardValues, results: &mut Results) {
    let args = &training!(values);
    let ForwardValues { out, max, .. } = *values;
    for (field, array) in [("out", out), ("max", max), ("sum", max)] {
        results.put(field, 0, vec![0.0; array.data.len()]);
    }
    for Query { index, stored, has_keys, mut seen } in queries(args) {
        // A score of -inf hides its key.
        seen.retain(|seen| seen.score.value != f64::NEG_INFINITY);
        let softmax = Softmax::new(&Vec::from_iter(seen.iter().map(|seen| seen.score)), None);
        let row = features(args.layout.name(), out, args.heads, index);
        let terms = |d: usize| {
            softmax.probabilities.iter().zip(&seen).map(move |(p, seen)| {
                p.rounded(out.dtype).times(seen.kept * args.v.data[seen.rows[1].start + d])
            })
        };
        results.put("out", row.start, (0..row.len()).map(|d| Expected::sum(terms(d))));
        let statistics = match (seen.is_empty(), has_keys || args.q_ends.is_none()) {
            (false, _) => [softmax.greatest, softmax.total],
            (true, true) => [f32::MIN, f32::MAX].map(|limit| Expected::exact(limit.into())),
            (true, false) => [Expected::exact(0.0); 2],
        };
        results.put("max", stored, [statistics[0]; 8]);
        results.put("sum", stored, [statistics[1]; 8]);
    }
}

pub(crate) fn backward(values: &BackwardValues, results: &mut Results) {
    let args = &training!(values);
    let BackwardValues { dy, out, max, sum, dpse, .. } = *values;
    let dpse = dpse.filter(|dpse| !dpse.data.is_empty() && args.pse.is_some());
    let is_alibi = |dpse: &Array| {
        let queries = || extent(args.layout.name(), args.q, 'S');
        args.pse_type >= 2
            || args.q_ends.is_some()
            || dpse.shape.iter().rev().nth(1) == Some(&1024) && queries() > 1024
    };
    let learnt = dpse.filter(|dpse| !is_alibi(dpse));
    let mut of_pse = vec![Vec::new(); learnt.map_or(0, |dpse| dpse.data.len())];
    let (layout, dtype, dy_is_finite) = (args.layout.name(), dy.dtype, dy.is_finite());
    // Whether a forward pass of finite numbers could have saved these statistics.
    let mut is_sound =
        [args.q, args.k, args.v, out, max, sum].into_iter().chain(args.pse).all(Array::is_finite);
    let [mut dq, mut dk, mut dv] = [args.q, args.k, args.v].map(|array| vec![Vec::new(); array.data.len()]);
    for Query { index, stored, seen, .. } in queries(args) {
        let (q, row) = (features(layout, args.q, args.heads, index), features(layout, dy, args.heads, index));
        let (dy, out) = (&dy.data[row.clone()], &out.data[row]);
        for Seen { key, rows: [k, v], score, kept } in seen {
            let p = probability(score, [max.data[stored], sum.data[stored]], 0.0);
            is_sound &= p.value <= 1.0 && sum.data[stored] > 0.0;
            let difference = Expected::sum([
                dot(dy, args.v.data[v.clone()].to_vec()).times(kept),
                dot(dy, out.to_vec()).times(-1.0),
            ]);
            let ds = p.times(difference).rounded(dtype).times(args.scale);
            if let Some(dpse) = learnt {
                let place = index
                    .iter()
                    .chain([&key])
                    .zip(&dpse.shape)
                    .fold(0, |flat, (i, extent)| flat * extent + i % extent);
                of_pse[place].push(p.times(difference).rounded(dtype).times(if args.pse_type == 1 {
                    args.scale
                } else {
                    1.0
                }));
            }
            v.zip(dy).for_each(|(v, dy)| dv[v].push(p.rounded(dtype).times(kept * dy)));
            for (q, k) in q.clone().zip(k) {
                dq[q].push(ds.times(args.k.data[k]));
                dk[k].push(ds.times(args.q.data[q]));
            }
        }
    }
    if let Some(dpse) = dpse.filter(|dpse| is_alibi(dpse)) {
        results.put("dpse", 0, vec![f64::NAN; dpse.data.len()]);
    }
    for (field, terms) in
        [("dq", dq), ("dk", dk), ("dv", dv)].into_iter().chain(learnt.map(|_| ("dpse", of_pse)))
    {
        let sums =
            terms.into_iter().map(Expected::sum).map(|sum| if dy_is_finite { sum } else { sum.or_spoilt() });
        results.put(field, 0, sums.map(|sum| if is_sound { sum } else { Expected::ANY }));
    }
}

/// Makes a call of one pass, with 4 heads over 2, from a layout and B, Sq and Skv.
type Pass = fn(&mut Draw, &'static str, [usize; 3]) -> Case;

/// The shapes of a sample's tensors.
struct Shapes {
    q: Vec<usize>,
    k: Vec<usize>,
    v: Vec<usize>,
    out: Vec<usize>,
    statistics: Vec<usize>,
}

fn inputs(draw: &mut Draw, layout: &'static str, [batch, queries, keys]: [usize; 3]) -> (Case, Shapes) {
    let [q, k, v, out] = [[4, queries, 12], [2, keys, 12], [2, keys, 7], [4, queries, 7]]
        .map(|[n, s, d]| shape(layout, [batch, n, s, d]));
    let statistics = shape(if layout == "TND" { "TND" } else { "BNSD" }, [batch, 4, queries, 8]);
    let case = case! {
        q: draw.floats(&q), k: draw.floats(&k), v: draw.floats(&v), scale: 0.2, heads: 4, layout: layout,
    };
    (case, Shapes { q, k, v, out, statistics })
}

pub(crate) fn forward_samples(draw: &mut Draw) -> Vec<Case> {
    samples(draw, |draw, layout, extents| {
        let (case, Shapes { out, statistics, .. }) = inputs(draw, layout, extents);
        case!(case; max: draw.output(F32, &statistics), sum: draw.output(F32, &statistics), out: draw.result(&out))
    })
}

/// Their statistics are only plausible.
pub(crate) fn backward_samples(draw: &mut Draw) -> Vec<Case> {
    let pass: Pass = |draw, layout, extents| {
        let (case, Shapes { q, k, v, out, statistics }) = inputs(draw, layout, extents);
        case! {
            case; dy: draw.floats(&out), out: draw.floats(&out),
            max: draw.between(F32, &statistics, 3.4, 3.6), sum: draw.between(F32, &statistics, 1.0, 2.0),
            dq: draw.result(&q), dk: draw.result(&k), dv: draw.result(&v),
        }
    };
    let mut cases = samples(draw, pass);
    for (pse, pse_type) in [([1, 4, 3, 5], None), ([2, 1, 1, 5], Some(0))] {
        cases.push(case!(pass(draw, "BSH", [2, 3, 5]); pse: draw.floats(&pse), dpse: draw.result(&pse), pse_type: pse_type));
    }
    cases
}

fn samples(draw: &mut Draw, pass: Pass) -> Vec<Case> {
    // Up to 8 queries take the kernel for few columns.
    let padded = |draw: &mut Draw, layout, queries, keys| pass(draw, layout, [2, queries, keys]);
    let packed = |draw: &mut Draw| case!(pass(draw, "TND", [1, 16, 19]); q_ends: vec![3, 3, 13, 15], kv_ends: vec![7, 9, 18, 18]);
    let bits = |draw: &mut Draw| draw.integers(U8, &[120], 0..256);
    vec![
        case!(padded(draw, "BSH", 3, 5); mode: 3, pre: 0, next: 0),
        case!(padded(draw, "BSH", 3, 5); mask: template(draw), next: 0, prefix: vec![1]),
        case!(padded(draw, "BNSD", 0, 2); drop_mask: draw.integers(U8, &[0], 0..256), keep: 0.6),
        case! {
            padded(draw, "SBH", 9, 11);
            mask: mask(draw, U8, &[2, 1, 9, 11]), pre: 4, next: 1, pse: draw.floats(&[2, 4, 1, 11]),
        },
        case! {
            padded(draw, "BSND", 5, 7);
            mask: mask(draw, Bool, &[5, 7]), mode: 1, next: 0, drop_mask: bits(draw), keep: 0.6,
        },
        case! {
            padded(draw, "BNSD", 10, 7);
            mask: template(draw), mode: 3, pse: draw.floats(&[1, 4, 10, 7]), pse_type: 0,
        },
        case! {
            padded(draw, "BNSD", 9, 13);
            mask: template(draw), mode: 4, pre: 5, next: -2, drop_mask: bits(draw), keep: 0.6,
        },
        case!(padded(draw, "BSH", 4, 6); mask: mask(draw, Bool, &[2, 4, 4, 6]), mode: 5, prefix: vec![5, 0]),
        case! {
            padded(draw, "SBH", 9, 6);
            pse: draw.between(F32, &[4], 0.0, 0.5), pse_type: 2, q_start: vec![3],
        },
        case! {
            padded(draw, "BNSD", 3, 7);
            mask: template(draw), mode: 3, pse: draw.between(F32, &[2, 4], 0.0, 0.5), pse_type: 3,
            q_start: vec![9], kv_start: vec![6],
        },
        case!(packed(draw); mask: template(draw), mode: 2, drop_mask: bits(draw), keep: 0.8),
        case!(packed(draw); mask: template(draw), mode: 6, prefix: vec![6, 1, 4, 0]),
        case!(packed(draw); mask: mask(draw, U8, &[10, 9]), statistics_layout: "same_as_input"),
        case! {
            packed(draw);
            q_ends: vec![3, 13, 13], kv_ends: vec![5, 17, 19], mask: template(draw), mode: 7, pre: 6, next: -2,
            drop_mask: bits(draw), keep: 0.8,
        },
        case! {
            packed(draw);
            q_ends: vec![0, 3, 13], kv_ends: vec![0, 5, 17], mask: template(draw), mode: 8, pre: 5, next: -1,
        },
        case! {
            packed(draw);
            q_ends: vec![3, 13, 0], kv_ends: vec![3, 13, 0], mask: template(draw), mode: 2,
            pse: draw.floats(&[3, 4, 11, 11]),
        },
    ]
}
