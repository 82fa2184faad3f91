"""The tensors of a trace. They have shapes and strides, and elements that nothing reads.

Each value has a storage of its own, in which its rows lie end to end. So torch's own views work on it, and a
tensor's strides tell which of its axes count the tokens and which elements of a row it has.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ..recognition import Unrecognised
from .graph import Graph, Node, Space, Value, View


class Axes(NamedTuple):
    """Which axes of a tensor count the rows."""

    space: Space
    axes: tuple[int, ...]
    """One for each extent of the space, or the first axis alone for all of them."""
    heads: int = 1
    """How many elements of that one axis each row has, as after ``reshape(-1, head_dim)``."""

    def within_row(self, extents: Sequence[int], first: int) -> tuple[int, ...]:
        """The extents or strides of the other axes. ``first`` is that of the heads."""
        others = tuple(extent for axis, extent in enumerate(extents) if axis not in self.axes)
        return (first, *others) if self.heads > 1 else others


#: Of ``[batch, length, ...]``, and of ``[batch, heads, length, width]``.
BY_TOKEN, BY_HEAD = Axes(Space.TOKENS, (0, 1)), Axes(Space.TOKENS, (0, 2))
CONSTANT = Axes(Space.CONSTANT, ())


class Rows(NamedTuple):
    view: View
    axes: Axes


class Result(NamedTuple):
    """A tensor that a node is to make."""

    axes: Axes
    shape: Sequence[int]
    dtype: torch.dtype


class Step(NamedTuple):
    name: str
    operands: tuple[Any, ...]
    """The others, with None in the place of the one that it was done to."""


class Handle(NamedTuple):
    """What a tensor stands for that has no row for each token, such as all the keys in the cache."""

    kind: str
    detail: Any
    steps: tuple[Step, ...] = ()
    """What has been done to it since. The stub that receives it decides whether that can be recorded."""


class Builder:
    """Gathers the nodes of a graph."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        self._by_storage: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        # By the ``id`` of a tensor, which each keeps taken.
        self._handles: dict[int, tuple[Tensor, Handle]] = {}
        self._outputs: dict[Any, tuple[int, ...]] = {}

    def value_of(self, tensor: Any) -> int | None:
        return self._by_storage.get(tensor.untyped_storage()) if type(tensor) is Tensor else None

    def handle(self, handle: Handle, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device="cpu")
        self._handles[id(tensor)] = tensor, handle
        return tensor

    def handle_of(self, tensor: Any) -> Handle | None:
        return self._handles[id(tensor)][1] if id(tensor) in self._handles else None

    def maker(self, value: int) -> Node:
        maker: Node = next(node for node in reversed(self.nodes) if value in node.outputs)
        return maker

    def overwrite(self, tensor: Tensor, result: Tensor) -> None:
        """From now on the tensor, and every view of it, has the value of ``result``."""
        self._by_storage[tensor.untyped_storage()] = self._by_storage[result.untyped_storage()]

    def token_axes(self, tensor: Tensor) -> list[int]:
        """Those that reach beyond a row. A tensor that is no value has none."""
        if (value := self.value_of(tensor)) is None:
            return []
        spans = ((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return [axis for axis, span in enumerate(spans) if span >= self.values[value].width]

    def rows(self, tensor: Any) -> Rows:
        if (value := self.value_of(tensor)) is None:
            raise Unrecognised("a part is given something that no other part has made")
        space, width, _ = self.values[value]
        shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        outer = self.token_axes(tensor)
        found = [(shape[axis], strides[axis]) for axis in outer]
        if found == [(extent, prod(space.value[at + 1 :]) * width) for at, extent in enumerate(space.value)]:
            axes = Axes(space, tuple(outer))
        elif outer == [0] and shape[0] * strides[0] == prod(space.value) * width and width % strides[0] == 0:
            axes = Axes(space, (0,), width // strides[0])
        else:
            raise Unrecognised("it cuts or regroups its tokens")

        inner = axes.within_row(shape, axes.heads)
        steps = axes.within_row(strides, width // axes.heads)
        steps = tuple(step if extent > 1 else 0 for extent, step in zip(inner, steps, strict=True))
        end = offset + sum((extent - 1) * step for extent, step in zip(inner, steps, strict=True))
        repeats = any(extent != 1 and not step for extent, step in zip(inner, steps, strict=True))
        if end >= width or repeats or 0 in inner:
            raise Unrecognised("it repeats elements, or mixes those of several tokens")
        return Rows(View(value, offset, inner, steps), axes)

    def view(self, tensor: Any, axes: Axes) -> View:
        """Of a tensor that must have its rows along these axes."""
        view, found = self.rows(tensor)
        if found != axes:
            raise Unrecognised("a part is given its tokens along other axes than usual")
        return view

    def add(self, operation: str, detail: Any, inputs: Sequence[View | None], *results: Result) -> Any:
        """Returns the one result, or a tuple. A node that the graph has already is not added again."""
        values = [
            Value(one.axes.space, prod(one.axes.within_row(one.shape, one.axes.heads)), one.dtype)
            for one in results
        ]
        key = operation, detail, tuple(inputs), tuple(values)
        if (outputs := self._outputs.get(key)) is None:
            outputs = self._outputs[key] = tuple(range(len(self.values), len(self.values) + len(values)))
            self.values += values
            self.nodes.append(Node(operation, detail, tuple(inputs), outputs))
        tensors = tuple(map(self._tensor, outputs, results))
        return tensors[0] if len(tensors) == 1 else tensors

    def _tensor(self, value: int, result: Result) -> Tensor:
        (_, axes, _), shape, dtype = result
        strides, step = [0] * len(shape), 1
        for axis in (*(axis for axis in reversed(range(len(shape))) if axis not in axes), *reversed(axes)):
            strides[axis], step = step, step * shape[axis]
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        self._by_storage[tensor.untyped_storage()] = value
        return tensor

    def argument(self, key: Any, space: Space, row: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An input that each run is given by this key."""
        axes = Axes(space, tuple(range(len(space.value))))
        tensor: Tensor = self.add("argument", key, [], Result(axes, (*space.value, *row), dtype))
        return tensor

    def graph(self, results: dict[str, Any]) -> Graph:
        graph = Graph(self.nodes, self.values, {})
        for field, tensor in results.items():
            view, axes = self.rows(tensor)
            is_plain = axes.axes == tuple(range(len(axes.space.value))) and len(view.shape) == 1
            is_new = view.value not in graph.results.values()
            if not (
                is_plain and is_new and graph.is_whole(view) and axes.space in (Space.TOKENS, Space.FIRST)
            ):
                raise Unrecognised(f"its {field} is not a row for each token or sequence")
            graph.results[field] = view.value
        return graph.pruned(results, lambda _: True)
