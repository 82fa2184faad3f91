"""Layers whose weights are GGUF's blocks: their contenders and exact results, for any number of rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from gguf.quants import dequantize
from torch import Tensor

import opwright

from . import ggml, products
from .case import COLD_BYTES, OURS, Call, Case, weight

#: A weight repeats this many rows, since quantising them all takes minutes. It is prime, so experts differ.
PERIOD = 251
#: Weights so small that they need more copies than this are timed warmer than they should be.
MOST_COPIES = 256
#: Calls of up to this many rows are short, and are timed in runs of as many.
RUN = 4


@dataclass(frozen=True)
class Spec:
    format: ggml.Format
    #: A key of `LAYERS`.
    kind: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.format.name} {self.kind}"

    def build(self, contenders: Iterable[str], most_rows: int) -> "Layer":
        """Each contender is `OURS` or a buffer type of ggml's. Every process draws the same numbers."""
        torch.manual_seed(0)
        layer = LAYERS[self.kind](self, most_rows)
        layer.load(contenders)
        return layer


class Weight:
    def __init__(self, format: ggml.Format, *shape: int) -> None:
        self.period = ggml.quantise(weight(torch.float32, PERIOD, shape[-1]), format)
        #: The distinct rows, dequantised, and which of them each output channel has.
        self.values = torch.from_numpy(dequantize(self.period.numpy(), format))
        self.channels = (torch.arange(math.prod(shape[:-1])) % PERIOD).view(shape[:-1])
        self.bytes = self.channels.numel() * self.period.shape[1]

    def blocks(self) -> Tensor:
        return self.period.index_select(0, self.channels.flatten()).view(*self.channels.shape, -1)


class Layer(ABC):
    """A case of so many rows takes the first rows of the inputs."""

    weights: list[Weight]
    #: The result for all the rows, from the dequantised weights in f32.
    expected: Tensor

    def __init__(self, spec: Spec, most_rows: int) -> None:
        self.format = spec.format
        self.owner = ggml.Graph()
        self.packed: list[list[Tensor]] = []
        #: For each buffer type, the nodes that graphs are built on, and where each copy's weights lie.
        self.nodes: dict[str, list[ggml.Node]] = {}
        self.addresses: dict[str, list[dict[ggml.Node, int]]] = {}

    def load(self, contenders: Iterable[str]) -> None:
        """Gives each contender copies of its own, but for a buffer type that cannot hold this format."""
        blocks = [matrix.blocks() for matrix in self.weights]
        copies = range(min(math.ceil(COLD_BYTES / sum(part.nbytes for part in blocks)), MOST_COPIES))
        for name in contenders:
            for _ in copies:
                if name == OURS:
                    self.packed.append(
                        [opwright.pack_blocks(part, self.format.name.lower()) for part in blocks]
                    )
                    continue
                nodes = [node for part in blocks if (node := self.owner.weight(part, self.format, name))]
                if len(nodes) < len(blocks):
                    break
                first = self.nodes.setdefault(name, nodes)
                addresses = dict(zip(first, map(ggml.address, nodes), strict=True))
                self.addresses.setdefault(name, []).append(addresses)

    def case(self, rows: int) -> Case:
        case = Case(
            *self.cost(rows), self.expected[:rows], tolerance=0.02 * len(self.weights), shares_copies=False
        )
        case.run = RUN if rows <= RUN else 1
        if self.packed:
            case.contenders[OURS] = self.our_calls(rows)
        for name in self.nodes:
            case.contenders[name] = self.ggml_calls(rows, name)
        return case

    @abstractmethod
    def cost(self, rows: int) -> tuple[float, float]:
        """The operations, and the bytes of the blocks that are read."""

    @abstractmethod
    def our_calls(self, rows: int) -> list[Call]: ...

    @abstractmethod
    def ggml_calls(self, rows: int, buffer_type: str) -> list[Call]: ...


class Dense(Layer):
    def __init__(self, spec: Spec, most_rows: int) -> None:
        super().__init__(spec, most_rows)
        columns, inner = spec.sizes
        matrix = Weight(spec.format, columns, inner)
        self.weights = [matrix]
        self.elements = columns * inner
        self.x = torch.randn(most_rows, inner)
        self.expected = (self.x @ matrix.values.T)[:, matrix.channels]

    def cost(self, rows: int) -> tuple[float, float]:
        return 2 * rows * self.elements, self.weights[0].bytes

    def our_calls(self, rows: int) -> list[Call]:
        return [partial(opwright.linear, self.x[:rows], matrix) for (matrix,) in self.packed]

    def ggml_calls(self, rows: int, buffer_type: str) -> list[Call]:
        graph = ggml.Graph(self.owner)
        graph.finish(graph.op("mul_mat", *self.nodes[buffer_type], graph.input(self.x[:rows])))
        return list(map(graph.reading, self.addresses[buffer_type]))


class Moe(Layer):
    def __init__(self, spec: Spec, most_rows: int) -> None:
        super().__init__(spec, most_rows)
        hidden, intermediate, self.experts, top_k = spec.sizes
        gate_up = Weight(spec.format, self.experts, 2 * intermediate, hidden)
        down = Weight(spec.format, self.experts, hidden, intermediate)
        self.weights = [gate_up, down]
        self.elements = top_k * 3 * hidden * intermediate
        self.x = torch.randn(most_rows, hidden)
        self.scales = torch.rand(most_rows, top_k).softmax(-1)

        # Experts are ranked by first use, so that the first rows use the first ranks and no others.
        drawn = torch.rand(most_rows, self.experts).topk(top_k).indices.tolist()
        ranks: dict[int, int] = {}
        self.ranks = torch.tensor([[ranks.setdefault(expert, len(ranks)) for expert in row] for row in drawn])
        self.by_rank = torch.randperm(self.experts).int()

        ids = self.by_rank[self.ranks]
        both = (self.x @ gate_up.values.T)[:, None].take_along_dim(gate_up.channels[ids], -1)
        results = (products.swiglu(both) @ down.values.T).gather(-1, down.channels[ids])
        self.expected = (self.scales[:, None] @ results)[:, 0]

    def busy(self, rows: int) -> int:
        return int(self.ranks[:rows].max()) + 1

    def routings(self, rows: int) -> list[Tensor]:
        """Each goes on to the experts that have waited longest."""
        shifts = range(0, self.experts, self.busy(rows))
        return [self.by_rank[(self.ranks[:rows] + shift) % self.experts] for shift in shifts]

    def cost(self, rows: int) -> tuple[float, float]:
        share = self.busy(rows) / self.experts
        return 2 * rows * self.elements, share * sum(stack.bytes for stack in self.weights)

    def our_calls(self, rows: int) -> list[Call]:
        return [
            partial(opwright.fused_moe, self.x[:rows], gate_up, down, ids, self.scales[:rows])
            for ids in self.routings(rows)
            for gate_up, down in self.packed
        ]

    def ggml_calls(self, rows: int, buffer_type: str) -> list[Call]:
        graph = ggml.Graph(self.owner)
        routings = [graph.input(ids) for ids in self.routings(rows)]
        gate_up, down = self.nodes[buffer_type]
        products.ggml_moe(graph, self.x[:rows], gate_up, down, routings[0], self.scales[:rows])
        return [
            graph.reading({**weights, routings[0]: ggml.address(ids)})
            for ids in routings
            for weights in self.addresses[buffer_type]
        ]


LAYERS: dict[str, type[Layer]] = {"dense": Dense, "moe": Moe}
