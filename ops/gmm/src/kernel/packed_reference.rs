//! Version 1 of the packed format, restated byte by byte.

use opwright_core::reference::{Array, Expected, indices};
use opwright_core::{DType, Element, Layout, with_float};
use opwright_gemm::{BlockFormat, Quant, WeightShape, format};

use super::v2_reference;
use crate::{Pack, PackBlocks, Unpack};

/// What the header says.
#[derive(Clone, Copy)]
struct Header {
    code: usize,
    extents: [usize; 3],
    group: usize,
}

impl Header {
    fn of(&Pack { weight, quant, group_size, scales, .. }: &Pack<&Array>) -> Self {
        let leading = &weight.shape[..weight.shape.len() - 1];
        let extents = [leading.iter().rev().skip(1).product(), leading[leading.len() - 1], weight.width()];
        let (code, group) = match (quant, weight.dtype) {
            (None, DType::Bf16) => (1, 0),
            (None, dtype) => (dtype.size(), 0),
            (Some(Quant::Int8), _) => (8, 0),
            (Some(Quant::W8a8), _) => (9, 0),
            (Some(_), _) => (10 + usize::from(scales.is_some()), group_size.unwrap_or(32)),
        };
        Self { code, extents, group }
    }

    fn float(&self) -> Option<DType> {
        [(1, DType::Bf16), (2, DType::F16), (4, DType::F32)]
            .into_iter()
            .find(|known| known.0 == self.code)
            .map(|known| known.1)
    }

    fn bits(&self) -> usize {
        self.float().map_or(if self.code < 10 { 8 } else { 4 }, |dtype| 8 * dtype.size())
    }

    fn scale_lines(&self) -> usize {
        match self.code {
            8 | 9 | 11 => 2,
            10 => 1,
            _ => 0,
        }
    }

    fn scale_groups(&self) -> usize {
        if self.group == 0 { 1 } else { self.extents[2].div_ceil(self.group) }
    }

    /// The byte at which a channel's 32 bits start, in a line of its panel.
    fn word(&self, index: &[usize], line: usize) -> usize {
        let [_, columns, inner] = self.extents;
        let lines = inner.div_ceil(32 / self.bits()) + self.scale_groups() * self.scale_lines();
        64 + 64 * ((index[0] * columns.div_ceil(16) + index[1] / 16) * lines + line) + 4 * (index[1] % 16)
    }

    /// The byte at which a channel's scale for one group along K starts.
    fn scale_at(&self, index: &[usize], scale_group: usize) -> usize {
        self.word(index, scale_group * (self.group / 8 + self.scale_lines()))
    }

    /// The bit at which the element `[group, column, k]` starts.
    fn element(&self, index: &[usize]) -> usize {
        let (k, bits) = (index[2], self.bits());
        let line = k * bits / 32 + (1 + k.checked_div(self.group).unwrap_or(0)) * self.scale_lines();
        let word = 8 * self.word(index, line);
        match self.float() {
            Some(DType::F16) => word - 16 * (index[1] % 16) + k % 2 * 256,
            Some(_) => word + k * bits % 32,
            None => word + k % 2 * 16 + k % (32 / bits) / 2 * bits,
        }
    }

    /// The extents that follow N.
    fn tail(&self) -> Vec<usize> {
        let [groups, columns, inner] = self.extents;
        let (channels, padded) =
            (groups.max(1) * columns.max(1), groups.max(1) * columns.max(1).next_multiple_of(16));
        if let Some(dtype) = self.float() {
            return vec![
                self.code,
                (64 + padded * (inner + 1) * dtype.size()).div_ceil(channels * self.code),
            ];
        }
        let (even, scale_bytes) = (inner.next_multiple_of(8 / self.bits()), 4.0 * self.scale_lines() as f64);
        let scale_groups = if self.group == 0 { 0.0 } else { even as f64 / self.group as f64 };
        let channel = (even * self.bits() / 8 + 4) as f64 + scale_bytes * (1.0 + scale_groups);
        let (axes, place) = match self.code {
            8 | 9 => (4, self.code - 8),
            _ => (6, 3 * (self.code - 10) + self.group / 64),
        };
        let mut tail = vec![1; axes];
        tail[place] = ((64.0 + padded as f64 * channel) / channels as f64).ceil() as usize;
        tail[(place + 1) % axes] += even - inner;
        tail
    }
}

