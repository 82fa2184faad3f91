//! The loop nest of one task: pieces of the weight, each applied to every tile of rows.

use std::ops::Range;

use opwright_core::{Arena, Context};

use super::Operands;
use crate::format::{self, LINE, PANEL};
use crate::micro::{Columns, Kernels, Panels, STRIP_PANELS, Start, Sums, Walk};
use crate::tiling::{Blocking, Product, Route};

/// The least distance, in bytes, at which inner products prefetch.
const DOTS_LEAD: usize = 8 << 10;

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
    /// Where its panels start in the weight, and how many there are.
    starts: [*const u8; STRIP_PANELS],
    count: usize,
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
                        let starts = [std::ptr::null(); STRIP_PANELS];
                        let mut next = Piece {
                            group,
                            rows: rows.clone(),
                            columns,
                            steps,
                            turn,
                            route,
                            starts,
                            count: 0,
                        };
                        self.locate(&mut next);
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

    /// The columns of the weight that a piece multiplies: its own, and if it is gated their up columns.
    fn parts(&self, piece: &Piece) -> impl Iterator<Item = Range<usize>> + use<> {
        let (problem, Range { start, end }) = (&self.product.problem, piece.columns.clone());
        [start..end, problem.columns() + start..problem.columns() + end]
            .into_iter()
            .take(1 + usize::from(problem.gated))
    }

    /// Those columns, a panel at a time.
    fn panels(&self, piece: &Piece) -> impl Iterator<Item = Range<usize>> + use<> {
        let packed = piece.route == Route::Packed;
        self.parts(piece).flat_map(move |part| {
            chunks(part.start - if packed { part.start % PANEL } else { 0 }..part.end, PANEL)
        })
    }

    /// Finds a piece's panels in the weight.
    fn locate(&self, piece: &mut Piece) {
        for columns in self.panels(piece) {
            // A narrow strip repeats its last panel, so that every stream is worth prefetching.
            let start = self.operands.weight.address(piece.group, columns.start, piece.steps.start);
            piece.starts[piece.count..].fill(start);
            piece.count += 1;
        }
    }

    fn multiply(&mut self, piece: &Piece, next: Option<&Piece>, finish: &mut dyn FnMut(Finished)) {
        let (problem, Operands { input, weight, .. }) = (&self.product.problem, self.operands);
        let Range { start, end } = piece.columns;
        let skew = if piece.route == Route::Packed { problem.columns() % PANEL } else { 0 };
        let up_at = (end - start).next_multiple_of(PANEL) + skew;
        let (parts, panel_columns) = (self.parts(piece), self.panels(piece));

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
            for (index, part) in parts.enumerate() {
                let source = weight.matrix(piece.group, part.clone(), piece.steps.clone());
                let (stride, count, inner) = (source.column_stride, part.len(), source.inner);
                // The columns that follow in memory are nearly always those that are needed next.
                let bytes = inner * problem.weight.dtype.size();
                let ahead = source
                    .start
                    .wrapping_offset(stride.wrapping_mul(DOTS_LEAD.div_ceil(bytes.max(1)).max(4) as isize));
                let next = Walk::along_rows(ahead, bytes, stride);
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
            starts: piece.starts,
            count: piece.count,
            steps: piece.steps.len(),
            row_stride: (route == Route::InPlace).then(|| weight.inner_stride()),
            next: next.and_then(|next| weight.walk(next.starts, next.steps.len())),
        };
        if route == Route::Repacked {
            let bytes = panels.steps * LINE;
            for (index, columns) in panel_columns.enumerate() {
                let panel = self.repacked[index * bytes..][..bytes].as_mut_ptr();
                // SAFETY: `matrix` keeps within the weight, and `panel` has a line for each step.
                unsafe {
                    self.kernels.pack(&weight.matrix(piece.group, columns, piece.steps.clone()), panel)
                };
            }
            panels.starts = Panels::consecutive(self.repacked.as_ptr(), panels.count, panels.steps).starts;
        }
        // SAFETY: packed panels are padded, plain ones were checked to be whole, and
        // `Product::check` saw that input rows cover every step.
        unsafe {
            self.kernels.multiply(
                (left, left_step as isize),
                &panels,
                sums,
                if piece.steps.start > 0 { Start::Resume } else { Start::Zero },
                finish,
            )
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
