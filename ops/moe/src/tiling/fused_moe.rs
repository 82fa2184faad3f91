//! A sort and two grouped products. The plan allows for any routing; tasks follow the real one.

use opwright_core::{Hardware, Layout, Phase, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::{InputBuffer, InputTiling, Problem, Product, RowBlocks, WeightShape};

use super::sort::{Bins, SortTiling};
use crate::FusedMoe;

pub(crate) struct FusedMoeTiling {
    /// Of tokens. Each is sorted and multiplied by itself.
    pub(crate) blocks: RowBlocks,
    pub(crate) sort: SortTiling,
    /// For each sorted row, its token and its routing weight.
    pub(crate) tokens: Region<u32>,
    pub(crate) scales: Region<f32>,
    pub(crate) input: InputTiling,
    pub(crate) hidden: InputBuffer,
    pub(crate) gate_up: Product,
    pub(crate) down: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn fused_moe(
    args: &FusedMoe<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<FusedMoeTiling> {
    let (gate_up, down) = (
        WeightShape::new("gate_up", &args.gate_up)?.times(args.x.dtype()),
        WeightShape::new("down", &args.down)?.times(args.x.dtype()),
    );
    let blocks = RowBlocks::new(args.x.rows(), args.ids.width(), &[gate_up, down]);
    let tokens = blocks.capacity();
    let (ids, _) = args.ids.slice(0, 0..tokens)?;
    let rows = ids.len();
    let mut workspace = WorkspaceLayout::default();
    Ok(FusedMoeTiling {
        blocks,
        sort: SortTiling::new(&ids, Bins::experts(gate_up.groups), &mut workspace)?,
        tokens: workspace.reserve(&[rows]),
        scales: workspace.reserve(&[rows]),
        input: InputTiling::for_blocks(&args.x, tokens, &gate_up, hardware, &mut workspace)?,
        hidden: InputBuffer::new(rows, &down, hardware, &mut workspace)?,
        gate_up: Product::new(Problem::new(rows, gate_up).gated(true), hardware, &mut workspace),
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
            .chain(self.input.phase())
            .chain(self.gate_up.phases("gather and project up"))
            .chain(self.hidden.phase())
            .chain(self.down.phases("project down and combine"))
            .map(|phase| self.blocks.describe(phase))
            .collect()
    }
}
