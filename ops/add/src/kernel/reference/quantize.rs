use opwright_core::DType;
use opwright_core::reference::{Array, Expected, round_to};

use crate::Quantize;

pub(crate) fn quantize(&Quantize { x, smooth, scale, offset }: &Quantize<&Array>) -> [Vec<Expected>; 2] {
    let smooth = smooth.map(|smooth| &smooth.data[..]);
    let offset = offset.map(|offset| &offset.data[..]);
    let (codes, scales): (Vec<_>, _) = x.rows().map(|row| quantize_row(row, smooth, scale, offset)).unzip();
    [codes.concat(), scales]
}

/// The codes and the scale of one row, with the options of [`quantize`](crate::quantize()).
pub fn quantize_row(
    row: &[f64],
    smooth: Option<&[f64]>,
    scale: Option<f64>,
    offset: Option<&[f64]>,
) -> (Vec<Expected>, Expected) {
    let at = |numbers: &[f64], column: usize| numbers[column % numbers.len()];
    let smoothed = row.iter().enumerate().map(|(column, &x)| match smooth {
        Some(smooth) => in_f32(x * at(smooth, column)),
        None => Expected::exact(x),
    });
    let Some(scale) = scale.map(|scale| round_to(DType::F32, scale)) else {
        return quantise(&smoothed.collect::<Vec<_>>());
    };
    let codes = smoothed.enumerate().map(|(column, value)| {
        let scaled = value.times(scale.recip()).rounded(DType::F32);
        code(Expected { value: scaled.value + offset.map_or(0.0, |offset| at(offset, column)), ..scaled })
    });
    (codes.collect(), Expected::exact(scale))
}

/// A product that is kept in f32, where it may overflow or be subnormal.
fn in_f32(value: f64) -> Expected {
    let rounded = round_to(DType::F32, value);
    Expected { value, slack: (rounded - value).abs() }
}

/// The nearest `i8`, ties to even. Where the value is in doubt, so may the code be.
pub fn code(value: Expected) -> Expected {
    if !(value.value + value.slack).is_finite() {
        return Expected::ANY;
    }
    let nearest = |value: f64| value.round_ties_even().clamp(-128.0, 127.0);
    let doubt = value.rounded(DType::F32).rounded(DType::F32).slack;
    let code = nearest(value.value);
    Expected {
        value: code,
        slack: (nearest(value.value + doubt) - code).max(code - nearest(value.value - doubt)),
    }
}

/// The codes of a row that spans -127 to 127, and their scale.
pub fn quantise(row: &[Expected]) -> (Vec<Expected>, Expected) {
    if row.iter().any(|x| !(x.value + x.slack).is_finite()) {
        return (vec![Expected::ANY; row.len()], Expected::ANY);
    }
    let greatest = |part: fn(&Expected) -> f64| row.iter().map(part).fold(0.0, f64::max) / 127.0;
    let value = greatest(|x| x.value.abs()).max(f32::MIN_POSITIVE.into());
    let scale = Expected { value, slack: greatest(|x| x.slack) }.rounded(DType::F32);
    let inverse = Expected { value: 1.0 / value, slack: 2.0 * scale.slack / value / value };
    (row.iter().map(|x| code(x.times(inverse))).collect(), scale)
}
