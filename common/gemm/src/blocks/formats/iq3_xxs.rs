//! IQ3_XXS: `d * (2 s + 1) / 4 * ±v`, for 256 vectors v of four magnitudes, with 4 bits of s for 32 values.

use super::codebooks::{self, even_signs, field, put_scales, put_signs};

use super::prelude::*;

pub(super) struct Iq3Xxs;

impl Format for Iq3Xxs {
    const SCHEME: Scheme = codebooks::scheme(&[4, 12, 20, 28, 36, 44, 52, 62], 32);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0 / 4.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq3Xxs {
    const BYTES: usize = 98;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        // For each group 32 bits: seven signs for each eight values, then s.
        let [d, indices, groups] = parts(block, [2, 64, 32]);
        put_scales::<Self>(entry, d, |group| field(groups, 32 * group + 28, 4));
        codebooks::IQ3_XXS.look_up(codes, |i| indices[i].into());
        put_signs(codes, |i| even_signs(field(groups, i / 4 * 32 + i % 4 * 7, 7)));
    }
}
