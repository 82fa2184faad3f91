//! Two passes over each row. The second finds it in the first-level cache, and each prefetches half
//! of the next row, so memory is read once and is never idle.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, Result, RowsMut, View, ViewMut, bf16, with_float};
use opwright_simd::{Float, LANES, NonTemporal, Simd, SpanMut, Vector, dispatch};

use crate::tiling::NormTiling;
use crate::{AddRmsNorm, RmsNorm};

pub(crate) fn rms_norm(
    args: &RmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    Norm { inputs: [args.x], weight: args.weight, eps: args.eps as f32, tiling }.run(
        context,
        [&mut outputs[0]],
        workspace,
    );
    Ok(())
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let [normed, summed] = outputs else { unreachable!("the definition has two outputs") };
    Norm { inputs: [args.x, args.residual], weight: args.weight, eps: args.eps as f32, tiling }.run(
        context,
        [normed, summed],
        workspace,
    );
    Ok(())
}

/// Normalises one input, or the rounded sum of two, which is then a second output.
struct Norm<'a, const N: usize> {
    inputs: [View<'a>; N],
    weight: View<'a>,
    eps: f32,
    tiling: &'a NormTiling,
}

impl<const N: usize> Norm<'_, N> {
    fn run(&self, context: &Context, outputs: [&mut ViewMut; N], mut workspace: Arena) {
        let (tiling, dtypes) = (self.tiling, (self.inputs[0].dtype(), self.weight.dtype()));
        context.for_rows_with(tiling.split, outputs, &mut workspace.take_slots(tiling.slots), |rows, outputs, mut slot| {
            let sum = SpanMut::from(slot.take(tiling.kept));
            dispatch!(context.token(), |simd| match dtypes {
                (_, DType::Bf16) if self.weight.len().is_multiple_of(2) => self.rows::<true, _, bf16, bf16>(simd, rows, outputs, sum.cast()),
                (dtype, DType::F32) => with_float!(dtype, T => self.rows::<false, _, T, f32>(simd, rows, outputs, sum.cast())),
                (dtype, _) => with_float!(dtype, T => self.rows::<false, _, T, T>(simd, rows, outputs, sum.cast())),
            })
        });
    }

    /// Each element is read before it is written, so any output may be any input.
    #[inline(always)]
    fn rows<const ZIPPED: bool, S: Simd, T: Float + Element, W: Float + Element>(
        &self,
        simd: S,
        rows: Range<usize>,
        outputs: [RowsMut; N],
        sum: SpanMut<T>,
    ) {
        // SAFETY: each element of an output is stored once, after the last read of the inputs at its place.
        let stream = unsafe { NonTemporal::new(self.tiling.streams) };
        let cached = NonTemporal::off();
        let weight = self.weight.row::<W>(0);
        // Cutting every row to one length leaves the loops a single test for their tails.
        let all = || 0..weight.len();
        for row in rows.clone() {
            let inputs = self.inputs.each_ref().map(|input| input.row::<T>(row).slice(all()));
            let next =
                self.inputs.each_ref().map(|input| input.row::<T>((row + 1).min(rows.end - 1)).as_ptr());
            let outputs = outputs.each_ref().map(|output| output.row::<T>(row).slice(all()));
            let x = if N == 1 { inputs[0] } else { *sum.slice(all()) };
            let prefetch = |at: usize| next.iter().for_each(|row| stream.prefetch(row.wrapping_add(at / 2)));

            let mut squares = [simd.zero(); 2];
            for at in all().step_by(2 * LANES) {
                if let (Some(residual), Some(&summed)) = (inputs.get(1), outputs.get(1)) {
                    let ([a, b], [c, d]) =
                        (inputs[0].load_two::<ZIPPED, S>(simd, at), residual.load_two::<ZIPPED, S>(simd, at));
                    cached.store_two::<ZIPPED, S, T>(simd, sum.slice(all()), at, [a + c, b + d]);
                    stream.store_two::<ZIPPED, S, T>(simd, summed, at, [a + c, b + d]);
                }
                let [a, b] = x.load_two::<ZIPPED, S>(simd, at);
                squares = [a.mul_add(a, squares[0]), b.mul_add(b, squares[1])];
                prefetch(at);
            }
            let mean = (squares[0] + squares[1]).reduce_sum() / weight.len() as f32;
            let scale = simd.splat((mean + self.eps).sqrt().recip());

            for at in all().step_by(2 * LANES) {
                let ([a, b], [c, d]) =
                    (x.load_two::<ZIPPED, S>(simd, at), weight.load_two::<ZIPPED, S>(simd, at));
                stream.store_two::<ZIPPED, S, T>(simd, outputs[0], at, [a * scale * c, b * scale * d]);
                prefetch(weight.len() + at);
            }
        }
    }
}
