use opwright_core::{FLOAT, Layout, Output, Result};

use super::attention::MASK;
use super::spec::{Batch, F32, Lower, LowerBackward, Spec, Upstream, attention_operator};
use crate::{kernel, tiling};

attention_operator! {
    AttentionBackward {
        /// The gradients of `attention`, in memory that is linear in the lengths.
        ///
        /// Probabilities are recomputed from the log-sum-exp, and are at most 1. They and the gradients of
        /// the scores may be rounded to q's dtype. q, k and v must be finite, hidden keys too, and a `grad`
        /// that is not may spoil the gradients of hidden keys as well. A mask and a position bias have no gradient.
        pub fn attention_backward -> AttentionBackward, ATTENTION_BACKWARD;
        formula: "p = exp(scores - lse)\n\
                  grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)\n\
                  grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule",
        required {
            /// The gradient of the forward pass's result.
            grad: tensor(FLOAT),
            /// As in the forward pass, and so are the options.
            q: tensor(FLOAT),
            /// As in the forward pass.
            k: tensor(FLOAT),
            /// As in the forward pass.
            v: tensor(FLOAT),
            /// What the forward pass returned.
            result: tensor(FLOAT),
            /// What it returned with `return_lse`.
            lse: tensor(F32),
        }
    }
    optional {
        /// As in the forward pass.
        mask: tensor(MASK),
    }
    and_options {
        /// The gradient of `lse`, if that was used.
        grad_lse: tensor(F32),
        /// Whether `grad_sinks` is returned too.
        return_grad_sinks: value(bool) = false,
    }
    with_dropout
    outputs {
        /// The gradient of `q`.
        grad_q: Output::new("q", "q.shape"),
        /// The gradient of `k`.
        grad_k: Output::new("q", "k.shape"),
        /// The gradient of `v`.
        grad_v: Output::new("q", "v.shape"),
    }
    optional_outputs {
        /// The gradient of `sinks`, in f32.
        grad_sinks if return_grad_sinks: Output::new("f32", "q.shape[1:2]"),
    }
    infer: infer,
    tiling: tiling::backward,
    cpu: kernel::cpu::backward,
    reference: kernel::reference::backward,
    samples: super::samples::attention_backward,
}

impl<T: Copy> Lower<T> for AttentionBackward<T> {
    fn spec(&self) -> Spec<T> {
        Spec {
            q: self.q,
            k: self.k,
            v: self.v,
            batch: Batch::Dense { mask: self.mask },
            options: self.options(),
            gate: None,
        }
    }

    fn returns_all(&self) -> bool {
        self.return_grad_sinks
    }
}

impl<T: Copy> LowerBackward<T> for AttentionBackward<T> {
    fn upstream(&self) -> Upstream<T> {
        Upstream { grad: self.grad, out: self.result, lse: self.lse, grad_lse: self.grad_lse }
    }
}

fn infer(args: &AttentionBackward<Layout>) -> Result<Vec<Layout>> {
    args.spec().infer_backward(&args.upstream(), args.return_grad_sinks)
}
