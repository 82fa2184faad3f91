//! Each product is one of the engine's.

use opwright_core::npu::Launcher;
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::ascend::{Layer, Operands};

use crate::{GroupedLinear, Linear};

pub(crate) fn linear(
    args: &Linear<View>,
    outputs: &mut [ViewMut],
    layer: &Layer,
    launcher: &Launcher,
) -> Result<()> {
    let Linear { x, weight, bias, activation, .. } = *args;
    layer.run(launcher, &Operands { bias, activation, ..Operands::new(x, weight) }, &outputs[0])
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<View>,
    outputs: &mut [ViewMut],
    layer: &Layer,
    launcher: &Launcher,
) -> Result<()> {
    let GroupedLinear { x, weight, ends, bias } = *args;
    layer.run(launcher, &Operands { bias, groups: Some(ends), ..Operands::new(x, weight) }, &outputs[0])
}
