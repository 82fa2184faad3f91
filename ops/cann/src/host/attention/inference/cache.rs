//! The keys and values of each sequence.
//!
//! The native kernels read them and their rope features in place if they are floats, or codes with one scale for a
//! whole row. A shared prefix, offsets and scales for each feature need a copy, which has only the tokens in use.

use std::ops::Range;

use attention::variants::Place;
use opwright_core::DType::I8;
use opwright_core::{DType, Result, ensure, expect};

use super::Inference;
use super::codes::{Codes, Coverage};
use super::padding::{check_padding, start};
use super::queries::Queries;
use super::store::{Slot, Store};
use crate::host::attention::Lengths;
use crate::host::moe::index_in;
use crate::host::{absent, present};
use crate::lowering::{Numbers, Operand, Row, Steps};

/// The keys or the values.
#[derive(Clone, Copy)]
struct Side<'a> {
    store: Store<'a>,
    /// More features, which only keys have.
    rope: Option<Store<'a>>,
    /// `[1, heads, length, D]`.
    prefix: Option<Operand<'a>>,
    codes: Option<Codes<'a>>,
}

pub(super) struct Cache<'a, 'l> {
    keys: Side<'a>,
    values: Side<'a>,
    /// A row for each sequence.
    table: Option<Operand<'a>>,
    /// The sequences.
    count: usize,
    heads: usize,
    /// Without them, each tensor of a list is full.
    lengths: Option<Lengths<'l>>,
    /// The most tokens that an entry of the batch, or a row of the table, has room for.
    room: usize,
    padding: Option<Operand<'a>>,
    is_copied: bool,
}

/// A cache as the kernels read it. See [`Ragged`](attention::variants::Ragged).
pub(super) struct Prepared<'a> {
    pub(super) keys: Store<'a>,
    pub(super) values: Store<'a>,
    pub(super) rope: Option<Operand<'a>>,
    pub(super) table: Option<Operand<'a>>,
    pub(super) scales: Option<[Operand<'a>; 2]>,
}

impl<'a, 'l> Cache<'a, 'l> {
    pub(super) fn new(args: &'l Inference<'a>, queries: &Queries, steps: &mut Steps<'a>) -> Result<Self> {
        let heads = if args.kv_heads == 0 { args.heads } else { args.kv_heads };
        let expected = || format!("a divisor of {} heads", args.heads);
        ensure!(args.heads.is_multiple_of(heads), Value, "kv_heads", expected(), heads);
        let count = queries.count;
        let [keys, values] = stores(args, queries, heads, steps)?;
        let table = args.table.map(|table| rows_of(table, count)).transpose()?;
        let room = match table {
            Some(table) => table.width().saturating_mul(args.block_size).min(i64::MAX as usize),
            None => (0..keys.parts()).map(|part| keys.part(part).shape()[2]).max().unwrap_or(0),
        };
        let lengths = lengths(args, &keys, count, room)?;
        let is_batched = matches!(keys, Store::Batched(_)) && !args.axes().is_packed();
        check_padding("kv_padding", args.kv_padding, ("kv_lengths", args.kv_lengths.as_deref()), is_batched)?;
        let rope = rope(args, queries, &keys, heads)?;
        let prefix = shared_prefix(args, &keys, &values, heads)?;

        let mut cache = Self {
            keys: Side { store: keys, rope, prefix: prefix.map(|[keys, _]| keys), codes: None },
            values: Side { store: values, rope: None, prefix: prefix.map(|[_, values]| values), codes: None },
            table,
            count,
            heads,
            lengths,
            room,
            padding: args.kv_padding,
            is_copied: prefix.is_some(),
        };
        let has_packed_keys = args.axes().is_packed() && table.is_none();
        let coverage = Coverage {
            sequences: count,
            heads,
            key_size: keys.features(),
            value_size: values.features(),
            positions: (!has_packed_keys && prefix.is_none()).then(|| cache.reach()),
            blocks: (table.is_some() && prefix.is_none()).then(|| keys.part(0).shape()[0]),
        };
        if let Some([of_keys, of_values]) = Codes::of(args, keys.dtype() == I8, coverage, steps)? {
            cache.keys.codes = Some(of_keys);
            cache.values.codes = Some(of_values);
            // The kernels scale a key's rope features too, which is right only with a query of i8.
            let has_unscaled_rope = rope.is_some() && args.q_scale.is_none();
            cache.is_copied |=
                has_unscaled_rope || !(of_keys.are_row_factors() && of_values.are_row_factors());
        }
        Ok(cache)
    }

    pub(super) fn value_size(&self) -> usize {
        self.values.store.features()
    }

    /// A sequence's own tokens, before any padding moves them.
    fn own(&self, sequence: usize) -> Range<usize> {
        self.lengths
            .map_or_else(|| 0..self.keys.store.part(sequence).shape()[2], |lengths| lengths.of(sequence))
    }

