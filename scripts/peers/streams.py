"""The workloads without weights: elementwise operators, routing and attention."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import opwright

from . import ggml
from .case import COMPILED, EAGER, GGML, OURS, Call, Case, random


def add(dtype: torch.dtype, rows: int, hidden: int) -> Case:
    x, y = random(dtype, rows, hidden), random(dtype, rows, hidden)
    case = Case(0, 3 * x.nbytes, x.float() + y)
    case.add(OURS, partial(opwright.add, x, y))
    case.add(EAGER, partial(torch.add, x, y))
    case.add(COMPILED, partial(torch.compile(lambda x, y: x + y, dynamic=False), x, y))
    if ggml.available():
        graph = ggml.Graph()
        case.add(GGML, graph.finish(graph.op("add", graph.input(x), graph.input(y))))
    return case


def add_rms_norm(dtype: torch.dtype, rows: int, hidden: int) -> Case:
    def chain(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        summed = x + residual
        return functional.rms_norm(summed, (hidden,), weight, 1e-6), summed

    inputs = random(dtype, rows, hidden), random(dtype, rows, hidden), random(dtype, hidden)
    case = Case(0, 4 * inputs[0].nbytes, chain(*(tensor.float() for tensor in inputs))[0])
    compiled = torch.compile(chain, dynamic=False)
    case.add(OURS, lambda: opwright.add_rms_norm(*inputs)[0])
    case.add(EAGER, lambda: chain(*inputs)[0])
    case.add(COMPILED, lambda: compiled(*inputs)[0])
    return case


def rope(dtype: torch.dtype, rows: int, heads: int, head_size: int) -> Case:
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-second, first], dim=-1) * sin

    angles = random(torch.float32, rows, 1, head_size // 2).repeat(1, 1, 2)
    inputs = random(dtype, rows, heads, head_size), angles.cos().to(dtype), angles.sin().to(dtype)
    case = Case(0, 2 * (inputs[0].nbytes + inputs[1].nbytes), rotate(*(tensor.float() for tensor in inputs)))
    case.add(OURS, partial(opwright.rope, *inputs))
    case.add(EAGER, partial(rotate, *inputs))
    case.add(COMPILED, partial(torch.compile(rotate, dynamic=False), *inputs))
    return case


def route(dtype: torch.dtype, rows: int, experts: int, top_k: int) -> Case:
    def best(logits: Tensor) -> Tensor:
        return logits.softmax(-1, dtype=torch.float32).topk(top_k).values

    logits = random(dtype, rows, experts)
    case = Case(0, logits.nbytes + 8 * rows * top_k, best(logits))
    case.add(OURS, lambda: opwright.route(logits, top_k)[0])
    case.add(EAGER, partial(best, logits))
    case.add(COMPILED, partial(torch.compile(best, dynamic=False), logits))
    return case


def attention(
    dtype: torch.dtype,
    batch: int,
    queries: int,
    keys: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    causal: bool = False,
) -> Case:
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    q = random(dtype, batch, heads, queries, head_size)
    case = Case(
        4 * batch * heads * head_size * int(visible.sum()),
        2 * q.nbytes + 2 * batch * kv_heads * keys * head_size * dtype.itemsize,
    )

    def eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not causal or queries == 1:
            # A group's heads as rows of one query: several times faster than `enable_gqa`.
            return functional.scaled_dot_product_attention(q.view(batch, kv_heads, -1, head_size), k, v)
        mask = None if queries == keys else visible
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)

    def by_ggml(k: Tensor, v: Tensor) -> Call:
        # Its 16-bit kernels are written for f16 caches.
        graph, cache = ggml.Graph(), torch.float32 if dtype == torch.float32 else torch.float16
        mask = graph.input(visible.float().log().half()) if causal else None
        inputs = map(graph.input, (q.float(), k.to(cache), v.to(cache)))
        graph.finish(graph.op("flash_attn_ext", *inputs, mask, head_size**-0.5, 0.0, 0.0))
        return lambda: graph().transpose(1, 2)

    for _ in case.copies() if queries == 1 else range(1):
        k, v = (
            random(dtype, batch, kv_heads, keys, head_size),
            random(dtype, batch, kv_heads, keys, head_size),
        )
        case.expect(partial(eager, q.float(), k.float(), v.float()))
        case.add(OURS, partial(opwright.attention, q, k, v, causal=causal))
        case.add(EAGER, partial(eager, q, k, v))
        if ggml.available():
            case.add(GGML, by_ggml(k, v))
    return case
