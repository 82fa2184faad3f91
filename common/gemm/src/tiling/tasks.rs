//! The size of a product's tasks: large enough to reuse their operands, and small enough to keep every thread busy.

use opwright_core::{Hardware, Work};

use super::{MEMORY_BOUND_ROWS, NC, Problem};
use crate::format::PANEL;
use crate::micro::Microkernel;

/// The fewest tasks for each worker that still even out.
const FEWEST_TASKS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskShape {
    /// The most rows in a task.
    pub(crate) mc: usize,
    /// Output columns in a task.
    pub(crate) columns: usize,
    /// The most output columns in a block of the weight.
    pub(super) nr: usize,
    pub(crate) workers: usize,
}

impl TaskShape {
    pub(super) fn new(
        problem: &Problem,
        vector: &Microkernel,
        matrix: Option<&Microkernel>,
        hardware: &Hardware,
    ) -> Self {
        let work = problem.work(vector.flops_per_cycle / matrix.unwrap_or(vector).flops_per_cycle);
        let workers = hardware.workers(work);
        // The sums take a quarter of the cache.
        let sums_in_cache = hardware.cache / 4 / size_of::<f32>();
        let mc = (sums_in_cache / NC).max(MEMORY_BOUND_ROWS).min(problem.rows.max(1));
        let (nr, stride) = problem.widest_block(vector);
        let mut shape = Self { mc, columns: nr, nr, workers };

        // Narrow blocks and short ones cost speed, so they come only once threads would sit idle.
        while shape.has_fewer_tasks_than(2, problem) && shape.mc >= 2 * MEMORY_BOUND_ROWS {
            shape.mc = shape.mc.div_ceil(2);
        }
        while shape.has_fewer_tasks_than(2, problem) && shape.nr > PANEL {
            shape.nr /= 2;
            shape.columns = shape.nr;
        }
        if let Some(matrix) = matrix {
            // Every task reads all its rows of the input, so narrow tasks would keep a matrix unit waiting for memory.
            // It gets NC columns, or for a few rows eight columns a row.
            let rows = problem.typical_rows().min(shape.mc);
            shape.widen((8 * rows).next_power_of_two().min(NC), matrix, problem);
        } else if problem.weight.blocks().is_some() && problem.typical_rows() <= vector.mr {
            // A few rows read a block format fastest in long streams, which end with the task's columns.
            shape.widen(NC, vector, problem);
        }

        // A task should take about 100,000 cycles.
        let cycles = (work.bytes / 8.0).max(work.flops / 64.0) / workers as f64;
        let wanted =
            if workers == 1 { 1 } else { workers * ((cycles / 1e5) as usize).clamp(FEWEST_TASKS, 32) };
        let all_blocks = problem.columns().max(1).div_ceil(shape.nr);
        let mut blocks =
            (all_blocks / wanted.div_ceil(shape.row_tasks(problem))).max(shape.columns / shape.nr);
        if let Some(combined_rows) = problem.combined_rows {
            // The totals take another quarter. A matrix unit loses more by reading its rows again than by finding
            // the totals in the next cache, so its tasks may have twice that, and always two blocks.
            let least = 1 + usize::from(matrix.is_some());
            blocks = blocks.min(least * (sums_in_cache / stride / combined_rows.max(1)).max(1));
        }
        if blocks > NC / stride && blocks < all_blocks {
            blocks -= blocks % (NC / stride);
        }
        shape.columns = blocks * shape.nr;
        Self { workers: workers.min(shape.count(problem)), ..shape }
    }

    /// Starts from so many columns of the weight. While there are too few tasks, it halves their rows or their
    /// columns, whichever are more.
    fn widen(&mut self, columns: usize, kernel: &Microkernel, problem: &Problem) {
        let halves = 1 + usize::from(problem.gated);
        let rows = |mc: usize| problem.typical_rows().min(mc);
        self.columns = (columns / halves).max(self.nr);
        while self.has_fewer_tasks_than(FEWEST_TASKS, problem) && self.columns > self.nr {
            if problem.combined_rows.is_none() && rows(self.mc) > (self.columns * halves).max(2 * kernel.mr) {
                self.mc = self.mc.div_ceil(2);
            } else {
                self.columns /= 2;
            }
        }
    }

    fn row_tasks(&self, problem: &Problem) -> usize {
        match problem.combined_rows {
            Some(_) => 1,
            None => problem.rows.div_ceil(self.mc).max(problem.busy_groups()),
        }
    }

    fn count(&self, problem: &Problem) -> usize {
        self.row_tasks(problem).saturating_mul(problem.columns().max(1).div_ceil(self.columns))
    }

    /// Whether there are several workers, and fewer tasks than this for each.
    fn has_fewer_tasks_than(&self, each: usize, problem: &Problem) -> bool {
        self.workers > 1 && self.count(problem) < each * self.workers
    }
}

impl Problem {
    /// [`Hardware::workers`] reckons with vector kernels, so an operation counts as `flop_cost` of theirs.
    fn work(&self, flop_cost: f64) -> Work {
        let elements = self.weight.columns as f64 * self.weight.inner.max(1) as f64;
        // Decoding a code costs about as much as reading a byte.
        let size = if self.weight.coding.is_some() { 1 } else { self.weight.dtype.size() };
        let bytes = elements * (size * self.busy_groups()) as f64;
        Work { bytes, flops: 2.0 * elements * self.rows as f64 * flop_cost }
    }
}
