//! The operands of a call as the kernels see them.

use std::ops::Range;

use opwright_core::{DType, Result, Token, View, with_float};
use opwright_simd::{Float, Span, SpanMut};

use super::block_sparse::{SelectedKeys, Selection};
use super::cache::{Cache, Side};
use super::gather::Gather;
use super::mask::{MaskRow, StoredMask, for_each_zero};
use super::overlap;
use super::paged::{Picks, check_pages};
use super::position_bias::PositionBias;
use super::query_rows::{Origin, QueryRows};
use super::scoring::Scoring;
use crate::host::spec::{Batch, Paged, Spec};
use crate::kernel::dropout::Pattern;
use crate::tiling::geometry::{Extents, Geometry};
use crate::variants::{Place, Ragged};

pub(super) struct Problem<'a> {
    pub(super) extents: &'a Extents,
    pub(super) spec: &'a Spec<View<'a>>,
    pub(super) token: Token,
    pub(super) scoring: Scoring,
    /// The sequences that have queries in `q`, and perhaps some that have none.
    pub(super) sequences: Range<usize>,
    /// The tokens of a paged batch that `q` holds.
    block: Range<usize>,
    /// Whether some key may be hidden from one query row and not from its neighbour.
    pub(super) hides_keys: bool,
    /// The rows of `q` and of `k` that lie past the last sequence.
    pub(super) spare_rows: [Range<usize>; 2],
    /// The share of the probabilities that dropout keeps, by which those are divided.
    pub(super) kept: f32,
    /// CANN gives the bits instead.
    dropout: Option<Pattern>,
    /// With a row for each row of `q`.
    mask: Option<View<'a>>,
    masked: bool,
    /// In block-sparse attention, it has the sequences.
    selection: Option<&'a Selection<'a>>,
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
    /// Whether its query rows have a [`MaskRow`].
    pub(super) is_masked: bool,
    /// Its keys, if it is one token of sparse attention.
    picks: Option<Picks<'a>>,
    /// Its keys and its values.
    caches: [Cache<'a>; 2],
    /// The second part of its keys.
    pub(super) rope: Option<Cache<'a>>,
    /// Their factors, if they are codes.
    scales: Option<[Cache<'a>; 2]>,
    origin: Origin,
    /// The KV head of `q` that its own count from.
    first_kv_head: usize,
    query_map: RowMap,
    key_map: RowMap,
    pub(super) index: usize,
    /// Zeros, unless the batch is ragged.
    place: Place,
}

/// Where a sequence is.
struct Located<'a> {
    /// Among the tokens of `q`.
    queries: Range<usize>,
    /// Among those of `k`. In pages they start at zero.
    keys: Range<usize>,
    geometry: Geometry,
    /// The row of a block table that has its pages.
    table_row: usize,
    picks: Option<Picks<'a>>,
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
        let Spec { q, k, .. } = spec;
        let spare = |tensor: &View, name: &str, ends: &View| -> Result<Range<usize>> {
            Ok(ends.indices(0).check_ends(name, tensor.shape()[0])? * tensor.shape()[1]..tensor.rows())
        };
        let spare_rows = match &spec.batch {
            Batch::Dense { .. } => [0..0, 0..0],
            Batch::Packed { q_ends, kv_ends } => [spare(q, "q_ends", q_ends)?, spare(k, "kv_ends", kv_ends)?],
            Batch::Paged(paged) => [paged.check_contents(q.shape()[0], k)? * q.shape()[1]..q.rows(), 0..0],
            Batch::Ragged(ragged) => check_places(spec, ragged).map(|()| [0..0, 0..0])?,
        };
        Self::checked(spec, extents, token, spare_rows)
    }

    /// For a `q` that holds the tokens from `first` on, of a paged batch whose contents have been checked.
    pub(super) fn of_block(
        spec: &'a Spec<View<'a>>,
        extents: &'a Extents,
        token: Token,
        first: usize,
    ) -> Result<Self> {
        let Batch::Paged(paged) = &spec.batch else { unreachable!("only a paged batch is cut into blocks") };
        let block = first..first + spec.q.shape()[0];
        let used = paged.tokens().clamp(block.start, block.end) - first;
        let sequences = match paged.q_ends {
            Some(_) if paged.indices.is_none() && used > 0 => {
                paged.sequence_of(first)..paged.sequence_of(first + used - 1) + 1
            }
            _ => 0..used,
        };
        let spare_rows = [used * extents.heads()..spec.q.rows(), 0..0];
        Ok(Self { sequences, block, ..Self::checked(spec, extents, token, spare_rows)? })
    }

    /// For the sequences that a selection makes of this batch.
    pub(super) fn of_selection(&self, selection: &'a Selection<'a>, extents: &'a Extents) -> Result<Self> {
        let whole = Self::checked(self.spec, extents, self.token, self.spare_rows.clone())?;
        Ok(Self { sequences: selection.sequences(), selection: Some(selection), hides_keys: false, ..whole })
    }

    fn checked(
        spec: &'a Spec<View<'a>>,
        extents: &'a Extents,
        token: Token,
        spare_rows: [Range<usize>; 2],
    ) -> Result<Self> {
        let Spec { q, k, v, options, .. } = spec;
        // The kernels read keys and values through pointers, as the type that was tiled.
        let rope = spec.ragged().and_then(|ragged| ragged.rope.as_ref());
        assert!(
            extents.gathers || [k, v].into_iter().chain(rope).all(|cache| cache.dtype() == extents.stored)
        );
        let (mask, scale) = (spec.mask(), options.scale.unwrap_or(1.0 / (extents.size.max(1) as f64).sqrt()));
        let adds = mask.is_some_and(|mask| mask.dtype() != DType::Bool)
            || options.has_position_bias()
            || spec.ragged().is_some_and(|ragged| ragged.added.is_some());
        let dropout = options
            .dropout
            .and_then(|dropout| Some(Pattern::new(dropout.probability, dropout.seed?.indices(0).get(0))));
        let given_share = spec.ragged().and_then(|ragged| ragged.dropout).map(|(_, kept)| kept);
        Ok(Self {
            extents,
            spec,
            token,
            scoring: Scoring::new(scale as f32, options.softcap.map(|cap| cap as f32), adds),
            sequences: 0..extents.sequences,
            block: 0..q.shape()[0],
            hides_keys: options.causal || spec.is_masked(),
            spare_rows,
            kept: given_share.or(dropout.map(Pattern::kept)).unwrap_or(1.0),
            dropout,
            masked: spec.is_masked(),
            selection: None,
            mask: mask.map(|mask| mask.broadcast_to(q.with_width(mask.width())?.shape())).transpose()?,
        })
    }

    /// Finds a sequence.
    fn locate(&self, index: usize) -> Located<'a> {
        let Geometry { queries, keys, .. } = self.extents.longest;
        let mut prefix = 0;
        let [queries, keys] = match &self.spec.batch {
            Batch::Dense { .. } => [queries, keys].map(|len| index * len..(index + 1) * len),
            Batch::Packed { q_ends, kv_ends } => [q_ends, kv_ends].map(|ends| ends.indices(0).run(index)),
            Batch::Paged(paged) => return self.locate_paged(paged, index),
            Batch::Ragged(ragged) => {
                let place = ragged.place(index);
                prefix = place.prefix;
                place.tokens()
            }
        };
        let geometry = self.extents.longest.with_lengths(queries.len(), keys.len()).with_prefix(prefix);
        Located { queries, keys, geometry, table_row: index, picks: None }
    }

    fn locate_paged(&self, paged: &Paged<View<'a>>, index: usize) -> Located<'a> {
        let Extents { longest, visibility, .. } = self.extents;
        let token = self.block.start + index;
        if let Some(indices) = &paged.indices {
            if token >= paged.tokens() {
                let geometry = longest.with_lengths(0, 0);
                return Located { queries: 0..0, keys: 0..0, geometry, table_row: 0, picks: None };
            }
            let table_row = paged.sequence_of(token);
            let all = paged.queries(table_row);
            let whole = visibility.with_lengths(all.len(), paged.length(table_row));
            let picks = Picks::new(indices.indices(token), &whole, token - all.start);
            let geometry = longest.with_lengths(1, picks.count);
            return Located {
                queries: index..index + 1,
                keys: 0..picks.count,
                geometry,
                table_row,
                picks: Some(picks),
            };
        }
        let table_row = if paged.q_ends.is_some() { index } else { token };
        let all = paged.queries(table_row);
        let own = overlap(all.clone(), self.block.clone());
        let keys = 0..paged.length(table_row);
        let geometry = longest.with_lengths(own.len(), keys.len()).followed_by(all.end - own.end);
        let queries = own.start - self.block.start..own.end - self.block.start;
        Located { queries, keys, geometry, table_row, picks: None }
    }

    pub(super) fn geometry(&self, index: usize) -> Geometry {
        self.selection.map_or_else(|| self.locate(index).geometry, |selection| selection.geometry(index))
    }

    pub(super) fn sequence(&self, index: usize) -> Sequence<'a> {
        if let Some(selection) = self.selection {
            return selection.sequence(index);
        }
        let Located { queries, keys, geometry, table_row, picks } = self.locate(index);
        let Spec { q, k, v, batch, options, .. } = self.spec;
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
            Batch::Paged(Paged { table, .. }) | Batch::Ragged(Ragged { table: Some(table), .. }) => {
                Cache::paged(tensor, table.indices(table_row), picks.map(|picks| picks.positions), keys.end)
            }
            Batch::Ragged(_) => part(tensor),
        };
        Sequence {
            geometry,
            is_masked: picks.map_or(self.masked, |picks| picks.hides_any || options.has_position_bias()),
            picks,
            caches: [k, v].map(cache),
            rope: self.spec.ragged().and_then(|ragged| ragged.rope.as_ref()).map(cache),
            scales: match batch {
                Batch::Paged(Paged { scales: Some(scales), .. }) => Some(scales.each_ref().map(cache)),
                Batch::Ragged(Ragged { scales: Some(scales), .. }) => Some(
                    scales
                        .each_ref()
                        .map(|scales| if scales.rank() == 3 { cache(scales) } else { part(scales) }),
                ),
                _ => None,
            },
            origin: match batch {
                Batch::Dense { .. } => Origin { entry: index, position: 0 },
                Batch::Ragged(_) => Origin { entry: index % q.shape()[0].max(1), position: queries.start },
                _ => Origin { entry: 0, position: queries.start },
            },
            first_kv_head: 0,
            query_map: map(q, &queries, self.extents.heads()),
            key_map: map(k, &keys, self.extents.kv_heads),
            index,
            place: self.spec.ragged().map_or_else(Place::default, |ragged| ragged.place(index)),
        }
    }

    #[inline(always)]
    pub(super) fn mask<'s>(&'s self, kv: KvHead<'s>, query_row: usize) -> Option<MaskRow<'s>> {
        let Sequence { geometry, picks, is_masked, .. } = kv.sequence;
        is_masked.then(|| MaskRow {
            stored: self.stored_mask(kv, query_row),
            bias: self.spec.options.has_position_bias().then(|| {
                let position =
                    picks.map_or_else(|| geometry.position(query_row / geometry.group), |picks| picks.query);
                PositionBias::new(&self.spec.options, kv.query_head(query_row), position)
            }),
            picks: picks.as_ref(),
        })
    }

    fn stored_mask(&self, kv: KvHead, query_row: usize) -> Option<StoredMask<'a>> {
        let Some(Ragged { added, hidden, .. }) = self.spec.ragged() else {
            return self.mask.as_ref().map(|mask| StoredMask::new(mask, kv.row(query_row)));
        };
        let Sequence { index, place, geometry, .. } = kv.sequence;
        let row = |mask: &View| {
            let rows = mask.shape()[2];
            (index * self.extents.heads() + kv.query_head(query_row)) * rows
                + (place.mask_row + query_row / geometry.group) % rows
        };
        let added = added.as_ref().map(|(mask, factor)| (mask, row(mask), *factor));
        Some(StoredMask::combined(added, hidden.as_ref().map(|mask| (mask, row(mask))), place.mask_column))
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
        if let Some(pattern) = self.dropout {
            for (index, query_row) in query_rows.clone().enumerate() {
                for word in keys.start / 64..keys.end.div_ceil(64) {
                    let kept = (!pattern.dropped(kv.row(query_row), word)).to_le_bytes();
                    let own = overlap(keys.clone(), 64 * word..64 * (word + 1));
                    let bits = own.start - 64 * word..own.end - 64 * word;
                    for_each_zero(Span::from(&kept[..]), bits, |key| {
                        dropped(index, own.start - keys.start + key)
                    });
                }
            }
        }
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

