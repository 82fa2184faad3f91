"""Waiting for a GPU."""

from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import torch


def synchronize(device: "torch.device | str | int | None" = None) -> None:
    """Waits for a GPU, by default torch's current one, and raises the error of any bad index.

    A call on a GPU returns before its kernels run. One that meets an id, a length or a page out of
    range skips it, and the error comes from this or from the next call on that GPU.
    """
    import torch

    with torch.cuda.device(device):
        torch.cuda.synchronize()
        _native.raise_fault(torch.cuda.current_device())
