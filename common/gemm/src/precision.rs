//! What a product may give up for speed, if each run of its operands along the sum is scaled by a step of its own.
//!
//! A step that followed from a run's greatest value would leave 23 bits for both operands, if an integer sum is to fit
//! 32. It follows from the run's 2-norm instead: by the Cauchy-Schwarz inequality, no sum then exceeds the product of
//! the two norms. Equal norms also keep one operand from drowning the other where Winograd's inner product adds them.

use opwright_simd::{Simd, Vector};

/// The words of 32 bits that share a step.
pub(crate) const RUN_WORDS: usize = 128;
/// The values of `i16` in them.
pub(crate) const LONGEST_RUN: usize = 2 * RUN_WORDS;
/// The greatest norm in steps. Rounding adds at most 8 to it, and its square is then below 2^31.
const MOST_NORM: f32 = 46_300.0;
/// Outside these magnitudes, squares could vanish or overflow.
const SQUARABLE: [f32; 2] = [1e-15, 1e15];
/// In Winograd's inner product of `f32`, as a share of the run's norm.
const WINOGRAD_ERROR: f64 = 1e-6;

/// How exact an [`UnpackedProduct`](crate::UnpackedProduct) has to be. A processor may do better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Each term is rounded relative to itself.
    Exact,
    /// Sums of `f32` are rounded relative to the norms of their runs, as Winograd's inner product needs.
    Winograd,
    /// Both operands are rounded to 16-bit integers, whose dot products are twice as fast as `f32`'s. A value moves by
    /// about 1e-4 of its run's root mean square, which is a tenth of bf16's error.
    Int16,
}

/// One side of a product.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Rows,
    Weight,
}

impl Operand {
    /// Its greatest integer. The two add up to an `i16`, and rows get the greater share for their outliers.
    pub(crate) const fn most_magnitude(self) -> f32 {
        match self {
            Self::Rows => 21_800.0,
            Self::Weight => 10_900.0,
        }
    }
}

impl Precision {
    /// The coarsest that these options of an operator allow.
    pub fn allowing(int16: bool, winograd: bool) -> Self {
        match (int16, winograd) {
            (true, _) => Self::Int16,
            (false, true) => Self::Winograd,
            (false, false) => Self::Exact,
        }
    }

    /// The values that share a step.
    pub(crate) fn run(self) -> usize {
        if self == Self::Int16 { LONGEST_RUN } else { RUN_WORDS }
    }

    /// The most by which a value moves, in a run of these magnitudes.
    pub(crate) fn error_bound(self, operand: Operand, magnitudes: impl Iterator<Item = f64> + Clone) -> f64 {
        let greatest = magnitudes.clone().fold(0.0, f64::max);
        let is_squarable = (2.0 * f64::from(SQUARABLE[0])..f64::from(SQUARABLE[1]) / 2.0).contains(&greatest);
        let norm = if is_squarable {
            magnitudes.map(|x| x * x).sum::<f64>().sqrt()
        } else {
            LONGEST_RUN.isqrt() as f64 * greatest
        };
        let step = (norm / f64::from(MOST_NORM)).max(f32::MIN_POSITIVE.into());
        match self {
            Self::Exact => 0.0,
            Self::Winograd => WINOGRAD_ERROR * f64::from(MOST_NORM) * step,
            Self::Int16 => 0.51 * step.max(greatest / f64::from(operand.most_magnitude())),
        }
    }
}

/// The least step that bounds the norm of each lane's run, from its greatest magnitude and the sum of its squares. It
/// is NaN if that is.
#[inline(always)]
pub(crate) fn step<S: Simd>(simd: S, greatest: S::Vector, squares: S::Vector) -> S::Vector {
    let mut norms = squares.to_array();
    for norm in &mut norms {
        *norm = norm.sqrt();
    }
    let by_norm = simd.vector(norms) * simd.splat(MOST_NORM.recip());
    let by_bound = greatest * simd.splat(LONGEST_RUN.isqrt() as f32 / MOST_NORM);
    let is_squarable = greatest.max(simd.splat(SQUARABLE[0])).min(simd.splat(SQUARABLE[1])).equal(greatest);
    let step = Vector::select(is_squarable, by_norm, by_bound);
    Vector::select(squares.equal(squares), step.max(simd.splat(f32::MIN_POSITIVE)), squares)
}
