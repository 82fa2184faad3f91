//! The vectorised kernel for the host processor.

use std::ops::Range;

use opwright_core::{
    Arena, Context, DType, Element, Layout, MAX_RANK, Result, View, ViewMut, ensure, with_float,
};
use opwright_simd::{Float, LANES, NonTemporal, Number, Simd, Span, SpanMut, Vector, dispatch, math};

use crate::host::angles::Angles;
use crate::tiling::RopeTiling;
use crate::{Rope, RopeBackward, RopeInPlace};

pub(crate) fn rope(
    args: &Rope<View>,
    outputs: &mut [ViewMut],
    tiling: &RopeTiling<1>,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let angles = dense_angles(args.angles(), tiling, context, &mut workspace)?;
    let rotation = Rotation::new(args.x, outputs[0].reborrow(), angles, &tiling.squeezed[0])?;
    run::<false, _>(&[rotation], tiling, context, workspace)
}

pub(crate) fn rope_backward(
    args: &RopeBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &RopeTiling<1>,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let angles = dense_angles(args.angles(), tiling, context, &mut workspace)?;
    let rotation = Rotation::new(args.grad, outputs[0].reborrow(), angles, &tiling.squeezed[0])?;
    run::<true, _>(&[rotation], tiling, context, workspace)
}

pub(crate) fn rope_in_place(
    args: &RopeInPlace<View>,
    _: &mut [ViewMut],
    tiling: &RopeTiling<2>,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let angles = dense_angles(args.angles(), tiling, context, &mut workspace)?;
    // SAFETY: this is the kernel that was given them, and it asks once for each.
    let (q, k) = unsafe { (args.q.updated(), args.k.updated()) };
    let q = Rotation::new(args.q, q, angles, &tiling.squeezed[0])?;
    run::<false, _>(&[q, Rotation::new(args.k, k, angles, &tiling.squeezed[1])?], tiling, context, workspace)
}

/// The same angles, in tables with dense rows. Fails on a position that the tables lack.
fn dense_angles<'a, 'w: 'a, const N: usize>(
    angles: Angles<View<'a>>,
    tiling: &RopeTiling<N>,
    context: &Context,
    workspace: &mut Arena<'w>,
) -> Result<Angles<View<'a>>> {
    let Some(positions) = &angles.positions else { return Ok(angles) };
    let nth_position = |index| position(positions, index / positions.width(), index % positions.width());
    let known = angles.cos.rows();
    for index in 0..positions.len() {
        let position = nth_position(index);
        let expected = || format!("a row of the tables, below {known}");
        ensure!(
            (0..known as i64).contains(&position),
            Index,
            "positions",
            expected(),
            format!("{position} at {index}")
        );
    }
    let Some(picked) = &tiling.picked else { return Ok(angles) };

    let [cos, sin] = picked.tables.map(|table| ViewMut::from_bytes(workspace.take(table), picked.layout));
    let (mut cos, mut sin) = (cos?, sin?);
    context.for_rows(picked.split, [&mut cos, &mut sin], |rows, copies| {
        with_float!(angles.cos.dtype(), W => for row in rows {
            let position = nth_position(row) as usize;
            for (table, copy) in [&angles.cos, &angles.sin].into_iter().zip(&copies) {
                let copy = copy.row::<W>(row);
                (0..copy.len()).for_each(|feature| copy.set(feature, table.get(position, feature)));
            }
        })
    });
    let counting = workspace.take(picked.positions);
    counting.iter_mut().zip(0..).for_each(|(position, row)| *position = row);
    let positions = Some(View::new(counting, positions.shape())?);
    Ok(Angles { cos: cos.into(), sin: sin.into(), positions, ..angles })
}

fn run<const BACK: bool, const N: usize>(
    rotations: &[Rotation; N],
    tiling: &RopeTiling<N>,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let copies = tiling.deinterleaving.as_ref();
    let mut slots = copies.map(|copies| workspace.take_slots(copies.slots)).unwrap_or_default();
    context.for_each_with(tiling.split, &mut slots, |mut rows, mut slot| {
        let copy = copies.map(|copies| SpanMut::from(slot.take(copies.row)));
        // SAFETY: each element of a result is stored once, after both features of its pair have been read.
        let stream = unsafe { NonTemporal::new(tiling.streams) };
        for rotation in rotations {
            let count = rotation.x.rows();
            let own = rows.start.min(count)..rows.end.min(count);
            // SAFETY: tasks have disjoint rows.
            unsafe {
                match copy {
                    None => rotation.run::<BACK, false>(context, &stream, SpanMut::from(&mut [][..]), own),
                    Some(copy) => rotation.run::<false, true>(context, &stream, copy, own),
                }
            };
            rows = rows.start.saturating_sub(count)..rows.end.saturating_sub(count);
        }
    });
    Ok(())
}

