"""One layer's tensors, on their way from a GGUF file's arrangement to transformers'."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..deferred import merged
from ..stored import Blocks, Parts, Stored
from .file import BLOCK_VALUES

#: The rows of each tensor, in runs of one format. A vector, or a table of biases, has rows of one element.
Named = dict[str, list[Stored]]

_SUFFIXES = ("", ".weight", ".bias")


@dataclass(frozen=True)
class Layer:
    """Nothing is read here. A method takes a weight and its bias alike, and skips what the layer lacks."""

    tensors: Named
    """By their names after ``blk.N.``."""
    config: Any
    wanted: Callable[[str], Tensor | None]
    """The model's parameter for a tensor's whole name, if it has one."""

    def _names(self, stem: str) -> list[str]:
        return [stem + suffix for suffix in _SUFFIXES if stem + suffix in self.tensors]

    def _whole(self, name: str) -> Stored:
        first, *others = self.tensors[name]
        if others:
            raise ValueError(f"expected the same type for {first.name} and {others[0].name}")
        return first

    def change(self, stem: str, function: Callable[[Stored], Stored]) -> None:
        for name in self._names(stem):
            self.tensors[name] = [function(self._whole(name))]

    def drop(self, *stems: str) -> None:
        for name in [name for stem in stems for name in self._names(stem)]:
            del self.tensors[name]

    def split(self, whole: str, *parts: str) -> None:
        """If the model has the parts. The first gets the rows that the others leave."""
        for name in self._names(whole):
            names = [part + name.removeprefix(whole) for part in parts]
            sizes = [len(one) for one in map(self.wanted, names) if one is not None]
            if len(sizes) == len(names) and self.tensors.keys().isdisjoint(names):
                (weight,) = self.tensors.pop(name)
                sizes[0] = max(weight.shape[-2] - sum(sizes[1:]), 0)
                for part, ends in zip(names, pairwise(accumulate(sizes, initial=0)), strict=True):
                    self.tensors[part] = [weight.rows(slice(*ends))]

    def join(self, whole: str, *parts: str) -> None:
        """If the model has the whole. Only the gate and up of experts may then differ in type."""
        for suffix in _SUFFIXES:
            name, names = whole + suffix, [part + suffix for part in parts]
            if name in self.tensors or self.wanted(name) is None or not self.tensors.keys() >= set(names):
                continue
            runs = [run for part in names for run in self.tensors.pop(part)]
            are_experts = len(runs[0].shape) > 2
            if len({run.shape if are_experts else (*run.shape[:-2], run.shape[-1]) for run in runs}) > 1:
                raise ValueError(f"{' and '.join(run.name for run in runs)} differ in shape")
            self.tensors[name] = list(merged(runs))
            if not are_experts:
                self._whole(name)

    def pick_rows(self, stem: str, index: Tensor) -> None:
        """``index`` has every row at least once."""

        def pick(weight: Stored) -> Stored:
            if weight.shape[-2] != (rows := int(index.max()) + 1):
                raise ValueError(f"expected {rows} rows in {weight.name}, got {weight.shape[-2]}")
            return weight.rows(index)

        self.change(stem, pick)

    def transpose_rows(self, stem: str, shape: tuple[int, ...]) -> None:
        """Sees the rows as an array of this shape, which has a -1, and swaps that array's last two axes."""

        def transpose(weight: Stored) -> Stored:
            rows, multiple = weight.shape[-2], -math.prod(shape)
            if not multiple or rows % multiple:
                raise ValueError(f"expected a multiple of {multiple} rows in {weight.name}, got {rows}")
            return weight.rows(torch.arange(rows).view(shape).mT.flatten())

        self.change(stem, transpose)

    def pick_heads_of_input(self, stem: str, index: Tensor) -> None:
        """Reorders the ``len(index)`` equal spans of a weight's K."""
        if (name := f"{stem}.weight") not in self.tensors:
            return
        weight = self._whole(name)
        block = (
            BLOCK_VALUES[weight.format.name.removesuffix("f32")] if isinstance(weight.format, Blocks) else 1
        )
        if weight.shape[-1] % (len(index) * block):
            raise ValueError(
                f"the {len(index)} heads in {weight.name} cannot be reordered, since they are not whole "
                f"blocks of {block}; leave the numbers of heads to the file"
            )

        def read() -> Parts:
            # Only FP8 has a second part, with a scale for each row.
            elements, *scales = weight.read()
            return (elements.unflatten(-1, (len(index), -1))[..., index, :].flatten(-2), *scales)

        self.tensors[name] = [replace(weight, read=read)]
