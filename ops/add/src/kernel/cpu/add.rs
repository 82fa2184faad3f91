use opwright_core::{Arena, Context, Element, Result, View, ViewMut, with_float, with_integer};
use opwright_simd::{Float, LANES, NonTemporal, Simd, Span, SpanMut, Vector, dispatch};

use crate::Add;
use crate::tiling::{AddTiling, CHUNK};

pub(crate) fn run(
    args: &Add<View>,
    outputs: &mut [ViewMut],
    tiling: &AddTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let (shape, merged) = (outputs[0].shape(), tiling.merged.shape());
    let (x, y) = (Input::new(args.x, shape, merged)?, Input::new(args.y, shape, merged)?);
    let out = outputs[0].reborrow().reshape(merged)?;
    let width = out.width();

    context.for_each(tiling.split, |chunks| {
        let (start, end) = (chunks.start * CHUNK, out.len().min(chunks.end * CHUNK));
        // SAFETY: each element of the output is stored once, after the inputs at its place have been read.
        let stream = unsafe { NonTemporal::new(tiling.streams) };
        for row in start / width..end.div_ceil(width) {
            let columns = start.saturating_sub(row * width)..width.min(end - row * width);
            macro_rules! operands {
                ($T:ty) => {{
                    // SAFETY: these elements of the flattened output belong to this task alone.
                    let out = unsafe { out.claim_row::<$T>(row) }.slice(columns.clone());
                    (x.part::<$T>(row, columns.clone()), y.part::<$T>(row, columns), out)
                }};
            }
            with_float!(out.dtype(), T => {
                let (x, y, out) = operands!(T);
                dispatch!(context.token(), |simd| floats(simd, &stream, x, y, args.alpha as f32, out))
            }, integer => with_integer!(integer, T => {
                let (x, y, out) = operands!(T);
                let alpha = args.alpha as i64 as T;
                dispatch!(context.token(), |_simd| integers(x, y, out, |x, y| x.wrapping_add(y.wrapping_mul(alpha))))
            }));
        }
    });
    Ok(())
}

/// An input under the merged shape. If it repeats along its rows, each is cut to one element.
struct Input<'a>(View<'a>);

impl<'a> Input<'a> {
    fn new(view: View<'a>, shape: &[usize], merged: &[usize]) -> Result<Self> {
        let view = view.broadcast_to(shape)?.reshape(merged)?;
        Ok(Self(if view.has_dense_rows() { view } else { view.slice(view.rank() - 1, 0..1)? }))
    }

    fn part<T: Element>(&self, row: usize, columns: std::ops::Range<usize>) -> Span<'a, T> {
        let row = self.0.row(row);
        if row.len() == 1 { row } else { row.slice(columns) }
    }
}

/// An input of one element is repeated. Body and tail are the same code, so they round alike.
#[inline(always)]
fn floats<S: Simd, T: Float>(
    simd: S,
    stream: &NonTemporal,
    x: Span<T>,
    y: Span<T>,
    alpha: f32,
    out: SpanMut<T>,
) {
    let (alpha, first_x, first_y) =
        (simd.splat(alpha), simd.splat(x.get(0).widen()), simd.splat(y.get(0).widen()));
    for at in (0..out.len()).step_by(LANES) {
        let x = if x.len() == 1 { first_x } else { stream.load(simd, x, at) };
        let y = if y.len() == 1 { first_y } else { stream.load(simd, y, at) };
        stream.store(simd, out, at, y.mul_add(alpha, x));
    }
}

/// Plain loops, which the compiler vectorises for the instruction set.
#[inline(always)]
fn integers<T: Element>(x: Span<T>, y: Span<T>, out: SpanMut<T>, combine: impl Fn(T, T) -> T) {
    let (len, first_x, first_y) = (out.len(), x.get(0), y.get(0));
    match (x.len() == len, y.len() == len) {
        (true, true) => (0..len).for_each(|i| out.set(i, combine(x.get(i), y.get(i)))),
        (true, false) => (0..len).for_each(|i| out.set(i, combine(x.get(i), first_y))),
        (false, true) => (0..len).for_each(|i| out.set(i, combine(first_x, y.get(i)))),
        (false, false) => (0..len).for_each(|i| out.set(i, combine(first_x, first_y))),
    }
}
