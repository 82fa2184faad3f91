//! Block formats on a matrix unit: the loops around its kernels, and the float steps that those share.
//!
//! One superblock of two panels is expanded at a time. It stays in the first-level cache while every row passes.

use opwright_simd::amx::{Amx, TILE_ROWS};
use opwright_simd::{IntSimd, MatrixUnit, SpanMut, Vector, Vectors, select_exact};

use super::rows::QuantisedRow;
use super::{BlockOperands, BlockScratch, Line, Scales, Superblock, TILE_PANELS, amx_groups, amx_planes};
use crate::blocks::{BLOCK, BLOCKS, Offsets, SUPERBLOCK, Scaling, Scheme};
use crate::format::{LINE, PANEL};
use crate::micro::prefetch::BurstPrefetch;
use crate::micro::step::unrolled;
use crate::micro::{Accumulators, MatrixKernel, Walk};

/// The panels that are expanded together.
pub(crate) const PANELS: usize = TILE_PANELS;
/// How often a kernel prefetches during one register tile of a superblock.
pub(super) const BURSTS: usize = 4;

/// An AMX tile of sums in memory: floats, or the bits of integers.
pub(super) type SumTile = [Line; TILE_ROWS];

/// One call of a kernel: all the rows, by one superblock of one or two panels.
pub(super) struct SuperblockProduct<'a> {
    pub(super) scheme: &'a Scheme,
    pub(super) blocks: usize,
    pub(super) panels: usize,
    pub(super) rows: usize,
    /// The rows, and then any others, up to a multiple of [`row_multiple`](crate::micro::Microkernel::row_multiple).
    pub(super) left: &'a [QuantisedRow],
    /// From the first panel's on, with `stride` lines from a row to the next.
    pub(super) sums: SpanMut<'a, Line>,
    pub(super) stride: usize,
    pub(super) scratch: &'a mut BlockScratch,
    pub(super) next: &'a mut Prefetches,
}

/// The walks over both operands' next blocks.
pub(super) struct Prefetches {
    left: BurstPrefetch,
    right: BurstPrefetch,
}

impl Prefetches {
    #[inline(always)]
    pub(super) fn fetch(&mut self) {
        self.right.fetch::<PANELS>();
        self.left.fetch::<1>();
    }
}

impl MatrixKernel {
    /// Adds the product to `sums`.
    ///
    /// # Safety
    /// This must be the kernel for the operands' format, and no other set-up may be in force on this thread.
    pub(crate) unsafe fn multiply_blocks(
        &self,
        operands: &BlockOperands,
        sums: &mut Accumulators,
        scratch: &mut BlockScratch,
    ) {
        let BlockOperands { coding, left, panels, blocks, next_left, next_panels } = *operands;
        let (rows, stride) = (sums.rows, sums.stride / PANEL);
        assert!(panels.len() <= stride);
        let sums = SpanMut::from(&mut *sums.sums).cast::<Line>();
        let decoder = (coding.definition.kernels)(self.token);

        let superblocks = blocks.div_ceil(BLOCKS);
        let bursts = superblocks * panels.len() * rows.div_ceil(self.kernel.mr) * BURSTS;
        let along_rows = Walk::straight([next_left.as_ptr().cast(); Walk::STREAMS], LINE as isize);
        // A narrow block repeats its last panel, so that every stream is worth prefetching.
        let along_panels = next_panels.last().map(|last| {
            let starts = std::array::from_fn(|index| next_panels.get(index).unwrap_or(last).as_ptr());
            Walk::straight(starts, LINE as isize)
        });
        let panel_lines = next_panels.first().map_or(0, |panel| panel.len() / LINE);
        let mut next = Prefetches {
            left: BurstPrefetch::new(Some(along_rows), size_of_val(next_left) / LINE, bursts),
            right: BurstPrefetch::new(along_panels, panel_lines, bursts),
        };
        for superblock in 0..superblocks {
            let blocks = BLOCKS.min(blocks - superblock * BLOCKS);
            let first_byte = superblock * coding.superblock_bytes(BLOCKS);
            for (pair, panels) in panels.chunks(PANELS).enumerate() {
                for (index, panel) in panels.iter().enumerate() {
                    let stored = Superblock { coding, bytes: panel.slice(first_byte..panel.len()), blocks };
                    decoder.load_scales(&stored, &mut scratch.scales[index]);
                    decoder.expand(&stored, &mut scratch.codes[index]);
                }
                let product = SuperblockProduct {
                    scheme: coding.scheme(),
                    blocks,
                    panels: panels.len(),
                    rows,
                    left: &left[superblock * rows..][..rows.next_multiple_of(self.kernel.row_multiple)],
                    sums: sums.slice(pair * PANELS..sums.len()),
                    stride,
                    scratch,
                    next: &mut next,
                };
                // SAFETY: the caller vouches for the set-up, and `product` is as its fields say.
                unsafe { self.add_superblock(product) };
            }
        }
    }

