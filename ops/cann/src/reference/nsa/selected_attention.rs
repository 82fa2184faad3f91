use opwright_core::DType::{F32, I32};
use opwright_core::reference::{Array, Expected};
use opwright_core::{Draw, Tensor};

use super::{Attention, Heads, decoding_sample, runs, slots, training_sample};
use crate::host::nsa::selected_attention::{
    SelectedAttentionGradValues, SelectedAttentionInferValues, SelectedAttentionValues,
};
use crate::reference::attention::{dot, probability};
use crate::reference::{Case, Results, Samples, case};

/// Those of a sequence's `keys` that are in the listed blocks.
fn selected(keys: &[usize], blocks: &[f64], block_size: usize) -> Vec<usize> {
    let keys_of = |&block: &f64| keys.chunks(block_size).nth(block as usize).filter(|_| block >= 0.0);
    blocks.iter().filter_map(keys_of).flatten().copied().collect()
}

/// One head of one packed query.
struct Query {
    token: usize,
    head: usize,
    seen: Vec<usize>,
}

fn queries(
    attention: &Attention,
    [q_ends, kv_ends]: [&[i64]; 2],
    blocks: &Array,
    block_size: usize,
) -> Vec<Query> {
    let mut queries = Vec::new();
    for (tokens, keys) in runs(q_ends).into_iter().zip(runs(kv_ends)) {
        let keys = Vec::from_iter(keys);
        for (token, head) in tokens.flat_map(|token| (0..attention.q.count).map(move |head| (token, head))) {
            let list = Heads::packed(blocks).at(token, attention.kv_head(head));
            queries.push(Query { token, head, seen: selected(&keys, list, block_size) });
        }
    }
    queries
}

pub(crate) fn forward(args: &SelectedAttentionValues, results: &mut Results) {
    for (field, array) in [("out", args.out), ("max", args.max), ("sum", args.sum)] {
        results.put(field, 0, vec![0.0; array.data.len()]);
    }
    let attention = Attention::packed([args.q, args.k, args.v], args.scale);
    for Query { token, head, seen } in
        queries(&attention, [&args.q_ends, &args.kv_ends], args.blocks, args.block_size)
    {
        let attended = attention.attend(token, head, &seen);
        let row = token * args.heads + head;
        let [max, sum] = attended.statistics();
        results.put("max", 8 * row, max);
        results.put("sum", 8 * row, sum);
        results.put("out", row * attention.v.size, attended.out);
    }
}

pub(crate) fn backward(args: &SelectedAttentionGradValues, results: &mut Results) {
    let attention @ Attention { q, k, v, scale } = &Attention::packed([args.q, args.k, args.v], args.scale);
    let dtype = args.q.dtype;
    // Whether a forward pass of finite numbers could have saved these statistics.
    let mut is_sound =
        [args.q, args.k, args.v, args.result, args.max, args.sum].into_iter().all(Array::is_finite);
    let [mut of_q, mut of_k, mut of_v] =
        [args.q, args.k, args.v].map(|array| vec![Vec::new(); array.data.len()]);
    for Query { token, head, seen } in
        queries(attention, [&args.q_ends, &args.kv_ends], args.blocks, args.block_size)
    {
        let [grad, result, max, sum] =
            [args.grad, args.result, args.max, args.sum].map(|array| Heads::packed(array).at(token, head));
        let kv_head = attention.kv_head(head);
        for key in seen {
            let p = probability(attention.score(token, head, key), [max[0], sum[0]], 0.0);
            is_sound &= p.value <= 1.0 && sum[0] > 0.0;
            let difference = Expected::sum([
                dot(grad, v.at(key, kv_head).to_vec()),
                dot(grad, result.to_vec()).times(-1.0),
            ]);
            let of_score = p.times(difference).rounded(dtype).times(*scale);
            v.place(key, kv_head)
                .zip(grad)
                .for_each(|(at, &grad)| of_v[at].push(p.rounded(dtype).times(grad)));
            for (in_q, in_k) in q.place(token, head).zip(k.place(key, kv_head)) {
                of_q[in_q].push(of_score.times(args.k.data[in_k]));
                of_k[in_k].push(of_score.times(args.q.data[in_q]));
            }
        }
    }
    let grad_is_finite = args.grad.is_finite();
    let sum = |terms| match (is_sound, grad_is_finite) {
        (true, true) => Expected::sum(terms),
        (true, false) => Expected::sum(terms).or_spoilt(),
        (false, _) => Expected::ANY,
    };
    for (field, terms) in [("grad_q", of_q), ("grad_k", of_k), ("grad_v", of_v)] {
        results.put(field, 0, terms.into_iter().map(sum));
    }
}

