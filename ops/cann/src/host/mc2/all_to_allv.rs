//! An uneven all-to-all before the experts' grouped product, or after it.
//!
//! The counts are peer-major in both directions, although the rows on the experts' side are expert-major. The exchange
//! reads and writes each segment where it lies, so the rows are never sorted.

use std::sync::Arc;

use mc2::variants::{AllToAllTiling, Order, Segments, all_to_all, total_rows};
use opwright_core::DType::I64;
use opwright_core::{Handle, Result, ensure, expect};

use super::check_size;
use crate::host::{ANY, HALVES, needed, present, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Sends rows to the ranks of their experts, and multiplies those that arrive by their experts' weights.
    ///
    /// Rows arrive by expert, and then by the rank that sent them. If a rank expects another count than it is sent,
    /// every rank gets an error.
    struct ToExperts, ToExpertsValues;
    formula: "permuteOut = concat(rows from rank p for expert e, for e in range(L) for p in range(P))\n\
              gmmY[i] = permuteOut[i] @ gmmWeight[expert of row i]\n\
              mmY = mmX @ mmWeight",
    versions {
        ALLTO_ALLV_GROUPED_MAT_MUL = "aclnnAlltoAllvGroupedMatMul" in "aclnn_allto_allv_grouped_mat_mul.h";
    }
    parameters {
        /// `[sum(sendCounts), H]`, sorted by expert among all P * L.
        x "gmmX": tensor(HALVES),
        /// `[L, H, N]` of that dtype, with any strides.
        weight "gmmWeight": tensor(HALVES.any_strides()),
        /// Null.
        send_tensor "sendCountsTensorOptional": tensor(ANY) = null => Reserved,
        /// Null.
        recv_tensor "recvCountsTensorOptional": tensor(ANY) = null => Reserved,
        /// `[Bs, H2]` of that dtype: the rows for a shared expert, which stay on this rank.
        shared_x "mmXOptional": tensor(HALVES) = null,
        /// `[H2, N2]` of that dtype, with any strides.
        shared_weight "mmWeightOptional": tensor(HALVES.any_strides()) = null,
        /// The ranks that share the experts.
        group "group": group(),
        /// P, the size of that group.
        size "epWorldSize": value(usize),
        /// P * L counts: entry `p * L + e` is the rows for expert e of rank p.
        send_counts "sendCounts": value(Arc<[i64]>),
        /// P * L counts: entry `p * L + e` is the rows from rank p for this rank's expert e.
        recv_counts "recvCounts": value(Arc<[i64]>),
        /// Whether `gmmWeight` is `[L, N, H]`.
        transposed "transGmmWeight": value(bool) = (false),
        /// Whether `mmWeightOptional` is `[N2, H2]`.
        shared_transposed "transMmWeight": value(bool) = (false),
        /// Whether `permuteOutOptional` is written.
        keeps_rows "permuteOutFlag": value(bool) = (false),
        /// `[sum(recvCounts), N]`.
        out "gmmY": output(HALVES),
        /// `[Bs, N2]`, if there is an `mmXOptional`.
        shared_out "mmYOptional": output(HALVES) = null,
        /// `[sum(recvCounts), H]`: the rows that arrived.
        rows "permuteOutOptional": output(HALVES) = null,
    }
    lower: to_experts,
    reference: reference::collectives::all_to_all::to_experts,
    samples: reference::collectives::all_to_all::to_experts_samples,
}

