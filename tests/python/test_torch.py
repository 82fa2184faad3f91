"""The torch operators, and the calls that have to go through them."""

import os

import pytest
import torch
from samples import ALONE, NAMES, as_tuple, assert_same, for_torch, fresh, samples, substantial
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import opwright
from opwright._gradients import RULES, recurrent
from opwright._schemas import SCHEMAS


@pytest.mark.parametrize("name", NAMES)
def test_the_torch_operator_gives_the_function_s_bits(name):
    for args in samples(name, "bfloat16"):
        expected = as_tuple(getattr(opwright, name)(*fresh(name, args)))
        results = as_tuple(getattr(torch.ops.opwright, name)(*for_torch(args)))
        assert_same(results[: len(expected)], expected)
        assert all(placeholder.numel() == 0 for placeholder in results[len(expected) :])


@pytest.mark.parametrize("name", [name for name in NAMES if SCHEMAS[name].outputs])
def test_the_outputs_for_symbolic_sizes_are_those_of_every_sample(name):
    schema = SCHEMAS[name]
    for args in samples(name, "bfloat16"):
        pairs = zip(schema.outputs(*args), schema.wanted(args), strict=True)
        stated = [(list(shape), dtype) for (shape, dtype), is_wanted in pairs if is_wanted]
        results = as_tuple(getattr(opwright, name)(*args))
        assert stated == [(list(result.shape), result.dtype) for result in results]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    for args in substantial(name, 3):
        torch.library.opcheck(getattr(torch.ops.opwright, name).default, for_torch(args))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_without_a_graph_break(name, dynamic):
    torch.compiler.reset()
    function = getattr(opwright, name)
    compiled = torch.compile(
        lambda *args: function(*args), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    for args in substantial(name, 2):
        assert_same(compiled(*fresh(name, args)), function(*args))


def test_a_compiled_graph_keeps_the_collectives_whose_results_are_unused():
    def work(x):
        opwright.barrier(ALONE)
        opwright.all_reduce(x, ALONE)
        return x + 1

    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    assert_same(compiled(torch.ones(2)), torch.full((2,), 2.0))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(torch.ones(2))
    names = [event.name for event in profile.events() if event.name.startswith("opwright::")]
    assert names == ["opwright::barrier", "opwright::all_reduce"]


def test_a_torch_operator_names_a_group_that_is_gone():
    key = opwright.Group.local(f"gone {os.getpid()}", 0, 1).key
    with pytest.raises(ValueError, match=f"all_reduce: group: expected the key of a Group .* got '{key}'"):
        torch.ops.opwright.all_reduce(torch.ones(2), key)


def test_one_graph_serves_every_size():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def routed(x, out):
        weights, ids = opwright.route(x, 2)
        rows, slots, _ = opwright.permute(x, ids, 8)
        return opwright.add(opwright.unpermute(rows, slots, weights), x[0], out=out)

    compiled = torch.compile(routed, fullgraph=True, dynamic=True, backend=count)
    for tokens in (3, 5, 9):
        x, out = torch.randn(tokens, 8), torch.empty(tokens, 8)
        assert compiled(x, out) is out
        assert_same(out, routed(x, None))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "name",
    sorted(
        set(NAMES)
        - {*RULES, *recurrent.RULES, "unpack", "sample", "top_keys", "top_blocks", "paged_top_blocks"}
    ),
)
def test_a_gradient_that_is_missing_is_an_error(name):
    args = substantial(name, 2)[-1]
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.is_floating_point():
            with pytest.raises(NotImplementedError, match=f"opwright.{name} has no gradient"):
                results = getattr(opwright, name)(*args[:index], torch.nn.Parameter(arg), *args[index + 1 :])
                as_tuple(results)[0].sum().backward()


def test_tables_and_masks_have_no_gradient():
    x, constant = torch.ones(1, 1, 4, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="rope has no gradient for"):
        opwright.rope(x, constant, constant).sum().backward()
    with pytest.raises(NotImplementedError, match="attention has no gradient for mask"):
        opwright.attention(x, x, x, constant).sum().backward()


