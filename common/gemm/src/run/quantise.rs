//! Writing the scales and codes of one panel. A lane is a channel.

use opwright_core::{DType, f16};
use opwright_simd::{Simd, Span, SpanMut, Vector, math};

use super::scales::{ScaleChooser, Values};
use crate::format::PANEL;
use crate::quant::{Affine, Quant, field_at};

/// Values of k that are loaded at a time: a whole number of groups.
pub(super) const BLOCK: usize = 128;
pub(super) type Block = [[f32; PANEL]; BLOCK];
/// Fills a block from a k on. It leaves alone what lies past N or K, or makes it zero.
pub(super) type Load<'a> = &'a dyn Fn(usize, &mut Block);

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
    pub(super) coding: Affine,
    pub(super) inner: usize,
    pub(super) to: SpanMut<'a, u8>,
}

impl<S: Simd> PanelWriter<'_, S> {
    /// Writes floats. A channel or a group that is not finite gets a scale of NaN.
    #[inline(always)]
    pub(super) fn quantise(&self, source: DType, load: Load) {
        let (simd, coding) = (self.simd, self.coding);
        let mut chooser = ScaleChooser::new(simd, coding, source);
        let mut scales = Scales { scale: simd.zero(), offset: simd.zero() };
        if coding.group == 0 {
            scales = chooser.choose(Values::Channel { load, inner: self.inner });
            self.write_scales(0, scales);
        }
        let [lowest, highest] = coding.code_range();
        let (lowest, highest) = (simd.splat(lowest), simd.splat(highest));
        let mut block = [[0.0; PANEL]; BLOCK];
        for first in (0..self.inner).step_by(BLOCK) {
            load(first, &mut block);
            let values = &mut block[..BLOCK.min(self.inner - first)];
            let size = if coding.group == 0 { BLOCK } else { coding.group };
            for (group, first) in values.chunks_mut(size).zip((first..).step_by(size)) {
                if coding.group > 0 {
                    scales = chooser.choose(Values::Group(group));
                    self.write_scales(first, scales);
                }
                let has_step = simd.zero().less(scales.scale.max(simd.zero() - scales.scale));
                let divisor = Vector::select(has_step, scales.scale, simd.splat(f32::INFINITY));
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
