//! How the work is cut up. Rotation is bound by memory, so tasks are even shares of the rows.

pub(crate) mod ascend;
pub(crate) mod cuda;

use opwright_core::{Hardware, Layout, MAX_RANK, Phase, Result, Split, Tiling, Work};

use crate::{Rope, RopeBackward, RopeInPlace};

/// For `N` tensors that are rotated in one loop.
pub(crate) struct RopeTiling<const N: usize> {
    /// Their shapes without leading axes of one, so that runs along the last of them are long.
    pub(crate) squeezed: [Layout; N],
    /// Over the rows of one after the other.
    pub(crate) split: Split,
    pub(crate) streams: bool,
    interleaved: bool,
}

pub(crate) fn rope(args: &Rope<Layout>, _: &[Layout], hardware: &Hardware) -> Result<RopeTiling<1>> {
    RopeTiling::new([args.x], args.interleaved, hardware)
}

pub(crate) fn rope_backward(
    args: &RopeBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<RopeTiling<1>> {
    RopeTiling::new([args.grad], args.interleaved, hardware)
}

pub(crate) fn rope_in_place(
    args: &RopeInPlace<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<RopeTiling<2>> {
    // A line that was just read is in the cache, so going around it saves nothing.
    Ok(RopeTiling { streams: false, ..RopeTiling::new([args.q, args.k], args.interleaved, hardware)? })
}

impl<const N: usize> RopeTiling<N> {
    fn new(mut tensors: [Layout; N], interleaved: bool, hardware: &Hardware) -> Result<Self> {
        for x in &mut tensors {
            let (mut shape, mut rank) = ([1; MAX_RANK], 0);
            for &extent in x.shape()[..x.rank() - 1].iter().filter(|&&extent| extent != 1) {
                (shape[rank], rank) = (extent, rank + 1);
            }
            *x = Layout::new(x.dtype(), &shape[..rank.max(1) + 1])?.with_width(x.width())?;
        }
        let work = Work::bytes(tensors.iter().map(Layout::bytes).sum::<usize>().saturating_mul(2));
        let split = Split::even(tensors.iter().map(Layout::rows).sum(), work, hardware);
        Ok(Self { squeezed: tensors, split, streams: hardware.streams(work), interleaved })
    }
}

impl<const N: usize> Tiling for RopeTiling<N> {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("rotate", if self.interleaved { "neighbours" } else { "halves" }, self.split)]
    }
}
