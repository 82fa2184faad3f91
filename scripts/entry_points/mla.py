"""The prologue of DeepSeek-V3, whole on one rank or with an eighth of its heads."""

from collections.abc import Iterator

import torch
from torch import Tensor

import opwright
from opwright import cann

from .case import Case, empty, random

HIDDEN, COMPRESSED, LATENT, PLAIN, ROTARY, PAGE = 7168, 1536, 512, 128, 64, 128


def tiled(weight: Tensor) -> Tensor:
    """`FRACTAL_NZ` for the transpose of `weight`."""
    return torch.unflatten(torch.unflatten(weight, 0, (-1, 16)).mT, 1, (-1, 16)).contiguous()


def prologue(version: int, tokens: int, heads: int) -> Case:
    x, cos, sin = random(tokens, HIDDEN), random(tokens, ROTARY), random(tokens, ROTARY)
    q_down, kv_down = random(COMPRESSED, HIDDEN, scale=0.01), random(LATENT + ROTARY, HIDDEN, scale=0.01)
    q_up, key_weight = (
        random(heads * (PLAIN + ROTARY), COMPRESSED, scale=0.03),
        random(heads, PLAIN, LATENT, scale=0.1),
    )
    q_norm, kv_norm, slots = random(COMPRESSED), random(LATENT), torch.randperm(8 * PAGE)[:tokens]

    cache, q = empty(8, PAGE, LATENT + ROTARY), empty(tokens, heads, LATENT + ROTARY)
    absorbed = key_weight.mT

    def native() -> None:
        opwright.mla_prologue(
            x, q_up, kv_down, kv_norm, cos, sin, cache, slots, heads, q_down, q_norm, absorbed, 1e-5, out=q
        )

    latents, rotary_keys = empty(8, PAGE, 1, LATENT), empty(8, PAGE, 1, ROTARY)
    query, query_rope = empty(tokens, heads, LATENT), empty(tokens, heads, ROTARY)
    first = (x, tiled(q_down), tiled(q_up), key_weight, tiled(kv_down), q_norm, kv_norm, sin, cos)

    def second() -> None:
        cann.mla_prolog_v2_weight_nz(
            *first, slots, latents, rotary_keys, queryOut=query, queryRopeOut=query_rope
        )

    def third() -> None:
        cann.mla_prolog_v3_weight_nz(
            *first,
            latents,
            rotary_keys,
            cacheIndexOptional=slots,
            weightQuantMode=0,
            kvCacheQuantMode=0,
            queryQuantMode=0,
            queryOut=query,
            queryRopeOut=query_rope,
        )

    results = [
        (query, q[..., :LATENT]),
        (query_rope, q[..., LATENT:]),
        (latents[:, :, 0], cache[..., :LATENT]),
    ]
    sizes = f"{heads} heads, a batch of {tokens}"
    return Case(
        f"aclnnMlaPrologV{version}WeightNz", sizes, second if version == 2 else third, native, results
    )


def cases() -> Iterator[Case]:
    yield prologue(2, 8, 128)
    yield prologue(3, 1, 128)
    yield prologue(3, 32, 128)
    yield prologue(3, 512, 16)
