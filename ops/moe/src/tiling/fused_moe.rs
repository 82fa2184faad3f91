//! A sort, and grouped products up and down. The plan allows for any routing; tasks follow the real one.

use opwright_core::{Hardware, Layout, Phase, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::{Problem, Product, RowBlocks, UpProjection, UpWeights, WeightShape};

use super::sort::{Bins, SortTiling};
use crate::FusedMoe;

pub(crate) struct FusedMoeTiling {
    /// Of tokens. Each is sorted and multiplied by itself.
    pub(crate) blocks: RowBlocks,
    pub(crate) sort: SortTiling,
    /// For each sorted row, its token and its routing weight.
    pub(crate) tokens: Region<u32>,
    pub(crate) scales: Region<f32>,
    pub(crate) up: UpProjection,
    pub(crate) down: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn fused_moe(
    args: &FusedMoe<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<FusedMoeTiling> {
    let shape = |name: &str, weight: Layout| Ok(WeightShape::new(name, &weight)?.times(args.x.dtype()));
    let up = UpWeights::gated(args.gate_up, args.up, shape)?;
    let down = shape("down", args.down)?;
    let blocks = RowBlocks::new(args.x.rows(), args.ids.width(), &[up.first(), down]);
    let tokens = blocks.capacity();
    let (ids, _) = args.ids.slice(0, 0..tokens)?;
    let rows = ids.len();
    let mut workspace = WorkspaceLayout::default();
    Ok(FusedMoeTiling {
        blocks,
        sort: SortTiling::new(&ids, Bins::experts(down.groups), &mut workspace)?,
        tokens: workspace.reserve(&[rows]),
        scales: workspace.reserve(&[rows]),
        up: UpProjection::new(&args.x, [tokens, rows], up, &down, hardware, &mut workspace)?,
        down: Product::new(Problem::new(rows, down).combined_into(tokens), hardware, &mut workspace),
        workspace,
    })
}

impl Tiling for FusedMoeTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        std::iter::once(self.sort.phase())
            .chain(self.up.phases("gather and project up"))
            .chain(self.down.phases("project down and combine"))
            .map(|phase| self.blocks.describe(phase))
            .collect()
    }
}
