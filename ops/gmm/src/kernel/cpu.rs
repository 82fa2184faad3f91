//! Calls into the matrix engine.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, View, ViewMut, ensure, with_float};
use opwright_gemm::{Activation, Codes, Initial, Operands, Permutation, UnpackedOperands, Weight};

use crate::host::pack_options::Options;
use crate::tiling::unpacked::UnpackedTiling;
use crate::tiling::{BackwardTiling, CopyTiling, LinearTiling, PackTiling, SumTiling};
use crate::{
    Embedding, GroupedLinear, GroupedLinearBackward, Linear, LinearBackward, Pack, PackBlocks, Unpack,
    UnpackedLinear,
};

pub(crate) fn pack(
    args: &Pack<View>,
    outputs: &mut [ViewMut],
    tiling: &PackTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let out = &mut outputs[0];
    let split = tiling.copy.split;
    let Options { quantisation, scale_extents, .. } = tiling.options;
    let (Some(quantisation), Some(scales)) = (quantisation, args.scales) else {
        return Weight::new("weight", args.weight)?.pack(quantisation, context, split, out);
    };
    let order = workspace.take(tiling.order);
    let cursors = workspace.take(tiling.cursors);
    let permutation =
        args.group_indices.map(|indices| Permutation::new(&indices, quantisation, order, cursors));
    let codes = Codes {
        codes: args.weight,
        scales: scales.reshape(&scale_extents)?,
        offsets: args.offsets.map(|offsets| offsets.reshape(&scale_extents)).transpose()?,
        group_rows: args.group_rows.unwrap_or(1),
        permutation: permutation.transpose()?,
    };
    codes.pack(quantisation, context, split, out)
}

pub(crate) fn pack_blocks(
    args: &PackBlocks<View>,
    outputs: &mut [ViewMut],
    tiling: &CopyTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    args.format.pack(&args.blocks, context, tiling.split, &mut outputs[0])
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

pub(crate) fn embedding(
    args: &Embedding<View>,
    outputs: &mut [ViewMut],
    tiling: &CopyTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let table = Weight::new("weight", args.weight)?;
    let rows = table.shape().columns;
    let width = args.ids.width();
    let id = |index: usize| args.ids.indices(index / width).get(index % width);
    for index in 0..args.ids.len() {
        let id = id(index);
        let got = || format!("{id} at {:?}", position(index, args.ids.shape()));
        let expected = || format!("rows of the weight, from 0 and below {rows}");
        ensure!((0..rows as i64).contains(&id), Index, "ids", expected(), got());
    }
    table.gather_rows(context, tiling.split, &|index| id(index) as usize, &mut outputs[0])
}

/// Where along each axis of `shape` an element is, given its index in row-major order.
fn position(index: usize, shape: &[usize]) -> Vec<usize> {
    let along = |axis: usize| index / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    (0..shape.len()).map(along).collect()
}

/// A weight, and what follows its sums.
#[allow(missing_docs, reason = "as in `linear`")]
pub struct Layer<'a> {
    pub weight: Weight<'a>,
    pub bias: Option<View<'a>>,
    pub activation: Option<Activation>,
    /// The rows that it multiplies. Those of the output that are not among them are left alone.
    pub rows: Rows<'a>,
}

/// See [`Layer::rows`].
pub enum Rows<'a> {
    /// Every row, for a weight of one group.
    All,
    /// Some rows, for a weight of one group.
    Range(Range<usize>),
    /// Where the rows of each of the weight's groups end. They follow those of the group before.
    Ends(&'a dyn Fn(usize) -> usize),
}

