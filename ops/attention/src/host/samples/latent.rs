//! Samples of the operators whose cache has no axis of heads.

use opwright_core::{DType, Draw, Tensor};

use super::{paged, picks};
use crate::{LatentAttention, TopKeys};

/// The queries and the keys of each.
type Sequences = &'static [(usize, usize)];

/// A cache or its scales, without the axis of their one KV head.
fn headless(tensor: &Tensor) -> Tensor {
    let shape = [&tensor.shape()[..2], &tensor.shape()[3..]].concat();
    tensor.view().reshape(&shape).and_then(|view| view.to_tensor()).expect("a sample fits in memory")
}

pub(crate) fn latent_attention(draw: &mut Draw) -> Vec<LatentAttention<Tensor>> {
    // Heads, Dn, R, L and Dv, and the sequences. The last two have more than one block of tokens.
    let shapes: [([usize; 5], Sequences); 7] = [
        ([2, 4, 2, 8, 4], &[]),
        ([1, 3, 0, 5, 2], &[(1, 0), (1, 1), (1, 17)]),
        ([4, 32, 8, 32, 17], &[(1, 600), (1, 9)]),
        ([20, 5, 16, 80, 3], &[(1, 70), (1, 2)]),
        ([3, 17, 3, 9, 33], &[(0, 5), (3, 40), (21, 21), (2, 0), (5, 3)]),
        ([64, 2, 1, 2, 1], &[(3, 4), (66, 67), (2, 2)]),
        ([64, 1, 1, 3, 2], &[(1, 3); 66]),
    ];
    let mut cases = Vec::new();
    for (index, ([heads, plain, rotary, latent, value_size], sequences)) in shapes.into_iter().enumerate() {
        let call = |draw: &mut Draw, dtype: DType, quantised: bool| {
            let batch =
                paged(draw, ([0, 1, latent + rotary, 0], sequences), [16, 1, 7][index % 3], quantised);
            // Some have a token past their last sequence.
            let tokens = batch.q.shape()[0] + usize::from(batch.q_ends.is_some() && !quantised);
            let q = draw.tensor(dtype, &[tokens, heads, plain + rotary], |draw, _| draw.number());
            let weights = (draw.floats(&[heads, latent, plain]), draw.floats(&[heads, value_size, latent]));
            let cache = headless(&batch.k_cache);
            let call = LatentAttention::new(q, cache, weights.0, weights.1, batch.block_table, batch.lengths);
            LatentAttention { q_ends: batch.q_ends, scales: batch.k_scales.as_ref().map(headless), ..call }
        };
        let dtype = draw.dtype;
        cases.push(call(draw, dtype, true).causal(true).indices(picks(draw, sequences, 6, index % 2 == 0)));
        if heads < 64 {
            cases.push(call(draw, DType::F32, false).scale(-0.4));
        }
        cases.push(call(draw, dtype, false).causal(true));
    }
    cases.rotate_right(4);
    cases
}

pub(crate) fn top_keys(draw: &mut Draw) -> Vec<TopKeys<Tensor>> {
    // Heads, D and k, and the sequences.
    let shapes: [([usize; 3], Sequences); 6] = [
        ([2, 4, 3], &[]),
        ([0, 4, 2], &[(1, 5)]),
        ([3, 5, 4], &[(1, 0), (1, 4), (1, 5), (1, 65)]),
        ([17, 32, 100], &[(1, 1100), (1, 129)]),
        ([70, 3, 1], &[(16, 70)]),
        ([4, 46, 7], &[(0, 5), (3, 40), (70, 70), (2, 0), (12, 9)]),
    ];
    let mut cases = Vec::new();
    for (index, ([heads, size, k], sequences)) in shapes.into_iter().enumerate() {
        let call = |draw: &mut Draw, dtype: DType| {
            let batch = paged(draw, ([0, 1, size, 0], sequences), [16, 1, 7][index % 3], false);
            let tokens = batch.q.shape()[0] + usize::from(batch.q_ends.is_some());
            // The cache's type holds these queries exactly, so that few choices are in doubt.
            let q = draw.floats(&[tokens, heads, size]).cast(dtype).expect("a sample fits in memory");
            let weights =
                draw.tensor([dtype, DType::F32][index % 2], &[tokens, heads], |draw, _| draw.number());
            let call =
                TopKeys::new(q, weights, headless(&batch.k_cache), batch.block_table, batch.lengths, k);
            TopKeys { q_ends: batch.q_ends, ..call }
        };
        let dtype = draw.dtype;
        cases.extend([call(draw, DType::F32).causal(false).scale(-0.5), call(draw, dtype)]);
    }
    cases
}
