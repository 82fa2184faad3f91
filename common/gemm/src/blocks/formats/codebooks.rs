//! What IQ1, IQ2 and IQ3 share. A file's blocks index codebooks of vectors. Packing looks those up, and keeps a 4-bit
//! code for each value: which of the codebook's levels it has, and in the highest bit its sign.
//!
//! `codebooks.bin` has the codebooks below, in their order. Each is a run of vectors, and a vector has a nibble for
//! each value, the low one first: the rank of the value among all that occur in its codebook.
//!
//! The vectors are part of the formats' definition. They are ggml's, under the MIT licence in the file `NOTICE`, and
//! were read from the `grid` of each format in the Python package `gguf` 0.19.

use super::prelude::*;

static NIBBLES: &[u8; IQ3_S.end] = include_bytes!("codebooks.bin");

pub(super) const IQ1: Codebook<8> = Codebook::new(0, 2048);
pub(super) const IQ2_XXS: Codebook<8> = Codebook::new(IQ1.end, 256);
pub(super) const IQ2_XS: Codebook<8> = Codebook::new(IQ2_XXS.end, 512);
pub(super) const IQ2_S: Codebook<8> = Codebook::new(IQ2_XS.end, 1024);
pub(super) const IQ3_XXS: Codebook<4> = Codebook::new(IQ2_S.end, 256);
pub(super) const IQ3_S: Codebook<4> = Codebook::new(IQ3_XXS.end, 512);

/// The bytes of the file that hold some vectors of `LEN` values.
pub(super) struct Codebook<const LEN: usize> {
    start: usize,
    end: usize,
}

impl<const LEN: usize> Codebook<LEN> {
    const fn new(start: usize, vectors: usize) -> Self {
        Self { start, end: start + vectors * LEN / 2 }
    }

    /// Sets the three low bits of each code. `index` says which vector comes at each place.
    #[inline(always)]
    pub(super) fn look_up(&self, codes: &mut [u8], index: impl Fn(usize) -> usize) {
        for (place, codes) in codes.as_chunks_mut::<LEN>().0.iter_mut().enumerate() {
            spread::<4, 1>(&NIBBLES[self.start..self.end][index(place) * LEN / 2..][..LEN / 2], 0, codes);
        }
    }
}

/// Sets the highest bit of each code. `signs` gives those of the eight codes at each place, the first lowest.
#[inline(always)]
pub(super) fn put_signs(codes: &mut [u8], signs: impl Fn(usize) -> u8) {
    for (place, codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        spread::<1, 1>(&[signs(place)], 3, codes);
    }
}

/// The signs of eight values, from those of seven in the low bits of `bits`: an even number are negative.
#[inline(always)]
pub(super) fn even_signs(bits: usize) -> u8 {
    let seven = bits as u8 & 0x7f;
    seven | (seven.count_ones() as u8) << 7
}

/// The field of `width` bits that starts at bit `at` of a little-endian number. It may span two bytes.
#[inline(always)]
pub(super) fn field(bytes: &[u8], at: usize, width: usize) -> usize {
    let both = u16::from_le_bytes([bytes[at / 8], bytes[(at + width - 1) / 8]]);
    usize::from(both) >> (at % 8) & ((1 << width) - 1)
}

/// Codes for up to eight `levels` and their negations, with an integer scale for each `group` of values.
pub(super) const fn scheme(levels: &[i8], group: usize) -> Scheme {
    let mut table = [0; 16];
    let mut code = 0;
    while code < levels.len() {
        table[code] = levels[code];
        table[8 + code] = -levels[code];
        code += 1;
    }
    Scheme::new(4, Levels::Table(table)).two_level(group)
}

/// An entry is the f16 d, and then a word for each eight groups, which has a nibble s for each.
pub(super) const fn entry_bytes(scheme: Scheme) -> usize {
    2 + 256 / scheme.group / 2
}

/// Writes an entry. `s` gives each group's nibble.
#[inline(always)]
pub(super) fn put_scales<F: Format>(entry: HeaderMut, d: &[u8], s: impl Fn(usize) -> usize) {
    entry.put::<2>(0, d);
    for word in 0..F::ENTRY_BYTES / 4 {
        let bytes: [u8; 4] = std::array::from_fn(|i| (s(8 * word + i) | s(8 * word + 4 + i) << 4) as u8);
        entry.put::<4>(2 + 4 * word, &bytes);
    }
}

/// The scales are `d * unit * (2 s + 1)`. The `unit` is a power of two, so nothing is rounded.
pub(super) const fn fields(unit: f32) -> Fields {
    Fields { unit, ..Fields::new(Field::f16(0)).integer_scales(Packing::Nibbles { at: 2 }, Meaning::Odd) }
}

/// Reads an entry.
#[inline(always)]
pub(super) fn load_scales<F: Format, S: IntSimd>(entry: Header<S>, mut to: ScalesMut<S>) {
    let simd = entry.simd;
    to.super_scale(entry.f16(0) * simd.splat(F::FIELDS.unit));
    for quad in 0..F::ENTRY_BYTES / 4 * 2 {
        let s = entry.u32(2 + 4 * (quad / 2)) >> (4 * (quad as u32 % 2)) & simd.splat_int(0x0f0f_0f0f);
        to.unsigned_scales(quad, s << 1 | simd.splat_int(0x0101_0101));
    }
}
