use opwright_core::{FLOAT, INDEX, Layout, Output, Result};

use super::spec::{Batch, F32, Lower, LowerBackward, Spec, Upstream, attention_operator};
use crate::{kernel, tiling};

attention_operator! {
    VarlenAttentionBackward {
        /// The gradients of `varlen_attention`, computed as by `attention_backward`.
        ///
        /// Rows past the last sequence get zeros.
        pub fn varlen_attention_backward -> VarlenAttentionBackward, VARLEN_ATTENTION_BACKWARD;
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
            /// As in the forward pass.
            q_ends: tensor(INDEX),
            /// As in the forward pass.
            kv_ends: tensor(INDEX),
        }
    }
    optional {}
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
    samples: super::samples::varlen_attention_backward,
}

impl<T: Copy> Lower<T> for VarlenAttentionBackward<T> {
    fn spec(&self) -> Spec<T> {
        Spec {
            q: self.q,
            k: self.k,
            v: self.v,
            batch: Batch::Packed { q_ends: self.q_ends, kv_ends: self.kv_ends },
            options: self.options(),
            gate: None,
        }
    }

    fn returns_all(&self) -> bool {
        self.return_grad_sinks
    }
}

impl<T: Copy> LowerBackward<T> for VarlenAttentionBackward<T> {
    fn upstream(&self) -> Upstream<T> {
        Upstream { grad: self.grad, out: self.result, lse: self.lse, grad_lse: self.grad_lse }
    }
}

fn infer(args: &VarlenAttentionBackward<Layout>) -> Result<Vec<Layout>> {
    args.spec().infer_backward(&args.upstream(), args.return_grad_sinks)
}
