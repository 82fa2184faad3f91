//! The loop nest of one worker: blocks of the weight, each applied to every tile of rows.

use std::ops::Range;

use opwright_core::{Arena, Context, Token, bf16};
use opwright_simd::{SpanMut, dispatch};

use super::epilogue::{self, Finished};
use super::source::Panel;
use super::{Operands, OutputBlock};
use crate::format::{LINE, PANEL};
use crate::micro::{
    Accumulators, CodeKernels, CodePanels, Columns, MAX_PANELS, MatrixKernel, MatrixLeft, Panels, Start,
    Steps, VectorKernel, Walk, chunks,
};
use crate::quant::Affine;
use crate::shape::Form;
use crate::tiling::{Blocking, Product, Route};

/// A KC by NR block of the weight, and the rows that it is about to multiply.
pub(super) struct WeightBlock {
    pub(super) group: usize,
    pub(super) rows: Range<usize>,
    /// Output columns.
    columns: Range<usize>,
    pub(super) steps: Range<usize>,
    pub(super) blocking: Blocking,
    /// Which of the blocks that take turns on these steps it is, and how many there are.
    pub(super) turn: usize,
    pub(super) turns: usize,
    /// Where its panels start in the weight, and how many there are. Unused for a block format.
    starts: [*const u8; MAX_PANELS],
    count: usize,
}

pub(super) struct Macrokernel<'a> {
    pub(super) product: &'a Product,
    pub(super) operands: &'a Operands<'a>,
    pub(super) token: Token,
    /// For the weight's own type. It also packs and widens blocks for the other kernels.
    vector: VectorKernel,
    pub(super) matrix: Option<MatrixKernel>,
    pub(super) packed_left: &'a [u8],
    pub(super) sums: &'a mut [f32],
    pub(super) block: &'a mut [u8],
    widened: &'a mut [f32],
    /// The rows that `widened` holds.
    widened_rows: Range<usize>,
}

impl<'a> Macrokernel<'a> {
    pub(super) fn new(
        context: &Context,
        product: &'a Product,
        operands: &'a Operands,
        packed_left: &'a [u8],
        slot: &'a mut Arena,
    ) -> Self {
        let token = context.token();
        Self {
            product,
            operands,
            token,
            vector: match product.problem.weight.widened {
                true => VectorKernel::widening(token, product.vector.right),
                false => VectorKernel::new(token, product.vector.right),
            },
            matrix: product.matrix.map(|kernel| MatrixKernel::new(token, kernel)),
            packed_left,
            sums: slot.take(product.scratch.sums),
            block: slot.take(product.scratch.block),
            widened: slot.take(product.scratch.widened),
            widened_rows: 0..0,
        }
    }

    /// Computes each block of the output. Prefetching runs one block of the weight ahead, across groups and tasks too.
    pub(super) fn run(
        &mut self,
        outputs: impl Iterator<Item = OutputBlock>,
        finish: &mut dyn FnMut(Finished),
    ) {
        let all_steps = self.product.problem.weight.steps();
        let mut pending: Option<WeightBlock> = None;
        for OutputBlock { group, rows, columns, blocking } in outputs {
            for nc_columns in chunks(columns, blocking.turns * blocking.nr) {
                let turns = nc_columns.len().div_ceil(blocking.nr);
                // An empty K still has one block, which yields zeros.
                for steps in chunks(0..all_steps.max(1), blocking.kc) {
                    for (turn, columns) in chunks(nc_columns.clone(), blocking.nr).enumerate() {
                        let mut next = WeightBlock {
                            group,
                            rows: rows.clone(),
                            columns,
                            steps: steps.start..steps.end.min(all_steps),
                            blocking,
                            turn,
                            turns,
                            starts: [std::ptr::null(); MAX_PANELS],
                            count: 0,
                        };
                        if self.product.problem.weight.blocks().is_none() {
                            self.locate(&mut next);
                        }
                        if let Some(block) = &pending {
                            self.multiply(block, Some(&next), finish);
                        }
                        pending = Some(next);
                    }
                }
            }
        }
        if let Some(block) = &pending {
            self.multiply(block, None, finish);
        }
    }

    /// The columns of the weight that a block has: its output's, and if the product is gated their up columns.
    fn parts(&self, block: &WeightBlock) -> impl Iterator<Item = Range<usize>> + use<> {
        let problem = &self.product.problem;
        let Range { start, end } = block.columns;
        [start..end, problem.columns() + start..problem.columns() + end]
            .into_iter()
            .take(1 + usize::from(problem.gated))
    }

    /// Those columns, a panel at a time.
    pub(super) fn panels(&self, block: &WeightBlock) -> impl Iterator<Item = Range<usize>> + use<> {
        let packed = self.product.problem.weight.form == Form::Packed;
        self.parts(block).flat_map(move |part| {
            chunks(part.start - if packed { part.start % PANEL } else { 0 }..part.end, PANEL)
        })
    }

