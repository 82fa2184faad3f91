use opwright_core::reference::Array;
use opwright_core::{DType, Draw, Tensor};

use super::{Sizes, array, ends};
use crate::host::spec::{Batch, Options, Paged, Spec};
use crate::kernel::reference;
use crate::{
    BlockSparseAttention, BlockSparseAttentionBackward, PagedAttention, PagedBlockSparseAttention,
    PagedTopBlocks, TopBlocks,
};

/// Each with the size of a block and the length of a list. Groups of over 16 heads take the prefill kernel, lists of over
/// 512 keys are cut into chunks, and the backward pass cuts blocks of over 192.
const BATCHES: [(Sizes, usize, usize); 7] = [
    (([2, 1, 4, 4], &[]), 4, 2),
    (([2, 2, 5, 3], &[(1, 0), (2, 1), (1, 17)]), 4, 0),
    (([4, 2, 16, 32], &[(1, 129), (1, 700), (1, 64)]), 64, 10),
    (([20, 1, 24, 16], &[(4, 70), (2, 45)]), 16, 3),
    (([2, 1, 7, 9], &[(3, 402)]), 201, 2),
    (([1, 1, 65, 80], &[(5, 12), (2, 9)]), 1, 5),
    (([6, 2, 8, 5], &[(0, 5), (40, 40), (2, 0), (9, 7), (3, 33)]), 7, 4),
];

/// Lists in random order for each token and KV head, and for `spare` more tokens. Some have gaps, and some repeat a block.
fn lists(
    draw: &mut Draw,
    (([_, kv_heads, ..], sequences), size, width): (Sizes, usize, usize),
    spare: usize,
) -> Tensor {
    let lengths = sequences.iter().flat_map(|&(queries, keys)| std::iter::repeat_n(keys, queries * kv_heads));
    let mut blocks = Vec::new();
    let mut count = 0;
    for keys in lengths.chain(std::iter::repeat_n(0, spare * kv_heads)) {
        let order = draw.permutation(keys.div_ceil(size));
        blocks.extend((0..width).map(|place| match draw.below(12) {
            0 => -1,
            1 => order.len() as i64 - 1,
            _ => order.get(place).map_or(-1, |&block| block as i64),
        }));
        count += 1;
    }
    draw.indices(&[count / kv_heads, kv_heads, width], &blocks)
}

fn packed_call(draw: &mut Draw, batch: (Sizes, usize, usize), spare: usize) -> BlockSparseAttention<Tensor> {
    let (([heads, kv_heads, size, value_size], sequences), block_size, _) = batch;
    let (q_ends, queries) = ends(draw, sequences.iter().map(|sequence| sequence.0));
    let (kv_ends, keys) = ends(draw, sequences.iter().map(|sequence| sequence.1));
    let q = draw.scaled(&[queries + spare, heads, size], 4.0);
    let [k, v] = [size, value_size].map(|width| draw.floats(&[keys + spare, kv_heads, width]));
    BlockSparseAttention::new(q, k, v, q_ends, kv_ends, lists(draw, batch, spare), block_size)
}

pub(in crate::host) fn packed(draw: &mut Draw) -> Vec<BlockSparseAttention<Tensor>> {
    let cases = |(index, batch)| {
        let causal = packed_call(draw, batch, 1).causal(true).return_lse(true);
        [packed_call(draw, batch, 0), if index % 2 == 0 { causal } else { causal.scale(-0.4) }]
    };
    BATCHES.into_iter().enumerate().flat_map(cases).collect()
}

pub(in crate::host) fn paged(draw: &mut Draw) -> Vec<PagedBlockSparseAttention<Tensor>> {
    let case = |(index, batch @ (sizes, block_size, _)): (usize, (Sizes, usize, usize))| {
        let PagedAttention { mut q, k_cache, v_cache, block_table, lengths, q_ends, .. } =
            super::paged(draw, sizes, [16, 1, 48, 5][index % 4], false);
        if index == 3 {
            q = q.cast(DType::F32).expect("a sample fits in memory");
        }
        let blocks = lists(draw, batch, 0);
        let call =
            PagedBlockSparseAttention::new(q, k_cache, v_cache, block_table, lengths, blocks, block_size);
        PagedBlockSparseAttention { q_ends, ..call.causal(index % 2 == 0).return_lse(index % 3 == 0) }
    };
    BATCHES.into_iter().enumerate().map(case).collect()
}

