//! The first half of expert parallelism: tokens go to their experts.

use mc2::variants::sent_rows_index;
use opwright_core::DType::{F32, I8};
use opwright_core::{Error, Result, ensure, expect};

use super::leading_to;
use super::routes::{Algorithm, Routes, quantises, routes, send};
use crate::host::moe::write_counts;
use crate::host::{FLAGS, FLOAT32, HALVES, HALVES_OR_I8, INT32, INT64, absent, present, selector, typed};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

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
        MOE_DISTRIBUTE_DISPATCH = "aclnnMoeDistributeDispatch" in "aclnn_moe_distribute_dispatch.h",
            Version::without("algorithm").renaming(&[("assist", "expandIdxOut")]);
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
        weights "expertScalesOptional": tensor(FLOAT32) = null => Ignored,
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
        shard_type "expertShardType": value(i64) = (0) => Reserved,
        /// How many shared experts there are. It divides Ps.
        shared "sharedExpertNum": value(usize) = (0),
        /// Ps, below P.
        shared_ranks "sharedExpertRankNum": value(usize) = (0),
        /// 0, or 2 for rows of i8.
        quant_mode "quantMode": value(i64) = (0),
        /// 0, or P times the most tokens that any rank has. The rows of `expandXOut` are the capacity either way.
        global_batch "globalBs": value(usize) = (0),
        /// Whether `expertTokenNumsOut` is cumulative (0), or has each expert's own count (1).
        count_kind "expertTokenNumsType": value(usize) = (1),
        /// A hint, which is not needed.
        algorithm "commAlg": value(Algorithm) = null => Ignored,
        /// `[capacity, H]`, of x's dtype or i8. If the rows do not fit, every rank gets an error.
        rows "expandXOut" mut: output(HALVES_OR_I8),
        /// For quantising: a scale for each row. Otherwise it gets ones.
        row_scales "dynamicScalesOut" mut: output(FLOAT32) = null,
        /// Opaque. It gets zeros, as the combine finds the routes again from the ids.
        assist "assistInfoForCombineOut" mut: output(INT32) = null,
        /// `[L]`, or `[1]` on a rank of shared experts.
        counts "expertTokenNumsOut" mut: output(INT64),
        /// Where the rows from `groupEp` end, for each expert and then each sender. The last repeats to the end.
        ep_counts "epRecvCountsOut" mut: output(INT32) = null,
        /// The rows that each rank of `groupTp` has had from its `groupEp`, and then zeros.
        tp_counts "tpRecvCountsOut" mut: output(INT32) = null,
        /// Opaque. It gets zeros, as the combine applies the weights on the token's own rank.
        expand_scales "expandScalesOut" mut: output(FLOAT32) = null,
    }
    lower: distribute_dispatch,
    reference: reference::collectives::experts::dispatch,
    samples: reference::collectives::experts::dispatch_samples,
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
    let &Dispatch { x, rows, counts, .. } = args;
    let routes = routes!(args);
    let quantises = quantises(args.quant_mode)?;
    let [_, hidden] = expect::axes("x", &x, ["Bs", "H"])?;
    let [capacity, _] = expect::axes("rows", &rows, ["capacity", "H"])?;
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

    // The ranks check each other's capacity together, so the scales' room counts towards it.
    let row_scales = (quantises && capacity > 0)
        .then(|| present("row_scales", args.row_scales, "for quantising"))
        .transpose()?;
    let [scales_room] =
        row_scales.map_or(Ok([capacity]), |scales| expect::axes("row_scales", &scales, ["capacity"]))?;
    let room = scales_room.min(capacity);
    let blame = |error: Error| {
        if room < capacity && error.argument() == "rows" { error.of_argument("row_scales") } else { error }
    };

    let arrived = if quantises { steps.scratch(F32, &[room, hidden])? } else { rows };
    let own =
        if routes.tp.is_some() { steps.scratch(arrived.dtype(), &[capacity / 2, hidden])? } else { arrived };
    let (own_ends, handle, tp_ends) = leading_to(routes.tp, steps, |steps| {
        let [ends, handle] = leading_to(Some(routes.ep), steps, |steps| {
            let ids = routes.native_ids(steps)?;
            let [x, ids] = if quantises { smooth(args, ids, steps)? } else { [x, ids] };
            send([x, ids, own], routes.local, routes.ep, steps)
        })?;
        let shared = routes.tp.map(|tp| Routes::share(tp, [own, ends, arrived], steps)).transpose()?;
        Ok((ends, handle, shared.map(|[ends, _]| ends)))
    })
    .map_err(blame)?;
    let ends = tp_ends.map_or(Ok(own_ends), |ends| ends.slice(0, 1..2))?;
    if let Some(row_scales) = row_scales {
        steps.rows(
            "quantise the rows",
            [rows.slice(0, 0..room)?, row_scales.slice(0, 0..room)?.with_axis(1)?],
            &|row, [codes, scale]| {
                if row < ends.integer(ends.len() - 1) as usize {
                    scale.set(0, codes.quantise(arrived.row(row)));
                }
            },
        )?;
    }
    describe_arrivals(args, routes.local, [handle, own_ends, ends], steps)?;
    write_counts(ends, cumulative, counts, steps)
}

/// Writes the outputs of a dispatch that the combine does not need. They may have any shape. `own_ends` are
/// those of the rows from `groupEp`, and `ends` those of all rows.
fn describe_arrivals<'a>(
    args: &Dispatch<'a>,
    local: usize,
    [handle, own_ends, ends]: [Operand<'a>; 3],
    steps: &mut Steps<'a>,
) -> Result<()> {
    let total = |ends: &Operand| ends.integer(ends.len() - 1);
    for opaque in [args.assist, args.expand_scales].into_iter().flatten() {
        steps.rows("clear an opaque output", [opaque], &|_, [row]| row.clear())?;
    }
    if let Some(scales) = args.row_scales.filter(|_| args.quant_mode == 0) {
        steps
            .rows("write scales of 1", [scales], &|_, [row]| row.compute([Numbers::all(1.0)], |[one]| one))?;
    }
    if let Some(out) = args.ep_counts {
        let ranks = args.ep_size;
        let sent_before = |from, expert: usize| {
            expert.checked_sub(1).map_or(0, |last| handle.integer(sent_rows_index(ranks * local, from, last)))
        };
        steps.serial("count each sender's rows", [out], |[out]| {
            let width = out.width();
            let mut end = 0;
            for index in 0..out.len() {
                if index < local * ranks {
                    let (expert, from) = (args.ep_rank * local + index / ranks, index % ranks);
                    end += sent_before(from, expert + 1) - sent_before(from, expert);
                }
                out.row::<i32>(index / width).set(index % width, end as i32);
            }
            Ok(())
        })?;
    }
    let Some(out) = args.tp_counts else { return Ok(()) };
    let own_rank = if args.tp_size == 2 { args.tp_rank } else { 0 };
    steps.rows("count each half's rows", [out], &|row, [to]| {
        for column in 0..to.len() {
            let count = match row * to.len() + column {
                rank if rank == own_rank => total(&own_ends),
                0 | 1 => total(&ends) - total(&own_ends),
                _ => 0,
            };
            to.set_integer(column, count);
        }
    })
}
