//! Calls into the matrix engine.

use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_gemm::{Codes, Operands, Weight};

use crate::tiling::{BackwardTiling, CopyTiling, LinearTiling};
use crate::{GroupedLinear, GroupedLinearBackward, Linear, LinearBackward, Pack, Unpack};

pub(crate) fn pack(
    args: &Pack<View>,
    outputs: &mut [ViewMut],
    tiling: &CopyTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let (out, split) = (&mut outputs[0], tiling.split);
    match (args.coding()?, args.scales) {
        (Some(coding), Some(scales)) => {
            Codes { codes: args.weight, scales, offsets: args.offsets }.pack(coding, context, split, out)
        }
        (coding, _) => Weight::new("weight", args.weight)?.pack(coding, context, split, out),
    }
}

pub(crate) fn unpack(
    args: &Unpack<View>,
    outputs: &mut [ViewMut],
    tiling: &CopyTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    Weight::new("packed", args.packed)?.unpack(context, tiling.split, &mut outputs[0])
}

pub(crate) fn linear(
    args: &Linear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let (weight, mut workspace) = (Weight::new("weight", args.weight)?, workspace.reborrow());
    let input = tiling.input.prepare(context, args.x, &mut workspace)?;
    let operands = Operands::new(input, weight).bias(args.bias).activation(args.activation);
    tiling.product.run(context, &operands, &mut outputs[0], &mut workspace);
    Ok(())
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let (weight, mut workspace, out) =
        (Weight::new("weight", args.weight)?, workspace.reborrow(), &mut outputs[0]);
    let (ends, rows) = (workspace.take(tiling.ends), args.x.rows());
    let covered = args.ends.indices(0).check_ends("ends", rows)?;
    ends.iter_mut().zip(args.ends.indices(0).iter()).for_each(|(end, given)| *end = given as usize);

    let input = tiling.input.prepare(context, args.x, &mut workspace)?;
    tiling.product.run(
        context,
        &Operands::new(input, weight).ends(ends).bias(args.bias),
        out,
        &mut workspace,
    );
    with_float!(out.dtype(), T => (covered..rows).for_each(|row| out.row::<T>(row).clear()));
    Ok(())
}

pub(crate) fn linear_backward(
    args: &LinearBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &BackwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    linear(
        &Linear::new(args.grad, args.weight.transpose(0, 1)?),
        outputs,
        &tiling.of_input,
        context,
        workspace.reborrow(),
    )?;
    let [_, grad_weight, grad_bias @ ..] = outputs else {
        unreachable!("the definition has two outputs or more")
    };
    let rows_of = |_| 0..args.x.rows();
    tiling.of_weight.run(
        context,
        [&args.grad, &args.x],
        &rows_of,
        (grad_weight, grad_bias.first_mut()),
        &mut workspace,
    );
    Ok(())
}

pub(crate) fn grouped_linear_backward(
    args: &GroupedLinearBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &BackwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let forward = GroupedLinear::new(args.grad, args.weight.transpose(1, 2)?, args.ends);
    grouped_linear(&forward, outputs, &tiling.of_input, context, workspace.reborrow())?;
    let [_, grad_weight, grad_bias @ ..] = outputs else {
        unreachable!("the definition has two outputs or more")
    };
    let rows_of = |group| args.ends.indices(0).run(group);
    tiling.of_weight.run(
        context,
        [&args.grad, &args.x],
        &rows_of,
        (grad_weight, grad_bias.first_mut()),
        &mut workspace,
    );
    Ok(())
}
