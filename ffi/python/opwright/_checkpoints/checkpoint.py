"""What a reader makes of a checkpoint, and how that becomes a model."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging


class Description(NamedTuple):
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    quantisation: str | None
    """The method that its settings name, or "gguf"."""
    gguf_file: Path | None = None


@dataclass
class Checkpoint:
    name: str
    """For errors."""
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    state: dict[str, Tensor]
    """Its matrices are `Deferred`."""

    def instantiate(self, options: dict[str, Any]) -> Any:
        """The model, as transformers builds it. Every tensor must be one of its own."""
        with _without_progress_bar(), _naming_unknown_settings(self.name):
            model, outcome = model_class(self.config).from_pretrained(
                None,
                config=self.config,
                state_dict=self.state,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **{"generation_config": self.generation_config} | options,
            )
        for name, got, expected in sorted(outcome["mismatched_keys"]):
            raise ValueError(f"{self.name}: its settings make {name} {list(expected)}, and it is {list(got)}")
        for name in sorted(outcome["unexpected_keys"]):
            raise ValueError(f"{self.name}: it has the tensor {name}, which opwright does not understand")
        for name in sorted(outcome["missing_keys"]):
            raise ValueError(f"{self.name}: it has no tensor for {name}")
        # Its tensors would keep the files mapped.
        self.state.clear()
        return model


def model_class(config: PreTrainedConfig) -> Any:
    """One of transformers' own."""
    for name in config.architectures or ():
        if isinstance(found := getattr(transformers, name, None), type) and issubclass(
            found, PreTrainedModel
        ):
            return found
    # With an ``auto_map``, the name is that of the checkpoint's own code. Without, it is one that
    # transformers once had.
    if (config.architectures and hasattr(config, "auto_map")) or type(
        config
    ) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has no class for {config.architectures or config.model_type}")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def skeleton(config: PreTrainedConfig) -> dict[str, Tensor]:
    """The state dict of a model that has no memory, but for the tensors that are tied to others."""
    with torch.device("meta"), _naming_unknown_settings(config.name_or_path):
        model = model_class(config)._from_config(config)
    return {
        name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys
    }


def configured(name: str, make: Callable[[], PreTrainedConfig], options: dict[str, Any]) -> PreTrainedConfig:
    """Takes out the options that are a configuration, or its attributes, as transformers does."""
    try:
        config = copy.deepcopy(options.pop("config", None)) or make()
        for key in [key for key in options if hasattr(config, key) and key not in ("dtype", "torch_dtype")]:
            setattr(config, key, options.pop(key))
        model_class(config)
        config.name_or_path = name
    except (StrictDataclassError, TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None
    return config


@contextlib.contextmanager
def _naming_unknown_settings(name: str) -> Iterator[None]:
    """A model looks up its activation and its kind of rope only as it is built."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{name}: transformers does not know {error}, which its settings name") from error


@contextlib.contextmanager
def _without_progress_bar() -> Iterator[None]:
    """transformers' own would be done before a matrix has been read."""
    previous = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
