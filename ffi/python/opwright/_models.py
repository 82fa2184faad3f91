"""The entry points for transformers models. Importing this imports neither transformers nor torch."""

import contextlib
import os
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from re import Pattern
from typing import TYPE_CHECKING, Any, TypeVar

from . import _dispatch, _imports
from ._report import Report

if TYPE_CHECKING:
    import torch
    from torch import nn

_Model = TypeVar("_Model")

OLDEST_TRANSFORMERS = (5, 27)


def accelerate(
    model: _Model,
    quant: str | None = None,
    group_size: int | None = None,
    *,
    skip: str | Pattern[str] | Iterable[str | Pattern[str]] | None = None,
    invariant: bool | None = None,
    experts_device: "str | int | torch.device | None" = None,
) -> _Model:
    """Moves a transformers model, or a pipeline's, onto opwright for inference, in place, and returns it.

    Attention, experts, routers, linear layers, MLPs and norms that are recognised get a new ``forward``,
    and their weights are packed. A decoder that is made of them runs as one `Program`. The rest stays on
    torch; `report` tells which is which.

    With ``invariant=True``, a token's logits have the same bits decoded, prefilled, in chunks or in any
    batch. That holds until a later call says ``invariant=False``.

    ``quant`` ("int8", "int4", "w8a8", "w4a8" or "fp8") and ``group_size`` go to `pack`. Quantising cannot be
    undone.
    Routers, tied weights and the model's ``_keep_in_fp32_modules`` keep their precision, and so do the
    modules that ``skip`` names: ``"lm_head"``, ``"layers.0"``, ``"*.mlp.down_*"`` or a compiled regular
    expression. Quantised weights stay so when the model moves between the CPU and a GPU.

    With ``experts_device="cpu"``, the routed experts stay in host memory and run on the CPU, while the rest
    of the model is on a GPU or is moved to one later. That holds until a later call names the model's GPU.

    The layers of a quantised checkpoint that transformers has loaded keep their codes, which are packed.

    A model that transformers has split over ranks keeps its shards, and joins their results with opwright's
    collectives. Every rank must make this call.
    """
    module = _module_of(model)
    from ._checkpoints import adoption, loading, reader
    from ._transformers import accelerate, invariance, offload
    from ._transformers.parallel import splitting
    from ._transformers.parallel.ranks import ranks_of

    experts = offload.requested(module, experts_device)
    splitting.take_over(module)
    adoption.adopt(module)
    if invariant is not None:
        invariance.mark(module, invariant)
    run = loading.accelerate if any(reader.deferred_tensors(module)) else accelerate.accelerate
    run(module, quant, group_size, skip, experts)
    if (ranks := ranks_of(module)) is not None:
        ranks.meet()
    return model


def from_pretrained(source: str | os.PathLike[str], quant: str | None = None, **options: Any) -> Any:
    """Loads a checkpoint as an accelerated transformers model of the usual class, without dequantising it.

    ``source`` is a GGUF file, a folder, or the name of a model on the hub. ``gguf_file`` chooses among the
    GGUF files of the last two. Quantised weights keep the very values that they have: GGUF's, and those of
    AWQ, GPTQ, compressed-tensors, FP8, MXFP4 and NVFP4 in safetensors. ``quant`` quantises the matrices that
    are floats, one at a time. ``device_map`` is the CPU or one GPU, to which each matrix goes as it is read.
    ``group_size``, ``skip``, ``invariant`` and ``experts_device`` are as for `accelerate`, and other options
    go to transformers. With a ``distributed_config``, each rank reads and packs only its own share.
    """
    _require_transformers()
    from ._checkpoints import loading

    return loading.load(source, quant, options)


def load_tokenizer(source: str | os.PathLike[str], **options: Any) -> Any:
    """The tokenizer and chat template of a source of `from_pretrained`, also from inside a GGUF file."""
    _require_transformers()
    from ._checkpoints import loading

    return loading.load_tokenizer(source, options)


def save_pretrained(model: object, folder: str | os.PathLike[str]) -> None:
    """Writes a model's weights as they are packed, and its configuration.

    `from_pretrained` gives back the same bits. An earlier save in the folder is replaced only once the new
    one is whole. The model's own ``save_pretrained`` still writes floats.
    """
    module = _module_of(model)
    from transformers import PreTrainedModel

    from ._checkpoints import saved

    if not isinstance(module, PreTrainedModel):
        raise TypeError(f"model: expected a PreTrainedModel, got {type(module).__name__}")
    saved.save(module, Path(folder).expanduser())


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
    _require_transformers()
    return module  # type: ignore[no-any-return]


def _require_transformers() -> None:
    import torch  # noqa: F401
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
        # This runs inside an import of transformers, which a private name that is gone must not break.
        # `accelerate` imports the same modules, and raises the cause.
        with contextlib.suppress(ImportError, AttributeError):
            from ._transformers import interfaces

            interfaces.register(sys.modules[name])
