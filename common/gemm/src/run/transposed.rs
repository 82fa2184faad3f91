//! Running `left^T * right`. Both operands lie with a row for each k, and are copied a block at a time.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, View, ViewMut, bf16, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch};

use crate::micro::chunks;
use crate::tile::{Kernel, Line, Start};
use crate::tiling::transposed::{NR, Transposed};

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
        let token = context.token();
        let Self { blocks: [down, across], side, .. } = *self;
        let paired = self.format.dtype() == DType::Bf16;
        let totals = totals.as_deref();
        context.for_each_with(self.split, &mut workspace.take_slots(self.slots), |task, mut slot| {
            let (group, row, column) = (task.start / across / down, task.start / across % down, task.start % across);
            let channels = row * side..left.width().min((row + 1) * side);
            let columns = column * side..right.width().min((column + 1) * side);
            let totals = totals.filter(|_| column == 0);
            let mut left_copy = self.left.take(&mut slot);
            let mut right_copy = self.right.take(&mut slot);
            let sums = slot.take(self.sums);
            let own_totals = SpanMut::from(slot.take(self.totals));
            own_totals.clear();
            if rows_of(group).is_empty() {
                if self.accumulates {
                    return;
                }
                sums.fill([0.0; NR]);
            }

            Kernel::with(token, &self.format, |kernel| for (index, rows) in chunks(rows_of(group), self.kc).enumerate() {
                with_float!(left.dtype(), T => dispatch!(token, |simd| {
                    copy_steps::<_, T>(simd, paired, left, [&rows, &channels], #[inline(always)] |step, panel, line| {
                        left_copy.steps.row_mut(step)[panel] = line;
                    });
                    copy_steps::<_, T>(simd, paired, right, [&rows, &columns], #[inline(always)] |step, panel, line| {
                        right_copy.panel_mut(panel)[step] = line;
                    });
                    for row in rows.clone().filter(|_| totals.is_some()) {
                        let row = left.row::<T>(row).slice(channels.clone());
                        for at in (0..row.len()).step_by(LANES) {
                            own_totals.store(simd, at, own_totals.load(simd, at) + row.load(simd, at));
                        }
                    }
                }));
                left_copy.prepare(kernel, channels.len(), rows.len());
                let start = if index == 0 { Start::Zero } else { Start::Resume };
                for (columns, sums) in chunks(0..columns.len(), NR).zip(sums.chunks_exact_mut(side)) {
                    let right = right_copy.right(columns, 0..rows.len());
                    kernel.multiply(left_copy.left(0), right, &mut sums[..channels.len()], start);
                }
            });

            with_float!(out.dtype(), T => dispatch!(token, |simd| for (index, channel) in channels.clone().enumerate() {
                // SAFETY: only this task's block of the row is written.
                let row = unsafe { out.claim_row::<T>(group * left.width() + channel) };
                for (block, columns) in chunks(columns.clone(), NR).enumerate() {
                    let to = row.slice(columns);
                    let sums = Span::from(&sums[block * side + index][..]);
                    for at in (0..to.len()).step_by(LANES) {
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

/// Calls `write` with each step and panel of part of a matrix, and with their line, padded with zeros. A step is a
/// row as `f32`, or two `paired` rows of bf16.
#[inline(always)]
fn copy_steps<S: Simd, T: Float + Element>(
    simd: S,
    paired: bool,
    from: &View,
    [rows, columns]: [&Range<usize>; 2],
    mut write: impl FnMut(usize, usize, Line),
) {
    let paired = T::DTYPE == DType::Bf16 && paired;
    for (step, rows) in chunks(rows.clone(), if paired { 2 } else { 1 }).enumerate() {
        let [even, odd] = [rows.start, rows.end - 1].map(|row| from.row::<T>(row).slice(columns.clone()));
        let odd = if rows.len() == 2 { odd } else { odd.slice(0..0) };
        for (panel, at) in (0..even.len()).step_by(LANES).enumerate() {
            let line = match paired {
                true => even.cast::<bf16>().load_paired_with(simd, odd.cast(), at),
                false => even.load(simd, at),
            };
            write(step, panel, line.to_array());
        }
    }
}
