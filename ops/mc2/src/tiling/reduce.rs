use std::ops::Range;

use opwright_core::{Hardware, Layout, Phase, Plan, Region, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputTiling, Problem, Product, WeightShape};

use super::Chunks;
use crate::host::world_size;
use crate::{MatmulAllReduce, MatmulAllReduceAddRmsNorm, MatmulReduceScatter};

/// Sums are shared out in blocks of this many elements, so that no two writers share a cache line.
pub(crate) const BLOCK: usize = 64;
/// Up to this many elements in a chunk, a second round costs more than the traffic that it saves.
pub(super) const SMALL: usize = 16 << 10;

/// Who sums what. The order of the sum, and so its bits, are the same in each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scheme {
    /// Every rank reads every product and sums it all: one round.
    Everyone,
    /// Each rank sums a share and sends it round, rounded: two rounds, and W / 1.5 times fewer bytes.
    Relayed,
    /// Each rank sums its own rows and keeps them. A chunk has as many rows for each rank.
    Scattered,
}

/// The elements, of a chunk of `len`, that `rank` sums in [`Scheme::Relayed`].
pub(crate) fn relayed_share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let blocks = Split { items: len.div_ceil(BLOCK), tasks: ranks, workers: 1 }.range(rank);
    len.min(blocks.start * BLOCK)..len.min(blocks.end * BLOCK)
}

/// The tiling of a product that is summed over the ranks.
pub struct ReduceTiling {
    /// Whether each rank adds its own bias, instead of rank 0 alone.
    pub(crate) every_bias: bool,
    pub(crate) scheme: Scheme,
    /// Of the rows of this rank's output.
    pub(crate) chunks: Chunks,
    pub(crate) input: InputTiling,
    /// The rows of `x` that make up a chunk, if they are not consecutive.
    pub(crate) picks: Region<u32>,
    pub(crate) product: Product,
    pub(crate) ranks: usize,
    hardware: Hardware,
    columns: usize,
    workspace: WorkspaceLayout,
}

impl ReduceTiling {
    /// For `[x, weight]` where each rank adds its own bias. If it `scatters`, each keeps a block of the rows.
    pub fn with_every_bias(
        operands: [&Layout; 2],
        ranks: usize,
        scatters: bool,
        hardware: &Hardware,
    ) -> Result<Self> {
        Ok(Self {
            every_bias: true,
            ..Self::new(operands, ranks, scatters, hardware, WorkspaceLayout::default())?
        })
    }

    fn new(
        [x, weight]: [&Layout; 2],
        ranks: usize,
        scatters: bool,
        hardware: &Hardware,
        mut workspace: WorkspaceLayout,
    ) -> Result<Self> {
        let (weight, owners) =
            (WeightShape::new("weight", weight)?.times(x.dtype()), if scatters { ranks } else { 1 });
        let rows = if weight.columns == 0 { 0 } else { x.rows() / owners };
        let chunks = Chunks::new(rows, owners, weight.columns.saturating_mul(owners * size_of::<f32>()))?;
        let scheme = match () {
            _ if scatters => Scheme::Scattered,
            _ if ranks > 2 && chunks.longest() * weight.columns > SMALL => Scheme::Relayed,
            _ => Scheme::Everyone,
        };
        Ok(Self {
            every_bias: false,
            scheme,
            chunks,
            input: InputTiling::new(x, &weight, hardware, &mut workspace)?,
            picks: workspace.reserve(&[usize::from(scatters), owners * chunks.longest()]),
            product: Product::new(Problem::new(owners * chunks.longest(), weight), hardware, &mut workspace),
            ranks,
            hardware: *hardware,
            columns: weight.columns,
            workspace,
        })
    }

    /// Shares the blocks of `elements` that are each made from `terms` of f32.
    pub(crate) fn split(&self, elements: usize, terms: usize) -> Split {
        let work = Work::bytes(elements * (terms + 1) * size_of::<f32>());
        Split::even(elements.div_ceil(BLOCK), work, &self.hardware)
    }
}

pub(crate) fn all_reduce(
    args: &MatmulAllReduce<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<ReduceTiling> {
    ReduceTiling::new(
        [&args.x, &args.weight],
        world_size(&args.group)?,
        false,
        hardware,
        WorkspaceLayout::default(),
    )
}

pub(crate) fn reduce_scatter(
    args: &MatmulReduceScatter<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<ReduceTiling> {
    ReduceTiling::new(
        [&args.x, &args.weight],
        world_size(&args.group)?,
        true,
        hardware,
        WorkspaceLayout::default(),
    )
}

impl Tiling for ReduceTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let (kernel, summers) = match self.scheme {
            Scheme::Everyone => ("one_round", 1),
            Scheme::Relayed => ("two_rounds", self.ranks),
            Scheme::Scattered => ("own_rows", 1),
        };
        let split = self.split((self.chunks.longest() * self.columns).div_ceil(summers), self.ranks);
        let sum = self.chunks.phase("sum the chunk before", kernel, split);
        self.input.phase().into_iter().chain(self.product.phases("multiply a chunk")).chain([sum]).collect()
    }
}

pub(crate) struct NormTiling {
    /// The sum over ranks. It cannot wait in an output, since either may be the residual.
    pub(crate) reduced: (Region<u8>, Layout),
    pub(crate) norm: (Region<u8>, Plan),
    pub(crate) reduce: ReduceTiling,
}

pub(crate) fn all_reduce_norm(
    args: &MatmulAllReduceAddRmsNorm<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<NormTiling> {
    let (reduced, mut workspace) = (outputs[0].dense(), WorkspaceLayout::default());
    let norm = Plan::new(&add::ADD_RMS_NORM, args.norm_of(reduced).into(), Some(outputs), hardware)?;
    Ok(NormTiling {
        reduced: (workspace.reserve(&[reduced.bytes()]), reduced),
        norm: (workspace.reserve(&[norm.workspace_size()]), norm),
        reduce: ReduceTiling::new(
            [&args.x, &args.weight],
            world_size(&args.group)?,
            false,
            hardware,
            workspace,
        )?,
    })
}

impl Tiling for NormTiling {
    fn workspace(&self) -> usize {
        self.reduce.workspace()
    }

    fn phases(&self) -> Vec<Phase> {
        [self.reduce.phases(), self.norm.1.phases()].concat()
    }
}
