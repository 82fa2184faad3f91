//! The microkernels of a quantised weight whose input stays floating.
//!
//! For a few rows, integer codes are decoded in the registers and multiplied as they are, and each group's
//! scale and offset are applied to its sums: `scale * (sum(x * code) - offset * sum(x))`. For more
//! rows, a block is expanded to floats once, for the other kernels.

use std::ops::Range;

use opwright_core::{DType, Token};
use opwright_simd::{LANES, Simd, Span, Vector, select};

use super::fp8::Fp8;
use super::prefetch::Prefetch;
use super::step::{Cursor, Registers, each_panel, unrolled};
use super::vector::even_tiles;
use super::{Accumulators, MAX_PANELS, Walk};
use crate::format::{LINE, PANEL};
use crate::quant::{Affine, Quant, field_at};

/// The most rows in a tile: the codes and their decoded values take registers too.
const MAX_ROWS: usize = 4;
/// The sums from a row to the next. They are updated after every group, and a constant spares a register there.
pub(super) const STRIDE: usize = MAX_PANELS * PANEL;

/// How many fields of a line meet 32 bits of a row each: an `f32`, or a pair of bf16.
const fn fields<S: Simd, const BITS: u32>() -> usize {
    32 / BITS as usize / if S::BF16_DOT { 2 } else { 1 }
}

/// Whether a tile's sums, codes and decoded values leave a register for the left operand.
const fn fits(registers: usize, rows: usize, panels: usize) -> bool {
    panels * (rows + 2) < registers
}

/// The height of the tallest tile that fits.
pub(super) fn rows(registers: usize) -> usize {
    MAX_ROWS.min(registers - 3)
}

/// The most panels that fit beside so many rows.
pub(super) fn panels(registers: usize, rows: usize) -> usize {
    [4, 2].into_iter().find(|&panels| fits(registers, rows, panels)).unwrap_or(1)
}

/// Quantised panels, over all of K.
#[derive(Clone, Copy)]
pub(crate) struct CodePanels {
    pub(crate) coding: Affine,
    pub(crate) starts: [*const u8; MAX_PANELS],
    pub(crate) count: usize,
    pub(crate) steps: usize,
    /// The memory that will be needed next.
    pub(crate) next: Option<Walk>,
}

pub(super) struct CodeTile {
    left: [*const u8; MAX_ROWS],
    pub(super) right: CodePanels,
    /// They start as zeros.
    pub(super) sums: *mut f32,
    pub(super) prefetch: Prefetch,
}

impl CodeTile {
    #[inline(always)]
    pub(super) fn cursor<const R: usize, const P: usize>(&self) -> Cursor<R, P> {
        let left = std::array::from_fn(|row| self.left[row]);
        let right = std::array::from_fn(|panel| self.right.starts[panel]);
        Cursor { left, left_at: 0, right, right_at: 0, half_step: 0 }
    }
}

/// The bodies of the kernels for one kind of code. They must be `#[inline(always)]`.
pub(super) trait Decoder {
    /// # Safety
    /// `tile` must describe `R` rows and `P` panels of valid memory.
    unsafe fn multiply<S: Simd, const R: usize, const P: usize>(simd: S, tile: &mut CodeTile);

    /// # Safety
    /// As for [`CodeKernels::expand`].
    unsafe fn expand<S: Simd, const TO_BF16: bool>(
        simd: S,
        coding: Affine,
        panel: *const u8,
        steps: Range<usize>,
        to: *mut f32,
    );
}

/// Signed integers.
struct Integers<const BITS: u32>;

type TileKernel = unsafe fn(&mut CodeTile);
type Expand = unsafe fn(Affine, *const u8, Range<usize>, *mut u8);

/// The kernels of one instruction set, for one kind of code and one type of input.
pub(crate) struct CodeKernels {
    registers: usize,
    /// By rows less one, then for 1, 2 and 4 panels.
    tiles: [[TileKernel; 3]; MAX_ROWS],
    expand: Expand,
}

