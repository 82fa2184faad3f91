//! Writing a weight in the form of [`mod@format`].

use opwright_core::{Context, DType, Result, Split, View, ViewMut, advise_huge_pages, ensure, with_float};
use opwright_simd::{Float, Span, SpanMut, dispatch};

use super::Weight;
use super::quantise::{BLOCK, Block, PanelWriter, Scales};
use crate::format::{self, HEADER, PANEL};
use crate::micro::VectorKernel;
use crate::quant::{Affine, Coding};
use crate::shape::WeightShape;

/// Writes the header and the padding, and calls `panel` with each panel's group, columns and bytes.
/// `split` is over all panels. Panics unless `out` has the layout that [`format::encode`] gives.
pub(super) fn write_panels(
    shape: &WeightShape,
    context: &Context,
    split: Split,
    out: &mut ViewMut,
    panel: impl Fn(usize, std::ops::Range<usize>, SpanMut<u8>) + Sync,
) -> Result<()> {
    assert!(**out == format::encode(shape)? && split.items == shape.groups * shape.panels());
    advise_huge_pages(out.as_mut_ptr(), out.len());
    let len = out.len();
    let mut out = out.reborrow().reshape(&[len])?;
    let bytes = out.row::<u8>(0);
    bytes.slice(0..HEADER).copy_from(Span::from(&format::header(shape)[..]));
    bytes.slice(shape.panel_offset(split.items)..len).clear();

    context.for_each(split, |panels| {
        for index in panels {
            let first = index % shape.panels() * PANEL;
            // SAFETY: only this panel's bytes are kept, and they are this task's alone.
            let to = unsafe { out.claim_row::<u8>(0) }
                .slice(shape.panel_offset(index)..shape.panel_offset(index + 1));
            panel(index / shape.panels(), first..shape.columns.min(first + PANEL), to);
        }
    });
    Ok(())
}

impl Weight<'_> {
    /// Packs this plain weight, and quantises it if there is a `coding`. `split` is over all its panels.
    /// It fails, with nothing written, for a weight that is read through a [`Source`](super::Source).
    pub fn pack(
        &self,
        coding: Option<Affine>,
        context: &Context,
        split: Split,
        out: &mut ViewMut,
    ) -> Result<()> {
        self.tensor()?;
        let (shape, token) = (self.shape(), context.token());
        let kernel = VectorKernel::new(token, shape.dtype);
        write_panels(&shape.packed(coding.map(Coding::Affine)), context, split, out, |group, columns, to| {
            let Some(coding) = coding else {
                // SAFETY: `matrix` keeps within the weight, and `to` has a line for each step.
                return unsafe {
                    kernel.pack(&self.matrix(group, columns, 0..shape.steps()), to.as_mut_ptr())
                };
            };
            let load = |first: usize, block: &mut Block| {
                let steps = first / shape.depth()..shape.steps().min((first + BLOCK) / shape.depth());
                let mut lines: Block = [[0.0; PANEL]; BLOCK];
                // SAFETY: `matrix` keeps within the weight, and a block has a line for each of its k.
                unsafe {
                    kernel.pack(&self.matrix(group, columns.clone(), steps), lines.as_mut_ptr().cast())
                };
                dispatch!(token, |simd| super::quantise::widen(simd, shape.dtype, &lines, block));
            };
            dispatch!(token, |simd| PanelWriter { simd, coding, inner: shape.inner, to }
                .quantise(shape.dtype, &load));
        })
    }
}

/// A weight that comes quantised.
#[derive(Clone, Copy)]
pub struct Codes<'a> {
    /// `[N, K]` or `[E, N, K]` of `i8`, or of `u8`, whose range starts at zero.
    pub codes: View<'a>,
    /// For each channel, a row with one for each group along K.
    pub scales: View<'a>,
    /// As `scales`. Without them, each is zero.
    pub offsets: Option<View<'a>>,
}

impl Codes<'_> {
    /// As [`Weight::pack`]. It fails, with nothing written, on a code that does not fit.
    pub fn pack(&self, coding: Affine, context: &Context, split: Split, out: &mut ViewMut) -> Result<()> {
        let shape = WeightShape::plain_layout("weight", &self.codes)?.packed(Some(Coding::Affine(coding)));
        let half = 1 << (coding.bits() - 1);
        // Unsigned codes are stored signed, and their offsets move with them.
        let middle = if self.codes.dtype() == DType::U8 { half } else { 0 };
        let code = |row: usize, k: usize| match self.codes.get::<u8>(row, k) {
            byte if middle == 0 => i32::from(byte as i8),
            byte => i32::from(byte),
        };
        for row in 0..if coding.bits() < 8 { self.codes.rows() } else { 0 } {
            for (k, code) in (0..shape.inner).map(|k| (k, code(row, k))) {
                let expected = || format!("codes of {} to {}", middle - half, middle + half - 1);
                let fits = (-half..half).contains(&(code - middle));
                ensure!(fits, Value, "weight", expected(), format!("{code} in row {row}, at {k}"));
            }
        }

        let number = |view: &View, index: usize| with_float!(view.dtype(), T => view.get::<T>(index / view.width(), index % view.width()).widen());
        write_panels(&shape, context, split, out, |group, columns, to| {
            let rows = || columns.clone().map(|column| group * shape.columns + column).enumerate();
            let load = |first: usize, block: &mut Block| {
                for (lanes, k) in block.iter_mut().zip(first..shape.inner) {
                    rows().for_each(|(lane, row)| lanes[lane] = (code(row, k) - middle) as f32);
                }
            };
            let scales = |index: usize| {
                let mut scales: Scales<[f32; PANEL]> = Scales { scale: [0.0; PANEL], offset: [0.0; PANEL] };
                for (lane, at) in rows().map(|(lane, row)| (lane, row * coding.scales(shape.inner) + index)) {
                    scales.scale[lane] = number(&self.scales, at);
                    scales.offset[lane] =
                        self.offsets.map_or(0.0, |offsets| number(&offsets, at)) - middle as f32;
                }
                scales
            };
            dispatch!(context.token(), |simd| PanelWriter { simd, coding, inner: shape.inner, to }
                .copy(&load, &scales));
        })
    }
}
