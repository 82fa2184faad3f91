//! The stored form of a packed weight. It does not depend on the instruction set.
//!
//! Version 1 has floats, int8, int4, and w8a8 with a scale for each channel. Version 2 adds the block formats and
//! FP8. A weight is written in the first version that has its format.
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
//! | fp8 | by its groups and K | 4 | k, then channel |
//!
//! Codes are two's complement, and stand for `scale * (code - offset)`. Scales and offsets precede the
//! lines that they serve: a whole panel, or one group of int4. They are a line of `f32` scales and a line of
//! `f32` offsets, except for code 10, whose one line has a bf16 scale and offset for each channel.
//! FP8 has only the line of scales. A code for NaN counts as 480, and its scale is NaN.
//!
//! The panels of a block format are specified in the module `blocks`.
//!
//! Channels past N and a k past K are zero. The header is the text `opwright`, then little-endian
//! 64-bit words: the version, the type code, E (1 for a single matrix), N, K, the group size or 0, and 0. In version 2
//! the type code is the format's number, and the last word is its name, padded with zeros.
//!
//! # Shape
//!
//! The bytes form a `u8` tensor whose shape alone says what is packed, so that plans, phase one of
//! a C call and tracing compilers need not read them. It is `[N]` or `[E, N]` and then a *tail*,
//! which names the format and holds a `length` that grows strictly with K. The modules `v1` and `v2` say how.

mod v1;
mod v2;

use opwright_core::{DType, Error, ErrorKind, Layout, Result, ensure};
use opwright_simd::{CACHE_LINE, LANES};

use crate::shape::{Form, WeightShape};

/// The latest version. A change to anything that one has stored needs a new one.
pub const VERSION: u64 = 2;
/// Bytes before the first panel.
pub const HEADER: usize = 64;
/// Output channels in a panel.
pub const PANEL: usize = LANES;
/// Bytes in a line.
pub const LINE: usize = CACHE_LINE;

const MAGIC: [u8; 8] = *b"opwright";

/// How many values of k a line of floats holds.
pub const fn depth(dtype: DType) -> usize {
    LINE / PANEL / dtype.size()
}

/// The index of a float within its panel.
pub fn position(dtype: DType, channel: usize, k: usize) -> usize {
    if dtype == DType::Bf16 { k / 2 * 2 * PANEL + channel * 2 + k % 2 } else { k * PANEL + channel }
}

/// The byte tensor that holds a weight of this shape.
pub fn encode(shape: &WeightShape) -> Result<Layout> {
    v2::number(shape).map_or_else(|| v1::encode(shape), |number| v2::encode(shape, number))
}

fn bytes_with_tail(shape: &WeightShape, tail: &[usize]) -> Result<Layout> {
    let mut extents = [shape.groups, shape.columns, 1, 1, 1, 1, 1, 1];
    extents[2..][..tail.len()].copy_from_slice(tail);
    Layout::new(DType::U8, &extents[usize::from(!shape.grouped)..2 + tail.len()])
}

/// The weight that a byte tensor holds, if [`encode`] gives exactly this layout for one.
pub(crate) fn decode(layout: &Layout) -> Option<WeightShape> {
    let grouped = layout.rank().is_multiple_of(2);
    let (leading, tail) = layout.shape().split_at_checked(1 + usize::from(grouped))?;
    let empty = WeightShape {
        dtype: DType::F32,
        coding: None,
        grouped,
        groups: if grouped { leading[0] } else { 1 },
        columns: leading[leading.len() - 1],
        inner: 0,
        form: Form::Packed,
        widened: false,
    };
    let shape = v2::decode(empty, tail).or_else(|| v1::decode(empty, tail))?;
    (encode(&shape).ok()?.on(layout.device()) == *layout).then_some(shape)
}

/// The header of a weight of this shape.
pub fn header(shape: &WeightShape) -> [u8; HEADER] {
    let group = shape.blocks().map(|coding| coding.span).or(shape.affine().map(|coding| coding.group));
    let mut name = [0; 8];
    let (version, code) = match (v2::number(shape), shape.coding) {
        (Some(number), Some(coding)) => {
            name[..coding.name().len()].copy_from_slice(coding.name().as_bytes());
            (2, number)
        }
        _ => (1, v1::code(shape)),
    };
    let [version, code, groups, columns, inner, group] =
        [version, code, shape.groups, shape.columns, shape.inner, group.unwrap_or(0)]
            .map(|n| (n as u64).to_le_bytes());
    bytemuck::cast([MAGIC, version, code, groups, columns, inner, group, name])
}

/// Checks that `found` is the header that the tensor's shape promises.
pub(crate) fn check_header(argument: &str, shape: &WeightShape, found: [u8; HEADER]) -> Result<()> {
    if found == header(shape) {
        return Ok(());
    }
    let words: [[u8; 8]; 8] = bytemuck::cast(found);
    let [_, version, code, groups, columns, inner, ..] = words.map(u64::from_le_bytes);
    ensure!(words[0] == MAGIC, Value, argument, "the bytes that pack returns", "bytes without its header");
    let expected = format!("a packed format version of 1 to {VERSION}");
    ensure!(
        (1..=VERSION).contains(&version),
        Value,
        argument,
        expected,
        format!("version {version}, from a later opwright or damaged")
    );
    let got =
        format!("a damaged or reshaped one for type code {code}, E = {groups}, N = {columns}, K = {inner}");
    Err(Error::new(ErrorKind::Value, argument, format!("the header of {shape}"), got))
}
