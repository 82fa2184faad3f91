//! The AMX microkernel: up to 2 by 2 tiles of sums, for bf16 or for bytes.
//!
//! Sixteen lines of a packed panel are a tile of B as they lie, and a chunk of sixteen rows is a tile of A.
//! Every tile is 16 rows of 64 bytes, since changing their shapes takes as long as 18 products. So an edge that
//! is not a whole tile goes through a padded copy.

use opwright_simd::amx::{Amx, ROW_BYTES, TILE_ROWS, TileProduct};

use super::left::STEP_BYTES;
use super::matrix::MatrixTile;
use crate::format::{LINE, PANEL};

// The tiles of sums by row and panel, and those of the operands.
const C00: usize = 0;
const C10: usize = 1;
const C01: usize = 2;
const C11: usize = 3;
const A0: usize = 4;
const A1: usize = 5;
const B0: usize = 6;
const B1: usize = 7;

/// A tile whose rows cross cache lines loads six times more slowly.
#[repr(align(64))]
struct Aligned<T>(T);

/// # Safety
/// The tiles must be configured as `TileConfig::FULL`, and `tile` must describe valid memory.
pub(super) unsafe fn kernel<U: Amx>(unit: U, bytes: bool, tile: &mut MatrixTile) {
    let kernel = match (bytes, tile.rows > TILE_ROWS, tile.panels > 1) {
        (false, false, false) => any_rows::<U, false, 1, 1>,
        (false, false, true) => any_rows::<U, false, 1, 2>,
        (false, true, false) => any_rows::<U, false, 2, 1>,
        (false, true, true) => any_rows::<U, false, 2, 2>,
        (true, false, false) => any_rows::<U, true, 1, 1>,
        (true, false, true) => any_rows::<U, true, 1, 2>,
        (true, true, false) => any_rows::<U, true, 2, 1>,
        (true, true, true) => any_rows::<U, true, 2, 2>,
    };
    // SAFETY: the caller's promise.
    unsafe { kernel(unit, tile) }
}

/// For `R` tiles of rows, of which the last may be short, by `P` panels. Its safety is that of [`kernel`].
unsafe fn any_rows<U: Amx, const BYTES: bool, const R: usize, const P: usize>(
    unit: U,
    tile: &mut MatrixTile,
) {
    let MatrixTile { sums, stride, rows, resume, .. } = *tile;
    if rows == R * TILE_ROWS {
        // SAFETY: the caller's promise.
        return unsafe { whole_rows::<U, BYTES, R, P>(unit, tile, sums, stride) };
    }
    let mut padded = Aligned([[[[0.0f32; PANEL]; P]; TILE_ROWS]; R]);
    let padded = padded.0.as_flattened_mut();
    let home = |row: usize| sums.wrapping_add(row * stride).cast::<[[f32; PANEL]; P]>();
    // SAFETY: the caller vouches for `rows` rows of sums, and `padded` has whole tiles.
    unsafe {
        if resume {
            (0..rows).for_each(|row| padded[row] = home(row).read());
        }
        whole_rows::<U, BYTES, R, P>(unit, tile, padded.as_mut_ptr().cast(), P * PANEL);
        (0..rows).for_each(|row| home(row).write(padded[row]));
    }
}

