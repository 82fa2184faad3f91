//! The extents of a call, and which keys each position can see.

use std::ops::Range;

use opwright_core::{DType, Layout, Work};

use crate::host::spec::{Batch, Spec};
use crate::variants::Ragged;

/// What the layouts of a call tell.
#[derive(Clone, Copy)]
pub(crate) struct Extents {
    pub(crate) sequences: usize,
    pub(crate) kv_heads: usize,
    /// Query heads for each key head.
    pub(crate) group: usize,
    pub(crate) size: usize,
    pub(crate) value_size: usize,
    /// The type of the keys and values.
    pub(crate) stored: DType,
    /// Whether the keys or the values have rows that are not dense, so that each block of them is gathered first.
    pub(crate) gathers: bool,
    /// Queries in all sequences together.
    pub(crate) queries: usize,
    /// The longest that a sequence can be, and how long one is if they are all alike.
    pub(crate) longest: Geometry,
    pub(crate) typical: Geometry,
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
    pub(crate) fn new(Spec { q, k, v, batch, options }: &Spec<Layout>) -> Self {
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
            Batch::Paged { table, lengths, q_ends, .. } => {
                let (most, sequences) = (table.width() * keys[1], lengths.len());
                (sequences, keys[2], q[0], [q_ends.map_or(1, |_| q[0]), most], [mean(q[0], sequences), most])
            }
            Batch::Ragged(Ragged { places, table, longest, total, .. }) => {
                let (sequences, kv_heads) = (places.rows(), keys[1 + usize::from(table.is_some())]);
                (sequences, kv_heads, total[0], *longest, total.map(|total| mean(total, sequences)))
            }
        };
        let group = q[1] / kv_heads.max(1);
        let (causal, offset, window) = (options.causal, options.causal_offset, options.window);
        let [longest, typical] = [longest, typical].map(|[queries, keys]| Geometry {
            group,
            queries,
            keys,
            causal,
            offset,
            window,
            shift: if let Batch::Ragged(ragged) = batch { ragged.shift } else { 0 },
            prefix: 0,
        });
        Self {
            sequences,
            kv_heads,
            group,
            size: k.width(),
            value_size: v.width(),
            stored: k.dtype(),
            gathers: !k.has_dense_rows() || !v.has_dense_rows(),
            queries,
            longest,
            typical,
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
        Work { bytes: elements * self.stored.size() as f64, flops: 2.0 * elements * query_rows as f64 }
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

    pub(crate) fn query_rows(&self) -> usize {
        self.queries * self.group
    }

    /// The keys that a query row can see. Both ends only grow with the query row.
    #[inline]
    pub(crate) fn visible(&self, query_row: usize) -> Range<usize> {
        if !self.causal {
            return 0..self.keys;
        }
        // Wide enough not to overflow.
        let offset = self.offset.map_or(self.keys as i128 - self.queries as i128, i128::from);
        let end = offset + i128::from(self.shift) + 1 + (query_row / self.group) as i128;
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
