"""The norms. None keeps its statistics, which are found again in the pass that reads the rows anyway."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from .. import _operators as ops
from .elementwise import canonical
from .rules import Gradients, Pass, by_formula, rule


@rule("rms_norm", "x weight")
def _rms_norm(call: Pass, grad: Tensor) -> Gradients:
    x, weight = ops.rms_norm_backward(grad, call.given.x, call.given.weight, call.given.eps)
    return {"x": x, "weight": weight}


@rule("add_rms_norm", "out1 weight")
def _add_rms_norm(call: Pass, grad: Tensor, grad_summed: Tensor) -> Gradients:
    x, weight = ops.rms_norm_backward(grad, call.given.out1, call.given.weight, call.given.eps)
    x = ops.add(x, grad_summed)
    return {"x": x, "residual": x, "weight": weight}


@rule("gated_rms_norm", "x gate weight")
def _gated_rms_norm(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    function = functional.silu if canonical(given.activation) == "silu" else functional.sigmoid

    def formula(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
        rows = x * function(gate) if given.gate_first else x
        if given.group_size is not None:
            rows = rows.unflatten(-1, (x.shape[-1] // given.group_size, given.group_size))
        normed = (rows * (rows.square().mean(-1, keepdim=True) + given.eps).rsqrt()).reshape(x.shape)
        return weight * (normed if given.gate_first else normed * function(gate))

    return by_formula(formula, grad.float(), x=given.x, gate=given.gate, weight=given.weight)


def _through_layer_norm(call: Pass, grad: Tensor, x: Tensor) -> Gradients:
    def formula(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        # A shift changes nothing, and torch's gradient loses the digits that a large mean takes.
        x = x - x.detach().mean(-1, keepdim=True)
        return functional.layer_norm(x, x.shape[-1:], weight, bias, call.given.eps)

    return by_formula(formula, grad.float(), x=x, weight=call.given.weight, bias=call.given.bias)


@rule("layer_norm", "x weight bias")
def _layer_norm(call: Pass, grad: Tensor) -> Gradients:
    return _through_layer_norm(call, grad, call.given.x)


@rule("add_layer_norm", "x residual weight bias")
def _add_layer_norm(call: Pass, grad: Tensor, grad_summed: Tensor) -> Gradients:
    found = _through_layer_norm(call, grad, call.given.x + call.given.residual)
    x = found["x"] + grad_summed if call.given.return_sum else found["x"]
    return found | {"x": x, "residual": x}
