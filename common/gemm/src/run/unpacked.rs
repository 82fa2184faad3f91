//! Running a product with a weight's own values, which are unpacked a block at a time.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Element, Result, Split, Token, View, ViewMut, bf16, with_float};
use opwright_simd::{CACHE_LINE, Float, LANES, Simd, Span, SpanMut, Vector, dispatch, prefetch_far};

use super::{ReaderScratch, Weight};
use crate::format::PANEL;
use crate::micro::chunks;
use crate::micro::scaled::{LeftRun, RIGHT_LINES, RightRuns};
use crate::precision::{LONGEST_RUN, RUN_WORDS};
use crate::tile::{Kernel, Left, Line, PanelBuffer, Start};
use crate::tiling::unpacked::{NR, ROWS_AT_ONCE, UnpackedProduct};

/// What an [`UnpackedProduct`] reads.
#[derive(Clone, Copy)]
pub struct UnpackedOperands<'a> {
    /// Dense rows of any floating type.
    pub x: View<'a>,
    /// It may have fewer output channels than the one that was tiled.
    pub weight: Weight<'a>,
    /// Where each group's rows end, which must have been checked. Without it, all rows belong to the one group.
    pub ends: Option<View<'a>>,
    /// What the sums are added to.
    pub initial: Initial<'a>,
}

/// See [`UnpackedOperands::initial`].
#[derive(Clone, Copy)]
pub enum Initial<'a> {
    /// Nothing.
    Zero,
    /// One row of any floating type for each of the output's, or one for all.
    Rows(View<'a>),
    /// The output as it is.
    Output,
}

impl UnpackedProduct {
    /// Writes every row of `out`. Those past the last group get their initial values.
    ///
    /// Panics if the operands or the output are not those that were tiled. They may have fewer rows.
    pub fn run(
        &self,
        context: &Context,
        operands: &UnpackedOperands,
        out: &mut ViewMut,
        workspace: &mut Arena,
    ) -> Result<()> {
        let UnpackedOperands { x, weight, .. } = operands;
        let [depth, columns] = Self::extents(weight.shape(), self.transposed);
        assert!(x.width() == depth && out.width() == columns && out.rows() == x.rows());
        assert!(weight.shape().groups == self.weight.groups && weight.shape().coding == self.weight.coding);
        let ends = workspace.take(self.ends);
        let left = workspace.take(self.left);
        let mut slots = workspace.take_slots(self.slots);

        for block in self.blocks.iter().map(|block| block.start..block.end.min(x.rows())) {
            if block.is_empty() {
                break;
            }
            let [mut rows_before, mut tiles] = [block.start, 0];
            for (group, end) in ends.iter_mut().enumerate() {
                let own_ends = operands.ends.filter(|_| group < self.weight.groups);
                let row = own_ends.map_or(block.end, |ends| {
                    (ends.indices(0).get(group) as usize).clamp(block.start, block.end)
                });
                tiles += (row - rows_before).div_ceil(self.mc);
                (*end, rows_before) = ([row, tiles], row);
            }
            let ends = &*ends;
            self.convert_rows(context, operands, block.clone(), ends, left)?;

            let column_tasks = columns.div_ceil(self.task_columns);
            let out = &*out;
            context.for_each_with(
                Split::each(tiles * column_tasks, self.workers),
                &mut slots,
                |task, mut slot| {
                    let tile = task.start / column_tasks;
                    let group = ends.partition_point(|&[_, tiles]| tiles <= tile);
                    let [first_row, first_tile] =
                        group.checked_sub(1).map_or([block.start, 0], |before| ends[before]);
                    let [end_row, end_tile] = ends[group];
                    let rows = Split { items: end_row - first_row, tasks: end_tile - first_tile, workers: 1 }
                        .range(tile - first_tile);
                    let first_column = task.start % column_tasks * self.task_columns;
                    let mut task = Task {
                        product: self,
                        operands,
                        token: context.token(),
                        group,
                        rows: first_row + rows.start..first_row + rows.end,
                        columns: 0..0,
                        reader: &mut slot.take(self.scratch.reader)[0],
                        floats: slot.take(self.scratch.floats),
                        right: self.scratch.right.take(&mut slot),
                        sums: &mut slot.take(self.scratch.sums)[..rows.len()],
                    };
                    // Sums of no terms have no runs.
                    let left = left.get(task.rows.start - block.start..).unwrap_or_default();
                    for columns in chunks(first_column..columns.min(first_column + self.task_columns), NR) {
                        task.columns = columns;
                        // SAFETY: groups do not overlap, so these rows and columns are this task's alone. It has whole
                        // rows if a permutation scatters the columns.
                        unsafe { task.run(left, block.len(), out) };
                    }
                },
            );
        }
        Ok(())
    }

