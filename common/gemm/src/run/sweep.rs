//! The loop nest of one task: pieces of the weight, each applied to every tile of rows.

use std::ops::Range;

use opwright_core::{Arena, Context, Token};
use opwright_simd::{Simd, Vector, dispatch};

use super::Operands;
use super::input::Foot;
use super::source::Panel;
use crate::format::{LINE, PANEL};
use crate::micro::{
    CodeKernels, CodePanels, Columns, Kernels, Panels, STRIP, STRIP_PANELS, Start, Steps, Sums, Walk,
    load_head,
};
use crate::quant::Coding;
use crate::shape::Form;
use crate::tiling::{Blocking, Product, Route};

/// The bytes that each stream of prefetches should cover at least, for inner products.
const DOTS_RUN: usize = 8 << 10;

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
    token: Token,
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
        let (token, weight) = (context.token(), &product.problem.weight);
        let kernels = if weight.quantises_input() {
            Kernels::of_integers(token)
        } else {
            Kernels::new(token, weight.dtype)
        };
        Self {
            product,
            operands,
            token,
            kernels,
            sums: slot.take(product.sums),
            repacked: slot.take(product.piece),
        }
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
        let packed = self.product.problem.weight.form == Form::Packed;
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
        let skew = if problem.weight.form == Form::Packed { problem.columns() % PANEL } else { 0 };
        let up_at = (end - start).next_multiple_of(PANEL) + skew;
        let next = next.and_then(|next| weight.walk(next.starts, next.steps.len()));
        let coded = problem
            .weight
            .coding
            .filter(|_| weight.source.is_none())
            .map(|coding| piece.code_panels(coding, next));
        let panels = match piece.route {
            Route::Dots | Route::Codes => None,
            _ => Some(self.lay_out(piece, coded.as_ref(), next)),
        };

        let (token, parts) = (self.token, self.parts(piece));
        let sums = &mut self.sums[piece.turn * piece.rows.len()..][..piece.rows.len()];
        let left_step = problem.weight.depth() * input.dtype().size();
        let left = |row: usize| input.row(piece.rows.start + row).wrapping_add(piece.steps.start * left_step);
        let mut finish = |rows: Range<usize>, sums: &mut [Sums]| {
            if piece.steps.end == problem.weight.steps() {
                let rows = piece.rows.start + rows.start..piece.rows.start + rows.end;
                if let Some(coded) = coded.as_ref().filter(|_| problem.weight.quantises_input()) {
                    dispatch!(token, |simd| scale_integers(simd, token, coded, input, rows.clone(), sums));
                } else if weight.sums_exactly() {
                    for (row, sums) in rows.clone().zip(&mut *sums) {
                        let excess = excess(token, input.foot(row));
                        *sums = sums.map(|sum| f32::from_bits(sum.to_bits().wrapping_sub(excess as u32)));
                    }
                }
                finish(Finished { group: piece.group, rows, columns: start..end, up_at, sums });
            }
        };

        if let Some(panels) = panels {
            let start = if piece.steps.start > 0 { Start::Resume } else { Start::Zero };
            let (kernels, left_step) = match piece.route {
                Route::Expanded => {
                    (Kernels::new(token, input.dtype()), (left_step / self.product.growth) as isize)
                }
                _ => (self.kernels, left_step as isize),
            };
            // SAFETY: `lay_out` gives whole panels, and `Product::check` saw that input rows cover every step.
            return unsafe { kernels.multiply((left, left_step), &panels, sums, start, finish) };
        }
        if let Some(coded) = &coded {
            // SAFETY: packed panels are padded, and `Product::check` saw that input rows cover every step.
            unsafe { CodeKernels::new(token, coded.coding, input.dtype()).multiply(left, coded, sums) };
        } else {
            for (index, part) in parts.enumerate() {
                let source = weight.matrix(piece.group, part.clone(), piece.steps.clone());
                let (stride, inner) = (source.column_stride, source.inner);
                let offsets: [isize; STRIP] =
                    std::array::from_fn(|column| stride.wrapping_mul(column as isize));
                // The columns that follow in memory are nearly always those that are needed next. A stream
                // takes `run` of them, so that it is long enough for the hardware's prefetcher to join in.
                let bytes = inner * problem.weight.dtype.size();
                let run = DOTS_RUN
                    .div_ceil(bytes.max(1))
                    .next_power_of_two()
                    .min(part.len().div_ceil(STRIP_PANELS)) as isize;
                let starts = std::array::from_fn(|stream| {
                    source.start.wrapping_offset(stride.wrapping_mul(run * (STRIP_PANELS + stream) as isize))
                });
                let next = match stride == bytes as isize {
                    true => Walk::along_rows(
                        starts,
                        run as usize * bytes,
                        stride.wrapping_mul(run * STRIP_PANELS as isize),
                    ),
                    false => Walk::along_rows(
                        [4, 5, 6, 7].map(|column| source.start.wrapping_offset(stride.wrapping_mul(column))),
                        bytes,
                        stride.wrapping_mul(4),
                    ),
                };
                let columns = Columns { start: source.start, offsets: &offsets[..part.len()], inner, next };
                // SAFETY: `matrix` keeps within the weight, and `Product::check` saw that input rows cover K.
                unsafe { self.kernels.dots(left, &columns, sums, index * up_at) };
            }
        }
        finish(0..sums.len(), sums);
    }

    /// A piece as whole panels for the register tiles: where it lies, or in scratch memory.
    fn lay_out(&mut self, piece: &Piece, coded: Option<&CodePanels>, next: Option<Walk>) -> Panels<'static> {
        let (weight, steps) = (&self.operands.weight, piece.steps.len());
        let in_place = Panels { starts: piece.starts, count: piece.count, steps: Steps::Lines(steps), next };
        let lines = steps * if piece.route == Route::Expanded { self.product.growth } else { 1 };
        let whole = piece.columns.len().is_multiple_of(PANEL) && weight.has_whole_steps(&piece.steps);
        match (piece.route, coded) {
            (Route::Packed, None) => return in_place,
            (Route::Packed, Some(coded)) => {
                let line = coded.coding.code_line(piece.steps.start);
                return Panels {
                    starts: coded.starts.map(|panel| panel.wrapping_add(line * LINE)),
                    ..in_place
                };
            }
            (Route::InPlace, _) if whole => {
                return Panels { steps: Steps::Rows(steps, weight.inner_stride()), ..in_place };
            }
            _ => {}
        }
        for (index, columns) in self.panels(piece).enumerate() {
            let to = &mut self.repacked[index * lines * LINE..][..lines * LINE];
            if let Some(source) = weight.source {
                let panel =
                    Panel { shape: weight.shape(), group: piece.group, columns, steps: piece.steps.clone() };
                panel.decode(self.token, source, bytemuck::cast_slice_mut(to));
                continue;
            }
            let to = to.as_mut_ptr();
            // SAFETY: the piece lies within the weight, and `to` has a line for each step of floats.
            unsafe {
                match coded {
                    Some(&CodePanels { coding, starts, .. }) => CodeKernels::new(
                        self.token,
                        coding,
                        self.operands.input.dtype(),
                    )
                    .expand(coding, starts[index], piece.steps.clone(), to),
                    None if piece.route == Route::Expanded => {
                        self.kernels.widen(piece.starts[index], steps, to)
                    }
                    None => self.kernels.pack(&weight.matrix(piece.group, columns, piece.steps.clone()), to),
                }
            }
        }
        let stored = coded.map_or(steps, |coded| coded.coding.lines_before(steps));
        let next = next.map(|next| Walk { pace: (lines / stored.max(1)).max(1), ..next });
        Panels { next, ..Panels::consecutive(self.repacked.as_ptr(), piece.count, lines, lines) }
    }
}

