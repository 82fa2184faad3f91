//! One block of a weight in a block format, on a matrix unit. Its rows lie as [`super::blocks`] leaves them.

use std::ops::Range;

use opwright_simd::Span;

use super::epilogue::Finished;
use super::macrokernel::{Macrokernel, WeightBlock};
use crate::blocks::{BLOCK, Blocks, SUPERBLOCK};
use crate::format::LINE;
use crate::micro::blocks::matrix::BlockOperands;
use crate::micro::blocks::rows::QuantisedRow;
use crate::micro::{Accumulators, Walk};

impl Macrokernel<'_> {
    /// As [`Macrokernel::multiply_blocks`].
    pub(super) fn multiply_blocks_on_matrix_unit(
        &mut self,
        coding: &Blocks,
        block: &WeightBlock,
        next: Option<&WeightBlock>,
        finish: &mut dyn FnMut(Finished),
    ) {
        let shape = &self.product.problem.weight;
        let blocks_in = |steps: &Range<usize>| {
            (shape.inner.min(steps.end * SUPERBLOCK) - steps.start * SUPERBLOCK).div_ceil(BLOCK)
        };
        let blocks = blocks_in(&block.steps);
        // SAFETY: `locate` found these superblocks within the weight.
        let panels = block.starts.map(|start| unsafe { Span::from_raw(start, coding.panel_bytes(blocks)) });

        let height = block.rows.len();
        let quantised: &[QuantisedRow] = bytemuck::cast_slice(self.packed_left);
        let rows_at = |step: usize| block.rows.start * shape.steps() + step * height;
        // The blocks that take turns on these rows each prefetch a share of their next range of K, or else the first.
        let next_step = if block.steps.end < shape.steps() { block.steps.end } else { 0 };
        let next_rows = match block.turns {
            1 => 0,
            _ => block.blocking.kc.min(shape.steps() - next_step) * height,
        };
        let share = |turn: usize| rows_at(next_step) + next_rows * turn / block.turns;

        let operands = BlockOperands {
            coding,
            left: &quantised[rows_at(block.steps.start)..],
            panels: &panels[..block.count],
            blocks,
            next_left: &quantised[share(block.turn)..share(block.turn + 1)],
            next_right: next.map(|next| Walk::straight(next.starts, LINE as isize)),
            next_lines: next.map_or(0, |next| coding.panel_bytes(blocks_in(&next.steps)) / LINE),
        };
        let stride = block.blocking.stride;
        let mut sums = Accumulators::new(&mut self.sums[block.turn * height * stride..], height, stride);
        let matrix = self.matrix.as_ref().expect("the block is on the matrix unit");
        // SAFETY: the plan chose the kernel for `coding`, and it is the only one that this worker has set up.
        unsafe { matrix.multiply_blocks(&operands, &mut sums, block.start(), self.block) };
        if block.steps.end == shape.steps() {
            finish(block.finished(self.product, 0..height, &sums));
        }
    }
}
