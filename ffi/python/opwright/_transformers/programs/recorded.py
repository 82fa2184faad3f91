"""What layers and whole models have in common as programs."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import is_watched
from ..replacement import Replacement

INTEGERS = torch.int32, torch.int64


class Recorded(Replacement):
    """A module whose ``forward`` is a graph of parts. It runs as it is where no program serves."""

    summary = "one run of native calls"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, torch.float32, on_cpu=True)

    def can_run(self) -> bool:
        """Whether a program means the same as the module at this moment."""
        return not (is_watched() or torch.is_grad_enabled() or self.autocasts()) and self.guard.holds(
            self.module
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def is_tensor(tensor: Any, rank: int, dtypes: tuple[torch.dtype, ...] | None = None) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dim() == rank
        and tensor.is_cpu
        and (not dtypes or tensor.dtype in dtypes)
    )
