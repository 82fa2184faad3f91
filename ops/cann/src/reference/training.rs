use opwright_core::DType::{Bool, F32, U8};
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::attention::{Softmax, dot, extent, features, mask, probability, sees, shape, template};
use super::{Case, Results, Samples, case};
use crate::host::attention::training::TrainingValues;

/// One key that a query sees.
struct Seen {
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

fn queries(args: &TrainingValues) -> Vec<Query> {
    let (layout, heads) = (args.layout.name(), args.heads);
    let size = features(layout, args.q, heads, [0; 3]).len();
    let kv_heads = if layout.ends_with('H') { args.k.width() / size } else { extent(layout, args.k, 'N') };
    let run = |ends: &[i64], b: usize| (if b == 0 { 0 } else { ends[b - 1] as usize }, ends[b] as usize);
    let by_token =
        [args.statistics_layout, args.saved_layout].iter().any(|layout| layout.name() == "same_as_input");
    let (mut queries, mut bit) = (Vec::new(), 0);
    for b in 0..args.q_ends.as_ref().map_or_else(|| extent(layout, args.q, 'B'), |ends| ends.len()) {
        let [(q_first, q_end), (k_first, k_end)] =
            [(&args.q_ends, args.q), (&args.kv_ends, args.k)].map(|(ends, array)| {
                ends.as_ref().map_or_else(|| (0, extent(layout, array, 'S')), |ends| run(ends, b))
            });
        let (sq, skv) = (q_end - q_first, k_end - k_first);
        for (n, i) in (0..heads).flat_map(|n| (0..sq).map(move |i| (n, i))) {
            let (index, mut seen) = ([b, n, q_first + i], Vec::new());
            for j in 0..skv {
                let bounds =
                    [args.pre, args.next, args.prefix.iter().flat_map(|prefix| prefix.get(b)).copied().sum()];
                let kept = args
                    .drop_mask
                    .map_or(1.0, |bits| f64::from(bits.data[bit / 8] as u8 >> (bit % 8) & 1) / args.keep);
                bit += 1;
                if args.mask.is_none_or(|mask| {
                    sees(args.mode, bounds, [i, j], [sq, skv], || mask.at(&[b, n, i, j]) != 0.0)
                }) {
                    let rows = [args.k, args.v].map(|array| {
                        features(layout, array, kv_heads, [b, n / (heads / kv_heads), k_first + j])
                    });
                    let product = dot(
                        &args.q.data[features(layout, args.q, heads, index)],
                        args.k.data[rows[0].clone()].to_vec(),
                    );
                    let pse = args.pse.map_or(0.0, |pse| pse.at(&[b, n, i, j]))
                        * if args.pse_type == 1 { args.scale } else { 1.0 };
                    seen.push(Seen {
                        rows,
                        score: Expected::sum([product.times(args.scale), pse.into()]),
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

pub(crate) fn training(args: &TrainingValues, results: &mut Results) {
    match (args.out.zip(args.max), args.dy.zip(args.saved_out), args.saved_max.zip(args.saved_sum)) {
        (Some((out, max)), ..) => forward(args, [out, max], results),
        (_, Some((dy, out)), Some((max, sum))) => backward(args, [dy, out, max, sum], results),
        _ => unreachable!("a version has one pass or the other"),
    }
}

fn forward(args: &TrainingValues, [out, max]: [&Array; 2], results: &mut Results) {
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

fn backward(args: &TrainingValues, [dy, out, max, sum]: [&Array; 4], results: &mut Results) {
    let (layout, dtype, dy_is_finite) = (args.layout.name(), dy.dtype, dy.is_finite());
    // Whether a forward pass of finite numbers could have saved these statistics.
    let mut is_sound =
        [args.q, args.k, args.v, out, max, sum].into_iter().chain(args.pse).all(Array::is_finite);
    let [mut dq, mut dk, mut dv] = [args.q, args.k, args.v].map(|array| vec![Vec::new(); array.data.len()]);
    for Query { index, stored, seen, .. } in queries(args) {
        let (q, row) = (features(layout, args.q, args.heads, index), features(layout, dy, args.heads, index));
        let (dy, out) = (&dy.data[row.clone()], &out.data[row]);
        for Seen { rows: [k, v], score, kept } in seen {
            let p = probability(score, [max.data[stored], sum.data[stored]], 0.0);
            is_sound &= p.value <= 1.0 && sum.data[stored] > 0.0;
            let difference = Expected::sum([
                dot(dy, args.v.data[v.clone()].to_vec()).times(kept),
                dot(dy, out.to_vec()).times(-1.0),
            ]);
            let ds = p.times(difference).rounded(dtype).times(args.scale);
            v.zip(dy).for_each(|(v, dy)| dv[v].push(p.rounded(dtype).times(kept * dy)));
            for (q, k) in q.clone().zip(k) {
                dq[q].push(ds.times(args.k.data[k]));
                dk[k].push(ds.times(args.q.data[q]));
            }
        }
    }
    for (field, terms) in [("dq", dq), ("dk", dk), ("dv", dv)] {
        let sums =
            terms.into_iter().map(Expected::sum).map(|sum| if dy_is_finite { sum } else { sum.or_spoilt() });
        results.put(field, 0, sums.map(|sum| if is_sound { sum } else { Expected::ANY }));
    }
}

/// A forward or a backward call of 4 heads over 2. The latter's statistics are only plausible.
fn sample(draw: &mut Draw, backward: bool, layout: &'static str, [batch, queries, keys]: [usize; 3]) -> Case {
    let [q, k, v, out] = [[4, queries, 12], [2, keys, 12], [2, keys, 7], [4, queries, 7]]
        .map(|[n, s, d]| shape(layout, [batch, n, s, d]));
    let stored = shape(if layout == "TND" { "TND" } else { "BNSD" }, [batch, 4, queries, 8]);
    let case = case! {
        q: draw.floats(&q), k: draw.floats(&k), v: draw.floats(&v), scale: 0.2, heads: 4, layout: layout,
    };
    if !backward {
        return case! {
            case;
            max: draw.output(F32, &stored), sum: draw.output(F32, &stored), out: draw.result(&out),
        };
    }
    case! {
        case; dy: draw.floats(&out), saved_out: draw.floats(&out),
        saved_max: draw.between(F32, &stored, 3.4, 3.6), saved_sum: draw.between(F32, &stored, 1.0, 2.0),
        dq: draw.result(&q), dk: draw.result(&k), dv: draw.result(&v),
    }
}

pub(crate) fn samples(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for backward in [false, true] {
        // Up to 8 queries take the kernel for few columns.
        let padded =
            |draw: &mut Draw, layout, queries, keys| sample(draw, backward, layout, [2, queries, keys]);
        let packed = |draw: &mut Draw| {
            case! {
                sample(draw, backward, "TND", [1, 16, 19]);
                q_ends: vec![3, 3, 13, 15], kv_ends: vec![7, 9, 18, 18],
            }
        };
        let bits = |draw: &mut Draw| draw.integers(U8, &[120], 0..256);
        let order = |case: Case| {
            if backward {
                case!(case; saved_layout: "same_as_input")
            } else {
                case!(case; statistics_layout: "same_as_input")
            }
        };
        cases.extend([
            case!(padded(draw, "BSH", 3, 5); mode: 3, pre: 0, next: 0),
            case!(padded(draw, "BNSD", 0, 2); mode: 0),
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
            case! {
                padded(draw, "BSH", 4, 6);
                mask: mask(draw, Bool, &[2, 4, 4, 6]), mode: 5, prefix: vec![5, 0],
            },
            case!(packed(draw); mask: template(draw), mode: 2, drop_mask: bits(draw), keep: 0.8),
            case!(packed(draw); mask: template(draw), mode: 6, prefix: vec![6, 1, 4, 0]),
            case!(order(packed(draw)); mask: mask(draw, U8, &[10, 9])),
        ]);
    }
    cases
}
