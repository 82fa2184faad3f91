"""Tensors that carry `Stored` weights through transformers' loader."""

from collections.abc import Sequence
from itertools import accumulate
from math import lcm
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._transformers.devices import CPU
from .._transformers.packer import consecutive
from .._transformers.standin import StandIn
from . import stored
from .memory import copy_of
from .stored import Stored

_aten = torch.ops.aten


class Deferred(StandIn):
    """It stays unread through what transformers does to a tensor as it loads: a new dtype, and stacking.

    Any other operation gets the floats. Those of a quantised weight would be far larger, so then it is an
    error.
    """

    runs: tuple[Stored, ...]
    """Its rows. Each run is in a format that does not stack with its neighbours'."""
    transposed: bool
    """Whether it is ``[..., K, N]``."""

    def __new__(
        cls, runs: Sequence[Stored], dtype: torch.dtype, transposed: bool = False, device: torch.device = CPU
    ) -> "Deferred":
        """``device`` is where it will be once it is read."""
        *leading, _, inner = runs[0].shape
        rows = sum(run.shape[-2] for run in runs)
        shape = (*leading, inner, rows) if transposed else (*leading, rows, inner)
        tensor = cls.hollow(shape, dtype, device)
        tensor.runs, tensor.transposed = merged(runs), transposed
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def is_quantised(self) -> bool:
        return any(run.is_quantised for run in self.runs)

    def floats(self) -> Tensor:
        """In the checkpoint's dtype, and perhaps the file's own memory, which must not be written."""
        parts = [run.floats() for run in self.runs]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, -2)
        return whole.mT if self.transposed else whole

    def forget(self) -> None:
        """Before it becomes a real tensor, which would inherit its attributes and keep the file mapped."""
        for name in ("runs", "transposed", "_is_param"):
            vars(self).pop(name, None)

    def exposed(self) -> Tensor:
        return copy_of(self.floats(), self.dtype).to(self.device)

    def granule(self, axis: int) -> int:
        return lcm(*(run.block for run in self.runs)) if self._is_inner(axis) else 1

    def part(self, axis: int, own: slice) -> "Deferred":
        if axis < self.ndim - 2:
            runs = [run.matrices(own) for run in self.runs]
        elif self._is_inner(axis):
            runs = [run.columns(own) for run in self.runs]
        else:
            starts = accumulate((run.shape[-2] for run in self.runs), initial=0)
            cuts = (slice(max(own.start - start, 0), max(own.stop - start, 0)) for start in starts)
            runs = [part for part in map(Stored.rows, self.runs, cuts) if part.shape[-2]]
        return Deferred(runs, self.dtype, self.transposed)

    def _is_inner(self, axis: int) -> bool:
        return axis == self.ndim - (2 if self.transposed else 1)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := _unread(func.overloadpacket, args, kwargs)) is not None:
            return result
        for leaf in tree_leaves((args, kwargs)):
            # Tied weights that are both in the checkpoint are compared.
            if isinstance(leaf, cls) and leaf.is_quantised and func.overloadpacket is not _aten.equal:
                raise ValueError(
                    f"{leaf.runs[0].name} is quantised, and loading it would need {func} of its floats"
                )
        args, kwargs = tree_map_only(cls, cls.exposed, (args, kwargs))
        return func(*args, **kwargs)


def merged(runs: Sequence[Stored]) -> tuple[Stored, ...]:
    """Joins the neighbours that stack."""
    return tuple(stored.joined(runs[group]) for group in consecutive(runs, Stored.stacks_with))


def _unread(operation: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
    """The operation's result, if that needs no element."""
    if operation in (_aten.cat, _aten.stack):
        return _stacked(operation is _aten.stack, args[0], args[1] if len(args) > 1 else 0)
    if not isinstance(tensor := args[0], Deferred):
        return None
    if operation in (_aten.alias, _aten.clone, _aten.detach):
        return Deferred(tensor.runs, tensor.dtype, tensor.transposed, tensor.device)
    if operation is _aten._to_copy and kwargs.get("device", tensor.device) == tensor.device:
        return Deferred(tensor.runs, kwargs.get("dtype", tensor.dtype), tensor.transposed, tensor.device)
    if operation is _aten.transpose and {axis % tensor.ndim for axis in args[1:]} == {
        tensor.ndim - 2,
        tensor.ndim - 1,
    }:
        return Deferred(tensor.runs, tensor.dtype, not tensor.transposed, tensor.device)
    return None


def _stacked(adds_axis: bool, tensors: Sequence[Any], axis: int) -> Deferred | None:
    if not all(isinstance(tensor, Deferred) and not tensor.transposed for tensor in tensors):
        return None
    first, runs = tensors[0], [run for tensor in tensors for run in tensor.runs]
    if adds_axis and axis == 0 and first.ndim == 2 and len(runs) == len(tensors):
        return Deferred([stored.experts(runs)], first.dtype)
    others_agree = len({(*run.shape[:-2], run.shape[-1]) for run in runs}) == 1
    if not adds_axis and axis % first.ndim == first.ndim - 2 and others_agree:
        return Deferred(runs, first.dtype)
    return None
