//! The outer-product microkernel: broadcast an element of each row, multiply a line of each panel.

use opwright_simd::{Simd, prefetch_far};

use super::step::{Accumulators, Cursor, Step};
use super::{Prefetch, STRIP, STRIP_PANELS, TILE_ROWS, accumulators};
use crate::format::PANEL;

pub(super) struct Tile {
    pub(super) left: [*const u8; TILE_ROWS],
    pub(super) left_step: isize,
    pub(super) right: [*const u8; STRIP_PANELS],
    pub(super) right_step: isize,
    /// From the first k of a step to the second, or 0 if a step has only one.
    pub(super) half_step: isize,
    pub(super) steps: usize,
    /// Rows are [`STRIP`] apart.
    pub(super) sums: *mut f32,
    pub(super) resume: bool,
    pub(super) prefetch: Prefetch,
}

pub(super) type TileKernel = unsafe fn(&Tile);

pub(super) const fn table<S: Simd, D: Step>() -> [[TileKernel; STRIP_PANELS]; TILE_ROWS] {
    const fn row<S: Simd, D: Step, const R: usize>() -> [TileKernel; STRIP_PANELS] {
        [kernel::<S, D, R, 1>, kernel::<S, D, R, 2>, kernel::<S, D, R, 3>, kernel::<S, D, R, 4>]
    }
    [
        row::<S, D, 1>(),
        row::<S, D, 2>(),
        row::<S, D, 3>(),
        row::<S, D, 4>(),
        row::<S, D, 5>(),
        row::<S, D, 6>(),
    ]
}

/// # Safety
/// The processor must have `S`, and `tile` must describe `R` rows and `P` panels of valid memory.
unsafe fn kernel<S: Simd, D: Step, const R: usize, const P: usize>(tile: &Tile) {
    if const { R * P > accumulators::<S>() } {
        unreachable!("a tile that does not fit the registers");
    }
    // SAFETY: both are the caller's promise.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || multiply::<S, D, R, P>(simd, tile),
        );
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd, D: Step, const R: usize, const P: usize>(simd: S, tile: &Tile) {
    let home = |row: usize, panel: usize| tile.sums.wrapping_add(row * STRIP + panel * PANEL);
    let mut sums: Accumulators<S, R, P> = [[simd.zero(); P]; R];
    if tile.resume {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (panel, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the strip has these rows and panels.
                *sum = unsafe { simd.load(home(row, panel)) };
            }
        }
    }

    let (left, right) =
        (std::array::from_fn(|row| tile.left[row]), std::array::from_fn(|panel| tile.right[panel]));
    let mut at = Cursor::<R, P> { left, left_at: 0, right, right_at: 0, half_step: tile.half_step };
    let (mut ahead, mut due) = (tile.prefetch.ahead, 1);
    for _ in 0..tile.steps {
        due -= 1;
        if due == 0 {
            // Two 16-bit panels of a plain matrix share a line, so each fetches one row of the step.
            for (index, panel) in right.into_iter().enumerate() {
                prefetch_far(panel.wrapping_offset(ahead + index as isize % 2 * tile.half_step));
            }
            (ahead, due) = (ahead + tile.right_step, tile.prefetch.period);
        }
        // SAFETY: the caller vouches for `steps` steps.
        unsafe { D::step(simd, &at, &mut sums) };
        at.left_at += tile.left_step;
        at.right_at += tile.right_step;
    }

    for (row, sums) in sums.iter().enumerate() {
        for (panel, &sum) in sums.iter().enumerate() {
            // SAFETY: the strip has these rows and panels.
            unsafe { simd.store(home(row, panel), sum) };
        }
    }
}
