"""Products with a weight. A packed one passes the gradient on by its own values, a block at a time."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _operators as ops
from .elementwise import through_activation
from .rules import Gradients, Pass, rule

# The logits that exist at once, where an output layer's own gradient needs them again.
_MOST_LOGITS = 1 << 22


def multiply(x: Any, weight: Any, ends: Any = None) -> Any:
    """``linear``, or with ``ends`` ``grouped_linear``."""
    return ops.linear(x, weight) if ends is None else ops.grouped_linear(x, weight, ends)


def differentiate(grad: Tensor, x: Tensor, weight: Tensor, ends: Tensor | None, of_bias: bool = False) -> Any:
    """The gradients of `multiply` with a plain weight: of x, of the weight, and perhaps of a bias."""
    if ends is None:
        return ops.linear_backward(grad, x, weight, return_grad_bias=of_bias)
    return ops.grouped_linear_backward(grad, x, weight, ends, return_grad_bias=of_bias)


def through_product(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    ends: Tensor | None,
    needed: Collection[str],
    start: int = 0,
    stop: int | None = None,
) -> Gradients:
    """The gradients of ``x``, and of the ``weight`` and the ``bias`` if they are needed."""
    # The backward operators take one dtype.
    grad = grad.to(x.dtype)
    if weight.dtype is torch.uint8:
        found = {"x": ops.unpacked_linear(grad, weight, ends, transposed=True, start=start, stop=stop)}
        if "bias" in needed:
            no_weight = grad.new_empty(*(() if ends is None else ends.shape), grad.shape[-1], 0)
            found["bias"] = differentiate(grad, x[..., :0], no_weight, ends, of_bias=True)[2]
        return found

    stop = weight.shape[-2] if stop is None else stop
    others = 0, 0, start, weight.shape[-2] - stop
    weight = weight[..., start:stop, :].to(x.dtype)
    if "weight" not in needed and "bias" not in needed:
        return {"x": multiply(grad, weight.mT, ends)}
    results = differentiate(grad, x, weight, ends, "bias" in needed)
    found = dict(zip(("x", "weight", "bias"), results, strict=False))
    return found | {"weight": functional.pad(found["weight"], others)} if any(others) else found


@rule("linear", "x weight bias")
def _linear(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    if given.activation is not None:
        sums = ops.linear(given.x, given.weight, given.bias, start=given.start, stop=given.stop)
        grad = through_activation(given.activation, grad, sums)
    return through_product(grad, given.x, given.weight, None, call.needed, given.start, given.stop)


@rule("grouped_linear", "x weight ends")
def _grouped_linear(call: Pass, grad: Tensor) -> Gradients:
    return through_product(grad, call.given.x, call.given.weight, call.given.ends, call.needed)


@rule("unpacked_linear", "x weight ends")
def _unpacked_linear(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    found = {"addend": grad}
    grad = grad.to(given.x.dtype)
    channels: dict[str, Any] = {"start": given.start, "stop": given.stop}
    if "x" in call.needed:
        options = channels | {"int16": given.int16, "winograd": given.winograd}
        found["x"] = ops.unpacked_linear(grad, given.weight, given.ends, not given.transposed, **options)
    if "weight" in call.needed:
        by_channel, by_k = (given.x, grad) if given.transposed else (grad, given.x)
        found["weight"] = through_product(by_channel, by_k, given.weight, given.ends, ["weight"], **channels)[
            "weight"
        ]
    return found


@rule("linear_cross_entropy", "x weight targets bias out1", takes_none=True)
def _linear_cross_entropy(call: Pass, grad: Tensor | None, grad_of_gradient: Tensor | None) -> Gradients:
    if grad is None or grad_of_gradient is not None:
        return {}
    given = dict(vars(call.given))
    grad_x = given.pop("out1")
    # `opwright.linear_cross_entropy` always asks for it. Only a direct call of the torch operator lacks it.
    if not given.pop("return_grad_x"):
        _, grad_x = ops.linear_cross_entropy(**given, return_grad_x=True)
    grad = grad.masked_fill(call.given.targets < 0, 0)
    found = {"x": grad[:, None] * grad_x}
    return found if call.needed == {"x"} else found | _of_output_layer(call, grad)


def _of_output_layer(call: Pass, grad: Tensor) -> Gradients:
    """The gradients of the weight and the bias. Each token's share in them is known only now."""
    given = call.given
    words, hidden = given.weight.shape[0], given.x.shape[1]
    found = {"bias": grad.new_zeros(words)}
    if "weight" in call.needed:
        found["weight"] = grad.new_zeros(words, hidden)
    count = max(_MOST_LOGITS // words, 32)
    for x, targets, shares in zip(*(one.split(count) for one in (given.x, given.targets, grad)), strict=True):
        logits = (
            ops.unpacked_linear(x, given.weight, addend=given.bias, int16=given.int16, dtype="f32")
            * given.scale
        )
        slopes = shares[:, None] * given.scale
        if given.softcap is not None:
            capped = (logits / given.softcap).tanh()
            logits, slopes = capped * given.softcap, slopes * (1 - capped.square())
        places = targets.clamp(min=0).long()[:, None]
        errors = logits.softmax(-1).scatter_add(1, places, -torch.ones_like(shares)[:, None]) * slopes
        found["bias"] = found["bias"] + errors.sum(0)
        if "weight" in found:
            found["weight"] = found["weight"] + ops.linear(errors.T, x.float().T)
    return found
