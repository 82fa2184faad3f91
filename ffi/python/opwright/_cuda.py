"""Waiting for a GPU."""

from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import torch


def synchronize(device: "torch.device | torch.cuda.Stream | str | int | None" = None) -> None:
    """Waits for a GPU, by default torch's current one, and raises the error of any bad index.

    Given a ``torch.cuda.Stream``, it waits for that stream alone, and raises only the errors of its calls
    and of replayed graphs.

    A call on a GPU returns before its kernels run. One that meets an id, a length or a page out of range
    gives NaN for what depends on it, and the error comes from this or from the next call on that stream.
    """
    import torch

    if isinstance(device, torch.cuda.Stream):
        device.synchronize()
        _native.raise_fault(device.device.index, device.cuda_stream)
        return
    with torch.cuda.device(device.strip().lower() if isinstance(device, str) else device):
        torch.cuda.synchronize()
        _native.raise_fault(torch.cuda.current_device())
