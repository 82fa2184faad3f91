//! IQ2_S: as IQ2_XS, with 1024 vectors and a sign for every value.

use super::codebooks::{self, field, put_scales, put_signs};
use super::iq2_xs::Iq2Xs;
use super::prelude::*;

pub(super) struct Iq2S;

impl Format for Iq2S {
    const SCHEME: Scheme = Iq2Xs::SCHEME;
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = codebooks::entry_bytes(Self::SCHEME);
    const FIELDS: Fields = codebooks::fields(1.0 / 8.0);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, to: ScalesMut<S>) {
        codebooks::load_scales::<Self, S>(entry, to);
    }
}

impl Gguf for Iq2S {
    const BYTES: usize = 82;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d, low, signs, high_pairs, s] = parts(block, [2, 32, 32, 8, 8]);
        put_scales::<Self>(entry, d, |group| field(s, 4 * group, 4));
        codebooks::IQ2_S.look_up(codes, |i| usize::from(low[i]) | field(high_pairs, 2 * i, 2) << 8);
        put_signs(codes, |i| signs[i]);
    }
}
