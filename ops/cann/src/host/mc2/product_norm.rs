//! A product that is summed over the ranks, added to a residual and normalised.

use opwright_core::{Result, ensure, expect};

use super::products::{Product, Reduction};
use crate::host::{HALVES, like, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// `aclnnMatmulAllReduce`, a residual and an RMS norm.
    ///
    /// The sum over the ranks is rounded to x1's dtype, and so is y before it is normalised.
    struct AllReduceNorm, AllReduceNormValues;
    formula: "y = sum(x1[r] @ x2[r] + bias[r] for r in ranks) + residual\n\
              normOut = y * gamma / sqrt(mean(y^2) + epsilon)",
    versions {
        MATMUL_ALL_REDUCE_ADD_RMS_NORM = "aclnnMatmulAllReduceAddRmsNorm"
            in "aclnn_matmul_all_reduce_add_rms_norm.h";
    }
    parameters {
        /// `[b, s, k]` or `[b * s, k]`.
        x "x1": tensor(HALVES),
        /// `[k, n]` of that dtype, with any strides.
        weight "x2": tensor(HALVES.any_strides()),
        /// `[n]`, of that dtype.
        bias "bias": tensor(HALVES) = null,
        /// `[b, s, n]`, of that dtype.
        residual "residual": tensor(HALVES),
        /// `[n]`, of that dtype.
        gamma "gamma": tensor(HALVES),
        /// Between 0 and 1.
        eps "epsilon": value(f64) = (1e-6),
        /// The ranks.
        group "group": group(),
        /// How the products are joined.
        reduction "reduceOp": value(Reduction) = (Reduction::Sum) => Reserved,
        /// A hint, which is not needed.
        turns "commTurn": value(i64) = (0) => Ignored,
        /// 1.
        stream_mode "streamMode": value(i64) = (1) => Reserved,
        /// Like the residual. It may be that.
        y "y": output(HALVES.may_replace(&["residual"])),
        /// Like the residual.
        normed "normOut": output(HALVES),
    }
    lower: matmul_all_reduce_norm,
    reference: reference::collectives::products::all_reduce_norm,
    samples: reference::collectives::products::all_reduce_norm_samples,
}

entry_points! {
    /// `aclnnMatmulAllReduceAddRmsNorm`, with y written over the residual.
    struct InPlaceNorm, InPlaceNormValues;
    formula: "residual += sum(x1[r] @ x2[r] + bias[r] for r in ranks)\n\
              normOut = residual * gamma / sqrt(mean(residual^2) + epsilon)",
    versions {
        INPLACE_MATMUL_ALL_REDUCE_ADD_RMS_NORM = "aclnnInplaceMatmulAllReduceAddRmsNorm"
            in "aclnn_inplace_matmul_all_reduce_add_rms_norm.h";
    }
    parameters {
        /// `[b, s, k]` or `[b * s, k]`.
        x "x1": tensor(HALVES),
        /// `[k, n]` of that dtype, with any strides.
        weight "x2": tensor(HALVES.any_strides()),
        /// `[n]`, of that dtype.
        bias "bias": tensor(HALVES) = null,
        /// `[b, s, n]`, of that dtype. The sum is added to it.
        residual "residual": updated(HALVES),
        /// `[n]`, of that dtype.
        gamma "gamma": tensor(HALVES),
        /// Between 0 and 1.
        eps "epsilon": value(f64) = (1e-6),
        /// The ranks.
        group "group": group(),
        /// How the products are joined.
        reduction "reduceOp": value(Reduction) = (Reduction::Sum) => Reserved,
        /// A hint, which is not needed.
        turns "commTurn": value(i64) = (0) => Ignored,
        /// 1.
        stream_mode "streamMode": value(i64) = (1) => Reserved,
        /// Like the residual.
        normed "normOut": output(HALVES),
    }
    lower: matmul_all_reduce_norm_in_place,
    reference: reference::collectives::products::in_place_norm,
    samples: reference::collectives::products::in_place_norm_samples,
}

/// What follows the sum.
struct Norm<'a> {
    residual: Operand<'a>,
    gamma: Operand<'a>,
    eps: f64,
    y: Operand<'a>,
    normed: Operand<'a>,
}

fn matmul_all_reduce_norm<'a>(args: &AllReduceNorm<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &AllReduceNorm { x, weight, bias, residual, gamma, eps, y, normed, .. } = args;
    let norm = Norm { residual, gamma, eps, y, normed };
    reduce_and_normalise(Product::new([x, weight], bias, &args.group)?, norm, steps)
}

fn matmul_all_reduce_norm_in_place<'a>(args: &InPlaceNorm<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &InPlaceNorm { x, weight, bias, residual, gamma, eps, normed, .. } = args;
    let norm = Norm { residual, gamma, eps, y: residual, normed };
    reduce_and_normalise(Product::new([x, weight], bias, &args.group)?, norm, steps)
}

fn reduce_and_normalise<'a>(product: Product<'a, '_>, norm: Norm<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let Norm { residual, gamma, eps, y, normed } = norm;
    let x = product.x;
    let columns = product.weight.rows();
    let [batch, len, _] = expect::axes("residual", &residual, ["b", "s", "n"])?;
    typed("residual", &residual, &[x.dtype()], &[batch, len, columns])?;
    ensure!(x.rows() == residual.rows(), Shape, "residual", format!("{} rows, like x1", x.rows()), residual);
    typed("gamma", &gamma, &[x.dtype()], &[columns])?;
    ensure!(eps > 0.0 && eps < 1.0, Value, "eps", "a number between 0 and 1", eps);
    like("y", &y, &residual)?;
    like("normed", &normed, &residual)?;
    let sum = steps.scratch(x.dtype(), residual.shape())?;
    product.reduce(false, sum, steps)?;
    steps.call(&add::ADD_RMS_NORM, args![x: sum, residual, weight: gamma, eps], &[normed, y])
}
