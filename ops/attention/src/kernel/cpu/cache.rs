//! The keys or the values of one sequence, wherever they lie.

use std::marker::PhantomData;
use std::ops::Range;

use opwright_core::{DType, Indices, View};
use opwright_gemm::tile::{Run, Walk};
use opwright_simd::{CACHE_LINE, LANES, Span, prefetch_far};

use super::block_sparse::SelectedKeys;
use crate::tiling::scratch::DECODE_KEYS;

/// Which of a sequence's two caches.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Keys,
    Values,
}

/// A row for each key and head. Strides are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    start: *const u8,
    pub(super) dtype: DType,
    pub(super) width: usize,
    /// A row is strips of this many consecutive features.
    strip: usize,
    strip_stride: isize,
    /// The keys from `first_key` to `keys` exist. Offsets count from the key zero in any case.
    first_key: usize,
    keys: usize,
    key_stride: isize,
    heads: usize,
    head_stride: isize,
    pages: Option<Pages<'a>>,
    /// In block-sparse attention, the positions that the keys stand for.
    selected: Option<SelectedKeys<'a>>,
    borrow: PhantomData<View<'a>>,
}

#[derive(Clone, Copy)]
struct Pages<'a> {
    table: Indices<'a>,
    /// In sparse attention, the position of each key. A negative one stands for the first.
    picks: Option<Indices<'a>>,
    size: usize,
    count: usize,
    stride: isize,
}

fn stride(tensor: &View, axis: usize) -> isize {
    tensor.strides()[axis].wrapping_mul(tensor.dtype().size() as isize)
}

impl<'a> Cache<'a> {
    /// A `width` of one suits a tensor that has no axis of features.
    fn new(
        tensor: &View<'a>,
        first: usize,
        keys: usize,
        [key_axis, head_axis]: [usize; 2],
        width: usize,
    ) -> Self {
        let last_axis = tensor.rank() - 1;
        assert!(width == 1 || (last_axis > key_axis.max(head_axis) && width == tensor.width()));
        Self {
            start: tensor.as_ptr().wrapping_offset(stride(tensor, 0).wrapping_mul(first as isize)),
            dtype: tensor.dtype(),
            width,
            strip: 1,
            strip_stride: if width == 1 { tensor.dtype().size() as isize } else { stride(tensor, last_axis) },
            first_key: 0,
            keys,
            key_stride: stride(tensor, key_axis),
            heads: tensor.shape()[head_axis],
            head_stride: stride(tensor, head_axis),
            pages: None,
            selected: None,
            borrow: PhantomData,
        }
    }

    /// One sequence of `[B, kv_heads, Lk, D]`.
    pub(super) fn dense(tensor: &View<'a>, sequence: usize) -> Self {
        assert!(sequence < tensor.shape()[0]);
        Self::new(tensor, sequence, tensor.shape()[2], [2, 1], tensor.width())
    }

    /// Some of the keys of one that is not paged.
    pub(super) fn part(self, keys: Range<usize>) -> Self {
        assert!(
            self.pages.is_none() && self.selected.is_none() && self.first_key == 0 && keys.end <= self.keys
        );
        let start = self.start.wrapping_offset(self.key_stride.wrapping_mul(keys.start as isize));
        Self { start, keys: keys.len(), ..self }
    }

    /// Some tokens of `[T, kv_heads, D]`.
    pub(super) fn packed(tensor: &View<'a>, tokens: Range<usize>) -> Self {
        assert!(tokens.end <= tensor.shape()[0]);
        Self::new(tensor, tokens.start, tokens.len(), [0, 1], tensor.width())
    }