/// One tensor, and its result. The tables have its rows, or else the positions have an element for each.
struct Rotation<'a> {
    x: View<'a>,
    out: ViewMut<'a>,
    angles: Angles<View<'a>>,
}

impl<'a> Rotation<'a> {
    /// The angles are from [`dense_angles`].
    fn new(x: View<'a>, out: ViewMut<'a>, mut angles: Angles<View<'a>>, squeezed: &Layout) -> Result<Self> {
        let (shape, rotated) = (squeezed.shape(), angles.cos.width());
        if let Some(positions) = &mut angles.positions {
            let (mut own, leading) = ([1; MAX_RANK], x.rank() - 1);
            own[..positions.rank()].copy_from_slice(positions.shape());
            *positions = positions
                .reshape(&own[..leading])?
                .broadcast_to(&x.shape()[..leading])?
                .reshape(&shape[..shape.len() - 1])?;
        } else {
            let (full, squeezed) = (x.with_width(rotated)?, squeezed.with_width(rotated)?);
            for table in [&mut angles.cos, &mut angles.sin] {
                *table = table.broadcast_to(full.shape())?.reshape(squeezed.shape())?;
            }
        }
        Ok(Self { x: x.reshape(shape)?, out: out.reshape(shape)?, angles })
    }

    /// If it `DEINTERLEAVES`, `copy` has room for a row.
    ///
    /// # Safety
    /// No other thread may touch these rows of the result.
    unsafe fn run<const BACK: bool, const DEINTERLEAVES: bool>(
        &self,
        context: &Context,
        stream: &NonTemporal,
        copy: SpanMut<u8>,
        rows: Range<usize>,
    ) {
        // SAFETY: the caller's promise.
        with_float!(self.x.dtype(), T => dispatch!(context.token(), |simd| unsafe {
            match self.angles.cos.dtype() {
                DType::F32 => self.rotate_rows::<_, T, f32, BACK, DEINTERLEAVES>(simd, stream, copy, rows),
                _ => self.rotate_rows::<_, T, T, BACK, DEINTERLEAVES>(simd, stream, copy, rows),
            }
        }))
    }

    /// A row is a few cache lines, and finding it by division would cost as much as rotating it. So only
    /// the first row of each run along the innermost axis is looked up, and strides lead to the others.
    #[inline(always)]
    unsafe fn rotate_rows<
        S: Simd,
        T: Float + Element,
        W: Float + Element,
        const BACK: bool,
        const DEINTERLEAVES: bool,
    >(
        &self,
        simd: S,
        stream: &NonTemporal,
        copy: SpanMut<u8>,
        mut rows: Range<usize>,
    ) {
        let Self { x, out, angles: Angles { cos, sin, positions, interleaved } } = self;
        let (extent, features, rotated) = (out.shape()[out.rank() - 2], out.width(), cos.width());
        let [x_step, cos_step, sin_step, out_step] =
            [&**x, &**cos, &**sin, &**out].map(|t| t.strides()[t.rank() - 2]);
        while !rows.is_empty() {
            let (first, outer, inner) = (rows.start, rows.start / extent, rows.start % extent);
            let (run, table_row) =
                (rows.len().min(extent - inner), if positions.is_some() { 0 } else { first });
            let (x, cos, sin) = (x.row::<T>(first), cos.row::<W>(table_row), sin.row::<W>(table_row));
            // SAFETY: the caller has given this row to this thread.
            let out = unsafe { out.claim_row::<T>(first) };
            for i in 0..run as isize {
                let angle = positions
                    .as_ref()
                    .map_or(i, |positions| position(positions, outer, inner + i as usize) as isize);
                // SAFETY: the run ends within its axis, and `dense_angles` has checked every position.
                let (x, cos, sin, out) = unsafe {
                    (
                        Span::from_raw(x.as_ptr().wrapping_offset(i * x_step), features),
                        Span::from_raw(cos.as_ptr().wrapping_offset(angle * cos_step), rotated),
                        Span::from_raw(sin.as_ptr().wrapping_offset(angle * sin_step), rotated),
                        SpanMut::from_raw(out.as_mut_ptr().wrapping_offset(i * out_step), features),
                    )
                };
                if DEINTERLEAVES {
                    let mut pairs = x.slice(0..rotated);
                    if x.as_ptr() == out.as_ptr() {
                        copy.cast().copy_from(pairs);
                        pairs = *copy.cast();
                    }
                    rotate_to_halves(simd, true, pairs, [cos, sin], out.slice(0..rotated));
                } else if *interleaved {
                    neighbours::<S, T, W, BACK>(
                        simd,
                        stream,
                        x.slice(0..rotated),
                        cos,
                        sin,
                        out.slice(0..rotated),
                    );
                } else if T::DTYPE == DType::Bf16 && W::DTYPE == DType::Bf16 && rotated.is_multiple_of(4) {
                    halves::<S, T, W, BACK, true>(simd, stream, x, cos, sin, out);
                } else {
                    halves::<S, T, W, BACK, false>(simd, stream, x, cos, sin, out);
                }
                if rotated < features && x.as_ptr() != out.as_ptr() {
                    out.slice(rotated..features).copy_from(x.slice(rotated..features));
                }
            }
            rows.start += run;
        }
    }
}

