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
            let slots = args.slots.indices(token).iter().enumerate();
            let terms = slots.filter_map(|(choice, row)| Some((row.try_into().ok()?, weight::<T>(&args.weights, token, choice))));
            add_rows::<_, T>(simd, &args.rows, terms, out.row(token));
        }))
    });
    Ok(())
}

/// A slot's weight, which is of `T` or `f32`.
#[inline(always)]
pub(super) fn weight<T: Float + Element>(weights: &Option<View>, token: usize, choice: usize) -> f32 {
    match weights {
        Some(weights) if weights.dtype() == DType::F32 => weights.get(token, choice),
        Some(weights) => weights.get::<T>(token, choice).widen(),
        None => 1.0,
    }
}

/// Writes the sum of some of `rows`, each given with its weight.
#[inline(always)]
pub(super) fn add_rows<S: Simd, T: Float + Element>(
    simd: S,
    rows: &View,
    terms: impl Iterator<Item = (usize, f32)> + Clone,
    out: SpanMut<T>,
) {
    for start in (0..out.len()).step_by(VECTORS * LANES) {
        let mut sums = [simd.zero(); VECTORS];
        for (row, weight) in terms.clone() {
            let (row, weight) = (rows.row::<T>(row), simd.splat(weight));
            for (i, sum) in sums.iter_mut().enumerate() {
                *sum = row.load(simd, start + i * LANES).mul_add(weight, *sum);
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            out.store(simd, start + i * LANES, sum);
        }
    }
}
