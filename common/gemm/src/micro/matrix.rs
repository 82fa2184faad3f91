//! Running a kernel on a matrix unit: its set-up, and the loops over its tiles.

use std::ops::Range;

use opwright_core::{DType, Token};
use opwright_simd::amx::{self, TileGuard};
use opwright_simd::{MatrixUnit, Simd, Span, SpanMut, Vector, dispatch};

use super::descriptor::Setup;
use super::prefetch::BurstPrefetch;
use super::{Accumulators, LeftLayout, MAX_PANELS, Microkernel, Panels, Start, Steps, Walk, chunks};
use crate::format::{LINE, PANEL};

/// The left operand of a matrix unit.
pub(crate) enum MatrixLeft {
    /// Rows that are consecutive along K, `stride` bytes apart.
    Rows { start: *const u8, stride: usize },
    /// [Micro-panels](super::left), and memory that is prefetched meanwhile.
    Packed { start: *const u8, next: Range<*const u8> },
}

/// One call of a kernel: at most MR rows, by the panels that NR columns touch.
pub(super) struct MatrixTile {
    pub(super) left: *const u8,
    /// The bytes from a row of the left operand to the next, and from a chunk of KR steps to the next.
    pub(super) row_stride: usize,
    pub(super) chunk_stride: usize,
    pub(super) rows: usize,
    pub(super) right: [*const u8; MAX_PANELS],
    pub(super) panels: usize,
    pub(super) steps: usize,
    pub(super) sums: *mut f32,
    /// The sums from a row to the next.
    pub(super) stride: usize,
    pub(super) resume: bool,
    pub(super) next_right: BurstPrefetch,
    pub(super) next_left: BurstPrefetch,
}

/// What undoes a kernel's set-up when it is dropped.
#[expect(dead_code, reason = "the guards are only dropped")]
enum Guard {
    None,
    #[cfg(target_arch = "x86_64")]
    Amx(TileGuard<amx::Hardware>),
    AmxModel(TileGuard<amx::Model>),
}

/// [`Microkernel::matrix`], set up on this thread for as long as the value lives.
pub(crate) struct MatrixKernel {
    pub(super) kernel: Microkernel,
    pub(super) token: Token,
    pub(super) unit: MatrixUnit,
    _guard: Guard,
}

impl MatrixKernel {
    /// Panics if the token lacks what the kernel needs.
    pub(crate) fn new(token: Token, kernel: Microkernel) -> Self {
        let unit =
            token.matrix_unit().filter(|_| kernel.runs_on(token.isa())).expect("the plan's matrix unit");
        let guard = match (kernel.setup, unit) {
            #[cfg(target_arch = "x86_64")]
            (Setup::ConfigureTiles, MatrixUnit::Amx(unit)) => {
                Guard::Amx(TileGuard::with_depth(unit, kernel.kr))
            }
            (Setup::ConfigureTiles, MatrixUnit::AmxModel(unit)) => {
                Guard::AmxModel(TileGuard::with_depth(unit, kernel.kr))
            }
            _ => Guard::None,
        };
        Self { kernel, token, unit, _guard: guard }
    }

