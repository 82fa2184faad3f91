//! Each lane is a token. A tile of logits is transposed once, and from then on the softmax and the
//! searches run down the experts with no horizontal operation, and no branch that depends on a value.
//! A few tokens with a large `k` are ranked one by one instead.

use std::ops::Range;

use opwright_core::{Arena, Context, Element, Result, RowsMut, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, Vector, dispatch, math, prefetch_far};

use crate::tiling::route::{Lanes, MOST_SEARCHES, RouteTiling};
use crate::{Route, Scoring};

/// The key of an expert that is taken, in a dropped group, or padding.
const OUT: f32 = f32::NEG_INFINITY;

pub(crate) fn run(
    args: &Route<View>,
    outputs: &mut [ViewMut],
    tiling: &RouteTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    route(args, args.bias.is_some(), outputs, tiling, context, workspace);
    Ok(())
}

/// With `best_two`, a group counts as the sum of its best two scores, and otherwise as its best. A third
/// output, of `f32` and the logits' shape, gets every score.
pub fn route(
    args: &Route<View>,
    best_two: bool,
    outputs: &mut [ViewMut],
    tiling: &RouteTiling,
    context: &Context,
    mut workspace: Arena,
) {
    let [weights, ids, all @ ..] = outputs else { unreachable!("there are two outputs or three") };
    let (slots, count) = (&mut workspace.take_slots(tiling.slots), args.logits.rows());
    context.for_tiles_with(tiling.split, LANES, [weights, ids], slots, |rows, [weights, ids], mut slot| {
        let mut tile = Tile {
            keys: slot.take(tiling.keys),
            scores: slot.take(tiling.scores),
            ratings: slot.take(tiling.ratings),
            ranked: slot.take(tiling.ranked),
        };
        dispatch!(context.token(), |simd| for first in rows.step_by(LANES) {
            let tokens = first..count.min(first + LANES);
            with_float!(args.logits.dtype(), T => tile.load::<_, T>(simd, &args.logits, tokens.clone()));
            tile.score(simd, args, best_two);
            if let Some(all) = all.first() {
                for (lane, token) in tokens.clone().enumerate() {
                    // SAFETY: the output is borrowed exclusively, and this token is this task's alone.
                    let row = unsafe { all.claim_row::<f32>(token) };
                    tile.scores.iter().enumerate().for_each(|(expert, scores)| row.set(expert, scores[lane]));
                }
            }
            if args.keep_groups < args.groups {
                tile.drop_groups(simd, args, best_two);
            }
            tile.choose(simd, args, tokens, &weights, &ids);
        })
    });
}

/// See [`RouteTiling`] for the fields.
struct Tile<'a> {
    keys: &'a mut [Lanes],
    scores: &'a mut [Lanes],
    ratings: &'a mut [Lanes],
    ranked: &'a mut [[f32; 2]],
}

