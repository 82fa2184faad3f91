"""Autograd through the operators, against torch's own in f64."""

import pytest
import torch
import torch_formulas as formulas
from samples import as_tuple, samples
from test_blocks import FORMATS, packed

import opwright
from opwright._gradients import RULES, recurrent
from opwright._native import OPERATORS

# Of the largest element of a gradient: a few roundings to the dtype.
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# By position: tables, masks and position biases have no gradient.
CONSTANTS = {"rope": {1, 2}, "attention": {3, 12, 13}, "varlen_attention": {13, 14}}
NAMES = sorted(RULES)


def cases(name, dtype="float32", **fixed):
    """The definition's samples. Coarser precisions have tests of their own, and a gradient is no loss."""
    fixed |= {"int16": False, "winograd": False, "return_grad_x": False}
    names = [parameter for parameter, _ in OPERATORS[name].parameters]
    found = [
        [fixed.get(key, arg) for key, arg in zip(names, args, strict=True)] for args in samples(name, dtype)
    ]
    for args in found:
        if name == "activate" and args[1] == "exp":
            # The result must be within the dtype's range.
            args[0] = args[0].clamp(max=8)
        if name == "add_layer_norm":
            # The operator rounds the sum, and the formula does not. This one needs no rounding.
            args[1] = (args[0] + args[1]) - args[0]
    return [args for args in found if is_float(args[0])]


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
    assert cases(name, dtype)
    for args in cases(name, dtype):
        assert_match(name, args, dtype, differentiable(name, args))
        assert_match(name, args, dtype, [0])


@pytest.mark.parametrize("name", NAMES)
def test_gradients_compile_and_pass_opcheck(name):
    torch.compiler.reset()
    args = cases(name)[-1]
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
    args = cases(name)[-1]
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


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", recurrent.RULES)
def test_a_recurrent_layer_has_gradients_through_its_states_too(name, dtype):
    place = [parameter for parameter, _ in OPERATORS[name].parameters].index("states")

    def with_states(*args):
        args = [arg.clone() if index == place else arg for index, arg in enumerate(args)]
        return getattr(opwright, name)(*args), args[place]

    for args in cases(name, dtype, token_slots=None):
        assert_match(name, args, dtype, differentiable(name, args), with_states)
        assert_match(name, args, dtype, [0], with_states)


def test_a_gradient_reaches_an_earlier_call_through_the_states():
    q, k, v = torch.randn(3, 40, 2, 8).requires_grad_()
    rows = q, k, v, -torch.rand(40, 2), torch.rand(40, 2)

    def last_results(*cuts):
        states = torch.zeros(1, 2, 8, 8)
        for part in zip(*(one.tensor_split(cuts) for one in rows), strict=True):
            result = opwright.gated_delta_rule(*part, states, torch.tensor([0]), torch.tensor([len(part[0])]))
        return torch.autograd.grad(result[-5:].sum(), v)[0]

    assert last_results()[30].any()
    torch.testing.assert_close(last_results(7, 35), last_results())


def test_what_a_recurrent_layer_cannot_differentiate_is_refused_before_it_writes():
    x, weight, slots = torch.ones(1, 1, requires_grad=True), torch.ones(1, 2), torch.tensor([0])
    states = torch.zeros(2, 1, 1)
    with pytest.raises(NotImplementedError, match="no gradient with token_slots"):
        opwright.causal_conv(x, weight, states, slots, token_slots=slots + 1)
    with pytest.raises(ValueError, match="slots: expected a slot below 2"):
        opwright.causal_conv(x, weight, states, slots + 2)
    with pytest.raises(ValueError, match="a leaf that needs a gradient"):
        opwright.causal_conv(x, weight, states.requires_grad_(), slots)
    assert not states.any()


