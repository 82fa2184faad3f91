use opwright_core::reference::{Array, Expected};

use super::{TINY, U};
use crate::Mamba2Scan;

pub(crate) fn run(args: &Mamba2Scan<&Array>) -> [Vec<Expected>; 2] {
    let (heads, head_size) = (args.x.shape[1], args.x.shape[2]);
    let (groups, state_size) = (args.b.shape[1], args.b.shape[2]);
    super::for_each_token(args.batch(), args.states, args.x, |token, state| {
        let mut out = Vec::new();
        for head in 0..heads {
            let (step, decay) = gates(args, token, head);
            let [b, c] = [args.b, args.c].map(|tensor| tensor.row(token * groups + head * groups / heads));
            for (feature, &x) in args.x.row(token * heads + head).iter().enumerate() {
                let row = &mut state[(head * head_size + feature) * state_size..][..state_size];
                for (element, &b) in row.iter_mut().zip(b) {
                    *element = Expected::sum([element.times(decay), step.times(x).times(b)]);
                }
                let products = row.iter().zip(c).map(|(element, &c)| element.times(c));
                out.push(Expected::sum(products.chain(args.d.map(|d| (d.data[head] * x).into()))));
            }
        }
        out
    })
}

/// The step and the decay.
fn gates(args: &Mamba2Scan<&Array>, token: usize, head: usize) -> (Expected, Expected) {
    let dt = args.dt.at(&[token, head]) + args.dt_bias.map_or(0.0, |bias| bias.data[head]);
    let softplus = if dt > 0.0 { dt + (-dt).exp().ln_1p() } else { dt.exp().ln_1p() };
    let step = softplus.clamp(args.dt_min, args.dt_max.unwrap_or(f64::INFINITY));
    // The rounding of the sum, and those of an exponential and a logarithm.
    let step_error = (1.0f64.max(-dt).min(88.0) + 12.0) * U;
    let exponent = -args.a_log.data[head].exp() * step;
    let decay = exponent.exp();
    let decay_error = exponent.abs().min(88.0) * (step_error + 7.0 * U) + 6.0 * U;
    (
        Expected { value: step, slack: step.abs() * step_error + TINY },
        Expected { value: decay, slack: decay * decay_error + TINY },
    )
}
