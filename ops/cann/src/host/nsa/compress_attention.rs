use std::sync::Arc;

use attention::variants::Place;
use attention::{PAGED_ATTENTION, PAGED_TOP_BLOCKS, TOP_BLOCKS};
use opwright_core::DType::{Bool, F32, U8};
use opwright_core::{Accepts, FLOAT, Result, ensure, expect};

use super::{NsaLayout, Packed, Statistics, decoding, tensor_of};
use crate::host::attention::{Lengths, Sparsity, attend, plain_call, statistics, write_places};
use crate::host::{ANY, FLOAT32, INT32, selector};
use crate::lowering::{Operand, Steps};
use crate::reference::nsa::compress_attention as reference;

const MASK: Accepts = Accepts::dtypes(&[Bool, U8]);

entry_points! {
    /// Attention over compressed keys for training, which also chooses each query's blocks of the uncompressed keys.
    ///
    /// Nothing is causal but by the mask. The result and the statistics are those of `aclnnFlashAttentionVarLenScore` in
    /// sparse mode 1, so `aclnnFlashAttentionUnpaddingScoreGrad` is the backward pass. d must divide s, with `d <= l <= s`.
    struct CompressAttention, CompressAttentionValues;
    formula: "P = softmax(query @ key^T * scaleValue), and 0 outside the sequence\n\
              attentionOut = P @ value\n\
              score[j] = sum(P[(j + 1) * s / d - a - b] for the heads of the group, a < s / d and b < l / d)\n\
              topkIndices = the first n of: the j of topkMask, ascending; the others, by descending score",
    versions {
        NSA_COMPRESS_ATTENTION = "aclnnNsaCompressAttention" in "aclnn_nsa_compress_attention.h";
    }
    parameters {
        /// `[T, N, D]`.
        q "query": tensor(FLOAT),
        /// `[Tc, Nkv, D]`, of the query's dtype, where Nkv divides N.
        k "key": tensor(FLOAT),
        /// `[Tc, Nkv, Dv]`, of the query's dtype.
        v "value": tensor(FLOAT),
        /// `[most queries, most compressed keys]`, or larger, for all sequences: not 0 where a key is hidden.
        hidden "attenMaskOptional": tensor(MASK) = null,
        /// `[most queries, most blocks]`, or larger, for all sequences: not 0 where a block is chosen whatever its score.
        forced "topkMaskOptional": tensor(MASK) = null,
        /// Where each sequence's queries end.
        q_ends "actualSeqQLenOptional": value(Arc<[i64]>),
        /// Where its compressed keys end.
        kv_ends "actualCmpSeqKvLenOptional": value(Arc<[i64]>),
        /// Where its blocks end: it counts blocks, and not tokens.
        block_ends "actualSelSeqKvLenOptional": value(Arc<[i64]>),
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// N.
        heads "headNum": value(usize),
        /// `TND`.
        layout "inputLayout" mut: value(NsaLayout) = (NsaLayout::Tnd) => Reserved,
        /// 0 or 1. Either applies the mask and nothing else.
        mode "sparseMode": value(usize) = (1),
        /// l.
        window "compressBlockSize": value(usize),
        /// d.
        stride "compressStride": value(usize),
        /// s.
        block_size "selectBlockSize": value(usize),
        /// n.
        count "selectBlockCount": value(usize),
        /// Each query's greatest score, eight times. The shape is `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]`
        /// for each sequence.
        max "softmaxMaxOut": output(FLOAT32),
        /// Likewise: the sum of `exp(score - greatest)`.
        sum "softmaxSumOut": output(FLOAT32),
        /// `[T, N, Dv]`, of the query's dtype.
        out "attentionOutOut": output(FLOAT),
        /// `[T, Nkv, n]`: blocks of the query's own sequence, and then -1 if it has fewer than n. Ties go to the lower.
        blocks "topkIndicesOut": output(INT32),
    }
    lower: compress_attention,
    reference: reference::training,
    samples: reference::training_samples,
}

