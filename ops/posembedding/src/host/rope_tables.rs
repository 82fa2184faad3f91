use opwright_core::{
    Accepts, DType, Draw, INDEX, Layout, MAX_RANK, Output, Result, Tensor, choice, ensure, expect, operator,
};

use crate::{kernel, tiling};

choice! {
    /// How [`rope_tables()`] stretches a model's context. The names are those of transformers' `rope_type`.
    pub enum RopeScaling {
        /// The frequencies stay as they are.
        Default = "default",
        /// Every frequency is divided by the factor.
        Linear = "linear",
        /// Dynamic NTK: theta grows once the sequence is longer than the original context.
        Dynamic = "dynamic",
        /// Low frequencies are divided by the factor, and the blend is linear in the frequency.
        Llama3 = "llama3",
        /// Low frequencies are divided by the factor, and the blend is linear in the pair's index.
        Yarn = "yarn",
    }
}

operator! {
    /// The cosines and sines of each position's angles, as `rope` takes them.
    ///
    /// `scaling` and its parameters mean what they do in a transformers configuration. The frequencies and
    /// the angles are computed in f64, so a distant position is as accurate as a near one. With `frequencies`
    /// an angle is instead the f32 product of position and frequency, as in transformers. Each result is
    /// rounded to f32, and from there to `dtype`. Its bits depend only on its own position and feature.
    pub fn rope_tables -> RopeTables, ROPE_TABLES;
    formula: "frequency[i] = scaling(theta ^ (-2 i / width))\ncos = scale * cos(positions * frequency)\nsin = scale * sin(positions * frequency)",
    required {
        /// Of any shape. `[T, 1]` gives tables that broadcast against `[T, heads, D]`.
        positions: tensor(INDEX),
        /// How many features of a head are rotated: an even number, up to 65,536.
        width: value(usize),
    }
    optional {
        /// The base of the frequencies, above 1.
        theta: value(f64) = 10000.0,
        /// Lays the tables out as `[c0, c0, c1, c1, ...]`, for `rope` with the same option. Otherwise
        /// they are `[c0, c1, ..., c0, c1, ...]`.
        interleaved: value(bool) = false,
        /// `[width / 2]`: a model's own `inv_freq`, such as LongRoPE's. It takes the place of `theta`,
        /// and does not go with a `scaling`.
        frequencies: tensor(Accepts::dtypes(&[DType::F32])),
        /// Multiplies both tables, as transformers' `attention_scaling` does. Without it that is 1, or
        /// for `yarn`, `m(1)` with `m(s) = 1 + 0.1 s ln(factor)`.
        scale: value(f64),
        /// The dtype of the tables.
        dtype: value(DType) = DType::F32,
        /// How the frequencies are changed for a longer context.
        scaling: value(RopeScaling) = RopeScaling::Default,
        /// By how much the context is stretched: 1 or more. Every scaling needs it.
        factor: value(f64),
        /// The context before it was stretched, which `dynamic`, `llama3` and `yarn` need. For `dynamic`
        /// it is the configuration's `max_position_embeddings`.
        original_max_position_embeddings: value(usize),
        /// For `dynamic`: the length of the whole sequence. Without it, the original context.
        seq_len: value(usize),
        /// For `llama3`: a pair that turns fewer times in the original context is slowed by the whole factor.
        low_freq_factor: value(f64) = 1.0,
        /// For `llama3`: a pair that turns more times in the original context keeps its frequency.
        high_freq_factor: value(f64) = 4.0,
        /// For `yarn`: a pair that turns more times in the original context keeps its frequency.
        beta_fast: value(f64) = 32.0,
        /// For `yarn`: a pair that turns fewer times in the original context is slowed by the whole factor.
        beta_slow: value(f64) = 1.0,
        /// For `yarn`: widens the blend between those two to whole pairs.
        truncate: value(bool) = true,
        /// For `yarn`: if this and `mscale_all_dim` are both above 0, the default of `scale` is
        /// `m(mscale) / m(mscale_all_dim)`.
        mscale: value(f64) = 0.0,
        /// For `yarn`: see `mscale`.
        mscale_all_dim: value(f64) = 0.0,
    }
    outputs {
        /// The cosines, each twice.
        cos: Output::new("dtype", "[*positions.shape, width]"),
        /// The sines, each twice.
        sin: Output::new("dtype", "[*positions.shape, width]"),
    }
    infer: infer,
    tiling: tiling::tables::rope_tables,
    cpu: kernel::tables::rope_tables,
    reference: kernel::reference::rope_tables,
    samples: samples,
}

/// A plan holds a frequency for each pair, so this bounds its size.
const MAX_WIDTH: usize = 1 << 16;

