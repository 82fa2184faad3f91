//! The launches of this folder's kernels, and of the engine's products between them.

pub(crate) mod params;

use opwright_core::gpu::Rows;
use opwright_core::npu::{Launch, Launcher};
use opwright_core::{Result, View, ViewMut};
use opwright_gemm::ascend::Operands;

use self::params::{ClearParams, CombineParams, RouteParams, ScatterParams, SortParams};
use crate::tiling::ascend::{FusedMoeTiling, SpreadTiling};
use crate::{FusedMoe, Permute, Route, Scoring, Unpermute};

pub(crate) fn route(
    args: &Route<View>,
    outputs: &mut [ViewMut],
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    let [k, groups, keep_groups] = [args.k, args.groups, args.keep_groups].map(|count| count as u32);
    let [weights, ids] = [&outputs[0], &outputs[1]].map(Rows::from);
    let (logits, bias, sigmoid) =
        ((&args.logits).into(), (&args.bias).into(), args.scoring == Scoring::Sigmoid);
    let (scale, renormalize) = (args.scale as f32, args.renormalize);
    let params =
        RouteParams { logits, bias, weights, ids, k, groups, keep_groups, scale, sigmoid, renormalize };
    // SAFETY: `host` has checked that a token has k candidates, and both outputs have k columns.
    unsafe { launcher.launch(launch, &params) }
}

/// Sorts the slots, and copies each token's row to its own.
fn spread(
    [x, ids]: [View; 2],
    [rows, slots, ends]: [&ViewMut; 3],
    tiling: &SpreadTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (bins, k) = (&tiling.bins, ids.width() as u32);
    let sort = SortParams {
        ids: (&ids).into(),
        slots: slots.into(),
        ends: ends.into(),
        filled: (&launcher.tensor(&tiling.filled)).into(),
        bad_id: launcher.report(&["ids", "an expert, or -1"]),
        tokens: if ids.is_empty() { 0 } else { ids.rows() as u32 },
        k,
        experts: bins.count as u32,
        first_expert: bins.kept.start as u32,
        local_experts: bins.kept.len() as u32,
        capacity: i32::try_from(bins.capacity).unwrap_or(i32::MAX),
        pad: bins.pad,
    };
    // SAFETY: whatever the ids are, each slot is negative or a row that no other has, and `rows` has all of those.
    unsafe {
        launcher.launch(&tiling.sort, &sort)?;
        launcher.launch(
            &tiling.scatter,
            &ScatterParams { x: (&x).into(), slots: sort.slots, out: rows.into(), k },
        )
    }
}

pub(crate) fn permute(
    args: &Permute<View>,
    outputs: &mut [ViewMut],
    (tiling, clear): &(SpreadTiling, Launch),
    launcher: &Launcher,
) -> Result<()> {
    spread([args.x, args.ids], [&outputs[0], &outputs[1], &outputs[2]], tiling, launcher)?;
    let params = ClearParams {
        out: (&outputs[0]).into(),
        filled: (&launcher.tensor(&tiling.filled)).into(),
        local_experts: tiling.bins.kept.len() as u32,
        padded: if args.pad { tiling.bins.capacity as u32 } else { 0 },
    };
    // SAFETY: the tiles are those of the output, and with padding each of its rows has an expert.
    unsafe { launcher.launch(clear, &params) }
}

pub(crate) fn unpermute(
    args: &Unpermute<View>,
    outputs: &mut [ViewMut],
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    let inputs = [Some(args.rows), Some(args.slots), args.weights];
    combine(inputs, args.rows.rows(), &outputs[0], launch, launcher)
}

/// The inputs are those of `unpermute`. There are `bound` rows, which are all zero if they are absent.
fn combine(
    inputs: [Option<View>; 3],
    bound: usize,
    out: &ViewMut,
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    let ([rows, slots, weights], k) =
        (inputs.each_ref().map(Rows::from), inputs[1].map_or(0, |slots| slots.width()));
    let bad_slot = launcher.report(&["slots", "a row, or -1"]);
    let params =
        CombineParams { rows, slots, weights, out: out.into(), bad_slot, bound: bound as u64, k: k as u64 };
    // SAFETY: each token has k slots and weights, and the kernel checks each slot.
    unsafe { launcher.launch(launch, &params) }
}

pub(crate) fn fused_moe(
    args: &FusedMoe<View>,
    outputs: &mut [ViewMut],
    tiling: &FusedMoeTiling,
    launcher: &Launcher,
) -> Result<()> {
    let [rows, slots, ends, hidden] =
        tiling.temporaries.each_ref().map(|temporary| launcher.tensor(temporary));
    spread([args.x, args.ids], [&rows, &slots, &ends], &tiling.spread, launcher)?;
    let grouped = |x, weight| Operands { groups: Some(ends.view()), ..Operands::new(x, weight) };
    let up = Operands { activation: Some(args.activation), ..grouped(rows.view(), args.gate_up) };
    tiling.up.run(launcher, &up, &hidden)?;
    let sums = tiling.down.run(launcher, &grouped(hidden.view(), args.down))?;
    combine(
        [sums, Some(slots.view()), Some(args.weights)],
        slots.len(),
        &outputs[0],
        &tiling.combine,
        launcher,
    )
}