    /// Some pages of `[pages, page_size, kv_heads, D]`, or of scales, which have no D. Two axes for D are strips.
    pub(super) fn paged(
        tensor: &View<'a>,
        table: Indices<'a>,
        picks: Option<Indices<'a>>,
        keys: usize,
    ) -> Self {
        let pages = Pages {
            table,
            picks,
            size: tensor.shape()[1],
            count: tensor.shape()[0],
            stride: stride(tensor, 0),
        };
        let key_axis = usize::from(pages.size != 1);
        let width = if tensor.rank() > 3 { tensor.width() } else { 1 };
        let cache = Self { pages: Some(pages), ..Self::new(tensor, 0, keys, [key_axis, 2], width) };
        let &[_, _, _, strips, strip] = tensor.shape() else { return cache };
        assert!(tensor.has_dense_rows());
        Self { width: strips * strip, strip, strip_stride: stride(tensor, 3), ..cache }
    }

    /// The `selected` keys of one head, which becomes the only one. They are numbered from zero.
    pub(super) fn select(self, head: usize, selected: SelectedKeys<'a>) -> Self {
        assert!(head < self.heads && self.selected.is_none() && !self.is_picked());
        assert!(self.first_key == 0 && selected.end() <= self.keys);
        let start = self.start.wrapping_offset(self.head_stride.wrapping_mul(head as isize));
        Self { start, heads: 1, keys: selected.count(), selected: Some(selected), ..self }
    }

    /// One head's dense `rows` for some keys. Keys keep their numbers, and every head is that one.
    pub(super) fn gathered(rows: Span<'a, u8>, dtype: DType, width: usize, keys: Range<usize>) -> Self {
        let row_bytes = width * dtype.size();
        assert!(keys.len() * row_bytes <= rows.len());
        Self {
            start: rows.as_ptr().wrapping_sub(keys.start.wrapping_mul(row_bytes)),
            dtype,
            width,
            strip: 1,
            strip_stride: dtype.size() as isize,
            first_key: keys.start,
            keys: keys.end,
            key_stride: row_bytes as isize,
            heads: usize::MAX,
            head_stride: 0,
            pages: None,
            selected: None,
            borrow: PhantomData,
        }
    }

    /// The first features of each row.
    pub(super) fn narrowed(self, width: usize) -> Self {
        assert!(width <= self.width && self.has_dense_rows());
        Self { width, ..self }
    }

    /// Whether its rows are the first features of those of `other`, which belongs to the same sequence.
    pub(super) fn is_start_of(&self, other: &Self) -> bool {
        let place = |cache: &Self| {
            let page_stride = cache.pages.map(|pages| pages.stride);
            (
                cache.start,
                cache.dtype,
                cache.strip,
                cache.strip_stride,
                cache.key_stride,
                cache.head_stride,
                page_stride,
            )
        };
        self.width <= other.width && place(self) == place(other)
    }

    #[inline]
    fn has_dense_rows(&self) -> bool {
        self.strip_stride == (self.strip * self.dtype.size()) as isize
    }

    /// How many features lie side by side.
    pub(super) fn strip(&self) -> usize {
        if self.has_dense_rows() { self.width } else { self.strip }
    }

