"""The elementwise operators and the norms, against torch in f64."""

import pytest
import torch
from samples import assert_same
from torch.nn import functional
from torch_formulas import ACTIVATIONS, rms_norm

import opwright

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FUNCTIONS = {
    **{name: function for name, function in ACTIVATIONS.items() if name},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "exp": torch.exp,
}


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_rounded(got, exact):
    torch.testing.assert_close(got, exact.to(got.dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_alone_and_as_a_gate(name, dtype):
    extremes = torch.tensor([-100, -14, 0, 11, 40, 88.5, 100, torch.inf, torch.nan])
    x = torch.cat([extremes, 4 * random(58)]).to(dtype)
    # torch's own GELU of infinity is NaN.
    exact = torch.where(x.isposinf() & ("gelu" in name), torch.inf, FUNCTIONS[name](x.double()))
    assert_rounded(opwright.activate(x, name), exact)
    assert_rounded(opwright.activate(x, name, torch.float32), exact)
    up = random(3, 67, dtype=dtype).clamp(-1, 1)
    assert_rounded(opwright.gate(x, up, name), exact.float().double() * up)


@pytest.mark.parametrize("alpha", [1.702, 0.5])
def test_a_clamped_gate(alpha):
    gate, up = (8 * random(5, 140)).chunk(2, -1)
    g, u = gate.double().clamp(max=7), up.double().clamp(-7, 7)
    got = opwright.gate(gate, up, limit=7, up_offset=1, alpha=alpha)
    assert_rounded(got, (u + 1) * g * (alpha * g).sigmoid())


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64])
def test_multiply_broadcasts_and_has_torch_s_bits(dtype):
    x, y = (50 * random(4, 3, 37)).to(dtype), (9 * random(3, 1, seed=1)).to(dtype)
    assert_same(opwright.multiply(x, y), x * y)
    assert_same(opwright.multiply(y[0, 0], x.mT), y[0, 0] * x.mT)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_cast_has_torch_s_bits_between_any_strides(source, target):
    x = torch.cat([torch.tensor([torch.inf, torch.nan, 7e4, -0.0]), random(396)]).to(source).view(5, 80)
    whole = torch.ones(5, 100, dtype=target)
    opwright.cast(x[:, :37], target, out=whole[:, 3:40])
    assert_same(whole, functional.pad(x[:, :37].to(target), (3, 60), value=1))


def test_a_cast_to_the_same_type_keeps_every_bit():
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    assert_same(opwright.cast(bits.view(torch.bfloat16), "bf16").view(torch.int16), bits)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("given", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_layer_norm_alone_and_after_a_sum(given, dtype):
    x, residual = random(2, 3, 300, dtype=dtype).chunk(2, -1)
    parameters = {name: random(150, dtype=dtype, seed=len(name)) for name in given}
    exact = functional.layer_norm(
        x.double(), [150], **{name: one.double() for name, one in parameters.items()}
    )
    assert_rounded(opwright.layer_norm(x, **parameters), exact)

    expected = opwright.layer_norm(x + residual, **parameters), x + residual
    assert_same(opwright.add_layer_norm(x, residual, **parameters), expected[0])
    opwright.add_layer_norm(x, residual, **parameters, return_sum=True, out=(x, residual))
    assert_same((x, residual), expected)


@pytest.mark.parametrize("mean", [0.9, 1.1, 1e3, -1e6, 1e20])
@pytest.mark.parametrize("width", [19, 4096])
def test_a_large_mean_costs_layer_norm_no_accuracy(mean, width):
    x = mean + random(3, width) * max(1, abs(mean) * 1e-6)
    assert_rounded(opwright.layer_norm(x), functional.layer_norm(x.double(), [width]))


def test_a_constant_row_is_its_bias_and_nan_stays_in_its_row():
    x, bias = torch.tensor([[12345.678], [0.0], [torch.nan], [torch.inf]]).expand(4, 77), random(77)
    assert_rounded(opwright.layer_norm(x, bias=bias), torch.stack([bias, bias, x[2], x[2]]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("group_size", [None, 24])
def test_a_gated_norm_in_both_orders(group_size, activation, dtype):
    (x, gate), weight = random(5, 144, dtype=dtype).chunk(2, -1), random(72)
    factor = FUNCTIONS[activation](gate.double())

    def normalised(rows):
        return rms_norm(rows.double().unflatten(-1, (-1, group_size or 72)), 1).flatten(-2) * weight

    options = {"group_size": group_size, "activation": activation}
    assert_rounded(opwright.gated_rms_norm(x, gate, weight, **options), normalised(x) * factor)
    assert_rounded(
        opwright.gated_rms_norm(x, gate, weight, gate_first=True, **options), normalised(x * factor)
    )


X = torch.ones(2, 6)
REFUSED = {
    "cast: dtype": lambda: opwright.cast(X, "i32"),
    "activate: activation": lambda: opwright.activate(X, "log"),
    "multiply: y": lambda: opwright.multiply(X, X.T),
    "gate: up": lambda: opwright.gate(X, X.T),
    "gate: limit": lambda: opwright.gate(X, X, limit=-1),
    "gate: alpha": lambda: opwright.gate(X, X, alpha=0),
    "gate: activation": lambda: opwright.gate(X, X, "relu", alpha=2),
    "layer_norm: bias": lambda: opwright.layer_norm(X.half(), X[0], X[0].half()),
    "layer_norm: eps": lambda: opwright.layer_norm(X, eps=-1),
    "add_layer_norm: residual": lambda: opwright.add_layer_norm(X, X[0]),
    "gated_rms_norm: group_size": lambda: opwright.gated_rms_norm(X, X, X[0], group_size=4),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_argument_is_named(case):
    with pytest.raises((TypeError, ValueError), match=f"^{case}: expected"):
        REFUSED[case]()
