"""Feed-forward networks and experts. Only their input is kept: the projection up is computed again."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _operators as ops
from .elementwise import Gating
from .products import through_product
from .routing import by_row, groups_of, weights_by_row
from .rules import Gradients, Pass, rule


class _Network(NamedTuple):
    """The names of its parameters."""

    first: str
    second_up: str | None
    down: str
    up_bias: str | None = None
    down_bias: str | None = None


def _gating(given: SimpleNamespace, **fixed: Any) -> Gating:
    return Gating(**{name: getattr(given, name) for name in Gating._fields if hasattr(given, name)}, **fixed)


def _through_network(
    call: Pass,
    names: _Network,
    gating: Gating,
    grad: Tensor,
    x: Tensor,
    ends: Tensor | None = None,
    factors: Tensor | None = None,
) -> Gradients:
    """For rows ``[M, H]``. ``factors`` ``[M, 1]`` multiply their results, and get a gradient too."""
    operands: list[Any] = [name and getattr(call.given, name) for name in names]
    first, second_up, _, up_bias, down_bias = operands
    ups = {names.first: first} | ({} if second_up is None else {names.second_up: second_up})
    sums = torch.cat([ops.unpacked_linear(x, weight, ends, dtype="f32") for weight in ups.values()], -1)
    if up_bias is not None:
        sums = sums + by_row(up_bias, ends, len(x))
    hidden = gating.apply(sums)
    found: Gradients = {}

    def through(grad: Tensor, x: Tensor, weight: Any, bias: Any) -> Gradients:
        needed = [key for key, name in (("weight", weight), ("bias", bias)) if name in call.needed]
        gradients = through_product(grad, x, getattr(call.given, weight), ends, needed)
        if "weight" in needed:
            found[weight] = gradients["weight"]
        return gradients

    # The factors join the hidden rows, so that their own gradient needs no projection down.
    weighted = hidden if factors is None else hidden * factors
    of_down = through(grad, weighted.to(x.dtype), names.down, names.down_bias if factors is None else None)
    grad_hidden = of_down["x"].float()
    if factors is not None:
        found["factors"] = (grad_hidden * hidden).sum(-1)
        grad_hidden = grad_hidden * factors
        if down_bias is not None and ends is not None:
            found["factors"] = found["factors"] + (grad.float() * by_row(down_bias, ends, len(x))).sum(-1)
            zeros = factors.new_zeros(len(down_bias) + 1, grad.shape[1])
            of_down["bias"] = zeros.index_add(0, groups_of(len(x), ends), grad * factors)[:-1]
    if "bias" in of_down:
        found[str(names.down_bias)] = of_down["bias"]

    halves = gating.backward(grad_hidden, sums).tensor_split(len(ups), -1)
    of_ups = [through(half, x, name, names.up_bias) for half, name in zip(halves, ups, strict=True)]
    if names.up_bias in call.needed:
        found[str(names.up_bias)] = torch.cat([one["bias"] for one in of_ups], -1)
    return found | {"x": of_ups[0]["x"] if len(ups) == 1 else of_ups[0]["x"] + of_ups[1]["x"]}


def _through_dense(call: Pass, names: _Network, gating: Gating, grad: Tensor) -> Gradients:
    x = call.given.x
    rows = x.shape[:-1].numel()
    found = _through_network(
        call, names, gating, grad.reshape(rows, grad.shape[-1]), x.reshape(rows, x.shape[-1])
    )
    return found | {"x": found["x"].reshape(x.shape)}


@rule("ffn", "x up down up_bias down_bias")
def _ffn(call: Pass, grad: Tensor) -> Gradients:
    names = _Network("up", None, "down", "up_bias", "down_bias")
    return _through_dense(call, names, _gating(call.given, gated=False), grad)


_GATED = _Network("gate_up", "up", "down", "gate_up_bias", "down_bias")
_SHARED = _Network("shared_gate_up", "shared_up", "shared_down")


@rule("gated_ffn", "x " + " ".join(filter(None, _GATED)))
def _gated_ffn(call: Pass, grad: Tensor) -> Gradients:
    return _through_dense(call, _GATED, _gating(call.given), grad)


@rule("fused_moe", "x ids weights shared_weights " + " ".join(filter(None, (*_GATED, *_SHARED))))
def _fused_moe(call: Pass, grad: Tensor) -> Gradients:
    given, gating = call.given, _gating(call.given)
    local = given.down.shape[0]
    experts = given.first_expert + local if given.experts is None else given.experts
    choice: dict[str, Any] = {"first_expert": given.first_expert, "local_experts": local}
    rows, slots, ends = ops.permute(given.x, given.ids, experts, **choice)
    grad_rows, _, _ = ops.permute(grad, given.ids, experts, **choice)
    found = _through_network(
        call, _GATED, gating, grad_rows, rows, ends, weights_by_row(given.weights, slots)
    )
    found["x"] = ops.unpermute(found["x"], slots)
    found["weights"] = ops.unpermute(found.pop("factors")[:, None], slots.reshape(-1, 1)).view(slots.shape)
    if given.shared_down is None:
        return found

    factors = None if given.shared_weights is None else given.shared_weights.float()[:, None]
    shared = _through_network(call, _SHARED, gating, grad, given.x, None, factors)
    if factors is not None:
        shared["shared_weights"] = shared.pop("factors")
    return found | shared | {"x": found["x"] + shared["x"]}
