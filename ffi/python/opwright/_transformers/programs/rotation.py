"""Recognises a model's ``apply_rotary_pos_emb`` by its results. transformers has it in many spellings."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ... import _operators as ops
from ..recognition import Probe, agree, attempt
from .rows import BY_TOKEN, Result
from .tracer import Tracer

_TABLES = ("cos", "sin")


class _Rotation(NamedTuple):
    angles: str
    """Which of a table's columns are used: "all" as they are, or "each" or the "first half" twice."""
    interleaved: bool
    unzips: bool
    """Whether neighbouring features are first moved half a head apart, as DeepSeek's are."""

    def apply(self, rope: Callable[..., Any], x: Tensor, *tables: Tensor) -> Any:
        if self.unzips:
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return rope(x, *map(self._table, tables), self.interleaved)

    def _table(self, table: Tensor) -> Tensor:
        if self.angles == "all":
            return table
        angles = table if self.angles == "each" else table[..., : table.shape[-1] // 2]
        return (
            torch.stack((angles, angles), -1).flatten(-2)
            if self.interleaved
            else torch.cat((angles, angles), -1)
        )


_ROTATIONS = [_Rotation(*one) for one in product(("all", "each", "first half"), (False, True), (False, True))]
# For each function, by the form of its arguments.
_known: WeakKeyDictionary[Any, dict[str, _Rotation | None]] = WeakKeyDictionary()


def rotate(tracer: Tracer, module: nn.Module, function: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    rotated = [name for name, one in given.items() if name not in _TABLES and isinstance(one, Tensor)]
    tensors = [given.get(name) for name in (*_TABLES, *rotated)]
    if not rotated or None in map(tracer.value_of, tensors):
        return NotImplemented
    if any(tracer.rows(given[name]).axes != BY_TOKEN for name in _TABLES) or given["cos"].dim() != 3:
        return NotImplemented
    axes = [tracer.rows(given[name]).axes for name in rotated]

    def rope(which: int, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        shape = [extent if axis in axes[which].axes else 1 for axis, extent in enumerate(x.shape[:-1])]
        return ops.rope(x, cos.reshape(*shape, -1), sin.reshape(*shape, -1), interleaved)

    def identify() -> _Rotation | None:
        probe = Probe()
        drawn = {name: probe.random(*given[name].shape) for name in (*_TABLES, *rotated)}
        expected = attempt(function, **given | drawn)
        for rotation in _ROTATIONS:
            got = tuple(
                attempt(rotation.apply, partial(rope, which), drawn[name], drawn["cos"], drawn["sin"])
                for which, name in enumerate(rotated)
            )
            if agree(expected, got if len(got) > 1 else got[0]):
                return rotation
        return None

    form = repr([axes, {name: getattr(one, "shape", one) for name, one in given.items()}])
    known = _known.setdefault(function, {})
    if form not in known:
        known[form] = identify()
    if (rotation := known[form]) is None:
        return NotImplemented
    with tracer.paused(False):
        add = tracer.stand_in(_add, tracer)
        results = tuple(rotation.apply(add, given[name], given["cos"], given["sin"]) for name in rotated)
    return results if len(results) > 1 else results[0]


def _add(tracer: Tracer, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    view, axes = tracer.rows(x)
    dtype = x.dtype if cos.dtype is x.dtype else torch.float32
    tables = [tracer.view(tracer.cast(table, dtype), BY_TOKEN) for table in (cos, sin)]
    return tracer.add("rope", interleaved, [view, *tables], Result(axes, x.shape, x.dtype))
