"""From a source to an accelerated model, or to a tokenizer."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from .._transformers import devices, invariance, offload
from .._transformers.accelerate import (
    assign_experts,
    explain_weights,
    prepare_for_moves,
    record_programs,
    replace_modules,
)
from .._transformers.parallel import splitting
from .._transformers.parallel.ranks import ranks_of
from .._transformers.precision import Pattern, kept_in_floats
from . import gguf, safetensors, saved
from .checkpoint import Description
from .gguf.file import GgufFile
from .gguf.tokenizer import tokenizer_of
from .reader import Reader, deferred_tensors, place
from .source import Source

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
# A load that takes less shows no progress bar.
_PATIENCE_SECONDS = 1.0


def load(name: str | os.PathLike[str], quant: str | None, options: dict[str, Any]) -> Any:
    source = Source(name, options)
    group_size, skip = options.pop("group_size", None), options.pop("skip", None)
    invariant = options.pop("invariant", False)
    device = devices.of_map(options.pop("device_map", None))
    if (experts_device := options.pop("experts_device", None)) is not None:
        devices.named("experts_device", experts_device)
    _refuse_code(options)
    for refused in options.keys() & ("quantization_config", "state_dict", "output_loading_info"):
        raise ValueError(f"{refused}: opwright.from_pretrained does not take this option of transformers")

    install, parallelism = None, splitting.requested(options)
    if parallelism is not None and (device != devices.CPU or experts_device is not None):
        raise ValueError(
            "distributed_config: a split model runs on the CPU, and takes no GPU or experts_device"
        )
    if (file := source.gguf_name(unless=_has_safetensors)) is not None:
        checkpoint = gguf.read(GgufFile(source, file), options)
    else:
        settings = safetensors.read_settings(source)
        if saved.KEY in settings:
            checkpoint, install = saved.read(source, settings, options)
        else:
            checkpoint = safetensors.read(source, settings, options)
    if install is not None and parallelism is not None:
        raise ValueError(
            f"{source.name}: its weights are packed, so ranks cannot share them out; load the original"
        )
    model = checkpoint.instantiate(options)
    model.name_or_path = model.config.name_or_path = source.name
    if install is not None:
        install(model)
    if parallelism is not None:
        splitting.split(model, parallelism)
    invariance.mark(model, invariant)
    offload.mark(model, on_host=offload.requested(model, experts_device, device) == devices.CPU)
    if device != devices.CPU:
        place(model, device)
    accelerate(model, quant, group_size, skip)
    if (ranks := ranks_of(model)) is not None:
        ranks.meet()
    return model


def accelerate(
    model: Any,
    quant: str | None,
    group_size: int | None,
    skip: Pattern | Iterable[Pattern] | None,
    experts_device: torch.device | None = None,
) -> None:
    """`opwright.accelerate` for a model that has deferred tensors."""
    kept = kept_in_floats(model, skip)
    tensors = {id(tensor): tensor for _, _, tensor in deferred_tensors(model)}
    total = sum(run.nbytes for tensor in tensors.values() for run in tensor.runs)
    with logging.tqdm(
        total=total, desc="Loading weights", unit="B", unit_scale=True, delay=_PATIENCE_SECONDS
    ) as bar:
        reader = Reader(model, quant, group_size, kept, bar.update)
        assign_experts(model, experts_device)
        reader.read_plain()
        replace_modules(model, reader)
        reader.read_rest()
    record_programs(model, reader)
    explain_weights(model, reader, kept)
    prepare_for_moves(model)


def describe(name: str | os.PathLike[str], options: dict[str, Any]) -> Description:
    """What `load` would make of a source, without its weights."""
    source = Source(name, options)
    if (file := source.gguf_name(unless=_has_safetensors)) is not None:
        return gguf.describe(GgufFile(source, file), options)
    return safetensors.describe(source, options)


def load_tokenizer(name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    source = Source(name, options)
    _refuse_code(options)
    if (file := source.gguf_name(unless=_has_own_tokenizer)) is not None:
        return tokenizer_of(GgufFile(source, file, with_tensors=False), **options)
    if not any(map(source.find, _TOKENIZER_FILES)):
        raise FileNotFoundError(
            f"{source.location} has no tokenizer; tokenizer.save_pretrained(folder) adds one"
        )
    return AutoTokenizer.from_pretrained(
        source.location, trust_remote_code=False, **source.hub_options, **options
    )


def _has_safetensors(source: Source) -> bool:
    """Folders of GGUF files often have a configuration too."""
    config = source.find(safetensors.CONFIG)
    return config is not None and (
        saved.KEY in safetensors.read_json(config)
        or any(map(source.find, (safetensors.INDEX, safetensors.WEIGHTS)))
    )


def _has_own_tokenizer(source: Source) -> bool:
    """Beside GGUF files there may be a part of one, which would not load."""
    return _has_safetensors(source) or source.find("tokenizer.json") is not None


def _refuse_code(options: dict[str, Any]) -> None:
    if options.pop("trust_remote_code", False):
        raise ValueError(
            "trust_remote_code: a checkpoint's code is never run; accelerate what transformers loads"
        )
