use opwright_core::{Accepts, DType, Draw, INDEX, Layout, Output, Result, Tensor, ensure, expect, operator};

use crate::{kernel, tiling};

const F32: Accepts = Accepts::dtypes(&[DType::F32]);

operator! {
    /// The gradients of the recurrence in `gated_delta_rule` and in `mamba2_scan`.
    ///
    /// Its inputs are what those compute for each token and head before the state is touched. For the delta rule, q and k
    /// are normalised, and q is scaled. For Mamba2 there is no beta: q is c, k is b, v is `step * x`, and S is transposed.
    ///
    /// The states are computed again, and about `2 sqrt(T)` of them exist at once for each thread. Tokens after the last
    /// sequence get zeros.
    pub fn scan_backward -> ScanBackward, SCAN_BACKWARD;
    formula: "S = exp(g[t]) * S\nS = S + outer(k[t], beta[t] * (v[t] - k[t] @ S)), or without beta: S + outer(k[t], v[t])\nout[t] = q[t] @ S",
    required {
        /// `[T, H, Dv]`: the gradient of the formula's result.
        grad: tensor(F32),
        /// `[T, H, Dk]`.
        q: tensor(F32),
        /// Of q's shape.
        k: tensor(F32),
        /// `[T, H, Dv]`.
        v: tensor(F32),
        /// The logarithm of the decay: `[T, H, 1]`, or `[T, H, Dk]` with one for each row of S.
        g: tensor(F32),
        /// `[B, H, Dk, Dv]`: each sequence's initial state.
        states: tensor(F32),
        /// `[B]`: the tokens of each sequence and all before it.
        ends: tensor(INDEX),
    }
    optional {
        /// `[T, H, 1]`.
        beta: tensor(F32),
        /// Of the shape of `states`: the gradient of each sequence's last state, if that was used.
        grad_last_states: tensor(F32),
    }
    outputs {
        /// The gradient of `q`.
        grad_q: Output::new("f32", "q.shape"),
        /// The gradient of `k`.
        grad_k: Output::new("f32", "k.shape"),
        /// The gradient of `v`.
        grad_v: Output::new("f32", "v.shape"),
        /// The gradient of `g`.
        grad_g: Output::new("f32", "g.shape"),
        /// `[T, H, 1]`: the gradient of `beta`, or zeros.
        grad_beta: Output::new("f32", "[*q.shape[:2], 1]"),
        /// The gradient of `states`.
        grad_states: Output::new("f32", "states.shape"),
    }
    infer: infer,
    tiling: tiling::scan_backward::plan,
    cpu: kernel::cpu::scan_backward::run,
    reference: kernel::reference::scan_backward::run,
    samples: samples,
}

fn infer(args: &ScanBackward<Layout>) -> Result<[Layout; 6]> {
    let ScanBackward { grad, q, k, v, g, states, ends, beta, grad_last_states } = args;
    let [tokens, heads, key_size] = expect::axes("q", q, ["T", "H", "Dk"])?;
    let [sequences] = expect::axes("ends", ends, ["B"])?;
    expect::shape("k", k, q.shape())?;
    expect::shape("v", v, &[tokens, heads, v.width()])?;
    ensure!(key_size > 0, Shape, "q", "heads with at least one feature", q);
    ensure!(v.width() > 0, Shape, "v", "heads with at least one feature", v);
    expect::shape("grad", grad, v.shape())?;
    expect::shape("g", g, &[tokens, heads, if g.width() == 1 { 1 } else { key_size }])?;
    expect::shape("states", states, &[sequences, heads, key_size, v.width()])?;
    beta.iter().try_for_each(|beta| expect::shape("beta", beta, &[tokens, heads, 1]))?;
    grad_last_states.iter().try_for_each(|grad| expect::shape("grad_last_states", grad, states.shape()))?;
    Ok([q.dense(), k.dense(), v.dense(), g.dense(), q.with_width(1)?, states.dense()])
}

fn samples(draw: &mut Draw) -> Vec<ScanBackward<Tensor>> {
    // T, H, Dk and Dv, then the ends. States are kept every 1 to 4 tokens, and one sequence is empty.
    let shapes: [([usize; 4], &[i64]); 4] =
        [([0, 1, 2, 2], &[0]), ([1, 1, 1, 1], &[1]), ([12, 2, 5, 17], &[2, 2, 11]), ([7, 1, 18, 32], &[7])];
    let mut cases = Vec::new();
    for ([tokens, heads, key_size, value_size], ends) in shapes {
        for (has_beta, decays) in [(false, 1), (true, 1), (true, key_size)] {
            let ends = draw.indices(&[ends.len()], ends);
            let states = [ends.len(), heads, key_size, value_size];
            let mut floats = |shape: &[usize], scale: f64, shift: f64| {
                draw.tensor(DType::F32, shape, |draw, _| scale * draw.number() + shift)
            };
            let [grad, v] = [(); 2].map(|()| floats(&[tokens, heads, value_size], 1.0, 0.0));
            let [q, k] =
                [(); 2].map(|()| floats(&[tokens, heads, key_size], (key_size as f64).sqrt().recip(), 0.0));
            let g = floats(&[tokens, heads, decays], 0.3, -0.3);
            let mut call = ScanBackward::new(grad, q, k, v, g, floats(&states, 1.0, 0.0), ends);
            call.beta = has_beta.then(|| floats(&[tokens, heads, 1], 0.5, 0.5));
            call.grad_last_states = (decays == 1).then(|| floats(&states, 1.0, 0.0));
            cases.push(call);
        }
    }
    cases
}
