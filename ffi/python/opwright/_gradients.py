"""The backward pass of each torch operator that has one, in terms of the other operators.

A rule takes a `Pass` and the gradient of each output, and returns gradients by the names of the
parameters. It may leave out those that are not needed. One that is needed and left out is an error.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _operators as ops

Gradients = dict[str, Tensor]


class Pass(NamedTuple):
    given: SimpleNamespace
    """The forward call's arguments, and those of its outputs that the rule keeps."""
    needed: set[str]


class Rule(NamedTuple):
    differentiate: Callable[..., Gradients]
    keeps: tuple[str, ...]
    """The tensors that it reads: parameters by name, and outputs as ``out0`` and ``out1``."""


RULES: dict[str, Rule] = {}
_Function = Callable[..., Gradients]


def _rule(name: str, keeps: str = "") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES[name] = Rule(function, tuple(keeps.split()))
        return function

    return register


@_rule("add")
def _add(call: Pass, grad: Tensor) -> Gradients:
    # Autograd sums each over the axes along which its input was broadcast.
    return {"x": grad, "y": grad if call.given.alpha == 1 else grad * call.given.alpha}


@_rule("rms_norm", "x weight")
def _rms_norm(call: Pass, grad: Tensor) -> Gradients:
    x, weight = ops.rms_norm_backward(grad, call.given.x, call.given.weight, call.given.eps)
    return {"x": x, "weight": weight}


@_rule("add_rms_norm", "out1 weight")
def _add_rms_norm(call: Pass, grad: Tensor, grad_summed: Tensor) -> Gradients:
    x, weight = ops.rms_norm_backward(grad, call.given.out1, call.given.weight, call.given.eps)
    x = ops.add(x, grad_summed)
    return {"x": x, "residual": x, "weight": weight}


