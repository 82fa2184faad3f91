//! The vectorised kernel for the host processor.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Traffic, Vector, dispatch};

use crate::Rope;
use crate::tiling::RopeTiling;

pub(crate) fn rope(
    args: &Rope<View>,
    outputs: &mut [ViewMut],
    tiling: &RopeTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let (shape, rotated) = (tiling.squeezed.shape(), args.cos.width());
    let (full, squeezed) = (args.x.with_width(rotated)?, tiling.squeezed.with_width(rotated)?);
    let [cos, sin] =
        [args.cos, args.sin].map(|table| table.broadcast_to(full.shape())?.reshape(squeezed.shape()));
    let args = Rope::new(args.x.reshape(shape)?, cos?, sin?).interleaved(args.interleaved);
    let out = outputs[0].reborrow().reshape(shape)?;

    context.for_each(tiling.split, |rows| {
        let traffic = Traffic::new(tiling.streams);
        // SAFETY: tasks have disjoint rows.
        with_float!(args.x.dtype(), T => dispatch!(context.token(), |simd| unsafe {
            match args.cos.dtype() {
                DType::F32 => rotate_rows::<_, T, f32>(simd, &traffic, &args, &out, rows),
                _ => rotate_rows::<_, T, T>(simd, &traffic, &args, &out, rows),
            }
        }))
    });
    Ok(())
}

/// A row is a few cache lines, and finding it by division would cost as much as rotating it. So only
/// the first row of each run along the innermost axis is looked up, and strides lead to the others.
///
/// # Safety
/// No other thread may touch these rows of `out`.
#[inline(always)]
unsafe fn rotate_rows<S: Simd, T: Float + Element, W: Float + Element>(
    simd: S,
    traffic: &Traffic,
    args: &Rope<View>,
    out: &ViewMut,
    mut rows: Range<usize>,
) {
    let (axis, features, rotated) = (out.rank() - 2, out.width(), args.cos.width());
    let [x_step, cos_step, sin_step, out_step] =
        [&*args.x, &*args.cos, &*args.sin, &**out].map(|t| t.strides()[axis]);
    while !rows.is_empty() {
        let (first, run) = (rows.start, rows.len().min(out.shape()[axis] - rows.start % out.shape()[axis]));
        let (x, cos, sin) = (args.x.row::<T>(first), args.cos.row::<W>(first), args.sin.row::<W>(first));
        // SAFETY: the caller has given this row to this thread.
        let out = unsafe { out.claim_row::<T>(first) };
        for i in 0..run as isize {
            // SAFETY: the run ends within its axis, so these are row `first + i` of each tensor.
            let (x, cos, sin, out) = unsafe {
                (
                    Span::from_raw(x.as_ptr().wrapping_offset(i * x_step), features),
                    Span::from_raw(cos.as_ptr().wrapping_offset(i * cos_step), rotated),
                    Span::from_raw(sin.as_ptr().wrapping_offset(i * sin_step), rotated),
                    SpanMut::from_raw(out.as_mut_ptr().wrapping_offset(i * out_step), features),
                )
            };
            if args.interleaved {
                neighbours(simd, traffic, x.slice(0..rotated), cos, sin, out.slice(0..rotated));
            } else {
                halves(simd, traffic, x, cos, sin, out);
            }
            if rotated < features && x.as_ptr() != out.as_ptr() {
                out.slice(rotated..features).copy_from(x.slice(rotated..features));
            }
        }
        rows.start += run;
    }
}

/// Both features of a pair are read before either is written, so `out` may be `x`.
#[inline(always)]
fn halves<S: Simd, T: Float, W: Float>(
    simd: S,
    traffic: &Traffic,
    x: Span<T>,
    cos: Span<W>,
    sin: Span<W>,
    out: SpanMut<T>,
) {
    let half = cos.len() / 2;
    for_each_vector(
        half,
        #[inline(always)]
        |low| {
            let high = half + low.start..half + low.end;
            let (a, b) =
                (traffic.load(simd, x.slice(low.clone()), 0), traffic.load(simd, x.slice(high.clone()), 0));
            let (cos_a, cos_b) =
                (cos.slice(low.clone()).load(simd, 0), cos.slice(high.clone()).load(simd, 0));
            let (sin_a, sin_b) =
                (sin.slice(low.clone()).load(simd, 0), sin.slice(high.clone()).load(simd, 0));
            traffic.store(simd, out.slice(low), 0, a.mul_add(cos_a, simd.splat(-1.0) * b * sin_a));
            traffic.store(simd, out.slice(high), 0, b.mul_add(cos_b, a * sin_b));
        },
    );
}

#[inline(always)]
fn neighbours<S: Simd, T: Float, W: Float>(
    simd: S,
    traffic: &Traffic,
    x: Span<T>,
    cos: Span<W>,
    sin: Span<W>,
    out: SpanMut<T>,
) {
    let signs = simd.vector(std::array::from_fn(|lane| [-1.0, 1.0][lane % 2]));
    for at in (0..out.len()).step_by(LANES) {
        let x = traffic.load(simd, x, at);
        traffic.store(
            simd,
            out,
            at,
            x.mul_add(cos.load(simd, at), signs * x.swap_neighbours() * sin.load(simd, at)),
        );
    }
}

/// Calls `body` with whole vectors, whose length the compiler then knows, and last with the remainder.
#[inline(always)]
fn for_each_vector(len: usize, body: impl Fn(Range<usize>)) {
    let whole = len / LANES * LANES;
    for at in (0..whole).step_by(LANES) {
        body(at..at + LANES);
    }
    if whole < len {
        body(whole..len);
    }
}
