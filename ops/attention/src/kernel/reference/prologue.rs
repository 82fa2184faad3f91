//! The prologue of latent attention, with the bounds of each step carried into the next.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, unit_roundoff};
use opwright_gemm::reference::{hidden_dtype, product};

use crate::MlaPrologue;

/// `rms_norm(row, weight, eps) * factor`.
pub fn normalise(row: &[Expected], weight: &Array, eps: f64, factor: f64) -> Vec<Expected> {
    let squares = Expected::sum(row.iter().map(|&x| x.times(x)));
    let mean = squares.value / row.len() as f64 + eps;
    let least = mean - squares.slack / row.len() as f64;
    if least.is_nan() || least < f32::MIN_POSITIVE.into() {
        return vec![Expected::ANY; row.len()];
    }
    // Eight roundings follow the sum.
    let slack = least.sqrt().recip() * (1.0 + 8.0 * unit_roundoff(DType::F32)) - mean.sqrt().recip();
    let scale = Expected { value: mean.sqrt().recip(), slack }.times(factor);
    row.iter().zip(&weight.data).map(|(x, &weight)| x.times(scale).times(weight)).collect()
}

/// The rotated row, with the first features of all pairs before the second ones.
pub fn rotate(row: &[Expected], cos: &[f64], sin: &[f64], interleaved: bool) -> Vec<Expected> {
    let half = row.len() / 2;
    let pair = |i: usize| if interleaved { (row[2 * i], row[2 * i + 1]) } else { (row[i], row[half + i]) };
    let firsts = (0..half).map(|i| Expected::sum([pair(i).0.times(cos[i]), pair(i).1.times(-sin[i])]));
    let seconds =
        (0..half).map(|i| Expected::sum([pair(i).1.times(cos[half + i]), pair(i).0.times(sin[half + i])]));
    firsts.chain(seconds).collect()
}

/// A row as codes of -127 to 127, each within half a step of its value, and their scale.
fn as_codes(row: &[Expected]) -> (Vec<Expected>, Expected) {
    if row.iter().any(|x| !(x.value + x.slack).is_finite()) {
        return (vec![Expected::ANY; row.len()], Expected::ANY);
    }
    let greatest = |part: fn(&Expected) -> f64| row.iter().map(part).fold(0.0, f64::max) / 127.0;
    let step = Expected {
        value: greatest(|x| x.value.abs()).max(f32::MIN_POSITIVE.into()),
        slack: greatest(|x| x.slack),
    };
    let least = (step.value - step.slack).max(f32::MIN_POSITIVE.into());
    let code = |x: &Expected| Expected {
        value: x.value / step.value,
        slack: 0.5001 + (x.slack + 127.0 * step.slack) / least,
    };
    (row.iter().map(code).collect(), step)
}

pub(crate) fn mla_prologue(args: &MlaPrologue<&Array>) -> Vec<Vec<Expected>> {
    let exact = |values: &[f64]| values.iter().copied().map(Expected::exact).collect::<Vec<_>>();
    let rotary = args.cos.width();
    let mut queries = Vec::new();
    let mut all_compressed = Vec::new();
    let mut cache = exact(&args.cache.data);
    let mut scales = args.scales.map(|scales| exact(&scales.data));
    for (token, x) in args.x.rows().enumerate() {
        let rotated =
            |row: &[Expected]| rotate(row, args.cos.row(token), args.sin.row(token), args.interleaved);
        let mut compressed = exact(x);
        if let Some((weight, norm)) = args.q_down.zip(args.q_norm) {
            compressed = normalise(&product(x, weight, 0, None), norm, args.eps, args.q_scale);
            all_compressed.extend(&compressed);
            compressed.iter_mut().for_each(|value| *value = value.stored(args.x.dtype));
        }
        let projected = product(&compressed, args.q_weight, 0, None);
        let size = projected.len() / args.heads;
        for head in 0..args.heads {
            let (plain, pairs) = projected[head * size..][..size].split_at(size - rotary);
            queries.extend(args.key_weight.map_or(plain.to_vec(), |weight| {
                let dtype = hidden_dtype(args.x.dtype, weight);
                product(&Vec::from_iter(plain.iter().map(|value| value.stored(dtype))), weight, head, None)
            }));
            queries.extend(rotated(pairs));
        }

        let Ok(slot) = usize::try_from(args.slots.data[token] as i64) else { continue };
        let projected = product(x, args.kv_weight, 0, None);
        let (latent, pairs) = projected.split_at(projected.len() - rotary);
        let mut row = [normalise(latent, args.kv_norm, args.eps, args.kv_scale), rotated(pairs)].concat();
        if let Some(scales) = &mut scales {
            (row, scales[slot]) = as_codes(&row);
        }
        cache[slot * row.len()..][..row.len()].copy_from_slice(&row);
    }
    let compressed = args.return_compressed.then_some(all_compressed);
    [Some(queries), compressed, Some(cache), scales].into_iter().flatten().collect()
}
