"""New memory for what is read. Page faults would otherwise take a third of a load's time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import advise_huge_pages


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    advise_huge_pages(tensor.view(-1).view(torch.uint8))
    return tensor


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """It is contiguous and aligned, and outlives the file."""
    return empty(tensor.shape, dtype or tensor.dtype).copy_(tensor)
