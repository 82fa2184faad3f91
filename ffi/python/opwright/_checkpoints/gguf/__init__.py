"""GGUF files: their container, the families of models in them, and their tokenizers."""

from typing import Any

from ..checkpoint import Checkpoint, override, skeleton
from .config import generation_config, model_config
from .families import family_of
from .file import GgufFile
from .keys import Keys
from .tensors import state_dict


def read(file: GgufFile, options: dict[str, Any]) -> Checkpoint:
    keys = Keys(file)
    family = family_of(keys)
    config = model_config(keys, family)
    override(config, options)
    state = state_dict(file, family, config, skeleton(config))
    return Checkpoint(str(file.path), config, generation_config(file), state)