impl Piece {
    /// Its panels from their very start, as far as its last step.
    fn code_panels(&self, coding: Coding, next: Option<Walk>) -> CodePanels {
        let starts =
            self.starts.map(|start| start.wrapping_sub(coding.lines_before(self.steps.start) * LINE));
        CodePanels { coding, starts, count: self.count, steps: self.steps.end, next }
    }
}

/// What a row's sums have too much, as the weight's codes are stored with 128 added. Sums may have wrapped,
/// and come right again without it.
#[inline(always)]
fn excess(token: Token, foot: Foot) -> i32 {
    foot.total.wrapping_mul(128 - token.isa().byte_dot_bias())
}

/// Turns the `i32` sums of a product of codes into floats.
#[inline(always)]
fn scale_integers<S: Simd>(
    simd: S,
    token: Token,
    panels: &CodePanels,
    input: &super::Input,
    rows: Range<usize>,
    sums: &mut [Sums],
) {
    for (row, sums) in rows.zip(sums) {
        let foot = input.foot(row);
        for (sums, &panel) in sums.as_chunks_mut::<PANEL>().0.iter_mut().zip(&panels.starts[..panels.count]) {
            for sum in &mut *sums {
                *sum = (sum.to_bits() as i32).wrapping_sub(excess(token, foot)) as f32;
            }
            // SAFETY: every panel of this coding starts with a head.
            let (scale, offset) = unsafe { load_head(simd, panels.coding, panel) };
            let centred = offset.mul_add(simd.splat(-(foot.total as f32)), simd.vector(*sums));
            *sums = (centred * scale * simd.splat(foot.scale)).to_array();
        }
    }
}

/// Cuts `range` into runs of `size`; the last may be shorter.
pub(super) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start += size.min(rest.len());
        (start < rest.start).then_some(start..rest.start)
    })
}
