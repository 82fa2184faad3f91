"""The entry points for transformers models. Importing this imports neither transformers nor torch."""

import sys
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from . import _dispatch, _imports
from ._report import Report

if TYPE_CHECKING:
    from torch import nn

_Model = TypeVar("_Model", bound="nn.Module")

OLDEST_TRANSFORMERS = (5, 27)


def accelerate(model: _Model, quant: str | None = None, group_size: int | None = None) -> _Model:
    """Moves a transformers model onto opwright for inference, in place, and returns it.

    Attention, experts, routers, linear layers, MLPs and norms that are recognised get a new ``forward``,
    and their weights are packed. The rest stays on torch; `report` tells which is which.

    ``quant`` ("int8", "int4" or "w8a8") and ``group_size`` go to `pack`. Quantising cannot be undone.
    Routers and tied weights keep their precision. Weights on a GPU stay plain, and cannot be quantised.
    """
    _check(model)
    from ._transformers import accelerate

    accelerate.accelerate(model, quant, group_size)
    return model


def report(model: "nn.Module") -> Report:
    """Which modules of a model run on opwright, which stay on torch, and why."""
    _check(model)
    from ._transformers import accelerate

    return accelerate.report(model)


def _check(model: object) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    import transformers

    if problem := _dispatch.torch_problem or _imports.too_old(transformers, OLDEST_TRANSFORMERS):
        raise ImportError(problem)


def register_interfaces() -> None:
    """Makes ``"opwright"`` a name that transformers accepts, whenever that is imported."""
    for name in ("modeling_utils", "masking_utils", "integrations.moe"):
        _imports.when_imported(f"transformers.{name}", partial(_register, f"transformers.{name}"))


def _register(name: str) -> None:
    usable = "torch" in sys.modules and not _dispatch.torch_problem
    if usable and not _imports.too_old(sys.modules["transformers"], OLDEST_TRANSFORMERS):
        from ._transformers import interfaces

        interfaces.register(sys.modules[name])