fn infer(args: &RopeTables<Layout>) -> Result<[Layout; 2]> {
    let &RopeTables { ref positions, width, theta, scaling, .. } = args;
    let most = MAX_RANK - 1;
    let expected = || format!("at most {most} axes, as the tables have one more");
    ensure!(positions.rank() <= most, Shape, "positions", expected(), positions);
    ensure!(
        width.is_multiple_of(2) && width <= MAX_WIDTH,
        Value,
        "width",
        "an even number up to 65536",
        width
    );
    expect::finite("theta", theta)?;
    ensure!(theta > 1.0, Value, "theta", "a number above 1", theta);
    if let Some(scale) = args.scale {
        expect::finite("scale", scale)?;
    }
    if let Some(frequencies) = &args.frequencies {
        expect::shape("frequencies", frequencies, &[width / 2])?;
        ensure!(
            scaling == RopeScaling::Default,
            Value,
            "scaling",
            "the default, as frequencies are given",
            scaling.name()
        );
    }
    check_scaling(args)?;
    let table = Layout::new(args.dtype, &[positions.shape(), &[width]].concat());
    Ok([table.map_err(|error| error.of_argument("positions"))?; 2])
}

fn check_scaling(args: &RopeTables<Layout>) -> Result<()> {
    let scaling = args.scaling;
    if scaling == RopeScaling::Default {
        // To ignore it would hide a forgotten `scaling` until the context is long.
        let factor = args.factor.unwrap_or(1.0);
        ensure!(factor == 1.0, Value, "factor", "none or 1, as there is no scaling", factor);
        return Ok(());
    }
    let needed = |what| format!("{what}, which {} scaling needs", scaling.name());
    ensure!(args.factor.is_some(), Missing, "factor", needed("a number"), "none");
    at_least("factor", args.factor.unwrap_or(1.0), 1.0)?;
    if scaling != RopeScaling::Linear {
        let name = "original_max_position_embeddings";
        let context = args.original_max_position_embeddings;
        ensure!(context.is_some(), Missing, name, needed("a length"), "none");
        ensure!(context != Some(0), Value, name, "1 or more", 0);
    }
    if scaling == RopeScaling::Llama3 {
        let (low, high) = (args.low_freq_factor, args.high_freq_factor);
        at_least("low_freq_factor", low, 0.0)?;
        at_least("high_freq_factor", high, low)?;
    }
    if scaling == RopeScaling::Yarn {
        expect::finite("beta_slow", args.beta_slow)?;
        ensure!(args.beta_slow as f32 > 0.0, Value, "beta_slow", "a number above 0", args.beta_slow);
        at_least("beta_fast", args.beta_fast, args.beta_slow)?;
        at_least("mscale", args.mscale, 0.0)?;
        at_least("mscale_all_dim", args.mscale_all_dim, 0.0)?;
    }
    Ok(())
}

fn at_least(argument: &str, number: f64, least: f64) -> Result<()> {
    expect::finite(argument, number)?;
    ensure!(number >= least, Value, argument, format!("{least} or more"), number);
    Ok(())
}

fn samples(draw: &mut Draw) -> Vec<RopeTables<Tensor>> {
    // The shape of the positions, their largest magnitude, and the width. Halves lie around one vector, and the
    // largest angles are past the kernel's own range reduction.
    let problems: [(&[usize], usize, usize); 9] = [
        (&[0], 1, 8),
        (&[3], 5, 0),
        (&[], 9, 2),
        (&[5], 100, 30),
        (&[4, 1], 5000, 32),
        (&[2, 3], 1 << 17, 34),
        (&[7], 1 << 30, 18),
        (&[2, 1, 3], 1 << 20, 80),
        (&[37], 1 << 15, 128),
    ];
    let mut cases = Vec::new();
    for (shape, bound, width) in problems {
        let call = |draw: &mut Draw| {
            let position = |_: usize| draw.below(2 * bound) as i64 - bound as i64;
            let positions: Vec<_> = (0..shape.iter().product()).map(position).collect();
            RopeTables::new(draw.indices(shape, &positions), width)
                .interleaved(draw.below(2) == 0)
                .dtype(draw.dtype)
        };
        let scaled = |draw: &mut Draw, scaling| {
            call(draw).scaling(scaling).factor(8.0).original_max_position_embeddings(2048)
        };
        let frequencies = draw.tensor(DType::F32, &[width / 2], |draw, _| draw.number());
        cases.extend([
            call(draw).interleaved(false),
            call(draw).interleaved(true).theta(5e5),
            call(draw).frequencies(frequencies).scale(1.25),
            scaled(draw, RopeScaling::Linear),
            scaled(draw, RopeScaling::Dynamic).seq_len(bound),
            scaled(draw, RopeScaling::Llama3).high_freq_factor(16.0),
            scaled(draw, RopeScaling::Yarn),
            scaled(draw, RopeScaling::Yarn).truncate(false).beta_fast(8.0).mscale(1.0).mscale_all_dim(0.5),
        ]);
    }
    cases
}
