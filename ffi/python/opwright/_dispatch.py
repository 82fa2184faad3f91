"""Chooses between a direct call and torch's dispatcher. Importing this does not import torch."""

import sys
from collections.abc import Callable
from typing import Any

from . import _imports
from ._native import OPERATORS

OLDEST_TORCH = (2, 10)

# Why the torch in this process cannot be used, if it cannot.
torch_problem: str | None = None


def _refuse_torch(name: str, args: tuple[Any, ...], out: Any) -> Any:
    items = (item for arg in (*args, out) for item in (arg if isinstance(arg, (tuple, list)) else (arg,)))
    if any(isinstance(item, getattr(sys.modules["torch"], "Tensor", ())) for item in items):
        raise ImportError(torch_problem)
    return OPERATORS[name].run(args, out)


# These are replaced when torch is imported.
is_compiling: Callable[[], bool] = bool
_is_watched: Callable[[], bool] = bool
_through_torch = _refuse_torch


def call(name: str, args: tuple[Any, ...], out: Any) -> Any:
    """Runs an operator, given one argument for each of its parameters."""
    if not _is_watched():
        result = OPERATORS[name].try_run(args, out)
        if result is not NotImplemented:
            return result
    return _through_torch(name, args, out)


def check_that_torch_may_miss_a_program() -> None:
    """A run is no torch operator, so a trace would leave it out, and its tangents would be lost."""
    if torch_problem is None and _is_watched():
        from . import _torch

        _torch.check_that_torch_may_miss_a_program()


def attach_torch() -> None:
    """Runs as part of ``import torch``, so an unusable torch is reported only when it meets opwright."""
    global is_compiling, _is_watched, _through_torch, torch_problem
    torch = sys.modules["torch"]
    try:
        torch_problem = _imports.too_old(torch, OLDEST_TORCH)
        if torch_problem is None:
            from . import _library, _torch

            _library.register()
            _torch.is_watched()  # It looks up a private name only when it runs.
            _is_watched, _through_torch = _torch.is_watched, _torch.call
            is_compiling = torch.compiler.is_dynamo_compiling
            return
    except Exception as error:  # Any release of torch may drop or change a private name.
        version = getattr(torch, "__version__", "of no version")
        torch_problem = f"opwright cannot use torch {version}: {type(error).__name__}: {error}"
    _is_watched = lambda: True  # noqa: E731
