//! The same on a GPU, where a thread has two vectors of a row.

use opwright_core::gpu::{Gpu, Grid, VECTOR};
use opwright_core::{Layout, Phase, Result, Tiling, expect};

use crate::kernel::cuda::params::ROPE_THREADS;
use crate::{Rope, RopeInPlace};

/// For one launch over one tensor or two.
pub(crate) struct RopeTiling {
    pub(crate) threads_of_row: [usize; 2],
    pub(crate) first_blocks: usize,
    pub(crate) grid: Grid,
}

pub(crate) fn rope(args: &Rope<Layout>, _: &[Layout], _: &Gpu) -> Result<RopeTiling> {
    expect::only_on_cpu(&[("deinterleave", args.deinterleave)], "GPU")?;
    Ok(tile([(&args.x, args.x.width()), (&args.x, 0)], args.cos.width()))
}

pub(crate) fn rope_in_place(args: &RopeInPlace<Layout>, _: &[Layout], _: &Gpu) -> Result<RopeTiling> {
    // Features past the rotated ones are where they belong.
    let rotated = args.cos.width();
    Ok(tile([(&args.q, rotated), (&args.k, rotated)], rotated))
}

/// Each tensor comes with how many of its features are written.
fn tile(tensors: [(&Layout, usize); 2], rotated: usize) -> RopeTiling {
    let threads_of_row = tensors.map(|(x, written)| {
        let threads = |features: usize| (features * x.dtype().size()).div_ceil(2 * VECTOR);
        threads(written.min(rotated)) + threads(written.saturating_sub(rotated))
    });
    let [first, second] =
        [0, 1].map(|i| Grid::covering(tensors[i].0.rows() * threads_of_row[i], ROPE_THREADS));
    RopeTiling {
        threads_of_row,
        first_blocks: first.blocks,
        grid: Grid::new(first.blocks + second.blocks, first.threads),
    }
}

impl Tiling for RopeTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![self.grid.phase("rotate", "pairs").block("threads of a row", self.threads_of_row[0])]
    }
}
