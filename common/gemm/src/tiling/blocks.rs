//! The tiling of a product whose weight is in a block format. A step is a superblock.

use opwright_core::{Hardware, Split, Work, WorkspaceLayout};

use super::tasks::TaskShape;
use super::{Blocking, MEMORY_BOUND_ROWS, NC, Problem, Product, Route, Scratch};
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
        let scratch = Scratch {
            combined: slot.reserve(&[problem.combined_rows.unwrap_or(0), tasks.columns]),
            sums: slot.reserve(&[tasks.mc, NC]),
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

    /// All the kernels of a block format give the same bits, so the choice may rest on the rows at hand. They decode a
    /// superblock at a time, and KC only keeps many rows in the cache.
    pub(super) fn blocking_of_blocks(&self, matrix: Option<&Microkernel>, rows: usize) -> Blocking {
        let kernel = matrix.unwrap_or(&self.vector);
        let is_memory_bound = rows <= MEMORY_BOUND_ROWS;
        let (nr, stride) = match self.problem.widest_block(kernel) {
            // Memory idles between two blocks, which costs one row a tenth of its time if they are narrow.
            _ if matrix.is_none() && !self.problem.up_straddles_panels() => {
                (NC >> usize::from(self.problem.gated), NC)
            }
            (nr, stride) => (nr.min(self.tasks.nr), stride),
        };
        Blocking {
            route: Route::Codes,
            on_matrix_unit: matrix.is_some(),
            kc: if is_memory_bound && matrix.is_none() { usize::MAX } else { kernel.max_kc },
            nr,
            stride,
            turns: if is_memory_bound { 1 } else { NC / stride },
        }
    }
}
