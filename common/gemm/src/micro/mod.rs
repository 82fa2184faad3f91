//! The microkernels, as a table of functions for one instruction set and one weight type.
//!
//! The loops around them are thereby compiled once. All of them sum into a *strip*: rows of
//! [`STRIP`] `f32` accumulators in scratch memory, which an epilogue or a softmax then reads.
//!
//! The left operand is never packed. Its rows are read through a pointer each, which makes
//! gathering free, and are in the type of [`input_dtype`].

mod dots;
mod pack;
mod step;
mod tile;

use std::ops::Range;

use opwright_core::{DType, Isa, Token, bf16, f16};
use opwright_simd::{Simd, select};

use self::dots::{Dots, DotsKernel};
pub use self::pack::Matrix;
use self::step::{Halves, Pairs, Single, ZippedRows};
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
pub struct Panels {
    /// Where each panel's first step is.
    pub starts: [*const u8; STRIP_PANELS],
    /// How many panels there are.
    pub count: usize,
    /// How many steps each has.
    pub steps: usize,
    /// `None` for packed lines. Otherwise they are part of a plain `[K, N]` matrix with this many
    /// bytes between its rows.
    pub row_stride: Option<isize>,
    /// The distance in bytes to the like-shaped operand that comes next, which is prefetched meanwhile.
    pub next: Option<isize>,
}

impl Panels {
    /// `count` packed panels of `steps` lines, one after the other.
    pub fn consecutive(start: *const u8, count: usize, steps: usize) -> Self {
        let starts = std::array::from_fn(|panel| start.wrapping_add(panel * steps * LINE));
        Self { starts, count, steps, row_stride: None, next: None }
    }
}

/// The right operand of [`Kernels::dots`]: columns that are consecutive along K.
#[derive(Clone, Copy)]
pub struct Columns {
    /// Where the first one starts.
    pub start: *const u8,
    /// The bytes from each to the next.
    pub stride: isize,
    /// How many there are.
    pub count: usize,
    /// K.
    pub inner: usize,
    /// The distance in bytes to the like-shaped operand that comes next.
    pub next: isize,
}

/// Spreads the prefetching of the next operand over the row tiles of this one, so that memory is
/// kept busy at an even rate. Every `period` steps a tile asks for one more line of each stream.
#[derive(Clone, Copy)]
struct Prefetch {
    ahead: isize,
    period: usize,
}

impl Prefetch {
    fn share(next: Option<isize>, steps: usize, step: isize, tile: usize, tiles: usize) -> Self {
        match next {
            Some(next) => Self { ahead: next + (tile * steps / tiles) as isize * step, period: tiles },
            None => Self { ahead: 0, period: usize::MAX },
        }
    }
}

/// The kernels of one instruction set for one weight type.
pub struct Kernels {
    dtype: DType,
    accumulators: usize,
    /// By rows and panels, each less one.
    packed: [[TileKernel; STRIP_PANELS]; TILE_ROWS],
    in_place: [[TileKernel; STRIP_PANELS]; TILE_ROWS],
    dots: [DotsKernel; TILE_ROWS],
    pack: unsafe fn(&Matrix, *mut u8),
}

