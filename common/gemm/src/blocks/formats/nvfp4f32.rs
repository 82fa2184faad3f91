//! NVFP4 with its second level of scales: each block is followed by an f32, which multiplies its four scales.
//!
//! Checkpoints have one such factor for a whole tensor. Repeating it lets tensors with different factors be the
//! rows, or the experts, of one weight.

use super::nvfp4::Nvfp4;
use super::prelude::*;

pub(super) struct Nvfp4F32;

impl Format for Nvfp4F32 {
    const SCHEME: Scheme = Nvfp4::SCHEME;
    const VALUES: usize = Nvfp4::VALUES;
    const ENTRY_BYTES: usize = Nvfp4::ENTRY_BYTES + 4;
    const FIELDS: Fields = Fields { factor: Some(Field::float::<f32>(Nvfp4::ENTRY_BYTES)), ..Nvfp4::FIELDS };

    #[inline(always)]
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, mut to: ScalesMut<S>) {
        let factor = entry.float::<f32>(Nvfp4::ENTRY_BYTES);
        for group in 0..4 {
            to.scale(group, Nvfp4::scale(simd, entry, group) * factor);
        }
    }
}

impl Gguf for Nvfp4F32 {
    const BYTES: usize = Nvfp4::BYTES + 4;

    #[inline(always)]
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut) {
        let [block, factor] = parts(block, [Nvfp4::BYTES, 4]);
        Nvfp4::split(block, codes, entry);
        entry.put::<4>(Nvfp4::ENTRY_BYTES, factor);
    }
}
