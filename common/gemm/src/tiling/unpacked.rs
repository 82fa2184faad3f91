//! How a product with a weight's own values is cut up. A task owns at most MC rows of one group by [`NR`] columns. It
//! unpacks KC by NR values at a time, and passes all its rows by them.

use opwright_core::{DType, Hardware, Phase, Region, SlotsRegion, Split, Work, WorkspaceLayout};
use opwright_simd::LANES;

use super::row_blocks::RowBlocks;
use crate::format::PANEL;
use crate::int16;
use crate::run::ReaderScratch;
use crate::shape::WeightShape;
use crate::tile::{Format, Line, PanelsRegion};

/// The columns that are multiplied at once.
pub(crate) const NR: usize = 64;
/// KC, in words of 32 bits.
pub(crate) const KC_WORDS: usize = int16::RUN / 2;
/// The rows that are multiplied, scaled and stored together.
pub(crate) const ROWS_AT_ONCE: usize = 48;
/// Unpacking a block takes as long as multiplying so many rows by it, on Zen 3 with 4-bit codes.
const UNPACKING_ROWS: usize = 24;

/// KC values of one row. The last line has their step, and makes the number of lines odd.
pub(crate) type LeftRun = [f32; KC_WORDS + LANES];

/// The tiling of `x * weight^T`, or of `x * weight`, for a weight of any form. The rows are never rounded to bytes.
#[derive(Clone, Debug)]
pub struct UnpackedProduct {
    pub(crate) weight: WeightShape,
    pub(crate) transposed: bool,
    pub(crate) format: Format,
    pub(crate) blocks: RowBlocks,
    pub(crate) mc: usize,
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
    pub(crate) floats: Region<[Line; int16::RUN]>,
    pub(crate) right: PanelsRegion,
    pub(crate) integer_sums: Region<[f32; NR]>,
    pub(crate) sums: Region<[f32; NR]>,
}

impl UnpackedProduct {
    /// Tiles it for so many rows, and reserves its scratch memory. It sums over the weight's output channels if it is
    /// `transposed`. Rows of bf16 are multiplied as such where there are instructions for that. Any others are
    /// multiplied as `f32`, or with `int16` as [16-bit integers](crate::int16).
    pub fn new(
        (rows, dtype): (usize, DType),
        weight: WeightShape,
        [transposed, int16]: [bool; 2],
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Self {
        let format = match Format::new(hardware.isa, dtype) {
            floats if int16 && floats.dtype() == DType::F32 => Format::new(hardware.isa, DType::I16),
            floats => floats,
        };
        let [depth, columns] = Self::extents(&weight, transposed);
        let kc = KC_WORDS * format.depth();
        let blocks = RowBlocks::new(rows, 1, &[WeightShape { inner: depth, ..weight }]);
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
            // An odd number of lines from one panel to the next spreads them over the cache's sets.
            right: format.reserve_panels(&mut slot, NR, kc + format.depth()),
            integer_sums: slot.reserve(&[ROWS_AT_ONCE]),
            sums: slot.reserve(&[mc]),
        };
        let runs = rows.saturating_mul(depth.div_ceil(kc));
        Self {
            weight,
            transposed,
            format,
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

    pub(crate) fn kc(&self) -> usize {
        KC_WORDS * self.format.depth()
    }

    /// Describes it, with `name` for the product itself. For groups, it assumes that rows are shared evenly.
    pub fn phases(&self, name: &'static str) -> [Phase; 2] {
        let rows = self.blocks.capacity();
        let [_, columns] = Self::extents(&self.weight, self.transposed);
        let tasks = rows
            .div_ceil(self.mc)
            .max(self.weight.groups.min(rows))
            .saturating_mul(columns.div_ceil(self.task_columns));
        let product = Phase::new(name, self.format.name(), Split::each(tasks, self.workers));
        [
            Phase::new("convert the input", "runs", self.conversion),
            product.block("mc", self.mc).block("kc", self.kc()),
        ]
        .map(|phase| self.blocks.describe(phase))
    }
}
