"""Parts that describe their operator calls once, for eager calls and for programs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _operators as ops
from .._native import Slot
from .replacement import Replacement
from .weights import operand_of

#: Gives the operand for ``table[name]``: a tensor, a slot of a program, or None if that is.
Fetch = Callable[[Any, str], Any]


def fetch_now(table: Any, name: str) -> Any:
    """The `Fetch` of an eager call."""
    return operand_of(table[name])


class Part(Replacement):
    """Each has ``compute(fetch, *rows)``, which makes its operator calls on tensors or on slots."""

    settings: tuple[str, ...] = ()
    """The attributes that ``compute`` reads and the guard does not keep. A program must keep them."""

    def accepts(self, dtype: torch.dtype) -> bool:
        """Whether ``compute`` means the same as the module for rows of this dtype."""
        return dtype is self.dtype

    def takes(self, x: Any) -> bool:
        return isinstance(x, Tensor) and self.accepts(x.dtype) and not self.autocasts() and self.reaches(x)

    def wants_gradient(self, *inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and (any(x.requires_grad for x in inputs) or self.guard.trainable())


# On tensors these use torch, which has gradients and runs on a GPU too.


def in_f32(x: Any) -> Any:
    if type(x) is not Slot:
        return x.float()
    return x if x.dtype == "float32" else ops.cast(x, "f32")


def plus_one(x: Any) -> Any:
    """In f32."""
    return ops.add(in_f32(x), ones(x, 1)) if type(x) is Slot else x.float() + 1


def ones(beside: Any, count: int) -> Tensor:
    """In f32. Beside a slot, they are a constant of its program."""
    if type(beside) is not Slot:
        return torch.ones(count, dtype=torch.float32, device=beside.device)
    with torch.inference_mode(False):
        return torch.ones(count, dtype=torch.float32, device="cpu")


def joined(vectors: Sequence[Any]) -> Any:
    """End to end, or None if they are."""
    first, start = vectors[0], 0
    if len(vectors) == 1 or first is None:
        return first
    if type(first) is not Slot:
        return torch.cat(list(vectors))
    whole = first.program.buffer([sum(vector.shape[0] for vector in vectors)], first.dtype)
    for vector in vectors:
        ops.cast(vector, first.dtype, out=whole.narrow(0, start, vector.shape[0]))
        start += vector.shape[0]
    return whole
