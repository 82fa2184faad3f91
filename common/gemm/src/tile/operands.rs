//! The scratch memory of a tile's operands. Each buffer has a region, which is its place in a plan.

use std::ops::Range;

use opwright_core::{Arena, Region, WorkspaceLayout};
use opwright_simd::{LANES, Simd, Vector, dispatch};

use super::{Format, Kernel};
use crate::format::{LINE, PANEL};
use crate::micro::{Matrix, chunks};

/// Sixteen words: a vector, and a cache line.
pub type Line = [f32; LANES];

/// A left operand: a word for each row and step.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    words: &'a [f32],
    row_stride: usize,
    step_stride: usize,
}

impl<'a> Left<'a> {
    /// These rows, each along K.
    #[inline]
    pub fn from_rows<const N: usize>(rows: &'a [[f32; N]]) -> Self {
        Self { words: rows.as_flattened(), row_stride: N, step_stride: 1 }
    }

    /// The transpose of these rows. It is for `f32` alone; a [`TransposedBuffer`] serves either type.
    #[inline]
    pub fn from_steps<const N: usize>(steps: &'a [[f32; N]]) -> Self {
        Self { words: steps.as_flattened(), row_stride: 1, step_stride: N }
    }

    /// The same rows, without their first `steps`. Panics if they have fewer.
    #[inline]
    pub fn skip_steps(self, steps: usize) -> Self {
        Self { words: &self.words[steps * self.step_stride..], ..self }
    }

    /// Panics unless it has so many rows and steps.
    #[inline]
    pub(super) fn expect(&self, rows: usize, steps: usize) {
        let last = || (rows - 1) * self.row_stride + (steps - 1) * self.step_stride;
        assert!(rows == 0 || steps == 0 || last() < self.words.len(), "a left operand that is too small");
    }

    #[inline]
    pub(super) fn row(&self, row: usize) -> *const u8 {
        self.words.as_ptr().wrapping_add(row * self.row_stride).cast()
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.row_stride * size_of::<f32>()
    }

    pub(super) fn step_bytes(&self) -> usize {
        self.step_stride * size_of::<f32>()
    }
}

/// A right operand: some steps of some panels of a [`PanelBuffer`].
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub(super) lines: &'a [Line],
    pub(super) panels: usize,
    /// The lines from a panel to the next.
    pub(super) stride: usize,
    pub(super) steps: usize,
}

/// The place of a [`RowBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct RowsRegion {
    lines: Region<Line>,
    stride: usize,
}

impl RowsRegion {
    /// Reserves rows of at least `words`, an odd number of lines apart so that they spread over the cache's sets.
    pub fn reserve(slot: &mut WorkspaceLayout, rows: usize, words: usize) -> Self {
        let stride = words.div_ceil(LANES) | 1;
        Self { lines: slot.reserve(&[rows, stride]), stride }
    }

    /// Takes them from the worker's slot.
    #[inline]
    pub fn take<'a>(self, slot: &mut Arena<'a>) -> RowBuffer<'a> {
        RowBuffer { lines: slot.take(self.lines), stride: self.stride }
    }
}

/// Rows of whole lines.
pub struct RowBuffer<'a> {
    lines: &'a mut [Line],
    stride: usize,
}

impl RowBuffer<'_> {
    /// Panics if there is no such row.
    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [Line] {
        &mut self.lines[row * self.stride..][..self.stride]
    }

    /// The words of each row.
    #[inline]
    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.lines.chunks_exact_mut(self.stride).map(<[Line]>::as_flattened_mut)
    }

    /// The rows from `first` on.
    #[inline]
    pub fn left(&self, first: usize) -> Left<'_> {
        let words = self.lines[first * self.stride..].as_flattened();
        Left { words, row_stride: self.stride * LANES, step_stride: 1 }
    }
}

/// The place of a [`TransposedBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct TransposedRegion {
    steps: RowsRegion,
    rows: Option<RowsRegion>,
    depth: usize,
}

impl TransposedRegion {
    pub(super) fn reserve(slot: &mut WorkspaceLayout, format: &Format, rows: usize, k: usize) -> Self {
        // Both are whole squares, for the transposition.
        let steps = k.div_ceil(format.depth()).next_multiple_of(LANES);
        Self {
            steps: RowsRegion::reserve(slot, steps, rows),
            rows: format
                .is_on_matrix_unit()
                .then(|| RowsRegion::reserve(slot, rows.div_ceil(LANES).saturating_mul(LANES), steps)),
            depth: format.depth(),
        }
    }

    /// Takes it from the worker's slot.
    pub fn take<'a>(self, slot: &mut Arena<'a>) -> TransposedBuffer<'a> {
        TransposedBuffer {
            steps: self.steps.take(slot),
            rows: self.rows.map(|rows| rows.take(slot)),
            depth: self.depth,
        }
    }
}

/// A left operand whose source is its transpose. A vector kernel reads that as it is; a matrix unit needs a copy.
pub struct TransposedBuffer<'a> {
    /// What the caller writes: for each step, a word for each row of the operand.
    pub steps: RowBuffer<'a>,
    rows: Option<RowBuffer<'a>>,
    depth: usize,
}

