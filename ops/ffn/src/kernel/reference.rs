//! The formulas in plain `f64`.

use opwright_core::reference::{Array, Expected};
use opwright_gemm::reference::{activate, gate, gate_and_up, hidden_dtype, product};

use crate::{Ffn, GatedFfn};

pub(crate) fn ffn(Ffn { x, up, down, up_bias, down_bias, activation }: &Ffn<&Array>) -> [Vec<Expected>; 1] {
    let dtype = hidden_dtype(x.dtype, down);
    let network = |row: &[f64]| {
        let sums = product(row, up, 0, *up_bias).into_iter();
        let hidden: Vec<_> = sums.map(|sum| activate(*activation, sum).rounded(dtype)).collect();
        product(&hidden, down, 0, *down_bias)
    };
    [x.rows().flat_map(network).collect()]
}

pub(crate) fn gated_ffn(
    GatedFfn { x, gate_up, down, activation, up }: &GatedFfn<&Array>,
) -> [Vec<Expected>; 1] {
    let dtype = hidden_dtype(x.dtype, down);
    let network = |row: &[f64]| {
        let gated = gate(*activation, &gate_and_up(row, gate_up, *up, 0)).into_iter();
        product(&gated.map(|hidden| hidden.rounded(dtype)).collect::<Vec<_>>(), down, 0, None)
    };
    [x.rows().flat_map(network).collect()]
}
