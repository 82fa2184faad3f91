use std::sync::Arc;

use attention::{PAGED_WINDOW_POOL, WINDOW_POOL, WINDOW_POOL_BACKWARD};
use opwright_core::{FLOAT, Result, ensure, expect};

use super::{NsaLayout, tensor_of};
use crate::host::attention::Lengths;
use crate::host::{INT32, like, typed};
use crate::lowering::{Operand, Steps};
use crate::reference::nsa::compress as reference;

entry_points! {
    /// Compresses keys or values for Native Sparse Attention, by a weighted sum over each window of l tokens.
    ///
    /// A sequence of L tokens gives `(L - l) / d + 1` rows, or none if it is shorter than l. The rows of all sequences
    /// lie end to end.
    struct Compress, CompressValues;
    formula: "output[c, h] = sum(weight[i, h] * input[c * d + i, h] for i < l), within each sequence",
    versions {
        NSA_COMPRESS = "aclnnNsaCompress" in "aclnn_nsa_compress.h";
    }
    parameters {
        /// `[T, N, D]`.
        x "input": tensor(FLOAT),
        /// `[l, N]`, of the input's dtype.
        weight "weight": tensor(FLOAT),
        /// Where each sequence ends.
        ends "actSeqLenOptional": value(Arc<[i64]>),
        /// `TND`.
        layout "layoutOptional" mut: value(NsaLayout) = (NsaLayout::Tnd) => Reserved,
        /// l.
        window "compressBlockSize": value(usize),
        /// d, the tokens from one window to the next.
        stride "compressStride": value(usize),
        /// 0: the lengths are cumulative.
        length_type "actSeqLenType": value(i64) = (0) => Reserved,
        /// `[Tc, N, D]`, of the input's dtype. Rows past the last window get zeros.
        out "output": output(FLOAT),
    }
    lower: compress,
    reference: reference::compress,
    samples: reference::compress_samples,
}

entry_points! {
    /// The gradients of `aclnnNsaCompress`.
    ///
    /// Tokens that are in no window get zeros.
    struct CompressGrad, CompressGradValues;
    formula: "inputGrad[c * d + i, h] += weight[i, h] * outputGrad[c, h]\n\
              weightGrad[i, h] += outputGrad[c, h] . input[c * d + i, h]",
    versions {
        NSA_COMPRESS_GRAD = "aclnnNsaCompressGrad" in "aclnn_nsa_compress_grad.h";
    }
    parameters {
        /// `[Tc, N, D]`, of the input's dtype.
        grad "outputGrad": tensor(FLOAT),
        /// `[T, N, D]`.
        x "input": tensor(FLOAT),
        /// `[l, N]`, of the input's dtype.
        weight "weight": tensor(FLOAT),
        /// Where each sequence ends. A leading zero is an empty sequence.
        ends "actSeqLenOptional": value(Arc<[i64]>),
        /// l.
        window "compressBlockSize": value(usize),
        /// d, the tokens from one window to the next.
        stride "compressStride": value(usize),
        /// 0: the lengths are cumulative.
        length_type "actSeqLenType": value(i64) = (0) => Reserved,
        /// `TND`.
        layout "layoutOptional" mut: value(NsaLayout) = (NsaLayout::Tnd) => Reserved,
        /// Like the input.
        grad_x "inputGradOut": output(FLOAT),
        /// Like the weight.
        grad_weight "weightGradOut": output(FLOAT),
    }
    lower: compress_grad,
    reference: reference::compress_grad,
    samples: reference::compress_grad_samples,
}

