//! Products with CANN's weights, and sample weights.

use opwright_core::DType::{Bf16, F32, I8, I32, I64, U8};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw, Tensor};

use super::Samples;

/// One group of a weight and of what belongs to it. Each tensor that has no axis G is its own group 0.
#[derive(Clone, Copy, Default)]
pub(super) struct Group<'a> {
    pub(super) index: usize,
    pub(super) bias: Option<&'a Array>,
    pub(super) scale: Option<&'a Array>,
    pub(super) antiquant: [Option<&'a Array>; 2],
}

/// The element (k, n) of a group whose matrix is `[inner, columns]`.
fn element(weight: &Array, group: usize, [inner, columns]: [usize; 2], k: usize, n: usize) -> f64 {
    let nibble = |word: f64, which: usize| (((word as i64 >> (4 * which)) & 15) ^ 8) as f64 - 8.0;
    let flat = (group * inner + k) * columns + n;
    match weight.dtype {
        I32 => nibble(weight.data[flat / 8], n % 8),
        U8 if weight.width() == columns => nibble(weight.data[(group * inner + k) / 2 * columns + n], k % 2),
        U8 => nibble(weight.data[flat / 2], n % 2),
        _ if weight.shape.len() > 3 => {
            let width = weight.width();
            weight.data[group * inner * columns + (n / width * inner + k) * width + n % width]
        }
        _ => weight.data[flat],
    }
}

/// The factor and the offset in a scale, which may be packed.
pub(super) fn unpack(scales: &Array, index: usize) -> [f64; 2] {
    let word = scales.data[index] as i64 as u64;
    match scales.dtype {
        I64 => [f32::from_bits((word as u32) >> 13 << 13).into(), ((word >> 37 & 511) ^ 256) as f64 - 256.0],
        _ => [scales.data[index], 0.0],
    }
}

impl Group<'_> {
    /// A row of `dtype` times a weight, with its bias and scales. `row_scale` is for rows of `i8`.
    pub(super) fn product(
        &self,
        row: &[Expected],
        dtype: DType,
        weight: &Array,
        columns: usize,
        row_scale: f64,
    ) -> Vec<Expected> {
        let (inner, groups) = (row.len(), if weight.shape.len() % 2 == 1 { weight.shape[0] } else { 1 });
        let column = |n: usize| {
            let of_weight = |k: usize| {
                let code = element(weight, self.index, [inner, columns], k, n);
                let at = |tensor: &Array| {
                    let runs = tensor.data.len() / groups / columns;
                    tensor.data[(self.index * runs + k / (inner / runs)) * columns + n]
                };
                let [scale, offset] = self.antiquant.map(|tensor| tensor.map(at));
                scale.map_or(code.into(), |scale| {
                    Expected::exact((code + offset.unwrap_or(0.0)) * scale).rounded(dtype)
                })
            };
            let bias = self.bias.map_or(0.0, |bias| bias.data[self.index * columns + n]);
            if let (I8, U8 | I32, Some(scales)) = (dtype, weight.dtype, self.scale) {
                let runs = scales.data.len() / groups / columns;
                let term = |k: usize| {
                    let word = scales.data[(self.index * runs + k / (inner / runs)) * columns + n] as i64;
                    of_weight(k)
                        .times(f64::from(f32::from_bits(word as u32)))
                        .rounded(F32)
                        .times(row[k].value - 8.0)
                };
                return Expected::sum((0..inner).map(term).chain([bias.into()])).times(row_scale);
            }
            let terms = (0..inner).map(|k| row[k].times(of_weight(k)));
            if dtype != I8 {
                return Expected::sum(terms.chain([bias.into()]));
            }
            let (early, late) =
                if self.bias.is_some_and(|bias| bias.dtype == I32) { (bias, 0.0) } else { (0.0, bias) };
            let sum = terms.fold(Expected::exact(early), |sum, term| Expected {
                value: sum.value + term.value,
                slack: sum.slack + term.slack,
            });
            // A bias near the limits of `i32` makes the sum wrap around.
            let sum = Expected { value: (sum.value as i64 as i32).into(), ..sum };
            self.scale.map_or(sum, |scale| {
                Expected::sum([
                    sum.times(unpack(scale, self.index * columns + n)[0] * row_scale),
                    late.into(),
                ])
            })
        };
        (0..columns).map(column).collect()
    }
}

