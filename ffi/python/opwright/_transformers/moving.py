"""Moves a model between devices. Quantised weights stay as they are packed, and offloaded experts on the CPU.

``to``, ``cuda`` and ``cpu`` all call a module's ``_apply``, with a function that converts one tensor.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import copies, offload
from .devices import CPU
from .matrix import Matrix
from .weights import FLOATS, PackedWeight, exchange, is_reachable, matrix_of


class _Conversion:
    """Wraps such a function. What that does is seen from what it makes of an empty tensor."""

    def __init__(self, model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert
        self._outcomes: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._matrices: weakref.WeakKeyDictionary[Matrix, Matrix] = weakref.WeakKeyDictionary()
        held = [one for module in offload.modules_on_host(model) for one in _tensors(module)]
        self._on_host = {id(one): one for one in (*held, *(one.grad for one in held)) if one is not None}
        moved = (self._outcome(one) for one in model.parameters() if self._target(one) != one.device)
        self.destination = next(moved, None)
        """An empty tensor on the device that weights go to, if any go."""
        self.keeps_formats = self.destination is not None and is_reachable(self.destination)

    def _outcome(self, tensor: Tensor) -> Tensor:
        if (key := (tensor.device, tensor.dtype)) not in self._outcomes:
            self._outcomes[key] = self._convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        return self._outcomes[key]

    def _target(self, tensor: Tensor) -> torch.device:
        outcome = self._outcome(tensor)
        return CPU if outcome.is_cuda and id(tensor) in self._on_host else outcome.device

    def __call__(self, tensor: Any) -> Any:
        outcome, device = self._outcome(tensor), self._target(tensor)
        if self.keeps_formats and outcome.dtype in FLOATS and _is_quantised(tensor):
            if (tensor.device, tensor.dtype) != (device, outcome.dtype):
                if tensor.matrix not in self._matrices:
                    self._matrices[tensor.matrix] = tensor.matrix.to(device, outcome.dtype)
                matrix = self._matrices[tensor.matrix]
                exchange([(tensor, PackedWeight(matrix, tensor.rows, tensor.shape, tensor.requires_grad))])
            return tensor
        if device == outcome.device:
            return self._convert(tensor)
        return tensor.to(device, outcome.dtype)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _is_quantised(weight: Tensor) -> bool:
    if (matrix := matrix_of(weight)) is None or matrix.quantisation is None:
        return False
    matrix.review()
    return matrix.quantisation is not None


def place(module: nn.Module, device: torch.device) -> None:
    """Moves the tensors alone. The replacements are for the caller to renew."""
    type(module)._apply(module, _Conversion(module, lambda tensor: tensor.to(device)))


class Mover:
    """The ``_apply`` of one module. After a move it accelerates the module again, for the new device."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        from .accelerate import accelerate

        module: Any = self._module()
        if isinstance(convert, _Conversion):
            return type(module)._apply(module, convert, *args, **kwargs)
        conversion = _Conversion(module, convert)
        destination: Any = conversion.destination
        has_no_kernels = destination is not None and not (conversion.keeps_formats or destination.is_meta)
        if has_no_kernels and any(map(_is_quantised, module.parameters())):
            message = f"this build has no kernels for {destination.device}"
            warnings.warn(f"{message}, so quantised weights become floats there", stacklevel=3)
        result = type(module)._apply(module, conversion, *args, **kwargs)
        if conversion.keeps_formats:
            accelerate(module, None, None, None)
        return result

    def __reduce__(self) -> Any:
        """Reached only if the module's class pickles itself in a way of its own."""
        return Mover, (self._module(),)


def install(model: nn.Module) -> None:
    """On the models that need it, and on offloaded experts, which so stay when only their layer is moved."""
    owners = [model, *(module for module in model.modules() if isinstance(module, PreTrainedModel))]
    for module in (*owners, *offload.modules_on_host(model)):
        if offload.modules_on_host(module) or any(map(_is_quantised, module.parameters())):
            vars(module).update({copies.MOVES: True, "_apply": Mover(module)})
            vars(module).setdefault("__reduce_ex__", copies.Reducer(module))
