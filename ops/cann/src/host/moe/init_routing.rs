//! The second and third versions of routing, which may pad each expert and may round the rows to `i8`.

use std::ops::Range;
use std::sync::Arc;

use opwright_core::DType::{F32, I8, I32};
use opwright_core::{FLOAT, INDEX, Result, ensure, expect};

use super::sort::{Rounding, Sort};
use super::{ROWS, check_choices, check_indices, elements, token_scales, write_counts};
use crate::host::{FLOAT32, INT32, INT64, needed, or_scalar, present, selector, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Copies each token's row once for each of its experts, sorted by expert.
    ///
    /// The sort is stable. A slot is one choice j of one token t, and has the number `t * K + j`.
    struct InitRouting, InitRoutingValues;
    formula: "expandedX[expandedRowIdx[t * K + j]] = x[t]",
    versions {
        MOE_INIT_ROUTING_V2 = "aclnnMoeInitRoutingV2" in "aclnn_moe_init_routing_v2.h",
            Version::without("scale offset quant_mode scales");
        ///
        /// The rows are rounded to i8, as `quantMode` says.
        MOE_INIT_ROUTING_QUANT_V2 = "aclnnMoeInitRoutingQuantV2" in "aclnn_moe_init_routing_quant_v2.h",
            Version::ALL.requiring("quant_mode");
    }
    parameters {
        /// `[R, H]`.
        x "x": tensor(FLOAT),
        /// `[R, K]`: 0 or more, and below E if something is counted, padded or scaled for each expert.
        ids "expertIdx": tensor(INT32),
        /// With `quantMode` 0, which needs it, `[1]` or `[E]`. With 1, smoothing factors of `[E, H]` or `[1, H]`.
        scale "scaleOptional": tensor(or_scalar(FLOAT32)) = null,
        /// `[1]` or `[E]`, for `quantMode` 0.
        offset "offsetOptional": tensor(or_scalar(FLOAT32)) = null,
        /// In mode 0, how many rows are kept. 0 and -1 keep all.
        active "activeNumOptional": value(i64) = (0),
        /// In mode 1, the rows C of each expert: 1 to R.
        capacity "expertCapacityOptional": value(i64) = (0),
        /// E. Where `expertIdx` need not be below it, it may be 0 or -1.
        experts "expertNumOptional": value(i64) = (0),
        /// 0 drops nothing. 1 drops each expert's slots after the first C, and pads it with zeros.
        mode "dropPadModeOptional": value(usize) = (0),
        /// No counts (0), cumulative ones (1) or each expert's own (2).
        count_kind "expertTokensCountOrCumsumFlagOptional": value(usize) = (0),
        /// Whether the counts before dropping are written.
        counts_before "expertTokensBeforeCapacityFlagOptional": value(bool) = (false),
        /// 0 gives `i8(x * scale + offset)`. 1 gives `i8(v / s)`, where `v = x * scale[expert]` and `s = max(abs(v)) / 127`.
        quant_mode "quantMode": value(i64) = null,
        /// `[rows kept, H]` or `[R * K, H]`, or in mode 1 `[E, C, H]`. It has x's dtype, unless the rows are rounded.
        rows "expandedXOut": output(ROWS),
        /// `[R * K]`: each slot's row, even past those that are kept; or -1 if mode 1 has dropped it.
        slots "expandedRowIdxOut": output(INT32),
        /// `[E]`, whatever rows are kept or dropped. In mode 1 it may be null, whatever its flag.
        counts "expertTokensCountOrCumsumOutOptional": output(INDEX) = null,
        /// `[E]`. In mode 0 it may be null, whatever its flag.
        before "expertTokensBeforeCapacityOutOptional": output(INT32) = null,
        /// With `quantMode` 1, the s of each row of `expandedXOut`, on one axis. Padding gets 0.
        scales "dynamicQuantScaleOutOptional": output(FLOAT32) = null,
    }
    lower: init_routing,
    reference: reference::init_routing::second,
    samples: reference::init_routing::second_samples,
}

