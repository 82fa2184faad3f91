use attention::variants::prologue::{normalise, rotate};
use opwright_core::DType::{F32, I8, I32, I64};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw};

use super::weights::{self, Group, Mode, exact};
use super::{Case, Results, Samples, case, code, quantise};
use crate::host::mla::MlaPrologValues;

/// The page of a token and its row there, unless it is skipped.
fn place(args: &MlaPrologValues, token: usize) -> Option<(usize, usize)> {
    let mode = args.cache_mode.name();
    if !mode.starts_with("PA") {
        return Some((token, 0));
    }
    let (index, size) = (&args.index?.data, args.kv_cache.shape[1]);
    if !mode.contains("BLK") {
        return (index[token] >= 0.0).then(|| (index[token] as usize / size, index[token] as usize % size));
    }
    let ends: Vec<usize> = match args.x.shape[..] {
        [batch, len, _] => (1..=batch).map(|sequence| sequence * len).collect(),
        _ => args.ends?.data.iter().map(|&end| end as usize).collect(),
    };
    let start_of = |sequence: usize| if sequence == 0 { 0 } else { ends[sequence - 1] };
    let own = ends.iter().position(|&end| token < end)?;
    let before: usize = (0..own).map(|sequence| (ends[sequence] - start_of(sequence)).div_ceil(size)).sum();
    let position = token - start_of(own);
    let page = index[before + position / size];
    (page >= 0.0).then_some((page as usize, position % size))
}

fn store(
    args: &MlaPrologValues,
    field: &str,
    [cache, factors]: [Option<&Array>; 2],
    token: usize,
    row: &[Expected],
    results: &mut Results,
) {
    let (Some(cache), Some((page, within))) = (cache, place(args, token)) else { return };
    let mode = args.cache_mode.name();
    let size = if mode.starts_with("PA") { cache.shape[1] } else { 1 };
    let chunk = if mode.ends_with("NZ") { 32 / cache.dtype.size() } else { row.len() };
    for (feature, &value) in row.iter().enumerate() {
        let at = page * size * row.len() + (feature / chunk * size + within) * chunk + feature % chunk;
        let value =
            factors.map_or(value, |factors| code(value.times(factors.data[feature % factors.data.len()])));
        results.put(field, at, [value]);
    }
}

/// A row times a matrix, with its scales if both are of i8. The row's own scale may be in doubt.
fn project(
    row: &[Expected],
    own: Expected,
    weight: &Array,
    scale: Option<&Array>,
    columns: usize,
) -> Vec<Expected> {
    let sums = Group { scale, ..Group::default() }.product(row, weight.dtype, weight, columns, 1.0);
    sums.into_iter().map(|sum| sum.times(own).rounded(F32)).collect()
}

