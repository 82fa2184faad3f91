//! A block of keys against a strip of columns, with a column in each lane: its operands and its
//! masking, for the wide kernel and for the backward pass.

use std::ops::Range;

use opwright_core::{Arena, DType, View, bf16, with_float};
use opwright_gemm::format::{LINE, PANEL};
use opwright_gemm::micro::{Kernels, Matrix, STRIP_PANELS, Sums};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::problem::{Problem, Unit};
use super::scoring::hide_outside;
use super::{blocks, overlap};
use crate::tiling::scratch::{Rows, WIDE_KEYS};

/// A strip of columns, and the keys of one block that any of them can see.
pub(super) struct Tile<'a> {
    pub(super) unit: Unit<'a>,
    pub(super) columns: Range<usize>,
    pub(super) keys: Range<usize>,
}

impl<'a> Tile<'a> {
    /// `None` if it hides everything. Otherwise its mask, if there is one, has been put in `mask`.
    pub(super) fn new(
        problem: &Problem,
        unit: Unit<'a>,
        columns: Range<usize>,
        block: Range<usize>,
        mask: &mut [Sums],
    ) -> Option<Self> {
        let keys = from_even(overlap(unit.sequence.geometry.visible_to_any(&columns), block));
        let tile = Self { unit, columns, keys };
        (!tile.keys.is_empty() && (!problem.is_masked() || tile.load_mask(problem, mask))).then_some(tile)
    }

    pub(super) fn panels(&self) -> usize {
        self.columns.len().div_ceil(PANEL)
    }

    /// Transposes the mask, and returns whether it leaves anything visible.
    fn load_mask(&self, problem: &Problem, mask: &mut [Sums]) -> bool {
        let mut hides_all = true;
        for (panel, columns) in blocks(self.columns.clone(), PANEL).enumerate() {
            let rows: [_; PANEL] =
                std::array::from_fn(|i| problem.mask(self.unit, (columns.start + i).min(columns.end - 1)));
            let squares = mask[..self.keys.len()].chunks_mut(LANES).zip(self.keys.clone().step_by(LANES));
            dispatch!(problem.token, |simd| for (to, key) in squares {
                let (mut square, hidden) = ([simd.zero(); LANES], simd.splat(f32::NEG_INFINITY));
                let mut highest = hidden;
                for (vector, row) in square.iter_mut().zip(rows.iter().flatten()) {
                    *vector = row.load(simd, key);
                }
                Vector::transpose(&mut square);
                for (to, vector) in to.iter_mut().zip(square) {
                    set_lanes(simd, to, panel, vector);
                    highest = Vector::select(vector.equal(hidden), highest, simd.zero());
                }
                hides_all &= highest.reduce_max() < 0.0;
            });
        }
        !hides_all
    }

    /// Applies the cap, the mask and the causal edges to one panel, unless it has none of them.
    #[inline(always)]
    pub(super) fn adjust<S: Simd>(
        &self,
        simd: S,
        problem: &Problem,
        panel: usize,
        scores: &mut [Sums],
        mask: &[Sums],
    ) {
        let at = panel * PANEL;
        let visible = |lane: usize| {
            overlap(
                self.unit
                    .sequence
                    .geometry
                    .visible((self.columns.start + at + lane).min(self.columns.end - 1)),
                self.keys.clone(),
            )
        };
        let has_edge = visible(0) != self.keys || visible(PANEL - 1) != self.keys;
        if !(has_edge || problem.is_masked() || problem.scoring.adjusts()) {
            return;
        }
        let (mut starts, mut ends) = ([0.0; LANES], [WIDE_KEYS as f32; LANES]);
        for lane in 0..if has_edge { PANEL } else { 0 } {
            let keys = visible(lane);
            (starts[lane], ends[lane]) =
                ((keys.start - self.keys.start) as f32, (keys.end - self.keys.start) as f32);
        }
        let bounds = [simd.vector(starts), simd.vector(ends)];
        for (key, row) in scores[..self.keys.len()].iter_mut().enumerate() {
            let mut added = None;
            if let Some(mask) = mask.get(key) {
                added = Some(lanes(simd, mask, panel));
            }
            let score = problem.scoring.adjust(simd, lanes(simd, row, panel), added);
            set_lanes(simd, row, panel, hide_outside(simd, score, simd.splat(key as f32), bounds));
        }
    }
}

/// Rows in scratch memory, in the type [`Problem::compute`] and padded with zeros to a whole line.
pub(super) struct Staged<'a> {
    bytes: &'a mut [u8],
    pub(super) stride: usize,
}

