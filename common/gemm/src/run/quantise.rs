//! Choosing the scales and codes of one panel. A lane is a channel, so nothing is summed across lanes.

use opwright_core::{DType, bf16, f16};
use opwright_simd::{Simd, Span, SpanMut, Vector, math};

use crate::format::PANEL;
use crate::quant::{Coding, Quant, field_at};

/// Values of k that are loaded at a time: a whole number of groups.
pub(super) const BLOCK: usize = 128;
pub(super) type Block = [[f32; PANEL]; BLOCK];
/// Fills a block from a k on. It leaves alone what lies past N or K, or makes it zero.
type Load<'a> = &'a dyn Fn(usize, &mut Block);

#[derive(Clone, Copy)]
pub(super) struct Scales<V> {
    pub(super) scale: V,
    pub(super) offset: V,
}

/// Turns a panel of floats into a row for each k.
#[inline(always)]
pub(super) fn widen<S: Simd>(simd: S, dtype: DType, panel: &Block, block: &mut Block) {
    let halves = Span::from(panel.as_flattened()).cast::<f16>();
    for (k, row) in block.iter_mut().enumerate() {
        let (even, odd) = simd.vector(panel[k / 2]).unzip_bf16();
        *row = match dtype {
            DType::F32 => panel[k],
            DType::F16 => halves.load(simd, k * PANEL).to_array(),
            _ => [even, odd][k % 2].to_array(),
        };
    }
}

pub(super) struct PanelWriter<'a, S> {
    pub(super) simd: S,
    pub(super) coding: Coding,
    pub(super) inner: usize,
    pub(super) to: SpanMut<'a, u8>,
}

impl<S: Simd> PanelWriter<'_, S> {
    /// Writes floats. A channel or a group that is not finite gets a scale of NaN.
    #[inline(always)]
    pub(super) fn quantise(&self, load: Load) {
        let (simd, coding, mut block) = (self.simd, self.coding, [[0.0; PANEL]; BLOCK]);
        let mut scales = Scales { scale: simd.zero(), offset: simd.zero() };
        if coding.group == 0 {
            let mut range = Range::new(simd);
            for first in (0..self.inner).step_by(BLOCK) {
                load(first, &mut block);
                range.include(simd, &block);
            }
            scales.scale = range.high.max(simd.zero() - range.low) / simd.splat(127.0) + range.probe;
            self.write_scales(0, scales);
        }
        let half = (1 << (coding.bits() - 1)) as f32;
        let (lowest, highest) = (simd.splat(-half), simd.splat(half - 1.0));
        for first in (0..self.inner).step_by(BLOCK) {
            load(first, &mut block);
            let values = &mut block[..BLOCK.min(self.inner - first)];
            let size = if coding.group == 0 { BLOCK } else { coding.group };
            for (group, first) in values.chunks_mut(size).zip((first..).step_by(size)) {
                if coding.group > 0 {
                    scales = search(simd, group);
                    self.write_scales(first, scales);
                }
                let divisor =
                    Vector::select(simd.zero().less(scales.scale), scales.scale, simd.splat(f32::INFINITY));
                for value in &mut *group {
                    *value =
                        (simd.vector(*value) / divisor + scales.offset).max(lowest).min(highest).to_array();
                }
                self.write_codes(first, group);
            }
        }
    }

    /// Writes codes and scales that are given.
    #[inline(always)]
    pub(super) fn copy(&self, load: Load, scales: &dyn Fn(usize) -> Scales<[f32; PANEL]>) {
        for index in 0..self.coding.scales(self.inner) {
            let Scales { scale, offset } = scales(index);
            let scales = Scales { scale: self.simd.vector(scale), offset: self.simd.vector(offset) };
            self.write_scales(index * self.coding.group, scales);
        }
        let mut block = [[0.0; PANEL]; BLOCK];
        for first in (0..self.inner).step_by(BLOCK) {
            load(first, &mut block);
            self.write_codes(first, &block[..BLOCK.min(self.inner - first)]);
        }
    }

    #[inline(always)]
    fn write_scales(&self, k: usize, Scales { scale, offset }: Scales<S::Vector>) {
        let (lines, line) = (self.to.cast::<[f32; PANEL]>(), self.coding.scale_line(k / self.coding.depth()));
        if self.coding.f32_scales {
            lines.set(line, scale.to_array());
            lines.set(line + 1, offset.to_array());
        } else {
            lines.set(line, S::Vector::zip_bf16(scale, offset).to_array());
        }
    }

    /// Rounds the codes of some k from `first` on, which is at the start of a step.
    #[inline(always)]
    fn write_codes(&self, first: usize, codes: &[[f32; PANEL]]) {
        let (coding, bits) = (self.coding, self.coding.bits());
        for (codes, step) in codes.chunks(coding.depth()).zip(first / coding.depth()..) {
            let mut line = [if coding.quant == Quant::W8a8 { 0x8080_8080u32 } else { 0 }; PANEL];
            for (k, &codes) in codes.iter().enumerate() {
                for (word, code) in
                    line.iter_mut().zip(math::round_to_integers(self.simd, self.simd.vector(codes)))
                {
                    *word ^= (code as u32 & ((1 << bits) - 1)) << field_at(bits, k);
                }
            }
            self.to.cast().set(coding.code_line(step), line);
        }
    }
}

/// The least and the greatest of some values and zero.
struct Range<V> {
    low: V,
    high: V,
    /// Zero, or NaN where a value was not finite.
    probe: V,
}

impl<V: Vector> Range<V> {
    #[inline(always)]
    fn new<S: Simd<Vector = V>>(simd: S) -> Self {
        Self { low: simd.zero(), high: simd.zero(), probe: simd.zero() }
    }

    #[inline(always)]
    fn include<S: Simd<Vector = V>>(&mut self, simd: S, values: &[[f32; PANEL]]) {
        for &value in values {
            let value = simd.vector(value);
            (self.low, self.high) = (value.min(self.low), value.max(self.high));
            self.probe = value.mul_add(simd.zero(), self.probe);
        }
    }
}

/// How many steps of a 4-bit code a trial spreads the range over. Past 15 it clips the extremes.
const SPANS: [f32; 6] = [14.0, 14.5, 15.0, 15.5, 16.0, 16.5];
/// How far, in steps, a trial moves the codes off centre.
const SHIFTS: [f32; 3] = [-0.3, 0.0, 0.3];

/// The bf16 scale and offset with which 4-bit codes have about the least squared error. Each trial
/// rounds to a grid of its own, and then fits a line through the codes that it got.
#[inline(always)]
fn search<S: Simd>(simd: S, values: &[[f32; PANEL]]) -> Scales<S::Vector> {
    let mut range = Range::new(simd);
    range.include(simd, values);
    let (zero, half, count) = (simd.zero(), simd.splat(0.5), simd.splat(values.len() as f32));
    let (centre, radius) = (range.high * half + range.low * half, range.high * half - range.low * half);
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
    let scale = Vector::select(range.low.less(range.high), slope * radius, zero);
    Scales { scale: simd.round::<bf16>(scale + range.probe), offset }
}
