"""One comparison, and how it is timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Call = Callable[[], object]


@dataclass
class Case:
    """An entry point and the native calls that do its work. Both write outputs that exist already."""

    entry_point: str
    sizes: str
    cann: Call
    native: Call
    # What each side writes, in pairs that must agree.
    results: Sequence[tuple[Tensor, Tensor]]

    def check(self) -> None:
        self.cann()
        self.native()
        for ours, native in self.results:
            scale = float(native.float().abs().max())
            torch.testing.assert_close(ours.float(), native.float(), rtol=0.02, atol=0.01 * scale)

    def time(self, rounds: int) -> tuple[float, float]:
        """The median seconds of each side. They alternate, and take turns at going first."""
        times: tuple[list[float], list[float]] = [], []
        for turn in range(rounds):
            for side in (0, 1) if turn % 2 else (1, 0):
                start = time.perf_counter()
                (self.cann, self.native)[side]()
                times[side].append(time.perf_counter() - start)
        return statistics.median(times[0]), statistics.median(times[1])

    def row(self, cann: float, native: float) -> str:
        times = f"{cann * 1e3:.3f} ms | {native * 1e3:.3f} ms | {cann / native:.2f}"
        return f"| `{self.entry_point}` | {self.sizes} | {times} |"


def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """An output whose pages are mapped already."""
    return torch.zeros(shape, dtype=dtype)
