//! Q3_K: `d * (s - 32) * (q - 4)`, with 6 bits of s for 16 values.

use super::prelude::*;

pub(super) struct Q3K;

impl Format for Q3K {
    const SCHEME: Scheme = Scheme::new(3, Levels::Less(4)).two_level(16);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = 14;
    const FIELDS: Fields = Fields::new(Field::f16(12))
        .integer_scales(Packing::SixBits { at: 0, first_quad: 0 }, Meaning::Signed);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.super_scale(entry.f16(12));
        for quad in 0..4 {
            to.signed_scales(quad, entry.six_bits(0, quad), 6);
        }
    }
}

impl Gguf for Q3K {
    const BYTES: usize = 110;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [high_bits, pairs, s_nibbles, s_pairs, d] = parts(block, [32, 64, 8, 4, 2]);
        let mut s = [0; 16];
        spread::<4, 8>(s_nibbles, 0, &mut s);
        spread::<2, 4>(s_pairs, 4, &mut s);
        // In two's complement, that is `s - 32`.
        entry.put_6_bits(0, s.map(|s| s ^ 32));
        entry.put::<2>(12, d);
        spread::<2, 32>(pairs, 0, codes);
        spread::<1, 32>(high_bits, 2, codes);
    }
}
