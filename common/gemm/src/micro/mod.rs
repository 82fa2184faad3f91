//! The microkernels, and the operands that they all take.
//!
//! | Module | Job |
//! |---|---|
//! | [`descriptor`] | each kernel's tile sizes, operand types, set-up and features; the choice among them |
//! | [`vector`] | the kernels in vector registers: [`outer`] products, their [`step`]s, and [`dots`] |
//! | [`codes`], [`fp8`] | those that decode a quantised weight as they go |
//! | [`blocks`] | those that multiply a block format's codes by bytes |
//! | [`scaled`] | those for training, in 16-bit integers and by Winograd's inner product |
//! | [`matrix`] | the kernels on a matrix unit: [`amx`], and `mmla` on Arm |
//! | [`pack`], [`left`] | packing the right operand into panels, and the left one for a matrix unit |
//! | [`prefetch`] | fetching the next block meanwhile |
//!
//! Every kernel sums into [`Accumulators`] in scratch memory, which an epilogue or a softmax then reads. The
//! loops around the kernels are compiled once, for all instruction sets.

mod amx;
pub(crate) mod blocks;
mod codes;
mod descriptor;
mod dots;
mod fp8;
pub(crate) mod left;
mod matrix;
#[cfg(target_arch = "aarch64")]
mod mmla;
mod outer;
mod pack;
mod prefetch;
#[forbid(unsafe_code)]
pub(crate) mod scaled;
mod step;
mod vector;

use std::ops::Range;

pub(crate) use self::codes::{CodeKernels, CodePanels, load_scales};
pub(crate) use self::descriptor::{LeftLayout, Microkernel};
pub(crate) use self::matrix::{MatrixKernel, MatrixLeft};
pub(crate) use self::pack::Matrix;
pub use self::prefetch::Walk;
pub(crate) use self::vector::VectorKernel;
use crate::format::LINE;

/// The most panels in a call of any kernel.
pub(crate) const MAX_PANELS: usize = 4;

/// Rows of sums, `f32` or the bits of `i32`.
pub(crate) struct Accumulators<'a> {
    sums: &'a mut [f32],
    rows: usize,
    stride: usize,
}

impl<'a> Accumulators<'a> {
    /// Panics if `sums` lacks a whole `stride` for each row.
    #[inline]
    pub(crate) fn new(sums: &'a mut [f32], rows: usize, stride: usize) -> Self {
        Self { sums: &mut sums[..rows * stride], rows, stride }
    }

    #[inline]
    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.sums[row * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.sums[row * self.stride..][..self.stride]
    }

    #[inline]
    fn slice(&mut self, rows: Range<usize>) -> Accumulators<'_> {
        Accumulators::new(&mut self.sums[rows.start * self.stride..], rows.len(), self.stride)
    }

    /// The address of a column in the first row.
    #[inline]
    fn column(&mut self, column: usize) -> *mut f32 {
        self.sums.as_mut_ptr().wrapping_add(column)
    }
}

/// A right operand: runs of sixteen columns.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    /// Where each panel's first step is.
    pub(crate) starts: [*const u8; MAX_PANELS],
    pub(crate) count: usize,
    pub(crate) steps: Steps<'a>,
    /// The memory that will be needed next, which is prefetched meanwhile.
    pub(crate) next: Option<Walk>,
}

impl Panels<'_> {
    /// `count` packed panels, `lines` lines apart, of which the first `steps` are used.
    #[inline]
    pub(crate) fn consecutive(start: *const u8, count: usize, lines: usize, steps: usize) -> Self {
        let starts = std::array::from_fn(|panel| start.wrapping_add(panel * lines * LINE));
        Self { starts, count, steps: Steps::Lines(steps), next: None }
    }
}

/// How the steps of [`Panels`] follow each other. A matrix unit takes only `Lines`.
#[derive(Clone, Copy)]
pub(crate) enum Steps<'a> {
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
    /// The bytes from the matrix's start to the first row.
    pub offset: isize,
    /// The bytes from each step to the next. A step of two rows has its second halfway.
    pub step: isize,
    /// How many steps there are.
    pub steps: usize,
}

/// What the sums of a product begin as.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// Zero.
    Zero,
    /// What they are.
    Resume,
    /// What they are, times a factor for each column, as an online softmax needs.
    Scaled(&'a [f32]),
}

/// The right operand of inner products: columns that are consecutive along K.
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

/// Cuts `range` into runs of `size`; the last may be shorter.
#[inline]
pub(crate) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start += size.min(rest.len());
        (start < rest.start).then_some(start..rest.start)
    })
}
