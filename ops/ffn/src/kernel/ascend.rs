//! Two of the engine's products, through the workspace.

use opwright_core::npu::Launcher;
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::ascend::Operands;

use crate::tiling::ascend::FfnTiling;
use crate::{Ffn, GatedFfn};

pub(crate) fn ffn(
    args: &Ffn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    launcher: &Launcher,
) -> Result<()> {
    let Ffn { x, up, down, up_bias, down_bias, activation } = *args;
    let hidden = launcher.tensor(&tiling.hidden);
    tiling.up.run(
        launcher,
        &Operands { bias: up_bias, activation: Some(activation), ..Operands::new(x, up) },
        &hidden,
    )?;
    tiling.down.run(
        launcher,
        &Operands { bias: down_bias, ..Operands::new(hidden.view(), down) },
        &outputs[0],
    )
}

pub(crate) fn gated_ffn(
    args: &GatedFfn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    launcher: &Launcher,
) -> Result<()> {
    ffn(&Ffn::new(args.x, args.gate_up, args.down).activation(args.activation), outputs, tiling, launcher)
}
