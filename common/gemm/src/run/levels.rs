//! Recovering the grid of a weight that has been quantised before, from the distinct values of one group.
//!
//! Each value confines the scale to a few intervals, one for each number of steps that it may lie from an
//! *anchor*: zero, or else the value nearest to zero. A depth-first search intersects them, and tries the scales
//! that are left with the very arithmetic that packs and unpacks.

use opwright_core::{DType, bf16, f16};

use crate::quantisation::Quantisation;

/// The codes of the widest coding.
const MOST_LEVELS: usize = 256;
/// The work after which one search gives up, counted in intervals and scales. Real weights take a few hundred.
const BUDGET: usize = 4096;
/// The most `f32` scales that are tried in one interval.
const MOST_F32_SCALES: usize = 64;
/// The most steps between zero and a value, if zero is the anchor.
const MOST_STEPS_FROM_ZERO: f64 = 512.0;
/// Where offsets are tried within their interval, in eighths of it from its middle.
const OFFSET_TRIALS: [f64; 9] = [0.0, -1.0, 1.0, -2.0, 2.0, -3.0, 3.0, -4.0, 4.0];

/// The values `scale * (code - offset)`.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) scale: f32,
    pub(super) offset: f32,
}

impl Grid {
    /// What `value` is once it has been packed and unpacked.
    fn round_trip(self, value: f32, quantisation: Quantisation) -> f32 {
        let [lowest, highest] = quantisation.code_range();
        let code = round((value / self.scale + self.offset).clamp(lowest, highest).into()) as f32;
        self.scale * (code - self.offset)
    }
}

/// The distinct values of a group, in order. With three buckets to a step, no two values of a grid share one,
/// even after they have been rounded to 16 bits.
pub(super) struct Levels<const BUCKETS: usize> {
    low: f64,
    buckets_per_unit: f64,
    /// NaN where there is no value.
    buckets: [f32; BUCKETS],
    count: usize,
}

impl<const BUCKETS: usize> Levels<BUCKETS> {
    /// For finite values from `low` to `high`.
    pub(super) fn new(low: f32, high: f32) -> Self {
        let buckets_per_unit = (BUCKETS - 1) as f64 / (f64::from(high) - f64::from(low));
        Self { low: low.into(), buckets_per_unit, buckets: [f32::NAN; BUCKETS], count: 0 }
    }

    /// Returns whether the values so far can lie on a grid. Ordinary weights fail after a few.
    #[inline]
    pub(super) fn insert(&mut self, value: f32) -> bool {
        let bucket = ((f64::from(value) - self.low) * self.buckets_per_unit) as u32 as usize;
        let bucket = &mut self.buckets[bucket.min(BUCKETS - 1)];
        if *bucket == value {
            return true;
        }
        self.count += 1;
        std::mem::replace(bucket, value).is_nan() && self.count <= BUCKETS / 3
    }

    /// A grid that has every value, or else one that has them once it is rounded to a 16-bit type as they were.
    /// If their grid needs more bits than the coding keeps, the nearest to it. Otherwise `fallback`.
    #[inline(never)]
    pub(super) fn fit(&self, quantisation: Quantisation, source: DType, fallback: Grid) -> Grid {
        let mut values = [0.0; MOST_LEVELS];
        let distinct = self.buckets.iter().filter(|value| !value.is_nan());
        values.iter_mut().zip(distinct).for_each(|(to, value)| *to = *value);
        let values = &mut values[..self.count];
        let extremes = [values[0], values[values.len() - 1]];
        values.sort_unstable_by(|a, b| a.abs().total_cmp(&b.abs()));

        let mut search = Search {
            quantisation,
            values,
            extremes,
            precision: DType::F32,
            anchor: 0.0,
            budget: 0,
            best: fallback,
            best_error: f64::INFINITY,
        };
        search.consider(fallback);
        // One value alone says nothing of the step, and so gains nothing by the anchor zero.
        let anchors = match quantisation.is_symmetric() {
            true => [Some(0.0), None],
            false => [(values.len() > 1).then_some(0.0), (values[0] != 0.0).then_some(values[0])],
        };
        // A weight of `f32` may have been widened from either type.
        let holds = |&dtype: &DType| values.iter().all(|&value| rounded(value, dtype) == value);
        let narrow = if source == DType::F32 {
            [DType::Bf16, DType::F16].into_iter().find(holds)
        } else {
            Some(source)
        };
        for precision in [DType::F32].into_iter().chain(narrow) {
            if let Some(grid) = anchors.iter().flatten().find_map(|&anchor| search.run(precision, anchor)) {
                return grid;
            }
        }
        search.best
    }
}

