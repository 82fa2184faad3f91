//! Copying queries, keys and values into scratch memory, in the type that a kernel reads. Every row is padded with
//! zeros to a whole line.

use std::ops::Range;

use opwright_core::{DType, View, bf16, with_float};
use opwright_gemm::tile::RowBuffer;
use opwright_simd::{LANES, Simd, Span, SpanMut, dispatch};

use super::cache::Side;
use super::problem::{KvHead, Problem};

impl Problem<'_> {
    /// Copies these rows of `q`, or of a tensor like it.
    pub(super) fn stage_rows(
        &self,
        from: &View,
        rows: impl Iterator<Item = usize>,
        dtype: DType,
        to: &mut RowBuffer,
    ) {
        let rows = rows.zip(to.rows_mut().map(SpanMut::from));
        dispatch!(self.token, |simd| for (row, to) in rows {
            match dtype {
                DType::Bf16 if from.dtype() == DType::F32 => {
                    let from = from.row::<f32>(row);
                    // A line of bf16 is two vectors long.
                    for at in (0..from.len().next_multiple_of(2 * LANES)).step_by(LANES) {
                        to.cast::<bf16>().store(simd, at, from.load(simd, at));
                    }
                }
                DType::Bf16 => to.cast().copy_lines(simd, from.row::<bf16>(row).cast()),
                _ => with_float!(from.dtype(), T => to.convert_from(simd, from.row::<T>(row))),
            }
        });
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
        let rows = cache.bytes(kv.head, block.clone()).zip(to.rows_mut().map(SpanMut::from));
        dispatch!(self.token, |simd| match kv.sequence.scales(side) {
            Some(scales) => {
                for ((from, to), scale) in rows.zip(scales.bytes(kv.head, block)) {
                    let scale = simd.splat(scale.cast().get(0));
                    for at in (0..from.len()).step_by(LANES) {
                        to.store(simd, at, from.cast::<i8>().load(simd, at) * scale);
                    }
                }
            }
            None => with_float!(cache.dtype, T => for (from, to) in rows {
                match dtype {
                    DType::Bf16 => to.cast().copy_lines(simd, from),
                    _ => to.convert_from(simd, from.cast::<T>()),
                }
            }),
        })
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
        let mut rows = kv.sequence.cache(Side::Values).bytes(kv.head, block).map(|row| row.cast());
        dispatch!(self.token, |simd| for to in to.rows_mut().map(SpanMut::from) {
            let Some(even) = rows.next() else { break };
            let odd = rows.next().unwrap_or(even.slice(0..0));
            for at in (0..even.len()).step_by(LANES) {
                to.store(simd, at, Span::<bf16>::load_paired_with(even, simd, odd, at));
            }
        })
    }
}
