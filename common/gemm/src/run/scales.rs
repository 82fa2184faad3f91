//! Choosing the scales and offsets of one panel's group. A lane is a channel, so nothing is summed across lanes.
//!
//! Values that lie on a grid keep it. Most such grids are guessed for all lanes at once, and [`Levels`] finds the
//! others. Any other values are rounded to their range for 8 bits, and by a search for 4. FP8 is always
//! rounded to its range.

use opwright_core::{DType, bf16, f16};
use opwright_simd::{Simd, Vector, math};

use super::levels::{Grid, Levels};
use super::panel_writer::Scales;
use super::quantise::{BLOCK, Load};
use crate::format::PANEL;
use crate::quant::Quant;
use crate::quantisation::Quantisation;

/// The values that share a scale, with a row for each k.
#[derive(Clone, Copy)]
pub(super) enum Values<'a> {
    Group(&'a [[f32; PANEL]]),
    /// All of K, which is loaded anew for each pass.
    Channel {
        load: Load<'a>,
        inner: usize,
    },
}

impl Values<'_> {
    /// Stops once `visit` returns false.
    #[inline(always)]
    fn for_each_block(self, mut visit: impl FnMut(&[[f32; PANEL]]) -> bool) {
        match self {
            Self::Group(values) => _ = visit(values),
            Self::Channel { load, inner } => {
                let mut block = [[0.0; PANEL]; BLOCK];
                for first in (0..inner).step_by(BLOCK) {
                    load(first, &mut block);
                    if !visit(&block[..BLOCK.min(inner - first)]) {
                        break;
                    }
                }
            }
        }
    }
}

/// Chooses for one group after another.
pub(super) struct ScaleChooser<S> {
    simd: S,
    quantisation: Quantisation,
    /// The type of the weight.
    source: DType,
    /// The last group that had one value alone. Such a group is the dearest to search, and seldom the only one.
    constant: Option<(f32, Grid)>,
}

impl<S: Simd> ScaleChooser<S> {
    #[inline(always)]
    pub(super) fn new(simd: S, quantisation: Quantisation, source: DType) -> Self {
        Self { simd, quantisation, source, constant: None }
    }

    /// A lane that is not finite gets a scale of NaN.
    #[inline(always)]
    pub(super) fn choose(&mut self, values: Values) -> Scales<S::Vector> {
        let simd = self.simd;
        let range = Range::of(simd, values);
        let suspects =
            if self.quantisation.quant() == Quant::Fp8 { 0 } else { self.may_lie_on_a_grid(&range) };
        let (guess, confirmed) = self.guess(&range, values, suspects);
        if confirmed == u16::MAX {
            return guess;
        }
        let rounding = match values {
            Values::Group(values) if self.quantisation.bits() == 4 => least_squares(simd, &range, values),
            _ => {
                let highest = simd.splat(self.quantisation.code_range()[1]);
                Scales { scale: range.magnitude(simd) / highest + range.probe, offset: simd.zero() }
            }
        };
        if suspects == 0 {
            return rounding;
        }

        let mut chosen = rounding.lanes();
        let guess = guess.lanes();
        for lane in lanes(confirmed) {
            (chosen.scale[lane], chosen.offset[lane]) = (guess.scale[lane], guess.offset[lane]);
        }
        let extremes = [range.low.to_array(), range.high.to_array()];
        let open = match values {
            Values::Group(values) if self.quantisation.is_symmetric() => {
                may_be_multiples(simd, &range, values, suspects & !confirmed)
            }
            _ => suspects & !confirmed,
        };
        match (open, self.quantisation.bits()) {
            (0, _) => {}
            (open, 4) => self.search::<{ 3 * 16 }>(values, &extremes, open, &mut chosen),
            (open, _) => self.search::<{ 3 * 256 }>(values, &extremes, open, &mut chosen),
        }
        Scales { scale: simd.vector(chosen.scale), offset: simd.vector(chosen.offset) }
    }

    /// The lanes that are finite, not all zero, and have at least a step between the values either side of zero.
    #[inline(always)]
    fn may_lie_on_a_grid(&self, range: &Range<S::Vector>) -> u16 {
        let simd = self.simd;
        // A little less than a step, for values that have been rounded.
        let share = simd.splat(0.98 / (1 << self.quantisation.bits()) as f32);
        let is_crowded =
            (range.least_positive - range.greatest_negative).less(range.high * share - range.low * share);
        let has_values = range.least_magnitude(simd).less(simd.splat(f32::INFINITY));
        let is_finite = range.probe.equal(simd.zero());
        S::Vector::bits(is_finite) & S::Vector::bits(has_values) & !S::Vector::bits(is_crowded)
    }

