//! Reading 8-bit and 4-bit codes that lie in a plain matrix of bytes.

use opwright_core::{Device, View};
use opwright_simd::{CACHE_LINE, LANES, Simd, Span, Vector, prefetch_far};

use crate::format::PANEL;

/// The codes of one k, with a column in each lane.
pub(super) type Lanes = [i8; PANEL];

/// Which two codes share a byte. The first is in its low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// Each has a byte of its own.
    None,
    /// Those of neighbouring columns.
    Columns,
    /// Those of neighbouring values of k.
    Rows,
}

/// Part of a weight.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    /// `[K, N]` of bytes, with any strides. An axis along which codes are paired has half the length.
    pub bytes: View<'a>,
    /// How the bytes hold codes.
    pub pairs: Pairs,
    /// The k and the column, within this part, that were asked for.
    pub first: [usize; 2],
}

impl Stored<'_> {
    /// Writes the codes of `count` columns for each k, as far as `to` or this part goes, and returns how
    /// far that is. Other lanes may hold anything. Panics if there are not so many columns.
    #[inline(always)]
    pub(super) fn read<S: Simd>(&self, simd: S, count: usize, to: &mut [Lanes]) -> usize {
        let (Self { bytes, pairs, first: [k, column] }, [by_rows, by_columns]) = (self, self.paired());
        let (&[rows, width], &[down, across]) = (bytes.shape(), bytes.strides()) else {
            panic!("not a matrix")
        };
        assert!(bytes.dtype().size() == 1 && bytes.device() == Device::Cpu);
        assert!(*k < rows << by_rows && count <= PANEL && column + count <= width << by_columns);
        let len = to.len().min((rows << by_rows) - k);
        let start = bytes
            .as_ptr()
            .wrapping_offset((k >> by_rows) as isize * down + (column >> by_columns) as isize * across);
        let whole = count == PANEL && k & by_rows == 0 && column & by_columns == 0;
        // SAFETY: `len` values of k from `start` on exist for `count` columns, and each arm checks its strides.
        unsafe {
            match pairs {
                Pairs::None if whole && across == 1 => along_rows(start, down, &mut to[..len], |lanes| lanes),
                Pairs::Columns if whole && across == 1 => along_rows(start, down, &mut to[..len], nibbles),
                Pairs::None if whole && down == 1 => {
                    along_columns::<S, 8>(simd, start, across, &mut to[..len])
                }
                Pairs::Rows if whole && down == 1 => {
                    along_columns::<S, 4>(simd, start, across, &mut to[..len])
                }
                _ => self.gather(count, &mut to[..len]),
            }
        }
        len
    }

    fn paired(&self) -> [usize; 2] {
        [Pairs::Rows, Pairs::Columns].map(|pairs| usize::from(self.pairs == pairs))
    }

    /// One by one, for the edge of a weight and for odd strides.
    fn gather(&self, count: usize, to: &mut [Lanes]) {
        let [by_rows, by_columns] = self.paired();
        for (k, lanes) in (self.first[0]..).zip(to) {
            for (column, lane) in (self.first[1]..).zip(&mut lanes[..count]) {
                let byte: i8 = self.bytes.get(k >> by_rows, column >> by_columns);
                *lane = match (self.pairs, k & by_rows | column & by_columns) {
                    (Pairs::None, _) => byte,
                    (_, 0) => byte << 4 >> 4,
                    _ => byte >> 4,
                };
            }
        }
    }
}

/// # Safety
/// There must be a `T` at each of as many rows as `to` has, `stride` bytes apart.
#[inline(always)]
unsafe fn along_rows<T>(mut row: *const u8, stride: isize, to: &mut [Lanes], spread: impl Fn(T) -> Lanes) {
    for lanes in to {
        // The next block of columns is needed soon, and nothing else would fetch it across such strides.
        prefetch_far(row.wrapping_add(CACHE_LINE));
        // SAFETY: the caller's promise.
        *lanes = spread(unsafe { row.cast::<T>().read_unaligned() });
        row = row.wrapping_offset(stride);
    }
}

/// Moves each nibble into a byte of its own, and extends its sign.
#[inline(always)]
fn nibbles(words: [u32; 2]) -> Lanes {
    let spread = |word: u32| {
        let mut bytes = u64::from(u32::from_le(word));
        bytes = (bytes | bytes << 16) & 0x0000_ffff_0000_ffff;
        bytes = (bytes | bytes << 8) & 0x00ff_00ff_00ff_00ff;
        bytes = (bytes | bytes << 4) & 0x0f0f_0f0f_0f0f_0f0f;
        (bytes | ((bytes & 0x0808_0808_0808_0808) * 0x1e)).to_le()
    };
    bytemuck::cast([spread(words[0]), spread(words[1])])
}

/// Transposes a line of each column at a time, as words.
///
/// # Safety
/// Each of [`PANEL`] columns, `stride` bytes apart, must have as many consecutive codes as `to` has rows.
#[inline(always)]
unsafe fn along_columns<S: Simd, const BITS: usize>(
    simd: S,
    start: *const u8,
    stride: isize,
    to: &mut [Lanes],
) {
    let per_word = 32 / BITS;
    for (line, to) in to.chunks_mut(LANES * per_word).enumerate() {
        let (mut square, len) = ([simd.zero(); LANES], (to.len() * BITS).div_ceil(8));
        for (column, words) in square.iter_mut().enumerate() {
            let first = start.wrapping_offset(column as isize * stride).wrapping_add(line * CACHE_LINE);
            // SAFETY: the caller's promise.
            let (bytes, mut padded) = (unsafe { Span::from_raw(first, len) }, [0.0; LANES]);
            prefetch_far(first.wrapping_offset(PANEL as isize * stride));
            *words = if len == CACHE_LINE {
                bytes.cast::<f32>().load(simd, 0)
            } else {
                bytemuck::cast_slice_mut(&mut padded)
                    .iter_mut()
                    .zip(bytes.iter())
                    .for_each(|(to, byte)| *to = byte);
                simd.vector(padded)
            };
        }
        Vector::transpose(&mut square);
        for (to, words) in to.chunks_mut(per_word).zip(square) {
            let words = words.to_array();
            for (k, lanes) in to.iter_mut().enumerate() {
                for (lane, word) in lanes.iter_mut().zip(words) {
                    *lane = ((word.to_bits() << (32 - BITS - k * BITS)) as i32 >> (32 - BITS)) as i8;
                }
            }
        }
    }
}
