//! The extents of a call, and which keys each position can see.

use std::ops::Range;

use opwright_core::{DType, Layout, Work};
use opwright_simd::LANES;

use crate::host::spec::{Batch, Paged, Spec};
use crate::variants::Ragged;

/// To start and to finish a query row takes about as long as this many operations. It is most of a short sequence's time.
const ROW_FLOPS: f64 = 4000.0;

/// What the layouts of a call tell.
#[derive(Clone, Copy)]
pub(crate) struct Extents {
    /// In sparse attention each token counts as one, with the keys that it has picked.
    pub(crate) sequences: usize,
    pub(crate) kv_heads: usize,
    /// Query heads for each key head.
    pub(crate) group: usize,
    pub(crate) size: usize,
    pub(crate) value_size: usize,
    /// The type of the keys and values, once they have been gathered.
    pub(crate) stored: DType,
    /// The type in which the prefill kernel may multiply them. bf16 holds codes exactly.
    pub(crate) multiplied: DType,
    /// Whether the kernels cannot read the keys or the values where they lie, so that each block is gathered first.
    pub(crate) gathers: bool,
    /// Queries in all sequences together.
    pub(crate) queries: usize,
    /// The longest that a sequence can be, and how long one is if they are all alike.
    pub(crate) longest: Geometry,
    pub(crate) typical: Geometry,
    /// Which keys a position of the caller's sequences can see. Its lengths mean nothing.
    pub(crate) visibility: Geometry,
    /// Whether they are known to be all alike.
    pub(crate) uniform: bool,
}

/// One sequence.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub(crate) group: usize,
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    causal: bool,
    offset: Option<i64>,
    window: Option<usize>,
    /// Added to the offset.
    shift: i64,
    /// Keys that every query sees.
    prefix: usize,
}

impl Extents {
    pub(crate) fn new(Spec { q, k, v, batch, options, .. }: &Spec<Layout>) -> Self {
        let rope = if let Batch::Ragged(ragged) = batch { ragged.rope.as_ref() } else { None };
        let stored = rope.unwrap_or(k).dtype();
        let multiplied = if q.dtype() == DType::Bf16 && stored == DType::I8 { DType::Bf16 } else { stored };
        let has_strips = |cache: &Layout| cache.rank() == 5;
        let is_plain =
            |cache: &Layout| cache.has_dense_rows() && !has_strips(cache) && cache.dtype() == stored;
        // Staged rows are whole lines, so the keys' second part must start on one.
        let is_rope_plain = rope.is_none_or(|rope| is_plain(rope) && k.width().is_multiple_of(2 * LANES));
        let size = q.width();
        let (q, keys) = (q.shape(), k.shape());
        let mean = |total: usize, sequences: usize| total.div_ceil(sequences.max(1));
        let (sequences, kv_heads, queries, longest, typical) = match batch {
            Batch::Dense { .. } => (q[0], keys[1], q[0] * q[2], [q[2], keys[2]], [q[2], keys[2]]),
            Batch::Packed { q_ends, .. } => (
                q_ends.len(),
                keys[1],
                q[0],
                [q[0], keys[0]],
                [q[0], keys[0]].map(|total| mean(total, q_ends.len())),
            ),
            Batch::Paged(Paged { indices: Some(indices), .. }) => {
                (q[0], keys[2], q[0], [1, indices.width()], [1, indices.width()])
            }
            Batch::Paged(Paged { table, lengths, q_ends, .. }) => {
                // `q` may be one block of the tokens.
                let sequences = if q_ends.is_some() { lengths.len() } else { q[0] };
                let most = table.width() * keys[1];
                (sequences, keys[2], q[0], [q_ends.map_or(1, |_| q[0]), most], [mean(q[0], sequences), most])
            }
            Batch::Ragged(Ragged { places, table, longest, total, .. }) => {
                let (sequences, kv_heads) = (places.rows(), keys[1 + usize::from(table.is_some())]);
                (sequences, kv_heads, total[0], *longest, total.map(|total| mean(total, sequences)))
            }
        };
        let group = q[1] / kv_heads.max(1);
        let visibility = Geometry {
            group,
            queries: 0,
            keys: 0,
            causal: options.causal,
            offset: options.causal_offset,
            window: options.window,
            shift: if let Batch::Ragged(ragged) = batch { ragged.shift } else { 0 },
            prefix: 0,
        };
        // Picked keys come in any order, so a mask hides those that causality does.
        let is_sparse = matches!(batch, Batch::Paged(Paged { indices: Some(_), .. }));
        let causal = options.causal && !is_sparse;
        let [longest, typical] =
            [longest, typical].map(|[queries, keys]| Geometry { queries, keys, causal, ..visibility });
        Self {
            sequences,
            kv_heads,
            group,
            size,
            value_size: if has_strips(v) { v.shape()[3] * v.width() } else { v.width() },
            stored,
            multiplied,
            gathers: !(is_plain(k) && is_plain(v) && is_rope_plain),
            queries,
            longest,
            typical,
            visibility,
            uniform: matches!(batch, Batch::Dense { .. }),
        }
    }

