"""Tensors that shared a weight's memory before it was packed, such as those of an earlier state dict."""

import torch
from torch import Tensor

_SAMPLES = 17
_INTEGERS = {2: torch.int16, 4: torch.int32}


def same_bits(first: Tensor, second: Tensor) -> bool:
    integers = _INTEGERS[first.element_size()]
    return torch.equal(first.view(integers), second.view(integers))


def is_aliased(tensor: Tensor, own_views: int = 0) -> bool:
    """Whether more tensors than this one and ``own_views`` can reach its memory."""
    storage = tensor.untyped_storage()
    # The tensor is one user of the storage, and the object above another.
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2 + own_views)


class Alias:
    """The old memory of some rows of a matrix, watched for as long as anything else holds it.

    A write shows in autograd's version counter. One through ``.data`` or NumPy does not, and is looked for in
    a sample of the elements, since reading them all would cost more than the product does.
    """

    def __init__(self, tensor: Tensor, rows: slice) -> None:
        self.tensor, self.rows = tensor.detach(), rows
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        # To read a GPU's memory would wait for its kernels.
        samples = min(_SAMPLES, span + 1) if tensor.is_cpu else 0
        self._sample = self.tensor.as_strided((samples,), (span // max(samples - 1, 1),))
        self._sample = self._sample.view(_INTEGERS[tensor.element_size()])
        self.remember()

    def remember(self) -> None:
        self._seen = self._version(), self._sample.tolist()

    def was_written(self) -> bool:
        return self._seen != (self._version(), self._sample.tolist())

    def is_held(self) -> bool:
        return is_aliased(self.tensor, own_views=1)

    def is_unchanged(self) -> bool:
        return self.is_held() and not self.was_written()

    def _version(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version
