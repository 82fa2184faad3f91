//! Writing a weight in the form of [`mod@format`].

use opwright_core::{Context, Result, Split, ViewMut, advise_huge_pages};
use opwright_simd::{Span, SpanMut, dispatch};

use super::Weight;
use super::panel_writer::PanelWriter;
use super::quantise::{self, BLOCK, Block};
use crate::format::{self, HEADER, PANEL};
use crate::micro::VectorKernel;
use crate::quantisation::Quantisation;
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
    /// Packs this plain weight, and quantises it if there is a `quantisation`. `split` is over all its panels.
    /// It fails, with nothing written, for a weight that is read through a [`Source`](super::Source).
    pub fn pack(
        &self,
        quantisation: Option<Quantisation>,
        context: &Context,
        split: Split,
        out: &mut ViewMut,
    ) -> Result<()> {
        self.tensor()?;
        let (shape, token) = (self.shape(), context.token());
        let kernel = VectorKernel::new(token, shape.dtype);
        write_panels(
            &shape.packed(quantisation.map(Quantisation::coding)),
            context,
            split,
            out,
            |group, columns, to| {
                let Some(quantisation) = quantisation else {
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
                    dispatch!(token, |simd| quantise::widen(simd, shape.dtype, &lines, block));
                };
                let writer = PanelWriter::new(quantisation.coding(), shape.inner, to);
                dispatch!(token, |simd| quantise::panel(simd, quantisation, shape, &load, &writer));
            },
        )
    }
}
