"""Packs the weights of a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .._native import release_free_memory
from .aliases import Alias, count_watchers, other_users
from .matrix import Matrix, quantisation
from .weights import PackedWeight, exchange, floating_parameter, hook_state_dict, is_reachable, matrix_of

TIED, TOO_LARGE, ABSORBED = "tied", "too large to copy", "absorbed by latent attention"
_BLOCK, _LARGEST_GROUP = 32, 128


class Packer:
    """Each weight is packed in place, and one that is already as it should be is left so."""

    # A weight exists twice while it is packed, so a very large one stays plain.
    _SPARE_SHARE, _SPARE_BYTES = 0.15, 64 << 20
    # The loader's threads allocated the originals, so packing cannot reuse their memory until it is released.
    _RELEASE_BYTES = 4 << 20

    def __init__(
        self,
        model: nn.Module,
        quant: str | None = None,
        group_size: int | None = None,
        kept_in_floats: Mapping[int, str] = {},
    ) -> None:
        self._quantise = partial(ops.pack, quant=quant, group_size=group_size)
        # A bad option is an error before the model has changed.
        self.quantisation = self._name_at(depth=0)
        self._kept_in_floats = kept_in_floats
        # Latent attention multiplies by a part of this matrix, and by the transpose of the rest.
        latent = [one for one in model.modules() if hasattr(one, "expand_kv") and "kv_b_proj" in one._modules]
        self._absorbed = {id(weight) for one in latent for weight in one.kv_b_proj.parameters()}  # type: ignore[union-attr]
        self.count_users(model)
        size = sum(parameter.nbytes for parameter in model.parameters() if parameter.layout is torch.strided)
        self._spare = max(self._SPARE_SHARE * size, self._SPARE_BYTES)
        self._dropped = 0

    def count_users(self, model: nn.Module) -> None:
        """Notes which of the model's tensors are tied, and which share a storage."""
        tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
        tensors = [one for table in tables for one in table.values() if one is not None]
        self._users = Counter(map(_identity, tensors))
        self._by_storage: defaultdict[int, list[Tensor]] = defaultdict(list)
        for tensor in {id(one): one for one in tensors if _is_ordinary(one)}.values():
            self._by_storage[tensor.untyped_storage()._cdata].append(tensor)

    def is_tied(self, weight: Tensor) -> bool:
        return self._users[_identity(weight)] > 1

    def is_absorbed(self, weight: Tensor) -> bool:
        return id(weight) in self._absorbed

    def make_room(self, size: int) -> None:
        """Before packing a weight that will leave so many bytes free."""
        if self._dropped >= self._RELEASE_BYTES:
            self._dropped = 0
            release_free_memory()
        self._dropped += size

    def _name_at(self, depth: int) -> str | None:
        """What a weight with this K is called. If it ends in part of a block, its groups are blocks."""
        row = torch.zeros(1, _LARGEST_GROUP + depth % _BLOCK, dtype=torch.float32, device="cpu")
        return quantisation(self._quantise(row))

    def _held_quantisation(self, weight: Tensor) -> str | None:
        """Equal to :attr:`quantisation` if the weight is already what the options make of it."""
        matrix = matrix_of(weight)
        if matrix is None or matrix.quantisation is None:
            return None
        is_as_wanted = matrix.quantisation == self._name_at(weight.shape[-2 if matrix.transposed else -1])
        return self.quantisation if is_as_wanted else matrix.quantisation

    def wanted_quantisation(self, weight: Tensor) -> str | None:
        return None if id(weight) in self._kept_in_floats else self.quantisation

    def runs(self, weights: Sequence[Tensor]) -> list[slice]:
        """Which of these weights are to be one matrix: all, unless they are quantised apart and stay so."""
        held = list(map(self._held_quantisation, weights))
        stay = all(
            self.wanted_quantisation(one) in (None, own) for one, own in zip(weights, held, strict=True)
        )
        return _by_matrix(weights) if stay and any(held) else [slice(0, len(weights))]

    def obstacle(self, weights: Sequence[Tensor]) -> str | None:
        """Why these weights cannot be one matrix, if they cannot."""
        wanted = {self.wanted_quantisation(weight) or self._held_quantisation(weight) for weight in weights}
        if len(wanted) > 1:
            return "of different precisions"
        if _whole_matrix(weights):
            return None
        if len(weights) > 1 and wanted != {self.wanted_quantisation(weights[0])}:
            return "quantised apart"
        if any(map(self.is_tied, weights)):
            return TIED
        if any(map(self.is_absorbed, weights)):
            return ABSORBED
        copies = (1.0 if wanted == {None} else 0.5) + (len(weights) > 1)
        return TOO_LARGE if copies * sum(weight.nbytes for weight in weights) > self._spare else None

    def pack(self, places: Sequence[tuple[nn.Module, str]], transposed: bool = False) -> None:
        """Stacks these parameters, and packs them unless they stay floats on a GPU. One alone may stay."""
        weights = [floating_parameter(module, name) for module, name in places]
        first, whole = weights[0], _whole_matrix(weights)
        if whole is not None:
            whole.review()
        wanted, held = self.wanted_quantisation(first), self._held_quantisation(first)
        if whole is not None and (first.is_cuda or whole.is_packed) and wanted in (None, held):
            return
        if held and self.is_tied(first):
            return
        if len(weights) == 1 and whole is None:
            # Quantised rows are not rounded again for the sake of a matrix of their own.
            if (held and wanted in (None, held)) or self.obstacle(weights):
                return
            if first.is_cuda and not (transposed or wanted):
                return

        self.make_room(sum(weight.nbytes for weight in weights))
        with torch.inference_mode(False), torch.no_grad():
            floats = whole.lend() if whole is not None else _stacked(weights)
            operand = self._operand(floats.mT if transposed else floats, first)
        del floats
        if whole is not None:
            whole.repack(operand.share_memory_() if whole.is_shared() else operand)
            return
        if first.is_shared():
            operand.share_memory_()
        for module, _ in places:
            hook_state_dict(module)
        self._move(weights, Matrix(operand, first.dtype, transposed))

    def _operand(self, floats: Tensor, weight: Tensor) -> Tensor:
        """What the kernels of the weight's device are given for these floats. Only the CPU packs."""
        if self.wanted_quantisation(weight):
            packed: Tensor = self._quantise(floats.cpu())
            return packed.to(weight.device)
        return floats.to(weight.device).contiguous() if weight.is_cuda else ops.pack(floats)

    def _move(self, weights: Sequence[Tensor], matrix: Matrix) -> None:
        """Makes each weight stand for its rows of the matrix."""
        pairs, left, start = [], [], 0
        for weight in weights:
            rows = slice(start, start := start + weight.shape[0])
            pairs.append((weight, PackedWeight(matrix, rows, weight.shape, weight.requires_grad)))
            if isinstance(weight, PackedWeight) and weight.place is not None:
                left.append((weight.matrix, weight.rows))
            elif isinstance(weight, PackedWeight):
                matrix.watch(Alias(weight.floats(), rows, summed=True))
            elif _is_ordinary(weight) and (alias := self._alias(weight, rows)):
                matrix.watch(alias)
        exchange(pairs)
        for earlier, rows in left:
            earlier.moved.append(rows)

    def _alias(self, weight: Tensor, rows: slice) -> Alias | None:
        """If a tensor outside the model shares the weight's memory."""
        storage = weight.untyped_storage()
        neighbours = [
            one for one in self._by_storage[storage._cdata] if one is not weight and _is_ordinary(one)
        ]
        strangers = other_users(storage) - 1 - len(neighbours) - count_watchers(storage)
        # A view holds its base, as do those that a pending backward pass has saved, and that pass itself.
        views = weight._use_count() - 1 - weight.requires_grad
        return Alias(weight, rows, strangers > views, neighbours) if strangers > 0 else None


