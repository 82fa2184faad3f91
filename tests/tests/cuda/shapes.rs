//! Shapes around the edges of the GPU's tiles, which the definitions' samples are too small or too ragged for.

use opwright::DType::{Bf16, Bool, F16, F32, I8, I32};
use opwright::{
    Activation, Draw, Tensor, add_rms_norm, attention, fused_moe, gated_ffn, grouped_linear, linear,
    paged_attention, permute, rms_norm, rope, varlen_attention,
};
use opwright_tests::tensor;

use crate::{conforms, each_float, run};

#[test]
fn rows_that_take_a_few_lanes_several_teams_or_a_second_read() {
    each_float(|draw| {
        for width in [128, 1024, 4104, 16_392] {
            let (x, weight) = (draw.floats(&[3, width]), draw.parameter(&[width]));
            conforms(rms_norm(&x, &weight));
            conforms(add_rms_norm(&x, &draw.floats(&[3, width]), &weight));
        }
        let (x, table) = (draw.floats(&[3, 2, 80]), draw.parameter(&[9, 48]));
        conforms(rope(&x, &table, &table).positions(&draw.indices(&[3], &[8, 0, 4])).interleaved(true));
    });
}

#[test]
fn products_wrap_around_the_pipeline_in_every_tile() {
    each_float(|draw| {
        for (rows, columns, inner) in [(16, 72, 648), (40, 136, 264), (130, 132, 200)] {
            let mut small = |shape: &[usize]| draw.integers(draw.dtype, shape, -1..2);
            let (x, weight) = (small(&[rows, inner]), small(&[2, columns, inner]));
            conforms(grouped_linear(&x, &weight, &draw.indices(&[2], &[1, rows as i64 - 2])));
        }
        let (x, weight) = (draw.floats(&[20, 64]), draw.floats(&[144, 64]));
        conforms(linear(&x, &weight).bias(&draw.floats(&[144])));
        conforms(linear(&x, &weight).bias(&draw.parameter(&[144])).activation(Activation::Gelu));
        conforms(gated_ffn(&x, &weight, &draw.floats(&[64, 72])));
    });
}

#[test]
fn experts_past_one_batch_of_the_search_and_slots_past_one_of_the_sort() {
    let draw = &mut Draw::new(Bf16, 7);
    let (gate_up, down) = (draw.floats(&[140, 16, 8]), draw.floats(&[140, 8, 8]));
    for tokens in [3, 20] {
        let (ids, weights) = (draw.integers(I32, &[tokens, 4], -1..140), draw.parameter(&[tokens, 4]));
        conforms(fused_moe(&draw.floats(&[tokens, 8]), &gate_up, &down, &ids, &weights));
    }
    conforms(permute(&draw.floats(&[300, 8]), &draw.integers(I32, &[300, 4], -1..3), 3).capacity(310));
}

#[test]
fn attention_in_every_tile() {
    each_float(|draw| {
        for (size, value_size) in [(64, 64), (128, 128), (96, 136), (256, 256), (576, 512)] {
            let keys = if size > 128 { 70 } else { 200 };
            let (k, v) = (draw.floats(&[1, 1, keys, size]), draw.floats(&[1, 1, keys, value_size]));
            let (one, many) = (draw.floats(&[1, 2, 1, size]), draw.floats(&[1, 2, keys / 3, size]));
            conforms(attention(&one, &k, &v));
            conforms(attention(&many, &k, &v).causal(true).return_lse(true));
            if size == 128 {
                conforms(attention(&many, &k, &v).causal(true).window(70).softcap(1.0));
            }
        }
    });
}

#[test]
fn aligned_pages_of_floats_and_of_codes() {
    let draw = &mut Draw::new(F16, 7);
    let table: Vec<_> = draw.permutation(40).into_iter().map(|page| page as i64).collect();
    let (table, lengths) = (draw.indices(&[2, 20], &table), draw.indices(&[2], &[311, 200]));
    let (q, q_ends) = (draw.floats(&[21, 2, 64]), draw.indices(&[2], &[1, 21]));
    let cache = draw.floats(&[40, 16, 1, 64]);
    conforms(paged_attention(&q, &cache, &cache, &table, &lengths).q_ends(&q_ends).causal(true));
    let (codes, scales) =
        (draw.integers(I8, &[40, 16, 1, 64], -127..128), tensor(F32, &[40, 16, 1], &[0.01, 0.003, 0.02]));
    conforms(
        paged_attention(&q, &codes, &codes, &table, &lengths)
            .q_ends(&q_ends)
            .k_scales(&scales)
            .v_scales(&scales),
    );
}

#[test]
fn a_hidden_key_has_no_effect_even_if_it_is_nan() {
    each_float(|draw| {
        for (queries, keys) in [(2, 5), (2, 600), (40, 40)] {
            let last_is_nan = |draw: &mut Draw| {
                draw.tensor(draw.dtype, &[1, 1, keys, 8], |draw, i| {
                    if i / 8 + 1 == keys { f64::NAN } else { draw.number() }
                })
            };
            let (q, k, v) = (draw.floats(&[1, 1, queries, 8]), last_is_nan(draw), last_is_nan(draw));
            conforms(attention(&q, &k, &v).causal(true));
            conforms(
                attention(&q, &k, &v)
                    .mask(&Tensor::from_fn(Bool, &[keys], |i| f64::from(i + 1 < keys)).unwrap()),
            );
        }
    });
}

#[test]
fn scores_may_be_far_beyond_the_dtype() {
    for (dtype, queries) in [(F16, 1), (F16, 17), (Bf16, 17), (F32, 1)] {
        let (q, k) = (tensor(dtype, &[1, 1, queries, 64], &[200.0]), tensor(dtype, &[1, 1, 2, 64], &[200.0]));
        let v = tensor(dtype, &[1, 1, 2, 8], &[[1.0; 8], [3.0; 8]].concat());
        assert_eq!(run(attention(&q, &k, &v).scale(1e20)).unwrap()[0].to_f64(), vec![2.0; 8 * queries]);
    }
}

#[test]
fn a_sequence_has_the_same_bits_in_any_batch() {
    let draw = &mut Draw::new(Bf16, 7);
    let (q, k) = (draw.floats(&[22, 2, 16]), draw.floats(&[1500, 1, 16]));
    let first = |sequences: usize, queries, keys| {
        let (q, k) = (q.view().slice(0, 0..queries).unwrap(), k.view().slice(0, 0..keys).unwrap());
        let (q_ends, kv_ends) = (
            tensor(I32, &[sequences], &[1.0, 2.0, 22.0]),
            tensor(I32, &[sequences], &[700.0, 1400.0, 1500.0]),
        );
        run(varlen_attention(q, k, k, &q_ends, &kv_ends)).unwrap()[0].as_bytes()[..64].to_vec()
    };
    assert_eq!(first(1, 1, 700), first(3, 22, 1500));
}

#[test]
fn more_sequences_than_a_grid_has_along_its_short_axes() {
    // The emulator would take minutes.
    let batch = if crate::is_emulated() { 257 } else { 65_537 };
    let v = Tensor::from_fn(Bf16, &[batch, 1, 1, 8], |i| (i / 8 % 251) as f64).unwrap();
    assert_eq!(run(attention(&v, &v, &v)).unwrap()[0].to_f64(), v.to_f64());
}