pub(super) fn exact(row: &[f64]) -> Vec<Expected> {
    row.iter().copied().map(Expected::exact).collect()
}

/// How a sample's rows and weights are stored.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Floats,
    /// Floats times codes of this type, with this many runs of scales, or 0 for no such axis.
    Codes(DType, usize),
    /// Floats times the transpose of 4-bit codes.
    TransposedNibbles,
    Integers,
    /// Integers, with the weight in tiles.
    Tiles,
    /// Floats, likewise.
    FloatTiles,
    /// Integers times 4-bit codes, with this many runs of scales.
    Nibbles(usize),
}

/// A sample weight `[groups.., inner, columns]`, with its bias and its antiquant scales and offsets.
pub(super) fn layer(
    draw: &mut Draw,
    mode: Mode,
    groups: &[usize],
    [inner, columns]: [usize; 2],
) -> (Tensor, Tensor, [Option<Tensor>; 2]) {
    let shape = |tail: &[usize]| [groups, tail].concat();
    let weight = match mode {
        Mode::Floats => draw.scaled(&shape(&[inner, columns]), 0.5),
        Mode::FloatTiles => draw.scaled(&shape(&[columns / 16, inner / 16, 16, 16]), 0.5),
        Mode::Codes(U8, _) | Mode::Nibbles(_) => draw.integers(U8, &shape(&[inner, columns / 2]), 0..256),
        Mode::Codes(I32, _) => draw.integers(I32, &shape(&[inner, columns / 8]), i32::MIN.into()..1 << 31),
        Mode::TransposedNibbles => draw.integers(U8, &shape(&[inner / 2, columns]), 0..256),
        Mode::Tiles => draw.integers(I8, &shape(&[columns / 32, inner / 16, 16, 32]), -128..128),
        _ => draw.integers(I8, &shape(&[inner, columns]), -128..128),
    };
    let bias = match mode {
        Mode::Integers | Mode::Tiles => draw.integers(I32, &shape(&[columns]), -9999..9999),
        Mode::Nibbles(..) => draw.between(F32, &shape(&[columns]), -1.0, 1.0),
        _ => draw.between(if draw.dtype == Bf16 { F32 } else { draw.dtype }, &shape(&[columns]), -1.0, 1.0),
    };
    let heads = match mode {
        Mode::Codes(_, 0) | Mode::TransposedNibbles => Some(shape(&[columns])),
        Mode::Codes(_, runs) => Some(shape(&[runs, columns])),
        _ => None,
    };
    let step = if weight.dtype() == I8 { 0.004 } else { 0.06 };
    (weight, bias, [step, 3.0].map(|size| heads.as_ref().map(|shape| draw.scaled(shape, size))))
}

pub(super) fn rows(draw: &mut Draw, mode: Mode, shape: &[usize]) -> Tensor {
    if matches!(mode, Mode::Integers | Mode::Tiles | Mode::Nibbles(..)) {
        draw.integers(I8, shape, -128..128)
    } else {
        draw.floats(shape)
    }
}

/// Scales of about `size`. Packed ones have noise in the bits that are dropped, and offsets of up to `offset`.
pub(super) fn scales(draw: &mut Draw, dtype: DType, shape: &[usize], size: f64, offset: usize) -> Tensor {
    draw.tensor(dtype, shape, |draw, _| {
        let (scale, offset) =
            (size * (1.5 + draw.number()), (draw.below(2 * offset + 1) as i64 - offset as i64) & 511);
        if dtype == I64 {
            (i64::from((scale as f32).to_bits()) | offset << 37 | 1 << 46) as f64
        } else {
            scale
        }
    })
}