#[inline]
fn position(positions: &View, row: usize, column: usize) -> i64 {
    if positions.dtype() == DType::I32 {
        positions.get::<i32>(row, column).into()
    } else {
        positions.get(row, column)
    }
}

/// Both features of a pair are read before either is written, so `out` may be `x`.
#[inline(always)]
fn halves<S: Simd, T: Float, W: Float, const BACK: bool, const ZIPPED: bool>(
    simd: S,
    stream: &NonTemporal,
    x: Span<T>,
    cos: Span<W>,
    sin: Span<W>,
    out: SpanMut<T>,
) {
    let half = cos.len() / 2;
    for_each_two_vectors(
        half,
        #[inline(always)]
        |low| {
            let high = half + low.start..half + low.end;
            let [mut a, mut b] = [
                stream.load_two::<ZIPPED, S, T>(simd, x.slice(low.clone()), 0),
                stream.load_two::<ZIPPED, S, T>(simd, x.slice(high.clone()), 0),
            ];
            let [cos_a, cos_b] = [
                cos.slice(low.clone()).load_two::<ZIPPED, S>(simd, 0),
                cos.slice(high.clone()).load_two::<ZIPPED, S>(simd, 0),
            ];
            let [sin_a, sin_b] = [
                sin.slice(low.clone()).load_two::<ZIPPED, S>(simd, 0),
                sin.slice(high.clone()).load_two::<ZIPPED, S>(simd, 0),
            ];
            for i in 0..2 {
                let (sin_a, sin_b) = (simd.splat(-1.0) * sin_a[i], sin_b[i]);
                let (into_a, into_b) = if BACK { (sin_b, sin_a) } else { (sin_a, sin_b) };
                (a[i], b[i]) = (a[i].mul_add(cos_a[i], b[i] * into_a), b[i].mul_add(cos_b[i], a[i] * into_b));
            }
            stream.store_two::<ZIPPED, S, T>(simd, out.slice(low), 0, a);
            stream.store_two::<ZIPPED, S, T>(simd, out.slice(high), 0, b);
        },
    );
}

#[inline(always)]
fn neighbours<S: Simd, T: Float, W: Float, const BACK: bool>(
    simd: S,
    stream: &NonTemporal,
    x: Span<T>,
    cos: Span<W>,
    sin: Span<W>,
    out: SpanMut<T>,
) {
    let signs = simd.vector(std::array::from_fn(|lane| [-1.0, 1.0][lane % 2]));
    for at in (0..out.len()).step_by(LANES) {
        let (x, sin) = (stream.load(simd, x, at), signs * sin.load(simd, at));
        let crossed = if BACK { (x * sin).swap_neighbours() } else { x.swap_neighbours() * sin };
        stream.store(simd, out, at, x.mul_add(cos.load(simd, at), crossed));
    }
}

/// Rotates a row into `out`, which lies apart from it and gets the first features of all pairs before the second
/// ones. In `x` the pairs are neighbours if they are `interleaved`, and otherwise in that order too.
#[inline(always)]
pub fn rotate_to_halves<S: Simd, T: Float, W: Float, U: Float>(
    simd: S,
    interleaved: bool,
    x: Span<T>,
    [cos, sin]: [Span<W>; 2],
    out: SpanMut<U>,
) {
    let len = out.len();
    let half = len / 2;
    for at in (0..half).step_by(LANES) {
        let [a, b] = match interleaved {
            true if T::BF16 => x.load_two::<true, S>(simd, 2 * at),
            true => math::deinterleave(simd, x.load_two::<false, S>(simd, 2 * at)),
            false => [x.load(simd, at), x.load(simd, half + at)],
        };
        let first = a * cos.load(simd, at) - b * sin.load(simd, at);
        let second = b.mul_add(cos.load(simd, half + at), a * sin.load(simd, half + at));
        out.slice(0..half).store(simd, at, first);
        out.slice(half..len).store(simd, at, second);
    }
}

/// Calls `body` with whole pairs of vectors, whose length the compiler then knows, and last with the remainder.
#[inline(always)]
fn for_each_two_vectors(len: usize, body: impl Fn(Range<usize>)) {
    let whole = len - len % (2 * LANES);
    for at in (0..whole).step_by(2 * LANES) {
        body(at..at + 2 * LANES);
    }
    if whole < len {
        body(whole..len);
    }
}
