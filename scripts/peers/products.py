"""The workloads that multiply by weights, with each peer in its best form."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import opwright

from . import ggml
from .case import EAGER, GGML, ONEDNN, ONEDNN_PLAIN, OURS, OURS_PLAIN, Case, random, weight

Layer = Callable[[Tensor], Tensor]
Prepare = Callable[[Tensor, int], Tensor]


def prepack(matrix: Tensor, rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(matrix, rows)
    return packed


def onednn_forms(dtype: torch.dtype) -> dict[str, Prepare]:
    """The ways to hand oneDNN a weight for so many rows. With AMX, the plain one is sometimes faster."""
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if dtype in checks and not getattr(torch.ops.mkldnn, checks[dtype])():
        return {}
    return {ONEDNN: prepack, ONEDNN_PLAIN: lambda matrix, _: matrix}


def onednn(weight: Tensor, x: Tensor, activation: str = "none") -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, activation, [], "")
    return product


def onednn_ffn(prepare: Prepare, gate_up: Tensor, down: Tensor, rows: int) -> Layer:
    """With the activation and the gating as oneDNN's own epilogues."""
    gate, up, down = (prepare(matrix, rows) for matrix in (*gate_up.chunk(2), down))
    times = torch.ops.mkldnn._linear_pointwise.binary
    return lambda x: onednn(down, times(x, onednn(gate, x, "swish"), up, None, "mul"))


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up


