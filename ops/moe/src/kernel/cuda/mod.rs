//! The launches of this folder's kernels, and of the engine's products between them.

pub(crate) mod params;

use opwright_core::gpu::{Grid, Launcher, OneLaunch, Report, Rows, whole_vectors};
use opwright_core::{DType, Layout, Result, View, ViewMut, kernel};
use opwright_gemm::cuda::{NetworkOperands, Operands, Routing};

use self::params::{CombineParams, GatherParams, RouteParams, SortParams};
use crate::tiling::cuda::{FusedMoeTiling, PermuteTiling, SortTiling};
use crate::{FusedMoe, Permute, Route, Scoring, Unpermute};

static BAD_ID: [&str; 2] = ["ids", "an expert, or -1"];

pub(crate) fn route(
    args: &Route<View>,
    outputs: &mut [ViewMut],
    tiling: &OneLaunch,
    launcher: &Launcher,
) -> Result<()> {
    let params = RouteParams {
        logits: (&args.logits).into(),
        bias: (&args.bias).into(),
        weights: (&outputs[0]).into(),
        ids: (&outputs[1]).into(),
        tokens: args.logits.rows() as u64,
        experts: args.logits.width() as i32,
        k: args.k as i32,
        groups: args.groups as i32,
        keep_groups: args.keep_groups as i32,
        scale: args.scale as f32,
        sigmoid: args.scoring == Scoring::Sigmoid,
        renormalize: args.renormalize,
    };
    // SAFETY: `host` has checked that a token has k candidates, and the grid has room for its keys.
    unsafe { launcher.launch(kernel!(route), args.logits.dtype(), tiling.grid, &params) }
}

fn sort(
    ids: &View,
    row_of_slot: Rows,
    ends: &ViewMut,
    tiling: &SortTiling,
    launcher: &Launcher,
) -> Result<()> {
    let bins = &tiling.bins;
    for only_counts in [true, false].into_iter().skip(usize::from(tiling.counts.is_none())) {
        let params = SortParams {
            ids: ids.into(),
            row_of_slot,
            ends: ends.into(),
            bad_id: launcher.report(&BAD_ID),
            slot_of_row: launcher.address(tiling.slot_of_row),
            counts: tiling.counts.map_or(0, |counts| launcher.address(counts)),
            slots: ids.len() as u32,
            k: ids.width() as u32,
            experts: bins.count as u32,
            first_expert: bins.kept.start as u32,
            local_experts: bins.kept.len() as u32,
            capacity: bins.capacity.min(i32::MAX as usize) as u32,
            pad: bins.pad,
            only_counts,
        };
        // SAFETY: whatever the ids are, each slot takes at most one row, and there is an end for each local expert.
        unsafe { launcher.launch(kernel!(sort), DType::I32, tiling.grid, &params) }?;
    }
    Ok(())
}

pub(crate) fn permute(
    args: &Permute<View>,
    outputs: &mut [ViewMut],
    tiling: &PermuteTiling,
    launcher: &Launcher,
) -> Result<()> {
    let [rows, slots, ends] = &*outputs else { unreachable!("the definition has three outputs") };
    sort(&args.ids, slots.into(), ends, &tiling.sort, launcher)?;
    let params = GatherParams {
        x: (&args.x).into(),
        ends: ends.into(),
        out: rows.into(),
        slot_of_row: launcher.address(tiling.sort.slot_of_row),
        rows: rows.rows() as u64,
        width: rows.width() as i64,
        k: args.ids.width() as u32,
        local_experts: ends.len() as u32,
    };
    let whole = whole_vectors(rows.dtype(), rows.width(), &[params.x, params.out]);
    // SAFETY: the sort has given each row before the last end a slot of these tokens, or -1.
    unsafe { launcher.launch(kernel!(gather), rows.dtype(), tiling.gather.variant(whole.into()), &params) }
}

pub(crate) fn unpermute(
    args: &Unpermute<View>,
    outputs: &mut [ViewMut],
    tiling: &OneLaunch,
    launcher: &Launcher,
) -> Result<()> {
    combine(
        args,
        (args.rows.rows(), launcher.report(&["slots", "a row, or -1"])),
        &outputs[0],
        tiling.grid,
        launcher,
    )
}

/// Entries of `slots` must be below `bound`.
fn combine(
    args: &Unpermute<View>,
    (bound, bad_slot): (usize, Report),
    out: &ViewMut,
    grid: Grid,
    launcher: &Launcher,
) -> Result<()> {
    let params = CombineParams {
        rows: (&args.rows).into(),
        slots: (&args.slots).into(),
        weights: (&args.weights).into(),
        out: out.into(),
        bad_slot,
        bound: bound as u64,
        tokens: out.rows() as u64,
        k: args.slots.width() as i64,
        width: out.width() as i64,
    };
    let whole = whole_vectors(out.dtype(), out.width(), &[params.rows, params.out]);
    // SAFETY: the kernel checks each entry, and both callers have a row for any that passes.
    unsafe {
        launcher.launch(
            kernel!(combine),
            out.dtype(),
            grid.variant(grid.variant + usize::from(whole)),
            &params,
        )
    }
}

pub(crate) fn fused_moe(
    args: &FusedMoe<View>,
    outputs: &mut [ViewMut],
    tiling: &FusedMoeTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (experts, mut groups, mut routing) = (args.down.shape()[0], args.ids, Routing::default());
    if let Some((sorting, ends)) = &tiling.sort {
        let ends = launcher.tensor(*ends, Layout::new(DType::I32, &[experts])?);
        sort(&args.ids, Rows::default(), &ends, sorting, launcher)?;
        (groups, routing.slots) = (ends.into(), launcher.address(sorting.slot_of_row));
    }
    let results = launcher.tensor(tiling.results.0, tiling.results.1);
    let first = Operands {
        up: args.up,
        bias: args.gate_up_bias,
        activation: Some(args.activation),
        groups: Some(groups),
        ..Operands::new(args.x, args.gate_up)
    };
    let operands = NetworkOperands { first, down: args.down, down_bias: args.down_bias };
    let routing = Routing { gathers: Some(args.ids.width()), scatters: true, ..routing };
    // SAFETY: rows are the slots themselves, or the sort has given each row within the ends a slot of its own.
    unsafe { tiling.experts.run_routed(launcher, &operands, routing, &results) }?;
    let slots = Unpermute::new(results.view(), args.ids).weights(args.weights);
    combine(&slots, (experts, launcher.report(&BAD_ID)), &outputs[0], tiling.combine.variant(2), launcher)
}
