//! What both passes are given, checked and in the kernels' terms.

use std::ops::Range;

use attention::variants::{Call, Place};
use opwright_core::{Result, ensure, expect};

use super::{StatisticsLayout, Training, pse};
use crate::host::attention::{
    Axes, Lengths, Sparsity, check_layout, extents, for_each_head, given_mask, plain_call, write_places,
};
use crate::host::{present, unsupported};
use crate::lowering::{Operand, Steps};

/// Each statistic is stored this many times.
pub(super) const COPIES: usize = 8;

pub(super) struct Problem<'a> {
    /// Each is `[B, heads, S, D]`.
    pub(super) q: Operand<'a>,
    pub(super) k: Operand<'a>,
    pub(super) v: Operand<'a>,
    pub(super) has_alibi: bool,
    axes: Axes,
    statistics_layout: StatisticsLayout,
    places: Operand<'a>,
    /// One for each run of sequences that share a rule. Only sparse modes 7 and 8 have two.
    calls: [Option<Call<Operand<'a>>>; 2],
}

/// One position of one head.
pub(super) struct Query {
    /// Its row among those of q.
    pub(super) row: usize,
    /// Its row of the statistics.
    pub(super) stored: usize,
    /// Whether its sequence has any.
    pub(super) has_keys: bool,
}

impl<'a> Problem<'a> {
    pub(super) fn new(args: &Training<Operand<'a>>, steps: &mut Steps<'a>) -> Result<Self> {
        let axes = Axes(args.layout.name());
        let qkv @ [q, k, v] = operands(args, axes)?;
        let sequences = Sequences::new(args, &q, &k)?;
        expect::finite("scale", args.scale)?;
        check_mode(args.mode, axes)?;

        let mask = given_mask(args.mask, args.mode);
        let (sparsity, full_mask) = mask
            .map_or(Ok(Default::default()), |mask| Sparsity::new(args.mode, [args.pre, args.next], mask))?;
        let prefixes =
            (mask.is_some() && matches!(args.mode, 5 | 6)).then(|| prefixes(args, &sequences)).transpose()?;
        let is_causal = sparsity.diagonal.is_some() && sparsity.shift <= 0 && prefixes.is_none();
        let hidden = full_mask.map(|mask| hidden(mask, axes, &sequences)).transpose()?;
        let added = pse::added(args, &sequences, is_causal, steps)?;
        let dropout = dropout(args, &sequences)?;
        let places = sequences.write_places(prefixes, steps)?;

        let call = |run: Range<usize>, sparsity| {
            let lengths = |index| sequences.lengths(run.start + index);
            let mut call = plain_call(qkv, places.slice(0, run.clone())?, &lengths, sparsity, args.scale);
            call.batch.hidden = hidden;
            call.batch.added = added;
            call.batch.dropout = dropout;
            Ok::<_, opwright_core::Error>((!run.is_empty()).then_some(call))
        };
        let all = 0..sequences.count;
        let has_queries = |index: &usize| !sequences.of_queries.of(*index).is_empty();
        // These two modes have neither a full mask nor a pse, which would have to be cut too.
        let calls = match args.mode {
            7 if mask.is_some() => {
                let cut = all.clone().rfind(has_queries).unwrap_or(0);
                [call(0..cut, Sparsity::of_mode(3, [0; 2])?)?, call(cut..all.end, sparsity)?]
            }
            8 if mask.is_some() => {
                let rest = all.clone().find(has_queries).map_or(0, |cut| cut + 1);
                [call(0..rest, sparsity)?, call(rest..all.end, Sparsity::of_mode(2, [0; 2])?)?]
            }
            _ => [call(all, sparsity)?, None],
        };
        let has_alibi = pse::is_alibi(args, &sequences);
        Ok(Self { q, k, v, has_alibi, axes, statistics_layout: args.statistics_layout, places, calls })
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &Call<Operand<'a>>> {
        self.calls.iter().flatten()
    }

    /// Those of all the sequences.
    pub(super) fn queries(&self) -> usize {
        self.calls().map(|call| call.batch.total[0]).sum()
    }

    /// Those of all the sequences.
    pub(super) fn keys(&self) -> usize {
        self.calls().map(|call| call.batch.total[1]).sum()
    }

