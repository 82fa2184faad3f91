//! Bringing a panel's scales and codes into the form that is the same for every format.

use opwright_simd::{IntSimd, Ints, Span, Vector};

use super::{Expanded, Line, Scales, Superblock};
use crate::blocks::bits::{self, STEPS};
use crate::blocks::scales::{Header, ScalesMut};
use crate::blocks::{BLOCK, BLOCKS, Format, Levels, Offsets, SUPERBLOCK, Scheme};
use crate::format::PANEL;
use crate::micro::step::unrolled;

/// # Safety
/// The processor must have `S`.
pub(super) unsafe fn load_scales<S: IntSimd, F: Format>(from: &Superblock, to: &mut Scales) {
    // SAFETY: the caller's promise.
    let simd = unsafe { S::assume() };
    simd.vectorize(
        #[inline(always)]
        move || {
            let Superblock { coding, bytes, blocks } = *from;
            // With constants, the usual case needs no loop and one check of its bounds.
            if F::VALUES == SUPERBLOCK || blocks == BLOCKS && coding.span == F::VALUES {
                return load_entries::<S, F>(simd, bytes, SUPERBLOCK / F::VALUES, to);
            }
            load_entries::<S, F>(simd, bytes, coding.entries(blocks), to);
            if F::VALUES == BLOCK && coding.span > BLOCK {
                // Each entry serves several blocks.
                let shift = (coding.span / BLOCK).ilog2();
                for block in (0..BLOCKS).rev() {
                    to.groups[block] = to.groups[block >> shift];
                    if F::SCHEME.offsets != Offsets::None {
                        to.offsets[block] = to.offsets[block >> shift];
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn load_entries<S: IntSimd, F: Format>(simd: S, superblock: Span<u8>, entries: usize, scales: &mut Scales) {
    let entry_bytes = F::ENTRY_BYTES * PANEL;
    let header = superblock.slice(0..entries * entry_bytes);
    for entry in 0..entries {
        let bytes = header.slice(entry * entry_bytes..(entry + 1) * entry_bytes);
        let first = entry * F::VALUES / F::SCHEME.group;
        F::load_scales(simd, Header { simd, bytes }, ScalesMut { simd, scales, first });
    }
}

pub(super) const fn expander<S: IntSimd>(
    scheme: &Scheme,
) -> unsafe fn(&Superblock, &[u8; 16], &mut Expanded) {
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
unsafe fn expand<S: IntSimd, const BITS: usize, const TABLE: bool>(
    from: &Superblock,
    table: &[u8; 16],
    to: &mut Expanded,
) {
    // SAFETY: the caller's promise.
    let simd = unsafe { S::assume() };
    simd.vectorize(
        #[inline(always)]
        move || {
            let table = *table;
            let lines =
                from.bytes.slice(from.coding.header_bytes(from.blocks)..from.bytes.len()).cast::<Line>();
            for (block, to) in to.as_chunks_mut::<STEPS>().0[..from.blocks].iter_mut().enumerate() {
                let lines = lines.slice(block * BITS..(block + 1) * BITS);
                let mut loaded = [simd.splat_int(0); BITS];
                unrolled!(BITS, |line| loaded[line] = simd.as_ints(simd.vector(lines.get(line))));
                unrolled!(STEPS, |step| {
                    let codes = bits::decode::<S, BITS>(
                        simd,
                        step,
                        #[inline(always)]
                        |line| loaded[line],
                    );
                    to[step] = simd.as_floats(if TABLE { codes.look_up(table) } else { codes }).to_array();
                });
            }
        },
    );
}