pub(in crate::host) fn backward(draw: &mut Draw) -> Vec<BlockSparseAttentionBackward<Tensor>> {
    let forwards = packed(draw);
    let case = |forward: BlockSparseAttention<Tensor>| {
        let BlockSparseAttention { q, k, v, q_ends, kv_ends, blocks, block_size, causal, scale, return_lse } =
            forward;
        let arrays = [&q, &k, &v, &q_ends, &kv_ends, &blocks].map(array);
        let exact = {
            let [q, k, v, q_ends, kv_ends, blocks] = arrays.each_ref();
            let args = BlockSparseAttention {
                q,
                k,
                v,
                q_ends,
                kv_ends,
                blocks,
                block_size,
                causal,
                scale,
                return_lse: true,
            };
            reference::block_sparse::forward(&args)
        };
        let rows = &q.shape()[..2];
        let shape = [rows, &[v.width()]].concat();
        BlockSparseAttentionBackward {
            grad: draw.floats(&shape),
            result: draw.tensor(draw.dtype, &shape, |_, i| exact[0][i].value),
            lse: draw.tensor(DType::F32, rows, |_, i| exact[1][i].value),
            grad_lse: return_lse.then(|| draw.tensor(DType::F32, rows, |draw, _| draw.number())),
            q,
            k,
            v,
            q_ends,
            kv_ends,
            blocks,
            block_size,
            causal,
            scale,
        }
    };
    forwards.into_iter().map(case).collect()
}

/// Each with the window, the stride, the size of a block and how many are chosen. Keys go by tiles of 64.
const RANKINGS: [(Sizes, [usize; 4]); 5] = [
    (([2, 1, 4, 0], &[]), [2, 1, 2, 2]),
    (([2, 2, 5, 0], &[(1, 0), (2, 1), (1, 17)]), [2, 2, 2, 3]),
    (([8, 2, 16, 0], &[(3, 129), (1, 64)]), [32, 16, 64, 16]),
    (([130, 1, 3, 0], &[(2, 9), (1, 6)]), [5, 2, 6, 2]),
    (([3, 1, 33, 0], &[(0, 5), (50, 70), (4, 23)]), [3, 1, 3, 4]),
];

/// The log-sum-exp of attention over `k`.
fn lse(draw: &mut Draw, q: &Tensor, k: &Tensor, batch: Batch<&Array>) -> Tensor {
    let [queries, keys] = [q, k].map(array);
    let spec =
        Spec { q: &queries, k: &keys, v: &keys, batch, options: Options::plain(false, None), gate: None };
    let [_, lse] = reference::attend(&spec, &[]);
    draw.tensor(DType::F32, &q.shape()[..2], |_, i| lse[i].value)
}

pub(in crate::host) fn top_blocks(draw: &mut Draw) -> Vec<TopBlocks<Tensor>> {
    let mut cases = Vec::new();
    for (sizes @ (_, sequences), [window, stride, block_size, count]) in RANKINGS {
        let call = |draw: &mut Draw, spare| {
            let BlockSparseAttention { q, k, q_ends, kv_ends, .. } = packed_call(draw, (sizes, 1, 0), spare);
            let lse = lse(draw, &q, &k, Batch::Packed { q_ends: &array(&q_ends), kv_ends: &array(&kv_ends) });
            TopBlocks::new(q, k, lse, q_ends, kv_ends, window, stride, block_size, count)
        };
        let queries = sequences.iter().map(|sequence| sequence.0).max().unwrap_or(0);
        let keys = sequences.iter().map(|sequence| sequence.1).max().unwrap_or(0) + 1;
        // The first tile of tokens sees nothing of the second tile of keys.
        let hidden = draw
            .tensor(DType::U8, &[queries, keys], |_, i| f64::from(i % keys > 12 + i / keys * 6 / 5) * 200.0);
        let forced = draw.tensor(DType::Bool, &[queries, keys + 3], |draw, _| f64::from(draw.below(12) == 0));
        let (block_ends, _) =
            ends(draw, sequences.iter().map(|sequence| sequence.1 * stride / block_size + 3));
        cases.extend([
            call(draw, 0),
            call(draw, 1).scale(-0.2).hidden(hidden).forced(forced).block_ends(block_ends),
        ]);
    }
    cases
}

pub(in crate::host) fn paged_top_blocks(draw: &mut Draw) -> Vec<PagedTopBlocks<Tensor>> {
    let case =
        |(index, ((heads, sequences), [window, stride, block_size, count])): (usize, (Sizes, [usize; 4]))| {
            let sequences: Vec<_> = sequences.iter().map(|sequence| (1, sequence.1)).collect();
            let PagedAttention { mut q, k_cache, block_table, lengths, .. } =
                super::paged(draw, (heads, &sequences), [16, 1, 7][index % 3], false);
            if index == 3 {
                q = q.cast(DType::F32).expect("a sample fits in memory");
            }
            let paged = Paged {
                table: &array(&block_table),
                lengths: &array(&lengths),
                q_ends: None,
                scales: None,
                indices: None,
            };
            let lse = lse(draw, &q, &k_cache, Batch::Paged(paged));
            let call =
                PagedTopBlocks::new(q, k_cache, lse, block_table, lengths, window, stride, block_size, count);
            if index % 2 == 0 { call.keep_first(1).keep_last(2) } else { call }
        };
    RANKINGS.into_iter().enumerate().map(case).collect()
}
