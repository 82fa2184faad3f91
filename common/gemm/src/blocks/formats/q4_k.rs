//! Q4_K: `d * s * q - dmin * n`, with 6 bits each of s and n for 32 values.

use super::prelude::*;

pub(super) struct Q4K;

impl Q4K {
    #[inline(always)]
    pub(super) fn put_scales(scales: &[u8], entry: HeaderMut) {
        // The last four s and n have their high pairs atop the first four.
        let [d_and_dmin, first_s, first_n, last_nibbles] = parts(scales, [4, 4, 4, 4]);
        let mut numbers = [0; 16];
        for (numbers, (first, nibble_at)) in numbers.chunks_mut(8).zip([(first_s, 0), (first_n, 4)]) {
            for i in 0..4 {
                numbers[i] = first[i] & 63;
                numbers[4 + i] = first[i] >> 6 << 4 | last_nibbles[i] >> nibble_at & 15;
            }
        }
        entry.put::<2>(0, d_and_dmin);
        entry.put_6_bits(4, numbers);
    }
}

impl Format for Q4K {
    const SCHEME: Scheme = Scheme::new(4, Levels::Less(0)).two_level(32).with(Offsets::Minimum);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = 16;
    const FIELDS: Fields = Fields::new(Field::f16(0))
        .integer_scales(Packing::SixBits { at: 4, first_quad: 0 }, Meaning::Unsigned)
        .integer_minima(Field::f16(2), Packing::SixBits { at: 4, first_quad: 2 });

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.super_scale(entry.f16(0));
        to.super_minimum(entry.f16(2));
        for quad in 0..2 {
            to.unsigned_scales(quad, entry.six_bits(4, quad));
            to.minima(quad, entry.six_bits(4, 2 + quad));
        }
    }
}

impl Gguf for Q4K {
    const BYTES: usize = 144;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [scales, nibbles] = parts(block, [16, 128]);
        Self::put_scales(scales, entry);
        spread::<4, 32>(nibbles, 0, codes);
    }
}
