//! The operands of a call as the kernels see them.

use std::ops::Range;

use opwright_core::{DType, Result, Token, View, ensure, with_float};
use opwright_simd::{Float, SpanMut};

use super::cache::{Cache, Side};
use super::mask::{MaskRow, for_each_zero};
use super::scoring::Scoring;
use crate::host::spec::{Batch, Spec};
use crate::tiling::geometry::{Extents, Geometry};
use crate::variants::{Place, Ragged};

pub(super) struct Problem<'a> {
    pub(super) extents: &'a Extents,
    pub(super) spec: &'a Spec<View<'a>>,
    pub(super) token: Token,
    pub(super) scoring: Scoring,
    /// Whether some key may be hidden from one query row and not from its neighbour.
    pub(super) hides_keys: bool,
    /// The rows of `q` and of `k` that lie past the last sequence.
    pub(super) spare_rows: [Range<usize>; 2],
    /// The share of the probabilities that dropout keeps, by which those are divided.
    pub(super) kept: f32,
    /// With a row for each row of `q`.
    mask: Option<View<'a>>,
    masked: bool,
}

/// Where the rows of a sequence are among those of a tensor.
#[derive(Clone, Copy)]
struct RowMap {
    first: usize,
    /// How many rows belong to earlier sequences, or could.
    earlier: usize,
    per_head: usize,
    per_position: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Sequence<'a> {
    pub(super) geometry: Geometry,
    /// Its keys and its values.
    caches: [Cache<'a>; 2],
    /// Their factors, if they are codes.
    scales: Option<[Cache<'a>; 2]>,
    query_map: RowMap,
    key_map: RowMap,
    index: usize,
    /// Zeros, unless the batch is ragged.
    place: Place,
}

/// One KV head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct KvHead<'a> {
    pub(super) sequence: &'a Sequence<'a>,
    pub(super) head: usize,
}

impl<'a> Problem<'a> {
    /// Checks every length and every page that will be used.
    pub(super) fn new(spec: &'a Spec<View<'a>>, extents: &'a Extents, token: Token) -> Result<Self> {
        let Spec { q, k, v, options, .. } = spec;
        // The kernels read keys and values through pointers, as the type that was tiled.
        assert!(k.dtype() == extents.stored && v.dtype() == extents.stored);
        let spare = |tensor: &View, name: &str, ends: &View| -> Result<Range<usize>> {
            Ok(ends.indices(0).check_ends(name, tensor.shape()[0])? * tensor.shape()[1]..tensor.rows())
        };
        let spare_rows = match &spec.batch {
            Batch::Dense { .. } => [0..0, 0..0],
            Batch::Packed { q_ends, kv_ends } => [spare(q, "q_ends", q_ends)?, spare(k, "kv_ends", kv_ends)?],
            Batch::Paged { table, lengths, q_ends, .. } => {
                check_pages(table, lengths.indices(0).iter(), k)?;
                [q_ends.as_ref().map_or(Ok(0..0), |ends| spare(q, "q_ends", ends))?, 0..0]
            }
            Batch::Ragged(ragged) => check_places(spec, ragged).map(|()| [0..0, 0..0])?,
        };
        let (mask, scale) = (spec.mask(), options.scale.unwrap_or(1.0 / (extents.size.max(1) as f64).sqrt()));
        let adds = mask.is_some_and(|mask| mask.dtype() != DType::Bool)
            || spec.ragged().is_some_and(|ragged| ragged.added.is_some());
        Ok(Self {
            extents,
            spec,
            token,
            scoring: Scoring::new(scale as f32, options.softcap.map(|cap| cap as f32), adds),
            hides_keys: options.causal || spec.is_masked(),
            spare_rows,
            kept: spec.ragged().and_then(|ragged| ragged.dropout).map_or(1.0, |(_, kept)| kept),
            masked: spec.is_masked(),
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
            Batch::Ragged(ragged) => ragged.place(index).tokens(),
        }
    }

    pub(super) fn geometry(&self, index: usize) -> Geometry {
        let [queries, keys] = self.tokens(index);
        let prefix = self.spec.ragged().map_or(0, |ragged| ragged.place(index).prefix);
        self.extents.longest.with_lengths(queries.len(), keys.len()).with_prefix(prefix)
    }

    pub(super) fn sequence(&self, index: usize) -> Sequence<'a> {
        let ([queries, keys], Spec { q, k, v, batch, .. }) = (self.tokens(index), self.spec);
        let map = |tensor: &View, tokens: &Range<usize>, heads: usize| {
            if let (Batch::Ragged(_), &[entries, _, len, _]) = (batch, tensor.shape()) {
                let entry = index % entries.max(1) * heads * len;
                let earlier = entry + tokens.start * heads;
                return RowMap { first: entry + tokens.start, earlier, per_head: len, per_position: 1 };
            }
            let (per_head, per_position) = if self.extents.uniform { (tokens.len(), 1) } else { (1, heads) };
            RowMap { first: tokens.start * heads, earlier: tokens.start * heads, per_head, per_position }
        };
        let part = |tensor: &View<'a>| Cache::dense(tensor, index % tensor.shape()[0]).part(keys.clone());
        let cache = |tensor: &View<'a>| match batch {
            Batch::Dense { .. } => Cache::dense(tensor, index),
            Batch::Packed { .. } => Cache::packed(tensor, keys.clone()),
            Batch::Paged { table, .. } | Batch::Ragged(Ragged { table: Some(table), .. }) => {
                Cache::paged(tensor, table.indices(index), keys.end)
            }
            Batch::Ragged(_) => part(tensor),
        };
        Sequence {
            geometry: self.geometry(index),
            caches: [k, v].map(cache),
            scales: match batch {
                Batch::Paged { scales: Some(scales), .. } => Some(scales.each_ref().map(cache)),
                Batch::Ragged(Ragged { scales: Some(scales), .. }) => Some(scales.each_ref().map(part)),
                _ => None,
            },
            query_map: map(q, &queries, self.extents.heads()),
            key_map: map(k, &keys, self.extents.kv_heads),
            index,
            place: self.spec.ragged().map_or_else(Place::default, |ragged| ragged.place(index)),
        }
    }

