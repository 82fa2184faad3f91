//! The two halves of expert parallelism.

use mc2::{Group, MOE_COMBINE};
use opwright_core::DType::{F32, I8, I32};
use opwright_core::{Handle, Result, Value, choice, ensure, expect};

use super::routes::{Routes, announced, send};
use crate::host::moe::unpermute::add_rows;
use crate::host::moe::write_counts;
use crate::host::{
    ANY, FLAGS, FLOAT32, HALVES, HALVES_OR_I8, INT32, INT64, absent, only, present, selector, typed,
    unsupported,
};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

choice! {
    /// A hint at how rows should travel.
    #[allow(missing_docs, reason = "none changes anything")]
    pub enum Algorithm {
        Any = "",
        FullMesh = "fullmesh",
        Hierarchy = "hierarchy",
    }
}

entry_points! {
    /// Sends each token's row to the ranks of its experts, and to those of the shared experts.
    ///
    /// With P ranks, of which the first Ps have shared experts, each other rank has `L = moeExpertNum / (P -
    /// Ps)` experts. Rows arrive by expert, then by the rank that sent them, then by token, and the rows
    /// after them are not written. With a second rank in `groupTp`, L must be 1, and its rows follow this
    /// rank's.
    struct Dispatch, DispatchValues;
    formula: "expert e is on rank Ps + e // L\n\
              shared expert j of rank r is on rank j * c + r % c, where c = Ps // sharedExpertNum\n\
              with quantMode 2: v = x[t] * scales[expert], dynamicScale = max(abs(v)) / 127, row = i8(v / dynamicScale)",
    versions {
        MOE_DISTRIBUTE_DISPATCH_V2 = "aclnnMoeDistributeDispatchV2" in "aclnn_moe_distribute_dispatch_v2.h";
    }
    parameters {
        /// `[Bs, H]`.
        x "x": tensor(HALVES),
        /// `[Bs, K]`, below `moeExpertNum`.
        ids "expertIds": tensor(INT32),
        /// For quantising: `[sharedExpertNum + moeExpertNum, H]`, the shared experts first.
        scales "scalesOptional": tensor(FLOAT32) = null,
        /// `[Bs]` or `[Bs, K]`, true for what takes part.
        active "xActiveMaskOptional": tensor(FLAGS) = null,
        /// Not used: the combine applies the weights.
        weights "expertScalesOptional": tensor(FLOAT32) = null,
        /// The ranks that share the experts.
        ep "groupEp": group(),
        /// P, the size of that group.
        ep_size "epWorldSize": value(usize),
        /// The caller's rank in it.
        ep_rank "epRankId": value(usize),
        /// The experts that are not shared.
        experts "moeExpertNum": value(usize),
        /// The two ranks that share each expert's weights, if there are two.
        tp "groupTp": group() = null,
        /// 2, or 0 or 1 without that group.
        tp_size "tpWorldSize": value(usize) = (0),
        /// The caller's rank in it.
        tp_rank "tpRankId": value(usize) = (0),
        /// 0.
        shard_type "expertShardType": value(i64) = (0),
        /// How many shared experts there are. It divides Ps.
        shared "sharedExpertNum": value(usize) = (0),
        /// Ps, below P.
        shared_ranks "sharedExpertRankNum": value(usize) = (0),
        /// 0, or 2 for rows of i8.
        quant_mode "quantMode": value(i64) = (0),
        /// Not needed: the rows of `expandXOut` are the capacity.
        global_batch "globalBs": value(usize) = (0),
        /// Whether `expertTokenNumsOut` is cumulative (0), or has each expert's own count (1).
        count_kind "expertTokenNumsType": value(usize) = (1),
        /// A hint, which is not needed.
        algorithm "commAlg": value(Algorithm) = null,
        /// `[capacity, H]`, of x's dtype or i8. If the rows do not fit, every rank gets an error.
        rows "expandXOut" mut: output(HALVES_OR_I8),
        /// For quantising: a scale for each row.
        row_scales "dynamicScalesOut" mut: output(FLOAT32) = null,
        /// Not written.
        assist "assistInfoForCombineOut" mut: output(INT32) = null,
        /// `[L]`, or `[1]` on a rank of shared experts.
        counts "expertTokenNumsOut" mut: output(INT64),
        /// Not written.
        ep_counts "epRecvCountsOut" mut: output(INT32) = null,
        /// Not written.
        tp_counts "tpRecvCountsOut" mut: output(INT32) = null,
        /// Not written.
        expand_scales "expandScalesOut" mut: output(FLOAT32) = null,
    }
    lower: distribute_dispatch,
    reference: reference::collectives::dispatch,
    samples: reference::collectives::dispatch_samples,
}