/// The scale or the offset of a matrix's column in one group along K.
pub(super) fn given(args: &Pack<&Array>, numbers: &Array, [matrix, column, group]: [usize; 3]) -> f64 {
    let shape = &args.weight.shape;
    let matrices = if shape.len() == 3 && numbers.data.len() > 1 { shape[0] } else { 1 };
    let own = numbers.data.chunks(numbers.data.len() / matrices).cycle().nth(matrix).expect("it cycles");
    let group_rows = args.group_rows.unwrap_or(1);
    let groups = own.len() / shape[shape.len() - 2].div_ceil(group_rows);
    own[column / group_rows * groups + group]
}

/// The shape and the bytes. It cannot search for the scales of `int4`, which must be given.
pub(crate) fn packed(args: &Pack<&Array>) -> (Vec<usize>, Vec<u8>) {
    let Pack { weight, scales, offsets, .. } = *args;
    let leading = &weight.shape[..weight.shape.len() - 1];
    let header @ Header { code, extents, group } = Header::of(args);
    let [groups, columns, inner] = extents;
    let shape = [leading, &header.tail()].concat();
    let mut bytes = b"opwright".to_vec();
    bytes.extend(
        [1, code, groups, columns, inner, group].into_iter().flat_map(|word| (word as u64).to_le_bytes()),
    );
    bytes.resize(shape.iter().product(), 0);

    if let Some(dtype) = header.float() {
        for (index, &value) in indices(&extents).zip(&weight.data) {
            let to = &mut bytes[header.element(&index) / 8..][..dtype.size()];
            with_float!(dtype, T => to.copy_from_slice(&<T as Element>::from_f64(value).to_le_bytes()));
        }
        return (shape, bytes);
    }
    if code == 9 {
        indices(&[groups, columns.next_multiple_of(16), inner.next_multiple_of(4)])
            .for_each(|index| bytes[header.element(&index) / 8] = 128);
    }
    let middle = if weight.dtype == DType::U8 { f64::from(1 << (header.bits() - 1)) } else { 0.0 };
    for (channel, values) in indices(&[groups, columns]).zip(weight.rows()) {
        let own_scale = values.iter().fold(0.0, |greatest, value| value.abs().max(greatest)) as f32 / 127.0;
        for scale_group in 0..header.scale_groups() {
            let given = |array: &Array| given(args, array, [channel[0], channel[1], scale_group]) as f32;
            let (scale, offset) =
                (scales.map_or(own_scale, given), offsets.map_or(0.0, given) - middle as f32);
            for (line, number) in [scale, offset].into_iter().enumerate() {
                bytes[header.scale_at(&channel, scale_group) + 64 * line..][..4]
                    .copy_from_slice(&number.to_le_bytes());
            }
        }
        for (k, &value) in values.iter().enumerate() {
            let code = if scales.is_some() {
                (value - middle) as i8
            } else {
                (value as f32 / own_scale).round_ties_even() as i8
            };
            let bit = header.element(&[channel[0], channel[1], k]);
            bytes[bit / 8] ^= (code as u8 & u8::MAX >> (8 - header.bits())) << (bit % 8);
        }
    }
    (shape, bytes)
}

