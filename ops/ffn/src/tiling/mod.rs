//! Two products, with the intermediate between them in the form that the second one reads.

pub(crate) mod ascend;
pub(crate) mod cuda;

use opwright_core::{Hardware, Layout, Phase, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::{InputBuffer, InputTiling, Problem, Product, RowBlocks, WeightShape};

use crate::{Ffn, GatedFfn};

/// The tiling of a feed-forward network.
pub struct FfnTiling {
    pub(crate) blocks: RowBlocks,
    /// Where the rows of each expert end, if there are experts.
    pub(crate) ends: Region<usize>,
    pub(crate) input: InputTiling,
    pub(crate) hidden: InputBuffer,
    pub(crate) up: Product,
    pub(crate) down: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn ffn(args: &Ffn<Layout>, _: &[Layout], hardware: &Hardware) -> Result<FfnTiling> {
    tile(&args.x, [&args.up, &args.down], false, hardware)
}

pub(crate) fn gated_ffn(args: &GatedFfn<Layout>, _: &[Layout], hardware: &Hardware) -> Result<FfnTiling> {
    tile(&args.x, [&args.gate_up, &args.down], true, hardware)
}

fn tile(x: &Layout, [up, down]: [&Layout; 2], gated: bool, hardware: &Hardware) -> Result<FfnTiling> {
    let (up, down) =
        (WeightShape::new("up", up)?.times(x.dtype()), WeightShape::new("down", down)?.times(x.dtype()));
    FfnTiling::new(x, [up, down], gated, hardware)
}

impl FfnTiling {
    /// For the weights that project up and down. Both may have an axis of experts.
    pub fn new(x: &Layout, [up, down]: [WeightShape; 2], gated: bool, hardware: &Hardware) -> Result<Self> {
        let blocks = RowBlocks::new(x.rows(), 1, &[up, down]);
        let rows = blocks.capacity();
        let mut workspace = WorkspaceLayout::default();
        Ok(Self {
            blocks,
            ends: workspace.reserve(&[if up.grouped { up.groups } else { 0 }]),
            input: InputTiling::for_blocks(x, rows, &up, hardware, &mut workspace)?,
            hidden: InputBuffer::new(rows, &down, hardware, &mut workspace)?,
            up: Product::new(Problem::new(rows, up).gated(gated), hardware, &mut workspace),
            down: Product::new(Problem::new(rows, down), hardware, &mut workspace),
            workspace,
        })
    }
}

impl Tiling for FfnTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.input
            .phase()
            .into_iter()
            .chain(self.up.phases("project up"))
            .chain(self.hidden.phase())
            .chain(self.down.phases("project down"))
            .map(|phase| self.blocks.describe(phase))
            .collect()
    }
}
