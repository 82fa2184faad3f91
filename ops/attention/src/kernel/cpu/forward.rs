//! Sharing out the items of the forward pass.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, Slots, View, ViewMut};
use opwright_gemm::tile::Kernel;

use super::decode::Decode;
use super::finish::{Finisher, Partials, Results, merge};
use super::overlap;
use super::prefill::Prefill;
use super::problem::{KvHead, Problem, Sequence};
use crate::host::spec::Lower;
use crate::tiling::forward::{Cut, ForwardTiling, Totals};

const ITEMS: usize = 0;
const MERGED_ROWS: usize = 1;
const PARTIALS: usize = 2;

pub(crate) fn forward<'a>(
    args: &impl Lower<View<'a>>,
    outputs: &mut [ViewMut],
    tiling: &ForwardTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    run(&Problem::new(&args.spec(), &tiling.extents, context.token())?, outputs, tiling, context, workspace)
}

pub(super) fn run(
    problem: &Problem,
    outputs: &mut [ViewMut],
    tiling: &ForwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let results = Results::new(outputs, problem.spare_rows[0].clone());
    let (totals, partials) = (workspace.take(tiling.totals), workspace.take(tiling.partials));
    let (mut slots, room) = (workspace.take_slots(tiling.slots), partials.len() / Partials::width(problem));

    let sequences = problem.sequences.clone();
    let mut first = sequences.start;
    while first < sequences.end {
        let (mut end, mut so_far, mut decode) = (first, [0; 3], true);
        while end < sequences.end {
            let cut = tiling.cut(&problem.geometry(end));
            let own = [cut.items, cut.merged_rows, cut.merged_rows * cut.chunks.len()];
            if end > first && so_far[PARTIALS] + own[PARTIALS] > room {
                break;
            }
            so_far = std::array::from_fn(|index| so_far[index] + own[index]);
            (totals[end], decode, end) = (so_far, decode && cut.decode, end + 1);
        }
        let wave = Wave { problem, results: &results, tiling, first, totals: &totals[first..end] };
        wave.attend(context, decode, partials, &mut slots)?;
        wave.merge(context, partials, &mut slots);
        first = end;
    }
    Ok(())
}

/// Sequences whose partial results fit the workspace together.
#[derive(Clone, Copy)]
struct Wave<'a> {
    problem: &'a Problem<'a>,
    results: &'a Results<'a>,
    tiling: &'a ForwardTiling,
    first: usize,
    totals: &'a [Totals],
}

