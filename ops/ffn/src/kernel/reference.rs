//! The formulas in plain `f64`.

use opwright_core::reference::{Array, Clamp, Expected};
use opwright_gemm::UpWeights;
use opwright_gemm::reference::Network;

use crate::{Ffn, GatedFfn};

pub(crate) fn ffn(&Ffn { x, up, down, up_bias, down_bias, activation }: &Ffn<&Array>) -> [Vec<Expected>; 1] {
    let up = UpWeights::Ungated(up);
    each_row(x, Network { up, up_bias, down, down_bias, activation, clamp: Clamp::default() })
}

pub(crate) fn gated_ffn(args: &GatedFfn<&Array>) -> [Vec<Expected>; 1] {
    let GatedFfn { x, gate_up, down, activation, up, gate_up_bias, down_bias, limit, up_offset, alpha } =
        *args;
    let clamp = Clamp { limit, up_offset, alpha };
    let up = up.map_or(UpWeights::Stacked(gate_up), |up| UpWeights::Separate { gate: gate_up, up });
    each_row(x, Network { up, up_bias: gate_up_bias, down, down_bias, activation, clamp })
}

fn each_row(x: &Array, network: Network) -> [Vec<Expected>; 1] {
    [x.rows().flat_map(|row| network.apply(row, x.dtype, 0)).collect()]
}
