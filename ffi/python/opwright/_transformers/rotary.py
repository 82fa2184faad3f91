"""The module that makes a model's rotary tables."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .._torch import is_watched
from .invariance import is_invariant
from .packer import Packer
from .patches import is_patch, require_unpatched
from .recognition import Probe, Unrecognised, agree, attempt
from .replacement import Replacement

_FREQUENCIES = "inv_freq"
_SCALE = "attention_scaling"


def makes_tables(module: nn.Module) -> bool:
    return any(name.endswith(_FREQUENCIES) for name in module._buffers)


def attribute_names(*layer_type: str) -> tuple[str, str]:
    """Of the frequencies and of the scale. Some models have them for each type of layer."""
    prefix = "".join(f"{name}_" for name in layer_type)
    return prefix + _FREQUENCIES, prefix + _SCALE


class Tables(NamedTuple):
    """The form of a module's tables."""

    dtype: torch.dtype
    interleaved: bool = False
    halved: bool = False
    """Whether they hold each angle once."""

    def make(self, positions: Any, frequencies: Any, scale: float) -> Any:
        """From tensors or from slots. The frequencies are f32."""
        count = frequencies.shape[0]
        tables = ops.rope_tables(
            positions,
            2 * count,
            interleaved=self.interleaved,
            frequencies=frequencies,
            scale=scale,
            dtype=self.dtype,
        )
        return tuple(table.narrow(-1, 0, count) for table in tables) if self.halved else tables


def depends_on_length(module: Any, *layer_type: str) -> bool:
    """Whether its ``forward`` first chooses the frequencies by the greatest position."""
    rope_type = module.rope_type[layer_type[0]] if layer_type else module.rope_type
    return "dynamic" in rope_type or rope_type == "longrope"


def examine_tables(module: Any, x: Tensor, *layer_type: str) -> Tables:
    """For rows like ``x``. It raises unless `rope_tables` gives their values."""
    require_unpatched(module)
    forward = type(module).forward
    if is_patch(forward):
        raise Unrecognised("it makes rotary tables of its own")
    twin, far = Probe().shell(module), torch.tensor([[0, 1, 77, 100_000]])
    twin._buffers.update(module._buffers)
    theirs = attempt(forward, twin, x.float(), far, *layer_type)
    for form in (Tables(torch.float32), Tables(torch.float32, halved=True), Tables(torch.float32, True)):
        if agree(_tables(twin, far, form, *layer_type), theirs):
            return form._replace(dtype=forward(twin, x, far, *layer_type)[0].dtype)
    raise Unrecognised("its rotary tables are not the usual ones")


def _tables(module: nn.Module, positions: Tensor, form: Tables, *layer_type: str) -> Any:
    frequencies, scale = (getattr(module, name) for name in attribute_names(*layer_type))
    return form.make(positions, frequencies.float(), scale)


class Rotary(Replacement):
    """Only for an invariant model. torch rounds the tables otherwise than a program does, and a batch's
    padding can decide which of the two makes them."""

    kind = "rotary tables"
    summary = "rope_tables"

    def __init__(self, module: Any) -> None:
        super().__init__(module, torch.float32, on_cpu=True)
        self.guard.keep_own(module, "rope_type")
        types = [(name,) for name in module.rope_type] if isinstance(module.rope_type, dict) else [()]
        if any(depends_on_length(module, *layer_type) for layer_type in types):
            raise Unrecognised("its tables depend on the longest position")
        self._forms = {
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
        form = self._forms.get((x.dtype, *layer_type))
        is_usual = positions.dim() == 2 and positions.dtype in (torch.int32, torch.int64)
        if form is None or not is_usual or not all(one.is_cpu for one in (x, positions, *module.buffers())):
            return self.stock(*args, **kwargs)
        return _tables(module, positions, form, *layer_type)
