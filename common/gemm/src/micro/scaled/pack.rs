//! Bringing a run of floats into steps, with its correction.

use opwright_core::Token;
use opwright_simd::{IntSimd, LANES, Simd, SpanMut, Vector, dispatch, math};

use super::word::{TwoI16, Word};
use super::{CORRECTION, RightRun, STEP, ScaledKernel};
use crate::precision::{self, Operand};
use crate::tile::Line;

impl ScaledKernel {
    /// Writes a [`LeftRun`](super::LeftRun) of so many words. `floats` ends in zeros.
    #[inline(always)]
    pub(crate) fn pack_row<S: IntSimd>(self, simd: S, floats: &[Line], words: usize, to: SpanMut<f32>) {
        let (greatest, squares) = magnitudes(simd, floats);
        let (greatest, squares) = (simd.splat(greatest.reduce_max()), simd.splat(squares.reduce_sum()));
        let (step, inverse) = self.step(simd, Operand::Rows, greatest, squares);
        for (line, &floats) in floats.iter().enumerate() {
            let scaled = simd.vector(floats) * inverse;
            if self == Self::WinogradF32 {
                to.store(simd, line * LANES, scaled);
            } else {
                let mut narrow = [0i16; LANES];
                for (narrow, code) in narrow.iter_mut().zip(math::round_to_integers(simd, scaled)) {
                    *narrow = code as i16;
                }
                to.cast().set(line, narrow);
            }
        }
        to.store(simd, STEP, step);
        match self {
            Self::Int16 => {}
            Self::WinogradInt16 => correct_row::<S, TwoI16>(simd, words, to),
            Self::WinogradF32 => correct_row::<S, f32>(simd, words, to),
        }
    }

    /// `floats` has a line for each k of whole words.
    pub(crate) fn pack_panel(self, token: Token, floats: &[Line], to: &mut RightRun) {
        dispatch!(token, |simd| {
            let (greatest, squares) = magnitudes(simd, floats);
            let (step, inverse) = self.step(simd, Operand::Weight, greatest, squares);
            if self == Self::WinogradF32 {
                for (to, &floats) in to.iter_mut().zip(floats) {
                    *to = (simd.vector(floats) * inverse).to_array();
                }
            } else {
                for (to, &[even, odd]) in to.iter_mut().zip(floats.as_chunks().0) {
                    let even = math::round_to_ints(simd, simd.vector(even) * inverse);
                    let odd = math::round_to_ints(simd, simd.vector(odd) * inverse);
                    *to = simd.as_floats(odd << 16 | even & simd.splat_int(0xffff)).to_array();
                }
            }
            to[STEP] = step.to_array();
            match self {
                Self::Int16 => {}
                Self::WinogradInt16 => correct_panel::<_, TwoI16>(simd, floats.len() / 2, to),
                Self::WinogradF32 => correct_panel::<_, f32>(simd, floats.len(), to),
            }
        });
    }

    /// The step of each lane's run, and the factor that brings its values into steps.
    #[inline(always)]
    fn step<S: IntSimd>(
        self,
        simd: S,
        operand: Operand,
        greatest: S::Vector,
        squares: S::Vector,
    ) -> (S::Vector, S::Vector) {
        const EXPONENT: i32 = 0x7f80_0000;
        let least = precision::step(simd, greatest, squares);
        if self == Self::WinogradF32 {
            // A power of two rounds nothing. A run of zeros must not leave the other operand's rounding in the sum.
            let step = simd.as_floats(simd.as_ints(least) & simd.splat_int(EXPONENT));
            return (Vector::select(greatest.equal(simd.zero()), greatest, step), simd.splat(1.0) / step);
        }
        let fitting = least.max(greatest * simd.splat(operand.most_magnitude().recip()));
        let step = Vector::select(least.equal(least), fitting, least);
        (step, simd.splat(1.0) / step)
    }
}

/// In each lane, the greatest magnitude and the sum of the squares.
#[inline(always)]
fn magnitudes<S: Simd>(simd: S, lines: &[Line]) -> (S::Vector, S::Vector) {
    // Two chains, as each step waits for the one before.
    let mut greatest = [simd.zero(); 2];
    let mut squares = [simd.zero(); 2];
    let (pairs, last) = lines.as_chunks::<2>();
    for pair in pairs.iter().chain(&[[last.first().copied().unwrap_or_default(), [0.0; LANES]]]) {
        for chain in 0..2 {
            let value = simd.vector(pair[chain]);
            greatest[chain] = value.max(simd.zero() - value).max(greatest[chain]);
            squares[chain] = value.mul_add(value, squares[chain]);
        }
    }
    (greatest[0].max(greatest[1]), squares[0] + squares[1])
}

/// A row's correction is kept negative, so that one subtraction starts a sum.
#[inline(always)]
fn correct_row<S: IntSimd, W: Word>(simd: S, words: usize, run: SpanMut<f32>) {
    let pairs = words / 3;
    let (first, second) = (run.slice(0..pairs), run.slice(pairs..2 * pairs));
    let mut sums = simd.zero();
    for at in (0..pairs).step_by(LANES) {
        sums = W::mul_add(simd, first.load(simd, at), second.load(simd, at), sums);
    }
    run.set(CORRECTION, W::reduce_sums(simd, W::subtract_sums(simd, simd.zero(), sums)));
}

#[inline(always)]
fn correct_panel<S: IntSimd, W: Word>(simd: S, words: usize, run: &mut RightRun) {
    let pairs = words / 3;
    let mut sums = simd.zero();
    for (&first, &second) in run[..pairs].iter().zip(&run[pairs..]) {
        sums = W::mul_add(simd, simd.vector(first), simd.vector(second), sums);
    }
    run[CORRECTION] = sums.to_array();
}