    fn shared(&self) -> usize {
        self.keys.prefix.map_or(0, |prefix| prefix.shape()[2])
    }

    /// A sequence's keys, with the shared ones.
    pub(super) fn len(&self, sequence: usize) -> usize {
        self.shared() + self.own(sequence).len()
    }

    fn longest(&self) -> usize {
        (0..self.count).map(|sequence| self.len(sequence)).max().unwrap_or(0)
    }

    /// The columns that a mask needs.
    pub(super) fn reach(&self) -> usize {
        if self.padding.is_some() { self.room } else { self.longest() }
    }

    /// The fields of a place that are about the keys. It checks the padding and the blocks.
    pub(super) fn place(&self, sequence: usize) -> Result<Place> {
        let own = self.own(sequence);
        if let (Store::Paged(pool), Some(table)) = (&self.keys.store, &self.table) {
            let blocks = 0..pool.shape()[0] as i64;
            for block in 0..own.len().div_ceil(pool.shape()[1]) {
                index_in("table", table, sequence * table.width() + block, blocks.clone())?;
            }
        }
        let mask_column = start("kv_padding", self.padding, own.len(), self.room)?;
        let first_key = if self.is_copied { 0 } else { own.start + mask_column };
        Ok(Place { first_key, keys: self.len(sequence), mask_column, ..Place::default() })
    }

    /// A copy has `dtype`.
    pub(super) fn prepare(
        &self,
        places: Operand,
        dtype: DType,
        steps: &mut Steps<'a>,
    ) -> Result<Prepared<'a>> {
        if self.is_copied {
            let keys = Store::Batched(self.copy(&self.keys, places, dtype, steps)?);
            let values = Store::Batched(self.copy(&self.values, places, dtype, steps)?);
            return Ok(Prepared { keys, values, rope: None, table: None, scales: None });
        }
        let tokens = [self.count, self.heads, self.room];
        let scales = match self.keys.codes.zip(self.values.codes) {
            Some((keys, values)) => {
                Some([keys.row_factors(tokens, steps)?, values.row_factors(tokens, steps)?])
            }
            None => None,
        };
        let rope = self.keys.rope.map(|rope| rope.part(0));
        Ok(Prepared { keys: self.keys.store, values: self.values.store, rope, table: self.table, scales })
    }

    /// The tokens in use, decoded, as `[sequences, heads, longest, D]`.
    fn copy(&self, side: &Side, places: Operand, dtype: DType, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let longest = self.longest();
        let shared = self.shared();
        let size = side.store.features();
        let width = size + side.rope.map_or(0, |rope| rope.features());
        let copy = steps.scratch(dtype, &[self.count, self.heads, longest, width])?;
        steps.rows("gather the cache", [copy], &|row, [to]| {
            let key = row % longest;
            let head = row / longest % self.heads;
            let sequence = row / longest / self.heads;
            let place = Place::read(places.view(), sequence);
            if key >= place.keys {
                return;
            }
            let token =
                Slot { entry: sequence, head, position: place.mask_column + key.saturating_sub(shared) };
            if let Some(prefix) = side.prefix.filter(|_| key < shared) {
                return side.decode(prefix.row(head * shared + key), [token; 2], 0..size, to);
            }
            let stored = self.find(token);
            for (features, numbers) in side.store.strips(stored) {
                side.decode(numbers, [token, stored], features, to);
            }
            for (features, numbers) in side.rope.iter().flat_map(|rope| rope.strips(stored)) {
                to.slice(size..width).slice(features).convert(numbers);
            }
        })?;
        Ok(copy)
    }

    /// Where a sequence's token is stored.
    fn find(&self, token: Slot) -> Slot {
        let Slot { entry: sequence, position, .. } = token;
        match (&self.keys.store, &self.table) {
            (Store::Paged(pool), Some(table)) => {
                let size = pool.shape()[1];
                let block = table.integer(sequence * table.width() + position / size);
                Slot { entry: block as usize, position: position % size, ..token }
            }
            (Store::Batched(batch), _) => Slot {
                entry: sequence % batch.shape()[0],
                position: self.own(sequence).start + position,
                ..token
            },
            _ => token,
        }
    }
}

impl Side<'_> {
    /// Writes what some features of a token stand for.
    fn decode(&self, numbers: Numbers, [token, stored]: [Slot; 2], features: Range<usize>, row: Row) {
        let to = row.slice(features.clone());
        let Some(codes) = &self.codes else { return to.convert(numbers) };
        let [offset, scale] = codes.at(token, stored, features);
        to.compute([numbers, offset, scale], |[code, offset, scale]| (code + offset) * scale);
    }
}

