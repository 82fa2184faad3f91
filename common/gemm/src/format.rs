//! The stored form of a packed weight, version 1. It does not depend on the instruction set.
//!
//! # Bytes
//!
//! A header of [`HEADER`] bytes is followed by *panels*, group by group, and then by zeros. A panel
//! holds [`PANEL`] output channels over all of K, as a run of 64-byte *lines*. One line feeds one
//! step of a microkernel, so each panel is read as one sequential stream:
//!
//! | Type | Code | Values of k in a line | Order within the line |
//! |---|---|---|---|
//! | bf16 | 1 | 2 | channel, then k, as dot-product instructions want it |
//! | f16 | 2 | 2 | k, then channel |
//! | f32 | 4 | 1 | channel |
//! | int8 | 8 | 4 | a 32-bit word for each channel: from its lowest bits the even k, then the odd k |
//! | w8a8 | 9 | 4 | as int8, with 128 added to each code |
//! | int4 | 10, or 11 with given scales | 8 | as int8, in nibbles |
//!
//! Codes are two's complement, and stand for `scale * (code - offset)`. Scales and offsets precede the
//! lines that they serve: a whole panel, or one group of int4. They are a line of `f32` scales and a line of
//! `f32` offsets, except for code 10, whose one line has a bf16 scale and offset for each channel.
//!
//! Channels past N and a k past K are zero. The header is the text `opwright`, then little-endian
//! 64-bit words: the version, the type code, E (1 for a single matrix), N, K, the group size or 0, and 0.
//!
//! # Shape
//!
//! The bytes form a `u8` tensor whose shape alone says what is packed, so that plans, phase one of
//! a C call and tracing compilers need not read them. It is `[N]` or `[E, N]` and then a *tail*,
//! which holds a `length` that grows strictly with K.
//!
//! For floats the tail is `[code, length]`. A quantised weight has no bytes to spare for a code, so
//! its tail is all ones but for `length`, whose place names the coding (`CODINGS` in the source).
//! With int4, `length` grows with every second k: an odd K has the `length` of K + 1 and a 2 after
//! it, wrapping round, and so takes twice the room.

use opwright_core::{DType, Error, ErrorKind, Layout, Result, ensure};
use opwright_simd::{CACHE_LINE, LANES};

use crate::quant::{Coding, Quant};
use crate::shape::{Form, WeightShape};

/// The version that is written. A change to anything on this page needs a new one.
pub const VERSION: u64 = 1;
/// Bytes before the first panel.
pub const HEADER: usize = 64;
/// Output channels in a panel.
pub const PANEL: usize = LANES;
/// Bytes in a line.
pub const LINE: usize = CACHE_LINE;

const MAGIC: [u8; 8] = *b"opwright";
/// No code exceeds its type's size, which is what makes `length` grow with every k.
const CODES: [(DType, usize); 3] = [(DType::Bf16, 1), (DType::F16, 2), (DType::F32, 4)];
/// Each coding, with the axes in its tail and the place of `length` among them.
const CODINGS: [(Coding, usize, usize); 8] = [
    (Coding { quant: Quant::Int8, group: 0, f32_scales: true }, 4, 0),
    (Coding { quant: Quant::W8a8, group: 0, f32_scales: true }, 4, 1),
    (Coding { quant: Quant::Int4, group: 32, f32_scales: false }, 6, 0),
    (Coding { quant: Quant::Int4, group: 64, f32_scales: false }, 6, 1),
    (Coding { quant: Quant::Int4, group: 128, f32_scales: false }, 6, 2),
    (Coding { quant: Quant::Int4, group: 32, f32_scales: true }, 6, 3),
    (Coding { quant: Quant::Int4, group: 64, f32_scales: true }, 6, 4),
    (Coding { quant: Quant::Int4, group: 128, f32_scales: true }, 6, 5),
];

/// How many values of k a line of floats holds.
pub const fn depth(dtype: DType) -> usize {
    LINE / PANEL / dtype.size()
}

/// The index of a float within its panel.
pub fn position(dtype: DType, channel: usize, k: usize) -> usize {
    if dtype == DType::Bf16 { k / 2 * 2 * PANEL + channel * 2 + k % 2 } else { k * PANEL + channel }
}

fn code(shape: &WeightShape) -> usize {
    match shape.coding {
        None => CODES.iter().find(|(coded, _)| *coded == shape.dtype).expect("weights are floating").1,
        Some(Coding { quant: Quant::Int8, .. }) => 8,
        Some(Coding { quant: Quant::W8a8, .. }) => 9,
        Some(Coding { quant: Quant::Int4, f32_scales, .. }) => 10 + usize::from(f32_scales),
    }
}

/// A bound on a weight's size that is linear in K, and so can be inverted. It counts in 32nds of a byte.
struct Room {
    fixed: u128,
    per_k: u128,
    /// What each unit of `length` provides.
    per_unit: u128,
    /// `length` tells apart the multiples of this.
    grain: usize,
}

