//! The choice of blocks. Where rounding may decide a place, it may hold anything between its contenders.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, unit_roundoff};

use super::{Query, queries, sequence};
use crate::host::spec::Batch;
use crate::host::top_blocks::{LowerRanking, Ranking};

pub(crate) fn top_blocks<'a>(args: &impl LowerRanking<&'a Array>) -> [Vec<Expected>; 1] {
    let ranking = args.ranking();
    let Ranking { spec, lse, count, .. } = ranking;
    let heads = spec.q.shape[1];
    let group = heads / spec.k.shape[spec.k.shape.len() - 2];
    let queries: Vec<_> = queries(&spec, &[]).collect();
    let mut chosen = Vec::new();
    for first_row in (0..queries.len()).step_by(group) {
        let token = first_row / heads;
        let Some((position, _, keys)) = sequence(&spec, &[token, 0]) else {
            chosen.extend(order(&[], count));
            continue;
        };
        let probability = |key: usize| {
            if ranking.hidden.is_some_and(|hidden| hidden.row(position)[key] != 0.0) {
                return Expected::exact(0.0);
            }
            Expected::sum(
                (first_row..first_row + group).map(|row| probability(&queries[row], key, lse.data[row])),
            )
        };
        let probabilities: Vec<_> = (0..keys.len()).map(probability).collect();
        let blocks = blocks(&ranking, token, keys.len());
        let score = |block: usize| {
            let is_forced = block < ranking.keep_first
                || block >= blocks.saturating_sub(ranking.keep_last)
                || ranking.forced.is_some_and(|forced| forced.row(position)[block] != 0.0);
            if is_forced { Expected::exact(f64::MAX) } else { score(&ranking, block, &probabilities) }
        };
        // Later blocks have no keys near them, and come too late to win a tie.
        let contenders = blocks.min(keys.len() + 2 + count + ranking.forced.map_or(0, Array::width));
        chosen.extend(order(&(0..contenders).map(score).collect::<Vec<_>>(), count));
    }
    [chosen]
}

fn probability(query: &Query, key: usize, lse: f64) -> Expected {
    let score = query.keys[key].score;
    if !(score + query.error).is_finite() || lse.is_nan() {
        return Expected::ANY;
    }
    if lse.is_infinite() {
        return Expected::exact(0.0);
    }
    let value = (score - lse).exp().min(1.0);
    let rounding = 4.0 * (1.0 + score.abs() + lse.abs()) * unit_roundoff(DType::F32);
    Expected { value, slack: (query.error + rounding) * value + 2.0 * f64::from(f32::MIN_POSITIVE) }
}

/// How many a token's sequence has.
fn blocks(ranking: &Ranking<&Array>, token: usize, keys: usize) -> usize {
    if let (Some(ends), Batch::Packed { q_ends, .. }) = (ranking.block_ends, ranking.spec.batch) {
        let b = q_ends.data.iter().filter(|&&end| end <= token as f64).count();
        return ends.data[b] as usize - if b == 0 { 0 } else { ends.data[b - 1] as usize };
    }
    let tokens = (0..keys as u128)
        .next_back()
        .map_or(0, |last| last * ranking.stride as u128 + ranking.window as u128);
    tokens.div_ceil(ranking.block_size as u128) as usize
}

fn score(ranking: &Ranking<&Array>, block: usize, probabilities: &[Expected]) -> Expected {
    let [per_block, per_window] =
        [ranking.block_size, ranking.window].map(|size| (size / ranking.stride) as i128);
    Expected::sum(probabilities.iter().enumerate().filter_map(|(key, p)| {
        // The values of b for which an a makes `a + b` this.
        let sum = (block as i128 + 1) * per_block - key as i128;
        let ways = sum.min(per_window - 1) - (sum - (per_block - 1)).max(0) + 1;
        (ways > 0).then(|| p.times(ways as f64))
    }))
}

/// The first `count` blocks by descending score, and then -1.
fn order(scores: &[Expected], count: usize) -> Vec<Expected> {
    if !scores.iter().all(|score| score.slack.is_finite()) {
        return vec![Expected::ANY; count];
    }
    let surely_precedes = |a: usize, b: usize| {
        let (least, most) = (scores[a].value - scores[a].slack, scores[b].value + scores[b].slack);
        least > most || (least == most && a < b)
    };
    let all = || 0..scores.len();
    let places_of = |block| {
        let before = all().filter(|&other| surely_precedes(other, block)).count();
        before..scores.len() - all().filter(|&other| surely_precedes(block, other)).count()
    };
    let places: Vec<_> = all().map(places_of).collect();
    let holder = |place| {
        let contenders = || all().filter(|&block| places[block].contains(&place));
        match contenders().min().zip(contenders().max()) {
            Some((low, high)) => {
                Expected { value: (low + high) as f64 / 2.0, slack: (high - low) as f64 / 2.0 }
            }
            None => Expected::exact(-1.0),
        }
    };
    (0..count).map(holder).collect()
}
