"""MLA's prologue, the rotations with it and the products that follow, against transformers and torch."""

import pytest
import torch
from test_cann import near, of, out
from torch import bfloat16, float16, float32, int8, int32, int64
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Attention,
    DeepseekV3RotaryEmbedding,
    apply_rotary_pos_emb_interleave,
)

import opwright
from opwright import cann

pytestmark = pytest.mark.skipif("aclnnAdd" not in opwright._native.OPERATORS, reason="built without cann")

UNQUANTISED = {"weightQuantMode": 0, "kvCacheQuantMode": 0, "queryQuantMode": 0}


def half(values):
    return of(values, float16)


@torch.no_grad()
@pytest.mark.parametrize(("compressed", "interleaved"), [(24, True), (None, False)])
def test_the_native_prologue_feeds_both_attentions_as_transformers_does(compressed, interleaved):
    heads, plain, rotary, latent, tokens = 3, 16, 8, 20, 11
    sizes = {"qk_nope_head_dim": plain, "qk_rope_head_dim": rotary, "kv_lora_rank": latent, "v_head_dim": 10}
    config = DeepseekV3Config(
        hidden_size=40,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=compressed,
        rope_interleave=interleaved,
        attn_implementation="eager",
        **sizes,
    )
    torch.manual_seed(0)
    module, x = DeepseekV3Attention(config, 0), torch.randn(1, tokens, 40)
    cos, sin = DeepseekV3RotaryEmbedding(config)(x, torch.arange(tokens)[None])
    expected = module(x, (cos, sin), torch.full((tokens, tokens), -torch.inf).triu(1))[0][0]

    key, value = module.kv_b_proj.weight.view(heads, -1, latent).split([plain, 10], 1)
    cache, table, lengths = torch.zeros(2, 8, latent + rotary), of([[0, 1]], int32), of([tokens], int32)
    low_rank = {"q_down": module.q_a_proj.weight, "q_norm": module.q_a_layernorm.weight} if compressed else {}
    weights = (module.q_b_proj if compressed else module.q_proj).weight, module.kv_a_proj_with_mqa.weight
    given = (x[0], *weights, module.kv_a_layernorm.weight, cos[0], sin[0], cache, torch.arange(tokens), heads)
    options = {"q_ends": lengths, "causal": True, "scale": module.scaling}

    q = opwright.mla_prologue(*given, interleaved=interleaved, **low_rank)
    attended = opwright.latent_attention(q, cache, key.mT, value, table, lengths, **options)
    torch.testing.assert_close(module.o_proj(attended.flatten(1)), expected)

    q = opwright.mla_prologue(*given, key_weight=key.mT, interleaved=interleaved, **low_rank)
    sums = opwright.paged_attention(
        q, cache[:, :, None], cache[:, :, None, :latent], table, lengths, **options
    )
    torch.testing.assert_close(module.o_proj(torch.einsum("thl,hvl->thv", sums, value).flatten(1)), expected)


def test_the_sine_comes_first_and_the_rotation_writes_halves():
    weights = [
        half(weight)
        for weight in ([[1, 1], [1, -2]], [[3, 1, 0], [1, 0, 2]], [[[1, 3]]], [[0, 2, 1, 0], [1, 0, 0, 1]])
    ]
    first = (half([[1, 2]]), *weights, half([1, 1]), half([1, 1]), half([[1, 1]]), half([[0, 0]]))
    latents, keys, query, rope = (
        out(*shape, dtype=float16) for shape in [(1, 2, 1, 2)] * 2 + [(1, 1, 2)] * 2
    )
    options = {"rmsnormEpsilonCq": 0, "rmsnormEpsilonCkv": 0, "queryOut": query, "queryRopeOut": rope}
    # torch_npu gives an unused scale the shape [1].
    unused = out(1)
    cann.mla_prolog_v2_weight_nz(
        *first, of([1], int64), latents, keys, dequantScaleQNopeOutOptional=unused, **options
    )
    near(query, [2, 6])
    near(rope, [2, 1])
    near(latents, [77, 77, 1, 1])
    near(keys, [77, 77, -2, 1])
    near(unused, [77])

    normed = out(1, 2, dtype=float16)
    factors = {"qcQrScale": 2, "kcScale": 3, "queryNormOutOptional": normed}
    cann.mla_prolog_v3_weight_nz(
        *first, latents, keys, cacheIndexOptional=of([0], int64), **UNQUANTISED, **factors, **options
    )
    near(normed, [2, -2])
    near(rope, [4, 2])
    near(latents, [3, 3, 1, 1])
    near(keys, [-2, 1, -2, 1])

    with pytest.raises(ValueError, match="cacheIndex: expected 0 to 1, got 2"):
        cann.mla_prolog_v2_weight_nz(*first, of([2], int64), latents, keys, **options)
    with pytest.raises(ValueError, match="weightQuantMode: expected 0, as the dtypes say"):
        cann.mla_prolog_v3_weight_nz(*first, latents, keys, **UNQUANTISED | {"weightQuantMode": 2}, **options)


