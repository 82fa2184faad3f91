//! How a product is cut into tasks and blocks.
//!
//! A *task* is a block of rows of one group, times a range of columns. It walks its columns a few
//! strips at a time, and for those walks K in blocks. The weights of one strip and one block of K
//! are a *piece*: every tile of rows uses it while the next piece is being prefetched.

pub(crate) mod input;
pub(crate) mod transposed;

use opwright_core::{Hardware, Isa, Phase, Region, SlotsRegion, Split, Work, WorkspaceLayout};

use crate::format::{self, LINE, PANEL};
use crate::micro::{CODE_ROWS, STRIP, STRIP_PANELS, Sums, TILE_ROWS};
use crate::shape::{Form, WeightShape};

/// A product to be tiled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// The most rows that will be multiplied, over all groups.
    pub rows: usize,
    /// The weight.
    pub weight: WeightShape,
    /// Whether the activated first half of the columns multiplies the second half.
    pub gated: bool,
    /// If the rows are to be scaled and summed into fewer, how many. See [`Combine`](crate::Combine).
    pub combined_rows: Option<usize>,
}

impl Problem {
    /// An ordinary product.
    pub fn new(rows: usize, weight: WeightShape) -> Self {
        Self { rows, weight, gated: false, combined_rows: None }
    }

    /// Sets [`gated`](#structfield.gated).
    #[must_use]
    pub fn gated(self, gated: bool) -> Self {
        Self { gated, ..self }
    }

    /// Sets [`combined_rows`](#structfield.combined_rows).
    #[must_use]
    pub fn combined_into(self, rows: usize) -> Self {
        Self { combined_rows: Some(rows), ..self }
    }

    /// Columns of the output.
    pub fn columns(&self) -> usize {
        self.weight.columns >> usize::from(self.gated)
    }

    /// The most groups that can have rows.
    fn busy_groups(&self) -> usize {
        self.weight.groups.min(self.rows).max(1)
    }

    fn work(&self) -> Work {
        let elements = self.weight.columns as f64 * self.weight.inner.max(1) as f64;
        // Decoding a code costs about as much as reading a byte.
        let size = if self.weight.coding.is_some() { 1 } else { self.weight.dtype.size() };
        let bytes = elements * (size * self.busy_groups()) as f64;
        Work { bytes, flops: 2.0 * elements * self.rows as f64 }
    }

    /// The most output columns whose sums fit a strip.
    fn widest_strip(&self) -> usize {
        match (self.gated, self.weight.form) {
            (false, _) => STRIP,
            // The up columns start inside a panel, so they need one more.
            (true, Form::Packed) if !self.columns().is_multiple_of(PANEL) => PANEL,
            (true, _) => STRIP / 2,
        }
    }
}

/// How the weights of a block of rows reach the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// From packed panels.
    Packed,
    /// From a plain weight along K, by inner products.
    Dots,
    /// From a plain weight along N, as if it were panels.
    InPlace,
    /// Packed piece by piece into scratch memory.
    Repacked,
    /// From quantised panels, decoded in the registers.
    Codes,
    /// From panels that are quantised or narrower than the input, expanded piece by piece into scratch memory.
    Expanded,
}

/// The blocking of one block of rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    pub(crate) route: Route,
    /// Steps in a piece.
    pub(crate) steps: usize,
    /// Strips that take turns on each block of K.
    pub(crate) strips: usize,
}

/// The tiling of one product.
#[derive(Clone, Debug)]
pub struct Product {
    pub(crate) problem: Problem,
    pub(crate) isa: Isa,
    /// Output columns in a strip.
    pub(crate) strip: usize,
    /// The most rows in a task.
    pub(crate) row_block: usize,
    /// Output columns in a task.
    pub(crate) task_columns: usize,
    /// Steps in a piece that many rows share.
    deep_steps: usize,
    /// Strips that share a block of many rows.
    deep_strips: usize,
    /// Lines of the input's type that a line of the weight expands to.
    pub(crate) growth: usize,
    /// The most rows for which a plain or quantised weight is read where it lies.
    few_rows: usize,
    pub(crate) workers: usize,
    /// For each group, how many blocks of rows it and those before it have.
    pub(crate) block_ends: Region<usize>,
    pub(crate) slots: SlotsRegion,
    pub(crate) sums: Region<Sums>,
    pub(crate) piece: Region<u8>,
    pub(crate) combined: Region<f32>,
}

