//! NVFP4: MXFP4's numbers, with an unsigned E4M3 scale for 16 values.

use super::mxfp4::Mxfp4;
use super::prelude::*;

pub(super) struct Nvfp4;

impl Nvfp4 {
    /// The scale of one of an entry's four groups.
    #[inline(always)]
    pub(super) fn scale<S: IntSimd>(simd: S, entry: Header<S>, group: usize) -> S::Vector {
        // E4M3's bias is 7, and the scale is halved as MXFP4's is.
        let byte = entry.u8(group);
        let normal = simd.as_floats((byte << 20) + simd.splat_int((127 - 8) << 23));
        let number = simd.to_floats(byte);
        let is_subnormal = number.less(simd.splat(8.0));
        Vector::select(is_subnormal, number * simd.splat(1.0 / 1024.0), normal)
    }
}

impl Format for Nvfp4 {
    const SCHEME: Scheme = Scheme { group: 16, ..Mxfp4::SCHEME };
    const VALUES: usize = 64;
    const ENTRY_BYTES: usize = 4;
    const FIELDS: Fields = Fields::new(Field { encoding: Encoding::HalfE4m3, at: 0 });

    #[inline(always)]
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, mut to: ScalesMut<S>) {
        for group in 0..4 {
            to.scale(group, Self::scale(simd, entry, group));
        }
    }
}

impl Gguf for Nvfp4 {
    const BYTES: usize = 36;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [scales, nibbles] = parts(block, [4, 32]);
        for (group, &scale) in scales.iter().enumerate() {
            // GGUF reads E4M3's NaN as zero, and ignores the sign.
            entry.put::<1>(group, &[if scale == 0x7f { 0 } else { scale & 0x7f }]);
        }
        spread::<4, 8>(nibbles, 0, codes);
    }
}