impl<'a> Sequence<'a> {
    #[inline]
    pub(super) fn cache(&self, side: Side) -> &Cache<'a> {
        &self.caches[side as usize]
    }

    /// The same sequence with only one head's `block` of keys and values, which it copies to dense rows in `to`.
    pub(super) fn gather(
        &self,
        problem: &Problem,
        head: usize,
        block: &Range<usize>,
        to: SpanMut<'a, u8>,
    ) -> Self {
        let [keys, values] = &self.caches;
        let dtype = problem.extents.stored;
        let mut gather = Gather { token: problem.token, head, block: block.clone(), dtype, room: to };
        let joined = gather.join(keys, self.rope.as_ref());
        let values =
            if values.is_start_of(keys) { joined.narrowed(values.width) } else { gather.join(values, None) };
        Self { caches: [joined, values], rope: None, ..*self }
    }

    pub(super) fn has_scales(&self) -> bool {
        self.scales.is_some()
    }

    /// One `query` and one KV head, as a sequence that has only the `selected` keys.
    pub(super) fn select(
        &self,
        query: usize,
        kv_head: usize,
        selected: SelectedKeys<'a>,
        geometry: Geometry,
    ) -> Self {
        assert!(!self.is_masked && self.scales.is_none());
        let first = self.query_map.first + query * self.query_map.per_position;
        Self {
            geometry,
            caches: self.caches.map(|cache| cache.select(kv_head, selected)),
            origin: Origin { position: self.origin.position + query, ..self.origin },
            first_kv_head: kv_head,
            query_map: RowMap { first, ..self.query_map },
            ..*self
        }
    }

    /// Asks for the factors of some keys and values, if they are codes.
    pub(super) fn prefetch_scales(&self, heads: &Range<usize>, keys: Range<usize>) {
        self.scales.iter().flatten().for_each(|scales| scales.prefetch(heads, keys.clone()));
    }
}

