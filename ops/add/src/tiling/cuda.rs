//! The same on a GPU, where a thread moves a vector or a few.

use opwright_core::gpu::{Gpu, Grid, VECTOR, vectors};
use opwright_core::{Layout, Phase, Result, Tiling};

use super::elementwise::merge;
use crate::kernel::cuda::params::{ADD_THREADS, MAP_RUN, NORM_KEPT, NORM_THREADS};
use crate::{
    Activate, Add, AddLayerNorm, AddRmsNorm, Cast, Gate, GatedRmsNorm, LayerNorm, Multiply, RmsNorm,
};

pub(crate) struct ElementwiseTiling {
    name: &'static str,
    pub(crate) merged: Layout,
    pub(crate) grid: Grid,
}

pub(crate) fn add(args: &Add<Layout>, outputs: &[Layout], _: &Gpu) -> Result<ElementwiseTiling> {
    let merged = merge([args.x, args.y], outputs[0])?;
    Ok(ElementwiseTiling {
        name: "add",
        merged,
        grid: Grid::covering(merged.rows() * vectors(&merged), ADD_THREADS),
    })
}

pub(crate) fn multiply(args: &Multiply<Layout>, outputs: &[Layout], _: &Gpu) -> Result<ElementwiseTiling> {
    map("multiply", [args.x, args.y], outputs[0])
}

pub(crate) fn cast(args: &Cast<Layout>, outputs: &[Layout], _: &Gpu) -> Result<ElementwiseTiling> {
    map("convert", [args.x], outputs[0])
}

pub(crate) fn activate(args: &Activate<Layout>, outputs: &[Layout], _: &Gpu) -> Result<ElementwiseTiling> {
    map("activate", [args.x], outputs[0])
}

pub(crate) fn gate(args: &Gate<Layout>, outputs: &[Layout], _: &Gpu) -> Result<ElementwiseTiling> {
    map("gate", [args.gate, args.up], outputs[0])
}

fn map<const N: usize>(name: &'static str, inputs: [Layout; N], out: Layout) -> Result<ElementwiseTiling> {
    let merged = merge(inputs, out)?;
    let runs = merged.rows() * merged.width().div_ceil(MAP_RUN as usize);
    Ok(ElementwiseTiling { name, merged, grid: Grid::covering(runs, ADD_THREADS) })
}

impl Tiling for ElementwiseTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![self.grid.phase(self.name, "vectors").block("row", self.merged.width())]
    }
}

pub(crate) struct NormTiling {
    /// A power of two. Only the width decides it, so a row's sum does not depend on the other rows.
    pub(crate) threads_of_row: usize,
    pub(crate) grid: Grid,
}

pub(crate) fn rms_norm(args: &RmsNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    Ok(norm(args.x.rows(), vectors(&args.x)))
}

pub(crate) fn add_rms_norm(args: &AddRmsNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    Ok(norm(args.x.rows(), vectors(&args.x)))
}

pub(crate) fn layer_norm(args: &LayerNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    Ok(norm(args.x.rows(), vectors(&args.x)))
}

pub(crate) fn add_layer_norm(args: &AddLayerNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    Ok(norm(args.x.rows(), vectors(&args.x)))
}

/// Each group is a row of its own.
pub(crate) fn gated_rms_norm(args: &GatedRmsNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    let group_size = args.group_size.unwrap_or(args.x.width()).max(1);
    Ok(norm(args.x.len() / group_size, group_size.div_ceil(VECTOR / args.x.dtype().size())))
}

fn norm(rows: usize, vectors_of_row: usize) -> NormTiling {
    // Four threads read two whole sectors at a time.
    let threads =
        vectors_of_row.div_ceil(NORM_KEPT as usize).next_power_of_two().clamp(4, NORM_THREADS as usize);
    NormTiling {
        threads_of_row: threads,
        grid: Grid::covering(rows.saturating_mul(threads), threads.max(128) as u32),
    }
}

impl Tiling for NormTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![self.grid.phase("normalise", "in_registers").block("threads of a row", self.threads_of_row)]
    }
}
