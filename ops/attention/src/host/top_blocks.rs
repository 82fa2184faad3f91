use opwright_core::{Accepts, DType, FLOAT, INDEX, Layout, Output, Result, ensure, expect, operator};

use super::samples::block_sparse as samples;
use super::spec::{Batch, F32, Options, Paged, Spec};
use crate::{kernel, tiling};

const FLAGS: Accepts = Accepts::dtypes(&[DType::Bool, DType::U8]);

operator! {
    /// Chooses the blocks of keys for `block_sparse_attention` from attention over compressed keys, as Native Sparse
    /// Attention does.
    ///
    /// The probabilities are computed again from that attention's log-sum-exp, and are never stored for all tokens. With a
    /// window of 32, a stride of 16 and blocks of 64, block j weighs `p[4j]` to `p[4j + 4]` by 1, 2, 2, 2, 1. Of equal
    /// scores the lower block wins, and NaN ranks above every number.
    pub fn top_blocks -> TopBlocks, TOP_BLOCKS;
    formula: "p[t, g, c] = sum(exp(scale * q[t, h] . k[c, g] - lse[t, h]) for each h of KV head g), or 0 outside the sequence\n\
              scores[t, g, j] = sum(p[t, g, (j + 1) * block_size / stride - a - b] for a < block_size / stride, b < window / stride)\n\
              blocks[t, g] = the first count of: the forced j, ascending; the others, by descending score",
    required {
        /// `[T, heads, D]`.
        q: tensor(FLOAT),
        /// `[Tc, kv_heads, D]` of q's dtype: the compressed keys, as from `window_pool`.
        k: tensor(FLOAT.picked_by(&["kv_ends"])),
        /// `[T, heads]`: what attention over those keys returned with `return_lse`.
        lse: tensor(F32),
        /// `[B]`: the queries of each sequence and all before it, with no leading zero.
        q_ends: tensor(INDEX),
        /// `[B]`: likewise for the compressed keys.
        kv_ends: tensor(INDEX),
        /// The tokens that each compressed key stands for: from `stride` to `block_size`.
        window: value(usize),
        /// The tokens from one compressed key to the next. It divides `block_size`.
        stride: value(usize),
        /// The tokens in a block.
        block_size: value(usize),
        /// How many blocks are chosen for each token and KV head.
        count: value(usize),
    }
    optional {
        /// The factor of the scores, by default `1 / sqrt(D)`.
        scale: value(f64),
        /// `[B]`: the blocks of each sequence and all before it. By default a sequence has those that its windows reach.
        block_ends: tensor(INDEX),
        /// `[queries, compressed keys]`, or larger, for all sequences: not 0 where the attention hid a key.
        hidden: tensor(FLAGS),
        /// `[queries, blocks]`, or larger, for all sequences: not 0 where a block is chosen whatever its score.
        forced: tensor(FLAGS),
    }
    outputs {
        /// `[T, kv_heads, count]`: blocks of the token's own sequence, and then -1 if it has too few.
        blocks: Output::new("i32", "[q.shape[0], k.shape[1], count]"),
    }
    infer: infer,
    tiling: tiling::top_blocks::top_blocks,
    cpu: kernel::cpu::top_blocks,
    reference: kernel::reference::top_blocks::top_blocks,
    samples: samples::top_blocks,
}

operator! {
    /// `top_blocks` for decoding: one query for each sequence, whose compressed keys lie in pages.
    ///
    /// A sequence has the blocks that its windows reach. Pages and floating dtypes are as in `paged_attention`.
    pub fn paged_top_blocks -> PagedTopBlocks, PAGED_TOP_BLOCKS;
    formula: "k[c] = k_cache[block_table[b, c / page_size], c % page_size]   for c < lengths[b]\n\
              blocks[b] = top_blocks(q[b], k, lse[b]), where the first keep_first and the last keep_last are forced",
    needs: ["paged_attention"],
    required {
        /// `[B, heads, D]`.
        q: tensor(FLOAT),
        /// `[pages, page_size, kv_heads, D]` of q's dtype, or of f16 or bf16 if that is f32: the compressed keys.
        k_cache: tensor(FLOAT.picked_by(&["block_table"])),
        /// `[B, heads]`: what `paged_attention` over those keys returned with `return_lse`.
        lse: tensor(F32),
        /// `[B, most_pages]`: the pages of each sequence, in order.
        block_table: tensor(INDEX),
        /// `[B]`: the compressed keys of each sequence.
        lengths: tensor(INDEX),
        /// The tokens that each compressed key stands for: from `stride` to `block_size`.
        window: value(usize),
        /// The tokens from one compressed key to the next. It divides `block_size`.
        stride: value(usize),
        /// The tokens in a block.
        block_size: value(usize),
        /// How many blocks are chosen for each sequence and KV head.
        count: value(usize),
    }
    optional {
        /// The factor of the scores, by default `1 / sqrt(D)`.
        scale: value(f64),
        /// How many of a sequence's first blocks are chosen whatever their scores.
        keep_first: value(usize) = 0,
        /// Likewise of its last.
        keep_last: value(usize) = 0,
    }
    outputs {
        /// `[B, kv_heads, count]`: blocks of the sequence, and then -1 if it has too few.
        blocks: Output::new("i32", "[q.shape[0], k_cache.shape[2], count]"),
    }
    infer: infer,
    tiling: tiling::top_blocks::top_blocks,
    cpu: kernel::cpu::top_blocks,
    reference: kernel::reference::top_blocks::top_blocks,
    samples: samples::paged_top_blocks,
}

