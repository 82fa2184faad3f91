//! A few rows times a plain matrix that is too large to cache, such as the keys or the values in decoding.

use opwright_core::{DType, Token};

use super::{Columns, Left, Run, Start, Walk};
use crate::format::PANEL;
use crate::micro::{Accumulators, MAX_PANELS, Microkernel, Panels, Steps, VectorKernel};

/// A right operand that lies as `[K, N]`, perhaps in pages.
#[derive(Clone, Copy)]
pub struct PlainRows<'a> {
    /// The first column, at the offset zero.
    pub start: *const u8,
    /// How many columns are used: a whole number of vectors.
    pub columns: usize,
    /// Where the steps are.
    pub runs: &'a [Run],
    /// What is prefetched meanwhile: at a pace of one, four lines for each step.
    pub next: Walk,
}

/// The vector kernels for a right operand of one type: a floating one, or `i8`.
#[derive(Clone, Copy)]
pub struct InPlaceKernel {
    vector: VectorKernel,
    left: DType,
    right: DType,
}

impl InPlaceKernel {
    /// The kernels for `right`.
    #[inline]
    pub fn new(token: Token, right: DType) -> Self {
        assert!(right.is_float() || right == DType::I8);
        Self {
            vector: VectorKernel::new(token, right),
            left: Microkernel::vector(token.isa(), right).left,
            right,
        }
    }

    /// The type of the left operand: `f32` or bf16.
    #[inline]
    pub fn left_dtype(&self) -> DType {
        self.left
    }

    /// The rows of [`PlainRows`] in a step.
    #[inline]
    pub fn depth(&self) -> usize {
        self.vector.depth()
    }

    /// Writes `left * right` to `sums`, and perhaps three more sums past the last column.
    ///
    /// # Safety
    /// Each column must have `right.inner` readable elements.
    #[inline]
    pub unsafe fn dots<const N: usize>(&self, left: Left, right: &Columns, sums: &mut [[f32; N]]) {
        let rows = sums.len();
        self.expect(&left, rows, right.inner);
        let mut sums = Accumulators::new(sums.as_flattened_mut(), rows, N);
        // SAFETY: `left` has just been checked, and the caller vouches for `right`.
        unsafe { self.vector.dots(|row| left.row(row), right, &mut sums, 0) }
    }

    /// Adds `left * right` to `sums`.
    ///
    /// # Safety
    /// Every row of every run must have `right.columns` readable elements.
    #[inline]
    pub unsafe fn accumulate<const N: usize>(&self, left: Left, right: &PlainRows, sums: &mut [[f32; N]]) {
        const { assert!(N <= MAX_PANELS * PANEL) };
        let rows = sums.len();
        self.expect(&left, rows, right.runs.iter().map(|run| run.steps * self.depth()).sum());
        let size = self.right.size();
        let panels = Panels {
            starts: std::array::from_fn(|panel| right.start.wrapping_add(panel * PANEL * size)),
            count: right.columns / PANEL,
            steps: Steps::Runs(right.runs),
            next: Some(right.next),
        };
        let left = (|row| left.row(row), (self.depth() * self.left.size()) as isize);
        let sums = Accumulators::new(sums.as_flattened_mut(), rows, N);
        // SAFETY: `left` has been checked, and the caller vouches for `right`.
        unsafe { self.vector.multiply(left, &panels, sums, Start::Resume, |_, _| ()) }
    }

    #[inline]
    fn expect(&self, left: &Left, rows: usize, k: usize) {
        assert!(left.step_bytes() == size_of::<f32>());
        left.expect(rows, (k * self.left.size()).div_ceil(size_of::<f32>()));
    }
}
