use opwright_core::{FLOAT, INDEX, Layout, Output, Result, ensure, expect, operator};

use super::samples::block_sparse as samples;
use super::spec::{Batch, F32, Lower, LowerBackward, Options, Paged, Spec, Upstream, check_cache_scales};
use crate::{kernel, tiling};

operator! {
    /// Attention in which each token sees only a list of blocks of keys for each KV head, as in Native Sparse Attention
    /// and MoBA.
    ///
    /// Sequences lie end to end, as in `varlen_attention`. Time and memory grow with the lists, and not with the square
    /// of the length. The order of a list changes no bit, and a block that is listed twice counts twice. A query that
    /// sees no key gives zeros.
    pub fn block_sparse_attention -> BlockSparseAttention, BLOCK_SPARSE_ATTENTION;
    formula: "seen = the keys j of t's sequence with j / block_size in blocks[t, h / (heads / kv_heads)]\n\
              out[t, h] = attention(q[t, h], k[seen], v[seen])",
    required {
        /// `[T, heads, D]`, with any strides.
        q: tensor(FLOAT),
        /// `[Tk, kv_heads, D]` of q's dtype.
        k: tensor(FLOAT.picked_by(&["blocks"])),
        /// `[Tk, kv_heads, Dv]` of q's dtype.
        v: tensor(FLOAT.picked_by(&["blocks"])),
        /// `[B]`: the queries of each sequence and all before it, with no leading zero.
        q_ends: tensor(INDEX),
        /// `[B]`: likewise for the keys.
        kv_ends: tensor(INDEX),
        /// `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none. `top_blocks` chooses them.
        blocks: tensor(INDEX),
        /// The keys in a block. A sequence's last may have fewer.
        block_size: value(usize),
    }
    optional {
        /// Whether a query sees no later key. A sequence's last query lines up with its last key.
        causal: value(bool) = false,
        /// The factor of the scores, by default `1 / sqrt(D)`.
        scale: value(f64),
        /// Whether `lse` is returned too.
        return_lse: value(bool) = false,
    }
    outputs {
        /// `[T, heads, Dv]`.
        out: Output::new("q", "[*q.shape[:2], v.shape[-1]]"),
    }
    optional_outputs {
        /// `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
        lse if return_lse: Output::new("f32", "q.shape[:2]"),
    }
    infer: infer,
    tiling: tiling::block_sparse::forward,
    cpu: kernel::cpu::block_sparse::forward,
    reference: kernel::reference::block_sparse::forward,
    samples: samples::packed,
}

operator! {
    /// `block_sparse_attention` over keys and values that lie in pages.
    ///
    /// Pages, sequences and floating dtypes are as in `paged_attention`. Blocks and pages need not have one size.
    pub fn paged_block_sparse_attention -> PagedBlockSparseAttention, PAGED_BLOCK_SPARSE_ATTENTION;
    formula: "k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise\n\
              out[the queries of b] = block_sparse_attention(q[the queries of b], k, v, blocks[the same rows])",
    needs: ["write_cache"],
    required {
        /// `[T, heads, D]`, with any strides.
        q: tensor(FLOAT),
        /// `[pages, page_size, kv_heads, D]` of q's dtype, or of f16 or bf16 if that is f32.
        k_cache: tensor(FLOAT.picked_by(&["block_table"])),
        /// `[pages, page_size, kv_heads, Dv]` of the same dtype.
        v_cache: tensor(FLOAT.picked_by(&["block_table"])),
        /// `[B, most_pages]`: the pages of each sequence, in order.
        block_table: tensor(INDEX),
        /// `[B]`: the keys of each sequence, those of its new tokens included.
        lengths: tensor(INDEX),
        /// `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none. `paged_top_blocks` chooses them.
        blocks: tensor(INDEX),
        /// The keys in a block. A sequence's last may have fewer.
        block_size: value(usize),
    }
    optional {
        /// `[B]`: the queries of each sequence and all before it. Without it, each has one.
        q_ends: tensor(INDEX),
        /// Whether a query sees no later key. A sequence's last query lines up with its last key.
        causal: value(bool) = false,
        /// The factor of the scores, by default `1 / sqrt(D)`.
        scale: value(f64),
        /// Whether `lse` is returned too.
        return_lse: value(bool) = false,
    }
    outputs {
        /// `[T, heads, Dv]`.
        out: Output::new("q", "[*q.shape[:2], v_cache.shape[-1]]"),
    }
    optional_outputs {
        /// `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
        lse if return_lse: Output::new("f32", "q.shape[:2]"),
    }
    infer: infer_paged,
    tiling: tiling::block_sparse::forward,
    cpu: kernel::cpu::block_sparse::forward,
    reference: kernel::reference::block_sparse::forward,
    samples: samples::paged,
}

