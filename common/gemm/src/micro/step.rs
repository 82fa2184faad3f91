//! One step of a register tile, for each way in which sixteen columns can be stored.

use std::marker::PhantomData;

use opwright_simd::{Number, Simd, Vector};

use crate::format::LINE;

/// `R` rows of `P` vectors.
pub(super) type Registers<S, const R: usize, const P: usize> = [[<S as Simd>::Vector; P]; R];

/// Where the operands of one step are.
#[derive(Clone, Copy)]
pub(super) struct Cursor<const R: usize, const P: usize> {
    pub(super) left: [*const u8; R],
    pub(super) left_at: isize,
    pub(super) right: [*const u8; P],
    pub(super) right_at: isize,
    /// From the first k of a step to the second, where they are not interleaved.
    pub(super) half_step: isize,
}

impl<const R: usize, const P: usize> Cursor<R, P> {
    /// The 32 bits at `index` in a row of the left operand, in every lane.
    #[inline(always)]
    unsafe fn broadcast<S: Simd>(&self, simd: S, row: usize, index: usize) -> S::Vector {
        // SAFETY: the caller of `Step::step` vouches for the row.
        simd.splat(unsafe { self.left[row].offset(self.left_at).cast::<f32>().add(index).read_unaligned() })
    }

    #[inline(always)]
    pub(super) fn panel<T>(&self, panel: usize, k: usize) -> *const T {
        self.right[panel].wrapping_offset(self.right_at + k as isize * self.half_step).cast()
    }

    /// The outer product of one left element from each row with `right`.
    #[inline(always)]
    pub(super) unsafe fn update<S: Simd, const DOT: bool>(
        &self,
        simd: S,
        sums: &mut Registers<S, R, P>,
        index: usize,
        right: [S::Vector; P],
    ) {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller of `Step::step` vouches for the row.
            let left = unsafe { self.broadcast(simd, row, index) };
            for (sum, &right) in sums.iter_mut().zip(&right) {
                *sum = if DOT { sum.dot_bf16(left, right) } else { left.mul_add(right, *sum) };
            }
        }
    }
}

/// Evaluates an expression for each panel. `array::from_fn` might not be inlined.
macro_rules! each_panel {
    ($simd:ident, |$panel:ident| $vector:expr) => {{
        let mut vectors = [$simd.zero(); P];
        for ($panel, vector) in vectors.iter_mut().enumerate() {
            *vector = $vector;
        }
        vectors
    }};
}
pub(super) use each_panel;

/// A loop of at most eight turns, written out: only constants make shifts fast, and keep an array in registers.
macro_rules! unrolled {
    ($count:expr, |$index:ident| $body:expr) => {
        unrolled!($count, |$index| $body, 0 1 2 3 4 5 6 7)
    };
    ($count:expr, |$index:ident| $body:expr, $($turn:literal)+) => {{
        $(if const { $turn < $count } {
            let $index: usize = $turn;
            $body
        })+
    }};
}
pub(super) use unrolled;

pub(super) trait Step {
    /// # Safety
    /// The cursor must be at a whole, readable step of every row and panel.
    unsafe fn step<S: Simd, const R: usize, const P: usize>(
        simd: S,
        at: &Cursor<R, P>,
        sums: &mut Registers<S, R, P>,
    );
}

/// One k of `f32`.
pub(super) struct Single;

impl Step for Single {
    #[inline(always)]
    unsafe fn step<S: Simd, const R: usize, const P: usize>(
        simd: S,
        at: &Cursor<R, P>,
        sums: &mut Registers<S, R, P>,
    ) {
        // SAFETY: the caller vouches for the step.
        unsafe {
            at.update::<S, false>(
                simd,
                sums,
                0,
                each_panel!(simd, |panel| simd.load::<f32>(at.panel(panel, 0))),
            )
        }
    }
}

/// Two k of a narrow type, one after the other, widened as they are loaded.
pub(super) struct Halves<T>(PhantomData<T>);

