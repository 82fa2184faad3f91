//! `sample` on vocabularies of real sizes, at the limits of its options, and on rows that have no token.

use opwright::DType::{Bf16, F16, F32};
use opwright::{Draw, ErrorKind, Tensor, sample};
use opwright_tests::tensor;

use crate::{conforms, each_float, gpu, run, run_despite_error};

fn random_numbers(draw: &mut Draw, rows: usize) -> Tensor {
    draw.tensor(F32, &[rows], |draw, _| draw.below(1 << 24) as f64 / f64::from(1 << 24))
}

fn every_filter_conforms(logits: &Tensor, random: &Tensor) {
    let drawn = || sample(logits).random(random);
    conforms(sample(logits));
    conforms(drawn().temperature(0.8));
    conforms(drawn().min_p(0.05));
    conforms(drawn().top_p(0.9));
    conforms(drawn().top_k(20).top_p(0.95).temperature(0.6));
    // More than there are segments, whose maxima then bound nothing.
    conforms(drawn().top_k(3000).min_p(0.001));
}

#[test]
fn real_vocabularies_with_a_few_likely_tokens() {
    // The second row of GPT-2's is not aligned.
    for (dtype, shape) in [(F32, [1, 32_000]), (F16, [2, 50_257]), (Bf16, [1, 151_936])] {
        let draw = &mut Draw::new(dtype, 7);
        let logits = draw.tensor(dtype, &shape, |draw, _| {
            let is_likely = draw.below(1000) == 0;
            3.0 * draw.number() + if is_likely { 12.0 } else { 0.0 }
        });
        every_filter_conforms(&logits, &random_numbers(draw, shape[0]));
    }
}

#[test]
fn flat_rows_around_the_edges_of_segments() {
    each_float(|draw| {
        for vocabulary in [256, 257, 2047] {
            every_filter_conforms(&draw.floats(&[3, vocabulary]), &random_numbers(draw, 3));
        }
    });
}

#[test]
fn ties_in_the_longest_row_are_kept_by_id() {
    let vocabulary = 1 << 20;
    let logits = tensor(Bf16, &[1, vocabulary], &[0.0, -0.0]);
    let random = tensor(F32, &[1], &[0.75]);
    let drawn = |top_p| run(sample(&logits).random(&random).top_p(top_p)).unwrap()[0].to_f64()[0] as usize;
    assert_eq!(drawn(1.0), vocabulary / 4 * 3);
    assert_eq!(drawn(0.5), vocabulary / 8 * 3);

    let error = run(sample(&tensor(Bf16, &[vocabulary + 1], &[0.0]))).unwrap_err();
    assert_eq!((error.kind(), error.argument()), (ErrorKind::Unsupported, "logits"));
    assert!(error.to_string().contains("at most 1048576 logits"), "{error}");
}

#[test]
fn options_and_logits_at_their_limits() {
    let random = tensor(F32, &[4], &[0.0, 0.3, 0.7, 1.0 - 2f64.powi(-24)]);
    let masked = f64::NEG_INFINITY;
    for values in [
        [masked, 1.0, -2.0, 1.0, 0.5],
        [3e38, -3e38, masked, 1e38, 0.0],
        [0.0, 1e-40, masked, -1e-40, masked],
    ] {
        let logits = tensor(F32, &[4, 5], &values);
        for temperature in [1e-300, 1e-40, 1.0, 3e38] {
            let drawn = || sample(&logits).random(&random).temperature(temperature);
            conforms(drawn());
            conforms(drawn().top_k(1));
            conforms(drawn().top_k(4).top_p(0.6));
            conforms(drawn().top_p(0.0));
            conforms(drawn().top_p(1.0 - 1e-12).min_p(0.1));
            conforms(drawn().min_p(1.0));
        }
    }
}

#[test]
fn a_row_with_no_token_is_poisoned_and_reported() {
    const VOCABULARY: usize = 600;
    // In the good rows, one token has all the probability.
    let logits = |spoil: &dyn Fn(usize) -> Option<f64>| {
        let logit = |i| {
            let id = i % VOCABULARY;
            spoil(id).filter(|_| i / VOCABULARY == 1).unwrap_or(if id == 7 { 200.0 } else { 0.0 })
        };
        Tensor::from_fn(Bf16, &[3, VOCABULARY], logit).unwrap()
    };
    let is_found = |logits: &Tensor, number, argument| {
        let random = tensor(F32, &[3], &[0.5, number, 0.5]);
        for temperature in [0.0, 1.0] {
            let call = sample(logits).random(&random).temperature(temperature).top_p(0.9);
            let (results, waited) = run_despite_error(&gpu(), call);
            let error = waited.unwrap_err();
            assert_eq!((error.operator(), error.argument()), (Some("sample"), argument));
            assert!(error.to_string().contains("got 1,"), "{error}");
            assert_eq!(results[0].as_slice::<i32>().unwrap(), [7, i32::MIN, 7]);
        }
    };
    for wild in [f64::NAN, -f64::NAN, f64::INFINITY] {
        is_found(&logits(&|id| (id == VOCABULARY - 1).then_some(wild)), 0.5, "logits");
    }
    is_found(&logits(&|_| Some(f64::NEG_INFINITY)), 0.5, "logits");
    for wild in [1.0, -0.1, f64::NAN] {
        is_found(&logits(&|_| None), wild, "random");
    }
}
