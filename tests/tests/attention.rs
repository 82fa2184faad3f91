//! `attention` on inputs that have broken other libraries, and on bad ones.

use opwright::DType::{Bool, F16, F32};
use opwright::{Draw, ErrorKind, Tensor, Value, attention, check, context};
use opwright_tests::{POOL, assert_close, everywhere, tensor};

const NAN: f64 = f64::NAN;
/// With this many heads on one key head, two or more queries take the prefill kernel.
const GROUPS: [usize; 2] = [1, 9];

#[test]
fn a_query_that_sees_nothing_gives_zeros() {
    everywhere(|cpu, dtype| {
        for heads in GROUPS {
            let (q, k) = (tensor(dtype, &[1, heads, 2, 4], &[0.0]), tensor(dtype, &[1, 1, 3, 4], &[1.0]));
            let (v, mask) = (
                tensor(dtype, &[1, 1, 3, 1], &[3.0, 6.0, 9.0]),
                tensor(Bool, &[2, 3], &[0.0, 0.0, 0.0, 1.0, 1.0, 1.0]),
            );
            let results = attention(&q, &k, &v).mask(&mask).return_lse(true).run_all(cpu).unwrap();
            assert_eq!(results[0].to_f64(), [0.0, 6.0].repeat(heads));
            assert_close(&results[1], &[f64::NEG_INFINITY, 3f64.ln()].repeat(heads), 1e-7);
        }
    });
}

#[test]
fn causal_lines_the_last_query_up_with_the_last_key() {
    everywhere(|cpu, dtype| {
        for heads in GROUPS {
            let average = |queries: usize, keys: usize, offset: Option<i64>| {
                let (q, v) = (
                    tensor(dtype, &[1, heads, queries, 1], &[0.0]),
                    tensor(dtype, &[1, 1, keys, 1], &[1.0, 2.0, 3.0, 4.0, 5.0]),
                );
                attention(&q, &v, &v).causal(true).causal_offset(offset).run(cpu).unwrap().to_f64()
            };
            assert_eq!(average(2, 5, None), [2.5, 3.0].repeat(heads));
            assert_eq!(average(5, 2, None), [0.0, 0.0, 0.0, 1.0, 1.5].repeat(heads));
            assert_eq!(average(2, 5, Some(0)), [1.0, 1.5].repeat(heads));
            assert_eq!(average(2, 5, Some(i64::MAX)), [3.0, 3.0].repeat(heads));
            assert_eq!(average(2, 5, Some(i64::MIN)), [0.0, 0.0].repeat(heads));
        }
    });
}

#[test]
fn scores_may_be_far_beyond_the_dtype() {
    everywhere(|cpu, dtype| {
        for (queries, scale) in [(1, 0.125), (17, 0.125), (1, 1e20), (17, 1e20)] {
            let (q, k) =
                (tensor(dtype, &[1, 1, queries, 64], &[200.0]), tensor(dtype, &[1, 1, 2, 64], &[200.0]));
            let out =
                attention(&q, &k, &tensor(dtype, &[1, 1, 2, 1], &[1.0, 3.0])).scale(scale).run(cpu).unwrap();
            assert_eq!(out.to_f64(), vec![2.0; queries]);
        }
    });
}

#[test]
fn the_default_scale_comes_from_the_true_head_size() {
    everywhere(|cpu, dtype| {
        let k = Tensor::from_fn(dtype, &[1, 1, 2, 46], |i| if i < 46 { 0.25 } else { 0.0 }).unwrap();
        let v = Tensor::from_fn(dtype, &[1, 1, 2, 46], |i| f64::from(i < 46)).unwrap();
        assert_close(
            &attention(&tensor(dtype, &[1, 1, 1, 46], &[1.0]), &k, &v).run(cpu).unwrap(),
            &[0.845; 46],
            1e-4,
        );
    });
}

