//! The microkernels of FP8.
//!
//! A few rows decode the very values that many rows find expanded, and take the same multiply-adds in the order of k.
//! So a row's result does not depend on its route, unless that is a matrix unit.

use std::ops::Range;

use opwright_simd::{Simd, Vector};

use super::CodePanels;
use super::codes::{CodeTile, Decoder, STRIDE};
use super::step::{Cursor, Registers, each_panel, unrolled};
use crate::format::{LINE, PANEL};
use crate::quant::Affine;

/// Values of k in a line.
const DEPTH: usize = LINE / PANEL;

pub(super) struct Fp8;

/// The factor of what [`Simd::load_e4m3_over_256`] gives.
///
/// # Safety
/// The line of scales must be readable.
#[inline(always)]
unsafe fn load_factor<S: Simd>(simd: S, scales: *const u8) -> S::Vector {
    // SAFETY: the caller's promise.
    simd.splat(256.0) * unsafe { simd.load::<f32>(scales.cast()) }
}

/// The values of one k of a line, or if `paired` those of the pair with that index, as bf16.
///
/// # Safety
/// The line must be readable.
#[inline(always)]
unsafe fn decode<S: Simd>(
    simd: S,
    line: *const u8,
    index: usize,
    factor: S::Vector,
    paired: bool,
) -> S::Vector {
    // SAFETY: each k has sixteen bytes of the line.
    unsafe {
        if paired {
            let even = simd.load_e4m3_over_256(line.add(2 * index * PANEL));
            let odd = simd.load_e4m3_over_256(line.add((2 * index + 1) * PANEL));
            S::Vector::zip_bf16(even * factor, odd * factor)
        } else {
            simd.load_e4m3_over_256(line.add(index * PANEL)) * factor
        }
    }
}

/// The 32-bit words that a line becomes in each lane.
const fn words(paired: bool) -> usize {
    if paired { DEPTH / 2 } else { DEPTH }
}

impl Decoder for Fp8 {
    #[inline(always)]
    unsafe fn multiply<S: Simd, const R: usize, const P: usize>(simd: S, tile: &mut CodeTile) {
        let CodePanels { coding, steps: mut remaining, .. } = tile.right;
        let mut prefetch = tile.prefetch;
        let mut at: Cursor<R, P> = tile.cursor();
        let mut sums: Registers<S, R, P> = [[simd.zero(); P]; R];
        while remaining > 0 {
            let steps = coding.group_steps().min(remaining);
            // SAFETY: the caller vouches for every panel, where a line of scales comes before each group.
            let factors = each_panel!(simd, |panel| unsafe { load_factor(simd, at.panel(panel, 0)) });
            at.right_at += LINE as isize;
            prefetch.during(1, || ());
            prefetch.during(
                steps,
                #[inline(always)]
                || {
                    // SAFETY: the caller vouches for this step of every row and panel.
                    unrolled!(words(S::BF16_DOT), |word| unsafe {
                        let values = each_panel!(simd, |panel| decode(
                            simd,
                            at.panel(panel, 0),
                            word,
                            factors[panel],
                            S::BF16_DOT
                        ));
                        if S::BF16_DOT {
                            at.update::<S, true>(simd, &mut sums, word, values);
                        } else {
                            at.update::<S, false>(simd, &mut sums, word, values);
                        }
                    });
                    at.left_at += 4 * words(S::BF16_DOT) as isize;
                    at.right_at += LINE as isize;
                },
            );
            remaining -= steps;
        }
        // SAFETY: these are the tile's own sums.
        unrolled!(R, |row| unrolled!(P, |panel| unsafe {
            simd.store(tile.sums.add(row * STRIDE + panel * PANEL), sums[row][panel]);
        }));
        tile.prefetch = prefetch;
    }

    #[inline(always)]
    unsafe fn expand<S: Simd, const TO_BF16: bool>(
        simd: S,
        coding: Affine,
        panel: *const u8,
        steps: Range<usize>,
        mut to: *mut f32,
    ) {
        for (scales, lines) in coding.runs(steps) {
            // SAFETY: only the lines of these steps and of their scales are read, and their values written.
            unsafe {
                let factor = load_factor(simd, panel.add(scales * LINE));
                for line in lines {
                    unrolled!(words(TO_BF16), |word| {
                        simd.store(to, decode(simd, panel.add(line * LINE), word, factor, TO_BF16));
                        to = to.add(PANEL);
                    });
                }
            }
        }
    }
}