impl TransposedBuffer<'_> {
    /// Must follow the writing of `steps`, once for any number of products.
    pub fn prepare(&mut self, kernel: &Kernel, rows: usize, k: usize) {
        let Some(to) = &mut self.rows else { return };
        let from = &self.steps;
        dispatch!(kernel.token, |simd| for down in 0..k.div_ceil(self.depth * LANES) {
            for across in 0..rows.div_ceil(LANES) {
                let mut square = [simd.zero(); LANES];
                for (step, vector) in (down * LANES..).zip(&mut square) {
                    *vector = simd.vector(from.lines[step * from.stride + across]);
                }
                Vector::transpose(&mut square);
                for (row, vector) in (across * LANES..).zip(&square) {
                    to.lines[row * to.stride + down] = vector.to_array();
                }
            }
        });
    }

    /// The operand from `first_k` on.
    #[inline]
    pub fn left(&self, first_k: usize) -> Left<'_> {
        let first_step = first_k / self.depth;
        match &self.rows {
            Some(rows) => Left { words: rows.left(0).words.get(first_step..).unwrap_or(&[]), ..rows.left(0) },
            None => {
                let steps = self.steps.left(first_step);
                Left { words: steps.words, row_stride: 1, step_stride: steps.row_stride }
            }
        }
    }
}

/// The place of a [`PanelBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct PanelsRegion {
    lines: Region<Line>,
    stride: usize,
    depth: usize,
}

impl PanelsRegion {
    pub(super) fn reserve(slot: &mut WorkspaceLayout, format: &Format, columns: usize, k: usize) -> Self {
        let stride = k.div_ceil(format.depth());
        Self { lines: slot.reserve(&[columns.div_ceil(PANEL), stride]), stride, depth: format.depth() }
    }

    /// Takes it from the worker's slot.
    pub fn take<'a>(self, slot: &mut Arena<'a>) -> PanelBuffer<'a> {
        PanelBuffer { lines: slot.take(self.lines), stride: self.stride, depth: self.depth }
    }
}

/// Panels of sixteen columns, with a column in each lane and a line for each step.
pub struct PanelBuffer<'a> {
    lines: &'a mut [Line],
    stride: usize,
    depth: usize,
}

impl PanelBuffer<'_> {
    /// The panels, one after the other. Each has a line for every step that was reserved.
    #[inline]
    pub fn lines_mut(&mut self) -> &mut [Line] {
        self.lines
    }

    /// The lines of one panel.
    #[inline]
    pub fn panel_mut(&mut self, panel: usize) -> &mut [Line] {
        &mut self.lines[panel * self.stride..][..self.stride]
    }

    /// Makes each of the first rows of `from` one of `columns`, which start at a panel.
    pub fn pack_rows_as_columns(
        &mut self,
        kernel: &Kernel,
        from: &RowBuffer,
        columns: Range<usize>,
        k: usize,
    ) {
        let size = size_of::<f32>() / self.depth;
        assert!(columns.len() * from.stride <= from.lines.len() && k * size <= from.stride * LINE);
        // SAFETY: these rows and elements have just been checked.
        unsafe { self.pack(kernel, from, columns, k, [from.stride * LINE, size]) }
    }

    /// Makes each of the first rows of `from` one k of the first `columns`.
    pub fn pack_rows_as_k(&mut self, kernel: &Kernel, from: &RowBuffer, columns: usize, k: usize) {
        let size = size_of::<f32>() / self.depth;
        assert!(k * from.stride <= from.lines.len() && columns * size <= from.stride * LINE);
        // SAFETY: these rows and elements have just been checked.
        unsafe { self.pack(kernel, from, 0..columns, k, [size, from.stride * LINE]) }
    }

    /// # Safety
    /// With these strides in bytes, `from` must have `k` elements of as many columns.
    unsafe fn pack(
        &mut self,
        kernel: &Kernel,
        from: &RowBuffer,
        columns: Range<usize>,
        k: usize,
        [column_stride, k_stride]: [usize; 2],
    ) {
        assert!(kernel.vector.depth() == self.depth && k <= self.stride * self.depth);
        for own in chunks(columns.clone(), PANEL) {
            let source = Matrix {
                start: from
                    .lines
                    .as_ptr()
                    .cast::<u8>()
                    .wrapping_add((own.start - columns.start) * column_stride),
                columns: own.len(),
                column_stride: column_stride as isize,
                inner: k,
                inner_stride: k_stride as isize,
            };
            // SAFETY: the caller vouches for the source, and the panel has a line for each step.
            unsafe { kernel.vector.pack(&source, self.panel_mut(own.start / PANEL).as_mut_ptr().cast()) };
        }
    }

    /// The operand with these columns, which start at a panel, and these values of k. Panics if there are none such.
    #[inline]
    pub fn right(&self, columns: Range<usize>, k: Range<usize>) -> Right<'_> {
        let panels = columns.start / PANEL..columns.end.div_ceil(PANEL);
        let steps = k.start / self.depth..k.end.div_ceil(self.depth);
        assert!(steps.end <= self.stride);
        let lines = &self.lines[panels.start * self.stride..panels.end * self.stride];
        let lines = lines.get(steps.start..).unwrap_or(&[]);
        Right { lines, panels: panels.len(), stride: self.stride, steps: steps.len() }
    }
}
