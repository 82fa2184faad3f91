//! How a product is cut into tasks and blocks, after Goto and van de Geijn (2008).
//!
//! A *task* is at most MC rows of one group, times a range of columns. It takes NC columns at a time, whose sums
//! stay in the second-level cache, and for those walks K in blocks of KC. Each KC by NR *block* of the weight
//! serves every tile of rows while the next one is being prefetched. NR here is a block's width, which may be
//! several times that of a register tile.

mod blocks;
pub(crate) mod input;
pub(crate) mod row_blocks;
mod tasks;
pub(crate) mod transposed;
pub(crate) mod unpacked;

use opwright_core::{Hardware, Isa, Phase, Region, SlotsRegion, Split, Work, WorkspaceLayout};

use self::tasks::TaskShape;
use crate::format::{self, LINE, PANEL};
use crate::micro::{MAX_PANELS, Microkernel};
use crate::shape::{Form, WeightShape};

/// Up to here, a block of rows is bound by reading the weights more than by arithmetic.
const MEMORY_BOUND_ROWS: usize = 48;
/// The sums that each row of a task keeps at once, counting both halves of a gated product.
pub(crate) const NC: usize = 256;
/// The same for a few rows and a weight that lies along N, so that each of its rows is read in long runs.
const IN_PLACE_NC: usize = 1024;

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
    /// Whether each activated even column multiplies the next one. Only the epilogue knows of that.
    pub(crate) interleaved: bool,
    /// If the rows are to be scaled and summed into fewer, how many at most. See [`Combine`](crate::Combine).
    pub combined_rows: Option<usize>,
}

impl Problem {
    /// An ordinary product.
    pub fn new(rows: usize, weight: WeightShape) -> Self {
        Self { rows, weight, gated: false, interleaved: false, combined_rows: None }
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

    /// The columns that tasks share out. One of a gated product stands for a gate and its up column.
    pub fn columns(&self) -> usize {
        self.weight.columns >> usize::from(self.gated)
    }

    /// Columns of the output.
    pub(crate) fn output_columns(&self) -> usize {
        self.columns() >> usize::from(self.interleaved)
    }

    /// The most groups that can have rows.
    fn busy_groups(&self) -> usize {
        self.weight.groups.min(self.rows).max(1)
    }

    /// The rows of a group, if they are shared evenly.
    fn typical_rows(&self) -> usize {
        self.rows.div_ceil(self.busy_groups())
    }

    /// Whether the up columns of a gated product start inside a packed panel, and so straddle two.
    fn up_straddles_panels(&self) -> bool {
        self.gated && self.weight.form == Form::Packed && !self.columns().is_multiple_of(PANEL)
    }

    /// The most output columns in a block for `kernel`, and the sums that each row needs for them.
    fn widest_block(&self, kernel: &Microkernel) -> (usize, usize) {
        match kernel.block_panels * PANEL {
            _ if self.up_straddles_panels() => (PANEL, MAX_PANELS * PANEL),
            sums => (sums >> usize::from(self.gated), sums),
        }
    }

    /// The most rows of a group that `vector` multiplies by the weight as it lies. More rows are worth packing or
    /// expanding it, or a matrix unit.
    fn few_rows(&self, hardware: &Hardware, vector: &Microkernel, matrix: Option<&Microkernel>) -> usize {
        let weight = &self.weight;
        let decodes = weight.coding.is_some() && !weight.quantises_input();
        let decoding = Microkernel::decoding(hardware.isa, weight.dtype);
        match (weight.form, matrix) {
            (Form::Scattered, _) => 0,
            // Inner products, decoded codes and matrix units each sum in an order of their own, so one serves all rows.
            (Form::InnerDense, _) if hardware.invariant => usize::MAX,
            (Form::Packed, None) if hardware.invariant && decodes => usize::MAX,
            (_, Some(_)) if hardware.invariant => 0,
            // One register tile keeps up with memory, and a second would not. These are estimates.
            (Form::InnerDense | Form::ColumnsDense | Form::Tiled, Some(_)) => vector.mr,
            (Form::Packed, Some(_)) if decodes => decoding.mr,
            (Form::Packed, Some(matrix)) => matrix.min_rows - 1,
            // Where packing on the way overtakes reading in place, on Zen 4 with K from 2048 to 4096.
            (Form::InnerDense, None) => 3 * vector.mr,
            (Form::ColumnsDense | Form::Tiled, None) => 2 * vector.mr,
            (Form::Packed, None) if decodes => 3 * decoding.mr,
            // Widening in the registers takes a seventh of the ports that multiply, on Intel.
            (Form::Packed, None) => MEMORY_BOUND_ROWS,
        }
    }
}

/// How a block of the weight reaches a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// From packed panels.
    Packed,
    /// From a plain weight along K, by inner products.
    Dots,
    /// From a plain or tiled weight along N, as if it were panels.
    InPlace,
    /// Packed into scratch memory.
    Repacked,
    /// From quantised panels, which the kernel decodes.
    Codes,
    /// From panels that are quantised or narrower than the input, expanded into scratch memory.
    Expanded,
}

