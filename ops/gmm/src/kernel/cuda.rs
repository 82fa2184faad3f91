//! Each product is one of the engine's.

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::cuda::Operands;

use crate::tiling::cuda::LinearTiling;
use crate::{GroupedLinear, Linear};

pub(crate) fn linear(
    &Linear { x, weight, bias, activation, .. }: &Linear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    launcher: &Launcher,
) -> Result<()> {
    tiling.product.run(launcher, &Operands { bias, activation, ..Operands::new(x, weight) }, &outputs[0])
}

pub(crate) fn grouped_linear(
    &GroupedLinear { x, weight, ends, bias }: &GroupedLinear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    launcher: &Launcher,
) -> Result<()> {
    tiling.product.run(
        launcher,
        &Operands { bias, groups: Some(ends), ..Operands::new(x, weight) },
        &outputs[0],
    )
}
