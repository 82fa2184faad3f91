"""What torch has to be told about an operator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import _native


class Schema(NamedTuple):
    text: str
    """The signature, in torch's notation."""
    flags: tuple[int | None, ...]
    """For each output, the position of the argument that asks for it, if it is optional."""
    outputs: Callable[..., Sequence[tuple[Sequence[Any], Any]]] | None
    """The shape and dtype of each output, for sizes that are symbols. None if they must be numbers."""

    def wanted(self, args: Sequence[Any]) -> list[bool]:
        """Which outputs a call with these arguments has."""
        return [flag is None or args[flag] for flag in self.flags]


def named_dtype(name: str | None) -> torch.dtype | None:
    """The dtype that an option names, in any of its spellings."""
    return None if name is None else getattr(torch, _native.long_dtype_name(name))
