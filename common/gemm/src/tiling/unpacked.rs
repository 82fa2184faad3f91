//! How a product with a weight's own values is cut up. A task owns at most MC rows of one group by [`NR`] columns. It
//! unpacks KC by NR values at a time, and passes all its rows by them.

use opwright_core::{DType, Hardware, Phase, Region, SlotsRegion, Split, Work, WorkspaceLayout};

use super::row_blocks::RowBlocks;
use crate::format::PANEL;
use crate::micro::scaled::{LeftRun, RIGHT_LINES, ScaledKernel};
use crate::precision::{LONGEST_RUN, Precision, RUN_WORDS};
use crate::run::ReaderScratch;
use crate::shape::WeightShape;
use crate::tile::{Format, Line, PanelsRegion};

/// The columns that are multiplied at once.
pub(crate) const NR: usize = 64;
/// The rows that are multiplied and stored together: whole tiles of any vector kernel.
pub(crate) const ROWS_AT_ONCE: usize = 60;
/// Unpacking a block takes as long as multiplying so many rows by it, on Zen 3 with 4-bit codes.
const UNPACKING_ROWS: usize = 24;
/// The rows that are converted at once, so that they are still in a cache when they are multiplied; and the fewest for
/// each thread. No sum depends on them.
const BLOCK_ROWS: usize = 1024;
const THREAD_ROWS: usize = 256;

/// The tiling of `x * weight^T`, or of `x * weight`, for a weight of any form. The rows are never rounded to bytes.
#[derive(Clone, Debug)]
pub struct UnpackedProduct {
    pub(crate) weight: WeightShape,
    pub(crate) transposed: bool,
    pub(crate) format: Format,
    /// It takes the place of the format's own kernel.
    pub(crate) scaled: Option<ScaledKernel>,
    pub(crate) blocks: RowBlocks,
    pub(crate) mc: usize,
    /// The values of k in a run.
    pub(crate) kc: usize,
    /// The columns of a task: [`NR`], or all where the sums are short or a permutation scatters them.
    pub(crate) task_columns: usize,
    pub(crate) workers: usize,
    /// For each group, and then for the rows after the last: where its rows end, and where its blocks of MC do.
    pub(crate) ends: Region<[usize; 2]>,
    /// By run and then by row.
    pub(crate) left: Region<LeftRun>,
    pub(crate) conversion: Split,
    pub(crate) slots: SlotsRegion,
    pub(crate) scratch: UnpackedScratch,
}

/// What each worker has to itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnpackedScratch {
    pub(crate) reader: Region<ReaderScratch>,
    /// For each panel of the right operand, a line of floats for each k.
    pub(crate) floats: Region<[Line; LONGEST_RUN]>,
    pub(crate) right: PanelsRegion,
    pub(crate) sums: Region<[f32; NR]>,
}

impl UnpackedProduct {
    /// Tiles it for so many rows, and reserves its scratch memory. It sums over the weight's output channels if it is
    /// `transposed`. Rows of bf16 are multiplied as such where there are instructions for that. Any others are
    /// multiplied as `f32`, or faster if the `precision` allows.
    pub fn new(
        (rows, dtype): (usize, DType),
        weight: WeightShape,
        transposed: bool,
        precision: Precision,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Self {
        let format = Format::new(hardware.isa, dtype);
        let scaled = ScaledKernel::new(hardware.isa, precision).filter(|_| format.dtype() == DType::F32);
        let [depth, columns] = Self::extents(&weight, transposed);
        let kc = RUN_WORDS * scaled.map_or(format.depth(), ScaledKernel::depth);
        let blocks =
            RowBlocks::of_at_most(rows, BLOCK_ROWS.max(THREAD_ROWS.saturating_mul(hardware.threads)));
        let rows = blocks.capacity();

        let busy_groups = weight.groups.min(rows).max(1);
        let elements = depth.max(1) as f64 * columns as f64;
        let workers = hardware.workers(Work {
            bytes: 4.0 * elements * busy_groups as f64,
            flops: 2.0 * elements * rows as f64,
        });
        let scatters = transposed && weight.blocks().is_some_and(|coding| coding.permuted);
        // As with an adapter's rank, such sums are bound by the output's memory, which is best walked along its rows.
        let is_shallow = depth <= NR && rows >= 4 * ROWS_AT_ONCE * workers;
        let task_columns = if scatters || is_shallow { columns.max(1) } else { NR };
        // Otherwise the sums take half of the cache.
        let most = if is_shallow {
            2 * ROWS_AT_ONCE
        } else {
            (hardware.cache / 2 / size_of::<[f32; NR]>()).max(ROWS_AT_ONCE)
        };
        let tasks =
            |mc: usize| rows.div_ceil(mc).max(busy_groups).saturating_mul(columns.div_ceil(task_columns));
        // Shorter tasks unpack more often, and leave threads idle for less long at the end.
        let time = |mc: usize| tasks(mc).div_ceil(workers) as f64 * (mc + UNPACKING_ROWS) as f64;
        let fewest = rows.div_ceil(most).max(1);
        let heights = (fewest..fewest + 2 * workers).map(|parts| rows.div_ceil(parts).max(1));
        let mc = match busy_groups {
            1 => heights.min_by(|&one, &other| time(one).total_cmp(&time(other))).expect("there is a worker"),
            _ => most.min(rows),
        };
        let workers = workers.min(tasks(mc)).max(1);

        let mut slot = WorkspaceLayout::default();
        let scratch = UnpackedScratch {
            reader: slot.reserve(&[1]),
            floats: slot.reserve(&[NR / PANEL]),
            right: format.reserve_panels(&mut slot, NR, RIGHT_LINES * format.depth()),
            sums: slot.reserve(&[mc]),
        };
        let runs = rows.saturating_mul(depth.div_ceil(kc));
        Self {
            weight,
            transposed,
            format,
            scaled,
            kc,
            blocks,
            mc,
            task_columns,
            workers,
            ends: workspace.reserve(&[weight.groups.saturating_add(1)]),
            left: workspace.reserve(&[runs.saturating_add(format.spare_rows())]),
            conversion: Split::even(
                rows,
                Work::bytes(runs.saturating_mul(4 * size_of::<LeftRun>())),
                hardware,
            ),
            slots: workspace.reserve_slots(workers, slot),
            scratch,
        }
    }

    /// The length of a sum, and the columns of the result.
    pub fn extents(weight: &WeightShape, transposed: bool) -> [usize; 2] {
        if transposed { [weight.columns, weight.inner] } else { [weight.inner, weight.columns] }
    }

    /// With the zeros that the kernel needs after so many values of k.
    pub(crate) fn padded(&self, k: usize) -> usize {
        self.scaled.map_or(self.format.padded(k), |kernel| k.next_multiple_of(kernel.depth()))
    }

    /// Describes it, with `name` for the product itself. For groups, it assumes that rows are shared evenly.
    pub fn phases(&self, name: &'static str) -> [Phase; 2] {
        let rows = self.blocks.capacity();
        let [_, columns] = Self::extents(&self.weight, self.transposed);
        let tasks = rows
            .div_ceil(self.mc)
            .max(self.weight.groups.min(rows))
            .saturating_mul(columns.div_ceil(self.task_columns));
        let kernel = self.scaled.map_or(self.format.name(), ScaledKernel::name);
        let product = Phase::new(name, kernel, Split::each(tasks, self.workers));
        [
            Phase::new("convert the input", "runs", self.conversion),
            product.block("mc", self.mc).block("kc", self.kc),
        ]
        .map(|phase| self.blocks.describe(phase))
    }
}
