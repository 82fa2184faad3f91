"""Records a graph as a `Program`, for one size of call. Each kind of part says here which calls it is."""

from collections import Counter
from functools import cache
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _operators as ops
from ..._native import Program, Slot
from ..attention import Attention
from ..linear import Linear, Mlp, Stack
from ..moe import Experts, Router
from ..norm import Norm
from ..weights import operand_of
from .graph import Graph


class Attending(NamedTuple):
    part: Attention
    norms: tuple[Norm, ...]
    """Of the queries and the keys, or none."""
    layer: int
    """Its index in the cache."""
    window: int | None


class Lookup(NamedTuple):
    parameters: dict[str, Any]
    buffers: dict[str, Any] | None
    """With the ``embed_scale``, if the rows are scaled."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lookup) and self.parameters is other.parameters

    def scale(self, dtype: torch.dtype) -> float:
        return 1.0 if self.buffers is None else self.buffers["embed_scale"].to(dtype).item()


class Tables(NamedTuple):
    buffers: dict[str, Any]
    name: str
    """Of the frequencies."""
    scale: float
    dtype: torch.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tables) and self.buffers is other.buffers and self[1:] == other[1:]


class Paging(NamedTuple):
    """The size of some layers' caches, and of the table by which a sequence's keys are found in them."""

    capacity: int
    page_size: int
    table_width: int


class Sizes(NamedTuple):
    """All that a program is recorded for, besides its graph. Its arguments are described here in order."""

    rows: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    """The inputs with a row for each token: a model's ids and positions, or a layer's rows and tables."""
    sequences: int
    """Their ``lengths`` and ``q_ends`` follow."""
    kept: int
    """How many tokens' results are wanted. Their indices follow."""
    pagings: tuple[Paging, ...]
    """Each has its slots and its table."""
    layers: tuple[int, ...]
    """For each attention, the index of its paging. Each has its cache, and then come the weights."""
    windows: tuple[int | None, ...]
    embedding_scale: float
    threads: int


class Recorded(NamedTuple):
    program: Program
    tables: list[Any]
    names: list[str]
    """Each weight is looked up in its module for every run, so a program keeps none alive."""
    signature: list[Any]

    def weights(self) -> list[Tensor]:
        return list(map(operand_of, map(getitem, self.tables, self.names)))

    def is_stale(self) -> bool:
        """Whether a weight has another form now, as after a write to a packed one."""
        return self.signature != _signature(self.weights())


def _signature(weights: list[Any]) -> list[Any]:
    return [one if one is None else (one.shape, one.stride(), one.dtype, one.device) for one in weights]


@cache
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


class _Scaled(NamedTuple):
    """Rows times a factor, which the addition that reads them applies."""

    rows: Slot
    factor: float


def record(graph: Graph, sizes: Sizes, invariant: bool) -> Recorded:
    return Lowering(graph, sizes, invariant).finish()


