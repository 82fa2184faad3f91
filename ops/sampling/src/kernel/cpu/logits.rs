//! The vector passes over one row of logits.

use std::ops::Range;

use opwright_core::{Element, Token, View, with_float};
use opwright_simd::{Float, LANES, Simd, Span, Vector, dispatch, math};

use super::candidates::Candidates;
use crate::kernel::temperature::InverseTemperature;
use crate::tiling::sample::BLOCK;

/// Turns logits into *weights*: their probabilities over that of the likeliest token.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    greatest: f32,
    temperature: f64,
    inverse: InverseTemperature,
}

impl Softmax {
    pub(super) fn new(greatest: f32, temperature: f64) -> Self {
        Self { greatest, temperature, inverse: InverseTemperature::new(temperature) }
    }

    #[inline(always)]
    pub(super) fn weights<S: Simd>(self, simd: S, logits: S::Vector) -> S::Vector {
        let InverseTemperature { prescale, factor, postscale } = self.inverse;
        let difference = logits.mul_add(simd.splat(prescale), simd.splat(-self.greatest * prescale));
        math::exp(simd, difference * simd.splat(factor) * simd.splat(postscale))
    }

    /// A logit below all that have this weight or more. It aims at half the weight, which covers any rounding.
    pub(super) fn floor(self, weight: f64) -> f32 {
        (f64::from(self.greatest) + self.temperature * (weight / 2.0).ln()) as f32
    }
}

/// A row of any floating type.
pub(super) struct Logits<'a> {
    token: Token,
    all: &'a View<'a>,
    row: usize,
    /// The greatest logit of each block.
    pub(super) maxima: &'a [f32],
    pub(super) greatest: f32,
}

impl<'a> Logits<'a> {
    /// Makes the first pass. Returns `None` if the row has NaN or +inf, or nothing but -inf.
    pub(super) fn scan(token: Token, all: &'a View<'a>, row: usize, maxima: &'a mut [f32]) -> Option<Self> {
        let greatest = with_float!(all.dtype(), T => dispatch!(token, |simd| find_maxima::<_, T>(simd, all.row(row), maxima)));
        greatest.is_finite().then_some(Self { token, all, row, maxima, greatest })
    }

    pub(super) fn len(&self) -> usize {
        self.all.width()
    }

    pub(super) fn first_greatest(&self) -> usize {
        let block = self.maxima.iter().position(|&maximum| maximum == self.greatest);
        let mut ids = block.expect("some block has the greatest logit") * BLOCK..self.len();
        let found = with_float!(self.all.dtype(), T => {
            let logits = self.all.row::<T>(self.row);
            ids.find(|&id| logits.get(id).to_f64() == f64::from(self.greatest))
        });
        found.expect("a block has its own maximum")
    }

    /// Sums each block's weights, but for those below `least_weight`, and returns the total.
    pub(super) fn weigh_blocks(&self, softmax: Softmax, least_weight: f32, masses: &mut [f32]) -> f64 {
        with_float!(self.all.dtype(), T => dispatch!(self.token, |simd| {
            let logits = self.all.row::<T>(self.row);
            for (block, mass) in masses.iter_mut().enumerate() {
                let mut sum = simd.zero();
                for vector in load_block(simd, logits, block) {
                    let weights = softmax.weights(simd, vector);
                    sum = sum + Vector::select(weights.less(simd.splat(least_weight)), simd.zero(), weights);
                }
                *mass = sum.reduce_sum();
            }
        }));
        masses.iter().copied().map(f64::from).sum()
    }

    /// Replaces the candidates with the tokens of `blocks` whose logits are finite and at least `floor`.
    pub(super) fn list(&self, blocks: Range<usize>, floor: f32, candidates: &mut Candidates) {
        let floor = floor.max(f32::MIN);
        candidates.clear();
        with_float!(self.all.dtype(), T => dispatch!(self.token, |simd| {
            let logits = self.all.row::<T>(self.row);
            for block in blocks {
                if self.maxima[block] < floor {
                    continue;
                }
                let vectors = load_block(simd, logits, block);
                for (index, vector) in vectors.into_iter().enumerate() {
                    let lanes = vector.to_array();
                    let mut wanted = !lanes_below(simd, vector, floor);
                    while wanted != 0 {
                        let lane = wanted.trailing_zeros() as usize;
                        candidates.push(block * BLOCK + index * LANES + lane, lanes[lane]);
                        wanted &= wanted - 1;
                    }
                }
            }
        }));
    }
}

/// Returns the greatest of them all, or NaN if a logit is NaN.
#[inline(always)]
fn find_maxima<S: Simd, T: Float>(simd: S, logits: Span<T>, maxima: &mut [f32]) -> f32 {
    let mut greatest = simd.splat(f32::NEG_INFINITY);
    // `max` may drop a NaN, and a sum cannot. Its terms are not negative, so infinities do not make one.
    let mut probe = simd.zero();
    for (block, maximum) in maxima.iter_mut().enumerate() {
        let [a, b, c, d] = load_block(simd, logits, block);
        let zero = simd.zero();
        probe = probe + ((zero.max(a) + zero.max(b)) + (zero.max(c) + zero.max(d)));
        let highest = a.max(b).max(c.max(d));
        greatest = highest.max(greatest);
        *maximum = highest.reduce_max();
    }
    if probe.reduce_sum().is_nan() { f32::NAN } else { greatest.reduce_max() }
}

/// Lanes past the end of the row are -inf.
#[inline(always)]
fn load_block<S: Simd, T: Float>(simd: S, logits: Span<T>, block: usize) -> [S::Vector; BLOCK / LANES] {
    let start = block * BLOCK;
    let mut vectors = [simd.splat(f32::NEG_INFINITY); BLOCK / LANES];
    if start + BLOCK <= logits.len() {
        let whole = logits.slice(start..start + BLOCK);
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = whole.load(simd, index * LANES);
        }
        return vectors;
    }
    for (index, vector) in vectors.iter_mut().enumerate() {
        let at = start + index * LANES;
        let inside = simd.lane_numbers().less(simd.splat(logits.len().saturating_sub(at) as f32));
        *vector = Vector::select(inside, logits.load(simd, at), *vector);
    }
    vectors
}

/// A bit for each lane.
#[inline(always)]
fn lanes_below<S: Simd>(simd: S, vector: S::Vector, floor: f32) -> u16 {
    S::Vector::bits(vector.less(simd.splat(floor)))
}