pub(crate) fn mla_prolog(args: &MlaPrologValues, results: &mut Results) {
    let &[heads, plain, latent] = &args.key_weight.shape[..] else { unreachable!("it has three axes") };
    let rotary = args.sin.width();
    let float = args.q_norm.dtype;
    for (token, x) in args.x.rows().enumerate() {
        let rotated = |row: &[Expected]| rotate(row, args.cos.row(token), args.sin.row(token), true);
        let own = Expected::exact(args.x_scales.map_or(1.0, |scales| scales.data[token]));
        let kv = project(&exact(x), own, args.kv_down, args.kv_down_scales, latent + rotary);
        let normed = normalise(&kv[..latent], args.kv_norm, args.kv_eps, args.kv_scale);
        store(args, "kv_cache", [Some(args.kv_cache), args.kv_factors], token, &normed, results);
        store(
            args,
            "kr_cache",
            [Some(args.kr_cache), args.kr_factors],
            token,
            &rotated(&kv[latent..]),
            results,
        );

        let sums = project(&exact(x), own, args.q_down, args.q_down_scales, args.q_norm.data.len());
        let mut cq = normalise(&sums, args.q_norm, args.q_eps, args.q_scale);
        let mut own = Expected::exact(1.0);
        if args.q_up.dtype == I8 {
            for (value, &smoothing) in
                cq.iter_mut().zip(args.smoothing.iter().flat_map(|scales| &scales.data))
            {
                *value = value.times(smoothing).rounded(F32);
            }
            (cq, own) = quantise(&cq);
        }
        if args.compressed.is_some() {
            results.put("compressed", token * cq.len(), cq.clone());
            if args.q_up.dtype == I8 {
                results.put("compressed_scales", token, [own]);
            }
        }
        cq.iter_mut().for_each(|value| *value = value.stored(args.q_up.dtype));

        let projected = project(&cq, own, args.q_up, args.q_up_scales, heads * (plain + rotary));
        for head in 0..heads {
            let (qc, qr) = projected[head * (plain + rotary)..][..plain + rotary].split_at(plain);
            let qc = Vec::from_iter(qc.iter().map(|value| value.stored(float)));
            let mut query =
                Group { index: head, ..Group::default() }.product(&qc, float, args.key_weight, latent, 1.0);
            let mut rope = rotated(qr);
            let row = token * heads + head;
            if args.query.dtype == I8 {
                let (codes, scale) = quantise(&query);
                let factor = args.kv_factors.and_then(|factors| factors.data.first().copied()).unwrap_or(1.0);
                let least = scale.value - scale.slack;
                let inverse =
                    Expected { value: scale.value.recip(), slack: least.recip() - scale.value.recip() };
                for value in &mut rope {
                    let scaled = value.times(factor).rounded(F32).times(inverse).rounded(F32);
                    // A query of zeros has the least scale, over which nearly anything overflows.
                    *value = if least > 1e-30 && scaled.value.abs() + scaled.slack < 6e4 {
                        scaled
                    } else {
                        Expected::ANY
                    };
                }
                results.put("query_scales", row, [scale]);
                query = codes;
            }
            results.put("query", row * latent, query);
            results.put("query_rope", row * rotary, rope);
        }
    }
}

/// What a sample varies.
struct Sample {
    /// The modes of the weights, of the caches and of the queries.
    modes: [usize; 3],
    /// Whether the weights are NZ.
    tiled: bool,
    tokens: &'static [usize],
    cache_mode: &'static str,
}

