use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect};

use super::batch::{Batch, F32_STATES, SampleBatch, check_groups, recurrent_operator};
use crate::{kernel, tiling};

recurrent_operator! {
    /// Mamba2's selective scan, as in Granite 4 and Nemotron-H.
    ///
    /// Each head has a state S of `[P, N]`. A group of b and c serves consecutive heads.
    pub fn mamba2_scan -> Mamba2Scan, MAMBA2_SCAN;
    formula: "step = clamp(softplus(dt[t] + dt_bias), dt_min, dt_max)\nS = exp(-exp(a_log) * step) * S + outer(step * x[t], b[t])\nout[t] = S @ c[t] + d * x[t]",
    required {
        /// `[T, H, P]`.
        x: tensor(FLOAT),
        /// `[T, H]` of x's dtype or f32.
        dt: tensor(FLOAT),
        /// `[H]` of x's dtype or f32: the logarithm of -A.
        a_log: tensor(FLOAT),
        /// `[T, G, N]` of x's dtype, where G divides H.
        b: tensor(FLOAT),
        /// Of b's shape and dtype.
        c: tensor(FLOAT),
        /// `[S, H, P, N]`.
        states: updated(F32_STATES),
    }
    optional {
        /// `[H]` of x's dtype or f32.
        d: tensor(FLOAT),
        /// `[H]` of x's dtype or f32.
        dt_bias: tensor(FLOAT),
        /// The least step.
        dt_min: value(f64) = 0.0,
        /// The greatest step. By default there is none.
        dt_max: value(f64),
    }
    outputs {
        /// `[T, H, P]`.
        out: Output::new("x", "x.shape"),
    }
    infer: infer,
    tiling: tiling::scan::mamba2_scan,
    cpu: kernel::cpu::mamba2_scan::run,
    cuda: tiling::cuda::mamba2_scan => kernel::cuda::mamba2_scan,
    reference: kernel::reference::mamba2_scan::run,
    samples: samples,
}

fn infer(args: &Mamba2Scan<Layout>) -> Result<[Layout; 1]> {
    let Mamba2Scan { x, dt, b, c, states, dt_min, .. } = args;
    let [tokens, heads, head_size] = expect::axes("x", x, ["T", "H", "P"])?;
    expect::parameter("dt", dt, x.dtype(), &[tokens, heads])?;
    for (name, parameter) in [("a_log", Some(args.a_log)), ("d", args.d), ("dt_bias", args.dt_bias)] {
        parameter.map_or(Ok(()), |parameter| expect::parameter(name, &parameter, x.dtype(), &[heads]))?;
    }
    let [_, groups, state_size] = expect::axes("b", b, ["T", "G", "N"])?;
    for (name, tensor) in [("b", b), ("c", c)] {
        expect::dtype(name, tensor, x.dtype())?;
        expect::shape(name, tensor, &[tokens, groups, state_size])?;
    }
    check_groups("b", b, heads, groups)?;
    let [slots, ..] = expect::axes("states", states, ["S", "H", "P", "N"])?;
    expect::shape("states", states, &[slots, heads, head_size, state_size])?;

    expect::finite("dt_min", *dt_min)?;
    if let Some(dt_max) = args.dt_max {
        ensure!(dt_max >= *dt_min, Value, "dt_max", format!("at least dt_min, which is {dt_min}"), dt_max);
    }
    args.batch().check(tokens)?;
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<Mamba2Scan<Tensor>> {
    use SampleBatch::{Decode, Mixed, Prompt};
    // The batch, then G, H, P and N.
    let cases = [
        (Decode(0), [1, 1, 4, 4]),
        (Prompt(0), [1, 2, 4, 4]),
        (Decode(2), [1, 1, 0, 3]),
        (Decode(2), [1, 1, 3, 0]),
        (Decode(1), [1, 1, 1, 1]),
        (Decode(3), [2, 4, 15, 17]),
        (Decode(1), [1, 2, 32, 128]),
        (Prompt(35), [1, 1, 35, 16]),
        (Prompt(33), [2, 2, 5, 33]),
        (Mixed, [1, 1, 17, 16]),
        (Mixed, [1, 2, 16, 7]),
    ];
    let sample =
        |(index, (batch, [groups, heads, head_size, state_size])): (usize, (SampleBatch, [usize; 4]))| {
            let (tokens, slots, batch) = batch.draw(draw);
            let x = draw.floats(&[tokens, heads, head_size]);
            let dt_dtype = [draw.dtype, DType::F32][draw.below(2)];
            let dt = draw.tensor(dt_dtype, &[tokens, heads], |draw, _| 4.0 * draw.number() - 2.0);
            let a_log = draw.parameter(&[heads]);
            let [b, c] = [(); 2].map(|()| draw.floats(&[tokens, groups, state_size]));
            let states =
                draw.tensor(DType::F32, &[slots, heads, head_size, state_size], |draw, _| draw.number());
            Mamba2Scan {
                d: (index % 2 == 1).then(|| draw.parameter(&[heads])),
                dt_bias: (index % 3 != 0).then(|| draw.parameter(&[heads])),
                dt_min: if index % 4 == 0 { 0.0625 } else { 0.0 },
                dt_max: (index % 4 == 0).then_some(0.5),
                ..Mamba2Scan::with_batch(batch, |slots| Mamba2Scan::new(x, dt, a_log, b, c, states, slots))
            }
        };
    cases.into_iter().enumerate().map(sample).collect()
}
