use opwright_core::{Accepts, DType, Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Chooses a token for each row of logits: the likeliest, or one that is drawn at random.
    ///
    /// Without `random`, or at a temperature of 0, it is the first of the greatest logits. Otherwise
    /// `temperature`, `top_k`, `top_p` and `min_p` apply in that order, as transformers' warpers do, and
    /// always keep the likeliest token. The probabilities of the kept tokens are then added up in the order
    /// of their ids, and the token at which the sum passes the row's random number is drawn. They are computed
    /// in f32, so a number within about 1e-5 of the boundary between two tokens may draw either.
    ///
    /// A logit of -inf is never chosen. A row with NaN, with +inf or with nothing but -inf is an error, and
    /// so is a random number out of range. Nothing is written then. A GPU finds that only as it runs: it gives
    /// the row an id of -2^31, and reports its number as it does a bad index.
    pub fn sample -> Sample, SAMPLE;
    formula: "p = softmax(min_p(top_p(top_k(logits / temperature))))\nids = the first i with p[0] + ... + p[i] > random",
    required {
        /// `[..., V]`.
        logits: tensor(FLOAT),
    }
    optional {
        /// `[...]`: a uniform random number for each row, from 0 and below 1.
        random: tensor(Accepts::dtypes(&[DType::F32])),
        /// Divides the logits. It is 0 or more.
        temperature: value(f64) = 1.0,
        /// Keeps this many of the greatest logits, and any that tie with the last of them. 0 keeps all.
        top_k: value(usize) = 0,
        /// From 0 to 1. Keeps the fewest of the likeliest tokens that together have this share of what
        /// `top_k` has kept. Among equal logits, lower ids are kept first.
        top_p: value(f64) = 1.0,
        /// From 0 to 1. Drops each token whose probability is below this share of the greatest.
        min_p: value(f64) = 0.0,
    }
    outputs {
        /// The chosen tokens.
        ids: Output::new("i32", "logits.shape[:-1]"),
    }
    infer: infer,
    tiling: tiling::sample::plan,
    cpu: kernel::cpu::sample::run,
    cuda: tiling::cuda::sample => kernel::cuda::sample,
    reference: kernel::reference::sample::run,
    samples: samples,
}

impl<T> Sample<T> {
    pub(crate) fn is_greedy(&self) -> bool {
        self.random.is_none() || self.temperature == 0.0
    }
}

fn infer(args: &Sample<Layout>) -> Result<[Layout; 1]> {
    let &Sample { ref logits, temperature, .. } = args;
    let vocabulary = expect::width("logits", logits)?;
    let fits = (1..=i32::MAX as usize).contains(&vocabulary);
    ensure!(fits, Shape, "logits", "1 to 2^31 - 1 logits in a row", logits);
    let rows = &logits.shape()[..logits.rank() - 1];
    if let Some(random) = &args.random {
        expect::shape("random", random, rows)?;
    }
    expect::finite("temperature", temperature)?;
    ensure!(temperature >= 0.0, Value, "temperature", "0 or more", temperature);
    for (name, share) in [("top_p", args.top_p), ("min_p", args.min_p)] {
        ensure!((0.0..=1.0).contains(&share), Value, name, "a number from 0 to 1", share);
    }
    Ok([Layout::new(DType::I32, rows)?])
}

/// Makes the element of a sample's logits that has this index.
type Logit<'a> = &'a dyn Fn(&mut Draw, usize) -> f64;

fn samples(draw: &mut Draw) -> Vec<Sample<Tensor>> {
    // V around a vector and a block. The last two have more blocks than the smaller `top_k`, and fewer than the larger.
    let shapes: [&[usize]; 8] =
        [&[0, 8], &[1], &[3, 15], &[2, 2, 17], &[2, 64], &[5, 65], &[2, 1000], &[7, 450]];
    let mut cases = Vec::new();
    for shape in shapes {
        let (&vocabulary, rows) = shape.split_last().expect("each has an axis");
        let kinds: [Logit; 4] = [
            // Ties, of which some are zeros of either sign.
            &|draw, _| (2.0 * draw.number()).round(),
            &|_, index| (index % vocabulary) as f64 / 64.0,
            // Most are masked, whole blocks among them, but never a row's last.
            &|draw, index| match vocabulary - 1 - index % vocabulary {
                from_end if from_end == 0 || (from_end < 200 && draw.below(4) == 0) => draw.number() - 3.0,
                _ => f64::NEG_INFINITY,
            },
            &|draw, _| 6.0 * draw.number(),
        ];
        for logit in kinds {
            let greedy = Sample::new(draw.tensor(draw.dtype, shape, logit));
            let mut drawn = || {
                let random =
                    draw.tensor(DType::F32, rows, |draw, _| draw.below(1 << 24) as f64 / f64::from(1 << 24));
                Sample::new(draw.tensor(draw.dtype, shape, logit)).random(random)
            };
            cases.extend([
                greedy,
                drawn().temperature(0.0),
                drawn().temperature(1.5),
                drawn().min_p(0.2),
                drawn().top_k(5),
                drawn().top_p(0.7).temperature(0.5),
                drawn().top_p(0.95).min_p(0.3),
                drawn().top_k(40).top_p(0.8).min_p(0.05).temperature(0.7),
            ]);
        }
    }
    cases
}