impl Wave<'_> {
    fn total(&self, what: usize) -> usize {
        self.totals.last().map_or(0, |totals| totals[what])
    }

    /// Cuts a range of items or of merged rows at the ends of sequences. It yields each sequence, its
    /// first partial result, and its part of the range, counted from its own first.
    fn by_sequence(
        &self,
        what: usize,
        mut range: Range<usize>,
    ) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        std::iter::from_fn(move || {
            let index = self.totals.partition_point(|totals| totals[what] <= range.start);
            let end = self.totals.get(index).filter(|_| !range.is_empty())?[what].min(range.end);
            let before = index.checked_sub(1).map_or([0; 3], |before| self.totals[before]);
            let start = std::mem::replace(&mut range.start, end);
            Some((self.first + index, before[PARTIALS], start - before[what]..end - before[what]))
        })
    }

    fn attend(&self, context: &Context, decode: bool, partials: &mut [f32], slots: &mut Slots) -> Result<()> {
        let Self { problem, results, tiling, .. } = *self;
        let width = Partials::width(problem);
        let stored = ViewMut::new(partials, &[partials.len() / width, width])?;
        context.for_each_with(tiling.attend_split(self.total(ITEMS), decode), slots, |items, mut slot| {
            let mut finisher = Finisher::new(problem, results, tiling, &mut slot);
            for (index, first_partial, items) in self.by_sequence(ITEMS, items) {
                let sequence = &problem.sequence(index);
                let cut = tiling.cut(&sequence.geometry);
                let chunks = cut.chunks.len();
                // SAFETY: no other item has this chunk of these query rows; with one chunk, the rows at all.
                let mut emit = |chunk: usize, kv: KvHead, partials: &Partials| unsafe {
                    if chunks == 1 {
                        return finisher.finish(kv, partials);
                    }
                    for (index, query_row) in partials.query_rows.clone().enumerate() {
                        let row = kv.head * sequence.geometry.query_rows() + query_row;
                        partials.save(index, stored.claim_row(first_partial + row * chunks + chunk));
                    }
                };
                let items = items.map(|item| self.item(sequence, &cut, item));
                let mut slot = slot.reborrow();
                match (tiling.decode.filter(|_| cut.decode), &tiling.prefill) {
                    (Some(scratch), _) => {
                        let mut decode = Decode::new(problem, scratch, &mut slot);
                        for Item { heads, query_rows, keys, chunk } in items {
                            let runs = [tiling.decoded_keys(keys)].into_iter();
                            decode.attend(sequence, heads, query_rows, runs, &mut |kv, own| {
                                emit(chunk, kv, own)
                            });
                        }
                    }
                    (_, Some(scratch)) => Kernel::with(problem.token, &scratch.format, |kernel| {
                        let mut prefill = Prefill::new(problem, kernel, scratch, &mut slot);
                        for Item { heads, query_rows, keys, chunk } in items {
                            let kv = KvHead { sequence, head: heads.start };
                            prefill.attend(kv, query_rows, keys, &mut |kv, own| emit(chunk, kv, own));
                        }
                    }),
                    _ => unreachable!("the plan has the scratch of each kernel that a sequence can need"),
                }
            }
        });
        Ok(())
    }

    /// One of a sequence's items, counted from its first.
    fn item(&self, sequence: &Sequence, cut: &Cut, item: usize) -> Item {
        let (block, chunk) = (item / cut.chunks.len(), item % cut.chunks.len());
        let head = block / cut.blocks * cut.heads;
        // Later positions see more keys, so they go first and the last tasks to finish are short.
        let first_row = (cut.blocks - 1 - block % cut.blocks) * self.tiling.block;
        let query_rows = first_row..sequence.geometry.query_rows().min(first_row + self.tiling.block);
        let first_key = (cut.chunks.start + chunk) * cut.chunk;
        Item {
            heads: head..self.tiling.extents.kv_heads.min(head + cut.heads),
            keys: overlap(
                sequence.geometry.visible_to_any(&query_rows),
                first_key..first_key.saturating_add(cut.chunk),
            ),
            query_rows,
            chunk,
        }
    }

    fn merge(&self, context: &Context, partials: &[f32], slots: &mut Slots) {
        let Self { problem, results, tiling, .. } = *self;
        if self.total(MERGED_ROWS) == 0 {
            return;
        }
        let width = Partials::width(problem);
        let split = tiling.merge_split(self.total(MERGED_ROWS), self.total(PARTIALS));
        context.for_each_with(split, slots, |rows, mut slot| {
            let sums = slot.take(tiling.merged).as_flattened_mut();
            let mut finisher = Finisher::new(problem, results, tiling, &mut slot);
            for (index, first_partial, rows) in self.by_sequence(MERGED_ROWS, rows) {
                let sequence = &problem.sequence(index);
                let chunks = tiling.cut(&sequence.geometry).chunks.len();
                let query_rows = sequence.geometry.query_rows();
                for row in rows {
                    let saved = &partials[(first_partial + row * chunks) * width..][..chunks * width];
                    let merged = merge(problem, row % query_rows, saved, sums);
                    // SAFETY: each row is one query row of one KV head.
                    unsafe { finisher.finish(KvHead { sequence, head: row / query_rows }, &merged) };
                }
            }
        });
    }
}

/// What a kernel is given at once.
struct Item {
    /// The prefill kernel takes one.
    heads: Range<usize>,
    query_rows: Range<usize>,
    keys: Range<usize>,
    /// Which of the sequence's chunks has those keys.
    chunk: usize,
}
