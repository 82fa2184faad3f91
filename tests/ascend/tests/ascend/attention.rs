//! What the samples of attention are too small or too tame for.

use opwright::DType::{Bool, F16, F32, I32};
use opwright::ascend::{Npu, Soc, Stream};
use opwright::{
    Draw, Layout, Plan, Tensor, Value, attention, paged_attention, varlen_attention, write_cache,
};
use opwright_ascend_tests::take_launches;
use opwright_core::npu::{Memory, Queue};
use opwright_tests::tensor;

use crate::{WITH_A_CUBE, conforms, npu, run};

/// With one AI core, tiles are as large as its buffers allow.
fn one_core(soc: Soc) -> Stream {
    let npu = npu(soc);
    let mut alone = npu.npu();
    alone.cube_cores = 1;
    npu.planning_for(alone)
}

fn plan(npu: Npu, [q, kv]: [[usize; 4]; 2]) -> Plan {
    let args = [q, kv, kv].map(|shape| Value::Tensor(Layout::new(F16, &shape).unwrap().on(npu.device)));
    let args = opwright::ATTENTION.with_defaults(args.into()).unwrap();
    Plan::new(&opwright::ATTENTION, args, None, &npu.into()).unwrap()
}

#[test]
fn heads_of_real_sizes_fill_the_buffers_that_the_plan_says() {
    for soc in WITH_A_CUBE {
        let npu = one_core(soc);
        let mut draw = Draw::new(F16, 1);
        let shapes @ [q, kv] = [[1, 2, 70, 128], [1, 1, 140, 128]];
        let [q, k, v] = [q, kv, kv].map(|shape| draw.floats(&shape));
        run(&npu, attention(&q, &k, &v)).unwrap();
        let tiles = plan(npu.npu(), shapes).launches()[0].tiles;
        let planned = Memory::ALL.map(|memory| tiles.buffers.bytes(memory) as u64);
        assert_eq!(Vec::from_iter(take_launches().iter().map(|launch| launch.bytes)), [planned]);
        assert!(tiles.tile_rows >= 48, "{tiles:?}");
        conforms(&npu, attention(&q, &k, &v).causal(true));
    }
}

#[test]
fn latent_heads_take_several_turns_in_the_cube_and_several_tiles_of_output() {
    for (soc, dtype) in [(Soc::Ascend310p, F16), (Soc::Ascend910b, F32)] {
        let mut draw = Draw::new(dtype, 2);
        let q = draw.floats(&[1, 3, 576]);
        let cache = draw.floats(&[3, 48, 1, 576]);
        let values = cache.view().slice(3, 0..520).unwrap();
        let table = tensor(I32, &[1, 3], &[2.0, 0.0, 1.0]);
        let length = tensor(I32, &[1], &[131.0]);
        conforms(&npu(soc), paged_attention(&q, &cache, values, &table, &length));
    }
}

#[test]
fn the_workspace_does_not_grow_with_the_lengths() {
    for soc in WITH_A_CUBE {
        let size = |length| plan(soc.into(), [[1, 32, length, 128], [1, 8, length, 128]]).workspace_size();
        assert!(size(1 << 20) == size(1 << 12) && size(1 << 20) < 16 << 20, "{soc}");
    }
}

#[test]
fn a_hidden_key_has_no_effect_even_if_it_is_not_finite() {
    const KEYS: usize = 150;
    for (soc, spoilt) in WITH_A_CUBE.into_iter().zip([f64::NAN, f64::INFINITY, f64::NAN]) {
        let npu = npu(soc);
        let mut draw = Draw::new(F16, 3);
        let q = draw.floats(&[1, 2, 12, 8]);
        let is_spoilt = |key: usize| key == 130 || key == KEYS - 2;
        let mut keys =
            |width: usize| {
                draw.tensor(F16, &[1, 1, KEYS, width], |draw, i| {
                    if is_spoilt(i / width) { spoilt } else { draw.number() }
                })
            };
        let (k, v) = (keys(8), keys(130));
        let mask = |dtype, [seen, hidden]: [f64; 2]| {
            Tensor::from_fn(dtype, &[KEYS], |key| if is_spoilt(key) { hidden } else { seen }).unwrap()
        };
        let (visible, added) = (mask(Bool, [1.0, 0.0]), mask(F32, [0.5, f64::NEG_INFINITY]));
        let call = || attention(&q, &k, &v).return_lse(true);
        conforms(&npu, call().mask(&visible));
        conforms(&npu, call().mask(&added).softcap(5.0));
        // The first two queries see the one spoilt key, and the last two the other.
        conforms(&npu, call().causal(true).window(10));
        let out = run(&npu, call().causal(true).window(10)).unwrap()[0].to_f64();
        let is_finite = out.chunks(130).take(12).map(|row| row.iter().all(|value| value.is_finite()));
        assert!(is_finite.eq((0..12).map(|query| (2..10).contains(&query))));
    }
}

