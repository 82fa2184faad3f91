//! The formulas in plain `f64`.

pub(crate) mod causal_conv;
pub(crate) mod gated_delta_rule;
pub(crate) mod mamba2_scan;
pub(crate) mod scan_backward;

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, round_to};

use crate::host::batch::Batch;

/// The unit roundoff of f32.
const U: f64 = f32::EPSILON as f64 / 2.0;
/// What a product or an exponential may lose when it underflows.
const TINY: f64 = f32::MIN_POSITIVE as f64;

/// Returns the output and the states. `step` takes a token and its sequence's state, and returns the token's results.
fn for_each_token(
    batch: Batch<&Array>,
    states: &Array,
    like_out: &Array,
    step: impl Fn(usize, &mut [Expected]) -> Vec<Expected>,
) -> [Vec<Expected>; 2] {
    let state_len: usize = states.shape[1..].iter().product();
    let place = |slot: f64| (slot >= 0.0).then(|| slot as usize * state_len..(slot as usize + 1) * state_len);
    let initial: Vec<_> = states.data.iter().copied().map(Expected::exact).collect();
    let mut stored = initial.clone();
    let mut store =
        |slot: f64, state: &[Expected]| place(slot).map(|place| stored[place].copy_from_slice(state));

    let mut out = Vec::new();
    let mut token = 0;
    for (sequence, &slot) in batch.slots.data.iter().enumerate() {
        let mut state = match place(batch.initial_slots.map_or(slot, |slots| slots.data[sequence])) {
            Some(place) => initial[place].to_vec(),
            None => vec![Expected::exact(0.0); state_len],
        };
        while token < batch.ends.map_or(sequence + 1, |ends| ends.data[sequence] as usize) {
            out.extend(step(token, &mut state));
            store(batch.token_slots.map_or(-1.0, |slots| slots.data[token]), &state);
            token += 1;
        }
        store(slot, &state);
    }
    out.resize(like_out.data.len(), Expected::exact(0.0));
    [allow_overflow(out, like_out.dtype), allow_overflow(stored, states.dtype)]
}

/// A state may grow without limit. An element whose bound reaches past the range of its type may then be anything.
fn allow_overflow(mut results: Vec<Expected>, dtype: DType) -> Vec<Expected> {
    for result in results.iter_mut().filter(|result| result.value.is_finite()) {
        if !round_to(dtype, result.value.abs() + result.slack).is_finite() {
            *result = Expected::ANY;
        }
    }
    results
}