/// How one block of rows is multiplied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    pub(crate) route: Route,
    pub(crate) on_matrix_unit: bool,
    /// The weight's steps in a block.
    pub(crate) kc: usize,
    /// Output columns in a block, and the sums that each row keeps for them.
    pub(crate) nr: usize,
    pub(crate) stride: usize,
    /// The blocks that take turns on each range of K: NC over NR.
    pub(crate) turns: usize,
}

/// The tiling of one product.
#[derive(Clone, Debug)]
pub struct Product {
    pub(crate) problem: Problem,
    pub(crate) isa: Isa,
    pub(crate) vector: Microkernel,
    /// For the groups of more than a few rows, if there is a matrix unit and there can be any.
    pub(crate) matrix: Option<Microkernel>,
    few_rows: usize,
    /// Lines of the input's type that a line of the weight expands to.
    pub(crate) growth: usize,
    /// The weight's steps in a block that many rows share.
    pub(crate) kc: usize,
    pub(crate) tasks: TaskShape,
    /// For each group, how many blocks of rows it and those before it have.
    pub(crate) block_ends: Region<usize>,
    /// The left operand of the matrix unit or of a block format, and how the packing is shared.
    pub(crate) packed_left: Region<u8>,
    pub(crate) packing: Split,
    pub(crate) slots: SlotsRegion,
    pub(crate) scratch: Scratch,
}

/// What each worker has to itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    pub(crate) combined: Region<f32>,
    pub(crate) sums: Region<f32>,
    /// A block of the weight that has been packed or expanded.
    pub(crate) block: Region<u8>,
    /// A few rows as `f32`, where the input is in the matrix unit's type and the vector kernel cannot read that.
    pub(crate) widened: Region<f32>,
    pub(crate) widened_stride: usize,
}

impl Product {
    /// Tiles `problem`, and reserves its scratch memory.
    pub fn new(problem: Problem, hardware: &Hardware, workspace: &mut WorkspaceLayout) -> Self {
        let Problem { rows, weight, .. } = problem;
        if let Some(coding) = weight.blocks() {
            return Self::of_blocks(problem, coding, hardware, workspace);
        }
        let vector = match weight.widened {
            true => Microkernel::widening(hardware.isa, weight.dtype),
            false => Microkernel::vector(hardware.isa, weight.panel_dtype()),
        };
        let matrix = Microkernel::matrix(hardware.isa, weight.panel_dtype()).filter(|_| !weight.widened);
        let few_rows = problem.few_rows(hardware, &vector, matrix.as_ref());
        let input = weight.input_dtype(hardware.isa);
        let matrix = matrix.filter(|_| rows > few_rows);
        let kernel = matrix.as_ref().unwrap_or(&vector);

        // The cache holds this block and the next, the rows that they multiply, and the sums.
        // With 1 MiB on Zen 4, blocks of 64 to 256 KiB are within 3% of each other from 16 to 1024 rows.
        let growth = if weight.quantises_input() { 1 } else { weight.depth() / format::depth(input) };
        let lines = (hardware.cache / 8 / (kernel.block_panels * LINE)).min(kernel.max_kc);
        // K is cut only between instructions, or the cache size would change how sums are rounded.
        let kc = (lines - lines % kernel.kr.max(growth)).max(kernel.kr).div_ceil(growth).max(2);
        let tasks = TaskShape::new(&problem, &vector, matrix.as_ref(), hardware);

        let mut slot = WorkspaceLayout::default();
        let (nr, stride) = problem.widest_block(kernel);
        let shared_sums = NC.min(tasks.columns.div_ceil(nr.min(tasks.nr)) * stride) * tasks.mc;
        let few_sums = if weight.form == Form::ColumnsDense { IN_PLACE_NC } else { MAX_PANELS * PANEL };
        let copies_blocks = match weight.form {
            Form::Packed => growth > 1 && rows > few_rows,
            Form::InnerDense => rows > few_rows,
            Form::ColumnsDense | Form::Tiled | Form::Scattered => true,
        };
        let widened_rows = if input == vector.left { 0 } else { few_rows.min(tasks.mc) };
        let widened_stride = (weight.inner.div_ceil(PANEL) | 1).saturating_mul(PANEL);
        let scratch = Scratch {
            combined: slot.reserve(&[problem.combined_rows.unwrap_or(0), tasks.columns]),
            sums: slot.reserve(&[shared_sums.max(few_sums * few_rows.min(tasks.mc))]),
            block: slot.reserve(&[
                usize::from(copies_blocks),
                MAX_PANELS * LINE,
                growth,
                kc.min(weight.steps()),
            ]),
            widened: slot.reserve(&[widened_rows, widened_stride]),
            widened_stride,
        };

        let (packed_bytes, packing) = matrix.map_or((0, Split::each(0, 1)), |matrix| {
            let bytes = matrix.packed_row_bytes(weight.steps().saturating_mul(growth)).saturating_mul(rows);
            let parts = rows.div_ceil(matrix.mr).saturating_mul(weight.steps().div_ceil(kc));
            let split = Split::even(parts, Work::bytes(bytes.saturating_mul(2)), hardware);
            (bytes.saturating_add(matrix.packed_overrun()), split)
        });
        Self {
            problem,
            isa: hardware.isa,
            vector,
            matrix,
            few_rows,
            growth,
            kc,
            tasks,
            block_ends: workspace.reserve(&[weight.groups]),
            packed_left: workspace.reserve(&[packed_bytes]),
            packing,
            slots: workspace.reserve_slots(tasks.workers, slot),
            scratch,
        }
    }

