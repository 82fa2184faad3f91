//! IQ4_XS: `d * (s - 32) * level[q]`, with IQ4_NL's levels and 6 bits of s for 32 values.

use super::iq4_nl::Iq4Nl;
use super::prelude::*;

pub(super) struct Iq4Xs;

impl Format for Iq4Xs {
    const SCHEME: Scheme = Iq4Nl::SCHEME.two_level(32);
    const VALUES: usize = 256;
    const ENTRY_BYTES: usize = 8;
    const FIELDS: Fields =
        Fields::new(Field::f16(6)).integer_scales(Packing::SixBitRun { at: 0 }, Meaning::Signed);

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        // The eight scales are 48 bits in a row, and the sixth straddles the two fields.
        let (low, high) = (entry.u32(0), entry.u16(4));
        let rest = low >> 30 | high << 2;
        for group in 0..8 {
            let (word, index) = if group < 5 { (low, group) } else { (rest, group - 5) };
            to.integer_scale(group, word.signed_field(6 * index as u32, 6));
        }
        to.super_scale(entry.f16(6));
    }
}

impl Gguf for Iq4Xs {
    const BYTES: usize = 136;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [d, s_pairs, s_nibbles, nibbles] = parts(block, [2, 2, 4, 128]);
        let mut s = [0; 8];
        spread::<4, 1>(s_nibbles, 0, &mut s);
        spread::<2, 1>(s_pairs, 4, &mut s);
        // In two's complement, `s ^ 32` is `s - 32`.
        let signed = s.iter().rfold(0, |bits, &s| bits << 6 | u64::from(s ^ 32)).to_le_bytes();
        entry.put::<4>(0, &signed[..4]);
        entry.put::<2>(4, &signed[4..6]);
        entry.put::<2>(6, d);
        spread::<4, 16>(nibbles, 0, codes);
    }
}