#[test]
fn hidden_keys_may_hold_anything_and_visible_nan_spreads() {
    let tokens = opwright_tests::tokens();
    for (dtype, queries, keys) in
        [(F32, 3, 700), (F16, 40, 900), (opwright::DType::Bf16, 3, 21), (opwright::DType::Bf16, 70, 201)]
    {
        let mut draw = Draw::new(dtype, 5);
        let mut poisoned = |poison: f64| {
            draw.tensor(
                dtype,
                &[1, 1, keys, 16],
                |draw, i| if i / 16 % 7 == 3 { poison } else { draw.number() },
            )
        };
        let (k, v, q) = (poisoned(NAN), poisoned(f64::INFINITY), draw.floats(&[1, 1, queries, 16]));
        // The last query alone sees a poisoned key.
        let visible = |i: usize| i % keys % 7 != 3 || i == (queries - 1) * keys + 3;
        let mask = draw.tensor(Bool, &[queries, keys], |_, i| f64::from(visible(i)));
        let out = attention(&q, &k, &v).mask(&mask).run(&context().unwrap()).unwrap().to_f64();
        assert!(out.iter().enumerate().all(|(i, value)| value.is_nan() == (i / 16 == queries - 1)));

        let definition = opwright::find("attention").unwrap();
        let args = [&q, &k, &v, &mask].map(|tensor| Value::Tensor(tensor.view()));
        let args = definition.with_defaults(args.into()).unwrap();
        check::case(definition, &args, &tokens, &*POOL).unwrap();
    }
}

#[test]
fn a_later_position_cannot_poison_an_earlier_one() {
    everywhere(|cpu, dtype| {
        for length in [5, 40] {
            let v = Tensor::from_fn(dtype, &[1, 1, length, 1], |i| if i + 1 < length { 2.0 } else { NAN })
                .unwrap();
            let q = tensor(dtype, &[1, 1, length, 1], &[0.0]);
            assert_close(&attention(&q, &q, &v).causal(true).run(cpu).unwrap(), &v.to_f64(), 0.0);
        }
    });
}

#[test]
fn a_decoded_sequence_does_not_depend_on_its_batch() {
    let mut draw = Draw::new(F32, 1);
    let (q, kv) = (draw.floats(&[64, 2, 1, 8]), draw.floats(&[64, 1, 4096, 8]));
    // The first sequence has every key, and the others have lengths of their own.
    let mask = draw.tensor(Bool, &[64, 1, 1, 4096], |_, i| f64::from(i % 4096 < 4096 - 61 * (i / 4096)));
    for &dtype in opwright::DType::FLOATS {
        let (q, kv) = (q.cast(dtype).unwrap(), kv.cast(dtype).unwrap());
        for token in opwright_tests::tokens() {
            let first = |batch: usize| {
                let [q, kv, mask] = [&q, &kv, &mask].map(|tensor| tensor.view().slice(0, 0..batch).unwrap());
                let out = attention(q, kv, kv)
                    .mask(mask)
                    .run(&opwright::Context::with_token(&*POOL, token))
                    .unwrap();
                out.as_bytes()[..16 * dtype.size()].to_vec()
            };
            assert_eq!([2, 8, 64].map(first), [first(1), first(1), first(1)]);
        }
    }
}

#[test]
fn a_batch_may_pass_65535() {
    let v = Tensor::from_fn(F16, &[65_537, 1, 1, 8], |i| (i / 8 % 251) as f64).unwrap();
    assert_eq!(attention(&v, &v, &v).run(&context().unwrap()).unwrap().as_bytes(), v.as_bytes());
}

#[test]
fn bad_arguments_are_named() {
    let (cpu, mut draw) = (context().unwrap(), Draw::new(F32, 0));
    let (q, k, odd, half) = (
        draw.floats(&[1, 4, 2, 8]),
        draw.floats(&[1, 2, 3, 8]),
        draw.floats(&[1, 3, 3, 8]),
        tensor(F16, &[1, 2, 3, 8], &[0.0]),
    );
    let (call, none) = (|| attention(&q, &k, &k), draw.floats(&[1, 0, 3, 8]));
    for (call, argument, kind) in [
        (attention(&q, &odd, &odd), "k", ErrorKind::Shape),
        (attention(&q, &none, &none), "k", ErrorKind::Shape),
        (attention(&q, &k, &odd), "v", ErrorKind::Shape),
        (attention(&q, &half, &k), "k", ErrorKind::Type),
        (call().mask(&odd), "mask", ErrorKind::Shape),
        (call().mask(&half), "mask", ErrorKind::Type),
        (call().sinks(&k), "sinks", ErrorKind::Shape),
        (call().window(2), "window", ErrorKind::Value),
        (call().causal(true).window(0), "window", ErrorKind::Value),
        (call().causal_offset(0), "causal_offset", ErrorKind::Value),
        (call().softcap(0.0), "softcap", ErrorKind::Value),
        (call().scale(NAN), "scale", ErrorKind::Value),
    ] {
        let error = call.run(&cpu).unwrap_err();
        assert_eq!(
            (error.operator(), error.argument(), error.kind()),
            (Some("attention"), argument, kind),
            "{error}"
        );
    }
}
