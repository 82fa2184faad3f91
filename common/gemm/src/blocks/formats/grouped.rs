//! `w4a8`, and `w8a8` in groups: `scale * (code - zero_point)`, with signed codes.

use std::marker::PhantomData;

use opwright_core::{DType, bf16, f16, with_float};
use opwright_simd::{Float, Span, SpanMut};

use super::prelude::*;
use crate::blocks::{BLOCK, BLOCKS, Blocks, Definition, SUPERBLOCK};
use crate::format::PANEL;

/// What a superblock's header has for each span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// A scale of this floating type.
    Scale(DType),
    /// A scale and a zero point, both of this type.
    ZeroPoint(DType),
    /// A scale and a zero point of `f32`, and a byte that is added to each code first. Codes that came unsigned are
    /// stored signed, and not every float can move with them exactly.
    Shifted,
}

/// A place here is part of a format's number in stored weights.
pub(super) const ENTRIES: [Entry; 7] = [
    Entry::Scale(DType::Bf16),
    Entry::ZeroPoint(DType::Bf16),
    Entry::Scale(DType::F16),
    Entry::ZeroPoint(DType::F16),
    Entry::Scale(DType::F32),
    Entry::ZeroPoint(DType::F32),
    Entry::Shifted,
];

/// By the bits of a code, and by [`ENTRIES`].
pub(super) static DEFINITIONS: [[Definition; ENTRIES.len()]; 2] =
    [of_width::<4>("w4a8"), of_width::<8>("w8a8")];

const fn of_width<const BITS: usize>(name: &'static str) -> [Definition; ENTRIES.len()] {
    [
        Definition::of::<Grouped<BITS, bf16, false>>(name),
        Definition::of::<Grouped<BITS, bf16, true>>(name),
        Definition::of::<Grouped<BITS, f16, false>>(name),
        Definition::of::<Grouped<BITS, f16, true>>(name),
        Definition::of::<Grouped<BITS, f32, false>>(name),
        Definition::of::<Grouped<BITS, f32, true>>(name),
        Definition::of::<Shifted<BITS>>(name),
    ]
}

/// [`Entry::Scale`] or [`Entry::ZeroPoint`].
struct Grouped<const BITS: usize, T, const ZERO_POINT: bool>(PhantomData<T>);

impl<const BITS: usize, T: Float, const ZERO_POINT: bool> Format for Grouped<BITS, T, ZERO_POINT> {
    const SCHEME: Scheme = Scheme::new(BITS, Levels::Less(1 << (BITS - 1))).with(match ZERO_POINT {
        true => Offsets::ZeroPoint,
        false => Offsets::None,
    });
    const VALUES: usize = BLOCK;
    const ENTRY_BYTES: usize = size_of::<T>() << ZERO_POINT as usize;
    const FIELDS: Fields = match ZERO_POINT {
        true => Fields::new(Field::float::<T>(0)).offset(Field::float::<T>(size_of::<T>())),
        false => Fields::new(Field::float::<T>(0)),
    };

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.float::<T>(0));
        if ZERO_POINT {
            to.offset(0, entry.float::<T>(size_of::<T>()));
        }
    }
}

/// [`Entry::Shifted`].
struct Shifted<const BITS: usize>;

const ZERO_POINT_AT: usize = 4;
const SHIFT_AT: usize = 8;

impl<const BITS: usize> Format for Shifted<BITS> {
    const SCHEME: Scheme = Grouped::<BITS, f32, true>::SCHEME;
    const VALUES: usize = BLOCK;
    const ENTRY_BYTES: usize = SHIFT_AT + 1;
    const FIELDS: Fields = Fields {
        shift: Some(Field { encoding: Encoding::U8, at: SHIFT_AT }),
        ..Grouped::<BITS, f32, true>::FIELDS
    };

    #[inline(always)]
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.float::<f32>(0));
        to.offset(0, entry.float::<f32>(ZERO_POINT_AT) - simd.to_floats(entry.u8(SHIFT_AT)));
    }
}

impl Blocks {
    /// The format of codes of 4 or 8 `bits`, with an entry for each `span` of 32 to 256 values.
    pub(crate) fn grouped(bits: usize, entry: Entry, span: usize) -> Self {
        let index = ENTRIES.iter().position(|&known| known == entry).expect("scales are floating");
        Self { definition: &DEFINITIONS[bits / 8][index], span, permuted: false }
    }

    /// That of a grouped format.
    pub(crate) fn entry(&self) -> Option<Entry> {
        let is_own = |definition: &Definition| std::ptr::eq(definition, self.definition);
        DEFINITIONS[self.scheme().bits / 8].iter().position(is_own).map(|index| ENTRIES[index])
    }

    /// Where in a panel the entry that serves `k` starts.
    fn entry_start(&self, k: usize) -> usize {
        let entries_before = k % SUPERBLOCK / self.span;
        self.panel_bytes(k / SUPERBLOCK * BLOCKS) + entries_before * self.definition.entry_bytes * PANEL
    }

    /// Writes as much of `[scales, zero_points]` and `shift` as the entry that serves `k` has room for.
    pub(crate) fn write_entry(&self, panel: SpanMut<u8>, k: usize, floats: &[[f32; PANEL]; 2], shift: u8) {
        let to = panel.slice(self.entry_start(k)..panel.len());
        let entry = self.entry().expect("the format is grouped");
        let (dtype, floats) = match entry {
            Entry::Scale(dtype) => (dtype, &floats[..1]),
            Entry::ZeroPoint(dtype) => (dtype, &floats[..]),
            Entry::Shifted => (DType::F32, &floats[..]),
        };
        for (field, floats) in floats.iter().enumerate() {
            with_float!(dtype, T => to.cast::<[T; PANEL]>().set(field, floats.map(T::narrow)));
        }
        if entry == Entry::Shifted {
            to.cast::<[u8; PANEL]>().set(SHIFT_AT, [shift; PANEL]);
        }
    }

    /// The shift and the zero point of one channel at `k`, if entries are [`Entry::Shifted`]. Kernels see only their
    /// difference, which is rounded.
    pub(crate) fn shifted_zero_point(&self, panel: Span<u8>, k: usize, channel: usize) -> Option<(f32, f32)> {
        if !std::ptr::eq(self.definition, &DEFINITIONS[self.scheme().bits / 8][ENTRIES.len() - 1]) {
            return None;
        }
        let field = |at: usize| panel.slice(self.entry_start(k) + at * PANEL..panel.len());
        Some((field(SHIFT_AT).get(channel).into(), field(ZERO_POINT_AT).cast().get(channel)))
    }
}
