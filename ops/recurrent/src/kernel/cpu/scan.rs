//! Takes the tiles of a state through time, for the delta rule and Mamba2.
//!
//! A step reads a tile in one place and writes it in another. The first reads the initial slot, the last writes the
//! final one, and those between stay in scratch memory. So a decoded token brings its state from memory once, and every
//! token gets the same arithmetic. A tile that is partial or strided is copied through scratch memory instead.

use std::ops::Range;

use opwright_core::{Arena, Context, Element, Result, View, ViewMut, with_float};
use opwright_simd::{CACHE_LINE, Simd, Span, SpanMut, dispatch, prefetch_far};

use super::matrix::{Matrix, MatrixMut};
use super::sequences::{Sequence, Sequences};
use crate::host::batch::Batch;
use crate::tiling::scan::{CHUNK, Features, ScanTiling};

/// The arithmetic of a scan.
pub(super) trait Recurrence: Sync {
    /// What [`Recurrence::prepare`] leaves in registers or on the stack.
    type Gates;

    /// Converts a chunk's inputs into its scratch memory.
    fn prepare<S: Simd>(&self, simd: S, chunk: &Chunk) -> Self::Gates;

    /// Takes a tile through the chunk's tokens, and replaces its `values` by the results.
    fn advance<S: Simd>(
        &self,
        simd: S,
        chunk: &Chunk,
        gates: &Self::Gates,
        tile: &Tile,
        values: MatrixMut<f32>,
    );
}

/// Consecutive tokens of a part of a head.
pub(super) struct Chunk<'a> {
    pub(super) tokens: Range<usize>,
    pub(super) head: usize,
    pub(super) features: Range<usize>,
    /// A row for each token, with its features padded to whole tiles.
    pub(super) values: MatrixMut<'a, f32>,
    pub(super) operands: SpanMut<'a, f32>,
}

/// Widens `columns` of one token and head into `to`, padded with zeros to a whole vector. It prefetches
/// the same of the next chunk.
#[inline(always)]
pub(super) fn widen<S: Simd>(
    simd: S,
    tensor: &View,
    [token, head]: [usize; 2],
    columns: Range<usize>,
    to: SpanMut<f32>,
) {
    with_float!(tensor.dtype(), T => {
        to.convert_from(simd, Matrix::<T>::of(tensor, [token]).row(head).slice(columns.clone()));
        if token + CHUNK < tensor.shape()[0] {
            prefetch_span(Matrix::<T>::of(tensor, [token + CHUNK]).row(head).slice(columns));
        }
    });
}

/// Asks for a token's row in the second-level cache. Tokens lie too far apart for the hardware's prefetcher.
#[inline(always)]
fn prefetch_span<T: Element>(span: Span<T>) {
    for at in (0..span.len()).step_by(CACHE_LINE / size_of::<T>()) {
        prefetch_far(span.as_ptr().wrapping_add(at));
    }
}

/// Checks the batch, and takes every part of every state through its sequence.
///
/// # Safety
/// `states` must be the argument that the calling kernel updates, which it may not take otherwise.
pub(super) unsafe fn run(
    recurrence: &impl Recurrence,
    batch: Batch<View>,
    states: View,
    out: &mut ViewMut,
    tiling: &ScanTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let sequences = Sequences::check(batch, out.shape()[0], states.shape()[0], workspace.take(tiling.uses))?;
    sequences.clear_spare_tokens(out);
    let out = &*out;
    // SAFETY: the caller's promise.
    let states = &unsafe { states.updated() };
    let parts_of_head = out.width().div_ceil(tiling.part);
    let part = |item: usize| {
        let (sequence, index) = if tiling.by_sequence {
            let parts = out.shape()[1] * parts_of_head;
            (item / parts, item % parts)
        } else {
            (item % sequences.len(), item / sequences.len())
        };
        let first = index % parts_of_head * tiling.part;
        let features = first..out.width().min(first + tiling.part);
        Part { tiling, states, out, sequence: sequences.get(sequence), head: index / parts_of_head, features }
    };

    context.for_each_with(tiling.split, &mut workspace.take_slots(tiling.slots), |items, mut slot| {
        let scratch = Scratch {
            state: slot.take(tiling.state).into(),
            values: slot.take(tiling.values).into(),
            operands: slot.take(tiling.operands).into(),
        };
        dispatch!(context.token(), |simd| for item in items {
            part(item).scan(simd, recurrence, &scratch);
        });
    });
    Ok(())
}

struct Scratch<'a> {
    state: SpanMut<'a, f32>,
    values: SpanMut<'a, f32>,
    operands: SpanMut<'a, f32>,
}

/// An item: some features of one head of a checked sequence. No other thread has any of them.
struct Part<'a> {
    tiling: &'a ScanTiling,
    states: &'a ViewMut<'a>,
    out: &'a ViewMut<'a>,
    sequence: Sequence<'a>,
    head: usize,
    features: Range<usize>,
}