/// One call of either operator.
#[derive(Clone, Copy)]
pub(crate) struct Ranking<T> {
    /// The attention over the compressed keys, which stand for its values too.
    pub(crate) spec: Spec<T>,
    pub(crate) lse: T,
    pub(crate) window: usize,
    pub(crate) stride: usize,
    pub(crate) block_size: usize,
    pub(crate) count: usize,
    pub(crate) block_ends: Option<T>,
    pub(crate) hidden: Option<T>,
    pub(crate) forced: Option<T>,
    pub(crate) keep_first: usize,
    pub(crate) keep_last: usize,
}

pub(crate) trait LowerRanking<T> {
    fn ranking(&self) -> Ranking<T>;
}

impl<T: Copy> LowerRanking<T> for TopBlocks<T> {
    fn ranking(&self) -> Ranking<T> {
        let Self { q, k, lse, window, stride, block_size, count, block_ends, hidden, forced, .. } = *self;
        let batch = Batch::Packed { q_ends: self.q_ends, kv_ends: self.kv_ends };
        let spec = Spec { q, k, v: k, batch, options: Options::plain(false, self.scale), gate: None };
        Ranking {
            spec,
            lse,
            window,
            stride,
            block_size,
            count,
            block_ends,
            hidden,
            forced,
            keep_first: 0,
            keep_last: 0,
        }
    }
}

impl<T: Copy> LowerRanking<T> for PagedTopBlocks<T> {
    fn ranking(&self) -> Ranking<T> {
        let Self { q, k_cache: k, lse, window, stride, block_size, count, keep_first, keep_last, .. } = *self;
        let paged = Paged {
            table: self.block_table,
            lengths: self.lengths,
            q_ends: None,
            scales: None,
            indices: None,
        };
        let options = Options::plain(false, self.scale);
        let spec = Spec { q, k, v: k, batch: Batch::Paged(paged), options, gate: None };
        Ranking {
            spec,
            lse,
            window,
            stride,
            block_size,
            count,
            block_ends: None,
            hidden: None,
            forced: None,
            keep_first,
            keep_last,
        }
    }
}

fn infer(args: &impl LowerRanking<Layout>) -> Result<[Layout; 1]> {
    let ranking = args.ranking();
    let Ranking { spec, window, stride, block_size, count, .. } = ranking;
    expect::shape("lse", &ranking.lse, spec.infer(true)?[1].shape())?;
    let kv_heads = spec.k.shape()[spec.k.rank() - 2];
    ensure!(spec.q.shape()[1] >= kv_heads, Shape, "q", "a head for each KV head", spec.q);
    ensure!(block_size > 0, Value, "block_size", "1 or more", block_size);
    ensure!(block_size.is_multiple_of(stride), Value, "stride", format!("a divisor of {block_size}"), stride);
    ensure!(
        (stride..=block_size).contains(&window),
        Value,
        "window",
        format!("{stride} to {block_size}"),
        window
    );
    if let (Some(block_ends), Batch::Packed { q_ends, .. }) = (&ranking.block_ends, &spec.batch) {
        expect::shape("block_ends", block_ends, q_ends.shape())?;
    }
    for (name, mask, columns) in [("hidden", ranking.hidden, "keys"), ("forced", ranking.forced, "blocks")] {
        mask.map(|mask| expect::axes(name, &mask, ["queries", columns])).transpose()?;
    }
    let blocks = Layout::new(DType::I32, &[spec.q.shape()[0], kv_heads, count])
        .map_err(|error| error.of_argument("count"))?;
    let candidates = ranking.most_candidates();
    ensure!(
        candidates <= 1 << 31,
        Shape,
        "blocks",
        "at most 2^31 to choose from, as they are i32",
        candidates
    );
    Ok([blocks])
}
