//! Bringing a panel's scales and codes into the form that is the same for every format.

use opwright_simd::{IntSimd, Ints, Span, Vector};

use super::{Expanded, Line, Scales, Superblocks};
use crate::blocks::bits::{self, STEPS};
use crate::blocks::scales::{Header, ScalesMut};
use crate::blocks::{BLOCK, BLOCKS, Format, Levels, Offsets, SUPERBLOCK, Scheme};
use crate::format::{LINE, PANEL};
use crate::micro::step::unrolled;

impl<'a> Superblocks<'a> {
    /// The bytes from a superblock's start on, and its blocks.
    #[inline(always)]
    fn get(&self, index: usize) -> (Span<'a, u8>, usize) {
        let start = index * self.coding.superblock_bytes(BLOCKS);
        (self.bytes.slice(start..self.bytes.len()), BLOCKS.min(self.blocks - index * BLOCKS))
    }
}

/// # Safety
/// The processor must have `S`.
pub(super) unsafe fn load_scales<S: IntSimd, F: Format>(from: Superblocks, to: &mut [Scales]) {
    // SAFETY: the caller's promise.
    let simd = unsafe { S::assume() };
    simd.vectorize(
        #[inline(always)]
        || {
            let entry_bytes = F::ENTRY_BYTES * PANEL;
            for (index, scales) in to[..from.blocks.div_ceil(BLOCKS)].iter_mut().enumerate() {
                let (bytes, blocks) = from.get(index);
                let entries = from.coding.entries(blocks).min(SUPERBLOCK / F::VALUES);
                let start = blocks * F::SCHEME.bits * LINE;
                let header = bytes.slice(start..start + entries * entry_bytes);
                for entry in 0..entries {
                    let bytes = header.slice(entry * entry_bytes..(entry + 1) * entry_bytes);
                    let first = entry * F::VALUES / F::SCHEME.group;
                    F::load_scales(simd, Header { simd, bytes }, ScalesMut { simd, scales, first });
                }
                if F::VALUES == BLOCK && from.coding.span > BLOCK {
                    // Each entry serves several blocks.
                    let shift = (from.coding.span / BLOCK).ilog2();
                    for block in (0..BLOCKS).rev() {
                        scales.groups[block] = scales.groups[block >> shift];
                        if F::SCHEME.offsets != Offsets::None {
                            scales.offsets[block] = scales.offsets[block >> shift];
                        }
                    }
                }
            }
        },
    );
}

pub(super) const fn expander<S: IntSimd>(scheme: &Scheme) -> unsafe fn(Superblocks, &mut [Expanded]) {
    match (scheme.levels, scheme.bits) {
        (Levels::Table(_), _) => expand::<S, 4, true>,
        (_, 2) => expand::<S, 2, false>,
        (_, 3) => expand::<S, 3, false>,
        (_, 4) => expand::<S, 4, false>,
        (_, 5) => expand::<S, 5, false>,
        (_, 6) => expand::<S, 6, false>,
        (_, 8) => expand::<S, 8, false>,
        _ => panic!("codes have 2 to 6 bits, or 8"),
    }
}

/// # Safety
/// The processor must have `S`.
unsafe fn expand<S: IntSimd, const BITS: usize, const TABLE: bool>(from: Superblocks, to: &mut [Expanded]) {
    // SAFETY: the caller's promise.
    let simd = unsafe { S::assume() };
    let table = from.coding.scheme().unsigned_table();
    simd.vectorize(
        #[inline(always)]
        || {
            for (index, to) in to[..from.blocks.div_ceil(BLOCKS)].iter_mut().enumerate() {
                let (bytes, blocks) = from.get(index);
                for (block, to) in to.as_chunks_mut::<STEPS>().0[..blocks].iter_mut().enumerate() {
                    let lines = bytes.slice(block * BITS * LINE..(block + 1) * BITS * LINE).cast::<Line>();
                    let mut loaded = [simd.splat_int(0); BITS];
                    unrolled!(BITS, |line| loaded[line] = simd.as_ints(simd.vector(lines.get(line))));
                    unrolled!(STEPS, |step| {
                        let codes = bits::decode::<S, BITS>(
                            simd,
                            step,
                            #[inline(always)]
                            |line| loaded[line],
                        );
                        to[step] =
                            simd.as_floats(if TABLE { codes.look_up(table) } else { codes }).to_array();
                    });
                }
            }
        },
    );
}
