use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_gemm::{Combine, Operands, Weight};
use opwright_simd::Float;

use super::sort::Sorted;
use crate::FusedMoe;
use crate::tiling::fused_moe::FusedMoeTiling;

/// `x` has been read in full before the output is written, so the two may be the same memory.
pub(crate) fn run(
    args: &FusedMoe<View>,
    outputs: &mut [ViewMut],
    tiling: &FusedMoeTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let mut workspace = workspace.reborrow();
    let (gate_up, down) = (Weight::new("gate_up", args.gate_up)?, Weight::new("down", args.down)?);
    let sorted = Sorted::new(&args.ids, &tiling.sort, &mut workspace)?;
    let (targets, scales) =
        (&mut workspace.take(tiling.tokens)[..sorted.rows()], workspace.take(tiling.scales));
    for (token, rows) in sorted.row_of_slot.chunks_exact(args.ids.width().max(1)).enumerate() {
        with_float!(args.weights.dtype(), T => for (&row, weight) in rows.iter().zip(args.weights.row::<T>(token).iter()) {
            if let Ok(row) = usize::try_from(row) {
                (targets[row], scales[row]) = (token as u32, weight.widen());
            }
        });
    }

    let input = tiling.input.prepare(context, args.x, &mut workspace)?.gather(targets);
    let hidden =
        tiling.hidden.fill(context, down.shape().inner, &mut workspace, |mut hidden, workspace| {
            let operands = Operands::new(input, gate_up).ends(sorted.ends).activation(Some(args.activation));
            tiling.gate_up.run(context, &operands, &mut hidden, workspace);
        })?;
    let operands = Operands::new(hidden, down).ends(sorted.ends);
    tiling.down.run_combined(
        context,
        &operands,
        Combine { targets, scales },
        &mut outputs[0],
        &mut workspace,
    );
    Ok(())
}
