"""Keeps the ranks of a group in step, whatever one rank's call raises."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._native import call_collective

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def collective(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a function that takes a group. It has to be a wrapper to see a call that Python itself refuses,
    such as one with a misspelt keyword."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        result: _Result = call_collective(function, args, keywords)
        return result

    return call
