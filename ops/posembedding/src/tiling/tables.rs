//! The frequencies of `rope_tables`. They depend on no tensor, so a plan computes them once.

use std::f64::consts::TAU;

use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work};

use crate::{RopeScaling, RopeTables};

pub(crate) struct TablesTiling {
    /// In radians for each position, by pair. Empty if the call has its own.
    pub(crate) frequencies: Vec<f64>,
    pub(crate) scale: f64,
    /// Over the positions.
    pub(crate) split: Split,
}

pub(crate) fn rope_tables(
    args: &RopeTables<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<TablesTiling> {
    // A cosine and a sine in f64 take about as long as this many operations on whole vectors of f32.
    const FLOPS_PER_PAIR: f64 = 512.0;
    let pairs = outputs[0].len() / 2;
    let work =
        Work { flops: pairs as f64 * FLOPS_PER_PAIR, ..Work::bytes(outputs[0].bytes().saturating_mul(2)) };
    Ok(TablesTiling {
        frequencies: if args.frequencies.is_some() { Vec::new() } else { frequencies(args) },
        scale: args.scale.unwrap_or_else(|| default_scale(args)),
        split: Split::even(args.positions.len(), work, hardware),
    })
}

fn frequencies(args: &RopeTables<Layout>) -> Vec<f64> {
    let width = args.width as f64;
    let factor = args.factor.unwrap_or(1.0);
    let context = args.original_max_position_embeddings.unwrap_or(1) as f64;
    let (first_blended, last_blended) = yarn_blend(args, context);
    let frequency = |pair: usize| {
        let pair = pair as f64;
        let plain = args.theta.powf(-2.0 * pair / width);
        let blend = |slowed: f64| plain * (1.0 - slowed) + plain / factor * slowed;
        match args.scaling {
            RopeScaling::Default => plain,
            RopeScaling::Linear => plain / factor,
            RopeScaling::Dynamic => {
                // The first pair keeps its frequency, and the last is slowed by the whole stretch.
                let excess = (args.seq_len.unwrap_or(0) as f64 / context - 1.0).max(0.0);
                plain / (1.0 + factor * excess).powf(pair / (width / 2.0 - 1.0).max(1.0))
            }
            RopeScaling::Llama3 => {
                let (low, high) = (args.low_freq_factor, args.high_freq_factor);
                let turns = context * plain / TAU;
                blend(if turns >= high { 0.0 } else { ((high - turns) / (high - low)).min(1.0) })
            }
            RopeScaling::Yarn => {
                blend(((pair - first_blended) / (last_blended - first_blended)).clamp(0.0, 1.0))
            }
        }
    };
    (0..args.width / 2).map(frequency).collect()
}

/// The indices of the pairs at which YaRN's blend starts and ends. They differ, and need not be whole.
fn yarn_blend(args: &RopeTables<Layout>, context: f64) -> (f64, f64) {
    let width = args.width as f64;
    let pair_that_turns = |times: f64| width / 2.0 * (context / (times * TAU)).log(args.theta);
    let (mut first, mut last) = (pair_that_turns(args.beta_fast), pair_that_turns(args.beta_slow));
    if args.truncate {
        (first, last) = (first.floor(), last.ceil());
    }
    // Models were trained with the end held to the last feature, not to the last pair.
    let (first, last) = (first.max(0.0), last.min(width - 1.0));
    (first, if first == last { last + 0.001 } else { last })
}

fn default_scale(args: &RopeTables<Layout>) -> f64 {
    let magnitude = |slope: f64| 1.0 + 0.1 * slope * args.factor.unwrap_or(1.0).ln();
    match args.scaling {
        RopeScaling::Yarn if args.mscale > 0.0 && args.mscale_all_dim > 0.0 => {
            magnitude(args.mscale) / magnitude(args.mscale_all_dim)
        }
        RopeScaling::Yarn => magnitude(1.0),
        _ => 1.0,
    }
}

impl Tiling for TablesTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("tabulate", "positions", self.split)]
    }
}
