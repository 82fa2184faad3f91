//! Block formats in vector registers: the loops around the register tile.

use opwright_simd::{Span, is_amd};

use super::tile::{Lookahead, Tile};
use super::{BlockKernels, BlockOperands, BlockScratch, Superblock, TILE_PANELS, tile_panels, tile_rows};
use crate::blocks::BLOCKS;
use crate::format::PANEL;
use crate::micro::{Accumulators, MAX_PANELS};
use crate::tiling::NC;

/// How far ahead each panel is prefetched, at least. On Zen 5, 4 to 8 KiB do equally well.
const PREFETCH_BYTES: usize = 6 << 10;

impl BlockKernels {
    /// Adds the product to `sums`. A superblock is decoded once, and stays in the first-level cache while every row
    /// passes.
    ///
    /// # Safety
    /// The operands must be in the format of these kernels.
    pub(crate) unsafe fn multiply(
        &self,
        operands: &BlockOperands,
        sums: &mut Accumulators,
        scratch: &mut BlockScratch,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            // Several tiles have at least half the greatest height, and so as many panels as the rows would have.
            match tile_panels(self.registers, sums.rows) {
                1 => self.multiply_by::<1>(operands, sums, scratch),
                _ => self.multiply_by::<TILE_PANELS>(operands, sums, scratch),
            }
        }
    }

    /// Whether so many tiles of rows are worth expanding the codes to bytes once, instead of decoding them in each.
    fn expanding_pays(&self, bits: usize, tiles: usize) -> bool {
        match bits {
            8 => false,
            // AMD's cores shift and mask in two pipes that do not multiply. On Zen 5, expanding these codes loses 10%
            // at 16 rows, and gains nothing at 512.
            2 | 4 if self.registers >= 32 && is_amd() => false,
            // Where 3, 5 and 6 bits break even there.
            _ => tiles > if self.registers >= 32 { 3 } else { 1 },
        }
    }

    /// `P` panels at a time. Where the last is missing, the one before it is multiplied again.
    unsafe fn multiply_by<const P: usize>(
        &self,
        operands: &BlockOperands,
        sums: &mut Accumulators,
        scratch: &mut BlockScratch,
    ) {
        let BlockOperands { coding, left, panels, blocks, next_panels, .. } = *operands;
        let rows = sums.rows;
        let superblocks = blocks.div_ceil(BLOCKS);
        let stride = coding.superblock_bytes(BLOCKS);
        let whole_header = coding.header_bytes(BLOCKS);
        let panel_bytes = coding.panel_bytes(blocks);
        assert!(left.len() >= superblocks * rows && panels.len().next_multiple_of(P) * PANEL <= sums.stride);
        assert!(panels.iter().all(|panel| panel.len() >= panel_bytes));
        if rows == 0 || superblocks == 0 {
            return;
        }

        // Tiles of nearly equal height, with the taller ones first.
        let tiles = rows.div_ceil(tile_rows(self.registers));
        let (height, taller) = (rows / tiles, rows % tiles);
        let expands = rows > self.most_stored || self.expanding_pays(coding.scheme().bits, tiles);
        let kernels = if expands { &self.expanded } else { &self.stored };
        let mut tile = Tile {
            codes: [std::ptr::null(); TILE_PANELS],
            scales: [std::ptr::null(); TILE_PANELS],
            blocks: 0,
            table: self.table,
            offsets: coding.scheme().offsets,
            stride: sums.stride,
            next: Lookahead {
                streams: [std::ptr::null(); TILE_PANELS],
                step: stride.div_ceil(BLOCKS * tiles),
                near: is_amd(),
            },
        };

        // The panels in the order in which they are read. If none follow, the first does, which is cached.
        let mut order = [panels[0].as_ptr(); NC / PANEL + MAX_PANELS];
        let own = panels.len().next_multiple_of(P);
        for (index, start) in order[..own].iter_mut().enumerate() {
            *start = panels[index.min(panels.len() - 1)].as_ptr();
        }
        if let Some(next) = next_panels {
            order[own..][..MAX_PANELS].copy_from_slice(next);
        }
        // Prefetching goes through the same superblocks, this many ahead.
        let lead = PREFETCH_BYTES.div_ceil(stride).min(superblocks * MAX_PANELS / P);
        let (mut next_panel, mut next_superblock) = (lead / superblocks * P, lead % superblocks);

        for first in (0..own).step_by(P) {
            let homes = sums.column(first * PANEL);
            for superblock in 0..superblocks {
                tile.blocks = BLOCKS.min(blocks - superblock * BLOCKS);
                let header =
                    if tile.blocks == BLOCKS { whole_header } else { coding.header_bytes(tile.blocks) };
                for index in 0..P {
                    let offset = superblock * stride;
                    // SAFETY: every panel has been checked to have these bytes.
                    let bytes =
                        unsafe { Span::from_raw(order[first + index].add(offset), panel_bytes - offset) };
                    let stored = Superblock { coding, bytes, blocks: tile.blocks };
                    self.load_scales(&stored, &mut scratch.scales[index]);
                    tile.scales[index] = &raw const scratch.scales[index];
                    tile.codes[index] = bytes.as_ptr().wrapping_add(header);
                    if expands {
                        self.expand(&stored, &mut scratch.codes[index]);
                        tile.codes[index] = (&raw const scratch.codes[index]).cast();
                    }
                    tile.next.streams[index] =
                        order[next_panel + index].wrapping_add(next_superblock * stride);
                }
                next_superblock += 1;
                if next_superblock == superblocks {
                    (next_panel, next_superblock) = (next_panel + P, 0);
                }

                let left = left.as_ptr().wrapping_add(superblock * rows);
                let first_shorter = taller * (height + 1);
                // SAFETY: the table exists only for a detected instruction set, and the rows, the codes and the sums
                // have been checked above.
                unsafe {
                    if taller > 0 {
                        kernels[height](&mut tile, left, homes, taller);
                    }
                    let homes = homes.add(first_shorter * tile.stride);
                    kernels[height - 1](&mut tile, left.add(first_shorter), homes, tiles - taller);
                }
                // A short superblock prefetches a whole one too.
                tile.next.catch_up::<P>((BLOCKS - tile.blocks) * tiles, coding.scheme().bits);
            }
        }
    }
}
