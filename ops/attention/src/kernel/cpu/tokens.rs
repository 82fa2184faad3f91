//! The tokens of a packed or paged batch, for kernels that share those out and not the sequences.

use std::ops::Range;

use opwright_core::Indices;

use super::problem::Problem;
use crate::host::spec::Batch;

/// The index of the first of some checked `ends` that lies past `token`, or their number if none does.
pub(super) fn run_of(ends: Indices, token: usize) -> usize {
    let mut candidates = 0..ends.iter().len();
    while !candidates.is_empty() {
        let middle = candidates.start.midpoint(candidates.end);
        if ends.get(middle) as usize <= token {
            candidates.start = middle + 1;
        } else {
            candidates.end = middle;
        }
    }
    candidates.start
}

impl Problem<'_> {
    /// `None` if each sequence has one query.
    fn q_ends(&self) -> Option<Indices<'_>> {
        match &self.spec.batch {
            Batch::Packed { q_ends, .. } => Some(q_ends.indices(0)),
            Batch::Paged(paged) => paged.q_ends.as_ref().map(|ends| ends.indices(0)),
            Batch::Dense { .. } | Batch::Ragged(_) => unreachable!("its tokens do not lie end to end"),
        }
    }

    /// How many tokens the sequences have.
    pub(super) fn tokens(&self) -> usize {
        self.extents.sequences.checked_sub(1).map_or(0, |last| self.tokens_of(last).end)
    }

    pub(super) fn tokens_of(&self, sequence: usize) -> Range<usize> {
        self.q_ends().map_or(sequence..sequence + 1, |ends| ends.run(sequence))
    }

    /// For a token that is in one.
    pub(super) fn sequence_of(&self, token: usize) -> usize {
        self.q_ends().map_or(token, |ends| run_of(ends, token))
    }
}
