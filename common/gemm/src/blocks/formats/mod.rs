//! The list of block formats, and the number by which a stored weight names each.

mod codebooks;
pub(crate) mod grouped;
mod prelude;

use opwright_core::choice;
use opwright_simd::{Span, SpanMut};

use self::grouped::{ENTRIES, Entry};
use super::scales::HeaderMut;
use super::{BLOCK, BLOCKS, Blocks, Definition, Gguf, SUPERBLOCK, bits};
use crate::format::PANEL;

macro_rules! gguf_formats {
    ($($(#[$doc:meta])* $name:literal => $module:ident::$Format:ident,)+) => {
        $(mod $module;)+

        choice! {
            /// One of the formats in which a GGUF file holds a quantised tensor.
            pub enum BlockFormat { $($(#[$doc])* $Format = $name,)+ }
        }

        static GGUF: &[Import] = &[$(Import::of::<$module::$Format>($name)),+];
    };
}

// A format's place here is its number in stored weights, so a new one goes last.
gguf_formats! {
    /// 2.625 bits for each value.
    "q2_k" => q2_k::Q2K,
    /// 3.4375 bits.
    "q3_k" => q3_k::Q3K,
    /// 4.5 bits.
    "q4_k" => q4_k::Q4K,
    /// 5.5 bits.
    "q5_k" => q5_k::Q5K,
    /// 6.5625 bits.
    "q6_k" => q6_k::Q6K,
    /// 4.5 bits.
    "q4_0" => q4_0::Q4_0,
    /// 5 bits.
    "q4_1" => q4_1::Q4_1,
    /// 5.5 bits.
    "q5_0" => q5_0::Q5_0,
    /// 6 bits.
    "q5_1" => q5_1::Q5_1,
    /// 8.5 bits.
    "q8_0" => q8_0::Q8_0,
    /// 4.5 bits.
    "iq4_nl" => iq4_nl::Iq4Nl,
    /// 4.25 bits.
    "iq4_xs" => iq4_xs::Iq4Xs,
    /// 4.25 bits.
    "mxfp4" => mxfp4::Mxfp4,
    /// 4.5 bits.
    "nvfp4" => nvfp4::Nvfp4,
    /// 1.5625 bits in a file, and 4-bit codes once it is packed.
    "iq1_s" => iq1_s::Iq1S,
    /// 1.75 bits in a file, and 4-bit codes once it is packed.
    "iq1_m" => iq1_m::Iq1M,
    /// 2.0625 bits in a file, and 4-bit codes once it is packed.
    "iq2_xxs" => iq2_xxs::Iq2Xxs,
    /// 2.3125 bits in a file, and 4-bit codes once it is packed.
    "iq2_xs" => iq2_xs::Iq2Xs,
    /// 2.5625 bits in a file, and 4-bit codes once it is packed.
    "iq2_s" => iq2_s::Iq2S,
    /// 3.0625 bits in a file, and 4-bit codes once it is packed.
    "iq3_xxs" => iq3_xxs::Iq3Xxs,
    /// 3.4375 bits in a file, and 4-bit codes once it is packed.
    "iq3_s" => iq3_s::Iq3S,
    /// 5 bits. It is no type of GGUF: each block of `nvfp4` is followed by a little-endian f32 that multiplies it.
    "nvfp4f32" => nvfp4f32::Nvfp4F32,
}

/// A [`Gguf`] format as data.
struct Import {
    definition: Definition,
    block_bytes: usize,
    write_channel: fn(&Blocks, Span<u8>, usize, SpanMut<u8>),
}

impl Import {
    const fn of<F: Gguf>(name: &'static str) -> Self {
        Self {
            definition: Definition::of::<F>(name),
            block_bytes: F::BYTES,
            write_channel: write_channel::<F>,
        }
    }
}

fn write_channel<F: Gguf>(coding: &Blocks, from: Span<u8>, channel: usize, to: SpanMut<u8>) {
    let entries = from.len() / F::BYTES;
    let lines = to.slice(coding.header_bytes(entries * F::VALUES / BLOCK)..to.len()).cast::<u32>();
    // No format takes two bytes for a value.
    let mut block = [0; 2 * SUPERBLOCK];
    for entry in 0..entries {
        let block = &mut block[..F::BYTES];
        SpanMut::from(&mut *block).copy_from(from.slice(entry * F::BYTES..(entry + 1) * F::BYTES));
        let codes = &mut [0; SUPERBLOCK][..F::VALUES];
        let bytes = to.slice(entry * F::ENTRY_BYTES * PANEL..to.len());
        F::split(block, codes, HeaderMut { bytes, channel });
        for (index, codes) in (entry * F::VALUES / BLOCK..).zip(codes.as_chunks().0) {
            let words = bits::encode(F::SCHEME.bits, codes);
            for (line, &word) in (index * F::SCHEME.bits..).zip(&words[..F::SCHEME.bits]) {
                lines.set(line * PANEL + channel, word);
            }
        }
    }
}

impl BlockFormat {
    /// The values that one of its blocks holds. K must be a multiple of this.
    pub fn block_values(self) -> usize {
        GGUF[self as usize].definition.values
    }

    /// The bytes in one of its blocks.
    pub fn block_bytes(self) -> usize {
        GGUF[self as usize].block_bytes
    }

    /// How a weight is packed from it.
    pub(crate) fn blocks(self) -> Blocks {
        Blocks { definition: &GGUF[self as usize].definition, span: self.block_values(), permuted: false }
    }

    /// Writes one channel's part of a superblock, from the file's blocks for it.
    pub(crate) fn write_channel(self, from: Span<u8>, channel: usize, superblock: SpanMut<u8>) {
        (GGUF[self as usize].write_channel)(&self.blocks(), from, channel, superblock);
    }
}

/// The first number of the grouped formats. Each has one for every span, permuted and not.
const GROUPED: usize = 64;
const SPANS: usize = BLOCKS.ilog2() as usize + 1;
/// The first number of those that end in a short block. Each width of code has one for every remainder, and then
/// as many that are permuted.
const RAGGED: usize = GROUPED + 2 * ENTRIES.len() * SPANS * 2;

impl Blocks {
    /// One more than the greatest number.
    pub(crate) const NUMBERS: usize = RAGGED + 4 * BLOCK;

    /// The one format for codes of so many bits whose K need not be a multiple of a block. It holds any of the others.
    pub(crate) fn ragged(bits: usize) -> Self {
        Self::grouped(bits, Entry::Shifted, BLOCK)
    }

    /// Its number, which also tells how far `inner` goes past a whole number of blocks.
    pub(crate) fn number(&self, inner: usize) -> usize {
        let is_own = |definition: &Definition| std::ptr::eq(definition, self.definition);
        if !inner.is_multiple_of(BLOCK) {
            let bits = self.scheme().bits;
            assert!(*self == Self { permuted: self.permuted, ..Self::ragged(bits) });
            return RAGGED + (2 * usize::from(self.permuted) + bits / 8) * BLOCK + inner % BLOCK;
        }
        GGUF.iter().position(|import| is_own(&import.definition)).unwrap_or_else(|| {
            let index = grouped::DEFINITIONS.iter().flatten().position(is_own).expect("it is listed");
            GROUPED + (index * SPANS + (self.span / BLOCK).ilog2() as usize) * 2 + usize::from(self.permuted)
        })
    }

    /// The inverse of [`Blocks::number`], with `inner` modulo a block.
    pub(crate) fn numbered(number: usize) -> Option<(Self, usize)> {
        match number {
            ..GROUPED => Some((BlockFormat::ALL.get(number)?.blocks(), 0)),
            GROUPED..RAGGED => {
                let (index, permuted) = ((number - GROUPED) / 2, (number - GROUPED) % 2 == 1);
                let definition = &grouped::DEFINITIONS.as_flattened()[index / SPANS];
                Some((Self { definition, span: BLOCK << (index % SPANS), permuted }, 0))
            }
            RAGGED..Self::NUMBERS => {
                let index = (number - RAGGED) / BLOCK;
                Some((
                    Self { permuted: index >= 2, ..Self::ragged(4 << (index % 2)) },
                    (number - RAGGED) % BLOCK,
                ))
            }
            _ => None,
        }
    }
}
