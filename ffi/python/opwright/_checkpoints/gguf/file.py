"""The GGUF container: a header of keys and of tensors' descriptions, and then the tensors' bytes."""

import math
import mmap
import struct
import warnings
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..source import SPLIT, Source, part_name, refuse_pointer

#: By its number: each type's name, and the values and the bytes in one of its blocks.
TYPES = {
    0: ("f32", 1, 4),
    1: ("f16", 1, 2),
    2: ("q4_0", 32, 18),
    3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22),
    7: ("q5_1", 32, 24),
    8: ("q8_0", 32, 34),
    10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110),
    12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210),
    16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98),
    19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110),
    22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136),
    29: ("iq1_m", 256, 56),
    30: ("bf16", 1, 2),
    39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36),
    43: ("f8_e4m3", 1, 1),
}
BLOCK_VALUES = {name: values for name, values, _ in TYPES.values()}
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_WITHOUT_KERNELS = {34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0", 42: "Q2_0"}

# The types of keys' values, as `struct` names the numbers among them.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    type: str
    data: Tensor
    """The file's own memory: floats, or the bytes of each row."""


class GgufFile:
    """A model's file, or all the parts of one that is split."""

    def __init__(self, source: Source, name: str, with_tensors: bool = True) -> None:
        """Without tensors, only the first part is needed."""
        self.path = source.require(name, "which was to be loaded")
        self._keys, self.tensors = _read(self.path, with_tensors)
        count, number = self._keys.get("split.count", 0), self._keys.get("split.no", 0)
        if number:
            first = f", {Path(part_name(name, 1)).name}" if SPLIT.search(name) else ""
            raise self.error(f"it is part {number + 1} of a file in {count} parts; load the first{first}")
        if count > 1 and with_tensors:
            self._add_parts(source, name, count)

    def _add_parts(self, source: Source, name: str, count: int) -> None:
        if not SPLIT.search(name):
            raise self.error(f"it is part 1 of {count}, so its name must end in -00001-of-{count:05}.gguf")
        for number in range(2, count + 1):
            path = source.require(part_name(name, number), f"which is part {number} of {name}")
            keys, tensors = _read(path, with_tensors=True)
            if (keys.get("split.no"), keys.get("split.count")) != (
                number - 1,
                count,
            ) or tensors.keys() & self.tensors:
                raise ValueError(f"{path}: it is not part {number} of the same model as {self.path.name}")
            self.tensors |= tensors
        if (expected := self._keys.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise self.error(f"its parts have {len(self.tensors)} tensors, and should have {expected}")

    def keys(self) -> list[str]:
        return list(self._keys)

    def get(self, key: str, default: Any = None) -> Any:
        """A number, a string, or a list of either."""
        value = self._keys.get(key, default)
        return value() if callable(value) else value

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.path}: {cause}")


class _Header:
    """Reads a file from its start."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory, self.position = memory, 0

    def skip(self, size: int) -> int:
        """Returns where those bytes start."""
        start, self.position = self.position, self.position + size
        if self.position > len(self.memory):
            raise ValueError("it is cut short, within its header")
        return start

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self.memory, start)

    def string(self) -> str:
        start = self.skip(*self.numbers("Q"))
        return self.memory[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        """An array comes as a function that reads it, since a model needs little of a large vocabulary."""
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        element = self.numbers("I")[0] if kind == _ARRAY else None
        if element != _STRING and element not in _NUMBERS:
            raise ValueError("its header has a value of an unknown type")
        (count,) = self.numbers("Q")
        if element in _NUMBERS:
            code = f"<{count}{_NUMBERS[element]}"
            start = self.skip(count * struct.calcsize(f"<{_NUMBERS[element]}"))
            return lambda: list(struct.unpack_from(code, self.memory, start))
        ends = self._ends_of_strings(count)
        return lambda: [
            self.memory[start + _LENGTH.size : end].decode(errors="replace") for start, end in pairwise(ends)
        ]

    def _ends_of_strings(self, count: int) -> Sequence[int]:
        """They follow where the first one starts."""
        memory, position, last = self.memory, self.position, len(self.memory) - _LENGTH.size
        ends = array("Q", [position])
        for _ in range(count):
            if position > last or (
                position := position + _LENGTH.size + _LENGTH.unpack_from(memory, position)[0]
            ) > len(memory):
                raise ValueError("it is cut short, within its header")
            ends.append(position)
        self.position = position
        return ends


def _read(path: Path, with_tensors: bool) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    refuse_pointer(path)
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise ValueError(
                    "it is empty" if not magic else "it is no GGUF file; for safetensors, give their folder"
                )
            header = _Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        _, version = header.numbers("I", 2)
        if version in (2 << 24, 3 << 24):
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise ValueError(f"expected version 2 or 3 of GGUF, got {version}")
        tensor_count, key_count = header.numbers("Q", 2)
        keys: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := header.string()) in keys:
                raise ValueError(f"its header has the key {key!r} twice")
            keys[key] = header.value(*header.numbers("I"))
        for key in ("general.alignment", "split.no", "split.count"):
            if not isinstance(keys.get(key, 0), int):
                raise ValueError(f"expected a whole number for {key}")
        return keys, _tensors(header, tensor_count, keys.get("general.alignment", 32)) if with_tensors else {}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _tensors(header: _Header, count: int, alignment: int) -> dict[str, GgufTensor]:
    described: dict[str, Any] = {}
    for _ in range(count):
        if (name := header.string()) in described:
            raise ValueError(f"its header has the tensor {name!r} twice")
        described[name] = (
            header.numbers("Q", *header.numbers("I"))[::-1],
            *header.numbers("I"),
            *header.numbers("Q"),
        )
    if alignment < 4 or alignment.bit_count() != 1:
        raise ValueError(f"expected a power of two for general.alignment, got {alignment}")
    base = -(-header.position // alignment) * alignment
    # torch warns that it cannot keep anyone from writing to the memory.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        memory = torch.frombuffer(header.memory, dtype=torch.uint8)

    tensors = {}
    for name, (shape, number, offset) in described.items():
        if number not in TYPES:
            known = (
                f"the type {_WITHOUT_KERNELS[number]}"
                if number in _WITHOUT_KERNELS
                else f"the unknown type {number}"
            )
            raise ValueError(f"its tensor {name} has {known}, which opwright has no kernels for")
        kind, values, size = TYPES[number]
        if not 1 <= len(shape) <= 4 or 0 in shape or shape[-1] % values or offset % alignment:
            raise ValueError(
                f"its tensor {name} cannot be {kind.upper()}{list(shape)} at the offset {offset}"
            )
        start, end = base + offset, base + offset + math.prod(shape) // values * size
        if end > len(memory):
            raise ValueError(
                f"it is cut short: it has {len(memory):,} bytes, and {name} alone ends at {end:,}"
            )
        data = memory[start:end].view(FLOATS.get(kind, torch.uint8))
        tensors[name] = GgufTensor(shape, kind, data.view(*shape[:-1], -1))
    return tensors
