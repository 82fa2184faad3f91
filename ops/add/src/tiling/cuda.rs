//! The same on a GPU, where a thread moves a vector or a few.

use opwright_core::gpu::{Gpu, Grid, vectors};
use opwright_core::{Layout, Phase, Result, Tiling};

use crate::kernel::cuda::params::{ADD_THREADS, NORM_KEPT, NORM_THREADS};
use crate::{Add, AddRmsNorm, RmsNorm};

pub(crate) struct AddTiling {
    pub(crate) merged: Layout,
    pub(crate) grid: Grid,
}

pub(crate) fn add(args: &Add<Layout>, outputs: &[Layout], _: &Gpu) -> Result<AddTiling> {
    let merged = super::elementwise::merge([args.x, args.y], outputs[0])?;
    Ok(AddTiling { merged, grid: Grid::covering(merged.rows() * vectors(&merged), ADD_THREADS) })
}

impl Tiling for AddTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![self.grid.phase("add", "vectors").block("row", self.merged.width())]
    }
}

pub(crate) struct NormTiling {
    /// A power of two. Only the width decides it, so a row's sum does not depend on the other rows.
    pub(crate) threads_of_row: usize,
    pub(crate) grid: Grid,
}

pub(crate) fn rms_norm(args: &RmsNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    Ok(norm(&args.x))
}

pub(crate) fn add_rms_norm(args: &AddRmsNorm<Layout>, _: &[Layout], _: &Gpu) -> Result<NormTiling> {
    Ok(norm(&args.x))
}

fn norm(x: &Layout) -> NormTiling {
    // Four threads read two whole sectors at a time.
    let threads = vectors(x).div_ceil(NORM_KEPT as usize).next_power_of_two().clamp(4, NORM_THREADS as usize);
    NormTiling {
        threads_of_row: threads,
        grid: Grid::covering(x.rows().saturating_mul(threads), threads.max(128) as u32),
    }
}

impl Tiling for NormTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![self.grid.phase("normalise", "in_registers").block("threads of a row", self.threads_of_row)]
    }
}
