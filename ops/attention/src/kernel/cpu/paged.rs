//! The lengths, pages and picked keys of a paged batch.

use std::ops::Range;

use opwright_core::{Indices, Result, View, ensure};

use super::tokens::run_of;
use crate::host::spec::Paged;
use crate::tiling::geometry::Geometry;

impl Paged<View<'_>> {
    /// Checks every length, page and index that will be used. Returns how many of the `tokens` are in a sequence.
    pub(super) fn check_contents(&self, tokens: usize, cache: &View) -> Result<usize> {
        check_pages(&self.table, self.lengths.indices(0).iter(), cache)?;
        let used = self.q_ends.map_or(Ok(tokens), |ends| ends.indices(0).check_ends("q_ends", tokens))?;
        let Some(indices) = &self.indices else { return Ok(used) };
        for sequence in 0..self.lengths.len() {
            let length = self.length(sequence) as i64;
            for token in self.queries(sequence) {
                for (place, index) in indices.indices(token).iter().enumerate() {
                    let expected = || format!("a position below its sequence's length of {length}, or -1");
                    let got = || format!("{index} at [{token}, {place}]");
                    ensure!((-1..length).contains(&index), Index, "indices", expected(), got());
                }
            }
        }
        Ok(used)
    }

    /// How many tokens the sequences have.
    pub(super) fn tokens(&self) -> usize {
        self.lengths.len().checked_sub(1).map_or(0, |last| self.queries(last).end)
    }

    /// A sequence's tokens.
    pub(super) fn queries(&self, sequence: usize) -> Range<usize> {
        self.q_ends.as_ref().map_or(sequence..sequence + 1, |ends| ends.indices(0).run(sequence))
    }

    pub(super) fn length(&self, sequence: usize) -> usize {
        self.lengths.indices(0).get(sequence) as usize
    }

    /// For a token that is in one.
    pub(super) fn sequence_of(&self, token: usize) -> usize {
        self.q_ends.as_ref().map_or(token, |ends| run_of(ends.indices(0), token))
    }
}

pub(super) fn check_pages(table: &View, lengths: impl Iterator<Item = i64>, cache: &View) -> Result<()> {
    let (pages, page) = (cache.shape()[0], cache.shape()[1]);
    let most = table.width() * page;
    for (sequence, length) in lengths.enumerate() {
        let expected = || format!("0 to {most}, the keys that a row of block_table covers");
        ensure!(
            (0..=most as i64).contains(&length),
            Index,
            "lengths",
            expected(),
            format!("{length} at [{sequence}]")
        );
        for (index, entry) in
            table.indices(sequence).iter().take((length as usize).div_ceil(page.max(1))).enumerate()
        {
            let got = || format!("{entry} at [{sequence}, {index}]");
            ensure!(
                (0..pages as i64).contains(&entry),
                Index,
                "block_table",
                format!("a page below {pages}"),
                got()
            );
        }
    }
    Ok(())
}

/// One token's row of `indices`. The kernels take it for a sequence, whose key `j` is the one at `positions[j]`.
#[derive(Clone, Copy)]
pub(super) struct Picks<'a> {
    pub(super) positions: Indices<'a>,
    /// How many there are, up to the last that is visible.
    pub(super) count: usize,
    /// Whether any before that is not.
    pub(super) hides_any: bool,
    /// The token's own position.
    pub(super) query: i128,
    /// The positions that it can see: from the first, and below the second.
    visible: [i64; 2],
}

impl<'a> Picks<'a> {
    /// For one query of a sequence.
    pub(super) fn new(positions: Indices<'a>, sequence: &Geometry, query: usize) -> Self {
        let visible = sequence.visible_from(query);
        let visible = visible.start as i64..visible.end as i64;
        let is_visible = |key: &usize| visible.contains(&positions.get(*key));
        let count = (0..positions.iter().len()).rfind(is_visible).map_or(0, |last| last + 1);
        Self {
            positions,
            count,
            hides_any: (0..count).filter(is_visible).count() < count,
            query: sequence.position(query),
            visible: [visible.start, visible.end],
        }
    }

    /// `None` if the key is hidden.
    #[inline]
    pub(super) fn visible_position(&self, key: usize) -> Option<usize> {
        let [start, end] = self.visible;
        let position = self.positions.get(key);
        (start..end).contains(&position).then_some(position as usize)
    }
}
