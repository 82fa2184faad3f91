use std::sync::Arc;

use attention::variants::BlockSparseCall;
use attention::{BLOCK_SPARSE_ATTENTION_BACKWARD, PAGED_BLOCK_SPARSE_ATTENTION};
use opwright_core::DType::{F32, I32};
use opwright_core::{FLOAT, Result, expect};

use super::{NsaLayout, Packed, Statistics, decoding, tensor_of};
use crate::host::{ANY, FLOAT32, INT32, like, unsupported};
use crate::lowering::Steps;
use crate::reference::nsa::selected_attention as reference;

entry_points! {
    /// Attention for training, in which each query sees only the blocks of keys that are listed for its key head.
    ///
    /// Nothing in those blocks is hidden, not even the keys after the query. A block that is listed twice counts twice. A
    /// query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics.
    struct SelectedAttention, SelectedAttentionValues;
    formula: "seen = the keys j * s to (j + 1) * s - 1 of the sequence, for each j in topkIndices[t, h / (N / Nkv)]\n\
              attentionOut[t, h] = softmax(query[t, h] @ key[seen]^T * scaleValue) @ value[seen]",
    versions {
        NSA_SELECTED_ATTENTION = "aclnnNsaSelectedAttention" in "aclnn_nsa_selected_attention.h";
    }
    parameters {
        /// `[T, N, D]`.
        q "query": tensor(FLOAT),
        /// `[Tk, Nkv, D]`, of the query's dtype, where Nkv divides N.
        k "key": tensor(FLOAT),
        /// `[Tk, Nkv, Dv]`, of the query's dtype.
        v "value": tensor(FLOAT),
        /// `[T, Nkv, n]`: blocks of the query's own sequence, or -1 for none. A sequence's last block may be short.
        blocks "topkIndices": tensor(INT32),
        /// Null or empty.
        mask "attenMaskOptional": tensor(ANY) = null => Reserved,
        /// Where each sequence's queries end.
        q_ends "actualSeqQLenOptional": value(Arc<[i64]>),
        /// Where its keys end.
        kv_ends "actualSeqKvLenOptional": value(Arc<[i64]>),
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// N.
        heads "headNum": value(usize),
        /// `TND`.
        layout "inputLayout" mut: value(NsaLayout) = (NsaLayout::Tnd) => Reserved,
        /// 0 or 2. Without a mask neither hides a key.
        mode "sparseMode": value(usize) = (2),
        /// s.
        block_size "selectedBlockSize": value(usize),
        /// n.
        count "selectedBlockCount": value(usize),
        /// `[T, N, 8]`, in that order: each query's greatest score, eight times.
        max "softmaxMaxOut": output(FLOAT32),
        /// Likewise: the sum of `exp(score - greatest)`.
        sum "softmaxSumOut": output(FLOAT32),
        /// `[T, N, Dv]`, of the query's dtype.
        out "attentionOut": output(FLOAT),
    }
    lower: selected_attention,
    reference: reference::forward,
    samples: reference::forward_samples,
}

