"""Native Sparse Attention as torch_npu calls it, against formulas in torch and their autograd."""

import itertools

import pytest
import torch
import torch_formulas as formulas
from test_cann import near, of, out, pytestmark  # noqa: F401
from torch import bfloat16, float16, float32, int32, uint8

import opwright
from opwright import cann

WINDOW, STRIDE, BLOCK = 32, 16, 64
HEADS, KV_HEADS, SIZE, VALUE_SIZE = 4, 2, 24, 16
SCALE = 0.3
DTYPES = [float16, bfloat16]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random(*shape, dtype=float32):
    return torch.randn(shape).to(dtype)


def ends_of(lengths):
    return list(itertools.accumulate(lengths))


def assert_matches(got, exact):
    """Within a few roundings of the largest element, as in the tests of the native gradients."""
    share = {float32: 2e-5, float16: 4e-3, bfloat16: 3e-2}[got.dtype]
    torch.testing.assert_close(got.double(), exact.double(), rtol=0, atol=share * float(exact.abs().max()))


def leaves(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def qkv(queries, keys, dtype):
    shapes = [(queries, HEADS, SIZE), (keys, KV_HEADS, SIZE), (keys, KV_HEADS, VALUE_SIZE)]
    return [random(*shape, dtype=dtype) for shape in shapes]


def scores_of(q, k):
    """`[heads, queries, keys]`."""
    return (
        torch.einsum("qhd,khd->hqk", q.double(), k.double().repeat_interleave(HEADS // KV_HEADS, 1)) * SCALE
    )


def weigh(p, v):
    return torch.einsum("hqk,khd->qhd", p, v.double().repeat_interleave(HEADS // KV_HEADS, 1))


def ranking(p, blocks, forced, count):
    """`[queries, kv_heads, count]`."""
    p = p.detach().unflatten(0, (KV_HEADS, -1)).sum(1)
    scores = p.new_zeros(*p.shape[:2], blocks)
    for j, a, b in itertools.product(range(blocks), range(BLOCK // STRIDE), range(WINDOW // STRIDE)):
        if (key := (j + 1) * BLOCK // STRIDE - a - b) < p.shape[2]:
            scores[..., j] += p[..., key]
    order = scores.masked_fill(forced, torch.inf).sort(descending=True, stable=True).indices
    return order[..., :count].transpose(0, 1).int()


def paged(lengths, page, dtype):
    """Pools of `[pages, page, kv_heads * D]`, their table, and each sequence's keys and values."""
    most = -(-max(lengths) // page)
    table = torch.randperm(len(lengths) * most).reshape(-1, most).int()
    pools = [random(table.numel(), page, KV_HEADS * size, dtype=dtype) for size in (SIZE, VALUE_SIZE)]
    sequences = [
        [pool[pages].flatten(0, 1)[:length].unflatten(1, (KV_HEADS, -1)) for pool in pools]
        for pages, length in zip(table, lengths, strict=True)
    ]
    for pages, length in zip(table, lengths, strict=True):
        pages[-(-length // page) :] = -1
    return pools, table, sequences


def in_layout(layout, tensor):
    return {"TND": tensor, "BSND": tensor[:, None], "BSH": tensor.flatten(1)[:, None]}[layout]


def compress_attention(q, k, v, count, **options):
    tokens, heads, _ = q.shape
    results = dict(
        softmaxMaxOut=out(tokens, heads, 8),
        softmaxSumOut=out(tokens, heads, 8),
        attentionOutOut=out(tokens, heads, v.shape[2], dtype=q.dtype),
        topkIndicesOut=out(tokens, k.shape[1], count, dtype=int32),
    )
    sizes = dict(compressBlockSize=WINDOW, compressStride=STRIDE, selectBlockSize=BLOCK, scaleValue=SCALE)
    options = sizes | dict(headNum=heads, inputLayout="TND", sparseMode=1, selectBlockCount=count) | options
    cann.nsa_compress_attention(q, k, v, **options, **results)
    return results.values()


def selected_options(q, blocks, q_ends, kv_ends, block=BLOCK):
    lengths = dict(actualSeqQLenOptional=q_ends, actualSeqKvLenOptional=kv_ends)
    sizes = dict(headNum=q.shape[1], selectedBlockSize=block, selectedBlockCount=blocks.shape[2])
    return lengths | sizes | dict(scaleValue=SCALE, inputLayout="TND", sparseMode=2)


def selected_attention(q, k, v, blocks, **options):
    top, total = out(*q.shape[:2], 8), out(*q.shape[:2], 8)
    result = out(*q.shape[:2], v.shape[2], dtype=q.dtype)
    outputs = dict(softmaxMaxOut=top, softmaxSumOut=total, attentionOut=result)
    cann.nsa_selected_attention(q, k, v, blocks, **options, **outputs)
    return result, top, total


def test_the_three_steps_on_numbers_worked_out_by_hand():
    values, compressed = of([1, 2, 3, 4, 5, 6]).reshape(6, 1, 1), out(5, 1, 1)
    sizes = dict(compressBlockSize=2, compressStride=1)
    cann.nsa_compress(values, of([[1], [10]]), [6], **sizes, output=compressed)
    near(compressed, [21, 32, 43, 54, 65])

    # With these probabilities the blocks score 0.5, 1.2 and 0.2.
    keys = of([0.1, 0.1, 0.2, 0.4, 0.2]).log().reshape(5, 1, 1)
    sizes |= dict(selectBlockSize=2, scaleValue=1.0)
    sizes |= dict(actualSeqQLenOptional=[1], actualCmpSeqKvLenOptional=[5], actualSelSeqKvLenOptional=[3])
    q = torch.ones(1, 1, 1)
    *_, result, blocks = compress_attention(q, keys, compressed, 2, **sizes)
    near(result, [48.5])
    near(blocks, [1, 0])
    near(list(compress_attention(q, keys, compressed, 4, **sizes))[3], [1, 0, 2, -1])

    options = selected_options(q, blocks, [1], [6], block=2)
    result, top, total = selected_attention(0 * q, values, values, blocks, **options)
    near(result, [2.5])
    near(top, [0] * 8)
    near(total, [4] * 8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_compression_and_its_gradient(dtype):
    ends = ends_of([0, 100, 31, 160])
    x, weight = random(ends[-1], 3, SIZE, dtype=dtype), random(WINDOW, 3, dtype=dtype)
    sizes = dict(compressBlockSize=WINDOW, compressStride=STRIDE, actSeqLenType=0, layoutOptional="TND")
    result = out(5 + 9, 3, SIZE, dtype=dtype)
    cann.nsa_compress(x, weight, ends, **sizes, output=result)
    inputs = leaves(x, weight)
    exact = formulas.window_pool(*inputs, torch.tensor(ends), STRIDE, len(result))
    assert_matches(result, exact.detach())

    grad, grad_x, grad_weight = torch.randn_like(result), torch.empty_like(x), torch.empty_like(weight)
    cann.nsa_compress_grad(grad, x, weight, ends, **sizes, inputGradOut=grad_x, weightGradOut=grad_weight)
    for got, wanted in zip((grad_x, grad_weight), torch.autograd.grad(exact, inputs, grad), strict=True):
        assert_matches(got, wanted)
    assert not grad_x[96:131].any()
    with pytest.raises(ValueError, match=r"output: expected the shape \[14, 3, 24\]"):
        cann.nsa_compress(x, weight, ends, **sizes, output=result[1:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_a_completed_window_is_written_to_the_cache(dtype):
    # The last window spans two pages.
    lengths, page = [31, 32, 43, 80], 64
    (pool, _), table, sequences = paged(lengths, page, dtype)
    weight, cache = random(WINDOW, KV_HEADS, dtype=dtype), out(5, KV_HEADS, SIZE, dtype=dtype)
    options = dict(blockTableOptional=table, compressBlockSize=WINDOW, compressStride=STRIDE, actSeqLenType=1)
    options |= dict(layoutOptional="TND", pageBlockSize=page, outputCache=cache)
    pool = pool.unflatten(2, (KV_HEADS, -1))
    cann.nsa_compress_with_cache(pool, weight, of([0, 4, 2, 1], int32), lengths, **options)
    for sequence, slot in [(1, 4), (3, 1)]:
        assert_matches(cache[slot], (sequences[sequence][0][-WINDOW:].double() * weight[..., None]).sum(0))
    assert (cache[[0, 2, 3]] == 77).all()
    with pytest.raises(ValueError, match="slotMapping: expected a slot below 5"):
        cann.nsa_compress_with_cache(pool, weight, of([0, 5, 2, 1], int32), lengths, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_over_compressed_keys_ranks_blocks_and_feeds_the_usual_backward_pass(dtype):
    queries, keys, blocks, count = [37, 20], [45, 30], [12, 8], 5
    q, k, v = qkv(sum(queries), sum(keys), dtype)
    hidden = torch.ones(37, 45, dtype=uint8).triu(1)
    forced = torch.eye(37, 12, dtype=uint8).index_fill(1, torch.tensor(0), 1)
    q_ends, kv_ends = ends_of(queries), ends_of(keys)
    options = dict(attenMaskOptional=hidden, actualSeqQLenOptional=q_ends)
    lengths = dict(actualCmpSeqKvLenOptional=kv_ends, actualSelSeqKvLenOptional=ends_of(blocks))
    top, total, result, chosen = compress_attention(
        q, k, v, count, topkMaskOptional=forced, **options, **lengths
    )

    inputs, exact, tops, totals, rankings = leaves(q, k, v), [], [], [], []
    parts = (tensor.split(sizes) for tensor, sizes in zip(inputs, (queries, keys, keys), strict=True))
    for own_q, own_k, own_v, own_blocks in zip(*parts, blocks, strict=True):
        scores = scores_of(own_q, own_k).masked_fill(hidden[: len(own_q), : len(own_k)].bool(), -torch.inf)
        exact.append(weigh(scores.softmax(-1), own_v))
        tops.append(scores.amax(-1).flatten())
        totals.append((scores - scores.amax(-1, keepdim=True)).exp().sum(-1).flatten())
        rankings.append(
            ranking(scores.softmax(-1), own_blocks, forced[: len(own_q), :own_blocks].bool(), count)
        )
    assert_matches(result, torch.cat(exact).detach())
    assert torch.equal(chosen, torch.cat(rankings))
    for got, wanted in [(top, tops), (total, totals)]:
        assert_matches(got.reshape(-1, 8), torch.cat(wanted).detach()[:, None].expand(-1, 8))

    grad, gradients = torch.randn_like(result), [torch.empty_like(tensor) for tensor in (q, k, v)]
    options |= dict(softmaxMaxOptional=top, softmaxSumOptional=total, attentionInOptional=result)
    options |= dict(actualSeqKvLenOptional=kv_ends, scaleValue=SCALE, headNum=HEADS, inputLayout="TND")
    options |= dict(zip(("dqOut", "dkOut", "dvOut"), gradients, strict=True))
    cann.flash_attention_unpadding_score_grad(q, k, v, grad, sparseMode=1, **options)
    for got, wanted in zip(gradients, torch.autograd.grad(torch.cat(exact), inputs, grad), strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_decoding_over_compressed_keys_keeps_the_first_block_and_the_last_two(layout):
    lengths, page, count = [70, 37, 128], 16, 7
    pools, table, sequences = paged(lengths, page, float16)
    q = random(3, HEADS, SIZE, dtype=float16)
    result, chosen = out(3, HEADS, VALUE_SIZE, dtype=float16), out(3, KV_HEADS, count, dtype=int32)
    cann.nsa_compress_attention_infer(
        in_layout(layout, q),
        *pools,
        blockTableOptional=table.repeat(2, 1),
        actualCmpKvSeqLenOptional=[*lengths, -1],
        numHeads=HEADS,
        numKeyValueHeads=KV_HEADS,
        selectBlockSize=BLOCK,
        selectBlockCount=count,
        compressBlockSize=WINDOW,
        compressBlockStride=STRIDE,
        scaleValue=SCALE,
        layoutOptional=layout,
        pageBlockSize=page,
        sparseMode=0,
        output=in_layout(layout, result),
        topKOutput=in_layout(layout, chosen),
    )
    for index, ((k, v), blocks) in enumerate(zip(sequences, [18, 10, 33], strict=True)):
        p = scores_of(q[index, None], k).softmax(-1)
        assert_matches(result[index], weigh(p, v)[0])
        kept = torch.isin(torch.arange(blocks), torch.tensor([0, blocks - 2, blocks - 1]))
        assert torch.equal(chosen[index], ranking(p, blocks, kept, count)[0])


def random_lists(tokens, keys, count):
    return torch.rand(tokens, KV_HEADS, -(-keys // BLOCK)).argsort()[..., :count].int()


@pytest.mark.parametrize("dtype", DTYPES)
def test_selected_attention_hides_nothing_in_its_blocks_in_either_pass(dtype):
    queries, keys = [70, 9], [320, 200]
    q, k, v = qkv(sum(queries), sum(keys), dtype)
    blocks = torch.cat([random_lists(*lengths, 3) for lengths in zip(queries, keys, strict=True)])
    ends = ends_of(queries), ends_of(keys)
    options = selected_options(q, blocks, *ends)
    result, top, total = selected_attention(q, k, v, blocks, **options)
    inputs = leaves(q, k, v)
    exact, lse = formulas.block_sparse_attention(
        *inputs, *map(torch.tensor, ends), blocks, BLOCK, False, SCALE, True
    )
    assert_matches(result, exact.detach())
    assert_matches(top + total.log(), lse.detach()[..., None].expand(-1, -1, 8))

    grad, gradients = torch.randn_like(result), [torch.empty_like(tensor) for tensor in (q, k, v)]
    outputs = dict(zip(("dqOut", "dkOut", "dvOut"), gradients, strict=True))
    cann.nsa_selected_attention_grad(q, k, v, result, grad, top, total, blocks, **options, **outputs)
    for got, wanted in zip(gradients, torch.autograd.grad(exact, inputs, grad), strict=True):
        assert_matches(got, wanted)

    with pytest.raises(ValueError, match=r"attenMaskOptional: .* not supported"):
        selected_attention(q, k, v, blocks, attenMaskOptional=torch.zeros(70, 320, dtype=uint8), **options)
    blocks[-1, 1, 2] = 4
    with pytest.raises(
        ValueError, match=r"topkIndices: expected a block below its sequence's 4.* at \[78, 1, 2\]"
    ):
        selected_attention(q, k, v, blocks, **options)


@pytest.mark.parametrize("layout", ["TND", "BSND", "BSH"])
def test_decoding_over_selected_blocks_ends_a_list_at_minus_one(layout):
    lengths, page = [82, 300], 48
    pools, table, sequences = paged(lengths, page, bfloat16)
    q, result = random(2, HEADS, SIZE, dtype=bfloat16), out(2, HEADS, VALUE_SIZE, dtype=bfloat16)
    cann.nsa_selected_attention_infer(
        in_layout(layout, q),
        *(pool.unflatten(2, (KV_HEADS, -1)) if layout == "BSND" else pool for pool in pools),
        of([[[1, 0, -1], [1, -1, 0]], [[4, 0, 2], [3, -1, 99]]], int32),
        blockTableOptional=table.repeat(2, 1),
        actualKvSeqLenOptional=[*lengths, -1],
        layoutOptional=layout,
        numHeads=HEADS,
        numKeyValueHeads=KV_HEADS,
        selectBlockSize=BLOCK,
        selectBlockCount=3,
        pageBlockSize=page,
        scaleValue=SCALE,
        sparseMode=0,
        output=in_layout(layout, result),
    )
    for index, ((k, v), lists) in enumerate(zip(sequences, [[[0, 1], [1]], [[0, 2, 4], [3]]], strict=True)):
        seen = torch.stack([torch.isin(torch.arange(len(k)) // BLOCK, torch.tensor(one)) for one in lists])
        scores = scores_of(q[index, None], k).masked_fill(~seen.repeat_interleave(2, 0)[:, None], -torch.inf)
        assert_matches(result[index], weigh(scores.softmax(-1), v)[0])


def test_one_block_of_a_vast_sequence_costs_one_block():
    keys = 1 << 30
    k, v = (one.expand(keys, -1, -1) for one in qkv(0, 1, float32)[1:])
    blocks = torch.full((1, KV_HEADS, 1), keys // BLOCK - 1)
    result = opwright.block_sparse_attention(
        random(1, HEADS, SIZE), k, v, of([1], int32), of([keys], int32), blocks, BLOCK
    )
    assert_matches(result, v[:1].repeat_interleave(HEADS // KV_HEADS, 1))
