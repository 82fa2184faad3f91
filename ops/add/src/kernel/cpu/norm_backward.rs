//! Two passes over each row, the second from the first-level cache.

use opwright_core::{Arena, Context, DType, Element, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch};

use crate::RmsNormBackward;
use crate::tiling::NormBackwardTiling;

pub(crate) fn run(
    args: &RmsNormBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &NormBackwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [grad_x, grad_weight] = outputs else { unreachable!("the definition has two outputs") };
    let (shares, width) = (workspace.take(tiling.shares), args.x.width());
    context.for_rows(
        tiling.split,
        [&mut ViewMut::new(shares, &[tiling.split.items, width])?],
        |bands, [shares]| {
            with_float!(args.x.dtype(), T => dispatch!(context.token(), |simd| for band in bands {
                let share = shares.row::<f32>(band);
                share.clear();
                for row in band * tiling.band..args.x.rows().min((band + 1) * tiling.band) {
                    // SAFETY: each row is in one band, and each band in one task.
                    let out = unsafe { grad_x.claim_row::<T>(row) };
                    match args.weight.dtype() {
                        DType::F32 => differentiate::<_, T, f32>(simd, args, row, out, share),
                        _ => differentiate::<_, T, T>(simd, args, row, out, share),
                    }
                }
            }))
        },
    );

    with_float!(grad_weight.dtype(), T => dispatch!(context.token(), |simd| for at in (0..width).step_by(LANES) {
        let mut sum = simd.zero();
        for share in shares.chunks_exact(width) {
            sum = sum + Span::from(share).load(simd, at);
        }
        grad_weight.row::<T>(0).store(simd, at, sum);
    }));
    Ok(())
}

/// Writes a row's gradient, and adds to its band's `share` of the weight's.
#[inline(always)]
fn differentiate<S: Simd, T: Float + Element, W: Float + Element>(
    simd: S,
    args: &RmsNormBackward<View>,
    row: usize,
    out: SpanMut<T>,
    share: SpanMut<f32>,
) {
    // Cutting every row to one length leaves the loops a single test for their tails.
    let (all, count) = (|| 0..out.len(), out.len() as f32);
    let (grad, x) = (args.grad.row::<T>(row).slice(all()), args.x.row::<T>(row).slice(all()));
    let (weight, share) = (args.weight.row::<W>(0).slice(all()), share.slice(all()));
    let (mut squares, mut products) = (simd.zero(), simd.zero());
    for at in all().step_by(LANES) {
        let x = x.load(simd, at);
        squares = x.mul_add(x, squares);
        products = x.mul_add(grad.load(simd, at) * weight.load(simd, at), products);
    }
    let scale = (squares.reduce_sum() / count + args.eps as f32).sqrt().recip();
    let (scale, pull) = (simd.splat(scale), simd.splat(-scale * products.reduce_sum() / count));
    for at in all().step_by(LANES) {
        let (grad, normed) = (grad.load(simd, at), x.load(simd, at) * scale);
        share.store(simd, at, normed.mul_add(grad, share.load(simd, at)));
        out.store(simd, at, normed.mul_add(pull, grad * weight.load(simd, at)) * scale);
    }
}
