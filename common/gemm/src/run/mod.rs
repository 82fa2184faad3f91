//! Running a tiled product: its tasks, and what each does with its sums.

mod blocks;
mod epilogue;
mod given;
mod input;
mod levels;
mod macrokernel;
mod pack_blocks;
mod packed_left;
mod packing;
mod panel_reader;
mod panel_writer;
mod permutation;
mod quantise;
mod scales;
mod source;
mod stored;
mod transposed;
mod unpack;
mod unpacked;
mod weight;

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Split, View, ViewMut};

use self::epilogue::{Epilogue, Finished};
pub use self::given::Codes;
pub use self::input::Input;
use self::macrokernel::Macrokernel;
pub(crate) use self::panel_reader::ReaderScratch;
pub use self::permutation::Permutation;
pub use self::source::Source;
pub use self::stored::{Pairs, Stored};
pub use self::unpacked::{Initial, UnpackedOperands};
pub use self::weight::Weight;
use crate::tiling::{Blocking, Product};
use crate::{Activation, Clamp};

/// What a product reads.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Operands<'a> {
    /// The rows.
    pub input: Input<'a>,
    /// The weight.
    pub weight: Weight<'a>,
    /// Where each group's rows end. Without it, all rows belong to the one group.
    pub ends: Option<&'a [usize]>,
    /// A row for each group, added to the sums.
    pub bias: Option<View<'a>>,
    /// Applied after the bias.
    pub activation: Option<Activation>,
    /// Of the sums that are activated, and of those that multiply them.
    pub(crate) clamp: Clamp,
    /// Whether a gated product activates its second half instead of its first.
    pub gate_last: bool,
    /// The row of the output that the first row of the input goes to.
    pub first_output_row: usize,
    /// They multiply the sums of a product that has no activation.
    pub(crate) gates: Option<Gates<'a>>,
}

/// Where an earlier product has left an activated gate: an `f32` for each element of the output.
#[derive(Clone, Copy)]
pub(crate) enum Gates<'a> {
    /// In the output itself, which the result then replaces.
    InOutput,
    In(&'a View<'a>),
}

impl<'a> Operands<'a> {
    /// A product with no groups and no epilogue.
    pub fn new(input: Input<'a>, weight: Weight<'a>) -> Self {
        Self {
            input,
            weight,
            ends: None,
            bias: None,
            activation: None,
            clamp: Clamp::NONE,
            gate_last: false,
            first_output_row: 0,
            gates: None,
        }
    }

    /// Sets [`ends`](#structfield.ends), which must not decrease.
    #[must_use]
    pub fn ends(self, ends: &'a [usize]) -> Self {
        Self { ends: Some(ends), ..self }
    }

    /// Sets [`bias`](#structfield.bias).
    #[must_use]
    pub fn bias(self, bias: Option<View<'a>>) -> Self {
        Self { bias, ..self }
    }

    /// Sets [`activation`](#structfield.activation).
    #[must_use]
    pub fn activation(self, activation: Option<Activation>) -> Self {
        Self { activation, ..self }
    }

    /// Sets [`gate_last`](#structfield.gate_last).
    #[must_use]
    pub fn gate_last(self, gate_last: bool) -> Self {
        Self { gate_last, ..self }
    }

    /// Sets [`first_output_row`](#structfield.first_output_row).
    #[must_use]
    pub fn first_output_row(self, first_output_row: usize) -> Self {
        Self { first_output_row, ..self }
    }

    fn group_rows(&self, group: usize) -> Range<usize> {
        self.ends.map_or(0..self.input.rows(), |ends| {
            group.checked_sub(1).map_or(0, |before| ends[before])..ends[group]
        })
    }
}

/// Where the rows of a product go when they are summed into fewer: row `i`, times `scales[i]`, is
/// added to row `targets[i]` of the output. The sum is kept in `f32`, in the order of the rows.
#[derive(Clone, Copy)]
pub struct Combine<'a> {
    /// For each row, the output row that it belongs to.
    pub targets: &'a [u32],
    /// For each row, its factor.
    pub scales: &'a [f32],
    /// What the sums start from. Without it, zero.
    pub addend: Option<Addend<'a>>,
}

