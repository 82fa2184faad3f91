//! Bounds that went from element to element would grow exponentially with time, though a step shrinks errors. So the
//! slack of a state's element is a bound on the 2-norm of the errors of its whole column.

use opwright_core::reference::{Array, Expected};

use super::{TINY, U};
use crate::GatedDeltaRule;

pub(crate) fn run(args: &GatedDeltaRule<&Array>) -> [Vec<Expected>; 2] {
    let (key_heads, key_size) = (args.q.shape[1], args.q.shape[2]);
    let (heads, value_size) = (args.v.shape[1], args.v.shape[2]);
    let scale = args.scale.unwrap_or(1.0 / (key_size as f64).sqrt());
    super::for_each_token(args.batch(), args.states, args.v, |token, state| {
        let mut out = Vec::new();
        for head in 0..heads {
            let read = |tensor: &Array, factor: f64| {
                let row = tensor.row(token * key_heads + head * key_heads / heads);
                let length = if args.normalize { (norm(row).powi(2) + 1e-6).sqrt() } else { 1.0 };
                row.iter().map(|x| factor * x / length).collect()
            };
            let g = |row| args.g.at(&[token, head, row][..args.g.shape.len()]);
            let step = Step {
                query: read(args.q, scale),
                key: read(args.k, 1.0),
                decay: (0..key_size).map(|row| g(row).exp()).collect(),
                beta: args.beta.at(&[token, head]),
            };
            let state = &mut state[head * key_size * value_size..][..key_size * value_size];
            for column in 0..value_size {
                let mut elements: Vec<_> = state.iter_mut().skip(column).step_by(value_size).collect();
                out.push(step.update(&mut elements, args.v.at(&[token, head, column])));
            }
        }
        out
    })
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// The inner product, and the same over magnitudes.
fn dot(a: &[f64], b: &[f64]) -> (f64, f64) {
    a.iter().zip(b).fold((0.0, 0.0), |(sum, magnitude), (a, b)| (sum + a * b, magnitude + (a * b).abs()))
}

/// One token of one head.
struct Step {
    query: Vec<f64>,
    key: Vec<f64>,
    decay: Vec<f64>,
    beta: f64,
}

impl Step {
    /// Updates a column of the state, and returns its result.
    fn update(&self, column: &mut [&mut Expected], value: f64) -> Expected {
        let Self { query, key, decay, beta } = self;
        let decayed: Vec<_> =
            column.iter().zip(decay).map(|(element, decay)| element.value * decay).collect();
        let (recalled, magnitude) = dot(key, &decayed);
        let delta = beta * (value - recalled);
        let updated: Vec<_> = decayed.iter().zip(key).map(|(element, key)| element + key * delta).collect();

        // A sum over a head, with the roundings of a norm, of an exponential and of a few products.
        let sum_error = (4.0 * (key.len() as f64).sqrt() + 12.0) * U;
        // The step multiplies earlier errors by the decay, and then by I - beta k k^T.
        let gain =
            decay.iter().copied().fold(0.0, f64::max) * (1.0 - beta * norm(key).powi(2)).abs().max(1.0);
        let delta_error = sum_error * (beta.abs() * magnitude + delta.abs());
        let slack = gain * column.first().map_or(0.0, |element| element.slack)
            + norm(key) * delta_error
            + 8.0 * U * norm(&decayed)
            + TINY * column.iter().map(|element| 1.0 + element.value.abs()).sum::<f64>();
        // A state may grow until f32 overflows.
        let slack = if slack < U * f64::from(f32::MAX) { slack } else { f64::INFINITY };
        for (element, &value) in column.iter_mut().zip(&updated) {
            **element = Expected { value, slack };
        }
        let (value, magnitude) = dot(query, &updated);
        Expected { value, slack: norm(query) * slack + sum_error * magnitude }
    }
}