    /// A tensor in the call's layout as `[B, heads, S, D]`, which must come out like `model`.
    pub(super) fn like(&self, name: &str, tensor: Operand<'a>, model: &Operand) -> Result<Operand<'a>> {
        self.axes.shaped(name, tensor, model, extents(model))
    }

    /// Likewise, for one that is like the result.
    pub(super) fn like_result(&self, name: &str, tensor: Operand<'a>) -> Result<Operand<'a>> {
        let [batch, heads, queries, _] = extents(&self.q);
        self.axes.shaped(name, tensor, &self.q, [batch, heads, queries, self.v.width()])
    }

    pub(super) fn check_statistics(&self, name: &str, tensor: &Operand) -> Result<()> {
        let [batch, heads, queries, _] = extents(&self.q);
        if self.axes.is_packed() {
            expect::shape(name, tensor, &[queries, heads, COPIES])
        } else {
            expect::shape(name, tensor, &[batch, heads, queries, COPIES])
        }
    }

    pub(super) fn for_each_query(&self, mut visit: impl FnMut(Query)) {
        let [_, heads, len, _] = extents(&self.q);
        let by_token = self.statistics_layout == StatisticsLayout::SameAsInput;
        for index in 0..self.places.rows() {
            let Place { first_query, queries, keys, .. } = Place::read(self.places.view(), index);
            let entry = if self.axes.is_packed() { 0 } else { index * heads * len };
            for (head, query) in (0..heads).flat_map(|head| (0..queries).map(move |query| (head, query))) {
                let within = if by_token { query * heads + head } else { head * queries + query };
                visit(Query {
                    row: entry + head * len + first_query + query,
                    stored: entry + first_query * heads + within,
                    has_keys: keys > 0,
                });
            }
        }
    }
}

/// The sequences that take part.
pub(super) struct Sequences<'l> {
    pub(super) count: usize,
    /// B, which also counts those after them that take none.
    pub(super) batch: usize,
    heads: usize,
    of_queries: Lengths<'l>,
    of_keys: Lengths<'l>,
}

impl<'l> Sequences<'l> {
    fn new(args: &Training<'l, Operand>, q: &Operand, k: &Operand) -> Result<Self> {
        let [batch, heads, queries, _] = extents(q);
        let keys = k.shape()[2];
        let Some((q_ends, kv_ends)) = args.q_ends.zip(args.kv_ends) else {
            let of_queries = Lengths::padded("q", None, batch, queries)?;
            return Ok(Self { count: batch, batch, heads, of_queries, of_keys: Lengths::All(keys) });
        };
        let batch = q_ends.len();
        ensure!(
            kv_ends.len() == batch,
            Index,
            "kv_ends",
            format!("{batch} cumulative lengths"),
            kv_ends.len()
        );
        let count =
            (0..batch).rfind(|&index| q_ends[index] != 0 || kv_ends[index] != 0).map_or(0, |last| last + 1);
        let of_queries = Lengths::packed("q_ends", &q_ends[..count], count, queries)?;
        let of_keys = Lengths::packed("kv_ends", &kv_ends[..count], count, keys)?;
        Ok(Self { count, batch, heads, of_queries, of_keys })
    }

    /// A sequence's queries and keys.
    pub(super) fn lengths(&self, index: usize) -> [usize; 2] {
        [self.of_queries, self.of_keys].map(|lengths| lengths.of(index).len())
    }

    /// The most queries, and the most keys, in one. A padded batch has them even if it is empty.
    pub(super) fn longest(&self) -> [usize; 2] {
        [self.of_queries, self.of_keys].map(|lengths| match lengths {
            Lengths::All(len) => len,
            _ => (0..self.count).map(|index| lengths.of(index).len()).max().unwrap_or(0),
        })
    }

    /// A sequence's scores, in all heads.
    fn scores(&self, index: usize) -> usize {
        self.lengths(index).into_iter().fold(self.heads, usize::saturating_mul)
    }

    fn write_places<'a>(&self, prefixes: Option<&[i64]>, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let mut next_bit = 0usize;
        write_places(self.count, steps, &mut |index| {
            let queries = self.of_queries.of(index);
            let keys = self.of_keys.of(index);
            let first_bit = next_bit;
            next_bit = next_bit.saturating_add(self.scores(index));
            Ok(Place {
                first_query: queries.start,
                queries: queries.len(),
                first_key: keys.start,
                keys: keys.len(),
                prefix: prefixes.map_or(0, |prefixes| prefixes[index] as usize),
                first_bit,
                ..Place::default()
            })
        })
    }
}

