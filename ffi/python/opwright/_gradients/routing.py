"""The choice of experts, and the moves of rows to and from them."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import _operators as ops
from .elementwise import canonical
from .rules import Gradients, Pass, by_formula, rule


def groups_of(rows: int, ends: Tensor) -> Tensor:
    """The group of each row. Those past the last are in one more."""
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)


def by_row(bias: Tensor, ends: Tensor | None, rows: int) -> Tensor:
    """Each row's group's bias, or zeros past the last group."""
    return bias if ends is None else functional.pad(bias, (0, 0, 0, 1))[groups_of(rows, ends)]


def weights_by_row(weights: Tensor, slots: Tensor) -> Tensor:
    """``[rows, 1]`` of f32: the routing weight of each row of `permute`, or zero for an empty one."""
    count = slots.numel()
    places = slots.flatten().long() % (count + 1)
    sorted_weights = weights.new_zeros(count + 1, dtype=torch.float32).scatter(
        0, places, weights.flatten().float()
    )
    return sorted_weights[:count, None]


@rule("route", "logits out1")
def _route(call: Pass, grad: Tensor, _: Tensor) -> Gradients:
    given = call.given

    def formula(logits: Tensor) -> Tensor:
        scores = logits.softmax(-1) if canonical(given.scoring) == "softmax" else logits.sigmoid()
        weights = scores.gather(-1, given.out1.long())
        if given.renormalize:
            total = weights.sum(-1, keepdim=True) + given.eps
            weights = weights / total.masked_fill(total == 0, 1)
        return weights * given.scale  # type: ignore[no-any-return]

    # The bias only steers the choice.
    return by_formula(formula, grad, logits=given.logits) | {"bias": grad.new_zeros(given.logits.shape[-1])}


@rule("permute", "out1")
def _permute(call: Pass, grad: Tensor, *_: Tensor) -> Gradients:
    return {"x": ops.unpermute(grad, call.given.out1)}


@rule("permute_by_map", "out1")
def _permute_by_map(call: Pass, grad: Tensor, *others: Tensor) -> Gradients:
    slots, grad_row_weights = call.given.out1, others[-1]
    found = {"x": ops.unpermute(grad, slots)}
    if "weights" in call.needed:
        found["weights"] = ops.unpermute(grad_row_weights[:, None], slots.reshape(-1, 1)).view(slots.shape)
    return found


@rule("unpermute", "rows slots weights")
def _unpermute(call: Pass, grad: Tensor) -> Gradients:
    rows, weights = ops.unpermute_backward(grad, call.given.rows, call.given.slots, call.given.weights)
    return {"rows": rows, "weights": weights}
