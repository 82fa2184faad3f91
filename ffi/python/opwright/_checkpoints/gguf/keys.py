"""The settings in a GGUF file's header."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from .file import GgufFile, GgufTensor

# These describe the file or its tokenizer, and change no result.
_DESCRIPTIVE = ("general.", "quantize.", "split.", "tokenizer.")
_ZERO_IF_DENSE = ("expert_count", "expert_used_count")


class Keys:
    """Those of the file's architecture, by their names after its own. It notes which were asked for."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.error = file, file.error
        self.architecture = file.get("general.architecture")
        kind = file.get("general.type", "model")
        if self.architecture == "clip" or kind == "mmproj":
            raise self.error(
                "it is an mmproj, which only encodes images or sound; load the language model's file"
            )
        if kind != "model" or not isinstance(self.architecture, str):
            raise self.error(
                f"it is no model, but of the type {kind!r}" if kind != "model" else "it names no architecture"
            )
        self._asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """A list with a value for each layer counts as one value, if they are all the same.

        In it, the layers that have no such thing have a 0.
        """
        value = self.get_array(key, default)
        return self.common(key, value) if isinstance(value, list) else value

    def get_array(self, key: str, default: Any = None) -> Any:
        """A list as it is, or else the one value."""
        self._asked.add(name := f"{self.architecture}.{key}")
        return self.file.get(name, default)

    def for_each_layer(self, key: str) -> list[Any]:
        values = self.get_array(key)
        if isinstance(values, list) and len(values) < self.layers:
            raise self.error(
                f"expected {self.architecture}.{key} for {self.layers} layers, got {len(values)}"
            )
        return values[: self.layers] if isinstance(values, list) else [self[key]] * self.layers

    def common(self, key: str, values: Iterable[Any]) -> Any:
        """The value that these layers have for a key."""
        if len(distinct := set(values) - {0}) > 1:
            raise self.error(f"expected the same {self.architecture}.{key} for all layers")
        return next(iter(distinct), 0)

    def __getitem__(self, key: str) -> Any:
        """A number that must be there."""
        value = self.get(key)
        if not isinstance(value, int | float) or value < 0 or (value == 0 and key != "expert_shared_count"):
            raise self.error(f"expected a positive number for {self.architecture}.{key}, got {value}")
        return value

    def expect(self, key: str, value: Any) -> None:
        """A setting that is understood only with this value, or if it is absent."""
        if (got := self.get(key, value)) != value:
            raise self.error(f"expected {value} for {self.architecture}.{key}, got {got}")

    @cached_property
    def layers(self) -> int:
        """But for those that only draft further tokens, which transformers leaves out too."""
        present = {match[1] for name in self.file.tensors if (match := re.match(r"blk\.(\d+)\.", name))}
        layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)
        if layers > len(present):
            raise self.error(f"it should have {layers} layers, and has the tensors of {len(present)}")
        return layers

    @property
    def head_size(self) -> int:
        return int(
            self.get("attention.key_length") or self["embedding_length"] // self["attention.head_count"]
        )

    @property
    def original_length(self) -> Any:
        """Of the context, before rope was scaled."""
        return self.get("rope.scaling.original_context_length") or self["context_length"]

    def has_tensor(self, name: str, layer: int | None = None) -> bool:
        """In that layer, or in any."""
        return bool(self.tensors(name)) if layer is None else f"blk.{layer}.{name}" in self.file.tensors

    def tensors(self, name: str) -> list[GgufTensor]:
        """That of each layer which has one."""
        found = (self.file.tensors.get(f"blk.{layer}.{name}") for layer in range(self.layers))
        return [tensor for tensor in found if tensor is not None]

    def refuse_the_rest(self) -> None:
        """Publishers add notes under names of their own, but a setting is no text."""
        for key in _ZERO_IF_DENSE:
            if f"{self.architecture}.{key}" not in self._asked:
                self.expect(key, 0)
        for name in self.file.keys():  # noqa: SIM118
            if name.startswith(_DESCRIPTIVE) or name in self._asked:
                continue
            if name.startswith(f"{self.architecture}.") or not isinstance(self.file.get(name), str):
                raise self.error(f"it has the setting {name}, which opwright does not understand")
