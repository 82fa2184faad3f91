//! A token's rows are read side by side, a block of columns at a time, so its sum stays in registers.

use opwright_core::{Arena, Context, DType, Element, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, SpanMut, Vector, dispatch};

use super::sort::for_each_index;
use crate::Unpermute;
use crate::tiling::unpermute::UnpermuteTiling;

/// Vectors in a block: as many as AVX2 can hold beside a weight and a load.
const VECTORS: usize = 4;

pub(crate) fn run(
    args: &Unpermute<View>,
    outputs: &mut [ViewMut],
    tiling: &UnpermuteTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    for_each_index(&args.slots, "slots", args.rows.rows(), "a row", |_, _| ())?;
    context.for_rows(tiling.split, [&mut outputs[0]], |tokens, [out]| {
        with_float!(args.rows.dtype(), T => dispatch!(context.token(), |simd| for token in tokens {
            add_rows::<_, T>(simd, args, token, out.row(token));
        }))
    });
    Ok(())
}

#[inline(always)]
fn add_rows<S: Simd, T: Float + Element>(simd: S, args: &Unpermute<View>, token: usize, out: SpanMut<T>) {
    let slots = args.slots.indices(token);
    let of_type = |dtype| args.weights.as_ref().filter(|weights| weights.dtype() == dtype);
    let wide = of_type(DType::F32).map(|weights| weights.row::<f32>(token));
    let narrow = of_type(T::DTYPE).map(|weights| weights.row::<T>(token));
    for start in (0..out.len()).step_by(VECTORS * LANES) {
        let mut sums = [simd.zero(); VECTORS];
        for choice in 0..args.slots.width() {
            let Ok(row) = usize::try_from(slots.get(choice)) else { continue };
            let weight = simd.splat(match (wide, narrow) {
                (Some(weights), _) => weights.get(choice),
                (_, Some(weights)) => weights.get(choice).widen(),
                _ => 1.0,
            });
            let row = args.rows.row::<T>(row);
            for (i, sum) in sums.iter_mut().enumerate() {
                *sum = row.load(simd, start + i * LANES).mul_add(weight, *sum);
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            out.store(simd, start + i * LANES, sum);
        }
    }
}