impl Kernels {
    /// The table for weights of a floating `dtype`.
    pub fn new(token: Token, dtype: DType) -> &'static Self {
        select!(token, |simd| Self::of(simd, dtype))
    }

    fn of<S: Simd>(_: S, dtype: DType) -> &'static Self {
        macro_rules! table {
            ($dtype:ident, $T:ty, $packed:ty, $in_place:ty) => {
                &const {
                    Self {
                        dtype: DType::$dtype,
                        accumulators: accumulators::<S>(),
                        packed: tile::table::<S, $packed>(),
                        in_place: tile::table::<S, $in_place>(),
                        dots: dots::table::<S, $T>(),
                        pack: pack::panel::<S, $T>,
                    }
                }
            };
        }
        match dtype {
            DType::F32 => table!(F32, f32, Single, Single),
            DType::F16 => table!(F16, f16, Halves<f16>, Halves<f16>),
            _ if S::BF16_DOT => table!(Bf16, bf16, Pairs, ZippedRows),
            _ => table!(Bf16, bf16, Pairs, Halves<bf16>),
        }
    }

    /// Cuts `rows` into tiles of nearly equal height: a short last tile would run far below peak.
    #[inline]
    fn tiles(rows: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let tiles = rows.div_ceil(most);
        let (height, taller) = (rows / tiles.max(1), rows % tiles.max(1));
        (0..tiles)
            .map(move |tile| tile * height + tile.min(taller)..(tile + 1) * height + (tile + 1).min(taller))
    }

    /// Adds `left * right` to `sums`, or overwrites them unless `resume` is set. It calls `done`
    /// with each tile of rows while that is still in the first-level cache.
    ///
    /// Row `i` of the left operand starts at `left(i)`, and moves `left_step` bytes with each step.
    ///
    /// # Safety
    /// For each step, every row of the left operand must have [`format::depth`] readable elements,
    /// and every panel that many rows of sixteen.
    #[inline]
    pub unsafe fn multiply(
        &self,
        (left, left_step): (impl Fn(usize) -> *const u8, isize),
        right: &Panels,
        sums: &mut [Sums],
        resume: bool,
        mut done: impl FnMut(Range<usize>, &[Sums]),
    ) {
        let (table, right_step) = match right.row_stride {
            None => (&self.packed, LINE as isize),
            Some(stride) => (&self.in_place, stride * format::depth(self.dtype) as isize),
        };
        let tiles = Self::tiles(sums.len(), self.accumulators.min(TILE_ROWS));
        let count = tiles.len();
        for (index, rows) in tiles.enumerate() {
            let mut tile = Tile {
                left: [std::ptr::null(); TILE_ROWS],
                left_step,
                right: right.starts,
                right_step,
                half_step: if self.dtype == DType::F32 { 0 } else { right_step / 2 },
                steps: right.steps,
                sums: std::ptr::null_mut(),
                resume,
                prefetch: Prefetch::share(right.next, right.steps, right_step, index, count),
            };
            tile.left.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = left(row));
            let sums = &mut sums[rows.clone()];
            let at_once = if rows.len() * right.count <= self.accumulators {
                right.count
            } else {
                self.accumulators / rows.len()
            };
            let mut first = 0;
            while first < right.count {
                tile.sums = sums.as_mut_ptr().cast::<f32>().wrapping_add(first * PANEL);
                // SAFETY: the table exists only for a detected instruction set, `sums` has a row
                // for each of the tile's, and the caller vouches for the operands.
                unsafe { table[rows.len() - 1][at_once.min(right.count - first) - 1](&tile) };
                first += at_once;
                tile.right = std::array::from_fn(|panel| right.starts[(first + panel) % STRIP_PANELS]);
            }
            done(rows, sums);
        }
    }

    /// Writes `left * right` to `sums`, from column `at`. This is the route for a few rows and a
    /// plain weight: it needs no packing, and pays with a reduction across lanes for each sum.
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
        assert!(at + right.count <= STRIP);
        let bytes = right.inner * self.dtype.size();
        let chunk = (CHUNK_BYTES / bytes.max(1) / dots::COLUMNS).max(1) * dots::COLUMNS;
        for first in (0..right.count).step_by(chunk) {
            let columns = chunk.min(right.count - first);
            let last = first + columns == right.count;
            let next =
                if last { right.next - first as isize * right.stride } else { chunk as isize * right.stride };
            let tiles = Self::tiles(sums.len(), (self.accumulators / 2).clamp(1, TILE_ROWS));
            let count = tiles.len();
            for (index, rows) in tiles.enumerate() {
                let mut dots = Dots {
                    left: [std::ptr::null(); TILE_ROWS],
                    right: right.start.wrapping_offset(first as isize * right.stride),
                    stride: right.stride,
                    columns,
                    inner: right.inner,
                    sums: sums[rows.clone()].as_mut_ptr().cast::<f32>().wrapping_add(at + first),
                    prefetch: Prefetch::share(Some(next), bytes / LINE, LINE as isize, index, count),
                };
                dots.left.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = left(row));
                // SAFETY: as in `multiply`, and the columns end within the strip.
                unsafe { self.dots[rows.len() - 1](&dots) };
            }
        }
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
