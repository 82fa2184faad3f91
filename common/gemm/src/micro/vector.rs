//! The kernels in vector registers, as a table of functions for one instruction set and one type of panel.
//!
//! They never need their left operand packed. Each row is read through its own pointer, which makes gathering free.

use std::ops::Range;

use opwright_core::{DType, Element, Token, bf16, f16};
use opwright_simd::{Float, Simd, select, select_exact};

use super::dots::{self, Dots, DotsKernel};
use super::outer::{self, OuterKernel, OuterTile};
use super::prefetch::Prefetch;
use super::step::{Bytes, Halves, Pairs, Single, Step, ZippedRows};
use super::{Accumulators, Columns, MAX_PANELS, Matrix, Microkernel, Panels, Run, Start, Steps, Walk, pack};
use crate::format::{self, LINE, PANEL};

/// The tallest tile that is compiled. Four panels wide, it fills 24 of AVX-512's 32 registers, and each step
/// makes 10 loads for 24 multiply-adds.
pub(super) const MAX_ROWS: usize = 6;

/// The vectors of sums that leave enough registers for the operands.
pub(super) const fn accumulators(registers: usize) -> usize {
    registers * 3 / 4
}

/// Cuts `rows` into tiles of nearly equal height: a short last tile would run far below peak.
#[inline(always)]
pub(super) fn even_tiles(rows: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = if rows <= most { rows.min(1) } else { rows.div_ceil(most) };
    let (height, taller) = if count <= 1 { (rows, 0) } else { (rows / count, rows % count) };
    (0..count).map(move |tile| tile * height + tile.min(taller)..(tile + 1) * height + (tile + 1).min(taller))
}

struct Table {
    /// Bytes in an element of the right operand.
    size: usize,
    depth: usize,
    /// By rows and panels, each less one.
    packed: [[OuterKernel; MAX_PANELS]; MAX_ROWS],
    in_place: [[OuterKernel; MAX_PANELS]; MAX_ROWS],
    dots: [DotsKernel; MAX_ROWS],
    pack: unsafe fn(&Matrix, *mut u8),
    widen: unsafe fn(*const u8, usize, *mut u8),
}

impl Table {
    const fn new<S: Simd, T: Float + Element, Packed: Step, InPlace: Step>() -> Self {
        Self {
            size: size_of::<T>(),
            depth: format::depth(T::DTYPE),
            packed: outer::table::<S, Packed>(),
            in_place: outer::table::<S, InPlace>(),
            dots: dots::table::<S, T>(),
            pack: pack::panel::<S, T>,
            widen: pack::widen::<S, T>,
        }
    }

    /// Only its packed tiles are of use.
    fn of_codes<S: Simd>(_: S) -> &'static Self {
        &const { Self { packed: outer::table::<S, Bytes>(), ..Self::new::<S::Base, f32, Single, Single>() } }
    }

    fn of_floats<S: Simd>(_: S, kernel: &Microkernel) -> &'static Self {
        match kernel.right {
            DType::I8 => {
                &const {
                    Self {
                        size: 1,
                        in_place: outer::table::<S::Base, Halves<i8>>(),
                        dots: dots::table::<S::Base, i8>(),
                        ..Self::new::<S::Base, f16, Halves<f16>, Halves<f16>>()
                    }
                }
            }
            DType::F32 => &const { Self::new::<S::Base, f32, Single, Single>() },
            DType::F16 => &const { Self::new::<S::Base, f16, Halves<f16>, Halves<f16>>() },
            _ if const { S::BF16_DOT } && kernel.left == DType::Bf16 => {
                &const { Self::new::<S, bf16, Pairs, ZippedRows>() }
            }
            _ => &const { Self::new::<S::Base, bf16, Pairs, Halves<bf16>>() },
        }
    }
}

/// [`Microkernel::vector`] on this processor.
#[derive(Clone, Copy)]
pub(crate) struct VectorKernel {
    table: &'static Table,
    mr: usize,
    /// The vectors in its tile.
    accumulators: usize,
}

