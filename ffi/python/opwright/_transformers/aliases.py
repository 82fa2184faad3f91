"""Notices writes to memory that a packed weight has left behind, such as an earlier state dict's."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

# Words in a row of the checksum. A prime, so that no matrix's rows or columns line up with it.
_WORDS = 1021

# By the address of a storage: the aliases over it, which are not among those who could write.
_watchers: dict[int, weakref.WeakSet["Alias"]] = {}


def other_users(storage: UntypedStorage) -> int:
    """How many tensors, and slices of it, hold a storage."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def count_watchers(storage: UntypedStorage) -> int:
    return len(_watchers.get(storage._cdata, ()))


class Checksum:
    """The row and column sums of a tensor's memory, taken as a table of 64-bit words."""

    def __init__(self, tensor: Tensor) -> None:
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        memory = tensor.as_strided((span,), (1,)).view(torch.uint8)
        start = min(-int(memory.storage_offset()) % 8, len(memory))
        stop = len(memory) - (len(memory) - start) % (8 * _WORDS)
        self._parts = [memory[:start].clone(), memory[stop:].clone()]
        if start < stop:
            table = memory[start:stop].view(torch.int64).view(-1, _WORDS)
            self._parts += [table.sum(0), table.sum(1)]

    def holds_for(self, tensor: Tensor) -> bool:
        return all(map(torch.equal, self._parts, Checksum(tensor)._parts))


class Alias:
    """The old memory of some rows of a matrix, watched for as long as anything else holds it.

    A write through a view shows in autograd's version counter. One through ``.data`` or NumPy does not, so
    where such a holder may exist, the memory is summed.
    """

    def __init__(self, tensor: Tensor, rows: slice, summed: bool, neighbours: Iterable[Tensor] = ()) -> None:
        """``neighbours`` are the model's other tensors in the same storage."""
        self.tensor, self.rows = tensor.detach(), rows
        self.summed = summed
        self._neighbours = [weakref.ref(neighbour) for neighbour in neighbours]
        storage = self.tensor.untyped_storage()
        if storage._cdata not in _watchers:
            weakref.finalize(storage, _watchers.pop, storage._cdata, None)
        _watchers.setdefault(storage._cdata, weakref.WeakSet()).add(self)
        self.remember()

    def remember(self) -> None:
        self._seen = self._version()
        # To read a GPU's memory would wait for its kernels.
        self._checksum = Checksum(self.tensor) if self.summed and self.tensor.is_cpu else None

    def was_written(self) -> bool:
        return self._seen != self._version() or not (
            self._checksum is None or self._checksum.holds_for(self.tensor)
        )

    def is_held(self) -> bool:
        neighbours = sum(type(one()) in (Tensor, torch.nn.Parameter) for one in self._neighbours)
        storage = self.tensor.untyped_storage()
        return other_users(storage) > count_watchers(storage) + neighbours

    def _version(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version