entry_points! {
    /// Sends the experts' results back the way that their rows came, and adds up each token's.
    ///
    /// The sum is kept in f32. The two results of a row with a second rank in `groupTp` are added and rounded
    /// first. A token that takes no part gets zeros.
    struct Combine, CombineValues;
    formula: "xOut[t] = sum(expertScales[t, j] * result(t, j) for j in range(K)) \
              + sum(shared results of t) + sharedExpertX[t]",
    versions {
        MOE_DISTRIBUTE_COMBINE_V2 = "aclnnMoeDistributeCombineV2" in "aclnn_moe_distribute_combine_v2.h";
    }
    parameters {
        /// `[capacity, H]`: a result for each row that arrived.
        rows "expandX": tensor(HALVES),
        /// As they were dispatched.
        ids "expertIds": tensor(INT32),
        /// Not read.
        assist "assistInfoForCombine": tensor(INT32) = null,
        /// Not read.
        ep_counts "epSendCounts": tensor(INT32) = null,
        /// `[Bs, K]`.
        weights "expertScales": tensor(FLOAT32),
        /// Not read.
        tp_counts "tpSendCountsOptional": tensor(INT32) = null,
        /// As it was for the dispatch.
        active "xActiveMaskOptional": tensor(FLAGS) = null,
        /// Null.
        activation_scale "activationScaleOptional": tensor(ANY) = null,
        /// Null.
        weight_scale "weightScaleOptional": tensor(ANY) = null,
        /// Null.
        group_list "groupListOptional": tensor(ANY) = null,
        /// Not read.
        expand_scales "expandScalesOptional": tensor(FLOAT32) = null,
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
        shard_type "expertShardType": value(i64) = (0),
        /// As for the dispatch.
        shared "sharedExpertNum": value(usize) = (0),
        /// Likewise.
        shared_ranks "sharedExpertRankNum": value(usize) = (0),
        /// Not needed.
        global_batch "globalBs": value(usize) = (0),
        /// 0.
        out_dtype "outDtype": value(i64) = (0),
        /// 0, or 2 to allow a lossy transport. The rows travel exactly either way.
        quant_mode "commQuantMode": value(i64) = (0),
        /// Not used.
        list_type "groupListType": value(i64) = (0),
        /// A hint, which is not needed.
        algorithm "commAlg": value(Algorithm) = null,
        /// `[Bs, H]`, of the results' dtype.
        out "xOut" mut: output(HALVES),
    }
    lower: distribute_combine,
    reference: reference::collectives::combine,
    samples: reference::collectives::combine_samples,
}

/// Both operators have these fields.
macro_rules! routes {
    ($args:ident) => {{
        only("shard_type", $args.shard_type, 0)?;
        check_group(["ep_size", "ep_rank"], &$args.ep, [$args.ep_size, $args.ep_rank])?;
        let tp = (selector("tp_size", $args.tp_size, 2)? == 2)
            .then(|| present("tp", $args.tp.as_ref(), "that names a live communicator"))
            .transpose()?;
        tp.into_iter().try_for_each(|tp| check_group(["tp_size", "tp_rank"], tp, [2, $args.tp_rank]))?;
        Routes::new(
            ($args.ids, $args.active),
            (&$args.ep, tp),
            [$args.ep_size, $args.experts, $args.shared, $args.shared_ranks],
        )?
    }};
}

