//! Q8_0: `d * q`, with q a signed byte.

use super::prelude::*;

pub(super) struct Q8_0;

impl Format for Q8_0 {
    const SCHEME: Scheme = Scheme::new(8, Levels::Less(128));
    const VALUES: usize = 32;
    const ENTRY_BYTES: usize = 2;
    const FIELDS: Fields = Fields::new(Field::f16(0));

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.f16(0));
    }
}

impl Gguf for Q8_0 {
    const BYTES: usize = 34;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d, signed] = parts(block, [2, 32]);
        entry.put::<2>(0, d);
        codes.iter_mut().zip(signed).for_each(|(code, byte)| *code = byte ^ 0x80);
    }
}
