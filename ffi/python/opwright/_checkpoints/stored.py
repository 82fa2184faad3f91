"""Weights as a checkpoint holds them: not yet read, but they can be stacked, cut and reordered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import _operators as ops
from .memory import empty

#: Tensors that all have the weight's leading axes, so that the same indices pick its rows in each.
Parts = tuple[Tensor, ...]


@dataclass(frozen=True)
class Floats:
    """One part, which is the weight."""


@dataclass(frozen=True)
class Blocks:
    """One part, of bytes for `pack_blocks`."""

    name: str
    values: int
    """In each block."""


@dataclass(frozen=True)
class Codes:
    """The parts that `pack` takes: codes, scales and perhaps offsets."""

    quant: str
    group_size: int | None
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Stored:
    """``[N, K]`` or ``[E, N, K]``."""

    name: str
    """For errors: its name in the checkpoint, or that of the first tensor in it."""
    shape: tuple[int, ...]
    format: Floats | Blocks | Codes
    read: Callable[[], Parts]
    nbytes: int
    """In the checkpoint."""
    group_indices: Tensor | None = None
    """The group of each k, if the groups are scattered."""
    transpose: Callable[[], "Stored"] | None = None
    """Gives its transpose, if its scales are for square blocks."""

    @classmethod
    def of_floats(cls, name: str, tensor: Tensor) -> "Stored":
        return cls(name, tuple(tensor.shape), Floats(), lambda: (tensor,), tensor.nbytes)

    @property
    def is_quantised(self) -> bool:
        return self.format != Floats()

    def pack(self) -> Tensor:
        """A quantised weight's operand, with the very values that the checkpoint has."""
        first, *others = self.read()
        try:
            if isinstance(self.format, Blocks):
                return ops.pack_blocks(first, self.format.name)
            assert isinstance(self.format, Codes)
            scales, offsets = others if len(others) > 1 else (others[0], None)
            quant, group_size = self.format.quant, self.format.group_size
            return ops.pack(first, quant, group_size, scales, offsets, self.group_indices)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def floats(self) -> Tensor:
        """Perhaps the file's own memory, which must not be written."""
        return ops.unpack(self.pack()) if self.is_quantised else self.read()[0]

    def rows(self, index: Tensor | slice) -> "Stored":
        """Some of its N rows, in any order."""
        count = len(range(self.shape[-2])[index] if isinstance(index, slice) else index)
        key = (slice(None),) * (len(self.shape) - 2) + (index,)
        return replace(
            self,
            shape=(*self.shape[:-2], count, self.shape[-1]),
            read=lambda: tuple(part[key] for part in self.read()),
            nbytes=self.nbytes * count // self.shape[-2],
            transpose=None,
        )

    @property
    def block(self) -> int:
        """`columns` cuts K only at multiples of it."""
        if isinstance(self.format, Blocks):
            return self.format.values
        if self.group_indices is not None:
            return self.shape[-1]
        size = self.format.group_size if isinstance(self.format, Codes) else None
        return size if size and size < self.shape[-1] else 1

    def columns(self, own: slice) -> "Stored":
        """A range of K, which is a multiple of `block`. A part with one scale for each row stays whole."""
        inner, is_grouped = self.shape[-1], self.block > 1

        def cut(part: Tensor) -> Tensor:
            return part[..., own.start * part.shape[-1] // inner : own.stop * part.shape[-1] // inner]

        def read() -> Parts:
            first, *others = self.read()
            return cut(first), *(map(cut, others) if is_grouped else others)

        count = own.stop - own.start
        shape, nbytes = (*self.shape[:-1], count), self.nbytes * count // inner
        return replace(self, shape=shape, read=read, nbytes=nbytes, transpose=None)

    def matrices(self, own: slice) -> "Stored":
        """A range of its E."""
        count, transpose = own.stop - own.start, self.transpose
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            read=lambda: tuple(part[own] for part in self.read()),
            nbytes=self.nbytes * count // self.shape[0],
            group_indices=None if self.group_indices is None else self.group_indices[own],
            transpose=transpose and (lambda: transpose().matrices(own)),
        )

    def stacks_with(self, other: "Stored") -> bool:
        """Whether the rows of both can be one operand."""
        ours, theirs = self.group_indices, other.group_indices
        has_same_groups = ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)
        return self.format == other.format and self.shape[-1] == other.shape[-1] and has_same_groups


def joined(weights: Sequence[Stored]) -> Stored:
    """The rows of weights that stack with each other, one weight after another."""
    first, axis = weights[0], len(weights[0].shape) - 2
    if len(weights) == 1:
        return first
    return replace(
        first,
        shape=(*first.shape[:axis], sum(weight.shape[-2] for weight in weights), first.shape[-1]),
        read=lambda: _concatenate([weight.read for weight in weights], [w.shape[-2] for w in weights], axis),
        nbytes=sum(weight.nbytes for weight in weights),
        transpose=None,
    )


def experts(weights: Sequence[Stored]) -> Stored:
    """Matrices of one shape, along a new first axis."""
    first = weights[0]
    for weight in weights:
        if (weight.format, weight.shape) != (first.format, first.shape):
            raise ValueError(f"the experts {first.name} and {weight.name} differ in format or in shape")

    def reader(weight: Stored) -> Callable[[], Parts]:
        return lambda: tuple(part[None] for part in weight.read())

    group_indices = None
    if any(weight.group_indices is not None for weight in weights):
        assert isinstance(first.format, Codes) and first.format.group_size
        in_order = torch.arange(first.shape[-1], dtype=torch.int32) // first.format.group_size
        group_indices = torch.stack(
            [in_order if w.group_indices is None else w.group_indices for w in weights]
        )
    return replace(
        first,
        shape=(len(weights), *first.shape),
        read=lambda: _concatenate(list(map(reader, weights)), [1] * len(weights), 0),
        nbytes=sum(weight.nbytes for weight in weights),
        transpose=None,
        group_indices=group_indices,
    )


def _concatenate(readers: Sequence[Callable[[], Parts]], sizes: Sequence[int], axis: int) -> Parts:
    """Unlike with ``torch.cat``, only one of the pieces exists beside the whole."""
    wholes: list[Tensor] = []
    start = 0
    for read, size in zip(readers, sizes, strict=True):
        for index, part in enumerate(read()):
            if index == len(wholes):
                wholes.append(_empty_like(part, (*part.shape[:axis], sum(sizes), *part.shape[axis + 1 :])))
            # Floats may come in several dtypes.
            wholes[index] = wholes[index].to(torch.promote_types(wholes[index].dtype, part.dtype))
            wholes[index].narrow(axis, start, size).copy_(part)
        start += size
    return tuple(wholes)


def _empty_like(part: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Transposing bytes is slow, and `pack` takes them either way."""
    if part.ndim > 1 and part.stride(-1) > part.stride(-2):
        return empty((*shape[:-2], shape[-1], shape[-2]), part.dtype).mT
    return empty(shape, part.dtype)
