//! AMX for [`Scaling::TwoLevel`](crate::blocks::Scaling::TwoLevel): a whole superblock is summed in the tiles.
//!
//! Each level is multiplied by its group's integer scale beforehand. That takes up to 16 bits, so it is held in two
//! *planes* of bytes, as `low + (high << shift)` with `low` unsigned and `high` signed. The planes of one panel take
//! the place of the two panels in the 2 by 2 kernel, and their sums are combined exactly.

use opwright_simd::amx::{Amx, ROW_BYTES, TILE_ROWS, TileProduct};
use opwright_simd::{IntSimd, Ints, LANES, Vector};

use super::BlockScratch;
use super::matrix::{BURSTS, PANELS, Prefetches, SumTile, SuperblockProduct};
use super::rows::QuantisedRow;
use super::{Expanded, Line};
use crate::blocks::{Levels, SUPERBLOCK, Scheme};
use crate::format::LINE;

// The tiles of sums by plane and tile of rows, and those of the operands.
const LOW0: usize = 0;
const LOW1: usize = 1;
const HIGH0: usize = 2;
const HIGH1: usize = 3;
const A0: usize = 4;
const A1: usize = 5;
const B_LOW: usize = 6;
const B_HIGH: usize = 7;

const MR: usize = 2 * TILE_ROWS;
/// The tile products that a superblock takes.
const CHUNKS: usize = SUPERBLOCK / ROW_BYTES;
const _: () = assert!(CHUNKS == BURSTS);

/// # Safety
/// The tiles must be configured as `TileConfig::FULL`, and the fields of `product` must be as they say.
pub(super) unsafe fn kernel<U: Amx, S: IntSimd>(unit: U, simd: S, product: SuperblockProduct) {
    simd.vectorize(
        #[inline(always)]
        || {
            let SuperblockProduct { scheme, panels, rows, left, .. } = product;
            let mut shifts = [0; PANELS];
            for (panel, shift) in shifts[..panels].iter_mut().enumerate() {
                *shift = split(simd, scheme, product.scratch, panel);
            }
            for first in (0..rows).step_by(MR) {
                let left = &left[first..left.len().min(first + MR)];
                // The first panel's tiles have time to reach memory while the second is multiplied.
                for panel in 0..panels {
                    let BlockScratch { codes, high_planes, products, .. } = &mut *product.scratch;
                    let planes = [&codes[panel], &high_planes[panel]];
                    // SAFETY: the caller vouches for the configuration, and for whole tiles of rows.
                    unsafe {
                        multiply(unit, left, planes, &mut products.as_chunks_mut().0[panel], product.next)
                    };
                }
                for (panel, &shift) in shifts[..panels].iter().enumerate() {
                    let (low, high) =
                        product.scratch.products.as_flattened()[panel * 2 * MR..][..2 * MR].split_at(MR);
                    product.panel_sums(panel, first, MR).add_totals(
                        simd,
                        #[inline(always)]
                        |row| ints(simd, low[row]) + (ints(simd, high[row]) << shift),
                    );
                }
            }
        },
    );
}

#[inline(always)]
fn ints<S: IntSimd>(simd: S, line: Line) -> S::Ints {
    simd.as_ints(simd.vector(line))
}

