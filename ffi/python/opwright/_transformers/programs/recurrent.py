"""The stubs of recurrent layers: transformers' causal convolution, delta rule and Mamba2 scan.

Each model's file has its own copy of these functions, so each copy is first compared with the operator.
"""

import re
from functools import cache
from math import inf
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ... import _operators as ops
from ..activations import activation_name
from ..parallel.parts import JoinedProduct
from ..patches import function_of
from ..recognition import Probe, Unrecognised, attempt, require_agreement
from .graph import Graph, Space
from .rows import BY_TOKEN, Axes, Handle, Result
from .tracer import Tracer

_BY_CHANNEL = Axes(Space.TOKENS, (0, 2))
# A layer hands on all of its model's keywords. These change no result.
_HARMLESS = re.compile(r"is_causal|num_items_in_batch|output_\w+|position_ids|return_dict|use_cache")


class Recurrence(NamedTuple):
    layer: int | None
    """Its index in the cache, or None without one."""
    state: tuple[int, ...]
    """The shape of one sequence's."""
    option: Any
    """The convolution's activation, whether the delta rule normalises, or the limits of the scan's step."""


def _refuse(options: dict[str, Any]) -> None:
    if any(value is not None for name, value in options.items() if not _HARMLESS.fullmatch(name)):
        raise Unrecognised("a recurrent layer is given more than a program takes")


def _quiet(function: Any) -> Any:
    """Without the wrappers, which would warn that transformers' reference code is slow."""
    scope = {name: function_of(one) or one for name, one in function.__globals__.items()}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _one_sequence(*state: int) -> tuple[Tensor, Tensor, Tensor]:
    """The states, slots and ends of five tokens."""
    return torch.zeros(1, *state, dtype=torch.float32, device="cpu"), torch.tensor([0]), torch.tensor([5])


def _add(tracer: Tracer, operation: str, detail: Recurrence, *rest: Any) -> Any:
    """The two kinds of scan keep their states in the same place."""
    rivals = ("convolve",) if operation == "convolve" else ("delta_rule", "scan")
    taken = [node.detail.layer for node in tracer.nodes if node.operation in rivals]
    if detail.layer is not None and (detail.layer in taken or type(detail.layer) is not int):
        raise Unrecognised("it does not give each recurrent layer a layer of the cache")
    return tracer.add(operation, detail, *rest)


def convolve(
    own_cache: Any,
    tracer: Tracer,
    module: nn.Module,
    function: Any,
    conv: Any,
    x: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    **options: Any,
) -> Any:
    _refuse(options)
    _check_convolution(function)
    name = None if activation is None else activation_name(ACT2FN[activation])
    channels, depth, width = conv.weight.shape
    is_usual = depth == 1 and conv.kernel_size == (width,) and conv.weight.dtype is x.dtype
    if not is_usual or name != (activation and "silu") or cache is not own_cache:
        raise Unrecognised("its convolution is not the usual one")
    tracer.guard.keep_parameter(conv, "bias")
    weight = tracer.followed(conv.weight).squeeze(1)
    inputs = [tracer.view(x, _BY_CHANNEL), tracer.constant(weight), tracer.constant(conv.bias)]
    detail = Recurrence(None if cache is None else layer_idx, (width, channels), name)
    return _add(tracer, "convolve", detail, inputs, Result(_BY_CHANNEL, x.shape, x.dtype))


@cache
def _check_convolution(function: Any) -> None:
    probe = Probe()
    x, conv = probe.random(5, 3), SimpleNamespace(weight=probe.random(3, 1, 4), bias=probe.random(3))
    ours = ops.causal_conv(x, conv.weight[:, 0], *_one_sequence(3, 4), bias=conv.bias, activation="silu")
    require_agreement(attempt(_quiet(function), conv, x.T[None], None, 0, activation="silu"), ours.T[None])