#[test]
fn extreme_scores_sinks_and_caps() {
    let npu = npu(Soc::Ascend910b);
    let one = tensor(F32, &[1, 1, 1, 1], &[1.0]);
    // With one key, the log-sum-exp is the capped score itself.
    let scores =
        Tensor::from_fn(F32, &[1, 1, 400, 1], |i| [1.0, -1.0][i % 2] * 1.06f64.powi(i as i32 - 250)).unwrap();
    for cap in [0.5, 50.0] {
        conforms(&npu, attention(&scores, &one, &one).softcap(cap).return_lse(true));
    }

    let mut draw = Draw::new(F32, 4);
    let q = draw.floats(&[1, 4, 3, 4]);
    let [k, v] = [(); 2].map(|()| draw.floats(&[1, 1, 200, 4]));
    let sinks = tensor(F32, &[4], &[f64::NEG_INFINITY, -1e30, 1e30, f64::NAN]);
    let least = tensor(F32, &[3, 1], &[f32::MIN.into(), f64::NEG_INFINITY, 0.0]);
    conforms(&npu, attention(&q, &k, &v).sinks(&sinks).mask(&least).return_lse(true));
    conforms(&npu, attention(&q, &k, &v).scale(1e4).return_lse(true));
    for offset in [i64::MIN, i64::MAX] {
        conforms(&npu, attention(&q, &k, &v).causal(true).causal_offset(offset).window(usize::MAX >> 1));
    }
}

#[test]
fn a_sequence_has_the_same_bits_alone_in_a_batch_and_in_pages() {
    for soc in WITH_A_CUBE {
        let npu = npu(soc);
        let mut draw = Draw::new(F16, 5);
        // The second sequence has 30 queries, and 300 keys.
        let q = draw.scaled(&[37, 4, 16], 4.0);
        let [k, v] = [(); 2].map(|()| draw.floats(&[320, 2, 16]));
        let (q_ends, kv_ends) = (tensor(I32, &[2], &[7.0, 37.0]), tensor(I32, &[2], &[20.0, 320.0]));
        let packed =
            run(&npu, varlen_attention(&q, &k, &v, &q_ends, &kv_ends).causal(true).window(150)).unwrap();

        let [own_q, own_k, own_v] = [(&q, 7), (&k, 20), (&v, 20)].map(|(tensor, start)| {
            let &[end, heads, size] = tensor.shape() else { unreachable!() };
            let own = tensor.view().slice(0, start..end).unwrap();
            own.reshape(&[1, end - start, heads, size]).unwrap().transpose(1, 2).unwrap()
        });
        let alone = run(&npu, attention(own_q, own_k, own_v).causal(true).window(150)).unwrap();
        let by_token = alone[0].view().transpose(1, 2).unwrap().to_f64();
        assert_eq!(by_token, packed[0].view().slice(0, 7..37).unwrap().to_f64());

        let [k_cache, v_cache] = [&k, &v].map(|tensor| tensor.view().reshape(&[16, 20, 2, 16]).unwrap());
        let table = Tensor::from_fn(I32, &[2, 15], |i| i.saturating_sub(14) as f64).unwrap();
        let lengths = tensor(I32, &[2], &[20.0, 300.0]);
        let paged = paged_attention(&q, k_cache, v_cache, &table, &lengths).q_ends(&q_ends);
        assert_eq!(run(&npu, paged.causal(true).window(150)).unwrap()[0].as_bytes(), packed[0].as_bytes());
    }
}

#[test]
fn a_token_that_is_larger_than_ub_is_cached_in_pieces() {
    let mut draw = Draw::new(F32, 6);
    let [k, v] = [16_000, 6000].map(|width| draw.floats(&[2, 3, width]));
    let [mut k_cache, mut v_cache] = [16_000, 6000].map(|width| draw.floats(&[1, 2, 3, width]));
    let slots = tensor(I32, &[2], &[1.0, 0.0]);
    run(&npu(Soc::KirinX90), write_cache(&k, &v, &mut k_cache, &mut v_cache, &slots)).unwrap();
    for (fresh, cache) in [(k, k_cache), (v, v_cache)] {
        let (first, second) = fresh.as_bytes().split_at(fresh.bytes() / 2);
        assert!(cache.as_bytes() == [second, first].concat());
    }
}
