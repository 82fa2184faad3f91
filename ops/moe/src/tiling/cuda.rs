//! The same operators on a GPU. No count comes back to the host, so grids are bounds.

use opwright_core::gpu::{Gpu, Grid, LANES, OneLaunch, vectors};
use opwright_core::{DType, Layout, Phase, Region, Result, Tiling, WorkspaceLayout, ensure, expect};
use opwright_gemm::cuda::{GateOptions, Grouping, NamedWeight, Network, NetworkProblem};

use super::sort::Bins;
use crate::kernel::cuda::params::{MOVE_THREADS, ROUTE_THREADS, SORT_THREADS};
use crate::{FusedMoe, Permute, Route, Unpermute};

pub(crate) fn route(args: &Route<Layout>, _: &[Layout], gpu: &Gpu) -> Result<OneLaunch> {
    expect::only_on_cpu(&[("eps", args.eps != 0.0)], "GPU")?;
    let (experts, room) = (args.logits.width(), gpu.shared_memory - size_of::<u32>());
    let of_token = (2 * experts + args.groups) * size_of::<u32>();
    let expected = || format!("at most {} experts, on this GPU", room / size_of::<u32>() / 3);
    ensure!(of_token <= room, Unsupported, "logits", expected(), args.logits);
    let threads = (ROUTE_THREADS as usize).min(room / of_token * LANES);
    let mut grid = Grid::covering(args.logits.rows().saturating_mul(LANES), threads as u32);
    grid.shared = threads / LANES * of_token;
    Ok(OneLaunch { grid, names: ["choose", "team_of_token"] })
}

pub(crate) struct SortTiling {
    pub(crate) bins: Bins,
    pub(crate) slot_of_row: Region<i32>,
    /// Where slots are dropped and not padded, an expert's offset needs a launch that counts first.
    pub(crate) counts: Option<Region<u32>>,
    pub(crate) grid: Grid,
}

impl SortTiling {
    fn new(ids: &Layout, bins: Bins, rows: usize, workspace: &mut WorkspaceLayout) -> Result<Self> {
        ensure!(i32::try_from(ids.len()).is_ok(), Shape, "ids", "fewer than 2^31 slots", ids);
        let grid = Grid::new(bins.kept.len().max(1), SORT_THREADS as usize);
        let counts = (bins.capacity < ids.len() && !bins.pad).then(|| workspace.reserve(&[grid.blocks]));
        Ok(Self { bins, slot_of_row: workspace.reserve(&[rows]), counts, grid })
    }

    fn phases(&self) -> impl Iterator<Item = Phase> {
        let count = self.counts.map(|_| self.grid.phase("count the slots", "block_of_expert"));
        count.into_iter().chain([self.grid.phase("sort the slots", "block_of_expert")])
    }
}

/// A thread for each vector of `out`.
fn moving(out: &Layout) -> Grid {
    Grid::covering(out.rows() * vectors(out), MOVE_THREADS)
}

pub(crate) struct PermuteTiling {
    pub(crate) sort: SortTiling,
    pub(crate) gather: Grid,
    workspace: WorkspaceLayout,
}

pub(crate) fn permute(args: &Permute<Layout>, outputs: &[Layout], _: &Gpu) -> Result<PermuteTiling> {
    let mut workspace = WorkspaceLayout::default();
    let sort =
        SortTiling::new(&args.ids, super::permute::bins(args, outputs), outputs[0].rows(), &mut workspace)?;
    Ok(PermuteTiling { sort, gather: moving(&outputs[0]), workspace })
}

impl Tiling for PermuteTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.sort.phases().chain([self.gather.phase("copy the rows", "vectors")]).collect()
    }
}

pub(crate) fn unpermute(_: &Unpermute<Layout>, outputs: &[Layout], _: &Gpu) -> Result<OneLaunch> {
    Ok(OneLaunch { grid: moving(&outputs[0]), names: ["add up the rows", "vectors"] })
}

pub(crate) struct FusedMoeTiling {
    /// The sort, and the ends that it finds. A few slots are not worth it: each then has tiles of its own.
    pub(crate) sort: Option<(SortTiling, Region<i32>)>,
    /// Each slot's result, in `f32`.
    pub(crate) results: (Region<u8>, Layout),
    pub(crate) experts: Network,
    pub(crate) combine: Grid,
    workspace: WorkspaceLayout,
}

pub(crate) fn fused_moe(args: &FusedMoe<Layout>, outputs: &[Layout], gpu: &Gpu) -> Result<FusedMoeTiling> {
    args.expect_all_routed("GPU")?;
    let weights = args.routed(|name, weight| NamedWeight::for_rows(name, &weight, args.x.dtype()))?;
    let experts = weights.down.shape.groups;
    let slots = args.ids.len();
    let mut workspace = WorkspaceLayout::default();
    // Two slots of one expert then read its weights twice, but at the same time, so mostly from the cache.
    let unsorted = args.x.rows() == 1 || slots <= experts / 4;
    let grouping = if unsorted { Grouping::EachRow } else { Grouping::Ends };
    let sort = (!unsorted).then(|| SortTiling::new(&args.ids, Bins::experts(experts), slots, &mut workspace));
    let sort = sort.transpose()?.map(|sort| (sort, workspace.reserve(&[experts])));
    let results = Layout::new(DType::F32, &[slots, args.x.width()])?;
    let problem = NetworkProblem {
        rows: slots,
        grouping,
        up: weights.up,
        down: weights.down,
        up_bias: args.gate_up_bias.map(|bias| bias.dtype()),
        down_bias: args.down_bias.map(|bias| bias.dtype()),
        gate: GateOptions { limit: args.limit, up_offset: args.up_offset, alpha: args.alpha },
        out: DType::F32,
    };
    Ok(FusedMoeTiling {
        sort,
        results: (workspace.reserve(&[results.bytes()]), results),
        experts: Network::new(problem, gpu, &mut workspace)?,
        combine: moving(&outputs[0]),
        workspace,
    })
}

impl Tiling for FusedMoeTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let sort = self.sort.iter().flat_map(|(sort, _)| sort.phases());
        let products = self.experts.phases("gate and up");
        sort.chain(products).chain([self.combine.phase("add up the slots", "vectors")]).collect()
    }
}
