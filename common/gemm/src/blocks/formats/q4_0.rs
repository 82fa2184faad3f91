//! Q4_0: `d * (q - 8)`.

use super::prelude::*;

pub(super) struct Q4_0;

impl Format for Q4_0 {
    const SCHEME: Scheme = Scheme::new(4, Levels::Less(8));
    const VALUES: usize = 32;
    const ENTRY_BYTES: usize = 2;
    const FIELDS: Fields = Fields::new(Field::f16(0));

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.f16(0));
    }
}

impl Gguf for Q4_0 {
    const BYTES: usize = 18;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d, nibbles] = parts(block, [2, 16]);
        entry.put::<2>(0, d);
        spread::<4, 16>(nibbles, 0, codes);
    }
}