entry_points! {
    /// Copies each token's row once for each of its experts that is in a range, sorted by expert, and may round it to i8.
    ///
    /// The sort is stable. A slot is one choice j of one token t, and has the number `t * K + j`. Rows after the last
    /// that is kept are left alone.
    struct InitRoutingV3, InitRoutingV3Values;
    formula: "expandedX[row(t * K + j)] = x[t], where first <= expertIdx[t, j] < end",
    versions {
        MOE_INIT_ROUTING_V3 = "aclnnMoeInitRoutingV3" in "aclnn_moe_init_routing_v3.h";
    }
    parameters {
        /// `[R, H]`. It may be i8 with `quantMode` -1.
        x "x": tensor(ROWS),
        /// `[R, K]`. A slot is dropped unless its expert is in the range.
        ids "expertIdx": tensor(INT32),
        /// With `quantMode` -1, each token's scale: `[R]`. With 0, which needs it, `[1]` or `[L]`. With 1, smoothing
        /// factors of `[L, H]` or `[1, H]`, for the L experts in the range.
        scale "scaleOptional": tensor(or_scalar(FLOAT32)) = null,
        /// `[1]` or `[L]`, for `quantMode` 0.
        offset "offsetOptional": tensor(or_scalar(FLOAT32)) = null,
        /// In mode 0, the most rows that are kept. 0 and -1 keep all.
        active "activeNum": value(i64) = (-1),
        /// In mode 1, the rows C of each expert: 1 to R.
        capacity "expertCapacity": value(i64) = (-1),
        /// E. With a range it may be 0 or -1, except in mode 1 and for pairs of counts.
        experts "expertNum": value(i64) = (-1),
        /// 0 drops nothing. 1 drops each expert's slots after the first C, and pads it with zeros. It needs all the
        /// experts, and `rowIdxType` 0.
        mode "dropPadMode": value(usize) = (0),
        /// Cumulative counts (0), each expert's own (1), or pairs of an expert and its count (2).
        count_kind "expertTokensNumType": value(usize) = (0),
        /// Whether the counts are written.
        returns_counts "expertTokensNumFlag": value(bool) = (false),
        /// -1 copies. 0 gives `i8(x * scale + offset)`. 1 gives `i8(v / s)`, where `v = x * scale[expert - first]` and
        /// `s = max(abs(v)) / 127`.
        quant_mode "quantMode": value(i64) = (-1),
        /// The first expert and the one after the last, by default 0 and E.
        range "activeExpertRangeOptional": value(Arc<[i64]>) = null,
        /// Whether the index gives each slot's row (0), or each row's slot (1).
        index_kind "rowIdxType": value(usize) = (0),
        /// `[R * K, H]` or `[min(activeNum, R * K), H]`, or in mode 1 `[E, C, H]`. It has x's dtype, unless the rows are rounded.
        rows "expandedXOut": output(ROWS),
        /// `[R * K]`. Type 0 has -1 for a slot that is dropped, and type 1 lists such slots last. `activeNum` drops none.
        index "expandedRowIdxOut": output(INT32),
        /// `[L]`, whatever rows are kept. Pairs are `[E, 2]`: the experts that have slots, and then zeros.
        counts "expertTokensCountOrCumsumOut": output(INT64) = null,
        /// For each row of `expandedXOut`, on one axis: its s with `quantMode` 1, and with -1 its token's scale, if there are
        /// any. Padding gets 0.
        scales "expandedScaleOut": output(FLOAT32) = null,
    }
    lower: init_routing_v3,
    reference: reference::init_routing::third,
    samples: reference::init_routing::third_samples,
}

/// What all these versions do once their ids are ready.
struct Expansion<'a> {
    x: Operand<'a>,
    sort: Sort<'a>,
    active: i64,
    rounding: Option<Rounding<'a>>,
    /// Of rows that have been rounded before.
    token_scales: Option<Operand<'a>>,
    rows: Operand<'a>,
    slots: Operand<'a>,
    scales: Option<Operand<'a>>,
}