/// q, k and v as `[B, heads, S, D]`.
fn operands<'a>(args: &Training<Operand<'a>>, axes: Axes) -> Result<[Operand<'a>; 3]> {
    let heads = args.heads;
    check_layout(axes.0, if args.q_ends.is_some() { &["TND"] } else { &["BSH", "SBH", "BSND", "BNSD"] })?;
    ensure!(heads > 0, Value, "heads", "1 or more", heads);
    let q = axes.heads_first("q", args.q, heads)?;
    let [batch, _, _, size] = extents(&q);
    let kv_heads = match axes.0.find('N') {
        Some(axis) => args.k.shape().get(axis).copied().unwrap_or(0),
        None => args.k.width().checked_div(size).unwrap_or(0),
    };
    ensure!(
        heads.is_multiple_of(kv_heads),
        Shape,
        "k",
        format!("a number of heads that divides {heads}"),
        args.k
    );
    let keys = axes.heads_first("k", args.k, kv_heads)?.shape()[2];
    let value_size = axes.heads_first("v", args.v, kv_heads)?.width();
    let k = axes.shaped("k", args.k, &q, [batch, kv_heads, keys, size])?;
    let v = axes.shaped("v", args.v, &q, [batch, kv_heads, keys, value_size])?;
    Ok([q, k, v])
}

fn check_mode(mode: usize, axes: Axes) -> Result<()> {
    match (mode, axes.is_packed()) {
        (0..=6, false) | (0..=4 | 6..=8, true) => Ok(()),
        (_, false) => Err(unsupported("mode", "0 to 6, for a padded batch", mode)),
        (_, true) => Err(unsupported("mode", "0 to 4 or 6 to 8, for packed sequences", mode)),
    }
}

fn prefixes<'l>(args: &Training<'l, Operand>, sequences: &Sequences) -> Result<&'l [i64]> {
    let batch = sequences.batch;
    let prefixes =
        present("prefix", args.prefix.or((batch == 0).then_some(&[])), "for sparse modes 5 and 6")?;
    let fits = prefixes.len() == batch && prefixes.iter().all(|&prefix| prefix >= 0);
    ensure!(fits, Value, "prefix", format!("{batch} lengths of 0 or more"), format!("{prefixes:?}"));
    Ok(prefixes)
}

/// A full mask as `[sequences, N, Sq, Skv]`.
fn hidden<'a>(mask: Operand<'a>, axes: Axes, sequences: &Sequences) -> Result<Operand<'a>> {
    let longest = sequences.longest();
    if axes.is_packed() && mask.shape() != longest && sequences.count > 0 {
        return Err(unsupported("mask", format!("the shape {longest:?} of the longest lengths"), mask));
    }
    let mask = if mask.rank() == 2 { mask.with_axis(0)?.with_axis(0)? } else { mask };
    let mask = for_each_head("mask", mask, [sequences.count, sequences.heads])?;
    let fits = mask.shape()[2..] == longest || sequences.count == 0;
    ensure!(fits, Shape, "mask", format!("{longest:?} as its last axes"), mask);
    Ok(mask)
}

/// The bits, and the share of them that is expected to be set.
fn dropout<'a>(args: &Training<Operand<'a>>, sequences: &Sequences) -> Result<Option<(Operand<'a>, f32)>> {
    let keep = args.keep;
    ensure!(keep as f32 > 0.0 && keep <= 1.0, Value, "keep", "a number above 0 and at most 1", keep);
    let scores = (0..sequences.count).map(|index| sequences.scores(index)).fold(0, usize::saturating_add);
    let bytes = scores.div_ceil(8);
    match args.drop_mask {
        Some(bits) => {
            let fits = bits.rank() == 1 && bits.len() >= bytes;
            ensure!(fits, Shape, "drop_mask", format!("one axis of at least {bytes} bytes"), bits);
            Ok(Some((bits, keep as f32)))
        }
        // The mask of no scores is empty, and so has been taken for null.
        None if keep == 1.0 || scores == 0 => Ok(None),
        None => Err(unsupported("keep", "1, without dropMaskOptional", keep)),
    }
}
