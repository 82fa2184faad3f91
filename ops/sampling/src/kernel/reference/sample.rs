use opwright_core::reference::{Array, Expected};

use crate::Sample;

/// The share by which a sum of probabilities in f32 may be off. An exponent is rounded three times, and its mean
/// magnitude is at most ln V; the exponential and the sum of a block add a few roundings more.
const SUM_ERROR: f64 = 1.0 / (1 << 17) as f64;
/// The same for one probability, whose exponent may be as low as -88.
const TERM_ERROR: f64 = 1.0 / (1 << 15) as f64;

pub(crate) fn run(args: &Sample<&Array>) -> [Vec<Expected>; 1] {
    let choose = |(row, logits): (usize, &[f64])| {
        // The sort is stable, so equal logits stay in the order of their ids.
        let mut ranked: Vec<usize> = (0..logits.len()).filter(|&id| logits[id].is_finite()).collect();
        ranked.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("both are finite"));
        match args.random {
            _ if ranked.is_empty() => Expected::ANY,
            Some(random) if args.temperature > 0.0 => draw(args, logits, ranked, random.data[row]),
            _ => Expected::exact(ranked[0] as f64),
        }
    };
    [args.logits.rows().enumerate().map(choose).collect()]
}

/// Exact, unless rounding could move a filter's cut or the draw across a boundary. It then spans both outcomes.
fn draw(args: &Sample<&Array>, logits: &[f64], mut ranked: Vec<usize>, random: f64) -> Expected {
    if let Some(&last) = args.top_k.checked_sub(1).and_then(|index| ranked.get(index)) {
        ranked.retain(|&id| logits[id] >= logits[last]);
    }
    let weight = |id: usize| ((logits[id] - logits[ranked[0]]) / args.temperature).exp();
    let mass = |ids: &[usize]| ids.iter().map(|&id| weight(id)).sum::<f64>();
    let total = mass(&ranked);

    let kept = |leniency: f64| {
        let least_weight = (args.min_p * (1.0 - leniency * TERM_ERROR)).min(1.0);
        let mut before = 0.0;
        let is_kept = |&&id: &&usize| {
            let in_nucleus = args.top_p == 1.0 || before / total < args.top_p + leniency * SUM_ERROR;
            before += weight(id);
            in_nucleus && weight(id) >= least_weight
        };
        ranked.iter().take_while(is_kept).count().max(1)
    };
    let drawn = |count: usize, random: f64| {
        let mut ids = ranked[..count].to_vec();
        ids.sort_unstable();
        let mut rest = random * mass(&ids);
        let found = ids.iter().find(|&&id| {
            rest -= weight(id);
            rest < 0.0
        });
        *found.unwrap_or(&ids[count - 1]) as f64
    };
    let mut lowest = f64::INFINITY;
    let mut highest = 0.0f64;
    for count in kept(-1.0)..=kept(1.0) {
        lowest = lowest.min(drawn(count, random - SUM_ERROR));
        highest = highest.max(drawn(count, random + SUM_ERROR));
    }
    Expected { value: (lowest + highest) / 2.0, slack: (highest - lowest) / 2.0 }
}
