//! Quantising the floats of one panel. A lane is a channel.

use opwright_core::{DType, f16};
use opwright_simd::{Simd, Span, Vector, math};

use super::panel_writer::{PanelWriter, Scales};
use super::scales::{ScaleChooser, Values};
use crate::format::PANEL;
use crate::fp8;
use crate::micro::chunks;
use crate::quant::Quant;
use crate::quantisation::Quantisation;
use crate::shape::WeightShape;

/// Values of k that are loaded at a time: a whole number of groups.
pub(super) const BLOCK: usize = 128;
pub(super) type Block = [[f32; PANEL]; BLOCK];
/// Fills a block from a k on. It leaves alone what lies past N or K, or makes it zero.
pub(super) type Load<'a> = &'a dyn Fn(usize, &mut Block);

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

/// Quantises one panel of a plain weight. A channel or a group that is not finite gets a scale of NaN.
#[inline(always)]
pub(super) fn panel<S: Simd>(
    simd: S,
    quantisation: Quantisation,
    weight: &WeightShape,
    load: Load,
    writer: &PanelWriter,
) {
    let inner = weight.inner;
    let mut chooser = ScaleChooser::new(simd, quantisation, weight.dtype);
    let mut scales = Scales { scale: simd.zero(), offset: simd.zero() };
    if quantisation.group.is_none() {
        scales = chooser.choose(Values::Channel { load, inner });
        writer.write_scales(0..inner, &scales.lanes(), 0);
    }
    let [lowest, highest] = quantisation.code_range();
    let (lowest, highest) = (simd.splat(lowest), simd.splat(highest));
    let mut block = [[0.0; PANEL]; BLOCK];
    for loaded in chunks(0..inner, BLOCK) {
        load(loaded.start, &mut block);
        for ks in chunks(loaded.clone(), quantisation.group.unwrap_or(BLOCK)) {
            let group = &block[ks.start - loaded.start..][..ks.len()];
            if quantisation.group.is_some() {
                scales = chooser.choose(Values::Group(group));
                writer.write_scales(ks.clone(), &scales.lanes(), 0);
            }
            let has_step = simd.zero().less(scales.scale.max(simd.zero() - scales.scale));
            let divisor = Vector::select(has_step, scales.scale, simd.splat(f32::INFINITY));
            writer.write_codes(
                ks,
                #[inline(always)]
                |k| {
                    let unrounded =
                        (simd.vector(group[k]) / divisor + scales.offset).max(lowest).min(highest);
                    if quantisation.quant() != Quant::Fp8 {
                        return math::round_to_integers(simd, unrounded);
                    }
                    let mut codes = [0; PANEL];
                    for (code, value) in codes.iter_mut().zip(unrounded.to_array()) {
                        *code = fp8::encode(value).into();
                    }
                    codes
                },
            );
        }
    }
}
