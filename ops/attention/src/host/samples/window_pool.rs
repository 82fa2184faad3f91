use opwright_core::{Draw, Tensor};

use super::ends;
use crate::{PagedAttention, PagedWindowPool, WindowPool, WindowPoolBackward};

/// Heads, D, the window and the stride, then each sequence's tokens. The backward pass takes chunks of 128.
const BATCHES: [([usize; 4], &[usize]); 6] = [
    ([2, 4, 3, 2], &[]),
    ([1, 1, 1, 1], &[1]),
    ([2, 0, 2, 1], &[5]),
    ([2, 24, 32, 16], &[0, 31, 32, 47, 48, 160]),
    ([3, 7, 5, 3], &[14, 2, 9]),
    ([2, 33, 2, 6], &[8, 1, 20, 2]),
];

pub(in crate::host) fn forward(draw: &mut Draw) -> Vec<WindowPool<Tensor>> {
    let case = |(index, ([heads, size, window, stride], lengths)): (usize, ([usize; 4], &[usize]))| {
        let (ends, tokens) = ends(draw, lengths.iter().copied());
        let windows: usize = lengths.iter().map(|length| (window..=*length).step_by(stride).count()).sum();
        // Every other batch has rows past its last sequence.
        let x = draw.floats(&[tokens + index % 2, heads, size]);
        WindowPool::new(x, draw.parameter(&[window, heads]), ends, stride, windows + index % 2)
    };
    BATCHES.into_iter().enumerate().map(case).collect()
}

pub(in crate::host) fn backward(draw: &mut Draw) -> Vec<WindowPoolBackward<Tensor>> {
    let forwards = forward(draw);
    let case = |WindowPool { x, weight, ends, stride, rows }: WindowPool<Tensor>| {
        WindowPoolBackward::new(draw.floats(&[rows, x.shape()[1], x.width()]), x, weight, ends, stride)
    };
    forwards.into_iter().map(case).collect()
}

pub(in crate::host) fn paged(draw: &mut Draw) -> Vec<PagedWindowPool<Tensor>> {
    let case = |(index, ([heads, size, window, stride], lengths)): (usize, ([usize; 4], &[usize]))| {
        let sequences: Vec<_> = lengths.iter().map(|&length| (1, length)).collect();
        let PagedAttention { k_cache, block_table, lengths, .. } =
            super::paged(draw, ([heads, heads, size, 0], &sequences), [16, 7, 1][index % 3], false);
        // In the longer batches one is skipped, and two that write name one slot.
        let slots = [3, 0, 2, -1, 1, 2];
        let slots = draw.indices(&[sequences.len()], &slots);
        let rows: &[usize] = if index % 2 == 0 { &[4] } else { &[2, 3] };
        let pooled = draw.floats(&[rows, &[heads, size]].concat());
        PagedWindowPool::new(
            k_cache,
            draw.parameter(&[window, heads]),
            block_table,
            lengths,
            pooled,
            slots,
            stride,
        )
    };
    BATCHES.into_iter().enumerate().map(case).collect()
}
