use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, expect, operator};

use super::{columns, product_samples, world_size};
use crate::{kernel, tiling};

operator! {
    /// Stacks every rank's rows in rank order, and multiplies them by this rank's weight.
    ///
    /// It is the column-parallel layer of sequence parallelism: each rank holds a slice of N, and the
    /// slices may differ in size.
    pub fn all_gather_matmul -> AllGatherMatmul, ALL_GATHER_MATMUL;
    formula: "out = concat(x[r] for r in ranks) @ weight^T + bias",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[M, K]`, of the same shape on every rank.
        x: tensor(FLOAT),
        /// `[N, K]` of x's dtype, with any strides, or packed.
        weight: tensor(WEIGHT),
        /// The ranks.
        group: handle("Group"),
    }
    optional {
        /// `[N]`, of x's dtype or f32. Like the weight, it is this rank's own.
        bias: tensor(FLOAT),
    }
    outputs {
        /// `[W * M, N]`, for W ranks.
        out: Output::new("x", "[group.world_size * x.shape[0], weight.shape[0]]"),
    }
    infer: infer,
    tiling: tiling::gather::all_gather,
    cpu: kernel::cpu::gather::all_gather,
    cuda: tiling::cuda::all_gather => kernel::cuda::all_gather,
    ascend: tiling::ascend::all_gather,
    reference: kernel::reference::all_gather,
    samples: samples,
}

fn infer(AllGatherMatmul { x, weight, group, bias }: &AllGatherMatmul<Layout>) -> Result<[Layout; 1]> {
    let rows = expect::axes("x", x, ["M", "K"])?[0].saturating_mul(world_size(group)?);
    Ok([Layout::new(x.dtype(), &[rows, columns(x, weight, bias.as_ref())?])?])
}

fn samples(draw: &mut Draw) -> Vec<AllGatherMatmul<Tensor>> {
    product_samples(draw, |_, x, weight, group, bias| AllGatherMatmul { x, weight, group, bias })
}