/// The keys and the values, which one version takes as tensors and the others as lists.
fn stores<'a>(
    args: &Inference<'a>,
    queries: &Queries,
    heads: usize,
    steps: &mut Steps<'a>,
) -> Result<[Store<'a>; 2]> {
    let [key_name, value_name] = if args.keys.is_some() { ["keys", "values"] } else { ["key", "value"] };
    let mut store = |name, list, tensor| match list {
        Some(list) => Store::of_list(name, steps.densify(name, list)?, args, heads, queries.count),
        None => Store::of_tensor(name, present(name, tensor, "")?, args, heads),
    };
    let keys = store(key_name, args.keys, args.key)?;
    let values = store(value_name, args.values, args.value)?;
    let dtype = if args.keys.is_some() && keys.dtype() == I8 { I8 } else { args.q.dtype() };
    let batch = queries.q.shape()[0];
    keys.check(key_name, &keys, batch, dtype, queries.q.width())?;
    values.check(value_name, &keys, batch, dtype, values.features())?;
    Ok([keys, values])
}

/// The rows of `count` sequences. A table that was made for a graph has more.
fn rows_of(table: Operand, count: usize) -> Result<Operand> {
    let [rows, _] = expect::axes("table", &table, ["B", "blocks of a sequence"])?;
    ensure!(rows >= count, Shape, "table", format!("a row for each of {count} sequences"), table);
    table.slice(0, 0..count)
}

fn lengths<'l>(args: &'l Inference, keys: &Store, count: usize, room: usize) -> Result<Option<Lengths<'l>>> {
    const NAME: &str = "kv_lengths";
    let given = args.kv_lengths.as_deref();
    let lengths = match keys {
        Store::Paged(_) => {
            Lengths::padded(NAME, Some(present(NAME, given, "with a block table")?), count, room)?
        }
        Store::Batched(_) if args.axes().is_packed() => {
            let ends = present(NAME, given, "for packed sequences")?;
            Lengths::packed(NAME, &ends[..count.min(ends.len())], count, room)?
        }
        Store::Batched(_) => Lengths::padded(NAME, given, count, room)?,
        Store::Listed { .. } if given.is_none() => return Ok(None),
        Store::Listed { .. } => {
            let lengths = Lengths::padded(NAME, given, count, room)?;
            for sequence in 0..count {
                let len = lengths.of(sequence).len();
                let most = keys.part(sequence).shape()[2];
                ensure!(len <= most, Index, NAME, format!("at most {most} for sequence {sequence}"), len);
            }
            lengths
        }
    };
    Ok(Some(lengths))
}

fn rope<'a>(
    args: &Inference<'a>,
    queries: &Queries,
    keys: &Store,
    heads: usize,
) -> Result<Option<Store<'a>>> {
    if args.q_rope.is_none() && args.k_rope.is_none() {
        return Ok(None);
    }
    let of_queries = present("q_rope", queries.rope, "with keyRopeOptional")?;
    let tensor = present("k_rope", args.k_rope, "with queryRopeOptional")?;
    if keys.parts() > 1 {
        absent("k_rope", &args.k_rope, " with a tensor of keys for each sequence")?;
    }
    let rope = Store::of_tensor("k_rope", tensor, args, heads)?;
    rope.check("k_rope", keys, of_queries.shape()[0], of_queries.dtype(), of_queries.width())?;
    Ok(Some(rope))
}

/// Its keys and its values.
fn shared_prefix<'a>(
    args: &Inference<'a>,
    keys: &Store,
    values: &Store,
    heads: usize,
) -> Result<Option<[Operand<'a>; 2]>> {
    let given_len = args.prefix_len.as_deref();
    if args.key_prefix.is_none() && args.value_prefix.is_none() {
        absent(
            "prefix_len",
            &given_len.filter(|len| len.iter().any(|&len| len != 0)),
            " without a shared prefix",
        )?;
        return Ok(None);
    }
    let of_keys = present("key_prefix", args.key_prefix, "with the values'")?;
    let of_values = present("value_prefix", args.value_prefix, "with the keys'")?;
    let axes = args.axes();
    let is_masked = args.mask.is_some_and(|mask| !mask.is_empty() || args.mode > 1) || args.pse.is_some();
    if axes.is_packed() || args.k_rope.is_some() || (args.kv_padding.is_some() && is_masked) {
        absent(
            "key_prefix",
            &args.key_prefix,
            " with packed sequences, rope inputs, or both padding and a mask",
        )?;
    }
    let room = axes.heads_first("key_prefix", of_keys, heads)?.shape()[2];
    let used = Lengths::padded("prefix_len", given_len, 1, room)?.of(0);
    let arrange = |name, tensor, store: &Store| {
        axes.shaped(name, tensor, &store.part(0), [1, heads, room, store.features()])?.slice(2, used.clone())
    };
    Ok(Some([arrange("key_prefix", of_keys, keys)?, arrange("value_prefix", of_values, values)?]))
}
