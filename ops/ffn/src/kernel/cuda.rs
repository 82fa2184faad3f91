//! Two of the engine's products, through the workspace.

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::cuda::Operands;

use crate::tiling::cuda::FfnTiling;
use crate::{Ffn, GatedFfn};

pub(crate) fn ffn(
    args: &Ffn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    launcher: &Launcher,
) -> Result<()> {
    let hidden = launcher.tensor(tiling.hidden.0, tiling.hidden.1);
    let up =
        Operands { bias: args.up_bias, activation: Some(args.activation), ..Operands::new(args.x, args.up) };
    tiling.up.run(launcher, &up, &hidden)?;
    tiling.down.run(
        launcher,
        &Operands { bias: args.down_bias, ..Operands::new(hidden.view(), args.down) },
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