impl KvHead<'_> {
    /// The query head of a query row.
    #[inline]
    pub(super) fn query_head(&self, query_row: usize) -> usize {
        let group = self.sequence.geometry.group;
        (self.sequence.first_kv_head + self.head) * group + query_row % group
    }

    /// The row of `q` and of the output that a query row stands for.
    #[inline]
    pub(super) fn row(&self, query_row: usize) -> usize {
        let RowMap { first, per_head, per_position, .. } = self.sequence.query_map;
        first
            + self.query_head(query_row) * per_head
            + query_row / self.sequence.geometry.group * per_position
    }

    /// Those rows of `q`, or of a tensor like it.
    #[inline]
    pub(super) fn rows<'t>(&self, tensor: &View<'t>, query_rows: &Range<usize>) -> QueryRows<'t> {
        let group = self.sequence.geometry.group;
        let first = (self.sequence.first_kv_head + self.head) * group;
        QueryRows::new(tensor, self.sequence.origin, first..first + group, query_rows)
    }

    /// Writes the factors of a block's keys and of its values, and returns whether they are codes that have any.
    pub(super) fn read_scales<const N: usize>(&self, block: &Range<usize>, to: &mut [[f32; N]]) -> bool {
        for (scales, to) in self.sequence.scales.iter().flatten().zip(to) {
            for (to, scale) in to.iter_mut().zip(scales.bytes(self.head, block.clone())) {
                *to = scale.cast().get(0);
            }
        }
        self.sequence.scales.is_some()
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