impl Product {
    /// Strips that are swept across a weight that lies along N, so that each of its rows is read in long runs.
    const SWEPT_STRIPS: usize = 16;

    /// Tiles `problem`, and reserves its scratch memory.
    pub fn new(problem: Problem, hardware: &Hardware, workspace: &mut WorkspaceLayout) -> Self {
        let Problem { rows, weight, .. } = problem;
        let (columns, work) = (problem.columns().max(1), problem.work());
        let workers = hardware.workers(work);

        // The cache holds this piece and the next, the rows that they multiply, and the sums.
        // With 1 MiB on Zen 4, pieces of 64 to 256 KiB are within 3% of each other from 16 to 1024 rows.
        let expands = weight.coding.is_some() && !weight.quantises_input();
        let growth = if weight.quantises_input() {
            1
        } else {
            weight.depth() / format::depth(weight.input_dtype(hardware.isa))
        };
        let deep_steps = (hardware.cache / 8 / (STRIP_PANELS * LINE) / growth).max(2);
        let deep_strips = 4;
        let mut row_block =
            (hardware.cache / 4 / (deep_strips * size_of::<Sums>())).max(FEW_ROWS_MOST).min(rows.max(1));

        let cycles = (work.bytes / 8.0).max(work.flops / 64.0) / workers as f64;
        let wanted = if workers == 1 { 1 } else { workers * ((cycles / 1e5) as usize).clamp(4, 32) };
        let row_tasks = |row_block: usize| match problem.combined_rows {
            Some(_) => 1,
            None => rows.div_ceil(row_block).max(problem.busy_groups()),
        };
        let mut strip = problem.widest_strip();
        // Narrow strips and short blocks cost speed, so they come only once threads would sit idle.
        let starved = |strip: usize, row_block: usize| {
            row_tasks(row_block).saturating_mul(columns.div_ceil(strip)) < 2 * workers
        };
        while workers > 1 && starved(strip, row_block) && row_block >= 2 * FEW_ROWS_MOST {
            row_block = row_block.div_ceil(2);
        }
        while workers > 1 && starved(strip, row_block) && strip > PANEL {
            strip /= 2;
        }
        let strips = columns.div_ceil(strip);
        let mut task_strips = (strips / wanted.div_ceil(row_tasks(row_block))).max(1);
        if let Some(combined_rows) = problem.combined_rows {
            task_strips =
                task_strips.min(hardware.cache / 4 / size_of::<Sums>() / combined_rows.max(1)).max(1);
        }
        if task_strips > deep_strips && task_strips < strips {
            task_strips -= task_strips % deep_strips;
        }
        let task_columns = task_strips * strip;
        let workers = workers.min(row_tasks(row_block).saturating_mul(columns.div_ceil(task_columns)));

        // Where packing on the way overtakes reading in place, on Zen 4 with K from 2048 to 4096.
        let few_rows = match weight.form {
            Form::InnerDense => 3 * TILE_ROWS,
            Form::ColumnsDense => 2 * TILE_ROWS,
            Form::Packed if expands => 3 * CODE_ROWS,
            // Widening in the registers takes a seventh of the ports that multiply, on Intel.
            Form::Packed if growth > 1 => FEW_ROWS_MOST,
            Form::Packed | Form::Scattered => 0,
        };
        let swept =
            if weight.form == Form::ColumnsDense { Self::SWEPT_STRIPS * few_rows.min(rows) } else { 0 };
        let mut slot = WorkspaceLayout::default();
        let combined = slot.reserve(&[problem.combined_rows.unwrap_or(0), task_columns]);
        let sums = slot.reserve(&[swept.max(deep_strips.min(task_strips) * row_block)]);
        let repacks = match weight.form {
            Form::Packed => growth > 1 && rows > few_rows,
            Form::InnerDense => rows > few_rows,
            Form::ColumnsDense | Form::Scattered => true,
        };
        let piece = slot.reserve(&[
            usize::from(repacks),
            STRIP_PANELS * LINE,
            growth,
            deep_steps.min(weight.steps()),
        ]);
        Self {
            problem,
            isa: hardware.isa,
            strip,
            row_block,
            task_columns,
            deep_steps,
            deep_strips,
            growth,
            few_rows,
            workers,
            block_ends: workspace.reserve(&[weight.groups]),
            slots: workspace.reserve_slots(workers, slot),
            sums,
            piece,
            combined,
        }
    }

