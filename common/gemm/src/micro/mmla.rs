//! The microkernel on Arm's `bfmmla` and `usmmla`: up to 12 rows by 8 columns, so two passes over a panel.
//!
//! An instruction takes two steps of two columns, two steps of two rows, and a register of their four sums. The
//! rows come packed that way. The columns are made by interleaving two lines of the panel, and the sums by
//! interleaving two rows of them.

use opwright_simd::mmla::{Mmla, Words};

use super::MAX_PANELS;
use super::matrix::MatrixTile;
use crate::format::{LINE, PANEL};

/// Columns in a pass.
const NR: usize = 8;
const REGISTER_BYTES: usize = size_of::<Words>();

/// For each pair of rows, a register for each pair of columns.
type Sums<const PAIRS: usize> = [[Words; NR / 2]; PAIRS];

/// # Safety
/// `tile` must describe valid memory, with a packed left operand.
pub(super) unsafe fn kernel(unit: Mmla, bytes: bool, tile: &mut MatrixTile) {
    type Kernel = unsafe fn(Mmla, &mut MatrixTile);
    const fn table<const BYTES: bool>() -> [Kernel; 6] {
        [
            panel::<BYTES, 1>,
            panel::<BYTES, 2>,
            panel::<BYTES, 3>,
            panel::<BYTES, 4>,
            panel::<BYTES, 5>,
            panel::<BYTES, 6>,
        ]
    }
    const TABLES: [[Kernel; 6]; 2] = [table::<false>(), table::<true>()];
    assert!(tile.panels == 1);
    // SAFETY: the caller's promise.
    unsafe { TABLES[usize::from(bytes)][tile.rows.div_ceil(2) - 1](unit, tile) }
}

/// Its safety is that of [`kernel`].
unsafe fn panel<const BYTES: bool, const PAIRS: usize>(unit: Mmla, tile: &mut MatrixTile) {
    unit.vectorize(
        #[inline(always)]
        || {
            for column in (0..PANEL).step_by(NR) {
                // SAFETY: the caller's promise.
                unsafe { pass::<BYTES, PAIRS>(unit, tile, column) };
            }
        },
    );
}

#[inline(always)]
unsafe fn pass<const BYTES: bool, const PAIRS: usize>(unit: Mmla, tile: &mut MatrixTile, column: usize) {
    let MatrixTile { mut left, chunk_stride, rows, steps, stride, mut next_right, .. } = *tile;
    let mut right = tile.right[0].wrapping_add(column * size_of::<f32>());
    let first = tile.sums.wrapping_add(column);
    // Four sums of a row. An odd last row has no second one.
    let home = |row: usize, half: usize| {
        (row < rows).then(|| first.wrapping_add(row * stride + 4 * half).cast::<u8>())
    };

    let mut sums: Sums<PAIRS> = [[Words::ZERO; NR / 2]; PAIRS];
    // SAFETY: only real rows of the sums are touched, and only real steps of the panel. The caller vouches for
    // those, and for whole chunks of an even number of left rows.
    unsafe {
        if tile.resume {
            for (pair, sums) in sums.iter_mut().enumerate() {
                for (half, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                    let load = |row| home(row, half).map_or(Words::ZERO, |home| Words::load(home));
                    *sums = Words::zip([load(2 * pair), load(2 * pair + 1)]);
                }
            }
        }
        for _ in 0..steps / 2 {
            step::<BYTES, PAIRS, true>(unit, left, right, &mut sums);
            next_right.fetch::<MAX_PANELS>();
            left = left.wrapping_add(chunk_stride);
            right = right.wrapping_add(2 * LINE);
        }
        if steps % 2 == 1 {
            step::<BYTES, PAIRS, false>(unit, left, right, &mut sums);
        }
        for (pair, sums) in sums.iter().enumerate() {
            for (half, &sums) in sums.as_chunks().0.iter().enumerate() {
                for (row, sums) in (2 * pair..).zip(Words::unzip(sums)) {
                    if let Some(home) = home(row, half) {
                        sums.store(home);
                    }
                }
            }
        }
    }
    tile.next_right = next_right;
}

/// Two steps, or without `BOTH` the first alone, with zeros on both sides for the second.
#[inline(always)]
unsafe fn step<const BYTES: bool, const PAIRS: usize, const BOTH: bool>(
    unit: Mmla,
    left: *const u8,
    right: *const u8,
    sums: &mut Sums<PAIRS>,
) {
    let mut columns = [Words::ZERO; NR / 2];
    for (half, columns) in columns.as_chunks_mut().0.iter_mut().enumerate() {
        // SAFETY: the caller vouches for one line or both.
        *columns = unsafe {
            let at = right.add(half * REGISTER_BYTES);
            Words::zip([Words::load(at), if BOTH { Words::load(at.add(LINE)) } else { Words::ZERO }])
        };
    }
    for (pair, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the chunk.
        let mut rows = unsafe { Words::load(left.add(pair * REGISTER_BYTES)) };
        if !BOTH {
            let [first_steps, _] = Words::unzip([rows, rows]);
            [rows, _] = Words::zip([first_steps, Words::ZERO]);
        }
        for (sum, &columns) in sums.iter_mut().zip(&columns) {
            *sum = unit.multiply::<BYTES>(*sum, columns, rows);
        }
    }
}
