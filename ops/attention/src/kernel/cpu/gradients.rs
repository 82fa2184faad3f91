//! The tiles of the backward pass. With a key in each row and a column in each lane:
//!
//! ```text
//! p      = exp(keys . queries - lse)        grad_v[key, :]    += p[key, :] . grad
//! d      = p * (values . grad + shift)      grad_k[key, :]    += d[key, :] . queries
//!                                           grad_q[column, :] += d[:, column] . keys
//! ```
//!
//! With dropout, all three are summed times the share that is kept, and divided by it when they are stored.

use std::ops::Range;

use opwright_core::{Arena, DType, View, ViewMut, bf16, with_float};
use opwright_gemm::format::{LINE, PANEL};
use opwright_gemm::micro::{Kernels, Panels, STRIP, STRIP_PANELS, Start, Sums};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::backward::of_query;
use super::blocks;
use super::mask::clear;
use super::problem::{Problem, Unit};
use super::tile::{Staged, Tile, lanes, set_lanes};
use crate::host::spec::Upstream;
use crate::tiling::backward::BackwardScratch;
use crate::tiling::scratch::WIDE_KEYS;

/// What all the tasks of a call see.
pub(super) struct Shared<'a> {
    pub(super) problem: &'a Problem<'a>,
    pub(super) upstream: &'a Upstream<View<'a>>,
    pub(super) shifts: &'a [f32],
    pub(super) query_sums: ViewMut<'a>,
    /// The gradients of `q`, `k` and `v`.
    pub(super) outputs: &'a [ViewMut<'a>],
}

/// See [`SideScratch`](crate::tiling::backward::SideScratch).
struct Side<'a> {
    size: usize,
    block: Staged<'a>,
    by_column: &'a mut [u8],
    by_feature: &'a mut [u8],
    products: &'a mut [Sums],
    sums: &'a mut [Sums],
}

pub(super) struct Gradients<'a> {
    shared: &'a Shared<'a>,
    unit: Unit<'a>,
    kernels: &'static Kernels,
    sides: [Side<'a>; 2],
    staging: Staged<'a>,
    key_panels: &'a mut [u8],
    mask: &'a mut [Sums],
    paired: &'a mut [Sums],
    /// The strip that is loaded, with its columns' negated log-sum-exp and shifts.
    strip: Range<usize>,
    minus_lse: Sums,
    shifts: Sums,
}

impl<'a> Gradients<'a> {
    pub(super) fn new<'s: 'a>(
        shared: &'a Shared,
        unit: Unit<'a>,
        scratch: BackwardScratch,
        slot: &mut Arena<'s>,
    ) -> Self {
        let Problem { extents, token, compute, .. } = *shared.problem;
        let sides = [0, 1].map(|which| Side {
            size: [extents.size, extents.value_size][which],
            block: Staged::new(scratch.sides[which].block, slot),
            by_column: slot.take(scratch.sides[which].by_column),
            by_feature: slot.take(scratch.sides[which].by_feature),
            products: slot.take(scratch.sides[which].products),
            sums: slot.take(scratch.sides[which].sums),
        });
        Self {
            shared,
            unit,
            kernels: Kernels::new(token, compute),
            sides,
            staging: Staged::new(scratch.staging, slot),
            key_panels: slot.take(scratch.key_panels),
            mask: slot.take(scratch.mask),
            paired: slot.take(scratch.paired),
            strip: 0..0,
            minus_lse: [0.0; STRIP],
            shifts: [0.0; STRIP],
        }
    }

    /// Visits the tiles of these keys and columns, and writes the gradients of the keys and values,
    /// of the queries, or both. Those of one need all of the other.
    ///
    /// # Safety
    /// No other thread may write the same gradients.
    pub(super) unsafe fn run(
        &mut self,
        keys: Range<usize>,
        columns: Range<usize>,
        [of_keys, of_queries]: [bool; 2],
    ) {
        let (Shared { problem, outputs, .. }, unit) = (self.shared, self.unit);
        let feature_strips = if of_queries { self.sides[0].size.div_ceil(STRIP) } else { 0 };
        // SAFETY: the caller has given these columns to this thread.
        (0..feature_strips).for_each(|strip| unsafe { self.query_sums(strip, &columns) }.fill([0.0; STRIP]));

        for block in blocks(keys, WIDE_KEYS) {
            let mut copied = false;
            self.sides.iter_mut().filter(|_| of_keys).for_each(|side| side.sums.fill([0.0; STRIP]));
            for strip in blocks(columns.clone(), STRIP) {
                let Some(tile) = Tile::new(problem, unit, strip, block.clone(), self.mask) else { continue };
                if !std::mem::replace(&mut copied, true) {
                    self.load_block(block.clone(), of_queries);
                }
                let skip = tile.keys.start - block.start;
                self.load_strip(&tile.columns, of_keys);
                self.differentiate(&tile, skip);
                if of_keys {
                    self.add_to_keys(&tile, skip);
                }
                // SAFETY: as above.
                (0..feature_strips).for_each(|strip| unsafe { self.add_to_queries(&tile, skip, strip) });
            }
            for (which, side) in self.sides.iter().enumerate().filter(|_| of_keys) {
                let factor = if which == 0 { problem.scoring.scale } else { 1.0 } / problem.kept;
                for (strip, sums) in side.sums.chunks_exact(WIDE_KEYS).enumerate() {
                    let rows = block.clone().map(|key| unit.key_row(key));
                    // SAFETY: the caller has given these keys to this thread.
                    unsafe { store(problem, &outputs[1 + which], rows, strip, sums, factor) };
                }
            }
        }
        for strip in 0..feature_strips {
            let rows = columns.clone().map(|column| unit.row(column));
            // SAFETY: the caller has given these columns to this thread.
            unsafe {
                store(
                    problem,
                    &outputs[0],
                    rows,
                    strip,
                    self.query_sums(strip, &columns),
                    problem.scoring.scale / problem.kept,
                )
            };
        }
    }