struct Search<'a> {
    quantisation: Quantisation,
    /// By magnitude, so that the most precise come first.
    values: &'a [f32],
    /// The least value and the greatest.
    extremes: [f32; 2],
    /// The type to which the grid's values are taken to have been rounded.
    precision: DType,
    anchor: f32,
    budget: usize,
    /// The grid with the least squared error so far.
    best: Grid,
    best_error: f64,
}

impl Search<'_> {
    fn run(&mut self, precision: DType, anchor: f32) -> Option<Grid> {
        (self.precision, self.anchor, self.budget) = (precision, anchor, BUDGET);
        let magnitude = f64::from(self.values[self.values.len() - 1].abs());
        let steps = f64::from((1 << self.quantisation.bits()) - 1);
        let spread = self.bounds(self.extremes[1])[0] - self.bounds(self.extremes[0])[1];
        let least = match () {
            _ if self.quantisation.is_symmetric() => {
                self.bounds(magnitude as f32)[0] / f64::from(-self.quantisation.code_range()[0])
            }
            _ if anchor == 0.0 => (spread / steps).max(magnitude / MOST_STEPS_FROM_ZERO),
            _ if spread > 0.0 => spread / steps,
            _ => magnitude / steps,
        };
        self.narrow(0, least, 2.02 * magnitude)
    }

    /// The least and the greatest number that can have been rounded to `value`.
    fn bounds(&self, value: f32) -> [f64; 2] {
        if value == 0.0 {
            return [0.0; 2];
        }
        let magnitude = value.abs();
        let neighbours = match self.precision {
            DType::F16 => [-1, 1].map(|by| {
                f16::from_bits(f16::from_f32(magnitude).to_bits().wrapping_add_signed(by)).to_f32()
            }),
            DType::Bf16 => {
                [-1, 1].map(|by| f32::from_bits(magnitude.to_bits().wrapping_add_signed(by << 16)))
            }
            _ => [magnitude; 2],
        };
        let [below, above] = neighbours.map(|neighbour| f64::from(neighbour).midpoint(magnitude.into()));
        // Unpacking rounds twice in `f32`.
        let slack = f64::from(f32::EPSILON) * f64::from(magnitude.max(f32::MIN_POSITIVE));
        let (below, above) = (below - slack, above + slack);
        if value > 0.0 { [below, above] } else { [-above, -below] }
    }

    /// Searches the scales from `least` to `greatest`, which suit the values before `index`.
    fn narrow(&mut self, index: usize, least: f64, mut greatest: f64) -> Option<Grid> {
        let Some(&value) = self.values.get(index) else { return self.try_scales(least, greatest) };
        if value == self.anchor {
            return self.narrow(index + 1, least, greatest);
        }
        let (upper, lower) = (self.bounds(value.max(self.anchor)), self.bounds(value.min(self.anchor)));
        let (near, far) = (upper[0] - lower[1], upper[1] - lower[0]);
        for steps in ((near / greatest) as u32).max(1)..=(far / least) as u32 {
            self.budget = self.budget.checked_sub(1)?;
            let (from, to) = (least.max(near / f64::from(steps)), greatest.min(far / f64::from(steps)));
            if from > to {
                continue;
            }
            let found = self.narrow(index + 1, from, to);
            if found.is_some() || from == least {
                return found;
            }
            // The intervals of a coarse value overlap, and no scale need be searched twice.
            greatest = from;
        }
        None
    }

    /// Scales with fewer bits go first. Rounding ties leave such a scale at the very end of its interval.
    fn try_scales(&mut self, least: f64, greatest: f64) -> Option<Grid> {
        let scale = self.stored(least.midpoint(greatest));
        let position = f64::from(self.anchor) / f64::from(scale);
        self.consider(Grid { scale, offset: self.stored(self.anchor_codes(scale, position)[0] - position) });

        let (first, last) = ((least as f32).to_bits(), (greatest as f32).to_bits());
        let (finest, most) =
            if self.quantisation.chooses_f32() { (0, MOST_F32_SCALES) } else { (16, usize::MAX) };
        let coarsest = f32::MANTISSA_DIGITS - 1;
        let scales = (finest..=coarsest).rev().flat_map(|shift| {
            let multiples = first.div_ceil(1 << shift)..(last >> shift) + 1;
            multiples.filter(move |multiple| shift == coarsest || multiple % 2 == 1).map(move |m| m << shift)
        });
        for scale in scales.take(most).map(f32::from_bits) {
            self.budget = self.budget.checked_sub(1)?;
            if let Some(grid) = self.try_offsets(scale) {
                return Some(grid);
            }
        }
        None
    }

    fn try_offsets(&self, scale: f32) -> Option<Grid> {
        let [least, greatest] = self.anchor_position(scale)?;
        let middle = least.midpoint(greatest);
        let trials = &OFFSET_TRIALS[..if least == greatest { 1 } else { OFFSET_TRIALS.len() }];
        for code in self.anchor_codes(scale, middle) {
            if !(least..=greatest).contains(&(code - f64::from(self.stored(code - middle)))) {
                continue;
            }
            for trial in trials {
                let offset = self.stored(code - middle + trial * (greatest - least) / 8.0);
                // A negative scale has a code more on the other side of zero.
                let grids = [Grid { scale, offset }, Grid { scale: -scale, offset: -offset }];
                if let Some(grid) = grids.into_iter().find(|&grid| self.has_every_value(grid)) {
                    return Some(grid);
                }
            }
        }
        None
    }

    /// The least and the greatest `code - offset` of the anchor that every value allows.
    fn anchor_position(&self, scale: f32) -> Option<[f64; 2]> {
        if self.anchor == 0.0 {
            return Some([0.0; 2]);
        }
        let in_steps = |value: f32| self.bounds(value).map(|bound| bound / f64::from(scale));
        let [mut least, mut greatest] = in_steps(self.anchor);
        for [below, above] in self.values[1..].iter().map(|&value| in_steps(value)) {
            // A value that is coarser than a step has more than one code.
            if above - below + greatest - least < 1.0 {
                let steps = round(below.midpoint(above) - least.midpoint(greatest));
                (least, greatest) = (least.max(below - steps), greatest.min(above - steps));
            }
            if least > greatest {
                return None;
            }
        }
        Some([least, greatest])
    }

    /// The codes that the anchor may have. The first leaves the least offset, which is stored most precisely.
    fn anchor_codes(&self, scale: f32, position: f64) -> [f64; 4] {
        if self.quantisation.is_symmetric() {
            return [0.0; 4];
        }
        let steps = |value: f32| round((f64::from(value) - f64::from(self.anchor)) / f64::from(scale));
        let [lowest, highest] = self.quantisation.code_range().map(f64::from);
        let (first, last) = (lowest - steps(self.extremes[0]), highest - steps(self.extremes[1]));
        let nearest = round(position).min(last).max(first);
        // A large offset is stored more coarsely than a step, so only some codes have one.
        let central = round(position + f64::from(self.stored(first.midpoint(last) + 0.5 - position)));
        [nearest, nearest + 1.0, nearest - 1.0, central]
    }

    fn has_every_value(&self, grid: Grid) -> bool {
        self.values
            .iter()
            .all(|&value| rounded(grid.round_trip(value, self.quantisation), self.precision) == value)
    }

    fn consider(&mut self, grid: Grid) {
        let squared = |&value: &f32| f64::from(grid.round_trip(value, self.quantisation) - value).powi(2);
        let error: f64 = self.values.iter().map(squared).sum();
        if error < self.best_error {
            (self.best, self.best_error) = (grid, error);
        }
    }

    /// A scale or an offset as the coding keeps it.
    fn stored(&self, number: f64) -> f32 {
        rounded(number as f32, if self.quantisation.chooses_f32() { DType::F32 } else { DType::Bf16 })
    }
}

fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// To nearest, ties to even, below 2^51. Baseline x86-64 has no instruction for it, and would call a library.
fn round(number: f64) -> f64 {
    const SHIFT: f64 = (3u64 << 51) as f64;
    (number + SHIFT) - SHIFT
}
