//! The microkernels of [block formats](crate::blocks), which multiply integers.
//!
//! | Module | Job |
//! |---|---|
//! | [`rows`] | rounds the activations to bytes |
//! | [`decode`] | reads a format's scales, and can expand its codes to bytes |
//! | [`tile`] | the register tile, for codes as they are stored or as bytes |
//! | [`matrix`] | the loops around the kernels on a matrix unit: [`amx_groups`], [`amx_planes`], and `mmla` on Arm |
//!
//! Every kernel gets the exact integer sum of each group, and then takes the same float steps in the order of k:
//!
//! | Scaling | For each superblock |
//! |---|---|
//! | floats | `sum += (dot * scale) * row_scale` for each group, then `sum += minimum * row_sum` for each |
//! | two levels | `sum += (super_scale * Σ scale * dot + super_minimum * Σ minimum * row_sum) * row_scale` |
//!
//! So a row's result depends neither on the other rows, nor on the tile or the route that it takes.

mod amx_groups;
mod amx_planes;
mod decode;
pub(crate) mod matrix;
#[cfg(target_arch = "aarch64")]
mod mmla;
pub(crate) mod rows;
mod tile;

use opwright_core::Token;
use opwright_simd::{IntSimd, LANES, Span, select_exact};

use self::rows::QuantisedRow;
use self::tile::{Tile, TileKernel};
use super::prefetch::BurstPrefetch;
use super::vector::even_tiles;
use super::{Accumulators, MAX_PANELS, Start, Walk, chunks};
use crate::blocks::{BLOCKS, Blocks, Format, Levels, SUPERBLOCK, Scheme};
use crate::format::{LINE, PANEL};

/// The tallest tile that is compiled.
const MAX_ROWS: usize = 6;
/// The panels in a block of the weight.
pub(super) const BLOCK_PANELS: usize = 2;

/// The rows and the panels of the largest tile. Each of its sums takes two registers, or one and a place in memory.
pub(super) const fn tile_size(registers: usize) -> (usize, usize) {
    match registers {
        32.. => (MAX_ROWS, 2),
        8.. => (4, 1),
        _ => (1, 1),
    }
}

/// A value for each channel of a panel: floats, or the bits of integers.
type Line = [f32; LANES];

/// The scales of one superblock of a panel.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Scales {
    pub(crate) super_scale: Line,
    pub(crate) super_minimum: Line,
    /// A float or an integer for each group. Where products are summed in pairs, the integer is in both halves.
    pub(crate) groups: [Line; SUPERBLOCK / 16],
    /// A float for each group, or an integer minimum in each half.
    pub(crate) offsets: [Line; BLOCKS],
}

// SAFETY: it is floats alone, with no padding.
unsafe impl bytemuck::Zeroable for Scales {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for Scales {}

/// The codes of one superblock of a panel, as unsigned bytes: a line for each step.
pub(crate) type Expanded = [Line; SUPERBLOCK / 4];

/// Some superblocks of one panel, as they are stored.
#[derive(Clone, Copy)]
pub(crate) struct Superblocks<'a> {
    pub(crate) coding: &'a Blocks,
    pub(crate) bytes: Span<'a, u8>,
    /// The blocks in all of them.
    pub(crate) blocks: usize,
}

/// The right operand of a product: the same superblocks of a few panels.
pub(crate) struct BlockPanels<'a> {
    pub(crate) coding: &'a Blocks,
    /// Where each panel's codes start. Those past `count` repeat one.
    pub(crate) starts: [*const u8; MAX_PANELS],
    pub(crate) count: usize,
    /// Whether the codes are [`Expanded`].
    pub(crate) is_expanded: bool,
    pub(crate) blocks: usize,
    /// By panel, then by superblock.
    pub(crate) scales: &'a [Scales],
    /// The memory that will be needed next, and the lines in each of its streams.
    pub(crate) next: Option<Walk>,
    pub(crate) next_lines: usize,
}

