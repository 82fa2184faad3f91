"""Finds out which calls a GPU has kernels for, so that no forward pass meets a refusal."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._cuda import synchronize


def has_kernel(device: torch.device, call: Callable[[], Any]) -> bool:
    """Makes the call, which should be a small one."""
    # The error of an earlier call's bad index would pass for a refusal, and be lost.
    synchronize(torch.cuda.current_stream(device))
    try:
        with torch.no_grad():
            call()
    except (TypeError, ValueError):
        return False
    return True


class FusedKernel:
    """`has_kernel` for one fused call. It asks again once a write has turned a packed weight into floats."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Any, ...], bool] = {}

    def takes(self, operands: Iterable[Tensor | None], call: Callable[[], Any]) -> bool:
        weights = [one for one in operands if one is not None]
        key = tuple(one.dtype for one in weights)
        if key not in self._answers:
            self._answers[key] = has_kernel(weights[0].device, call)
        return self._answers[key]
