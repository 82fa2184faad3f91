use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, ensure, expect, operator};

use super::{columns, product_samples, world_size};
use crate::{kernel, tiling};

operator! {
    /// Multiplies on every rank, and gives each rank its share of the rows of the sum.
    ///
    /// With W ranks, rank r gets rows `r * M / W` to `(r + 1) * M / W` of what `matmul_all_reduce` gives.
    pub fn matmul_reduce_scatter -> MatmulReduceScatter, MATMUL_REDUCE_SCATTER;
    formula: "out = split(sum(x[r] @ weight[r]^T for r in ranks) + bias)[rank]",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[M, K]`, with M the same on every rank and a multiple of W.
        x: tensor(FLOAT),
        /// `[N, K]` of x's dtype, with any strides, or packed.
        weight: tensor(WEIGHT),
        /// The ranks.
        group: handle("Group"),
    }
    optional {
        /// `[N]`, of x's dtype or f32. Rank 0's is added, once; the others may pass it too.
        bias: tensor(FLOAT),
    }
    outputs {
        /// `[M / W, N]`.
        out: Output::new("x", "[x.shape[0] // group.world_size, weight.shape[0]]"),
    }
    infer: infer,
    tiling: tiling::reduce::reduce_scatter,
    cpu: kernel::cpu::reduce::reduce_scatter,
    cuda: tiling::cuda::reduce_scatter => kernel::cuda::reduce_scatter,
    ascend: tiling::ascend::reduce_scatter,
    reference: kernel::reference::reduce_scatter,
    samples: samples,
}

fn infer(
    MatmulReduceScatter { x, weight, group, bias }: &MatmulReduceScatter<Layout>,
) -> Result<[Layout; 1]> {
    let ([rows, _], ranks) = (expect::axes("x", x, ["M", "K"])?, world_size(group)?);
    ensure!(rows.is_multiple_of(ranks), Shape, "x", format!("rows that {ranks} ranks can share equally"), x);
    ensure!(u32::try_from(rows).is_ok(), Shape, "x", "fewer than 2^32 rows", x);
    Ok([Layout::new(x.dtype(), &[rows / ranks, columns(x, weight, bias.as_ref())?])?])
}

fn samples(draw: &mut Draw) -> Vec<MatmulReduceScatter<Tensor>> {
    product_samples(draw, |_, x, weight, group, bias| MatmulReduceScatter { x, weight, group, bias })
}
