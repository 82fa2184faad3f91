//! Q5_1: `d * q + m`.

use super::prelude::*;

pub(super) struct Q5_1;

impl Format for Q5_1 {
    const SCHEME: Scheme = Scheme::new(5, Levels::Less(0)).with(Offsets::Minimum);
    const VALUES: usize = 32;
    const ENTRY_BYTES: usize = 4;
    const FIELDS: Fields = Fields::new(Field::f16(0)).offset(Field::f16(2));

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.f16(0));
        to.offset(0, entry.f16(2));
    }
}

impl Gguf for Q5_1 {
    const BYTES: usize = 24;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d_and_m, high_bits, nibbles] = parts(block, [4, 4, 16]);
        entry.put::<2>(0, d_and_m);
        spread::<4, 16>(nibbles, 0, codes);
        spread::<1, 1>(high_bits, 4, codes);
    }
}
