"""``accelerate(invariant=True)`` for the calls that no program makes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._native import set_invariant

# On each module. It is copied and pickled with it.
_INVARIANT = "_opwright_invariant"


def is_invariant(module: nn.Module) -> bool:
    return getattr(module, _INVARIANT, False)


def mark(model: nn.Module, invariant: bool) -> None:
    for module in model.modules():
        vars(module).pop(_INVARIANT, None)
        if invariant:
            vars(module)[_INVARIANT] = True


def invariantly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A compiled graph calls the operators later, and so as it always does."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    before = set_invariant(True)
    try:
        return function(*args, **kwargs)
    finally:
        set_invariant(before)


@cache
def invariant_kind(kind: Any) -> type:
    """A class of replacement whose calls are invariant. Those of the others pay nothing for the choice."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return invariantly(kind.__call__, self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call})
