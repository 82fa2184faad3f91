//! The operands of a call as the kernels see them.

use std::ops::Range;

use opwright_core::{DType, Result, Token, View, bf16, ensure, with_float};
use opwright_gemm::micro::input_dtype;
use opwright_simd::{Float, Simd, Span, SpanMut, Vector};

use super::cache::Cache;
use super::scoring::Scoring;
use crate::host::spec::{Batch, Spec};
use crate::tiling::geometry::{Extents, Geometry};

pub(super) struct Problem<'a> {
    pub(super) extents: &'a Extents,
    pub(super) spec: &'a Spec<View<'a>>,
    pub(super) token: Token,
    /// The type in which queries and probabilities reach the microkernels.
    pub(super) compute: DType,
    pub(super) scoring: Scoring,
    /// Whether some key may be hidden from one column and not from its neighbour.
    pub(super) hides_keys: bool,
    /// The rows of `q` and of `k` that lie past the last sequence.
    pub(super) spare_rows: [Range<usize>; 2],
    /// With a row for each row of `q`.
    mask: Option<View<'a>>,
}

/// Where the rows of a sequence are among those of a tensor.
#[derive(Clone, Copy)]
struct RowMap {
    first: usize,
    per_head: usize,
    per_position: usize,
}

pub(super) struct Sequence<'a> {
    pub(super) geometry: Geometry,
    /// Its keys and its values.
    pub(super) caches: [Cache<'a>; 2],
    /// Their factors, if they are codes.
    pub(super) scales: Option<[Cache<'a>; 2]>,
    query_rows: RowMap,
    key_rows: RowMap,
}

/// One key head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct Unit<'a> {
    pub(super) sequence: &'a Sequence<'a>,
    pub(super) head: usize,
}

impl<'a> Problem<'a> {
    /// Checks every length and every page that will be used.
    pub(super) fn new(spec: &'a Spec<View<'a>>, extents: &'a Extents, token: Token) -> Result<Self> {
        let Spec { q, k, options, .. } = spec;
        let spare = |tensor: &View, name: &str, ends: &View| -> Result<Range<usize>> {
            Ok(ends.indices(0).check_ends(name, tensor.shape()[0])? * tensor.shape()[1]..tensor.rows())
        };
        let spare_rows = match &spec.batch {
            Batch::Dense { .. } => [0..0, 0..0],
            Batch::Packed { q_ends, kv_ends } => [spare(q, "q_ends", q_ends)?, spare(k, "kv_ends", kv_ends)?],
            Batch::Paged { table, lengths, q_ends, .. } => {
                check_pages(table, lengths, k)?;
                [q_ends.as_ref().map_or(Ok(0..0), |ends| spare(q, "q_ends", ends))?, 0..0]
            }
        };
        let (mask, scale) = (spec.mask(), options.scale.unwrap_or(1.0 / (extents.size.max(1) as f64).sqrt()));
        let adds = mask.is_some_and(|mask| mask.dtype() != DType::Bool);
        Ok(Self {
            extents,
            spec,
            token,
            compute: input_dtype(token.isa(), extents.stored),
            scoring: Scoring::new(scale as f32, options.softcap.map(|cap| cap as f32), adds),
            hides_keys: options.causal || mask.is_some(),
            spare_rows,
            mask: mask.map(|mask| mask.broadcast_to(q.with_width(mask.width())?.shape())).transpose()?,
        })
    }

    /// A sequence's queries and keys, as ranges of the tokens of all sequences. Pages start at zero.
    fn tokens(&self, index: usize) -> [Range<usize>; 2] {
        let Geometry { queries, keys, .. } = self.extents.longest;
        match &self.spec.batch {
            Batch::Dense { .. } => [queries, keys].map(|len| index * len..(index + 1) * len),
            Batch::Packed { q_ends, kv_ends } => [q_ends, kv_ends].map(|ends| ends.indices(0).run(index)),
            Batch::Paged { lengths, q_ends, .. } => [
                q_ends.as_ref().map_or(index..index + 1, |ends| ends.indices(0).run(index)),
                0..lengths.indices(0).get(index) as usize,
            ],
        }
    }

    pub(super) fn geometry(&self, index: usize) -> Geometry {
        let [queries, keys] = self.tokens(index);
        self.extents.longest.with_lengths(queries.len(), keys.len())
    }

