//! Who sends how many rows to whom, and the rounds that move them.
//!
//! Every rank holds the same table, so each can work out every message, and all see an overflow alike.

use std::ops::Range;

use opwright_comm::Session;
use opwright_core::{Context, Result, View, ViewMut, with_float};
use opwright_simd::{Span, SpanMut};

use crate::tiling::experts::ExpertsTiling;

/// For each rank, where each expert's rows end among those that it dispatches. None is negative or
/// less than the one before it.
#[derive(Clone, Copy)]
pub(super) struct Traffic<'a> {
    ends: &'a [i32],
    ranks: usize,
    experts: usize,
}

impl<'a> Traffic<'a> {
    pub(super) fn new(ends: &'a [i32], ranks: usize) -> Option<Self> {
        let experts = ends.len() / ranks;
        ends.chunks(experts).all(|ends| ends[0] >= 0 && ends.is_sorted()).then_some(Self {
            ends,
            ranks,
            experts,
        })
    }

    fn experts_of(self, rank: usize) -> Range<usize> {
        rank * (self.experts / self.ranks)..(rank + 1) * (self.experts / self.ranks)
    }

    fn rows_for(self, from: usize, experts: Range<usize>) -> Range<usize> {
        let start =
            |expert: usize| expert.checked_sub(1).map_or(0, |before| self.ends[from * self.experts + before]);
        start(experts.start) as usize..start(experts.end) as usize
    }

    /// Which of the rows that `from` dispatches go to `to`.
    pub(super) fn rows(self, from: usize, to: usize) -> Range<usize> {
        self.rows_for(from, self.experts_of(to))
    }

    pub(super) fn dispatched_by(self, rank: usize) -> usize {
        self.rows_for(rank, 0..self.experts).end
    }

    pub(super) fn arriving_at(self, rank: usize) -> usize {
        (0..self.ranks).map(|from| self.rows(from, rank).len()).sum()
    }

    /// Gives each row that arrives at `rank` a place of its own, by expert and then by sender. See
    /// [`ExpertsTiling`] for the two arrays. `ended` is told where each of the rank's experts ends.
    pub(super) fn place(
        self,
        rank: usize,
        starts: &mut [usize],
        arrivals: &mut [u32],
        mut ended: impl FnMut(usize, u32),
    ) {
        starts[0] = 0;
        (0..self.ranks).for_each(|from| starts[from + 1] = starts[from] + self.rows(from, rank).len());
        let mut next = 0;
        for (local, expert) in self.experts_of(rank).enumerate() {
            for (from, start) in starts[..self.ranks].iter().enumerate() {
                let first = self.rows(from, rank).start;
                for row in self.rows_for(from, expert..expert + 1) {
                    (arrivals[start + row - first], next) = (next, next + 1);
                }
            }
            ended(local, next);
        }
    }
}

/// One direction of the traffic: `count(from, to)` rows pass between each pair of ranks.
pub(super) struct Exchange<'a, Count> {
    pub(super) tiling: &'a ExpertsTiling,
    pub(super) context: &'a Context<'a>,
    pub(super) rank: usize,
    pub(super) count: Count,
}

impl<Count: Fn(usize, usize) -> usize> Exchange<'_, Count> {
    /// Row `i` for a rank is row `pick(rank, i)` of `source`. Row `i` from a rank goes to row
    /// `place(rank, i)` of `target`. A round is filled while the one before it travels.
    ///
    /// # Safety
    /// No two rows may have the same place.
    pub(super) unsafe fn run(
        &self,
        session: &mut Session,
        (source, pick): (View, impl Fn(usize, usize) -> usize + Sync),
        (target, place): (&mut ViewMut, impl Fn(usize, usize) -> usize + Sync),
    ) -> Result<()> {
        let (&Self { tiling, context, rank, ref count }, target) = (self, &*target);
        let (ranks, step, size) = (tiling.receipt.ranks, tiling.step, tiling.row_bytes);
        let in_round = |round: usize, from: usize, to: usize| {
            let total = if from == to || size == 0 { 0 } else { count(from, to) };
            total.min(round * step)..total.min((round + 1) * step)
        };
        let pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        let rounds =
            pairs.filter(|(from, to)| from != to).map(|(from, to)| count(from, to).div_ceil(step)).max();
        let rounds = if size == 0 { 0 } else { rounds.unwrap_or(0) };

        let read =
            |to: usize, i: usize| with_float!(source.dtype(), T => source.row::<T>(pick(to, i)).cast::<u8>());
        let write = |from: usize, i: usize, row: Span<u8>| {
            // SAFETY: the target is borrowed exclusively, and this place is this row's alone.
            with_float!(target.dtype(), T => unsafe { target.claim_row::<T>(place(from, i)) }.cast().copy_from(row))
        };
        for round in 0..=rounds {
            if round < rounds {
                let outbox = &mut session.outbox()?[..ranks * step * size];
                for (to, part) in outbox.chunks_mut(step * size).enumerate() {
                    let (rows, mut part) = (in_round(round, rank, to), ViewMut::new(part, &[step, size])?);
                    context.for_rows(tiling.split(rows.len()), [&mut part], |own, [part]| {
                        own.for_each(|i| SpanMut::copy_from(part.row(i), read(to, rows.start + i)));
                    });
                }
                session.post(|from, to| {
                    to * step * size..(to * step + in_round(round, from, to).len()) * size
                })?;
            }
            if round == 0 {
                // This rank's own rows need no message, and are copied while the first round travels.
                context.for_each(tiling.split(count(rank, rank)), |own| {
                    own.for_each(|i| write(rank, i, read(rank, i)))
                });
                continue;
            }
            for (from, part) in session.receive()?.parts().enumerate() {
                let rows = in_round(round - 1, from, rank);
                context.for_each(tiling.split(rows.len()), |own| {
                    own.for_each(|i| write(from, rows.start + i, part[i * size..][..size].into()));
                });
            }
        }
        Ok(())
    }
}
