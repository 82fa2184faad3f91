"""The workloads of serving and training: quantised weights, paged caches and gradients."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import opwright

from . import ggml, products, streams
from .case import EAGER, GGML, OURS, OURS_BASE, Case, random, weight

#: Bytes for each weight, with its share of the scales, and the relative error of one product.
QUANTS = {"int8": (1.0, 0.02), "w8a8": (1.0, 0.03), "int4": (0.625, 0.12), "w4a8": (0.625, 0.12)}


def linear(dtype: torch.dtype, quant: str, rows: int, inner: int, columns: int) -> Case:
    size, error = QUANTS[quant]
    case = Case(
        2 * rows * inner * columns,
        inner * columns * size + rows * (inner + columns) * dtype.itemsize,
        tolerance=error,
    )
    x, matrix = random(dtype, rows, inner), weight(dtype, columns, inner)
    case.expected = functional.linear(x.float(), matrix.float())
    for _ in case.copies():
        case.add(OURS, partial(opwright.linear, x, opwright.pack(matrix, quant)))
        case.add(OURS_BASE, partial(opwright.linear, x, opwright.pack(matrix)))
        graph = ggml.Graph()
        case.add(
            GGML, graph.finish(graph.op("mul_mat", graph.quantised(matrix, quant), graph.input(x.float())))
        )
        if quant == "w8a8":
            # Its inputs are quantised beforehand, and only its result is scaled, when it is checked.
            steps = [tensor.float().abs().amax(1, keepdim=True) / 127 for tensor in (x, matrix)]
            left, right = (
                (tensor / step).round().char() for tensor, step in zip((x, matrix), steps, strict=True)
            )
            case.add("torch._int_mm", partial(torch._int_mm, left, right.T))
            case.factors["torch._int_mm"] = steps[0] * steps[1].T
    return case


def moe(
    dtype: torch.dtype, quant: str, rows: int, hidden: int, intermediate: int, experts: int, top_k: int
) -> Case:
    (size, error), elements = QUANTS[quant], 3 * hidden * intermediate
    x, scales, first = (
        random(dtype, rows, hidden),
        torch.rand(rows, top_k).softmax(-1),
        torch.rand(rows, experts).topk(top_k).indices,
    )
    plain = weight(dtype, experts, 2 * intermediate, hidden), weight(dtype, experts, hidden, intermediate)
    case = Case(
        2 * rows * top_k * elements, len(first.unique()) * elements * size + 2 * x.nbytes, tolerance=2 * error
    )
    case.expected = opwright.fused_moe(x, *plain, first, scales).float()
    quantised, packed = ([opwright.pack(stack, mode) for stack in plain] for mode in (quant, None))
    owner = ggml.Graph()
    gate_up, down = (owner.quantised(stack, quant) for stack in plain)
    for turn in range(2 * len(case.copies())):
        ids = first if turn == 0 else torch.randperm(experts)[first]
        case.add(OURS, partial(opwright.fused_moe, x, quantised[0], quantised[1], ids, scales))
        case.add(OURS_BASE, partial(opwright.fused_moe, x, packed[0], packed[1], ids, scales))
        graph = ggml.Graph(owner)
        case.add(GGML, products.ggml_moe(graph, x, gate_up, down, graph.input(ids.int()), scales))
    return case


def paged(
    dtype: torch.dtype, batch: int, keys: int, heads: int, kv_heads: int, head_size: int, page_size: int
) -> Case:
    """The peers, which have no pages, read the same keys from one piece of memory."""
    case = streams.attention(dtype, batch, 1, keys, heads, kv_heads, head_size)
    case.contenders[OURS_BASE] = case.contenders.pop(OURS)
    order, lengths = torch.randperm(batch * keys // page_size), torch.full((batch,), keys)
    for call in case.contenders[OURS_BASE]:
        assert isinstance(call, partial)
        q, *contiguous = call.args
        k, v = (
            tensor.transpose(1, 2).reshape(-1, page_size, kv_heads, head_size)[order.argsort()]
            for tensor in contiguous
        )
        case.add(OURS, partial(opwright.paged_attention, q[:, :, 0], k, v, order.view(batch, -1), lengths))
    return case


def attention_backward(
    dtype: torch.dtype,
    batch: int,
    queries: int,
    keys: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    causal: bool,
) -> Case:
    """Forward and backward, by autograd. It counts the seven products that they need."""
    q, k, v = (
        random(dtype, batch, *shape, head_size)
        for shape in ((heads, queries), (kv_heads, keys), (kv_heads, keys))
    )
    pairs = int(torch.ones(queries, keys).tril(keys - queries if causal else keys).sum())
    ours = partial(opwright.attention, causal=causal, causal_offset=0 if causal else None)
    eager = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)

    def both_ways(attend: partial[Tensor], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (q, k, v)]
            result = attend(*inputs)
            return torch.autograd.grad(result, inputs, inputs[0].detach())[1]

    case = Case(
        14 * batch * heads * head_size * pairs, 4 * (q.nbytes + k.nbytes), both_ways(eager, torch.float32)
    )
    case.add(OURS, partial(both_ways, ours, dtype))
    case.add(EAGER, partial(both_ways, eager, dtype))
    return case
