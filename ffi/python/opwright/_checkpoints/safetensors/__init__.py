"""Folders of safetensors files, and the layouts of their quantised tensors."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from ..._transformers.weights import FLOATS
from ..checkpoint import Checkpoint, Description, configured, skeleton
from ..deferred import Deferred
from ..source import Source, refuse_pointer
from ..stored import Stored
from .layouts import take_quantised
from .settings import Settings

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def describe(source: Source, options: dict[str, Any]) -> Description:
    settings = read_settings(source)
    method = (_take_quantisation(source, settings) or {}).get("quant_method")
    return Description(configuration(source, settings, options), generation_config(source), method)


def read_settings(source: Source) -> dict[str, Any]:
    return read_json(source.require(CONFIG, "and no GGUF file"))


def read(source: Source, settings: dict[str, Any], options: dict[str, Any]) -> Checkpoint:
    """``settings`` are those of its ``config.json``."""
    tensors: dict[str, Tensor] = {}
    for path in _files(source):
        own, _ = tensors_in(path)
        if twice := own.keys() & tensors.keys():
            raise ValueError(f"{path}: another file has {min(twice)} too")
        tensors |= own
    quantisation = _take_quantisation(source, settings)
    config = configuration(source, settings, options)
    _drop_draft_layers(tensors, config)
    try:
        weights = take_quantised(tensors, Settings.of(quantisation)) if quantisation else {}
        if quantisation and quantisation.get("quant_method") == "gptq":
            _drop_idle_biases(tensors, config)
        state = {name: _loadable(name, tensor) for name, tensor in tensors.items()}
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from None
    dtype = config.dtype or next(
        (tensor.dtype for tensor in state.values() if tensor.dtype in FLOATS), FLOATS[0]
    )
    state |= {name: Deferred([weight], dtype, transposed) for name, (weight, transposed) in weights.items()}
    return Checkpoint(source.name, config, generation_config(source), state)


def read_json(path: Path) -> dict[str, Any]:
    refuse_pointer(path)
    try:
        content = json.loads(path.read_bytes(), object_hook=_untagged)
    except ValueError as error:
        raise ValueError(f"{path}: it is no JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object")
    return content


def _untagged(content: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes it as an object."""
    is_float = len(content) == 1 and content.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(content["__float__"]) if is_float else content


def tensors_in(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """They are the file's own memory. Also returns its metadata."""
    refuse_pointer(path)
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path}: it is cut short, or no safetensors file ({error})") from None


def configuration(source: Source, settings: dict[str, Any], options: dict[str, Any]) -> PreTrainedConfig:
    def make() -> PreTrainedConfig:
        if (kind := settings.get("model_type")) not in CONFIG_MAPPING:
            raise ValueError(
                f"transformers has no model of the type {kind!r}, and a checkpoint's own code is never run"
            )
        return CONFIG_MAPPING[kind].from_dict(_without_kernels(settings))

    return configured(source.name, make, options)


def generation_config(source: Source) -> GenerationConfig | None:
    path = source.find(GENERATION_CONFIG)
    return None if path is None else GenerationConfig.from_dict(read_json(path))


def _without_kernels(settings: Any) -> Any:
    """These settings may name a repository, whose code transformers would then fetch and run."""
    if not isinstance(settings, dict):
        return settings
    names = ("attn_implementation", "experts_implementation")
    return {
        key: _without_kernels(value)
        for key, value in settings.items()
        if not key.lstrip("_").startswith(names)
    }


def _files(source: Source) -> list[Path]:
    if (whole := source.find(WEIGHTS)) is not None:
        return [whole]
    index = source.require(INDEX, f"nor {WEIGHTS}. Pickled weights are never loaded, since they can run code")
    names = sorted(set(read_json(index).get("weight_map", {}).values()))
    return [source.require(name, f"which {INDEX} lists") for name in names]


def _take_quantisation(source: Source, settings: dict[str, Any]) -> dict[str, Any] | None:
    """transformers must not see it, or it would put its own modules in the model."""
    places = settings, settings.get("text_config") or {}
    found = [
        place.pop(key, None) for place in places for key in ("quantization_config", "compression_config")
    ]
    if any(found):
        return dict(next(filter(None, found)))
    # ModelOpt's first checkpoints have it in a file of its own.
    path = source.find("hf_quant_config.json")
    return None if path is None else {"quant_method": "modelopt", **read_json(path).get("quantization", {})}


def _drop_draft_layers(tensors: dict[str, Tensor], config: PreTrainedConfig) -> None:
    """They follow the model's own, and only guess further tokens. transformers runs none."""
    if count := getattr(config, "num_nextn_predict_layers", 0):
        drafts = tuple(f"model.layers.{config.num_hidden_layers + index}." for index in range(count))
        for name in [name for name in tensors if name.startswith(drafts)]:
            del tensors[name]


def _drop_idle_biases(tensors: dict[str, Tensor], config: PreTrainedConfig) -> None:
    """AutoGPTQ gave a bias of zeros to each layer that has none."""
    if idle := [name for name, tensor in tensors.items() if name.endswith(".bias") and not tensor.any()]:
        # The checkpoint may name their parents otherwise than the model does.
        wanted = {tuple(name.split(".")[-2:]) for name in skeleton(config)}
        for name in idle:
            if tuple(name.split(".")[-2:]) not in wanted:
                del tensors[name]


def _loadable(name: str, tensor: Tensor) -> Tensor:
    """Nothing in the model may be the file's own memory."""
    if tensor.dtype in FLOATS and tensor.ndim in (2, 3):
        return Deferred([Stored.of_floats(name, tensor)], tensor.dtype)
    is_weight = name.endswith("weight") and tensor.ndim > 1
    if tensor.element_size() == 1 and (is_weight or tensor.is_floating_point()):
        raise ValueError(f"its tensor {name} is {tensor.dtype}, in no format that opwright understands")
    return tensor.clone()
