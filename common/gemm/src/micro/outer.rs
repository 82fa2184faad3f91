//! The outer-product microkernel: broadcast an element of each row, multiply a line of each panel.

use opwright_simd::Simd;

use super::prefetch::Prefetch;
use super::step::{Cursor, Registers, Step};
use super::vector::{MAX_ROWS, accumulators};
use super::{MAX_PANELS, Run};
use crate::format::PANEL;

pub(super) struct OuterTile<'a> {
    pub(super) left: [*const u8; MAX_ROWS],
    pub(super) left_step: isize,
    pub(super) right: [*const u8; MAX_PANELS],
    pub(super) runs: &'a [Run],
    pub(super) sums: *mut f32,
    /// The sums from a row to the next.
    pub(super) stride: usize,
    pub(super) resume: bool,
    /// Null, or a factor for each column of the resumed sums.
    pub(super) factors: *const f32,
    pub(super) prefetch: Prefetch,
}

pub(super) type OuterKernel = unsafe fn(&mut OuterTile);

pub(super) const fn table<S: Simd, D: Step>() -> [[OuterKernel; MAX_PANELS]; MAX_ROWS] {
    const fn row<S: Simd, D: Step, const R: usize>() -> [OuterKernel; MAX_PANELS] {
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
unsafe fn kernel<S: Simd, D: Step, const R: usize, const P: usize>(tile: &mut OuterTile) {
    if const { R * P > accumulators(S::REGISTERS) } {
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
unsafe fn multiply<S: Simd, D: Step, const R: usize, const P: usize>(simd: S, tile: &mut OuterTile) {
    let home = |tile: &OuterTile, row: usize, panel: usize| {
        tile.sums.wrapping_add(row * tile.stride + panel * PANEL)
    };
    let mut sums: Registers<S, R, P> = [[simd.zero(); P]; R];
    if tile.resume {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (panel, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the caller vouches for these sums.
                *sum = unsafe { simd.load(home(tile, row, panel)) };
            }
        }
    }

    if !tile.factors.is_null() {
        for sums in &mut sums {
            for (panel, sum) in sums.iter_mut().enumerate() {
                // SAFETY: there is a factor for each column of these panels.
                *sum = *sum * unsafe { simd.load(tile.factors.add(panel * PANEL)) };
            }
        }
    }

    let (left, right) =
        (std::array::from_fn(|row| tile.left[row]), std::array::from_fn(|panel| tile.right[panel]));
    let mut at = Cursor::<R, P> { left, left_at: 0, right, right_at: 0, half_step: 0 };
    let OuterTile { left_step, runs, mut prefetch, .. } = *tile;
    for &Run { offset, step, steps } in runs {
        (at.right_at, at.half_step) = (offset, step / 2);
        prefetch.during(
            steps,
            #[inline(always)]
            || {
                // SAFETY: the caller vouches for every step of every run.
                unsafe { D::step(simd, &at, &mut sums) };
                at.left_at += left_step;
                at.right_at += step;
            },
        );
    }
    tile.prefetch = prefetch;

    for (row, sums) in sums.iter().enumerate() {
        for (panel, &sum) in sums.iter().enumerate() {
            // SAFETY: the caller vouches for these sums.
            unsafe { simd.store(home(tile, row, panel), sum) };
        }
    }
}