/// Turns a panel's codes into its low plane, and writes its high plane. Returns their shift.
#[inline(always)]
fn split<S: IntSimd>(simd: S, scheme: &Scheme, scratch: &mut BlockScratch, panel: usize) -> u32 {
    /// The steps in the smallest group.
    const STEPS: usize = 4;
    let scales = &scratch.scales[panel].groups[..SUPERBLOCK / scheme.group];
    let are_small =
        matches!(scheme.levels, Levels::Less(0)) && scheme.bits <= 4 && are_from_0_to_127(simd, scales);
    let low_half = simd.splat_int(0xffff);
    let low_bytes = simd.splat_int(0x00ff_00ff);
    let high_bytes = low_bytes << 8;
    let zero = simd.splat_int(0);
    let minus_bias = simd.splat_int(bytemuck::cast([-scheme.bias() as i16; 2]));
    let to_group = (scheme.group / (4 * STEPS)).ilog2();

    let low = scratch.codes[panel].as_chunks_mut::<STEPS>().0;
    let high = scratch.high_planes[panel].as_chunks_mut::<STEPS>().0;
    for (index, (low, high)) in low.iter_mut().zip(high).enumerate() {
        let scale = ints(simd, scales[index >> to_group]);
        let scale = scale << 16 | scale & low_half;
        if are_small {
            // Either hexadecimal digit of the scale, times a level, fits its plane's byte. So a 16-bit product does two.
            let digit = simd.splat_int(0x000f_000f);
            let (low_digit, high_digit) = (scale & digit, scale >> 4 & digit);
            for step in 0..STEPS {
                let levels = ints(simd, low[step]);
                low[step] = simd.as_floats(levels.mul_add_i16(low_digit, zero)).to_array();
                high[step] = simd.as_floats(levels.mul_add_i16(high_digit, zero)).to_array();
            }
        } else {
            let unbias = scale.mul_add_i16(minus_bias, zero);
            for step in 0..STEPS {
                let codes = ints(simd, low[step]);
                let even = (codes & low_bytes).mul_add_i16(scale, unbias);
                let odd = (codes >> 8 & low_bytes).mul_add_i16(scale, unbias);
                low[step] = simd.as_floats(even & low_bytes | odd << 8 & high_bytes).to_array();
                high[step] = simd.as_floats(even >> 8 & low_bytes | odd & high_bytes).to_array();
            }
        }
    }
    if are_small { 4 } else { 8 }
}

/// Whether all these integer scales are.
#[inline(always)]
fn are_from_0_to_127<S: IntSimd>(simd: S, scales: &[Line]) -> bool {
    let mut bits = simd.splat_int(0);
    for &scale in scales {
        bits = bits | ints(simd, scale);
    }
    let excess = simd.as_floats(bits & simd.splat_int(0xff80)).to_array();
    bytemuck::cast::<_, [u32; LANES]>(excess) == [0; LANES]
}

/// Writes the sums of the low plane to the first two tiles of `to`, and those of the high plane to the others.
///
/// # Safety
/// The tiles must be configured as `TileConfig::FULL`, and `left` must be one or two whole tiles of rows.
#[inline(always)]
unsafe fn multiply<U: Amx>(
    unit: U,
    left: &[QuantisedRow],
    [low, high]: [&Expanded; 2],
    to: &mut [SumTile; 4],
    next: &mut Prefetches,
) {
    const STRIDE: usize = size_of::<QuantisedRow>();
    let has_second = left.len() > TILE_ROWS;
    let codes = left.as_ptr().cast::<u8>().wrapping_add(std::mem::offset_of!(QuantisedRow, codes));
    // SAFETY: the caller's promise. Each chunk lies within the codes of its rows, and within the planes.
    unsafe {
        unit.zero::<LOW0>();
        unit.zero::<HIGH0>();
        unit.zero::<LOW1>();
        unit.zero::<HIGH1>();
        // Tile registers are not renamed, so each load comes as late as it can.
        for chunk in 0..CHUNKS {
            let codes = codes.add(chunk * ROW_BYTES);
            unit.load::<B_LOW>(low[chunk * TILE_ROWS..].as_ptr().cast(), LINE);
            unit.load_streaming::<A0>(codes, STRIDE);
            unit.multiply::<LOW0, A0, B_LOW>(TileProduct::SignedUnsigned);
            unit.load::<B_HIGH>(high[chunk * TILE_ROWS..].as_ptr().cast(), LINE);
            unit.multiply::<HIGH0, A0, B_HIGH>(TileProduct::SignedSigned);
            if has_second {
                unit.load_streaming::<A1>(codes.add(TILE_ROWS * STRIDE), STRIDE);
                unit.multiply::<LOW1, A1, B_LOW>(TileProduct::SignedUnsigned);
                unit.multiply::<HIGH1, A1, B_HIGH>(TileProduct::SignedSigned);
            }
            next.fetch();
        }
        unit.store::<LOW0>(to[LOW0].as_mut_ptr().cast(), LINE);
        unit.store::<HIGH0>(to[HIGH0].as_mut_ptr().cast(), LINE);
        if has_second {
            unit.store::<LOW1>(to[LOW1].as_mut_ptr().cast(), LINE);
            unit.store::<HIGH1>(to[HIGH1].as_mut_ptr().cast(), LINE);
        }
    }
}
