//! Two passes over each group of a row. The gate's function is computed once, in whichever pass needs it.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, Result, RowsMut, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, NonTemporal, Simd, SpanMut, Vector, dispatch, math};

use crate::tiling::NormTiling;
use crate::{GatedRmsNorm, NormGate};

pub(crate) fn run(
    args: &GatedRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let mut slots = workspace.take_slots(tiling.slots);
    context.for_rows_with(tiling.split, [&mut outputs[0]], &mut slots, |rows, [out], mut slot| {
        let task = Task {
            args,
            rows,
            out,
            gated: SpanMut::from(slot.take(tiling.kept)).cast(),
            streams: tiling.streams,
        };
        with_float!(args.x.dtype(), T => dispatch!(context.token(), |simd| match args.weight.dtype() {
            DType::F32 => task.run::<_, T, f32>(simd),
            _ => task.run::<_, T, T>(simd),
        }))
    });
    Ok(())
}

struct Task<'a> {
    args: &'a GatedRmsNorm<View<'a>>,
    rows: Range<usize>,
    out: RowsMut<'a>,
    /// With `gate_first`, room for a group times its gate.
    gated: SpanMut<'a, f32>,
    streams: bool,
}

impl Task<'_> {
    /// Each element is read before it is written, so the output may be either input.
    #[inline(always)]
    fn run<S: Simd, T: Float + Element, W: Float + Element>(&self, simd: S) {
        let GatedRmsNorm { x, gate, weight, eps, gate_first, group_size, activation } = self.args;
        // SAFETY: each element of the output is stored once, after the last read of the inputs at its place.
        let stream = unsafe { NonTemporal::new(self.streams) };
        let weight = weight.row::<W>(0);
        let size = group_size.unwrap_or(weight.len());
        for row in self.rows.clone() {
            let (x, gate, out) = (x.row::<T>(row), gate.row::<T>(row), self.out.row::<T>(row));
            for start in (0..weight.len()).step_by(size) {
                let group = || start..start + size;
                let (x, gate, weight, out) =
                    (x.slice(group()), gate.slice(group()), weight.slice(group()), out.slice(group()));

                let mut squares = simd.zero();
                for at in (0..size).step_by(LANES) {
                    let mut value = stream.load(simd, x, at);
                    if *gate_first {
                        value = value * activation.apply(simd, stream.load(simd, gate, at));
                        self.gated.store(simd, at, value);
                    }
                    squares = value.mul_add(value, squares);
                }
                let scale = simd.splat((squares.reduce_sum() / size as f32 + *eps as f32).sqrt().recip());

                for at in (0..size).step_by(LANES) {
                    let value = match gate_first {
                        true => self.gated.load(simd, at) * scale,
                        false => {
                            x.load(simd, at) * scale * activation.apply(simd, stream.load(simd, gate, at))
                        }
                    };
                    stream.store(simd, out, at, value * weight.load(simd, at));
                }
            }
        }
    }
}

impl NormGate {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, x: S::Vector) -> S::Vector {
        match self {
            Self::Silu => math::silu(simd, x),
            Self::Sigmoid => math::sigmoid(simd, x),
        }
    }
}
