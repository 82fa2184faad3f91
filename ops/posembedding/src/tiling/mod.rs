//! How the work is cut up. Rotation is bound by memory, so tasks are even shares of the rows.

pub(crate) mod ascend;
pub(crate) mod cuda;
pub(crate) mod tables;

use opwright_core::{
    Hardware, Layout, MAX_RANK, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};

use crate::host::angles::Angles;
use crate::{Rope, RopeBackward, RopeInPlace};

/// For `N` tensors that are rotated in one loop.
pub(crate) struct RopeTiling<const N: usize> {
    /// Their shapes without leading axes of one, so that runs along the last of them are long.
    pub(crate) squeezed: [Layout; N],
    /// Over the rows of one after the other.
    pub(crate) split: Split,
    pub(crate) streams: bool,
    interleaved: bool,
    pub(crate) picked: Option<PickedRows>,
    pub(crate) deinterleaving: Option<RowCopies>,
    workspace: WorkspaceLayout,
}

/// Room for a row on each worker, as features cannot be reordered in place.
pub(crate) struct RowCopies {
    pub(crate) slots: SlotsRegion,
    pub(crate) row: Region<u8>,
}

/// For tables whose rows are not dense: a dense copy of the row that each position picks.
pub(crate) struct PickedRows {
    pub(crate) layout: Layout,
    /// The cosines and the sines.
    pub(crate) tables: [Region<u8>; 2],
    /// The positions of those copies, which count up.
    pub(crate) positions: Region<i64>,
    pub(crate) split: Split,
}

impl PickedRows {
    fn new(
        table: &Layout,
        positions: usize,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let layout = Layout::new(table.dtype(), &[positions, table.width()])
            .map_err(|error| error.of_argument("workspace"))?;
        Ok(Self {
            layout,
            tables: [(); 2].map(|()| workspace.reserve(&[layout.bytes()])),
            positions: workspace.reserve(&[positions]),
            // Each strided element costs about as much as a vector.
            split: Split::even(positions, Work::bytes(layout.len().saturating_mul(64)), hardware),
        })
    }
}

pub(crate) fn rope(args: &Rope<Layout>, _: &[Layout], hardware: &Hardware) -> Result<RopeTiling<1>> {
    let mut tiling = RopeTiling::new([args.x], &args.angles(), hardware)?;
    if args.deinterleave {
        let mut slot = WorkspaceLayout::default();
        let row = slot.reserve(&[args.cos.width(), args.x.dtype().size()]);
        let slots = tiling.workspace.reserve_slots(tiling.split.workers, slot);
        tiling.deinterleaving = Some(RowCopies { slots, row });
    }
    Ok(tiling)
}

pub(crate) fn rope_backward(
    args: &RopeBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<RopeTiling<1>> {
    RopeTiling::new([args.grad], &args.angles(), hardware)
}

pub(crate) fn rope_in_place(
    args: &RopeInPlace<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<RopeTiling<2>> {
    // A line that was just read is in the cache, so going around it saves nothing.
    Ok(RopeTiling { streams: false, ..RopeTiling::new([args.q, args.k], &args.angles(), hardware)? })
}

impl<const N: usize> RopeTiling<N> {
    fn new(mut tensors: [Layout; N], angles: &Angles<Layout>, hardware: &Hardware) -> Result<Self> {
        for x in &mut tensors {
            let (mut shape, mut rank) = ([1; MAX_RANK], 0);
            for &extent in x.shape()[..x.rank() - 1].iter().filter(|&&extent| extent != 1) {
                (shape[rank], rank) = (extent, rank + 1);
            }
            *x = Layout::new(x.dtype(), &shape[..rank.max(1) + 1])?.with_width(x.width())?;
        }
        let work = Work::bytes(tensors.iter().map(Layout::bytes).sum::<usize>().saturating_mul(2));
        let split = Split::even(tensors.iter().map(Layout::rows).sum(), work, hardware);
        let Angles { cos, sin, positions, interleaved } = *angles;
        let mut workspace = WorkspaceLayout::default();
        let picked = positions
            .filter(|_| !cos.has_dense_rows() || !sin.has_dense_rows())
            .map(|positions| PickedRows::new(&cos, positions.len(), hardware, &mut workspace))
            .transpose()?;
        Ok(Self {
            squeezed: tensors,
            split,
            streams: hardware.streams(work),
            interleaved,
            picked,
            deinterleaving: None,
            workspace,
        })
    }
}

impl<const N: usize> Tiling for RopeTiling<N> {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let gather =
            self.picked.iter().map(|picked| Phase::new("gather the angles", "strided_copy", picked.split));
        let rotate = Phase::new("rotate", if self.interleaved { "neighbours" } else { "halves" }, self.split);
        gather.chain([rotate]).collect()
    }
}