def codes_and_scales(weight):
    """Of `[K, N]`, by column and in the tiles of FRACTAL_NZ."""
    scales = weight.abs().amax(0, keepdim=True) / 127
    codes = (weight / scales).round().to(int8)
    return codes.view(-1, 16, weight.shape[1] // 32, 32).permute(2, 0, 1, 3).contiguous(), scales


def test_the_fully_quantised_prologue_feeds_attention_as_in_vllm_ascend():
    tokens, heads, latent, rotary, page = 5, 2, 64, 32, 16
    torch.manual_seed(0)
    x, gamma, key_weight = (
        torch.randn(tokens, 64),
        torch.ones(64, dtype=bfloat16),
        torch.randn(heads, 32, latent) / 8,
    )
    weights = [torch.randn(64, columns) / 8 for columns in (64, heads * 64, latent + rotary)]
    angles = torch.rand(tokens, rotary // 2).repeat(1, 2)
    tables = angles.sin().bfloat16(), angles.cos().bfloat16()

    def norm(rows):
        return torch.nn.functional.rms_norm(rows, rows.shape[-1:], eps=1e-5)

    plain, pairs = (norm(x @ weights[0]) @ weights[1]).view(tokens, heads, -1).split(32, -1)
    latents, keys = (x @ weights[2]).split([latent, rotary], -1)
    rotated = apply_rotary_pos_emb_interleave(
        pairs.transpose(0, 1)[None], keys[None, None], angles.cos()[None], angles.sin()[None]
    )
    scores = (
        torch.einsum("thd,hdl->htl", plain, key_weight) @ norm(latents).T + rotated[0][0] @ rotated[1][0].mT
    )
    expected = (scores[:, -1] / 8).softmax(-1) @ norm(latents)

    (q_down, q_up, kv_down), scales = zip(*map(codes_and_scales, weights), strict=True)
    x_codes, x_scales = opwright.quantize(x)
    caches = out(1, page, 1, latent, dtype=int8), out(1, page, 1, rotary, dtype=bfloat16)
    query, query_scales = out(tokens, heads, latent, dtype=int8), out(tokens, heads, 1)
    query_rope, cache_scale = out(tokens, heads, rotary, dtype=bfloat16), of([32])
    cann.mla_prolog_v2_weight_nz(
        x_codes,
        q_down,
        q_up,
        key_weight.bfloat16(),
        kv_down,
        gamma,
        gamma,
        *tables,
        torch.arange(tokens),
        *caches,
        dequantScaleXOptional=x_scales[:, None],
        dequantScaleWDqOptional=scales[0],
        dequantScaleWUqQrOptional=scales[1],
        dequantScaleWDkvKrOptional=scales[2],
        quantScaleCkvOptional=cache_scale,
        cacheModeOptional="PA_NZ",
        queryOut=query,
        queryRopeOut=query_rope,
        dequantScaleQNopeOutOptional=query_scales,
    )
    pool, rope_pool = caches[0].view(1, 1, -1, page, 32), caches[1].view(1, 1, -1, page, 16)
    got = out(1, 1, heads, latent, dtype=bfloat16)
    cann.fused_infer_attention_score_v4(
        query[None, -1:],
        [pool],
        [pool],
        actualSeqLengthsKvOptional=[tokens],
        blockTableOptional=of([[0]], int32),
        queryRopeOptional=query_rope[None, -1:],
        keyRopeOptional=rope_pool,
        dequantScaleQueryOptional=query_scales[None, -1:, :, 0],
        keyAntiquantScaleOptional=1 / cache_scale,
        valueAntiquantScaleOptional=1 / cache_scale,
        queryQuantMode=3,
        numHeads=heads,
        numKeyValueHeads=1,
        scaleValue=1 / 8,
        inputLayout="BSND",
        blockSize=page,
        attentionOut=got,
    )
    # Five roundings to i8 lie between them.
    torch.testing.assert_close(got[0, 0].float(), expected, rtol=0, atol=0.06)


def test_deinterleaving_is_transformers_rotation_and_has_its_gradient():
    x = torch.randn(2, 3, 5, 12, requires_grad=True)
    cos, sin = torch.randn(2, 2, 5, 4).repeat(1, 1, 1, 2)
    expected = torch.cat(
        [apply_rotary_pos_emb_interleave(x[..., :8], x[..., :8], cos, sin)[0], x[..., 8:]], -1
    )
    got = opwright.rope(x, cos[:, None], sin[:, None], deinterleave=True)
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(x)
    torch.testing.assert_close(torch.autograd.grad(got, x, grad), torch.autograd.grad(expected, x, grad))

    row = half([[[[1, 2, 3, 4]]]])
    cann.interleave_rope(row, half([[[[0, 1, 0, 1]]]]), half([[[[1, 0, 1, 0]]]]), row)
    near(row, [-2, 3, 1, 4])


def test_the_caches_scales_multiply():
    caches, q = out(2, 1, 3, 1, 2, dtype=int8), out(1, 1, 2, dtype=float16)
    cann.dequant_rope_quant_kvcache(
        half([[5, 6, 1, 2, 3, 20]]),
        half([[0, 0]]),
        half([[1, 1]]),
        *caches,
        of([1], int32),
        of([10, 10]),
        of([10, 10]),
        offsetKOptional=of([1, 1]),
        sizeSplits=[2, 2, 2],
        qOut=q,
        kOut=out(0),
        vOut=out(0),
    )
    near(q, [-6, 5])
    near(caches, [77, 77, -19, 11, 77, 77, 77, 77, 30, 127, 77, 77])


def test_tables_get_no_gradient_without_x_though_torch_npu_makes_room_for_it():
    ones, dx, dcos, dsin = torch.ones(1, 1, 1, 2), *out(3, 1, 1, 1, 2)
    cann.rotary_position_embedding_grad(ones, ones, ones, dxOut=dx, dcosOut=dcos, dsinOut=dsin)
    near(torch.cat([dx, dcos, dsin]), [2, 0, 77, 77, 77, 77])


def test_finalising_maps_rows_to_tokens_and_reads_no_row_past_the_groups():
    x, weight, result = (
        of([[1, 2], [3, 4], [5, 6], [9, 9]], int8),
        of([[[1], [1]], [[2], [0]]], int8),
        out(2, 1),
    )
    options = {
        "perTokenScaleOptional": of([1, 1, 2, torch.nan]),
        "groupList": of([2, 1], int64),
        "out": result,
    }
    options |= {"logit": of([1, 0.5, 0.25, torch.nan]), "rowIndex": of([1, 0, 1, 99], int32)}
    cann.grouped_matmul_finalize_routing_v3(x, weight, of([[0.5], [1]]), **options)
    near(result, [1.75, 6.5])
    shared = {"sharedInputOptional": of([[10]], bfloat16), "sharedInputWeight": 0.5, "sharedInputOffset": 1}
    cann.grouped_matmul_finalize_routing_weight_nz(x, weight, of([[0.5], [1]]), **options, **shared)
    near(result, [1.75, 11.5])
    with pytest.raises(ValueError, match="rowIndex: expected 0 to 1, got 99"):
        cann.grouped_matmul_finalize_routing_v2(
            x, weight, of([[0.5], [1]]), **options | {"groupList": of([2, 2], int64)}
        )


def test_w4a8_experts_with_the_bias_that_makes_up_for_the_8():
    torch.manual_seed(0)
    x, codes, row_scales = (
        torch.randint(-128, 128, (5, 32), dtype=int8),
        torch.randint(-8, 8, (2, 32, 16)),
        torch.rand(5),
    )
    scales = torch.rand(2, 2, 16) / 100
    weight = codes * scales.repeat_interleave(16, 1)
    expected = torch.cat([x[:2].float() @ weight[0], x[2:].float() @ weight[1]]) * row_scales[:, None]

    eights = ((codes.view(2, 32, 2, 8) & 15) << torch.arange(0, 32, 4)).sum(-1).to(int32)
    words, bias, counts = scales.view(int32).long(), 8 * weight.sum(1), of([2, 3], int64)
    result = out(5, 16, dtype=float16)
    cann.grouped_matmul_v5(
        [x],
        [eights],
        biasOptional=[bias],
        scaleOptional=[words],
        perTokenScaleOptional=[row_scales],
        groupListOptional=counts,
        splitItem=2,
        groupType=0,
        groupListType=1,
        out=[result],
    )
    torch.testing.assert_close(result, expected.half())
    result = out(5, 16, dtype=float32)
    cann.grouped_matmul_finalize_routing_v3(
        x,
        eights,
        words,
        biasOptional=bias,
        perTokenScaleOptional=row_scales,
        groupList=counts,
        logit=torch.ones(5),
        rowIndex=torch.arange(5),
        out=result,
    )
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_floats_in_tiles_are_multiplied_where_they_lie(rows):
    x, weight = torch.randint(-2, 3, (rows, 1040)).bfloat16(), torch.randint(-2, 3, (1040, 80)).bfloat16()
    tiles, result = weight.view(65, 16, 5, 16).permute(2, 0, 1, 3).contiguous(), out(rows, 80, dtype=bfloat16)
    cann.grouped_matmul_v5([x], [tiles], splitItem=0, groupType=-1, out=[result])
    assert torch.equal(result, (x.float() @ weight.float()).bfloat16())


def test_native_operators_compute_swins_two():
    x, weight, ones = of([[1, 3]]), of([[1, 0, 2], [3, 1, 0]]), torch.ones(2)
    qkv = opwright.linear(opwright.layer_norm(x, ones, torch.zeros(2), eps=1e-7), weight.T)
    near(qkv, [2, 1, -2])
    near(opwright.add(opwright.linear(x, weight.T, of([1, 1, 1])), qkv), [13, 5, 1])
