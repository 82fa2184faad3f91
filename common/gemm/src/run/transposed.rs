//! Running `left^T * right`. Both operands are copied into panels, with a column in each lane. A lane
//! of the left one is then a row for the microkernels, a line apart from step to step.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, View, ViewMut, bf16, with_float};
use opwright_simd::{Float, Simd, Span, SpanMut, Vector, dispatch};

use super::sweep::chunks;
use crate::format::{LINE, PANEL};
use crate::micro::{Kernels, Panels, STRIP, STRIP_PANELS, Start, input_dtype};
use crate::tiling::transposed::{SLAB, Transposed};

/// Lines from one panel to the next: an odd number, to spread them over the cache's sets.
const LINES: usize = SLAB + 1;

impl Transposed {
    /// Writes `[groups, N, K]` to `out`, and the sum of each group's rows of `left` to `totals`.
    /// Group `g` has the rows `rows_of(g)`.
    ///
    /// Panics unless the operands are those that were tiled, with dense rows and one dtype.
    pub fn run(
        &self,
        context: &Context,
        [left, right]: [&View; 2],
        rows_of: &(dyn Fn(usize) -> Range<usize> + Sync),
        (out, totals): (&mut ViewMut, Option<&mut ViewMut>),
        workspace: &mut Arena,
    ) {
        let (token, [down, across], side) = (context.token(), self.blocks, self.side);
        let (compute, totals) = (input_dtype(token.isa(), left.dtype()), totals.as_deref());
        let kernels = Kernels::new(token, compute);
        context.for_each_with(self.split, &mut workspace.take_slots(self.slots), |task, mut slot| {
            let (group, row, column) = (task.start / across / down, task.start / across % down, task.start % across);
            let channels = row * side..left.width().min((row + 1) * side);
            let columns = column * side..right.width().min((column + 1) * side);
            let ([lanes, panels], sums) = (self.slabs.map(|slab| slot.take(slab)), slot.take(self.sums));
            let (own_totals, totals) = (SpanMut::from(slot.take(self.totals)), totals.filter(|_| column == 0));
            own_totals.clear();
            if rows_of(group).is_empty() {
                if self.accumulates {
                    return;
                }
                sums.fill([0.0; STRIP]);
            }

            for (index, rows) in chunks(rows_of(group), SLAB * kernels.depth()).enumerate() {
                with_float!(left.dtype(), T => dispatch!(token, |simd| {
                    copy_slab::<_, T>(simd, compute, left, rows.clone(), channels.clone(), lanes);
                    copy_slab::<_, T>(simd, compute, right, rows.clone(), columns.clone(), panels);
                    for row in rows.clone().filter(|_| totals.is_some()).map(|row| left.row::<T>(row).slice(channels.clone())) {
                        for at in (0..row.len()).step_by(PANEL) {
                            own_totals.store(simd, at, own_totals.load(simd, at) + row.load(simd, at));
                        }
                    }
                }));
                let lane = |lane: usize| lanes[lane / PANEL * LINES].as_ptr().wrapping_add(lane % PANEL).cast();
                let (steps, start) = (rows.len().div_ceil(kernels.depth()), if index == 0 { Start::Zero } else { Start::Resume });
                for (strip, columns) in chunks(columns.clone(), STRIP).enumerate() {
                    let first = panels[strip * STRIP_PANELS * LINES..].as_ptr().cast();
                    let right = Panels::consecutive(first, columns.len().div_ceil(PANEL), LINES, steps);
                    let sums = &mut sums[strip * side..][..channels.len()];
                    // SAFETY: `copy_slab` wrote a whole line of each of these panels for each step.
                    unsafe { kernels.multiply((lane, LINE as isize), &right, sums, start, |_, _| ()) };
                }
            }

            with_float!(out.dtype(), T => dispatch!(token, |simd| for (index, channel) in channels.clone().enumerate() {
                // SAFETY: only this task's block of the row is written.
                let row = unsafe { out.claim_row::<T>(group * left.width() + channel) };
                for (strip, columns) in chunks(columns.clone(), STRIP).enumerate() {
                    let (to, sums) = (row.slice(columns), Span::from(&sums[strip * side + index][..]));
                    for at in (0..to.len()).step_by(PANEL) {
                        let sum = sums.load(simd, at);
                        to.store(simd, at, if self.accumulates { sum + to.load(simd, at) } else { sum });
                    }
                }
            }));
            if let Some(totals) = totals {
                // SAFETY: of the tasks with these channels of this group, this is the first alone.
                let to = unsafe { totals.claim_row::<f32>(group) };
                to.slice(channels.clone()).copy_from(*own_totals.slice(0..channels.len()));
            }
        });
    }
}

/// Copies part of a matrix into panels of the type `compute`, padded with zeros.
#[inline(always)]
fn copy_slab<S: Simd, T: Float + Element>(
    simd: S,
    compute: DType,
    from: &View,
    rows: Range<usize>,
    columns: Range<usize>,
    to: &mut [[f32; PANEL]],
) {
    let paired = S::BF16_DOT && compute == DType::Bf16;
    for (step, rows) in chunks(rows, if paired { 2 } else { 1 }).enumerate() {
        let [even, odd] = [rows.start, rows.end - 1].map(|row| from.row::<T>(row).slice(columns.clone()));
        let odd = if rows.len() == 2 { odd } else { odd.slice(0..0) };
        for (panel, at) in (0..even.len()).step_by(PANEL).enumerate() {
            let line = if paired {
                even.cast::<bf16>().load_paired_with(simd, odd.cast(), at)
            } else {
                even.load(simd, at)
            };
            to[panel * LINES + step] = line.to_array();
        }
    }
}