    pub(super) fn mask(&self, kv: KvHead, query_row: usize) -> Option<MaskRow<'a>> {
        let Some(Ragged { added, hidden, .. }) = self.spec.ragged().filter(|_| self.masked) else {
            return self.mask.as_ref().map(|mask| MaskRow::new(mask, kv.row(query_row)));
        };
        let Sequence { index, place, geometry, .. } = kv.sequence;
        let row = |mask: &View| {
            let rows = mask.shape()[2];
            (index * self.extents.heads() + kv.query_head(query_row)) * rows
                + (place.mask_row + query_row / geometry.group) % rows
        };
        let added = added.as_ref().map(|(mask, factor)| (mask, row(mask), *factor));
        Some(MaskRow::combined(added, hidden.as_ref().map(|mask| (mask, row(mask))), place.mask_column))
    }

    pub(super) fn is_masked(&self) -> bool {
        self.masked
    }

    /// Calls `dropped` with each query row and key, counted from the first of these, whose probability is dropped.
    #[inline]
    pub(super) fn for_each_dropped(
        &self,
        kv: KvHead,
        query_rows: &Range<usize>,
        keys: &Range<usize>,
        mut dropped: impl FnMut(usize, usize),
    ) {
        let Some((bits, _)) = self.spec.ragged().and_then(|ragged| ragged.dropout.as_ref()) else { return };
        let Sequence { place, geometry, .. } = kv.sequence;
        for (index, query_row) in query_rows.clone().enumerate() {
            let first = place.first_bit
                + (kv.query_head(query_row) * geometry.queries + query_row / geometry.group) * geometry.keys;
            for_each_zero(bits.row(0), first + keys.start..first + keys.end, |key| dropped(index, key));
        }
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

/// Tasks rely on no two sequences having a row in common.
fn check_places(Spec { q, k, .. }: &Spec<View>, ragged: &Ragged<View>) -> Result<()> {
    let places = || (0..ragged.places.rows()).map(|index| ragged.place(index));
    for (side, tensor) in [q, k].into_iter().enumerate().take(2 - usize::from(ragged.table.is_some())) {
        let (mut taken, shared) = (0, tensor.shape()[0] != ragged.places.rows());
        for tokens in places().map(|place| place.tokens()[side].clone()) {
            assert!(taken <= tokens.start && tokens.start <= tokens.end && tokens.end <= tensor.shape()[2]);
            taken = if shared { tokens.end } else { 0 };
        }
    }
    ragged.table.map_or(Ok(()), |table| check_pages(&table, places().map(|place| place.keys as i64), k))
}

fn check_pages(table: &View, lengths: impl Iterator<Item = i64>, cache: &View) -> Result<()> {
    let (pages, page) = (cache.shape()[0], cache.shape()[1]);
    let most = table.width() * page;
    for (sequence, length) in lengths.enumerate() {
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

impl<'a> Sequence<'a> {
    #[inline]
    pub(super) fn cache(&self, side: Side) -> &Cache<'a> {
        &self.caches[side as usize]
    }

    /// The same sequence with only one head's `block` of keys and values, which it copies to dense rows in `to`.
    pub(super) fn gather(&self, head: usize, block: &Range<usize>, to: SpanMut<'a, u8>) -> Self {
        let [keys, values] = &self.caches;
        let for_values = to.slice(block.len() * keys.width * keys.dtype.size()..to.len());
        let caches = [keys.gather(head, block.clone(), to), values.gather(head, block.clone(), for_values)];
        Self { caches, ..*self }
    }

    /// The factors of the keys or of the values, if they are codes.
    #[inline]
    pub(super) fn scales(&self, side: Side) -> Option<&Cache<'a>> {
        self.scales.as_ref().map(|scales| &scales[side as usize])
    }
}

impl KvHead<'_> {
    /// The query head of a query row.
    #[inline]
    pub(super) fn query_head(&self, query_row: usize) -> usize {
        self.head * self.sequence.geometry.group + query_row % self.sequence.geometry.group
    }

    /// The row of `q` and of the output that a query row stands for.
    #[inline]
    pub(super) fn row(&self, query_row: usize) -> usize {
        let RowMap { first, per_head, per_position, .. } = self.sequence.query_map;
        first
            + self.query_head(query_row) * per_head
            + query_row / self.sequence.geometry.group * per_position
    }

    /// How many query rows all the KV heads before this one have.
    pub(super) fn query_rows_before(&self) -> usize {
        self.sequence.query_map.earlier + self.head * self.sequence.geometry.query_rows()
    }

    /// The row of `k` and `v` that holds a key, unless they are paged.
    pub(super) fn key_row(&self, key: usize) -> usize {
        let RowMap { first, per_head, per_position, .. } = self.sequence.key_map;
        first + self.head * per_head + key * per_position
    }
}
