//! Weighted sums over windows of tokens, and their gradients. One head's sums stay in the first-level cache, in `f32`.

use std::ops::Range;

use opwright_core::{Arena, Context, Indices, Result, Split, View, ViewMut, ensure, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Token, Vector, dispatch};

use super::block_sparse::{claim, share};
use super::cache::Cache;
use super::gather::Gather;
use super::paged::check_pages;
use super::tokens::run_of;
use super::write_cache::store_rounded;
use crate::tiling::window_pool::PoolTiling;
use crate::{PagedWindowPool, WindowPool, WindowPoolBackward};

/// The windows of any sequence.
#[derive(Clone, Copy)]
struct Windows<'a> {
    token: Token,
    size: usize,
    stride: usize,
    /// `[heads, size]`.
    weights: &'a [f32],
}

impl<'a> Windows<'a> {
    /// Transposes and widens the weight into `to`.
    fn new(weight: &View, stride: usize, to: &'a mut [f32], token: Token) -> Self {
        let size = weight.shape()[0];
        with_float!(weight.dtype(), T => for (head, row) in to.chunks_exact_mut(size).enumerate() {
            row.iter_mut().enumerate().for_each(|(place, to)| *to = weight.get::<T>(place, head).widen());
        });
        Self { token, size, stride, weights: to }
    }

    /// How many lie within a sequence's first so many tokens.
    fn within(&self, tokens: usize) -> usize {
        tokens.checked_sub(self.size).map_or(0, |last| last / self.stride + 1)
    }

    /// Checks the `ends` of some `tokens`, writes those of their windows, and returns the last.
    fn count(&self, ends: Indices, tokens: usize, window_ends: &mut [usize]) -> Result<usize> {
        ends.check_ends("ends", tokens)?;
        let mut count = 0;
        for (sequence, end) in window_ends.iter_mut().enumerate() {
            count += self.within(ends.run(sequence).len());
            *end = count;
        }
        Ok(count)
    }

    /// Writes the weighted sum of one head's window from the token `first` on. `sums` has whole vectors.
    fn pool(&self, tokens: &Cache, head: usize, first: usize, sums: SpanMut<f32>) {
        let weights = &self.weights[head * self.size..][..self.size];
        sums.clear();
        with_float!(tokens.dtype, T => dispatch!(self.token, |simd| {
            for (row, &weight) in tokens.bytes(head, first..first + self.size).zip(weights) {
                for at in (0..sums.len()).step_by(LANES) {
                    let term = row.cast::<T>().load(simd, at);
                    sums.store(simd, at, term.mul_add(simd.splat(weight), sums.load(simd, at)));
                }
            }
        }))
    }
}

/// The first window of a sequence.
fn first_window(window_ends: &[usize], sequence: usize) -> usize {
    sequence.checked_sub(1).map_or(0, |before| window_ends[before])
}

pub(crate) fn forward(
    args: &WindowPool<View>,
    outputs: &mut [ViewMut],
    tiling: &PoolTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let WindowPool { x, rows, stride, .. } = *args;
    let windows = Windows::new(&args.weight, stride, workspace.take(tiling.weights), context.token());
    let window_ends = workspace.take(tiling.window_ends);
    let count = windows.count(args.ends.indices(0), x.shape()[0], window_ends)?;
    ensure!(count <= rows, Value, "rows", format!("at least the {count} windows of the sequences"), rows);

    let heads = x.shape()[1];
    let mut slots = workspace.take_slots(tiling.slots);
    context.for_tiles_with(tiling.split, heads, [&mut outputs[0]], &mut slots, |rows, [out], mut slot| {
        let sums = SpanMut::from(slot.take(tiling.sums).as_flattened_mut());
        for window in rows.start / heads..rows.end / heads {
            if window >= count {
                with_float!(x.dtype(), T => (0..heads).for_each(|head| out.row::<T>(window * heads + head).clear()));
                continue;
            }
            let sequence = window_ends.partition_point(|&end| end <= window);
            let tokens = Cache::packed(&x, args.ends.indices(0).run(sequence));
            let first = (window - first_window(window_ends, sequence)) * stride;
            // One head's rows are a few lines here and there, so the next window's new ones are asked for.
            let next = first.saturating_add(stride);
            let new_tokens = next.max(first + windows.size)..next.saturating_add(windows.size);
            for head in 0..heads {
                tokens.prefetch(&(head..head + 1), new_tokens.clone());
                windows.pool(&tokens, head, first, sums);
                with_float!(x.dtype(), T => dispatch!(context.token(), |simd| {
                    out.row::<T>(window * heads + head).convert_from(simd, *sums)
                }));
            }
        }
    });
    Ok(())
}