fn check_group(names: [&str; 2], group: &Handle, given: [usize; 2]) -> Result<()> {
    let group = Group::from_handle(group)?;
    for (name, (own, given)) in
        names.into_iter().zip([group.world_size(), group.rank()].into_iter().zip(given))
    {
        ensure!(own == given, Value, name, format!("{own}, as the group has"), given);
    }
    Ok(())
}

fn quantises(mode: i64) -> Result<bool> {
    if mode == 0 || mode == 2 { Ok(mode == 2) } else { Err(unsupported("quant_mode", "0 or 2", mode)) }
}

/// The rows of f32 that are to be quantised, and their ids.
fn smooth<'a>(args: &Dispatch<'a>, ids: Operand<'a>, steps: &mut Steps<'a>) -> Result<[Operand<'a>; 2]> {
    let (x, k) = (args.x, args.ids.width());
    let Some(scales) = args.scales else { return Ok([steps.in_dtype(x, F32)?, ids]) };
    let smoothed = steps.scratch(F32, &[ids.len(), x.width()])?;
    steps.rows("smooth the rows", [smoothed], &|slot, [to]| {
        let (token, choice) = (slot / ids.width(), slot % ids.width());
        if ids.integer(slot) >= 0 {
            let row = choice.checked_sub(k).unwrap_or_else(|| {
                scales.rows() - args.experts + args.ids.integer(token * k + choice) as usize
            });
            to.compute([x.row(token), scales.row(row)], |[x, scale]| x * scale);
        }
    })?;
    Ok([smoothed, ids.reshape(&[ids.len(), 1])?])
}

fn distribute_dispatch<'a>(args: &Dispatch<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let (&Dispatch { x, rows, counts, .. }, routes, quantises) =
        (args, routes!(args), quantises(args.quant_mode)?);
    let ([_, hidden], [capacity, _]) =
        (expect::axes("x", &x, ["Bs", "H"])?, expect::axes("rows", &rows, ["capacity", "H"])?);
    expect::shape("x", &x, &[args.ids.rows(), hidden])?;
    typed("rows", &rows, &[if quantises { I8 } else { x.dtype() }], &[capacity, hidden])?;
    ensure!(i32::try_from(capacity).is_ok(), Shape, "rows", "fewer than 2^31 rows", rows);
    expect::shape("counts", &counts, &[if args.ep_rank < args.shared_ranks { 1 } else { routes.local }])?;
    let cumulative = selector("count_kind", args.count_kind, 1)? == 0;
    if let Some(scales) = args.scales {
        absent("scales", &(!quantises).then_some(()), " without quantising")?;
        let shared = if scales.rows() == args.experts { routes.shared } else { args.shared };
        expect::shape("scales", &scales, &[shared.saturating_add(args.experts), hidden])?;
    }

    let arrived = if quantises { steps.scratch(F32, rows.shape())? } else { rows };
    let own =
        if routes.tp.is_some() { steps.scratch(arrived.dtype(), &[capacity / 2, hidden])? } else { arrived };
    let [mut ends, _] = announced(routes.tp, steps, |steps| {
        let ids = routes.native_ids(steps)?;
        let [x, ids] = if quantises { smooth(args, ids, steps)? } else { [x, ids] };
        send([x, ids, own], routes.local, routes.ep, steps)
    })?;
    if let Some(tp) = routes.tp {
        ends = Routes::share(tp, [own, ends, arrived], steps)?[0].slice(0, 1..2)?;
    }
    if quantises {
        let (row_scales, total) = (present("row_scales", args.row_scales, "for quantising")?, || {
            ends.integer(ends.len() - 1) as usize
        });
        let known = expect::axes("row_scales", &row_scales, ["capacity"])?[0].min(capacity);
        steps.serial("check the scales' room", [], |[]| {
            ensure!(
                total() <= known,
                Shape,
                "row_scales",
                format!("room for the {} rows that arrived", total()),
                row_scales
            );
            Ok(())
        })?;
        steps.rows(
            "quantise the rows",
            [rows.slice(0, 0..known)?, row_scales.slice(0, 0..known)?.with_axis(1)?],
            &|row, [codes, scale]| {
                if row < total() {
                    scale.set(0, codes.quantise(arrived.row(row)));
                }
            },
        )?;
    }
    write_counts(ends, cumulative, counts, steps)
}