    /// One strip of features of some columns' gradients.
    ///
    /// # Safety
    /// The columns must be this thread's, and no other slice of them may be in use.
    unsafe fn query_sums(&self, strip: usize, columns: &Range<usize>) -> &'a mut [Sums] {
        let first = self.unit.columns_before() + columns.start;
        // SAFETY: the span lies in the workspace, which is aligned, and the caller vouches for the rest.
        unsafe {
            let span = self
                .shared
                .query_sums
                .claim_row::<f32>(strip)
                .slice(first * STRIP..(first + columns.len()) * STRIP);
            std::slice::from_raw_parts_mut(span.as_mut_ptr().cast(), columns.len())
        }
    }

    fn load_block(&mut self, block: Range<usize>, of_queries: bool) {
        let problem = self.shared.problem;
        for (which, side) in self.sides.iter_mut().enumerate() {
            side.block.load_block(problem, self.unit, which, block.clone());
        }
        if of_queries {
            let (keys, lines) = (&self.sides[0], WIDE_KEYS / self.kernels.depth());
            keys.block.pack(problem, [block.len(), keys.size], true, self.key_panels, lines);
        }
    }

    fn load_strip(&mut self, columns: &Range<usize>, of_keys: bool) {
        let (Shared { problem, upstream, shifts, .. }, depth) = (self.shared, self.kernels.depth());
        if std::mem::replace(&mut self.strip, columns.clone()) == *columns {
            return;
        }
        for (side, from) in self.sides.iter_mut().zip([&problem.spec.q, &upstream.grad]) {
            let extents = [columns.len(), side.size];
            self.staging.load_columns(problem, from, self.unit, columns.clone());
            self.staging.pack(problem, extents, false, side.by_column, side.size.div_ceil(depth));
            if of_keys {
                self.staging.pack(problem, extents, true, side.by_feature, STRIP / depth);
            }
        }
        // Lanes past the last column, and queries that saw nothing, get probabilities of zero.
        (self.minus_lse, self.shifts) = ([f32::NEG_INFINITY; STRIP], [0.0; STRIP]);
        for (lane, row) in columns.clone().map(|column| self.unit.row(column)).enumerate() {
            let lse = of_query(&upstream.lse, row);
            if lse != f32::NEG_INFINITY {
                (self.minus_lse[lane], self.shifts[lane]) = (-lse, shifts[row] * problem.kept);
            }
        }
    }

    /// Leaves `d` in the products of the first side and `p` in those of the second, in the type
    /// [`Problem::compute`]. The tile's keys start `skip` rows into the copied block.
    fn differentiate(&mut self, tile: &Tile, skip: usize) {
        let (problem, count) = (self.shared.problem, tile.keys.len());
        for Side { size, block, by_column, products, .. } in &mut self.sides {
            let steps = size.div_ceil(self.kernels.depth());
            let right = Panels::consecutive(by_column.as_ptr(), tile.panels(), steps, steps);
            // SAFETY: `load_strip` packed these panels, and `load_block` padded these rows to whole steps.
            unsafe {
                self.kernels.multiply(
                    (|row| block.row(skip + row), 4),
                    &right,
                    &mut products[..count],
                    Start::Zero,
                    |_, _| (),
                )
            };
        }
        // A dropped probability adds nothing to `values . grad`, nor to the gradient of its value.
        let drop = |products: &mut [Sums], size| {
            problem.for_each_dropped(tile.unit, &tile.columns, &tile.keys, |column, key| {
                clear(&mut products[key], column, size)
            });
        };
        drop(self.sides[1].products, size_of::<f32>());
        dispatch!(problem.token, |simd| self.weigh(simd, tile));
        drop(self.sides[1].products, problem.compute.size());
    }

    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, tile: &Tile) {
        let (problem, count, mut shifts) = (self.shared.problem, tile.keys.len(), self.shifts);
        let ([Side { products: scores, .. }, Side { products: dots, .. }], scoring) =
            (&mut self.sides, problem.scoring);
        for panel in 0..tile.panels() {
            if scoring.is_capped() {
                for (scores, dots) in scores[..count].iter().zip(&mut **dots) {
                    let shifted = lanes(simd, dots, panel) + lanes(simd, &shifts, panel);
                    set_lanes(
                        simd,
                        dots,
                        panel,
                        shifted * scoring.cap_slope(simd, lanes(simd, scores, panel)),
                    );
                }
                set_lanes(simd, &mut shifts, panel, simd.zero());
            }
            tile.adjust(simd, problem, panel, scores, self.mask);
        }

        // An odd last key is paired with a hidden one.
        let (even, paired) = (count.next_multiple_of(2), S::BF16_DOT && problem.compute == DType::Bf16);
        scores[count..even].fill([f32::NEG_INFINITY; STRIP]);
        dots[count..even].fill([0.0; STRIP]);
        for (pair, (scores, dots)) in
            scores[..even].as_chunks_mut::<2>().0.iter_mut().zip(dots.as_chunks_mut::<2>().0).enumerate()
        {
            for panel in 0..tile.panels() {
                let mut both = [simd.zero(); 2];
                for ((d, scores), dots) in both.iter_mut().zip(&mut *scores).zip(&mut *dots) {
                    let p = scoring.probability(
                        simd,
                        lanes(simd, scores, panel),
                        lanes(simd, &self.minus_lse, panel),
                    );
                    *d = p * (lanes(simd, dots, panel) + lanes(simd, &shifts, panel));
                    // A panel of bf16 covers only floats that have been read already.
                    for (row, value) in [(scores, *d), (dots, p)] {
                        match paired {
                            true => SpanMut::from(&mut row[..]).cast::<bf16>().store(
                                simd,
                                panel % STRIP_PANELS * PANEL,
                                value,
                            ),
                            false => set_lanes(simd, row, panel, value),
                        }
                    }
                }
                if paired {
                    set_lanes(simd, &mut self.paired[pair], panel, S::Vector::zip_bf16(both[0], both[1]));
                }
            }
        }
    }

    fn add_to_keys(&mut self, tile: &Tile, skip: usize) {
        let (depth, count) = (self.kernels.depth(), tile.keys.len());
        for Side { size, by_feature, products, sums, .. } in &mut self.sides {
            for (strip, sums) in sums.chunks_exact_mut(WIDE_KEYS).enumerate() {
                let right = feature_panels(
                    by_feature,
                    *size,
                    strip,
                    STRIP / depth,
                    0..tile.columns.len().div_ceil(depth),
                );
                let left = (|row: usize| products[row].as_ptr().cast(), 4);
                // SAFETY: `load_strip` packed these panels, and `weigh` wrote a whole panel of each row for them.
                unsafe {
                    self.kernels.multiply(
                        left,
                        &right,
                        &mut sums[skip..skip + count],
                        Start::Resume,
                        |_, _| (),
                    )
                };
            }
        }
    }

    /// # Safety
    /// The tile's columns must be this thread's.
    unsafe fn add_to_queries(&mut self, tile: &Tile, skip: usize, strip: usize) {
        let (depth, keys) = (self.kernels.depth(), &self.sides[0]);
        let steps = skip / depth..(skip + tile.keys.len()).div_ceil(depth);
        let right = feature_panels(self.key_panels, keys.size, strip, WIDE_KEYS / depth, steps);
        let rows = if depth == 1 { &*keys.products } else { &*self.paired }.as_ptr().cast::<f32>();
        let left = (|column: usize| rows.wrapping_add(column).cast(), size_of::<Sums>() as isize);
        // SAFETY: `load_block` packed these panels, `weigh` wrote a row for each step, and the caller
        // vouches for the columns.
        unsafe {
            self.kernels.multiply(
                left,
                &right,
                self.query_sums(strip, &tile.columns),
                Start::Resume,
                |_, _| (),
            )
        };
    }
}

/// Some steps of one strip of `size` features, among panels that are `lines` apart.
fn feature_panels(
    panels: &[u8],
    size: usize,
    strip: usize,
    lines: usize,
    steps: Range<usize>,
) -> Panels<'static> {
    let start = panels[(strip * STRIP_PANELS * lines + steps.start) * LINE..].as_ptr();
    Panels::consecutive(start, STRIP.min(size - strip * STRIP).div_ceil(PANEL), lines, steps.len())
}

/// Writes one strip of features of some rows of a gradient.
///
/// # Safety
/// No other thread may touch these rows.
unsafe fn store(
    problem: &Problem,
    out: &ViewMut,
    rows: impl Iterator<Item = usize>,
    strip: usize,
    sums: &[Sums],
    factor: f32,
) {
    let features = strip * STRIP..out.width().min((strip + 1) * STRIP);
    with_float!(out.dtype(), T => dispatch!(problem.token, |simd| for (row, sums) in rows.zip(sums) {
        // SAFETY: the caller's promise.
        let to = unsafe { out.claim_row::<T>(row) }.slice(features.clone());
        for at in (0..to.len()).step_by(LANES) {
            to.store(simd, at, Span::from(&sums[..]).load(simd, at) * simd.splat(factor));
        }
    }))
}