impl VectorKernel {
    /// `right` is a floating type, `u8` for panels of codes, or `i8` for a plain matrix that is widened to `f32`.
    #[inline]
    pub(crate) fn new(token: Token, right: DType) -> Self {
        Self::of(token, &Microkernel::vector(token.isa(), right))
    }

    /// [`Microkernel::widening`] on this processor.
    #[inline]
    pub(crate) fn widening(token: Token, right: DType) -> Self {
        Self::of(token, &Microkernel::widening(token.isa(), right))
    }

    // Inlined, every crate that calls it would compile all the kernels again.
    #[inline(never)]
    fn of(token: Token, kernel: &Microkernel) -> Self {
        let table = match kernel.right {
            DType::U8 => select_exact!(token, |simd| Table::of_codes(simd)),
            _ => select!(token, |simd| Table::of_floats(simd, kernel)),
        };
        Self { table, mr: kernel.mr, accumulators: kernel.mr * kernel.nr / PANEL }
    }

    /// How many values of k a step of floats takes.
    #[inline]
    pub(crate) fn depth(&self) -> usize {
        self.table.depth
    }

    /// Adds `left * right` to `sums`, beginning as `start` says. It calls `done` with each tile of rows while
    /// that is still in the first-level cache.
    ///
    /// Row `i` of the left operand starts at `left(i)`, and moves `left_step` bytes with each step.
    ///
    /// # Safety
    /// Every row of the left operand and every panel must be readable for each step.
    #[inline]
    pub(crate) unsafe fn multiply(
        &self,
        (left, left_step): (impl Fn(usize) -> *const u8, isize),
        right: &Panels,
        mut sums: Accumulators,
        start: Start,
        mut done: impl FnMut(Range<usize>, Accumulators),
    ) {
        assert!(right.count * PANEL <= sums.stride);
        let (walk, steps) = match right.steps {
            Steps::Lines(steps) => (Walk::straight(right.starts, LINE as isize), steps),
            Steps::Rows(steps, stride) => (Walk::down_rows(right.starts, stride, self.depth()), steps),
            Steps::Runs(_) => (Walk::straight(right.starts, 0), 0),
        };
        let is_packed = matches!(right.steps, Steps::Lines(_));
        let table = if is_packed { &self.table.packed } else { &self.table.in_place };
        let tiles = even_tiles(sums.rows, self.mr);
        let at_once = self.panels_at_once(right, sums.rows.min(self.mr));
        let calls = tiles.len() * if at_once == right.count { 1 } else { right.count.div_ceil(at_once) };
        let streams = calls == 1
            && steps > 0
            && right.next.is_none_or(|next| (next.step, next.run, next.pace) == (walk.step, walk.run, 1));
        let one_run = [Run { offset: 0, step: walk.step, steps }];
        let mut tile = OuterTile {
            left: [std::ptr::null(); MAX_ROWS],
            left_step,
            right: right.starts,
            runs: if let Steps::Runs(runs) = right.steps { runs } else { &one_run },
            sums: std::ptr::null_mut(),
            stride: sums.stride,
            resume: !matches!(start, Start::Zero),
            factors: std::ptr::null(),
            prefetch: if streams {
                Prefetch::ahead(walk, steps, right.next)
            } else {
                Prefetch::spread(right.next, calls)
            },
        };
        for rows in tiles {
            tile.left.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = left(row));
            let mut sums = sums.slice(rows.clone());
            for panels in super::chunks(0..right.count, at_once) {
                if at_once < right.count {
                    tile.right =
                        std::array::from_fn(|panel| right.starts[(panels.start + panel) % MAX_PANELS]);
                }
                if let Start::Scaled(factors) = start {
                    tile.factors = factors[panels.start * PANEL..panels.end * PANEL].as_ptr();
                }
                tile.sums = sums.column(panels.start * PANEL);
                // SAFETY: the table exists only for a detected instruction set, `sums` has these rows and
                // panels, and the caller vouches for the operands.
                unsafe { table[rows.len() - 1][panels.len() - 1](&mut tile) };
            }
            done(rows, sums);
        }
    }

    /// As many as the registers hold for a tile of this height. Plain panels go in pairs that share a line.
    #[inline]
    fn panels_at_once(&self, right: &Panels, height: usize) -> usize {
        let adjoin =
            |two: &[*const u8]| two.len() == 1 || two[1] == two[0].wrapping_add(PANEL * self.table.size);
        let paired =
            matches!(right.steps, Steps::Lines(_)) || right.starts[..right.count].chunks(2).all(adjoin);
        [right.count, 2]
            .into_iter()
            .find(|panels| paired && panels * height <= self.accumulators)
            .unwrap_or(1)
    }

    /// Writes `left * right` to `sums`, from column `at`. This is the route for a few rows and a
    /// plain weight: it needs no packing, and pays with a reduction across lanes for each sum.
    /// It may write up to three sums past the last column.
    ///
    /// # Safety
    /// Each row `left(i)` and each column must have `right.inner` readable elements.
    #[inline]
    pub(crate) unsafe fn dots(
        &self,
        left: impl Fn(usize) -> *const u8,
        right: &Columns,
        sums: &mut Accumulators,
        at: usize,
    ) {
        /// Columns are taken this many bytes at a time, to stay in the first-level cache for every tile.
        const CHUNK_BYTES: usize = 16 << 10;
        assert!(at + right.offsets.len().next_multiple_of(dots::COLUMNS) <= sums.stride);
        let tiles = even_tiles(sums.rows, dots::rows(self.accumulators));
        let column_bytes = (right.inner * self.table.size).max(1);
        let fit = || (CHUNK_BYTES / column_bytes / dots::COLUMNS).max(1) * dots::COLUMNS;
        let chunk = if tiles.len() == 1 { usize::MAX } else { fit() };
        // A tile too tall for four columns at once takes two, and so twice the steps.
        let height = sums.rows.div_ceil(tiles.len().max(1));
        let passes = dots::COLUMNS / dots::columns(self.accumulators, height);
        let mut dots = Dots {
            left: [std::ptr::null(); MAX_ROWS],
            right: right.start,
            offsets: &[],
            inner: right.inner,
            sums: std::ptr::null_mut(),
            stride: sums.stride,
            prefetch: Prefetch::spread(Some(right.next), tiles.len() * passes),
        };
        for columns in super::chunks(0..right.offsets.len(), chunk) {
            dots.offsets = &right.offsets[columns.clone()];
            for rows in tiles.clone() {
                dots.left.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = left(row));
                dots.sums = sums.slice(rows.clone()).column(at + columns.start);
                // SAFETY: as in `multiply`, and the columns end within a row of `sums`.
                unsafe { self.table.dots[rows.len() - 1](&mut dots) };
            }
        }
    }

    /// Writes `steps` lines of a 16-bit panel as a panel of `f32`.
    ///
    /// # Safety
    /// `panel` must be readable for that many lines, and `to` writable for twice as many.
    pub(crate) unsafe fn widen(&self, panel: *const u8, steps: usize, to: *mut u8) {
        // SAFETY: the table exists only for a detected instruction set; the rest is the caller's promise.
        unsafe { (self.table.widen)(panel, steps, to) }
    }

    /// Writes one panel, padded with zeros.
    ///
    /// # Safety
    /// Every element of `source` must be readable, and `panel` writable for a line for each step.
    #[inline]
    pub(crate) unsafe fn pack(&self, source: &Matrix, panel: *mut u8) {
        assert!(source.columns <= PANEL);
        // SAFETY: the table exists only for a detected instruction set; the rest is the caller's promise.
        unsafe { (self.table.pack)(source, panel) }
    }
}
