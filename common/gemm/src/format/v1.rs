//! The tail of version 1's shapes, and its type codes.
//!
//! For floats the tail is `[code, length]`. A quantised weight has no bytes to spare for a code, so
//! its tail is all ones but for `length`, whose place names the coding ([`CODINGS`]).
//! With int4, `length` grows with every second k: an odd K has the `length` of K + 1 and a 2 after
//! it, wrapping round, and so takes twice the room.

use opwright_core::{DType, Layout, Result, ensure};

use super::{HEADER, PANEL, bytes_with_tail};
use crate::quant::{Affine, Coding, Quant};
use crate::shape::WeightShape;

/// No code exceeds its type's size, which is what makes `length` grow with every k.
const CODES: [(DType, usize); 3] = [(DType::Bf16, 1), (DType::F16, 2), (DType::F32, 4)];
/// Each coding, with the axes in its tail and the place of `length` among them.
const CODINGS: [(Affine, usize, usize); 8] = [
    (Affine { quant: Quant::Int8, group: 0, f32_scales: true }, 4, 0),
    (Affine { quant: Quant::W8a8, group: 0, f32_scales: true }, 4, 1),
    (Affine { quant: Quant::Int4, group: 32, f32_scales: false }, 6, 0),
    (Affine { quant: Quant::Int4, group: 64, f32_scales: false }, 6, 1),
    (Affine { quant: Quant::Int4, group: 128, f32_scales: false }, 6, 2),
    (Affine { quant: Quant::Int4, group: 32, f32_scales: true }, 6, 3),
    (Affine { quant: Quant::Int4, group: 64, f32_scales: true }, 6, 4),
    (Affine { quant: Quant::Int4, group: 128, f32_scales: true }, 6, 5),
];

pub(super) fn code(shape: &WeightShape) -> usize {
    match shape.affine() {
        None => CODES.iter().find(|(coded, _)| *coded == shape.dtype).expect("weights are floating").1,
        Some(Affine { quant: Quant::Int8, .. }) => 8,
        Some(Affine { quant: Quant::W8a8, .. }) => 9,
        Some(Affine { quant: Quant::Int4, f32_scales, .. }) => 10 + usize::from(f32_scales),
        Some(Affine { quant, .. }) => unreachable!("version 1 has no {}", quant.name()),
    }
}

/// A bound on a weight's size that is linear in K, and so can be inverted. It counts in 32nds of a byte.
struct Room {
    fixed: u128,
    per_k: u128,
    /// What each unit of `length` provides.
    per_unit: u128,
    /// `length` tells apart the multiples of this.
    grain: usize,
}

impl Room {
    /// An empty weight is measured as one channel.
    fn of(shape: &WeightShape) -> Self {
        let (groups, columns) = (shape.groups.max(1) as u128, shape.columns.max(1) as u128);
        // For one channel. What is fixed covers a last line and a last group that are not full.
        let (fixed, per_k, unit) = match shape.affine() {
            None => (32 * shape.dtype.size(), 32 * shape.dtype.size(), code(shape)),
            Some(coding) => {
                let scales = 128 * coding.scale_lines();
                (128 + scales, 128 / coding.depth() + scales.checked_div(coding.group).unwrap_or(0), 1)
            }
        };
        let channels = groups * columns.next_multiple_of(PANEL as u128);
        Self {
            fixed: 32 * HEADER as u128 + channels * fixed as u128,
            per_k: channels * per_k as u128,
            per_unit: 32 * groups * columns * unit as u128,
            grain: if per_k < 32 { 2 } else { 1 },
        }
    }

    fn length(&self, inner: usize) -> usize {
        let needed = self.fixed + self.per_k * (inner as u128).next_multiple_of(self.grain as u128);
        needed.div_ceil(self.per_unit).try_into().unwrap_or(usize::MAX)
    }

    fn inner(&self, length: usize) -> Option<usize> {
        let fits = ((length as u128 * self.per_unit).checked_sub(self.fixed)? / self.per_k) as usize;
        Some(fits - fits % self.grain)
    }
}

pub(super) fn encode(shape: &WeightShape) -> Result<Layout> {
    let room = Room::of(shape);
    let length = room.length(shape.inner);
    let mut tail = [1; 6];
    let axes =
        if let Some(&(coding, axes, place)) = CODINGS.iter().find(|known| Some(known.0) == shape.affine()) {
            let fits = coding.quant != Quant::W8a8 || shape.inner <= Affine::MOST_BYTE_PRODUCTS;
            ensure!(
                fits,
                Shape,
                "weight",
                format!("a K of at most {} for w8a8", Affine::MOST_BYTE_PRODUCTS),
                shape
            );
            (tail[place], tail[(place + 1) % axes]) = (length, 1 + shape.inner % room.grain);
            axes
        } else {
            (tail[0], tail[1]) = (code(shape), length);
            2
        };
    bytes_with_tail(shape, &tail[..axes])
}

/// Fills in the type and K that `tail` may stand for.
pub(super) fn decode(mut shape: WeightShape, tail: &[usize]) -> Option<WeightShape> {
    if let &[code, length] = tail {
        shape.dtype = CODES.iter().find(|(_, known)| *known == code)?.0;
        shape.inner = Room::of(&shape).inner(length)?;
    } else {
        let &(coding, axes, place) =
            CODINGS.iter().find(|&&(_, axes, place)| axes == tail.len() && tail[place] > 2)?;
        shape.coding = Some(Coding::Affine(coding));
        shape.inner =
            Room::of(&shape).inner(tail[place])?.checked_sub(usize::from(tail[(place + 1) % axes] == 2))?;
    }
    Some(shape)
}
