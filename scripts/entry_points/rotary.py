"""The rotary part of DeepSeek-V3's queries, and a layer of Llama 3 8B with a cache of i8."""

from collections.abc import Iterator

import torch

import opwright
from opwright import cann

from .case import Case, empty, random


def interleave(tokens: int) -> Case:
    x, cos, sin = random(1, 128, tokens, 64), random(1, 1, tokens, 64), random(1, 1, tokens, 64)
    ours, native = empty(*x.shape), empty(*x.shape)
    return Case(
        "aclnnInterleaveRope",
        f"{tokens} tokens, 128 heads",
        lambda: cann.interleave_rope(x, cos, sin, ours),
        lambda: opwright.rope(x, cos, sin, deinterleave=True, out=native),
        [(ours, native)],
    )


def kv_cache(tokens: int) -> Case:
    heads, kv_heads, size = 32, 8, 128
    x, cos, sin = random(tokens, (heads + 2 * kv_heads) * size), random(tokens, size), random(tokens, size)
    scale, slots = torch.full((kv_heads * size,), 20.0), torch.randperm(4096)[:tokens]
    caches = [empty(32, 128, kv_heads, size, dtype=torch.int8) for _ in range(4)]
    splits = [heads * size, kv_heads * size, kv_heads * size]
    ours, q_out = empty(tokens, heads, size), empty(tokens, heads, size)

    def entry_point() -> None:
        cann.dequant_rope_quant_kvcache(
            x,
            cos,
            sin,
            caches[0],
            caches[1],
            slots,
            scale,
            scale,
            sizeSplits=splits,
            cacheModeOptional="page",
            qOut=ours,
        )

    q, k, v = (part.unflatten(1, (-1, size)) for part in x.split(splits, 1))
    tables, rotated, unit = (cos[:, None], sin[:, None]), empty(*k.shape), empty(tokens, dtype=torch.float32)
    codes = [empty(*k.shape, dtype=torch.int8) for _ in range(2)]
    rounded = [(rows.flatten(1), (to.flatten(1), unit)) for rows, to in zip((rotated, v), codes, strict=True)]

    def native() -> None:
        opwright.rope(q, *tables, out=q_out)
        opwright.rope(k, *tables, out=rotated)
        for rows, out in rounded:
            opwright.quantize(rows, scale, 1.0, out=out)
        opwright.write_cache(codes[0], codes[1], caches[2], caches[3], slots)

    results = [(ours, q_out), (caches[0], caches[2]), (caches[1], caches[3])]
    return Case(
        "aclnnDequantRopeQuantKvcache", f"{tokens} tokens, 32 heads over 8", entry_point, native, results
    )


def cases() -> Iterator[Case]:
    yield interleave(1024)
    yield kv_cache(64)
    yield kv_cache(2048)
