"""Gives a model's deferred parameters their elements."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .._transformers import interfaces, moving, offload
from .._transformers.linear import Linear
from .._transformers.matrix import Matrix
from .._transformers.moe import Experts
from .._transformers.packer import Packer, consecutive
from .._transformers.weights import exchange, hook_state_dict, matrix_of
from .deferred import Deferred, merged


class Reader(Packer):
    """Packs each deferred weight as `accelerate` comes to it, so that one matrix at a time exists twice.

    `read_plain` must come before that, and `read_rest` after it.
    """

    def __init__(
        self,
        model: nn.Module,
        quant: str | None,
        group_size: int | None,
        kept_in_floats: Mapping[int, str],
        advance: Callable[[int], object],
    ) -> None:
        """``advance`` is told how many of the checkpoint's bytes have just been read."""
        quantised = {id(weight): "" for weight in model.parameters() if _is_quantised(weight)}
        # What the checkpoint has quantised is never rounded again.
        super().__init__(model, quant, group_size, {**kept_in_floats, **quantised})
        self._model, self._advance = model, advance
        matrices: list[Any] = [
            weight
            for module in model.modules()
            for name, weight in module._parameters.items()
            if _is_multiplied(module, name)
        ]
        has_floats = any(self.wanted_quantisation(one) and not self.is_tied(one) for one in matrices)
        if quant and quantised and not has_floats:
            raise ValueError(
                f"quant: expected none, since the checkpoint is quantised already, got {quant!r}"
            )

    def read_plain(self) -> None:
        """Reads all but the matrices of products, and packs the quantised tables. Tied floats stay plain."""
        for module, name, weight in deferred_tensors(self._model):
            stays_plain = self.is_absorbed(weight) or (self.is_tied(weight) and not weight.is_quantised)
            if weight.is_quantised and isinstance(module, nn.Embedding):
                self.pack([(module, name)])
            elif not _is_multiplied(module, name) or stays_plain:
                self._read_floats(weight)
        self.count_users(self._model)

    def read_rest(self) -> None:
        """Reads the matrices of the modules that stay on torch."""
        quantised = []
        for module, name, weight in deferred_tensors(self._model):
            if weight.is_quantised:
                quantised.append(weight.runs[0].name)
                self.pack([(module, name)], weight.transposed)
            else:
                self._read_floats(weight)
        if quantised:
            warnings.warn(
                f"{len(quantised)} quantised matrices, such as {quantised[0]}, are in modules that stay "
                "on torch, and are unpacked for each call; opwright.report says why",
                stacklevel=1,
            )

    def runs(self, weights: Sequence[Tensor]) -> list[slice]:
        if not _all_deferred(weights):
            return super().runs(weights)
        return consecutive(weights, lambda one, other: one.runs[-1].stacks_with(other.runs[0]))

    def obstacle(self, weights: Sequence[Tensor]) -> str | None:
        if not _all_deferred(weights):
            return super().obstacle(weights)
        return "of different precisions" if len(set(map(self.wanted_quantisation, weights))) > 1 else None

    def pack(self, places: Sequence[tuple[nn.Module, str]], transposed: bool = False) -> None:
        weights: list[Any] = [module._parameters[name] for module, name in places]
        deferred = [weight for weight in weights if isinstance(weight, Deferred)]
        if len(deferred) < len(weights):
            for weight in deferred:
                self._read_floats(weight)
            return super().pack(places, transposed)

        first, runs = deferred[0], merged([run for weight in deferred for run in weight.runs])
        self.make_room(sum(run.nbytes for run in runs))
        is_quantised = any(run.is_quantised for run in runs)
        stays_plain = first.is_cuda and not (is_quantised or self.wanted_quantisation(first))
        if stays_plain and len(deferred) == 1 and not transposed:
            return self._read_floats(first)
        if is_quantised:
            has_rows_as_needed = first.transposed == transposed
            if not has_rows_as_needed and len(runs) == 1 and runs[0].transpose is not None:
                runs, has_rows_as_needed = (runs[0].transpose(),), True
            is_gate_and_up = len(runs) == 2 and first.ndim == 3 and runs[0].shape == runs[1].shape
            if not has_rows_as_needed or not (len(runs) == 1 or is_gate_and_up):
                raise ValueError(
                    f"{runs[0].name} is quantised along another axis than its layer sums, or in parts"
                )
            operands = [
                run.pack() if run.is_quantised else ops.pack(run.floats().to(first.dtype)) for run in runs
            ]
            operands = [operand.to(first.device) for operand in operands]
        else:
            floats = Deferred(runs, first.dtype, first.transposed).floats().to(first.dtype)
            operands = [self._operand(floats.mT if transposed else floats, first)]
        for (module, _), weight in zip(places, deferred, strict=True):
            hook_state_dict(module)
            weight.requires_grad_(weight.requires_grad and not weight.is_quantised)
            self._forget(weight)
        self._move(deferred, Matrix(operands[0], first.dtype, transposed, *operands[1:]))

    def _read_floats(self, weight: Deferred) -> None:
        floats = weight.exposed()
        is_parameter = isinstance(weight, nn.Parameter)
        self._forget(weight)
        exchange([(weight, nn.Parameter(floats, weight.requires_grad) if is_parameter else floats)])

    def _forget(self, weight: Deferred) -> None:
        self._advance(sum(run.nbytes for run in weight.runs))
        weight.forget()


def deferred_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Deferred]]:
    """Each with its module and its name there. One that is read meanwhile does not come again for a tie."""
    for module in model.modules():
        for name, tensor in {**module._parameters, **module._buffers}.items():
            if isinstance(tensor, Deferred):
                yield module, name, tensor


def place(model: nn.Module, device: torch.device) -> None:
    """Moves a model but for its offloaded experts. A deferred tensor goes there as it is read."""
    for module, _, tensor in deferred_tensors(model):
        if not offload.is_on_host(module):
            twin = Deferred(tensor.runs, tensor.dtype, tensor.transposed, device)
            exchange([(tensor, twin.requires_grad_(tensor.requires_grad))])
    moving.place(model, device)


def _is_quantised(weight: Tensor) -> bool:
    matrix = matrix_of(weight)
    return weight.is_quantised if isinstance(weight, Deferred) else bool(matrix and matrix.quantisation)


def _all_deferred(weights: Sequence[Tensor]) -> bool:
    return all(isinstance(weight, Deferred) for weight in weights)


def _is_multiplied(module: nn.Module, name: str) -> bool:
    if Experts.resembles(module):
        return name in (interfaces.up_name(module), "down_proj")
    return Linear.resembles(module) and name == "weight"
