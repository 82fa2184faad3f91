//! The stored form of a packed weight, version 1. It does not depend on the instruction set.
//!
//! # Bytes
//!
//! A header of [`HEADER`] bytes is followed by *panels*, group by group, and then by zeros. A panel
//! holds [`PANEL`] output channels over all of K, as a run of 64-byte *lines*. One line feeds one
//! step of a microkernel, so each panel is read as one sequential stream:
//!
//! | dtype | Values of k in a line | Order within the line |
//! |---|---|---|
//! | f32 | 1 | channel |
//! | f16 | 2 | k, then channel |
//! | bf16 | 2 | channel, then k, as dot-product instructions want it |
//!
//! Channels past N and a k past K are zero. The header is the text `opwright`, then little-endian
//! 64-bit words: the version, the type code, E (1 for a single matrix), N, K, and two zeros.
//!
//! # Shape
//!
//! The bytes form a `u8` tensor `[N, code, length]` or `[E, N, code, length]`. `code` is 1 for bf16,
//! 2 for f16 and 4 for f32, and `length` grows strictly with K. So the shape alone says what is
//! packed, and plans, phase one of a C call and tracing compilers need not read the bytes.

use opwright_core::{DType, Error, ErrorKind, Layout, Result, ensure};
use opwright_simd::{CACHE_LINE, LANES};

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

/// How many values of k a line holds.
pub const fn depth(dtype: DType) -> usize {
    LINE / PANEL / dtype.size()
}

/// The index of an element within its panel.
pub fn position(dtype: DType, channel: usize, k: usize) -> usize {
    if dtype == DType::Bf16 { k / 2 * 2 * PANEL + channel * 2 + k % 2 } else { k * PANEL + channel }
}

fn code(dtype: DType) -> usize {
    CODES.iter().find(|(coded, _)| *coded == dtype).expect("weights are floating").1
}

/// The bytes for each k, and for each unit of `length`. An empty weight is measured as one channel.
fn rates(shape: &WeightShape) -> (u128, u128) {
    let (groups, columns) = (shape.groups.max(1) as u128, shape.columns.max(1) as u128);
    let padded = columns.next_multiple_of(PANEL as u128);
    (groups * padded * shape.dtype.size() as u128, groups * columns * code(shape.dtype) as u128)
}

/// The byte tensor that holds a weight of this shape.
pub fn encode(shape: &WeightShape) -> Result<Layout> {
    let (per_k, per_unit) = rates(shape);
    // Room for one more k covers the padding of an odd K.
    let length = (HEADER as u128 + per_k * (shape.inner as u128 + 1)).div_ceil(per_unit);
    let extents = [shape.groups, shape.columns, code(shape.dtype), length.try_into().unwrap_or(usize::MAX)];
    Layout::new(DType::U8, &extents[usize::from(!shape.grouped)..])
}

/// The weight that a byte tensor holds, if [`encode`] gives exactly this layout for one.
pub(crate) fn decode(layout: &Layout) -> Option<WeightShape> {
    let (grouped, [groups, columns, code, length]) = match *layout.shape() {
        [columns, code, length] => (false, [1, columns, code, length]),
        [groups, columns, code, length] => (true, [groups, columns, code, length]),
        _ => return None,
    };
    let dtype = CODES.iter().find(|(_, known)| *known == code)?.0;
    let mut shape = WeightShape { dtype, grouped, groups, columns, inner: 0, form: Form::Packed };
    let (per_k, per_unit) = rates(&shape);
    shape.inner = ((length as u128 * per_unit).checked_sub(HEADER as u128)? / per_k).checked_sub(1)? as usize;
    (encode(&shape).ok()? == *layout).then_some(shape)
}

/// The header of a weight of this shape.
pub fn header(shape: &WeightShape) -> [u8; HEADER] {
    let [code, groups, columns, inner] =
        [code(shape.dtype), shape.groups, shape.columns, shape.inner].map(|n| n as u64);
    bytemuck::cast(
        [u64::from_le_bytes(MAGIC), VERSION, code, groups, columns, inner, 0, 0].map(u64::to_le_bytes),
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
