//! The tokens that may still be drawn, and the filters on them. Each filter takes linear time, whatever the logits.

use opwright_core::{Arena, Token};
use opwright_simd::{LANES, Span, SpanMut, dispatch};

use super::logits::Softmax;
use crate::tiling::sample::CandidateRegions;

/// A list in the order of the ids. A filter drops a token by setting its weight to zero.
pub(super) struct Candidates<'a> {
    len: usize,
    ids: &'a mut [u32],
    logits: &'a mut [f32],
    /// Scratch memory, until [`Candidates::weigh`] fills it.
    weights: &'a mut [f32],
    ranks: &'a mut [u64],
}

impl<'a> Candidates<'a> {
    pub(super) fn new(regions: &CandidateRegions, slot: &mut Arena<'a>) -> Self {
        Self {
            len: 0,
            ids: slot.take(regions.ids),
            logits: slot.take(regions.logits),
            weights: slot.take(regions.weights),
            ranks: slot.take(regions.ranks),
        }
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    #[inline(always)]
    pub(super) fn push(&mut self, id: usize, logit: f32) {
        self.ids[self.len] = id as u32;
        self.logits[self.len] = logit;
        self.len += 1;
    }

    /// Removes those below the `k`th greatest logit. It comes before [`Candidates::weigh`].
    pub(super) fn keep_top_k(&mut self, k: usize) {
        let least = kth_greatest(&self.logits[..self.len], k, self.weights);
        for place in 0..std::mem::take(&mut self.len) {
            if self.logits[place] >= least {
                self.push(self.ids[place] as usize, self.logits[place]);
            }
        }
    }

    pub(super) fn weigh(&mut self, token: Token, softmax: Softmax) {
        let logits = Span::from(&self.logits[..self.len]);
        let weights = SpanMut::from(&mut self.weights[..self.len]);
        dispatch!(token, |simd| for at in (0..logits.len()).step_by(LANES) {
            weights.store(simd, at, softmax.weights(simd, logits.load(simd, at)));
        });
    }

    /// The sum of the weights.
    pub(super) fn mass(&self) -> f64 {
        self.weights[..self.len].iter().copied().map(f64::from).sum()
    }

    /// Keeps the likeliest token, and each other while those that rank before it weigh less than `mass`.
    pub(super) fn keep_mass(&mut self, mut mass: f64) {
        let logits = &self.logits[..self.len];
        let mut undecided = &mut self.ranks[..self.len];
        for (place, to) in undecided.iter_mut().enumerate() {
            *to = rank(logits[place], place);
        }
        // A quickselect by weight. The first in rank of the undecided is always kept, so the one that is left is the last.
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            undecided.select_nth_unstable(half);
            let (better, worse) = undecided.split_at_mut(half);
            let better_mass: f64 = better.iter().map(|&rank| f64::from(self.weights[place_of(rank)])).sum();
            if better_mass < mass {
                mass -= better_mass;
                undecided = worse;
            } else {
                undecided = better;
            }
        }
        let last_kept = undecided[0];
        for (place, (weight, &logit)) in self.weights.iter_mut().zip(logits).enumerate() {
            *weight = if rank(logit, place) <= last_kept { *weight } else { 0.0 };
        }
    }

    pub(super) fn drop_below(&mut self, least_weight: f32) {
        for weight in &mut self.weights[..self.len] {
            *weight = if *weight < least_weight { 0.0 } else { *weight };
        }
    }

    /// The id at which the sum of the weights passes `target`.
    pub(super) fn draw(&self, target: f64) -> usize {
        self.ids[invert_cdf(&self.weights[..self.len], target).0] as usize
    }
}

/// Where the sum of `weights` passes `target`, and what is left of the target before that weight. It never picks
/// a weight of zero: if rounding leaves the sum short, it picks the last other one.
pub(super) fn invert_cdf(weights: &[f32], target: f64) -> (usize, f64) {
    let mut sum = 0.0;
    for (index, &weight) in weights.iter().enumerate() {
        let before = sum;
        sum += f64::from(weight);
        if sum > target {
            return (index, target - before);
        }
    }
    (weights.iter().rposition(|&weight| weight > 0.0).expect("some token is kept"), f64::INFINITY)
}

/// The `k`th greatest of `values`, counting from one, or -inf if there are fewer.
pub(super) fn kth_greatest(values: &[f32], k: usize, scratch: &mut [f32]) -> f32 {
    let Some(index) = values.len().checked_sub(k) else { return f32::NEG_INFINITY };
    let scratch = &mut scratch[..values.len()];
    scratch.copy_from_slice(values);
    *scratch.select_nth_unstable_by(index, f32::total_cmp).1
}

/// A key that is less for a greater logit and, among equal ones, for an earlier place in the list.
fn rank(logit: f32, place: usize) -> u64 {
    // Adding zero makes -0 equal to 0. The bits of negative numbers already grow as the numbers fall.
    let bits = (logit + 0.0).to_bits();
    let descending = if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits };
    u64::from(descending) << 32 | place as u64
}

fn place_of(rank: u64) -> usize {
    rank as u32 as usize
}
