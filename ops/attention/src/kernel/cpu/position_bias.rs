//! T5's relative bias and ALiBi, computed as the scores need them.

use opwright_core::{DType, View, with_float};
use opwright_simd::{Float, LANES, Simd, Span, Vector};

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

    /// For the keys from `key` on.
    #[inline(always)]
    pub(super) fn load<S: Simd>(&self, simd: S, key: usize) -> S::Vector {
        let first = self.distance(key);
        let mut bias = match &self.table {
            Some(table) => table.load(simd, first),
            None => simd.zero(),
        };
        if let Some(slope) = self.slope {
            let distances = simd.splat(first as f32) + simd.lane_numbers();
            bias = bias - simd.splat(slope) * distances.max(simd.zero() - distances);
        }
        bias
    }

    /// One lane of [`PositionBias::load`].
    #[inline]
    pub(super) fn get(&self, key: usize) -> f32 {
        let distance = self.distance(key);
        let entry = self.table.as_ref().map_or(0.0, |table| table.get(distance));
        entry - self.slope.map_or(0.0, |slope| slope * (distance as f32).abs())
    }
}

impl Table<'_> {
    /// The entries for the distances from `first` on.
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, first: i64) -> S::Vector {
        let last = first.saturating_add(LANES as i64 - 1);
        if last <= -self.reach || first >= self.reach {
            return simd.splat(self.get(first));
        }
        if first < -self.reach {
            return simd.vector(self.get_each(first));
        }
        let at = (first + self.reach) as usize;
        let entries = with_float!(self.dtype, T => self.bytes.cast::<T>().load(simd, at));
        if last <= self.reach {
            return entries;
        }
        let is_within = simd.lane_numbers().less(simd.splat((self.reach - first) as f32));
        Vector::select(is_within, entries, simd.splat(self.get(last)))
    }

    #[inline(never)]
    fn get_each(&self, first: i64) -> [f32; LANES] {
        std::array::from_fn(|lane| self.get(first + lane as i64))
    }

    #[inline(always)]
    fn get(&self, distance: i64) -> f32 {
        let at = (distance.clamp(-self.reach, self.reach) + self.reach) as usize;
        with_float!(self.dtype, T => self.bytes.cast::<T>().get(at).widen())
    }
}
