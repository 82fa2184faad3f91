//! Rounding both operands of a product to 16-bit integers, whose dot products are twice as fast as `f32`'s.
//!
//! Each run of [`RUN`] values along the sum has a step of its own. A step that followed from the run's greatest value
//! would leave 23 bits for both operands, if the sum is to fit 32. It follows from the run's 2-norm instead: by the
//! Cauchy-Schwarz inequality, no sum then exceeds the product of the two norms. The error of a value is about 1e-4 of
//! the run's root mean square, which is a tenth of bf16's.

use opwright_simd::{Simd, Vector};

/// The values that share a step.
pub(crate) const RUN: usize = 256;
/// The greatest norm in steps. Rounding adds at most 8 to it, and its square is then below 2^31.
const MOST_NORM: f32 = 46_300.0;
const MOST_MAGNITUDE: f32 = 32_700.0;
/// Outside these magnitudes, squares could vanish or overflow.
const SQUARABLE: [f32; 2] = [1e-15, 1e15];

/// The step of each lane's run, from its greatest magnitude and the sum of its squares. It is NaN if that is.
#[inline(always)]
pub(crate) fn step<S: Simd>(simd: S, greatest: S::Vector, squares: S::Vector) -> S::Vector {
    let mut norms = squares.to_array();
    for norm in &mut norms {
        *norm = norm.sqrt();
    }
    let by_norm = simd.vector(norms) * simd.splat(MOST_NORM.recip());
    let by_bound = greatest * simd.splat(RUN.isqrt() as f32 / MOST_NORM);
    let is_squarable = greatest.max(simd.splat(SQUARABLE[0])).min(simd.splat(SQUARABLE[1])).equal(greatest);
    let step =
        Vector::select(is_squarable, by_norm.max(greatest * simd.splat(MOST_MAGNITUDE.recip())), by_bound);
    Vector::select(squares.equal(squares), step.max(simd.splat(f32::MIN_POSITIVE)), squares)
}

/// The most by which a value moves, in a run of these magnitudes.
pub(crate) fn error_bound(magnitudes: impl Iterator<Item = f64> + Clone) -> f64 {
    let greatest = magnitudes.clone().fold(0.0, f64::max);
    let is_squarable = (2.0 * f64::from(SQUARABLE[0])..f64::from(SQUARABLE[1]) / 2.0).contains(&greatest);
    let norm = if is_squarable {
        magnitudes.map(|x| x * x).sum::<f64>().sqrt()
    } else {
        RUN.isqrt() as f64 * greatest
    };
    0.51 * (norm / f64::from(MOST_NORM))
        .max(greatest / f64::from(MOST_MAGNITUDE))
        .max(f32::MIN_POSITIVE.into())
}
