//! Two passes over each row, which prefetch as those of the RMS norm do.
//!
//! The first takes the sum and the sum of squares. The variance that they give cancels if the mean outweighs the
//! deviations. Only such a row gets a pass more, about that mean: the corrected two-pass algorithm of Chan, Golub
//! and LeVeque (1983).

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, Result, RowsMut, View, ViewMut, bf16, with_float};
use opwright_simd::{Float, LANES, NonTemporal, Simd, Span, SpanMut, Vector, dispatch};

use crate::tiling::NormTiling;
use crate::{AddLayerNorm, LayerNorm};

pub(crate) fn layer_norm(
    args: &LayerNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    Norm { args, residual: None, tiling }.run(context, [&mut outputs[0]], workspace);
    Ok(())
}

pub(crate) fn add_layer_norm(
    args: &AddLayerNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let norm = Norm { args: &args.norm(), residual: Some(&args.residual), tiling };
    match outputs {
        [normed, summed] => norm.run(context, [normed, summed], workspace),
        _ => norm.run(context, [&mut outputs[0]], workspace),
    }
    Ok(())
}

/// Normalises x, or its rounded sum with a residual, which may then be a second output.
struct Norm<'a> {
    args: &'a LayerNorm<View<'a>>,
    residual: Option<&'a View<'a>>,
    tiling: &'a NormTiling,
}

impl Norm<'_> {
    fn run<const N: usize>(&self, context: &Context, outputs: [&mut ViewMut; N], mut workspace: Arena) {
        let mut slots = workspace.take_slots(self.tiling.slots);
        context.for_rows_with(self.tiling.split, outputs, &mut slots, |rows, outputs, mut slot| {
            self.task(context, rows, &outputs, slot.take(self.tiling.kept).into());
        });
    }

    fn task(&self, context: &Context, rows: Range<usize>, outputs: &[RowsMut], sum: SpanMut<u8>) {
        let LayerNorm { x, weight, bias, .. } = self.args;
        dispatch!(context.token(), |simd| match weight.or(*bias).unwrap_or(*x).dtype() {
            DType::Bf16 if x.width().is_multiple_of(2) =>
                self.rows::<true, _, bf16, bf16>(simd, rows, outputs, sum.cast()),
            DType::F32 =>
                with_float!(x.dtype(), T => self.rows::<false, _, T, f32>(simd, rows, outputs, sum.cast())),
            _ => with_float!(x.dtype(), T => self.rows::<false, _, T, T>(simd, rows, outputs, sum.cast())),
        })
    }

    /// Each element is read before it is written, so any output may be any input.
    #[inline(always)]
    fn rows<const ZIPPED: bool, S: Simd, T: Float + Element, W: Float + Element>(
        &self,
        simd: S,
        rows: Range<usize>,
        outputs: &[RowsMut],
        sum: SpanMut<T>,
    ) {
        // SAFETY: each element of an output is stored once, after the last read of the inputs at its place.
        let stream = unsafe { NonTemporal::new(self.tiling.streams) };
        let cached = NonTemporal::off();
        let width = self.args.x.width();
        // Cutting every row to one length leaves the loops a single test for their tails.
        let weight = self.args.weight.as_ref().map(|weight| weight.row::<W>(0).slice(0..width));
        let bias = self.args.bias.as_ref().map(|bias| bias.row::<W>(0).slice(0..width));
        for row in rows.clone() {
            let next = (row + 1).min(rows.end - 1);
            let next_x = self.args.x.row::<T>(next).as_ptr();
            let next_residual = self.residual.map(|residual| residual.row::<T>(next).as_ptr());
            let prefetch = |at: usize| {
                stream.prefetch(next_x.wrapping_add(at / 2));
                next_residual.inspect(|next| stream.prefetch(next.wrapping_add(at / 2)));
            };

            let mut x = self.args.x.row::<T>(row).slice(0..width);
            let mut moments = Moments::new(simd);
            if let Some(residual) = self.residual {
                let residual = residual.row::<T>(row).slice(0..width);
                let summed = outputs.get(1).map(|summed| summed.row::<T>(row).slice(0..width));
                let sum = sum.slice(0..width);
                for at in (0..width).step_by(2 * LANES) {
                    let [a, b] = x.load_two::<ZIPPED, S>(simd, at);
                    let [c, d] = residual.load_two::<ZIPPED, S>(simd, at);
                    cached.store_two::<ZIPPED, S, T>(simd, sum, at, [a + c, b + d]);
                    if let Some(summed) = summed {
                        stream.store_two::<ZIPPED, S, T>(simd, summed, at, [a + c, b + d]);
                    }
                    moments.add(sum.load_two::<ZIPPED, S>(simd, at));
                    prefetch(at);
                }
                x = *sum;
            } else {
                for at in (0..width).step_by(2 * LANES) {
                    moments.add(x.load_two::<ZIPPED, S>(simd, at));
                    prefetch(at);
                }
            }

            // The mean is `pivot + mean`. Kept apart, the two have more bits than an f32.
            let mut pivot = 0.0;
            let (mut mean, mut variance) = moments.mean_and_variance(width);
            if !(mean * mean..f32::INFINITY).contains(&variance) {
                pivot = mean;
                (mean, variance) = Moments::about(simd, x, pivot).mean_and_variance(width);
            }
            let scale = simd.splat((variance.max(0.0) + self.args.eps as f32).sqrt().recip());
            let (pivot, mean) = (simd.splat(pivot), simd.splat(mean));

            let out = outputs[0].row::<T>(row).slice(0..width);
            for at in (0..width).step_by(2 * LANES) {
                let [a, b] = x.load_two::<ZIPPED, S>(simd, at);
                let [mut a, mut b] = [(a - pivot - mean) * scale, (b - pivot - mean) * scale];
                if let Some(weight) = weight {
                    let [c, d] = weight.load_two::<ZIPPED, S>(simd, at);
                    [a, b] = [a * c, b * d];
                }
                if let Some(bias) = bias {
                    let [c, d] = bias.load_two::<ZIPPED, S>(simd, at);
                    [a, b] = [a + c, b + d];
                }
                stream.store_two::<ZIPPED, S, T>(simd, out, at, [a, b]);
                prefetch(width + at);
            }
        }
    }
}