impl<'a> Expansion<'a> {
    fn lower(self, steps: &mut Steps<'a>) -> Result<()> {
        let Self { x, sort, slots, .. } = self;
        let rows = self.kept_rows()?;
        if let Some(rounding) = self.rounding {
            ensure!(x.dtype().is_float(), Type, "x", "floats, as they are to be rounded", x);
            let scales = match rounding.is_static {
                true => steps.scratch(F32, &[rows.rows()])?,
                false => self.kept_scales(rows.rows(), "with quantMode 1", steps)?,
            };
            return sort.round(x, rounding, [rows, scales], slots, steps);
        }

        sort.copy(x, rows, slots, steps)?;
        let Some(token_scales) = self.token_scales else { return Ok(()) };
        let scales = self.kept_scales(rows.rows(), "with scaleOptional", steps)?;
        steps.serial("move the scales", [scales], |[scales]| {
            let from = token_scales.view().row::<f32>(0);
            let to = scales.row::<f32>(0);
            if sort.capacity.is_some() {
                to.clear();
            }
            for (slot, row) in elements(&slots).enumerate().filter(|&(_, row)| (row as usize) < to.len()) {
                to.set(row as usize, from.get(slot / sort.ids.width()));
            }
            Ok(())
        })
    }

    /// Checks the output, and returns the part that may be written. Some callers give it room for every slot.
    fn kept_rows(&self) -> Result<Operand<'a>> {
        let &Self { x, sort, active, rows, .. } = self;
        let dtype = if self.rounding.is_some() { I8 } else { x.dtype() };
        ensure!(active >= -1, Value, "active", "-1 or more", active);
        if let Some(capacity) = sort.capacity {
            return typed("rows", &rows, &[dtype], &[sort.experts, capacity, x.width()]).map(|()| rows);
        }
        let all = sort.ids.len();
        let kept = if active > 0 { all.min(active as usize) } else { all };
        typed("rows", &rows, &[dtype], &[if rows.rows() == all { all } else { kept }, x.width()])?;
        rows.slice(0, 0..kept)
    }

    fn kept_scales(&self, kept: usize, when: &str, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        needed("scales", self.scales, (F32, &[self.rows.rows()]), when, steps)?.slice(0, 0..kept)
    }
}

/// E, where the call needs it.
fn expert_count(experts: i64, need: &str) -> Result<usize> {
    ensure!(
        (1..=i32::MAX.into()).contains(&experts),
        Value,
        "experts",
        format!("1 to 2^31 - 1, {need}"),
        experts
    );
    Ok(experts as usize)
}

/// C, if `mode` pads.
fn capacity_of(mode: usize, capacity: i64, tokens: usize) -> Result<Option<usize>> {
    if selector("mode", mode, 1)? == 0 {
        return Ok(None);
    }
    let fits = if tokens == 0 { capacity >= 0 } else { (1..=tokens as i64).contains(&capacity) };
    ensure!(fits, Value, "capacity", format!("1 to {tokens}"), capacity);
    Ok(Some(capacity as usize))
}

fn init_routing<'a>(args: &InitRouting<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &InitRouting { x, ids, scale, offset, active, rows, slots, scales, .. } = args;
    check_choices(&x, &ids)?;
    let capacity = capacity_of(args.mode, args.capacity, x.rows())?;
    let count_kind = selector("count_kind", args.count_kind, 2)?;
    // Each mode needs only its own kind of counts.
    let counts = args.counts.filter(|_| count_kind > 0);
    let before = args.before.filter(|_| args.counts_before);
    if count_kind > 0 && capacity.is_none() {
        present("counts", counts, "with expertTokensCountOrCumsumFlagOptional")?;
    }
    if args.counts_before && capacity.is_some() {
        present("before", before, "with expertTokensBeforeCapacityFlagOptional")?;
    }
    let table = [args.experts.max(1) as usize, x.width()];
    let rounding = args.quant_mode.map(|mode| Rounding::new(mode, scale, offset, table)).transpose()?;
    let expand = |sort| Expansion { x, sort, active, rounding, token_scales: None, rows, slots, scales };

    if capacity.is_none() && counts.or(before).is_none() && !rounding.is_some_and(Rounding::depends_on_expert)
    {
        return expand(Sort::unbounded(ids, 0, steps)?).lower(steps);
    }
    let experts = expert_count(args.experts, "to count, pad or scale for each expert")?;
    check_indices("ids", ids, experts, steps)?;
    let (sort, ends) = Sort::within(ids, 0..experts, steps)?;
    expand(Sort { capacity, ..sort }).lower(steps)?;
    for (name, out, cumulative) in [("counts", counts, count_kind == 1), ("before", before, false)] {
        let Some(out) = out else { continue };
        expect::shape(name, &out, &[experts])?;
        write_counts(ends, cumulative, out, steps)?;
    }
    Ok(())
}

