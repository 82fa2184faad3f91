use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, Value, WEIGHT, expect, operator};

use super::{columns, product_samples};
use crate::{kernel, tiling};

operator! {
    /// `matmul_all_reduce` and then `add_rms_norm`, with the bits that the two calls would give.
    ///
    /// It ends a tensor-parallel block and starts the next. The residual and the norm's weight are each
    /// rank's own.
    pub fn matmul_all_reduce_add_rms_norm -> MatmulAllReduceAddRmsNorm, MATMUL_ALL_REDUCE_ADD_RMS_NORM;
    formula: "summed = sum(x[r] @ weight[r]^T for r in ranks) + bias + residual\n\
              normed = summed / sqrt(mean(summed^2) + eps) * norm_weight",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[..., K]`, with as many rows on every rank.
        x: tensor(FLOAT),
        /// `[N, K]` of x's dtype, with any strides, or packed.
        weight: tensor(WEIGHT),
        /// The ranks.
        group: handle("Group"),
        /// `[..., N]`, of x's dtype.
        residual: tensor(FLOAT),
        /// `[N]`, of x's dtype or f32.
        norm_weight: tensor(FLOAT),
    }
    optional {
        /// `[N]`, of x's dtype or f32. Rank 0's is added, once; the others may pass it too.
        bias: tensor(FLOAT),
        /// Added to the mean square. It must not be negative.
        eps: value(f64) = 1e-6,
    }
    outputs {
        /// The normalised sum.
        normed: Output::new("x", "residual.shape").may_replace(&["residual"]),
        /// The sum, which is the next block's residual.
        summed: Output::new("x", "residual.shape").may_replace(&["residual"]),
    }
    infer: infer,
    tiling: tiling::reduce::all_reduce_norm,
    cpu: kernel::cpu::reduce::all_reduce_norm,
    cuda: tiling::cuda::all_reduce_norm => kernel::cuda::all_reduce_norm,
    ascend: tiling::ascend::all_reduce_norm,
    reference: kernel::reference::all_reduce_norm,
    samples: samples,
}

impl<T: Copy> MatmulAllReduceAddRmsNorm<T> {
    /// The arguments of the `add_rms_norm` that follows the sum.
    pub(crate) fn norm_of(&self, reduced: T) -> [Value<T>; 4] {
        let [x, residual, weight] = [reduced, self.residual, self.norm_weight].map(Value::Tensor);
        [x, residual, weight, Value::Float(self.eps)]
    }
}

fn infer(args: &MatmulAllReduceAddRmsNorm<Layout>) -> Result<Vec<Layout>> {
    let reduced = args.x.with_width(columns(&args.x, &args.weight, args.bias.as_ref())?)?;
    expect::parameter("norm_weight", &args.norm_weight, reduced.dtype(), &[reduced.width()])?;
    add::ADD_RMS_NORM.infer(&args.norm_of(reduced))
}

fn samples(draw: &mut Draw) -> Vec<MatmulAllReduceAddRmsNorm<Tensor>> {
    product_samples(draw, |draw, x, weight, group, bias| {
        let (residual, norm_weight) =
            (draw.scaled(&[x.rows(), weight.rows()], 4.0), draw.parameter(&[weight.rows()]));
        MatmulAllReduceAddRmsNorm {
            x,
            weight,
            group,
            residual,
            norm_weight,
            bias,
            eps: [1e-6, 0.5][draw.below(2)],
        }
    })
}