/// The kernels of one format on one instruction set.
pub(crate) struct BlockKernels {
    mr: usize,
    panels: usize,
    /// By rows less one.
    stored: [TileKernel; MAX_ROWS],
    expanded: [TileKernel; MAX_ROWS],
    load_scales: unsafe fn(Superblocks, &mut [Scales]),
    expand: unsafe fn(Superblocks, &mut [Expanded]),
}

impl BlockKernels {
    pub(crate) fn of<F: Format>(token: Token) -> &'static Self {
        select_exact!(token, |simd| Self::on::<_, F>(simd))
    }

    fn on<S: IntSimd, F: Format>(_: S) -> &'static Self {
        &const {
            let (mr, panels) = tile_size(S::REGISTERS);
            Self {
                mr,
                panels,
                stored: tile::table::<S>(&F::SCHEME, false),
                expanded: tile::table::<S>(&F::SCHEME, true),
                load_scales: decode::load_scales::<S, F>,
                expand: decode::expander::<S>(&F::SCHEME),
            }
        }
    }

    /// Fills one of `to` for each superblock.
    pub(crate) fn load_scales(&self, from: Superblocks, to: &mut [Scales]) {
        // SAFETY: the table exists only for a detected instruction set.
        unsafe { (self.load_scales)(from, to) }
    }

    /// Likewise.
    pub(crate) fn expand(&self, from: Superblocks, to: &mut [Expanded]) {
        // SAFETY: the table exists only for a detected instruction set.
        unsafe { (self.expand)(from, to) }
    }

    /// Adds `left * right` to `sums`, or writes it there. `left` is by superblock, then by row.
    ///
    /// # Safety
    /// `right` must be in the format of these kernels, and each of its panels must have the codes of its blocks.
    pub(crate) unsafe fn multiply(
        &self,
        left: &[QuantisedRow],
        right: &BlockPanels,
        sums: &mut Accumulators,
        start: Start,
    ) {
        let superblocks = right.blocks.div_ceil(BLOCKS);
        assert!(left.len() == superblocks * sums.rows && right.scales.len() == right.count * superblocks);
        assert!(right.count.next_multiple_of(self.panels) * PANEL <= sums.stride);
        if superblocks == 0 {
            return sums.sums.fill(0.0);
        }
        let scheme = right.coding.scheme();
        let table = if right.is_expanded { &self.expanded } else { &self.stored };
        let tiles = even_tiles(sums.rows, self.mr);
        let bursts = tiles.len() * right.count.div_ceil(self.panels) * right.blocks;
        let mut tile = Tile {
            left: std::ptr::null(),
            left_stride: sums.rows,
            codes: [std::ptr::null(); BLOCK_PANELS],
            codes_stride: match right.is_expanded {
                true => size_of::<Expanded>(),
                false => right.coding.superblock_bytes(BLOCKS),
            },
            scales: [std::ptr::null(); BLOCK_PANELS],
            blocks: right.blocks,
            table: scheme.unsigned_table(),
            offsets: scheme.offsets,
            sums: std::ptr::null_mut(),
            stride: sums.stride,
            resume: !matches!(start, Start::Zero),
            next: BurstPrefetch::new(right.next, right.next_lines, bursts),
        };
        for rows in tiles {
            tile.left = left[rows.start..].as_ptr();
            for panels in chunks(0..right.count, self.panels) {
                // A tile that lacks its second panel multiplies the first again.
                let both = [panels.start, panels.end - 1];
                tile.codes = both.map(|panel| right.starts[panel]);
                tile.scales = both.map(|panel| right.scales[panel * superblocks..].as_ptr());
                tile.sums = sums.slice(rows.clone()).column(panels.start * PANEL);
                // SAFETY: the table exists only for a detected instruction set. The rows, the scales and the sums
                // have been checked above, and the caller vouches for the codes.
                unsafe { table[rows.len() - 1](&mut tile) };
            }
        }
    }
}

impl Scheme {
    /// The unsigned byte that each 4-bit code is decoded to, if there is a table.
    fn unsigned_table(&self) -> [u8; 16] {
        let Levels::Table(levels) = self.levels else { return [0; 16] };
        let bias = self.bias();
        levels.map(|level| (i32::from(level) + bias) as u8)
    }
}

const _: () = assert!(size_of::<Line>() == LINE);
