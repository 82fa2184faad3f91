//! Calls into the matrix engine.

use opwright_core::{Arena, Context, Result, View, ViewMut, ensure, with_float};
use opwright_gemm::{Operands, Weight};

use crate::tiling::{CopyTiling, LinearTiling};
use crate::{GroupedLinear, Linear, Pack, Unpack};

pub(crate) fn pack(
    args: &Pack<View>,
    outputs: &mut [ViewMut],
    tiling: &CopyTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    Weight::new("weight", args.weight)?.pack(context, tiling.split, &mut outputs[0])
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
    let (ends, rows, mut covered) = (workspace.take(tiling.ends), args.x.rows(), 0);
    for (group, (end, given)) in ends.iter_mut().zip(args.ends.indices(0).iter()).enumerate() {
        let expected = || format!("cumulative row counts, so {covered} to {rows} at index {group}");
        ensure!((covered as i64..=rows as i64).contains(&given), Index, "ends", expected(), given);
        (*end, covered) = (given as usize, given as usize);
    }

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
