//! Walking over one KV head's query rows in `q`, or in a tensor like it. A short sequence has no time for the
//! divisions that find a row by its number.

use std::marker::PhantomData;
use std::ops::Range;

use opwright_core::{Device, View};
use opwright_simd::Span;

/// The bytes of each row in turn. Strides are in bytes.
pub(super) struct QueryRows<'a> {
    /// The row of the group's first head, at the next row's position.
    position: *const u8,
    position_stride: isize,
    /// The next row's head, within the group.
    head: usize,
    head_stride: isize,
    group: usize,
    bytes: usize,
    remaining: usize,
    is_last_kv_head: bool,
    borrow: PhantomData<View<'a>>,
}

/// Where a sequence starts in `[B, heads, L, D]`. In `[T, heads, D]` there is no entry.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) entry: usize,
    pub(super) position: usize,
}

impl<'a> QueryRows<'a> {
    /// Panics unless the tensor has all these rows, dense and in host memory.
    #[inline]
    pub(super) fn new(
        tensor: &View<'a>,
        origin: Origin,
        heads: Range<usize>,
        query_rows: &Range<usize>,
    ) -> Self {
        let (extents, strides) = match (tensor.shape(), tensor.strides()) {
            (&[entries, heads, positions, _], &[of_entry, of_head, of_position, 1]) => {
                ([entries, heads, positions], [of_entry, of_head, of_position])
            }
            (&[positions, heads, _], &[of_position, of_head, 1]) => {
                ([1, heads, positions], [0, of_head, of_position])
            }
            _ => panic!("a tensor that is not like q"),
        };
        let group = heads.len();
        let [entries, all_heads, positions] = extents;
        assert!(tensor.device() == Device::Cpu && origin.entry < entries && heads.end <= all_heads);
        assert!(origin.position <= positions && query_rows.end <= (positions - origin.position) * group);

        let size = tensor.dtype().size();
        let [entry_stride, head_stride, position_stride] =
            strides.map(|stride| stride.wrapping_mul(size as isize));
        let position = origin.position + query_rows.start / group;
        let offset = (origin.entry as isize)
            .wrapping_mul(entry_stride)
            .wrapping_add((heads.start as isize).wrapping_mul(head_stride))
            .wrapping_add((position as isize).wrapping_mul(position_stride));
        Self {
            position: tensor.as_ptr().wrapping_offset(offset),
            position_stride,
            head: query_rows.start % group,
            head_stride,
            group,
            bytes: tensor.width() * size,
            remaining: query_rows.len(),
            is_last_kv_head: heads.end == all_heads,
            borrow: PhantomData,
        }
    }

    /// The bytes from a row to the same one of the next KV head, or zero if there is none.
    pub(super) fn next_kv_head_offset(&self) -> isize {
        if self.is_last_kv_head { 0 } else { self.head_stride.wrapping_mul(self.group as isize) }
    }
}

impl<'a> Iterator for QueryRows<'a> {
    type Item = Span<'a, u8>;

    #[inline(always)]
    fn next(&mut self) -> Option<Span<'a, u8>> {
        self.remaining = self.remaining.checked_sub(1)?;
        let start = self.position.wrapping_offset(self.head_stride.wrapping_mul(self.head as isize));
        self.head += 1;
        if self.head == self.group {
            self.head = 0;
            self.position = self.position.wrapping_offset(self.position_stride);
        }
        // SAFETY: `new` has checked that the row exists, and is dense.
        Some(unsafe { Span::from_raw(start, self.bytes) })
    }
}
