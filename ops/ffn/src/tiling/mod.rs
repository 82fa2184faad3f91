//! The projections up and down, with the intermediate between them in the form that the second one reads.

pub(crate) mod ascend;
pub(crate) mod cuda;

use opwright_core::{Hardware, Layout, Phase, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::{Problem, Product, RowBlocks, UpProjection, UpWeights, WeightShape};

use crate::{Ffn, GatedFfn};

/// The tiling of a feed-forward network.
pub struct FfnTiling {
    pub(crate) blocks: RowBlocks,
    /// Where the rows of each expert end, if there are experts.
    pub(crate) ends: Region<usize>,
    pub(crate) up: UpProjection,
    pub(crate) down: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn ffn(args: &Ffn<Layout>, _: &[Layout], hardware: &Hardware) -> Result<FfnTiling> {
    let up = WeightShape::new("up", &args.up)?.times(args.x.dtype());
    let down = WeightShape::new("down", &args.down)?.times(args.x.dtype());
    FfnTiling::new(&args.x, UpWeights::Ungated(up), down, hardware)
}

pub(crate) fn gated_ffn(args: &GatedFfn<Layout>, _: &[Layout], hardware: &Hardware) -> Result<FfnTiling> {
    let shape = |name: &str, weight: Layout| Ok(WeightShape::new(name, &weight)?.times(args.x.dtype()));
    let up = UpWeights::gated(args.gate_up, args.up, shape)?;
    FfnTiling::new(&args.x, up, shape("down", args.down)?, hardware)
}

impl FfnTiling {
    /// For the weights that project up and down. They may have an axis of experts.
    pub fn new(
        x: &Layout,
        up: UpWeights<WeightShape>,
        down: WeightShape,
        hardware: &Hardware,
    ) -> Result<Self> {
        let blocks = RowBlocks::new(x.rows(), 1, &[up.first(), down]);
        let rows = blocks.capacity();
        let mut workspace = WorkspaceLayout::default();
        Ok(Self {
            blocks,
            ends: workspace.reserve(&[if up.first().grouped { up.first().groups } else { 0 }]),
            up: UpProjection::new(x, [rows, rows], up, &down, hardware, &mut workspace)?,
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
        self.up
            .phases("project up")
            .chain(self.down.phases("project down"))
            .map(|phase| self.blocks.describe(phase))
            .collect()
    }
}
