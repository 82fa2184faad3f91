//! Sharing out the backward pass.

use opwright_core::{Arena, Context, Result, Split, View, ViewMut, with_float};
use opwright_gemm::tile::Kernel;
use opwright_simd::{LANES, Simd, Vector, dispatch};

use super::gradients::{Gradients, Shared, Wanted};
use super::problem::{KvHead, Problem};
use crate::host::spec::{LowerBackward, Upstream};
use crate::tiling::backward::{BackwardTiling, fuses};
use crate::tiling::scratch::{PREFILL_KEYS, TILE_WIDTH};

pub(crate) fn backward<'a>(
    args: &impl LowerBackward<View<'a>>,
    outputs: &mut [ViewMut],
    tiling: &BackwardTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    backward_with_scores(args, outputs, None, tiling, context, workspace)
}

/// See [`Shared::grad_scores`].
pub(crate) fn backward_with_scores<'a>(
    args: &impl LowerBackward<View<'a>>,
    outputs: &mut [ViewMut],
    grad_scores: Option<&ViewMut>,
    tiling: &BackwardTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let spec = args.spec();
    let problem = Problem::new(&spec, &tiling.extents, context.token())?;
    run(&problem, &args.upstream(), outputs, grad_scores, tiling, context, workspace)
}

fn run(
    problem: &Problem,
    upstream: &Upstream<View>,
    outputs: &mut [ViewMut],
    grad_scores: Option<&ViewMut>,
    tiling: &BackwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let (shifts, task_ends) = (workspace.take(tiling.shifts), workspace.take(tiling.task_ends));
    let (query_sums, kv_heads) = (workspace.take(tiling.query_sums), tiling.extents.kv_heads);
    find_shifts(upstream, shifts, tiling.rows, context)?;
    clear_spare_rows(problem, outputs);
    if let Some(grad_sinks) = outputs.get_mut(3) {
        differentiate_sinks(problem, &upstream.lse, shifts, grad_sinks);
    }

    let geometries = || (0..tiling.extents.sequences).map(|index| problem.geometry(index));
    let costs = || geometries().map(|geometry| geometry.query_rows() as f64 * geometry.keys as f64);
    let (fused, mut tasks) =
        (fuses(tiling.workers, costs().sum::<f64>() * kv_heads as f64, costs().fold(0.0, f64::max)), 0);
    for (end, geometry) in task_ends.iter_mut().zip(geometries()) {
        tasks += kv_heads * BackwardTiling::tasks(&geometry, fused);
        *end = tasks;
    }

    // A row for each tile's width of features, so that a tile's query rows are one slice of it.
    let widths = tiling.extents.size.div_ceil(TILE_WIDTH);
    let query_sums = ViewMut::new(query_sums, &[widths, shifts.len() * TILE_WIDTH])?;
    let (shared, task_ends) =
        (Shared { problem, upstream, shifts, query_sums, outputs, grad_scores }, &*task_ends);
    context.for_each_with(
        Split::each(tasks, tiling.workers),
        &mut workspace.take_slots(tiling.slots),
        |task, mut slot| {
            let index = task_ends.partition_point(|&end| end <= task.start);
            let (task, sequence) = (
                task.start - index.checked_sub(1).map_or(0, |before| task_ends[before]),
                &problem.sequence(index),
            );
            let (keys, query_rows) = (0..sequence.geometry.keys, 0..sequence.geometry.query_rows());
            let (kv, part) = (KvHead { sequence, head: task % kv_heads }, task / kv_heads);
            let (keys, query_rows, wanted) = match part.checked_sub(keys.end.div_ceil(PREFILL_KEYS)) {
                _ if fused => (keys, query_rows, Wanted::All),
                None => {
                    let block = part * PREFILL_KEYS..keys.end.min((part + 1) * PREFILL_KEYS);
                    (block, query_rows, Wanted::KeysAndValues)
                }
                Some(back) => {
                    // Later query rows see more keys, so they go first.
                    let first = (query_rows.end.div_ceil(TILE_WIDTH) - 1 - back) * TILE_WIDTH;
                    (keys, first..query_rows.end.min(first + TILE_WIDTH), Wanted::Queries)
                }
            };
            Kernel::with(problem.token, &tiling.scratch.format, |kernel| {
                let mut gradients = Gradients::new(&shared, kv, kernel, &tiling.scratch, &mut slot);
                // SAFETY: the keys' gradients of a block go to one task, and so do the queries' of a tile's rows.
                unsafe { gradients.run(keys, query_rows, wanted) }
            });
        },
    );
    Ok(())
}

/// Rows that lie past the last sequence have no gradient.
pub(super) fn clear_spare_rows(problem: &Problem, outputs: &mut [ViewMut]) {
    for (output, spare) in outputs.iter_mut().zip([0, 1, 1].map(|which| problem.spare_rows[which].clone())) {
        with_float!(output.dtype(), T => spare.for_each(|row| output.row::<T>(row).clear()));
    }
}

/// For each query, `grad_lse - grad . out`: the part of a score's gradient that all its keys share.
pub(super) fn find_shifts(
    Upstream { grad, out, grad_lse, .. }: &Upstream<View>,
    shifts: &mut [f32],
    split: Split,
    context: &Context,
) -> Result<()> {
    context.for_rows(split, [&mut ViewMut::new(shifts, &[split.items, 1])?], |rows, [shifts]| {
        with_float!(out.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
            let (grad, out, mut sum) = (grad.row::<T>(row), out.row::<T>(row), simd.zero());
            for at in (0..out.len()).step_by(LANES) {
                sum = grad.load(simd, at).mul_add(out.load(simd, at), sum);
            }
            shifts.row(row).set(0, grad_lse.as_ref().map_or(0.0, |grad| of_query(grad, row)) - sum.reduce_sum());
        }))
    });
    Ok(())
}

/// The element of the log-sum-exp, or of a tensor like it, for a row of `q`.
pub(super) fn of_query(tensor: &View, row: usize) -> f32 {
    tensor.get(row / tensor.width(), row % tensor.width())
}

/// One thread does it: it is a few operations for each query.
fn differentiate_sinks(problem: &Problem, lse: &View, shifts: &[f32], out: &mut ViewMut) {
    let (out, extents) = (out.row::<f32>(0), problem.extents);
    let rows_per_head = if extents.uniform { extents.longest.queries } else { 1 };
    out.clear();
    for (row, shift) in shifts[..shifts.len() - problem.spare_rows[0].len()].iter().enumerate() {
        let head = row / rows_per_head % out.len();
        if problem.sink(head) > f32::NEG_INFINITY {
            out.set(head, out.get(head) + (problem.sink(head) - of_query(lse, row)).exp() * shift);
        }
    }
}
