"""Questions about modules that ``torch.compile`` should ask once, and not trace."""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

_R = TypeVar("_R")


def settled_when_compiling(question: Callable[..., _R]) -> Callable[..., _R]:
    """For a function of one object and some constants. A graph is then valid for that object alone."""

    # Older compilers pass only constants here. The object is alive, being an input of the trace.
    @torch.compiler.assume_constant_result
    def by_address(address: int, *constants: Any) -> Any:
        return question(ctypes.cast(address, ctypes.py_object).value, *constants)

    @wraps(question)
    def ask(subject: Any, *constants: Any) -> Any:
        return by_address(id(subject), *constants) if is_dynamo_compiling() else question(subject, *constants)

    return ask
