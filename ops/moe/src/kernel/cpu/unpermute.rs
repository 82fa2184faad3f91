//! A token's rows are read side by side, a block of columns at a time, so its sum stays in registers.

use opwright_core::{Arena, Context, DType, Element, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::sort::for_each_index;
use crate::Unpermute;
use crate::tiling::unpermute::UnpermuteTiling;

/// Vectors in a block: as many as AVX2 can hold beside a weight and a load.
const VECTORS: usize = 4;
/// So many terms of a sum are listed once, and not found again for each block. Most slots of a routing map are empty.
const LISTED: usize = 16;

pub(crate) fn run(
    args: &Unpermute<View>,
    outputs: &mut [ViewMut],
    tiling: &UnpermuteTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    unpermute(args, &Addends::default(), &mut outputs[0], tiling, context)
}

/// What joins each token's sum before it is rounded. All have the rows' dtype.
#[derive(Clone, Copy, Default)]
pub struct Addends<'a> {
    /// Each has a row for each token.
    pub residuals: [Option<View<'a>>; 2],
    /// A row for each expert, and the expert of each slot. A slot that is not empty adds its expert's row,
    /// if there is one, with its own weight.
    pub bias: Option<[View<'a>; 2]>,
}

impl<'a> Addends<'a> {
    fn of<T: Float + Element>(
        &self,
        args: &Unpermute<View>,
        token: usize,
    ) -> impl Iterator<Item = (Span<'a, T>, f32)> + Clone {
        let biases = self.bias.iter().flat_map(move |[bias, experts]| {
            (0..experts.width()).filter_map(move |choice| {
                let expert = usize::try_from(experts.indices(token).get(choice)).ok()?;
                let counts = expert < bias.rows() && args.slots.indices(token).get(choice) >= 0;
                counts.then(|| (bias.row(expert), weight::<T>(&args.weights, token, choice)))
            })
        });
        self.residuals.iter().flatten().map(move |residual| (residual.row(token), 1.0)).chain(biases)
    }
}

/// [`unpermute`](crate::unpermute()) with more terms.
pub fn unpermute(
    args: &Unpermute<View>,
    addends: &Addends,
    out: &mut ViewMut,
    tiling: &UnpermuteTiling,
    context: &Context,
) -> Result<()> {
    for_each_index(&args.slots, "slots", args.rows.rows(), "a row", |_, _| ())?;
    context.for_rows(tiling.split, [out], |tokens, [out]| {
        with_float!(args.rows.dtype(), T => dispatch!(context.token(), |simd| for token in tokens {
            let slots = args.slots.indices(token).iter().enumerate();
            let terms = slots.filter_map(|(choice, row)| {
                Some((args.rows.row(row.try_into().ok()?), weight::<T>(&args.weights, token, choice)))
            });
            add_rows::<_, T>(simd, terms.chain(addends.of(args, token)), out.row(token));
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

/// Writes the sum of rows, each given with its weight.
#[inline(always)]
pub(super) fn add_rows<'a, S: Simd, T: Float + Element>(
    simd: S,
    mut terms: impl Iterator<Item = (Span<'a, T>, f32)> + Clone,
    out: SpanMut<T>,
) {
    let mut listed = [(Span::from(&[][..]), 0.0); LISTED];
    let count = listed.iter_mut().zip(&mut terms).map(|(place, term)| *place = term).count();
    for start in (0..out.len()).step_by(VECTORS * LANES) {
        let mut sums = [simd.zero(); VECTORS];
        for &(row, weight) in &listed[..count] {
            add_block(simd, row, start, weight, &mut sums);
        }
        if count == LISTED {
            for (row, weight) in terms.clone() {
                add_block(simd, row, start, weight, &mut sums);
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            out.store(simd, start + i * LANES, sum);
        }
    }
}

#[inline(always)]
fn add_block<S: Simd, T: Float>(
    simd: S,
    row: Span<T>,
    start: usize,
    weight: f32,
    sums: &mut [S::Vector; VECTORS],
) {
    for (i, sum) in sums.iter_mut().enumerate() {
        *sum = row.load(simd, start + i * LANES).mul_add(simd.splat(weight), *sum);
    }
}