    /// Brings a block of the rows into the kernel's type, and into the order in which the weight stores K.
    fn convert_rows(
        &self,
        context: &Context,
        UnpackedOperands { x, weight, .. }: &UnpackedOperands,
        block: Range<usize>,
        ends: &[[usize; 2]],
        left: &mut [LeftRun],
    ) -> Result<()> {
        let runs = x.width().div_ceil(self.kc) * block.len();
        let left = &ViewMut::new(left[..runs].as_flattened_mut(), &[runs, RUN_WORDS + LANES])?;
        let split =
            Split { items: block.len(), tasks: self.conversion.tasks.min(block.len()), ..self.conversion };
        context.for_each(split, |rows| {
            let mut floats = [[0.0; LANES]; LONGEST_RUN / LANES];
            with_float!(x.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
                let group = ends.partition_point(|&[end, _]| end <= block.start + row);
                if group == self.weight.groups {
                    break;
                }
                let values = x.row::<T>(block.start + row);
                let order = weight.permutation(group).filter(|_| !self.transposed);
                for (index, ks) in chunks(0..values.len(), self.kc).enumerate() {
                    let depth = self.padded(ks.len());
                    let floats = &mut floats[..depth.div_ceil(LANES)];
                    load_run(simd, values, order, ks, floats);
                    // SAFETY: each row is in one task.
                    let to = unsafe { left.claim_row::<f32>(index * block.len() + row) };
                    match (self.scaled, self.format.dtype()) {
                        (Some(kernel), _) => kernel.pack_row(simd, floats, depth / kernel.depth(), to),
                        (_, DType::Bf16) => to.cast::<bf16>().convert_from(simd, floats.as_flattened().into()),
                        _ => to.convert_from(simd, floats.as_flattened().into()),
                    }
                }
            }));
        });
        Ok(())
    }
}

/// Fills `to` with some values of a row, and then zeros. With an `order`, `ks` are places in it.
#[inline(always)]
fn load_run<S: Simd, T: Float>(
    simd: S,
    row: Span<T>,
    order: Option<Span<u32>>,
    ks: Range<usize>,
    to: &mut [Line],
) {
    let Some(order) = order else {
        let values = row.slice(ks);
        for (line, to) in to.iter_mut().enumerate() {
            *to = values.load(simd, line * LANES).to_array();
        }
        return;
    };
    to.fill([0.0; LANES]);
    for (to, k) in to.as_flattened_mut().iter_mut().zip(order.slice(ks).iter()) {
        // An index from a damaged weight must not lead outside the row.
        *to = row.get((k as usize).min(row.len() - 1)).widen();
    }
}

/// A block of the output, and a worker's scratch memory.
struct Task<'a> {
    product: &'a UnpackedProduct,
    operands: &'a UnpackedOperands<'a>,
    token: Token,
    group: usize,
    rows: Range<usize>,
    /// If the product is transposed, they count K in the order in which it is stored.
    columns: Range<usize>,
    reader: &'a mut ReaderScratch,
    floats: &'a mut [[Line; LONGEST_RUN]],
    right: PanelBuffer<'a>,
    sums: &'a mut [[f32; NR]],
}

