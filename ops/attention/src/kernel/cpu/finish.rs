//! The one place where partial softmaxes are merged, whether there is one of them or many.

use std::ops::Range;

use opwright_core::{Arena, ViewMut, with_float};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch, math};

use super::decode::Decode;
use super::problem::{KvHead, Problem};
use crate::tiling::forward::ForwardTiling;

/// One query row's softmax over some keys, not yet divided.
#[derive(Clone, Copy)]
pub(super) struct Partial<'a> {
    /// The greatest score, which weighs 1. It is -inf if no key was visible.
    pub(super) greatest: f32,
    /// The sum of the weights.
    pub(super) total: f32,
    /// The weighted sum of the values.
    pub(super) sums: &'a [f32],
}

impl<'a> Partial<'a> {
    /// The floats that one takes when it is saved.
    pub(super) fn width(problem: &Problem) -> usize {
        problem.extents.value_size + 2
    }

    pub(super) fn save(self, to: SpanMut<f32>) {
        to.slice(0..2).copy_from(Span::from(&[self.greatest, self.total][..]));
        to.slice(2..to.len()).copy_from(Span::from(self.sums));
    }

    pub(super) fn load(from: &'a [f32]) -> Self {
        Self { greatest: from[0], total: from[1], sums: &from[2..] }
    }
}

/// The outputs of a call.
pub(super) struct Results<'a> {
    out: &'a ViewMut<'a>,
    lse: Option<&'a ViewMut<'a>>,
}

impl<'a> Results<'a> {
    /// Writes the `spare` rows, which belong to no sequence.
    pub(super) fn new(outputs: &'a mut [ViewMut], spare: Range<usize>) -> Self {
        for row in spare {
            with_float!(outputs[0].dtype(), T => outputs[0].row::<T>(row).clear());
            if let Some(lse) = outputs.get_mut(1) {
                let width = lse.width();
                lse.row(row / width).set(row % width, f32::NEG_INFINITY);
            }
        }
        Self { out: &outputs[0], lse: outputs.get(1) }
    }
}

pub(super) struct Finisher<'a> {
    writer: Writer<'a>,
    repair: Decode<'a>,
}

impl<'a> Finisher<'a> {
    pub(super) fn new<'s: 'a>(
        problem: &'a Problem,
        results: &'a Results,
        tiling: &ForwardTiling,
        slot: &mut Arena<'s>,
    ) -> Self {
        Self {
            writer: Writer { problem, results, merged: slot.take(tiling.merged) },
            repair: Decode::new(problem, tiling.repair, slot),
        }
    }

    /// Writes the outputs of one query row.
    ///
    /// # Safety
    /// No other thread may finish the same query row of the same KV head.
    pub(super) unsafe fn finish<'p>(
        &mut self,
        kv: KvHead,
        query_row: usize,
        partials: impl Iterator<Item = Partial<'p>> + Clone,
    ) {
        let problem = self.writer.problem;
        // SAFETY: the caller's promise.
        if unsafe { self.writer.write(kv, query_row, partials) } || !problem.hides_keys {
            return;
        }
        // A zero weight does not cancel a NaN or an infinity among the hidden values of a tile.
        // That is rare, so the row is simply computed again from its visible keys alone.
        let (mut keys, mask) = (kv.sequence.geometry.visible(query_row), problem.mask(kv, query_row));
        let hidden = |key: &usize| mask.is_some_and(|mask| mask.get(*key) == f32::NEG_INFINITY);
        let runs = std::iter::from_fn(|| {
            let (start, end) = (keys.find(|key| !hidden(key))?, keys.end);
            Some(start..keys.find(hidden).unwrap_or(end))
        });
        self.repair.attend(
            kv.sequence,
            kv.head..kv.head + 1,
            query_row..query_row + 1,
            runs,
            &mut |_, _, partial| {
                // SAFETY: the caller's promise.
                unsafe { self.writer.write(kv, query_row, [partial].into_iter()) };
            },
        );
    }
}

struct Writer<'a> {
    problem: &'a Problem<'a>,
    results: &'a Results<'a>,
    merged: &'a mut [f32],
}

impl Writer<'_> {
    /// Returns whether the row is finite. Its safety is that of [`Finisher::finish`].
    unsafe fn write<'p>(
        &mut self,
        kv: KvHead,
        query_row: usize,
        partials: impl Iterator<Item = Partial<'p>> + Clone,
    ) -> bool {
        let (problem, merged) = (self.problem, SpanMut::from(&mut *self.merged));
        let (row, sink) = (kv.row(query_row), problem.sink(kv.query_head(query_row)));
        let greatest = partials.clone().map(|partial| partial.greatest).fold(sink, f32::max);
        let origin = if greatest == f32::NEG_INFINITY { 0.0 } else { greatest };
        let weight = |score: f32| {
            if score == origin {
                1.0
            } else if score == f32::NEG_INFINITY {
                0.0
            } else {
                exp(score - origin)
            }
        };

        let mut total = weight(sink);
        merged.clear();
        for partial in partials {
            let weight = weight(partial.greatest);
            total += weight * partial.total;
            add_scaled(problem, merged, partial.sums, weight);
        }
        match self.results.lse {
            Some(both) if problem.spec.ragged().is_some() => {
                // SAFETY: this row stands for this query row alone.
                unsafe { both.claim_row(row) }.copy_from(Span::from(&[greatest, total][..]));
            }
            Some(lse) => {
                // SAFETY: this element stands for this query row alone.
                unsafe { lse.claim_row(row / lse.width()) }.set(row % lse.width(), origin + total.ln())
            }
            None => {}
        }
        // SAFETY: this row stands for this query row alone.
        unsafe {
            store_divided(
                problem,
                self.results.out,
                row,
                *merged,
                if total == 0.0 { 1.0 } else { total * problem.kept },
            )
        }
    }
}

/// Inlined, it would be computed ahead of the tests that nearly always avoid it.
#[inline(never)]
fn exp(x: f32) -> f32 {
    x.exp()
}

fn add_scaled(problem: &Problem, to: SpanMut<f32>, from: &[f32], weight: f32) {
    dispatch!(problem.token, |simd| for at in (0..to.len()).step_by(LANES) {
        to.store(simd, at, Span::from(from).load(simd, at).mul_add(simd.splat(weight), to.load(simd, at)));
    })
}

/// Divides, gates and rounds a row. Returns whether every quotient is finite.
///
/// # Safety
/// No other thread may touch this row.
unsafe fn store_divided(problem: &Problem, out: &ViewMut, row: usize, sums: Span<f32>, total: f32) -> bool {
    with_float!(out.dtype(), T => {
        // SAFETY: the caller's promise.
        let out = unsafe { out.claim_row::<T>(row) };
        let gate = problem.spec.gate.as_ref();
        dispatch!(problem.token, |simd| {
            // Zero times anything finite is zero, and times anything else is NaN.
            let mut probe = simd.zero();
            for at in (0..out.len()).step_by(LANES) {
                let mut value = sums.load(simd, at) / simd.splat(total);
                probe = value.mul_add(simd.zero(), probe);
                if let Some(gate) = gate {
                    let gate = with_float!(gate.dtype(), G => gate.row::<G>(row).load(simd, at));
                    value = value * math::sigmoid(simd, gate);
                }
                out.store(simd, at, value);
            }
            probe.reduce_sum() == 0.0
        })
    })
}
