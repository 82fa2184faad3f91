use std::ops::Range;

use gmm::Activation::{Gelu, GeluTanh, QuickGelu, Relu, Silu};
use gmm::variants::activate;
use opwright_core::DType::{Bf16, F16, F32, I8, I32, I64, U8};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw, Tensor};

use super::weights::{self, Group, Mode, exact, unpack};
use super::{Case, Results, Samples, case, code, quantise};
use crate::host::matmul::grouped::{GroupedMatmulValues, MatmulAddValues};
use crate::host::matmul::swiglu::SwigluQuantValues;

/// Each group that a list of this type names, with its rows.
pub(super) fn runs(list: &Array, list_type: usize) -> Vec<(usize, Range<usize>)> {
    let mut start = 0;
    let run = |entry: usize| {
        let (group, end) = match list_type {
            0 => (entry, list.data[entry] as usize),
            1 => (entry, start + list.data[entry] as usize),
            _ => (list.row(entry)[0] as usize, start + list.row(entry)[1] as usize),
        };
        (group, std::mem::replace(&mut start, end)..end)
    };
    (0..list.shape[0]).map(run).collect()
}

pub(crate) fn grouped_matmul(args: &GroupedMatmulValues, results: &mut Results) {
    let &GroupedMatmulValues { x, weight, out, .. } = args;
    let result = |group: usize, row: &[f64], global_row: usize, out: &Array| {
        let (member, index) = if weight.len() == 1 { (0, group) } else { (group, 0) };
        let [bias, scale, scales, offsets] =
            [args.bias, args.scale, args.antiquant_scale, args.antiquant_offset]
                .map(|list| list.map(|list| list[member]));
        let row_scale = args.row_scale.map_or(1.0, |list| list[0].data[global_row]);
        let sums = Group { index, bias, scale, antiquant: [scales, offsets] }.product(
            &exact(row),
            x[0].dtype,
            weight[member],
            out.width(),
            row_scale,
        );
        let finish = |(n, sum): (usize, Expected)| match (scale, args.activation) {
            (Some(scale), _) if out.dtype == I8 => {
                code(Expected::sum([sum, unpack(scale, index * out.width() + n)[1].into()]))
            }
            (_, 0) => sum,
            (_, kind) => activate([Relu, GeluTanh, Gelu, QuickGelu, Silu][kind - 1], sum),
        };
        sums.into_iter().enumerate().map(finish).collect::<Vec<_>>()
    };
    let (width, mut first) = (out[0].width(), 0);
    match (args.group_type, args.group_list.filter(|_| x.len() == 1)) {
        (0, Some(list)) => {
            for (group, row) in runs(list, args.list_type)
                .into_iter()
                .flat_map(|(group, rows)| rows.map(move |row| (group, row)))
            {
                results.put("out", row * width, result(group, x[0].row(row), row, out[0]));
            }
        }
        (2, Some(list)) => {
            for (group, inner) in runs(list, args.list_type) {
                let element = |i: usize| {
                    Expected::sum(inner.clone().map(|k| x[0].row(i / width)[k] * weight[0].row(k)[i % width]))
                };
                results.put("out", group * x[0].shape[0] * width, (0..x[0].shape[0] * width).map(element));
            }
        }
        (2, None) => {
            for (group, weight) in weight.iter().enumerate() {
                for (row, x) in x[0].rows().enumerate() {
                    results.put_in(
                        "out",
                        group,
                        row * out[group].width(),
                        result(group, &x[first..first + weight.shape[0]], row, out[group]),
                    );
                }
                first += weight.shape[0];
            }
        }
        (group_type, _) => {
            for (group, (row, x)) in
                x.iter().enumerate().flat_map(|(group, x)| x.rows().enumerate().map(move |row| (group, row)))
            {
                let (member, row) = if group_type == 0 { (0, first) } else { (group, row) };
                results.put_in(
                    "out",
                    member,
                    row * out[member].width(),
                    result(group, x, first, out[member]),
                );
                first += 1;
            }
        }
    }
}

