//! The microkernels, as a table of functions for one instruction set and one weight type.
//!
//! The loops around them are thereby compiled once. All of them sum into a *strip*: rows of
//! [`STRIP`] `f32` accumulators in scratch memory, which an epilogue or a softmax then reads.
//!
//! The left operand is never packed. Its rows are read through a pointer each, which makes
//! gathering free, and are in the type of [`input_dtype`].

mod codes;
mod dots;
mod pack;
mod prefetch;
mod step;
mod tile;

use std::ops::Range;

use opwright_core::{DType, Element, Isa, Token, bf16, f16};
use opwright_simd::{Float, Simd, select, select_exact};

pub(crate) use self::codes::{CODE_ROWS, CodeKernels, CodePanels, load_head};
use self::dots::{Dots, DotsKernel};
pub use self::pack::Matrix;
use self::prefetch::Prefetch;
pub use self::prefetch::Walk;
use self::step::{Bytes, Halves, Pairs, Single, Step, ZippedRows};
use self::tile::{Tile, TileKernel};
use crate::format::{self, LINE, PANEL};

/// Panels in a strip. With [`TILE_ROWS`], that fills 24 of AVX-512's 32 registers, and each step
/// makes 10 loads for 24 multiply-adds.
pub const STRIP_PANELS: usize = 4;
/// Accumulators in a row of a strip.
pub const STRIP: usize = STRIP_PANELS * PANEL;
/// The most rows that a microkernel takes.
pub const TILE_ROWS: usize = 6;

/// One row of a strip.
pub type Sums = [f32; STRIP];

/// The type in which kernels read the left operand: bf16 where it has a dot product, else `f32`.
pub fn input_dtype(isa: Isa, weight: DType) -> DType {
    if weight == DType::Bf16 && isa.has_bf16_dot() { DType::Bf16 } else { DType::F32 }
}

/// The vectors of accumulators that leave enough registers for the operands.
const fn accumulators<S: Simd>() -> usize {
    S::REGISTERS * 3 / 4
}

/// The right operand of [`Kernels::multiply`]: up to four runs of sixteen columns.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    /// Where each panel's first step is.
    pub starts: [*const u8; STRIP_PANELS],
    /// How many panels there are.
    pub count: usize,
    /// Where their steps are.
    pub steps: Steps<'a>,
    /// The memory that will be needed next, which is prefetched meanwhile.
    pub next: Option<Walk>,
}

/// How the steps of [`Panels`] follow each other.
#[derive(Clone, Copy)]
pub enum Steps<'a> {
    /// This many packed lines.
    Lines(usize),
    /// This many steps down a plain `[K, N]` matrix, with this many bytes between its rows.
    Rows(usize, isize),
    /// Down plain rows that lie in several places, such as pages.
    Runs(&'a [Run]),
}

/// Evenly spaced rows of a plain matrix.
#[derive(Clone, Copy, Default)]
pub struct Run {
    /// The bytes from the panels' starts to the first row.
    pub offset: isize,
    /// The bytes from each step to the next. A step of two rows has its second halfway.
    pub step: isize,
    /// How many steps there are.
    pub steps: usize,
}

impl Panels<'_> {
    /// `count` packed panels, `lines` lines apart, of which the first `steps` are used.
    pub fn consecutive(start: *const u8, count: usize, lines: usize, steps: usize) -> Self {
        let starts = std::array::from_fn(|panel| start.wrapping_add(panel * lines * LINE));
        Self { starts, count, steps: Steps::Lines(steps), next: None }
    }
}

/// What the sums of [`Kernels::multiply`] begin as.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// Zero.
    Zero,
    /// What they are.
    Resume,
    /// What they are, times a factor for each column, as an online softmax needs.
    Scaled(&'a Sums),
}

/// The right operand of [`Kernels::dots`]: columns that are consecutive along K.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    /// What `offsets` count from.
    pub start: *const u8,
    /// Where each column starts, in bytes.
    pub offsets: &'a [isize],
    /// K.
    pub inner: usize,
    /// As much memory again, which is prefetched meanwhile.
    pub next: Walk,
}

/// Cuts `rows` into tiles of nearly equal height: a short last tile would run far below peak.
#[inline(always)]
fn tiles(rows: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = if rows <= most { rows.min(1) } else { rows.div_ceil(most) };
    let (height, taller) = if count <= 1 { (rows, 0) } else { (rows / count, rows % count) };
    (0..count).map(move |tile| tile * height + tile.min(taller)..(tile + 1) * height + (tile + 1).min(taller))
}