impl Room {
    /// An empty weight is measured as one channel.
    fn of(shape: &WeightShape) -> Self {
        let (groups, columns) = (shape.groups.max(1) as u128, shape.columns.max(1) as u128);
        // For one channel. What is fixed covers a last line and a last group that are not full.
        let (fixed, per_k, unit) = match shape.coding {
            None => (32 * shape.dtype.size(), 32 * shape.dtype.size(), code(shape)),
            Some(coding) => {
                let scales = 128 * coding.scale_lines();
                (128 + scales, 128 / coding.depth() + scales.checked_div(coding.group).unwrap_or(0), 1)
            }
        };
        let channels = groups * columns.next_multiple_of(PANEL as u128);
        Self {
            fixed: 32 * HEADER as u128 + channels * fixed as u128,
            per_k: channels * per_k as u128,
            per_unit: 32 * groups * columns * unit as u128,
            grain: if per_k < 32 { 2 } else { 1 },
        }
    }

    fn length(&self, inner: usize) -> usize {
        let needed = self.fixed + self.per_k * (inner as u128).next_multiple_of(self.grain as u128);
        needed.div_ceil(self.per_unit).try_into().unwrap_or(usize::MAX)
    }

    fn inner(&self, length: usize) -> Option<usize> {
        let fits = ((length as u128 * self.per_unit).checked_sub(self.fixed)? / self.per_k) as usize;
        Some(fits - fits % self.grain)
    }
}

/// The byte tensor that holds a weight of this shape.
pub fn encode(shape: &WeightShape) -> Result<Layout> {
    let (room, mut extents) = (Room::of(shape), [shape.groups, shape.columns, 1, 1, 1, 1, 1, 1]);
    let (tail, length) = (&mut extents[2..], room.length(shape.inner));
    let axes =
        if let Some(&(coding, axes, place)) = CODINGS.iter().find(|known| Some(known.0) == shape.coding) {
            let fits = coding.quant != Quant::W8a8 || shape.inner <= Coding::MOST_BYTE_PRODUCTS;
            ensure!(
                fits,
                Shape,
                "weight",
                format!("a K of at most {} for w8a8", Coding::MOST_BYTE_PRODUCTS),
                shape
            );
            (tail[place], tail[(place + 1) % axes]) = (length, 1 + shape.inner % room.grain);
            axes
        } else {
            (tail[0], tail[1]) = (code(shape), length);
            2
        };
    Layout::new(DType::U8, &extents[usize::from(!shape.grouped)..2 + axes])
}

/// The weight that a byte tensor holds, if [`encode`] gives exactly this layout for one.
pub(crate) fn decode(layout: &Layout) -> Option<WeightShape> {
    let grouped = layout.rank().is_multiple_of(2);
    let (leading, tail) = layout.shape().split_at_checked(1 + usize::from(grouped))?;
    let (groups, columns) = (if grouped { leading[0] } else { 1 }, leading[leading.len() - 1]);
    let mut shape = WeightShape {
        dtype: DType::F32,
        coding: None,
        grouped,
        groups,
        columns,
        inner: 0,
        form: Form::Packed,
    };
    if let &[code, length] = tail {
        shape.dtype = CODES.iter().find(|(_, known)| *known == code)?.0;
        shape.inner = Room::of(&shape).inner(length)?;
    } else {
        let &(coding, axes, place) =
            CODINGS.iter().find(|&&(_, axes, place)| axes == tail.len() && tail[place] > 2)?;
        shape.coding = Some(coding);
        shape.inner =
            Room::of(&shape).inner(tail[place])?.checked_sub(usize::from(tail[(place + 1) % axes] == 2))?;
    }
    (encode(&shape).ok()?.on(layout.device()) == *layout).then_some(shape)
}

/// The header of a weight of this shape.
pub fn header(shape: &WeightShape) -> [u8; HEADER] {
    let group = shape.coding.map_or(0, |coding| coding.group);
    let [code, groups, columns, inner, group] =
        [code(shape), shape.groups, shape.columns, shape.inner, group].map(|n| n as u64);
    bytemuck::cast(
        [u64::from_le_bytes(MAGIC), VERSION, code, groups, columns, inner, group, 0].map(u64::to_le_bytes),
    )
}

/// Checks that `found` is the header that the tensor's shape promises.
pub(crate) fn check_header(argument: &str, shape: &WeightShape, found: [u8; HEADER]) -> Result<()> {
    if found == header(shape) {
        return Ok(());
    }
    let words: [[u8; 8]; 8] = bytemuck::cast(found);
    let [_, version, code, groups, columns, inner, ..] = words.map(u64::from_le_bytes);
    ensure!(words[0] == MAGIC, Value, argument, "the bytes that pack returns", "bytes without its header");
    let expected = format!("packed format version {VERSION}");
    ensure!(
        version == VERSION,
        Value,
        argument,
        expected,
        format!("version {version}, from a later opwright or damaged")
    );
    let got =
        format!("a damaged or reshaped one for type code {code}, E = {groups}, N = {columns}, K = {inner}");
    Err(Error::new(ErrorKind::Value, argument, format!("the header of {shape}"), got))
}
