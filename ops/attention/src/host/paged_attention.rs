use opwright_core::{Accepts, DType, FLOAT, INDEX, Layout, Output, Result};

use super::spec::{Batch, F32, Lower, Paged, Spec, attention_operator, check_cache_scales};
use crate::{kernel, tiling};

pub(super) const CACHE: Accepts = Accepts::dtypes(&[DType::F32, DType::F16, DType::Bf16, DType::I8]);

attention_operator! {
    PagedAttention {
        /// Attention over keys and values that lie in pages: decoding, chunked prefill, or both in one batch.
        ///
        /// Pages may have any size and order, and sequences may share them. Slots past a sequence's
        /// length, and the entries of `block_table` past its last page, are never used. A sequence's
        /// result depends neither on the others nor on where its pages are. Set `causal` if a
        /// sequence has more than one query.
        ///
        /// `v_cache` may be a slice of `k_cache`, as in `latent_attention`. Each row is then read from memory once.
        ///
        /// A `q` of f32 may read caches of f16 or bf16, and the result is then f32. With a cache of bf16, an
        /// instruction set that multiplies bf16 rounds the queries and the probabilities to it. With f16 nothing is
        /// rounded. Only the CPU takes these.
        pub fn paged_attention -> PagedAttention, PAGED_ATTENTION;
        formula: "k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise\n\
                  out[the queries of b] = attention(q[the queries of b], k, v)",
        needs: ["write_cache"],
        required {
            /// `[T, heads, D]`, with any strides.
            q: tensor(FLOAT),
            /// `[pages, page_size, kv_heads, D]` of q's dtype, of f16 or bf16 if that is f32, or of i8 with `k_scales`.
            k_cache: tensor(CACHE.picked_by(&["block_table"])),
            /// `[pages, page_size, kv_heads, Dv]` of the same dtype.
            v_cache: tensor(CACHE.picked_by(&["block_table"])),
            /// `[B, most_pages]`: the pages of each sequence, in order.
            block_table: tensor(INDEX),
            /// `[B]`: the keys of each sequence, those of its new tokens included.
            lengths: tensor(INDEX),
        }
    }
    optional {
        /// `[B]`: the queries of each sequence and all before it. Without it, each has one.
        q_ends: tensor(INDEX),
    }
    and_options {
        /// Whether `lse` is returned too.
        return_lse: value(bool) = false,
        /// `[pages, page_size, kv_heads]`: the factor of each row of an i8 `k_cache`.
        k_scales: tensor(F32.any_strides()),
        /// Likewise for `v_cache`.
        v_scales: tensor(F32.any_strides()),
        /// `[T, k]`, for sparse attention: the positions in its own sequence of the keys that each token may see, in any
        /// order, or -1 for none. `causal` and `window` still apply, and a key that is listed twice counts twice. The
        /// cost grows with k, and not with the length. Only the CPU takes it.
        indices: tensor(INDEX),
        /// Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid. Only the CPU takes it.
        gate: tensor(FLOAT),
    }
    outputs {
        /// `[T, heads, Dv]`.
        out: Output::new("q", "[*q.shape[:2], v_cache.shape[-1]]"),
    }
    optional_outputs {
        /// `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
        lse if return_lse: Output::new("f32", "q.shape[:2]"),
    }
    infer: infer,
    tiling: tiling::forward,
    cpu: kernel::cpu::forward,
    cuda: tiling::cuda::forward => kernel::cuda::forward,
    ascend: tiling::ascend::forward => kernel::ascend::forward,
    reference: kernel::reference::forward,
    samples: super::samples::paged_attention,
}

impl<T: Copy> Lower<T> for PagedAttention<T> {
    fn spec(&self) -> Spec<T> {
        let Self { q, k_cache: k, v_cache: v, block_table: table, lengths, q_ends, indices, gate, .. } =
            *self;
        let scales = self.k_scales.zip(self.v_scales).map(<[T; 2]>::from);
        let batch = Batch::Paged(Paged { table, lengths, q_ends, scales, indices });
        Spec { q, k, v, batch, options: self.options(), gate }
    }

    fn returns_all(&self) -> bool {
        self.return_lse
    }
}

fn infer(args: &PagedAttention<Layout>) -> Result<Vec<Layout>> {
    check_cache_scales([&args.k_cache, &args.v_cache], [args.k_scales, args.v_scales])?;
    args.spec().infer(args.return_lse)
}
