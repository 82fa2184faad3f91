"""Sums, products, activations, gates and rotations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _operators as ops
from .rules import Gradients, Pass, rule

_aten = torch.ops.aten


def canonical(choice: str) -> str:
    """The operators take any letter case, and hyphens."""
    return choice.strip().lower().replace("-", "_")


def through_activation(name: str, grad: Tensor, x: Tensor) -> Any:
    """The gradient of the function's input, in f32."""
    grad, x = grad.float(), x.float()
    match canonical(name):
        case "relu":
            return grad * (x > 0)
        case "relu2":
            return grad * 2 * x.relu()
        case "gelu" | "gelu_tanh" as gelu:
            return _aten.gelu_backward(grad, x, approximate="none" if gelu == "gelu" else "tanh")
        case "sigmoid":
            return _aten.sigmoid_backward(grad, x.sigmoid())
        case "tanh":
            return _aten.tanh_backward(grad, x.tanh())
        case "softplus":
            return grad * x.sigmoid()
        case "exp":
            return grad * x.exp()
        case other:
            x = x if other == "silu" else x * {"quick_gelu": 1.702}[other]
            if not torch.is_grad_enabled():
                return _aten.silu_backward(grad, x)
            # That one has no derivative of its own.
            gate = x.sigmoid()
            return grad * gate * (1 + x * (1 - gate))


class Gating(NamedTuple):
    """What lies between the two products of a network, as the options of ``fused_moe``."""

    activation: str
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    up_offset: float | None = None
    alpha: float | None = None

    def apply(self, sums: Any) -> Any:
        """To rows ``[M, N]``: a tensor, or a slot of a program."""
        if not self.gated:
            return ops.activate(sums, self.activation)
        gate, up = self._halves(sums)
        return ops.gate(gate, up, self.activation, self.limit, self.up_offset, self.alpha)

    def backward(self, grad: Tensor, sums: Tensor) -> Any:
        """The gradient of the sums. They may have 16 bits where ``grad`` is f32."""
        if not self.gated:
            return through_activation(self.activation, grad, sums)
        options = self.activation, self.limit, self.up_offset, self.alpha
        gate, up = self._halves(sums)
        if torch.is_grad_enabled():
            # As under `torch.func`, where nothing can be written in place.
            halves = ops.gate_backward(grad, gate, up, *options)
            return torch.stack(halves, 2 if self.interleaved else 1).flatten(1)
        whole = grad.new_empty(sums.shape)
        ops.gate_backward(grad, gate, up, *options, out=self._halves(whole))
        return whole

    def _halves(self, sums: Any) -> tuple[Any, Any]:
        rows, width = sums.shape[0], sums.shape[1] // 2
        if not self.interleaved:
            return sums.narrow(1, 0, width), sums.narrow(1, width, width)
        pairs = sums.reshape(rows, width, 2)
        return pairs.narrow(2, 0, 1).reshape(rows, width), pairs.narrow(2, 1, 1).reshape(rows, width)


# Autograd sums each gradient over the axes along which its input was broadcast, and rounds it to that dtype.


@rule("cast", "")
def _cast(call: Pass, grad: Tensor) -> Gradients:
    return {"x": grad}


@rule("add")
def _add(call: Pass, grad: Tensor) -> Gradients:
    return {"x": grad, "y": grad if call.given.alpha == 1 else grad * call.given.alpha}


@rule("activate", "x")
def _activate(call: Pass, grad: Tensor) -> Gradients:
    return {"x": through_activation(call.given.activation, grad, call.given.x)}


@rule("gate", "gate up")
def _gate(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    inputs = given.gate.expand_as(grad), given.up.expand_as(grad)
    gate, up = ops.gate_backward(grad, *inputs, given.activation, given.limit, given.up_offset, given.alpha)
    return {"gate": gate, "up": up}


@rule("rope", "cos sin positions")
def _rope(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    grad = ops.rope_backward(grad, given.cos, given.sin, given.interleaved, given.positions)
    if given.deinterleave:
        rotated = given.cos.shape[-1]
        pairs = torch.stack(grad[..., :rotated].tensor_split(2, -1), -1)
        grad = torch.cat([pairs.flatten(-2), grad[..., rotated:]], -1)
    return {"x": grad}
