//! T5's relative bias and ALiBi, computed as the scores need them.

use std::ops::Range;

use opwright_core::{DType, View, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector};

use crate::host::spec::Options;

/// What is added to one query row's scores for the distance to each key.
#[derive(Clone, Copy)]
pub(super) struct PositionBias<'a> {
    /// The key that the query lines up with.
    query: i64,
    table: Option<Table<'a>>,
    slope: Option<f32>,
}

/// A head's entry for each distance from `-reach` to `reach`.
#[derive(Clone, Copy)]
struct Table<'a> {
    dtype: DType,
    bytes: Span<'a, u8>,
    reach: i64,
}

impl<'a> PositionBias<'a> {
    pub(super) fn new(options: &Options<View<'a>>, head: usize, query: i128) -> Self {
        let table = |table: &View<'a>| Table {
            dtype: table.dtype(),
            bytes: with_float!(table.dtype(), T => table.row::<T>(head).cast()),
            reach: (table.width() / 2) as i64,
        };
        let slope = |slopes: &View| with_float!(slopes.dtype(), T => slopes.get::<T>(0, head).widen());
        Self {
            query: query.clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            table: options.relative_bias.as_ref().map(table),
            slope: options.alibi_slopes.as_ref().map(slope),
        }
    }

    #[inline(always)]
    fn distance(&self, key: usize) -> i64 {
        (key as i64).saturating_sub(self.query)
    }

    /// As [`MaskRow::write`](super::mask::MaskRow::write).
    #[inline(always)]
    pub(super) fn write<S: Simd>(&self, simd: S, keys: Range<usize>, to: SpanMut<f32>) {
        let first = self.distance(keys.start);
        if let Some(table) = &self.table {
            table.write(simd, first, keys.len(), to);
        }
        let Some(slope) = self.slope else { return };
        for at in (0..keys.len()).step_by(LANES) {
            let distances = simd.splat(first.saturating_add(at as i64) as f32) + simd.lane_numbers();
            let entries = if self.table.is_some() { to.load(simd, at) } else { simd.zero() };
            to.store(simd, at, entries - simd.splat(slope) * distances.max(simd.zero() - distances));
        }
    }

    /// For one key.
    #[inline]
    pub(super) fn get(&self, key: usize) -> f32 {
        let distance = self.distance(key);
        let entry = self.table.as_ref().map_or(0.0, |table| table.get(distance));
        entry - self.slope.map_or(0.0, |slope| slope * (distance as f32).abs())
    }
}

impl Table<'_> {
    /// The entries for `count` distances from `first` on. Each of the three parts may run on into the next.
    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, first: i64, count: usize, to: SpanMut<f32>) {
        let place = |distance: i64| distance.saturating_sub(first).clamp(0, count as i64) as usize;
        let within = place(-self.reach)..place(self.reach);
        let [before, after] = [self.get(-self.reach), self.get(self.reach)];
        for at in (0..within.start).step_by(LANES) {
            to.store(simd, at, simd.splat(before));
        }
        with_float!(self.dtype, T => for at in within.clone().step_by(LANES) {
            to.store(simd, at, self.bytes.cast::<T>().load(simd, (first + at as i64 + self.reach) as usize));
        });
        for at in (within.end..count).step_by(LANES) {
            to.store(simd, at, simd.splat(after));
        }
    }

    #[inline(always)]
    fn get(&self, distance: i64) -> f32 {
        let at = (distance.clamp(-self.reach, self.reach) + self.reach) as usize;
        with_float!(self.dtype, T => self.bytes.cast::<T>().get(at).widen())
    }
}
