//! Packing a product's rows for a matrix unit, once for all its tasks.
//!
//! Each block of MC rows keeps its place among the rows. Within it come the ranges of K, and within each of
//! those its [micro-panels](crate::micro::left). So what a block of the weight meets is one run of memory.

use std::ops::Range;

use opwright_core::{Context, ViewMut};

use super::{Operands, OutputBlock};
use crate::micro::left::STEP_BYTES;
use crate::micro::{Microkernel, chunks};
use crate::tiling::Product;

impl Product {
    /// Where the packed `rows` of one block are, for some `steps` of the weight that are one range of K.
    pub(super) fn packed_bytes(
        &self,
        kernel: &Microkernel,
        rows: &Range<usize>,
        steps: &Range<usize>,
    ) -> Range<usize> {
        let row_bytes = |steps: usize| kernel.packed_row_bytes(steps * self.growth);
        let block = rows.start * row_bytes(self.problem.weight.steps());
        block + rows.len() * row_bytes(steps.start)..block + rows.len() * row_bytes(steps.end)
    }

    /// Packs the rows of the groups that go to the matrix unit. Gathered rows are gathered here.
    pub(super) fn pack_left(&self, context: &Context, operands: &Operands, packed: &mut [u8]) {
        if self.problem.columns() == 0 {
            return;
        }
        if let Some(coding) = self.problem.weight.blocks() {
            return self.quantise_rows(coding, context, operands, packed);
        }
        let Some(kernel) = &self.matrix else { return };
        let all_steps = self.problem.weight.steps();
        let step_bytes = self.growth * STEP_BYTES;
        let len = packed.len();
        let packed = ViewMut::new(packed, &[len]).expect("a slice has its own length");

        // An item is a range of K, and the micro-panels that start within a run of MR rows.
        let runs = self.problem.rows.div_ceil(kernel.mr);
        context.for_each(self.packing, |items| {
            for range in items.start / runs..items.end.div_ceil(runs) {
                let steps = range * self.kc..all_steps.min((range + 1) * self.kc);
                let own_runs = items.start.saturating_sub(range * runs)..runs.min(items.end - range * runs);
                let starts = own_runs.start * kernel.mr..own_runs.end * kernel.mr;
                let blocks = self.blocks_touching(operands, starts.clone());
                for OutputBlock { rows: block, .. } in blocks.filter(|block| block.blocking.on_matrix_unit) {
                    let bytes = self.packed_bytes(kernel, &block, &steps);
                    let at = |row: usize| bytes.start + (row - block.start) * (bytes.len() / block.len());
                    for rows in chunks(block.clone(), kernel.mr).filter(|rows| starts.contains(&rows.start)) {
                        // SAFETY: only this micro-panel's bytes are kept, and it belongs to this item alone.
                        let to = unsafe { packed.claim_row::<u8>(0) }.slice(at(rows.start)..at(rows.end));
                        let source =
                            |row| operands.input.bytes(row, steps.start * step_bytes..steps.end * step_bytes);
                        kernel.pack_left(context.token(), rows.map(source), to);
                    }
                }
            }
        });
    }

    /// The blocks of rows that have any of `rows`.
    pub(super) fn blocks_touching(
        &self,
        operands: &Operands,
        rows: Range<usize>,
    ) -> impl Iterator<Item = OutputBlock> {
        let first = operands.ends.map_or(0, |ends| ends.partition_point(|&end| end <= rows.start));
        (first..self.problem.weight.groups)
            .take_while(move |&group| operands.group_rows(group).start < rows.end)
            .flat_map(move |group| self.blocks_of(operands, group, 0..0))
            .filter(move |block| block.rows.end > rows.start && block.rows.start < rows.end)
    }
}
