//! Shapes around the edges of the experimental kernels. They hold for the stable ones too, so both can run them.

use opwright::DType::{Bf16, F16};
use opwright::{
    Call, Draw, Plan, Tensor, attention, fused_moe, grouped_linear, paged_attention, rope, rope_in_place,
    varlen_attention,
};

use crate::{conforms, gpu, run};

/// Asserts that the call's plan has this kernel, if and only if the device is to use it.
#[track_caller]
fn expect_kernel<'a>(call: impl Call<'a>, kernel: &str, needs: impl Fn(&opwright::cuda::Gpu) -> bool) {
    let (stream, definition) = (gpu(), call.definition());
    let device = stream.card().gpu;
    // SAFETY: only the layouts are read.
    let layouts = unsafe {
        call.with_values(|args| args.iter().map(|value| value.map(|view| view.on(device.device))).collect())
    };
    let plan = Plan::new(definition, layouts, None, &stream.hardware()).unwrap();
    assert_eq!(plan.to_string().contains(kernel), device.experimental && needs(&device), "{plan}");
}

#[test]
fn a_block_takes_several_tiles_of_a_dense_batch() {
    for (dtype, size, value_size) in
        [(Bf16, 64, 64), (F16, 40, 24), (F16, 128, 128), (Bf16, 96, 72), (Bf16, 256, 256)]
    {
        let draw = &mut Draw::new(dtype, 7);
        // Enough keys to go round the rings, and then enough tiles for the emulator's four blocks to take turns.
        let keys = if size > 128 { 200 } else { 390 };
        for (batch, queries, keys) in [(1, 10, keys), (3, 17, 20)] {
            let q = draw.floats(&[batch, 2 * batch, queries, size]);
            let k = draw.floats(&[batch, batch, keys, size]);
            let v = draw.floats(&[batch, batch, keys, value_size]);
            expect_kernel(attention(&q, &k, &v), "hopper", |gpu| gpu.warpgroups);
            conforms(
                attention(&q, &k, &v).causal(true).return_lse(true).sinks(&draw.parameter(&[2 * batch])),
            );
        }
    }
}

#[test]
fn windows_and_tiles_with_no_keys() {
    let draw = &mut Draw::new(Bf16, 7);
    let (q, k) = (draw.floats(&[1, 1, 300, 16]), draw.floats(&[1, 1, 256, 16]));
    conforms(attention(&q, &k, &k).causal(true).window(150));
    conforms(attention(&q, &k, &k).causal(true).causal_offset(-130));
    conforms(attention(&q, &k, &k));
}

#[test]
fn a_packed_sequence_does_not_see_the_nan_that_follows_it() {
    let draw = &mut Draw::new(Bf16, 7);
    let (q, clean) = (draw.floats(&[200, 2, 16]), draw.floats(&[320, 2, 16]));
    let (q_ends, kv_ends) =
        (draw.indices(&[4], &[30, 31, 51, 190]), draw.indices(&[4], &[140, 150, 150, 300]));
    conforms(varlen_attention(&q, &clean, &clean, &q_ends, &kv_ends).causal(true));
    let values = clean.to_f64();
    let padded =
        Tensor::from_fn(Bf16, clean.shape(), |i| if i / 32 < 300 { values[i] } else { f64::NAN }).unwrap();
    let bits = |k| run(varlen_attention(&q, k, k, &q_ends, &kv_ends)).unwrap()[0].as_bytes().to_vec();
    assert!(bits(&clean) == bits(&padded));
}

#[test]
fn pages_of_any_multiple_of_eight_keys_are_copied_in_bulk() {
    let draw = &mut Draw::new(F16, 7);
    for (page_size, size) in [(8, 256), (48, 128), (256, 16)] {
        let pages = 400_usize.div_ceil(page_size);
        let table: Vec<_> = draw.permutation(2 * pages).into_iter().map(|page| page as i64).collect();
        let (table, lengths) = (draw.indices(&[2, pages], &table), draw.indices(&[2], &[397, 30]));
        let (q, q_ends) = (draw.floats(&[20, 4, size]), draw.indices(&[2], &[9, 19]));
        let cache = draw.floats(&[2 * pages, page_size, 2, size]);
        let call = || paged_attention(&q, &cache, &cache, &table, &lengths).q_ends(&q_ends).causal(true);
        expect_kernel(call(), "hopper", |gpu| gpu.warpgroups);
        conforms(call().window(if size > 128 { 70 } else { 300 }));
    }
}