pub(crate) fn pack(args: &Pack<&Array>) -> [Vec<Expected>; 1] {
    if v2_reference::is_needed(args) {
        return [v2_reference::pack(args)];
    }
    // Which codes stand for a group of `int4`, or for numbers that are not finite, is the kernel's choice.
    let is_free = args.scales.is_none()
        && args.quant.is_some_and(|quant| quant == Quant::Int4 || !args.weight.is_finite());
    // Nor has NaN just one pattern of bits.
    let has_nan = [Some(args.weight), args.scales, args.offsets]
        .iter()
        .flatten()
        .any(|array| array.data.iter().any(|x| x.is_nan()));
    let byte = |(index, byte): (usize, u8)| {
        if index >= 64 && (is_free || has_nan) { Expected::ANY } else { Expected::exact(byte.into()) }
    };
    let header = Header::of(args);
    let mut expected: Vec<_> = packed(args).1.into_iter().enumerate().map(byte).collect();
    if args.scales.is_none() && header.bits() == 8 {
        let inner = header.extents[2];
        let channels = indices(&header.extents[..2]).zip(args.weight.rows());
        // Many grids may have such a channel's values, so tests check those by way of `unpack`.
        for (channel, _) in channels.filter(|(_, values)| may_lie_on_a_grid(values)) {
            for line in 0..header.scale_lines() + inner.div_ceil(4) {
                expected[header.word(&channel, line)..][..4].fill(Expected::ANY);
            }
        }
    }
    [expected]
}

/// Only the header. The rest is each format's own, and tests check it by way of `unpack`, against GGUF's values.
pub(crate) fn pack_blocks(&PackBlocks { blocks, format }: &PackBlocks<&Array>) -> [Vec<Expected>; 1] {
    let shape = Layout::new(DType::U8, &blocks.shape)
        .and_then(|blocks| WeightShape::of_blocks("blocks", &blocks, format));
    let len = shape.and_then(|shape| format::encode(&shape)).expect("the call has been checked").len();
    let leading = &blocks.shape[..blocks.shape.len() - 1];
    let words = [
        2,
        BlockFormat::ALL.iter().position(|&known| known == format).expect("it is listed"),
        leading.iter().rev().skip(1).product(),
        leading[leading.len() - 1],
        blocks.width() / format.block_bytes() * format.block_values(),
        format.block_values(),
    ];
    let mut header = b"opwright".to_vec();
    header
        .extend(words.into_iter().flat_map(|word| (word as u64).to_le_bytes()).chain(format.name().bytes()));
    header.resize(64, 0);
    [(0..len).map(|at| header.get(at).map_or(Expected::ANY, |&byte| Expected::exact(byte.into()))).collect()]
}

/// Whether no two values lie in the same third of a step, if 256 levels span their range. Rounding cannot bring two
/// levels so close.
fn may_lie_on_a_grid(values: &[f64]) -> bool {
    let mut levels = values.to_vec();
    levels.sort_by(f64::total_cmp);
    levels.dedup();
    let [low, .., high] = levels[..] else { return levels.iter().any(|&level| level != 0.0) };
    let third = |level: f64| ((level - low) * ((3.0 * 256.0 - 1.0) / (high - low))).floor();
    levels.len() <= 256 && levels.windows(2).all(|pair| third(pair[0]) != third(pair[1]))
}

pub(crate) fn unpack(Unpack { packed }: &Unpack<&Array>) -> [Vec<Expected>; 1] {
    if packed.data.is_empty() {
        return [Vec::new()];
    }
    let bytes: Vec<u8> = packed.data.iter().map(|&byte| byte as u8).collect();
    let word = |index: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[8 * index + i])) as usize;
    let header = Header { code: word(2), extents: [word(3), word(4), word(5)], group: word(6) };
    let float = |dtype: DType, at: usize| with_float!(dtype, T => Element::to_f64(T::from_le_bytes(std::array::from_fn(|i| bytes[at + i]))));
    let element = |index: Vec<usize>| {
        let bit = header.element(&index);
        if let Some(dtype) = header.float() {
            return Expected::exact(float(dtype, bit / 8));
        }
        let scale = header.scale_at(&index, index[2].checked_div(header.group).unwrap_or(0));
        let (dtype, apart) = if header.code == 10 { (DType::Bf16, 2) } else { (DType::F32, 64) };
        let spare = 8 - header.bits();
        let code =
            ((bytes[bit / 8] >> (bit % 8) << spare) ^ if header.code == 9 { 128 } else { 0 }) as i8 >> spare;
        Expected::exact(f64::from(code) - float(dtype, scale + apart))
            .rounded(DType::F32)
            .times(float(dtype, scale))
    };
    [indices(&header.extents).map(element).collect()]
}
