use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputBuffer, Problem, Product, WeightShape};

use super::Chunks;
use crate::AllGatherMatmul;
use crate::host::world_size;

pub(crate) struct GatherTiling {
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
    let (weight, ranks) =
        (WeightShape::new("weight", &args.weight)?.times(args.x.dtype()), world_size(&args.group)?);
    let (row_bytes, mut workspace) = (weight.inner * args.x.dtype().size(), WorkspaceLayout::default());
    let chunks = Chunks::new(args.x.rows(), ranks, row_bytes)?;
    let rows = ranks * chunks.longest();
    Ok(GatherTiling {
        chunks,
        gathered: InputBuffer::new(rows, &weight, hardware, &mut workspace)?,
        product: Product::new(Problem::new(rows, weight), hardware, &mut workspace),
        hardware: *hardware,
        row_bytes,
        ranks,
        workspace,
    })
}

impl GatherTiling {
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
        vec![
            self.chunks.phase("send the next chunk", "rows", self.split(rows)),
            Phase::new("stack a chunk", "rows", self.split(self.ranks * rows)),
            self.product.phase("multiply it"),
        ]
    }
}
