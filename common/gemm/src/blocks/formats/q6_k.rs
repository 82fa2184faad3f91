//! Q6_K: `d * s * (q - 32)`, with a signed byte of s for 16 values.

use super::prelude::*;

pub(super) struct Q6K;

impl Format for Q6K {
    const SCHEME: Scheme = Scheme::new(6, Levels::Less(32)).two_level(16);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = 18;
    const FIELDS: Fields = Fields::new(Field::f16(16))
        .integer_scales(Packing::Bytes { at: 0, shift: 0, width: 8 }, Meaning::Signed);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.super_scale(entry.f16(16));
        for quad in 0..4 {
            to.signed_scales(quad, entry.u32(4 * quad), 8);
        }
    }
}

impl Gguf for Q6K {
    const BYTES: usize = 210;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [nibbles, high_pairs, s, d] = parts(block, [128, 64, 16, 2]);
        entry.put::<4>(0, s);
        entry.put::<2>(16, d);
        spread::<4, 64>(nibbles, 0, codes);
        spread::<2, 32>(high_pairs, 4, codes);
    }
}