operator! {
    /// The gradients of `block_sparse_attention`, computed as by `attention_backward`.
    ///
    /// Keys that no token sees get zeros, and so do rows past the last sequence.
    pub fn block_sparse_attention_backward -> BlockSparseAttentionBackward, BLOCK_SPARSE_ATTENTION_BACKWARD;
    formula: "p = exp(scores - lse), over the keys that each query sees\n\
              grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)\n\
              grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule",
    required {
        /// The gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        q: tensor(FLOAT),
        /// As in the forward pass.
        k: tensor(FLOAT),
        /// As in the forward pass.
        v: tensor(FLOAT),
        /// What the forward pass returned.
        result: tensor(FLOAT),
        /// What it returned with `return_lse`.
        lse: tensor(F32),
        /// As in the forward pass.
        q_ends: tensor(INDEX),
        /// As in the forward pass.
        kv_ends: tensor(INDEX),
        /// As in the forward pass.
        blocks: tensor(INDEX),
        /// As in the forward pass.
        block_size: value(usize),
    }
    optional {
        /// As in the forward pass.
        causal: value(bool) = false,
        /// As in the forward pass.
        scale: value(f64),
        /// The gradient of `lse`, if that was used.
        grad_lse: tensor(F32),
    }
    outputs {
        /// The gradient of `q`.
        grad_q: Output::new("q", "q.shape"),
        /// The gradient of `k`.
        grad_k: Output::new("q", "k.shape"),
        /// The gradient of `v`.
        grad_v: Output::new("q", "v.shape"),
    }
    infer: infer_backward,
    tiling: tiling::block_sparse::backward,
    cpu: kernel::cpu::block_gradients::backward,
    reference: kernel::reference::block_sparse::backward,
    samples: samples::backward,
}

/// The blocks of keys that each token has chosen for each KV head.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<T> {
    pub(crate) lists: T,
    pub(crate) size: usize,
}

/// The arguments of block-sparse attention. Their [`Spec`] is that of the same call over all the keys.
pub(crate) trait LowerSparse<T>: Lower<T> {
    fn blocks(&self) -> Blocks<T>;
}

impl<T: Copy> Lower<T> for BlockSparseAttention<T> {
    fn spec(&self) -> Spec<T> {
        let Self { q, k, v, q_ends, kv_ends, .. } = *self;
        let options = Options::plain(self.causal, self.scale);
        Spec { q, k, v, batch: Batch::Packed { q_ends, kv_ends }, options, gate: None }
    }

    fn returns_all(&self) -> bool {
        self.return_lse
    }
}

impl<T: Copy> Lower<T> for PagedBlockSparseAttention<T> {
    fn spec(&self) -> Spec<T> {
        let Self { q, k_cache: k, v_cache: v, block_table: table, lengths, q_ends, .. } = *self;
        let batch = Batch::Paged(Paged { table, lengths, q_ends, scales: None, indices: None });
        Spec { q, k, v, batch, options: Options::plain(self.causal, self.scale), gate: None }
    }

    fn returns_all(&self) -> bool {
        self.return_lse
    }
}

impl<T: Copy> Lower<T> for BlockSparseAttentionBackward<T> {
    fn spec(&self) -> Spec<T> {
        let Self { q, k, v, q_ends, kv_ends, .. } = *self;
        let options = Options::plain(self.causal, self.scale);
        Spec { q, k, v, batch: Batch::Packed { q_ends, kv_ends }, options, gate: None }
    }

    fn returns_all(&self) -> bool {
        false
    }
}

impl<T: Copy> LowerBackward<T> for BlockSparseAttentionBackward<T> {
    fn upstream(&self) -> Upstream<T> {
        Upstream { grad: self.grad, out: self.result, lse: self.lse, grad_lse: self.grad_lse }
    }
}

macro_rules! lower_sparse {
    ($($Args:ident),+) => {$(
        impl<T: Copy> LowerSparse<T> for $Args<T> {
            fn blocks(&self) -> Blocks<T> {
                Blocks { lists: self.blocks, size: self.block_size }
            }
        }
    )+};
}
lower_sparse!(BlockSparseAttention, PagedBlockSparseAttention, BlockSparseAttentionBackward);

pub(crate) fn infer(args: &impl LowerSparse<Layout>) -> Result<Vec<Layout>> {
    let outputs = args.spec().infer(args.returns_all())?;
    check_blocks(args).map(|()| outputs)
}

fn infer_paged(args: &PagedBlockSparseAttention<Layout>) -> Result<Vec<Layout>> {
    check_cache_scales([&args.k_cache, &args.v_cache], [None; 2])?;
    infer(args)
}

fn infer_backward(args: &BlockSparseAttentionBackward<Layout>) -> Result<Vec<Layout>> {
    let gradients = args.spec().infer_backward(&args.upstream(), false)?;
    check_blocks(args).map(|()| gradients)
}

/// For a call whose other arguments have been checked.
fn check_blocks(args: &impl LowerSparse<Layout>) -> Result<()> {
    let Spec { q, k, .. } = args.spec();
    let Blocks { lists, size } = args.blocks();
    expect::shape("blocks", &lists, &[q.shape()[0], k.shape()[k.rank() - 2], lists.width()])?;
    ensure!(size > 0, Value, "block_size", "1 or more", size);
    let keys = tiling::block_sparse::most_selected_keys(args);
    ensure!(keys < 1 << 62, Shape, "blocks", "fewer than 2^62 keys in a list", lists);
    Ok(())
}
