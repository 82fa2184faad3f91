//! Products of small matrices that a caller keeps in its own scratch memory, as attention and a weight's gradient do.
//!
//! The caller chooses the size of its tiles, and never sees a microkernel's. When it plans, a [`Format`] reserves
//! the operands. When it runs, it fills them, and a [`Kernel`] multiplies a [`Left`] by a [`Right`].
//! [`InPlaceKernel`] is for a few rows and a right operand that is read once, where it lies.
//!
//! Operands are made of 32-bit *words*, which hold one `f32` or the bf16 of two consecutive k.

mod in_place;
mod operands;

use opwright_core::{DType, Isa, Token, WorkspaceLayout};

pub use self::in_place::{InPlaceKernel, PlainRows};
pub use self::operands::{
    Left, Line, PanelBuffer, PanelsRegion, Right, RowBuffer, RowsRegion, TransposedBuffer, TransposedRegion,
};
use crate::format::{self, PANEL};
use crate::micro::{
    Accumulators, LeftLayout, MAX_PANELS, MatrixKernel, MatrixLeft, Microkernel, Panels, VectorKernel,
};
pub use crate::micro::{Columns, Run, Start, Walk};

/// How operands have to be stored on an instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    kernel: Microkernel,
}

impl Format {
    /// For operands that come from tensors of `dtype`.
    pub fn new(isa: Isa, dtype: DType) -> Self {
        let matrix =
            Microkernel::matrix(isa, dtype).filter(|kernel| kernel.left_layout != LeftLayout::Packed);
        Self {
            kernel: matrix.unwrap_or_else(|| Microkernel::vector(isa, Microkernel::vector(isa, dtype).left)),
        }
    }

    /// The type of both operands: `f32` or bf16.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.kernel.left
    }

    /// The values of k in a word.
    #[inline]
    pub fn depth(&self) -> usize {
        format::depth(self.dtype())
    }

    /// The values of k that one instruction takes. A range of K must start at a multiple of this, and is fastest
    /// if it ends at one. It is a power of two, and no more than a line holds.
    #[inline]
    pub fn k_multiple(&self) -> usize {
        self.kernel.kr * self.depth()
    }

    /// The next such end. Rows that are padded with zeros to a whole line have this many elements.
    #[inline]
    pub fn padded(&self, k: usize) -> usize {
        k.saturating_add(self.k_multiple() - 1) & !(self.k_multiple() - 1)
    }

    /// The values of k for which so many columns of a right operand stay in the first-level cache.
    pub(crate) fn kc(&self, columns: usize) -> usize {
        /// A vector kernel's left operand passes through that cache too.
        const VECTOR_LINES: usize = 384;
        let lines = if self.is_on_matrix_unit() {
            self.kernel.max_kc * self.kernel.block_panels
        } else {
            VECTOR_LINES
        };
        lines / columns.div_ceil(PANEL) * self.depth()
    }

    pub(crate) fn name(&self) -> &'static str {
        self.kernel.name
    }

    /// The kernel multiplies whole multiples of so many rows.
    pub(crate) fn row_multiple(&self) -> usize {
        self.kernel.row_multiple
    }

    /// The rows that must follow a left operand. It may start at any row, and the kernel reads whole multiples.
    pub(crate) fn spare_rows(&self) -> usize {
        self.kernel.row_multiple - 1
    }

    fn is_on_matrix_unit(&self) -> bool {
        self.kernel.left_layout != LeftLayout::Any
    }

    /// Reserves a left operand that is written row by row.
    pub fn reserve_rows(&self, slot: &mut WorkspaceLayout, rows: usize, k: usize) -> RowsRegion {
        RowsRegion::reserve(slot, rows + self.spare_rows(), k.div_ceil(self.depth()))
    }

    /// Reserves a left operand that is written k by k.
    pub fn reserve_transposed(&self, slot: &mut WorkspaceLayout, rows: usize, k: usize) -> TransposedRegion {
        TransposedRegion::reserve(slot, self, rows, k)
    }

    /// Reserves a right operand.
    pub fn reserve_panels(&self, slot: &mut WorkspaceLayout, columns: usize, k: usize) -> PanelsRegion {
        PanelsRegion::reserve(slot, self, columns, k)
    }
}

/// Multiplies tiles, on a thread that has been set up for its instructions.
pub struct Kernel {
    token: Token,
    vector: VectorKernel,
    matrix: Option<MatrixKernel>,
    row_multiple: usize,
}

impl Kernel {
    /// Sets this thread up, calls `work`, and undoes the set-up. Panics if `format` is for another instruction set.
    #[inline]
    pub fn with<R>(token: Token, format: &Format, work: impl FnOnce(&Self) -> R) -> R {
        assert!(format.kernel.runs_on(token.isa()));
        work(&Self {
            token,
            vector: VectorKernel::new(token, format.dtype()),
            matrix: format.is_on_matrix_unit().then(|| MatrixKernel::new(token, format.kernel)),
            row_multiple: format.kernel.row_multiple,
        })
    }

    /// Adds `left * right` to `sums`, beginning as `start` says. `sums` has a row for each one of the product.
    /// Its columns are written in whole vectors.
    ///
    /// Panics if an operand is too small, or not as the [`Format`] reserves it.
    #[inline]
    pub fn multiply<const N: usize>(&self, left: Left, right: Right, sums: &mut [[f32; N]], start: Start) {
        const { assert!(N <= MAX_PANELS * PANEL) };
        let rows = sums.len();
        self.multiply_rows(left, right, Accumulators::new(sums.as_flattened_mut(), rows, N), start);
    }

    fn multiply_rows(&self, left: Left, right: Right, sums: Accumulators, start: Start) {
        left.expect(sums.rows().next_multiple_of(self.row_multiple), right.steps);
        let panels =
            Panels::consecutive(right.lines.as_ptr().cast(), right.panels, right.stride, right.steps);
        // SAFETY: a `Right` has every step of its panels, and `left` has just been checked.
        unsafe {
            match &self.matrix {
                Some(matrix) => {
                    assert!(left.step_bytes() == size_of::<f32>(), "a matrix unit reads rows along K");
                    let rows = MatrixLeft::Rows { start: left.row(0), stride: left.row_bytes() };
                    matrix.multiply(rows, &panels, sums, start, &mut |_, _| ());
                }
                None => {
                    let rows = (|row| left.row(row), left.step_bytes() as isize);
                    self.vector.multiply(rows, &panels, sums, start, |_, _| ());
                }
            }
        }
    }
}