/// A call with a weight of each of `shapes`, stacked `groups` deep, and these rows and outputs.
fn sample(
    draw: &mut Draw,
    (mode, out): (Mode, DType),
    groups: &[usize],
    shapes: &[[usize; 2]],
    [xs, outs]: [&[&[usize]]; 2],
) -> Case {
    let mut lists: [Vec<Tensor>; 5] = Default::default();
    for &shape in shapes {
        let (weight, bias, [scales, offsets]) = weights::layer(draw, mode, groups, shape);
        let dtype = [(F16, F32), (Bf16, Bf16), (I8, I64)]
            .into_iter()
            .find(|&(given, _)| given == out && matches!(mode, Mode::Integers | Mode::Tiles));
        let scale = dtype.map(|(_, dtype)| {
            weights::scales(draw, dtype, bias.shape(), if out == I8 { 2e-3 } else { 5e-5 }, 40)
        });
        let scale = match mode {
            Mode::Nibbles(runs) => {
                Some(weights::scales(draw, I64, &[groups, &[runs, shape[1]]].concat(), 1e-3, 0))
            }
            _ => scale,
        };
        lists
            .iter_mut()
            .zip([Some(weight), Some(bias), scale, scales, offsets])
            .for_each(|(list, tensor)| list.extend(tensor));
    }
    let [weight, bias, scale, scales, offsets] = lists.map(|list| (!list.is_empty()).then_some(list));
    case! {
        x: Vec::from_iter(xs.iter().map(|shape| weights::rows(draw, mode, shape))),
        weight: weight, bias: bias, scale: scale, antiquant_scale: scales, antiquant_offset: offsets,
        split_item: if outs.len() == 1 { 2 + draw.below(2) } else { draw.below(2) },
        out: Vec::from_iter(outs.iter().map(|shape| draw.output(out, shape))),
    }
}

pub(crate) fn grouped_matmul_samples(draw: &mut Draw) -> Vec<Case> {
    let (float, mut cases) = (draw.dtype, Vec::new());
    let modes: &[(Mode, DType)] = match float {
        F32 => &[(Mode::Floats, F32), (Mode::Integers, I32), (Mode::Integers, I8), (Mode::Tiles, I32)],
        F16 => &[
            (Mode::Floats, F16),
            (Mode::Codes(I8, 2), F16),
            (Mode::Codes(U8, 0), F16),
            (Mode::Integers, F16),
            (Mode::Nibbles(2), F16),
        ],
        _ => &[
            (Mode::Floats, Bf16),
            (Mode::Codes(I8, 0), Bf16),
            (Mode::TransposedNibbles, Bf16),
            (Mode::Integers, Bf16),
        ],
    };
    // Groups of 3, 0 and 14 rows, in each type of list.
    let list = |draw: &mut Draw, list_type: usize| {
        let values: &[i64] = [&[3, 3, 17][..], &[3, 0, 14], &[2, 14, 0, 3, 1, 0]][list_type];
        draw.exactly(I64, &[3, 2][..1 + list_type / 2], values)
    };
    for (index, &mode) in modes.iter().enumerate() {
        let [k, n] = if mode.0 == Mode::Tiles { [32, 64] } else { [22, 18] };
        let finish = |draw: &mut Draw, case: Case, rows: usize| match mode {
            (Mode::Integers | Mode::Nibbles(..), F16 | Bf16) => {
                case! {
                    case;
                    row_scale: vec![draw.between(F32, &[rows], 0.5, 2.0)], activation: 1 + draw.below(5),
                }
            }
            _ => case,
        };
        for (groups, shapes, list_type) in
            [(&[3][..], &[[k, n]][..], index % 3), (&[], &[[k, n]; 3], (index + 2) % 3)]
        {
            let case = sample(draw, mode, groups, shapes, [&[&[19, k]], &[&[19, n]]]);
            cases.push(case! {
                finish(draw, case, 19);
                group_type: 0, group_list: list(draw, list_type), list_type: list_type,
            });
        }
        if index % 3 == 0 {
            let case = sample(draw, mode, &[], &[[k, n]; 3], [&[&[3, k], &[0, k], &[14, k]], &[&[17, n]]]);
            cases.push(
                case!(finish(draw, case, 17); group_type: 0, group_list: (index == 0).then(|| list(draw, 0))),
            );
            let case = sample(
                draw,
                mode,
                &[],
                &[[k, n], [16, 32]],
                [&[&[2, 2, k], &[3, 16]], &[&[2, 2, n], &[3, 32]]],
            );
            cases.push(case!(finish(draw, case, 7); group_type: -1));
        }
    }
    let (floats, no_bias) = (modes[0], || None::<Tensor>);
    let case = sample(draw, floats, &[], &[[19, 70]], [&[&[5, 19]], &[&[3, 5, 70]]]);
    cases.push(case! {
        case;
        bias: no_bias(), group_type: 2, group_list: list(draw, 1), list_type: 1,
        tuning: (float == F16).then(|| vec![8]),
    });
    let case = sample(draw, floats, &[], &[[3, 9], [0, 9], [14, 9]], [&[&[5, 17]], &[&[5, 9][..]; 3]]);
    cases.push(case!(case; bias: no_bias(), group_type: 2));
    let case = sample(draw, floats, &[3], &[[4, 4]], [&[&[0, 4]], &[&[0, 4]]]);
    cases.push(case!(case; group_type: 0, group_list: draw.exactly(I64, &[3], &[0; 3])));
    cases
}

