"""What layers and whole models have in common as programs."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import is_watched
from .. import lora
from ..replacement import Replacement

INTEGERS = torch.int32, torch.int64


class Recorded(Replacement):
    """A module whose ``forward`` is a graph of parts. It runs as it is where no program serves."""

    summary = "one run of native calls"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, torch.float32, on_cpu=True)
        self._adapters = lora.signature(module)

    def can_run(self) -> bool:
        """Whether a program means the same as the module at this moment."""
        if is_watched() or torch.is_grad_enabled() or self.autocasts():
            return False
        return self.guard.holds(self.module) or (self.follow_adapters() and self.guard.holds(self.module))

    def follow_adapters(self) -> bool:
        """Traces the module again if its adapters have changed, and says whether they have.

        The replacement stays the same object, as the guards of the modules around it expect.
        """
        adapters = lora.signature(self.module)
        if adapters == self._adapters:
            return False
        self.trace_again()
        self._adapters = adapters
        return True

    def trace_again(self) -> None:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def is_tensor(tensor: Any, rank: int, dtypes: tuple[torch.dtype, ...] | None = None) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dim() == rank
        and tensor.is_cpu
        and (not dtypes or tensor.dtype in dtypes)
    )
