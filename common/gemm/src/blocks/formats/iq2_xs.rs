//! IQ2_XS: as IQ2_XXS, with 512 vectors and an s for 16 values.

use super::codebooks::{self, even_signs, field, put_scales, put_signs};
use super::iq2_xxs::Iq2Xxs;
use super::prelude::*;

pub(super) struct Iq2Xs;

impl Format for Iq2Xs {
    const SCHEME: Scheme = Iq2Xxs::SCHEME.two_level(16);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0 / 8.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq2Xs {
    const BYTES: usize = 74;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        // For each vector 16 bits: its index, then seven signs.
        let [d, vectors, s] = parts(block, [2, 64, 8]);
        put_scales::<Self>(entry, d, |group| field(s, 4 * group, 4));
        codebooks::IQ2_XS.look_up(codes, |i| field(vectors, 16 * i, 9));
        put_signs(codes, |i| even_signs(field(vectors, 16 * i + 9, 7)));
    }
}
