//! The tiling of a product whose weight is in a block format. A step is a superblock.

use opwright_core::{Hardware, Split, Work, WorkspaceLayout};

use super::tasks::TaskShape;
use super::{Problem, Product, Scratch};
use crate::blocks::Blocks;
use crate::micro::Microkernel;
use crate::micro::blocks::BlockScratch;
use crate::micro::blocks::rows::QuantisedRow;

impl Product {
    pub(super) fn of_blocks(
        problem: Problem,
        coding: &Blocks,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Self {
        let Problem { rows, weight, .. } = problem;
        let vector = Microkernel::blocks(hardware.isa);
        let matrix = Microkernel::matrix_for_blocks(hardware.isa, coding.scheme());
        let matrix = matrix.filter(|matrix| rows >= matrix.min_rows);
        let few_rows = matrix.map_or(usize::MAX, |matrix| matrix.min_rows - 1);
        let tasks = TaskShape::new(&problem, &vector, matrix.as_ref(), hardware);

        let mut slot = WorkspaceLayout::default();
        let sums = [vector, matrix.unwrap_or(vector)].map(|kernel| tasks.sums(&problem, &kernel));
        let scratch = Scratch {
            combined: slot.reserve(&[problem.combined_rows.unwrap_or(0), tasks.columns]),
            sums: slot.reserve(&[sums[0].max(sums[1])]),
            block: slot.reserve(&[size_of::<BlockScratch>()]),
            widened: slot.reserve(&[0]),
            widened_stride: 0,
        };
        let overrun = matrix.map_or(0, |matrix| matrix.row_multiple - 1);
        let quantised_rows = rows.saturating_mul(weight.steps()).saturating_add(overrun);
        let quantising = Work::bytes(rows.saturating_mul(weight.inner).saturating_mul(8));
        Self {
            problem,
            isa: hardware.isa,
            vector,
            matrix,
            few_rows,
            growth: 1,
            kc: vector.max_kc,
            tasks,
            block_ends: workspace.reserve(&[weight.groups]),
            packed_left: workspace.reserve(&[quantised_rows, size_of::<QuantisedRow>()]),
            packing: Split::even(rows, quantising, hardware),
            slots: workspace.reserve_slots(tasks.workers, slot),
            scratch,
        }
    }
}
