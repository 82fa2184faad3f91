//! Backpropagation through time, with checkpoints. A lane is a value feature.
//!
//! A step cannot be undone accurately, so a first pass keeps the state before each chunk of tokens. The chunks are then
//! taken from the last: each is run forward again, and then backward.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, View, ViewMut};
use opwright_simd::{LANES, Simd, Span, SpanMut, Vector, dispatch};

use crate::ScanBackward;
use crate::tiling::scan_backward::ScanBackwardTiling;

pub(crate) fn run(
    args: &ScanBackward<View>,
    outputs: &mut [ViewMut],
    tiling: &ScanBackwardTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let &[tokens, heads, key_size] = args.q.shape() else { unreachable!("q has been checked") };
    let value_size = args.v.width();
    let covered = args.ends.indices(0).check_ends("ends", tokens)?;
    let [by_token @ .., grad_states] = outputs else { unreachable!("there are six outputs") };
    for output in &mut *by_token {
        (covered * heads..tokens * heads).for_each(|row| output.row::<f32>(row).clear());
    }

    let by_token: &[ViewMut; 5] = (&*by_token).try_into().expect("there are six outputs");
    let grad_states = &*grad_states;
    let state_len = key_size * value_size;
    context.for_each_with(tiling.split, &mut workspace.take_slots(tiling.slots), |task, mut slot| {
        let checkpoints = slot.take(tiling.checkpoints);
        let history = slot.take(tiling.history);
        let (state, grad_state) = slot.take(tiling.current).split_at_mut(state_len);
        let state_rows = task.start * key_size..(task.start + 1) * key_size;
        load_state(Some(&args.states), state_rows.clone(), state);
        load_state(args.grad_last_states.as_ref(), state_rows.clone(), grad_state);

        let own = args.ends.indices(0).run(task.start / heads);
        let chunks = own.clone().step_by(tiling.chunk).map(|first| first..own.end.min(first + tiling.chunk));
        let row = |token: usize| token * heads + task.start % heads;
        dispatch!(context.token(), |simd| {
            for (chunk, checkpoint) in chunks.clone().zip(checkpoints.chunks_exact_mut(state_len)) {
                checkpoint.copy_from_slice(state);
                for token in chunk {
                    Step::new(args, row(token)).forward(simd, state, &mut history[..state_len + value_size]);
                }
            }
            for (chunk, state) in chunks.zip(checkpoints.chunks_exact_mut(state_len)).rev() {
                for (token, kept) in chunk.clone().zip(history.chunks_exact_mut(state_len + value_size)) {
                    Step::new(args, row(token)).forward(simd, state, kept);
                }
                for (token, kept) in chunk.zip(history.chunks_exact_mut(state_len + value_size)).rev() {
                    // SAFETY: sequences share no token, so this head of this token is this task's alone.
                    let gradients = by_token.each_ref().map(|output| unsafe { output.claim_row(row(token)) });
                    Step::new(args, row(token)).backward(simd, kept, grad_state, gradients);
                }
            }
        });
        for (row, from) in state_rows.zip(grad_state.chunks_exact(value_size)) {
            // SAFETY: each task has one head of one sequence.
            unsafe { grad_states.claim_row(row) }.copy_from(Span::from(from));
        }
    });
    Ok(())
}

/// Zeros, without a tensor.
fn load_state(tensor: Option<&View>, rows: Range<usize>, state: &mut [f32]) {
    let Some(tensor) = tensor else { return state.fill(0.0) };
    for (row, to) in rows.zip(state.chunks_exact_mut(tensor.width())) {
        SpanMut::from(to).copy_from(tensor.row(row));
    }
}

/// One token of one head.
struct Step<'a> {
    grad: Span<'a, f32>,
    q: Span<'a, f32>,
    k: Span<'a, f32>,
    v: Span<'a, f32>,
    g: Span<'a, f32>,
    /// The decay of the state's first row.
    first_decay: f32,
    beta: Option<f32>,
}

impl<'a> Step<'a> {
    #[inline]
    fn new(args: &ScanBackward<View<'a>>, row: usize) -> Self {
        let [grad, q, k, v, g] =
            [&args.grad, &args.q, &args.k, &args.v, &args.g].map(|tensor| tensor.row::<f32>(row));
        Self {
            grad,
            q,
            k,
            v,
            g,
            first_decay: g.get(0).exp(),
            beta: args.beta.as_ref().map(|beta| beta.get(row, 0)),
        }
    }

