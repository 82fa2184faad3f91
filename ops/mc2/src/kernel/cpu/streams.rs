//! Tensors as streams of elements in row-major order, which are copied and summed a range at a time.

use std::ops::Range;

use opwright_comm::Inbox;
use opwright_core::{
    Context, DType, Element, Layout, MAX_RANK, Result, Split, View, ViewMut, with_element, with_float,
};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, dispatch};

use crate::tiling::collectives::StreamTiling;
use crate::tiling::reduce::BLOCK;

/// Copies and sums between streams, on the context's threads.
#[derive(Clone, Copy)]
pub(super) struct Streams<'a> {
    pub(super) tiling: &'a StreamTiling,
    pub(super) context: &'a Context<'a>,
}

impl Streams<'_> {
    /// Copies `elements` of `from` into `to`, from its element `first` on.
    pub(super) fn copy(
        self,
        from: View,
        elements: Range<usize>,
        to: &mut ViewMut,
        first: usize,
    ) -> Result<()> {
        if elements.is_empty() {
            return Ok(());
        }
        let from = with_longest_rows(&from, |shape| from.reshape(shape))?;
        let layout = **to;
        let to = with_longest_rows(&layout, |shape| to.reborrow().reshape(shape))?;
        let split = self.tiling.split(elements.len(), 1);
        with_element!(to.dtype(), T => {
            let fill = |offset: usize, run: SpanMut<T>| {
                let start = elements.start + offset;
                for (row, columns, at) in runs(from.width(), start..start + run.len()) {
                    run.slice(at..at + columns.len()).copy_from(from.row::<T>(row).slice(columns));
                }
            };
            // SAFETY: `to` is borrowed exclusively.
            unsafe { for_runs(self.context, split, &to, first..first + elements.len(), fill) }
        });
        Ok(())
    }

    /// Copies `elements` of `from` to the start of `part`, which is in an outbox.
    pub(super) fn pack(self, from: View, elements: Range<usize>, part: &mut [u8]) -> Result<()> {
        let mut to = outgoing(part, from.dtype(), elements.len())?;
        self.copy(from, elements, &mut to, 0)
    }

    /// Copies all of a part that has arrived into `to`, from its element `first` on.
    pub(super) fn unpack(self, part: &[u8], to: &mut ViewMut, first: usize) -> Result<()> {
        let len = part.len() / to.dtype().size();
        self.copy(View::from_bytes(part, Layout::new(to.dtype(), &[len])?)?, 0..len, to, first)
    }

    /// Writes the sum of the ranks' parts, which have the dtype of `to`, into its `elements`.
    pub(super) fn sum(self, inbox: Inbox, to: &mut ViewMut, elements: Range<usize>) -> Result<()> {
        if elements.is_empty() {
            return Ok(());
        }
        let layout = **to;
        let to = with_longest_rows(&layout, |shape| to.reborrow().reshape(shape))?;
        let split = self.tiling.split(elements.len(), self.tiling.ranks);
        with_float!(to.dtype(), T => {
            let fill = |first: usize, run: SpanMut<T>| {
                dispatch!(self.context.token(), |simd| sum_in_rank_order::<_, T, T>(simd, inbox, first, run))
            };
            // SAFETY: `to` is borrowed exclusively.
            unsafe { for_runs(self.context, split, &to, elements, fill) }
        });
        Ok(())
    }
}

/// The first `len` elements of a part of an outbox.
pub(super) fn outgoing(part: &mut [u8], dtype: DType, len: usize) -> Result<ViewMut<'_>> {
    ViewMut::from_bytes(part, Layout::new(dtype, &[len])?)
}

/// Calls `reshape` with a shape that joins the consecutive axes at the end, so that narrow rows cost nothing.
fn with_longest_rows<T>(layout: &Layout, reshape: impl FnOnce(&[usize]) -> T) -> T {
    let mut shape = [0; MAX_RANK + 1];
    let mut outer = layout.rank();
    let mut width = 1;
    while outer > 0 && (layout.shape()[outer - 1] == 1 || layout.strides()[outer - 1] == width as isize) {
        outer -= 1;
        width *= layout.shape()[outer];
    }
    shape[..outer].copy_from_slice(&layout.shape()[..outer]);
    shape[outer] = width;
    reshape(&shape[..=outer])
}

/// Cuts a range of elements at the ends of rows. Each run is a row, its columns, and its offset within the range.
fn runs(width: usize, elements: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    let mut at = elements.start;
    std::iter::from_fn(move || {
        (at < elements.end).then(|| {
            let column = at % width;
            let len = (elements.end - at).min(width - column);
            let run = (at / width, column..column + len, at - elements.start);
            at += len;
            run
        })
    })
}

/// Shares `elements` of `to` among the threads, by the blocks of `split`. Each run stays within a row, and comes with
/// its offset from the first of the elements.
///
/// # Safety
/// Nothing else may touch those elements meanwhile.
pub(super) unsafe fn for_runs<T: Element>(
    context: &Context,
    split: Split,
    to: &ViewMut,
    elements: Range<usize>,
    fill: impl Fn(usize, SpanMut<T>) + Sync,
) {
    context.for_each(split, |blocks| {
        let first = blocks.start * BLOCK;
        let own = elements.start + first..elements.end.min(elements.start + blocks.end * BLOCK);
        for (row, columns, offset) in runs(to.width(), own) {
            // SAFETY: the caller has the elements to itself, and these blocks are this task's alone.
            fill(first + offset, unsafe { to.claim_row(row) }.slice(columns));
        }
    });
}

/// Sums the ranks' parts of `P`, from their element `first` on.
#[inline(always)]
pub(super) fn sum_in_rank_order<S: Simd, P: Float, T: Float>(
    simd: S,
    inbox: Inbox,
    first: usize,
    out: SpanMut<T>,
) {
    for start in (0..out.len()).step_by(BLOCK) {
        // Adding to -0 changes nothing, not even the sign of a zero.
        let mut sums = [simd.splat(-0.0); BLOCK / LANES];
        for part in inbox.parts() {
            let part = Span::from(part).cast::<P>();
            for (i, sum) in sums.iter_mut().enumerate() {
                *sum = *sum + part.load(simd, first + start + i * LANES);
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            out.store(simd, start + i * LANES, sum);
        }
    }
}
