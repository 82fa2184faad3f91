use opwright_core::DType::{F32, I8, I64};
use opwright_core::Draw;
use opwright_core::reference::Expected;

use super::grouped::runs;
use super::weights::{self, Group, Mode, exact};
use super::{Case, Results, Samples, case};
use crate::host::matmul::finalize::FinalizeRoutingValues;

pub(crate) fn finalize_routing(args: &FinalizeRoutingValues, results: &mut Results) {
    let columns = args.out.width();
    let mut terms = vec![Vec::new(); args.out.data.len()];
    for (at, &value) in args.shared.iter().flat_map(|shared| &shared.data).enumerate() {
        let term = Expected::exact(args.shared_weight).rounded(F32).times(value);
        terms[args.shared_offset as usize * columns + at].push(term);
    }
    for (index, rows) in runs(args.group_list, args.list_type) {
        let group = Group { index, bias: args.bias, scale: Some(args.scale), ..Group::default() };
        for row in rows {
            let x = args.x.row(row);
            let row_scale = args.row_scale.map_or(1.0, |scales| scales.data[row]);
            for (n, product) in
                group.product(&exact(x), I8, args.weight, columns, row_scale).into_iter().enumerate()
            {
                let offset = args.offset.map_or(0.0, |offset| {
                    x.iter().sum::<f64>() * offset.data[index * columns + n] * row_scale
                });
                let term = Expected::sum([product, offset.into()]).times(args.logit.data[row]);
                terms[args.tokens.data[row] as usize * columns + n].push(term);
            }
        }
    }
    results.put("out", 0, terms.into_iter().map(Expected::sum));
}

pub(crate) fn samples(draw: &mut Draw) -> Vec<Case> {
    let call = |draw: &mut Draw, mode: Mode, [inner, columns]: [usize; 2]| {
        let (weight, bias, _) = weights::layer(draw, mode, &[3], [inner, columns]);
        let (scale, bias) = match mode {
            Mode::Nibbles(runs) => (weights::scales(draw, I64, &[3, runs, columns], 1e-3, 0), Some(bias)),
            _ => (weights::scales(draw, F32, &[3, columns], 1e-4, 0), None),
        };
        // The last two rows are in no group, and token 2 has none.
        case! {
            x: weights::rows(draw, mode, &[9, inner]), weight: weight, scale: scale, bias: bias,
            group_list: draw.exactly(I64, &[3], &[3, 0, 4]), logit: draw.between(F32, &[9], 0.1, 1.0),
            tokens: draw.indices(&[9], &[1, 0, 3, 1, 3, 1, 0, -5, 99]), out: draw.output(F32, &[4, columns]),
        }
    };
    let per_token = |draw: &mut Draw| draw.between(F32, &[9], 0.5, 2.0);
    if draw.dtype == F32 {
        return vec![
            call(draw, Mode::Integers, [21, 18]),
            case!(call(draw, Mode::Nibbles(2), [22, 18]); group_list: draw.exactly(I64, &[3], &[0, 2, 7]), list_type: 0),
            case! {
                call(draw, Mode::Nibbles(1), [5, 24]);
                offset: draw.between(F32, &[3, 1, 24], -0.01, 0.01), row_scale: per_token(draw),
            },
        ];
    }
    vec![case! {
        call(draw, Mode::Tiles, [32, 64]);
        row_scale: per_token(draw), shared: draw.floats(&[2, 64]), shared_weight: 0.75, shared_offset: 1,
    }]
}