entry_points! {
    /// The gradients of `aclnnNsaSelectedAttention`.
    ///
    /// It hides no key in a listed block either. The probabilities and their gradients may be rounded to the query's dtype.
    struct SelectedAttentionGrad, SelectedAttentionGradValues;
    formula: "P = exp(query @ key^T * scaleValue - softmaxMax) / softmaxSum, over the keys that each query sees\n\
              dv = P^T @ attentionOutGrad\n\
              dS = P * (attentionOutGrad @ value^T - rowsum(attentionOutGrad * attentionOut)) * scaleValue\n\
              dq = dS @ key\n\
              dk = dS^T @ query",
    versions {
        NSA_SELECTED_ATTENTION_GRAD = "aclnnNsaSelectedAttentionGrad" in "aclnn_nsa_selected_attention_grad.h";
    }
    parameters {
        /// As in the forward call.
        q "query": tensor(FLOAT),
        /// As in the forward call.
        k "key": tensor(FLOAT),
        /// As in the forward call.
        v "value": tensor(FLOAT),
        /// The forward call's result.
        result "attentionOut": tensor(FLOAT),
        /// Its gradient.
        grad "attentionOutGrad": tensor(FLOAT),
        /// From the forward call.
        max "softmaxMax": tensor(FLOAT32),
        /// From the forward call.
        sum "softmaxSum": tensor(FLOAT32),
        /// As in the forward call.
        blocks "topkIndices": tensor(INT32),
        /// Where each sequence's queries end.
        q_ends "actualSeqQLenOptional": value(Arc<[i64]>),
        /// Where its keys end.
        kv_ends "actualSeqKvLenOptional": value(Arc<[i64]>),
        /// Null or empty.
        mask "attenMaskOptional": tensor(ANY) = null => Reserved,
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// s.
        block_size "selectedBlockSize": value(usize),
        /// n.
        count "selectedBlockCount": value(usize),
        /// N.
        heads "headNum": value(usize),
        /// `TND`.
        layout "inputLayout" mut: value(NsaLayout) = (NsaLayout::Tnd) => Reserved,
        /// 0 or 2. Without a mask neither hides a key.
        mode "sparseMode": value(usize) = (2),
        /// Like the query.
        grad_q "dqOut": output(FLOAT),
        /// Like the keys. Those that no query sees get zeros.
        grad_k "dkOut": output(FLOAT),
        /// Like the values.
        grad_v "dvOut": output(FLOAT),
    }
    lower: selected_attention_grad,
    reference: reference::backward,
    samples: reference::backward_samples,
}

entry_points! {
    /// Attention over listed blocks of a paged cache, with one query for each sequence.
    ///
    /// A block that is listed twice counts twice. A query that sees no key gives zeros.
    struct SelectedAttentionInfer, SelectedAttentionInferValues;
    formula: "seen = the keys j * s to (j + 1) * s - 1 of the sequence, for each j in topkIndices[b, h / (N / Nkv)]\n\
              output[b, h] = softmax(query[b, h] @ key[seen]^T * scaleValue) @ value[seen]",
    versions {
        NSA_SELECTED_ATTENTION_INFER = "aclnnNsaSelectedAttentionInfer" in "aclnn_nsa_selected_attention_infer.h";
    }
    parameters {
        /// `[B, N, D]`, `[B, 1, N, D]` or `[B, 1, N * D]`, as the layout says.
        q "query": tensor(FLOAT),
        /// `[pages, P, Nkv * D]` or `[pages, P, Nkv, D]`, of the query's dtype.
        k_cache "key": tensor(FLOAT.any_strides()),
        /// Like the keys, with Dv for D.
        v_cache "value": tensor(FLOAT.any_strides()),
        /// `[B, Nkv, n]` or `[B, 1, Nkv, n]`: blocks of the sequence, whose last may be short. -1 ends a list.
        blocks "topkIndices": tensor(INT32),
        /// Ignored.
        mask "attenMaskOptional": tensor(ANY) = null => Ignored,
        /// `[B, most pages]`: the pages of each sequence, in order.
        block_table "blockTableOptional": tensor(INT32),
        /// Ignored.
        q_lengths "actualQSeqLenOptional": value(Arc<[i64]>) = null => Ignored,
        /// Each sequence's own number of keys.
        lengths "actualKvSeqLenOptional": value(Arc<[i64]>),
        /// That of the query and of the output.
        layout "layoutOptional" mut: value(NsaLayout) = (NsaLayout::Bsnd),
        /// N.
        heads "numHeads": value(usize),
        /// Nkv, which divides N.
        kv_heads "numKeyValueHeads": value(usize),
        /// s.
        block_size "selectBlockSize": value(usize),
        /// n.
        count "selectBlockCount": value(usize),
        /// P.
        page_size "pageBlockSize": value(usize),
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// 0.
        mode "sparseMode": value(i64) = (0) => Reserved,
        /// Like the query, with Dv for D.
        out "output": output(FLOAT),
    }
    lower: selected_attention_infer,
    reference: reference::inference,
    samples: reference::inference_samples,
}

fn check_mode(mode: usize) -> Result<()> {
    if matches!(mode, 0 | 2) { Ok(()) } else { Err(unsupported("mode", "0 or 2", mode)) }
}

