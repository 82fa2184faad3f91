//! Each row gathers from the slots that name it, so nothing is added by two threads.

use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, Vector, dispatch};

use super::sort::Sorted;
use super::unpermute::{add_rows, weight};
use crate::UnpermuteBackward;
use crate::tiling::unpermute_backward::UnpermuteBackwardTiling;

/// The forward rows may have no columns, if the gradient of the weights is not needed.
pub fn run(
    args: &UnpermuteBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &UnpermuteBackwardTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    run_listed(args, None, outputs, tiling, context, workspace)
}

/// As [`run`]. `tokens` lists the token of each row of the slots, so that tokens may have any number of them.
pub fn run_listed(
    args: &UnpermuteBackward<View>,
    tokens: Option<View>,
    outputs: &mut [ViewMut],
    tiling: &UnpermuteBackwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [grad_rows, grad_weights] = outputs else { unreachable!("the definition has two outputs") };
    let sorted = Sorted::new(&args.slots, &tiling.sort, &mut workspace)?;
    let (order, k) = (workspace.take(tiling.order), args.slots.width());
    for (slot, &place) in sorted.row_of_slot.iter().enumerate() {
        match usize::try_from(place) {
            Ok(place) => order[place] = slot as u32,
            Err(_) => grad_weights.row(slot / k).set(slot % k, 0.0f32),
        }
    }

    context.for_rows(tiling.split, [grad_rows], |rows, [out]| {
        let (tokens, has_rows) = (tokens.map(|tokens| tokens.row::<i32>(0)), args.rows.width() > 0);
        with_float!(args.rows.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
            let grad_row = |token: usize| args.grad.row(tokens.map_or(token, |tokens| tokens.get(token) as usize));
            let slots = order[sorted.rows_of(row)].iter().map(|&slot| ((slot / k as u32) as usize, (slot % k as u32) as usize));
            for (token, choice) in slots.clone() {
                let product = if has_rows { dot::<_, T>(simd, grad_row(token), args.rows.row(row)) } else { 0.0 };
                // SAFETY: only this slot's element is written, and the slot names this row alone.
                unsafe { grad_weights.claim_row(token) }.set(choice, product);
            }
            if tiling.assigns && slots.len() == 0 {
                continue;
            }
            let earlier = if tiling.assigns { slots.len() - 1 } else { 0 };
            let terms = slots.skip(earlier).map(|(token, choice)| (grad_row(token), weight::<T>(&args.weights, token, choice)));
            add_rows::<_, T>(simd, terms, out.row(row));
        }))
    });
    Ok(())
}

#[inline(always)]
fn dot<S: Simd, T: Float>(simd: S, a: Span<T>, b: Span<T>) -> f32 {
    let mut sum = simd.zero();
    for at in (0..b.len()).step_by(LANES) {
        sum = a.load(simd, at).mul_add(b.load(simd, at), sum);
    }
    sum.reduce_sum()
}
