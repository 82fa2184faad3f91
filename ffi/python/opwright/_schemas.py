# Written by `cargo run -p opwright-codegen` from the operators' definitions.
# fmt: off
# ruff: noqa
"""The operators that are also torch operators: all that take no handle."""

import torch
from torch import broadcast_shapes

from ._schema import Schema

SCHEMAS = {
    "add": Schema(
        '(Tensor x, Tensor y, float alpha=1.0) -> Tensor',
        (None,),
        lambda x, y, alpha: [(broadcast_shapes(x.shape, y.shape), x.dtype)],
    ),
    "rms_norm": Schema(
        '(Tensor x, Tensor weight, float eps=1e-6) -> Tensor',
        (None,),
        lambda x, weight, eps: [(x.shape, x.dtype)],
    ),
    "add_rms_norm": Schema(
        '(Tensor x, Tensor residual, Tensor weight, float eps=1e-6) -> (Tensor, Tensor)',
        (None, None),
        lambda x, residual, weight, eps: [(x.shape, x.dtype), (x.shape, x.dtype)],
    ),
    "pack": Schema(
        '(Tensor weight) -> Tensor',
        (None,),
        None,
    ),
    "unpack": Schema(
        '(Tensor packed) -> Tensor',
        (None,),
        None,
    ),
    "linear": Schema(
        '(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None) -> Tensor',
        (None,),
        lambda x, weight, bias, activation: [([*x.shape[:-1], weight.shape[0]], x.dtype)],
    ),
    "grouped_linear": Schema(
        '(Tensor x, Tensor weight, Tensor ends, Tensor? bias=None) -> Tensor',
        (None,),
        lambda x, weight, ends, bias: [([x.shape[0], weight.shape[1]], x.dtype)],
    ),
    "ffn": Schema(
        '(Tensor x, Tensor up, Tensor down, Tensor? up_bias=None, Tensor? down_bias=None, str activation="gelu") -> Tensor',
        (None,),
        lambda x, up, down, up_bias, down_bias, activation: [([*x.shape[:-1], down.shape[0]], x.dtype)],
    ),
    "gated_ffn": Schema(
        '(Tensor x, Tensor gate_up, Tensor down, str activation="silu") -> Tensor',
        (None,),
        lambda x, gate_up, down, activation: [([*x.shape[:-1], down.shape[0]], x.dtype)],
    ),
    "route": Schema(
        '(Tensor logits, SymInt k, str scoring="softmax", bool renormalize=False, Tensor? bias=None, SymInt groups=1, SymInt keep_groups=1, float scale=1.0) -> (Tensor, Tensor)',
        (None, None),
        lambda logits, k, scoring, renormalize, bias, groups, keep_groups, scale: [([*logits.shape[:-1], k], torch.float32), ([*logits.shape[:-1], k], torch.int32)],
    ),
    "permute": Schema(
        '(Tensor x, Tensor ids, SymInt experts) -> (Tensor, Tensor, Tensor)',
        (None, None, None),
        lambda x, ids, experts: [([ids.shape[0] * ids.shape[1], x.shape[1]], x.dtype), (ids.shape, torch.int32), ([experts], torch.int32)],
    ),
    "unpermute": Schema(
        '(Tensor rows, Tensor slots, Tensor? weights=None) -> Tensor',
        (None,),
        lambda rows, slots, weights: [([slots.shape[0], rows.shape[1]], rows.dtype)],
    ),
    "fused_moe": Schema(
        '(Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, str activation="silu") -> Tensor',
        (None,),
        lambda x, gate_up, down, ids, weights, activation: [(x.shape, x.dtype)],
    ),
    "attention": Schema(
        '(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool causal=False, SymInt? causal_offset=None, float? scale=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, bool return_lse=False) -> (Tensor, Tensor)',
        (None, 10),
        lambda q, k, v, mask, causal, causal_offset, scale, window, softcap, sinks, return_lse: [([*q.shape[:3], v.shape[3]], q.dtype), (q.shape[:3], torch.float32)],
    ),
    "rope": Schema(
        '(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor',
        (None,),
        lambda x, cos, sin, interleaved: [(x.shape, x.dtype)],
    ),
}
