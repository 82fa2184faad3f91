//! Each row is read from memory once: the second pass over it hits the first-level cache.

use opwright_core::{Arena, Context, DType, Element, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch};

use crate::tiling::NormTiling;
use crate::{AddRmsNorm, RmsNorm};

pub(crate) fn rms_norm(
    args: &RmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    context.for_rows(tiling.split, [&mut outputs[0]], |rows, [out]| {
        with_float!(args.x.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
            normalise::<_, T>(simd, args.x.row(row), &args.weight, args.eps as f32, out.row(row));
        }))
    });
    Ok(())
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let [normed, summed] = outputs else { unreachable!("the definition has two outputs") };
    context.for_rows(tiling.split, [normed, summed], |rows, [normed, summed]| {
        with_float!(args.x.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
            let (x, residual, sum) = (args.x.row::<T>(row), args.residual.row::<T>(row), summed.row::<T>(row));
            for at in (0..sum.len()).step_by(LANES) {
                sum.store(simd, at, x.load(simd, at) + residual.load(simd, at));
            }
            normalise(simd, *sum, &args.weight, args.eps as f32, normed.row(row));
        }))
    });
    Ok(())
}

#[inline(always)]
fn normalise<S: Simd, T: Float + Element>(simd: S, x: Span<T>, weight: &View, eps: f32, out: SpanMut<T>) {
    let scale = (sum_of_squares(simd, x) / x.len() as f32 + eps).sqrt().recip();
    match weight.dtype() {
        DType::F32 => scale_row(simd, x, scale, weight.row::<f32>(0), out),
        _ => scale_row(simd, x, scale, weight.row::<T>(0), out),
    }
}

#[inline(always)]
fn sum_of_squares<S: Simd, T: Float>(simd: S, x: Span<T>) -> f32 {
    // Four sums hide the latency of the multiply-add.
    let mut sums = [simd.zero(); 4];
    for start in (0..x.len()).step_by(sums.len() * LANES) {
        for (i, sum) in sums.iter_mut().enumerate() {
            let v = x.load(simd, start + i * LANES);
            *sum = v.mul_add(v, *sum);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum()
}

#[inline(always)]
fn scale_row<S: Simd, T: Float, W: Float>(simd: S, x: Span<T>, scale: f32, weight: Span<W>, out: SpanMut<T>) {
    for at in (0..out.len()).step_by(LANES) {
        out.store(simd, at, x.load(simd, at) * simd.splat(scale) * weight.load(simd, at));
    }
}
