//! The register tiles. Each sums one run, and adds it to the rows of `f32` sums in units of its two steps.

use opwright_core::Token;
use opwright_simd::{ByteProduct, CACHE_LINE, IntSimd, Vector, prefetch, select_exact};

use super::word::{TwoI16, Word};
use super::{CORRECTION, LeftRun, RightRun, STEP, ScaledKernel};
use crate::format::PANEL;
use crate::micro::MAX_PANELS;
use crate::micro::step::{Registers, each_panel};
use crate::micro::vector::{MAX_ROWS, accumulators, even_tiles};
use crate::precision::RUN_WORDS;

type Sums = [f32; MAX_PANELS * PANEL];

/// A pair keeps two lines of each panel in registers, which leaves room for no more rows.
const WINOGRAD_ROWS: usize = 5;

/// The right operand of one run.
pub(crate) struct RightRuns<'a> {
    pub(crate) runs: &'a [RightRun; MAX_PANELS],
    /// Those that are wanted. A tile may multiply the others too.
    pub(crate) count: usize,
    pub(crate) words: usize,
    /// Whether an earlier run has left sums to add to.
    pub(crate) resume: bool,
}

impl ScaledKernel {
    /// Multiplies a row of `left` for each row of `sums`.
    pub(crate) fn multiply(self, token: Token, left: &[LeftRun], right: &RightRuns, sums: &mut [Sums]) {
        select_exact!(token, |simd| self.multiply_on(simd, left, right, sums));
    }

    fn multiply_on<S: IntSimd>(self, simd: S, left: &[LeftRun], right: &RightRuns, sums: &mut [Sums]) {
        // The conditions are constants, so that no tile is compiled which cannot be chosen.
        if const { accumulators(S::REGISTERS) < MAX_ROWS * MAX_PANELS } {
            assert_eq!(self, Self::Int16);
            tiles::<S, TwoI16, false, 1>(simd, left, right, sums);
        } else if self == Self::Int16 {
            tiles::<S, TwoI16, false, MAX_PANELS>(simd, left, right, sums);
        } else if const { matches!(S::PRODUCT, ByteProduct::UnsignedDot) } {
            match self {
                Self::WinogradF32 => tiles::<S, f32, true, MAX_PANELS>(simd, left, right, sums),
                _ => tiles::<S, TwoI16, true, MAX_PANELS>(simd, left, right, sums),
            }
        } else {
            unreachable!("a kernel of another instruction set");
        }
    }
}

fn tiles<S: IntSimd, W: Word, const WINOGRAD: bool, const P: usize>(
    simd: S,
    left: &[LeftRun],
    right: &RightRuns,
    sums: &mut [Sums],
) {
    let by_height = [
        tile::<S, W, WINOGRAD, 1, P>,
        tile::<S, W, WINOGRAD, 2, P>,
        tile::<S, W, WINOGRAD, 3, P>,
        tile::<S, W, WINOGRAD, 4, P>,
        tile::<S, W, WINOGRAD, 5, P>,
        // Winograd's tiles are never as tall.
        tile::<S, W, false, 6, P>,
    ];
    for rows in even_tiles(sums.len(), if WINOGRAD { WINOGRAD_ROWS } else { MAX_ROWS }) {
        for panel in (0..right.count).step_by(P) {
            by_height[rows.len() - 1](simd, &left[rows.start..], right, panel, &mut sums[rows.start..]);
        }
    }
}

/// The first `R` rows by `P` panels from `first_panel` on.
fn tile<S: IntSimd, W: Word, const WINOGRAD: bool, const R: usize, const P: usize>(
    simd: S,
    left: &[LeftRun],
    &RightRuns { runs, words, resume, .. }: &RightRuns,
    first_panel: usize,
    out: &mut [Sums],
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let left: &[LeftRun; R] = left.first_chunk().expect("a run for each row");
            let right: &[RightRun; P] = runs[first_panel..].first_chunk().expect("whole tiles of panels");
            let out: &mut [Sums; R] = out.first_chunk_mut().expect("sums for each row");
            // No index wraps. This lets the compiler see that none needs a check.
            let word = |index: usize| index % RUN_WORDS;
            let mut sums: Registers<S, R, P> = [[simd.zero(); P]; R];
            let pairs = if WINOGRAD { words / 3 } else { 0 };
            if WINOGRAD {
                let corrections = each_panel!(simd, |panel| simd.vector(right[panel][CORRECTION]));
                for (sums, left) in sums.iter_mut().zip(left) {
                    *sums = each_panel!(simd, |panel| {
                        W::subtract_sums(simd, simd.splat(left[CORRECTION]), corrections[panel])
                    });
                }
            }
            // The next tile's rows are fetched evenly meanwhile, as the hardware does not follow so many short streams.
            let next = left.as_ptr_range().end.cast::<u8>();
            let per_word = size_of_val(left).div_ceil(RUN_WORDS);
            for pair in 0..pairs {
                add_pair::<S, W, R, P>(simd, left, right, [word(pair), word(pairs + pair)], &mut sums);
                prefetch(next.wrapping_add(3 * pair * per_word));
                prefetch(next.wrapping_add(3 * pair * per_word + CACHE_LINE));
                add_word::<S, W, R, P>(simd, left, right, word(2 * pairs + pair), &mut sums);
            }
            for index in 3 * pairs..words.min(RUN_WORDS) {
                prefetch(next.wrapping_add(index * per_word));
                add_word::<S, W, R, P>(simd, left, right, index, &mut sums);
            }

            let steps = each_panel!(simd, |panel| simd.vector(right[panel][STEP]));
            for ((sums, left), out) in sums.iter().zip(left).zip(out) {
                let out = &mut out.as_chunks_mut().0[first_panel..][..P];
                for ((&sum, step), out) in sums.iter().zip(steps).zip(out) {
                    let before = if resume { simd.vector(*out) } else { simd.zero() };
                    *out = (W::sums_to_floats(simd, sum) * step)
                        .mul_add(simd.splat(left[STEP]), before)
                        .to_array();
                }
            }
        },
    );
}

#[inline(always)]
fn add_word<S: IntSimd, W: Word, const R: usize, const P: usize>(
    simd: S,
    left: &[LeftRun; R],
    right: &[RightRun; P],
    index: usize,
    sums: &mut Registers<S, R, P>,
) {
    let lines = each_panel!(simd, |panel| simd.vector(right[panel][index]));
    for (row, sums) in sums.iter_mut().enumerate() {
        let x = simd.splat(left[row][index]);
        for (sum, &w) in sums.iter_mut().zip(&lines) {
            *sum = W::mul_add(simd, w, x, *sum);
        }
    }
}

#[inline(always)]
fn add_pair<S: IntSimd, W: Word, const R: usize, const P: usize>(
    simd: S,
    left: &[LeftRun; R],
    right: &[RightRun; P],
    [first, second]: [usize; 2],
    sums: &mut Registers<S, R, P>,
) {
    let w0 = each_panel!(simd, |panel| simd.vector(right[panel][first]));
    let w1 = each_panel!(simd, |panel| simd.vector(right[panel][second]));
    for (row, sums) in sums.iter_mut().enumerate() {
        let (x0, x1) = (simd.splat(left[row][first]), simd.splat(left[row][second]));
        for (panel, sum) in sums.iter_mut().enumerate() {
            *sum = W::mul_add(simd, W::add(simd, x0, w1[panel]), W::add(simd, x1, w0[panel]), *sum);
        }
    }
}
