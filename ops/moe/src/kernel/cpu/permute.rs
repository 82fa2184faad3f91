use opwright_core::{Arena, Context, Result, View, ViewMut, with_element};

use super::sort::Sorted;
use crate::Permute;
use crate::tiling::permute::PermuteTiling;

/// The rows may be of any dtype. Slots that sort past the end of the output are numbered, and not copied.
pub fn run(
    args: &Permute<View>,
    outputs: &mut [ViewMut],
    tiling: &PermuteTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [rows, slots, ends] = outputs else { unreachable!("the definition has three outputs") };
    let sorted = Sorted::new(&args.ids, &tiling.sort, &mut workspace)?;
    sorted.write(slots, ends);

    let k = args.ids.width();
    context.for_each(tiling.split, |items| {
        with_element!(args.x.dtype(), T => for item in items {
            if let Some(&row) = sorted.row_of_slot.get(item).filter(|&&row| (row as usize) < rows.rows()) {
                // SAFETY: the sort has given this row to this slot alone.
                unsafe { rows.claim_row::<T>(row as usize) }.copy_from(args.x.row(item / k));
            }
            if tiling.clears && item < rows.rows() && !sorted.is_taken(item) {
                // SAFETY: no slot has this row, and no other item has its number.
                unsafe { rows.claim_row::<T>(item) }.clear();
            }
        })
    });
    Ok(())
}
