//! The second half of expert parallelism: results return to their tokens.

use mc2::Group;
use mc2::variants::{ExpertsTiling, send_back, slots_in_handle};
use opwright_core::DType::F32;
use opwright_core::{Handle, Result, ensure, expect};

use super::leading_to;
use super::routes::{Algorithm, Routes, quantises, routes, send};
use super::rstd::write_rstd;
use crate::host::moe::unpermute::add_rows;
use crate::host::{ANY, FLAGS, FLOAT32, HALVES, INT32, absent, like, present, typed};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

entry_points! {
    /// Sends the experts' results back the way that their rows came, and adds up each token's.
    ///
    /// The sum is kept in f32. The two results of a row with a second rank in `groupTp` are added and rounded
    /// first. A token that takes no part gets zeros.
    struct Combine, CombineValues;
    formula: "xOut[t] = sum(expertScales[t, j] * result(t, j) for j in range(K)) \
              + sum(shared results of t) + sharedExpertX[t]",
    versions {
        MOE_DISTRIBUTE_COMBINE = "aclnnMoeDistributeCombine" in "aclnn_moe_distribute_combine.h",
            Version::without("shared_x algorithm residual gamma eps normed rstd")
                .renaming(&[("assist", "expandIdx")]);
        MOE_DISTRIBUTE_COMBINE_V2 = "aclnnMoeDistributeCombineV2" in "aclnn_moe_distribute_combine_v2.h",
            Version::without("residual gamma eps normed rstd");
        ///
        /// This version adds `residualX` to the sum before it is rounded, so a token that takes no part gets its
        /// residual. Then `rstdOut = 1 / sqrt(mean(xOut^2) + normEps)` and `yOut = xOut * rstdOut * gamma`.
        MOE_DISTRIBUTE_COMBINE_ADD_RMS_NORM = "aclnnMoeDistributeCombineAddRmsNorm"
            in "aclnn_moe_distribute_combine_add_rms_norm.h", Version::ALL.requiring("residual gamma normed");
    }
    parameters {
        /// `[capacity, H]`: a result for each row that arrived.
        rows "expandX": tensor(HALVES),
        /// As they were dispatched.
        ids "expertIds": tensor(INT32),
        /// Not needed: the routes follow from `expertIds` and the mask.
        assist "assistInfoForCombine": tensor(INT32) = null => Ignored,
        /// Not needed.
        ep_counts "epSendCounts": tensor(INT32) = null => Ignored,
        /// `[Bs, K]`.
        weights "expertScales": tensor(FLOAT32),
        /// `[Bs, 1, H]`, of the results' dtype.
        residual "residualX": tensor(HALVES) = null,
        /// `[H]`, of that dtype.
        gamma "gamma": tensor(HALVES) = null,
        /// Not needed.
        tp_counts "tpSendCountsOptional": tensor(INT32) = null => Ignored,
        /// As it was for the dispatch.
        active "xActiveMaskOptional": tensor(FLAGS) = null,
        /// Null.
        activation_scale "activationScaleOptional": tensor(ANY) = null => Reserved,
        /// Null.
        weight_scale "weightScaleOptional": tensor(ANY) = null => Reserved,
        /// Null.
        group_list "groupListOptional": tensor(ANY) = null => Reserved,
        /// Not needed.
        expand_scales "expandScalesOptional": tensor(FLOAT32) = null => Ignored,
        /// `[Bs, H]` or `[b, s, H]`, if no rank has shared experts.
        shared_x "sharedExpertXOptional": tensor(HALVES) = null,
        /// As for the dispatch.
        ep "groupEp": group(),
        /// Likewise.
        ep_size "epWorldSize": value(usize),
        /// Likewise.
        ep_rank "epRankId": value(usize),
        /// Likewise.
        experts "moeExpertNum": value(usize),
        /// Likewise.
        tp "groupTp": group() = null,
        /// Likewise.
        tp_size "tpWorldSize": value(usize) = (0),
        /// Likewise.
        tp_rank "tpRankId": value(usize) = (0),
        /// 0.
        shard_type "expertShardType": value(i64) = (0) => Reserved,
        /// As for the dispatch.
        shared "sharedExpertNum": value(usize) = (0),
        /// Likewise.
        shared_ranks "sharedExpertRankNum": value(usize) = (0),
        /// Likewise.
        global_batch "globalBs": value(usize) = (0),
        /// 0.
        out_dtype "outDtype": value(i64) = (0) => Reserved,
        /// 0, or 2 to allow a lossy transport. The rows travel exactly either way.
        quant_mode "commQuantMode": value(i64) = (0),
        /// Not used.
        list_type "groupListType": value(i64) = (0) => Ignored,
        /// A hint, which is not needed.
        algorithm "commAlg": value(Algorithm) = null => Ignored,
        /// Added to the mean square. It must not be negative.
        eps "normEps" float: value(f64) = (1e-6),
        /// The normalised sum, like `residualX`.
        normed "yOut" mut: output(HALVES) = null,
        /// `[Bs, 1, 1]`: the factor that normalises each token.
        rstd "rstdOut" mut: output(FLOAT32) = null,
        /// The sum, of the results' dtype: `[Bs, H]`, or like the residual if there is one.
        out "xOut" mut: output(HALVES),
    }
    lower: distribute_combine,
    reference: reference::collectives::experts::combine,
    samples: reference::collectives::experts::combine_samples,
}