pub(crate) fn paged(
    args: &PagedWindowPool<View>,
    _: &mut [ViewMut],
    tiling: &PoolTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let PagedWindowPool { cache, block_table, lengths, stride, .. } = args;
    check_pages(block_table, lengths.indices(0).iter(), cache)?;
    let windows = Windows::new(&args.weight, *stride, workspace.take(tiling.weights), context.token());
    let writers = find_writers(args, windows.size, workspace.take(tiling.writers))?;
    if args.pooled.is_empty() {
        return Ok(());
    }

    // SAFETY: this is the kernel that was given the argument, and it takes it once.
    let pooled = unsafe { args.pooled.updated() };
    let heads = cache.shape()[2];
    let split = Split { items: writers.len(), tasks: tiling.split.tasks.min(writers.len()), ..tiling.split };
    context.for_each_with(split, &mut workspace.take_slots(tiling.slots), |items, mut scratch| {
        let sums = SpanMut::from(scratch.take(tiling.sums).as_flattened_mut());
        let gathered = SpanMut::from(scratch.take(tiling.gathered));
        for item in items {
            let [slot, sequence] = writers[item];
            if writers.get(item + 1).is_some_and(|&[next, _]| next == slot) {
                continue;
            }
            let length = lengths.indices(0).get(sequence) as usize;
            let window = length - windows.size..length;
            let tokens = Cache::paged(cache, block_table.indices(sequence), None, length);
            for head in 0..heads {
                let dense = if cache.has_dense_rows() {
                    tokens
                } else {
                    Gather {
                        token: context.token(),
                        head,
                        block: window.clone(),
                        dtype: cache.dtype(),
                        room: gathered,
                    }
                    .join(&tokens, None)
                };
                windows.pool(&dense, head, window.start, sums);
                with_float!(cache.dtype(), T => dispatch!(context.token(), |simd| {
                    // SAFETY: only the last sequence that names the slot writes it.
                    let to = unsafe { pooled.claim_strided_row::<T>(slot * heads + head) };
                    store_rounded(simd, *sums.slice(0..cache.width()), to);
                }));
            }
        }
    });
    Ok(())
}

/// The checked slot and the number of each sequence that has a window to write, in ascending order.
fn find_writers<'w>(
    args: &PagedWindowPool<View>,
    window: usize,
    to: &'w mut [[usize; 2]],
) -> Result<&'w [[usize; 2]]> {
    let capacity: usize = args.pooled.shape()[..args.pooled.rank() - 2].iter().product();
    let mut count = 0;
    for (sequence, (length, slot)) in
        args.lengths.indices(0).iter().zip(args.slots.indices(0).iter()).enumerate()
    {
        let is_complete =
            (length as usize).checked_sub(window).is_some_and(|first| first.is_multiple_of(args.stride));
        if is_complete && slot != -1 {
            let expected = || format!("a slot below {capacity}, or -1");
            ensure!(
                (0..capacity as i64).contains(&slot),
                Index,
                "slots",
                expected(),
                format!("{slot} at [{sequence}]")
            );
            to[count] = [slot as usize, sequence];
            count += 1;
        }
    }
    to[..count].sort_unstable();
    Ok(&to[..count])
}