/// Multiplies `x` by each weight that was tiled. For each block of rows, `layers` is given a function to call with
/// every weight, in that order.
#[inline]
pub fn product(
    x: View,
    out: &mut ViewMut,
    tiling: &LinearTiling,
    context: &Context,
    mut workspace: Arena,
    layers: impl Fn(&mut dyn FnMut(Layer) -> Result<()>) -> Result<()>,
) -> Result<()> {
    for block in tiling.blocks.iter() {
        let mut workspace = workspace.reborrow();
        let ends = workspace.take(tiling.ends);
        let input = tiling.input.prepare_block(context, x, block.clone(), &mut workspace)?;
        let within_block = |row: usize| row.clamp(block.start, block.end) - block.start;
        let mut products = tiling.products.iter();
        layers(&mut |layer| {
            let product = products.next().expect("a layer for each weight that was tiled");
            let mut operands = Operands::new(input, layer.weight)
                .bias(layer.bias)
                .activation(layer.activation)
                .first_output_row(block.start);
            match layer.rows {
                Rows::All => {}
                Rows::Range(rows) => {
                    let rows = within_block(rows.start)..within_block(rows.end);
                    if rows.is_empty() {
                        return Ok(());
                    }
                    operands.first_output_row += rows.start;
                    operands.input = input.slice(rows)?;
                }
                Rows::Ends(end_of) => {
                    ends.iter_mut().enumerate().for_each(|(group, end)| *end = within_block(end_of(group)));
                    operands = operands.ends(ends);
                }
            }
            product.run(context, &operands, out, &mut workspace.reborrow());
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn linear(
    args: &Linear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let weight = Weight::new("weight", args.weight)?.channels(args.start..args.start + outputs[0].width());
    let layer = || Layer { weight, bias: args.bias, activation: args.activation, rows: Rows::All };
    product(args.x, &mut outputs[0], tiling, context, workspace, |multiply| multiply(layer()))
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<View>,
    outputs: &mut [ViewMut],
    tiling: &LinearTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let weight = Weight::new("weight", args.weight)?;
    let ends = args.ends.indices(0);
    let covered = ends.check_ends("ends", args.x.rows())?;
    let end_of = |group| ends.get(group) as usize;
    let layer = || Layer { weight, bias: args.bias, activation: None, rows: Rows::Ends(&end_of) };
    let out = &mut outputs[0];
    product(args.x, out, tiling, context, workspace, |multiply| multiply(layer()))?;
    with_float!(out.dtype(), T => (covered..args.x.rows()).for_each(|row| out.row::<T>(row).clear()));
    Ok(())
}

pub(crate) fn unpacked_linear(
    args: &UnpackedLinear<View>,
    outputs: &mut [ViewMut],
    tiling: &UnpackedTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let whole = Weight::new("weight", args.weight)?;
    args.ends.map(|ends| ends.indices(0).check_ends("ends", args.x.rows())).transpose()?;
    let operands = UnpackedOperands {
        x: args.x,
        weight: whole.channels(args.start..args.stop.unwrap_or(whole.shape().columns)),
        ends: args.ends,
        initial: args.addend.map_or(Initial::Zero, Initial::Rows),
    };
    tiling.product.run(context, &operands, &mut outputs[0], &mut workspace)
}

/// `out[g] = left[rows_of(g)]^T * right[rows_of(g)]`. A second output gets the sum of each group's rows of `left`.
pub fn sum_over_rows(
    operands: [&View; 2],
    rows_of: &(dyn Fn(usize) -> Range<usize> + Sync),
    outputs: &mut [ViewMut],
    tiling: &SumTiling,
    context: &Context,
    mut workspace: Arena,
) {
    let [out, totals @ ..] = outputs else { unreachable!("there is one output or two") };
    tiling.product.run(context, operands, rows_of, (out, totals.first_mut()), &mut workspace);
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
    let rows_of = |_| 0..args.x.rows();
    sum_over_rows([&args.grad, &args.x], &rows_of, &mut outputs[1..], &tiling.of_weight, context, workspace);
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
    let rows_of = |group| args.ends.indices(0).run(group);
    sum_over_rows([&args.grad, &args.x], &rows_of, &mut outputs[1..], &tiling.of_weight, context, workspace);
    Ok(())
}
