use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, operator};

use super::{columns, product_samples};
use crate::{kernel, tiling};

operator! {
    /// Multiplies on every rank, and gives every rank the sum of the products.
    ///
    /// It is the row-parallel layer of tensor parallelism: each rank holds a slice of K, and the slices
    /// may differ in size. The products stay in f32, are summed in rank order and are rounded once.
    pub fn matmul_all_reduce -> MatmulAllReduce, MATMUL_ALL_REDUCE;
    formula: "out = sum(x[r] @ weight[r]^T for r in ranks) + bias",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[..., K]`, with as many rows on every rank.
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
        /// `[..., N]`.
        out: Output::new("x", "[*x.shape[:-1], weight.shape[0]]"),
    }
    infer: infer,
    tiling: tiling::reduce::all_reduce,
    cpu: kernel::cpu::reduce::all_reduce,
    cuda: tiling::cuda::all_reduce => kernel::cuda::all_reduce,
    ascend: tiling::ascend::all_reduce,
    reference: kernel::reference::all_reduce,
    samples: samples,
}

fn infer(MatmulAllReduce { x, weight, bias, .. }: &MatmulAllReduce<Layout>) -> Result<[Layout; 1]> {
    Ok([x.with_width(columns(x, weight, bias.as_ref())?)?])
}

fn samples(draw: &mut Draw) -> Vec<MatmulAllReduce<Tensor>> {
    let mut cases =
        product_samples(draw, |_, x, weight, group, bias| MatmulAllReduce { x, weight, group, bias });
    cases.push(MatmulAllReduce::new(draw.floats(&[2, 3, 10]), draw.floats(&[19, 10]), super::alone()));
    cases
}
