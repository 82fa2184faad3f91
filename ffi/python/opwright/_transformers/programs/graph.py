"""What a module computes, as steps on rows. Nothing in a graph depends on the number of tokens."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from math import prod
from typing import Any, NamedTuple

import torch


class Space(Enum):
    """What a value has a row for, with the extents that this has in a trace."""

    TOKENS = (2, 3)
    #: The tokens of an encoder, which cross-attention reads.
    SOURCE = (2, 5)
    #: The first token of each sequence.
    FIRST = (2,)
    #: A parameter, or what is computed from parameters alone. It has one row.
    CONSTANT = ()


class Value(NamedTuple):
    space: Space
    width: int
    dtype: torch.dtype


class View(NamedTuple):
    """The same elements of each row of a value. An axis of one element has the stride 0."""

    value: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, value: int, shape: tuple[int, ...]) -> "View":
        strides = tuple(prod(shape[axis + 1 :]) if extent > 1 else 0 for axis, extent in enumerate(shape))
        return cls(value, 0, shape, strides)


class Place:
    """Where a parameter or a buffer is found on each run. A graph holds no weight."""

    def __init__(self, table: Any, name: str) -> None:
        self.table, self.name = table, name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.table is other.table and self.name == other.name

    def __hash__(self) -> int:
        return hash((id(self.table), self.name))


class Node(NamedTuple):
    operation: str
    """The method of `Lowering` that records it."""
    detail: Any
    """A part's replacement, a factor or the like."""
    inputs: tuple[View | None, ...]
    outputs: tuple[int, ...]

    def reads(self) -> list[int]:
        return [view.value for view in self.inputs if view is not None]


#: The operations that write to the cache. They need every token, whichever results are wanted.
WRITERS = frozenset({"convolve", "delta_rule", "scan", "store", "store_index_keys"})


class Graph(NamedTuple):
    nodes: list[Node]
    values: list[Value]
    results: dict[str, int]
    """By the fields of the module's output."""

    def having(self, *operations: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.operation in operations)

    def arguments(self) -> list[Any]:
        """The keys of the inputs that have a row for each token."""
        return [node.detail for node in self.having("argument")]

    def counts_distances(self) -> bool:
        """Whether an attention has a window or a relative bias, for which padding between tokens counts."""
        return any(node.detail.band.window() or node.detail.has_bias for node in self.having("attend"))

    def is_whole(self, view: View) -> bool:
        return prod(view.shape) == self.values[view.value].width and view == View.dense(
            view.value, view.shape
        )

    def pruned(self, fields: Iterable[str], is_wanted: Callable[[Node], bool]) -> "Graph":
        """With only the nodes that these results and the wanted writers need."""
        results = {field: self.results[field] for field in fields}
        needed, nodes = set(results.values()), []
        for node in reversed(self.nodes):
            if is_wanted(node) if node.operation in WRITERS else not needed.isdisjoint(node.outputs):
                needed.update(node.reads())
                nodes.append(node)
        return Graph(nodes[::-1], self.values, results)
