//! IQ4_NL: `d * level[q]`, with levels that lie closer together near zero.

use super::prelude::*;
use super::q4_0::Q4_0;

pub(super) struct Iq4Nl;

impl Format for Iq4Nl {
    const SCHEME: Scheme = Scheme::new(
        4,
        Levels::Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
    );
    const VALUES: usize = 32;
    const ENTRY_BYTES: usize = 2;
    const FIELDS: Fields = Fields::new(Field::f16(0));

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.f16(0));
    }
}

impl Gguf for Iq4Nl {
    const BYTES: usize = 18;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        Q4_0::split(block, codes, entry);
    }
}
