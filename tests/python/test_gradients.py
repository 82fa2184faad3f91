"""Autograd through the operators, against torch's own in f64."""

import pytest
import torch
import torch_formulas as formulas
from samples import as_tuple, samples

import opwright

# Of the largest element of a gradient: a few roundings to the dtype.
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# By position: tables, masks and position biases have no gradient.
CONSTANTS = {"rope": {1, 2}, "attention": {3, 12, 13}, "varlen_attention": {13, 14}}
NAMES = [
    "add",
    "add_rms_norm",
    "attention",
    "block_sparse_attention",
    "grouped_linear",
    "linear",
    "permute",
    "permute_by_map",
    "rms_norm",
    "rope",
    "unpermute",
    "varlen_attention",
    "window_pool",
]


def is_float(arg):
    return isinstance(arg, torch.Tensor) and arg.is_floating_point()


def gradients(function, name, args, wanted, dtype=None):
    """Of a fixed random mix of every floating output."""
    args = [arg.to(dtype or arg.dtype, copy=True) if is_float(arg) else arg for arg in args]
    leaves = [args[index].requires_grad_() for index in wanted]
    results = [result for result in as_tuple(function(*args)) if is_float(result)]
    generator = torch.Generator().manual_seed(1)
    mixes = [torch.randint(-8, 9, result.shape, generator=generator) / 8 for result in results]
    loss = sum(
        (result.masked_fill(result.isinf(), 0) * mix).sum()
        for result, mix in zip(results, mixes, strict=True)
    )
    return (
        torch.autograd.grad(loss, leaves, materialize_grads=True)
        if loss.requires_grad
        else map(torch.zeros_like, leaves)
    )


def differentiable(name, args):
    return [index for index, arg in enumerate(args) if is_float(arg) and index not in CONSTANTS.get(name, ())]


def assert_match(name, args, dtype, wanted, function=None):
    ours = gradients(function or getattr(opwright, name), name, args, wanted)
    for index, got, exact in zip(
        wanted, ours, gradients(getattr(formulas, name), name, args, wanted, torch.float64), strict=True
    ):
        size = float(exact.abs().max()) if exact.numel() else 0.0
        assert got.dtype == args[index].dtype
        errors = (got.double() - exact).abs()
        assert (errors <= TOLERANCES[dtype] * max(size, 1.0)).all(), (index, args)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_f64_autograd(name, dtype):
    cases = [args for args in samples(name, dtype) if is_float(args[0])]
    assert cases
    for args in cases:
        assert_match(name, args, dtype, differentiable(name, args))
        assert_match(name, args, dtype, [0])


@pytest.mark.parametrize("name", NAMES)
def test_gradients_compile_and_pass_opcheck(name):
    torch.compiler.reset()
    args = [args for args in samples(name) if is_float(args[0])][-1]
    function, wanted = getattr(opwright, name), differentiable(name, args)
    assert_match(
        name,
        args,
        "float32",
        wanted,
        torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager"),
    )
    leaves = [arg.clone().requires_grad_() if index in wanted else arg for index, arg in enumerate(args)]
    torch.library.opcheck(
        getattr(torch.ops.opwright, name).default, leaves, test_utils="test_autograd_registration"
    )


@pytest.mark.parametrize("name", NAMES)
def test_torch_func_gives_autograd_s_gradients(name):
    args = [args for args in samples(name) if is_float(args[0])][-1]
    wanted = differentiable(name, args)

    def loss(*args):
        results = [result for result in as_tuple(getattr(opwright, name)(*args)) if is_float(result)]
        return sum(result.masked_fill(result.isinf(), 0).sin().sum() for result in results)

    leaves = [arg.clone().requires_grad_() if index in wanted else arg for index, arg in enumerate(args)]
    expected = torch.autograd.grad(loss(*leaves), [leaves[index] for index in wanted])
    torch.testing.assert_close(torch.func.grad(loss, tuple(wanted))(*args), expected)


def test_the_torch_operator_recomputes_a_log_sum_exp_that_it_was_not_asked_for():
    args = tuple(torch.randn(3, 1, 2, 5, 8))
    assert_match(
        "attention", args, "float32", [0, 1, 2], lambda *args: torch.ops.opwright.attention(*args)[0]
    )


@pytest.mark.parametrize("quant", [None, "int8", "int4"])
def test_a_packed_weight_passes_gradients_to_its_input(quant):
    x, weight = torch.randn(3, 40, requires_grad=True), opwright.pack(torch.randn(5, 40), quant)
    opwright.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, opwright.unpack(weight).sum(0).expand(3, 40))


def test_an_empty_group_gets_zeros():
    weight = torch.randn(3, 4, 5, requires_grad=True)
    opwright.grouped_linear(torch.ones(6, 5), weight, torch.tensor([2, 2, 5])).sum().backward()
    assert weight.grad.flatten(1).tolist() == [[2] * 20, [0] * 20, [3] * 20]


def train(ops, steps=50):
    """The losses of a two-layer transformer with four experts, which learns to count in threes."""
    torch.manual_seed(0)
    hidden, heads, kv_heads, width, experts, inner, words = 32, 4, 2, 8, 4, 24, 23

    def matrix(*shape):
        return (torch.randn(shape) * shape[-1] ** -0.5).requires_grad_()

    embedding, head, last_norm = (
        matrix(words, hidden),
        matrix(words, hidden),
        torch.ones(hidden, requires_grad=True),
    )
    shapes = [
        ((heads + 2 * kv_heads) * width, hidden),
        (hidden, heads * width),
        (experts, hidden),
        (experts, 2 * inner, hidden),
        (experts, hidden, inner),
    ]
    layers = [
        [*(matrix(*shape) for shape in shapes), *(torch.ones(hidden, requires_grad=True) for _ in range(2))]
        for _ in range(2)
    ]
    optimiser = torch.optim.SGD([embedding, head, last_norm, *layers[0], *layers[1]], lr=0.05, momentum=0.8)
    angles = (torch.arange(16)[:, None] * 100.0 ** -torch.linspace(0, 1, width // 2)).repeat(1, 2)

    losses = []
    for _ in range(steps):
        text = (torch.randint(words, (4, 1)) + 3 * torch.arange(17)) % words
        x = embedding[text[:, :-1]]
        for qkv, output, router, gate_up, down, first_norm, second_norm in layers:
            q, k, v = (
                ops.linear(ops.rms_norm(x, first_norm), qkv)
                .unflatten(2, (-1, width))
                .transpose(1, 2)
                .split((heads, kv_heads, kv_heads), 1)
            )
            q, k = (ops.rope(one, angles.cos(), angles.sin()) for one in (q, k))
            attended = ops.attention(q, k, v, causal=True).transpose(1, 2).flatten(2)
            normed, x = ops.add_rms_norm(ops.linear(attended, output), x, second_norm)
            weights, ids = ops.linear(normed.flatten(0, 1), router).softmax(-1).topk(2)
            rows, slots, ends = ops.permute(normed.flatten(0, 1), ids, experts)
            gate, up = ops.grouped_linear(rows, gate_up, ends).chunk(2, -1)
            rows = ops.grouped_linear(torch.nn.functional.silu(gate) * up, down, ends)
            x = ops.add(x, ops.unpermute(rows, slots, weights).view_as(x))
        loss = torch.nn.functional.cross_entropy(ops.linear(ops.rms_norm(x, last_norm), head).mT, text[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_small_moe_transformer_follows_the_loss_of_torch():
    ours, stock = train(opwright), train(formulas)
    assert ours[-1] < 0.05 * ours[0]
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=0)
