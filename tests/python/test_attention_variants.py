"""Latent and sparse attention, the output gate and position biases, against the layers of transformers."""

import pytest
import torch
import torch_formulas as formulas
import transformers
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek_v32
from transformers.models.mpt import modeling_mpt as mpt
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.t5 import modeling_t5 as t5

import opwright

TOKENS, HIDDEN, HEADS, PAGE = 45, 48, 4, 8
LATENT, PLAIN, ROTARY, VALUES = 32, 16, 8, 12
DEEPSEEK = {
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": 24,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": PLAIN,
    "qk_rope_head_dim": ROTARY,
    "v_head_dim": VALUES,
    "attn_implementation": "eager",
}
FUTURE = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)[None, None]
CAUSAL = torch.zeros(FUTURE.shape).masked_fill(FUTURE, -torch.inf)
# The table's order is not that of memory.
TABLE = torch.tensor([[4, 0, 5, 2, 1, 3]])
LENGTH = torch.tensor([TOKENS])
# A whole prompt, its last chunk, and one step of decoding.
QUERIES = pytest.mark.parametrize("queries", [TOKENS, 7, 1])


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def paged(rows, dtype=torch.float32):
    """The cache that `write_cache` makes of ``[TOKENS, kv_heads, D]``, and its scales if it has any."""
    positions = torch.arange(TOKENS)
    slots = TABLE[0, positions // PAGE] * PAGE + positions % PAGE
    cache = torch.zeros(TABLE.numel(), PAGE, *rows.shape[1:], dtype=dtype)
    scales, spare = torch.zeros(2, *cache.shape[:3]) if dtype is torch.int8 else (None, None)
    no_values = torch.zeros(*cache.shape[:3], 0, dtype=dtype)
    opwright.write_cache(rows, rows[..., :0], cache, no_values, slots, scales, spare)
    return cache, scales


def assert_close(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def rotary_tables():
    angles = torch.rand(1, TOKENS, ROTARY // 2).repeat(1, 1, 2) * 6
    return angles.cos(), angles.sin()


def absorbed(layer, x, tables, queries, dtype=torch.float32, weight_of=lambda weight: weight, indices=None):
    """A DeepSeek layer's result for its last tokens."""
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).view(1, TOKENS, HEADS, -1).transpose(1, 2)
    latents, keys = layer.kv_a_proj_with_mqa(x)[:, None].split([LATENT, ROTARY], -1)
    rotated, keys = deepseek_v3.apply_rotary_pos_emb_interleave(q[..., PLAIN:], keys, *tables)
    q = torch.cat([q[..., :PLAIN], rotated], -1)[0].transpose(0, 1)
    cache, scales = paged(torch.cat([layer.kv_a_layernorm(latents), keys], -1)[0].transpose(0, 1), dtype)
    both = layer.kv_b_proj.weight.view(HEADS, PLAIN + VALUES, LATENT)
    out = opwright.latent_attention(
        q[-queries:],
        cache[:, :, 0],
        weight_of(both[:, :PLAIN].mT),
        weight_of(both[:, PLAIN:]),
        TABLE,
        LENGTH,
        q_ends=torch.tensor([queries]),
        causal=True,
        indices=indices,
        scales=None if scales is None else scales[:, :, 0],
    )
    return layer.o_proj(out.flatten(1))


@QUERIES
@pytest.mark.parametrize("weight_of", [lambda weight: weight, opwright.pack], ids=["views", "packed"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2), (torch.int8, 2e-2)],
)
def test_latent_attention_is_deepseek_v3_s(queries, weight_of, dtype, tolerance):
    layer = deepseek_v3.DeepseekV3Attention(transformers.DeepseekV3Config(**DEEPSEEK), 0).eval()
    layer.q_b_proj.weight *= 8
    x, tables = torch.randn(1, TOKENS, HIDDEN), rotary_tables()
    expected = layer(x, tables, CAUSAL)[0][0, -queries:]
    assert_close(absorbed(layer, x, tables, queries, dtype, weight_of), expected, tolerance)


@QUERIES
def test_top_keys_and_indices_are_deepseek_v32_s(queries):
    config = transformers.DeepseekV32Config(**DEEPSEEK, index_n_heads=24, index_head_dim=16, index_topk=10)
    layer = deepseek_v32.DeepseekV32Attention(config, 0).eval()
    indexer, x, tables = layer.indexer, torch.randn(1, TOKENS, HIDDEN), rotary_tables()

    compressed = layer.q_a_layernorm(layer.q_a_proj(x))
    q, k = indexer.wq_b(compressed).view(1, TOKENS, 24, 16), indexer.k_norm(indexer.wk(x))[:, :, None]
    rotated = deepseek_v32.apply_rotary_pos_emb(q[..., :ROTARY], k[..., :ROTARY], *tables, unsqueeze_dim=2)
    q[..., :ROTARY], k[..., :ROTARY] = rotated
    weights, ends = indexer.weights_proj(x)[0, -queries:], torch.tensor([queries])
    ids = opwright.top_keys(q[0, -queries:], weights, paged(k[0])[0][:, :, 0], TABLE, LENGTH, 10, q_ends=ends)

    # This layer's mask is a running count of the tokens.
    counts = torch.arange(TOKENS + 1)[None]
    theirs = indexer(x, compressed, tables, counts)[0]
    for token, own in zip(range(TOKENS - queries, TOKENS), ids.tolist(), strict=True):
        visible = sorted(key for key in theirs[token].tolist() if 0 <= key <= token)
        assert own == visible + [-1] * (10 - len(visible))
    expected = layer(x, tables, counts)[0][0, -queries:]
    assert_close(absorbed(layer, x, tables, queries, indices=ids), expected)
    assert_close(absorbed(layer, x, tables, queries, indices=theirs[-queries:]), expected)


def each_form(q, k, v, queries, gate=None, **options):
    """The last tokens' results from the three operators, for ``[TOKENS, heads, D]``."""
    q, gate, ends = q[-queries:], None if gate is None else gate[-queries:], torch.tensor([queries])
    dense = [None if one is None else one.transpose(0, 1)[None] for one in (q, k, v, gate)]
    yield opwright.attention(*dense[:3], gate=dense[3], **options)[0].transpose(0, 1).flatten(1)
    yield opwright.varlen_attention(q, k, v, ends, LENGTH, gate=gate, **options).flatten(1)
    caches = paged(k)[0], paged(v)[0]
    yield opwright.paged_attention(q, *caches, TABLE, LENGTH, q_ends=ends, gate=gate, **options).flatten(1)


@QUERIES
@pytest.mark.parametrize("is_decoder", [False, True])
def test_the_relative_bias_is_t5_s(queries, is_decoder):
    reach = 20
    config = transformers.T5Config(
        d_model=HIDDEN,
        d_kv=8,
        num_heads=HEADS,
        relative_attention_num_buckets=16,
        relative_attention_max_distance=reach,
        is_decoder=is_decoder,
        attn_implementation="eager",
    )
    layer = t5.T5Attention(config, has_relative_attention_bias=True, layer_idx=0).eval()
    x = torch.randn(1, TOKENS, HIDDEN)
    expected = layer(x, CAUSAL if is_decoder else None)[0][0, -queries:]
    table = layer.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0]
    q, k, v = (linear(x).view(TOKENS, HEADS, -1) for linear in (layer.q, layer.k, layer.v))
    for out in each_form(q, k, v, queries, causal=is_decoder, scale=1.0, relative_bias=table):
        assert_close(layer.o(out), expected)


