//! The stable sort of slots by expert, and the range check that comes before any use of an index.

use std::ops::Range;

use opwright_core::{Arena, Error, ErrorKind, Result, View, ViewMut};

use crate::tiling::sort::SortTiling;

/// Slots, numbered `token * k + choice`, as rows that are sorted by expert and then by slot.
pub(crate) struct Sorted<'a> {
    /// Where each expert's rows end.
    pub(crate) ends: &'a [usize],
    /// How many slots each expert has, whether they fit or not.
    counts: &'a [usize],
    /// The row of each slot, or -1 if it is empty or dropped. No row appears twice.
    pub(crate) row_of_slot: &'a [i32],
}

impl<'a> Sorted<'a> {
    /// Fails on an id that is neither an expert nor -1. It writes nothing but the workspace.
    /// There may be fewer ids than were tiled.
    pub(crate) fn new(ids: &View, tiling: &SortTiling, workspace: &mut Arena<'a>) -> Result<Self> {
        let (ends, counts) = (workspace.take(tiling.ends), workspace.take(tiling.counts));
        let (row_of_slot, bins) = (&mut workspace.take(tiling.row_of_slot)[..ids.len()], &tiling.bins);
        let local = |id: Option<usize>| id.filter(|id| bins.kept.contains(id)).map(|id| id - bins.kept.start);
        counts.fill(0);
        // Each slot first gets its place among its expert's.
        for_each_index(ids, bins.argument, bins.count, bins.noun, |slot, id| {
            let place = local(id).map(|expert| {
                counts[expert] += 1;
                counts[expert] - 1
            });
            row_of_slot[slot] = place.filter(|&place| place < bins.capacity).map_or(-1, |place| place as i32);
        })?;
        let mut total = 0;
        for (end, &count) in ends.iter_mut().zip(&*counts) {
            total += if bins.pad { bins.capacity } else { count.min(bins.capacity) };
            *end = total;
        }
        for_each_index(ids, bins.argument, bins.count, bins.noun, |slot, id| {
            if let Some(expert @ 1..) = local(id).filter(|_| row_of_slot[slot] >= 0) {
                row_of_slot[slot] += ends[expert - 1] as i32;
            }
        })?;
        Ok(Self { ends, counts, row_of_slot })
    }

    /// Writes the `slots` and the `ends` of `permute`.
    pub(crate) fn write(&self, slots: &mut ViewMut, ends: &mut ViewMut) {
        let ends = ends.row::<i32>(0);
        self.ends.iter().enumerate().for_each(|(expert, &end)| ends.set(expert, end as i32));
        for (token, chosen) in self.row_of_slot.chunks(slots.width().max(1)).enumerate() {
            slots.row(token).copy_from(chosen.into());
        }
    }

    /// The rows of an expert, with its padding.
    pub(crate) fn rows_of(&self, expert: usize) -> Range<usize> {
        expert.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[expert]
    }

    /// Whether some slot has this row.
    pub(crate) fn is_taken(&self, row: usize) -> bool {
        let expert = self.ends.partition_point(|&end| end <= row);
        expert < self.ends.len() && row - self.rows_of(expert).start < self.counts[expert]
    }

    /// How many rows the experts have.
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