impl Tile<'_> {
    /// Transposes the logits into `keys`. Spare lanes repeat the last token.
    #[inline(always)]
    fn load<S: Simd, T: Float + Element>(&mut self, simd: S, logits: &View, tokens: Range<usize>) {
        let rows: [_; LANES] =
            std::array::from_fn(|lane| logits.row::<T>((tokens.start + lane).min(tokens.end - 1)));
        let next_tile =
            logits.strides().iter().rev().nth(1).map_or(0, |row| row.wrapping_mul(LANES as isize));
        for (index, keys) in self.keys.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let mut square = [simd.zero(); LANES];
            for (vector, row) in square.iter_mut().zip(&rows) {
                *vector = row.load(simd, index * LANES);
                // Sixteen short streams defeat the hardware, so the next tile is asked for here.
                prefetch_far(row.as_ptr().wrapping_add(index * LANES).wrapping_offset(next_tile));
            }
            Vector::transpose(&mut square);
            for (key, vector) in keys.iter_mut().zip(square) {
                *key = vector.to_array();
            }
        }
    }

    /// Fills `scores`, and turns the logits in `keys` into what is ranked.
    #[inline(always)]
    fn score<S: Simd>(&mut self, simd: S, args: &Route<View>, ranks_scores: bool) {
        let (keys, padding) = self.keys.split_at_mut(self.scores.len());
        padding.fill([OUT; LANES]);
        let mut factor = simd.splat(1.0);
        match args.scoring {
            Scoring::Softmax => {
                let (mut greatest, mut sum) = (simd.splat(f32::NEG_INFINITY), simd.zero());
                for &logit in &*keys {
                    greatest = simd.vector(logit).max(greatest);
                }
                for (score, &logit) in self.scores.iter_mut().zip(&*keys) {
                    let power = math::exp(simd, simd.vector(logit) - greatest);
                    (*score, sum) = (power.to_array(), sum + power);
                }
                factor = factor / sum;
            }
            Scoring::Sigmoid => {
                for (score, &logit) in self.scores.iter_mut().zip(&*keys) {
                    *score = math::sigmoid(simd, simd.vector(logit)).to_array();
                }
            }
        }
        for (key, score) in keys.iter_mut().zip(&mut *self.scores) {
            (*key, *score) = (eligible(simd, simd.vector(*key)), (simd.vector(*score) * factor).to_array());
        }
        if let Some(bias) = &args.bias {
            let experts = keys.iter_mut().zip(&*self.scores);
            with_float!(bias.dtype(), T => for ((key, &score), bias) in experts.zip(bias.row::<T>(0).iter()) {
                *key = eligible(simd, simd.vector(score) + simd.splat(bias.widen()));
            });
        } else if ranks_scores {
            for (key, &score) in keys.iter_mut().zip(&*self.scores) {
                *key = eligible(simd, simd.vector(score));
            }
        }
    }

    #[inline(always)]
    fn drop_groups<S: Simd>(&mut self, simd: S, args: &Route<View>, best_two: bool) {
        let (size, out) = (self.scores.len() / args.groups, simd.splat(OUT));
        let keys = &mut self.keys[..self.scores.len()];
        self.ratings.fill([OUT; LANES]);
        for (rating, group) in self.ratings.iter_mut().zip(keys.chunks(size)) {
            let (mut first, mut second) = (out, out);
            for &key in group {
                (first, second) = (first.max(simd.vector(key)), second.max(first.min(simd.vector(key))));
            }
            *rating = eligible(simd, if best_two && size > 1 { first + second } else { first });
        }
        for _ in 0..args.keep_groups {
            for (lane, group) in find_best(simd, self.ratings).into_iter().enumerate() {
                self.ratings[group as usize][lane] = OUT;
            }
        }
        for (&rating, group) in self.ratings.iter().zip(keys.chunks_mut(size)) {
            let kept = simd.vector(rating).equal(out);
            for key in group {
                *key = Vector::select(kept, simd.vector(*key), out).to_array();
            }
        }
    }

    #[inline(always)]
    fn choose<S: Simd>(
        &mut self,
        simd: S,
        args: &Route<View>,
        tokens: Range<usize>,
        weights: &RowsMut,
        ids: &RowsMut,
    ) {
        let token = |lane: usize| (tokens.start + lane).min(tokens.end - 1);
        let rows: [_; LANES] =
            std::array::from_fn(|lane| (weights.row::<f32>(token(lane)), ids.row::<i32>(token(lane))));
        let rows = &rows[..tokens.len()];
        let mut sums = [0.0; LANES];
        let mut assign = |lane: usize, choice: usize, expert: usize| {
            let (weights, ids) = rows[lane];
            let score = self.scores[expert][lane];
            sums[lane] += score;
            weights.set(choice, score);
            ids.set(choice, expert as i32);
        };
        if args.k > MOST_SEARCHES * rows.len() {
            for lane in 0..rows.len() {
                for (choice, &[_, expert]) in
                    select_best(self.keys, lane, args.k, self.ranked).iter().enumerate()
                {
                    assign(lane, choice, expert as usize);
                }
            }
        } else {
            for choice in 0..args.k {
                for (lane, &expert) in find_best(simd, self.keys)[..rows.len()].iter().enumerate() {
                    self.keys[expert as usize][lane] = OUT;
                    assign(lane, choice, expert as usize);
                }
            }
        }
        if args.renormalize || args.scale != 1.0 {
            for ((weights, _), sum) in rows.iter().zip(sums) {
                let sum = sum + args.eps as f32;
                let divisor = simd.splat(if args.renormalize && sum != 0.0 { sum } else { 1.0 });
                for at in (0..args.k).step_by(LANES) {
                    weights.store(simd, at, weights.load(simd, at) / divisor * simd.splat(args.scale as f32));
                }
            }
        }
    }
}

/// Raises NaN and minus infinity to the lowest finite number, so that they still beat [`OUT`].
#[inline(always)]
fn eligible<S: Simd>(simd: S, key: S::Vector) -> Lanes {
    key.max(simd.splat(f32::MIN)).to_array()
}

/// The `k` greatest keys of one lane with their positions, in the order in which [`find_best`] would find them.
fn select_best<'a>(keys: &[Lanes], lane: usize, k: usize, ranked: &'a mut [[f32; 2]]) -> &'a [[f32; 2]] {
    for (position, (entry, key)) in ranked.iter_mut().zip(keys).enumerate() {
        // Adding zero makes -0 tie with 0.
        *entry = [key[lane] + 0.0, position as f32];
    }
    let best_first = |[key, position]: &[f32; 2], [other_key, other_position]: &[f32; 2]| {
        other_key.total_cmp(key).then(position.total_cmp(other_position))
    };
    ranked.select_nth_unstable_by(k - 1, best_first);
    ranked[..k].sort_unstable_by(best_first);
    &ranked[..k]
}

/// The first position of the greatest key in each lane. Keys come in fours, and none is NaN.
#[inline(always)]
fn find_best<S: Simd>(simd: S, keys: &[Lanes]) -> [u32; LANES] {
    /// Each is a key and its position. The earlier one wins a tie.
    #[inline(always)]
    fn better<V: Vector>(early: (V, V), late: (V, V)) -> (V, V) {
        (late.0.max(early.0), V::select(early.0.less(late.0), late.1, early.1))
    }
    let (mut best, mut start) = ((simd.splat(OUT), simd.zero()), simd.zero());
    // Four keys play among themselves first, which shortens the chain that runs through `best`.
    for &[a, b, c, d] in keys.as_chunks::<4>().0 {
        let low = better((simd.vector(a), simd.splat(0.0)), (simd.vector(b), simd.splat(1.0)));
        let high = better((simd.vector(c), simd.splat(2.0)), (simd.vector(d), simd.splat(3.0)));
        let (key, offset) = better(low, high);
        (best, start) = (better(best, (key, start + offset)), start + simd.splat(4.0));
    }
    // SAFETY: positions are whole numbers below 2^24.
    best.1.to_array().map(|position| unsafe { position.to_int_unchecked() })
}
