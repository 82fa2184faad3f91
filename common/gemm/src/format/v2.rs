//! The tail of version 2's shapes: five small factors, which number the format, and then `length`.
//!
//! The factors' product is the bytes that each unit of `length` gives a channel. So a number costs no room but the
//! rounding to that unit, which is the finest for the first numbers. No tail of version 1 has such factors.

use opwright_core::{Layout, Result};

use super::{HEADER, PANEL, bytes_with_tail};
use crate::blocks::{BLOCK, BLOCKS, Blocks};
use crate::quant::{Affine, Coding, Quant};
use crate::shape::WeightShape;

const AXES: usize = 5;
/// The least product of the factors, and the least `length`.
const LEAST: usize = 3;
/// The greatest product. A block must add as much to a channel as its format's product, so that it always lengthens
/// the tail. One of 4-bit codes may add only 16 bytes, so the numbers from 335 on are for wider codes.
const GREATEST: usize = 18;

/// The first numbers of FP8. With a scale for each channel or each block, there is one for every remainder of K.
const FP8_CHANNELS: usize = Blocks::NUMBERS;
const FP8_BLOCKS: usize = FP8_CHANNELS + BLOCK;
const FP8_GROUPS_OF_64: usize = FP8_BLOCKS + BLOCK;
const FP8_GROUPS_OF_128: usize = FP8_GROUPS_OF_64 + 1;

/// For each number its factors: by their product, and then in lexical order.
static FACTORS: [[u8; AXES]; 415] = {
    const fn fill(
        all: &mut [[u8; AXES]],
        mut next: usize,
        mut factors: [u8; AXES],
        axis: usize,
        rest: u8,
    ) -> usize {
        if axis == AXES - 1 {
            factors[axis] = rest;
            all[next] = factors;
            return next + 1;
        }
        factors[axis] = 1;
        while factors[axis] <= rest {
            if rest.is_multiple_of(factors[axis]) {
                next = fill(all, next, factors, axis + 1, rest / factors[axis]);
            }
            factors[axis] += 1;
        }
        next
    }
    let (mut all, mut next, mut product) = ([[0; AXES]; _], 0, LEAST);
    while product <= GREATEST {
        next = fill(&mut all, next, [0; AXES], 0, product as u8);
        product += 1;
    }
    assert!(next == all.len() && Blocks::NUMBERS <= 335 && FP8_GROUPS_OF_128 < next);
    all
};

/// The number of a weight's format, if only this version has it.
pub(super) fn number(shape: &WeightShape) -> Option<usize> {
    match shape.coding? {
        Coding::Blocks(coding) => Some(coding.number(shape.inner)),
        Coding::Affine(Affine { quant: Quant::Fp8, group, .. }) => Some(match group {
            0 => FP8_CHANNELS + shape.inner % BLOCK,
            BLOCK => FP8_BLOCKS + shape.inner % BLOCK,
            64 => FP8_GROUPS_OF_64,
            _ => FP8_GROUPS_OF_128,
        }),
        Coding::Affine(_) => None,
    }
}

/// The inverse of [`number`], with K modulo a block.
fn numbered(number: usize) -> Option<(Coding, usize)> {
    let (span, remainder) = match number {
        FP8_CHANNELS..FP8_BLOCKS => (None, number - FP8_CHANNELS),
        FP8_BLOCKS..FP8_GROUPS_OF_64 => (Some(BLOCK), number - FP8_BLOCKS),
        FP8_GROUPS_OF_64 => (Some(64), 0),
        FP8_GROUPS_OF_128 => (Some(128), 0),
        _ => return Blocks::numbered(number).map(|(coding, remainder)| (Coding::Blocks(coding), remainder)),
    };
    Some((Coding::Affine(Affine::fp8(span, remainder)), remainder))
}

/// A weight's size in bytes, as a function of its blocks along K. An empty weight is measured as one channel.
struct Room {
    coding: Coding,
    matrices: u128,
    panels: u128,
    /// What each unit of `length` provides.
    per_unit: u128,
}

impl Room {
    fn new(shape: &WeightShape, coding: Coding, number: usize) -> Self {
        let (matrices, columns) = (shape.groups.max(1) as u128, shape.columns.max(1) as u128);
        let unit: u128 = FACTORS[number].iter().map(|&factor| u128::from(factor)).product();
        Self {
            coding,
            matrices,
            panels: columns.div_ceil(PANEL as u128),
            per_unit: matrices * columns * unit,
        }
    }

    /// Of one matrix.
    fn bytes(&self, blocks: usize) -> u128 {
        let inner = blocks.saturating_mul(BLOCK);
        let is_permuted = matches!(self.coding, Coding::Blocks(Blocks { permuted: true, .. }));
        let permutation = if is_permuted { inner as u128 * size_of::<u32>() as u128 } else { 0 };
        self.panels * self.coding.panel_bytes(inner) as u128 + permutation
    }

    fn length(&self, blocks: usize) -> usize {
        let needed = self.matrices.saturating_mul(self.bytes(blocks)).saturating_add(HEADER as u128);
        usize::try_from(needed.div_ceil(self.per_unit)).unwrap_or(usize::MAX).max(LEAST + blocks)
    }

    /// The most blocks, in multiples of `grain`, that have no greater length.
    fn blocks(&self, length: usize, grain: usize) -> Option<usize> {
        let room = (length as u128).checked_mul(self.per_unit)?.checked_sub(HEADER as u128)? / self.matrices;
        let superblocks = usize::try_from(room / (self.bytes(2 * BLOCKS) - self.bytes(BLOCKS))).ok()?;
        let most = superblocks.checked_add(1)?.checked_mul(BLOCKS)?.min(length.checked_sub(LEAST)?);
        (0..=most / grain)
            .rev()
            .map(|count| count * grain)
            .take(2 * BLOCKS)
            .find(|&blocks| self.bytes(blocks) <= room)
    }
}

pub(super) fn encode(shape: &WeightShape, number: usize) -> Result<Layout> {
    let room = Room::new(shape, shape.coding.expect("only quantised formats are numbered"), number);
    let mut tail = [room.length(shape.inner.div_ceil(BLOCK)); AXES + 1];
    tail[..AXES].copy_from_slice(&FACTORS[number].map(usize::from));
    bytes_with_tail(shape, &tail)
}

/// Fills in the format and K that `tail` may stand for.
pub(super) fn decode(shape: WeightShape, tail: &[usize]) -> Option<WeightShape> {
    let (factors, &[length]) = tail.split_first_chunk::<AXES>()? else { return None };
    let factors = factors.map(|factor| factor.min(GREATEST + 1) as u8);
    let order =
        |factors: &[u8; AXES]| (factors.iter().map(|&factor| u32::from(factor)).product::<u32>(), *factors);
    let number = FACTORS.binary_search_by_key(&order(&factors), order).ok()?;
    let (coding, remainder) = numbered(number)?;
    let grain = if let Coding::Blocks(coding) = coding { coding.definition.values / BLOCK } else { 1 };
    let blocks = Room::new(&shape, coding, number).blocks(length, grain)?;
    let inner = blocks.checked_mul(BLOCK)?.checked_sub((BLOCK - remainder) % BLOCK)?;
    Some(WeightShape { coding: Some(coding), inner, ..shape })
}
