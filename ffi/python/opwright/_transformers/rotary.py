"""The module that makes a model's rotary tables."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .._torch import is_watched
from .invariance import is_invariant
from .packer import Packer
from .patches import is_patch, require_unpatched
from .recognition import Unrecognised, agree, attempt
from .replacement import Replacement

_FREQUENCIES = "inv_freq"
_SCALE = "attention_scaling"


def makes_tables(module: nn.Module) -> bool:
    return any(name.endswith(_FREQUENCIES) for name in module._buffers)


def attribute_names(*layer_type: str) -> tuple[str, str]:
    """Of the frequencies and of the scale. Some models have them for each type of layer."""
    prefix = "".join(f"{name}_" for name in layer_type)
    return prefix + _FREQUENCIES, prefix + _SCALE


def examine_tables(module: Any, x: Tensor, *layer_type: str) -> torch.dtype:
    """The dtype of the tables for rows like ``x``. It raises unless `rope_tables` gives their values."""
    rope_type = module.rope_type[layer_type[0]] if layer_type else module.rope_type
    if "dynamic" in rope_type or rope_type == "longrope":
        raise Unrecognised("its rotary tables depend on the longest position")
    require_unpatched(module)
    forward = type(module).forward
    if is_patch(forward):
        raise Unrecognised("it makes rotary tables of its own")
    far = torch.tensor([[0, 1, 77, 100_000]])
    ours = _tables(module, far, torch.float32, *layer_type)
    if not agree(ours, attempt(forward, module, x.float(), far, *layer_type)):
        raise Unrecognised("its rotary tables are not the usual ones")
    dtype: torch.dtype = forward(module, x, far, *layer_type)[0].dtype
    return dtype


def _tables(module: nn.Module, positions: Tensor, dtype: torch.dtype, *layer_type: str) -> Any:
    frequencies, scale = (getattr(module, name) for name in attribute_names(*layer_type))
    width = 2 * len(frequencies)
    return ops.rope_tables(positions, width, frequencies=frequencies.float(), scale=scale, dtype=dtype)


class Rotary(Replacement):
    """Only for an invariant model. torch rounds the tables otherwise than a program does, and a batch's
    padding can decide which of the two makes them."""

    kind = "rotary tables"
    summary = "rope_tables"

    def __init__(self, module: Any) -> None:
        super().__init__(module, torch.float32, on_cpu=True)
        self.guard.keep_own(module, "rope_type")
        types = [(name,) for name in module.rope_type] if isinstance(module.rope_type, dict) else [()]
        self._dtypes = {
            (dtype, *layer_type): examine_tables(module, torch.zeros(1, 1, 1, dtype=dtype), *layer_type)
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
            for layer_type in types
        }

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return is_invariant(module) and makes_tables(module) and hasattr(module, "rope_type")

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        if (replacement := attempt(cls, module)) is None:
            raise Unrecognised("its tables are not the usual ones, or depend on the longest position")
        return replacement  # type: ignore[no-any-return]

    def obstacle(self) -> str | None:
        return self.guard.obstacle(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_watched() or not (is_invariant(module) and self.guard.holds(module)):
            return self.stock(*args, **kwargs)
        x, positions, *layer_type = self.__signature__.bind(*args, **kwargs).args
        dtype = self._dtypes.get((x.dtype, *layer_type))
        is_usual = positions.dim() == 2 and positions.dtype in (torch.int32, torch.int64)
        if dtype is None or not is_usual or not all(one.is_cpu for one in (x, positions, *module.buffers())):
            return self.stock(*args, **kwargs)
        return _tables(module, positions, dtype, *layer_type)