pub(crate) fn inference(args: &SelectedAttentionInferValues, results: &mut Results) {
    let SelectedAttentionInferValues { heads, kv_heads, .. } = *args;
    let attention = Attention::paged(
        [args.q, args.k_cache, args.v_cache],
        args.layout.name(),
        [heads, kv_heads],
        args.scale,
    );
    for (sequence, &length) in args.lengths[..args.q.shape[0]].iter().enumerate() {
        let keys = slots(args.block_table, sequence, length, args.page_size);
        for head in 0..heads {
            let list = args.blocks.row(sequence * kv_heads + attention.kv_head(head));
            let list = list.split(|&block| block == -1.0).next().unwrap_or_default();
            let attended = attention.attend(sequence, head, &selected(&keys, list, args.block_size));
            results.put("out", (sequence * heads + head) * attention.v.size, attended.out);
        }
    }
}

const BLOCK_SIZE: usize = 4;
const COUNT: usize = 3;

/// For tokens whose sequences have so many keys, lists in random order that end in -1 where there are too few blocks.
fn lists(draw: &mut Draw, keys: &[usize]) -> Tensor {
    let mut blocks = Vec::new();
    for keys in keys.iter().flat_map(|keys| [keys; 2]) {
        let order = draw.permutation(keys.div_ceil(BLOCK_SIZE));
        blocks.extend((0..COUNT).map(|place| order.get(place).map_or(-1, |&block| block as i64)));
    }
    draw.exactly(I32, &[keys.len(), 2, COUNT], &blocks)
}

/// The ends of the queries and of the keys, and the rows past them.
const BATCHES: [([&[i64]; 2], usize); 3] =
    [([&[0], &[0]], 0), ([&[6, 9], &[16, 36]], 0), ([&[3, 3, 13, 15], &[6, 9, 28, 28]], 1)];

/// With its numbers of queries and of keys.
fn packed(draw: &mut Draw, (ends @ [q_ends, kv_ends], spare): ([&[i64]; 2], usize)) -> (Case, [usize; 2]) {
    let (case, tokens) = training_sample(draw, ends, spare);
    let sequences = runs(q_ends).into_iter().zip(runs(kv_ends));
    let mut keys: Vec<_> = sequences.flat_map(|(tokens, keys)| tokens.map(move |_| keys.len())).collect();
    keys.resize(tokens, 0);
    let case =
        case!(case; blocks: lists(draw, &keys), block_size: BLOCK_SIZE, count: COUNT, mode: 2 * (1 - spare));
    (case, [tokens, kv_ends[kv_ends.len() - 1] as usize + spare])
}

pub(crate) fn forward_samples(draw: &mut Draw) -> Vec<Case> {
    let sample = |batch| {
        let (case, [tokens, _]) = packed(draw, batch);
        case! {
            case; max: draw.output(F32, &[tokens, 4, 8]), sum: draw.output(F32, &[tokens, 4, 8]),
            out: draw.result(&[tokens, 4, 7]),
        }
    };
    BATCHES.map(sample).into()
}

/// Their statistics are only plausible.
pub(crate) fn backward_samples(draw: &mut Draw) -> Vec<Case> {
    let sample = |batch| {
        let (case, [tokens, keys]) = packed(draw, batch);
        case! {
            case; result: draw.floats(&[tokens, 4, 7]), grad: draw.floats(&[tokens, 4, 7]),
            max: draw.between(F32, &[tokens, 4, 8], 3.4, 3.6), sum: draw.between(F32, &[tokens, 4, 8], 1.0, 2.0),
            grad_q: draw.result(&[tokens, 4, 12]), grad_k: draw.result(&[keys, 2, 12]), grad_v: draw.result(&[keys, 2, 7]),
        }
    };
    BATCHES.map(sample).into()
}

pub(crate) fn inference_samples(draw: &mut Draw) -> Vec<Case> {
    let sample = |draw: &mut Draw, layout, lengths: &[i64]| {
        let keys: Vec<_> = lengths.iter().map(|&length| length as usize).collect();
        case!(decoding_sample(draw, layout, lengths); blocks: lists(draw, &keys), block_size: BLOCK_SIZE, count: COUNT)
    };
    // What follows a -1 is not read.
    let ended = draw.exactly(I32, &[1, 1, 2, COUNT], &[4, -1, 0, -1, 99, 1]);
    vec![
        sample(draw, "TND", &[]),
        sample(draw, "TND", &[23, 0, 1]),
        sample(draw, "BSH", &[9, 30]),
        case!(sample(draw, "BSND", &[17]); blocks: ended),
    ]
}
