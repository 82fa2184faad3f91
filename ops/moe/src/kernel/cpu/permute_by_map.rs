//! A counting sort in which a lane is an expert: its loops over a row of the map have no branches, so they vectorise.

use opwright_core::{Arena, Context, Result, View, ViewMut, ensure, with_float};
use opwright_simd::{Float, SpanMut, dispatch};

use crate::PermuteByMap;
use crate::tiling::permute_by_map::PermuteByMapTiling;

pub(crate) fn run(
    args: &PermuteByMap<View>,
    outputs: &mut [ViewMut],
    tiling: &PermuteByMapTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [rows, slots, ends, tokens, row_weights] = outputs else {
        unreachable!("the definition has five outputs")
    };
    let cursors = Cursors {
        next_marked: workspace.take(tiling.next_marked),
        next_unmarked: workspace.take(tiling.next_unmarked),
    };
    let used =
        dispatch!(context.token(), |_simd| cursors.number(args, tiling.copy.items, slots, ends.row(0)))?;

    let slots = slots.view();
    context.for_each(tiling.copy, |own_tokens| {
        with_float!(args.x.dtype(), T => for token in own_tokens {
            for (expert, row) in slots.row::<i32>(token).iter().enumerate().filter(|&(_, row)| row >= 0) {
                let row = row as usize;
                // SAFETY: the sort has given this row, and so its element of the others, to this token alone.
                unsafe {
                    rows.claim_row::<T>(row).copy_from(args.x.row(token));
                    tokens.claim_row(0).set(row, token as i32);
                    row_weights.claim_row(0).set(row, weight(args, token, expert));
                }
            }
        })
    });

    if used < args.row_count {
        let tokens = tokens.row::<i32>(0);
        (used..args.row_count).for_each(|row| tokens.set(row, -1));
        row_weights.row::<f32>(0).slice(used..args.row_count).clear();
        context.for_rows(tiling.clear, [rows], |own_rows, [rows]| {
            with_float!(args.x.dtype(), T => (own_rows.start.max(used)..own_rows.end).for_each(|row| rows.row::<T>(row).clear()))
        });
    }
    Ok(())
}

fn weight(args: &PermuteByMap<View>, token: usize, expert: usize) -> f32 {
    args.weights
        .as_ref()
        .map_or(1.0, |weights| with_float!(weights.dtype(), W => weights.get::<W>(token, expert).widen()))
}

/// The next rows of each expert. A token is dropped once its cursor has reached the expert's end.
struct Cursors<'a> {
    next_marked: &'a mut [i32],
    next_unmarked: &'a mut [i32],
}

impl Cursors<'_> {
    /// Writes the slots and the ends, and returns how many rows are used. It writes nothing if they are too many.
    #[inline(always)]
    fn number(
        self,
        args: &PermuteByMap<View>,
        tokens: usize,
        slots: &mut ViewMut,
        ends: SpanMut<i32>,
    ) -> Result<usize> {
        let Self { next_marked, next_unmarked } = self;
        let experts = next_marked.len();

        let counts = &mut *next_unmarked;
        counts.fill(0);
        for token in 0..tokens {
            let marks = args.routing_map.row::<u8>(token).slice(0..counts.len());
            for (expert, count) in counts.iter_mut().enumerate() {
                *count += i32::from(marks.get(expert) != 0);
            }
        }
        let marked = counts.iter().sum::<i32>() as usize;
        let fits = args.drop_and_pad || marked <= args.row_count;
        ensure!(
            fits,
            Index,
            "routing_map",
            format!("at most {} marks, as there are so many rows", args.row_count),
            marked
        );

        let mut end = 0;
        for expert in 0..experts {
            let count = next_unmarked[expert];
            let size = if args.drop_and_pad { (args.row_count / experts) as i32 } else { count };
            next_marked[expert] = end;
            next_unmarked[expert] = end + count.min(size);
            end += size;
            ends.set(expert, end);
        }

        // Cutting every row to one length leaves the loop without bounds checks.
        let next_unmarked = &mut next_unmarked[..experts];
        let ends = ends.slice(0..experts);
        for token in 0..tokens {
            let marks = args.routing_map.row::<u8>(token).slice(0..experts);
            let slots = slots.row::<i32>(token).slice(0..experts);
            for expert in 0..experts {
                let is_marked = marks.get(expert) != 0;
                let (marked, unmarked) = (next_marked[expert], next_unmarked[expert]);
                let row = if is_marked { marked } else { unmarked };
                let is_kept = row < ends.get(expert);
                next_marked[expert] = marked + i32::from(is_kept & is_marked);
                next_unmarked[expert] = unmarked + i32::from(is_kept & !is_marked);
                slots.set(expert, if is_kept { row } else { -1 });
            }
        }
        Ok(end as usize)
    }
}
