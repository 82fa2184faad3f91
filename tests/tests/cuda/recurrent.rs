//! The recurrent layers at real head sizes and around their tiles, and on batches with bad indices.

use opwright::DType::{Bf16, F32, I64};
use opwright::{
    Activation, Draw, ErrorKind, Result, Tensor, View, causal_conv, gated_delta_rule, mamba2_scan,
};
use opwright_tests::tensor;

use crate::{conforms, each_float, gpu, run, run_despite_error};

fn list(values: &[i64]) -> Tensor {
    Tensor::from_slice(values, &[values.len()]).unwrap()
}

fn uniform(draw: &mut Draw, shape: &[usize], factor: f64) -> Tensor {
    draw.tensor(F32, shape, |draw, _| factor * draw.number().abs())
}

#[test]
fn scans_in_every_variant_with_chunks_and_parts_left_over() {
    let (slots, ends) = (list(&[1, 0]), list(&[1, 18]));
    for (dtype, depth, features) in [(Bf16, 64, 64), (Bf16, 128, 40), (F32, 132, 32), (Bf16, 256, 8)] {
        let draw = &mut Draw::new(dtype, 7);
        let [q, k] = [(); 2].map(|()| draw.floats(&[19, 1, depth]));
        let (v, beta) = (draw.floats(&[19, 2, features]), uniform(draw, &[19, 2], 1.0));
        for decays in [&[19, 2][..], &[19, 2, depth]] {
            let (g, mut states) = (uniform(draw, decays, -0.5), uniform(draw, &[2, 2, depth, features], 1.0));
            conforms(gated_delta_rule(&q, &k, &v, &g, &beta, &mut states, &slots).ends(&ends));
        }
        let (a_log, mut states) = (draw.parameter(&[2]), uniform(draw, &[2, 2, features, depth], 1.0));
        conforms(mamba2_scan(&v, &beta, &a_log, &k, &q, &mut states, &slots).ends(&ends).d(&a_log));
    }
}

#[test]
fn convolutions_whose_taps_and_sequences_cross_chunks() {
    each_float(|draw| {
        let (slots, ends) = (list(&[0, 3, 1, 2]), list(&[15, 16, 48, 99]));
        // The last sequence writes its own initial slot after its first tokens, and another after later ones.
        let mut token_slots = vec![-1; 120];
        token_slots[48..52].copy_from_slice(&[2, 4, 2, 5]);
        token_slots[80] = 4;
        for (channels, taps, history) in [(130, 4, 3), (3, 21, 37)] {
            let (x, weight) = (draw.floats(&[120, channels]), draw.parameter(&[channels, taps]));
            let mut states = draw.floats(&[6, channels, history]);
            let token_slots = list(&token_slots);
            let call = causal_conv(&x, &weight, &mut states, &slots).ends(&ends).token_slots(&token_slots);
            conforms(call.activation(Activation::Silu));
        }
    });
}

#[test]
fn more_sequences_than_the_check_has_threads() {
    let draw = &mut Draw::new(Bf16, 7);
    let slots: Vec<_> = draw.permutation(520).into_iter().map(|slot| slot as i64).collect();
    let (x, weight, mut states) = (draw.floats(&[520, 2]), draw.floats(&[2, 4]), draw.floats(&[520, 2, 3]));
    conforms(causal_conv(&x, &weight, &mut states, &list(&slots)));
}

/// The indices of a call.
#[derive(Clone, Copy, Default)]
struct Batch<'a> {
    slots: &'a [i64],
    ends: Option<&'a [i64]>,
    initial_slots: Option<&'a [i64]>,
    token_slots: Option<&'a [i64]>,
}

#[derive(Clone, Copy, Debug)]
enum Layer {
    Conv,
    DeltaRule,
    Mamba2,
}

const LAYERS: [Layer; 3] = [Layer::Conv, Layer::DeltaRule, Layer::Mamba2];
const SLOTS: usize = 4;
const WIDTH: usize = 24;

impl Layer {
    fn states(self) -> Tensor {
        let shape: &[usize] = match self {
            Self::Conv => &[SLOTS, WIDTH, 3],
            Self::DeltaRule | Self::Mamba2 => &[SLOTS, 1, WIDTH, WIDTH],
        };
        Draw::new(F32, 3).floats(shape)
    }

    /// Runs one head, all of whose inputs by token are x, of `[T, 1, WIDTH]`. Returns the output and the new states.
    fn run(self, x: View, mut states: Tensor, batch: Batch) -> ([Tensor; 2], Result<()>) {
        let slots = list(batch.slots);
        let [ends, initial_slots, token_slots] =
            [batch.ends, batch.initial_slots, batch.token_slots].map(|values| values.map(list));
        macro_rules! run_batch {
            ($call:expr) => {{
                let call = ends.iter().fold($call, |call, ends| call.ends(ends));
                let call = initial_slots.iter().fold(call, |call, slots| call.initial_slots(slots));
                let call = token_slots.iter().fold(call, |call, slots| call.token_slots(slots));
                run_despite_error(&gpu(), call)
            }};
        }
        let channels = x.reshape(&[x.shape()[0], WIDTH]).unwrap();
        let weight = tensor(F32, &[WIDTH, 4], &[0.3, -0.7, 1.1]);
        let gate = tensor(F32, &[x.shape()[0], 1], &[-0.25]);
        let a_log = tensor(F32, &[1], &[-1.0]);
        let (results, waited) = match self {
            Self::Conv => run_batch!(causal_conv(channels, &weight, &mut states, &slots)),
            Self::DeltaRule => run_batch!(gated_delta_rule(x, x, x, &gate, &gate, &mut states, &slots)),
            Self::Mamba2 => run_batch!(mamba2_scan(x, &gate, &a_log, x, x, &mut states, &slots)),
        };
        (results.try_into().unwrap(), waited)
    }
}

