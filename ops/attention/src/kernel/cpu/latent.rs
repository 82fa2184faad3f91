//! Latent attention with its projections absorbed, a block of tokens at a time.

use std::ops::Range;

use opwright_core::{Arena, Context, Layout, Result, Split, View, ViewMut, with_float};
use opwright_gemm::{Operands, Weight};
use opwright_simd::dispatch;

use super::forward;
use super::problem::Problem;
use crate::LatentAttention;
use crate::host::spec::{Batch, Spec};
use crate::tiling::latent::LatentTiling;

pub(crate) fn latent_attention(
    args: &LatentAttention<View>,
    outputs: &mut [ViewMut],
    tiling: &LatentTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let key_weight = Weight::new("key_weight", args.key_weight)?;
    let value_weight = Weight::new("value_weight", args.value_weight)?;
    let latent = key_weight.shape().columns;
    let &[tokens, heads, size] = args.q.shape() else { unreachable!("it has been checked") };
    let &[pages, page_size, width] = args.cache.shape() else { unreachable!("it has been checked") };

    let k = args.cache.reshape(&[pages, page_size, 1, width])?;
    let v = k.slice(3, 0..latent)?;
    let batch = args.batch(args.scales.map(|scales| scales.reshape(&[pages, page_size, 1])).transpose()?);
    batch.check_contents(tokens, &k)?;

    let ends = workspace.take(tiling.ends);
    let queries = workspace.take(tiling.queries);
    for block in super::blocks(0..tokens, tiling.block) {
        let count = block.len();
        let rows = heads * count;
        ends.iter_mut().enumerate().for_each(|(head, end)| *end = (head + 1) * count);
        let mut queries = ViewMut::from_bytes(queries, Layout::new(tiling.dtype, &[rows, width])?)?;

        let mut arena = workspace.reborrow();
        let mut rotary = queries.reborrow().slice(1, latent..width)?;
        let extents = [rows, key_weight.shape().inner];
        let input = tiling.into_latents.input.fill_block(context, extents, &mut arena, |mut plain, _| {
            sort_by_head(
                context,
                tiling.copy,
                &args.q,
                &block,
                [&mut plain.reborrow(), &mut rotary.reborrow()],
            );
        })?;
        let operands = Operands::new(input, key_weight).ends(ends);
        tiling.into_latents.product.run(
            context,
            &operands,
            &mut queries.reborrow().slice(1, 0..latent)?,
            &mut arena,
        );

        let q = queries.view().reshape(&[heads, count, width])?.transpose(0, 1)?;
        let spec = Spec { q, k, v, batch: Batch::Paged(batch), options: args.options(size), gate: None };
        let problem = Problem::of_block(&spec, &tiling.attention.extents, context.token(), block.start)?;
        let attend = |sums: ViewMut, arena: &mut Arena| {
            let sums = sums.reshape(&[heads, count, latent])?.transpose(0, 1)?;
            let own = Arena::new(arena.take(tiling.attention_workspace));
            forward::run(&problem, &mut [sums], &tiling.attention, context, own)
        };
        let mut arena = workspace.reborrow();
        let mut attended = Ok(());
        let input =
            tiling.out_of_latents.input.fill_block(context, [rows, latent], &mut arena, |sums, arena| {
                attended = attend(sums, &mut arena.reborrow());
            })?;
        attended?;

        let mut out = outputs[0].reborrow().slice(0, block)?.transpose(0, 1)?;
        let operands = Operands::new(input, value_weight).ends(ends);
        tiling.out_of_latents.product.run(context, &operands, &mut out, &mut arena);
    }
    Ok(())
}

/// Copies the rows of some tokens head by head. The first output gets the start of each, and the second the rest.
fn sort_by_head(
    context: &Context,
    split: Split,
    q: &View,
    tokens: &Range<usize>,
    outputs: [&mut ViewMut; 2],
) {
    let heads = q.shape()[1];
    let rows = heads * tokens.len();
    let dtypes = outputs.each_ref().map(|output| output.dtype());
    let cut = outputs[0].width();
    let split = Split { items: rows, tasks: split.tasks.min(rows), ..split };
    context.for_rows(split, outputs, |rows, outputs| {
        with_float!(q.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
            let from = q.row::<T>((tokens.start + row % tokens.len()) * heads + row / tokens.len());
            for ((to, dtype), features) in outputs.iter().zip(dtypes).zip([0..cut, cut..from.len()]) {
                with_float!(dtype, U => to.row::<U>(row).convert_from(simd, from.slice(features)));
            }
        }))
    });
}