impl<'a> Staged<'a> {
    pub(super) fn new(rows: Rows, slot: &mut Arena<'a>) -> Self {
        Self { bytes: slot.take(rows.region), stride: rows.stride }
    }

    /// Panics if there is no such row.
    #[inline]
    pub(super) fn row(&self, row: usize) -> *const u8 {
        self.bytes[row * self.stride..].as_ptr()
    }

    /// Copies the rows that some columns have in `q`, or in a tensor like it.
    pub(super) fn load_columns(&mut self, problem: &Problem, from: &View, unit: Unit, columns: Range<usize>) {
        let rows = columns.zip(self.bytes.chunks_exact_mut(self.stride));
        dispatch!(problem.token, |simd| for (column, row) in rows {
            problem.load_row(simd, from, unit.row(column), row);
        });
    }

    /// Copies a block's keys (0) or values (1).
    pub(super) fn load_block(&mut self, problem: &Problem, unit: Unit, which: usize, block: Range<usize>) {
        let cache = &unit.sequence.caches[which];
        let rows = cache
            .bytes(unit.head, block.clone())
            .zip(self.bytes.chunks_exact_mut(self.stride).map(SpanMut::from));
        dispatch!(problem.token, |simd| match &unit.sequence.scales {
            Some(scales) => {
                for ((from, to), scale) in rows.zip(scales[which].bytes(unit.head, block)) {
                    let scale = simd.splat(scale.cast().get(0));
                    for at in (0..from.len()).step_by(LANES) {
                        to.cast::<f32>().store(simd, at, from.cast::<i8>().load(simd, at) * scale);
                    }
                }
            }
            None => with_float!(cache.dtype, T => for (from, to) in rows {
                match problem.compute {
                    DType::F32 => to.cast::<f32>().convert_from(simd, from.cast::<T>()),
                    _ => to.copy_lines(simd, from),
                }
            }),
        })
    }

    /// Copies a block's values of bf16, with each row interleaving two keys.
    pub(super) fn load_paired_values(&mut self, problem: &Problem, unit: Unit, block: Range<usize>) {
        let mut rows = unit.sequence.caches[1].bytes(unit.head, block).map(|row| row.cast());
        dispatch!(problem.token, |simd| for to in self.bytes.chunks_exact_mut(self.stride) {
            let Some(even) = rows.next() else { break };
            let (to, odd) = (SpanMut::from(to).cast::<f32>(), rows.next().unwrap_or(even.slice(0..0)));
            for at in (0..even.len()).step_by(LANES) {
                to.store(simd, at, Span::<bf16>::load_paired_with(even, simd, odd, at));
            }
        })
    }

    /// Packs the first `rows` rows of `width` into panels that are `lines` apart. Each row becomes a
    /// lane; or, `by_feature`, each feature does, and the rows become the steps.
    pub(super) fn pack(
        &self,
        problem: &Problem,
        [rows, width]: [usize; 2],
        by_feature: bool,
        to: &mut [u8],
        lines: usize,
    ) {
        let (kernels, size) = (Kernels::new(problem.token, problem.compute), problem.compute.size());
        let (mut extents, mut strides) = ([rows, width], [self.stride, size]);
        if by_feature {
            extents.reverse();
            strides.reverse();
        }
        assert!(
            rows * self.stride <= self.bytes.len()
                && width * size <= self.stride
                && extents[1] <= lines * kernels.depth()
        );
        for (panel, lanes) in blocks(0..extents[0], PANEL).enumerate() {
            let source = Matrix {
                start: self.bytes[lanes.start * strides[0]..].as_ptr(),
                columns: lanes.len(),
                column_stride: strides[0] as isize,
                inner: extents[1],
                inner_stride: strides[1] as isize,
            };
            // SAFETY: the source lies within the rows, and the panel has a line for each step.
            unsafe { kernels.pack(&source, to[panel * lines * LINE..][..lines * LINE].as_mut_ptr()) };
        }
    }
}

/// One panel of a row. The remainder tells the compiler that it is in bounds.
#[inline(always)]
pub(super) fn lanes<S: Simd>(simd: S, row: &Sums, panel: usize) -> S::Vector {
    simd.vector(row.as_chunks().0[panel % STRIP_PANELS])
}

#[inline(always)]
pub(super) fn set_lanes<S: Simd>(_: S, row: &mut Sums, panel: usize, vector: S::Vector) {
    row.as_chunks_mut().0[panel % STRIP_PANELS] = vector.to_array();
}

/// Starts a range that is not empty at an even key, since bf16 keys go in pairs.
pub(super) fn from_even(keys: Range<usize>) -> Range<usize> {
    if keys.is_empty() { keys } else { keys.start & !1..keys.end }
}
