"""Joins the nodes that one operator computes together."""

from collections import Counter
from typing import Any, NamedTuple

from ..linear import Linear, Mlp
from ..moe import Experts
from ..norm import LayerNorm, Norm
from .graph import Graph, Node, View

_EPILOGUES = frozenset({"gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "silu"})


class Product(NamedTuple):
    layers: tuple[Linear, ...]
    """Several are rows of one matrix, and each has an output."""
    activation: str | None = None


def fused(graph: Graph) -> Graph:
    return _Fusion(graph).finish()


class _Fusion:
    """Its public methods are named for the later of two nodes, and say whether they have placed it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers = Counter([value for node in graph.nodes for value in node.reads()])
        self._readers.update(graph.results.values())
        self._nodes: list[Node] = []
        # The index of the node that makes a value, and of the product of a matrix with some rows.
        self._makers: dict[int, int] = {}
        self._products: dict[Any, int] = {}

    def finish(self) -> Graph:
        for node in self._graph.nodes:
            if not getattr(self, node.operation, lambda _: False)(node):
                self._place(node)
        graph = self._graph._replace(nodes=self._nodes)
        return graph.pruned(graph.results, lambda _: True)

    def _place(self, node: Node, index: int | None = None) -> bool:
        index = len(self._nodes) if index is None else index
        self._nodes[index : index + 1] = [node]
        self._makers.update(dict.fromkeys(node.outputs, index))
        return True

    def _maker(self, view: Any, operation: str, is_sole_reader: bool = True) -> Node | None:
        """The node that makes just what the view reads, if it is of this operation."""
        node = self._nodes[self._makers[view.value]]
        is_read_alone = self._readers[view.value] == 1 or not is_sole_reader
        fits = node.operation == operation and len(node.outputs) == 1 and self._graph.is_whole(view)
        return node if fits and is_read_alone else None

    def _are_alike(self, *views: Any) -> bool:
        """Whether none is broadcast."""
        return len({(view.shape, self._graph.values[view.value].space) for view in views}) == 1

    def linear(self, node: Node) -> bool:
        (layer,) = node.detail.layers
        if layer.columns is None:
            return False
        key = id(layer.module.weight.matrix), node.inputs
        if (index := self._products.setdefault(key, len(self._nodes))) == len(self._nodes):
            return False
        first = self._nodes[index]
        joined = first._replace(
            detail=Product((*first.detail.layers, layer)), outputs=first.outputs + node.outputs
        )
        return self._place(joined, index)

    def activate(self, node: Node) -> bool:
        product = self._maker(node.inputs[0], "linear")
        if product is None or product.detail.activation or node.detail not in _EPILOGUES:
            return False
        if product.detail.layers[0].columns is not None:
            return False
        joined = product._replace(detail=Product(product.detail.layers, node.detail), outputs=node.outputs)
        return self._place(joined, self._makers[product.outputs[0]])

    def add(self, node: Node) -> bool:
        x, y = node.inputs
        if node.detail == 1 and self._add_shared_expert(x, y, node.outputs):
            return True
        scaling = self._maker(y, "scale")
        if scaling is None or not self._are_alike(y, *scaling.inputs):
            return False
        return self._place(node._replace(detail=node.detail * scaling.detail, inputs=(x, *scaling.inputs)))

    def _add_shared_expert(self, routed: Any, shared: Any, outputs: tuple[int, ...]) -> bool:
        """Qwen's is first multiplied by a number for each token."""
        share = None
        if (weighing := self._maker(shared, "multiply")) is not None:
            share, shared = weighing.inputs
        experts, mlp = self._maker(routed, "part"), self._maker(shared, "part")
        if (
            experts is None
            or mlp is None
            or not (isinstance(experts.detail, Experts) and isinstance(mlp.detail, Mlp))
        ):
            return False
        has_one_share = share is None or (
            share.shape == (1,) and self._are_alike(share, routed._replace(shape=(1,)))
        )
        if not (has_one_share and experts.inputs[0] == mlp.inputs[0] and self._are_alike(routed, shared)):
            return False
        joined = Node("with_shared_expert", (experts.detail, mlp.detail), (*experts.inputs, share), outputs)
        return experts.detail.can_share(mlp.detail) and self._place(joined)

    def multiply(self, node: Node) -> bool:
        for gate, up in (node.inputs, node.inputs[::-1]):
            function = self._maker(gate, "activate")
            if function is not None and self._are_alike(gate, up, *function.inputs):
                return self._place(Node("gate", function.detail, (*function.inputs, up), node.outputs))
        return False

    def part(self, node: Node) -> bool:
        x: View | None = node.inputs[0]
        addition = self._maker(x, "add", is_sole_reader=False)
        if not isinstance(node.detail, Norm | LayerNorm) or addition is None or addition.detail != 1:
            return False
        if not self._are_alike(x, *addition.inputs):
            return False
        joined = Node("add_and_norm", node.detail, addition.inputs, node.outputs + addition.outputs)
        if isinstance(node.detail, LayerNorm) and self._readers[addition.outputs[0]] == 1:
            joined = joined._replace(operation="norm_of_sum", outputs=node.outputs)
        return self._place(joined, self._makers[addition.outputs[0]])