impl CodeKernels {
    /// `input` is `f32` or bf16. The tiles take bf16 only where that has a dot product.
    #[inline(never)]
    pub(crate) fn new(token: Token, coding: Affine, input: DType) -> &'static Self {
        select!(token, |simd| match coding.quant {
            Quant::Int4 => Self::of::<_, Integers<4>>(simd, input),
            Quant::Fp8 => Self::of::<_, Fp8>(simd, input),
            _ => Self::of::<_, Integers<8>>(simd, input),
        })
    }

    fn of<S: Simd, D: Decoder>(_: S, input: DType) -> &'static Self {
        match input {
            DType::Bf16 if const { S::BF16_DOT } => &const { Self::table::<S, D>(expand::<S, D, true>) },
            DType::Bf16 => &const { Self::table::<S::Base, D>(expand::<S::Base, D, true>) },
            _ => &const { Self::table::<S::Base, D>(expand::<S::Base, D, false>) },
        }
    }

    const fn table<S: Simd, D: Decoder>(expand: Expand) -> Self {
        const fn row<S: Simd, D: Decoder, const R: usize>() -> [TileKernel; 3] {
            [kernel::<S, D, R, 1>, kernel::<S, D, R, 2>, kernel::<S, D, R, 4>]
        }
        Self {
            registers: S::REGISTERS,
            tiles: [row::<S, D, 1>(), row::<S, D, 2>(), row::<S, D, 3>(), row::<S, D, 4>()],
            expand,
        }
    }

    /// Writes `left * right` to `sums`.
    ///
    /// # Safety
    /// Each row `left(i)` must have the elements of every step, and the panels must be whole.
    pub(crate) unsafe fn multiply(
        &self,
        left: impl Fn(usize) -> *const u8,
        right: &CodePanels,
        sums: &mut Accumulators,
    ) {
        assert!(sums.stride == STRIDE);
        let most = rows(self.registers);
        let tiles = even_tiles(sums.rows, most);
        let widest = panels(self.registers, sums.rows.min(most));
        let calls = tiles.len() * (right.count / widest + (right.count % widest).count_ones() as usize);
        let prefetch = if calls == 1 {
            let lines = right.coding.lines_before(right.steps);
            Prefetch::ahead(Walk::straight(right.starts, LINE as isize), lines, right.next)
        } else {
            Prefetch::spread(right.next, calls)
        };
        let mut tile = CodeTile {
            left: [std::ptr::null(); MAX_ROWS],
            right: *right,
            sums: std::ptr::null_mut(),
            prefetch,
        };
        for rows in tiles {
            tile.left.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = left(row));
            let mut sums = sums.slice(rows);
            sums.sums.fill(0.0);
            let mut first = 0;
            while first < right.count {
                let size = widest.min(right.count - first).ilog2() as usize;
                tile.right.starts = std::array::from_fn(|panel| right.starts[(first + panel) % MAX_PANELS]);
                tile.sums = sums.column(first * PANEL);
                // SAFETY: the table exists only for a detected instruction set, `sums` has a row
                // for each of the tile's, and the caller vouches for the operands.
                unsafe { self.tiles[sums.rows - 1][size](&mut tile) };
                first += 1 << size;
            }
        }
    }

    /// Writes `steps` of a panel as a panel of the input's type.
    ///
    /// # Safety
    /// The panel must have these steps, and `to` room for their values.
    pub(crate) unsafe fn expand(&self, coding: Affine, panel: *const u8, steps: Range<usize>, to: *mut u8) {
        // SAFETY: the table exists only for a detected instruction set; the rest is the caller's promise.
        unsafe { (self.expand)(coding, panel, steps, to) }
    }
}

/// The scales and the offsets of a group, from its lines of them.
///
/// # Safety
/// Those lines must be readable.
#[inline(always)]
pub(crate) unsafe fn load_scales<S: Simd>(
    simd: S,
    coding: Affine,
    lines: *const u8,
) -> (S::Vector, S::Vector) {
    // SAFETY: scales of `f32` have a second line.
    unsafe {
        let first = simd.load::<f32>(lines.cast());
        if coding.f32_scales { (first, simd.load::<f32>(lines.add(LINE).cast())) } else { first.unzip_bf16() }
    }
}

/// # Safety
/// The processor must have `S`, and `tile` must describe `R` rows and `P` panels of valid memory.
unsafe fn kernel<S: Simd, D: Decoder, const R: usize, const P: usize>(tile: &mut CodeTile) {
    if const { !fits(S::REGISTERS, R, P) } {
        unreachable!("a tile that does not fit the registers");
    }
    // SAFETY: both are the caller's promise.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || D::multiply::<S, R, P>(simd, tile),
        );
    }
}

/// # Safety
/// The processor must have `S`; the rest is as for [`CodeKernels::expand`].
unsafe fn expand<S: Simd, D: Decoder, const TO_BF16: bool>(
    coding: Affine,
    panel: *const u8,
    steps: Range<usize>,
    to: *mut u8,
) {
    // SAFETY: both are the caller's promise.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || D::expand::<S, TO_BF16>(simd, coding, panel, steps, to.cast()),
        );
    }
}