entry_points! {
    /// Multiplies rows by their experts' weights, and sends the results to the ranks that the rows came from.
    ///
    /// It undoes the exchange of `aclnnAlltoAllvGroupedMatMul`, and takes that call's two lists swapped. Results arrive
    /// sorted by expert among all P * L, and nothing is summed.
    struct FromExperts, FromExpertsValues;
    formula: "results[i] = gmmX[i] @ gmmWeight[expert of row i]\n\
              gmmY = concat(results from rank p of expert e, for p in range(P) for e in range(L))\n\
              mmY = mmX @ mmWeight",
    versions {
        GROUPED_MAT_MUL_ALLTO_ALLV = "aclnnGroupedMatMulAlltoAllv" in "aclnn_grouped_mat_mul_allto_allv.h";
    }
    parameters {
        /// `[sum(sendCounts), H]`, sorted by expert and then by the rank that each row goes to.
        x "gmmX": tensor(HALVES),
        /// `[L, H, N]` of that dtype, with any strides.
        weight "gmmWeight": tensor(HALVES.any_strides()),
        /// Null.
        send_tensor "sendCountsTensorOptional": tensor(ANY) = null => Reserved,
        /// Null.
        recv_tensor "recvCountsTensorOptional": tensor(ANY) = null => Reserved,
        /// `[Bs, H2]` of that dtype: the rows for a shared expert, which stay on this rank.
        shared_x "mmXOptional": tensor(HALVES) = null,
        /// `[H2, N2]` of that dtype, with any strides.
        shared_weight "mmWeightOptional": tensor(HALVES.any_strides()) = null,
        /// The ranks that share the experts.
        group "group": group(),
        /// P, the size of that group.
        size "epWorldSize": value(usize),
        /// P * L counts: entry `p * L + e` is the rows of this rank's expert e for rank p.
        send_counts "sendCounts": value(Arc<[i64]>),
        /// P * L counts: entry `p * L + e` is the rows from expert e of rank p.
        recv_counts "recvCounts": value(Arc<[i64]>),
        /// Whether `gmmWeight` is `[L, N, H]`.
        transposed "transGmmWeight": value(bool) = (false),
        /// Whether `mmWeightOptional` is `[N2, H2]`.
        shared_transposed "transMmWeight": value(bool) = (false),
        /// `[sum(recvCounts), N]`.
        out "gmmY": output(HALVES),
        /// `[Bs, N2]`, if there is an `mmXOptional`.
        shared_out "mmYOptional": output(HALVES) = null,
    }
    lower: from_experts,
    reference: reference::collectives::all_to_all::from_experts,
    samples: reference::collectives::all_to_all::from_experts_samples,
}

fn to_experts<'a>(args: &ToExperts<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &ToExperts { x, out, .. } = args;
    let weight = transposed_weight("weight", args.weight, ["L", "H", "N"], args.transposed, x)?;
    let exchange = Exchange {
        group: &args.group,
        ranks: args.size,
        sent: &args.send_counts,
        received: &args.recv_counts,
    };
    exchange.check(x, weight, out)?;
    let shape = [out.rows(), x.width()];
    let rows = if args.keeps_rows {
        needed("rows", args.rows, (x.dtype(), &shape), "with permuteOutFlag", steps)?
    } else {
        steps.scratch(x.dtype(), &shape)?
    };
    exchange.run(x, rows, [Order::RankMajor, Order::SegmentMajor], steps)?;
    multiply([rows, weight, out], &args.recv_counts, steps)?;
    shared_expert([args.shared_x, args.shared_weight, args.shared_out], args.shared_transposed, x, steps)
}

fn from_experts<'a>(args: &FromExperts<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &FromExperts { x, out, .. } = args;
    let weight = transposed_weight("weight", args.weight, ["L", "H", "N"], args.transposed, x)?;
    let exchange = Exchange {
        group: &args.group,
        ranks: args.size,
        sent: &args.send_counts,
        received: &args.recv_counts,
    };
    exchange.check(x, weight, out)?;
    let results = steps.scratch(x.dtype(), &[x.rows(), out.width()])?;
    multiply([x, weight, results], &args.send_counts, steps)?;
    exchange.run(results, out, [Order::SegmentMajor, Order::RankMajor], steps)?;
    shared_expert([args.shared_x, args.shared_weight, args.shared_out], args.shared_transposed, x, steps)
}