fn init_routing_v3<'a>(args: &InitRoutingV3<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &InitRoutingV3 { x, ids, scale, offset, active, quant_mode, rows, index, scales, .. } = args;
    check_choices(&x, &ids)?;
    expect::shape("index", &index, &[ids.len()])?;
    let experts = active_experts(args)?;
    let capacity = capacity_of(args.mode, args.capacity, x.rows())?;
    let lists_slots = selector("index_kind", args.index_kind, 1)? == 1;
    if capacity.is_some() {
        let all = 0..expert_count(args.experts, "with dropPadMode 1")?;
        ensure!(
            experts == all,
            Value,
            "range",
            "all the experts, with dropPadMode 1",
            format!("{experts:?}")
        );
        ensure!(!lists_slots, Value, "index_kind", "0, with dropPadMode 1", 1);
    }
    let table = [experts.len(), x.width()];
    let rounding = (quant_mode != -1).then(|| Rounding::new(quant_mode, scale, offset, table)).transpose()?;
    let token_scales = token_scales("scale", scale.filter(|_| rounding.is_none()), x.rows())?;

    let (sort, ends) = Sort::within(ids, experts.clone(), steps)?;
    let slots = if lists_slots { steps.scratch(I32, index.shape())? } else { index };
    Expansion { x, sort: Sort { capacity, ..sort }, active, rounding, token_scales, rows, slots, scales }
        .lower(steps)?;
    if lists_slots {
        list_slots(slots, index, steps)?;
    }

    let count_kind = selector("count_kind", args.count_kind, 2)?;
    if !args.returns_counts {
        return Ok(());
    }
    let shape: &[usize] =
        if count_kind == 2 { &[expert_count(args.experts, "for pairs")?, 2] } else { ends.shape() };
    let counts = needed("counts", args.counts, (ends.dtype(), shape), "with expertTokensNumFlag", steps)?;
    match count_kind {
        2 => write_pairs(ends, experts.start, counts, steps),
        _ => write_counts(ends, count_kind == 0, counts, steps),
    }
}

fn active_experts(args: &InitRoutingV3) -> Result<Range<usize>> {
    let Some(range) = args.range.as_deref() else {
        return Ok(0..expert_count(args.experts, "without a range")?);
    };
    let most = if args.experts > 0 { args.experts.min(i32::MAX.into()) } else { i32::MAX.into() };
    let fits = matches!(*range, [first, end] if 0 <= first && first <= end && end <= most);
    ensure!(
        fits,
        Value,
        "range",
        format!("two numbers, with 0 <= first <= end <= {most}"),
        format!("{range:?}")
    );
    Ok(range[0] as usize..range[1] as usize)
}

/// Inverts each slot's row. The slots that have none follow in their own order, so the list is a permutation.
fn list_slots(slots: Operand, list: Operand, steps: &mut Steps) -> Result<()> {
    steps.serial("list the slots", [list], |[list]| {
        let list = list.row::<i32>(0);
        let mut next_dropped = elements(&slots).filter(|&row| row >= 0).count();
        for (slot, row) in elements(&slots).enumerate() {
            list.set(usize::try_from(row).unwrap_or(next_dropped), slot as i32);
            next_dropped += usize::from(row < 0);
        }
        Ok(())
    })
}

/// Writes the number and the count of each expert that has slots, and then zeros.
fn write_pairs(ends: Operand, first_expert: usize, pairs: Operand, steps: &mut Steps) -> Result<()> {
    steps.serial("write the counts", [pairs], |[pairs]| {
        let ends = ends.view().indices(0);
        let counts = (0..ends.iter().len()).map(|expert| [first_expert + expert, ends.run(expert).len()]);
        let mut busy = counts.filter(|&[_, count]| count > 0);
        for row in 0..pairs.rows() {
            let pair = busy.next().unwrap_or_default().map(|number| number as i64);
            pairs.row(row).copy_from(pair[..].into());
        }
        Ok(())
    })
}
