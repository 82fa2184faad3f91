//! The one place where softmaxes are merged, joined by their sinks, divided and stored.

use std::ops::Range;

use opwright_core::{Arena, ViewMut, with_float};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch, math};

use super::decode::Decode;
use super::problem::{KvHead, Problem};
use crate::tiling::forward::ForwardTiling;
use crate::tiling::scratch::TILE_WIDTH;

/// The softmaxes of up to [`LANES`] query rows over some keys, not yet divided.
pub(super) struct Partials<'a> {
    pub(super) query_rows: Range<usize>,
    /// For each, the greatest score, which weighs 1. It is -inf if no key was visible.
    pub(super) greatest: [f32; LANES],
    /// For each, the sum of the weights.
    pub(super) totals: [f32; LANES],
    /// The weighted sums of the values, in whole vectors.
    pub(super) sums: &'a [f32],
    /// The sums from a query row to the next, and from [`TILE_WIDTH`] features to the next as many.
    pub(super) row_stride: usize,
    pub(super) tile_stride: usize,
}

/// What a saved softmax has before its sums: its greatest score and its total.
const HEADER: usize = 2;

impl Partials<'_> {
    /// The floats that one query row takes when it is saved.
    pub(super) fn width(problem: &Problem) -> usize {
        HEADER + problem.extents.value_size
    }

    /// Saves the query row with this index among them.
    pub(super) fn save(&self, index: usize, to: SpanMut<f32>) {
        to.slice(0..HEADER).copy_from(Span::from(&[self.greatest[index], self.totals[index]][..]));
        let sums = to.slice(HEADER..to.len());
        for features in super::blocks(0..sums.len(), TILE_WIDTH) {
            let from = &self.sums[self.place(index, features.start)..][..features.len()];
            sums.slice(features).copy_from(Span::from(from));
        }
    }

    #[inline(always)]
    fn place(&self, index: usize, feature: usize) -> usize {
        index * self.row_stride + feature / TILE_WIDTH * self.tile_stride + feature % TILE_WIDTH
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

/// Merges one query row's `saved` softmaxes. `sums` has room for whole vectors of the values' features.
pub(super) fn merge<'a>(
    problem: &Problem,
    query_row: usize,
    saved: &[f32],
    sums: &'a mut [f32],
) -> Partials<'a> {
    let saved = saved.chunks_exact(Partials::width(problem));
    let greatest = saved.clone().map(|one| one[0]).fold(f32::NEG_INFINITY, f32::max);
    let mut total = 0.0;
    sums.fill(0.0);
    let merged = SpanMut::from(&mut *sums);
    for one in saved {
        let (&[own_greatest, own_total], own_sums) =
            one.split_first_chunk().expect("it has been saved whole");
        let weight = weight(own_greatest, greatest);
        total += weight * own_total;
        dispatch!(problem.token, |simd| for at in (0..own_sums.len()).step_by(LANES) {
            let own = Span::from(own_sums).load(simd, at);
            merged.store(simd, at, own.mul_add(simd.splat(weight), merged.load(simd, at)));
        })
    }
    Partials {
        query_rows: query_row..query_row + 1,
        greatest: [greatest; LANES],
        totals: [total; LANES],
        sums,
        row_stride: 0,
        tile_stride: TILE_WIDTH,
    }
}

/// The weight of a score, relative to the greatest.
#[inline]
fn weight(score: f32, greatest: f32) -> f32 {
    /// Inlined, it would be computed ahead of the tests that nearly always avoid it.
    #[inline(never)]
    fn exp(x: f32) -> f32 {
        x.exp()
    }
    if score == f32::NEG_INFINITY {
        0.0
    } else if score == greatest {
        1.0
    } else {
        exp(score - greatest)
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
        Self { writer: Writer { problem, results }, repair: Decode::new(problem, tiling.repair, slot) }
    }

    /// Writes the outputs of some query rows, given their softmaxes over all their keys.
    ///
    /// # Safety
    /// No other thread may finish the same query rows of the same KV head.
    pub(super) unsafe fn finish(&mut self, kv: KvHead, partials: &Partials) {
        // SAFETY: the caller's promise.
        let spoilt = unsafe { self.writer.write(kv, partials) };
        if spoilt == 0 || !self.writer.problem.hides_keys {
            return;
        }
        for (_, query_row) in
            partials.query_rows.clone().enumerate().filter(|(index, _)| spoilt >> index & 1 == 1)
        {
            // SAFETY: the caller's promise.
            unsafe { self.recompute(kv, query_row) };
        }
    }

    /// A zero weight does not cancel a NaN or an infinity among the hidden values of a tile. That is rare, so the row
    /// is simply computed again from its visible keys alone. Its safety is that of [`Finisher::finish`].
    #[cold]
    unsafe fn recompute(&mut self, kv: KvHead, query_row: usize) {
        let mut keys = kv.sequence.geometry.visible(query_row);
        let mask = self.writer.problem.mask(kv, query_row);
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
            &mut |_, partials| {
                // SAFETY: the caller's promise.
                unsafe { self.writer.write(kv, partials) };
            },
        );
    }
}

