use opwright_core::{Arena, Context, DType, Layout, Result, View, ViewMut, with_float};
use opwright_gemm::{Addend, Clamp, Combine, Operands, UpOperands, UpWeights, Weight};
use opwright_simd::Float;

use super::sort::{Sorted, for_each_index};
use crate::FusedMoe;
use crate::host::fused_moe::Projections;
use crate::tiling::fused_moe::{FusedMoeTiling, SharedTiling};

/// A block of `x` has been read before that of the output is written, so the two may be the same memory.
pub(crate) fn run(
    args: &FusedMoe<View>,
    outputs: &mut [ViewMut],
    tiling: &FusedMoeTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let weights = (args.routed(Weight::new)?, args.shared(Weight::new)?);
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
            shared_weights: args
                .shared_weights
                .map(|weights| weights.slice(0, tokens.clone()))
                .transpose()?,
            ..*args
        };
        let mut out = outputs[0].reborrow().slice(0, tokens)?;
        run_block(&block, weights, &mut out, tiling, context, workspace.reborrow())?;
    }
    Ok(())
}

fn run_block(
    args: &FusedMoe<View>,
    (routed, shared): (Projections<Weight>, Option<Projections<Weight>>),
    out: &mut ViewMut,
    tiling: &FusedMoeTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let mut workspace = workspace.reborrow();
    let mut addend = None;
    if let Some((shared, tiling)) = shared.zip(tiling.shared.as_ref()) {
        let rows = run_shared(args, shared, tiling, context, &mut workspace)?;
        addend = Some(Addend { rows, scales: args.shared_weights });
    }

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
        picks: Some(targets),
        ends: Some(sorted.ends),
        bias: args.gate_up_bias,
        ..up_operands(args, routed.up)
    };
    let hidden = tiling.up.run(context, &first, &mut workspace)?;
    let operands = Operands::new(hidden, routed.down).ends(sorted.ends).bias(args.down_bias);
    tiling.down.run_combined(context, &operands, Combine { targets, scales, addend }, out, &mut workspace);
    Ok(())
}

/// Returns the shared expert's result for each token, in `f32`.
fn run_shared<'a>(
    args: &FusedMoe<View>,
    Projections { up, down }: Projections<Weight>,
    tiling: &SharedTiling,
    context: &Context,
    workspace: &mut Arena<'a>,
) -> Result<View<'a>> {
    let layout = Layout::new(DType::F32, args.x.shape())?;
    let mut results = ViewMut::from_bytes(workspace.take(tiling.results), layout)?;
    let mut workspace = workspace.reborrow();
    let hidden = tiling.up.run(context, &up_operands(args, up), &mut workspace)?;
    tiling.down.run(context, &Operands::new(hidden, down), &mut results, &mut workspace);
    Ok(results.into())
}

/// Every token through one expert, with no bias.
fn up_operands<'a>(args: &FusedMoe<View<'a>>, weights: UpWeights<Weight<'a>>) -> UpOperands<'a> {
    UpOperands {
        x: args.x,
        block: 0..args.x.rows(),
        picks: None,
        weights,
        ends: None,
        bias: None,
        activation: args.activation,
        clamp: Clamp::new(args.limit, args.up_offset, args.alpha),
        gate_last: false,
    }
}
