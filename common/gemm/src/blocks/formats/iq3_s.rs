//! IQ3_S: `d * (2 s + 1) * ±v`, for 512 vectors v of four magnitudes, with 4 bits of s for 32 values.

use super::codebooks::{self, field, put_scales, put_signs};

use super::prelude::*;

pub(super) struct Iq3S;

impl Format for Iq3S {
    const SCHEME: Scheme = codebooks::scheme(&[1, 3, 5, 7, 9, 11, 13, 15], 32);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq3S {
    const BYTES: usize = 110;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d, low, high_bits, signs, s] = parts(block, [2, 64, 8, 32, 4]);
        put_scales::<Self>(entry, d, |group| field(s, 4 * group, 4));
        codebooks::IQ3_S.look_up(codes, |i| usize::from(low[i]) | field(high_bits, i, 1) << 8);
        put_signs(codes, |i| signs[i]);
    }
}