class Lowering:
    """Its public methods are the nodes' operations."""

    def __init__(self, graph: Graph, sizes: Sizes, invariant: bool) -> None:
        self._graph, self._sizes = graph, sizes
        self._program = program = Program(invariant=invariant)
        self._tables: list[Any] = []
        self._names: list[str] = []
        self._tokens = sizes.rows[0][0][0]

        self._values: dict[int, Any] = dict(enumerate(program.input(*row) for row in sizes.rows))
        self._lengths, self._q_ends = (program.input([sizes.sequences], "i64") for _ in range(2))
        self._kept = program.input([sizes.kept], "i64")
        pagings = [
            (program.input([self._tokens], "i64"), program.input([sizes.sequences, one.table_width], "i64"))
            for one in sizes.pagings
        ]
        attentions = [node.detail.part for node in graph.nodes if node.operation == "attend"]
        self._caches = []
        for part, index, window in zip(attentions, sizes.layers, sizes.windows, strict=True):
            capacity, page_size, _ = sizes.pagings[index]
            heads, width = 2 * part.kv_heads, part.module.head_dim
            memory = program.updated([heads, sizes.sequences * capacity, width], part.dtype)
            pages = memory.transpose(0, 1).reshape(-1, page_size, heads, width)
            self._caches.append((pages, *pagings[index], window))

    def finish(self) -> Recorded:
        values, nodes = self._values, self._graph.nodes
        readers = Counter(value for node in nodes for value in node.inputs)
        addends = {node.inputs[1] for node in nodes if node.operation == "add"}
        # From the last attention on, tokens no longer meet, so only those that are kept go on.
        last = max(index for index, node in enumerate(nodes) if node.operation == "attend")
        for index, (operation, detail, inputs, outputs) in enumerate(nodes):
            operands = [values[value] for value in inputs]
            if operation == "scale" and outputs[0] in addends and readers[outputs[0]] == 1 and index > 0:
                results = _Scaled(operands[0], detail)
            elif operation == "attend":
                results = self.attend(detail, index == last, *operands)
            else:
                results = getattr(self, operation)(detail, *operands)
            if index == last:
                if not self._sizes.kept:
                    break
                later = {value for node in nodes[index + 1 :] for value in node.inputs}
                values.update({value: self._kept_rows(values[value]) for value in later & values.keys()})
            values.update(zip(outputs, results if type(results) is tuple else [results], strict=True))
        self._program.finish(*[values[self._graph.result]] if self._sizes.kept else [])
        recorded = Recorded(self._program, self._tables, self._names, [])
        recorded.signature.extend(_signature(recorded.weights()))
        return recorded

    def _kept_rows(self, rows: Any) -> Any:
        if type(rows) is _Scaled:
            return _Scaled(self._kept_rows(rows.rows), rows.factor)
        return rows if self._sizes.kept == self._tokens else ops.embedding(self._kept, rows)

    def _weight(self, table: Any, name: str) -> Any:
        """A slot for a parameter or a buffer, or None if that is."""
        if (weight := operand_of(table[name])) is None:
            return None
        self._tables.append(table)
        self._names.append(name)
        return self._program.input(weight.shape, weight.dtype)

    def _in_f32(self, vector: Slot) -> Any:
        if vector.dtype == "float32":
            return vector
        return ops.embedding(_constant(0, torch.int64), vector.reshape(1, -1), "f32")

    def _scaled(self, rows: Slot, factor: float, out: Slot | None = None) -> Any:
        """Adding to minus zero keeps every bit."""
        return ops.add(_constant(-0.0, getattr(torch, rows.dtype)), rows, factor, out=out)

    def _stack(self, stack: Stack) -> tuple[Any, Any]:
        """Its weight and its bias."""
        weight = self._weight(stack.tables[0], "weight")
        biases = [self._weight(table, "bias") for table in stack.tables]
        if len(biases) == 1 or biases[0] is None:
            return weight, biases[0]
        joined, start = self._program.buffer([stack.width], biases[0].dtype), 0
        for bias in biases:
            self._scaled(bias, 1.0, joined.narrow(0, start, bias.shape[0]))
            start += bias.shape[0]
        return weight, joined

    def add(self, _: None, x: Slot, y: Any) -> Any:
        return ops.add(x, y.rows, y.factor) if type(y) is _Scaled else ops.add(x, y)

    def scale(self, factor: float, x: Slot) -> Any:
        return self._scaled(x, factor)

    def keep(self, _: None, x: Slot) -> Slot:
        """The last attention has done it."""
        return x

    def look_up(self, lookup: Lookup, ids: Slot) -> Any:
        dtype, factor = lookup.parameters["weight"].dtype, self._sizes.embedding_scale
        rows = ops.embedding(ids, self._weight(lookup.parameters, "weight"), dtype)
        return rows if factor == 1.0 else self._scaled(rows, factor)

    def rotary_tables(self, tables: Tables) -> Any:
        frequencies = self._in_f32(self._weight(tables.buffers, tables.name))
        width, positions = 2 * frequencies.shape[0], self._values[1]
        return ops.rope_tables(
            positions, width, frequencies=frequencies, scale=tables.scale, dtype=tables.dtype
        )

    def norm(self, norm: Norm, x: Slot, out: Slot | None = None) -> Any:
        return norm.compute(self._weight, x, out=out)

    def linear(self, linear: Linear, x: Slot) -> Any:
        parameters = linear.module._parameters
        return ops.linear(x, self._weight(parameters, "weight"), self._weight(parameters, "bias"))

    def mlp(self, mlp: Mlp, x: Slot) -> Any:
        return mlp.compute(self._weight, x)

    def route(self, router: Router, x: Slot) -> Any:
        return router.compute(self._weight, x)

    def experts(self, experts: Experts, x: Slot, ids: Slot, weights: Slot) -> Any:
        return experts.compute(self._weight, x, ids, weights)

    def attend(self, attending: Attending, is_last: bool, x: Slot, cos: Slot, sin: Slot) -> Any:
        part, tokens = attending.part, self._tokens
        module, heads, kv_heads = part.module, part.heads, part.kv_heads
        qkv, start = self._program.buffer([tokens, heads + 2 * kv_heads, module.head_dim], part.dtype), 0
        for stack in part.qkv:
            ops.linear(x, *self._stack(stack), out=qkv.reshape(tokens, -1).narrow(1, start, stack.width))
            start += stack.width
        q, k, v = (
            qkv.narrow(1, 0, heads),
            qkv.narrow(1, heads, kv_heads),
            qkv.narrow(1, heads + kv_heads, kv_heads),
        )
        for norm, rows in zip(attending.norms, (q, k), strict=False):
            rows = rows if part.norms_by_head else rows.reshape(tokens, -1)
            self.norm(norm, rows, rows)
        rotated = qkv.narrow(1, 0, heads + kv_heads)
        ops.rope(rotated, cos.reshape(tokens, 1, -1), sin.reshape(tokens, 1, -1), out=rotated)

        pages, slots, table, window = self._caches.pop(0)
        k_cache, v_cache = pages.narrow(2, 0, kv_heads), pages.narrow(2, kv_heads, kv_heads)
        ops.write_cache(k, v, k_cache, v_cache, slots)
        if is_last and not self._sizes.kept:
            return None
        attended = ops.paged_attention(
            q,
            k_cache,
            v_cache,
            table,
            self._lengths,
            self._q_ends,
            causal=True,
            scale=module.scaling,
            window=window,
            softcap=module.attn_logit_softcapping if part.variant.softcap else None,
            sinks=self._weight(module._parameters, "sinks") if part.variant.sinks else None,
        ).reshape(tokens, -1)
        return ops.linear(self._kept_rows(attended) if is_last else attended, *self._stack(part.output))
