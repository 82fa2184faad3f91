//! A token is rounded into the first of its rows, and the others copy that from the first-level cache.

use add::variants::Quantiser;
use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_simd::Span;

use super::sort::Sorted;
use crate::QuantizedPermute;
use crate::tiling::quantized_permute::QuantizedPermuteTiling;

/// Slots that sort past the end of the codes are numbered, and not rounded.
pub fn run(
    args: &QuantizedPermute<View>,
    outputs: &mut [ViewMut],
    tiling: &QuantizedPermuteTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [codes, scales, slots, ends] = outputs else { unreachable!("the definition has four outputs") };
    let sorted = Sorted::new(&args.ids, &tiling.sort, &mut workspace)?;
    sorted.write(slots, ends);

    let k = args.ids.width();
    let experts_agree = [args.smooth, args.offset].iter().flatten().all(|table| table.rows() == 1);
    context.for_each(tiling.round, |tokens| {
        with_float!(args.x.dtype(), T => for token in tokens {
            let rows = sorted.row_of_slot[token * k..][..k].iter().map(|&row| row as usize);
            let mut rounded = None;
            for (choice, row) in rows.enumerate().filter(|&(_, row)| row < codes.rows()) {
                // SAFETY: the sort has given this row to this slot alone.
                let to = unsafe { codes.claim_row::<i8>(row) };
                let scale = if let Some((from, scale)) = rounded {
                    to.copy_from(from);
                    scale
                } else {
                    let expert = args.ids.indices(token).get(choice) as usize - args.first_expert;
                    quantiser(args, expert).round(context.token(), args.x.row::<T>(token), to)
                };
                rounded = experts_agree.then_some((*to, scale));
                // SAFETY: only this row's element is written.
                unsafe { scales.claim_row(0) }.set(row, scale);
            }
        })
    });

    if let Some(split) = tiling.clear.filter(|_| tiling.sort.bins.pad || sorted.rows() < codes.rows()) {
        context.for_rows(split, [codes], |rows, [codes]| {
            for row in rows.filter(|&row| !sorted.is_taken(row)) {
                codes.row::<i8>(row).clear();
                // SAFETY: only this row's element is written, and the row belongs to this task.
                unsafe { scales.claim_row(0) }.set(row, 0.0f32);
            }
        });
    }
    Ok(())
}

fn quantiser<'a>(args: &QuantizedPermute<View<'a>>, expert: usize) -> Quantiser<'a> {
    let own_row =
        |table: View<'a>| -> Span<'a, f32> { table.row(if table.rows() == 1 { 0 } else { expert }) };
    Quantiser::new(args.smooth.map(own_row), args.scale, args.offset.map(own_row))
}