    /// Finds a block's panels in the weight.
    fn locate(&self, block: &mut WeightBlock) {
        for columns in self.panels(block).take(MAX_PANELS) {
            // A narrow block repeats its last panel, so that every stream is worth prefetching.
            let start = self.operands.weight.address(block.group, columns.start, block.steps.start);
            block.starts[block.count..].fill(start);
            block.count += 1;
        }
    }

    fn multiply(
        &mut self,
        block: &WeightBlock,
        next: Option<&WeightBlock>,
        finish: &mut dyn FnMut(Finished),
    ) {
        let Self { product, token, .. } = *self;
        let Operands { input, weight, .. } = self.operands;
        let shape = &product.problem.weight;
        if let Some(coding) = shape.blocks() {
            return self.multiply_blocks(coding, block, next, finish);
        }
        let Blocking { route, on_matrix_unit, stride, .. } = block.blocking;
        let kernel = product.matrix.as_ref().filter(|_| on_matrix_unit).unwrap_or(&product.vector);

        let next = next.and_then(|next| {
            // On a matrix unit, a gated block is one panel of each half.
            let paired = !(on_matrix_unit && product.problem.gated);
            weight.walk(next.starts, next.steps.len(), paired)
        });
        let codes =
            shape.affine().filter(|_| weight.source().is_none()).map(|coding| block.codes(coding, next));
        let panels =
            (!matches!(route, Route::Dots | Route::Codes)).then(|| self.lay_out(block, codes.as_ref(), next));
        let is_widened = kernel.left != input.dtype();
        if is_widened {
            self.widen(block.rows.clone());
        }

        let parts = self.parts(block);
        let height = block.rows.len();
        let mut sums = Accumulators::new(&mut self.sums[block.turn * height * stride..], height, stride);
        let mut finish = |rows: Range<usize>, mut sums: Accumulators| {
            if block.steps.end < shape.steps() {
                return;
            }
            if shape.quantises_input() {
                let rows = block.rows.start + rows.start..block.rows.start + rows.end;
                epilogue::correct_integers(token, kernel, codes.as_ref(), input, rows, &mut sums);
            }
            finish(block.finished(product, rows, &sums));
        };
        let start = block.start();

        if let (Some(matrix), Some(panels), true) = (&self.matrix, &panels, on_matrix_unit) {
            let left = block.packed_left(product, self.packed_left);
            // SAFETY: `lay_out` gives whole panels, and these rows have been packed, with room for the overrun.
            return unsafe { matrix.multiply(left, panels, sums, start, &mut finish) };
        }

        let left_step = shape.depth() * kernel.left.size();
        let left = |row: usize| {
            let start = match is_widened {
                true => self.widened[row * product.scratch.widened_stride..].as_ptr().cast(),
                false => input.row(block.rows.start + row),
            };
            start.wrapping_add(block.steps.start * left_step)
        };
        if let Some(panels) = panels {
            let (vector, left_step) = match route {
                Route::Expanded => (VectorKernel::new(token, kernel.left), left_step / product.growth),
                _ => (self.vector, left_step),
            };
            // SAFETY: `lay_out` gives whole panels, and `Product::check` saw that input rows cover every step.
            return unsafe { vector.multiply((left, left_step as isize), &panels, sums, start, finish) };
        }
        if let Some(codes) = &codes {
            // SAFETY: packed panels are padded, and `Product::check` saw that input rows cover every step.
            unsafe { CodeKernels::new(token, codes.coding, kernel.left).multiply(left, codes, &mut sums) };
        } else {
            for (index, part) in parts.enumerate() {
                let source = weight.matrix(block.group, part, block.steps.clone());
                let offsets: [isize; MAX_PANELS * PANEL] =
                    std::array::from_fn(|column| source.column_stride.wrapping_mul(column as isize));
                let columns = Columns {
                    start: source.start,
                    offsets: &offsets[..source.columns],
                    inner: source.inner,
                    next: weight.walk_after(&source),
                };
                // SAFETY: `matrix` keeps within the weight, and `Product::check` saw that input rows cover K.
                unsafe { self.vector.dots(left, &columns, &mut sums, index * block.up_at(product)) };
            }
        }
        finish(0..height, sums);
    }

    /// Copies a few rows of bf16 as `f32`, unless they are those of the block before.
    fn widen(&mut self, rows: Range<usize>) {
        if std::mem::replace(&mut self.widened_rows, rows.clone()) == rows {
            return;
        }
        let shape = &self.product.problem.weight;
        let bytes = shape.steps() * shape.depth() * size_of::<bf16>();
        let stride = self.product.scratch.widened_stride;
        let copies = self.widened[..rows.len() * stride].chunks_exact_mut(stride);
        dispatch!(self.token, |simd| for (row, to) in rows.zip(copies) {
            SpanMut::from(to).convert_from(simd, self.operands.input.bytes(row, 0..bytes).cast::<bf16>());
        });
    }

