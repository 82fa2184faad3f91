//! Each is one of the engine's layers or lookups.

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::cuda::{Lookup, Operands};

use crate::tiling::cuda::LinearTiling;
use crate::{Embedding, GroupedLinear, Linear, Unpack};

pub(crate) fn linear(
    &Linear { x, weight, bias, activation, .. }: &Linear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    launcher: &Launcher,
) -> Result<()> {
    tiling.layer.run(launcher, &Operands { bias, activation, ..Operands::new(x, weight) }, &outputs[0])
}

pub(crate) fn grouped_linear(
    &GroupedLinear { x, weight, ends, bias }: &GroupedLinear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    launcher: &Launcher,
) -> Result<()> {
    tiling.layer.run(
        launcher,
        &Operands { bias, groups: Some(ends), ..Operands::new(x, weight) },
        &outputs[0],
    )
}

pub(crate) fn embedding(
    args: &Embedding<View>,
    outputs: &mut [ViewMut],
    lookup: &Lookup,
    launcher: &Launcher,
) -> Result<()> {
    lookup.run(launcher, Some(args.ids), &args.weight, &outputs[0])
}

pub(crate) fn unpack(
    args: &Unpack<View>,
    outputs: &mut [ViewMut],
    lookup: &Lookup,
    launcher: &Launcher,
) -> Result<()> {
    lookup.run(launcher, None, &args.packed, &outputs[0])
}
