//! The same on a GPU, where a thread has two vectors of one row, or of a few heads' rows.

use opwright_core::gpu::{Gpu, Grid, VECTOR};
use opwright_core::{Layout, Phase, Result, Tiling, expect};

use crate::host::angles::Angles;
use crate::kernel::cuda::params::{ROPE_SHARES, RopeShare};
use crate::{Rope, RopeInPlace};

/// For one launch over one tensor or two.
pub(crate) struct RopeTiling {
    pub(crate) cuts: [Cut; 2],
    pub(crate) first_blocks: usize,
    pub(crate) grid: Grid,
}

/// How one tensor is shared among threads.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    /// The longest axis along which the angles stay the same.
    pub(crate) head_axis: Option<usize>,
    pub(crate) threads_of_row: usize,
}

pub(crate) fn rope(args: &Rope<Layout>, _: &[Layout], gpu: &Gpu) -> Result<RopeTiling> {
    expect::only_on_cpu(&[("deinterleave", args.deinterleave)], "GPU")?;
    Ok(tile([(&args.x, args.x.width()), (&args.x, 0)], &args.angles(), gpu))
}

pub(crate) fn rope_in_place(args: &RopeInPlace<Layout>, _: &[Layout], gpu: &Gpu) -> Result<RopeTiling> {
    // Features past the rotated ones are where they belong.
    let rotated = args.cos.width();
    Ok(tile([(&args.q, rotated), (&args.k, rotated)], &args.angles(), gpu))
}

/// Each tensor comes with how many of its features are written.
fn tile(tensors: [(&Layout, usize); 2], angles: &Angles<Layout>, gpu: &Gpu) -> RopeTiling {
    let share = usize::from(gpu.experimental);
    let RopeShare { threads: block, heads: heads_of_thread } = ROPE_SHARES[share];
    let rotated = angles.cos.width();
    let [(first_cut, first), (second_cut, second)] = tensors.map(|(x, written)| {
        let threads = |features: usize| (features * x.dtype().size()).div_ceil(2 * VECTOR);
        let threads_of_row = threads(written.min(rotated)) + threads(written.saturating_sub(rotated));
        let head_axis = head_axis(x, angles).filter(|_| heads_of_thread > 1);
        let heads = head_axis.map_or(1, |axis| x.shape()[axis]);
        let runs = x.rows() / heads * heads.div_ceil(heads_of_thread as usize);
        (Cut { head_axis, threads_of_row }, Grid::covering(runs * threads_of_row, block))
    });
    RopeTiling {
        cuts: [first_cut, second_cut],
        first_blocks: first.blocks,
        grid: Grid::new(first.blocks + second.blocks, first.threads).variant(4 * share),
    }
}

/// Positions line up with the first axes of `x`, and tables with the last.
fn head_axis(x: &Layout, angles: &Angles<Layout>) -> Option<usize> {
    let extent_of_angles = |axis: usize| match &angles.positions {
        Some(positions) => positions.shape().get(axis).copied(),
        None => angles.cos.shape().iter().rev().nth(x.rank() - 1 - axis).copied(),
    };
    let is_shared = |&axis: &usize| x.shape()[axis] > 1 && extent_of_angles(axis).unwrap_or(1) == 1;
    (0..x.rank() - 1).filter(is_shared).max_by_key(|&axis| x.shape()[axis])
}

impl Tiling for RopeTiling {
    fn phases(&self) -> Vec<Phase> {
        let kernel = if self.grid.variant == 0 { "pairs" } else { "pairs_of_heads" };
        vec![self.grid.phase("rotate", kernel).block("threads of a row", self.cuts[0].threads_of_row)]
    }
}