    pub(crate) fn heads(&self) -> usize {
        self.kv_heads * self.group
    }

    /// The bytes that one head's key and value take once they have been gathered.
    pub(crate) fn gathered_bytes(&self) -> usize {
        if self.gathers { (self.size + self.value_size).saturating_mul(self.stored.size()) } else { 0 }
    }

    pub(crate) fn all_kv_heads(&self) -> usize {
        self.sequences.saturating_mul(self.kv_heads)
    }

    /// That of the forward pass, if the sequences are alike.
    pub(crate) fn work(&self) -> Work {
        let (query_rows, features) = (self.typical.query_rows(), self.size + self.value_size);
        let keys = self.typical.visible_to_any(&(0..query_rows)).len() + 1;
        let elements = self.all_kv_heads() as f64 * keys as f64 * features as f64;
        let per_row = 2.0 * elements + ROW_FLOPS * self.all_kv_heads() as f64;
        Work { bytes: elements * self.stored.size() as f64, flops: per_row * query_rows as f64 }
    }
}

impl Geometry {
    /// Another sequence of the same call.
    pub(crate) fn with_lengths(self, queries: usize, keys: usize) -> Self {
        Self { queries, keys, ..self }
    }

    /// The same sequence, if every query sees this many keys whatever its position.
    pub(crate) fn with_prefix(self, prefix: usize) -> Self {
        Self { prefix: prefix.min(self.keys), ..self }
    }

    /// The same sequence, if this many more queries come after its own.
    pub(crate) fn followed_by(self, queries: usize) -> Self {
        assert!(queries == 0 || self.offset.is_none());
        Self { shift: self.shift - queries as i64, ..self }
    }

    /// The key that a query lines up with, which need not exist. The type is wide enough not to overflow.
    #[inline]
    pub(crate) fn position(&self, query: usize) -> i128 {
        let offset = self.offset.map_or(self.keys as i128 - self.queries as i128, i128::from);
        offset + i128::from(self.shift) + query as i128
    }

    pub(crate) fn query_rows(&self) -> usize {
        self.queries * self.group
    }

    /// The keys that a query row can see. Both ends only grow with the query row.
    #[inline]
    pub(crate) fn visible(&self, query_row: usize) -> Range<usize> {
        if self.causal { self.visible_from(query_row / self.group) } else { 0..self.keys }
    }

    /// The keys that a query can see.
    #[inline]
    pub(crate) fn visible_from(&self, query: usize) -> Range<usize> {
        if !self.causal {
            return 0..self.keys;
        }
        let end = self.position(query) + 1;
        let clamp = |key: i128| key.clamp(0, self.keys as i128) as usize;
        self.window.map_or(0, |window| clamp(end - window as i128))..clamp(end).max(self.prefix)
    }

    /// The keys that any of some query rows can see.
    pub(crate) fn visible_to_any(&self, query_rows: &Range<usize>) -> Range<usize> {
        if query_rows.is_empty() {
            0..0
        } else {
            self.visible(query_rows.start).start..self.visible(query_rows.end - 1).end
        }
    }
}
