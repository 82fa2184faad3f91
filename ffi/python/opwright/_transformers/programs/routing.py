"""Follows a router that a ``forward`` spells out, as Gemma 4's does: a softmax, its top k, and their shares.

Each step returns None if it is given anything else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .rows import Builder, Handle, Result


def _softmax(builder: Builder, x: Tensor, dim: Any = None, dtype: Any = None, **_: Any) -> Any:
    if (
        builder.value_of(x) is None
        or x.dim() != 2
        or dim not in (-1, 1)
        or (dtype or x.dtype) is not torch.float32
    ):
        return None
    return builder.handle(Handle("probabilities", builder.rows(x)), x.shape, torch.float32)


def _route(builder: Builder, logits: Any, shape: Any, renormalize: bool) -> Any:
    results = (Result(logits.axes, shape, dtype) for dtype in (torch.float32, torch.int32))
    return builder.add("route", (shape[1], renormalize), [logits.view], *results)


def _top_k(builder: Builder, x: Tensor, k: int, dim: int = -1, **others: Any) -> Any:
    handle = builder.handle_of(x)
    if handle is None or handle.kind != "probabilities" or handle.steps or dim not in (-1, 1) or others:
        return None
    return _route(builder, handle.detail, (len(x), k), renormalize=False)


def _sum(builder: Builder, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
    if builder.value_of(x) is None or dim not in (-1, 1) or not keepdim or others:
        return None
    rows = builder.rows(x)
    route = builder.maker(rows.view.value)
    if route.operation != "route" or route.outputs[0] != rows.view.value or x.shape[1:] != route.detail[:1]:
        return None
    return builder.handle(Handle("total", rows), (len(x), 1), x.dtype)


def _divide(in_place: bool, builder: Builder, x: Tensor, total: Any, **others: Any) -> Any:
    if (
        builder.handle_of(total) is None
        or others
        or builder.handle_of(total) != Handle("total", builder.rows(x))
    ):
        return None
    rows = builder.rows(x)
    (logits,) = builder.maker(rows.view.value).inputs
    shares, _ = _route(builder, rows._replace(view=logits), x.shape, renormalize=True)  # type: ignore[arg-type]
    if in_place:
        builder.overwrite(x, shares)
    return x if in_place else shares


STEPS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "topk": _top_k,
    "sum": _sum,
    "div": partial(_divide, False),
    "div_": partial(_divide, True),
}
