use opwright_core::DType::I32;
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::{Heads, runs, slots, table};
use crate::host::nsa::compress::{CompressGradValues, CompressValues, CompressWithCacheValues};
use crate::reference::{Case, Results, Samples, case};

/// The tokens of each window.
fn windows(ends: &[i64], window: usize, stride: usize) -> Vec<Vec<usize>> {
    let of_sequence =
        |tokens: Vec<usize>| Vec::from_iter(tokens.windows(window).step_by(stride).map(<[_]>::to_vec));
    runs(ends).into_iter().flat_map(|run| of_sequence(run.collect())).collect()
}

/// One row of the output.
fn pooled(x: Heads, weight: &Array, tokens: &[usize]) -> Vec<Expected> {
    let sum = |head: usize, d: usize| {
        Expected::sum(tokens.iter().enumerate().map(|(i, &token)| weight.row(i)[head] * x.at(token, head)[d]))
    };
    (0..x.count).flat_map(|head| (0..x.size).map(move |d| sum(head, d))).collect()
}

pub(crate) fn compress(args: &CompressValues, results: &mut Results) {
    let windows = windows(&args.ends, args.window, args.stride);
    results.put("out", 0, vec![0.0; args.out.data.len()]);
    results.put(
        "out",
        0,
        windows.iter().flat_map(|tokens| pooled(Heads::packed(args.x), args.weight, tokens)),
    );
}

pub(crate) fn compress_grad(args: &CompressGradValues, results: &mut Results) {
    let [x, grad] = [args.x, args.grad].map(Heads::packed);
    let [mut of_x, mut of_weight] = [args.x, args.weight].map(|array| vec![Vec::new(); array.data.len()]);
    for (row, tokens) in windows(&args.ends, args.window, args.stride).into_iter().enumerate() {
        for (i, token) in tokens.into_iter().enumerate() {
            for head in 0..x.count {
                for (at, grad) in x.place(token, head).zip(grad.at(row, head)) {
                    of_x[at].push(args.weight.row(i)[head] * grad);
                    of_weight[i * x.count + head].push(grad * args.x.data[at]);
                }
            }
        }
    }
    results.put("grad_x", 0, of_x.into_iter().map(Expected::sum));
    results.put("grad_weight", 0, of_weight.into_iter().map(Expected::sum));
}

pub(crate) fn compress_with_cache(args: &CompressWithCacheValues, results: &mut Results) {
    let x = Heads::new(args.cache, args.cache.shape[2], false);
    for (sequence, (&length, &slot)) in args.lengths.iter().zip(&args.slots.data).enumerate() {
        let tokens = slots(args.block_table, sequence, length, args.page_size);
        let last = windows(&[length], args.window, args.stride).pop();
        if let Some(last) = last.filter(|last| last.ends_with(&[tokens.len() - 1]) && slot >= 0.0) {
            results.put(
                "pooled",
                slot as usize * x.count * x.size,
                pooled(x, args.weight, &tokens[last[0]..]),
            );
        }
    }
}

/// The ends, T, Tc, l and d. The last has rows to spare.
const BATCHES: [(&[i64], [usize; 4]); 3] =
    [(&[0], [0, 0, 4, 2]), (&[0, 9, 12, 16], [16, 4, 4, 2]), (&[7, 20], [22, 7, 5, 3])];

fn packed(draw: &mut Draw, (ends, [tokens, _, window, stride]): (&[i64], [usize; 4])) -> Case {
    case! {
        x: draw.floats(&[tokens, 3, 18]), weight: draw.floats(&[window, 3]), ends: ends.to_vec(), window: window, stride: stride,
    }
}

pub(crate) fn compress_samples(draw: &mut Draw) -> Vec<Case> {
    BATCHES
        .map(|batch @ (_, [_, rows, ..])| case!(packed(draw, batch); out: draw.result(&[rows, 3, 18])))
        .into()
}

pub(crate) fn compress_grad_samples(draw: &mut Draw) -> Vec<Case> {
    let sample = |batch @ (_, [tokens, rows, window, _]): (&[i64], [usize; 4])| {
        case! {
            packed(draw, batch); grad: draw.floats(&[rows, 3, 18]),
            grad_x: draw.result(&[tokens, 3, 18]), grad_weight: draw.result(&[window, 3]),
        }
    };
    BATCHES.map(sample).into()
}

pub(crate) fn compress_with_cache_samples(draw: &mut Draw) -> Vec<Case> {
    // A sequence that has completed no window may have any slot.
    let batches: [[&[i64]; 2]; 2] = [[&[], &[]], [&[4, 2, 7, 8, 12, 6], &[5, 99, -3, 0, 2, -1]]];
    let sample = |[lengths, slots]: [&[i64]; 2]| {
        let (block_table, pages) = table(draw, lengths, 5);
        case! {
            cache: draw.floats(&[pages, 5, 3, 18]), weight: draw.floats(&[4, 3]),
            slots: draw.exactly(I32, &[slots.len()], slots), lengths: lengths.to_vec(), block_table: block_table,
            window: 4, stride: 2, page_size: 5, pooled: draw.result(&[7, 3, 18]),
        }
    };
    batches.map(sample).into()
}