/// An `f32` row for each row of the output, times a factor.
#[derive(Clone, Copy)]
pub struct Addend<'a> {
    /// As wide as the output.
    pub rows: View<'a>,
    /// A vector of any floating type, with a factor for each row. Without it, each is 1.
    pub scales: Option<View<'a>>,
}

/// At most MC rows of one group, and output columns.
struct OutputBlock {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    blocking: Blocking,
}

/// The task that a claim stands for. Workers that keep pace claim by turns, and so each reads one part of the weight
/// from end to end. On Zen 5 that is 4% faster than neighbouring parts of 400 KiB.
fn dealt(claim: usize, split: Split) -> usize {
    let workers = split.workers.max(1);
    let part = claim % workers;
    part * (split.tasks / workers) + part.min(split.tasks % workers) + claim / workers
}

impl Product {
    /// Computes the rows of every group. Rows of `out` past the last group are left alone.
    ///
    /// Panics if the operands, the output or the instruction set are not those that were tiled.
    pub fn run(&self, context: &Context, operands: &Operands, out: &mut ViewMut, workspace: &mut Arena) {
        self.check(context, operands, out);
        let block_ends = workspace.take(self.block_ends);
        let packed_left = workspace.take(self.packed_left);
        let mut slots = workspace.take_slots(self.slots);
        let mut blocks = 0;
        for (group, end) in block_ends.iter_mut().enumerate() {
            blocks += self.row_blocks(operands, group);
            *end = blocks;
        }
        self.pack_left(context, operands, packed_left);

        let column_tasks = self.column_tasks();
        let split = Split::each(blocks * column_tasks, self.tasks.workers);
        let block_of = |claim: Range<usize>| {
            let task =
                if self.problem.weight.blocks().is_some() { dealt(claim.start, split) } else { claim.start };
            let block = task / column_tasks;
            let group = block_ends.partition_point(|&end| end <= block);
            let first = group.checked_sub(1).map_or(0, |before| block_ends[before]);
            self.block(operands, group, block - first, self.columns_of(task % column_tasks))
        };
        let epilogue = Epilogue::new(context, self, operands);
        // Finding a row among several axes takes divisions, which would cost more than storing it.
        let (rows, columns) = (out.rows(), out.width());
        let flattens = rows > 1 && out.rank() > 2 && has_evenly_spaced_rows(out.shape(), out.strides());
        let matrix;
        let out: &ViewMut = if flattens {
            matrix = out.reborrow().reshape(&[rows, columns]).expect("its layout allows it");
            &matrix
        } else {
            out
        };
        context.for_each_worker(split, &mut slots, &|tasks, mut slot| {
            Macrokernel::new(context, self, operands, packed_left, &mut slot).run(
                tasks.map(block_of),
                &mut |tile| {
                    let first = operands.first_output_row;
                    let tile = Finished { rows: first + tile.rows.start..first + tile.rows.end, ..tile };
                    // SAFETY: groups do not overlap, so these rows and columns are this task's alone.
                    unsafe { epilogue.store(&tile, out) }
                },
            );
        });
    }