fn distribute_combine<'a>(args: &Combine<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &Combine { rows, out, eps, .. } = args;
    let routes = routes!(args);
    quantises(args.quant_mode)?;
    let [_, hidden] = expect::axes("rows", &rows, ["capacity", "H"])?;
    let tokens = args.ids.rows();
    expect::shape("weights", &args.weights, args.ids.shape())?;
    if let Some(shared_x) = args.shared_x {
        absent("shared_x", &(routes.shared > 0).then_some(()), " where ranks have shared experts")?;
        expect::dtype("shared_x", &shared_x, rows.dtype())?;
        let fits = shared_x.rows() == tokens && shared_x.width() == hidden;
        ensure!(fits, Shape, "shared_x", format!("{tokens} rows of {hidden}"), shared_x);
    }
    let Some(residual) = args.residual else {
        typed("out", &out, &[rows.dtype()], &[tokens, hidden])?;
        return combine(args, &routes, out, steps);
    };

    let gamma = present("gamma", args.gamma, "for the norm")?;
    let normed = present("normed", args.normed, "for the norm")?;
    typed("residual", &residual, &[rows.dtype()], &[tokens, 1, hidden])?;
    typed("gamma", &gamma, &[rows.dtype()], &[hidden])?;
    like("out", &out, &residual)?;
    like("normed", &normed, &residual)?;
    combine(args, &routes, out.reshape(&[tokens, hidden])?, steps)?;
    steps.call(&add::RMS_NORM, args![x: out, weight: gamma, eps], &[normed])?;
    let Some(rstd) = args.rstd else { return Ok(()) };
    expect::shape("rstd", &rstd, &[tokens, 1, 1])?;
    write_rstd(out, eps, rstd, steps)
}

/// Writes each token's sum, with any residual, into the matrix `out`.
fn combine<'a>(
    args: &Combine<'a>,
    routes: &Routes<'a, '_>,
    out: Operand<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let &Combine { rows, shared_x, residual, .. } = args;
    let dtype = rows.dtype();
    let capacity = rows.rows();
    let own_capacity = if routes.tp.is_some() { capacity / 2 } else { capacity };

    // A dispatch of rows that have no columns finds the routes again.
    let tokens = steps.scratch(dtype, &[out.rows(), 0])?;
    let own = steps.scratch(dtype, &[own_capacity, 0])?;
    let [ends, handle] = leading_to(routes.tp, steps, |steps| {
        leading_to(Some(routes.ep), steps, |steps| {
            send([tokens, routes.native_ids(steps)?, own], routes.local, routes.ep, steps)
        })
    })?;
    let mut results = rows;
    if let Some(tp) = routes.tp {
        let both = steps.scratch(dtype, &[capacity, 0])?;
        results = steps.scratch(dtype, &[own_capacity, out.width()])?;
        leading_to(Some(routes.ep), steps, |steps| {
            let [_, handle] =
                leading_to(Some(tp), steps, |steps| Routes::share(tp, [own, ends, both], steps))?;
            let [halves, slots] = bring_back([rows, handle], [own_capacity, 2], 2, tp, steps)?;
            add_rows([halves, slots, results], None, [None, None], None, steps)
        })?;
    }

    let [returned, slots] = bring_back([results, handle], routes.shape(), routes.local, routes.ep, steps)?;
    let mut weights = args.weights;
    if routes.shared > 0 {
        weights = steps.scratch(F32, &routes.shape())?;
        steps.rows("give the shared experts a weight of 1", [weights], &|token, [to]| {
            to.compute([Numbers::all(1.0)], |[one]| one);
            to.slice(0..args.weights.width()).convert(args.weights.row(token));
        })?;
    }
    add_rows([returned, slots, out], Some(weights), [shared_x, residual], None, steps)?;
    if shared_x.is_none() || args.active.is_none() {
        return Ok(());
    }
    steps.rows("take the shared result from the idle tokens", [out], &|token, [row]| match residual {
        _ if routes.takes_part(token, args.ids.width()) => {}
        Some(residual) => row.convert(residual.row(token)),
        None => row.clear(),
    })
}

/// Returns the results of a dispatch of ids of `shape`, to `local` experts on each rank, and each slot's row among them.
fn bring_back<'a>(
    [rows, handle]: [Operand<'a>; 2],
    shape @ [tokens, k]: [usize; 2],
    local: usize,
    group: &Handle,
    steps: &mut Steps<'a>,
) -> Result<[Operand<'a>; 2]> {
    let ranks = Group::from_handle(group)?.world_size();
    let experts = ranks * local;
    let returned = steps.scratch(rows.dtype(), &[tokens * k, rows.width()])?;
    let tile = |hardware: &_| ExpertsTiling::sending_back(&rows, shape, experts, group, hardware);
    steps.kernel([returned], tile, |tiling, [returned], context, mut workspace| {
        send_back([*rows.view(), *handle.view()], group, returned, tiling, context, &mut workspace).map(drop)
    })?;
    Ok([returned, handle.slice(0, slots_in_handle(ranks, experts, shape))?.reshape(&shape)?])
}
