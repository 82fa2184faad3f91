//! Each is one of the engine's networks.

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::cuda::{NetworkOperands, Operands};

use crate::tiling::cuda::FfnTiling;
use crate::{Ffn, GatedFfn};

pub(crate) fn ffn(
    &Ffn { x, up, down, up_bias, down_bias, activation }: &Ffn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    launcher: &Launcher,
) -> Result<()> {
    let first = Operands { bias: up_bias, activation: Some(activation), ..Operands::new(x, up) };
    tiling.network.run(launcher, &NetworkOperands { first, down, down_bias }, &outputs[0])
}

pub(crate) fn gated_ffn(
    &GatedFfn { x, gate_up, down, activation, up, gate_up_bias, down_bias, .. }: &GatedFfn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    launcher: &Launcher,
) -> Result<()> {
    let first =
        Operands { up, bias: gate_up_bias, activation: Some(activation), ..Operands::new(x, gate_up) };
    tiling.network.run(launcher, &NetworkOperands { first, down, down_bias }, &outputs[0])
}
