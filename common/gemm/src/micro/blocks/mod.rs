//! The microkernels of [block formats](crate::blocks), which multiply integers.
//!
//! | Module | Job |
//! |---|---|
//! | [`rows`] | rounds the activations to bytes |
//! | [`decode`] | reads a format's scales, and can expand its codes to bytes |
//! | [`vector`] | the loops around the register [`tile`], which takes codes as they are stored or as bytes |
//! | [`lookahead`] | prefetches the weight for that tile |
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
mod lookahead;
pub(crate) mod matrix;
#[cfg(target_arch = "aarch64")]
mod mmla;
pub(crate) mod rows;
mod tile;
mod vector;

use std::ops::Range;

use opwright_core::Token;
use opwright_simd::{ByteProduct, IntSimd, LANES, Span, select_exact};

use self::rows::QuantisedRow;
use self::tile::TileKernel;
use crate::blocks::{BLOCKS, Blocks, Format, Levels, SUPERBLOCK, Scheme};
use crate::format::LINE;

/// The tallest tile that is compiled, and the widest.
const MAX_ROWS: usize = 6;
pub(crate) const TILE_PANELS: usize = 2;

/// The rows of the tallest tile. Each of its sums takes two registers, or one and a place in memory.
pub(super) const fn tile_rows(registers: usize) -> usize {
    match registers {
        32.. => MAX_ROWS,
        8.. => 4,
        _ => 1,
    }
}

/// The panels of a tile of so many rows. A few rows are bound by memory, and with one panel at a time they can read
/// the weight as a single stream.
pub(super) const fn tile_panels(registers: usize, rows: usize) -> usize {
    if registers >= 32 && rows > 2 { TILE_PANELS } else { 1 }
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

/// One superblock of one panel, as it is stored.
#[derive(Clone, Copy)]
pub(crate) struct Superblock<'a> {
    pub(crate) coding: &'a Blocks,
    /// From its start on.
    pub(crate) bytes: Span<'a, u8>,
    pub(crate) blocks: usize,
}

/// Some superblocks of a few panels, and the rows that they multiply.
pub(crate) struct BlockOperands<'a> {
    pub(crate) coding: &'a Blocks,
    /// By superblock and then by row. It goes on past the last, up to a multiple of
    /// [`row_multiple`](crate::micro::Microkernel::row_multiple).
    pub(crate) left: &'a [QuantisedRow],
    /// As they are stored, and the blocks in each.
    pub(crate) panels: &'a [Span<'a, u8>],
    pub(crate) blocks: usize,
    /// What is needed next, and may be prefetched meanwhile: rows, and panels, if any follow.
    pub(crate) next_left: &'a [QuantisedRow],
    pub(crate) next_panels: &'a [Span<'a, u8>],
}

/// A worker's room for one superblock of each panel of a tile.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct BlockScratch {
    scales: [Scales; TILE_PANELS],
    /// A kernel on a matrix unit rewrites them in the form that its instruction takes.
    codes: [Expanded; TILE_PANELS],
    /// For [`amx_planes`] alone.
    high_planes: [Expanded; TILE_PANELS],
    /// Where AMX stores its tiles. That takes 7 ns in the first-level cache, and 29 in the second.
    products: [matrix::SumTile; 8],
}

// SAFETY: it is floats alone, with no padding.
unsafe impl bytemuck::Zeroable for BlockScratch {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for BlockScratch {}

// An AMX tile whose rows cross cache lines loads six times more slowly.
const _: () = assert!(size_of::<Line>() == LINE && size_of::<QuantisedRow>().is_multiple_of(LINE));

/// The kernels of one format on one instruction set.
pub(crate) struct BlockKernels {
    registers: usize,
    /// The most rows for which there are kernels that take the codes as they are stored.
    most_stored: usize,
    table: [u8; 16],
    /// By rows less one.
    stored: [TileKernel; MAX_ROWS],
    expanded: [TileKernel; MAX_ROWS],
    load_scales: unsafe fn(&Superblock, &mut Scales),
    expand: unsafe fn(&Superblock, &[u8; 16], &mut Expanded),
}

impl BlockKernels {
    pub(crate) fn of<F: Format>(token: Token) -> &'static Self {
        select_exact!(token, |simd| Self::on::<_, F>(simd))
    }

    fn on<S: IntSimd, F: Format>(_: S) -> &'static Self {
        &const {
            let tallest = tile_rows(S::REGISTERS);
            // Plain code and AVX-512 without VNNI are rare, and would be a third of all the kernels.
            let most_stored = match (S::REGISTERS, S::PRODUCT) {
                _ if F::SCHEME.bits == 8 => usize::MAX,
                (..8, _) => 0,
                (32.., ByteProduct::Pairs) => 2,
                _ => usize::MAX,
            };
            // Otherwise only several tiles are worth expanding for, and each of those has half the greatest height.
            let shortest_expanded = if most_stored < tallest { most_stored + 1 } else { tallest / 2 };
            Self {
                registers: S::REGISTERS,
                most_stored,
                table: F::SCHEME.unsigned_table(),
                stored: tile::table::<S>(&F::SCHEME, false, 1..=most_stored),
                expanded: tile::table::<S>(&F::SCHEME, true, shortest_expanded..=tallest),
                load_scales: decode::load_scales::<S, F>,
                expand: decode::expander::<S>(&F::SCHEME),
            }
        }
    }

    #[inline]
    pub(crate) fn load_scales(&self, from: &Superblock, to: &mut Scales) {
        // SAFETY: the table exists only for a detected instruction set.
        unsafe { (self.load_scales)(from, to) }
    }

    #[inline]
    pub(crate) fn expand(&self, from: &Superblock, to: &mut Expanded) {
        // SAFETY: the table exists only for a detected instruction set.
        unsafe { (self.expand)(from, &self.table, to) }
    }

    /// Some of its blocks, to the start of `to`.
    pub(crate) fn expand_blocks(&self, from: &Superblock, blocks: Range<usize>, to: &mut Expanded) {
        // The header is only skipped, so these are the codes of a shorter superblock that starts further on.
        let coding = from.coding;
        let start = coding.header_bytes(from.blocks) + coding.code_bytes(blocks.start)
            - coding.header_bytes(blocks.len());
        self.expand(
            &Superblock { coding, bytes: from.bytes.slice(start..from.bytes.len()), blocks: blocks.len() },
            to,
        );
    }
}

impl Scheme {
    /// The unsigned byte that each 4-bit code is decoded to, if there is a table.
    const fn unsigned_table(&self) -> [u8; 16] {
        let mut table = [0; 16];
        let mut code = 0;
        while let (Levels::Table(levels), ..16) = (&self.levels, code) {
            table[code] = (levels[code] as i32 + self.bias()) as u8;
            code += 1;
        }
        table
    }
}