def eager_ffn(gate_up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    return functional.linear(swiglu(functional.linear(x, gate_up.to(x.dtype))), down.to(x.dtype))


def linear(dtype: torch.dtype, rows: int, inner: int, columns: int) -> Case:
    case = Case(2 * rows * inner * columns, (inner * columns + rows * (inner + columns)) * dtype.itemsize)
    x = random(dtype, rows, inner)
    for _ in case.copies():
        matrix = weight(dtype, columns, inner)
        case.expect(lambda: functional.linear(x.float(), matrix.float()))  # noqa: B023
        case.add(OURS, partial(opwright.linear, x, opwright.pack(matrix)))
        case.add(OURS_PLAIN, partial(opwright.linear, x, matrix))
        case.add(EAGER, partial(functional.linear, x, matrix))
        for name, prepare in onednn_forms(dtype).items():
            case.add(name, partial(onednn, prepare(matrix, rows), x))
        if ggml.available():
            graph = ggml.Graph()
            case.add(GGML, graph.finish(graph.op("mul_mat", graph.input(matrix), graph.input(x))))
    return case


def ffn(dtype: torch.dtype, rows: int, hidden: int, intermediate: int) -> Case:
    size = 3 * hidden * intermediate
    case = Case(2 * rows * size, (size + 2 * rows * hidden) * dtype.itemsize)
    x = random(dtype, rows, hidden)
    for _ in case.copies():
        gate_up, down = weight(dtype, 2 * intermediate, hidden), weight(dtype, hidden, intermediate)
        case.expect(partial(eager_ffn, gate_up, down, x.float()))
        case.add(OURS, partial(opwright.gated_ffn, x, opwright.pack(gate_up), opwright.pack(down)))
        case.add(OURS_PLAIN, partial(opwright.gated_ffn, x, gate_up, down))
        case.add(EAGER, partial(eager_ffn, gate_up, down, x))
        for name, prepare in onednn_forms(dtype).items():
            case.add(name, partial(onednn_ffn(prepare, gate_up, down, rows), x))
        if ggml.available():
            graph = ggml.Graph()
            gated = graph.op("swiglu", graph.op("mul_mat", graph.input(gate_up), graph.input(x)))
            case.add(GGML, graph.finish(graph.op("mul_mat", graph.input(down), gated)))
    return case


def grouped(dtype: torch.dtype, rows: int, inner: int, columns: int, experts: int) -> Case:
    shares = 1 / torch.arange(1, experts + 1, dtype=torch.float64)
    ends = (shares.cumsum(0) / shares.sum() * rows).round().int()
    counts = ends.diff(prepend=ends.new_zeros(1))
    sizes, busy = counts.tolist(), int(counts.count_nonzero())
    case = Case(
        2 * rows * inner * columns, (busy * inner * columns + rows * (inner + columns)) * dtype.itemsize
    )
    x = random(dtype, rows, inner)

    def each_group(layers: list[Layer], x: Tensor) -> Tensor:
        return torch.cat(
            [layer(part) for layer, part in zip(layers, x.split(sizes), strict=True) if len(part)]
        )

    for _ in case.copies():
        stack = weight(dtype, experts, columns, inner)
        exact: list[Layer] = [partial(lambda matrix, x: x @ matrix.float().T, matrix) for matrix in stack]
        case.expect(partial(each_group, exact, x.float()))
        case.add(OURS, partial(opwright.grouped_linear, x, opwright.pack(stack), ends))
        case.add(OURS_PLAIN, partial(opwright.grouped_linear, x, stack, ends))
        case.add(EAGER, partial(torch._grouped_mm, x, stack.mT, ends))
        for name, prepare in onednn_forms(dtype).items():
            packed = (prepare(matrix, max(size, 1)) for matrix, size in zip(stack, sizes, strict=True))
            case.add(name, partial(each_group, [partial(onednn, matrix) for matrix in packed], x))
        if ggml.available():
            graph, ids = ggml.Graph(), torch.repeat_interleave(counts).int()[:, None]
            inputs = map(graph.input, (stack, x.float()[:, None], ids))
            case.add(GGML, graph.finish(graph.op("mul_mat_id", *inputs)))
    return case


def moe(dtype: torch.dtype, rows: int, hidden: int, intermediate: int, experts: int, top_k: int) -> Case:
    size = 3 * hidden * intermediate
    x, scales = random(dtype, rows, hidden), torch.rand(rows, top_k).softmax(-1)
    gate_up, down = (
        weight(dtype, experts, 2 * intermediate, hidden),
        weight(dtype, experts, hidden, intermediate),
    )
    # Successive calls go to other experts, which keeps the weights cold.
    first = torch.rand(rows, experts).topk(top_k).indices
    case = Case(2 * rows * top_k * size, (len(first.unique()) * size + 2 * rows * hidden) * dtype.itemsize)
    packed = opwright.pack(gate_up), opwright.pack(down)
    eager: list[Layer] = [partial(eager_ffn, *pair) for pair in zip(gate_up, down, strict=True)]
    share = max(rows * top_k // experts, 1)
    on_onednn = {
        name: [onednn_ffn(prepare, *pair, share) for pair in zip(gate_up, down, strict=True)]
        for name, prepare in onednn_forms(dtype).items()
    }

    def sorted_layer(layers: list[Layer], x: Tensor, ids: Tensor) -> Tensor:
        order = ids.flatten().argsort()
        parts = x[order // top_k].split(ids.flatten().bincount(minlength=experts).tolist())
        results = torch.cat([layer(part) for layer, part in zip(layers, parts, strict=True) if len(part)])
        return (scales.to(x.dtype)[:, None] @ results[order.argsort()].view(rows, top_k, hidden))[:, 0]

    for turn in range(2 * len(case.copies())):
        ids = first if turn == 0 else torch.randperm(experts)[first]
        case.expect(partial(sorted_layer, eager, x.float(), ids))
        case.add(OURS, partial(opwright.fused_moe, x, *packed, ids, scales))
        case.add(OURS_PLAIN, partial(opwright.fused_moe, x, gate_up, down, ids, scales))
        case.add(EAGER, partial(sorted_layer, eager, x, ids))
        for name, layers in on_onednn.items():
            case.add(name, partial(sorted_layer, layers, x, ids))
        if ggml.available():
            graph = ggml.Graph()
            chosen = graph.input(ids.int())
            case.add(GGML, ggml_moe(graph, x, graph.input(gate_up), graph.input(down), chosen, scales))
    return case


def ggml_moe(
    graph: ggml.Graph, x: Tensor, gate_up: ggml.Node, down: ggml.Node, chosen: ggml.Node, scales: Tensor
) -> ggml.Graph:
    """The graph that llama.cpp builds: two indirect products, a scaling, and a sum of views."""
    rows, hidden = x.shape
    top_k = scales.shape[1]
    both = graph.op("mul_mat_id", gate_up, graph.input(x.float()[:, None]), chosen)
    results = graph.op("mul_mat_id", down, graph.op("swiglu", both), chosen)
    total = scaled = graph.op("mul", results, graph.input(scales[..., None]))
    for slot in range(top_k):
        part = graph.op("view_2d", scaled, hidden, rows, 4 * hidden * top_k, 4 * hidden * slot)
        total = graph.op("add", total, part) if slot else part
    return graph.finish(total)