def packed_weights(kind, *shape):
    if kind in FORMATS:
        return packed(kind, *shape)
    if kind == "gptq":
        order = torch.stack(
            [torch.randperm(shape[-1]) // 32 for _ in range(shape[0] if len(shape) == 3 else 1)]
        )
        scales, offsets = (
            torch.rand(*shape[:-1], shape[-1] // 32) / 8,
            torch.randint(16, (*shape[:-1], shape[-1] // 32)),
        )
        codes = torch.randint(16, shape, dtype=torch.uint8)
        return opwright.pack(codes, "w4a8", 32, scales, offsets.to(torch.uint8), order.int().squeeze(0))
    return opwright.pack(torch.randn(shape) / 16, kind)


@pytest.mark.parametrize("kind", [None, "int8", "int4", "w8a8", "w4a8", "fp8", "gptq", *FORMATS])
def test_networks_pass_gradients_through_packed_weights(kind, monkeypatch):
    """Those of the function of the weights' own values, though its result may come from rows of 8 bits."""
    torch.manual_seed(0)
    x, weights, ids = torch.randn(9, 256), torch.rand(9, 2), torch.rand(9, 3).argsort()[:, :2]
    dense = [packed_weights(kind, rows, 256) for rows in (512, 70, 256)]
    experts = [packed_weights(kind, 3, rows, 256) for rows in (512, 256)]
    x = x / opwright.unpack(dense[0]).norm(dim=1).max()
    calls = {
        "gated_ffn": ([x, *dense[:2], "silu", None, torch.randn(512), torch.randn(70)], [0, 5, 6]),
        "ffn": ([x, dense[2], dense[1], torch.randn(256)], [0, 3]),
        "fused_moe": ([x, *experts, ids, weights], [0, 4]),
        "grouped_linear": ([x, experts[1], torch.tensor([4, 4, 8]), torch.randn(3, 256)], [0, 3]),
        "linear_cross_entropy": ([x, dense[1], torch.arange(9), torch.randn(70)], [0, 3]),
    }
    unpack = opwright.unpack
    monkeypatch.setattr(opwright._operators, "unpack", None)
    for name, (args, wanted) in calls.items():
        plain = [unpack(arg) if getattr(arg, "dtype", None) is torch.uint8 else arg for arg in args]
        exact = gradients(getattr(formulas, name), name, plain, wanted, torch.float64)
        for got, expected in zip(gradients(getattr(opwright, name), name, args, wanted), exact, strict=True):
            assert (got - expected).norm() <= TOLERANCES["float32"] * expected.norm(), name

    for transposed, rows in ((False, x), (True, torch.randn(9, 512))):
        values = unpack(experts[0]).double()
        exact = formulas.grouped_linear(
            rows.double(), values.mT if transposed else values, torch.tensor([4, 4, 8])
        )
        got = opwright.unpacked_linear(
            rows, experts[0], torch.tensor([4, 4, 8]), transposed, exact.float(), int16=True
        )
        assert (got - 2 * exact).norm() < 3e-4 * exact.norm()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("option", "tolerance"), [("winograd", 2e-6), ("int16", 3e-4)])
def test_a_coarser_product_treats_each_row_alone_in_any_block_of_rows(option, tolerance, transposed):
    torch.manual_seed(0)
    weight, ends = torch.randn(4, 300, 300), torch.tensor([700, 700, 2300, 2490])
    x = torch.randn(2500, 300) * torch.logspace(-12, 12, 2500)[:, None]
    x[5], x[6, 7] = 0, torch.nan
    got = opwright.unpacked_linear(x, weight, ends, transposed, **{option: True})
    exact = formulas.grouped_linear(x.double(), (weight.mT if transposed else weight).double(), ends)
    is_close = (got - exact).norm(dim=1) <= tolerance * exact.norm(dim=1)
    assert (~is_close).nonzero().tolist() == [[6]] and got[6].isnan().all()
    alone = opwright.unpacked_linear(x[1700:1701], weight[2], None, transposed, **{option: True})
    assert torch.equal(alone, got[1700:1701])


@pytest.mark.parametrize("int16", [False, True])
def test_cross_entropy_over_several_blocks_of_tokens_and_words(int16):
    torch.manual_seed(0)
    x, weight, targets = torch.randn(1100, 24), torch.randn(5000, 24), torch.randint(-300, 5000, (1100,))
    args = [x, weight, targets, torch.randn(5000), 0.5, 9.0, int16]
    exact = formulas.linear_cross_entropy(x.double(), weight.double(), targets, args[3].double(), 0.5, 9.0)
    tolerance = 1e-3 if int16 else TOLERANCES["float32"]
    assert (opwright.linear_cross_entropy(*args) - exact).abs().max() < tolerance * exact.max()
    pairs = (
        gradients(module.linear_cross_entropy, None, args, [0, 1, 3], dtype)
        for module, dtype in ((opwright, None), (formulas, torch.float64))
    )
    for got, expected in zip(*pairs, strict=True):
        assert (got - expected).norm() < tolerance * expected.norm()


def test_a_word_that_is_predicted_well_keeps_its_small_loss_and_gradient():
    x, weight = torch.tensor([[30.0, 0.0]]), torch.eye(2)
    loss, gradient = opwright.linear_cross_entropy(x, weight, torch.tensor([0]), return_grad_x=True)
    rest = torch.tensor(-30.0).exp()
    torch.testing.assert_close(
        (loss, gradient), (rest[None], rest * torch.tensor([[-1.0, 1.0]])), rtol=1e-5, atol=0
    )


def test_the_gradient_that_cross_entropy_returns_has_none_of_its_own():
    x, weight, targets = torch.randn(2, 3, requires_grad=True), torch.randn(4, 3), torch.tensor([0, 3])
    loss, gradient = opwright.linear_cross_entropy(x, weight, targets, return_grad_x=True)
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), x, retain_graph=True)[0], gradient)
    with pytest.raises(NotImplementedError, match="linear_cross_entropy has no gradient for x"):
        (loss.sum() + gradient.sum()).backward()
    with pytest.raises(ValueError, match=r"targets: expected words below 4, .* got 4 at \[1\]"):
        opwright.linear_cross_entropy(x, weight, targets + 1)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_zeroes_its_share_independently(probability):
    def kept(seed):
        zeros, marks = torch.zeros(2, 4, 256, 1), torch.eye(256).expand(2, 4, 256, 256)
        return 256 * opwright.attention(zeros, zeros, marks, dropout=probability, seed=torch.tensor([seed]))

    factors = kept(1)
    torch.testing.assert_close(factors.unique(), torch.tensor([0, 1 / (1 - probability)]), rtol=1e-4, atol=0)
    assert abs(factors.mean() - 1) < 0.005 and factors.equal(kept(1))
    # Five standard deviations of a correlation over so many.
    for other in (kept(2), *(factors.roll(1, axis) for axis in range(4)), factors.roll(4, 3), factors.mT):
        assert torch.stack([factors.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 5 / 2**9.5 + 1 / 256
    with pytest.raises(ValueError, match="dropout: expected a probability"):
        opwright.attention(factors, factors, factors, dropout=1.5, seed=torch.tensor([1]))
    with pytest.raises((TypeError, ValueError), match="seed: expected one for the dropout"):
        opwright.attention(factors, factors, factors, dropout=probability)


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
