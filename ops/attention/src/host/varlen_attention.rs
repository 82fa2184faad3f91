use opwright_core::{FLOAT, INDEX, Layout, Output, Result};

use super::spec::{Batch, Lower, Spec, attention_operator};
use crate::{kernel, tiling};

attention_operator! {
    VarlenAttention {
        /// Attention over sequences of different lengths that lie end to end.
        ///
        /// Without dropout, each sequence gets the bits that `attention` would give it alone. Queries past the
        /// last sequence see no key.
        pub fn varlen_attention -> VarlenAttention, VARLEN_ATTENTION;
        formula: "out[q_ends[b-1]:q_ends[b]] = attention(q[the same rows], k[kv_ends[b-1]:kv_ends[b]], v[the same rows])",
        required {
            /// `[T, heads, D]`, with any strides.
            q: tensor(FLOAT),
            /// `[Tk, kv_heads, D]` of q's dtype.
            k: tensor(FLOAT.picked_by(&["kv_ends"])),
            /// `[Tk, kv_heads, Dv]` of q's dtype.
            v: tensor(FLOAT.picked_by(&["kv_ends"])),
            /// `[B]`: the queries of each sequence and all before it, with no leading zero.
            q_ends: tensor(INDEX),
            /// `[B]`: likewise for the keys.
            kv_ends: tensor(INDEX),
        }
    }
    optional {}
    and_options {
        /// Whether `lse` is returned too.
        return_lse: value(bool) = false,
        /// Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid. Only the CPU takes it.
        gate: tensor(FLOAT),
    }
    with_dropout
    outputs {
        /// `[T, heads, Dv]`.
        out: Output::new("q", "[*q.shape[:2], v.shape[-1]]"),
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
    samples: super::samples::varlen_attention,
}

impl<T: Copy> Lower<T> for VarlenAttention<T> {
    fn spec(&self) -> Spec<T> {
        let Self { q, k, v, q_ends, kv_ends, .. } = *self;
        Spec { q, k, v, batch: Batch::Packed { q_ends, kv_ends }, options: self.options(), gate: self.gate }
    }

    fn returns_all(&self) -> bool {
        self.return_lse
    }
}

fn infer(args: &VarlenAttention<Layout>) -> Result<Vec<Layout>> {
    args.spec().infer(args.return_lse)
}