fn selected_attention<'a>(args: &SelectedAttention<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let SelectedAttention { q, k, v, blocks, scale, block_size, max, sum, out, .. } = *args;
    let packed @ Packed { heads, used, .. } =
        Packed::new([q, k, v], args.heads, &args.q_ends, &args.kv_ends)?;
    check_mode(args.mode)?;
    expect::shape("blocks", &blocks, &[packed.tokens, packed.kv_heads, args.count])?;
    packed.check_result("out", &out, &q)?;
    packed.check_statistic("max", &max)?;
    packed.check_statistic("sum", &sum)?;

    let q_ends = tensor_of(&args.q_ends, steps)?;
    let kv_ends = tensor_of(&args.kv_ends, steps)?;
    let call = BlockSparseCall {
        q: q.slice(0, 0..used)?,
        k,
        v,
        q_ends,
        kv_ends,
        blocks: blocks.slice(0, 0..used)?,
        block_size,
        scale,
    };
    let found = steps.scratch(F32, &[used, heads, 2])?;
    steps.kernel(
        [out.slice(0, 0..used)?, found],
        |hardware| call.tile(|tensor| *tensor, hardware),
        |tiling, outputs, context, workspace| {
            call.attend(|tensor| *tensor.view(), outputs, tiling, context, workspace)
        },
    )?;
    packed.clear_spare_rows(out, steps)?;
    steps.rows("store the statistics", [max, sum], &|row, stored| {
        if row < used * heads { Statistics::read(&found, row) } else { Statistics::default() }.store(stored)
    })
}

fn selected_attention_grad<'a>(args: &SelectedAttentionGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let SelectedAttentionGrad { q, k, v, result, grad, max, sum, blocks, scale, block_size, .. } = *args;
    let packed @ Packed { tokens, heads, .. } =
        Packed::new([q, k, v], args.heads, &args.q_ends, &args.kv_ends)?;
    check_mode(args.mode)?;
    expect::shape("blocks", &blocks, &[tokens, packed.kv_heads, args.count])?;
    packed.check_statistic("max", &max)?;
    packed.check_statistic("sum", &sum)?;
    like("grad_q", &args.grad_q, &q)?;
    like("grad_k", &args.grad_k, &k)?;
    like("grad_v", &args.grad_v, &v)?;

    let lse = steps.scratch(F32, &[tokens, heads])?;
    steps.rows("join the statistics", [lse], &|token, [lse]| {
        for head in 0..heads {
            let [max, sum] = [&max, &sum].map(|stored| stored.row(token * heads + head).get(0));
            lse.set(head, Statistics { max, sum }.log_sum_exp());
        }
    })?;
    let q_ends = tensor_of(&args.q_ends, steps)?;
    let kv_ends = tensor_of(&args.kv_ends, steps)?;
    let backward = args![grad, q, k, v, result, lse, q_ends, kv_ends, blocks, block_size, scale];
    steps.call(&BLOCK_SPARSE_ATTENTION_BACKWARD, backward, &[args.grad_q, args.grad_k, args.grad_v])
}

fn selected_attention_infer<'a>(args: &SelectedAttentionInfer<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let SelectedAttentionInfer { block_table, heads, kv_heads, block_size, scale, .. } = *args;
    let q = args.layout.by_sequence("q", args.q, heads)?;
    let out = args.layout.by_sequence("out", args.out, heads)?;
    let k_cache = decoding::pool("k_cache", args.k_cache, args.page_size, kv_heads)?;
    let v_cache = decoding::pool("v_cache", args.v_cache, args.page_size, kv_heads)?;
    expect::dtype("k_cache", &k_cache, q.dtype())?;
    let given = decoding::lists(args.blocks, [q.shape()[0], kv_heads, args.count])?;

    // The native operator skips a -1, and reads on.
    let blocks = steps.scratch(I32, given.shape())?;
    steps.rows("end the lists", [blocks], &|list, [to]| {
        let list = given.row(list);
        let mut listed = (0..list.len()).map(|place| list.integer(place)).take_while(|&block| block != -1);
        (0..to.len()).for_each(|place| to.set_integer(place, listed.next().unwrap_or(-1)));
    })?;
    let [block_table, lengths] = decoding::sequences(block_table, &args.lengths, q.shape()[0], steps)?;
    let attention = args![q, k_cache, v_cache, block_table, lengths, blocks, block_size, scale];
    steps.call(&PAGED_BLOCK_SPARSE_ATTENTION, attention, &[out])
}
