//! How the work is cut up. Rotation is bound by memory, so tasks are even shares of the rows.

use opwright_core::{Hardware, Layout, MAX_RANK, Phase, Result, Split, Tiling, Work};

use crate::Rope;

pub(crate) struct RopeTiling {
    /// x's shape without its leading axes of one, so that runs along the last of them are long.
    pub(crate) squeezed: Layout,
    /// Over rows.
    pub(crate) split: Split,
    pub(crate) streams: bool,
    interleaved: bool,
}

pub(crate) fn rope(args: &Rope<Layout>, _: &[Layout], hardware: &Hardware) -> Result<RopeTiling> {
    let (x, mut shape, mut rank) = (&args.x, [1; MAX_RANK], 0);
    for &extent in x.shape()[..x.rank() - 1].iter().filter(|&&extent| extent != 1) {
        (shape[rank], rank) = (extent, rank + 1);
    }
    let work = Work::bytes(x.bytes().saturating_mul(2));
    Ok(RopeTiling {
        squeezed: Layout::new(x.dtype(), &shape[..rank.max(1) + 1])?.with_width(x.width())?,
        split: Split::even(x.rows(), work, hardware),
        streams: hardware.streams(work),
        interleaved: args.interleaved,
    })
}

impl Tiling for RopeTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("rotate", if self.interleaved { "neighbours" } else { "halves" }, self.split)]
    }
}
