//! Products with a weight in a block format: quantising the rows once, and one block of the weight at a time.
//!
//! Each block of MC rows keeps its place among the quantised rows. Within it come the superblocks, and within each of
//! those the rows. So what a block of the weight meets is one run of memory.

use std::ops::Range;

use opwright_core::{Context, ViewMut, with_float};
use opwright_simd::{Float, IntSimd, LANES, Simd, Span, SpanMut, prefetch_far, select_exact};

use super::Operands;
use super::epilogue::Finished;
use super::macrokernel::{Macrokernel, WeightBlock};
use crate::blocks::{BLOCK, Blocks, SUPERBLOCK};
use crate::format::{LINE, PANEL};
use crate::micro::Accumulators;
use crate::micro::blocks::rows::{QuantisedRow, Quantiser};
use crate::micro::blocks::{BlockOperands, TILE_PANELS};
use crate::shape::WeightShape;
use crate::tiling::{NC, Product};

impl Product {
    /// Quantises the rows of every group. Gathered rows are gathered here.
    pub(super) fn quantise_rows(
        &self,
        coding: &Blocks,
        context: &Context,
        operands: &Operands,
        to: &mut [u8],
    ) {
        let weight = &self.problem.weight;
        let len = to.len();
        let to = ViewMut::new(to, &[len]).expect("a slice has its own length");
        context.for_each(self.packing, |own| {
            // SAFETY: each row has places of its own, and only those of this task's rows are written.
            let to = unsafe { to.claim_row::<u8>(0) }.cast::<QuantisedRow>();
            for block in self.blocks_touching(operands, own.clone()) {
                let order = operands.weight.permutation(block.group);
                let Range { start, end } = block.rows;
                let rows = start.max(own.start)..end.min(own.end);
                with_float!(operands.input.dtype(), T => select_exact!(context.token(), |simd| simd.vectorize(
                    #[inline(always)]
                    || {
                        let quantiser = Quantiser::new(simd, coding.scheme());
                        for row in rows {
                            let x = operands.input.bytes(row, 0..weight.inner * size_of::<T>()).cast::<T>();
                            // Gathered rows lie anywhere, and are too short for the hardware to get ahead.
                            let next = operands.input.row((row + 1).min(end - 1)).cast::<T>();
                            for superblock in 0..weight.steps() {
                                for at in (0..SUPERBLOCK).step_by(LINE / size_of::<T>()) {
                                    prefetch_far(next.wrapping_add(superblock * SUPERBLOCK + at));
                                }
                                let values = load_superblock(simd, x, order, superblock * SUPERBLOCK);
                                let at = start * weight.steps() + superblock * (end - start) + row - start;
                                to.set(at, quantiser.quantise(&values));
                            }
                        }
                    }
                )));
            }
        });
    }
}

/// The values from `first` on, in the order of the weight's codes. Those past the end are zero.
#[inline(always)]
fn load_superblock<S: IntSimd, T: Float>(
    simd: S,
    x: Span<T>,
    order: Option<Span<u32>>,
    first: usize,
) -> [S::Vector; LANES] {
    let ks = first..x.len().min(first + SUPERBLOCK);
    let mut copy;
    let mut values = x.slice(ks.clone());
    if order.is_some() || ks.len() < SUPERBLOCK {
        copy = [T::zeroed(); SUPERBLOCK];
        gather(x, order, ks, &mut copy);
        values = Span::from(&copy[..]);
    }
    let values = values.slice(0..SUPERBLOCK);
    let mut vectors = [simd.zero(); LANES];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = values.load(simd, index * LANES);
    }
    vectors
}

#[inline(never)]
fn gather<T: Float>(x: Span<T>, order: Option<Span<u32>>, ks: Range<usize>, to: &mut [T]) {
    let to = &mut to[..ks.len()];
    match order {
        // An index from a damaged weight must not lead outside the row.
        Some(order) => to
            .iter_mut()
            .zip(order.slice(ks).iter())
            .for_each(|(to, k)| *to = x.get((k as usize).min(x.len() - 1))),
        None => SpanMut::from(to).copy_from(x.slice(ks)),
    }
}