    /// Computes a product that was tiled with [`combined_into`](crate::Problem::combined_into), and
    /// writes every row of `out`. A task owns columns and visits each group in turn, so no
    /// intermediate row is stored and the order of the sum is fixed. It takes no activation.
    ///
    /// Panics as [`Product::run`] does.
    pub fn run_combined(
        &self,
        context: &Context,
        operands: &Operands,
        combine: Combine,
        out: &mut ViewMut,
        workspace: &mut Arena,
    ) {
        self.check(context, operands, out);
        assert!(
            self.problem.combined_rows.is_some_and(|most| out.rows() <= most)
                && operands.first_output_row == 0
                && operands.activation.is_none()
                && operands.gates.is_none()
        );
        let packed_left = workspace.take(self.packed_left);
        let mut slots = workspace.take_slots(self.slots);
        self.pack_left(context, operands, packed_left);

        let out = &*out;
        let split = Split::each(self.column_tasks(), self.tasks.workers);
        context.for_each_with(split, &mut slots, |task, mut slot| {
            let columns = self.columns_of(task.start);
            let totals = &mut slot.take(self.scratch.combined)[..out.rows() * self.tasks.columns];
            totals.fill(0.0);
            if let Some(addend) = &combine.addend {
                epilogue::load_totals(context.token(), addend, columns.clone(), totals, self.tasks.columns);
            }
            let groups = 0..self.problem.weight.groups;
            let blocks = groups.flat_map(|group| self.blocks_of(operands, group, columns.clone()));
            Macrokernel::new(context, self, operands, packed_left, &mut slot).run(blocks, &mut |tile| {
                let totals = &mut totals[tile.columns.start - columns.start..];
                epilogue::accumulate(
                    context.token(),
                    &tile,
                    operands.bias.as_ref(),
                    &combine,
                    totals,
                    self.tasks.columns,
                );
            });
            // SAFETY: these columns are this task's alone.
            unsafe { epilogue::store_totals(context.token(), totals, self.tasks.columns, out, columns) };
        });
    }

    /// Establishes what the microkernels' pointers rely on.
    fn check(&self, context: &Context, operands: &Operands, out: &ViewMut) {
        let (problem, input) = (&self.problem, &operands.input);
        assert!(
            context.token().isa() == self.isa
                && operands.weight.shape().times(problem.weight.row_dtype()) == problem.weight
        );
        assert!(problem.weight.reads(input.dtype(), self.isa) && input.covers(&problem.weight));
        assert!(input.rows() <= problem.rows && out.width() == problem.output_columns());
        assert!(operands.ends.map_or(problem.weight.groups == 1, |ends| ends.len() == problem.weight.groups
            && ends.is_sorted()));
        assert!((out.dtype() == DType::I32) == operands.weight.sums_exactly());
    }

    fn columns_of(&self, column_task: usize) -> Range<usize> {
        column_task * self.tasks.columns..self.problem.columns().min((column_task + 1) * self.tasks.columns)
    }

    fn row_blocks(&self, operands: &Operands, group: usize) -> usize {
        match operands.group_rows(group).len() {
            rows if rows <= self.tasks.mc => rows.min(1),
            rows => rows.div_ceil(self.tasks.mc),
        }
    }

    /// All the blocks that a group's rows are cut into.
    fn blocks_of(
        &self,
        operands: &Operands,
        group: usize,
        columns: Range<usize>,
    ) -> impl Iterator<Item = OutputBlock> {
        (0..self.row_blocks(operands, group))
            .map(move |index| self.block(operands, group, index, columns.clone()))
    }

    /// One of the blocks, of nearly equal size, that a group's rows are cut into.
    fn block(&self, operands: &Operands, group: usize, index: usize, columns: Range<usize>) -> OutputBlock {
        let all = operands.group_rows(group);
        let rows =
            Split { items: all.len(), tasks: self.row_blocks(operands, group), workers: 1 }.range(index);
        let blocking = self.blocking(all.len(), rows.len());
        OutputBlock { group, rows: all.start + rows.start..all.start + rows.end, columns, blocking }
    }
}

/// Whether a tensor can be reshaped to a matrix. To try that would allocate its error.
fn has_evenly_spaced_rows(shape: &[usize], strides: &[isize]) -> bool {
    let axes = shape.iter().zip(strides).take(shape.len() - 1).filter(|(extent, _)| **extent > 1);
    let mut pairs = axes.clone().zip(axes.skip(1));
    pairs.all(|((_, &outer), (&extent, &inner))| outer == inner.saturating_mul(extent as isize))
}
