//! LayerNorm, the gated norm and the elementwise operators, on aligned rows of real lengths.

use opwright::DType::{self, Bf16, F16, F32};
use opwright::{
    Nonlinearity, NormGate, Tensor, activate, add, add_layer_norm, cast, gate, gated_rms_norm, layer_norm,
    multiply,
};

use crate::{conforms, each_float, run};

#[test]
fn layer_norm_of_rows_that_take_a_few_lanes_several_teams_or_more_reads() {
    each_float(|draw| {
        for width in [128, 1280, 16_392] {
            let (x, residual) = (draw.floats(&[2, width]), draw.floats(&[2, width]));
            let (weight, bias) = (draw.floats(&[width]), draw.floats(&[width]));
            conforms(layer_norm(&x).weight(&weight).bias(&bias));
            conforms(add_layer_norm(&x, &residual).weight(&draw.parameter(&[width])));
            conforms(add_layer_norm(&x, &residual).bias(&bias).return_sum(true));
        }
    });
}

#[test]
fn add_layer_norm_has_the_bits_of_its_two_steps() {
    each_float(|draw| {
        let (x, residual) = (draw.floats(&[3, 776]), draw.scaled(&[3, 776], 50.0));
        let sum = run(add(&x, &residual)).unwrap();
        let fused = run(add_layer_norm(&x, &residual)).unwrap();
        assert_eq!(fused[0].as_bytes(), run(layer_norm(&sum[0])).unwrap()[0].as_bytes());
    });
}

#[test]
fn gated_norm_of_groups_that_take_a_few_lanes_several_teams_or_a_second_read() {
    each_float(|draw| {
        for (width, group_size) in [(1152, 128), (4096, 2048), (16_392, 16_392)] {
            let (x, gates) = (draw.floats(&[2, width]), draw.scaled(&[2, width], 6.0));
            let weight = draw.parameter(&[width]);
            let call = || gated_rms_norm(&x, &gates, &weight).group_size(group_size);
            conforms(call().gate_first(true));
            conforms(call().activation(NormGate::Sigmoid));
        }
    });
}

#[test]
fn elementwise_operators_on_whole_vectors_in_several_blocks() {
    each_float(|draw| {
        let (x, y) = (draw.scaled(&[5, 520], 6.0), draw.floats(&[5, 520]));
        conforms(multiply(&x, &draw.floats(&[5, 1])));
        conforms(gate(&x, &y).alpha(1.702).limit(3.0).up_offset(1.0));
        for &dtype in DType::FLOATS {
            conforms(cast(&x, dtype));
            conforms(activate(&x, Nonlinearity::Tanh).dtype(dtype));
        }
    });
}

#[test]
fn every_function_keeps_nan_and_takes_infinities() {
    let x = Tensor::from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 3e38, -3e38], &[7])
        .unwrap();
    for &function in Nonlinearity::ALL {
        conforms(activate(&x, function));
    }
}

#[test]
fn a_cast_to_the_same_type_keeps_the_payload_of_a_nan() {
    for dtype in [F32, F16, Bf16] {
        let bytes: Vec<u8> = [0xf5, 0xff].repeat(22);
        let layout = opwright::Layout::new(dtype, &[bytes.len() / dtype.size()]).unwrap();
        let x = opwright::View::from_bytes(&bytes, layout).unwrap();
        assert_eq!(run(cast(x, dtype)).unwrap()[0].as_bytes(), bytes);
    }
}
