"""Routing, at the sizes of DeepSeek-V3 and of Qwen3-30B-A3B."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, float32, int8, int32, int64

import opwright
from opwright import cann

from .case import Case, empty, random

TOKENS = 2048
K = 8


class Layer(NamedTuple):
    hidden: int
    experts: int

    def __str__(self) -> str:
        return f"{TOKENS} tokens of {self.hidden}, {K} of {self.experts} experts"

    def choices(self) -> Tensor:
        return torch.rand(TOKENS, self.experts).topk(K).indices.int()


DEEPSEEK = Layer(7168, 256)
QWEN = Layer(2048, 128)


def integers(*shape: int) -> Tensor:
    return empty(*shape, dtype=int32)


def first_routing(layer: Layer) -> Case:
    x, ids = random(TOKENS, layer.hidden), layer.choices()
    numbers = torch.arange(TOKENS * K, dtype=int32).view(K, TOKENS).T.contiguous()
    rows, index, sorted_ids = empty(TOKENS * K, layer.hidden), integers(TOKENS * K), integers(TOKENS * K)
    native = empty(*rows.shape), integers(TOKENS, K), integers(layer.experts)
    return Case(
        "aclnnMoeInitRouting",
        str(layer),
        lambda: cann.moe_init_routing(x, numbers, ids, TOKENS, rows, index, sorted_ids),
        lambda: opwright.permute(x, ids, layer.experts, out=native),
        [(rows, native[0]), (index.view(K, TOKENS).T, native[1])],
    )


def third_routing(layer: Layer, rounds: bool) -> Case:
    x, ids = random(TOKENS, layer.hidden), layer.choices()
    rows = empty(TOKENS * K, layer.hidden, dtype=int8 if rounds else x.dtype)
    scales, index = empty(TOKENS * K, dtype=float32), integers(TOKENS * K)
    counts = empty(layer.experts, dtype=int64)
    own_rows, own_scales = torch.zeros_like(rows), torch.zeros_like(scales)
    places = integers(TOKENS, K), integers(layer.experts)

    def native() -> None:
        if rounds:
            opwright.quantized_permute(x, ids, layer.experts, out=(own_rows, own_scales, *places))
        else:
            opwright.permute(x, ids, layer.experts, out=(own_rows, *places))

    return Case(
        "aclnnMoeInitRoutingV3",
        f"{layer}, to i8" if rounds else str(layer),
        lambda: cann.moe_init_routing_v3(
            x,
            ids,
            expertNum=layer.experts,
            expertTokensNumFlag=True,
            quantMode=1 if rounds else -1,
            expandedXOut=rows,
            expandedRowIdxOut=index,
            expertTokensCountOrCumsumOut=counts,
            expandedScaleOut=scales,
        ),
        native,
        [(rows, own_rows), (scales, own_scales), (counts, places[1])],
    )


def smoothed_routing(layer: Layer) -> Case:
    x, ids = random(TOKENS, layer.hidden), layer.choices()
    smooth = torch.rand(layer.experts, layer.hidden)
    codes, scales = empty(TOKENS * K, layer.hidden, dtype=int8), empty(TOKENS * K, dtype=float32)
    index, counts = integers(TOKENS * K), integers(layer.experts)
    native = torch.zeros_like(codes), torch.zeros_like(scales), integers(TOKENS, K), integers(layer.experts)
    return Case(
        "aclnnMoeInitRoutingQuantV2",
        f"{layer}, smoothed",
        lambda: cann.moe_init_routing_quant_v2(
            x,
            ids,
            scaleOptional=smooth,
            expertNumOptional=layer.experts,
            expertTokensCountOrCumsumFlagOptional=1,
            quantMode=1,
            expandedXOut=codes,
            expandedRowIdxOut=index,
            expertTokensCountOrCumsumOutOptional=counts,
            dynamicQuantScaleOutOptional=scales,
        ),
        lambda: opwright.quantized_permute(x, ids, layer.experts, smooth=smooth, out=native),
        [(codes, native[0]), (scales, native[1]), (counts, native[3])],
    )


def sums(layer: Layer) -> Iterator[Case]:
    x, weights = random(TOKENS, layer.hidden), random(TOKENS, K)
    rows, slots, _ = opwright.permute(x, layer.choices(), layer.experts)
    by_token, by_choice = slots.flatten(), slots.T.flatten()
    result, native = empty(*x.shape), empty(*x.shape)
    yield Case(
        "aclnnMoeFinalizeRouting",
        str(layer),
        lambda: cann.moe_finalize_routing(
            rows, x, scalesOptional=weights, expandedRowIdx=by_choice, out=result
        ),
        lambda: opwright.add(opwright.unpermute(rows, slots, weights, out=native), x, out=native),
        [(result, native)],
    )
    yield Case(
        "aclnnMoeTokenPermuteGrad",
        str(layer),
        lambda: cann.moe_token_permute_grad(rows, by_token, K, out=result),
        lambda: opwright.unpermute(rows, slots, out=native),
        [(result, native)],
    )
    grad_rows, grad_weights = empty(*rows.shape), empty(TOKENS, K)
    gradients = empty(*rows.shape), empty(TOKENS, K, dtype=float32)
    yield Case(
        "aclnnMoeTokenUnpermuteGrad",
        str(layer),
        lambda: cann.moe_token_unpermute_grad(
            rows,
            x,
            by_token,
            probsOptional=weights,
            permutedTokensGradOut=grad_rows,
            probsGradOut=grad_weights,
        ),
        lambda: opwright.unpermute_backward(x, rows, slots, weights, out=gradients),
        [(grad_rows, gradients[0]), (grad_weights, gradients[1])],
    )


def routing_maps(layer: Layer, pads: bool) -> Iterator[Case]:
    """Each case runs on what the ones before it have written."""
    count, sizes = TOKENS * K, f"{layer}, padded" if pads else str(layer)
    x = random(TOKENS, layer.hidden)
    marks = torch.zeros(TOKENS, layer.experts, dtype=torch.bool).scatter(1, layer.choices().long(), True)
    probs = random(*marks.shape)
    rows, row_probs, index = empty(count, layer.hidden), empty(count), integers(count)
    own_rows, slots, row_weights = empty(*rows.shape), integers(*marks.shape), empty(count, dtype=float32)
    permuted = own_rows, slots, integers(layer.experts), integers(count), row_weights
    yield Case(
        "aclnnMoeTokenPermuteWithRoutingMap",
        sizes,
        lambda: cann.moe_token_permute_with_routing_map(
            x,
            marks,
            probsOptional=probs,
            numOutTokens=count,
            dropAndPad=pads,
            permuteTokensOut=rows,
            permuteProbsOutOptional=row_probs,
            sortedIndicesOut=index,
        ),
        lambda: opwright.permute_by_map(x, marks, count, probs, pads, out=permuted),
        [(rows, own_rows), (row_probs, row_weights)],
    )

    # The token and the expert of each row.
    cells = (slots >= 0).nonzero()[slots[slots >= 0].argsort()].unbind(1)
    # Where every token has K rows, the native calls are faster on just those than on the whole map.
    if not pads:
        slots = slots[marks].view(TOKENS, K)
    weights = probs if pads else probs[marks].view(TOKENS, K)
    result, native = empty(*x.shape), empty(*x.shape)
    grad_probs, own_grad_probs = empty(*marks.shape), empty(*marks.shape)

    def native_permute_grad() -> None:
        opwright.unpermute(rows, slots, out=native)
        own_grad_probs.zero_().index_put_(cells, row_probs)

    yield Case(
        "aclnnMoeTokenPermuteWithRoutingMapGrad",
        sizes,
        lambda: cann.moe_token_permute_with_routing_map_grad(
            rows,
            permutedProbsGradOptional=row_probs,
            sortedIndices=index,
            routingMap=marks,
            expertsNum=layer.experts,
            tokensNum=TOKENS,
            dropAndPad=pads,
            tokensGradOut=result,
            probsGradOutOptional=grad_probs,
        ),
        native_permute_grad,
        [(result, native), (grad_probs, own_grad_probs)],
    )

    listed_rows, listed_tokens, entry_probs = integers(count), integers(count), empty(count)
    yield Case(
        "aclnnMoeTokenUnpermuteWithRoutingMap",
        sizes,
        lambda: cann.moe_token_unpermute_with_routing_map(
            rows,
            index,
            routingMapOptional=marks,
            probsOptional=probs,
            dropAndPad=pads,
            unpermutedTokensOut=result,
            outIndexOut=listed_rows,
            permuteTokenIdOut=listed_tokens,
            permuteProbsOutOptional=entry_probs,
        ),
        lambda: opwright.unpermute(rows, slots, weights, out=native),
        [(result, native)],
    )

    grad_rows, gradients = empty(*rows.shape), (own_rows, empty(*slots.shape, dtype=float32))
    yield Case(
        "aclnnMoeTokenUnpermuteWithRoutingMapGrad",
        sizes,
        lambda: cann.moe_token_unpermute_with_routing_map_grad(
            x,
            listed_rows,
            listed_tokens,
            routingMapOptional=marks,
            permutedTokensOptional=rows,
            probsOptional=probs,
            dropAndPad=pads,
            permutedTokensGradOut=grad_rows,
            probsGradOutOptional=grad_probs,
        ),
        lambda: opwright.unpermute_backward(x, rows, slots, weights, out=gradients),
        [(grad_rows, own_rows)],
    )


def cases() -> Iterator[Case]:
    yield first_routing(QWEN)
    yield third_routing(QWEN, rounds=False)
    yield third_routing(DEEPSEEK, rounds=True)
    yield smoothed_routing(DEEPSEEK)
    yield from sums(QWEN)
    yield from routing_maps(DEEPSEEK, pads=False)
    yield from routing_maps(QWEN, pads=True)