fn distribute_combine<'a>(args: &Combine<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let (&Combine { rows, weights, out, .. }, routes) = (args, routes!(args));
    let reserved = [
        ("activation_scale", args.activation_scale),
        ("weight_scale", args.weight_scale),
        ("group_list", args.group_list),
    ];
    reserved.iter().try_for_each(|(name, tensor)| absent(name, tensor, ""))?;
    only("out_dtype", args.out_dtype, 0)?;
    quantises(args.quant_mode)?;
    let ([capacity, hidden], shape @ [tokens, _], dtype) =
        (expect::axes("rows", &rows, ["capacity", "H"])?, routes.shape(), rows.dtype());
    expect::shape("weights", &weights, args.ids.shape())?;
    typed("out", &out, &[dtype], &[tokens, hidden])?;
    if let Some(shared_x) = args.shared_x {
        absent("shared_x", &(routes.shared > 0).then_some(()), " where ranks have shared experts")?;
        expect::dtype("shared_x", &shared_x, dtype)?;
        ensure!(
            [shared_x.rows(), shared_x.width()] == [tokens, hidden],
            Shape,
            "shared_x",
            format!("{tokens} rows of {hidden}"),
            shared_x
        );
    }

    // With more to add, each slot's result comes back as it is, and they are summed afterwards.
    let (slots, own_rows) = (
        if args.shared_x.is_some() { [args.ids.len(), 1] } else { shape },
        capacity >> usize::from(routes.tp.is_some()),
    );
    let mut bare = |rows| steps.scratch(dtype, &[rows, 0]);
    let [sent, own, both] = [bare(slots[0])?, bare(own_rows)?, bare(capacity)?];
    let [ends, handle] = announced(routes.tp, steps, |steps| {
        send([sent, routes.native_ids(steps)?.reshape(&slots)?, own], routes.local, routes.ep, steps)
    })?;
    let gather = |[rows, handle, to]: [Operand<'a>; 3],
                  k: usize,
                  given: Option<Operand>,
                  group: &Handle,
                  steps: &mut Steps<'a>| {
        let weights = steps.scratch(F32, &[to.rows(), k])?;
        steps.rows("weigh the slots", [weights], &|token, [to]| {
            to.compute([Numbers::all(1.0)], |[one]| one);
            given.iter().for_each(|given| to.slice(0..given.width()).convert(given.row(token)));
        })?;
        steps.call(
            &MOE_COMBINE,
            &[rows.value(), handle.value(), weights.value(), Value::Handle(group.clone())],
            &[to],
        )
    };
    let mut results = rows;
    if let Some(tp) = routes.tp {
        let [_, handle] = Routes::share(tp, [own, ends, both], steps)?;
        results = steps.scratch(dtype, &[own_rows, hidden])?;
        gather([rows, handle, results], 2, None, tp, steps)?;
    }
    let Some(shared_x) = args.shared_x else {
        return gather([results, handle, out], shape[1], Some(weights), routes.ep, steps);
    };

    let (returned, numbers) = (steps.scratch(dtype, &[slots[0], hidden])?, steps.scratch(I32, &shape)?);
    gather([results, handle, returned], 1, None, routes.ep, steps)?;
    steps.rows("number the slots", [numbers], &|token, [to]| {
        (0..to.len()).for_each(|choice| {
            to.set_integer(
                choice,
                if routes.takes_part(token, choice) { (token * to.len() + choice) as i64 } else { -1 },
            )
        });
    })?;
    add_rows([returned, numbers, out], Some(weights), [Some(shared_x), None], None, steps)?;
    steps.rows("clear the idle tokens", [out], &|token, [row]| {
        if !routes.takes_part(token, shape[1]) {
            row.clear();
        }
    })
}
