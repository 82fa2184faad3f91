//! The products on a GPU. A chunk is one rank's rows: it travels on a second stream while the next is computed.

use std::ops::Range;

use opwright_core::gpu::{Gpu, Grid};
use opwright_core::{DType, Handle, Layout, Phase, Plan, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::cuda::{Problem, Product};

use crate::host::world_size;
use crate::kernel::cuda::params::SUM_THREADS;
use crate::{AllGatherMatmul, MatmulAllReduce, MatmulAllReduceAddRmsNorm, MatmulReduceScatter};

/// Each chunk reads the whole weight, which takes longer than its arithmetic below this many rows.
const LEAST_CHUNK: usize = 128;

/// One, or one for each rank.
pub(super) fn chunks(rows: usize, ranks: usize) -> usize {
    if rows.is_multiple_of(ranks) && rows / ranks >= LEAST_CHUNK { ranks } else { 1 }
}

/// A tensor in the workspace.
pub(crate) type Buffer = (Region<u8>, Layout);

pub(crate) struct CollectiveTiling {
    pub(crate) ranks: usize,
    /// Whether the ranks share rows of the input, and not sums.
    pub(crate) gathers: bool,
    /// One, or one for each rank.
    pub(crate) chunks: usize,
    pub(crate) product: Product,
    /// The rows of x, made dense: this rank's or, for a gather, every rank's.
    pub(crate) input: Buffer,
    /// This rank's `f32` products, and every rank's of its share. A gather has neither.
    pub(crate) products: Buffer,
    pub(crate) parts: Region<f32>,
    /// The whole result, for when the output cannot take it as it comes.
    pub(crate) result: Buffer,
    pub(crate) norm: Option<Plan>,
    workspace: WorkspaceLayout,
}

pub(crate) fn all_reduce(
    args: &MatmulAllReduce<Layout>,
    _: &[Layout],
    gpu: &Gpu,
) -> Result<CollectiveTiling> {
    CollectiveTiling::new([&args.x, &args.weight], args.bias, &args.group, false, gpu)
}

pub(crate) fn reduce_scatter(
    args: &MatmulReduceScatter<Layout>,
    _: &[Layout],
    gpu: &Gpu,
) -> Result<CollectiveTiling> {
    CollectiveTiling::new([&args.x, &args.weight], args.bias, &args.group, false, gpu)
}

pub(crate) fn all_gather(
    args: &AllGatherMatmul<Layout>,
    _: &[Layout],
    gpu: &Gpu,
) -> Result<CollectiveTiling> {
    CollectiveTiling::new([&args.x, &args.weight], args.bias, &args.group, true, gpu)
}

pub(crate) fn all_reduce_norm(
    args: &MatmulAllReduceAddRmsNorm<Layout>,
    outputs: &[Layout],
    gpu: &Gpu,
) -> Result<CollectiveTiling> {
    let norm = Plan::new(
        &add::ADD_RMS_NORM,
        args.norm_of(outputs[0].dense()).into(),
        Some(outputs),
        &(*gpu).into(),
    )?;
    Ok(CollectiveTiling {
        norm: Some(norm),
        ..CollectiveTiling::new([&args.x, &args.weight], args.bias, &args.group, false, gpu)?
    })
}

impl CollectiveTiling {
    fn new(
        [x, weight]: [&Layout; 2],
        bias: Option<Layout>,
        group: &Handle,
        gathers: bool,
        gpu: &Gpu,
    ) -> Result<Self> {
        let (ranks, mut workspace) = (world_size(group)?, WorkspaceLayout::default());
        let rows = if gathers { x.rows() * ranks } else { x.rows() };
        let chunks = chunks(rows, ranks);
        let problem = Problem { finishes: bias.is_some(), ..Problem::new("weight", rows / chunks, weight)? };
        let (columns, summed) = (problem.columns(), if gathers { 0 } else { rows });
        let shapes =
            [(x.dtype(), [rows, x.width()]), (DType::F32, [summed, columns]), (x.dtype(), [rows, columns])];
        let [input, products, result] = shapes.map(|(dtype, shape)| {
            Layout::new(dtype, &shape).map(|layout| (workspace.reserve(&[layout.bytes()]), layout))
        });
        let products = products?;
        Ok(Self {
            ranks,
            gathers,
            chunks,
            input: input?,
            parts: workspace.reserve(&[ranks, products.1.len().div_ceil(ranks)]),
            products,
            result: result?,
            product: Product::new(problem, gpu, &mut workspace),
            norm: None,
            workspace,
        })
    }

    /// The elements of the products that one rank sums. They are whole rows where the ranks divide those.
    pub(crate) fn share(&self, rank: usize) -> Range<usize> {
        let (len, size) = (self.products.1.len(), self.products.1.len().div_ceil(self.ranks));
        len.min(rank * size)..len.min((rank + 1) * size)
    }

    pub(crate) fn sum(&self, rank: usize) -> Grid {
        Grid::covering(self.share(rank).len(), SUM_THREADS)
    }
}

impl Tiling for CollectiveTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let products =
            self.product.phases("multiply").into_iter().map(|phase| phase.block("chunks", self.chunks));
        let sum =
            Some(self.sum(0).phase("sum in rank order", "elements")).filter(|phase| phase.split.tasks > 0);
        products.chain(sum).chain(self.norm.iter().flat_map(Plan::phases)).collect()
    }
}
