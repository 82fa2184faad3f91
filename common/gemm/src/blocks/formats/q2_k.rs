//! Q2_K: `d * s * q - dmin * n`, with 4 bits each of s and n for 16 values.

use super::prelude::*;

pub(super) struct Q2K;

impl Format for Q2K {
    const SCHEME: Scheme = Scheme::new(2, Levels::Less(0)).two_level(16).with(Offsets::Minimum);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = 20;
    const FIELDS: Fields = Fields::new(Field::f16(0))
        .integer_scales(Packing::Bytes { at: 4, shift: 0, width: 4 }, Meaning::Unsigned)
        .integer_minima(Field::f16(2), Packing::Bytes { at: 4, shift: 4, width: 4 });

    #[inline(always)]
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.super_scale(entry.f16(0));
        to.super_minimum(entry.f16(2));
        let low_nibbles = simd.splat_int(0x0f0f_0f0f);
        for quad in 0..4 {
            let both = entry.u32(4 + 4 * quad);
            to.unsigned_scales(quad, both & low_nibbles);
            to.minima(quad, both >> 4 & low_nibbles);
        }
    }
}

impl Gguf for Q2K {
    const BYTES: usize = 84;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [s_and_n, pairs, d_and_dmin] = parts(block, [16, 64, 4]);
        entry.put::<2>(0, d_and_dmin);
        entry.put::<4>(4, s_and_n);
        spread::<2, 32>(pairs, 0, codes);
    }
}