    /// The route for a group of `group_rows`, and the blocks for `rows` of them. Routes sum in
    /// different orders, so the choice rests on the whole group and never on the blocks.
    pub(crate) fn blocking(&self, group_rows: usize, rows: usize) -> Blocking {
        let few = group_rows <= self.few_rows;
        let deep = |route| Blocking { route, steps: self.deep_steps, strips: self.deep_strips };
        match self.problem.weight.form {
            Form::Packed if self.growth > 1 && few && self.problem.weight.coding.is_some() => {
                Blocking { route: Route::Codes, steps: usize::MAX, strips: 1 }
            }
            Form::Packed if self.growth > 1 && !few => deep(Route::Expanded),
            // One tile streams through a strip and needs no cache. A few keep their rows cached anyway.
            Form::Packed if rows <= TILE_ROWS => {
                Blocking { route: Route::Packed, steps: usize::MAX, strips: 1 }
            }
            Form::Packed if rows <= FEW_ROWS_MOST => Blocking { strips: 1, ..deep(Route::Packed) },
            Form::Packed => deep(Route::Packed),
            Form::InnerDense if few => Blocking { route: Route::Dots, steps: usize::MAX, strips: 1 },
            Form::ColumnsDense if few => {
                Blocking { route: Route::InPlace, steps: self.deep_steps.min(64), strips: Self::SWEPT_STRIPS }
            }
            _ => deep(Route::Repacked),
        }
    }

    pub(crate) fn column_tasks(&self) -> usize {
        self.problem.columns().div_ceil(self.task_columns)
    }

    /// Describes it. For groups, it assumes that rows are shared evenly.
    pub fn phase(&self, name: &'static str) -> Phase {
        let groups = self.problem.busy_groups();
        let group_rows = self.problem.rows.div_ceil(groups);
        let row_tasks = if self.problem.combined_rows.is_some() {
            1
        } else {
            groups * group_rows.div_ceil(self.row_block)
        };
        let rows = group_rows.min(self.row_block);
        let Blocking { route, steps, .. } = self.blocking(group_rows, rows);
        let kernel = match route {
            Route::Packed if self.problem.weight.quantises_input() => "integer_tiles",
            Route::Packed => "packed_tiles",
            Route::Codes => "decoding_tiles",
            Route::Expanded => "expanded_tiles",
            Route::Dots => "inner_products",
            Route::InPlace => "in_place_tiles",
            Route::Repacked => "repacked_tiles",
        };
        let weight = &self.problem.weight;
        Phase::new(name, kernel, Split::each(row_tasks.saturating_mul(self.column_tasks()), self.workers))
            .block("rows", rows)
            .block("columns", self.task_columns)
            .block("strip", self.strip)
            .block("inner", steps.saturating_mul(weight.depth()).min(weight.inner))
    }
}

/// Up to here, a block of rows is bound by reading the weights more than by arithmetic.
const FEW_ROWS_MOST: usize = 48;
