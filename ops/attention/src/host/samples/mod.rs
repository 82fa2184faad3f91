pub(super) mod block_sparse;
mod latent;
pub(super) mod window_pool;

use opwright_core::reference::Array;
use opwright_core::{DType, Draw, Tensor};

pub(super) use self::latent::{latent_attention, top_keys};
use super::spec::{Batch, Dropout, Options, Spec};
use crate::kernel::reference;
use crate::{Attention, AttentionBackward, PagedAttention, VarlenAttention, VarlenAttentionBackward};

/// B, heads, kv_heads, Lq, Lk, D and Dv.
type Shape = [usize; 7];

/// Lq times the group size chooses the kernel at 16, or sooner with up to 64 keys, and ends the splitting of keys at 128. Keys go
/// by blocks of 128 or 192, and by chunks of 512 or 768.
const SHAPES: [Shape; 16] = [
    [0, 2, 1, 3, 4, 8, 8],
    [1, 2, 2, 3, 0, 8, 8],
    [1, 2, 1, 20, 0, 4, 4],
    [1, 1, 1, 2, 5, 0, 3],
    [1, 1, 1, 18, 5, 3, 0],
    [1, 1, 1, 1, 1, 1, 1],
    [2, 4, 1, 1, 129, 32, 80],
    [1, 8, 1, 1, 513, 16, 16],
    [2, 2, 2, 7, 63, 46, 17],
    [1, 4, 2, 8, 577, 5, 7],
    [1, 1, 1, 17, 9, 15, 33],
    [1, 6, 2, 6, 769, 4, 6],
    [2, 2, 1, 32, 192, 16, 8],
    [1, 1, 1, 129, 193, 33, 16],
    [1, 3, 1, 100, 215, 8, 5],
    [2, 4, 2, 6, 64, 8, 20],
];

/// Six calls on each shape.
fn unbiased(draw: &mut Draw) -> Vec<Attention<Tensor>> {
    let mut cases = Vec::new();
    for (index, shape @ [batch, heads, _, queries, keys, ..]) in SHAPES.into_iter().enumerate() {
        let plain = |draw: &mut Draw| random(draw, shape).return_lse(true);
        let masks: [&[usize]; 4] =
            [&[batch, heads, queries, keys], &[batch, 1, 1, keys], &[queries, keys], &[heads, queries, 1]];
        let visible = draw
            .tensor(DType::Bool, masks[index % 4], |draw, i| f64::from(draw.below(3) > 0 && i % 400 < 250));
        let dtype = [draw.dtype, DType::F32][index % 2];
        let added = draw.tensor(dtype, masks[(index + 2) % 4], |draw, _| match draw.below(4) {
            0 => f64::NEG_INFINITY,
            _ => 3.0 * draw.number(),
        });
        cases.extend([
            random(draw, shape),
            counting(draw, shape).causal(true),
            counting(draw, shape).causal(true).window(1 + keys / 3),
            plain(draw).causal(true).causal_offset([0, -2, 3][index % 3]).scale([-0.4, 0.0, 1.5][index % 3]),
            plain(draw).mask(visible).causal(index % 2 == 0),
            plain(draw).mask(added).softcap(2.0).sinks(draw.parameter(&[heads])),
        ]);
    }
    cases
}

/// Calls with a position bias, whose tables are shorter and longer than a vector, and than the sequences.
fn biased(draw: &mut Draw) -> Vec<Attention<Tensor>> {
    let case = |(index, shape @ [_, heads, _, queries, keys, ..]): (usize, Shape)| {
        let table = draw.parameter(&[heads, 2 * [0, 3, 20, 300][index % 4] + 1]);
        let slopes = draw.scaled(&[heads], 0.25);
        let call = random(draw, shape).return_lse(true);
        match index % 5 {
            0 => call.alibi_slopes(slopes).causal(true),
            1 => call.relative_bias(table).causal_offset(-3).mask(draw.floats(&[queries, keys])),
            2 => call.relative_bias(table).alibi_slopes(slopes).softcap(2.0),
            3 => call.relative_bias(band(draw, heads)),
            _ => call.relative_bias(table).causal(true),
        }
    };
    SHAPES.into_iter().enumerate().map(case).collect()
}

/// Calls with dropout, on both kernels and with keys in chunks.
fn dropping(draw: &mut Draw) -> Vec<Attention<Tensor>> {
    let calls = [
        counting(draw, SHAPES[7]).dropout(0.5),
        counting(draw, SHAPES[13]).dropout(0.1).causal(true).window(70),
        random(draw, SHAPES[12]).dropout(0.3).softcap(2.0).sinks(draw.parameter(&[2])),
        random(draw, SHAPES[10]).dropout(1.0),
    ];
    calls.into_iter().zip(-1..).map(|(call, seed)| call.seed(draw.indices(&[1], &[seed]))).collect()
}