pub(crate) fn backward(
    args: &WindowPoolBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &PoolTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [grad_x, grad_weight] = outputs else { unreachable!("it has two outputs") };
    let &[tokens, heads, _] = args.x.shape() else { unreachable!("it has been checked") };
    let windows = Windows::new(&args.weight, args.stride, workspace.take(tiling.weights), context.token());
    let window_ends = workspace.take(tiling.window_ends);
    let count = windows.count(args.ends.indices(0), tokens, window_ends)?;
    let expected = || format!("a row for each of the sequences' {count} windows");
    ensure!(count <= args.grad.shape()[0], Shape, "grad", expected(), args.grad.layout());

    let len = args.weight.len();
    let partials = workspace.take(tiling.partials);
    partials.fill(0.0);
    let shared = share(partials)?;
    let mut slots = workspace.take_slots(tiling.slots);
    // Heads with no features add nothing, however many windows there are.
    let split = if args.x.is_empty() { Split::each(0, 1) } else { tiling.split };
    context.for_tiles_with(
        split,
        tiling.chunk.saturating_mul(heads),
        [grad_x],
        &mut slots,
        |rows, [grad_x], mut slot| {
            let sums = SpanMut::from(slot.take(tiling.sums).as_flattened_mut());
            for token in rows.start / heads..rows.end / heads {
                let chunk = token / tiling.chunk;
                // SAFETY: a task has whole chunks.
                let partial: &mut [f32] = unsafe { claim(&shared, chunk * len..(chunk + 1) * len) };
                let member = Member::new(&windows, args.ends.indices(0), window_ends, token);
                with_float!(args.x.dtype(), T => dispatch!(context.token(), |simd| for head in 0..heads {
                    let x = args.x.row::<T>(token * heads + head);
                    sums.clear();
                    for (window, place) in member.places(windows.stride) {
                        let at = head * windows.size + place;
                        let grad = args.grad.row::<T>(window * heads + head);
                        partial[at] += add_and_dot(simd, grad, windows.weights[at], x, sums);
                    }
                    grad_x.row::<T>(token * heads + head).convert_from(simd, *sums);
                }));
            }
        },
    );

    with_float!(grad_weight.dtype(), T => for at in 0..len {
        let sum = partials.iter().skip(at).step_by(len).fold(0.0, |sum, term| sum + term);
        grad_weight.row::<T>(at % windows.size).set(at / windows.size, T::narrow(sum));
    });
    Ok(())
}

/// The windows that have one token.
#[derive(Default)]
struct Member {
    /// Counted within its sequence, as its `position` is.
    windows: Range<usize>,
    position: usize,
    /// Those of the earlier sequences.
    earlier: usize,
}

impl Member {
    fn new(windows: &Windows, ends: Indices, window_ends: &[usize], token: usize) -> Self {
        let sequence = run_of(ends, token);
        let Some(end) = window_ends.get(sequence) else { return Self::default() };
        let earlier = first_window(window_ends, sequence);
        let position = token - ends.run(sequence).start;
        Self {
            windows: windows.within(position)..(position / windows.stride + 1).min(end - earlier),
            position,
            earlier,
        }
    }

    /// The number of each among all windows, and the token's place in it.
    #[inline(always)]
    fn places(&self, stride: usize) -> impl Iterator<Item = (usize, usize)> {
        self.windows.clone().map(move |window| (self.earlier + window, self.position - window * stride))
    }
}

/// Adds `weight * grad` to `sums`, and returns `grad . x`.
#[inline(always)]
fn add_and_dot<S: Simd, T: Float>(
    simd: S,
    grad: Span<T>,
    weight: f32,
    x: Span<T>,
    sums: SpanMut<f32>,
) -> f32 {
    let mut dot = simd.zero();
    for at in (0..grad.len()).step_by(LANES) {
        let grad = grad.load(simd, at);
        sums.store(simd, at, grad.mul_add(simd.splat(weight), sums.load(simd, at)));
        dot = grad.mul_add(x.load(simd, at), dot);
    }
    dot.reduce_sum()
}