    /// As [`VectorKernel::multiply`](super::VectorKernel::multiply). Panics on operands that the kernel cannot read.
    ///
    /// # Safety
    /// Each panel must be readable for every step. So must the rows of `left`, up to a multiple of
    /// [`Microkernel::row_multiple`]; if they are packed, that is [`Microkernel::packed_overrun`].
    pub(crate) unsafe fn multiply(
        &self,
        left: MatrixLeft,
        right: &Panels,
        mut sums: Accumulators,
        start: Start,
        done: &mut dyn FnMut(Range<usize>, Accumulators),
    ) {
        let kernel = &self.kernel;
        let Steps::Lines(steps) = right.steps else { panic!("a matrix unit multiplies packed panels") };
        assert!(right.count * PANEL <= sums.stride);
        let at_once = kernel.nr.div_ceil(PANEL);
        // The kernel prefetches after each chunk of each register tile.
        let bursts =
            sums.rows.div_ceil(kernel.mr) * (right.count * PANEL).div_ceil(kernel.nr) * (steps / kernel.kr);
        let mut tile = MatrixTile {
            left: std::ptr::null(),
            row_stride: kernel.chunk_bytes(),
            chunk_stride: kernel.chunk_bytes(),
            rows: 0,
            right: right.starts,
            panels: 0,
            steps,
            sums: std::ptr::null_mut(),
            stride: sums.stride,
            resume: !matches!(start, Start::Zero),
            next_right: BurstPrefetch::new(
                right.next,
                right.next.map_or(0, |next| steps * next.lines_in_step / next.pace),
                bursts,
            ),
            next_left: BurstPrefetch::new(None, 0, 0),
        };
        // Either way, the tile that begins at row `i` lies `i * row_bytes` after `first`.
        let (first, row_bytes) = match &left {
            MatrixLeft::Rows { start, stride } => {
                assert!(kernel.left_layout == LeftLayout::RowsOrPacked);
                tile.row_stride = *stride;
                (*start, *stride)
            }
            MatrixLeft::Packed { start, next } => {
                let walk = Walk::straight([next.start; Walk::STREAMS], LINE as isize);
                tile.next_left =
                    BurstPrefetch::new(Some(walk), (next.end.addr() - next.start.addr()) / LINE, bursts);
                (*start, kernel.packed_row_bytes(steps))
            }
        };

        for rows in chunks(0..sums.rows, kernel.mr) {
            tile.left = first.wrapping_add(rows.start * row_bytes);
            tile.rows = rows.len();
            if let MatrixLeft::Packed { .. } = left {
                tile.chunk_stride = rows.len() * kernel.chunk_bytes();
            }
            let mut sums = sums.slice(rows.clone());
            if let Start::Scaled(factors) = start {
                let factors = &factors[..right.count * PANEL];
                dispatch!(self.token, |simd| scale_columns(simd, &mut sums, factors));
            }
            for panels in chunks(0..right.count, at_once) {
                tile.right = std::array::from_fn(|panel| right.starts[(panels.start + panel) % MAX_PANELS]);
                tile.panels = panels.len();
                tile.sums = sums.column(panels.start * PANEL);
                // SAFETY: `sums` has these rows and panels, and the caller vouches for the operands.
                unsafe { self.run(&mut tile) };
            }
            done(rows, sums);
        }
    }

    /// # Safety
    /// `tile` must describe valid memory.
    unsafe fn run(&self, tile: &mut MatrixTile) {
        let bytes = self.kernel.right == DType::U8;
        // SAFETY: the guard has set this thread up, and the rest is the caller's promise.
        unsafe {
            match self.unit {
                #[cfg(target_arch = "x86_64")]
                MatrixUnit::Amx(unit) => super::amx::kernel(unit, bytes, tile),
                MatrixUnit::AmxModel(unit) => super::amx::kernel(unit, bytes, tile),
                #[cfg(target_arch = "aarch64")]
                MatrixUnit::Mmla(unit) => super::mmla::kernel(unit, bytes, tile),
            }
        }
    }
}

/// A matrix unit can only add to its sums, so they are scaled in memory first. Once a softmax has met its
/// greatest scores, most panels have nothing but ones for factors.
#[inline(always)]
fn scale_columns<S: Simd>(simd: S, sums: &mut Accumulators, factors: &[f32]) {
    for at in (0..factors.len()).step_by(PANEL) {
        let factor = Span::from(factors).load(simd, at);
        if S::Vector::bits(factor.equal(simd.splat(1.0))) == u16::MAX {
            continue;
        }
        for row in 0..sums.rows {
            let row = SpanMut::from(&mut sums.row_mut(row)[at..at + PANEL]);
            row.store(simd, 0, row.load(simd, 0) * factor);
        }
    }
}
