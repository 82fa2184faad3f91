//! The stable sort of slots by expert, and the range check that comes before any use of an index.

use opwright_core::{Arena, Error, ErrorKind, Result, View};

use crate::tiling::sort::SortTiling;

/// Slots, numbered `token * k + choice`, as rows that are sorted by expert and then by slot.
pub(crate) struct Sorted<'a> {
    /// Where each expert's rows end.
    pub(crate) ends: &'a [usize],
    /// The row of each slot, or -1 if it is empty. No row appears twice.
    pub(crate) row_of_slot: &'a [i32],
}

impl<'a> Sorted<'a> {
    /// Fails on an id that is neither an expert nor -1. It writes nothing but the workspace.
    pub(crate) fn new(ids: &View, tiling: &SortTiling, workspace: &mut Arena<'a>) -> Result<Self> {
        let (next, row_of_slot) = (workspace.take(tiling.ends), workspace.take(tiling.row_of_slot));
        next.fill(0);
        for_each_index(ids, "ids", next.len(), "an expert", |slot, id| {
            row_of_slot[slot] = id.map_or(-1, |expert| {
                next[expert] += 1;
                expert as i32
            });
        })?;
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        // Handing out an expert's rows moves its entry from their start to their end.
        for slot in row_of_slot.iter_mut().filter(|expert| **expert >= 0) {
            let row = &mut next[*slot as usize];
            (*slot, *row) = (*row as i32, *row + 1);
        }
        Ok(Self { ends: next, row_of_slot })
    }

    /// How many slots are not empty.
    pub(crate) fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }
}

/// Calls `visit` with the number of each slot and its index, which is below `bound`, or `None` for -1.
/// Stops with an error at any other value.
pub(crate) fn for_each_index(
    indices: &View,
    argument: &str,
    bound: usize,
    what: &str,
    mut visit: impl FnMut(usize, Option<usize>),
) -> Result<()> {
    let k = indices.width();
    for token in 0..if k == 0 { 0 } else { indices.rows() } {
        for (choice, index) in indices.indices(token).iter().enumerate() {
            if !(-1..bound as i64).contains(&index) {
                let (expected, got) =
                    (format!("{what} below {bound}, or -1"), format!("{index} at [{token}, {choice}]"));
                return Err(Error::new(ErrorKind::Index, argument, expected, got));
            }
            visit(token * k + choice, index.try_into().ok());
        }
    }
    Ok(())
}
