//! What `pack` writes in version 2 of the packed format, restated byte by byte.

use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Element, Layout, with_float};
use opwright_gemm::Quant;

use super::packed_reference::given;
use crate::Pack;

/// The bytes so far. `None` is any byte.
type Bytes = Vec<Option<u8>>;

struct Weight<'a> {
    args: &'a Pack<&'a Array>,
    quant: Quant,
    /// E, N and K.
    extents: [usize; 3],
    /// Values of k that share a scale, if not all of them.
    group: Option<usize>,
}

pub(super) fn is_needed(args: &Pack<&Array>) -> bool {
    matches!(
        (args.quant, args.group_size),
        (Some(Quant::W4a8 | Quant::Fp8), _) | (Some(Quant::W8a8), Some(_))
    )
}

pub(super) fn pack(args: &Pack<&Array>) -> Vec<Expected> {
    let quant = args.quant.expect("version 2 has no floats");
    let shape = &args.weight.shape;
    let extents = [if shape.len() == 3 { shape[0] } else { 1 }, shape[shape.len() - 2], args.weight.width()];
    let is_per_channel =
        args.scales.is_some_and(|scales| scales.shape.len() < shape.len() || scales.width() == 1);
    let group = args.group_size.or((quant == Quant::W4a8 && !is_per_channel).then_some(32));
    let weight = Weight { args, quant, extents, group };
    let (number, span, panels) = if quant == Quant::Fp8 { weight.fp8() } else { weight.blocks() };

    let mut header = b"opwright".to_vec();
    let words = [2, number, extents[0], extents[1], extents[2], span];
    header.extend(words.into_iter().flat_map(|word| (word as u64).to_le_bytes()).chain(quant.name().bytes()));
    header.resize(64, 0);
    let mut bytes: Bytes = header.into_iter().map(Some).chain(panels).collect();
    let layouts =
        args.with_tensors(|array| Layout::new(array.dtype, &array.shape).expect("it is an array's"));
    let [packed] = crate::host::pack::infer(&layouts).expect("the call has been checked");
    assert!(packed.is_empty() || bytes.len() <= packed.len());
    bytes.resize(packed.len(), Some(0));
    bytes.into_iter().map(|byte| byte.map_or(Expected::ANY, |byte| Expected::exact(byte.into()))).collect()
}

/// NaN has more than one pattern of bits.
fn push_float(bytes: &mut Bytes, dtype: DType, value: f64) {
    with_float!(dtype, T => bytes.extend(<T as Element>::from_f64(value).to_le_bytes().map(|byte| (!value.is_nan()).then_some(byte))));
}

fn e4m3(code: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f64::from(code & 7));
    let magnitude =
        if exponent == 0 { mantissa / 512.0 } else { (8.0 + mantissa) * 2f64.powi(exponent - 10) };
    if code < 128 { magnitude } else { -magnitude }
}

