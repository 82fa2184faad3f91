"""Keeps the ranks of a group in step, whatever one rank's call raises, and finds a group by its key."""

import functools
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import _dispatch
from ._native import Group, call_collective

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_groups: weakref.WeakValueDictionary[str, Group] = weakref.WeakValueDictionary()


def collective(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a function that takes a group. It has to be a wrapper to see a call that Python itself refuses,
    such as one with a misspelt keyword."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if _dispatch.is_compiling():
            return function(*args, **keywords)
        result: _Result = call_collective(function, args, keywords)
        return result

    return call


def remember(group: Group) -> None:
    """The extension calls it for each new one."""
    _groups[group.key] = group


def group_of(operator: str, key: str) -> Group:
    if (group := _groups.get(key)) is None:
        raise ValueError(
            f"{operator}: group: expected the key of a Group that this process holds, got {key!r}"
        )
    return group