/// A relative bias that hides the keys over nine positions away.
fn band(draw: &mut Draw, heads: usize) -> Tensor {
    draw.tensor(
        draw.dtype,
        &[heads, 21],
        |draw, i| if i % 21 % 20 == 0 { f64::NEG_INFINITY } else { draw.number() },
    )
}

/// A gate for the output of a call with these queries and values.
fn gate(draw: &mut Draw, q: &Tensor, v: &Tensor) -> Tensor {
    let dtype = [q.dtype(), DType::F32][draw.below(2)];
    draw.tensor(dtype, &[&q.shape()[..q.rank() - 1], &[v.width()]].concat(), |draw, _| 4.0 * draw.number())
}

pub(super) fn attention(draw: &mut Draw) -> Vec<Attention<Tensor>> {
    let mut cases = biased(draw);
    for call in cases.iter_mut().step_by(2) {
        call.gate = Some(gate(draw, &call.q, &call.v));
    }
    cases.extend(unbiased(draw));
    cases.extend(dropping(draw));
    cases
}

fn random(
    draw: &mut Draw,
    [batch, heads, kv_heads, queries, keys, size, value_size]: Shape,
) -> Attention<Tensor> {
    let (q, k) =
        (draw.scaled(&[batch, heads, queries, size], 4.0), draw.floats(&[batch, kv_heads, keys, size]));
    Attention::new(q, k, draw.floats(&[batch, kv_heads, keys, value_size]))
}

/// Equal scores, and values that are zero but for one key in every few dozen of each feature. A key
/// that is dropped or wrongly seen then moves some feature by far more than the tolerance.
fn counting(draw: &mut Draw, shape @ [.., value_size]: Shape) -> Attention<Tensor> {
    let Attention { q, k, v, .. } = random(draw, shape);
    let marks =
        draw.tensor(draw.dtype, v.shape(), |_, i| f64::from((i / value_size) % value_size == i % value_size));
    Attention::new(draw.scaled(q.shape(), 0.0), k, marks).return_lse(true)
}

