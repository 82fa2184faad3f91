//! The one loop of the elementwise operators, over inputs that broadcast to the output.

use std::ops::Range;

use opwright_core::{Context, Element, Result, View, ViewMut};
use opwright_simd::{Float, LANES, NonTemporal, Simd, Span, SpanMut, dispatch};

use crate::tiling::elementwise::{CHUNK, ElementwiseTiling};

/// What is computed from one vector of each input. A closure could not be generic over the instruction set.
pub(super) trait Operation<const N: usize>: Copy + Sync {
    fn apply<S: Simd>(self, simd: S, inputs: [S::Vector; N]) -> S::Vector;
}

/// A call's tensors under the merged shape. Where an input repeats along its rows, each is cut to one element.
pub(super) struct Map<'a, const N: usize> {
    inputs: [View<'a>; N],
    out: ViewMut<'a>,
    tiling: &'a ElementwiseTiling,
    context: &'a Context<'a>,
}

impl<'a, const N: usize> Map<'a, N> {
    pub(super) fn new(
        mut inputs: [View<'a>; N],
        out: &'a mut ViewMut,
        tiling: &'a ElementwiseTiling,
        context: &'a Context,
    ) -> Result<Self> {
        let merged = tiling.merged.shape();
        for input in &mut inputs {
            if input.shape() != out.shape() {
                *input = input.broadcast_to(out.shape())?;
            }
            *input = input.reshape(merged)?;
            if !input.has_dense_rows() {
                *input = input.slice(input.rank() - 1, 0..1)?;
            }
        }
        Ok(Self { inputs, out: out.reborrow().reshape(merged)?, tiling, context })
    }

    /// For inputs of `T` and an output of `U`. Body and tail are the same code, so they round alike.
    pub(super) fn floats<T: Float + Element, U: Float + Element>(self, operation: impl Operation<N>) {
        self.context.for_each(self.tiling.split, |chunks| {
            // SAFETY: each element of the output is stored once, after the inputs at its place have been read.
            let stream = unsafe { NonTemporal::new(self.tiling.streams) };
            dispatch!(self.context.token(), |simd| for (row, columns) in self.runs(chunks) {
                // SAFETY: these elements of the flattened output belong to this task alone.
                let (inputs, out) = unsafe { self.spans::<T, U>(row, columns) };
                let mut vectors = [simd.zero(); N];
                for (vector, input) in vectors.iter_mut().zip(inputs) {
                    *vector = simd.splat(input.get(0).widen());
                }
                for at in (0..out.len()).step_by(LANES) {
                    for (vector, input) in vectors.iter_mut().zip(inputs) {
                        if input.len() > 1 {
                            *vector = stream.load(simd, input, at);
                        }
                    }
                    stream.store(simd, out, at, operation.apply(simd, vectors));
                }
            })
        });
    }

    /// Hands `each` a run of the output, and of every input either the same run or its one repeated element.
    /// Its plain loops are vectorised for the instruction set, if it is inlined.
    pub(super) fn elements<T: Element>(self, each: impl Fn([Span<T>; N], SpanMut<T>) + Sync) {
        self.context.for_each(self.tiling.split, |chunks| {
            dispatch!(self.context.token(), |_simd| for (row, columns) in self.runs(chunks) {
                // SAFETY: these elements of the flattened output belong to this task alone.
                let (inputs, out) = unsafe { self.spans::<T, T>(row, columns) };
                each(inputs, out);
            })
        });
    }

    /// The rows that some chunks of the flattened output reach, each with its columns.
    #[inline(always)]
    fn runs(&self, chunks: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let width = self.out.width();
        let start = chunks.start * CHUNK;
        let end = self.out.len().min(chunks.end * CHUNK);
        (start / width..end.div_ceil(width))
            .map(move |row| (row, start.saturating_sub(row * width)..width.min(end - row * width)))
    }

    /// # Safety
    /// No other thread may touch these elements of the output.
    #[inline(always)]
    unsafe fn spans<T: Element, U: Element>(
        &self,
        row: usize,
        columns: Range<usize>,
    ) -> ([Span<'_, T>; N], SpanMut<'_, U>) {
        let inputs = self.inputs.each_ref().map(|input| match input.row(row) {
            repeated if repeated.len() == 1 => repeated,
            whole => whole.slice(columns.clone()),
        });
        // SAFETY: the caller's promise.
        (inputs, unsafe { self.out.claim_row::<U>(row) }.slice(columns))
    }
}
