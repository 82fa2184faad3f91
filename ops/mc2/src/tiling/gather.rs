use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputBuffer, Problem, Product, WeightShape};

use super::Chunks;
use crate::AllGatherMatmul;
use crate::host::world_size;

/// The tiling of [`all_gather_matmul`](crate::all_gather_matmul()).
pub struct GatherTiling {
    /// Of each rank's rows. One product takes that chunk of all of them, so decoding reads the weight once.
    pub(crate) chunks: Chunks,
    pub(crate) gathered: InputBuffer,
    pub(crate) product: Product,
    hardware: Hardware,
    row_bytes: usize,
    ranks: usize,
    workspace: WorkspaceLayout,
}

pub(crate) fn all_gather(
    args: &AllGatherMatmul<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<GatherTiling> {
    GatherTiling::new([&args.x, &args.weight], world_size(&args.group)?, hardware)
}

impl GatherTiling {
    /// For `[x, weight]` on each of `ranks`.
    pub fn new([x, weight]: [&Layout; 2], ranks: usize, hardware: &Hardware) -> Result<Self> {
        let weight = WeightShape::new("weight", weight)?.times(x.dtype());
        let (row_bytes, mut workspace) = (weight.inner * x.dtype().size(), WorkspaceLayout::default());
        let has_elements = weight.inner > 0 || weight.columns > 0;
        let chunks = Chunks::new(if has_elements { x.rows() } else { 0 }, ranks, row_bytes)?;
        let rows = ranks * chunks.longest();
        Ok(Self {
            chunks,
            gathered: InputBuffer::new(rows, &weight, hardware, &mut workspace)?,
            product: Product::new(Problem::new(rows, weight), hardware, &mut workspace),
            hardware: *hardware,
            row_bytes,
            ranks,
            workspace,
        })
    }

    /// Shares the copying of some rows of `x`.
    pub(crate) fn split(&self, rows: usize) -> Split {
        Split::even(rows, Work::bytes(2 * rows * self.row_bytes), &self.hardware)
    }
}

impl Tiling for GatherTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let rows = self.chunks.longest();
        let copies = [
            self.chunks.phase("send the next chunk", "rows", self.split(rows)),
            Phase::new("stack a chunk", "rows", self.split(self.ranks * rows)),
        ];
        copies.into_iter().chain(self.product.phases("multiply it")).collect()
    }
}
