//! Two passes over each row. The second finds it in the first-level cache, and each prefetches half
//! of the next row, so memory is read once and is never idle.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, Result, RowsMut, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, Traffic, Vector, dispatch};

use crate::tiling::NormTiling;
use crate::{AddRmsNorm, RmsNorm};

pub(crate) fn rms_norm(
    args: &RmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let norm = Norm { inputs: [args.x], weight: args.weight, eps: args.eps as f32, streams: tiling.streams };
    context.for_rows(tiling.split, [&mut outputs[0]], |rows, outputs| norm.run(context, rows, outputs));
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
    let norm = Norm {
        inputs: [args.x, args.residual],
        weight: args.weight,
        eps: args.eps as f32,
        streams: tiling.streams,
    };
    context.for_rows(tiling.split, [normed, summed], |rows, outputs| norm.run(context, rows, outputs));
    Ok(())
}

/// Normalises one input, or the rounded sum of two, which is then a second output.
struct Norm<'a, const N: usize> {
    inputs: [View<'a>; N],
    weight: View<'a>,
    eps: f32,
    streams: bool,
}

impl<const N: usize> Norm<'_, N> {
    fn run(&self, context: &Context, rows: Range<usize>, outputs: [RowsMut; N]) {
        with_float!(self.inputs[0].dtype(), T => dispatch!(context.token(), |simd| match self.weight.dtype() {
            DType::F32 => self.rows::<_, T, f32>(simd, rows, outputs),
            _ => self.rows::<_, T, T>(simd, rows, outputs),
        }))
    }

    #[inline(always)]
    fn rows<S: Simd, T: Float + Element, W: Float + Element>(
        &self,
        simd: S,
        rows: Range<usize>,
        outputs: [RowsMut; N],
    ) {
        let (traffic, weight) = (Traffic::new(self.streams), self.weight.row::<W>(0));
        // Cutting every row to one length leaves the loops a single test for their tails.
        let all = || 0..weight.len();
        for row in rows.clone() {
            let inputs = self.inputs.each_ref().map(|input| input.row::<T>(row).slice(all()));
            let next =
                self.inputs.each_ref().map(|input| input.row::<T>((row + 1).min(rows.end - 1)).as_ptr());
            let outputs = outputs.each_ref().map(|output| output.row::<T>(row).slice(all()));
            // Four sums hide the latency of the multiply-add.
            let mut sums = [simd.zero(); 4];
            for start in all().step_by(sums.len() * LANES) {
                for (sum, at) in sums.iter_mut().zip((start..).step_by(LANES)) {
                    let value = load(simd, inputs, at);
                    next.iter().for_each(|row| traffic.prefetch(row.wrapping_add(at / 2)));
                    *sum = value.mul_add(value, *sum);
                }
            }
            let squares = ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum();
            let scale = simd.splat((squares / weight.len() as f32 + self.eps).sqrt().recip());

            // Each element is read before it is written, so any output may be any input.
            for at in all().step_by(LANES) {
                let value = load(simd, inputs, at);
                next.iter().for_each(|row| traffic.prefetch(row.wrapping_add((weight.len() + at) / 2)));
                traffic.store(simd, outputs[0], at, value * scale * weight.load(simd, at));
                if let Some(&summed) = outputs.get(1) {
                    traffic.store(simd, summed, at, value);
                }
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd, T: Float, const N: usize>(simd: S, inputs: [Span<T>; N], at: usize) -> S::Vector {
    match inputs.get(1) {
        Some(residual) => simd.round::<T>(inputs[0].load(simd, at) + residual.load(simd, at)),
        None => inputs[0].load(simd, at),
    }
}
