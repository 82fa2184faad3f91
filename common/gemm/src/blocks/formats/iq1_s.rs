//! IQ1_S: `d * (2 s + 1) * (v ± 1/8)`, for vectors v of eight values from -1, 0 and 1. There are 3 bits of s and one
//! sign for 32 values.

use super::codebooks::{self, field, put_scales, put_signs};

use super::prelude::*;

pub(super) struct Iq1S;

impl Format for Iq1S {
    const SCHEME: Scheme =
        Scheme::new(4, Levels::Table([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0])).two_level(32);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0 / 8.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq1S {
    const BYTES: usize = 50;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        // For each group 16 bits: the high bits of its four indices, then s, then the sign.
        let [d, low, groups] = parts(block, [2, 32, 16]);
        put_scales::<Self>(entry, d, |group| field(groups, 16 * group + 12, 3));
        codebooks::IQ1
            .look_up(codes, |i| usize::from(low[i]) | field(groups, i / 4 * 16 + i % 4 * 3, 3) << 8);
        put_signs(codes, |i| 0xff * field(groups, i / 4 * 16 + 15, 1) as u8);
    }
}
