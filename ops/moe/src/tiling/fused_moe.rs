//! A sort, and grouped products up and down. The plan allows for any routing; tasks follow the real one.

use opwright_core::{DType, Hardware, Layout, Phase, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::{Problem, Product, RowBlocks, UpProjection, WeightShape};

use super::sort::{Bins, SortTiling};
use crate::FusedMoe;
use crate::host::fused_moe::Projections;

pub(crate) struct FusedMoeTiling {
    /// Of tokens. Each is sorted and multiplied by itself.
    pub(crate) blocks: RowBlocks,
    pub(crate) sort: SortTiling,
    /// For each sorted row, its token and its routing weight.
    pub(crate) tokens: Region<u32>,
    pub(crate) scales: Region<f32>,
    pub(crate) up: UpProjection,
    pub(crate) down: Product,
    pub(crate) shared: Option<SharedTiling>,
    workspace: WorkspaceLayout,
}

/// The shared expert runs first, and the routed ones add to what it leaves.
pub(crate) struct SharedTiling {
    /// An `f32` row for each token.
    pub(crate) results: Region<u8>,
    pub(crate) up: UpProjection,
    pub(crate) down: Product,
}

pub(crate) fn fused_moe(
    args: &FusedMoe<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<FusedMoeTiling> {
    let shape = |name: &str, weight: Layout| Ok(WeightShape::new(name, &weight)?.times(args.x.dtype()));
    let Projections { up, down } = args.routed(shape)?;
    let blocks = RowBlocks::new(args.x.rows(), args.ids.width(), &[up.first(), down]);
    let tokens = blocks.capacity();
    let (ids, _) = args.ids.slice(0, 0..tokens)?;
    let rows = ids.len();
    let mut workspace = WorkspaceLayout::default();
    // Past its results, the shared expert takes turns with the others in the workspace.
    let mut for_shared = workspace;
    let mut shared = None;
    if let Some(Projections { up, down }) = args.shared(shape)? {
        let results = workspace.reserve(&[tokens, down.columns, DType::F32.size()]);
        for_shared = workspace;
        let up = UpProjection::new(&args.x, [tokens; 2], up, &down, hardware, &mut for_shared)?;
        let down = Product::new(Problem::new(tokens, down), hardware, &mut for_shared);
        shared = Some(SharedTiling { results, up, down });
    }
    let local = args.first_expert..args.first_expert + down.groups;
    let bins = Bins { kept: local.clone(), ..Bins::experts(args.experts.unwrap_or(local.end)) };
    Ok(FusedMoeTiling {
        blocks,
        sort: SortTiling::new(&ids, bins, &mut workspace)?,
        tokens: workspace.reserve(&[rows]),
        scales: workspace.reserve(&[rows]),
        up: UpProjection::new(&args.x, [tokens, rows], up, &down, hardware, &mut workspace)?,
        down: Product::new(Problem::new(rows, down).combined_into(tokens), hardware, &mut workspace),
        shared,
        workspace: workspace.max(for_shared),
    })
}

impl Tiling for FusedMoeTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let shared = self.shared.iter().flat_map(|shared| {
            shared.up.phases("project the shared expert up").chain(shared.down.phases("project it down"))
        });
        shared
            .chain([self.sort.phase()])
            .chain(self.up.phases("gather and project up"))
            .chain(self.down.phases("project down and combine"))
            .map(|phase| self.blocks.describe(phase))
            .collect()
    }
}
