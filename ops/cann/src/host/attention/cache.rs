//! The keys and values of inference, in any of their forms.
//!
//! The native kernels read them in place if they are floats, or codes with one scale for a whole row. Rope
//! features, a shared prefix, offsets and scales for each feature need a copy, which has only the tokens in use.

use std::ops::Range;

use attention::variants::Place;
use opwright_core::DType::{F32, I8};
use opwright_core::{DType, Result, ensure, expect};

use super::codes::{Codes, at};
use super::inference::{Inference, check_padding, start};
use super::{Axes, Lengths, extents};
use crate::host::moe::index_in;
use crate::host::{absent, present, typed, unsupported};
use crate::lowering::{List, Numbers, Operand, Steps};

#[derive(Clone, Copy)]
enum Store<'a> {
    /// `[B or 1, heads, S, D]`.
    Batched([Operand<'a>; 2]),
    /// A tensor in these axes for each sequence.
    Listed([List<'a>; 2], Axes),
    /// `[blocks, blockSize, heads, D]`, and the table.
    Paged([Operand<'a>; 2], Operand<'a>),
}

/// An array of two is for the keys and then the values.
#[derive(Clone, Copy)]
pub(super) struct Cache<'a, 'l> {
    store: Store<'a>,
    count: usize,
    heads: usize,
    sizes: [usize; 2],
    /// The query's.
    dtype: DType,
    /// Without them, each tensor of a list is full.
    lengths: Option<Lengths<'l>>,
    /// The most tokens that an entry of the batch, or a row of the table, has room for.
    room: usize,
    padding: Option<Operand<'a>>,
    codes: Option<[Codes<'a>; 2]>,
    /// `[1, heads, length, D]`.
    prefix: Option<[Operand<'a>; 2]>,
    /// Stored as the keys are.
    rope: Option<Operand<'a>>,
}

/// A pool as `[blocks, blockSize, heads, D]`.
fn pool<'a>(name: &str, tensor: Operand<'a>, heads: usize, block: usize) -> Result<Operand<'a>> {
    let pages = match tensor.rank() {
        3 => Axes("BSH").heads_first(name, tensor, heads)?,
        4 => Axes("BNSD").heads_first(name, tensor, heads)?,
        _ => return Err(unsupported(name, "a pool of three or four axes", tensor)),
    };
    ensure!(
        block > 0 && pages.shape()[2] == block,
        Value,
        "block_size",
        format!("1 or more, and that of the pool {tensor}"),
        block
    );
    pages.transpose(1, 2)
}

impl<'a, 'l> Cache<'a, 'l> {
    /// Checks those of `count` sequences, for the queries `[B, N, Sq, D]`.
    pub(super) fn new(
        args: &'l Inference<'a>,
        axes: Axes,
        q: &Operand,
        count: usize,
        steps: &mut Steps<'a>,
    ) -> Result<Self> {
        let heads = if args.kv_heads == 0 { args.heads } else { args.kv_heads };
        ensure!(
            args.heads.is_multiple_of(heads),
            Value,
            "kv_heads",
            format!("a divisor of {} heads", args.heads),
            heads
        );
        let (names, lists) = match args.keys.zip(args.values) {
            Some((keys, values)) => {
                (["keys", "values"], Some([steps.densify("keys", keys)?, steps.densify("values", values)?]))
            }
            None => (["key", "value"], None),
        };
        let members = lists.map_or(1, |[keys, _]| keys.len());
        let arrange = |name, tensor| {
            if args.table.is_some() {
                pool(name, tensor, heads, args.block_size)
            } else {
                axes.heads_first(name, tensor, heads)
            }
        };
        let member = |index| {
            let [k, v] = [0, 1].map(|side| {
                present(
                    names[side],
                    lists.map(|lists| lists[side].get(index)).or([args.key, args.value][side]),
                    "",
                )
            });
            Ok::<_, opwright_core::Error>([arrange(names[0], k?)?, arrange(names[1], v?)?])
        };
        let listed = members == count && args.table.is_none() && !axes.is_packed();
        ensure!(
            members == 1 || listed,
            Shape,
            "keys",
            "one tensor, or in a padded layout without pages one for each sequence",
            members
        );
        ensure!(
            lists.is_none_or(|[_, values]| values.len() == members),
            Shape,
            "values",
            format!("{members} tensors, like the keys"),
            "another number"
        );
        let first @ [k, v] = member(0)?;
        ensure!(
            k.dtype() == args.q.dtype() || lists.is_some() && k.dtype() == I8,
            Type,
            names[0],
            format!("{}, like the query", args.q.dtype()),
            k
        );
        let mut room = 0;
        for index in 0..members {
            let ([own_k, own_v], batch) = (member(index)?, if members > 1 { 1 } else { q.shape()[0] });
            let [entries, second, third, _] = extents(&own_k);
            let entries = if args.table.is_some() { entries } else { batch };
            typed(names[0], &own_k, &[k.dtype()], &[entries, second, third, q.width()])?;
            typed(names[1], &own_v, &[k.dtype()], &[entries, second, third, v.width()])?;
            room = room.max(third);
        }

        let lengths = args.kv_lengths.as_deref();
        let (store, lengths) = match (args.table, lists) {
            (Some(table), _) => {
                expect::shape("table", &table, &[count, table.width()])?;
                room = table.width().saturating_mul(args.block_size).min(i64::MAX as usize);
                (
                    Store::Paged(first, table),
                    Some(Lengths::padded(
                        "kv_lengths",
                        Some(present("kv_lengths", lengths, "with a block table")?),
                        count,
                        room,
                    )?),
                )
            }
            (_, Some(lists)) if members > 1 => (
                Store::Listed(lists, axes),
                lengths.map(|_| Lengths::padded("kv_lengths", lengths, count, room)).transpose()?,
            ),
            _ if axes.is_packed() => (
                Store::Batched(first),
                Some(Lengths::packed(
                    "kv_lengths",
                    present("kv_lengths", lengths, "for packed sequences")?,
                    count,
                    room,
                )?),
            ),
            _ => (Store::Batched(first), Some(Lengths::padded("kv_lengths", lengths, count, room)?)),
        };
        let (sizes, padding) = ([k.width(), v.width()], args.kv_padding);
        let mut cache = Self {
            store,
            count,
            heads,
            sizes,
            dtype: q.dtype(),
            lengths,
            room,
            padding,
            codes: None,
            prefix: None,
            rope: None,
        };
        for index in 0..if members > 1 { count } else { 0 } {
            let (len, most) = (cache.own(index).len(), cache.part(index)?[0].shape()[2]);
            ensure!(len <= most, Index, "kv_lengths", format!("at most {most} for sequence {index}"), len);
        }
        check_padding(
            "kv_padding",
            padding,
            ("kv_lengths", args.kv_lengths.as_deref()),
            matches!(store, Store::Batched(_)) && !axes.is_packed(),
        )?;

        if let Some(rope) =
            args.q_rope.map(|_| present("k_rope", args.k_rope, "with queryRopeOptional")).transpose()?
        {
            absent("k_rope", &(members > 1).then_some(()), " with a tensor of keys for each sequence")?;
            let rope = cache.rope.insert(arrange("k_rope", rope)?);
            typed("k_rope", rope, &[q.dtype()], k.with_width(rope.width())?.shape())?;
        }
        cache.prefix = cache.shared_prefix(args, axes, &k)?;
        let tokens = (!axes.is_packed() && cache.prefix.is_none()).then(|| [count, cache.reach()]);
        cache.codes = Codes::of(args, k.dtype() == I8, (heads, sizes), tokens, steps)?;
        Ok(cache)
    }

    fn shared_prefix(
        &self,
        args: &Inference<'a>,
        axes: Axes,
        k: &Operand,
    ) -> Result<Option<[Operand<'a>; 2]>> {
        if args.key_prefix.is_none() && args.value_prefix.is_none() {
            let length = args.prefix_len.as_deref().filter(|lengths| lengths.iter().any(|&len| len != 0));
            absent("prefix_len", &length, " without a shared prefix")?;
            return Ok(None);
        }
        let clashes = axes.is_packed()
            || self.rope.is_some()
            || self.padding.is_some() && (args.mask.is_some() || args.pse.is_some());
        absent(
            "key_prefix",
            &clashes.then_some(()),
            " with packed sequences, rope inputs, or both padding and a mask",
        )?;
        let (keys, values) = (
            present("key_prefix", args.key_prefix, "with the values'")?,
            present("value_prefix", args.value_prefix, "with the keys'")?,
        );
        let room = axes.heads_first("key_prefix", keys, self.heads)?.shape()[2];
        let used = Lengths::padded("prefix_len", args.prefix_len.as_deref(), 1, room)?.of(0);
        let [keys, values] =
            [("key_prefix", keys, 0), ("value_prefix", values, 1)].map(|(name, tensor, side)| {
                axes.shaped(name, tensor, k, [1, self.heads, room, self.sizes[side]])?.slice(2, used.clone())
            });
        Ok(Some([keys?, values?]))
    }

    pub(super) fn value_size(&self) -> usize {
        self.sizes[1]
    }

    /// A sequence's own tokens, before any padding moves them.
    fn own(&self, index: usize) -> Range<usize> {
        self.lengths.map_or_else(
            || 0..self.part(index).map_or(0, |[keys, _]| keys.shape()[2]),
            |lengths| lengths.of(index),
        )
    }

    fn shared(&self) -> usize {
        self.prefix.map_or(0, |[keys, _]| keys.shape()[2])
    }

    /// A sequence's keys, with the shared ones.
    pub(super) fn len(&self, index: usize) -> usize {
        self.shared() + self.own(index).len()
    }

    fn longest(&self) -> usize {
        (0..self.count).map(|index| self.len(index)).max().unwrap_or(0)
    }

    /// The columns that a mask needs.
    pub(super) fn reach(&self) -> usize {
        if self.padding.is_some() { self.room } else { self.longest() }
    }

    fn is_copied(&self) -> bool {
        let varies = |Codes(scale, offset): &Codes| offset.is_some() || scale.width() > 1;
        self.rope.is_some() || self.prefix.is_some() || self.codes.iter().flatten().any(varies)
    }

    /// The fields of a place that are about the keys. It checks the padding and the blocks.
    pub(super) fn place(&self, index: usize) -> Result<Place> {
        let own = self.own(index);
        if let Store::Paged([keys, _], table) = &self.store {
            let [blocks, size, ..] = extents(keys);
            (0..own.len().div_ceil(size)).try_for_each(|block| {
                index_in("table", table, index * table.width() + block, 0..blocks as i64).map(drop)
            })?;
        }
        let mask_column = start("kv_padding", self.padding, own.len(), self.room)?;
        Ok(Place {
            first_key: if self.is_copied() { 0 } else { own.start + mask_column },
            keys: self.len(index),
            mask_column,
            ..Place::default()
        })
    }

    /// The same keys, `size` wide with their rope features, and values, in a form that the kernels read.
    pub(super) fn prepare(mut self, places: Operand, size: usize, steps: &mut Steps<'a>) -> Result<Self> {
        if let Some(rope) = self.rope {
            ensure!(
                self.sizes[0] + rope.width() == size,
                Shape,
                "k_rope",
                format!("{} features, like the queries'", size - self.sizes[0]),
                rope
            );
        }
        if !self.is_copied() {
            for Codes(scale, _) in self.codes.iter_mut().flatten() {
                let tokens = if scale.shape()[2] > 1 { scale.shape()[2] } else { self.room };
                *scale = steps.in_dtype(*scale, F32)?.broadcast_to(&[self.count, self.heads, tokens, 1])?;
            }
            return Ok(self);
        }
        let (longest, shared) = (self.longest(), self.shared());
        let mut copy = |side: usize, width: usize| {
            let copy = steps.scratch(self.dtype, &[self.count, self.heads, longest, width])?;
            steps.rows("gather the cache", [copy], &|row, [to]| {
                let (index, head, key) =
                    (row / longest / self.heads, row / longest % self.heads, row % longest);
                let place = Place::read(places.view(), index);
                if key >= place.keys {
                    return;
                }
                let (position, own) =
                    (place.mask_column + key.saturating_sub(shared), to.slice(0..self.sizes[side]));
                let stored = match &self.prefix {
                    Some(prefix) if key < shared => prefix[side].row(head * shared + key),
                    _ => self.token(None, side, [index, head, position]),
                };
                match self.codes.as_ref().map(|codes| &codes[side]) {
                    Some(Codes(scale, offset)) => {
                        let offset = offset
                            .as_ref()
                            .map_or(Numbers::all(0.0), |offset| at(offset, [index, head, position]));
                        own.compute(
                            [stored, offset, at(scale, [index, head, position])],
                            |[code, offset, scale]| (code + offset) * scale,
                        );
                    }
                    None => own.convert(stored),
                }
                if own.len() < width {
                    to.slice(own.len()..width).convert(self.token(self.rope, side, [index, head, position]));
                }
            })?;
            Ok::<_, opwright_core::Error>(copy)
        };
        Ok(Self { store: Store::Batched([copy(0, size)?, copy(1, self.sizes[1])?]), codes: None, ..self })
    }

    /// The row of a sequence, a head and a position among the keys or the values, or in a tensor `like`
    /// those.
    fn token(
        &self,
        like: Option<Operand<'a>>,
        side: usize,
        [index, head, position]: [usize; 3],
    ) -> Numbers<'a> {
        let tensor =
            like.unwrap_or_else(|| self.part(index).expect("planning has checked every member")[side]);
        let [entries, second, third, _] = extents(&tensor);
        tensor.row(match &self.store {
            Store::Paged(_, table) => {
                (table.integer(index * table.width() + position / second) as usize * second
                    + position % second)
                    * third
                    + head
            }
            _ => (index % entries * second + head) * third + self.own(index).start + position,
        })
    }

    /// The number and the sequences of each part that takes a call of the kernel.
    pub(super) fn parts(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let size = if matches!(self.store, Store::Listed(..)) { 1 } else { self.count.max(1) };
        (0..self.count / size).map(move |part| (part, part * size..(part + 1) * size))
    }

    /// The keys and the values of a part.
    pub(super) fn part(&self, part: usize) -> Result<[Operand<'a>; 2]> {
        match self.store {
            Store::Batched(both) | Store::Paged(both, _) => Ok(both),
            Store::Listed([keys, values], axes) => Ok([
                axes.heads_first("keys", keys.get(part), self.heads)?,
                axes.heads_first("values", values.get(part), self.heads)?,
            ]),
        }
    }

    pub(super) fn table(&self) -> Option<Operand<'a>> {
        if let Store::Paged(_, table) = self.store { Some(table) } else { None }
    }

    pub(super) fn scales(&self) -> Option<[Operand<'a>; 2]> {
        self.codes.map(|codes| codes.map(|Codes(scale, _)| scale))
    }
}