def test_a_compiled_gradient_is_an_error_only_when_asked_for():
    x = torch.ones(1, 4, requires_grad=True)
    y = torch.compile(lambda x: opwright.multiply(x, x).mean(), fullgraph=True, backend="aot_eager")(x)
    assert y.item() == 1
    with pytest.raises(NotImplementedError, match="no gradient"):
        y.backward()


def test_no_other_way_to_a_gradient_gives_zero():
    x = torch.ones(4)
    with pytest.raises(NotImplementedError, match="no gradient"), forward_ad.dual_level():
        opwright.add(forward_ad.make_dual(x, x), x)
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch.func.jvp(lambda x: opwright.add(x, x), (x,), (x,))
    with pytest.raises(NotImplementedError, match="multiply has no gradient for x"):
        torch.func.grad(lambda x: opwright.multiply(x, x).sum())(x)
    with pytest.raises(NotImplementedError, match="rms_norm_backward has no gradient"):
        torch.func.grad(lambda x: torch.func.grad(lambda x: opwright.rms_norm(x, x).sum())(x).sum())(x)
    leaf = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(opwright.rms_norm(leaf, x).sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="rms_norm_backward has no gradient"):
        first.sum().backward()
    opwright.add(x, leaf, 3.0, out=torch.empty(4)).sum().backward()
    assert leaf.grad.tolist() == [3] * 4


def test_func_grad_composes_with_vmap():
    x, weight = torch.randn(3, 4), torch.randn(2, 4)
    assert_same(torch.func.grad(lambda x: opwright.add(x, x).sum())(x), torch.full_like(x, 2))

    def loss(weight, row):
        return opwright.linear(row[None], weight).sum()

    for_each_row = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)
    assert_same(for_each_row, x[:, None].expand(3, 2, 4))
    of_all_rows = torch.func.grad(lambda weight: torch.vmap(loss, (None, 0))(weight, x).sum())(weight)
    torch.testing.assert_close(of_all_rows, for_each_row.sum(0))
    assert_same(torch.func.jacrev(lambda row: opwright.linear(row, weight))(x[0]), weight)


def test_parameters_need_no_gradient_under_no_grad():
    weight = torch.nn.Parameter(torch.ones(4))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = opwright.add(weight, weight, out=torch.empty(4))
        assert (result.tolist(), result.requires_grad) == ([2] * 4, False)


def test_overwriting_what_autograd_saved_is_noticed():
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    y = (weight * x).sum()
    opwright.add(x, x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_tracers_see_the_call():
    x, other = torch.ones(4), torch.arange(4.0)
    assert_same(make_fx(lambda x: opwright.add(x, x))(x)(other), 2 * other)
    assert_same(torch.vmap(lambda row: opwright.add(row, x))(other.expand(2, 4)), (other + 1).expand(2, 4))

    class Double(torch.nn.Module):
        def forward(self, x):
            return opwright.add(x, x)

    assert_same(torch.export.export(Double(), (x,)).module()(other), 2 * other)


def test_tensors_that_are_more_than_their_memory():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(4)
    assert type(opwright.add(x.as_subclass(Tagged), x)) is Tagged
    assert_same(opwright.add(torch.complex(x, x).conj().imag, x), torch.zeros(4))
    result = opwright.add(torch.empty(3, 1, device="meta"), torch.empty(4, device="meta"))
    assert (result.shape, result.is_meta) == ((3, 4), True)


def test_the_dispatcher_s_route_refuses_what_the_direct_one_does():
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(TypeError, match="add: alpha"):
        opwright.add(x, x, "1")
    with pytest.raises(ValueError, match="add: y"):
        opwright.add(x, torch.ones(3))
    with pytest.raises(ValueError, match="add: out"):
        opwright.add(x, x, out=torch.ones(3, 2, 4))
    with pytest.raises(TypeError, match="add: out"):
        opwright.add(x, x, out=torch.ones(2, 4).half())