    /// The grid through zero whose step is the least magnitude, and those of `suspects` for which none is better.
    #[inline(always)]
    fn guess(&self, range: &Range<S::Vector>, values: Values, suspects: u16) -> (Scales<S::Vector>, u16) {
        let (simd, quantisation) = (self.simd, self.quantisation);
        let zero = simd.zero();
        let [lowest, highest] = quantisation.code_range();
        let (lowest, highest) = (simd.splat(lowest), simd.splat(highest));
        let step = range.least_magnitude(simd);
        let scale = if quantisation.chooses_f32() { step } else { simd.round::<bf16>(step) };
        let (first, last) = (math::round(simd, range.low / scale), math::round(simd, range.high / scale));
        let offset = zero.min(highest - last).max(lowest - first);
        let mut fitting = suspects & !S::Vector::bits((highest - lowest).less(last - first));
        if quantisation.is_symmetric() {
            fitting &= S::Vector::bits(offset.equal(zero));
        }
        if fitting == 0 {
            return (Scales { scale, offset }, 0);
        }

        let (mut exact, mut close, mut has_zero) = (fitting, fitting, 0);
        values.for_each_block(
            #[inline(always)]
            |block| {
                for &value in block {
                    let value = simd.vector(value);
                    let code = math::round(simd, (value / scale + offset).max(lowest).min(highest));
                    let unpacked = scale * (code - offset);
                    exact &= S::Vector::bits(unpacked.equal(value));
                    close &= self.is_close(unpacked, value);
                    has_zero |= S::Vector::bits(value.equal(zero));
                }
                exact | close != 0
            },
        );
        // With zero among the values and over half the codes between them, there is no other step.
        let is_unique = has_zero & S::Vector::bits(highest.less(last - first));
        (Scales { scale, offset }, exact | close & is_unique)
    }

    /// The lanes that are as close as the type of the weight, or that of the scale, lets them be.
    #[inline(always)]
    fn is_close(&self, unpacked: S::Vector, value: S::Vector) -> u16 {
        let simd = self.simd;
        match self.source {
            _ if !self.quantisation.chooses_f32() => {
                let (error, bound) = (unpacked - value, value * simd.splat(1.0 / 128.0));
                let (error, bound) = (error.max(simd.zero() - error), bound.max(simd.zero() - bound));
                !S::Vector::bits(bound.less(error))
            }
            DType::Bf16 => S::Vector::bits(simd.round::<bf16>(unpacked).equal(value)),
            DType::F16 => S::Vector::bits(simd.round::<f16>(unpacked).equal(value)),
            _ => S::Vector::bits(unpacked.equal(value)),
        }
    }

    /// Replaces the scales of those `open` lanes that lie on a grid.
    #[inline(never)]
    fn search<const BUCKETS: usize>(
        &mut self,
        values: Values,
        [low, high]: &[[f32; PANEL]; 2],
        mut open: u16,
        chosen: &mut Scales<[f32; PANEL]>,
    ) {
        let mut levels = [const { None::<Levels<BUCKETS>> }; PANEL];
        values.for_each_block(|block| {
            for lane in lanes(open) {
                let levels = levels[lane].get_or_insert_with(|| Levels::new(low[lane], high[lane]));
                if !block.iter().all(|row| levels.insert(row[lane])) {
                    open &= !(1 << lane);
                }
            }
            open != 0
        });
        for lane in lanes(open) {
            let Some(levels) = &levels[lane] else { continue };
            let is_constant = low[lane] == high[lane];
            let grid = match self.constant {
                Some((value, grid)) if is_constant && value == low[lane] => grid,
                _ => levels.fit(
                    self.quantisation,
                    self.source,
                    Grid { scale: chosen.scale[lane], offset: chosen.offset[lane] },
                ),
            };
            if is_constant {
                self.constant = Some((low[lane], grid));
            }
            (chosen.scale[lane], chosen.offset[lane]) = (grid.scale, grid.offset);
        }
    }
}

/// The lanes whose bits are set.
#[inline(always)]
fn lanes(mut bits: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (bits != 0).then_some(bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lane
    })
}

impl<V: Vector> Scales<V> {
    #[inline(always)]
    pub(super) fn lanes(self) -> Scales<[f32; PANEL]> {
        Scales { scale: self.scale.to_array(), offset: self.offset.to_array() }
    }
}

/// The extremes of some values. Each is infinite if there is no such value.
struct Range<V> {
    low: V,
    high: V,
    least_positive: V,
    greatest_negative: V,
    /// Zero, or NaN where a value was not finite.
    probe: V,
}

impl<V: Vector> Range<V> {
    #[inline(always)]
    fn of<S: Simd<Vector = V>>(simd: S, values: Values) -> Self {
        let zero = simd.zero();
        let (top, bottom) = (simd.splat(f32::INFINITY), simd.splat(f32::NEG_INFINITY));
        let mut range =
            Self { low: top, high: bottom, least_positive: top, greatest_negative: bottom, probe: zero };
        values.for_each_block(
            #[inline(always)]
            |block| {
                for &value in block {
                    let value = simd.vector(value);
                    (range.low, range.high) = (value.min(range.low), value.max(range.high));
                    range.least_positive = V::select(zero.less(value), value, top).min(range.least_positive);
                    range.greatest_negative =
                        V::select(value.less(zero), value, bottom).max(range.greatest_negative);
                    range.probe = value.mul_add(zero, range.probe);
                }
                true
            },
        );
        range
    }

