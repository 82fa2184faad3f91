//! The matrix operators on inputs that have broken other libraries, and on bad ones.

use opwright::DType::{Bf16, F16, F32, I32, I64};
use opwright::{
    Activation, Draw, Error, ErrorKind, Tensor, View, context, ffn, fused_moe, gated_ffn, grouped_linear,
    linear, pack, unpack,
};
use opwright_tests::{assert_close, everywhere, tensor};

const NAN: f64 = f64::NAN;

/// Each row of `[rows, width]` repeats one value.
fn rows_of(values: impl IntoIterator<Item = f64>, width: usize) -> Vec<f64> {
    values.into_iter().flat_map(|value| vec![value; width]).collect()
}

fn plain_and_packed(weight: Tensor) -> [Tensor; 2] {
    [pack(&weight).run(&context().unwrap()).unwrap(), weight]
}

#[test]
fn the_weights_of_empty_groups_are_not_used() {
    everywhere(|cpu, dtype| {
        let ends = tensor(I32, &[6], &[0.0, 3.0, 3.0, 3.0, 5.0, 5.0]);
        for weight in
            plain_and_packed(tensor(dtype, &[6, 3, 4], &rows_of([NAN, 1.0, NAN, NAN, 4.0, NAN], 12)))
        {
            let out = grouped_linear(&tensor(dtype, &[5, 4], &[1.0]), &weight, &ends).run(cpu).unwrap();
            assert_eq!(out.to_f64(), rows_of([4.0, 4.0, 4.0, 16.0, 16.0], 3));
        }
    });
}

#[test]
fn rows_past_the_last_group_come_out_zero() {
    everywhere(|cpu, dtype| {
        let x = tensor(dtype, &[8, 3], &rows_of([1.0, 1.0, 1.0, 1.0, 1.0, NAN, NAN, NAN], 3));
        for weight in plain_and_packed(tensor(dtype, &[2, 2, 3], &[1.0])) {
            let (mut out, ends) = (tensor(dtype, &[8, 2], &[NAN]), tensor(I64, &[2], &[2.0, 5.0]));
            grouped_linear(&x, &weight, &ends)
                .run_into(cpu, [out.view_mut()], &mut Default::default())
                .unwrap();
            assert_eq!(out.to_f64(), rows_of([3.0, 3.0, 3.0, 3.0, 3.0, 0.0, 0.0, 0.0], 2));
        }
    });
}

#[test]
fn no_tile_spans_two_groups() {
    everywhere(|cpu, dtype| {
        for weight in plain_and_packed(tensor(dtype, &[3, 5, 8], &rows_of([1.0, 2.0, 3.0], 40))) {
            let (x, ends) = (tensor(dtype, &[196, 8], &[1.0]), tensor(I32, &[3], &[1.0, 131.0, 196.0]));
            let out = grouped_linear(&x, &weight, &ends).run(cpu).unwrap();
            assert_eq!(out.to_f64(), [vec![8.0; 5], vec![16.0; 130 * 5], vec![24.0; 65 * 5]].concat());
        }
    });
}

#[test]
fn activations_survive_large_inputs() {
    let inputs = [-100.0, -14.0, 11.0, 40.0, 100.0];
    let (gelu, silu) = ([0.0, 0.0, 11.0, 40.0, 100.0], [0.0, -1.164_138e-5, 10.999_816, 40.0, 100.0]);
    everywhere(|cpu, dtype| {
        let (one, up) = (tensor(dtype, &[1], &[1.0]), tensor(dtype, &[67, 1], &inputs));
        let identity = Tensor::from_fn(dtype, &[67, 67], |i| f64::from(i % 68 == 0)).unwrap();
        for (activation, expected) in
            [(Activation::Gelu, gelu), (Activation::GeluTanh, gelu), (Activation::Silu, silu)]
        {
            let out = ffn(&one, &up, &identity).activation(activation).run(cpu).unwrap();
            assert_close(&out, &expected.repeat(14)[..67], 1e-6);
        }
    });
}

#[test]
fn a_long_sum_is_rounded_once_and_drops_no_term() {
    everywhere(|cpu, dtype| {
        // The sum crosses several blocks of K, and a 16-bit accumulator would stall long before its end.
        let signs = |i: usize| if i % 4999 < 2600 { 1.0 } else { -1.0 };
        for weight in plain_and_packed(Tensor::from_fn(dtype, &[17, 4999], signs).unwrap()) {
            for rows in [1, 13, 50] {
                let out = linear(&tensor(dtype, &[rows, 4999], &[1.0]), &weight).run(cpu).unwrap();
                assert_eq!(out.to_f64(), vec![201.0; rows * 17]);
            }
        }
    });
}

