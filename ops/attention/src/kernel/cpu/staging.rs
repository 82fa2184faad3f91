//! Copying queries, keys and values into scratch memory, in the type that a kernel reads. Every row is padded with
//! zeros to a whole line. Codes are copied as numbers, without their scales.
//!
//! One head's rows are a few lines here and there, which the hardware does not fetch ahead. So each row that is copied
//! asks for the same one of the next head.

use std::ops::Range;

use opwright_core::{DType, bf16, with_float};
use opwright_gemm::tile::RowBuffer;
use opwright_simd::{CACHE_LINE, LANES, Number, Simd, Span, SpanMut, Vector, dispatch, prefetch_far};

use super::cache::Side;
use super::problem::{KvHead, Problem};

/// Runs a statement with `$T` as the type of a tensor or of a cache of codes.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_float!($dtype, $T => $body, _ => {
            type $T = i8;
            $body
        })
    };
}

impl Problem<'_> {
    /// Copies `rows` whose elements are `stored`, to those of `to` from `first` on. It prefetches what lies `ahead`
    /// bytes after each.
    pub(super) fn stage_rows<'r>(
        &self,
        rows: impl Iterator<Item = Span<'r, u8>>,
        ahead: isize,
        dtypes: [DType; 2],
        to: &mut RowBuffer,
        first: usize,
    ) {
        self.stage_part(rows, ahead, dtypes, to, first, 0);
    }

    /// [`Problem::stage_rows`], from this line of each row on.
    fn stage_part<'r>(
        &self,
        mut rows: impl Iterator<Item = Span<'r, u8>>,
        ahead: isize,
        [stored, staged]: [DType; 2],
        to: &mut RowBuffer,
        first: usize,
        line: usize,
    ) {
        dispatch!(self.token, |simd| with_number!(stored, T => {
            for row in first.. {
                let Some(from) = rows.next() else { break };
                prefetch_row(from, ahead);
                let to = SpanMut::from(to.row_mut(row)[line..].as_flattened_mut());
                match staged {
                    DType::Bf16 if T::BF16 => to.cast().copy_lines(simd, from),
                    DType::Bf16 => round_lines(simd, from.cast::<T>(), to.cast()),
                    _ => to.convert_from(simd, from.cast::<T>()),
                }
            }
        }));
    }

    /// Copies the queries of some query rows, to the rows of `to` from `first` on.
    pub(super) fn stage_queries(
        &self,
        kv: KvHead,
        query_rows: &Range<usize>,
        dtype: DType,
        to: &mut RowBuffer,
        first: usize,
    ) {
        let rows = kv.rows(&self.spec.q, query_rows);
        let ahead = rows.next_kv_head_offset();
        self.stage_rows(rows, ahead, [self.spec.q.dtype(), dtype], to, first);
    }

    /// Copies a block's keys or values, a row for each.
    pub(super) fn stage_block(
        &self,
        kv: KvHead,
        side: Side,
        block: Range<usize>,
        dtype: DType,
        to: &mut RowBuffer,
    ) {
        let cache = kv.sequence.cache(side);
        self.stage_rows(
            cache.bytes(kv.head, block.clone()),
            cache.next_head_offset(kv.head),
            [cache.dtype, dtype],
            to,
            0,
        );
        if let (Side::Keys, Some(rope)) = (side, &kv.sequence.rope) {
            let line = cache.width * dtype.size() / CACHE_LINE;
            let ahead = rope.next_head_offset(kv.head);
            self.stage_part(rope.bytes(kv.head, block), ahead, [rope.dtype, dtype], to, 0, line);
        }
    }

    /// Copies a block's values, a row for each step along the keys. In bf16 a row interleaves two keys.
    pub(super) fn stage_value_steps(
        &self,
        kv: KvHead,
        block: Range<usize>,
        dtype: DType,
        to: &mut RowBuffer,
    ) {
        if dtype != DType::Bf16 {
            return self.stage_block(kv, Side::Values, block, dtype, to);
        }
        let values = kv.sequence.cache(Side::Values);
        let mut rows = values.bytes(kv.head, block.clone());
        let ahead = values.next_head_offset(kv.head);
        dispatch!(self.token, |simd| for step in 0..block.len().div_ceil(2) {
            let Some(even) = rows.next() else { break };
            let odd = rows.next().unwrap_or(even.slice(0..0));
            prefetch_row(even, ahead);
            prefetch_row(odd, ahead);
            let to = SpanMut::from(to.row_mut(step).as_flattened_mut());
            for at in (0..values.width).step_by(LANES) {
                let pairs = match values.dtype {
                    DType::I8 => {
                        Vector::zip_bf16(even.cast::<i8>().load(simd, at), odd.cast::<i8>().load(simd, at))
                    }
                    _ => even.cast::<bf16>().load_paired_with(simd, odd.cast(), at),
                };
                to.store(simd, at, pairs);
            }
        })
    }
}

#[inline(always)]
fn prefetch_row(row: Span<u8>, ahead: isize) {
    if ahead != 0 {
        for at in (0..row.len()).step_by(CACHE_LINE) {
            prefetch_far(row.as_ptr().wrapping_offset(ahead).wrapping_add(at));
        }
    }
}

/// Rounds a row to bf16, a line of which is two vectors long. Panics if `to` lacks those lines.
#[inline(always)]
fn round_lines<S: Simd, T: Number>(simd: S, from: Span<T>, to: SpanMut<bf16>) {
    const LINE: usize = 2 * LANES;
    let whole = from.len() / LINE;
    let to = to.slice(0..from.len().next_multiple_of(LINE));
    let (from_lines, to_lines) = (from.as_ptr(), to.as_mut_ptr());
    for at in (0..whole * LINE).step_by(LANES) {
        // SAFETY: both rows have these whole lines.
        unsafe { simd.store(to_lines.add(at), T::load(simd, from_lines.add(at))) };
    }
    for at in (whole * LINE..to.len()).step_by(LANES) {
        to.store(simd, at, from.load(simd, at));
    }
}
