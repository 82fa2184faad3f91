//! IQ2_XXS: `d * (2 s + 1) / 8 * ±v`, for 256 vectors v of eight magnitudes, with 4 bits of s for 32 values.

use super::codebooks::{self, even_signs, field, put_scales, put_signs};

use super::prelude::*;

pub(super) struct Iq2Xxs;

impl Format for Iq2Xxs {
    const SCHEME: Scheme = codebooks::scheme(&[8, 25, 43], 32);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0 / 8.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq2Xxs {
    const BYTES: usize = 66;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        // For each group 64 bits: its four indices, then seven signs for each, then s.
        let [d, groups] = parts(block, [2, 64]);
        put_scales::<Self>(entry, d, |group| field(groups, 64 * group + 60, 4));
        codebooks::IQ2_XXS.look_up(codes, |i| groups[i / 4 * 8 + i % 4].into());
        put_signs(codes, |i| even_signs(field(groups, i / 4 * 64 + 32 + i % 4 * 7, 7)));
    }
}
