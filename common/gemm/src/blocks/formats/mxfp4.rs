//! MXFP4: `2^(e - 127)` times an E2M1 number. Doubled, those numbers are integers, so the scale is halved.

use super::prelude::*;

pub(super) struct Mxfp4;

impl Format for Mxfp4 {
    const SCHEME: Scheme =
        Scheme::new(4, Levels::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]));
    const VALUES: usize = 32;
    const ENTRY_BYTES: usize = 1;
    const FIELDS: Fields = Fields::new(Field { encoding: Encoding::HalfE8m0, at: 0 });

    #[inline(always)]
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, mut to: ScalesMut<S>) {
        // The two least scales are subnormal, and for those alone the second pattern is the greater.
        let (e, one) = (entry.u8(0), simd.splat_int(1));
        let (normal, subnormal) = ((e - one) << 23, (e + one) << 21);
        to.scale(0, simd.as_floats(normal).max(simd.as_floats(subnormal)));
    }
}

impl Gguf for Mxfp4 {
    const BYTES: usize = 17;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [e, nibbles] = parts(block, [1, 16]);
        entry.put::<1>(0, e);
        spread::<4, 16>(nibbles, 0, codes);
    }
}