/// # Safety
/// As for [`kernel`], and `sums` must have `R` whole tiles of rows, `stride` apart.
#[inline(never)]
unsafe fn whole_rows<U: Amx, const BYTES: bool, const R: usize, const P: usize>(
    unit: U,
    tile: &mut MatrixTile,
    sums: *mut f32,
    stride: usize,
) {
    // Expands `$body` for each tile of sums that is in use, with `$tile` its number and `$home` its address.
    macro_rules! each_tile_of_sums {
        (|$tile:ident, $home:ident| $body:expr) => {
            each_tile_of_sums!(|$tile, $home| $body, (C00, 0, 0), (C01, 0, 1), (C10, 1, 0), (C11, 1, 1))
        };
        (|$tile:ident, $home:ident| $body:expr, $(($number:ident, $row:literal, $panel:literal)),+) => {$(
            if $row < R && $panel < P {
                const $tile: usize = $number;
                let $home = sums.wrapping_add($row * TILE_ROWS * stride + $panel * PANEL).cast::<u8>();
                $body;
            }
        )+};
    }
    let stride_bytes = stride * size_of::<f32>();
    let MatrixTile { mut left, row_stride, chunk_stride, steps, mut next_right, mut next_left, .. } = *tile;
    let mut right = [tile.right[0], tile.right[1]];

    // SAFETY: the tiles are whole, and so is each chunk in the loop. The caller vouches for their memory.
    unsafe {
        if tile.resume {
            each_tile_of_sums!(|C, home| unit.load::<C>(home, stride_bytes));
        } else {
            each_tile_of_sums!(|C, _home| unit.zero::<C>());
        }
        for _ in 0..steps / TILE_ROWS {
            step::<U, BYTES, R, P>(unit, left, row_stride, right);
            next_right.fetch::<P>();
            next_left.fetch::<1>();
            left = left.wrapping_add(chunk_stride);
            right = right.map(|panel| panel.wrapping_add(TILE_ROWS * LINE));
        }
        if steps % TILE_ROWS > 0 {
            padded_step::<U, BYTES, R, P>(unit, tile, left, right);
        }
        each_tile_of_sums!(|C, home| unit.store::<C>(home, stride_bytes));
    }
    (tile.next_right, tile.next_left) = (next_right, next_left);
}

/// One chunk of K. Tile registers are not renamed, so each load comes as late as it can.
///
/// # Safety
/// The tiles must be configured, and `R` tiles of `left` and `P` of `right` readable.
#[inline(always)]
unsafe fn step<U: Amx, const BYTES: bool, const R: usize, const P: usize>(
    unit: U,
    left: *const u8,
    row_stride: usize,
    right: [*const u8; 2],
) {
    let product = if BYTES { TileProduct::SignedUnsigned } else { TileProduct::Bf16 };
    // SAFETY: the caller's promise.
    unsafe {
        unit.load::<B0>(right[0], LINE);
        unit.load_streaming::<A0>(left, row_stride);
        unit.multiply::<C00, A0, B0>(product);
        if P > 1 {
            unit.load::<B1>(right[1], LINE);
            unit.multiply::<C01, A0, B1>(product);
        }
        if R > 1 {
            unit.load_streaming::<A1>(left.add(TILE_ROWS * row_stride), row_stride);
            unit.multiply::<C10, A1, B0>(product);
            if P > 1 {
                unit.multiply::<C11, A1, B1>(product);
            }
        }
    }
}

/// The last chunk of K, if it is not full. Both operands are padded with zeros, since zero times NaN is NaN.
///
/// # Safety
/// The tiles must be configured, and `left` and `right` must be at the last steps of `tile`.
#[inline(never)]
unsafe fn padded_step<U: Amx, const BYTES: bool, const R: usize, const P: usize>(
    unit: U,
    tile: &MatrixTile,
    left: *const u8,
    right: [*const u8; 2],
) {
    let steps = tile.steps % TILE_ROWS;
    let mut a = Aligned([[[0u8; ROW_BYTES]; TILE_ROWS]; R]);
    let mut b = Aligned([[0u8; TILE_ROWS * LINE]; P]);
    // SAFETY: only these steps of the real rows and panels are read, and the copies are whole tiles.
    unsafe {
        for (row, to) in a.0.as_flattened_mut()[..tile.rows].iter_mut().enumerate() {
            left.add(row * tile.row_stride).copy_to_nonoverlapping(to.as_mut_ptr(), steps * STEP_BYTES);
        }
        for (panel, to) in right.into_iter().zip(&mut b.0) {
            panel.copy_to_nonoverlapping(to.as_mut_ptr(), steps * LINE);
        }
        step::<U, BYTES, R, P>(unit, a.0.as_ptr().cast(), ROW_BYTES, [b.0[0].as_ptr(), b.0[P - 1].as_ptr()]);
    }
}
