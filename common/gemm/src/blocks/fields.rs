//! Where an entry keeps its scales, as data. A GPU's kernels follow this, so they have no code for any one format.
//!
//! It must say what the format's `load_scales` does. Places are bytes of one channel's entry, as in [`super::scales`].

use opwright_simd::{Float, FloatKind};

/// How a field stands for a float.
#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Float(FloatKind),
    U8,
    /// Half of `2^(byte - 127)`.
    HalfE8m0,
    /// Half of an unsigned E4M3 number. Each of the entry's groups has such a field, one after another.
    HalfE4m3,
}

/// One number of an entry.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) encoding: Encoding,
    pub(crate) at: usize,
}

impl Field {
    pub(crate) const fn float<T: Float>(at: usize) -> Self {
        Self { encoding: Encoding::Float(T::KIND), at }
    }

    pub(crate) const fn f16(at: usize) -> Self {
        Self::float::<opwright_simd::f16>(at)
    }
}

/// How an entry packs a small integer for each group. A *quad* is four groups in a row.
#[derive(Clone, Copy)]
pub(crate) enum Packing {
    /// A word for each quad. Each byte has one integer, of `width` bits from bit `shift` up.
    Bytes { at: usize, shift: u32, width: u32 },
    /// A word for every two quads: the first in the low nibbles, and the second in the high ones.
    Nibbles { at: usize },
    /// As [`put_6_bits`](super::scales::HeaderMut::put_6_bits) writes them, from `first_quad` on.
    SixBits { at: usize, first_quad: usize },
    /// Eight of 6 bits in a row, in a field of four bytes and then one of two.
    SixBitRun { at: usize },
}

/// What such an integer `s` stands for.
#[derive(Clone, Copy)]
pub(crate) enum Meaning {
    Unsigned,
    /// Two's complement.
    Signed,
    /// `2 s + 1`.
    Odd,
}

/// All the fields of an entry.
#[derive(Clone, Copy)]
pub(crate) struct Fields {
    /// With two levels, what the integer scales are multiplied by.
    pub(crate) scale: Field,
    /// These multiply the scale.
    pub(crate) factor: Option<Field>,
    pub(crate) unit: f32,
    /// The minimum or the zero point. With two levels, what the integer minima are multiplied by and then subtracted.
    pub(crate) offset: Option<Field>,
    /// Added to each level before its zero point is subtracted.
    pub(crate) shift: Option<Field>,
    pub(crate) integer_scales: Option<(Packing, Meaning)>,
    pub(crate) integer_minima: Option<Packing>,
}

impl Fields {
    /// A scale alone.
    pub(crate) const fn new(scale: Field) -> Self {
        Self {
            scale,
            factor: None,
            unit: 1.0,
            offset: None,
            shift: None,
            integer_scales: None,
            integer_minima: None,
        }
    }

    pub(crate) const fn offset(self, offset: Field) -> Self {
        Self { offset: Some(offset), ..self }
    }

    pub(crate) const fn integer_scales(self, packing: Packing, meaning: Meaning) -> Self {
        Self { integer_scales: Some((packing, meaning)), ..self }
    }

    pub(crate) const fn integer_minima(self, factor: Field, packing: Packing) -> Self {
        Self { integer_minima: Some(packing), ..self.offset(factor) }
    }
}