    pub(super) fn sequence(&self, index: usize) -> Sequence<'a> {
        let ([queries, keys], Spec { k, v, batch, .. }) = (self.tokens(index), self.spec);
        let map = |tokens: &Range<usize>, heads: usize| {
            let (per_head, per_position) = if self.extents.uniform { (tokens.len(), 1) } else { (1, heads) };
            RowMap { first: tokens.start * heads, per_head, per_position }
        };
        let cache = |tensor: &View<'a>| match batch {
            Batch::Dense { .. } => Cache::dense(tensor, index),
            Batch::Packed { .. } => Cache::packed(tensor, keys.clone()),
            Batch::Paged { table, .. } => Cache::paged(tensor, table.indices(index), keys.end),
        };
        Sequence {
            geometry: self.extents.longest.with_lengths(queries.len(), keys.len()),
            caches: [k, v].map(cache),
            scales: if let Batch::Paged { scales: Some(scales), .. } = batch {
                Some(scales.each_ref().map(cache))
            } else {
                None
            },
            query_rows: map(&queries, self.extents.heads()),
            key_rows: map(&keys, self.extents.kv_heads),
        }
    }

    /// Writes a row of `q`, or of a tensor like it, in the type [`Problem::compute`], with zeros up to a whole line.
    #[inline(always)]
    pub(super) fn load_row<S: Simd>(&self, simd: S, from: &View, row: usize, to: &mut [u8]) {
        let to = SpanMut::from(to);
        if S::BF16_DOT && self.compute == DType::Bf16 {
            to.copy_lines(simd, from.row::<bf16>(row).cast());
        } else {
            with_float!(from.dtype(), T => to.cast::<f32>().convert_from(simd, from.row::<T>(row)));
        }
    }

    pub(super) fn mask(&self, unit: Unit, column: usize) -> Option<MaskRow<'a>> {
        let (mask, row) = (self.mask.as_ref()?, unit.row(column));
        let bytes = with_float!(mask.dtype(), T => mask.row::<T>(row).cast(), _ => mask.row(row));
        Some(MaskRow { dtype: mask.dtype(), bytes, repeats: mask.width() == 1 })
    }

    pub(super) fn is_masked(&self) -> bool {
        self.mask.is_some()
    }

    /// The score of a query head's sink, or -inf.
    pub(super) fn sink(&self, head: usize) -> f32 {
        let sinks = self.spec.options.sinks.as_ref();
        sinks.map_or(
            f32::NEG_INFINITY,
            |sinks| with_float!(sinks.dtype(), T => sinks.get::<T>(0, head).widen()),
        )
    }
}

fn check_pages(table: &View, lengths: &View, cache: &View) -> Result<()> {
    let (pages, page) = (cache.shape()[0], cache.shape()[1]);
    let most = table.width() * page;
    for (sequence, length) in lengths.indices(0).iter().enumerate() {
        let expected = || format!("0 to {most}, the keys that a row of block_table covers");
        ensure!(
            (0..=most as i64).contains(&length),
            Index,
            "lengths",
            expected(),
            format!("{length} at [{sequence}]")
        );
        for (index, entry) in
            table.indices(sequence).iter().take((length as usize).div_ceil(page.max(1))).enumerate()
        {
            let got = || format!("{entry} at [{sequence}, {index}]");
            ensure!(
                (0..pages as i64).contains(&entry),
                Index,
                "block_table",
                format!("a page below {pages}"),
                got()
            );
        }
    }
    Ok(())
}

impl Unit<'_> {
    /// The query head of a column.
    #[inline]
    pub(super) fn query_head(&self, column: usize) -> usize {
        self.head * self.sequence.geometry.group + column % self.sequence.geometry.group
    }

    /// The row of `q` and of the output that a column stands for.
    #[inline]
    pub(super) fn row(&self, column: usize) -> usize {
        let RowMap { first, per_head, per_position } = self.sequence.query_rows;
        first + self.query_head(column) * per_head + column / self.sequence.geometry.group * per_position
    }

    /// How many columns all the units before this one have.
    pub(super) fn columns_before(&self) -> usize {
        self.sequence.query_rows.first + self.head * self.sequence.geometry.columns()
    }

    /// The row of `k` and `v` that holds a key, unless they are paged.
    pub(super) fn key_row(&self, key: usize) -> usize {
        let RowMap { first, per_head, per_position } = self.sequence.key_rows;
        first + self.head * per_head + key * per_position
    }
}

/// One column's mask.
#[derive(Clone, Copy)]
pub(super) struct MaskRow<'a> {
    dtype: DType,
    bytes: Span<'a, u8>,
    /// Whether one element stands for every key.
    repeats: bool,
}

impl MaskRow<'_> {
    /// What is added to the scores of the keys from `key` on: -inf where one is hidden.
    #[inline(always)]
    pub(super) fn load<S: Simd>(self, simd: S, key: usize) -> S::Vector {
        if self.repeats {
            return simd.splat(self.get(0));
        }
        with_float!(self.dtype, T => self.bytes.cast::<T>().load(simd, key), _ => {
            let hidden = self.bytes.cast::<i8>().load(simd, key).equal(simd.zero());
            Vector::select(hidden, simd.splat(f32::NEG_INFINITY), simd.zero())
        })
    }

    /// One lane of [`MaskRow::load`].
    #[inline]
    pub(super) fn get(self, key: usize) -> f32 {
        let key = if self.repeats { 0 } else { key };
        with_float!(self.dtype, T => self.bytes.cast::<T>().get(key).widen(), _ => {
            if self.bytes.get(key) == 0 { f32::NEG_INFINITY } else { 0.0 }
        })
    }
}
