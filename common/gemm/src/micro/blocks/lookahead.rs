//! Prefetching the weight while the register tile works.

use std::ops::Range;

use opwright_simd::{is_amd, prefetch, prefetch_far};

use super::TILE_PANELS;
use crate::blocks::BLOCKS;
use crate::format::LINE;

/// The most panels that are read side by side.
pub(super) const STREAMS: usize = 4;

/// Prefetches a later superblock of each stream, evenly over the blocks of all the tiles that come before it. A core
/// has only so many misses in flight, and loses bandwidth whenever it pauses to ask for more.
///
/// The streams take turns from block to block, whichever of them is being multiplied. The hardware's prefetcher then
/// follows them all, and adds misses of its own.
pub(super) struct Lookahead {
    /// What each block of each panel of a tile prefetches, less `offset`.
    targets: [*const u8; BLOCKS * TILE_PANELS],
    offset: usize,
    /// The bytes that a block prefetches: for all the tiles, and for one.
    share: usize,
    step: usize,
    /// Whether lines go straight to the first-level cache. On Zen 5 that reads a tenth faster, but Intel's cores keep
    /// three times as many misses in flight for the second.
    near: bool,
}

impl Lookahead {
    /// For superblocks of so many bytes, each of which so many tiles multiply.
    pub(super) fn new(bytes: usize, tiles: usize) -> Self {
        let share = bytes / BLOCKS;
        let targets = [std::ptr::null(); BLOCKS * TILE_PANELS];
        Self { targets, offset: 0, share, step: share.div_ceil(tiles), near: is_amd() }
    }

    /// Goes on to the panels that start there. Their number must be a power of two.
    pub(super) fn follow(&mut self, streams: &[*const u8]) {
        for (turn, targets) in self.targets.chunks_exact_mut(streams.len()).enumerate() {
            for (target, stream) in targets.iter_mut().zip(streams) {
                *target = stream.wrapping_add(turn * self.share);
            }
        }
    }

    /// Has the next tiles prefetch every stream from this byte on.
    pub(super) fn seek(&mut self, offset: usize) {
        self.offset = offset;
    }

    /// After each tile.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.offset += self.step;
    }

    /// Prefetches at once what the tiles would for these blocks, which a short superblock lacks.
    pub(super) fn catch_up<const P: usize>(&self, blocks: Range<usize>) {
        blocks.for_each(|block| self.fetch_lines::<P>(block, 0..self.share.div_ceil(LINE)));
    }

    /// For one block of a tile of `R` rows and `P` panels, whose codes have at most so many bits. It may ask for a
    /// line twice, which costs less than a loop.
    #[inline(always)]
    pub(super) fn fetch<const R: usize, const P: usize>(&self, block: usize, bits: usize) {
        // One row is a single tile, and has no time for more branches.
        if R == 1 || self.step > 3 * LINE {
            self.fetch_lines::<P>(block, 0..bits + 1);
        } else if self.step > LINE {
            self.fetch_lines::<P>(block, 0..3);
        } else {
            self.fetch_lines::<P>(block, 0..1);
        }
    }

    #[inline(always)]
    fn fetch_lines<const P: usize>(&self, block: usize, lines: Range<usize>) {
        let targets = &self.targets[block * P..][..P];
        if self.near {
            self.hint(targets, lines, prefetch);
        } else {
            self.hint(targets, lines, prefetch_far);
        }
    }

    #[inline(always)]
    fn hint(&self, targets: &[*const u8], lines: Range<usize>, hint: impl Fn(*const u8)) {
        for line in lines {
            for target in targets {
                hint(target.wrapping_add(self.offset).wrapping_add(line * LINE));
            }
        }
    }
}
