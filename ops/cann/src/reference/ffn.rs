use gmm::Activation;
use gmm::variants::activate;
use opwright_core::DType::{Bf16, F32, I8, I64, U8};
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::weights::{self, Group, Mode, exact};
use super::{Case, Results, Samples, case, code};
use crate::host::matmul::ffn::FfnValues;

pub(crate) fn ffn(args: &FfnValues, results: &mut Results) {
    let array = args.token_array.as_ref().map(|array| array.iter().map(|&rows| rows as f64).collect());
    let tokens: Option<Vec<f64>> = array.or(args.token_tensor.map(|tensor| tensor.data.clone()));
    let (name, dtype, width) = (args.function.name(), args.x.dtype, args.x.width());
    let activation = match name {
        "relu" | "reglu" => Activation::Relu,
        "silu" | "swiglu" => Activation::Silu,
        "gelu" | "geglu" => Activation::GeluTanh,
        _ => Activation::QuickGelu,
    };
    let codes = args.weight2.data.len() * if args.weight2.dtype == U8 { 2 } else { 1 };
    let (inner, gated) = (codes / tokens.as_ref().map_or(1, Vec::len) / width, name.ends_with("glu"));
    for (row, x) in args.x.rows().enumerate() {
        let end =
            |tokens: &[f64], e: usize| if args.cumulative { tokens[e] } else { tokens[..=e].iter().sum() };
        let index = tokens
            .as_ref()
            .map_or(0, |tokens| (0..tokens.len()).filter(|&e| end(tokens, e) <= row as f64).count());
        let up = Group {
            index,
            bias: args.bias1,
            scale: args.deq_scale1,
            antiquant: [args.antiquant_scale1, args.antiquant_offset1],
        };
        let down = Group {
            index,
            bias: args.bias2,
            scale: args.deq_scale2,
            antiquant: [args.antiquant_scale2, args.antiquant_offset2],
        };
        let h = up.product(&exact(x), dtype, args.weight1, inner << usize::from(gated), 1.0);
        let hidden = |i: usize| {
            let h = if gated {
                h[i].times(activate(activation, h[inner + i]))
            } else {
                activate(activation, h[i])
            };
            let own = |tensor: &Array| match tensor.shape.len() + usize::from(tokens.is_none()) {
                2 if tensor.width() == inner => tensor.row(index)[i],
                _ => tensor.data[index.min(tensor.data.len() - 1)],
            };
            args.scale.map_or(h.rounded(dtype), |scale| {
                code(Expected::sum([h.times(own(scale)), args.offset.map_or(0.0, own).into()]))
            })
        };
        results.put(
            "y",
            row * width,
            down.product(&Vec::from_iter((0..inner).map(hidden)), dtype, args.weight2, width, 1.0),
        );
    }
}

pub(crate) fn samples(draw: &mut Draw) -> Vec<Case> {
    if draw.dtype == F32 {
        return Vec::new();
    }
    let sized: [(Mode, &str, &[i64], [usize; 2]); 10] = [
        (Mode::Floats, "gelu", &[], [20, 33]),
        (Mode::Floats, "swiglu", &[], [18, 21]),
        (Mode::Floats, "fastgelu", &[0, 0], [4, 4]),
        (Mode::Floats, "geglu", &[2, 0, 14], [16, 48]),
        (Mode::Codes(I8, 0), "relu", &[3, 1], [19, 17]),
        (Mode::Codes(U8, 3), "reglu", &[], [18, 24]),
        (Mode::TransposedNibbles, "silu", &[1, 5], [14, 22]),
        (Mode::Integers, "gelu", &[2, 0, 5], [21, 19]),
        (Mode::Integers, "swiglu", &[], [13, 10]),
        (Mode::Tiles, "relu", &[4, 2], [32, 32]),
    ];
    let mut cases = Vec::new();
    for (index, (mode, function, counts, [width, inner])) in sized.into_iter().enumerate() {
        // The forms of the experts' tokens: counts in an array, ends in an array, and either in a tensor.
        for form in 0..if counts.is_empty() { 1 } else { 3 } {
            let (experts, cumulative) =
                (&[counts.len()][..counts.len().min(1)], form == 1 || form == 2 && index % 2 == 0);
            let rows = if counts.is_empty() { vec![2, 3] } else { vec![counts.iter().sum::<i64>() as usize] };
            let (shape, columns) =
                ([&rows[..], &[width]].concat(), if function.ends_with("glu") { 2 * inner } else { inner });
            let (weight1, bias1, [scale1, offset1]) = weights::layer(draw, mode, experts, [width, columns]);
            let (weight2, bias2, [scale2, offset2]) = weights::layer(draw, mode, experts, [inner, width]);
            let tokens: Vec<i64> =
                (0..counts.len()).map(|e| counts[if cumulative { 0 } else { e }..=e].iter().sum()).collect();
            let mut case = case! {
                x: weights::rows(draw, mode, &shape), weight1: weight1, weight2: weight2,
                token_array: (form < 2 && !counts.is_empty()).then(|| tokens.clone()),
                token_tensor: (form == 2).then(|| draw.exactly(I64, experts, &tokens)),
                bias1: (index > 0).then_some(bias1), bias2: (index > 0).then_some(bias2),
                antiquant_scale1: scale1, antiquant_scale2: scale2, antiquant_offset1: offset1,
                antiquant_offset2: offset2, function: function, cumulative: cumulative.then_some(true),
                y: draw.result(&shape),
            };
            if matches!(mode, Mode::Integers | Mode::Tiles) {
                let dtype = if draw.dtype == Bf16 { Bf16 } else { [F32, I64][index % 2] };
                let [deq1, deq2] = [columns, width]
                    .map(|columns| weights::scales(draw, dtype, &[experts, &[columns]].concat(), 3e-5, 0));
                let scale = if index == 7 { experts.to_vec() } else { [experts, &[inner]].concat() };
                case = case! {
                    case; deq_scale1: deq1, deq_scale2: deq2, scale: draw.between(F32, &scale, 20.0, 60.0),
                    offset: draw.between(F32, &[counts.len().max(1)], -9.0, 9.0),
                };
            }
            cases.push(case);
        }
    }
    cases
}
