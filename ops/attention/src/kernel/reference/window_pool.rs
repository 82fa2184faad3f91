//! Pooling, one window at a time.

use opwright_core::reference::{Array, Expected};

use crate::{PagedWindowPool, WindowPool, WindowPoolBackward};

/// The first token of each window of each sequence.
fn starts(ends: &Array, weight: &Array, stride: usize) -> Vec<usize> {
    let mut starts = Vec::new();
    let mut first = 0;
    for end in ends.data.iter().map(|&end| end as usize) {
        starts.extend((first..end).step_by(stride).filter(|start| start + weight.shape[0] <= end));
        first = end;
    }
    starts
}

/// Every head's sums over the window whose token `i` is `token(i)` of `x`.
fn pool(x: &Array, weight: &Array, token: impl Fn(usize) -> usize) -> Vec<Expected> {
    let heads = weight.width();
    let sum = |head: usize, d: usize| {
        Expected::sum(
            weight.rows().enumerate().map(|(i, weights)| weights[head] * x.row(token(i) * heads + head)[d]),
        )
    };
    (0..heads).flat_map(|head| (0..x.width()).map(move |d| sum(head, d))).collect()
}

pub(crate) fn forward(args: &WindowPool<&Array>) -> [Vec<Expected>; 1] {
    let starts = starts(args.ends, args.weight, args.stride);
    let mut out: Vec<_> = starts.iter().flat_map(|start| pool(args.x, args.weight, |i| start + i)).collect();
    out.resize(args.rows * args.x.shape[1] * args.x.width(), Expected::exact(0.0));
    [out]
}

pub(crate) fn paged(args: &PagedWindowPool<&Array>) -> [Vec<Expected>; 1] {
    let mut pooled: Vec<_> = args.pooled.data.iter().copied().map(Expected::exact).collect();
    let page_size = args.cache.shape[1];
    for (b, (&length, &slot)) in args.lengths.data.iter().zip(&args.slots.data).enumerate() {
        let first = length as i64 - args.weight.shape[0] as i64;
        if first >= 0 && first % args.stride as i64 == 0 && slot >= 0.0 {
            let token =
                |j: usize| args.block_table.row(b)[j / page_size] as usize * page_size + j % page_size;
            let sums = pool(args.cache, args.weight, |i| token(first as usize + i));
            pooled[slot as usize * sums.len()..][..sums.len()].copy_from_slice(&sums);
        }
    }
    [pooled]
}

pub(crate) fn backward(args: &WindowPoolBackward<&Array>) -> [Vec<Expected>; 2] {
    let WindowPoolBackward { grad, x, weight, .. } = *args;
    let heads = weight.width();
    let [mut of_x, mut of_weight] = [x, weight].map(|array| vec![Vec::new(); array.data.len()]);
    for (window, start) in starts(args.ends, weight, args.stride).into_iter().enumerate() {
        for (at, factor) in weight.data.iter().enumerate() {
            let row = start * heads + at;
            for (d, grad) in grad.row(window * heads + at % heads).iter().enumerate() {
                of_x[row * x.width() + d].push(factor * grad);
                of_weight[at].push(grad * x.row(row)[d]);
            }
        }
    }
    [of_x, of_weight].map(|terms| terms.into_iter().map(Expected::sum).collect())
}
