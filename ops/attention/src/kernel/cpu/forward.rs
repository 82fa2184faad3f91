//! Sharing out the items of the forward pass.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, Slots, View, ViewMut};
use opwright_gemm::tile::Kernel;

use super::decode::Decode;
use super::finish::{Finisher, Partial, Results};
use super::overlap;
use super::prefill::Prefill;
use super::problem::{KvHead, Problem};
use crate::host::spec::Lower;
use crate::tiling::forward::{ForwardTiling, Totals};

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
    let (mut slots, room) = (workspace.take_slots(tiling.slots), partials.len() / Partial::width(problem));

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
        let stored =
            ViewMut::new(partials, &[partials.len() / Partial::width(problem), Partial::width(problem)])?;
        context.for_each_with(tiling.attend_split(self.total(ITEMS), decode), slots, |items, mut slot| {
            let mut finisher = Finisher::new(problem, results, tiling, &mut slot);
            for (index, first_partial, items) in self.by_sequence(ITEMS, items) {
                let sequence = &problem.sequence(index);
                let (cut, all) = (tiling.cut(&sequence.geometry), sequence.geometry.query_rows());
                for item in items {
                    let (chunk, block) = (item % cut.chunks.len(), item / cut.chunks.len());
                    let (head, start) =
                        (block / cut.blocks * cut.heads, (cut.chunks.start + chunk) * cut.chunk);
                    // Later positions see more keys, so they go first and the last tasks to finish are short.
                    let first = (cut.blocks - 1 - block % cut.blocks) * tiling.block;
                    let query_rows = first..all.min(first + tiling.block);
                    let keys = overlap(
                        sequence.geometry.visible_to_any(&query_rows),
                        start..start.saturating_add(cut.chunk),
                    );
                    // SAFETY: no other item has this chunk of these query rows; with one chunk, the rows at all.
                    let emit = &mut |kv: KvHead, query_row: usize, partial: Partial| unsafe {
                        match cut.chunks.len() {
                            1 => finisher.finish(kv, query_row, [partial].into_iter()),
                            chunks => partial.save(
                                stored
                                    .claim_row(first_partial + (kv.head * all + query_row) * chunks + chunk),
                            ),
                        }
                    };
                    match (tiling.decode.filter(|_| cut.decode), &tiling.prefill) {
                        (Some(scratch), _) => {
                            let heads = head..tiling.extents.kv_heads.min(head + cut.heads);
                            Decode::new(problem, scratch, &mut slot.reborrow()).attend(
                                sequence,
                                heads,
                                query_rows,
                                [tiling.decoded_keys(keys)].into_iter(),
                                emit,
                            );
                        }
                        (_, Some(scratch)) => Kernel::with(problem.token, &scratch.format, |kernel| {
                            let mut slot = slot.reborrow();
                            let mut prefill = Prefill::new(problem, kernel, scratch, &mut slot);
                            prefill.attend(KvHead { sequence, head }, query_rows, keys, emit);
                        }),
                        _ => unreachable!("the plan has the scratch of each kernel that a sequence can need"),
                    }
                }
            }
        });
        Ok(())
    }

    fn merge(&self, context: &Context, partials: &[f32], slots: &mut Slots) {
        let (Self { problem, results, tiling, .. }, width) = (*self, Partial::width(self.problem));
        if self.total(MERGED_ROWS) == 0 {
            return;
        }
        context.for_each_with(
            tiling.merge_split(self.total(MERGED_ROWS), self.total(PARTIALS)),
            slots,
            |rows, mut slot| {
                let mut finisher = Finisher::new(problem, results, tiling, &mut slot);
                for (index, first_partial, rows) in self.by_sequence(MERGED_ROWS, rows) {
                    let sequence = &problem.sequence(index);
                    let (chunks, query_rows) =
                        (tiling.cut(&sequence.geometry).chunks.len(), sequence.geometry.query_rows());
                    for row in rows {
                        let saved = partials[(first_partial + row * chunks) * width..][..chunks * width]
                            .chunks_exact(width);
                        // SAFETY: each row is one query row of one KV head.
                        unsafe {
                            finisher.finish(
                                KvHead { sequence, head: row / query_rows },
                                row % query_rows,
                                saved.map(Partial::load),
                            )
                        };
                    }
                }
            },
        );
    }
}