impl<const BITS: u32> Decoder for Integers<BITS> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, const R: usize, const P: usize>(simd: S, tile: &mut CodeTile) {
        let CodeTile {
            right: CodePanels { coding, steps: mut remaining, .. },
            sums: homes,
            mut prefetch,
            ..
        } = *tile;
        let mut at: Cursor<R, P> = tile.cursor();
        let Cursor { left, right, .. } = at;
        let (words, group_steps) = (fields::<S, BITS>(), coding.group_steps());

        while remaining > 0 {
            let (scales, first) = (at.right_at, at.left_at);
            let steps = group_steps.min(remaining);
            at.right_at += (coding.scale_lines() * LINE) as isize;
            prefetch.during(coding.scale_lines(), || ());
            let mut sums: Registers<S, R, P> = [[simd.zero(); P]; R];
            prefetch.during(
                steps,
                #[inline(always)]
                || {
                    // SAFETY: the caller vouches for this step of every row and panel.
                    unsafe {
                        let lines = each_panel!(simd, |panel| simd.load::<f32>(at.panel(panel, 0)));
                        unrolled!(fields::<S, BITS>(), |field| if S::BF16_DOT {
                            let pairs = each_panel!(simd, |panel| lines[panel]
                                .field_pair::<BITS>(field_at(BITS, 2 * field)));
                            at.update::<S, true>(simd, &mut sums, field, pairs);
                        } else {
                            let values =
                                each_panel!(simd, |panel| lines[panel].field::<BITS>(field_at(BITS, field)));
                            at.update::<S, false>(simd, &mut sums, field, values);
                        });
                    }
                    at.left_at += 4 * words as isize;
                    at.right_at += LINE as isize;
                },
            );
            remaining -= steps;

            let mut minus_totals = [0.0; R];
            for (minus_total, row) in minus_totals.iter_mut().zip(left) {
                // SAFETY: these are the elements that were just passed.
                *minus_total =
                    -total(simd, unsafe { Span::from_raw(row.offset(first).cast::<f32>(), steps * words) });
            }
            unrolled!(P, |panel| {
                // SAFETY: these are the scales that were just passed, and these are the tile's own sums.
                unsafe {
                    let (scale, offset) = load_scales(simd, coding, right[panel].offset(scales));
                    unrolled!(R, |row| {
                        let (home, sum) = (
                            homes.add(row * STRIDE + panel * PANEL),
                            offset.mul_add(simd.splat(minus_totals[row]), sums[row][panel]),
                        );
                        simd.store(home, sum.mul_add(scale, simd.load(home)));
                    });
                }
            });
        }
        tile.prefetch = prefetch;
    }

    #[inline(always)]
    unsafe fn expand<S: Simd, const TO_BF16: bool>(
        simd: S,
        coding: Affine,
        panel: *const u8,
        steps: Range<usize>,
        mut to: *mut f32,
    ) {
        for (scales, lines) in coding.runs(steps) {
            // SAFETY: only the lines of these steps and of their scales are read, and their values written.
            unsafe {
                let (scale, offset) = load_scales(simd, coding, panel.add(scales * LINE));
                let base = simd.zero() - offset * scale;
                for line in lines {
                    let codes = simd.load::<f32>(panel.add(line * LINE).cast());
                    unrolled!(16 / BITS as usize, |pair| {
                        let even = codes.field::<BITS>(field_at(BITS, 2 * pair)).mul_add(scale, base);
                        let odd = codes.field::<BITS>(field_at(BITS, 2 * pair + 1)).mul_add(scale, base);
                        if TO_BF16 {
                            simd.store(to, S::Vector::zip_bf16(even, odd));
                            to = to.add(PANEL);
                        } else {
                            simd.store(to, even);
                            simd.store(to.add(PANEL), odd);
                            to = to.add(2 * PANEL);
                        }
                    });
                }
            }
        }
    }
}

/// The sum of some of a row's elements.
#[inline(always)]
fn total<S: Simd>(simd: S, words: Span<f32>) -> f32 {
    let mut sum = simd.zero();
    for at in (0..words.len()).step_by(LANES) {
        let words = words.load(simd, at);
        sum = if S::BF16_DOT { sum + (words.unzip_bf16().0 + words.unzip_bf16().1) } else { sum + words };
    }
    sum.reduce_sum()
}
