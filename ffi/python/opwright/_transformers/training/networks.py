"""What lies around the two products of an MLP or of experts. Only the gate's input is kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import _operators as ops
from ..._gradients.elementwise import Gating
from ..._gradients.routing import weights_by_row
from .recomputation import recomputable


def gate(gating: Gating, is_quantised: bool, sums: Tensor, *factors: Tensor) -> Tensor:
    """With ``factors`` ``[rows, 1]``, each row of the result is multiplied by its own.

    The sums are half of all that a layer keeps. Those of a quantised weight are kept as bf16. That leaves
    the forward pass as it is, and moves the gradients by about 0.3%.
    """
    kept = sums.detach()
    if is_quantised and sums.dtype is torch.float32 and sums.requires_grad:
        kept = ops.cast(kept, torch.bfloat16)
    return recomputable(_Gate.apply(gating, kept, sums, *factors), partial(_gated, gating), kept, *factors)


def _gated(gating: Gating, sums: Tensor, factors: Tensor | None = None) -> Any:
    rows = gating.apply(_as_rows(sums))
    hidden = rows.view(*sums.shape[:-1], rows.shape[1]).detach()
    return hidden if factors is None else hidden.mul_(factors)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gating: Gating, kept: Tensor, sums: Tensor, *factors: Tensor) -> Any:
        ctx.gating = gating
        ctx.save_for_backward(kept, *factors)
        return _gated(gating, sums, *factors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        sums, *factors = ctx.saved_tensors
        of_factors = []
        if factors:
            of_factors = [_gated(ctx.gating, sums).float().mul_(grad).sum(-1, keepdim=True)]
            grad = grad * factors[0]
        return None, None, ctx.gating.backward(_as_rows(grad), _as_rows(sums)).view(sums.shape), *of_factors


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    gate: Callable[..., Tensor],
    up: Callable[..., Tensor],
    down: Callable[..., Tensor],
) -> Any:
    """``up`` and ``down`` are given rows and their ends. The second must be linear: the routing weights apply
    before it, so that its result need not be kept for their gradient."""
    rows, slots, ends = ops.permute(x, ids, count)
    sums = up(recomputable(rows, partial(_permuted, count), x, ids), ends)
    return _Sum.apply(down(gate(sums, weights_by_row(weights, slots)), ends), slots, ids, count)


def _permuted(count: int, x: Tensor, ids: Tensor) -> Any:
    return ops.permute(x, ids, count)[0]


class _Sum(torch.autograd.Function):
    """``unpermute`` with no weights, which needs none of the rows for its gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, ids: Tensor, count: int) -> Any:
        ctx.count = count
        ctx.save_for_backward(ids)
        return ops.unpermute(rows, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _permuted(ctx.count, grad, *ctx.saved_tensors), None, None, None