impl<T: Number> Step for Halves<T> {
    #[inline(always)]
    unsafe fn step<S: Simd, const R: usize, const P: usize>(
        simd: S,
        at: &Cursor<R, P>,
        sums: &mut Registers<S, R, P>,
    ) {
        for k in 0..2 {
            // SAFETY: the caller vouches for the step.
            unsafe {
                at.update::<S, false>(
                    simd,
                    sums,
                    k,
                    each_panel!(simd, |panel| T::load(simd, at.panel(panel, k))),
                )
            }
        }
    }
}

/// Two k of bf16, interleaved in a packed line.
pub(super) struct Pairs;

impl Step for Pairs {
    #[inline(always)]
    unsafe fn step<S: Simd, const R: usize, const P: usize>(
        simd: S,
        at: &Cursor<R, P>,
        sums: &mut Registers<S, R, P>,
    ) {
        // SAFETY: the caller vouches for the step.
        unsafe {
            let pairs = each_panel!(simd, |panel| simd.load::<f32>(at.panel(panel, 0)));
            if S::BF16_DOT {
                at.update::<S, true>(simd, sums, 0, pairs);
            } else {
                at.update::<S, false>(simd, sums, 0, each_panel!(simd, |panel| pairs[panel].unzip_bf16().0));
                // Keeping the pairs would spill accumulators on AVX2, so they are loaded again. Going
                // by way of the half step hides from the compiler that the address is the same.
                let again =
                    each_panel!(simd, |panel| simd.load::<f32>(at.panel::<f32>(panel, 1).byte_sub(LINE / 2)));
                at.update::<S, false>(simd, sums, 1, each_panel!(simd, |panel| again[panel].unzip_bf16().1));
            }
        }
    }
}

/// Two rows of a plain bf16 matrix, interleaved as they are loaded, for the dot product.
/// Each odd panel must directly follow the one before it.
pub(super) struct ZippedRows;

impl Step for ZippedRows {
    #[inline(always)]
    unsafe fn step<S: Simd, const R: usize, const P: usize>(
        simd: S,
        at: &Cursor<R, P>,
        sums: &mut Registers<S, R, P>,
    ) {
        // SAFETY: the caller vouches for the step.
        unsafe {
            let mut pairs = [simd.zero(); P];
            for (two, panel) in pairs.chunks_mut(2).zip((0..).step_by(2)) {
                let (even, odd) = (at.panel(panel, 0), at.panel(panel, 1));
                match two {
                    [first, second] => [*first, *second] = simd.load_pairs_twice(even, odd),
                    _ => two[0] = simd.load_pairs(even, odd),
                }
            }
            at.update::<S, true>(simd, sums, 0, pairs);
        }
    }
}

/// Four k of unsigned bytes, times a quantised row. The sums are `i32`.
pub(super) struct Bytes;

impl Step for Bytes {
    #[inline(always)]
    unsafe fn step<S: Simd, const R: usize, const P: usize>(
        simd: S,
        at: &Cursor<R, P>,
        sums: &mut Registers<S, R, P>,
    ) {
        // Without the instruction, a row holds words and a line goes in two halves, loaded as in `Pairs`.
        for half in 0..if S::BYTE_DOT { 1 } else { 2 } {
            // SAFETY: the caller vouches for the step.
            unsafe {
                let lines = each_panel!(simd, |panel| simd
                    .load::<f32>(at.panel::<f32>(panel, half).byte_sub(half * LINE / 2)));
                for (row, sums) in sums.iter_mut().enumerate() {
                    let left = at.broadcast(simd, row, half);
                    for (sum, &line) in sums.iter_mut().zip(&lines) {
                        *sum = if S::BYTE_DOT {
                            simd.dot_bytes(*sum, line, left)
                        } else {
                            sum.dot_words(line, half as u32, left)
                        };
                    }
                }
            }
        }
    }
}
