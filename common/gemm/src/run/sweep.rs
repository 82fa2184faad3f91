//! The loop nest of one task: pieces of the weight, each applied to every tile of rows.

use std::ops::Range;

use opwright_core::{Arena, Context};

use super::Operands;
use crate::format::{self, LINE, PANEL};
use crate::micro::{Columns, Kernels, Panels, STRIP_PANELS, Sums};
use crate::tiling::{Blocking, Product, Route};

/// Rows of one group, and output columns.
pub(super) struct Block {
    pub(super) group: usize,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) blocking: Blocking,
}

/// Sums that are complete, on their way to an epilogue.
pub(super) struct Finished<'a> {
    pub(super) group: usize,
    pub(super) rows: Range<usize>,
    /// Output columns. Their sums start each row of `sums`.
    pub(super) columns: Range<usize>,
    /// Where in each row the sums of the matching up columns start, if the product is gated.
    pub(super) up_at: usize,
    pub(super) sums: &'a [Sums],
}

/// One strip of columns over one block of K.
struct Piece {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    steps: Range<usize>,
    /// Which of the strips that take turns this is.
    turn: usize,
    route: Route,
}

pub(super) struct Sweep<'a> {
    product: &'a Product,
    operands: &'a Operands<'a>,
    kernels: &'static Kernels,
    sums: &'a mut [Sums],
    repacked: &'a mut [u8],
}

impl<'a> Sweep<'a> {
    pub(super) fn new(
        context: &Context,
        product: &'a Product,
        operands: &'a Operands,
        slot: &'a mut Arena,
    ) -> Self {
        let kernels = Kernels::new(context.token(), product.problem.weight.dtype);
        Self { product, operands, kernels, sums: slot.take(product.sums), repacked: slot.take(product.piece) }
    }

    /// Multiplies each block. Prefetching runs one piece ahead, across strips and groups too.
    pub(super) fn run(&mut self, blocks: impl Iterator<Item = Block>, finish: &mut dyn FnMut(Finished)) {
        let (strip, all_steps) = (self.product.strip, self.product.problem.weight.steps());
        let mut pending: Option<Piece> = None;
        for Block { group, rows, columns, blocking: Blocking { route, steps, strips } } in blocks {
            for together in chunks(columns, strips * strip) {
                // An empty K still has one piece, which yields zeros.
                for steps in chunks(0..all_steps.max(1), steps) {
                    for (turn, columns) in chunks(together.clone(), strip).enumerate() {
                        let steps = steps.start..steps.end.min(all_steps);
                        let next = Piece { group, rows: rows.clone(), columns, steps, turn, route };
                        if let Some(piece) = &pending {
                            self.multiply(piece, Some(&next), finish);
                        }
                        pending = Some(next);
                    }
                }
            }
        }
        if let Some(piece) = &pending {
            self.multiply(piece, None, finish);
        }
    }

    /// The address of a piece's first element.
    fn start(&self, piece: &Piece) -> *const u8 {
        self.operands.weight.address(piece.group, piece.columns.start, piece.steps.start)
    }

    fn multiply(&mut self, piece: &Piece, next: Option<&Piece>, finish: &mut dyn FnMut(Finished)) {
        let (problem, Operands { input, weight, .. }) = (&self.product.problem, self.operands);
        let next = next.map(|next| self.start(next).addr().wrapping_sub(self.start(piece).addr()) as isize);
        let Range { start, end } = piece.columns;
        let parts = [start..end, problem.columns() + start..problem.columns() + end];
        let parts = &parts[..1 + usize::from(problem.gated)];
        let skew = if piece.route == Route::Packed { problem.columns() % PANEL } else { 0 };
        let up_at = (end - start).next_multiple_of(PANEL) + skew;

        let sums = &mut self.sums[piece.turn * piece.rows.len()..][..piece.rows.len()];
        let left_step = format::depth(problem.weight.dtype) * input.dtype().size();
        let left = |row: usize| input.row(piece.rows.start + row).wrapping_add(piece.steps.start * left_step);
        let mut finish = |rows: Range<usize>, sums: &[Sums]| {
            if piece.steps.end == problem.weight.steps() {
                let rows = piece.rows.start + rows.start..piece.rows.start + rows.end;
                finish(Finished { group: piece.group, rows, columns: start..end, up_at, sums });
            }
        };

        if piece.route == Route::Dots {
            for (index, part) in parts.iter().enumerate() {
                let source = weight.matrix(piece.group, part.clone(), piece.steps.clone());
                let (stride, count, inner) = (source.column_stride, part.len(), source.inner);
                let to_up = problem.columns() as isize * stride;
                let next =
                    if index + 1 < parts.len() { to_up } else { next.unwrap_or(0) - index as isize * to_up };
                // SAFETY: `matrix` keeps within the weight, and `Product::check` saw that input rows cover K.
                unsafe {
                    self.kernels.dots(
                        left,
                        &Columns { start: source.start, stride, count, inner, next },
                        sums,
                        index * up_at,
                    )
                };
            }
            return finish(0..sums.len(), sums);
        }

        let whole = (end - start).is_multiple_of(PANEL) && weight.has_whole_steps(&piece.steps);
        let route = if piece.route == Route::InPlace && !whole { Route::Repacked } else { piece.route };
        let mut panels = Panels {
            starts: [std::ptr::null(); STRIP_PANELS],
            count: 0,
            steps: piece.steps.len(),
            row_stride: (route == Route::InPlace).then(|| weight.inner_stride()),
            next: next.filter(|_| route != Route::Repacked),
        };
        for part in parts {
            let first = if route == Route::Packed { part.start - part.start % PANEL } else { part.start };
            for columns in chunks(first..part.end, PANEL) {
                panels.starts[panels.count] = if route == Route::Repacked {
                    let bytes = panels.steps * LINE;
                    let panel = self.repacked[panels.count * bytes..][..bytes].as_mut_ptr();
                    // SAFETY: `matrix` keeps within the weight, and `panel` has a line for each step.
                    unsafe {
                        self.kernels.pack(&weight.matrix(piece.group, columns, piece.steps.clone()), panel)
                    };
                    panel.cast_const()
                } else {
                    weight.address(piece.group, columns.start, piece.steps.start)
                };
                panels.count += 1;
            }
        }
        // SAFETY: packed panels are padded, plain ones were checked to be whole, and
        // `Product::check` saw that input rows cover every step.
        unsafe {
            self.kernels.multiply((left, left_step as isize), &panels, sums, piece.steps.start > 0, finish)
        };
    }
}

/// Cuts `range` into runs of `size`; the last may be shorter.
fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start += size.min(rest.len());
        (start < rest.start).then_some(start..rest.start)
    })
}
