//! Block formats in vector registers: the loops around the register tile.

use opwright_simd::{Span, is_amd, is_zen5_or_later};

use super::lookahead::{Lookahead, STREAMS};
use super::tile::Tile;
use super::{BlockKernels, BlockOperands, BlockScratch, Superblock, TILE_PANELS, tile_panels, tile_rows};
use crate::blocks::{BLOCKS, Levels, Scheme};
use crate::format::PANEL;
use crate::micro::Accumulators;

/// How far ahead of its use a line is prefetched, at least, over all parts. On Zen 5, 4 to 8 KiB do equally well.
const PREFETCH_BYTES: usize = 6 << 10;

/// The order in which the panels of a block are multiplied, `P` at a time. They are cut into *parts*, each of which is
/// read from end to end, and a superblock of each part comes before the next of any.
struct Order<'a, const P: usize> {
    panels: &'a [Span<'a, u8>],
    /// How many times `P` panels a part has.
    rounds: usize,
}

impl<'a, const P: usize> Order<'a, P> {
    /// How many parts so many panels are best cut into. They have one length, so that no stream pauses.
    fn parts(panels: usize) -> usize {
        // Zen 3 reads four streams a third faster than one. Zen 5 keeps enough misses in flight for one, and reads that
        // an eighth faster than two.
        let streams = if is_zen5_or_later() { P } else { STREAMS };
        (streams / P).min(1 << panels.div_ceil(P).trailing_zeros())
    }

    fn new(panels: &'a [Span<'a, u8>], parts: usize) -> Self {
        Self { panels, rounds: panels.len().div_ceil(P * parts) }
    }

    /// The first of a part's panels in a round.
    fn first(&self, round: usize, part: usize) -> usize {
        (part * self.rounds + round) * P
    }

    /// Where the panels of a round start, part after part. The last panel stands in for any that is missing.
    fn starts(&self, round: usize) -> [*const u8; STREAMS] {
        std::array::from_fn(|stream| {
            self.panels[(self.first(round, stream / P) + stream % P).min(self.panels.len() - 1)].as_ptr()
        })
    }
}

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
    fn expanding_pays(&self, scheme: &Scheme, tiles: usize) -> bool {
        match scheme.bits {
            8 => false,
            // AMD's cores shift and mask in two pipes that do not multiply. On Zen 5, expanding these codes loses 10%
            // at 16 rows, and gains nothing at 512.
            2 | 4 if self.registers >= 32 && is_amd() => false,
            // Where 3, 5 and 6 bits break even there.
            _ if self.registers >= 32 => tiles > 3,
            // On Zen 3, a shift and a mask break even at 16 rows, and anything more at 5.
            2 | 4 if matches!(scheme.levels, Levels::Less(_)) => tiles > 4,
            _ => tiles > 1,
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
        if rows == 0 || superblocks == 0 || panels.is_empty() {
            return;
        }

        // Tiles of nearly equal height, with the taller ones first.
        let tiles = rows.div_ceil(tile_rows(self.registers));
        let (height, taller) = (rows / tiles, rows % tiles);
        let expands = rows > self.most_stored || self.expanding_pays(coding.scheme(), tiles);
        let kernels = if expands { &self.expanded } else { &self.stored };
        let mut tile = Tile {
            codes: [std::ptr::null(); TILE_PANELS],
            scales: [std::ptr::null(); TILE_PANELS],
            blocks: 0,
            table: self.table,
            offsets: coding.scheme().offsets,
            stride: sums.stride,
            next: Lookahead::new(stride, tiles),
        };

        // Prefetching goes through the same superblocks, a few ahead. If no panels follow, these do, which are cached.
        let parts = Order::<P>::parts(panels.len());
        let order = Order::<P>::new(panels, parts);
        let next_order = Order::<P>::new(if next_panels.is_empty() { panels } else { next_panels }, parts);
        let follow = |next: &mut Lookahead, round: usize| {
            let starts = match round.checked_sub(order.rounds) {
                None => order.starts(round),
                Some(round) => next_order.starts(round),
            };
            next.follow(&starts[..parts * P]);
        };
        let lead = PREFETCH_BYTES.div_ceil(stride * parts);
        let (mut next_round, mut next_superblock) = (lead / superblocks, lead % superblocks);
        follow(&mut tile.next, next_round);
        let part_bytes = stride / parts;

        for round in 0..order.rounds {
            let starts = order.starts(round);
            for superblock in 0..superblocks {
                let offset = superblock * stride;
                tile.blocks = BLOCKS.min(blocks - superblock * BLOCKS);
                let header =
                    if tile.blocks == BLOCKS { whole_header } else { coding.header_bytes(tile.blocks) };
                for (part, starts) in starts.as_chunks::<P>().0[..parts].iter().enumerate() {
                    for (index, start) in starts.iter().enumerate() {
                        // SAFETY: every panel has been checked to have these bytes.
                        let bytes = unsafe { Span::from_raw(start.add(offset), panel_bytes - offset) };
                        let stored = Superblock { coding, bytes, blocks: tile.blocks };
                        self.load_scales(&stored, &mut scratch.scales[index]);
                        tile.scales[index] = &raw const scratch.scales[index];
                        tile.codes[index] = bytes.as_ptr().wrapping_add(header);
                        if expands {
                            self.expand(&stored, &mut scratch.codes[index]);
                            tile.codes[index] = (&raw const scratch.codes[index]).cast();
                        }
                    }
                    tile.next.seek(next_superblock * stride + part * part_bytes);
                    tile.next.catch_up::<P>(tile.blocks..BLOCKS);

                    let left = left.as_ptr().wrapping_add(superblock * rows);
                    let homes = sums.column(order.first(round, part) * PANEL);
                    let first_shorter = taller * (height + 1);
                    // SAFETY: the table exists only for a detected instruction set, and the rows, the codes and the
                    // sums have been checked above.
                    unsafe {
                        if taller > 0 {
                            kernels[height](&mut tile, left, homes, taller);
                        }
                        let homes = homes.add(first_shorter * tile.stride);
                        kernels[height - 1](&mut tile, left.add(first_shorter), homes, tiles - taller);
                    }
                }
                next_superblock += 1;
                if next_superblock == superblocks {
                    (next_round, next_superblock) = (next_round + 1, 0);
                    follow(&mut tile.next, next_round);
                }
            }
        }
    }
}