    /// Calls `visit` with each strip of one head's rows for some keys: the key, counted from the first of them, the
    /// strip's first feature, and its bytes.
    #[inline(always)]
    pub(super) fn for_each_strip(
        &self,
        head: usize,
        keys: Range<usize>,
        mut visit: impl FnMut(usize, usize, Span<'a, u8>),
    ) {
        assert!(head < self.heads);
        let start = self.start.wrapping_offset(self.head_stride.wrapping_mul(head as isize));
        let strip = self.strip();
        let bytes = strip * self.dtype.size();
        // Neighbouring keys often share cache lines, so several go together, strip by strip.
        let together = if strip == 1 { LANES } else { DECODE_KEYS };
        let mut offsets = [0; DECODE_KEYS];
        for first in keys.clone().step_by(together) {
            let offsets = self.offsets(first..keys.end.min(first + together), &mut offsets);
            for index in 0..self.width.checked_div(strip).unwrap_or(0) {
                let column = start.wrapping_offset(self.strip_stride.wrapping_mul(index as isize));
                for (key, &offset) in (first - keys.start..).zip(offsets) {
                    // SAFETY: the head, the key and the strip exist, and a strip is dense.
                    visit(key, index * strip, unsafe {
                        Span::from_raw(column.wrapping_offset(offset), bytes)
                    });
                }
            }
        }
    }

    /// What the offsets of a head count from. Panics if there is no such head, or if its rows are not dense.
    #[inline]
    pub(super) fn start(&self, head: usize) -> *const u8 {
        assert!(head < self.heads && self.has_dense_rows());
        self.start.wrapping_offset(self.head_stride.wrapping_mul(head as isize))
    }

    /// Where the first of some keys has its row, and how many of them lie evenly spaced from there. Panics if it has none.
    #[inline]
    fn locate(&self, keys: Range<usize>) -> (isize, usize) {
        assert!(self.first_key <= keys.start && keys.start < keys.end && keys.end <= self.keys);
        let keys = self.selected.as_ref().map_or(keys.clone(), |selected| selected.first_run(keys));
        let key = keys.start;
        let Some(Pages { table, picks, size, count, stride }) = self.pages else {
            return (self.key_stride.wrapping_mul(key as isize), keys.len());
        };
        let (position, most) = match picks {
            Some(picks) => (picks.get(key).max(0) as usize, 1),
            None => (key, keys.len()),
        };
        let (index, slot) = (position / size, position % size);
        let page = table.get(index) as usize;
        assert!(page < count);
        // Pages that follow each other in memory are one run, which small ones need for their speed.
        let adjoin = stride == self.key_stride.wrapping_mul(size as isize);
        let mut pages = 1;
        while adjoin
            && pages * size - slot < most
            && page + pages < count
            && table.get(index + pages) as usize == page + pages
        {
            pages += 1;
        }
        let offset =
            stride.wrapping_mul(page as isize).wrapping_add(self.key_stride.wrapping_mul(slot as isize));
        (offset, most.min(pages * size - slot))
    }

    /// Writes where each of some keys is, and returns that part of `offsets`.
    #[inline]
    pub(super) fn offsets<'o>(&self, keys: Range<usize>, offsets: &'o mut [isize]) -> &'o [isize] {
        assert!(keys.end <= self.keys);
        let (offsets, mut done) = (&mut offsets[..keys.len()], 0);
        while done < keys.len() {
            let (mut offset, run) = self.locate(keys.start + done..keys.end);
            for to in offsets[done..].iter_mut().take(run) {
                (*to, offset) = (offset, offset.wrapping_add(self.key_stride));
            }
            done += run;
        }
        offsets
    }

    /// The whole steps of `depth` rows over some keys, as runs. A step across two pages is a run of its own.
    #[inline]
    pub(super) fn runs<'r>(&self, mut keys: Range<usize>, depth: usize, runs: &'r mut [Run]) -> &'r [Run] {
        let mut count = 0;
        while keys.len() >= depth {
            let (offset, even) = self.locate(keys.clone());
            let (stride, steps) = match even / depth {
                0 => (self.locate(keys.start + 1..keys.start + 2).0.wrapping_sub(offset), 1),
                steps => (self.key_stride, steps),
            };
            runs[count] = Run { offset, step: stride.wrapping_mul(depth as isize), steps };
            (count, keys.start) = (count + 1, keys.start + steps * depth);
        }
        &runs[..count]
    }

    /// The rows of one head for some keys.
    #[inline]
    pub(super) fn bytes(&self, head: usize, keys: Range<usize>) -> KeyRows<'_, 'a> {
        assert!(keys.end <= self.keys);
        KeyRows {
            cache: self,
            start: self.start(head),
            bytes: self.width * self.dtype.size(),
            stride: self.key_stride,
            keys,
            offset: 0,
            run: 0,
        }
    }

    /// The bytes from a row of this head to the same one of the next, or zero if there is none.
    pub(super) fn next_head_offset(&self, head: usize) -> isize {
        if head + 1 < self.heads { self.head_stride } else { 0 }
    }

    /// Asks for the rows of some keys, which need not exist, for heads that lie side by side.
    pub(super) fn prefetch(&self, heads: &Range<usize>, mut keys: Range<usize>) {
        let bytes = heads.len() * self.width * self.dtype.size();
        keys.end = keys.end.min(self.keys);
        while !keys.is_empty() {
            let (offset, run) = self.locate(keys.clone());
            // Rows as short as those of scales share their lines.
            let run = if (0..=CACHE_LINE as isize).contains(&self.key_stride) { run } else { 1 };
            let first = self.start(heads.start).wrapping_offset(offset);
            let skew = first.addr() % CACHE_LINE;
            for at in (0..skew + (run - 1) * self.key_stride.unsigned_abs() + bytes).step_by(CACHE_LINE) {
                prefetch_far(first.wrapping_sub(skew).wrapping_add(at));
            }
            keys.start += run;
        }
    }

    pub(super) fn is_picked(&self) -> bool {
        self.pages.is_some_and(|pages| pages.picks.is_some())
    }

    /// A walk from each of these keys on, which need not exist, for heads that lie side by side. Each stream
    /// engages the hardware's prefetcher anew, and one alone leaves a quarter of the bandwidth unused.
    pub(super) fn walk(&self, heads: &Range<usize>, firsts: [usize; Walk::STREAMS]) -> Walk {
        let offset = |key: usize| {
            if self.pages.is_none() && self.selected.is_none() {
                return self.key_stride.wrapping_mul(key as isize);
            }
            let key = key.min(self.keys - 1);
            self.locate(key..key + 1).0
        };
        let (start, bytes) = (self.start(heads.start), heads.len() * self.width * self.dtype.size());
        Walk::along_rows(firsts.map(|key| start.wrapping_offset(offset(key))), bytes, self.key_stride)
    }

    /// A walk over one of so many `shares` of a head's strips, if a whole block from `first` on lies in one page that
    /// has each strip's keys side by side.
    #[inline]
    pub(super) fn walk_strips(&self, head: usize, first: usize, share: usize, shares: usize) -> Option<Walk> {
        let bytes = self.strip * self.dtype.size();
        if self.strip <= 1 || self.key_stride != bytes as isize || first + DECODE_KEYS > self.keys {
            return None;
        }
        let (offset, run) = self.locate(first..first + DECODE_KEYS);
        let start =
            self.start.wrapping_offset(self.head_stride.wrapping_mul(head as isize).wrapping_add(offset));
        let starts = std::array::from_fn(|stream| {
            let strip =
                (share * Walk::STREAMS + stream) * (self.width / self.strip) / (shares * Walk::STREAMS);
            start.wrapping_offset(self.strip_stride.wrapping_mul(strip as isize))
        });
        (run == DECODE_KEYS).then(|| Walk::along_rows(starts, run * bytes, self.strip_stride))
    }
}

/// See [`Cache::bytes`].
pub(super) struct KeyRows<'c, 'a> {
    cache: &'c Cache<'a>,
    start: *const u8,
    bytes: usize,
    stride: isize,
    keys: Range<usize>,
    /// Where the next key is, if any is left of its `run` of evenly spaced ones.
    offset: isize,
    run: usize,
}

impl<'a> Iterator for KeyRows<'_, 'a> {
    type Item = Span<'a, u8>;

    #[inline(always)]
    fn next(&mut self) -> Option<Span<'a, u8>> {
        if self.run == 0 {
            if self.keys.is_empty() {
                return None;
            }
            (self.offset, self.run) = self.cache.locate(self.keys.clone());
            self.keys.start += self.run;
        }
        let row = self.start.wrapping_offset(self.offset);
        self.offset = self.offset.wrapping_add(self.stride);
        self.run -= 1;
        // SAFETY: `Cache::start` and `Cache::locate` have checked that the row exists, and it is dense.
        Some(unsafe { Span::from_raw(row, self.bytes) })
    }
}
