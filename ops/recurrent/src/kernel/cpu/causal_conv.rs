//! A lane is a channel. A *window* in scratch memory has a row for each input: the state's L, and then a chunk of
//! tokens. So each sum reads W consecutive rows, and the state after any token is L consecutive rows.

use std::ops::Range;

use opwright_core::{Arena, Context, Element, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, SpanMut, Vector, dispatch};

use super::matrix::{Matrix, MatrixMut};
use super::sequences::{Sequence, Sequences};
use crate::CausalConv;
use crate::tiling::causal_conv::{ConvTiling, UNROLL};

pub(crate) fn run(
    args: &CausalConv<View>,
    outputs: &mut [ViewMut],
    tiling: &ConvTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let uses = workspace.take(tiling.uses);
    let sequences = Sequences::check(args.batch(), args.x.rows(), args.states.shape()[0], uses)?;
    sequences.clear_spare_tokens(&mut outputs[0]);
    let out = &outputs[0];
    // SAFETY: this is the kernel that was given this argument, and it takes it once.
    let states = &unsafe { args.states.updated() };

    context.for_each_with(tiling.split, &mut workspace.take_slots(tiling.slots), |items, mut slot| {
        let transposed = SpanMut::from(slot.take(tiling.transposed));
        let coefficients = SpanMut::from(slot.take(tiling.coefficients));
        let window = SpanMut::from(slot.take(tiling.window));
        let mut loaded = None;
        for item in items {
            let sequence = sequences.get(item % sequences.len());
            let first = item / sequences.len() * tiling.block;
            let channels = first..args.x.width().min(first + tiling.block);
            let block = Block { args, tiling, states, out, channels, coefficients };
            if !sequence.tokens.is_empty() && loaded.replace(first) != Some(first) {
                dispatch!(context.token(), |simd| block.load_coefficients(simd, transposed));
            }
            with_float!(out.dtype(), T => dispatch!(context.token(), |simd| {
                // SAFETY: the sequence has been checked, and these channels of it are this item's alone.
                unsafe { block.convolve::<_, T>(simd, &sequence, window.cast()) }
            }));
        }
    });
    Ok(())
}

/// Some channels of a call.
struct Block<'a> {
    args: &'a CausalConv<View<'a>>,
    tiling: &'a ConvTiling,
    states: &'a ViewMut<'a>,
    out: &'a ViewMut<'a>,
    channels: Range<usize>,
    coefficients: SpanMut<'a, f32>,
}

impl Block<'_> {
    /// A row for the bias, and one for each tap.
    #[inline(always)]
    fn coefficients(&self) -> MatrixMut<'_, f32> {
        MatrixMut::dense(self.coefficients, [1 + self.args.weight.width(), self.tiling.block])
    }

    #[inline(always)]
    fn load_coefficients<S: Simd>(&self, simd: S, scratch: SpanMut<u8>) {
        let CausalConv { weight, bias, .. } = self.args;
        let coefficients = self.coefficients();
        if self.channels.len() < self.tiling.block {
            coefficients.assign(None);
        }
        match bias {
            Some(bias) => with_float!(bias.dtype(), T => {
                coefficients.row(0).convert_from(simd, bias.row::<T>(0).slice(self.channels.clone()))
            }),
            None => coefficients.row(0).clear(),
        }
        with_float!(weight.dtype(), T => {
            let taps = MatrixMut::<T>::dense(scratch.cast(), [weight.width(), self.channels.len()]);
            taps.copy_from(Matrix::of(weight, []).rows(self.channels.clone()).transposed());
            for tap in 0..weight.width() {
                coefficients.row(1 + tap).convert_from(simd, *taps.row(tap));
            }
        });
    }

    /// # Safety
    /// No other thread may have these channels of this sequence, which must come from [`Sequences`].
    #[inline(always)]
    unsafe fn convolve<S: Simd, T: Float + Element>(&self, simd: S, sequence: &Sequence, window: SpanMut<T>) {
        let state = |slot| {
            // SAFETY: no other sequence writes this one's slots, or reads those that it writes.
            unsafe { MatrixMut::<T>::claim(self.states, [slot]) }.rows(self.channels.clone()).transposed()
        };
        let initial = sequence.initial_slot.map(|slot| *state(slot));
        if sequence.tokens.is_empty() {
            return sequence.final_slot.map_or((), |slot| state(slot).assign(initial));
        }
        // SAFETY: only this sequence's tokens are written.
        let out = unsafe { MatrixMut::<T>::claim(self.out, []) }.columns(self.channels.clone());
        let x = Matrix::<T>::of(&self.args.x, []).columns(self.channels.clone());

        let history = self.states.width();
        let padded = MatrixMut::dense(window, [history + self.tiling.chunk, self.tiling.block]);
        if self.channels.len() < self.tiling.block {
            padded.assign(None);
        }
        let window = padded.columns(0..self.channels.len());
        window.rows(0..history).assign(initial);
        for first in sequence.tokens.clone().step_by(self.tiling.chunk) {
            let count = self.tiling.chunk.min(sequence.tokens.end - first);
            window.rows(history..history + count).copy_from(x.rows(first..first + count));
            for (token, end) in (first..first + count).zip(history + 1..) {
                self.sum(simd, *padded.rows(end - self.args.weight.width()..end), out.row(token));
                if let Some(slot) = sequence.slot_after(token) {
                    state(slot).copy_from(*window.rows(end - history..end));
                }
            }
            let is_last = first + count == sequence.tokens.end;
            let next = if is_last { sequence.final_slot.map(state) } else { Some(window.rows(0..history)) };
            if let Some(next) = next {
                next.copy_from(*window.rows(count..count + history));
            }
        }
    }

    /// One token's results, from its W inputs.
    #[inline(always)]
    fn sum<S: Simd, T: Float + Element>(&self, simd: S, inputs: Matrix<T>, out: SpanMut<T>) {
        let activation = self.args.activation;
        let [taps, _] = inputs.extents();
        for at in (0..out.len()).step_by(UNROLL) {
            let coefficients = self.coefficients().columns(at..at + UNROLL);
            let inputs = inputs.columns(at..at + UNROLL);
            let mut sums = [simd.zero(); UNROLL / LANES];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = coefficients.load(simd, 0, index * LANES);
            }
            for tap in 0..taps {
                for (index, sum) in sums.iter_mut().enumerate() {
                    let weight = coefficients.load(simd, 1 + tap, index * LANES);
                    *sum = weight.mul_add(inputs.load(simd, tap, index * LANES), *sum);
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                let result = match activation {
                    Some(activation) => activation.apply(simd, sum),
                    None => sum,
                };
                out.store(simd, at + index * LANES, result);
            }
        }
    }
}