impl Part<'_> {
    /// Some of the part's features, in one of its sequence's slots.
    #[inline(always)]
    fn stored(&self, slot: usize, features: Range<usize>) -> MatrixMut<'_, f32> {
        // SAFETY: no other sequence writes this one's slots or reads those that it writes, and the features are this part's.
        let state = unsafe { MatrixMut::claim(self.states, [slot, self.head]) };
        match self.tiling.tile.axis {
            Features::Rows => state.rows(features),
            Features::Columns => state.columns(features),
        }
    }

    /// Where the results of one of its sequence's tokens go.
    #[inline(always)]
    fn results<T: Element>(&self, token: usize) -> SpanMut<'_, T> {
        // SAFETY: these features of this token and head are this part's.
        unsafe { MatrixMut::claim(self.out, [token]) }.row(self.head).slice(self.features.clone())
    }

    #[inline(always)]
    fn scan<S: Simd>(&self, simd: S, recurrence: &impl Recurrence, scratch: &Scratch) {
        let Self { tiling, sequence, features, .. } = self;
        if sequence.tokens.is_empty() {
            if let Some(slot) = sequence.final_slot {
                let initial = sequence.initial_slot.map(|slot| *self.stored(slot, features.clone()));
                self.stored(slot, features.clone()).assign(initial);
            }
            return;
        }
        let width = tiling.tile.features;
        let padded = features.len().next_multiple_of(width);
        for first in sequence.tokens.clone().step_by(CHUNK) {
            let tokens = first..sequence.tokens.end.min(first + CHUNK);
            let values = MatrixMut::dense(scratch.values, [tokens.len(), padded]);
            if features.len() < padded {
                values.assign(None);
            }
            let chunk = Chunk {
                tokens,
                head: self.head,
                features: features.clone(),
                values,
                operands: scratch.operands,
            };
            let gates = recurrence.prepare(simd, &chunk);
            with_float!(self.out.dtype(), T => for token in chunk.tokens.clone() {
                prefetch_span(*self.results::<T>(token));
            });
            for at in (0..padded).step_by(width) {
                let memory = scratch.state.slice(at * tiling.tile.depth..scratch.state.len());
                let tile = Tile {
                    part: self,
                    features: features.start + at..features.end.min(features.start + at + width),
                    scratch: MatrixMut::dense(memory, tiling.tile.extents()),
                };
                recurrence.advance(simd, &chunk, &gates, &tile, values.columns(at..at + width));
            }
            with_float!(self.out.dtype(), T => for (index, token) in chunk.tokens.enumerate() {
                self.results::<T>(token).convert_from(simd, *values.row(index).slice(0..features.len()));
            });
        }
    }
}

/// Says where a tile of the state is at each token. Every such matrix has the whole tile's extents, and dense rows.
pub(super) struct Tile<'a> {
    part: &'a Part<'a>,
    features: Range<usize>,
    scratch: MatrixMut<'a, f32>,
}

impl Tile<'_> {
    /// The state before a chunk.
    #[inline(always)]
    pub(super) fn before(&self, chunk: &Chunk) -> Matrix<'_, f32> {
        let sequence = &self.part.sequence;
        if chunk.tokens.start == sequence.tokens.start {
            let initial = sequence.initial_slot.map(|slot| *self.stored(slot));
            if let Some(initial) = initial.filter(|&initial| self.is_whole(initial)) {
                return initial;
            }
            self.gather(initial);
        }
        *self.scratch
    }

    /// Where to write the state after a token, before calling [`Tile::save`].
    #[inline(always)]
    pub(super) fn after(&self, token: usize) -> MatrixMut<'_, f32> {
        let sequence = &self.part.sequence;
        match sequence.final_slot {
            Some(slot) if token + 1 == sequence.tokens.end && self.is_whole(*self.stored(slot)) => {
                self.stored(slot)
            }
            _ => self.scratch,
        }
    }

    /// Whether a slot of `token_slots` wants the state after a token.
    #[inline(always)]
    pub(super) fn is_wanted(&self, token: usize) -> bool {
        self.part.sequence.slot_after(token).is_some()
    }

    /// Copies the state after a token to the slots that want it.
    #[inline(always)]
    pub(super) fn save(&self, token: usize) {
        let sequence = &self.part.sequence;
        if let Some(slot) = sequence.slot_after(token) {
            self.scatter(token, slot);
        }
        if let Some(slot) = sequence.final_slot.filter(|_| token + 1 == sequence.tokens.end) {
            self.scatter(token, slot);
        }
    }

    #[inline(always)]
    fn stored(&self, slot: usize) -> MatrixMut<'_, f32> {
        self.part.stored(slot, self.features.clone())
    }

    #[inline(always)]
    fn is_whole(&self, stored: Matrix<f32>) -> bool {
        stored.has_dense_rows() && stored.extents() == self.scratch.extents()
    }

    #[inline(never)]
    fn gather(&self, initial: Option<Matrix<f32>>) {
        self.scratch.assign(None);
        if let Some(initial) = initial {
            let [rows, columns] = initial.extents();
            self.scratch.rows(0..rows).columns(0..columns).copy_from(initial);
        }
    }

    #[inline(never)]
    fn scatter(&self, token: usize, slot: usize) {
        let (from, to) = (self.after(token), self.stored(slot));
        if from.address(0, 0) != to.address(0, 0) {
            let [rows, columns] = to.extents();
            to.copy_from(*from.rows(0..rows).columns(0..columns));
        }
    }
}