entry_points! {
    /// Attention over a paged cache of compressed keys, which also chooses each sequence's blocks of the uncompressed keys.
    ///
    /// Each sequence has one query. With Lc compressed keys it has `J = ceil(((Lc - 1) * d + l) / s)` blocks. d must
    /// divide s, with `d <= l <= s`.
    struct CompressAttentionInfer, CompressAttentionInferValues;
    formula: "P = softmax(query @ key^T * scaleValue), and 0 outside the sequence\n\
              output = P @ value\n\
              score[j] = sum(P[(j + 1) * s / d - a - b] for the heads of the group, a < s / d and b < l / d)\n\
              topKOutput = the first n of: 0, J - 2 and J - 1; the others, by descending score",
    versions {
        NSA_COMPRESS_ATTENTION_INFER = "aclnnNsaCompressAttentionInfer" in "aclnn_nsa_compress_attention_infer.h";
    }
    parameters {
        /// `[B, N, D]`, `[B, 1, N, D]` or `[B, 1, N * D]`, as the layout says.
        q "query": tensor(FLOAT),
        /// `[pages, P, Nkv * D]` or `[pages, P, Nkv, D]`, of the query's dtype.
        k_cache "key": tensor(FLOAT.any_strides()),
        /// Like the keys, with Dv for D.
        v_cache "value": tensor(FLOAT.any_strides()),
        /// Ignored.
        hidden "attentionMaskOptional": tensor(ANY) = null => Ignored,
        /// `[B, most pages]`: the pages of each sequence, in order.
        block_table "blockTableOptional": tensor(INT32),
        /// Ignored.
        q_lengths "actualQSeqLenOptional": value(Arc<[i64]>) = null => Ignored,
        /// Each sequence's own Lc.
        lengths "actualCmpKvSeqLenOptional": value(Arc<[i64]>),
        /// Ignored.
        block_counts "actualSelKvSeqLenOptional": value(Arc<[i64]>) = null => Ignored,
        /// Ignored.
        forced "topKMaskOptional": tensor(ANY) = null => Ignored,
        /// N.
        heads "numHeads": value(usize),
        /// Nkv, which divides N.
        kv_heads "numKeyValueHeads": value(usize),
        /// s.
        block_size "selectBlockSize": value(usize),
        /// n.
        count "selectBlockCount": value(usize),
        /// l.
        window "compressBlockSize": value(usize),
        /// d.
        stride "compressBlockStride": value(usize),
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// That of the query and of the output.
        layout "layoutOptional" mut: value(NsaLayout) = (NsaLayout::Tnd),
        /// P.
        page_size "pageBlockSize": value(usize),
        /// 0.
        mode "sparseMode": value(i64) = (0) => Reserved,
        /// Like the query, with Dv for D.
        out "output": output(FLOAT),
        /// `[B, Nkv, n]` or `[B, 1, Nkv, n]`: distinct blocks, and then -1 if J is below n. Ties go to the lower.
        blocks "topKOutput": output(INT32),
    }
    lower: compress_attention_infer,
    reference: reference::inference,
    samples: reference::inference_samples,
}

/// A mask must have a row for each query of any sequence, and a column for each of its keys or blocks.
fn check_mask(name: &str, mask: Option<Operand>, sequences: usize, lengths: [Lengths; 2]) -> Result<()> {
    let Some(mask) = mask else { return Ok(()) };
    let [rows, columns] =
        lengths.map(|lengths| (0..sequences).map(|index| lengths.of(index).len()).max().unwrap_or(0));
    let fits = mask.rank() == 2 && mask.rows() >= rows && mask.width() >= columns;
    ensure!(
        fits,
        Shape,
        name,
        format!("at least the shape [{rows}, {columns}] of the longest lengths"),
        mask
    );
    Ok(())
}