    /// The route for a group of `group_rows`, and the blocks for `rows` of them. Routes sum in
    /// different orders, so the choice rests on the whole group and never on the blocks.
    pub(crate) fn blocking(&self, group_rows: usize, rows: usize) -> Blocking {
        let weight = &self.problem.weight;
        let few = group_rows <= self.few_rows;
        let matrix = self.matrix.as_ref().filter(|_| !few);
        let kernel = matrix.unwrap_or(&self.vector);
        if weight.blocks().is_some() {
            return self.blocking_of_blocks(matrix, rows);
        }
        let (nr, stride) = self.problem.widest_block(kernel);
        let (route, kc, nc) = match weight.form {
            Form::Packed if self.growth > 1 && !few => (Route::Expanded, self.kc, NC),
            Form::Packed if self.growth > 1 && weight.coding.is_some() => (Route::Codes, usize::MAX, stride),
            // One tile streams through its panels and needs no cache. A few keep their rows cached anyway.
            Form::Packed if matrix.is_none() && rows <= kernel.mr => (Route::Packed, usize::MAX, stride),
            Form::Packed if rows <= MEMORY_BOUND_ROWS => (Route::Packed, self.kc, stride),
            Form::Packed => (Route::Packed, self.kc, NC),
            Form::InnerDense if few => (Route::Dots, usize::MAX, stride),
            Form::ColumnsDense if few => (Route::InPlace, self.kc.min(64), IN_PLACE_NC),
            Form::Tiled if few => (Route::InPlace, self.kc, stride),
            _ => (Route::Repacked, self.kc, NC),
        };
        Blocking {
            route,
            on_matrix_unit: matrix.is_some(),
            kc,
            nr: nr.min(self.tasks.nr),
            stride,
            turns: nc / stride,
        }
    }

    /// Whether it keeps a copy of every row in the workspace.
    pub fn packs_rows(&self) -> bool {
        self.matrix.is_some() || self.problem.weight.blocks().is_some()
    }

    pub(crate) fn column_tasks(&self) -> usize {
        self.problem.columns().div_ceil(self.tasks.columns)
    }

    /// Describes it, with `name` for the product itself. For groups, it assumes that rows are shared evenly.
    pub fn phases(&self, name: &'static str) -> impl Iterator<Item = Phase> + use<> {
        let Problem { weight, combined_rows, .. } = self.problem;
        let group_rows = self.problem.typical_rows();
        let rows = group_rows.min(self.tasks.mc);
        let row_tasks = match combined_rows {
            Some(_) => 1,
            None => self.problem.busy_groups() * group_rows.div_ceil(self.tasks.mc),
        };
        let blocking = self.blocking(group_rows, rows);
        let matrix = self.matrix.filter(|_| blocking.on_matrix_unit);
        let kernel = match blocking.route {
            Route::Codes if weight.affine().is_some() => Microkernel::decoding(self.isa, weight.dtype),
            Route::Dots => Microkernel::inner_products(self.isa, weight.dtype),
            _ => matrix.unwrap_or(self.vector),
        };
        let split = Split::each(row_tasks.saturating_mul(self.column_tasks()), self.tasks.workers);
        let product = Phase::new(name, kernel.name, split)
            .block("mc", rows)
            .block("columns", self.tasks.columns)
            .block("kc", blocking.kc.saturating_mul(weight.depth()).min(weight.inner))
            .block("mr", kernel.mr)
            .block("nr", kernel.nr);
        let packing = match weight.blocks() {
            Some(_) => Some(Phase::new("quantise the rows", "blocks", self.packing)),
            None => matrix.map(|_| Phase::new("pack the rows", "micro_panels", self.packing)),
        };
        packing.into_iter().chain([product])
    }
}
