"""Native Sparse Attention, with the heads and the blocks of its paper."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright import cann

from .case import Case, empty, random

HEADS, KV_HEADS, SIZE, VALUE_SIZE = 64, 4, 192, 128
WINDOW, STRIDE, BLOCK, COUNT, PAGE = 32, 16, 64, 16, 128
SCALE = SIZE**-0.5
Options = dict[str, Any]
WINDOWS: Options = {"compressBlockSize": WINDOW, "compressStride": STRIDE}


def ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def qkv(queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    return random(queries, HEADS, SIZE), random(keys, KV_HEADS, SIZE), random(keys, KV_HEADS, VALUE_SIZE)


def pages(batch: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Both caches, and a shuffled block table."""
    count = batch * length // PAGE
    table = torch.randperm(count, dtype=torch.int32).view(batch, -1)
    return random(count, PAGE, KV_HEADS, SIZE), random(count, PAGE, KV_HEADS, VALUE_SIZE), table


def lists(tokens: int, keys: int) -> Tensor:
    return torch.rand(tokens, KV_HEADS, keys // BLOCK).argsort()[..., :COUNT].int().contiguous()


def twice(*shape: int, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor]:
    return empty(*shape, dtype=dtype), empty(*shape, dtype=dtype)


def compression() -> Iterator[Case]:
    length = 16384
    ends, rows = [length, 2 * length], 2 * ((length - WINDOW) // STRIDE + 1)
    x, weight, native_ends = random(2 * length, KV_HEADS, SIZE), random(WINDOW, KV_HEADS), ints(*ends)
    out, sizes = twice(rows, KV_HEADS, SIZE), f"2 x {length} tokens, {KV_HEADS} heads of {SIZE}"
    yield Case(
        "aclnnNsaCompress",
        sizes,
        lambda: cann.nsa_compress(x, weight, ends, **WINDOWS, output=out[0]),
        lambda: opwright.window_pool(x, weight, native_ends, STRIDE, rows, out=out[1]),
        [out],
    )
    grad, of_x, of_weight = random(rows, KV_HEADS, SIZE), twice(*x.shape), twice(*weight.shape)
    yield Case(
        "aclnnNsaCompressGrad",
        sizes,
        lambda: cann.nsa_compress_grad(
            grad, x, weight, ends, **WINDOWS, inputGradOut=of_x[0], weightGradOut=of_weight[0]
        ),
        lambda: opwright.window_pool_backward(
            grad, x, weight, native_ends, STRIDE, out=(of_x[1], of_weight[1])
        ),
        [of_x, of_weight],
    )


def compression_with_cache() -> Case:
    batch, length = 128, 256
    cache, _, table = pages(batch, length)
    weight, pooled = random(WINDOW, KV_HEADS), twice(batch, KV_HEADS, SIZE)
    slots, lengths = torch.randperm(batch, dtype=torch.int32), [length] * batch
    native_lengths = ints(*lengths)
    options: Options = WINDOWS | {"pageBlockSize": PAGE, "outputCache": pooled[0]}
    return Case(
        "aclnnNsaCompressWithCache",
        f"{batch} sequences, {KV_HEADS} heads of {SIZE}",
        lambda: cann.nsa_compress_with_cache(cache, weight, slots, lengths, table, **options),
        lambda: opwright.paged_window_pool(cache, weight, table, native_lengths, pooled[1], slots, STRIDE),
        [pooled],
    )


def compress_attention() -> Case:
    # The last queries of a long sequence.
    queries, keys = 256, 1023
    q, k, v = qkv(queries, keys)
    positions = torch.arange(queries) + (keys + 1) * STRIDE - queries
    visible = torch.arange(keys) * STRIDE + WINDOW - 1 <= positions[:, None]
    hidden, blocks = ~visible, -(-keys * STRIDE // BLOCK)
    out, chosen = twice(queries, HEADS, VALUE_SIZE), twice(queries, KV_HEADS, COUNT, dtype=torch.int32)
    top, total = twice(queries, HEADS, 8, dtype=torch.float32)
    lse, q_ends, kv_ends = empty(1, HEADS, queries, dtype=torch.float32), ints(queries), ints(keys)
    options: Options = WINDOWS | {"selectBlockSize": BLOCK, "selectBlockCount": COUNT, "scaleValue": SCALE}
    options |= {"actualSeqQLenOptional": [queries], "actualCmpSeqKvLenOptional": [keys]}
    options |= {"actualSelSeqKvLenOptional": [blocks], "attenMaskOptional": hidden, "headNum": HEADS}
    options |= {"softmaxMaxOut": top, "softmaxSumOut": total, "attentionOutOut": out[0]}
    dense_q, dense_k, dense_v, dense_out = (tensor.transpose(0, 1)[None] for tensor in (q, k, v, out[1]))

    def native() -> None:
        opwright.attention(dense_q, dense_k, dense_v, visible, return_lse=True, out=(dense_out, lse))
        opwright.top_blocks(
            q, k, lse[0].T, q_ends, kv_ends, WINDOW, STRIDE, BLOCK, COUNT, hidden=hidden, out=chosen[1]
        )

    return Case(
        "aclnnNsaCompressAttention",
        f"{queries} queries, {keys} compressed keys, {HEADS}/{KV_HEADS} heads",
        lambda: cann.nsa_compress_attention(q, k, v, **options, topkIndicesOut=chosen[0]),
        native,
        [out, chosen],
    )


def decoding_options(table: Tensor) -> Options:
    options = {"numHeads": HEADS, "numKeyValueHeads": KV_HEADS, "scaleValue": SCALE, "layoutOptional": "TND"}
    sizes = {"selectBlockSize": BLOCK, "selectBlockCount": COUNT, "pageBlockSize": PAGE}
    return {**options, **sizes, "blockTableOptional": table}


def compress_attention_infer() -> Case:
    batch, length = 16, 2048
    q, (k, v, table) = random(batch, HEADS, SIZE), pages(batch, length)
    out, chosen = twice(batch, HEADS, VALUE_SIZE), twice(batch, KV_HEADS, COUNT, dtype=torch.int32)
    lse, lengths = empty(batch, HEADS, dtype=torch.float32), ints(*[length] * batch)
    options: Options = decoding_options(table) | {"compressBlockSize": WINDOW, "compressBlockStride": STRIDE}
    options |= {"actualCmpKvSeqLenOptional": [length] * batch, "output": out[0], "topKOutput": chosen[0]}
    flat_k, flat_v = k.flatten(2), v.flatten(2)

    def native() -> None:
        opwright.paged_attention(q, k, v, table, lengths, return_lse=True, out=(out[1], lse))
        opwright.paged_top_blocks(
            q, k, lse, table, lengths, WINDOW, STRIDE, BLOCK, COUNT, keep_first=1, keep_last=2, out=chosen[1]
        )

    return Case(
        "aclnnNsaCompressAttentionInfer",
        f"{batch} x {length} compressed keys, {HEADS}/{KV_HEADS} heads",
        lambda: cann.nsa_compress_attention_infer(q, flat_k, flat_v, **options),
        native,
        [out, chosen],
    )


def selected_attention() -> Iterator[Case]:
    queries, keys = 128, 4096
    (q, k, v), blocks = qkv(queries, keys), lists(queries, keys)
    out, (top, total) = twice(queries, HEADS, VALUE_SIZE), twice(queries, HEADS, 8, dtype=torch.float32)
    lse, batch = empty(queries, HEADS, dtype=torch.float32), (ints(queries), ints(keys), blocks, BLOCK)
    options: Options = {"actualSeqQLenOptional": [queries], "actualSeqKvLenOptional": [keys]}
    options |= {
        "scaleValue": SCALE,
        "headNum": HEADS,
        "selectedBlockSize": BLOCK,
        "selectedBlockCount": COUNT,
    }
    sizes = f"{queries} queries, {COUNT} blocks of {keys} keys, {HEADS}/{KV_HEADS} heads"
    yield Case(
        "aclnnNsaSelectedAttention",
        sizes,
        lambda: cann.nsa_selected_attention(
            q, k, v, blocks, **options, softmaxMaxOut=top, softmaxSumOut=total, attentionOut=out[0]
        ),
        lambda: opwright.block_sparse_attention(q, k, v, *batch, return_lse=True, out=(out[1], lse)),
        [out],
    )
    # The case above has run by now, and left what this one reads.
    grad, of_q, of_k, of_v = random(*out[0].shape), twice(*q.shape), twice(*k.shape), twice(*v.shape)
    gradients: Options = options | {"dqOut": of_q[0], "dkOut": of_k[0], "dvOut": of_v[0]}
    yield Case(
        "aclnnNsaSelectedAttentionGrad",
        sizes,
        lambda: cann.nsa_selected_attention_grad(q, k, v, out[0], grad, top, total, blocks, **gradients),
        lambda: opwright.block_sparse_attention_backward(
            grad, q, k, v, out[1], lse, *batch, out=(of_q[1], of_k[1], of_v[1])
        ),
        [of_q, of_k, of_v],
    )


def selected_attention_infer() -> Case:
    batch, length = 16, 8192
    q, (k, v, table), blocks = random(batch, HEADS, SIZE), pages(batch, length), lists(batch, length)
    out, lengths = twice(batch, HEADS, VALUE_SIZE), ints(*[length] * batch)
    options: Options = decoding_options(table) | {
        "actualKvSeqLenOptional": [length] * batch,
        "output": out[0],
    }
    flat_k, flat_v = k.flatten(2), v.flatten(2)
    return Case(
        "aclnnNsaSelectedAttentionInfer",
        f"{batch} x {COUNT} blocks of {length} keys, {HEADS}/{KV_HEADS} heads",
        lambda: cann.nsa_selected_attention_infer(q, flat_k, flat_v, blocks, **options),
        lambda: opwright.paged_block_sparse_attention(q, k, v, table, lengths, blocks, BLOCK, out=out[1]),
        [out],
    )


def cases() -> Iterator[Case]:
    yield from compression()
    yield compression_with_cache()
    yield compress_attention()
    yield compress_attention_infer()
    yield from selected_attention()
    yield selected_attention_infer()