    #[inline(always)]
    fn decay(&self, row: usize) -> f32 {
        if self.g.len() == 1 { self.first_decay } else { self.g.get(row).exp() }
    }

    /// Updates the state, and fills a token's part of [`ScanBackwardTiling::history`].
    #[inline(always)]
    fn forward<S: Simd>(&self, simd: S, state: &mut [f32], kept: &mut [f32]) {
        let width = self.v.len();
        let (decayed, residual) = kept.split_at_mut(state.len());
        let residual = SpanMut::from(residual);
        residual.copy_from(self.v);
        for (row, (from, to)) in state.chunks_exact(width).zip(decayed.chunks_exact_mut(width)).enumerate() {
            let to = SpanMut::from(to);
            scale(simd, self.decay(row), Span::from(from), to);
            if self.beta.is_some() {
                add_multiple(simd, *residual, -self.k.get(row), *to, residual);
            }
        }
        for (row, (to, from)) in state.chunks_exact_mut(width).zip(decayed.chunks_exact(width)).enumerate() {
            add_multiple(
                simd,
                Span::from(from),
                self.k.get(row) * self.beta.unwrap_or(1.0),
                *residual,
                SpanMut::from(to),
            );
        }
    }

    /// Takes `grad_state` from after the token to before it.
    #[inline(always)]
    fn backward<S: Simd>(&self, simd: S, kept: &[f32], grad_state: &mut [f32], gradients: [SpanMut<f32>; 5]) {
        let [grad_q, grad_k, grad_v, grad_g, grad_beta] = gradients;
        let width = self.v.len();
        let beta = self.beta.unwrap_or(1.0);
        let (decayed, residual) = kept.split_at(grad_state.len());
        let residual = Span::from(residual);

        // Through the result and the update. `grad_v` first gathers the gradient of `beta * residual`.
        let update_by_grad = beta * dot(simd, residual, self.grad);
        grad_v.clear();
        for (row, (sums, decayed)) in
            grad_state.chunks_exact_mut(width).zip(decayed.chunks_exact(width)).enumerate()
        {
            let sums = SpanMut::from(sums);
            grad_q.set(row, dot(simd, Span::from(decayed), self.grad) + self.k.get(row) * update_by_grad);
            add_multiple(simd, *sums, self.q.get(row), self.grad, sums);
            grad_k.set(row, beta * dot(simd, *sums, residual));
            add_multiple(simd, *grad_v, self.k.get(row), *sums, grad_v);
        }
        grad_beta.set(0, if self.beta.is_some() { dot(simd, *grad_v, residual) } else { 0.0 });
        scale(simd, beta, *grad_v, grad_v);

        // Through what the key recalls, and the decay.
        grad_g.clear();
        for (row, (sums, decayed)) in
            grad_state.chunks_exact_mut(width).zip(decayed.chunks_exact(width)).enumerate()
        {
            let sums = SpanMut::from(sums);
            let decayed = Span::from(decayed);
            if self.beta.is_some() {
                add_multiple(simd, *sums, -self.k.get(row), *grad_v, sums);
                grad_k.set(row, grad_k.get(row) - dot(simd, decayed, *grad_v));
            }
            let own = row.min(grad_g.len() - 1);
            grad_g.set(own, grad_g.get(own) + dot(simd, *sums, decayed));
            scale(simd, self.decay(row), *sums, sums);
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, x: Span<f32>, y: Span<f32>) -> f32 {
    let y = y.slice(0..x.len());
    let mut sum = simd.zero();
    for at in (0..x.len()).step_by(LANES) {
        sum = x.load(simd, at).mul_add(y.load(simd, at), sum);
    }
    sum.reduce_sum()
}

#[inline(always)]
fn scale<S: Simd>(simd: S, factor: f32, x: Span<f32>, to: SpanMut<f32>) {
    let x = x.slice(0..to.len());
    for at in (0..to.len()).step_by(LANES) {
        to.store(simd, at, x.load(simd, at) * simd.splat(factor));
    }
}

/// `to = x + factor * y`.
#[inline(always)]
fn add_multiple<S: Simd>(simd: S, x: Span<f32>, factor: f32, y: Span<f32>, to: SpanMut<f32>) {
    let [x, y] = [x, y].map(|row| row.slice(0..to.len()));
    for at in (0..to.len()).step_by(LANES) {
        to.store(simd, at, y.load(simd, at).mul_add(simd.splat(factor), x.load(simd, at)));
    }
}