/// Heads, kv_heads, D and Dv, then each sequence's queries and keys.
type Sizes = ([usize; 4], &'static [(usize, usize)]);

/// One batch has every kernel.
const BATCHES: [Sizes; 7] = [
    ([2, 1, 4, 4], &[]),
    ([2, 2, 5, 3], &[(1, 0), (1, 1), (1, 17)]),
    ([8, 4, 16, 32], &[(1, 129), (1, 600), (1, 64)]),
    ([1, 1, 46, 46], &[(1, 2), (1, 131)]),
    ([20, 1, 24, 16], &[(1, 70), (1, 800)]),
    ([4, 2, 8, 16], &[(0, 5), (3, 520), (70, 70), (2, 0), (9, 200), (1, 33)]),
    ([3, 3, 7, 9], &[(5, 3), (17, 40)]),
];

fn ends(draw: &mut Draw, counts: impl Iterator<Item = usize>) -> (Tensor, usize) {
    let (mut ends, mut total) = (Vec::new(), 0);
    for count in counts {
        total += count;
        ends.push(total as i64);
    }
    (draw.indices(&[ends.len()], &ends), total)
}

/// The same few sets of options on any form of attention.
macro_rules! with_options {
    ($draw:ident, $heads:expr, $values:ident, $call:expr) => {
        [
            $call,
            {
                let mut call = $call
                    .relative_bias($draw.parameter(&[$heads, 41]))
                    .alibi_slopes($draw.scaled(&[$heads], 0.1));
                call.gate = Some(gate($draw, &call.q, &call.$values));
                call
            },
            $call.causal(true).window(50).return_lse(true),
            $call
                .causal(true)
                .causal_offset(2)
                .scale(-0.4)
                .softcap(2.0)
                .sinks($draw.parameter(&[$heads]))
                .return_lse(true),
        ]
    };
}

pub(super) fn varlen_attention(draw: &mut Draw) -> Vec<VarlenAttention<Tensor>> {
    let mut cases = Vec::new();
    for (index, ([heads, kv_heads, size, value_size], sequences)) in BATCHES.into_iter().enumerate() {
        let call = |draw: &mut Draw| {
            let (q_ends, queries) = ends(draw, sequences.iter().map(|sequence| sequence.0));
            let (kv_ends, keys) = ends(draw, sequences.iter().map(|sequence| sequence.1));
            // Every other batch has rows past its last sequence.
            let q = draw.scaled(&[queries + index % 2, heads, size], 4.0);
            let [k, v] = [size, value_size].map(|width| draw.floats(&[keys + index % 2, kv_heads, width]));
            VarlenAttention::new(q, k, v, q_ends, kv_ends)
        };
        cases.extend(with_options!(draw, heads, v, call(draw)));
        cases.push(call(draw).causal(true).dropout(0.25).seed(draw.indices(&[1], &[7])));
    }
    cases
}

pub(super) fn paged_attention(draw: &mut Draw) -> Vec<PagedAttention<Tensor>> {
    let mut cases = Vec::new();
    if draw.dtype != DType::F32 {
        for (index, batch) in BATCHES.into_iter().enumerate() {
            let mut call = paged(draw, batch, 16, false).causal(true);
            call.q = match index % 2 {
                // The cache's type holds these queries exactly, so the bound allows them no rounding.
                0 => call.q.cast(DType::F32).expect("a sample fits in memory"),
                _ => draw.tensor(DType::F32, call.q.shape(), |draw, _| draw.number()),
            };
            cases.push(call);
        }
    }
    for (index, batch @ ([heads, ..], sequences)) in BATCHES.into_iter().enumerate() {
        let mut pages = [16, 1, 7, 256].into_iter().cycle().skip(index);
        let sparse = paged(draw, batch, [7, 16][index % 2], false).return_lse(true);
        cases.push(sparse.indices(picks(draw, sequences, [0, 5, 600, 40, 800, 20, 9][index], false)));
        let sparse = paged(draw, batch, [16, 1][index % 2], index % 3 != 0).causal(true).window(300);
        let mut sparse = sparse.indices(picks(draw, sequences, 33, true));
        if index % 2 == 0 {
            sparse.gate = Some(gate(draw, &sparse.q, &sparse.v_cache));
            sparse =
                sparse.relative_bias(draw.parameter(&[heads, 61])).alibi_slopes(draw.scaled(&[heads], 0.1));
        }
        cases.push(sparse);
        cases.extend(with_options!(
            draw,
            heads,
            v_cache,
            paged(draw, batch, pages.next().unwrap_or(1), false)
        ));
        cases.push(paged(draw, batch, pages.next().unwrap_or(1), true).causal(true));
    }
    cases
}

/// `k` keys for each token in random order, and then -1 if its sequence has too few. `gaps` puts more among them.
fn picks(draw: &mut Draw, sequences: &[(usize, usize)], k: usize, gaps: bool) -> Tensor {
    let mut indices = Vec::new();
    let mut tokens = 0;
    for keys in sequences.iter().flat_map(|&(queries, keys)| std::iter::repeat_n(keys, queries)) {
        let order = draw.permutation(keys);
        let pick =
            |place| order.get(place).filter(|_| !gaps || draw.below(4) > 0).map_or(-1, |&key| key as i64);
        indices.extend((0..k).map(pick));
        tokens += 1;
    }
    draw.indices(&[tokens, k], &indices)
}

/// Shuffled pages. Slots that no sequence has hold NaN, and unused entries of the table are out of range.
fn paged(
    draw: &mut Draw,
    ([heads, kv_heads, size, value_size], sequences): ([usize; 4], &[(usize, usize)]),
    page: usize,
    quantised: bool,
) -> PagedAttention<Tensor> {
    let counts = || sequences.iter().map(|sequence| sequence.1.div_ceil(page));
    let (pages, most) = (counts().sum::<usize>() + 1, counts().max().unwrap_or(0) + 1);
    let (mut free, mut table, mut live) =
        (draw.permutation(pages).into_iter(), Vec::new(), vec![false; pages * page]);
    for (count, &(_, keys)) in counts().zip(sequences) {
        let own: Vec<_> = free.by_ref().take(count).collect();
        (0..keys).for_each(|key| live[own[key / page] * page + key % page] = true);
        table.extend((0..most).map(|index| own.get(index).map_or(-7, |&page| page as i64)));
    }
    let dtype = draw.dtype;
    let mut cache = |dtype, tail: &[usize], scale: f64| {
        let row = kv_heads * tail.iter().product::<usize>();
        let shape = [&[pages, page, kv_heads], tail].concat();
        draw.tensor(dtype, &shape, |draw, i| if live[i / row] { scale * draw.number() } else { f64::NAN })
    };
    let scales = quantised.then(|| [0.01, 0.02].map(|scale| cache(DType::F32, &[], scale)));
    let [k, v] = [size, value_size].map(|width| {
        cache(if quantised { DType::I8 } else { dtype }, &[width], if quantised { 128.0 } else { 1.0 })
    });
    let (q_ends, queries) = ends(draw, sequences.iter().map(|sequence| sequence.0));
    let lengths: Vec<_> = sequences.iter().map(|sequence| sequence.1 as i64).collect();
    let (table, lengths) =
        (draw.indices(&[sequences.len(), most], &table), draw.indices(&[sequences.len()], &lengths));

    let mut call = PagedAttention::new(draw.scaled(&[queries, heads, size], 4.0), k, v, table, lengths);
    call.q_ends = sequences.iter().any(|sequence| sequence.0 != 1).then_some(q_ends);
    match scales {
        Some([k_scales, v_scales]) => call.k_scales(k_scales).v_scales(v_scales),
        None => call,
    }
}

/// Turns a forward call into a backward one, with the reference's results and random gradients.
macro_rules! backward {
    ($draw:ident, $forward:ident, $batch:expr => $Backward:ident { $($own:ident),* }) => {{
        let [q, k, v] = [&$forward.q, &$forward.k, &$forward.v].map(array);
        let [sinks, relative_bias, alibi_slopes, seed] =
            [&$forward.sinks, &$forward.relative_bias, &$forward.alibi_slopes, &$forward.seed].map(|tensor| tensor.as_ref().map(array));
        let (causal, causal_offset, scale) = ($forward.causal, $forward.causal_offset, $forward.scale);
        let (window, softcap) = ($forward.window, $forward.softcap);
        let options = Options {
            causal, causal_offset, scale, window, softcap,
            sinks: sinks.as_ref(),
            relative_bias: relative_bias.as_ref(),
            alibi_slopes: alibi_slopes.as_ref(),
            dropout: Dropout::new($forward.dropout, seed.as_ref()),
        };
        let [out, lse] = reference::attend(&Spec { q: &q, k: &k, v: &v, batch: $batch, options, gate: None }, &[]);
        let (rows, dtype) = (&q.shape[..q.shape.len() - 1], $draw.dtype);
        let shape = [rows, &[v.width()]].concat();
        $Backward {
            grad: $draw.floats(&shape),
            result: $draw.tensor(dtype, &shape, |_, i| out[i].value),
            lse: $draw.tensor(DType::F32, rows, |_, i| lse[i].value),
            grad_lse: $forward.return_lse.then(|| $draw.tensor(DType::F32, rows, |draw, _| draw.number())),
            return_grad_sinks: sinks.is_some(),
            q: $forward.q,
            k: $forward.k,
            v: $forward.v,
            sinks: $forward.sinks,
            relative_bias: $forward.relative_bias,
            alibi_slopes: $forward.alibi_slopes,
            dropout: $forward.dropout,
            seed: $forward.seed,
            $($own: $forward.$own,)*
            causal, causal_offset, scale, window, softcap,
        }
    }};
}

fn array(tensor: &Tensor) -> Array {
    Array::new(&tensor.view())
}

pub(super) fn attention_backward(draw: &mut Draw) -> Vec<AttentionBackward<Tensor>> {
    // Half of the options on each shape, and the other half on the next.
    let half = unbiased(draw).into_iter().enumerate().filter(|(index, _)| (index / 6 + index) % 2 == 0);
    let mut forwards = biased(draw);
    forwards.extend(half.map(|(_, forward)| forward));
    forwards.extend(dropping(draw));
    forwards.push(random(draw, [1, 2, 1, 35, 70, 65, 80]).causal(true));
    let case = |forward: Attention<Tensor>| {
        let mask = forward.mask.as_ref().map(array);
        backward!(draw, forward, Batch::Dense { mask: mask.as_ref() } => AttentionBackward { mask })
    };
    forwards.into_iter().map(case).collect()
}

pub(super) fn varlen_attention_backward(draw: &mut Draw) -> Vec<VarlenAttentionBackward<Tensor>> {
    let forwards = varlen_attention(draw);
    let case = |forward: VarlenAttention<Tensor>| {
        let [q_ends, kv_ends] = [&forward.q_ends, &forward.kv_ends].map(array);
        backward!(draw, forward, Batch::Packed { q_ends: &q_ends, kv_ends: &kv_ends } => VarlenAttentionBackward { q_ends, kv_ends })
    };
    forwards.into_iter().map(case).collect()
}