impl Sample {
    /// As the second version takes it. It has 2 heads, and 3 pages of 2 tokens.
    fn draw(&self, draw: &mut Draw) -> Case {
        let [weight_mode, kv_mode, query_mode] = self.modes;
        let [hidden, compressed, plain, latent, rotary] =
            if self.tiled { [16, 32, 16, 32, 32] } else { [7, 9, 3, 5, 6] };
        let count = self.tokens.iter().product();
        let shape = |tail: &[usize]| [self.tokens, tail].concat();
        let float = draw.dtype;
        let or_codes = |quantised: bool| if quantised { I8 } else { float };
        let mut matrix = |quantised: bool, shape: [usize; 2]| {
            let mode = match (quantised, self.tiled) {
                (true, true) => Mode::Tiles,
                (true, false) => Mode::Integers,
                (false, true) => Mode::FloatTiles,
                (false, false) => Mode::Floats,
            };
            (
                weights::layer(draw, mode, &[], shape).0,
                quantised.then(|| weights::scales(draw, F32, &[1, shape[1]], 3e-3, 0)),
            )
        };
        let q_down = matrix(weight_mode == 2, [hidden, compressed]);
        let q_up = matrix(weight_mode > 0, [compressed, 2 * (plain + rotary)]);
        let kv_down = matrix(weight_mode == 2, [hidden, latent + rotary]);
        let cache = |draw: &mut Draw, dtype: DType, width: usize| {
            draw.output(
                dtype,
                &if self.cache_mode.starts_with("PA") { vec![3, 2, 1, width] } else { shape(&[1, width]) },
            )
        };
        let places = [4, -1, 0, 5, 1, 2];
        case! {
            x: weights::rows(draw, if weight_mode == 2 { Mode::Integers } else { Mode::Floats }, &shape(&[hidden])),
            x_scales: (weight_mode == 2).then(|| draw.between(F32, &[count, 1], 4e-3, 8e-3)),
            q_down: q_down.0, q_down_scales: q_down.1, q_up: q_up.0, q_up_scales: q_up.1,
            kv_down: kv_down.0, kv_down_scales: kv_down.1, key_weight: draw.floats(&[2, plain, latent]),
            q_norm: draw.floats(&[compressed]), kv_norm: draw.floats(&[latent]),
            sin: draw.floats(&shape(&[rotary])), cos: draw.floats(&shape(&[rotary])),
            kv_cache: cache(draw, or_codes(kv_mode > 0), latent), kr_cache: cache(draw, or_codes(kv_mode == 2), rotary),
            kv_factors: (kv_mode > 0).then(|| draw.between(F32, &[1, if kv_mode == 2 { latent } else { 1 }], 60.0, 90.0)),
            kr_factors: (kv_mode == 2).then(|| draw.between(F32, &[1, rotary], 60.0, 90.0)),
            smoothing: (weight_mode > 0 && kv_mode > 0).then(|| draw.between(F32, &[1, compressed], 0.5, 2.0)),
            index: self.cache_mode.starts_with("PA").then(|| draw.exactly(I64, self.tokens, &places)),
            cache_mode: self.cache_mode, q_eps: 0.01, kv_eps: 0.1,
            query: draw.output(or_codes(query_mode == 1), &shape(&[2, latent])), query_rope: draw.result(&shape(&[2, rotary])),
            query_scales: draw.output(F32, &if query_mode == 1 { vec![count, 2, 1] } else { vec![1] }),
        }
    }

    /// As the third does.
    fn with_modes(&self, draw: &mut Draw) -> Case {
        let [weight_mode, kv_mode, query_mode] = self.modes;
        let compressed = [self.tokens, &[if self.tiled { 32 } else { 9 }]].concat();
        case! {
            self.draw(draw); weight_mode: weight_mode, kv_mode: kv_mode, query_mode: query_mode, q_scale: 1.5, kv_scale: 0.75,
            compressed: (kv_mode != 1).then(|| draw.output(if weight_mode > 0 { I8 } else { draw.dtype }, &compressed)),
            compressed_scales: draw.output(F32, &[self.tokens.iter().product(), 1]),
        }
    }
}

pub(crate) fn samples(draw: &mut Draw) -> Vec<Case> {
    if draw.dtype == F32 {
        return Vec::new();
    }
    let sample = |modes, tiled, tokens, cache_mode| Sample { modes, tiled, tokens, cache_mode };
    let both = [
        sample([0, 0, 0], false, &[0], "PA_BSND"),
        sample([2, 1, 1], true, &[3], "PA_NZ"),
        sample([1, 2, 0], false, &[2, 3], "PA_BSND"),
        sample([0, 0, 0], true, &[5], "PA_BSND"),
    ];
    let mut cases =
        Vec::from_iter(both.iter().flat_map(|sample| [sample.draw(draw), sample.with_modes(draw)]));
    cases.extend([
        sample([2, 0, 0], false, &[2, 2], "BSND").with_modes(draw),
        sample([1, 0, 0], false, &[3], "TND").with_modes(draw),
        case!(sample([0, 0, 0], true, &[1, 3], "PA_BLK_NZ").with_modes(draw); index: draw.exactly(I64, &[1, 2], &[2, 0])),
        case! {
            sample([0, 0, 0], false, &[6], "PA_BLK_BSND").with_modes(draw);
            index: draw.exactly(I64, &[3], &[1, -1, 0]), ends: draw.exactly(I32, &[3], &[3, 3, 5]),
        },
    ]);
    cases
}