/// The kernels of one instruction set for one weight type.
pub struct Kernels {
    /// Bytes in an element.
    size: usize,
    depth: usize,
    accumulators: usize,
    /// By rows and panels, each less one.
    packed: [[TileKernel; STRIP_PANELS]; TILE_ROWS],
    in_place: [[TileKernel; STRIP_PANELS]; TILE_ROWS],
    dots: [DotsKernel; TILE_ROWS],
    pack: unsafe fn(&Matrix, *mut u8),
    widen: unsafe fn(*const u8, usize, *mut u8),
}

impl Kernels {
    /// The table for a right operand of a floating `dtype`, or for plain `i8` that is widened to `f32`.
    // Inlined, every crate that calls it would compile all the kernels again.
    #[inline(never)]
    pub fn new(token: Token, dtype: DType) -> &'static Self {
        select!(token, |simd| Self::of(simd, dtype))
    }

    /// The table whose packed tiles multiply bytes by quantised rows, into `i32` sums.
    #[inline(never)]
    pub(crate) fn of_integers(token: Token) -> &'static Self {
        fn of<S: Simd>(_: S) -> &'static Kernels {
            &const {
                Kernels {
                    packed: tile::table::<S, Bytes>(),
                    ..Kernels::table::<S::Base, f32, Single, Single>()
                }
            }
        }
        select_exact!(token, |simd| of(simd))
    }

    /// How many values of k a step takes.
    pub fn depth(&self) -> usize {
        self.depth
    }

    fn of<S: Simd>(_: S, dtype: DType) -> &'static Self {
        match dtype {
            DType::I8 => {
                &const {
                    Self {
                        size: 1,
                        in_place: tile::table::<S::Base, Halves<i8>>(),
                        dots: dots::table::<S::Base, i8>(),
                        ..Self::table::<S::Base, f16, Halves<f16>, Halves<f16>>()
                    }
                }
            }
            DType::F32 => &const { Self::table::<S::Base, f32, Single, Single>() },
            DType::F16 => &const { Self::table::<S::Base, f16, Halves<f16>, Halves<f16>>() },
            _ if const { S::BF16_DOT } => &const { Self::table::<S, bf16, Pairs, ZippedRows>() },
            _ => &const { Self::table::<S::Base, bf16, Pairs, Halves<bf16>>() },
        }
    }

    const fn table<S: Simd, T: Float + Element, Packed: Step, InPlace: Step>() -> Self {
        Self {
            size: size_of::<T>(),
            depth: format::depth(T::DTYPE),
            accumulators: accumulators::<S>(),
            packed: tile::table::<S, Packed>(),
            in_place: tile::table::<S, InPlace>(),
            dots: dots::table::<S, T>(),
            pack: pack::panel::<S, T>,
            widen: pack::widen::<S, T>,
        }
    }

    /// Adds `left * right` to `sums`, beginning as `start` says. It calls `done`
    /// with each tile of rows while that is still in the first-level cache.
    ///
    /// Row `i` of the left operand starts at `left(i)`, and moves `left_step` bytes with each step.
    ///
    /// # Safety
    /// For each step, every row of the left operand must have [`Kernels::depth`] readable elements,
    /// and every panel that many rows of sixteen.
    #[inline]
    pub unsafe fn multiply(
        &self,
        (left, left_step): (impl Fn(usize) -> *const u8, isize),
        right: &Panels,
        sums: &mut [Sums],
        start: Start,
        mut done: impl FnMut(Range<usize>, &mut [Sums]),
    ) {
        let (walk, steps) = match right.steps {
            Steps::Lines(steps) => (Walk::straight(right.starts, LINE as isize), steps),
            Steps::Rows(steps, stride) => (Walk::down_rows(right.starts, stride, self.depth), steps),
            Steps::Runs(_) => (Walk::straight(right.starts, 0), 0),
        };
        let (packed, whole) =
            (matches!(right.steps, Steps::Lines(_)), [Run { offset: 0, step: walk.step, steps }]);
        let table = if packed { &self.packed } else { &self.in_place };
        let tiles = tiles(sums.len(), self.accumulators.min(TILE_ROWS));
        let height = sums.len().min(self.accumulators).min(TILE_ROWS);
        let adjoin = |two: &[*const u8]| two.len() == 1 || two[1] == two[0].wrapping_add(PANEL * self.size);
        let paired = packed || right.starts[..right.count].chunks(2).all(adjoin);
        let at_once = match [right.count, 2].map(|panels| paired && panels * height <= self.accumulators) {
            [true, _] => right.count,
            [_, true] => 2,
            _ => 1,
        };
        let calls = tiles.len() * if at_once == right.count { 1 } else { right.count.div_ceil(at_once) };
        let streams = calls == 1
            && steps > 0
            && right.next.is_none_or(|next| (next.step, next.run, next.pace) == (walk.step, walk.run, 1));
        let mut tile = Tile {
            left: [std::ptr::null(); TILE_ROWS],
            left_step,
            right: right.starts,
            runs: if let Steps::Runs(runs) = right.steps { runs } else { &whole },
            sums: std::ptr::null_mut(),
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
            let (sums, mut first) = (&mut sums[rows.clone()], 0);
            while first < right.count {
                if at_once < right.count {
                    tile.right = std::array::from_fn(|panel| right.starts[(first + panel) % STRIP_PANELS]);
                }
                if let Start::Scaled(factors) = start {
                    tile.factors = factors[first * PANEL..].as_ptr();
                }
                tile.sums = sums.as_mut_ptr().cast::<f32>().wrapping_add(first * PANEL);
                // SAFETY: the table exists only for a detected instruction set, `sums` has a row
                // for each of the tile's, and the caller vouches for the operands.
                unsafe { table[rows.len() - 1][at_once.min(right.count - first) - 1](&mut tile) };
                first += at_once;
            }
            done(rows, sums);
        }
    }

    /// Writes `left * right` to `sums`, from column `at`. This is the route for a few rows and a
    /// plain weight: it needs no packing, and pays with a reduction across lanes for each sum.
    /// It may write up to three sums past the last column.
    ///
    /// # Safety
    /// Each row `left(i)` and each column must have `right.inner` readable elements.
    #[inline]
    pub unsafe fn dots(
        &self,
        left: impl Fn(usize) -> *const u8,
        right: &Columns,
        sums: &mut [Sums],
        at: usize,
    ) {
        /// Columns are taken this many bytes at a time, to stay in the first-level cache for every tile.
        const CHUNK_BYTES: usize = 16 << 10;
        assert!(at + right.offsets.len().next_multiple_of(dots::COLUMNS) <= STRIP);
        let tiles = tiles(sums.len(), (self.accumulators / 2).clamp(1, TILE_ROWS));
        let fit = || (CHUNK_BYTES / (right.inner * self.size).max(1) / dots::COLUMNS).max(1) * dots::COLUMNS;
        let chunk = if tiles.len() == 1 { STRIP } else { fit() };
        // A tile too tall for four columns at once takes two, and so twice the steps.
        let passes =
            if sums.len().div_ceil(tiles.len().max(1)) * dots::COLUMNS <= self.accumulators { 1 } else { 2 };
        let mut dots = Dots {
            left: [std::ptr::null(); TILE_ROWS],
            right: right.start,
            offsets: &[],
            inner: right.inner,
            sums: std::ptr::null_mut(),
            prefetch: Prefetch::spread(Some(right.next), tiles.len() * passes),
        };
        for (offsets, first) in right.offsets.chunks(chunk).zip((0..).step_by(chunk)) {
            dots.offsets = offsets;
            for rows in tiles.clone() {
                dots.left.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = left(row));
                dots.sums = sums[rows.clone()].as_mut_ptr().cast::<f32>().wrapping_add(at + first);
                // SAFETY: as in `multiply`, and the columns end within the strip.
                unsafe { self.dots[rows.len() - 1](&mut dots) };
            }
        }
    }

    /// Writes `steps` lines of a 16-bit panel as a panel of `f32`.
    ///
    /// # Safety
    /// `panel` must be readable for that many lines, and `to` writable for twice as many.
    pub(crate) unsafe fn widen(&self, panel: *const u8, steps: usize, to: *mut u8) {
        // SAFETY: the table exists only for a detected instruction set; the rest is the caller's promise.
        unsafe { (self.widen)(panel, steps, to) }
    }

    /// Writes one panel, padded with zeros.
    ///
    /// # Safety
    /// Every element of `source` must be readable, and `panel` writable for a line for each step.
    #[inline]
    pub unsafe fn pack(&self, source: &Matrix, panel: *mut u8) {
        assert!(source.columns <= PANEL);
        // SAFETY: the table exists only for a detected instruction set; the rest is the caller's promise.
        unsafe { (self.pack)(source, panel) }
    }
}