@QUERIES
def test_alibi_is_mpt_s(queries):
    layer = mpt.MptAttention(transformers.MptConfig(d_model=HIDDEN, n_heads=6), 0).eval()
    x, bias = torch.randn(1, TOKENS, HIDDEN), mpt.build_mpt_alibi_tensor(6, TOKENS)
    expected = layer(x, bias, attention_mask=FUTURE)[0][0, -queries:]
    q, k, v = layer.Wqkv(x).view(TOKENS, 3, 6, -1).unbind(1)
    for out in each_form(q, k, v, queries, causal=True, alibi_slopes=-bias[:, 0, -2]):
        assert_close(layer.out_proj(out), expected)


@QUERIES
def test_the_gate_is_qwen3_5_s(queries):
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Qwen3_5TextConfig(**sizes, attn_implementation="eager")
    layer = qwen3_5.Qwen3_5Attention(config, 0).eval()
    x, no_rotation = torch.randn(1, TOKENS, HIDDEN), (torch.ones(1, TOKENS, 4), torch.zeros(1, TOKENS, 4))
    expected = layer(x, no_rotation, CAUSAL)[0][0, -queries:]
    q, gate = layer.q_proj(x).view(TOKENS, HEADS, -1).chunk(2, -1)
    k, v = (linear(x).view(TOKENS, 2, -1) for linear in (layer.k_proj, layer.v_proj))
    for out in each_form(layer.q_norm(q), layer.k_norm(k), v, queries, gate, causal=True):
        assert_close(layer.o_proj(out), expected)


@QUERIES
def test_every_option_works_on_a_cache_of_8_bits(queries):
    q, gate = torch.randn(2, queries, HEADS, 16)
    (k_cache, k_scales), (v_cache, v_scales) = (
        paged(one, torch.int8) for one in torch.randn(2, TOKENS, 2, 16)
    )
    indices = torch.rand(queries, TOKENS).argsort()[:, :20]
    options = {"causal": True, "relative_bias": torch.randn(HEADS, 9), "alibi_slopes": torch.rand(HEADS) / 8}
    out = opwright.paged_attention(
        *(q, k_cache, v_cache, TABLE, LENGTH, torch.tensor([queries])),
        k_scales=k_scales,
        v_scales=v_scales,
        indices=indices,
        gate=gate,
        **options,
    )
    k, v = (
        (codes * scales[..., None])[TABLE[0]].flatten(0, 1)[:TOKENS]
        for codes, scales in [(k_cache, k_scales), (v_cache, v_scales)]
    )
    q, k, v, gate = (one.transpose(0, 1)[None] for one in (q, k, v, gate))
    picked = torch.zeros(queries, TOKENS, dtype=torch.bool).scatter(1, indices, True)
    assert_close(out, formulas.attention(q, k, v, picked, gate=gate, **options)[0].transpose(0, 1))


@pytest.mark.parametrize(("name", "shape"), [("relative_bias", (2, 5)), ("alibi_slopes", (2,))])
def test_a_position_bias_has_no_gradient(name, shape):
    x, bias = torch.randn(1, 2, 3, 4), torch.randn(shape, requires_grad=True)
    with torch.enable_grad(), pytest.raises(NotImplementedError, match=f"no gradient for {name}"):
        opwright.attention(x, x, x, **{name: bias}).sum().backward()
