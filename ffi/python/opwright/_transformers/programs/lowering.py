"""Records a graph as a `Program`, for one size of call. Each kind of node says here which calls it is."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _operators as ops
from ..._native import Slot
from ..._program import Program
from ..weights import operand_of
from .attending import Attending, Cached, Selecting
from .fusion import Product
from .graph import WRITERS, Graph, Place, Space, View
from .recurrent import Recurrence
from .stubs import Frequencies


class Arguments(NamedTuple):
    """What a run is given, by keys. A program is recorded for their shapes, and for the notes."""

    read: dict[Any, Any]
    updated: dict[Any, Any]
    notes: dict[Any, Any]


class Recording(NamedTuple):
    program: Program
    tables: list[Any]
    names: list[str]
    """Each weight is looked up in its module for every run, so a program keeps none alive."""
    signature: list[Any]

    def weights(self) -> list[Tensor]:
        return list(map(operand_of, map(getitem, self.tables, self.names)))

    def run(self, arguments: Arguments, out: Sequence[Tensor], again: Any = None) -> None:
        tensors = (*arguments.read.values(), *arguments.updated.values(), *self.weights())
        self.program._run(tensors, tuple(out) or None, None, again)

    def is_stale(self) -> bool:
        """Whether a weight has another form now, as after a write to a packed one."""
        return self.signature != _signature(self.weights())


def _signature(weights: list[Any]) -> list[Any]:
    return [one if one is None else (one.shape, one.stride(), one.dtype, one.device) for one in weights]


@lru_cache(256)
def _constant(value: Any, dtype: Any) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")


def record(graph: Graph, arguments: Arguments, invariant: bool) -> Recording:
    return Lowering(graph, arguments, invariant).finish()


def _cut(graph: Graph) -> int:
    """How many nodes need every token. After the last that writes to the cache, tokens only read it."""
    cut = 0
    born: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        # Rows of integers cannot be gathered.
        needs_all = any(
            born[value] < cut for value in node.reads() if not graph.values[value].dtype.is_floating_point
        )
        if needs_all or node.operation in WRITERS or node.operation == "argument":
            cut = index + 1
        born.update(dict.fromkeys(node.outputs, index))
    return cut


def _viewed(rows: Slot, view: View) -> Slot:
    """``[rows, *view.shape]`` of ``[rows, width]``. It takes the axes apart from the outermost in."""
    _, offset, shape, strides = view
    order = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -strides[axis])
    for axis in order:
        span = shape[axis] * strides[axis]
        start = min(offset, rows.shape[-1] - span)
        rows = rows.narrow(-1, start, span).reshape(*rows.shape[:-1], shape[axis], strides[axis])
        offset -= start
    rows = rows.narrow(-1, offset, 1)
    for place, axis in enumerate(sorted(order)):
        if (found := order.index(axis)) != place:
            rows = rows.transpose(1 + place, 1 + found)
            order[place], order[found] = axis, order[place]
    return rows.reshape(rows.shape[0], *shape)


class Lowering:
    """Its public methods are the nodes' operations. Each takes a detail, and inputs ``[rows, ...]``."""

    def __init__(self, graph: Graph, arguments: Arguments, invariant: bool) -> None:
        self._graph, self._notes = graph, arguments.notes
        self._program = program = Program(invariant=invariant)
        self._given = {key: program.input(one.shape, one.dtype) for key, one in arguments.read.items()}
        self._given |= {key: program.updated(one.shape, one.dtype) for key, one in arguments.updated.items()}
        self._weights: dict[Place, Slot] = {}
        self._values: dict[int, Slot] = {}
        self._ends = "q_ends"
        """The key of the sequences' ends, among the tokens that are still computed."""

    def finish(self) -> Recording:
        graph, kept = self._graph, self._given.get("kept")
        cut = len(graph.nodes) if kept is None else _cut(graph)
        self._lower(graph.nodes[:cut])
        has_results = kept is None or kept.shape[0] > 0
        if kept is not None and has_results:
            self._keep(kept, {value for node in graph.nodes[cut:] for value in node.reads()})
            self._lower(graph.nodes[cut:])
        self._program.finish(
            *[self._values[value] for value in graph.results.values()] if has_results else []
        )
        places = list(self._weights)
        recorded = Recording(self._program, [one.table for one in places], [one.name for one in places], [])
        recorded.signature.extend(_signature(recorded.weights()))
        return recorded

    def _lower(self, nodes: list[Any]) -> None:
        for operation, detail, inputs, outputs in nodes:
            operands = [None if view is None else _viewed(self._values[view.value], view) for view in inputs]
            results = getattr(self, operation)(detail, *operands)
            results = results if type(results) is tuple else (results,) * len(outputs)
            for value, rows in zip(outputs, results, strict=True):
                self._values[value] = rows.reshape(-1, self._graph.values[value].width)

    def _keep(self, kept: Slot, later: set[int]) -> None:
        """Only the tokens whose results are wanted go on."""
        self._ends = "kept_ends"
        for value in sorted(later.union(self._graph.results.values()) & self._values.keys()):
            rows = self._values[value]
            if self._graph.values[value].space is Space.TOKENS and rows.shape[0] != kept.shape[0]:
                self._values[value] = ops.embedding(kept, rows)

    def _fetch(self, table: Any, name: str) -> Any:
        """A slot for a parameter or a buffer, or None if that is."""
        if (place := Place(table, name)) not in self._weights:
            if (weight := operand_of(table[name])) is None:
                return None
            self._weights[place] = self._program.input(weight.shape, weight.dtype)
        return self._weights[place]

    def _copy(self, x: Any, out: Slot) -> None:
        ops.cast(x, out.dtype, out=out)

    def argument(self, key: Any) -> Slot:
        return self._given[key]

    def parameter(self, place: Place) -> Any:
        return self._fetch(place.table, place.name)

    def look_up(self, detail: tuple[Place, torch.dtype], ids: Slot) -> Any:
        table = self.parameter(detail[0])
        is_vector = len(table.shape) == 1 and table.dtype != "uint8"
        return ops.embedding(ids, table.reshape(-1, 1) if is_vector else table, detail[1])

    def first(self, _: None, x: Slot) -> Any:
        return ops.embedding(self._given["starts"], x.reshape(x.shape[0], -1))

    def cast(self, dtype: torch.dtype, x: Slot) -> Any:
        return ops.cast(x, dtype)

    def concatenate(self, axis: int, *parts: Slot) -> Slot:
        shape, start = list(parts[0].shape), 0
        shape[1 + axis] = sum(part.shape[1 + axis] for part in parts)
        joined = self._program.buffer(shape, parts[0].dtype)
        for part in parts:
            self._copy(part, joined.narrow(1 + axis, start, part.shape[1 + axis]))
            start += part.shape[1 + axis]
        return joined

    def add(self, factor: float, x: Slot, y: Slot) -> Any:
        return ops.add(x, y, factor)

    def shift(self, number: float, x: Slot) -> Any:
        return ops.add(x, _constant(1, x.dtype), number)

    def scale(self, factor: float, x: Slot) -> Any:
        """Adding to minus zero keeps every bit."""
        return ops.add(_constant(-0.0, x.dtype), x, factor)

    def multiply(self, _: float, x: Slot, y: Slot) -> Any:
        return ops.multiply(x, y)

    def activate(self, function: str, x: Slot) -> Any:
        return ops.activate(x, function)

    def gate(self, function: str, gate: Slot, up: Slot) -> Any:
        return ops.gate(gate, up, function)

    def zero_padding(self, _: None, x: Slot) -> Slot:
        """A program has none."""
        return x

    def part(self, part: Any, *rows: Slot) -> Any:
        return part.compute(self._fetch, *rows)

    def joined(self, part: Any, *rows: Slot) -> Any:
        """Over the ranks."""
        return part.total(self._fetch, *rows)

    def add_and_norm(self, norm: Any, x: Slot, residual: Slot) -> Any:
        return norm.compute(self._fetch, x, residual)

    def norm_of_sum(self, norm: Any, x: Slot, residual: Slot) -> Any:
        return norm.compute(self._fetch, x, residual, return_sum=False)

    def with_shared_expert(
        self, parts: tuple[Any, Any], x: Slot, ids: Slot, weights: Slot, share: Any
    ) -> Any:
        return parts[0].compute(self._fetch, x, ids, weights, parts[1], share)

    def router(self, router: Any, x: Slot, bias: Slot | None) -> Any:
        return router.compute(self._fetch, x, _row(bias))

    def route(self, detail: tuple[int, bool], logits: Slot) -> Any:
        return ops.route(logits, detail[0], renormalize=detail[1])

    def linear(self, product: Product, x: Slot) -> Any:
        first, *_ = layers = product.layers
        weight = self._fetch(first.module._parameters, "weight")
        biases = [self._fetch(layer.module._parameters, "bias") for layer in layers]
        if first.columns is None:
            return ops.linear(x, weight, biases[0], product.activation)

        shares = [(one.columns.start, one.columns.stop - one.columns.start) for one in layers]  # type: ignore[union-attr]
        joined = None
        if any(bias is not None for bias in biases):
            width = weight.shape[0]
            joined = self._program.buffer([width], x.dtype)
            if sum(bias.shape[0] for bias in biases if bias is not None) < width:
                self._copy(_constant((0.0,) * width, x.dtype), joined)
            for bias, share in zip(biases, shares, strict=True):
                if bias is not None:
                    self._copy(bias, joined.narrow(0, *share))
        whole = ops.linear(x, weight, joined)
        return tuple(
            whole.narrow(-1, *share) if len(x.shape) == 2 else ops.cast(whole.narrow(-1, *share), x.dtype)
            for share in shares
        )

    def rotary_tables(self, detail: Frequencies, positions: Slot) -> Any:
        frequencies = self.parameter(detail.place)
        if frequencies.dtype != "float32":
            frequencies = ops.cast(frequencies, "f32")
        return tuple(detail.form.make(positions, frequencies, detail.scale))

    def rope(self, interleaved: bool, x: Slot, cos: Slot, sin: Slot) -> Any:
        shape = x.shape[0], *[1] * (len(x.shape) - 2), -1
        return ops.rope(x, cos.reshape(shape), sin.reshape(shape), interleaved)

    def relative_bias(self, detail: tuple[Place, tuple[int, ...]]) -> Any:
        table = ops.embedding(_constant(detail[1], "int64"), self.parameter(detail[0]))
        return ops.cast(table.transpose(0, 1), table.dtype)

    def _pages(self, cached: Cached) -> tuple[Slot, Slot, Slot, Any]:
        """The whole rows, the keys and the values, and the key of this layer's slots and table."""
        memory, (paging, page_size, form) = self._given[cached], self._notes[cached]
        heads, _, width = memory.shape
        pages = memory.transpose(0, 1).reshape(-1, page_size, heads, width)
        if form.joint_width:
            return (
                pages,
                pages.narrow(3, 0, form.width),
                pages.narrow(3, form.width, form.joint_width),
                paging,
            )
        return pages, pages.narrow(2, 0, form.heads), pages.narrow(2, form.heads, form.heads), paging

    def store(self, cached: Cached, k: Slot, v: Slot) -> None:
        pages, k_cache, v_cache, paging = self._pages(cached)
        if pages.shape[3] == k.shape[2]:
            ops.write_cache(k, v, k_cache, v_cache, self._given["slots", paging])
        else:
            self._store_rows(self.concatenate(1, k, v), pages, self._given["slots", paging])

    def _store_rows(self, rows: Slot, pages: Slot, slots: Slot) -> None:
        ops.write_cache(rows, rows.narrow(2, 0, 0), pages, pages.narrow(3, 0, 0), slots)

    def attend(self, detail: Attending, q: Slot, k: Any, v: Any, sinks: Any, bias: Any, indices: Any) -> Any:
        cached, band, given = detail.keys, detail.band, self._given
        options: dict[str, Any] = {"causal": band.ahead is not None, "scale": detail.scale}
        if detail.expansion is None:
            options |= {
                "causal_offset": band.ahead or None,
                "window": band.window(),
                "softcap": detail.softcap,
            }
            options |= {"sinks": _row(sinks), "relative_bias": _row(bias)}
        if cached is None:
            return self._attend_within(q, k, v, options)

        pages, k_cache, v_cache, paging = self._pages(cached)
        own = ("source",) if cached.is_source else ()
        lengths, ends = (given[(*own, key) if own else key] for key in ("lengths", self._ends))
        where = given["table", paging], lengths, ends
        if detail.expansion is None:
            return ops.paged_attention(q, k_cache, v_cache, *where, indices=indices, **options)
        weight = self.parameter(detail.expansion).reshape(q.shape[1], -1, k_cache.shape[3])
        own_width = q.shape[2] - v_cache.shape[3]
        for_keys = weight.narrow(1, 0, own_width).transpose(1, 2)
        for_values = weight.narrow(1, own_width, weight.shape[1] - own_width)
        latents = pages.reshape(*pages.shape[:2], -1)
        return ops.latent_attention(q, latents, for_keys, for_values, *where, indices=indices, **options)

    def _attend_within(self, q: Slot, k: Slot, v: Slot, options: dict[str, Any]) -> Any:
        """With no cache: over sequences that lie end to end, or over equal ones that may have padding."""
        if (ends := self._given.get("q_ends")) is not None:
            return ops.varlen_attention(q, k, v, ends, ends, **options)
        out = self._program.buffer([*q.shape[:2], v.shape[2]], q.dtype)
        q, k, v, by_head = (
            one.reshape(self._notes["sequences"], -1, *one.shape[1:]).transpose(1, 2)
            for one in (q, k, v, out)
        )
        ops.attention(q, k, v, self._given.get("visible"), out=by_head, **options)
        return out

    def store_index_keys(self, layer: int, keys: Slot) -> None:
        pages = self._given["index keys", layer]
        rows = keys.reshape(keys.shape[0], 1, -1)
        self._store_rows(rows, pages.reshape(*pages.shape[:2], 1, -1), self._given["slots", "index"])

    def top_keys(self, detail: Selecting, q: Slot, weights: Slot) -> Any:
        given = self._given
        keys = given["index keys", detail.layer], given["table", "index"], given["lengths"]
        return ops.top_keys(q, weights, *keys, detail.k, given[self._ends], causal=True, scale=detail.scale)

    def _states(self, kind: str, detail: Recurrence, x: Slot) -> tuple[Slot, dict[str, Any]]:
        """The states, and where each sequence has its own. Without a cache they start as zeros."""
        if detail.layer is not None:
            where: dict[str, Any] = {"slots": self._given["state slots"], "ends": self._given["q_ends"]}
            where["initial_slots"] = self._given.get("initial slots")
            history = self._given.get("history slots") if kind == "state" else None
            return self._given[kind, detail.layer], where | {"token_slots": history}
        sequences, dtype = self._notes["sequences"], x.dtype if kind == "conv" else "float32"
        column = self._program.constant(_constant(((0,),) * (sequences * prod(detail.state[:-1])), dtype))
        zeros: Any = ops.add(column, _constant((0,) * detail.state[-1], dtype))
        length = x.shape[0] // sequences
        ranges = {"slots": range(sequences), "ends": range(length, x.shape[0] + 1, length)}
        return zeros.reshape(sequences, *detail.state), {
            key: _constant(one, "int64") for key, one in ranges.items()
        }

    def convolve(self, detail: Recurrence, x: Slot, weight: Slot, bias: Slot | None) -> Any:
        states, where = self._states("conv", detail, x)
        return ops.causal_conv(
            x, _row(weight), states.transpose(1, 2), bias=_row(bias), activation=detail.option, **where
        )

    def delta_rule(self, detail: Recurrence, *rows: Any) -> Any:
        states, where = self._states("state", detail, rows[0])
        return ops.gated_delta_rule(*rows, states=states, normalize=detail.option, **where)  # type: ignore[misc]

    def scan(self, detail: Recurrence, x: Slot, dt: Slot, b: Slot, c: Slot, *parameters: Slot) -> Any:
        states, where = self._states("state", detail, x)
        a_log, d, dt_bias = map(_row, parameters)
        least, most = detail.option
        # transformers limits the step in a prompt alone.
        if not self._notes.get("is decoding"):
            where |= {"dt_min": least, "dt_max": most if most < inf else None}
        return ops.mamba2_scan(x, dt, a_log, b, c, states, d=d, dt_bias=dt_bias, **where)


def _row(constant: Slot | None) -> Any:
    """Its one row."""
    return None if constant is None else constant.reshape(constant.shape[1:])
