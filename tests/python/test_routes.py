"""A call means the same by every route to a kernel, or is an error. Nothing is lost on the way."""

import ctypes

import numpy as np
import pytest
import torch
from samples import NAMES, as_tuple, assert_same, samples
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import opwright
from opwright import _dispatch, cann
from opwright._native import OPERATORS
from opwright._schemas import SCHEMAS

pytestmark = [
    pytest.mark.skipif("aclnnAdd" not in OPERATORS, reason="built without cann"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit"),
]


class Tagged(torch.Tensor):
    pass


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with opwright.Group.local(str(tmp_path_factory.mktemp("group")), 0, 1) as group:
        yield group


def by_cann(x, y, out):
    cann.add_example(x, y, out)
    return out


def by_program(x, y, out):
    program = opwright.Program()
    program.finish(opwright.add(program.input(x.shape, x.dtype), program.input(y.shape, y.dtype)))
    return program(x, y, out=out)


# Each adds x and y, and returns the tensor that it was given for the sum.
ADDERS = {
    "direct": lambda x, y, out: opwright.add(x, y, out=out),
    "dispatcher": lambda x, y, out: opwright.add(x, y.as_subclass(Tagged), out=out),
    "cann": by_cann,
    "program": by_program,
}


def negated(x):
    """Equal to x, in memory that holds -x."""
    return torch.complex(x, -x).conj().imag


@pytest.mark.parametrize("route", ADDERS)
def test_a_tensor_is_its_values_and_not_its_memory(route):
    add, x = ADDERS[route], torch.arange(1.0, 5.0)
    assert_same(add(negated(x), x, torch.empty(4)), 2 * x)
    out = negated(x)
    add(x, x, out)
    assert_same(out, 2 * x)
    for zeros in (torch._efficientzerotensor(4), torch._efficientzerotensor(6)[2:]):
        assert_same(add(zeros, x, torch.empty(4)), x)
        with pytest.raises((ValueError, RuntimeError), match=r"can be written|immutable"):
            add(x, x, zeros)


def test_negated_views_are_updated_in_place_and_cross_a_group(group):
    q, table = torch.randn(1, 1, 2, 4), torch.randn(2, 4)
    first, second = negated(q), negated(q)
    opwright.rope_in_place(first, second, table, table)
    assert_same((first, second), (opwright.rope(q, table, table),) * 2)
    assert_same(opwright.matmul_all_reduce(negated(table), torch.eye(4), group), table)


@pytest.mark.parametrize("route", ["direct", "cann", "program"])
def test_a_view_of_memory_that_is_gone_is_refused(route):
    x = torch.ones(6)[2:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="a tensor with memory"):
        ADDERS[route](x, torch.ones(4), torch.empty(4))


@pytest.mark.parametrize("route", ["direct", "dispatcher", "cann"])
def test_an_inference_tensor_is_written_only_in_inference_mode(route):
    x = torch.ones(4)
    with torch.inference_mode():
        out = torch.zeros(4)
    with pytest.raises(ValueError, match="inference tensor outside inference mode"):
        ADDERS[route](x, x, out)
    assert out.tolist() == [0] * 4
    with torch.inference_mode():
        assert ADDERS[route](x, x, out).tolist() == [2] * 4


@pytest.mark.parametrize("route", ["direct", "dispatcher"])
def test_a_read_only_array_is_never_written(route):
    q, k, table = torch.ones(1, 1, 1, 4), np.ones((1, 1, 1, 4), np.float32), torch.full([4], 2.0)
    q = q.as_subclass(Tagged) if route == "dispatcher" else q
    k.flags.writeable = False
    with pytest.raises(ValueError, match=r"rope_in_place: k: .*read-only"):
        opwright.rope_in_place(q, k, table, table)
    assert q.flatten().tolist() == k.flatten().tolist() == [1] * 4
    k.flags.writeable = True
    opwright.rope_in_place(q, k, table, table)
    assert q.flatten().tolist() == k.flatten().tolist() == [0, 0, 4, 4]


def test_an_array_beside_a_tensor_that_needs_a_gradient():
    x, array = torch.ones(1, 3, requires_grad=True), np.arange(3, dtype=np.float32)
    assert opwright.add(x, array[::-1]).tolist() == [[3, 2, 1]]
    y = opwright.linear(x, array[None, ::-1])
    array[:] = 7
    y.sum().backward()
    assert x.grad.tolist() == [[2, 1, 0]]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_capsule_of_another_major_version_is_refused(needs_gradient):
    class FromTheFuture:
        def __dlpack__(self, **options):
            capsule = np.ones(4, np.float32).__dlpack__(max_version=(1, 0))
            prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
            ctypes.c_uint32.from_address(address).value = 2
            return capsule

    with pytest.raises(TypeError, match=r"add: y: expected a tensor of DLPack 1, got one of 2\."):
        opwright.add(torch.ones(4, requires_grad=needs_gradient), FromTheFuture())


@pytest.fixture(
    params=["cann", "collective", "in place", "in place by torch.ops", "pack", "pack by torch.ops"]
)
def without_gradient(request, group):
    """A function that gives back its argument, by way of an operator that autograd cannot follow."""

    def in_place(x, rope):
        q = x.clone().view(1, 1, 4, 4)
        rope(q, torch.ones(1, 1, 4, 4), torch.ones(4), torch.zeros(4))
        return q.view(4, 4)

    return {
        "cann": lambda x: by_cann(x, torch.zeros(4, 4), torch.empty(4, 4)),
        "collective": lambda x: opwright.matmul_all_reduce(x, torch.eye(4), group),
        "in place": lambda x: in_place(x, opwright.rope_in_place),
        "in place by torch.ops": lambda x: in_place(x, torch.ops.opwright.rope_in_place),
        "pack": lambda x: opwright.linear(torch.eye(4), opwright.pack(x)).T,
        "pack by torch.ops": lambda x: opwright.unpack(torch.ops.opwright.pack(x)),
    }[request.param]


def in_dual_level(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


DIFFERENTIATORS = {
    "backward": lambda f, x: f(x.requires_grad_()).backward(),
    "compiled": lambda f, x: torch.compile(f, backend="aot_eager")(x.requires_grad_()).backward(),
    "func.grad": lambda f, x: torch.func.grad(f)(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "dual": in_dual_level,
}


@pytest.mark.parametrize("way", DIFFERENTIATORS)
def test_a_gradient_is_never_dropped(without_gradient, way):
    torch.compiler.reset()
    x = torch.randn(4, 4)
    with torch.no_grad():
        assert_same(without_gradient(torch.nn.Parameter(x)), x)
    with pytest.raises(RuntimeError, match=r"opwright\.\w+ has no gradient"):
        DIFFERENTIATORS[way](lambda x: (x + without_gradient(x)).sum(), x)


def test_no_operator_outside_torch_drops_a_gradient():
    outside = [name for name in OPERATORS if name not in SCHEMAS]
    assert len(outside) > 40
    for name in outside:
        roles = [role for _, role in OPERATORS[name].parameters]
        for index in (index for index, role in enumerate(roles) if role in ("read", "written")):
            args = [None] * len(roles)
            leaf = torch.ones(1, requires_grad=True)
            errors = []
            # One of the two is the form that the parameter takes.
            for args[index] in (leaf, [leaf]):
                with pytest.raises((NotImplementedError, TypeError)) as caught:
                    _dispatch.call(name, tuple(args), None)
                errors.append(str(caught.value))
            assert sum(f"{name} has no gradient" in error for error in errors) >= 1, errors


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx on fakes": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "export": lambda f, x: torch.export.export(Wrapped(f), (x,)).module(),
    "compile": lambda f, x: torch.compile(f, backend="aot_eager"),
}
# Recent releases have none. The suite `oldest-torch` runs it.
if hasattr(torch.jit, "trace"):
    TRACERS["jit.trace"] = lambda f, x: torch.jit.trace(f, x, check_trace=False)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_never_holds_a_result_as_a_constant(without_gradient, tracer, request):
    torch.compiler.reset()
    x, other = torch.randn(2, 4, 4)
    if request.node.callspec.params["without_gradient"] == "cann" and tracer != "compile":
        with pytest.raises(NotImplementedError, match="cannot be traced"):
            TRACERS[tracer](without_gradient, x)
    else:
        traced = TRACERS[tracer](without_gradient, x)
        assert_same((traced(x), traced(other)), (x, other))


@pytest.mark.parametrize("name", NAMES)
def test_a_trace_before_dispatch_holds_every_operator(name):
    args = samples(name)[-1]
    graph = make_fx(lambda: as_tuple(getattr(opwright, name)(*args)), pre_dispatch=True)().graph
    assert getattr(torch.ops.opwright, name).default in [node.target for node in graph.nodes]


def test_a_tensor_is_never_taken_for_a_number():
    x = torch.ones(4)
    with pytest.raises(TypeError, match="add: alpha: expected a number, got Tensor"):
        torch.func.grad(lambda alpha: opwright.add(x, x, alpha).sum() + alpha)(torch.tensor(2.0))
    if "jit.trace" in TRACERS:
        with pytest.raises(TypeError, match="route: k: expected a number, got Tensor"):
            torch.jit.trace(lambda k: opwright.route(x[None], k), torch.tensor(2))


def test_the_profiler_names_each_call_once(group):
    x = torch.ones(4, 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for add in ADDERS.values():
            add(x, x, torch.empty(4, 4))
        with pytest.raises(ValueError):
            opwright.rms_norm(x, x)
        opwright.matmul_all_reduce(x, x, group)
    events = [event for event in profile.events() if event.name.startswith("opwright::")]
    names = [event.name.removeprefix("opwright::") for event in events]
    assert names == ["add", "add", "aclnnAddExample", "program", "rms_norm", "matmul_all_reduce"]
    assert all(event.cpu_time_total > 0 for event in events)