#[test]
fn experts_gather_and_scatter_in_both_heights_of_tile() {
    for (dtype, tokens) in [(Bf16, 30), (F16, 110)] {
        let draw = &mut Draw::new(dtype, 7);
        let (gate_up, down) = (draw.floats(&[3, 144, 72]), draw.floats(&[3, 72, 72]));
        let (x, weights) = (draw.floats(&[tokens, 72]), draw.parameter(&[tokens, 2]));
        let ids = draw.integers(opwright::DType::I32, &[tokens, 2], -1..3);
        expect_kernel(fused_moe(&x, &gate_up, &down, &ids, &weights), "warpgroup_tiles", |gpu| {
            gpu.warpgroups
        });
        conforms(fused_moe(&x, &gate_up, &down, &ids, &weights));
        conforms(grouped_linear(&x, &down, &draw.indices(&[3], &[0, 3, tokens as i64 - 1])));
    }
}

#[test]
fn pages_are_looked_up_ahead_in_every_tile() {
    let draw = &mut Draw::new(Bf16, 7);
    for size in [64, 128, 256] {
        let table: Vec<_> = draw.permutation(60).into_iter().map(|page| page as i64).collect();
        let (table, lengths) = (draw.indices(&[2, 30], &table), draw.indices(&[2], &[270, 7]));
        let (q, cache) = (draw.floats(&[2, 2, size]), draw.floats(&[60, 9, 1, size]));
        let call = || paged_attention(&q, &cache, &cache, &table, &lengths);
        expect_kernel(call(), "looking_ahead", |gpu| gpu.tensor_cores);
        conforms(call());
    }
}

#[test]
fn heads_share_their_angles() {
    let draw = &mut Draw::new(Bf16, 7);
    let (mut q, mut k) = (draw.floats(&[3, 9, 64]), draw.floats(&[3, 2, 64]));
    let (table, positions) = (draw.parameter(&[5, 32]), draw.indices(&[3], &[4, 0, 2]));
    expect_kernel(rope(&q, &table, &table).positions(&positions), "pairs_of_heads", |_| true);
    conforms(rope(&q, &table, &table).positions(&positions));
    conforms(rope_in_place(&mut q, &mut k, &table, &table).positions(&positions).interleaved(true));
    let by_head = draw.floats(&[2, 6, 5, 32]);
    conforms(rope(&by_head, &table, &table));
}

#[test]
#[ignore = "for race detectors: no sample has keys enough to reuse a stage, or tiles enough to reuse a task"]
fn each_attention_ring_once() {
    let ones = |shape: &[usize]| opwright_tests::tensor(Bf16, shape, &[1.0]);
    for (heads, keys, size) in [(1, 400, 128), (17, 20, 64), (1, 200, 256)] {
        let (q, k) = (ones(&[1, heads, 20, size]), ones(&[1, heads, keys, size]));
        assert_eq!(run(attention(&q, &k, &k)).unwrap()[0].to_f64(), q.to_f64());
    }
    let (q, cache) = (ones(&[20, 1, 64]), ones(&[1, 16, 1, 64]));
    let [table, lengths, q_ends] = [(&[1, 25][..], 0.0), (&[1], 390.0), (&[1], 20.0)]
        .map(|(shape, value)| opwright_tests::tensor(opwright::DType::I32, shape, &[value]));
    let paged = paged_attention(&q, &cache, &cache, &table, &lengths).q_ends(&q_ends);
    assert_eq!(run(paged).unwrap()[0].to_f64(), q.to_f64());
}
