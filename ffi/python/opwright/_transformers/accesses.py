"""Notes which attributes a twin's code reads and writes, so that a `Guard` can keep those of the original."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .extents import Opaque
from .recognition import Unrecognised, attempt

_WATCHER = "_opwright_watcher"
# What the libraries read for themselves, in each call of a module or look-up in a configuration.
_BOOKKEEPING = frozenset({*dir(nn.Module()), "attribute_map", "_kernel_funcs"} - {"training"})
_CONSTANTS = NoneType, int, float, str, torch.dtype, type, FunctionType, BuiltinFunctionType, MethodType

#: For each read: the owner's index among the watched objects, the name, and what code can tell of the value.
Snapshot = list[tuple[int, str, Any]]


class Accesses:
    """``reads`` and ``writes`` hold each original, a module or a configuration, with an attribute's name.

    A guard compares identities, and misses a change inside a list or the like. So reading one raises
    `Unrecognised`, unless its name is ``trusted``.
    """

    def __init__(self, *trusted: str) -> None:
        self.reads: dict[tuple[int, str], Any] = {}
        """By the original's ``id`` and the name, since a configuration has no hash."""
        self.writes: dict[tuple[int, str], Any] = {}
        self.paused = False
        self._trusted = trusted

    @contextmanager
    def watch(self, twin: Any, original: Any) -> Iterator[None]:
        """Also watches its configurations, and those of its descendants that are twins too."""
        pairs = list(_pairs(twin, original))
        places = {id(child): (real, name) for _, real in pairs for name, child in _children(real).items()}
        for each, real in pairs:
            vars(each)[_WATCHER] = self, real, places.get(id(real))
            object.__setattr__(each, "__class__", _watched(real.__class__))
        try:
            yield
        finally:
            for each, real in pairs:
                object.__setattr__(each, "__class__", type(real))
                del vars(each)[_WATCHER]

    def snapshot(self, twin: Any, original: Any) -> Snapshot:
        """The reads, in a form that refers to neither the twin nor the original."""
        pairs = enumerate(_pairs(twin, original))
        return [
            (index, name, _likeness(each, name)) for index, (each, real) in pairs for name in self.names(real)
        ]

    @classmethod
    def repeated(cls, snapshot: Snapshot, twin: Any, original: Any) -> "Accesses | None":
        """The same reads of another original with the same classes, if its twin has the same values."""
        pairs, accesses = list(_pairs(twin, original)), cls()
        for index, name, likeness in snapshot:
            each, real = pairs[index]
            if _likeness(each, name) != likeness:
                return None
            accesses.reads[id(real), name] = real
        return accesses

    def names(self, original: Any) -> set[str]:
        """What was read of one module or configuration."""
        return {name for (_, name), owner in self.reads.items() if owner is original}

    def note_read(self, original: Any, name: str, value: Any) -> None:
        if not (self.paused or name in _BOOKKEEPING):
            if name not in self._trusted and not _can_be_kept(value):
                raise Unrecognised(f"its {name} could change unnoticed")
            self.reads[_key(original, name)] = original


def _pairs(twin: Any, original: Any) -> Iterator[tuple[Any, Any]]:
    """Gives each twin its own configuration on the way."""
    yield twin, original
    state = vars(twin)
    for name, value in state.items():
        if isinstance(value, PreTrainedConfig) and isinstance(vars(original).get(name), type(value)):
            state[name] = copy.copy(value)
            yield from _pairs(state[name], vars(original)[name])
    for name, child in _children(twin).items():
        real = _children(original).get(name)
        if child is not real and type(child) is type(real):
            yield from _pairs(child, real)


def _likeness(twin: Any, name: str) -> Any:
    value = attempt(getattr, twin, name, NotImplemented)
    if isinstance(value, Opaque | Tensor | nn.Module | PreTrainedConfig):
        return type(value)
    return type(value), value.__func__ if isinstance(value, MethodType) else value


def _children(owner: Any) -> dict[str, Any]:
    return owner._modules if isinstance(owner, nn.Module) else {}


def _key(original: Any, name: str) -> tuple[int, str]:
    return id(original), getattr(type(original), "attribute_map", {}).get(name, name)


def _can_be_kept(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_can_be_kept, value))
    return isinstance(value, (*_CONSTANTS, Opaque, Tensor, nn.Module, PreTrainedConfig))


@cache
def _watched(base: Any) -> type:
    def read(twin: Any, name: str) -> Any:
        accesses, original, place = object.__getattribute__(twin, "__dict__")[_WATCHER]
        # A child can be called without being read by name, as in a loop over a container.
        if name == "forward" and place is not None:
            accesses.note_read(*place, None)
        value = None
        try:
            value = base.__getattribute__(twin, name)
        finally:
            # Also one that is absent, or that nn.Module goes on to find among its tensors and children.
            accesses.note_read(original, name, value)
        return value

    def write(twin: Any, name: str, value: Any) -> None:
        accesses, original, _ = vars(twin)[_WATCHER]
        if not accesses.paused:
            accesses.writes[_key(original, name)] = original
        base.__setattr__(twin, name, value)

    members = {"__getattribute__": read, "__setattr__": write, "__module__": base.__module__}
    return type(base.__name__, (base,), members)
