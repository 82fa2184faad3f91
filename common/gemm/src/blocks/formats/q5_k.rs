//! Q5_K: Q4_K with a fifth bit in each code.

use super::prelude::*;
use super::q4_k::Q4K;

pub(super) struct Q5K;

impl Format for Q5K {
    const SCHEME: Scheme = Scheme { bits: 5, ..Q4K::SCHEME };
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = Q4K::ENTRY_BYTES;
    const FIELDS: Fields = Q4K::FIELDS;

    #[inline(always)]
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, to: ScalesMut<S>) {
        Q4K::load_scales(simd, entry, to);
    }
}

impl Gguf for Q5K {
    const BYTES: usize = 176;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [scales, high_bits, nibbles] = parts(block, [16, 32, 128]);
        Q4K::put_scales(scales, entry);
        spread::<4, 32>(nibbles, 0, codes);
        spread::<1, 32>(high_bits, 4, codes);
    }
}