    /// A block as whole panels for a kernel: where it lies, or in scratch memory.
    fn lay_out(
        &mut self,
        block: &WeightBlock,
        codes: Option<&CodePanels>,
        next: Option<Walk>,
    ) -> Panels<'static> {
        let weight = &self.operands.weight;
        let route = block.blocking.route;
        let steps = block.steps.len();
        let in_place = Panels { starts: block.starts, count: block.count, steps: Steps::Lines(steps), next };
        let is_whole = block.columns.len().is_multiple_of(PANEL) && weight.has_whole_steps(&block.steps);
        match (route, codes) {
            (Route::Packed, None) => return in_place,
            (Route::Packed, Some(codes)) => {
                let line = codes.coding.code_line(block.steps.start);
                return Panels {
                    starts: codes.starts.map(|panel| panel.wrapping_add(line * LINE)),
                    ..in_place
                };
            }
            (Route::InPlace, _) if is_whole => {
                return Panels { steps: Steps::Rows(steps, weight.inner_stride()), ..in_place };
            }
            _ => {}
        }

        let lines = steps * if route == Route::Expanded { self.product.growth } else { 1 };
        for (index, columns) in self.panels(block).enumerate() {
            let to = &mut self.block[index * lines * LINE..][..lines * LINE];
            let steps = block.steps.clone();
            if let Some(source) = weight.source() {
                let panel = Panel { shape: weight.shape(), group: block.group, columns, steps };
                panel.decode(self.token, source, bytemuck::cast_slice_mut(to));
                continue;
            }
            let to = to.as_mut_ptr();
            // SAFETY: the block lies within the weight, and `to` has a line for each step of floats.
            unsafe {
                match codes {
                    Some(&CodePanels { coding, starts, .. }) => {
                        let kernels = CodeKernels::new(self.token, coding, self.operands.input.dtype());
                        kernels.expand(coding, starts[index], steps, to);
                    }
                    None if route == Route::Expanded => {
                        self.vector.widen(block.starts[index], steps.len(), to)
                    }
                    None => self.vector.pack(&weight.matrix(block.group, columns, steps), to),
                }
            }
        }
        let stored = codes.map_or(steps, |codes| codes.coding.lines_before(steps));
        let next = next.map(|next| Walk { pace: (lines / stored.max(1)).max(1), ..next });
        Panels { next, ..Panels::consecutive(self.block.as_ptr(), block.count, lines, lines) }
    }
}

impl WeightBlock {
    fn start(&self) -> Start<'static> {
        if self.steps.start > 0 { Start::Resume } else { Start::Zero }
    }

    /// See [`Finished::up_at`].
    fn up_at(&self, product: &Product) -> usize {
        let problem = &product.problem;
        let skew = if problem.weight.form == Form::Packed { problem.columns() % PANEL } else { 0 };
        self.columns.len().next_multiple_of(PANEL) + skew
    }

    /// The sums of some of its rows, counted from its first.
    pub(super) fn finished<'a>(
        &self,
        product: &Product,
        rows: Range<usize>,
        sums: &'a Accumulators,
    ) -> Finished<'a> {
        let rows = self.rows.start + rows.start..self.rows.start + rows.end;
        Finished { group: self.group, rows, columns: self.columns.clone(), up_at: self.up_at(product), sums }
    }

    /// Its panels from their very start, as far as its last step.
    fn codes(&self, coding: Affine, next: Option<Walk>) -> CodePanels {
        let starts =
            self.starts.map(|start| start.wrapping_sub(coding.lines_before(self.steps.start) * LINE));
        CodePanels { coding, starts, count: self.count, steps: self.steps.end, next }
    }

    /// Its rows among those that have been packed. The blocks that take turns on them each prefetch a share of
    /// the rows that are needed next.
    fn packed_left(&self, product: &Product, packed: &[u8]) -> MatrixLeft {
        let kernel = product.matrix.as_ref().expect("the block is on the matrix unit");
        let all_steps = product.problem.weight.steps();
        let bytes_from =
            |step| product.packed_bytes(kernel, &self.rows, &(step..all_steps.min(step + self.blocking.kc)));
        let own = bytes_from(self.steps.start);
        let next = match () {
            _ if self.turns == 1 => 0..0,
            _ if self.steps.end < all_steps => bytes_from(self.steps.end),
            // A task that combines goes on to the next group, whose rows follow.
            _ if product.problem.combined_rows.is_some() => {
                own.end..packed.len().min(own.end + bytes_from(0).len())
            }
            // Any other most likely has the same rows again.
            _ if self.steps.start > 0 => bytes_from(0),
            _ => 0..0,
        };
        let share = |turn: usize| next.start + next.len() * turn / self.turns;
        MatrixLeft::Packed {
            start: packed[own.start..own.end + kernel.packed_overrun()].as_ptr(),
            next: packed[share(self.turn)..share(self.turn + 1)].as_ptr_range(),
        }
    }
}