#[test]
fn a_token_has_the_same_bits_however_its_sequence_is_cut_and_batched() {
    let x = Draw::new(F32, 7).floats(&[21, 1, WIDTH]);
    for layer in LAYERS {
        let both = Batch { slots: &[0, 2], ends: Some(&[1, 21]), ..Batch::default() };
        let ([expected, expected_states], waited) = layer.run(x.view(), layer.states(), both);
        waited.unwrap();

        let mut states = layer.states();
        let mut bytes = Vec::new();
        for (slot, tokens) in [(0, 0..1), (2, 1..2), (2, 2..20), (2, 20..21)] {
            let ends = [tokens.len() as i64];
            let alone =
                Batch { slots: &[slot], ends: (tokens.len() > 1).then_some(&ends), ..Batch::default() };
            let ([out, new_states], waited) = layer.run(x.view().slice(0, tokens).unwrap(), states, alone);
            waited.unwrap();
            bytes.extend_from_slice(out.as_bytes());
            states = new_states;
        }
        assert!(bytes == expected.as_bytes() && states.as_bytes() == expected_states.as_bytes(), "{layer:?}");
    }
}

/// A letter for each of `count` equal parts: `N` if it is all NaN, `=` if it is as it was `before`, and `.` if finite.
fn pattern(tensor: &Tensor, count: usize, before: &[f64]) -> String {
    let values = tensor.to_f64();
    let len = values.len() / count;
    let letter = |(index, part): (usize, &[f64])| match part {
        _ if part.iter().all(|value| value.is_nan()) => 'N',
        _ if before.chunks(len).nth(index) == Some(part) => '=',
        _ if part.iter().all(|value| value.is_finite()) => '.',
        _ => '?',
    };
    values.chunks(len).enumerate().map(letter).collect()
}

/// Holds a batch of five tokens to an error, and to the [`pattern`]s of its tokens and of its slots.
#[track_caller]
fn is_poisoned(batch: Batch, (argument, culprit): (&str, i64), expected: [&str; 2]) {
    let x = Draw::new(F32, 7).floats(&[5, 1, WIDTH]);
    for layer in LAYERS {
        let ([out, states], waited) = layer.run(x.view(), layer.states(), batch);
        let error = waited.unwrap_err();
        assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, argument), "{layer:?}");
        assert!(error.to_string().contains(&format!("got {culprit},")), "{error}");
        let found = [pattern(&out, 5, &[]), pattern(&states, SLOTS, &layer.states().to_f64())];
        assert_eq!(found, expected, "{layer:?}");
    }
}

const GOOD: Batch =
    Batch { slots: &[0, 1, 2], ends: Some(&[1, 3, 4]), initial_slots: None, token_slots: None };

#[test]
fn an_index_out_of_range_poisons_its_sequence() {
    for wild in [-2, 6, 1 << 32, i64::MIN] {
        is_poisoned(Batch { slots: &[0, wild, 2], ..GOOD }, ("slots", wild), [".NN..", ".=.="]);
        is_poisoned(
            Batch { initial_slots: Some(&[0, wild, 3]), ..GOOD },
            ("initial_slots", wild),
            [".NN..", ".N.="],
        );
        is_poisoned(
            Batch { token_slots: Some(&[-1, 3, wild, -1, -1]), ..GOOD },
            ("token_slots", wild),
            [".NN..", ".N.N"],
        );
        is_poisoned(
            Batch { token_slots: Some(&[-1, -1, -1, -1, wild]), ..GOOD },
            ("token_slots", wild),
            [".....", "...="],
        );
        is_poisoned(Batch { ends: Some(&[1, wild, 4]), ..GOOD }, ("ends", wild), [".NNNN", ".NN="]);
        // A lone sequence has no launch to check it.
        is_poisoned(Batch { slots: &[wild], ends: Some(&[3]), ..GOOD }, ("slots", wild), ["NNN..", "===="]);
        is_poisoned(Batch { slots: &[1], ends: Some(&[wild]), ..GOOD }, ("ends", wild), ["NNNNN", "=N=="]);
    }
    is_poisoned(Batch { ends: Some(&[1, 3, 2]), ..GOOD }, ("ends", 2), ["...NN", "..N="]);
}

#[test]
fn a_sequence_that_uses_a_slot_that_another_writes_is_poisoned() {
    is_poisoned(Batch { slots: &[2, 1, 2], ..GOOD }, ("slots", 2), ["N..N.", "=.N="]);
    is_poisoned(Batch { initial_slots: Some(&[3, 0, 3]), ..GOOD }, ("initial_slots", 0), [".NN..", ".N.="]);
    is_poisoned(
        Batch { token_slots: Some(&[-1, 3, -1, 3, -1]), ..GOOD },
        ("token_slots", 3),
        [".NNN.", ".NNN"],
    );
}

#[test]
fn a_deeper_state_than_registers_hold_is_refused_by_name() {
    let (keys, x, gate) =
        (tensor(F32, &[1, 1, 257], &[1.0]), tensor(F32, &[1, 1, 1], &[1.0]), tensor(F32, &[1, 1], &[0.0]));
    let (mut states, slots) = (tensor(F32, &[1, 1, 257, 1], &[0.0]), tensor(I64, &[1], &[0.0]));
    let error = run(gated_delta_rule(&keys, &keys, &x, &gate, &gate, &mut states, &slots)).unwrap_err();
    assert_eq!((error.kind(), error.argument()), (ErrorKind::Unsupported, "k"));
    assert!(error.to_string().contains("at most 256"), "{error}");
}
