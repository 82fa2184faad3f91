//! A superblock's scales: as a format stores them, and as kernels read them.
//!
//! The header is a run of entries, and an entry a run of fields. A field that starts at byte `at` of one channel's
//! entry is an array for all the channels, at byte `16 * at`.

use opwright_simd::{ByteProduct, Float, IntSimd, Ints, Span, SpanMut, Vector, f16};

use super::bits;
use crate::format::PANEL;
use crate::micro::blocks::Scales;

/// One entry, for all the channels of a panel.
#[derive(Clone, Copy)]
pub(crate) struct Header<'a, S> {
    pub(crate) simd: S,
    pub(crate) bytes: Span<'a, u8>,
}

impl<S: IntSimd> Header<'_, S> {
    #[inline(always)]
    fn field<T: bytemuck::Pod>(&self, at: usize) -> Span<'_, T> {
        self.bytes.slice(at * PANEL..(at + size_of::<T>()) * PANEL).cast()
    }

    #[inline(always)]
    pub(crate) fn float<T: Float>(self, at: usize) -> S::Vector {
        self.field::<T>(at).load(self.simd, 0)
    }

    #[inline(always)]
    pub(crate) fn f16(self, at: usize) -> S::Vector {
        self.float::<f16>(at)
    }

    #[inline(always)]
    pub(crate) fn u8(self, at: usize) -> S::Ints {
        self.simd.widen_u8(self.field::<u8>(at).cast().get(0))
    }

    #[inline(always)]
    pub(crate) fn u16(self, at: usize) -> S::Ints {
        self.simd.widen_u16(self.field::<u16>(at).cast().get(0))
    }

    #[inline(always)]
    pub(crate) fn u32(self, at: usize) -> S::Ints {
        self.simd.as_ints(self.float::<f32>(at))
    }

    /// Four of the numbers of [`HeaderMut::put_6_bits`], from `4 * quad` on, with one in each byte.
    #[inline(always)]
    pub(crate) fn six_bits(self, at: usize, quad: usize) -> S::Ints {
        bits::decode::<S, 6>(
            self.simd,
            quad,
            #[inline(always)]
            |word| self.u32(at + 4 * word),
        )
    }
}

/// One channel's part of an entry.
#[derive(Clone, Copy)]
pub(crate) struct HeaderMut<'a> {
    pub(crate) bytes: SpanMut<'a, u8>,
    pub(crate) channel: usize,
}

impl HeaderMut<'_> {
    /// Writes fields of `SIZE` bytes each, from `at` on.
    #[inline(always)]
    pub(crate) fn put<const SIZE: usize>(self, at: usize, fields: &[u8]) {
        for (&field, at) in fields.as_chunks::<SIZE>().0.iter().zip((at..).step_by(SIZE)) {
            let first = at * PANEL + self.channel * SIZE;
            self.bytes.slice(first..first + SIZE).copy_from(Span::from(&field[..]));
        }
    }

    /// Writes sixteen numbers of 6 bits as three words.
    #[inline(always)]
    pub(crate) fn put_6_bits(self, at: usize, numbers: [u8; 16]) {
        let words = bits::encode(6, &bytemuck::cast([numbers, [0; 16]]));
        self.put::<4>(at, bytemuck::cast_slice(&words[..3]));
    }
}

/// The part of a superblock's [`Scales`] that one entry fills. Groups count from the entry's first.
pub(crate) struct ScalesMut<'a, S> {
    pub(crate) simd: S,
    pub(crate) scales: &'a mut Scales,
    pub(crate) first: usize,
}

impl<S: IntSimd> ScalesMut<'_, S> {
    /// A group's scale, for [`Scaling::Floats`](super::Scaling::Floats).
    #[inline(always)]
    pub(crate) fn scale(&mut self, group: usize, scale: S::Vector) {
        self.scales.groups[self.first + group] = scale.to_array();
    }

    /// Its minimum or its zero point.
    #[inline(always)]
    pub(crate) fn offset(&mut self, group: usize, offset: S::Vector) {
        self.scales.offsets[self.first + group] = offset.to_array();
    }

    /// What the integer scales are multiplied by, for [`Scaling::TwoLevel`](super::Scaling::TwoLevel).
    #[inline(always)]
    pub(crate) fn super_scale(&mut self, scale: S::Vector) {
        self.scales.super_scale = scale.to_array();
    }

    /// What the integer minima are multiplied by before they are subtracted.
    #[inline(always)]
    pub(crate) fn super_minimum(&mut self, factor: S::Vector) {
        self.scales.super_minimum = (factor * self.simd.splat(-1.0)).to_array();
    }

    /// A group's integer scale.
    #[inline(always)]
    pub(crate) fn integer_scale(&mut self, group: usize, scale: S::Ints) {
        let scale = match S::PRODUCT {
            ByteProduct::Pairs => scale << 16 | scale & self.simd.splat_int(0xffff),
            _ => scale,
        };
        self.scales.groups[group] = self.simd.as_floats(scale).to_array();
    }

    /// The integer scales of the groups from `4 * quad` on: the signed fields of `width` bits that start each byte.
    #[inline(always)]
    pub(crate) fn signed_scales(&mut self, quad: usize, bytes: S::Ints, width: u32) {
        for byte in 0..4 {
            self.integer_scale(4 * quad + byte, bytes.signed_field(8 * byte as u32, width));
        }
    }

    /// As [`ScalesMut::signed_scales`], for unsigned bytes.
    #[inline(always)]
    pub(crate) fn unsigned_scales(&mut self, quad: usize, bytes: S::Ints) {
        for byte in 0..4 {
            self.integer_scale(4 * quad + byte, bytes >> (8 * byte as u32) & self.simd.splat_int(0xff));
        }
    }

    /// The integer minima of those groups, as unsigned bytes.
    #[inline(always)]
    pub(crate) fn minima(&mut self, quad: usize, bytes: S::Ints) {
        let alternate = self.simd.splat_int(0x00ff_00ff);
        self.offset(2 * quad, self.simd.as_floats(bytes & alternate));
        self.offset(2 * quad + 1, self.simd.as_floats(bytes >> 8 & alternate));
    }
}

/// Where a group's 16 bits are among a superblock's integer minima, and so among the sums that they multiply.
pub(crate) const fn minimum_position(group: usize) -> usize {
    group / 4 * 4 + group % 2 * 2 + group / 2 % 2
}
