"""The layers whose results are joined over the ranks.

They have classes of their own, so that whatever calls one gets the whole result, and no replacement of a
parent can take it for an ordinary layer.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import _operators as ops
from ..._native import Slot
from ..parts import ones
from ..weights import operand_of
from .ranks import Ranks


class Split(nn.Module):
    ranks: Ranks
    own: slice
    """This rank's inputs, outputs or experts."""
    extent: int
    """How many of those all ranks have."""


class SplitLinear(Split, nn.Linear):
    def product(self, x: Any, weight: Any, bias: Any) -> Any:
        """Of tensors or of slots."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Any:
        def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            return self.product(x.to(weight.dtype), operand_of(weight), bias)

        return _without_gradient(run, input, self.weight, self.bias)


class RowParallelLinear(SplitLinear):
    """It is given its own inputs, or all."""

    def product(self, x: Any, weight: Any, bias: Any) -> Any:
        if x.shape[-1] == self.extent:
            x = x.narrow(-1, self.own.start, self.own.stop - self.own.start)
        return self.ranks.sum_of_products(x, weight, bias)


class GatheredLinear(SplitLinear):
    """A weight that is tied to a table is whole, and each rank multiplies by its own rows of it."""

    step: int
    """The outputs of every rank but the last, which may have fewer."""
    is_whole: bool

    def product(self, x: Any, weight: Any, bias: Any) -> Any:
        rows: dict[str, Any] = {"start": self.own.start, "stop": self.own.stop} if self.is_whole else {}
        count = self.own.stop - self.own.start
        if count == self.step:
            own = ops.linear(x, weight, bias, **rows)
        elif type(x) is Slot:
            own = x.program.buffer([*x.shape[:-1], self.step], x.dtype)
            ops.linear(x, weight, bias, out=own.narrow(-1, 0, count), **rows)
            # No call may read what none has written. The last rank's filling is cut off again.
            filling = ones(x, self.step - count).to(getattr(torch, x.dtype))
            ops.add(x.narrow(-1, 0, 1), filling, out=own.narrow(-1, count, len(filling)))
        else:
            own = nn.functional.pad(ops.linear(x, weight, bias, **rows), (0, self.step - count))
        whole = self.ranks.joined(own)
        return (
            whole if whole.shape[-1] == self.extent else ops.cast(whole.narrow(-1, 0, self.extent), x.dtype)
        )


class SplitExperts(Split):
    """Every rank has all the tokens, and runs those of their experts that are its own."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.summed(super().forward, *args, **kwargs)

    def own_forward(self, *args: Any) -> Any:
        return super().forward(*args)

    def summed(
        self, run: Callable[..., Any], hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        """``run`` is given this rank's ids. transformers marks an empty slot with the first beyond them."""
        is_foreign = (top_k_index < self.own.start) | (top_k_index >= self.own.stop)
        ids = (top_k_index - self.own.start).masked_fill(is_foreign, self.own.stop - self.own.start)

        def total(x: Tensor, weights: Tensor, *_: Tensor) -> Any:
            return self.ranks.sum(run(x, ids, weights.masked_fill(is_foreign, 0)))

        return _without_gradient(total, hidden_states, top_k_weights, *self.parameters())


@cache
def split_experts(kind: Any) -> type[nn.Module]:
    return type(kind.__name__, (SplitExperts, kind), {})


def _without_gradient(function: Callable[..., Tensor], *tensors: Any) -> Any:
    """A model is often called with gradients on and never asked for one, so only a backward pass raises."""
    if torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors):
        return _Joining.apply(function, *tensors)
    return function(*tensors)


class _Joining(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *tensors: Any) -> Tensor:
        ctx.outlines = [None if one is None else (one.shape, one.dtype) for one in tensors]
        return function(*tensors)

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> Any:
        missing = partial(torch.ops.opwright._missing_gradient, grad)
        why = "accelerate", "a model that is split over ranks"
        return None, *(outline and missing(*outline, *why) for outline in ctx.outlines)
