//! What the module of a format works with.

pub(super) use opwright_simd::{IntSimd, Ints, Vector};

pub(super) use crate::blocks::fields::{Encoding, Field, Fields, Meaning, Packing};
pub(super) use crate::blocks::scales::{Header, HeaderMut, ScalesMut};
pub(super) use crate::blocks::{Format, Gguf, Levels, Offsets, Scheme};

/// Cuts a block into consecutive parts of these sizes.
#[inline(always)]
pub(super) fn parts<const N: usize>(mut block: &[u8], sizes: [usize; N]) -> [&[u8]; N] {
    let mut parts = [block; N];
    for (part, size) in parts.iter_mut().zip(sizes) {
        (*part, block) = block.split_at(size);
    }
    parts
}

/// Sets the bits from `shift` up in each byte of `to`, to a field of `BITS` from `bytes`. GGUF packs such fields in
/// runs of `RUN` bytes: first the lowest field of each byte of the run, then the next field of each, and so on.
#[inline(always)]
pub(super) fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], shift: u32, to: &mut [u8]) {
    for (run, to) in bytes.as_chunks::<RUN>().0.iter().zip(to.as_chunks_mut::<RUN>().0.chunks_mut(8 / BITS)) {
        for (field, to) in to.iter_mut().enumerate() {
            for (to, byte) in to.iter_mut().zip(run) {
                *to |= (byte >> (field * BITS) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}
