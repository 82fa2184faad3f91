"""CANN's attention as torch_npu, MindSpeed, vllm-ascend and SGLang call it, against formulas in torch."""

import math

import pytest
import torch
from test_cann import of, out, pytestmark  # noqa: F401
from torch import bfloat16, float32, int8, int32, uint8

from opwright import cann

TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
SCALE = 0.1
SLOPES = of([0.25, 0.03])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(got, right):
    # bf16 rounds the queries, the probabilities and the results, each by up to 2^-8.
    share = 1e-5 if got.dtype == float32 else 3 / 256
    assert got.shape == right.shape
    assert (got - right).abs().max() <= share * right.abs().max()


def attend(q, k, v, bias=0.0):
    """One sequence of `[S, heads, D]`, in f64."""
    q, k, v = (tensor.double().transpose(0, 1) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(len(q) // len(tensor), 0) for tensor in (k, v))
    return ((q @ k.mT * SCALE + bias).softmax(-1) @ v).transpose(0, 1)


def distances(queries, keys):
    """`j - i`."""
    return torch.arange(keys) - torch.arange(queries)[:, None]


def causal(queries, keys, offset):
    return torch.zeros(queries, keys).masked_fill(distances(queries, keys) > offset, -math.inf)


def check_training(q_ends, kv_ends, bias, pse=None, *, packed, **options):
    """Both passes, with torch_npu's placeholders. `bias(b, Sq, Skv)` is what the scaled scores should get."""
    q, dy = torch.randn(2, max(q_ends), 2, 8)
    k, v = torch.randn(2, max(kv_ends), 1, 8)
    result, dq, dk, dv = map(torch.empty_like, (q, q, k, v))
    dpse = out(0) if pse is None else out(*pse.shape)
    if packed:
        forward, backward = cann.flash_attention_var_len_score, cann.flash_attention_unpadding_score_grad
        options |= dict(inputLayout="TND", actualSeqQLenOptional=q_ends, actualSeqKvLenOptional=kv_ends)
        top, total = out(2, len(q), 2, 8)
    else:
        forward, backward = cann.flash_attention_score_v2, cann.flash_attention_score_grad_v2
        options |= dict(inputLayout="SBH")
        top, total = out(2, 1, 2, len(q), 8)

    def lay(*tensors):
        return [tensor if packed else tensor.view(len(tensor), 1, -1) for tensor in tensors]

    options |= dict(scaleValue=SCALE, headNum=2, prefixOptional=[], innerPrecise=0)
    outputs = dict(
        softmaxMaxOut=top, softmaxSumOut=total, softmaxOutOut=out(0), attentionOutOut=lay(result)[0]
    )
    forward(*lay(q, k, v), realShiftOptional=pse, **outputs, **options)
    saved = dict(softmaxMaxOptional=top, softmaxSumOptional=total, attentionInOptional=lay(result)[0])
    gradients = dict(zip(["dqOut", "dkOut", "dvOut"], lay(dq, dk, dv), strict=True), dpseOut=dpse)
    backward(
        *lay(q, k, v, dy), pseShiftOptional=pse, softmaxInOptional=out(0), **saved, **gradients, **options
    )

    q, k, v = (tensor.double().requires_grad_() for tensor in (q, k, v))
    parts = []
    for b, (q_end, kv_end) in enumerate(zip(q_ends, kv_ends, strict=True)):
        queries, keys = slice([0, *q_ends][b], q_end), slice([0, *kv_ends][b], kv_end)
        if len(q[queries]):
            parts.append(attend(q[queries], k[keys], v[keys], bias(b, len(q[queries]), len(k[keys]))))
    expected = torch.cat(parts)
    expected.backward(dy.double())
    for got, right in [(result, expected), (dq, q.grad), (dk, k.grad), (dv, v.grad)]:
        close(got, right)
    return dpse


@pytest.mark.parametrize("rows", [1, 70])
def test_a_bias_that_is_learnt_gets_its_gradient(rows):
    pse = torch.randn(1, 2, rows, 300)
    learnt = pse.double().requires_grad_()
    rule = dict(attenMaskOptional=TEMPLATE, sparseMode=3, packed=False)
    dpse = check_training([70], [300], lambda *_: learnt[0] * SCALE + causal(70, 300, 230), pse, **rule)
    close(dpse, learnt.grad)


@pytest.mark.parametrize("pse_type", [2, 3])
@pytest.mark.parametrize(("q_start", "kv_start", "mask"), [(210, 0, None), (0, 70, None), (70, 70, TEMPLATE)])
def test_slopes_make_alibi_between_the_positions_of_a_ring(pse_type, q_start, kv_start, mask):
    def bias(_, queries, keys):
        distance = (distances(queries, keys) + kv_start - q_start).abs().double()
        alibi = -SLOPES[:, None, None] * (distance.sqrt() if pse_type == 3 else distance)
        return alibi if mask is None else alibi + causal(queries, keys, keys - queries)

    starts = dict(qStartIdxOptional=[q_start], kvStartIdxOptional=[kv_start])
    rule = dict(attenMaskOptional=mask, sparseMode=0 if mask is None else 3, preTokens=70, nextTokens=0)
    dpse = check_training([70], [210], bias, SLOPES, packed=False, pseType=pse_type, **starts, **rule)
    assert dpse.isnan().all()


@pytest.mark.parametrize(("ends", "packed"), [([1030], False), ([0, 40, 41, 250, 0, 0], True)])
def test_the_last_rows_of_alibi_stand_for_all(ends, packed):
    def bias(_, queries, keys):
        return SLOPES[:, None, None] * distances(queries, keys) * SCALE + causal(queries, keys, 0)

    pse = -(SLOPES[:, None, None] * distances(1030, 1030)).abs()[None, :, -1024:]
    check_training(ends, ends, bias, pse, packed=packed, attenMaskOptional=TEMPLATE, sparseMode=2)
    with pytest.raises(ValueError, match="realShiftOptional: expected a causal rule"):
        check_training(ends, ends, bias, pse, packed=packed)


def test_modes_7_and_8_finish_a_causal_sequence_that_was_cut_between_devices():
    # The first two queries of four over six keys, and the last three of five over four keys.
    rule = dict(packed=True, attenMaskOptional=TEMPLATE, preTokens=6)
    check_training(
        [3, 5], [3, 9], lambda b, *sizes: causal(*sizes, [0, 2][b]), sparseMode=7, nextTokens=-2, **rule
    )
    offsets = [2, 0, 0]
    check_training(
        [3, 8, 12],
        [4, 11, 13],
        lambda b, *sizes: causal(*sizes, offsets[b]),
        sparseMode=8,
        nextTokens=1,
        **rule,
    )


@pytest.mark.parametrize("mask", [torch.empty(0, dtype=uint8), torch.tensor(1.0)])
@pytest.mark.parametrize("mode", [0, 1])
def test_a_placeholder_for_a_full_mask_hides_nothing(mask, mode):
    rule = dict(attenMaskOptional=mask, sparseMode=mode, preTokens=65536, nextTokens=0)
    check_training([5], [7], lambda *_: 0.0, packed=False, **rule)
    q, k, v = torch.randn(3, 5, 2, 8).bfloat16()
    result = torch.empty_like(q)
    lengths = dict(actualSeqLengthsOptional=[5], actualSeqLengthsKvOptional=[5])
    unused = dict(blockSize=128, keyAntiquantMode=3, queryQuantMode=3, softmaxLse=out(5, dtype=bfloat16))
    fused(q, k, v, result, "TND", numHeads=2, **rule, **lengths, **unused)
    close(result, attend(q, k, v))


def fused(q, k, v, result, layout, **options):
    cann.fused_infer_attention_score_v4(
        q, [k], [v], inputLayout=layout, scaleValue=SCALE, attentionOut=result, **options
    )


def test_calls_with_no_tokens_succeed():
    none, statistics = out(0, 2, 8), out(0, 2, 8)
    cann.flash_attention_var_len_score(
        none,
        none,
        none,
        dropMaskOptional=out(0, dtype=uint8),
        actualSeqQLenOptional=[0],
        actualSeqKvLenOptional=[0],
        scaleValue=SCALE,
        keepProb=0.9,
        headNum=2,
        inputLayout="TND",
        softmaxMaxOut=statistics,
        softmaxSumOut=statistics,
        attentionOutOut=none,
    )
    q, pool = out(0, 2, 8, dtype=bfloat16), out(3, 4, 16, dtype=int8)
    empty = dict(
        actualSeqLengthsOptional=[], actualSeqLengthsKvOptional=[], blockTableOptional=out(0, dtype=int32)
    )
    fused(q, pool, pool, q, "TND", numHeads=2, softmaxLseFlag=True, softmaxLse=out(0), **empty)
    with pytest.raises(ValueError, match="attentionOut"):
        fused(q, pool, pool, out(1, 2, 8, dtype=bfloat16), "TND", numHeads=2, **empty)


PAGE = 128
# The last sequence only pads the batch of a graph, and the table has a row more.
LENGTHS = [700, 3, 129, 0]
TABLE = of([[8, 2, 3, 0, 7, 5], [1, -1, -1, -1, -1, -1], [6, 4, -1, -1, -1, -1], [0] * 6, [0] * 6], int32)
PAGES = dict(blockTableOptional=TABLE, blockSize=PAGE, actualSeqLengthsKvOptional=LENGTHS)


def nz(pool):
    """`[pages, PAGE, heads, D]` as `[pages, heads, D / c, PAGE, c]`."""
    return pool.unflatten(-1, (-1, 32 // pool.element_size())).permute(0, 2, 3, 1, 4).contiguous()


def heads_first(pool):
    return pool.transpose(1, 2)


def attend_to_pages(q, keys, values):
    """For a `q` of `[B, Sq, heads, D]`, whose queries are the last tokens."""
    results = torch.zeros(*q.shape[:-1], values.shape[-1], dtype=torch.float64)
    for b, length in enumerate(LENGTHS[:-1]):
        k, v = (pool[TABLE[b]].flatten(0, 1)[:length] for pool in (keys, values))
        results[b] = attend(q[b], k, v, causal(q.shape[1], length, length - q.shape[1]))
    return results


@pytest.mark.parametrize("store", [heads_first, nz])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (4, 2), (32, 2)])
def test_latent_decoding_reads_one_pool_as_keys_and_values_beside_another_of_rope(store, heads, queries):
    q, joined = torch.randn(4, queries, heads, 576).bfloat16(), torch.randn(9, PAGE, 1, 576).bfloat16()
    latents, rope = store(joined[..., :512].contiguous()), store(joined[..., 512:].contiguous())
    options = dict(keyRopeOptional=rope, numHeads=heads, numKeyValueHeads=1, **PAGES)
    if queries == 1:
        result = out(heads, 4, 1, 512, dtype=bfloat16)
        fused(q[..., :512], latents, latents, result, "BSND_NBSD", queryRopeOptional=q[..., 512:], **options)
    else:
        result, packed = out(heads, 8, 512, dtype=bfloat16), q.flatten(0, 1)
        options |= dict(actualSeqLengthsOptional=[2, 4, 6], attenMaskOptional=TEMPLATE, sparseMode=3)
        fused(
            packed[..., :512],
            latents,
            latents,
            result,
            "TND_NTD",
            queryRopeOptional=packed[..., 512:],
            **options,
        )
    close(
        result.view(heads, 4, queries, 512).permute(1, 2, 0, 3), attend_to_pages(q, joined, joined[..., :512])
    )


@pytest.mark.parametrize("heads", [8, 32])
def test_a_latent_query_of_i8_shares_its_scales_with_its_rope_features(heads):
    q, q_rope = torch.randn(4, 1, heads, 512), torch.randn(4, 1, heads, 64)
    codes, rope = (
        torch.randint(-127, 128, (9, PAGE, 1, 512), dtype=int8),
        torch.randn(9, PAGE, 1, 64).bfloat16(),
    )
    cache_scale, q_scale = of([0.01]), q.abs().amax(-1, keepdim=True) / 127
    q_codes = (q / q_scale).round().to(int8)
    shared_rope = (q_rope / q_scale / cache_scale).bfloat16()
    result, pool = out(4, 1, heads, 512, dtype=bfloat16), nz(codes)
    scales = dict(keyAntiquantScaleOptional=cache_scale, valueAntiquantScaleOptional=cache_scale)
    scales |= dict(dequantScaleQueryOptional=q_scale.squeeze(-1), queryQuantMode=3)
    ropes = dict(queryRopeOptional=shared_rope, keyRopeOptional=nz(rope))
    fused(q_codes, pool, pool, result, "BSND", numHeads=heads, numKeyValueHeads=1, **scales, **ropes, **PAGES)

    latents = codes * cache_scale
    queries = torch.cat([q_codes * q_scale, shared_rope * q_scale * cache_scale], -1)
    close(result, attend_to_pages(queries, torch.cat([latents, rope], -1), latents))


@pytest.mark.parametrize("store", [lambda pool: pool.flatten(2), nz])
@pytest.mark.parametrize("mode", [0, 5])
def test_pages_of_i8_have_scales_for_each_feature_or_each_slot(store, mode):
    q, codes = torch.randn(4, 1, 4, 64).bfloat16(), torch.randint(-127, 128, (2, 9, PAGE, 2, 64), dtype=int8)
    if mode == 0:
        scales = (torch.rand(2, 1, 1, 2, 64) / 100).bfloat16()
        given = scales.transpose(2, 3)
    else:
        scales = torch.rand(2, 9, PAGE, 2, 1) / 100
        given = scales.squeeze(-1).mT
    result = torch.empty_like(q)
    options = dict(keyAntiquantScaleOptional=given[0], valueAntiquantScaleOptional=given[1], **PAGES)
    options |= dict(keyAntiquantMode=mode, valueAntiquantMode=mode, numHeads=4, numKeyValueHeads=2)
    fused(q, store(codes[0]), store(codes[1]), result, "BSND", **options)
    close(result, attend_to_pages(q, *(codes * scales.double())))