class AsTheyAre(Packer):
    """For the copy of an accelerated module, whose weights must stay what they were copied as."""

    def __init__(self) -> None:
        pass

    def runs(self, weights: Sequence[Tensor]) -> list[slice]:
        return _by_matrix(weights)

    def obstacle(self, weights: Sequence[Tensor]) -> str | None:
        return None if _whole_matrix(weights) else "not packed together; call accelerate again"

    def pack(self, places: Sequence[tuple[nn.Module, str]], transposed: bool = False) -> None:
        pass


def consecutive(items: Sequence[Any], belong_together: Callable[[Any, Any], bool]) -> list[slice]:
    """Cuts between the neighbours that do not."""
    cuts = [index for index in range(1, len(items)) if not belong_together(items[index - 1], items[index])]
    return [slice(*ends) for ends in pairwise([0, *cuts, len(items)])]


def _by_matrix(weights: Sequence[Tensor]) -> list[slice]:
    """A run for each matrix, if the weights are whole matrices."""
    runs = consecutive(weights, lambda one, other: matrix_of(one) is matrix_of(other))
    return runs if all(_whole_matrix(weights[run]) for run in runs) else [slice(0, len(weights))]


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    parts = [weight.floats() if isinstance(weight, PackedWeight) else weight.detach() for weight in weights]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _whole_matrix(weights: Sequence[Tensor]) -> Matrix | None:
    """The matrix whose rows are these weights in this order, and no others."""
    matrix, start = matrix_of(weights[0]), 0
    for weight in weights:
        if matrix is None or matrix_of(weight) is not matrix or weight.rows.start != start:  # type: ignore[attr-defined]
            return None
        start += weight.shape[0]
    return matrix if matrix is not None and matrix.is_all(slice(0, start)) else None


def _identity(tensor: Tensor) -> int:
    """Equal for tensors that start at the same address."""
    return tensor.data_ptr() if _is_ordinary(tensor) else id(tensor)


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and is_reachable(tensor)