fn compress_attention<'a>(args: &CompressAttention<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let CompressAttention { q, k, v, hidden, forced, scale, max, sum, out, blocks, .. } = *args;
    let CompressAttention { window, stride, block_size, count, .. } = *args;
    let packed @ Packed { tokens, heads, queries, keys, .. } =
        Packed::new([q, k, v], args.heads, &args.q_ends, &args.kv_ends)?;
    let sequences = args.q_ends.len();
    let block_counts = Lengths::packed("block_ends", &args.block_ends, sequences, isize::MAX as usize)?;
    check_mask("hidden", hidden, sequences, [queries, keys])?;
    check_mask("forced", forced, sequences, [queries, block_counts])?;
    selector("mode", args.mode, 1)?;
    packed.check_result("out", &out, &q)?;
    packed.check_statistic("max", &max)?;
    packed.check_statistic("sum", &sum)?;
    expect::shape("blocks", &blocks, &[tokens, packed.kv_heads, count])?;

    let places = write_places(sequences, steps, &mut |index| {
        let [queries, keys] = [queries, keys].map(|lengths| lengths.of(index));
        Ok(Place {
            first_query: queries.start,
            queries: queries.len(),
            first_key: keys.start,
            keys: keys.len(),
            ..Place::default()
        })
    })?;
    let heads_first = |tensor: Operand<'a>| tensor.transpose(0, 1)?.with_axis(0);
    let qkv = [heads_first(q)?, heads_first(k)?, heads_first(v)?];
    let lengths = |index| [queries, keys].map(|lengths| lengths.of(index).len());
    let mut call = plain_call(qkv, places, &lengths, Sparsity::default(), scale);
    call.batch.hidden =
        hidden.map(|mask| mask.broadcast_to(&[sequences, heads, mask.rows(), mask.width()])).transpose()?;
    let found = statistics(&qkv[0], steps)?;
    packed.clear_spare_rows(out, steps)?;
    attend(&call, heads_first(out)?, Some(found), steps)?;

    let found = found.reshape(&[heads * tokens, 2])?;
    let of_query = |token: usize, head: usize| Statistics::read(&found, head * tokens + token);
    steps.rows("store the statistics", [max, sum], &|row, stored| {
        let sequence = args.q_ends.partition_point(|&end| end as usize <= row / heads);
        if sequence == sequences || keys.of(sequence).is_empty() {
            return Statistics::default().store(stored);
        }
        let own = queries.of(sequence);
        let within = row - own.start * heads;
        of_query(own.start + within % own.len(), within / own.len()).store(stored);
    })?;
    let lse = steps.scratch(F32, &[tokens, heads])?;
    steps.rows("join the statistics", [lse], &|token, [lse]| {
        (0..heads).for_each(|head| lse.set(head, of_query(token, head).log_sum_exp()));
    })?;

    let q_ends = tensor_of(&args.q_ends, steps)?;
    let kv_ends = tensor_of(&args.kv_ends, steps)?;
    let block_ends = tensor_of(&args.block_ends, steps)?;
    let ranking = args![
        q, k, lse, q_ends, kv_ends, window, stride, block_size, count, scale, block_ends, hidden, forced
    ];
    steps.call(&TOP_BLOCKS, ranking, &[blocks])
}

fn compress_attention_infer<'a>(args: &CompressAttentionInfer<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let CompressAttentionInfer {
        block_table, heads, kv_heads, window, stride, block_size, count, scale, ..
    } = *args;
    let q = args.layout.by_sequence("q", args.q, heads)?;
    let out = args.layout.by_sequence("out", args.out, heads)?;
    let k_cache = decoding::pool("k_cache", args.k_cache, args.page_size, kv_heads)?;
    let v_cache = decoding::pool("v_cache", args.v_cache, args.page_size, kv_heads)?;
    expect::dtype("k_cache", &k_cache, q.dtype())?;
    let batch = q.shape()[0];
    let blocks = decoding::lists(args.blocks, [batch, kv_heads, count])?;

    let [block_table, lengths] = decoding::sequences(block_table, &args.lengths, batch, steps)?;
    let lse = steps.scratch(F32, &[batch, heads])?;
    let attention = args![q, k_cache, v_cache, block_table, lengths, scale, return_lse: true];
    steps.call(&PAGED_ATTENTION, attention, &[out, lse])?;
    let ranking = args![
        q, k_cache, lse, block_table, lengths, window, stride, block_size, count, scale,
        keep_first: 1usize, keep_last: 2usize,
    ];
    steps.call(&PAGED_TOP_BLOCKS, ranking, &[blocks])
}
