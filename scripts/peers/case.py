"""What a workload turns into, and the tensors that it is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Call = Callable[[], torch.Tensor]

OURS = "opwright"
OURS_PLAIN = "opwright, plain weights"
#: What a serving workload is a variant of: unquantised weights, or a contiguous cache.
OURS_BASE = "opwright, base"
EAGER = "torch"
COMPILED = "torch.compile"
ONEDNN = "oneDNN"
ONEDNN_PLAIN = "oneDNN, plain weights"
GGML = "ggml"

#: Weights and caches take turns until they add up to this, so that decoding reads memory.
COLD_BYTES = 256 << 20


@dataclass
class Case:
    """The contenders for one workload. Each has a call for every copy of the data."""

    flops: float
    bytes: float
    #: The result for the first copy, computed by torch in f32.
    expected: torch.Tensor | None = None
    contenders: dict[str, list[Call]] = field(default_factory=dict)
    #: The most relative error of a contender, if not that of rounding to the dtype.
    tolerance: float | None = None
    #: What a contender's result is multiplied by, untimed, before it is checked.
    factors: dict[str, torch.Tensor] = field(default_factory=dict)
    #: Whether some contenders read the same copies.
    shares_copies: bool = True
    #: The calls in each turn. In a model they follow each other, with cold weights but warm code.
    run: int = 1

    def add(self, name: str, call: Call) -> None:
        self.contenders.setdefault(name, []).append(call)

    def copies(self) -> range:
        return range(min(math.ceil(COLD_BYTES / self.bytes), 256))

    def expect(self, reference: Call) -> None:
        if self.expected is None:
            self.expected = reference()


def random(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> torch.Tensor:
    """Normal numbers. They repeat with a prime period, since drawing a gigabyte takes minutes."""
    count = math.prod(shape)
    block = (torch.randn(min(count, 1_000_003)) * scale).to(dtype)
    return block.repeat(math.ceil(count / len(block)))[:count].view(shape)


def weight(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return random(dtype, *shape, scale=shape[-1] ** -0.5)
