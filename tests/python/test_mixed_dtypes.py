"""f32 beside 16-bit weights and caches, against torch in f64."""

import pytest
import torch
from samples import assert_same
from torch.nn import functional

import opwright

pytestmark = pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])


def assert_has_f32_accuracy(got, exact):
    """Rounding any operand or intermediate to 16 bits would be some fifty times as far off, or more."""
    assert got.dtype is torch.float32
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=3e-6 * float(exact.abs().max()))


def forms(weight):
    return [weight, weight.mT.contiguous().mT, opwright.pack(weight)]


@pytest.mark.parametrize("rows", [1, 7, 70])
def test_linear_stores_unrounded_sums(narrow, rows):
    x, weight = torch.randn(rows, 130).to(narrow), torch.randn(75, 130).to(narrow)
    for form in forms(weight):
        logits = opwright.linear(x, form, dtype=torch.float32)
        assert_has_f32_accuracy(logits, x.double() @ weight.double().T)
        assert_same(logits.to(narrow), opwright.linear(x, form))
    quantised = opwright.pack(weight, quant="int8")
    logits = opwright.linear(x, quantised, dtype="float32")
    assert logits.dtype is torch.float32
    assert_same(logits.to(narrow), opwright.linear(x, quantised))


@pytest.mark.parametrize("rows", [1, 7, 70])
def test_products_do_not_round_f32_rows(narrow, rows):
    x = torch.randn(rows, 66)
    gate_up, down = (torch.randn(2, 80, 66) / 8).to(narrow), torch.randn(2, 66, 40).to(narrow)
    sums = x.double() @ gate_up[1].double().T
    gated = (functional.silu(sums[:, :40]) * sums[:, 40:]) @ down[1].double().T
    for first, second in zip(forms(gate_up[1]), forms(down[1]), strict=True):
        assert_has_f32_accuracy(opwright.linear(x, first), sums)
        assert_has_f32_accuracy(opwright.gated_ffn(x, first, second), gated)
    for first, second in zip(forms(gate_up[1, :40]), forms(down[1]), strict=True):
        exact = sums[:, :40].relu() @ down[1].double().T
        assert_has_f32_accuracy(opwright.ffn(x, first, second, activation="relu"), exact)
    ids, weights = torch.ones(rows, 1, dtype=torch.int32), torch.ones(rows, 1)
    for first, second in zip(forms(gate_up), forms(down), strict=True):
        assert_has_f32_accuracy(opwright.grouped_linear(x, first, torch.tensor([0, rows])), sums)
        assert_has_f32_accuracy(opwright.fused_moe(x, first, second, ids, weights), gated)


def test_other_mixes_are_refused(narrow):
    wide, half = torch.ones(4, 4), torch.ones(4, 4, dtype=narrow)
    other = wide.to(torch.float16 if narrow is torch.bfloat16 else torch.bfloat16)
    for weight in (wide, other):
        with pytest.raises(TypeError, match=r"linear: weight: expected b?f16, like x"):
            opwright.linear(half, weight)
    with pytest.raises(TypeError, match="linear_backward: weight: expected f32, like x"):
        opwright.linear_backward(wide, wide, half)
    with pytest.raises(TypeError, match="grouped_linear_backward: weight: expected f32, like x"):
        opwright.grouped_linear_backward(wide, wide, half[None], torch.tensor([4]))
    cache, slots = wide.view(1, 4, 1, 4), torch.arange(4)
    with pytest.raises(TypeError, match="write_cache: k_cache: "):
        opwright.write_cache(half[:, None], half[:, None], cache, cache.clone(), slots)
    with pytest.raises(TypeError, match="paged_attention: k_cache: "):
        opwright.paged_attention(half[:1, None], cache, cache, slots[None, :1], slots[1:2])


def test_write_cache_rounds_as_torch_does(narrow):
    k, v, slots = torch.randn(5, 2, 40), torch.randn(5, 2, 24), torch.tensor([9, 0, -1, 4, 11])
    k_cache = torch.zeros(3, 4, 2, 40, dtype=narrow)
    v_cache = torch.zeros(3, 4, 24, 2, dtype=narrow).mT
    opwright.write_cache(k, v, k_cache, v_cache, slots)
    for new, cache in ((k, k_cache), (v, v_cache)):
        expected = torch.zeros(12, *new.shape[1:], dtype=narrow)
        expected[slots[slots >= 0]] = new[slots >= 0].to(narrow)
        assert_same(cache.flatten(0, 1), expected)


@pytest.mark.parametrize("queries", [1, 30])
def test_paged_attention_takes_f32_queries(narrow, queries):
    q, (k, v) = torch.randn(queries, 4, 40), torch.randn(2, 5, 16, 2, 40).to(narrow)
    batch = torch.arange(5)[None], torch.tensor([80]), torch.tensor([queries])
    got = opwright.paged_attention(q, k, v, *batch)
    heads_first = [tensor.double().flatten(0, -3).transpose(0, 1) for tensor in (q, k, v)]
    exact = functional.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(0, 1)
    assert got.dtype is torch.float32
    # With bf16, the queries and the probabilities may each be rounded to 8 bits.
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=5e-6 if narrow is torch.float16 else 2**-5)