/// A weight for the rows of x, with N before K as the native products take it.
fn transposed_weight<'a, const RANK: usize>(
    argument: &str,
    weight: Operand<'a>,
    axes: [&str; RANK],
    is_transposed: bool,
    x: Operand,
) -> Result<Operand<'a>> {
    let mut shape = expect::axes(argument, &weight, axes)?;
    shape[if is_transposed { RANK - 1 } else { RANK - 2 }] = x.width();
    typed(argument, &weight, &[x.dtype()], &shape)?;
    if is_transposed { Ok(weight) } else { weight.transpose(RANK - 2, RANK - 1) }
}

struct Exchange<'g> {
    group: &'g Handle,
    ranks: usize,
    sent: &'g [i64],
    received: &'g [i64],
}

impl Exchange<'_> {
    /// Holds the counts to the group and the tensors. The weight is `[L, N, H]`.
    fn check(&self, x: Operand, weight: Operand, out: Operand) -> Result<()> {
        check_size("size", self.group, self.ranks)?;
        let [rows, _] = expect::axes("x", &x, ["rows", "H"])?;
        let [local, columns, _] = expect::axes("weight", &weight, ["L", "N", "H"])?;
        ensure!(local > 0, Shape, "weight", "at least one expert", "none");
        let experts = self.ranks.saturating_mul(local);
        let sent = total_rows("send_counts", self.sent, experts)?;
        ensure!(sent == rows, Value, "send_counts", format!("a sum of {rows}, the rows of gmmX"), sent);
        typed("out", &out, &[x.dtype()], &[total_rows("recv_counts", self.received, experts)?, columns])
    }

    fn run(
        &self,
        from: Operand,
        to: Operand,
        [from_order, to_order]: [Order; 2],
        steps: &mut Steps,
    ) -> Result<()> {
        let tile = |hardware: &_| {
            let sent = Segments::new(self.sent, self.ranks, from_order);
            let received = Segments::new(self.received, self.ranks, to_order);
            AllToAllTiling::uneven(&from, sent, received, self.group, hardware)
        };
        steps.kernel([to], tile, |tiling, to, context, workspace| {
            all_to_all(&mc2::all_to_all(from.view(), self.group.clone()), to, tiling, context, workspace)
        })
    }
}

/// The grouped product of rows that are sorted by expert, with peer-major `counts`.
fn multiply<'a>([x, weight, out]: [Operand<'a>; 3], counts: &[i64], steps: &mut Steps<'a>) -> Result<()> {
    let local = weight.shape()[0];
    let ends = steps.scratch(I64, &[local])?;
    steps.serial("find where the experts end", [ends], |[ends]| {
        let mut total = 0;
        for (expert, end) in ends.as_mut_slice::<i64>().iter_mut().enumerate() {
            total += counts[expert..].iter().step_by(local).sum::<i64>();
            *end = total;
        }
        Ok(())
    })?;
    steps.call(&gmm::GROUPED_LINEAR, args![x, weight, ends], &[out])
}

/// The local product, whose tensors have the dtype of `routed`.
fn shared_expert<'a>(
    [x, weight, out]: [Option<Operand<'a>>; 3],
    is_transposed: bool,
    routed: Operand,
    steps: &mut Steps<'a>,
) -> Result<()> {
    // There may still be a weight, since a rank that has no rows for it passes what looks like a placeholder.
    let Some(x) = x else { return Ok(()) };
    let [rows, _] = expect::axes("shared_x", &x, ["Bs", "H2"])?;
    expect::dtype("shared_x", &x, routed.dtype())?;
    let weight = present("shared_weight", weight, "with mmXOptional")?;
    let weight = transposed_weight("shared_weight", weight, ["H2", "N2"], is_transposed, x)?;
    let out = needed("shared_out", out, (x.dtype(), &[rows, weight.rows()]), "with mmXOptional", steps)?;
    steps.call(&gmm::LINEAR, args![x, weight], &[out])
}
