//! IQ1_M: as IQ1_S, with an s for 16 values and a sign for each vector.

use super::codebooks::{self, field, put_scales, put_signs};
use super::iq1_s::Iq1S;
use super::prelude::*;

pub(super) struct Iq1M;

impl Format for Iq1M {
    const SCHEME: Scheme = Iq1S::SCHEME.two_level(16);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0 / 8.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq1M {
    const BYTES: usize = 56;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        // Each vector has a nibble: the high bits of its index, then the sign. Four s and a nibble of d fill 16 bits.
        let [low, nibbles, scales] = parts(block, [32, 16, 8]);
        let d = (0..4).fold(0, |d, i| d | field(scales, 16 * i + 12, 4) << (4 * i)) as u16;
        put_scales::<Self>(entry, &d.to_le_bytes(), |group| field(scales, group / 4 * 16 + group % 4 * 3, 3));
        codebooks::IQ1.look_up(codes, |i| usize::from(low[i]) | field(nibbles, 4 * i, 3) << 8);
        put_signs(codes, |i| 0xff * field(nibbles, 4 * i + 3, 1) as u8);
    }
}
