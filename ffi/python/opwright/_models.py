"""The entry points for transformers models. Importing this imports neither transformers nor torch."""

import contextlib
import sys
from collections.abc import Iterable
from functools import partial
from re import Pattern
from typing import TYPE_CHECKING, Any, TypeVar

from . import _dispatch, _imports
from ._report import Report

if TYPE_CHECKING:
    from torch import nn

_Model = TypeVar("_Model")

OLDEST_TRANSFORMERS = (5, 27)


def accelerate(
    model: _Model,
    quant: str | None = None,
    group_size: int | None = None,
    *,
    skip: str | Pattern[str] | Iterable[str | Pattern[str]] | None = None,
) -> _Model:
    """Moves a transformers model, or a pipeline's, onto opwright for inference, in place, and returns it.

    Attention, experts, routers, linear layers, MLPs and norms that are recognised get a new ``forward``,
    and their weights are packed. The rest stays on torch; `report` tells which is which.

    ``quant`` ("int8", "int4", "w8a8", "w4a8" or "fp8") and ``group_size`` go to `pack`. Quantising cannot be
    undone.
    Routers, tied weights and the model's ``_keep_in_fp32_modules`` keep their precision, and so do the
    modules that ``skip`` names: ``"lm_head"``, ``"layers.0"``, ``"*.mlp.down_*"`` or a compiled regular
    expression. Weights on a GPU stay plain, and cannot be quantised.
    """
    module = _module_of(model)
    from ._transformers import accelerate

    accelerate.accelerate(module, quant, group_size, skip)
    return model


def report(model: object) -> Report:
    """Which modules of a model run on opwright, which stay on torch and why, and how its weights are held."""
    module = _module_of(model)
    from ._transformers import report

    return report.report(module)


def _module_of(model: Any) -> "nn.Module":
    pipelines, torch = sys.modules.get("transformers.pipelines.base"), sys.modules.get("torch")
    module = model.model if pipelines is not None and isinstance(model, pipelines.Pipeline) else model
    if torch is None or not isinstance(module, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(module).__name__}")
    import transformers

    if problem := _dispatch.torch_problem or _imports.too_old(transformers, OLDEST_TRANSFORMERS):
        raise ImportError(problem)
    return module  # type: ignore[no-any-return]


def register_interfaces() -> None:
    """Makes ``"opwright"`` a name that transformers accepts, whenever that is imported."""
    for name in ("modeling_utils", "masking_utils", "integrations.moe"):
        _imports.when_imported(f"transformers.{name}", partial(_register, f"transformers.{name}"))


def _register(name: str) -> None:
    usable = "torch" in sys.modules and not _dispatch.torch_problem
    if usable and not _imports.too_old(sys.modules["transformers"], OLDEST_TRANSFORMERS):
        # This runs inside an import of transformers, which a private name that is gone must not break.
        # `accelerate` imports the same modules, and raises the cause.
        with contextlib.suppress(ImportError, AttributeError):
            from ._transformers import interfaces

            interfaces.register(sys.modules[name])
