use opwright_core::reference::{Array, Expected};
use opwright_gemm::reference::{gate, gate_and_up, hidden_dtype, product};

use crate::FusedMoe;

pub(crate) fn fused_moe(
    FusedMoe { x, gate_up, down, ids, weights, activation, up }: &FusedMoe<&Array>,
) -> [Vec<Expected>; 1] {
    let dtype = hidden_dtype(x.dtype, down);
    let token = |(token, row): (usize, &[f64])| {
        let expert = |(&id, &weight): (&f64, &f64)| {
            let gated = gate(*activation, &gate_and_up(row, gate_up, *up, id as usize));
            let hidden: Vec<_> = gated.into_iter().map(|hidden| hidden.rounded(dtype)).collect();
            (product(&hidden, down, id as usize, None), weight)
        };
        let results: Vec<_> =
            ids.row(token).iter().zip(weights.row(token)).filter(|(id, _)| **id >= 0.0).map(expert).collect();
        (0..row.len()).map(move |column| {
            Expected::sum(results.iter().map(|(result, weight)| result[column].times(*weight)))
        })
    };
    [x.rows().enumerate().flat_map(token).collect()]
}