pub(crate) fn matmul_add(
    &MatmulAddValues { x, weight, group_list, y, .. }: &MatmulAddValues,
    results: &mut Results,
) {
    let (columns, size) = (weight.width(), x.width() * weight.width());
    for (group, inner) in runs(group_list, 0) {
        let terms = |i: usize| inner.clone().map(move |k| x.row(k)[i / columns] * weight.row(k)[i % columns]);
        results.put(
            "y",
            group * size,
            (0..size).map(|i| Expected::sum(terms(i).chain([y.data[group * size + i]]))),
        );
    }
}

pub(crate) fn matmul_add_samples(draw: &mut Draw) -> Vec<Case> {
    let shapes: &[&[usize]] = if draw.dtype == F32 { &[] } else { &[&[3, 5, 67], &[15, 67]] };
    let case = |shape: &&[usize]| {
        case! {
            x: draw.floats(&[20, 5]), weight: draw.floats(&[20, 67]),
            group_list: draw.exactly(I64, &[3], &[7, 7, 18]), y: draw.between(F32, shape, -1.0, 1.0),
        }
    };
    shapes.iter().map(case).collect()
}

pub(crate) fn swiglu_quant(
    &SwigluQuantValues { x, weight, weight_scale, x_scale, group_list, out, .. }: &SwigluQuantValues,
    results: &mut Results,
) {
    let half = out.width();
    for (index, row) in
        runs(group_list, 0).into_iter().flat_map(|(group, rows)| rows.map(move |row| (group, row)))
    {
        let c = Group { index, scale: Some(weight_scale), ..Group::default() }.product(
            &exact(x.row(row)),
            I8,
            weight,
            2 * half,
            x_scale.data[row],
        );
        let (codes, scale) =
            quantise(&Vec::from_iter((0..half).map(|i| activate(Silu, c[i]).times(c[half + i]))));
        results.put("out", row * half, codes);
        results.put("out_scale", row, [scale]);
    }
}

pub(crate) fn swiglu_quant_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |(mode, [inner, columns]): (Mode, [usize; 2])| {
        case! {
            x: draw.tensor(I8, &[9, inner], |draw, i| if i < inner { 0.0 } else { 127.9 * draw.number() }),
            weight: weights::layer(draw, mode, &[3], [inner, columns]).0,
            weight_scale: weights::scales(draw, draw.dtype, &[3, columns], 1e-2, 0),
            x_scale: draw.between(F32, &[9], 3e-3, 9e-3),
            group_list: draw.exactly(I64, &[3], &[3, 3, 7]),
            out: draw.output(I8, &[9, columns / 2]),
            out_scale: draw.output(F32, &[9]),
        }
    };
    [(Mode::Integers, [21, 38]), (Mode::Tiles, [48, 64])].map(case).into()
}