#[test]
fn an_empty_slot_ignores_its_routing_weight() {
    everywhere(|cpu, dtype| {
        let (gate_up, down) =
            (tensor(dtype, &[2, 2, 1], &[2.0, 3.0, NAN, NAN]), tensor(dtype, &[2, 1, 1], &[1.0, NAN]));
        let (ids, weights) =
            (tensor(I32, &[2, 2], &[-1.0, 0.0, -1.0, -1.0]), tensor(F32, &[2, 2], &[NAN, 0.5, NAN, NAN]));
        let x = tensor(dtype, &[2, 1], &[1.0, NAN]);
        let out =
            fused_moe(&x, &gate_up, &down, &ids, &weights).activation(Activation::Relu).run(cpu).unwrap();
        assert_eq!(out.to_f64(), [3.0, 0.0]);
    });
}

#[test]
fn packing_is_exact_and_the_same_on_every_instruction_set() {
    everywhere(|cpu, dtype| {
        let awkward = [f64::INFINITY, -0.0, 2f64.powi(-24), 2f64.powi(-130), -65504.0, 0.1, NAN];
        let weight = tensor(dtype, &[2, 33, 71], &awkward);
        let [expected, weight] = plain_and_packed(weight);
        let packed = pack(&weight).run(cpu).unwrap();
        assert_eq!(packed.as_bytes(), expected.as_bytes());
        assert_eq!(unpack(&packed).run(cpu).unwrap().as_bytes(), weight.as_bytes());
    });
}

#[track_caller]
fn assert_refused(result: Result<Tensor, Error>, kind: ErrorKind, message: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(message), "{:?}: {error}", error.kind());
}

#[test]
fn a_damaged_packed_weight_is_refused() {
    let (cpu, x) = (context().unwrap(), tensor(Bf16, &[1, 8], &[1.0]));
    for (byte, message) in [(0, "without its header"), (8, "version 3"), (40, "K = 10")] {
        let [mut packed, _] = plain_and_packed(tensor(Bf16, &[4, 8], &[1.0]));
        packed.as_bytes_mut()[byte] ^= 2;
        assert_refused(linear(&x, &packed).run(&cpu), ErrorKind::Value, message);
        assert_refused(unpack(&packed).run(&cpu), ErrorKind::Value, message);
    }
    let [packed, _] = plain_and_packed(tensor(Bf16, &[4, 8], &[1.0]));
    for changed in
        [packed.view().slice(0, 0..2), packed.view().slice(2, 0..7), packed.view().reshape(&[packed.len()])]
    {
        assert_eq!(linear(&x, changed.unwrap()).run(&cpu).unwrap_err().argument(), "weight");
    }
}

#[test]
fn wrong_shapes_and_dtypes_are_named() {
    let (cpu, mut draw) = (context().unwrap(), Draw::new(Bf16, 0));
    let (x, down) = (draw.floats(&[2, 8]), draw.floats(&[8, 3]));
    for weight in plain_and_packed(draw.floats(&[4, 9])) {
        assert_refused(
            linear(&x, &weight).run(&cpu),
            ErrorKind::Shape,
            "linear: weight: expected the shape [N, 8], to multiply bf16[2, 8], got",
        );
    }
    for weight in plain_and_packed(tensor(F16, &[4, 8], &[1.0])) {
        assert_refused(linear(&x, &weight).run(&cpu), ErrorKind::Type, "f16[4, 8]");
    }
    let weight = draw.floats(&[5, 8]);
    assert_refused(
        linear(&x, &weight).bias(&down).run(&cpu),
        ErrorKind::Shape,
        "bias: expected the shape [5]",
    );
    assert_refused(
        linear(&tensor(I32, &[2, 8], &[1.0]), &weight).run(&cpu),
        ErrorKind::Type,
        "x: expected a tensor of f32, f16 or bf16",
    );
    assert_refused(gated_ffn(&x, &weight, &down).run(&cpu), ErrorKind::Shape, "gate_up: expected an even N");
    assert_refused(ffn(&x, &weight, &down).run(&cpu), ErrorKind::Shape, "down: expected the shape [N, 5]");
}

#[test]
fn a_bad_index_is_named_and_nothing_is_written() {
    let (cpu, mut draw) = (context().unwrap(), Draw::new(F32, 0));
    let (x, stack, down, scales) =
        (draw.floats(&[2, 4]), draw.floats(&[2, 4, 4]), draw.floats(&[2, 4, 2]), draw.floats(&[2, 1]));
    let mut out = tensor(F32, &[2, 4], &[7.0]);
    for bad in [[1, 0], [1, 3], [-2, 1], [0, i64::MAX]] {
        let ends = View::new(&bad, &[2]).unwrap();
        let error = grouped_linear(&x, &stack, ends)
            .run_into(&cpu, [out.view_mut()], &mut Default::default())
            .unwrap_err();
        assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, "ends"));
    }
    for bad in [[0, 2], [-2, 0], [1, 1i64 << 32]] {
        let call = fused_moe(&x, &stack, &down, View::new(&bad, &[2, 1]).unwrap(), &scales);
        let error = call.run_into(&cpu, [out.view_mut()], &mut Default::default()).unwrap_err();
        assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, "ids"));
    }
    assert_eq!(out.to_f64(), [7.0; 8]);
}
