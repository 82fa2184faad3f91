"""Sizes that traced code may pass on to torch, but cannot branch on."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from .recognition import Unrecognised


class Opaque:
    """A value that can only be handed on."""

    def __bool__(self) -> NoReturn:
        raise Unrecognised("it branches on a size or an argument")

    def __eq__(self, other: object) -> NoReturn:
        self.__bool__()


def _arithmetic(function: Callable[[int, int], int]) -> Callable[["Extent", Any], "Extent"]:
    def apply(extent: "Extent", other: Any) -> "Extent":
        result = function(extent.value, other.value if isinstance(other, Extent) else other)
        # Such a result stands for a threshold, as in ``x[:, length - 4096 :]``.
        if not isinstance(result, int) or result <= 0:
            raise Unrecognised("it computes with a size")
        return Extent(result, extent.revealed)

    return apply


class Extent(Opaque):
    """No subclass of ``int``, whose value Python would read without asking."""

    def __init__(self, value: int, revealed: set[int]) -> None:
        self.value, self.revealed = value, revealed

    def __index__(self) -> int:
        """torch asks just before a call that takes this extent. Any other asker is left in ``revealed``."""
        self.revealed.add(id(self))
        return self.value

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __floordiv__ = _arithmetic(operator.floordiv)


def check_slices(shape: tuple[int, ...], index: Any) -> None:
    """A bound that cuts nothing off this tensor might cut a larger one."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    axis = 0
    for part in parts:
        for bound in (part.start, part.stop) if isinstance(part, slice) else ():
            reach = bound.value - 1 if isinstance(bound, Extent) else abs(bound or 0)
            if reach >= max(shape[axis], 1):
                raise Unrecognised("it cuts larger inputs short")
        axis += len(shape) - len(parts) + 1 if part is ... else 1
