//! Products with a weight in a block format: quantising the rows once, and one block of the weight at a time.
//!
//! Each block of MC rows keeps its place among the quantised rows. Within it come the superblocks, and within each of
//! those the rows. So what a block of the weight meets is one run of memory.

use std::ops::Range;

use opwright_core::{Context, ViewMut, with_float};
use opwright_simd::{Float, IntSimd, LANES, Simd, Span, SpanMut, select_exact};

use super::Operands;
use super::epilogue::Finished;
use super::macrokernel::{Macrokernel, WeightBlock};
use crate::blocks::{BLOCK, Blocks, SUPERBLOCK};
use crate::format::LINE;
use crate::micro::blocks::rows::{QuantisedRow, Quantiser};
use crate::micro::blocks::{BlockPanels, Expanded, Superblocks};
use crate::micro::{Accumulators, Walk};
use crate::tiling::{Product, Route};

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
                            for superblock in 0..weight.steps() {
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

impl Macrokernel<'_> {
    /// As [`Macrokernel::multiply`]. A step is a superblock.
    pub(super) fn multiply_blocks(
        &mut self,
        coding: &Blocks,
        block: &WeightBlock,
        next: Option<&WeightBlock>,
        finish: &mut dyn FnMut(Finished),
    ) {
        let shape = &self.product.problem.weight;
        let kernels = (coding.definition.kernels)(self.token);
        let blocks_in = |steps: &Range<usize>| {
            (shape.inner.min(steps.end * SUPERBLOCK) - steps.start * SUPERBLOCK).div_ceil(BLOCK)
        };
        let (steps, blocks) = (block.steps.len(), blocks_in(&block.steps));
        let is_expanded = block.blocking.route == Route::Expanded;

        let mut starts = block.starts;
        let scales = &mut self.scales[..block.count * steps];
        let expanded: &mut [Expanded] = bytemuck::cast_slice_mut(self.block);
        for (panel, start) in starts[..block.count].iter_mut().enumerate() {
            // SAFETY: `locate` found these superblocks within the weight.
            let bytes = unsafe { Span::from_raw(*start, coding.panel_bytes(blocks)) };
            let superblocks = Superblocks { coding, bytes, blocks };
            kernels.load_scales(superblocks, &mut scales[panel * steps..]);
            if is_expanded {
                kernels.expand(superblocks, &mut expanded[panel * steps..]);
            }
        }
        if is_expanded {
            starts = std::array::from_fn(|panel| expanded.as_ptr().wrapping_add(panel * steps).cast());
        }
        let right = BlockPanels {
            coding,
            starts,
            count: block.count,
            is_expanded,
            blocks,
            scales,
            next: next.map(|next| Walk::straight(next.starts, LINE as isize)),
            next_lines: next.map_or(0, |next| coding.panel_bytes(blocks_in(&next.steps)) / LINE),
        };

        let (height, stride) = (block.rows.len(), block.blocking.stride);
        let first = block.rows.start * shape.steps() + block.steps.start * height;
        let left = &bytemuck::cast_slice(self.packed_left)[first..][..steps * height];
        let mut sums = Accumulators::new(&mut self.sums[block.turn * height * stride..], height, stride);
        // SAFETY: the kernels are those of `coding`, and each panel's codes have just been found or expanded.
        unsafe { kernels.multiply(left, &right, &mut sums, block.start()) };
        if block.steps.end == shape.steps() {
            finish(block.finished(self.product, 0..height, &sums));
        }
    }
}
