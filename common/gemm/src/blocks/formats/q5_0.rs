//! Q5_0: `d * (q - 16)`.

use super::prelude::*;

pub(super) struct Q5_0;

impl Format for Q5_0 {
    const SCHEME: Scheme = Scheme::new(5, Levels::Less(16));
    const VALUES: usize = 32;
    const ENTRY_BYTES: usize = 2;
    const FIELDS: Fields = Fields::new(Field::f16(0));

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.f16(0));
    }
}

impl Gguf for Q5_0 {
    const BYTES: usize = 22;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d, high_bits, nibbles] = parts(block, [2, 4, 16]);
        entry.put::<2>(0, d);
        spread::<4, 16>(nibbles, 0, codes);
        spread::<1, 1>(high_bits, 4, codes);
    }
}
