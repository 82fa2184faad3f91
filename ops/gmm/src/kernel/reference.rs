//! The formulas in plain `f64`, and the packed format restated byte by byte.

use opwright_core::reference::{Array, Expected, indices};
use opwright_core::{DType, Element, with_float};
use opwright_gemm::reference::{activate, product};

use crate::{GroupedLinear, Linear, Pack, Unpack};

pub(crate) fn linear(Linear { x, weight, bias, activation }: &Linear<&Array>) -> [Vec<Expected>; 1] {
    let sums = x.rows().flat_map(|row| product(row, weight, 0, *bias));
    [sums.map(|sum| activation.map_or(sum, |activation| activate(activation, sum))).collect()]
}

pub(crate) fn grouped_linear(
    GroupedLinear { x, weight, ends, bias }: &GroupedLinear<&Array>,
) -> [Vec<Expected>; 1] {
    let row = |(index, row): (usize, &[f64])| match ends.data.iter().position(|&end| (index as f64) < end) {
        Some(group) => product(row, weight, group, *bias),
        None => vec![Expected::exact(0.0); weight.shape[1]],
    };
    [x.rows().enumerate().flat_map(row).collect()]
}

const CODES: [(DType, usize); 3] = [(DType::Bf16, 1), (DType::F16, 2), (DType::F32, 4)];

/// Where version 1 of the format keeps element `[group, column, k]` of a weight with these extents.
fn offset(dtype: DType, [_, columns, inner]: [usize; 3], index: &[usize]) -> usize {
    let &[group, column, k] = index else { unreachable!("three axes") };
    let per_line = 4 / dtype.size();
    let panel = group * columns.div_ceil(16) + column / 16;
    let line = panel * inner.div_ceil(per_line) + k / per_line;
    let within = if dtype == DType::Bf16 { column % 16 * 2 + k % 2 } else { k % per_line * 16 + column % 16 };
    64 + 64 * line + within * dtype.size()
}

pub(crate) fn packed_bytes(weight: &Array) -> Array {
    let (dtype, leading) = (weight.dtype, &weight.shape[..weight.shape.len() - 1]);
    let extents @ [groups, columns, inner] =
        [leading.iter().rev().skip(1).product(), leading[leading.len() - 1], weight.width()];
    let code = CODES.iter().find(|(coded, _)| *coded == dtype).map_or(0, |(_, code)| *code);
    let room = 64 + groups.max(1) * columns.max(1).next_multiple_of(16) * (inner + 1) * dtype.size();
    let shape = [leading, &[code, room.div_ceil(groups.max(1) * columns.max(1) * code)]].concat();

    let mut bytes = b"opwright".to_vec();
    bytes.extend([1, code, groups, columns, inner].into_iter().flat_map(|word| (word as u64).to_le_bytes()));
    bytes.resize(shape.iter().product(), 0);
    for (index, &value) in indices(&extents).zip(&weight.data) {
        let to = &mut bytes[offset(dtype, extents, &index)..][..dtype.size()];
        with_float!(dtype, T => to.copy_from_slice(&T::from_f64(value).to_le_bytes()));
    }
    Array { dtype: DType::U8, shape, data: bytes.into_iter().map(f64::from).collect() }
}

pub(crate) fn pack(Pack { weight }: &Pack<&Array>) -> [Vec<Expected>; 1] {
    [packed_bytes(weight).data.into_iter().map(Expected::exact).collect()]
}

pub(crate) fn unpack(Unpack { packed }: &Unpack<&Array>) -> [Vec<Expected>; 1] {
    if packed.data.is_empty() {
        return [Vec::new()];
    }
    let bytes: Vec<u8> = packed.data.iter().map(|&byte| byte as u8).collect();
    let word = |index: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[8 * index + i])) as usize;
    let (dtype, _) = CODES.into_iter().find(|(_, code)| *code == word(2)).unwrap_or(CODES[0]);
    let extents = [word(3), word(4), word(5)];
    let element = |index: Vec<usize>| {
        let at = offset(dtype, extents, &index);
        with_float!(dtype, T => Expected::exact(Element::to_f64(T::from_le_bytes(std::array::from_fn(|i| bytes[at + i])))))
    };
    [indices(&extents).map(element).collect()]
}
