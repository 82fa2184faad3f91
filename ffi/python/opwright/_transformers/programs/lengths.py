"""Keeps a model's code from telling a trace's few tokens from many.

It may reshape and slice by their number, and ask whether there is one alone: the libraries' paths for a step
and for a prompt mean the same. A limit or a factor that depends on it would be recorded as a constant.
"""

from collections.abc import Callable, Collection
from typing import Any

from ..recognition import Unrecognised


def _arithmetic(operation: Callable[..., Any]) -> Any:
    def method(self: int, *other: Any) -> Any:
        if other and isinstance(other[0], float):
            raise Unrecognised("it computes with its number of tokens")
        result = operation(self, *other)
        return result if result is NotImplemented else Length(result)

    return method


def _comparison(operation: Callable[..., Any]) -> Any:
    def method(self: int, other: Any) -> Any:
        if type(other) in (int, float) and other > 1:
            raise Unrecognised("it compares its number of tokens with a limit")
        return operation(self, other)

    return method


def _refuse(*_: Any) -> Any:
    raise Unrecognised("it computes with its number of tokens")


class Length(int):
    """A number of tokens or of sequences, or one that is computed from such."""

    __add__, __radd__ = _arithmetic(int.__add__), _arithmetic(int.__radd__)
    __sub__, __rsub__ = _arithmetic(int.__sub__), _arithmetic(int.__rsub__)
    __mul__, __rmul__ = _arithmetic(int.__mul__), _arithmetic(int.__rmul__)
    __neg__ = _arithmetic(int.__neg__)
    __lt__, __le__ = _comparison(int.__lt__), _comparison(int.__le__)
    __gt__, __ge__ = _comparison(int.__gt__), _comparison(int.__ge__)
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __pow__ = __float__ = _refuse


def check_slices(index: tuple[Any, ...], rank: int, token_axes: Collection[int]) -> None:
    """A constant bound on these axes may keep all the tokens of a trace, and cut those of a call."""
    parts = [one for one in index if one is not None]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (rank - len(parts) + 1)
    bounds = (
        bound
        for axis, one in enumerate(parts)
        if axis in token_axes and type(one) is slice
        for bound in (one.start, one.stop)
    )
    if any(bound and type(bound) is not Length for bound in bounds):
        raise Unrecognised("it cuts its tokens at a fixed place")
