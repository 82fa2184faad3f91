"""GGUF files: their container, the families of models in them, and their tokenizers."""

from typing import Any

from transformers import AutoConfig

from ..checkpoint import Checkpoint, Description, configured, skeleton
from .config import generation_config, model_settings
from .families import family_of
from .file import GgufFile
from .keys import Keys
from .tensors import state_dict


def describe(file: GgufFile, options: dict[str, Any]) -> Description:
    keys = Keys(file)
    family = family_of(keys)
    settings = model_settings(keys, family)
    config = configured(str(file.path), lambda: AutoConfig.for_model(family.model_type, **settings), options)
    return Description(config, generation_config(file), "gguf", file.path)


def read(file: GgufFile, options: dict[str, Any]) -> Checkpoint:
    config, generation, *_ = describe(file, options)
    state = state_dict(file, family_of(Keys(file)), config, skeleton(config))
    return Checkpoint(str(file.path), config, generation, state)
