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


@dataclass(frozen=True)
class Report:
    """The result of `report`. Printing it groups the modules that were treated alike."""

    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __str__(self) -> str:
        lines = []
        for title, entries in (("On opwright:", self.replaced), ("On torch:", self.left)):
            counts = Counter((entry.kind, entry.detail) for entry in entries)
            lines += [title, *(f"{count:5} x {kind}: {detail}" for (kind, detail), count in counts.items())]
        return "\n".join(lines)
