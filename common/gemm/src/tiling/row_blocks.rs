//! Taking many rows a block at a time, so that the workspace stops growing with them.

use std::ops::Range;

use opwright_core::{Phase, Split};

use crate::shape::WeightShape;

/// What the rows of a block may take as `f32`, in all the products that they pass through.
const BLOCK_BYTES: usize = 32 << 20;
/// The fewest rows of a full block, and the fewest for each group. A weight is read once for every MC rows of a
/// group in any case, and MC is at most 256 with a cache of 1 MiB. So even half a block reads it no more often.
const FEWEST_ROWS: usize = 2048;
const FEWEST_GROUP_ROWS: usize = 512;

/// Blocks of nearly equal size. Only shapes decide them, as the rows in a group decide the order of its sums.
#[derive(Clone, Copy, Debug)]
pub struct RowBlocks {
    split: Split,
    capacity: usize,
}

impl RowBlocks {
    /// For `rows` that each go through `copies` of the groups of every one of `weights`.
    pub fn new(rows: usize, copies: usize, weights: &[WeightShape]) -> Self {
        let inner = weights.iter().map(|weight| weight.inner).fold(1, usize::saturating_add);
        let groups = weights.iter().map(|weight| weight.groups).max().unwrap_or(1);
        let by_memory = BLOCK_BYTES / size_of::<f32>() / inner;
        let most = by_memory.max(FEWEST_ROWS).max(groups.saturating_mul(FEWEST_GROUP_ROWS));
        Self::of_at_most(rows, most.div_ceil(copies.max(1)))
    }

    /// One block of all the rows.
    pub fn whole(rows: usize) -> Self {
        Self::of_at_most(rows, usize::MAX)
    }

    pub(super) fn of_at_most(rows: usize, most: usize) -> Self {
        let split = Split { items: rows, tasks: rows.div_ceil(most).max(1), workers: 1 };
        Self { split, capacity: rows.min(most) }
    }

    /// The rows to tile for. No block has more.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether there is more than one.
    pub fn are_several(&self) -> bool {
        self.split.tasks > 1
    }

    /// The rows of each.
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let split = self.split;
        (0..split.tasks).map(move |block| split.range(block))
    }

    /// Adds to a phase how often it runs, if that is more than once.
    pub fn describe(&self, phase: Phase) -> Phase {
        if self.are_several() { phase.block("row_blocks", self.split.tasks) } else { phase }
    }
}