@_rule("rope", "cos sin positions")
def _rope(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    grad = ops.rope_backward(grad, given.cos, given.sin, given.interleaved, given.positions)
    if given.deinterleave:
        rotated = given.cos.shape[-1]
        pairs = torch.stack(grad[..., :rotated].tensor_split(2, -1), -1)
        grad = torch.cat([pairs.flatten(-2), grad[..., rotated:]], -1)
    return {"x": grad}


def _through_activation(name: str, grad: Tensor, sums: Tensor) -> Tensor:
    grad, sums, aten = grad.float(), sums.float(), torch.ops.aten
    match name.strip().lower().replace("-", "_"):
        case "relu":
            return grad * (sums > 0)
        case "relu2":
            return grad * 2 * sums.relu()
        case "gelu" | "gelu_tanh" as gelu:
            result: Tensor = aten.gelu_backward(grad, sums, approximate="none" if gelu == "gelu" else "tanh")
            return result
        case other:
            sums = sums * {"silu": 1.0, "quick_gelu": 1.702}[other]
            gate = functional.sigmoid(sums)
            return grad * gate * (1 + sums * (1 - gate))


def _product(
    call: Pass, grad: Tensor, forward: Any, backward: Any, channels: slice, *ends: Tensor
) -> Gradients:
    x, weight = call.given.x, call.given.weight
    if weight.dtype is torch.uint8:
        weight = ops.unpack(weight)
    start, stop, _ = channels.indices(weight.shape[-2])
    others, weight = (0, 0, start, weight.shape[-2] - stop), weight[..., channels, :]
    # The backward operators take one dtype. Autograd rounds each gradient to that of its input.
    grad, weight = grad.to(x.dtype), weight.to(x.dtype)
    if call.needed == {"x"}:
        return {"x": forward(grad, weight.mT, *ends)}
    results = backward(grad, x, weight, *ends, return_grad_bias="bias" in call.needed)
    gradients = dict(zip(("x", "weight", "bias"), results, strict=False))
    return gradients | {"weight": functional.pad(results[1], others)} if any(others) else gradients


@_rule("linear", "x weight bias")
def _linear(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    if given.activation is not None:
        sums = ops.linear(given.x, given.weight, given.bias, start=given.start, stop=given.stop)
        grad = _through_activation(given.activation, grad, sums).to(grad.dtype)
    return _product(call, grad, ops.linear, ops.linear_backward, slice(given.start, given.stop))


@_rule("grouped_linear", "x weight ends")
def _grouped_linear(call: Pass, grad: Tensor) -> Gradients:
    return _product(call, grad, ops.grouped_linear, ops.grouped_linear_backward, slice(None), call.given.ends)


@_rule("permute", "out1")
def _permute(call: Pass, grad: Tensor, *_: Tensor) -> Gradients:
    return {"x": ops.unpermute(grad, call.given.out1)}


@_rule("permute_by_map", "out1")
def _permute_by_map(call: Pass, grad: Tensor, *others: Tensor) -> Gradients:
    slots, grad_row_weights = call.given.out1, others[-1]
    found = {"x": ops.unpermute(grad, slots)}
    if "weights" in call.needed:
        found["weights"] = ops.unpermute(grad_row_weights[:, None], slots.reshape(-1, 1)).view(slots.shape)
    return found


@_rule("unpermute", "rows slots weights")
def _unpermute(call: Pass, grad: Tensor) -> Gradients:
    rows, weights = ops.unpermute_backward(grad, call.given.rows, call.given.slots, call.given.weights)
    return {"rows": rows, "weights": weights}


def _attend(call: Pass, grad: Tensor, grad_lse: Tensor | None, forward: Any, backward: Any) -> Gradients:
    given = dict(vars(call.given))
    result, lse = given.pop("out0"), given.pop("out1")
    gate, has_lse, found = given.pop("gate"), given.pop("return_lse"), {}
    # `opwright.attention` always asks for the log-sum-exp. Only a direct call of the torch operator lacks it.
    if gate is not None or not has_lse:
        result, lse = forward(**given, return_lse=True)
        grad_lse = grad_lse if has_lse else None
    if gate is not None:
        share = gate.float().sigmoid()
        found["gate"] = grad * share * (1 - share) * result
        grad = (grad * share).to(grad.dtype)
    wanted = "sinks" in call.needed
    results = backward(grad, result=result, lse=lse, **given, grad_lse=grad_lse, return_grad_sinks=wanted)
    return found | dict(zip(("q", "k", "v", "sinks"), results, strict=False))


@_rule("attention", "q k v mask sinks gate relative_bias alibi_slopes out0 out1")
def _attention(call: Pass, grad: Tensor, grad_lse: Tensor) -> Gradients:
    return _attend(call, grad, grad_lse, ops.attention, ops.attention_backward)


@_rule("varlen_attention", "q k v q_ends kv_ends sinks gate relative_bias alibi_slopes out0 out1")
def _varlen_attention(call: Pass, grad: Tensor, grad_lse: Tensor) -> Gradients:
    return _attend(call, grad, grad_lse, ops.varlen_attention, ops.varlen_attention_backward)


@_rule("block_sparse_attention", "q k v q_ends kv_ends blocks out0 out1")
def _block_sparse_attention(call: Pass, grad: Tensor, grad_lse: Tensor | None) -> Gradients:
    given = dict(vars(call.given))
    result, lse = given.pop("out0"), given.pop("out1")
    if not given.pop("return_lse"):
        result, lse = ops.block_sparse_attention(**given, return_lse=True)
        grad_lse = None
    q, k, v = ops.block_sparse_attention_backward(grad, result=result, lse=lse, **given, grad_lse=grad_lse)
    return {"q": q, "k": k, "v": v}


@_rule("window_pool", "x weight ends")
def _window_pool(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    x, weight = ops.window_pool_backward(grad, given.x, given.weight, given.ends, given.stride)
    return {"x": x, "weight": weight}