impl Task<'_> {
    /// `left` starts at its first row, and has so many from one run to the next.
    ///
    /// # Safety
    /// As for [`Task::store`].
    unsafe fn run(&mut self, left: &[LeftRun], rows_in_run: usize, out: &ViewMut) {
        let format = &self.product.format;
        let depth = if self.group < self.product.weight.groups { self.operands.x.width() } else { 0 };
        if depth == 0 {
            self.sums.fill([0.0; NR]);
            // SAFETY: the caller's promise.
            return with_float!(out.dtype(), T => unsafe { self.store::<T>(0..self.rows.len(), out) });
        }
        let rows_at_once = ROWS_AT_ONCE.next_multiple_of(format.row_multiple());
        Kernel::with(self.token, format, |kernel| {
            for (index, ks) in chunks(0..depth, self.product.kc).enumerate() {
                self.unpack(ks.clone());
                for rows in chunks(0..self.rows.len(), rows_at_once) {
                    // The output's rows are far apart, where the hardware's prefetcher would not find them.
                    if ks.end == depth {
                        self.prefetch(rows.clone(), out);
                    }
                    let left = &left[index * rows_in_run + rows.start..];
                    self.multiply(kernel, left, ks.len(), rows.clone(), index > 0);
                    if ks.end == depth {
                        // SAFETY: the caller's promise.
                        with_float!(out.dtype(), T => unsafe { self.store::<T>(rows, out) });
                    }
                }
            }
        });
    }

    /// Passes some of its rows by the right operand, which has `depth` values of k.
    fn multiply(
        &mut self,
        kernel: &Kernel,
        left: &[LeftRun],
        depth: usize,
        rows: Range<usize>,
        resume: bool,
    ) {
        let depth = self.product.padded(depth);
        let sums = &mut self.sums[rows];
        if let Some(scaled) = self.product.scaled {
            let right = RightRuns {
                runs: self.right.lines_mut().as_chunks().0.first_chunk().expect("NR columns were reserved"),
                count: self.columns.len().div_ceil(PANEL),
                words: depth / scaled.depth(),
                resume,
            };
            scaled.multiply(self.token, left, &right, sums);
        } else {
            let right = self.right.right(0..self.columns.len(), 0..depth);
            kernel.multiply(
                Left::from_rows(left),
                right,
                sums,
                if resume { Start::Resume } else { Start::Zero },
            );
        }
    }

    /// Makes the right operand for these values along the sum.
    fn unpack(&mut self, ks: Range<usize>) {
        let UnpackedProduct { format, scaled, transposed, .. } = self.product;
        let (channels, inner) = if *transposed { (&ks, &self.columns) } else { (&self.columns, &ks) };
        for channel in channels.clone().step_by(PANEL) {
            self.operands.weight.prefetch_panel([self.group, channel], inner.clone());
        }
        if *transposed {
            self.read_transposed(ks.clone());
        }
        let depth = self.product.padded(ks.len());
        for (panel, channel) in self.columns.clone().step_by(PANEL).enumerate() {
            let floats = &mut self.floats[if *transposed { panel } else { 0 }];
            if !transposed {
                self.operands.weight.read_panel(
                    self.token,
                    [self.group, channel],
                    ks.clone(),
                    self.reader,
                    floats,
                );
            }
            floats[ks.len()..depth].fill([0.0; LANES]);
            let to = &mut self.right.lines_mut().as_chunks_mut::<RIGHT_LINES>().0[panel];
            match scaled {
                Some(kernel) => kernel.pack_panel(self.token, &floats[..depth], to),
                None => write_panel(self.token, &floats[..depth], format.dtype(), to),
            }
        }
    }

    /// Its columns of some of its rows.
    fn prefetch(&self, rows: Range<usize>, out: &ViewMut) {
        let size = out.dtype().size();
        for row in rows {
            let start =
                out.as_mut_ptr().wrapping_offset(out.row_offset(self.rows.start + row) * size as isize);
            for byte in (self.columns.start * size..self.columns.end * size).step_by(CACHE_LINE) {
                prefetch_far(start.wrapping_add(byte));
            }
        }
    }

    /// Makes each of some output channels of the weight one k of `floats`.
    fn read_transposed(&mut self, channels: Range<usize>) {
        let mut lines = [[0.0; LANES]; NR];
        for (first, channel) in (0..).step_by(PANEL).zip(channels.step_by(PANEL)) {
            self.operands.weight.read_panel(
                self.token,
                [self.group, channel],
                self.columns.clone(),
                self.reader,
                &mut lines,
            );
            let squares = lines.as_chunks::<LANES>().0.iter().take(self.columns.len().div_ceil(LANES));
            dispatch!(self.token, |simd| for (lines, floats) in squares.zip(&mut *self.floats) {
                let mut square = [simd.zero(); LANES];
                for (vector, &line) in square.iter_mut().zip(lines) {
                    *vector = simd.vector(line);
                }
                Vector::transpose(&mut square);
                for (to, vector) in floats[first..first + LANES].iter_mut().zip(square) {
                    *to = vector.to_array();
                }
            });
        }
    }

    /// Writes some of its rows.
    ///
    /// # Safety
    /// No other thread may touch its rows and columns of `out`, nor those rows at all if K is permuted.
    unsafe fn store<T: Float + Element>(&mut self, rows: Range<usize>, out: &ViewMut) {
        let UnpackedOperands { weight, initial, .. } = self.operands;
        let is_permuted = self.product.transposed && self.group < weight.shape().groups;
        let order = is_permuted.then(|| weight.permutation(self.group)).flatten();
        dispatch!(self.token, |simd| for (row, sums) in
            (self.rows.start + rows.start..).zip(&mut self.sums[rows])
        {
            // SAFETY: the caller's promise.
            let to = unsafe { out.claim_row::<T>(row) };
            let sums = SpanMut::from(&mut sums[..self.columns.len()]);
            match initial {
                Initial::Zero => {}
                Initial::Output => add_row(simd, *to, self.columns.clone(), order, sums),
                Initial::Rows(rows) => with_float!(rows.dtype(), U => {
                    let from = rows.row::<U>(if rows.rank() == 1 { 0 } else { row });
                    add_row(simd, from, self.columns.clone(), order, sums);
                }),
            }
            match order {
                None => to.slice(self.columns.clone()).convert_from(simd, *sums),
                Some(order) => {
                    for (k, sum) in order.slice(self.columns.clone()).iter().zip(sums.iter()) {
                        to.set((k as usize).min(to.len() - 1), T::narrow(sum));
                    }
                }
            }
        });
    }
}

/// Adds some columns of a row to `sums`. With an `order`, they are places in it.
#[inline(always)]
fn add_row<S: Simd, T: Float>(
    simd: S,
    row: Span<T>,
    columns: Range<usize>,
    order: Option<Span<u32>>,
    sums: SpanMut<f32>,
) {
    let Some(order) = order else {
        let values = row.slice(columns).slice(0..sums.len());
        for at in (0..sums.len()).step_by(LANES) {
            sums.store(simd, at, sums.load(simd, at) + values.load(simd, at));
        }
        return;
    };
    for (at, k) in order.slice(columns).iter().enumerate() {
        sums.set(at, sums.get(at) + row.get((k as usize).min(row.len() - 1)).widen());
    }
}

/// Writes a panel of `f32` or bf16.
fn write_panel(token: Token, floats: &[Line], dtype: DType, to: &mut [Line]) {
    if dtype == DType::F32 {
        return to[..floats.len()].copy_from_slice(floats);
    }
    dispatch!(token, |simd| for (to, &[even, odd]) in to.iter_mut().zip(floats.as_chunks().0) {
        *to = Vector::zip_bf16(simd.vector(even), simd.vector(odd)).to_array();
    });
}
