"""What a reader makes of a checkpoint, and how that becomes a model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging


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
        with _without_progress_bar():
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
    if config.architectures or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"transformers has no class for the architecture {config.architectures or config.model_type}"
        )
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def skeleton(config: PreTrainedConfig) -> dict[str, Tensor]:
    """The state dict of a model that has no memory, but for the tensors that are tied to others."""
    with torch.device("meta"):
        model = model_class(config)._from_config(config)
    return {
        name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys
    }


def override(config: PreTrainedConfig, options: dict[str, Any]) -> None:
    """Takes the options that are the configuration's attributes, as transformers does."""
    for name in [name for name in options if hasattr(config, name) and name not in ("dtype", "torch_dtype")]:
        setattr(config, name, options.pop(name))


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