    /// # Safety
    /// As for [`MatrixKernel::multiply_blocks`], and the fields of `product` must be as they say.
    unsafe fn add_superblock(&self, product: SuperblockProduct) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.unit, self.token.vectors()) {
                #[cfg(target_arch = "x86_64")]
                (MatrixUnit::Amx(unit), Vectors::Avx512Bf16(_, simd)) => on_amx(unit, simd, product),
                #[cfg(target_arch = "aarch64")]
                (MatrixUnit::Mmla(unit), Vectors::NeonBf16(_, simd)) => {
                    super::mmla::kernel(unit, simd, product)
                }
                (MatrixUnit::AmxModel(unit), _) => {
                    select_exact!(self.token, |simd| on_amx(unit, simd, product))
                }
                _ => unreachable!("each matrix unit comes with those vectors"),
            }
        }
    }
}

/// Its safety is that of [`MatrixKernel::add_superblock`].
unsafe fn on_amx<U: Amx, S: IntSimd>(unit: U, simd: S, product: SuperblockProduct) {
    // SAFETY: the caller's promise. Each kernel's descriptor has had the tiles shaped for it.
    unsafe {
        match (product.scheme.scaling, product.scheme.group) {
            (Scaling::TwoLevel, _) => amx_planes::kernel(unit, simd, product),
            (Scaling::Floats, BLOCK) => amx_groups::kernel::<U, S, BLOCK>(unit, simd, product),
            (Scaling::Floats, _) => amx_groups::kernel::<U, S, { BLOCK / 2 }>(unit, simd, product),
        }
    }
}

/// A few rows of one panel's sums, and what a superblock's last float steps read.
pub(super) struct PanelSums<'a> {
    pub(super) scheme: &'a Scheme,
    pub(super) scales: &'a Scales,
    pub(super) left: &'a [QuantisedRow],
    /// From the first row's on, with `stride` lines from a row to the next.
    pub(super) sums: SpanMut<'a, Line>,
    pub(super) stride: usize,
}

impl SuperblockProduct<'_> {
    /// At most `height` rows from `first` on.
    #[inline(always)]
    pub(super) fn panel_sums(&self, panel: usize, first: usize, height: usize) -> PanelSums<'_> {
        PanelSums {
            scheme: self.scheme,
            scales: &self.scratch.scales[panel],
            left: &self.left[first..self.rows.min(first + height)],
            sums: self.sums.slice(first * self.stride + panel..self.sums.len()),
            stride: self.stride,
        }
    }
}

impl PanelSums<'_> {
    /// Ends a superblock of [`Scaling::Floats`], whose groups have been added.
    #[inline(always)]
    pub(super) fn add_offsets<S: IntSimd>(&self, simd: S, blocks: usize) {
        if self.scheme.offsets == Offsets::None {
            return;
        }
        // A block that is missing has a sum of +0, and adding -0 changes no float.
        let mut minima = [simd.splat(-0.0); BLOCKS];
        unrolled!(BLOCKS, |block| if block < blocks {
            minima[block] = self.scales.minimum(simd, self.scheme.offsets, block);
        });
        for (row, left) in self.left.iter().enumerate() {
            let mut sum = simd.vector(self.sums.get(row * self.stride));
            unrolled!(BLOCKS, |block| {
                sum = minima[block].mul_add(simd.as_floats(simd.splat_int(left.sums[block])), sum);
            });
            self.sums.set(row * self.stride, sum.to_array());
        }
    }

    /// Adds a superblock of [`Scaling::TwoLevel`]. `total` gives a row's `Σ scale * dot`, and must be `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn add_totals<S: IntSimd>(&self, simd: S, total: impl Fn(usize) -> S::Ints) {
        match (self.scheme.offsets, self.scheme.group) {
            (Offsets::None, _) => self.add_totals_with_minima::<S, 0>(simd, total),
            (_, BLOCK) => self.add_totals_with_minima::<S, { SUPERBLOCK / BLOCK / 2 }>(simd, total),
            _ => self.add_totals_with_minima::<S, { SUPERBLOCK / BLOCK }>(simd, total),
        }
    }

    /// For so many pairs of integer minima.
    #[inline(always)]
    fn add_totals_with_minima<S: IntSimd, const PAIRS: usize>(
        &self,
        simd: S,
        total: impl Fn(usize) -> S::Ints,
    ) {
        let super_scale = simd.vector(self.scales.super_scale);
        let super_minimum = simd.vector(self.scales.super_minimum);
        let mut minima = [simd.splat_int(0); BLOCKS];
        unrolled!(PAIRS, |pair| minima[pair] = simd.as_ints(simd.vector(self.scales.offsets[pair])));
        for (row, left) in self.left.iter().enumerate() {
            let mut scaled = simd.to_floats(total(row)) * super_scale;
            if PAIRS > 0 {
                let mut offset = simd.splat_int(0);
                unrolled!(PAIRS, |pair| offset =
                    simd.dot_i16(offset, minima[pair], simd.splat_int(left.sums[pair])));
                scaled = simd.to_floats(offset).mul_add(super_minimum, scaled);
            }
            let sum =
                scaled.mul_add(simd.splat(left.scales[0]), simd.vector(self.sums.get(row * self.stride)));
            self.sums.set(row * self.stride, sum.to_array());
        }
    }
}