impl<'a> Macrokernel<'a> {
    /// The stored bytes of each of a block's panels.
    fn locate_panels<'b>(
        &self,
        coding: &Blocks,
        block: &WeightBlock,
        room: &'b mut [Span<'a, u8>; NC / PANEL],
    ) -> &'b [Span<'a, u8>] {
        let (shape, weight) = (&self.product.problem.weight, &self.operands.weight);
        let bytes = coding.panel_bytes(block.blocks(shape));
        let first = weight.address(block.group, 0, block.steps.start);
        let mut count = 0;
        for (panel, columns) in room.iter_mut().zip(self.panels(block)) {
            assert!(columns.start < shape.columns);
            let start = first.wrapping_add(columns.start / PANEL * weight.panel_stride());
            // SAFETY: these superblocks of this panel lie within the weight.
            *panel = unsafe { Span::from_raw(start, bytes) };
            count += 1;
        }
        &room[..count]
    }

    /// As [`Macrokernel::multiply`]. A step is a superblock.
    pub(super) fn multiply_blocks(
        &mut self,
        coding: &Blocks,
        block: &WeightBlock,
        next: Option<&WeightBlock>,
        finish: &mut dyn FnMut(Finished),
    ) {
        let shape = &self.product.problem.weight;
        let [mut panels, mut next_panels] = [[Span::from(&[][..]); NC / PANEL]; 2];
        let panels = self.locate_panels(coding, block, &mut panels);
        let quantised: &[QuantisedRow] = bytemuck::cast_slice(self.packed_left);
        let operands = BlockOperands {
            coding,
            left: &quantised[block.first_quantised_row(shape.steps(), block.steps.start)..],
            panels,
            blocks: block.blocks(shape),
            next_left: &quantised[block.next_quantised_rows(shape.steps())],
            next_panels: next.map_or(&[], |next| self.locate_panels(coding, next, &mut next_panels)),
        };

        let (height, stride) = (block.rows.len(), block.blocking.stride);
        let sums = &mut self.sums[block.turn * height * stride..][..height * stride];
        if block.steps.start == 0 {
            let used = panels.len().next_multiple_of(TILE_PANELS) * PANEL;
            sums.chunks_exact_mut(stride).for_each(|row| row[..used].fill(0.0));
        }
        let mut sums = Accumulators::new(sums, height, stride);
        let scratch = bytemuck::from_bytes_mut(self.block);
        // SAFETY: the kernels are those of `coding`, and this worker has set up no other.
        unsafe {
            match self.matrix.as_ref().filter(|_| block.blocking.on_matrix_unit) {
                Some(matrix) => matrix.multiply_blocks(&operands, &mut sums, scratch),
                None => (coding.definition.kernels)(self.token).multiply(&operands, &mut sums, scratch),
            }
        }
        if block.steps.end == shape.steps() {
            finish(block.finished(self.product, 0..height, &sums));
        }
    }
}

impl WeightBlock {
    /// The blocks of 32 that it has along K.
    fn blocks(&self, shape: &WeightShape) -> usize {
        (shape.inner.min(self.steps.end * SUPERBLOCK) - self.steps.start * SUPERBLOCK).div_ceil(BLOCK)
    }

    /// Where its rows' superblock number `step` starts, if a row has `all_steps`.
    fn first_quantised_row(&self, all_steps: usize, step: usize) -> usize {
        self.rows.start * all_steps + step * self.rows.len()
    }

    /// The blocks that take turns on these rows each prefetch a share of their next range of K, or else of the first.
    fn next_quantised_rows(&self, all_steps: usize) -> Range<usize> {
        if self.turns == 1 {
            return 0..0;
        }
        let step = if self.steps.end < all_steps { self.steps.end } else { 0 };
        let count = self.blocking.kc.min(all_steps - step) * self.rows.len();
        let share = |turn: usize| self.first_quantised_row(all_steps, step) + count * turn / self.turns;
        share(self.turn)..share(self.turn + 1)
    }
}
