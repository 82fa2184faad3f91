use opwright_core::{Accepts, DType, FLOAT, Layout, Output, Result};

use super::spec::{Batch, Lower, Spec, attention_operator};
use crate::{kernel, tiling};

pub(super) const MASK: Accepts = Accepts::dtypes(&[DType::Bool, DType::F32, DType::F16, DType::Bf16]);
const KEYS: Accepts = FLOAT.picked_by(&["window", "causal_offset"]);

attention_operator! {
    Attention {
        /// Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.
        ///
        /// Scores and the softmax are computed in f32, a tile at a time, and never stored. The
        /// probabilities may be rounded to q's dtype before they multiply the values. A query that sees
        /// no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
        /// result does not depend on the others in its batch.
        pub fn attention -> Attention, ATTENTION;
        formula: "scores = softcap * tanh(scale * q @ k^T / softcap) + mask + position_bias\n\
                  out = softmax([scores, sinks]) @ [v, 0] * sigmoid(gate)\n\
                  lse = log(sum(exp([scores, sinks])))",
        required {
            /// `[B, heads, Lq, D]`, with any strides.
            q: tensor(FLOAT),
            /// `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
            k: tensor(KEYS),
            /// `[B, kv_heads, Lk, Dv]` of q's dtype.
            v: tensor(KEYS),
        }
    }
    optional {
        /// Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
        /// dtype or f32 and added to the scores.
        mask: tensor(MASK),
    }
    and_options {
        /// Whether `lse` is returned too.
        return_lse: value(bool) = false,
        /// Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid. Only the CPU takes it.
        gate: tensor(FLOAT),
    }
    with_dropout
    outputs {
        /// `[B, heads, Lq, Dv]`.
        out: Output::new("q", "[*q.shape[:3], v.shape[3]]"),
    }
    optional_outputs {
        /// `[B, heads, Lq]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
        lse if return_lse: Output::new("f32", "q.shape[:3]"),
    }
    infer: infer,
    tiling: tiling::forward,
    cpu: kernel::cpu::forward,
    cuda: tiling::cuda::forward => kernel::cuda::forward,
    ascend: tiling::ascend::forward => kernel::ascend::forward,
    reference: kernel::reference::forward,
    samples: super::samples::attention,
}

impl<T: Copy> Lower<T> for Attention<T> {
    fn spec(&self) -> Spec<T> {
        Spec {
            q: self.q,
            k: self.k,
            v: self.v,
            batch: Batch::Dense { mask: self.mask },
            options: self.options(),
            gate: self.gate,
        }
    }

    fn returns_all(&self) -> bool {
        self.return_lse
    }
}

fn infer(args: &Attention<Layout>) -> Result<Vec<Layout>> {
    args.spec().infer(args.return_lse)
}
