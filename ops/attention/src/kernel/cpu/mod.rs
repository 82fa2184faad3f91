//! Attention on the host processor: an online softmax between two calls of the matrix microkernels.
//!
//! | Module | Job |
//! |---|---|
//! | [`problem`] | finding a unit's keys, a column's query and its mask; what is done to a score |
//! | [`narrow`] | up to 16 columns, as in decoding: keys lie along the lanes and are read in place |
//! | [`wide`] | more columns: queries lie along the lanes, and blocks of keys are copied once for many |
//! | [`finish`] | merging partial results with the sink, and writing a row |

mod finish;
mod narrow;
mod problem;
mod wide;

use std::ops::Range;

use opwright_core::{Arena, Context, Result, View, ViewMut};

use self::finish::{Finisher, Partial, Results};
use self::narrow::Narrow;
use self::problem::Problem;
use self::wide::Wide;
use crate::Attention;
use crate::tiling::{AttentionTiling, Scratch};

pub(crate) fn attention(
    args: &Attention<View>,
    outputs: &mut [ViewMut],
    tiling: &AttentionTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let (problem, results) = (Problem::new(args, tiling.geometry, context.token())?, Results::new(outputs));
    let (columns, chunks, width) =
        (problem.geometry.columns(), tiling.chunks.len(), Partial::width(&problem));
    let partials = workspace.take(tiling.partials);
    let mut slots = workspace.take_slots(tiling.slots);

    let stored = ViewMut::new(partials, &[partials.len() / width, width])?;
    context.for_each_with(tiling.attend, &mut slots, |items, mut slot| {
        let mut finisher = Finisher::new(&problem, &results, tiling, &mut slot);
        for item in items {
            let Item { unit, columns: block, chunk, keys } = Item::new(tiling, item);
            // SAFETY: no other item has this chunk of these columns; with one chunk, these columns at all.
            let emit = &mut |column: usize, partial: Partial| unsafe {
                match tiling.merge {
                    Some(_) => partial.save(stored.claim_row((unit * columns + column) * chunks + chunk)),
                    None => finisher.finish(unit, column, [partial].into_iter()),
                }
            };
            match tiling.scratch {
                Scratch::Narrow(scratch) => {
                    let mut narrow = Narrow::new(&problem, scratch, &mut slot.reborrow());
                    narrow.attend(unit, block, [keys].into_iter(), emit);
                }
                Scratch::Wide(scratch) => {
                    Wide::new(&problem, scratch, &mut slot.reborrow()).attend(unit, block, keys, emit)
                }
            }
        }
    });

    if let Some(merge) = tiling.merge {
        let partials = &*partials;
        context.for_each_with(merge, &mut slots, |items, mut slot| {
            let mut finisher = Finisher::new(&problem, &results, tiling, &mut slot);
            for item in items {
                let saved = partials[item * chunks * width..][..chunks * width].chunks_exact(width);
                // SAFETY: each item is one column of one unit.
                unsafe { finisher.finish(item / columns, item % columns, saved.map(Partial::load)) };
            }
        });
    }
    Ok(())
}

/// One chunk of keys for one block of columns.
struct Item {
    unit: usize,
    columns: Range<usize>,
    chunk: usize,
    keys: Range<usize>,
}

impl Item {
    fn new(tiling: &AttentionTiling, item: usize) -> Self {
        let (chunk, block) = (item % tiling.chunks.len(), item / tiling.chunks.len());
        // Later positions see more keys, so they go first and the last tasks to finish are short.
        let first = (tiling.blocks - 1 - block % tiling.blocks) * tiling.block;
        let columns = first..tiling.geometry.columns().min(first + tiling.block);
        let start = (tiling.chunks.start + chunk) * tiling.chunk;
        let keys =
            overlap(tiling.geometry.visible_to_any(&columns), start..start.saturating_add(tiling.chunk));
        Self { unit: block / tiling.blocks, columns, chunk, keys }
    }
}

/// The keys in both ranges.
#[inline]
fn overlap(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// Cuts `keys` at every multiple of `size`.
fn blocks(keys: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let indices = if keys.is_empty() { 0..0 } else { keys.start / size..keys.end.div_ceil(size) };
    indices.map(move |index| overlap(keys.clone(), index * size..(index + 1) * size))
}