    /// The greatest, or zero if there are no values.
    #[inline(always)]
    fn magnitude<S: Simd<Vector = V>>(&self, simd: S) -> V {
        self.high.max(simd.zero() - self.low).max(simd.zero())
    }

    /// That of the values that are not zero.
    #[inline(always)]
    fn least_magnitude<S: Simd<Vector = V>>(&self, simd: S) -> V {
        self.least_positive.min(simd.zero() - self.greatest_negative)
    }
}

/// Those of `suspects` whose values are near enough to multiples of one step, and at most 128 of them. Few values
/// are seldom crowded, so without this nearly every group of ordinary bytes would be searched.
#[inline(always)]
fn may_be_multiples<S: Simd>(
    simd: S,
    range: &Range<S::Vector>,
    values: &[[f32; PANEL]],
    suspects: u16,
) -> u16 {
    let least = range.least_magnitude(simd);
    // Both a value and the least may have been rounded: to bf16, or to a subnormal f16.
    let least_f16 = simd.splat(f16::MIN_POSITIVE_SUBNORMAL.to_f32());
    let subnormal_error = Vector::select(least.less(least_f16), simd.zero(), least_f16 / least);
    let tolerance = simd.splat(1.02 / 128.0) + subnormal_error + subnormal_error;
    let least_reach = range.magnitude(simd) / least * (simd.splat(1.0) - tolerance);
    let mut found = 0;
    // The least magnitude is some number of steps.
    for steps in 1..=128u8 {
        let steps = simd.splat(steps.into());
        let mut open = suspects & !found & S::Vector::bits((least_reach * steps).less(simd.splat(128.0)));
        if open == 0 {
            break;
        }
        for &value in values {
            let position = simd.vector(value) / least * steps;
            let (error, bound) = (position - math::round(simd, position), position * tolerance);
            open &= !S::Vector::bits((bound * bound).less(error * error));
            if open == 0 {
                break;
            }
        }
        found |= open;
    }
    found
}

/// How many steps of a 4-bit code a trial spreads the range over. Past 15 it clips the extremes.
const SPANS: [f32; 6] = [14.0, 14.5, 15.0, 15.5, 16.0, 16.5];
/// How far, in steps, a trial moves the codes off centre.
const SHIFTS: [f32; 3] = [-0.3, 0.0, 0.3];

/// The bf16 scale and offset with which 4-bit codes have about the least squared error. Each trial
/// rounds to a grid of its own, and then fits a line through the codes that it got.
#[inline(always)]
fn least_squares<S: Simd>(simd: S, range: &Range<S::Vector>, values: &[[f32; PANEL]]) -> Scales<S::Vector> {
    let (zero, half, count) = (simd.zero(), simd.splat(0.5), simd.splat(values.len() as f32));
    let (low, high) = (range.low.min(zero), range.high.max(zero));
    let (centre, radius) = (high * half + low * half, high * half - low * half);
    let radius = radius.max(simd.splat(1e-30));

    // Moved into [-1, 1], the values can be squared whatever their size.
    let (mut units, mut sum) = ([zero; BLOCK], zero);
    for (unit, &value) in units.iter_mut().zip(values) {
        *unit = (simd.vector(value) - centre) / radius;
        sum = sum + *unit;
    }
    // The line `unit = slope * code + base`, and how much of the units' squares it explains.
    let (mut slope, mut base) = (simd.splat(2.0 / 15.0), simd.splat(1.0 / 15.0));
    let mut explained = simd.splat(f32::NEG_INFINITY);
    for span in SPANS {
        for shift in SHIFTS {
            let (mut codes, mut squares, mut products) = (zero, zero, zero);
            for &unit in &units[..values.len()] {
                let code = math::round(simd, unit.mul_add(simd.splat(span / 2.0), simd.splat(shift - 0.5)));
                let code = code.max(simd.splat(-8.0)).min(simd.splat(7.0));
                (codes, squares, products) =
                    (codes + code, code.mul_add(code, squares), code.mul_add(unit, products));
            }
            let spread = count * squares - codes * codes;
            let new_slope = (count * products - codes * sum) / spread;
            let new_base = (sum - new_slope * codes) / count;
            // Codes that are nearly all alike fit any line. A large offset would be too coarse in bf16.
            let offset = (new_base + centre / radius) / new_slope;
            let fit = Vector::select(
                (offset * offset).less(simd.splat(256.0)),
                new_slope * products + new_base * sum,
                explained,
            );
            let better = explained.less(Vector::select(zero.less(spread), fit, explained));
            (slope, base) =
                (Vector::select(better, new_slope, slope), Vector::select(better, new_base, base));
            explained = Vector::select(better, fit, explained);
        }
    }
    let offset = simd.round::<bf16>(zero - (base + centre / radius) / slope);
    let scale = Vector::select(low.less(high), slope * radius, zero);
    Scales { scale: simd.round::<bf16>(scale + range.probe), offset }
}
