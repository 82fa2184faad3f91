use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_gemm::{Combine, Operands, UpOperands, UpWeights, Weight};
use opwright_simd::Float;

use super::sort::{Sorted, for_each_index};
use crate::FusedMoe;
use crate::tiling::fused_moe::FusedMoeTiling;

/// A block of `x` has been read before that of the output is written, so the two may be the same memory.
pub(crate) fn run(
    args: &FusedMoe<View>,
    outputs: &mut [ViewMut],
    tiling: &FusedMoeTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let weights = (UpWeights::gated(args.gate_up, args.up, Weight::new)?, Weight::new("down", args.down)?);
    if !tiling.blocks.are_several() {
        return run_block(args, weights, &mut outputs[0], tiling, context, workspace);
    }
    // A bad id in the last block must leave the first unwritten.
    let bins = &tiling.sort.bins;
    for_each_index(&args.ids, bins.argument, bins.count, bins.noun, |_, _| ())?;
    for tokens in tiling.blocks.iter() {
        let block = FusedMoe {
            x: args.x.slice(0, tokens.clone())?,
            ids: args.ids.slice(0, tokens.clone())?,
            weights: args.weights.slice(0, tokens.clone())?,
            ..*args
        };
        let mut out = outputs[0].reborrow().slice(0, tokens)?;
        run_block(&block, weights, &mut out, tiling, context, workspace.reborrow())?;
    }
    Ok(())
}

fn run_block(
    args: &FusedMoe<View>,
    (up, down): (UpWeights<Weight>, Weight),
    out: &mut ViewMut,
    tiling: &FusedMoeTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let mut workspace = workspace.reborrow();
    let sorted = Sorted::new(&args.ids, &tiling.sort, &mut workspace)?;
    let targets = &mut workspace.take(tiling.tokens)[..sorted.rows()];
    let scales = workspace.take(tiling.scales);
    for (token, rows) in sorted.row_of_slot.chunks_exact(args.ids.width().max(1)).enumerate() {
        with_float!(args.weights.dtype(), T => for (&row, weight) in rows.iter().zip(args.weights.row::<T>(token).iter()) {
            if let Ok(row) = usize::try_from(row) {
                (targets[row], scales[row]) = (token as u32, weight.widen());
            }
        });
    }

    let first = UpOperands {
        x: args.x,
        block: 0..args.x.rows(),
        picks: Some(targets),
        weights: up,
        ends: Some(sorted.ends),
        bias: None,
        activation: args.activation,
        gate_last: false,
    };
    let hidden = tiling.up.run(context, &first, &mut workspace)?;
    let operands = Operands::new(hidden, down).ends(sorted.ends);
    tiling.down.run_combined(context, &operands, Combine { targets, scales }, out, &mut workspace);
    Ok(())
}