impl Weight<'_> {
    /// The values of k between stored scales, if there are several: a power of two.
    fn span(&self, most: usize) -> Option<usize> {
        let inner = self.extents[2];
        let group = self.group.filter(|&group| group < inner || group.is_power_of_two() && group >= 32)?;
        let most = if inner.is_multiple_of(32) { most } else { 32 };
        [256, 128, 64, 32].into_iter().find(|&span| span <= most && group.is_multiple_of(span))
    }

    /// For each panel its matrix, and the column in each lane that has one.
    fn panels(&self) -> impl Iterator<Item = (usize, [Option<usize>; 16])> {
        let [matrices, columns, _] = self.extents;
        let lanes =
            move |first: usize| std::array::from_fn(|lane| (first + lane < columns).then_some(first + lane));
        (0..matrices)
            .flat_map(move |matrix| (0..columns).step_by(16).map(move |first| (matrix, lanes(first))))
    }

    fn channel(&self, matrix: usize, column: usize) -> &[f64] {
        self.args.weight.row(matrix * self.extents[1] + column)
    }

    fn given(&self, numbers: &Array, matrix: usize, column: usize, k: usize) -> f64 {
        given(self.args, numbers, [matrix, column, self.group.map_or(0, |group| k / group)])
    }

    /// The format's number, its span and its bytes.
    fn fp8(&self) -> (usize, usize, Bytes) {
        let inner = self.extents[2];
        let span = self.span(128);
        let runs: Vec<_> = match span {
            Some(span) => (0..inner).step_by(span).map(|k| k..inner.min(k + span)).collect(),
            None => std::iter::once(0..inner).collect(),
        };
        let mut bytes = Bytes::new();
        for ((matrix, columns), ks) in self.panels().flat_map(|panel| runs.iter().map(move |ks| (panel, ks)))
        {
            let lanes = columns.map(|column| column.map(|column| self.fp8_run(matrix, column, ks.clone())));
            lanes.iter().for_each(|lane| {
                push_float(&mut bytes, DType::F32, lane.as_ref().map_or(0.0, |lane| lane.0))
            });
            for k in 0..ks.len().next_multiple_of(4) {
                let code = |lane: &Option<(f64, Bytes)>| lane.as_ref()?.1.get(k).copied();
                bytes.extend(lanes.iter().map(|lane| code(lane).unwrap_or(Some(0))));
            }
        }
        let number = match span {
            None => 304 + inner % 32,
            Some(32) => 336 + inner % 32,
            Some(span) => 367 + span / 64,
        };
        (number, span.unwrap_or(0), bytes)
    }

    /// The scale and the codes of some k.
    fn fp8_run(&self, matrix: usize, column: usize, ks: std::ops::Range<usize>) -> (f64, Bytes) {
        let channel = self.channel(matrix, column);
        let values = &channel[ks.clone()];
        if let Some(scales) = self.args.scales {
            let scale = match () {
                _ if values.iter().any(|&code| code as u8 & 127 == 127) => f64::NAN,
                _ if scales.data.is_empty() => 0.0,
                _ => self.given(scales, matrix, column, ks.start),
            };
            return (scale, values.iter().map(|&code| Some(code as u8)).collect());
        }
        let mut groups = channel.chunks(self.group.unwrap_or(usize::MAX));
        let group = groups.nth(self.group.map_or(0, |group| ks.start / group)).unwrap_or(&[]);
        if !group.iter().all(|value| value.is_finite()) {
            return (f64::NAN, vec![None; ks.len()]);
        }
        let scale = group.iter().fold(0.0, |greatest, value| value.abs().max(greatest)) as f32 / 448.0;
        let code = |&value: &f64| {
            let scaled = if scale == 0.0 || value == 0.0 { 0.0 } else { f64::from(value as f32 / scale) };
            let distance = |code: u8| ((e4m3(code) - scaled.abs()).abs().to_bits(), code % 2);
            let nearest = (0..127).min_by_key(|&code| distance(code))?;
            Some(nearest + if scaled < 0.0 { 128 } else { 0 })
        };
        (scale.into(), values.iter().map(code).collect())
    }

    /// The type of an entry's floats, how many it has, and whether a shift follows them.
    fn entry(&self) -> (DType, usize, bool) {
        let is_unsigned = self.args.weight.dtype == DType::U8;
        match (self.args.scales.map(|scales| scales.dtype), self.args.offsets.map(|offsets| offsets.dtype)) {
            _ if !self.extents[2].is_multiple_of(32) => (DType::F32, 2, true),
            (None, _) if self.quant == Quant::W4a8 => (DType::Bf16, 2, false),
            (None, _) => (DType::F32, 1, false),
            (Some(scales), None) => (scales, 1 + usize::from(is_unsigned), false),
            (Some(scales), Some(DType::I8 | DType::U8)) => (scales, 2, false),
            (Some(_), Some(DType::I32)) => (DType::F32, 2, false),
            (Some(scales), Some(offsets)) => {
                (if scales == offsets && !is_unsigned { scales } else { DType::F32 }, 2, is_unsigned)
            }
        }
    }

    /// The values of k in the order of a matrix's stored codes.
    fn order(&self, matrix: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.extents[2]).collect();
        if let Some(indices) = self.args.group_indices {
            order
                .sort_by_key(|&k| indices.row(if indices.shape.len() == 2 { matrix } else { 0 })[k] as usize);
        }
        order
    }

    /// As [`Weight::fp8`]. It cannot search for scales, so the panels of floats may hold anything.
    fn blocks(&self) -> (usize, usize, Bytes) {
        let [matrices, _, inner] = self.extents;
        let bits = if self.quant == Quant::W4a8 { 4 } else { 8 };
        let half = f64::from(1 << (bits - 1));
        let middle = if self.args.weight.dtype == DType::U8 { half } else { 0.0 };
        let (dtype, floats, is_shifted) = self.entry();
        let span = if inner.is_multiple_of(32) { self.span(256).unwrap_or(256) } else { 32 };

        let mut bytes = Bytes::new();
        for (matrix, columns) in self.panels() {
            let order = self.order(matrix);
            let code = |column: Option<usize>, place: usize| match (column, order.get(place)) {
                (Some(column), Some(&k)) => (self.channel(matrix, column)[k] - middle + half) as u8,
                _ => half as u8,
            };
            for first in (0..inner).step_by(256) {
                let end = inner.min(first + 256);
                for k in (first..end).step_by(span) {
                    let moved = if is_shifted { 0.0 } else { middle };
                    for (numbers, moved) in
                        [(self.args.scales, 0.0), (self.args.offsets, moved)].into_iter().take(floats)
                    {
                        let number = |column| {
                            numbers.map_or(0.0, |numbers| self.given(numbers, matrix, column, k)) - moved
                        };
                        columns
                            .iter()
                            .for_each(|column| push_float(&mut bytes, dtype, column.map_or(0.0, number)));
                    }
                    bytes.extend([Some(middle as u8); 16].into_iter().filter(|_| is_shifted));
                }
                bytes.resize(bytes.len().next_multiple_of(64), Some(0));
                for line in (first..end.next_multiple_of(32)).step_by(32 / bits) {
                    for (column, place) in
                        columns.iter().flat_map(|&column| (line..line + 4).map(move |k| (column, k)))
                    {
                        let high = if bits == 4 { code(column, place + 4) << 4 } else { 0 };
                        bytes.push(Some(code(column, place) | high));
                    }
                }
            }
        }
        if self.args.scales.is_none() {
            bytes.fill(None);
        }
        let permuted = usize::from(self.args.group_indices.is_some());
        let orders = (0..matrices * permuted).flat_map(|matrix| self.order(matrix));
        bytes.extend(orders.flat_map(|k| (k as u32).to_le_bytes()).map(Some));

        let of_type = [DType::Bf16, DType::F16].into_iter().position(|known| known == dtype).unwrap_or(2);
        let entry = 2 * of_type + floats - 1 + usize::from(is_shifted);
        let number = match inner % 32 {
            0 => 64 + 8 * (7 * (bits / 8) + entry) + 2 * (span / 32).ilog2() as usize + permuted,
            remainder => 176 + 64 * permuted + 32 * (bits / 8) + remainder,
        };
        (number, span, bytes)
    }
}