entry_points! {
    /// Compresses the window that each sequence's last token has completed, from a paged cache.
    ///
    /// A sequence of L tokens has completed one if `L >= l` and d divides `L - l`. The others write nothing.
    struct CompressWithCache, CompressWithCacheValues;
    formula: "x[j] = input[blockTable[b, j / P], j % P]\n\
              outputCache[slotMapping[b], h] = sum(weight[i, h] * x[L - l + i, h] for i < l)",
    versions {
        NSA_COMPRESS_WITH_CACHE = "aclnnNsaCompressWithCache" in "aclnn_nsa_compress_with_cache.h";
    }
    parameters {
        /// `[pages, P, N, D]`.
        cache "input": tensor(FLOAT.any_strides()),
        /// `[l, N]`, of the input's dtype.
        weight "weight": tensor(FLOAT),
        /// `[B]`: the slot of each sequence that writes, or -1 to skip it. If two name one slot, the later wins.
        slots "slotMapping": tensor(INT32),
        /// Each sequence's own length, L.
        lengths "actSeqLenOptional": value(Arc<[i64]>),
        /// `[B, most pages]`: the pages of each sequence, in order.
        block_table "blockTableOptional": tensor(INT32),
        /// `TND`.
        layout "layoutOptional" mut: value(NsaLayout) = (NsaLayout::Tnd) => Reserved,
        /// l.
        window "compressBlockSize": value(usize),
        /// d, the tokens from one window to the next.
        stride "compressStride": value(usize),
        /// 1: the lengths are not cumulative.
        length_type "actSeqLenType": value(i64) = (1) => Reserved,
        /// P.
        page_size "pageBlockSize": value(usize),
        /// `[slots, N, D]`, of the input's dtype.
        pooled "outputCache" mut: updated(FLOAT.any_strides()),
    }
    lower: compress_with_cache,
    reference: reference::compress_with_cache,
    samples: reference::compress_with_cache_samples,
}

/// Checks the sequences of `x`, and a tensor that has a row for each of their windows.
fn check_windows(
    [x, weight]: [Operand; 2],
    ends: &[i64],
    [window, stride]: [usize; 2],
    (name, compressed): (&str, Operand),
) -> Result<()> {
    let [tokens, heads, size] = expect::axes("x", &x, ["T", "N", "D"])?;
    typed("weight", &weight, &[x.dtype()], &[window, heads])?;
    ensure!(stride > 0, Value, "stride", "1 or more", stride);
    let lengths = Lengths::packed("ends", ends, ends.len(), tokens)?;
    let last_starts = (0..ends.len()).filter_map(|sequence| lengths.of(sequence).len().checked_sub(window));
    let windows: usize = last_starts.map(|last| last / stride + 1).sum();
    let [rows, ..] = expect::axes(name, &compressed, ["Tc", "N", "D"])?;
    typed(name, &compressed, &[x.dtype()], &[rows.max(windows), heads, size])
}

fn compress<'a>(args: &Compress<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let Compress { x, weight, window, stride, out, .. } = *args;
    check_windows([x, weight], &args.ends, [window, stride], ("out", out))?;
    let ends = tensor_of(&args.ends, steps)?;
    steps.call(&WINDOW_POOL, args![x, weight, ends, stride, rows: out.shape()[0]], &[out])
}

fn compress_grad<'a>(args: &CompressGrad<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let CompressGrad { grad, x, weight, window, stride, grad_x, grad_weight, .. } = *args;
    check_windows([x, weight], &args.ends, [window, stride], ("grad", grad))?;
    like("grad_x", &grad_x, &x)?;
    like("grad_weight", &grad_weight, &weight)?;
    let ends = tensor_of(&args.ends, steps)?;
    steps.call(&WINDOW_POOL_BACKWARD, args![grad, x, weight, ends, stride], &[grad_x, grad_weight])
}

fn compress_with_cache<'a>(args: &CompressWithCache<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let CompressWithCache { cache, weight, slots, block_table, stride, pooled, .. } = *args;
    let [pages, _, heads, size] = expect::axes("cache", &cache, ["pages", "P", "N", "D"])?;
    expect::shape("cache", &cache, &[pages, args.page_size, heads, size])?;
    typed("weight", &weight, &[cache.dtype()], &[args.window, heads])?;
    let lengths = tensor_of(&args.lengths, steps)?;
    steps.call(&PAGED_WINDOW_POOL, args![cache, weight, block_table, lengths, pooled, slots, stride], &[])
}