def delta_rule(
    tracer: Tracer,
    module: nn.Module,
    function: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Any = None,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Any:
    _refuse(options)
    _check_delta_rule(function, g.dim(), use_qk_l2norm_in_kernel)
    handle = tracer.handle_of(initial_state)
    if initial_state is not None and (handle is None or handle.kind != "state" or handle.steps):
        raise Unrecognised("its delta rule starts from a state that is not the cache's")
    layer = None if handle is None else handle.detail
    rows = q, *(tracer.cast(one, q.dtype) for one in (k, v))
    gates = (one if one.dtype is q.dtype else tracer.cast(one, torch.float32) for one in (g, beta))
    detail = Recurrence(layer, (v.shape[2], k.shape[3], v.shape[3]), bool(use_qk_l2norm_in_kernel))
    inputs = [tracer.view(one, BY_TOKEN) for one in (*rows, *gates)]
    result = _add(tracer, "delta_rule", detail, inputs, Result(BY_TOKEN, v.shape, q.dtype))
    return result, tracer.handle(Handle("new state", layer), (), torch.float32)


@cache
def _check_delta_rule(function: Any, gate_rank: int, normalize: bool) -> None:
    probe = Probe()
    q, k, v = (probe.random(5, 2, width) / 2 for width in (4, 4, 3))
    g, beta = -probe.random(*(5, 2, 4)[: gate_rank - 1]).abs(), probe.random(5, 2).sigmoid()
    states, slots, ends = _one_sequence(2, 4, 3)
    ours = ops.gated_delta_rule(q, k, v, g, beta, states, slots, ends, normalize=normalize)
    rows = (one[None] for one in (q, k, v, g, beta))
    theirs = attempt(_quiet(function), *rows, output_final_state=True, use_qk_l2norm_in_kernel=normalize)
    require_agreement(theirs, (ours[None], states))


def scan(
    own_cache: Any,
    tracer: Tracer,
    module: Any,
    function: Any,
    twin: Any,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    cache: Any,
    **options: Any,
) -> Any:
    _refuse(options)
    _check_scan(function)
    if twin._parameters is not module._parameters or cache is not own_cache:
        raise Unrecognised("its scan is given another module or cache")
    heads, groups, size = module.num_heads, module.n_groups, module.ssm_state_size
    rows = x.unflatten(2, (heads, -1)), dt, b.unflatten(2, (groups, size)), c.unflatten(2, (groups, size))
    inputs = [tracer.view(tracer.cast(one, x.dtype), BY_TOKEN) for one in rows]
    inputs += [tracer.constant(one) for one in (module.A_log, module.D, module.dt_bias)]  # type: ignore[misc]
    layer = None if cache is None else module.layer_idx
    detail = Recurrence(layer, (heads, x.shape[2] // heads, size), tuple(map(float, module.time_step_limit)))
    return _add(tracer, "scan", detail, inputs, Result(BY_TOKEN, x.shape, x.dtype))


@cache
def _check_scan(function: Any) -> None:
    probe = Probe()
    x, dt, b, c = probe.random(5, 4, 3), probe.random(5, 4), probe.random(5, 2, 2), probe.random(5, 2, 2)
    a_log, d, dt_bias = probe.random(3, 4)
    sizes = {"num_heads": 4, "head_dim": 3, "intermediate_size": 12, "n_groups": 2, "ssm_state_size": 2}
    mixer = SimpleNamespace(
        A_log=a_log, D=d, dt_bias=dt_bias, time_step_limit=(0.0, inf), chunk_size=4, **sizes
    )
    ours = ops.mamba2_scan(x, dt, a_log, b, c, *_one_sequence(4, 3, 2), d=d, dt_bias=dt_bias)
    rows = (one.flatten(1)[None] for one in (x, b, c, dt))
    require_agreement(attempt(_quiet(function), mixer, *rows, None), ours.flatten(1)[None])


def zero_padding(
    padding: Tensor | None, tracer: Tracer, module: Any, function: Any, x: Tensor, mask: Any
) -> Any:
    """For ``apply_mask_to_padding_states``. ``padding`` is the mask that a model's trace has given."""
    if tracer.value_of(mask) is not None:
        return NotImplemented
    if (mask is None) != (padding is None) or (
        padding is not None and not mask.equal(padding[:, -x.shape[1] :])
    ):
        raise Unrecognised("its recurrent layers are not told of the padding")
    return tracer.add("zero_padding", None, [tracer.view(x, BY_TOKEN)], Result(BY_TOKEN, x.shape, x.dtype))


def ignores_padding(graph: Graph) -> bool:
    """Whether padding before a sequence's first token leaves its states at zero, as if it were not there."""
    zeros: set[int] = set()
    for node in graph.nodes:
        are_zero = [value in zeros for value in node.reads()]
        match node.operation:
            case "zero_padding":
                is_zero = True
            case "linear":
                is_zero = are_zero[0] and all(one.module.bias is None for one in node.detail.layers)
            case "joined" if isinstance(node.detail, JoinedProduct):
                is_zero = are_zero[0] and node.detail.module.bias is None
            case "multiply":
                is_zero = any(are_zero)
            case "convolve" | "scan" | "delta_rule":
                # The delta rule adds nothing to its state where the keys are zero.
                if not are_zero[node.operation == "delta_rule"]:
                    return False
                is_zero = node.operation == "convolve" and node.inputs[2] is None
            case _:
                is_zero = node.operation in ("cast", "concatenate", "scale") and all(are_zero)
        zeros.update(node.outputs if is_zero else ())
    return True
