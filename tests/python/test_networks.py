"""The forms of `gated_ffn` and `fused_moe`, against torch in f64."""

import pytest
import torch
from torch.nn import functional

import opwright

TOKENS, HIDDEN, INNER, EXPERTS = 37, 64, 40, 5
CLAMPED = {"limit": 1.5, "up_offset": 1.0, "alpha": 1.702}
WEIGHTS = {
    "plain": lambda weight: weight,
    "transposed": lambda weight: weight.mT.contiguous().mT,
    "packed": opwright.pack,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def matrix(*shape):
    return torch.randn(shape) * 2 * shape[-1] ** -0.5


def clamped(gate, up):
    gate, up = gate.clamp(max=1.5), up.clamp(-1.5, 1.5)
    return (up + 1) * gate * (1.702 * gate).sigmoid()


# The options, the columns up for each hidden one, and what becomes of those columns.
FORMS = {
    "stacked": ({}, 2, lambda h: functional.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]),
    "clamped": (CLAMPED, 2, lambda h: clamped(*h.chunk(2, -1))),
    "interleaved": ({**CLAMPED, "interleaved": True}, 2, lambda h: clamped(h[..., ::2], h[..., 1::2])),
    "ungated": ({"gated": False, "activation": "relu2"}, 1, lambda h: h.relu().square()),
}


def network(x, form, up, down, up_bias=0, down_bias=0):
    return FORMS[form][2](x.double() @ up.double().T + up_bias) @ down.double().T + down_bias


def assert_close(got, exact):
    torch.testing.assert_close(got, exact.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("form", ["stacked", "clamped"])
def test_gated_ffn_with_biases(form, kind):
    x, up, down, held = (
        torch.randn(TOKENS, HIDDEN),
        matrix(2 * INNER, HIDDEN),
        matrix(HIDDEN, INNER),
        WEIGHTS[kind],
    )
    biases = {"gate_up_bias": torch.randn(2 * INNER), "down_bias": torch.randn(HIDDEN)}
    exact, options = network(x, form, up, down, *biases.values()), {**biases, **FORMS[form][0]}
    assert_close(opwright.gated_ffn(x, held(up), held(down), **options), exact)
    assert_close(opwright.gated_ffn(x, held(up[:INNER]), held(down), up=up[INNER:], **options), exact)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("form", FORMS)
# The most take several blocks of rows.
@pytest.mark.parametrize("tokens", [1, TOKENS, 50_000])
def test_experts_with_biases_and_a_shared_one(tokens, form, kind):
    options, halves, _ = FORMS[form]
    x, held = torch.randn(tokens, HIDDEN), WEIGHTS[kind]
    up, down = matrix(EXPERTS, halves * INNER, HIDDEN), matrix(EXPERTS, HIDDEN, INNER)
    up_bias, down_bias = torch.randn(EXPERTS, halves * INNER), torch.randn(EXPERTS, HIDDEN)
    shared_up, shared_down, shared_weights = (
        matrix(halves * 24, HIDDEN),
        matrix(HIDDEN, 24),
        torch.rand(tokens),
    )
    ids, weights = torch.randint(-1, EXPERTS, (tokens, 2)), torch.rand(tokens, 2)

    exact = network(x, form, shared_up, shared_down) * shared_weights[:, None]
    for expert in range(EXPERTS):
        result = network(x, form, up[expert], down[expert], up_bias[expert], down_bias[expert])
        exact += result * (weights * (ids == expert)).sum(1, keepdim=True)
    shared = {
        "shared_gate_up": held(shared_up),
        "shared_down": held(shared_down),
        "shared_weights": shared_weights,
    }
    biases = {"gate_up_bias": up_bias, "down_bias": down_bias}
    opwright.fused_moe(x, held(up), held(down), ids, weights, **biases, **shared, **options, out=x)
    assert_close(x, exact)


ONES = torch.ones(2, 4)
REFUSED = [
    ("gate_up_bias", {"gate_up_bias": torch.ones(2, 2)}),
    ("down_bias", {"down_bias": torch.ones(4)}),
    ("interleaved", {"interleaved": True, "up": torch.ones(2, 4, 4)}),
    ("gated", {"gated": False, "up": torch.ones(2, 4, 4)}),
    ("shared_gate_up", {"shared_weights": torch.ones(2)}),
    ("shared_down", {"shared_gate_up": ONES}),
    ("shared_down", {"shared_gate_up": ONES, "shared_down": torch.ones(3, 1)}),
    ("shared_up", {"shared_gate_up": ONES, "shared_down": ONES.T, "shared_up": torch.ones(3, 4)}),
    ("shared_weights", {"shared_gate_up": ONES, "shared_down": torch.ones(4, 1), "shared_weights": ONES}),
]


@pytest.mark.parametrize(("name", "options"), REFUSED)
def test_a_bad_option_is_named(name, options):
    ids = torch.zeros(2, 4, dtype=torch.int32)
    with pytest.raises((TypeError, ValueError), match=f"^fused_moe: {name}: expected"):
        opwright.fused_moe(ONES, torch.ones(2, 4, 4), torch.ones(2, 4, 2), ids, ONES, **options)
