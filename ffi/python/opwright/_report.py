"""What ``accelerate`` did to a model."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    """One module."""

    name: str
    """Its path in the model."""
    kind: str
    """The name of its class."""
    detail: str
    """The operators that run in its place, or why none does."""


class Weight(NamedTuple):
    """One parameter that products read."""

    name: str
    """Its path in the model."""
    format: str
    """How it is held, such as "packed bf16", "int4 in groups of 32" or "plain f32"."""
    nbytes: int
    reason: str | None
    """Why it is not packed, or not quantised."""

    def describe(self) -> str:
        return f"{self.format} ({self.reason})" if self.reason else self.format


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} bytes"


@dataclass(frozen=True)
class Report:
    """The result of `report`. Printing it groups the modules that were treated alike."""

    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]
    weights: tuple[Weight, ...]

    def __str__(self) -> str:
        lines = []
        for title, entries in (("On opwright:", self.replaced), ("On torch:", self.left)):
            counts = Counter((entry.kind, entry.detail) for entry in entries)
            if counts:
                lines.append(title)
            lines += [f"{count:5} x {kind}: {detail}" for (kind, detail), count in counts.items()]
        lines.append("Weights:")
        for form, count in Counter(weight.describe() for weight in self.weights).items():
            size = sum(weight.nbytes for weight in self.weights if weight.describe() == form)
            lines.append(f"{count:5} x {form}: {size_text(size)}")
        return "\n".join(lines)