/// The safety of its methods is that of [`Finisher::finish`].
struct Writer<'a> {
    problem: &'a Problem<'a>,
    results: &'a Results<'a>,
}

impl Writer<'_> {
    /// Returns a bit for each query row, which is set unless its result is finite before the gate.
    unsafe fn write(&self, kv: KvHead, partials: &Partials) -> u32 {
        let problem = self.problem;
        let mut factors = [1.0; LANES];
        let mut totals = partials.totals;
        if problem.spec.options.sinks.is_some() || self.results.lse.is_some() {
            for (index, query_row) in partials.query_rows.clone().enumerate() {
                let sink = problem.sink(kv.query_head(query_row));
                let greatest = partials.greatest[index].max(sink);
                factors[index] = weight(partials.greatest[index], greatest);
                totals[index] = weight(sink, greatest) + factors[index] * totals[index];
                // SAFETY: the caller's promise.
                unsafe { self.write_lse(kv.row(query_row), greatest, totals[index]) };
            }
        }

        let out = self.results.out;
        let rows = kv.rows(&out.view(), &partials.query_rows);
        let mut gates =
            problem.spec.gate.as_ref().map(|gate| (gate.dtype(), kv.rows(gate, &partials.query_rows)));
        let mut spoilt = 0;
        with_float!(out.dtype(), T => dispatch!(problem.token, |simd| for (index, row) in rows.enumerate() {
            // SAFETY: the output is writable, and this row stands for this query row alone.
            let row = unsafe { SpanMut::from_raw(row.as_ptr().cast_mut(), row.len()) }.cast::<T>();
            let gate = gates.as_mut().and_then(|(dtype, rows)| Some((*dtype, rows.next()?)));
            let factor = simd.splat(factors[index]);
            let divisor = simd.splat(if totals[index] == 0.0 { 1.0 } else { totals[index] * problem.kept });
            // Zero times anything finite is zero, and times anything else is NaN. Lanes past the row are not stored.
            let mut probe = simd.zero();
            for at in (0..row.len()).step_by(LANES) {
                let sums = partials.sums[partials.place(index, at)..].first_chunk().expect("sums are whole vectors");
                let mut value = simd.vector(*sums) * factor / divisor;
                probe = value.mul_add(simd.zero(), probe);
                if let Some((dtype, gate)) = gate {
                    value = value * math::sigmoid(simd, with_float!(dtype, G => gate.cast::<G>().load(simd, at)));
                }
                row.store(simd, at, value);
            }
            spoilt |= u32::from(is_nonzero(simd, probe)) << index;
        }));
        spoilt
    }

    unsafe fn write_lse(&self, row: usize, greatest: f32, total: f32) {
        match self.results.lse {
            // Unlike the log-sum-exp, the statistics have a row for each query.
            Some(both) if both.rank() == self.results.out.rank() => {
                // SAFETY: this row stands for this query row alone.
                unsafe { both.claim_row(row) }.copy_from(Span::from(&[greatest, total][..]));
            }
            Some(lse) => {
                let origin = if greatest == f32::NEG_INFINITY { 0.0 } else { greatest };
                // SAFETY: this element stands for this query row alone.
                unsafe { lse.claim_row(row / lse.width()) }.set(row % lse.width(), origin + total.ln())
            }
            None => {}
        }
    }
}

/// Whether any lane is, NaN included.
#[inline(always)]
fn is_nonzero<S: Simd>(simd: S, vector: S::Vector) -> bool {
    S::Vector::bits(vector.equal(simd.zero())) != u16::MAX
}