/// Running sums of values and of their squares, two of each to hide the latency of an addition.
struct Moments<S: Simd> {
    sums: [S::Vector; 2],
    squares: [S::Vector; 2],
}

impl<S: Simd> Moments<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { sums: [simd.zero(); 2], squares: [simd.zero(); 2] }
    }

    /// Of `x - pivot`.
    #[inline(always)]
    fn about<T: Float>(simd: S, x: Span<T>, pivot: f32) -> Self {
        let mut moments = Self::new(simd);
        for at in (0..x.len()).step_by(2 * LANES) {
            let mut deviations = [simd.zero(); 2];
            for (deviation, at) in deviations.iter_mut().zip([at, at + LANES]) {
                let is_inside = simd.lane_numbers().less(simd.splat(x.len().saturating_sub(at) as f32));
                *deviation = Vector::select(is_inside, x.load(simd, at) - simd.splat(pivot), simd.zero());
            }
            moments.add(deviations);
        }
        moments
    }

    #[inline(always)]
    fn add(&mut self, [a, b]: [S::Vector; 2]) {
        self.sums = [self.sums[0] + a, self.sums[1] + b];
        self.squares = [a.mul_add(a, self.squares[0]), b.mul_add(b, self.squares[1])];
    }

    #[inline(always)]
    fn mean_and_variance(&self, count: usize) -> (f32, f32) {
        let mean = (self.sums[0] + self.sums[1]).reduce_sum() / count as f32;
        let mean_square = (self.squares[0] + self.squares[1]).reduce_sum() / count as f32;
        (mean, mean_square - mean * mean)
    }
}
