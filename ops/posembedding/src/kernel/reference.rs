//! The formula in plain `f64`.

use std::f64::consts::TAU;

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, indices};

use crate::host::angles::Angles;
use crate::{Rope, RopeBackward, RopeInPlace, RopeScaling, RopeTables};

pub(crate) fn rope(args: &Rope<&Array>) -> [Vec<Expected>; 1] {
    let mut x = args.x.clone();
    if args.deinterleave {
        let rotated = args.cos.width();
        let order = (0..rotated).step_by(2).chain((1..rotated).step_by(2)).chain(rotated..x.width());
        x.data = args.x.rows().flat_map(|row| order.clone().map(|feature| row[feature])).collect();
    }
    [rotate(&x, args.angles(), false)]
}

pub(crate) fn rope_backward(args: &RopeBackward<&Array>) -> [Vec<Expected>; 1] {
    [rotate(args.grad, args.angles(), true)]
}

pub(crate) fn rope_in_place(args: &RopeInPlace<&Array>) -> [Vec<Expected>; 2] {
    [args.q, args.k].map(|x| rotate(x, args.angles(), false))
}

fn rotate(
    x: &Array,
    Angles { cos, sin, positions, interleaved }: Angles<&Array>,
    back: bool,
) -> Vec<Expected> {
    let (last, half) = (x.shape.len() - 1, cos.width() / 2);
    let entry = |table: &Array, index: &[usize]| match positions {
        Some(positions) => table.row(positions.at(&index[..positions.shape.len()]) as usize)[index[last]],
        None => table.at(index),
    };
    let element = |index: Vec<usize>| {
        let feature = index[last];
        if feature >= cos.width() {
            return Expected::exact(x.at(&index));
        }
        let (leads, distance) =
            if interleaved { (feature.is_multiple_of(2), 1) } else { (feature < half, half) };
        let mut partner = index.clone();
        partner[last] = if leads { feature + distance } else { feature - distance };
        let rotated = if leads { -x.at(&partner) } else { x.at(&partner) };
        let sin = if back { -entry(sin, &partner) } else { entry(sin, &index) };
        Expected::sum([x.at(&index) * entry(cos, &index), rotated * sin])
    };
    indices(&x.shape).map(element).collect()
}

pub(crate) fn rope_tables(args: &RopeTables<&Array>) -> [Vec<Expected>; 2] {
    let magnitude = |slope: f64| 0.1 * slope * args.factor.unwrap_or(1.0).ln() + 1.0;
    let scale = args.scale.unwrap_or(match args.scaling {
        RopeScaling::Yarn if args.mscale == 0.0 || args.mscale_all_dim == 0.0 => magnitude(1.0),
        RopeScaling::Yarn => magnitude(args.mscale) / magnitude(args.mscale_all_dim),
        _ => 1.0,
    });
    [f64::cos, f64::sin].map(|function| {
        let element = |position: f64, feature: usize| {
            let pair = if args.interleaved { feature / 2 } else { feature % (args.width / 2) };
            // The product in f32 is the definition. A computed frequency has the error of a few steps in f64.
            let (angle, angle_error) = match args.frequencies {
                Some(given) => (f64::from(position as f32 * given.data[pair] as f32), 0.0),
                None => (position * frequency(args, pair as f64), position.abs() * 2f64.powi(-46)),
            };
            let slack = scale.abs() * (angle_error + 2f64.powi(-27));
            Expected { value: scale * function(angle), slack }.rounded(DType::F32)
        };
        let row = |&position: &f64| (0..args.width).map(move |feature| element(position, feature));
        args.positions.data.iter().flat_map(row).collect()
    })
}

/// In terms of wavelengths, as the papers have it.
fn frequency(args: &RopeTables<&Array>, pair: f64) -> f64 {
    let width = args.width as f64;
    let factor = args.factor.unwrap_or(1.0);
    let context = args.original_max_position_embeddings.unwrap_or(1) as f64;
    let plain = 1.0 / args.theta.powf(2.0 * pair / width);
    let kept = match args.scaling {
        RopeScaling::Default => 1.0,
        RopeScaling::Linear => 0.0,
        RopeScaling::Dynamic => {
            let length = context.max(args.seq_len.unwrap_or(0) as f64);
            let stretch = factor * (length - context) / context + 1.0;
            return 1.0 / (args.theta * stretch.powf(width / (width - 2.0))).powf(2.0 * pair / width);
        }
        RopeScaling::Llama3 => match context / (TAU / plain) {
            turns if turns >= args.high_freq_factor => 1.0,
            turns if turns <= args.low_freq_factor => 0.0,
            turns => (turns - args.low_freq_factor) / (args.high_freq_factor - args.low_freq_factor),
        },
        RopeScaling::Yarn => {
            let [fast, slow] = [args.beta_fast, args.beta_slow]
                .map(|turns| width * (context / turns / TAU).ln() / args.theta.powi(2).ln());
            let start = if args.truncate { fast.floor() } else { fast }.max(0.0);
            let end = if args.truncate { slow.ceil() } else { slow }.min(width - 1.0);
            let length = if start == end { 0.001 } else { end - start };
            1.0 - ((pair - start) / length).clamp(0.0, 1.0)
        }
    };
    plain * (kept + (1.0 - kept) / factor)
}
