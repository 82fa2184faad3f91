# Written by `cargo run -p opwright-codegen` from the operators' definitions.
# fmt: off
# ruff: noqa
"""CANN's operators, with the parameters of their C functions. The caller allocates every output."""

from collections.abc import Sequence
from typing import Any, Protocol

from . import _native
from ._collective import collective
from ._dispatch import call as _call

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...


def add(
    self: _Tensor,
    other: _Tensor,
    alpha: float,
    out: _Tensor,
) -> None:
    """Adds two tensors, with broadcasting and type promotion.

    The sum has the higher class of the two inputs (flag, integer, float) and within that the wider type.
    f16 with bf16 gives f32, and i8 with u8 gives i16. Floats are computed in f32, and integers wrap
    around.

        out = cast(self + alpha * other)

    Args:
        self: Any shape.
        other: A shape that broadcasts against that.
        alpha: Of the sum's class or a lower one. For two tensors of flags it may be an integer.
        out: The broadcast shape, in the sum's class or a higher one. It may be either input.
    """
    _call("aclnnAdd", (self, other, alpha, out), None)


def add_example(
    x1: _Tensor,
    x2: _Tensor,
    out: _Tensor,
) -> None:
    """Adds two tensors of one shape and dtype. It is the form of Add that custom operators have.

        out = x1 + x2

    Args:
        x1: Any shape.
        x2: Like `x1`.
        out: Like `x1`. It may be either input.
    """
    _call("aclnnAddExample", (x1, x2, out), None)


def moe_gating_top_k_softmax(
    x: _Tensor,
    *,
    finishedOptional: _Tensor | None = None,
    k: int,
    yOut: _Tensor,
    expertIdxOut: _Tensor,
    rowIdxOut: _Tensor,
) -> None:
    """Takes the softmax of each token's logits, and chooses its `k` best experts.

    They come best first, and ties go to the lower index.

        y, expertIdx = top_k(softmax(x))

    Args:
        x: `[R, E]` or `[B, S, E]`.
        finishedOptional: x's shape without E. A finished token gets the expert E in every place, and
            its usual weights.
        k: 1 to E.
        yOut: Like x, with `k` for E.
        expertIdxOut: Of y's shape.
        rowIdxOut: Of y's shape: `j * R + t` for choice j of token t.
    """
    _call("aclnnMoeGatingTopKSoftmax", (x, finishedOptional, k, yOut, expertIdxOut, rowIdxOut), None)


def moe_gating_top_k_softmax_v2(
    x: _Tensor,
    *,
    finishedOptional: _Tensor | None = None,
    k: int,
    renorm: int = 0,
    outputSoftmaxResultFlag: bool = False,
    yOut: _Tensor,
    expertIdxOut: _Tensor,
    softmaxResultOutOptional: _Tensor | None = None,
) -> None:
    """Takes the softmax of each token's logits, and chooses its `k` best experts.

    They come best first, and ties go to the lower index.

        y, expertIdx = top_k(softmax(x))

    Args:
        x: `[R, E]` or `[B, S, E]`.
        finishedOptional: x's shape without E. A finished token gets the expert E in every place, and
            its usual weights.
        k: 1 to E.
        renorm: With 1, the softmax is over the `k` best logits alone.
        outputSoftmaxResultFlag: Whether the softmax over all experts is written.
        yOut: Like x, with `k` for E.
        expertIdxOut: Of y's shape.
        softmaxResultOutOptional: Of x's shape. If `renorm` is 1 it may be null, whatever the flag.
    """
    _call("aclnnMoeGatingTopKSoftmaxV2", (x, finishedOptional, k, renorm, outputSoftmaxResultFlag, yOut, expertIdxOut, softmaxResultOutOptional), None)


def moe_gating_top_k(
    x: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    k: int,
    kGroup: int = 1,
    groupCount: int = 1,
    groupSelectMode: int = 0,
    renorm: int = 0,
    normType: int = 0,
    outFlag: bool = False,
    routedScalingFactor: float = 1.0,
    eps: float = 1e-20,
    yOut: _Tensor,
    expertIdxOut: _Tensor,
    outOut: _Tensor | None = None,
) -> None:
    """Chooses each token's `k` best experts from its best groups of experts.

    The bias steers the choice, and is no part of any output. Ties go to the lower index.

        s = norm(x)
        expertIdx = top_k(s + bias, within the best kGroup groups)
        w = s[expertIdx], for a sigmoid or with renorm divided by sum(w) + eps
        y = w * routedScalingFactor

    Args:
        x: `[R, E]`.
        biasOptional: `[E]`, of x's dtype.
        k: From 1 to the experts in the kept groups.
        kGroup: How many groups are kept.
        groupCount: How many consecutive groups there are. It divides E.
        groupSelectMode: A group counts as its best expert (0), or as the sum of its best two (1).
        renorm: With 1, the weights of a softmax are divided by their sum, as those of a sigmoid always
            are.
        normType: 0 for a softmax, 1 for a sigmoid.
        outFlag: Whether `outOut` is written.
        routedScalingFactor: Multiplies the weights.
        eps: Added to the divisor.
        yOut: `[R, k]`, of x's dtype.
        expertIdxOut: `[R, k]`.
        outOut: `[R, E]`: every s.
    """
    _call("aclnnMoeGatingTopK", (x, biasOptional, k, kGroup, groupCount, groupSelectMode, renorm, normType, outFlag, routedScalingFactor, eps, yOut, expertIdxOut, outOut), None)


def moe_init_routing(
    x: _Tensor,
    rowIdx: _Tensor,
    expertIdx: _Tensor,
    activeNum: int,
    expandedXOut: _Tensor,
    expandedRowIdxOut: _Tensor,
    expandedExpertIdxOut: _Tensor,
) -> None:
    """Copies each token's row once for each of its experts, sorted by expert, and numbers the slots as the caller does.

    The sort is stable in the order of `t * K + j`, for choice j of token t.

        row = expandedRowIdx[rowIdx[t, j]]
        expandedX[row] = x[rowIdx[t, j] % R]
        expandedExpertIdx[row] = expertIdx[t, j]

    Args:
        x: `[R, H]`.
        rowIdx: `[R, K]`: a permutation of the numbers below `R * K`, usually `j * R + t`.
        expertIdx: `[R, K]`: any numbers.
        activeNum: K rows are kept for each of so many tokens, so 0 keeps none.
        expandedXOut: `[min(activeNum, R) * K, H]`, of x's dtype.
        expandedRowIdxOut: `[R * K]`: the row for each number of `rowIdx`, even past those that are
            kept.
        expandedExpertIdxOut: `[R * K]`: the sorted experts.
    """
    _call("aclnnMoeInitRouting", (x, rowIdx, expertIdx, activeNum, expandedXOut, expandedRowIdxOut, expandedExpertIdxOut), None)


def moe_init_routing_v2(
    x: _Tensor,
    expertIdx: _Tensor,
    *,
    activeNumOptional: int = 0,
    expertCapacityOptional: int = 0,
    expertNumOptional: int = 0,
    dropPadModeOptional: int = 0,
    expertTokensCountOrCumsumFlagOptional: int = 0,
    expertTokensBeforeCapacityFlagOptional: bool = False,
    expandedXOut: _Tensor,
    expandedRowIdxOut: _Tensor,
    expertTokensCountOrCumsumOutOptional: _Tensor | None = None,
    expertTokensBeforeCapacityOutOptional: _Tensor | None = None,
) -> None:
    """Copies each token's row once for each of its experts, sorted by expert.

    The sort is stable. A slot is one choice j of one token t, and has the number `t * K + j`.

        expandedX[expandedRowIdx[t * K + j]] = x[t]

    Args:
        x: `[R, H]`.
        expertIdx: `[R, K]`: 0 or more, and below E if something is counted, padded or scaled for each
            expert.
        activeNumOptional: In mode 0, how many rows are kept. 0 and -1 keep all.
        expertCapacityOptional: In mode 1, the rows C of each expert: 1 to R.
        expertNumOptional: E. Where `expertIdx` need not be below it, it may be 0 or -1.
        dropPadModeOptional: 0 drops nothing. 1 drops each expert's slots after the first C, and pads it
            with zeros.
        expertTokensCountOrCumsumFlagOptional: No counts (0), cumulative ones (1) or each expert's own
            (2).
        expertTokensBeforeCapacityFlagOptional: Whether the counts before dropping are written.
        expandedXOut: `[rows kept, H]` or `[R * K, H]`, or in mode 1 `[E, C, H]`. It has x's dtype,
            unless the rows are rounded.
        expandedRowIdxOut: `[R * K]`: each slot's row, even past those that are kept; or -1 if mode 1
            has dropped it.
        expertTokensCountOrCumsumOutOptional: `[E]`, whatever rows are kept or dropped. In mode 1 it may
            be null, whatever its flag.
        expertTokensBeforeCapacityOutOptional: `[E]`. In mode 0 it may be null, whatever its flag.
    """
    _call("aclnnMoeInitRoutingV2", (x, expertIdx, activeNumOptional, expertCapacityOptional, expertNumOptional, dropPadModeOptional, expertTokensCountOrCumsumFlagOptional, expertTokensBeforeCapacityFlagOptional, expandedXOut, expandedRowIdxOut, expertTokensCountOrCumsumOutOptional, expertTokensBeforeCapacityOutOptional), None)


def moe_init_routing_quant_v2(
    x: _Tensor,
    expertIdx: _Tensor,
    *,
    scaleOptional: _Tensor | None = None,
    offsetOptional: _Tensor | None = None,
    activeNumOptional: int = 0,
    expertCapacityOptional: int = 0,
    expertNumOptional: int = 0,
    dropPadModeOptional: int = 0,
    expertTokensCountOrCumsumFlagOptional: int = 0,
    expertTokensBeforeCapacityFlagOptional: bool = False,
    quantMode: int,
    expandedXOut: _Tensor,
    expandedRowIdxOut: _Tensor,
    expertTokensCountOrCumsumOutOptional: _Tensor | None = None,
    expertTokensBeforeCapacityOutOptional: _Tensor | None = None,
    dynamicQuantScaleOutOptional: _Tensor | None = None,
) -> None:
    """Copies each token's row once for each of its experts, sorted by expert.

    The sort is stable. A slot is one choice j of one token t, and has the number `t * K + j`.

    The rows are rounded to i8, as `quantMode` says.

        expandedX[expandedRowIdx[t * K + j]] = x[t]

    Args:
        x: `[R, H]`.
        expertIdx: `[R, K]`: 0 or more, and below E if something is counted, padded or scaled for each
            expert.
        scaleOptional: With `quantMode` 0, which needs it, `[1]` or `[E]`. With 1, smoothing factors of
            `[E, H]` or `[1, H]`.
        offsetOptional: `[1]` or `[E]`, for `quantMode` 0.
        activeNumOptional: In mode 0, how many rows are kept. 0 and -1 keep all.
        expertCapacityOptional: In mode 1, the rows C of each expert: 1 to R.
        expertNumOptional: E. Where `expertIdx` need not be below it, it may be 0 or -1.
        dropPadModeOptional: 0 drops nothing. 1 drops each expert's slots after the first C, and pads it
            with zeros.
        expertTokensCountOrCumsumFlagOptional: No counts (0), cumulative ones (1) or each expert's own
            (2).
        expertTokensBeforeCapacityFlagOptional: Whether the counts before dropping are written.
        quantMode: 0 gives `i8(x * scale + offset)`. 1 gives `i8(v / s)`, where `v = x * scale[expert]`
            and `s = max(abs(v)) / 127`.
        expandedXOut: `[rows kept, H]` or `[R * K, H]`, or in mode 1 `[E, C, H]`. It has x's dtype,
            unless the rows are rounded.
        expandedRowIdxOut: `[R * K]`: each slot's row, even past those that are kept; or -1 if mode 1
            has dropped it.
        expertTokensCountOrCumsumOutOptional: `[E]`, whatever rows are kept or dropped. In mode 1 it may
            be null, whatever its flag.
        expertTokensBeforeCapacityOutOptional: `[E]`. In mode 0 it may be null, whatever its flag.
        dynamicQuantScaleOutOptional: With `quantMode` 1, the s of each row of `expandedXOut`, on one
            axis. Padding gets 0.
    """
    _call("aclnnMoeInitRoutingQuantV2", (x, expertIdx, scaleOptional, offsetOptional, activeNumOptional, expertCapacityOptional, expertNumOptional, dropPadModeOptional, expertTokensCountOrCumsumFlagOptional, expertTokensBeforeCapacityFlagOptional, quantMode, expandedXOut, expandedRowIdxOut, expertTokensCountOrCumsumOutOptional, expertTokensBeforeCapacityOutOptional, dynamicQuantScaleOutOptional), None)


def moe_init_routing_v3(
    x: _Tensor,
    expertIdx: _Tensor,
    *,
    scaleOptional: _Tensor | None = None,
    offsetOptional: _Tensor | None = None,
    activeNum: int = -1,
    expertCapacity: int = -1,
    expertNum: int = -1,
    dropPadMode: int = 0,
    expertTokensNumType: int = 0,
    expertTokensNumFlag: bool = False,
    quantMode: int = -1,
    activeExpertRangeOptional: Sequence[int] | None = None,
    rowIdxType: int = 0,
    expandedXOut: _Tensor,
    expandedRowIdxOut: _Tensor,
    expertTokensCountOrCumsumOut: _Tensor | None = None,
    expandedScaleOut: _Tensor | None = None,
) -> None:
    """Copies each token's row once for each of its experts that is in a range, sorted by expert, and may round it to i8.

    The sort is stable. A slot is one choice j of one token t, and has the number `t * K + j`. Rows after the last
    that is kept are left alone.

        expandedX[row(t * K + j)] = x[t], where first <= expertIdx[t, j] < end

    Args:
        x: `[R, H]`. It may be i8 with `quantMode` -1.
        expertIdx: `[R, K]`. A slot is dropped unless its expert is in the range.
        scaleOptional: With `quantMode` -1, each token's scale: `[R]`. With 0, which needs it, `[1]` or
            `[L]`. With 1, smoothing factors of `[L, H]` or `[1, H]`, for the L experts in the range.
        offsetOptional: `[1]` or `[L]`, for `quantMode` 0.
        activeNum: In mode 0, the most rows that are kept. 0 and -1 keep all.
        expertCapacity: In mode 1, the rows C of each expert: 1 to R.
        expertNum: E. With a range it may be 0 or -1, except in mode 1 and for pairs of counts.
        dropPadMode: 0 drops nothing. 1 drops each expert's slots after the first C, and pads it with
            zeros. It needs all the experts, and `rowIdxType` 0.
        expertTokensNumType: Cumulative counts (0), each expert's own (1), or pairs of an expert and its
            count (2).
        expertTokensNumFlag: Whether the counts are written.
        quantMode: -1 copies. 0 gives `i8(x * scale + offset)`. 1 gives `i8(v / s)`, where `v = x *
            scale[expert - first]` and `s = max(abs(v)) / 127`.
        activeExpertRangeOptional: The first expert and the one after the last, by default 0 and E.
        rowIdxType: Whether the index gives each slot's row (0), or each row's slot (1).
        expandedXOut: `[R * K, H]` or `[min(activeNum, R * K), H]`, or in mode 1 `[E, C, H]`. It has x's
            dtype, unless the rows are rounded.
        expandedRowIdxOut: `[R * K]`. Type 0 has -1 for a slot that is dropped, and type 1 lists such
            slots last. `activeNum` drops none.
        expertTokensCountOrCumsumOut: `[L]`, whatever rows are kept. Pairs are `[E, 2]`: the experts
            that have slots, and then zeros.
        expandedScaleOut: For each row of `expandedXOut`, on one axis: its s with `quantMode` 1, and
            with -1 its token's scale, if there are any. Padding gets 0.
    """
    _call("aclnnMoeInitRoutingV3", (x, expertIdx, scaleOptional, offsetOptional, activeNum, expertCapacity, expertNum, dropPadMode, expertTokensNumType, expertTokensNumFlag, quantMode, activeExpertRangeOptional, rowIdxType, expandedXOut, expandedRowIdxOut, expertTokensCountOrCumsumOut, expandedScaleOut), None)


def moe_compute_expert_tokens(
    sortedExperts: _Tensor,
    numExperts: int,
    out: _Tensor,
) -> None:
    """Finds where each expert's run ends among sorted ids.

        out[e] = count(sortedExperts <= e)

    Args:
        sortedExperts: `[n]`, ascending.
        numExperts: E, 1 or more.
        out: `[E]`, cumulative.
    """
    _call("aclnnMoeComputeExpertTokens", (sortedExperts, numExperts, out), None)


def moe_re_routing(
    tokens: _Tensor,
    expertTokenNumPerRank: _Tensor,
    *,
    perTokenScalesOptional: _Tensor | None = None,
    expertTokenNumType: int = 1,
    idxType: int = 0,
    permuteTokensOut: _Tensor,
    permutePerTokenScalesOut: _Tensor | None = None,
    permuteTokenIdxOut: _Tensor,
    expertTokenNumOut: _Tensor,
) -> None:
    """Takes rows in blocks by rank and then expert, and orders them by expert and then rank.

        permuteTokens[i] = tokens[permuteTokenIdx[i]]

    Args:
        tokens: `[A, H]`.
        expertTokenNumPerRank: `[ranks, E]`: the rows in each block, which add up to A.
        perTokenScalesOptional: `[A]`.
        expertTokenNumType: Whether `expertTokenNumOut` is cumulative (0), or has each expert's own
            count (1).
        idxType: Whether the index gives each output row's input row (0), or the reverse (1).
        permuteTokensOut: Like the tokens.
        permutePerTokenScalesOut: `[A]`: the scales in the new order, or zeros without any. Then it may
            be null.
        permuteTokenIdxOut: `[A]`.
        expertTokenNumOut: `[E]`, of the dtype of `expertTokenNumPerRank`.
    """
    _call("aclnnMoeReRouting", (tokens, expertTokenNumPerRank, perTokenScalesOptional, expertTokenNumType, idxType, permuteTokensOut, permutePerTokenScalesOut, permuteTokenIdxOut, expertTokenNumOut), None)


def moe_finalize_routing(
    expandedX: _Tensor,
    x1: _Tensor,
    *,
    x2Optional: _Tensor | None = None,
    biasOptional: _Tensor | None = None,
    scalesOptional: _Tensor | None = None,
    expandedRowIdx: _Tensor,
    expertIdxOptional: _Tensor | None = None,
    out: _Tensor,
) -> None:
    """Adds up each token's rows, with a bias for each expert, weights and residuals.

    The sum is kept in f32 and rounded once. A row of -1 removes its whole term.

    It follows `aclnnMoeInitRouting`, and has only mode 0.

        out[t] = x1[t] + x2[t] + sum(scales[t, j] * (expandedX[row(t, j)] + bias[expertIdx[t, j]]) for j in range(K))

    Args:
        expandedX: `[R * K, H]`, or in modes 1 and 3 `[E, C, H]`.
        x1: Like `out`.
        x2Optional: Like `out`. It needs x1.
        biasOptional: `[E, H]`, of the rows' dtype. It needs `expertIdxOptional`.
        scalesOptional: `[R, K]`, of any floating type. Without them K is 1, and so is every weight.
        expandedRowIdx: `[R * K]`. It has `row(t, j)` at `j * R + t` in modes 0 and 1, and at `t * K +
            j` in modes 2 and 3.
        expertIdxOptional: `[R, K]`. An expert outside 0 to E - 1 adds no bias.
        out: `[R, H]`, of the rows' dtype.
    """
    _call("aclnnMoeFinalizeRouting", (expandedX, x1, x2Optional, biasOptional, scalesOptional, expandedRowIdx, expertIdxOptional, out), None)


def moe_finalize_routing_v2(
    expandedX: _Tensor,
    expandedRowIdx: _Tensor,
    *,
    x1Optional: _Tensor | None = None,
    x2Optional: _Tensor | None = None,
    biasOptional: _Tensor | None = None,
    scalesOptional: _Tensor | None = None,
    expertIdxOptional: _Tensor | None = None,
    dropPadMode: int,
    out: _Tensor,
) -> None:
    """Adds up each token's rows, with a bias for each expert, weights and residuals.

    The sum is kept in f32 and rounded once. A row of -1 removes its whole term.

        out[t] = x1[t] + x2[t] + sum(scales[t, j] * (expandedX[row(t, j)] + bias[expertIdx[t, j]]) for j in range(K))

    Args:
        expandedX: `[R * K, H]`, or in modes 1 and 3 `[E, C, H]`.
        expandedRowIdx: `[R * K]`. It has `row(t, j)` at `j * R + t` in modes 0 and 1, and at `t * K +
            j` in modes 2 and 3.
        x1Optional: Like `out`.
        x2Optional: Like `out`. It needs x1.
        biasOptional: `[E, H]`, of the rows' dtype. It needs `expertIdxOptional`.
        scalesOptional: `[R, K]`, of any floating type. Without them K is 1, and so is every weight.
        expertIdxOptional: `[R, K]`. An expert outside 0 to E - 1 adds no bias.
        dropPadMode: 0 to 3. After `aclnnMoeInitRoutingV2` or V3, it is that operator's mode plus 2.
        out: `[R, H]`, of the rows' dtype.
    """
    _call("aclnnMoeFinalizeRoutingV2", (expandedX, expandedRowIdx, x1Optional, x2Optional, biasOptional, scalesOptional, expertIdxOptional, dropPadMode, out), None)


def moe_token_permute(
    tokens: _Tensor,
    indices: _Tensor,
    *,
    numOutTokens: int = 0,
    paddedMode: bool = False,
    permuteTokensOut: _Tensor,
    sortedIndicesOut: _Tensor,
) -> None:
    """Copies each token's row once for each of its experts, in a stable sort by expert.

        permuteTokens[sortedIndices[t * K + j]] = tokens[t]

    Args:
        tokens: `[R, H]`.
        indices: `[R, K]` or `[R]`: experts, 0 or more.
        numOutTokens: How many rows are kept. 0 keeps all, and a negative number drops so many from the
            end.
        paddedMode: False.
        permuteTokensOut: `[rows kept, H]`, of the tokens' dtype.
        sortedIndicesOut: `[R * K]`: each slot's row, even past those that are kept. It is the inverse
            of an argsort.
    """
    _call("aclnnMoeTokenPermute", (tokens, indices, numOutTokens, paddedMode, permuteTokensOut, sortedIndicesOut), None)


def moe_token_permute_grad(
    permutedOutputGrad: _Tensor,
    sortedIndices: _Tensor,
    numTopk: int,
    *,
    paddedMode: bool = False,
    out: _Tensor,
) -> None:
    """The gradient of `aclnnMoeTokenPermute`.

    The sum is kept in f32 and rounded once. A slot whose row was not kept adds nothing.

        out[t] = sum(permutedOutputGrad[sortedIndices[t * K + j]] for j in range(K))

    Args:
        permutedOutputGrad: `[rows kept, H]`.
        sortedIndices: `[R * K]`.
        numTopk: K.
        paddedMode: False.
        out: `[R, H]`, of the gradient's dtype.
    """
    _call("aclnnMoeTokenPermuteGrad", (permutedOutputGrad, sortedIndices, numTopk, paddedMode, out), None)


def moe_token_permute_with_routing_map(
    tokens: _Tensor,
    routingMap: _Tensor,
    *,
    probsOptional: _Tensor | None = None,
    numOutTokens: int,
    dropAndPad: bool = False,
    permuteTokensOut: _Tensor,
    permuteProbsOutOptional: _Tensor | None = None,
    sortedIndicesOut: _Tensor,
) -> None:
    """Copies each token's row once for each expert that a map marks, sorted by expert and then by token.

        permuteTokens[r] = tokens[token(r)]
        permuteProbs[r] = probs[token(r), expert(r)]

    Args:
        tokens: `[R, H]`.
        routingMap: `[R, E]`. Without `dropAndPad`, every token has K marks.
        probsOptional: `[R, E]`, of any floating type.
        numOutTokens: Rounded down, it is the rows A: `R * K`, or with `dropAndPad` `E * C`, where C is
            at most R.
        dropAndPad: Whether each expert gets C rows: the first of its marked tokens, and if those are
            too few, the first of the others.
        permuteTokensOut: `[A, H]`, of the tokens' dtype.
        permuteProbsOutOptional: `[A]`, of the dtype of `probsOptional`. Without those it is left alone.
        sortedIndicesOut: `[A]`: the row of each token's marks in turn, or with `dropAndPad` the token
            of each row.
    """
    _call("aclnnMoeTokenPermuteWithRoutingMap", (tokens, routingMap, probsOptional, numOutTokens, dropAndPad, permuteTokensOut, permuteProbsOutOptional, sortedIndicesOut), None)


def moe_token_permute_with_routing_map_grad(
    permutedTokensGrad: _Tensor,
    *,
    permutedProbsGradOptional: _Tensor | None = None,
    sortedIndices: _Tensor,
    routingMap: _Tensor,
    expertsNum: int,
    tokensNum: int,
    dropAndPad: bool = False,
    tokensGradOut: _Tensor,
    probsGradOutOptional: _Tensor | None = None,
) -> None:
    """The gradients of `aclnnMoeTokenPermuteWithRoutingMap`.

    The sum is kept in f32 and rounded once. Rows that pad an expert count like any other.

        tokensGrad[t] = sum(permutedTokensGrad[r] where token(r) = t)
        probsGrad[token(r), expert(r)] = permutedProbsGrad[r], and 0 elsewhere

    Args:
        permutedTokensGrad: `[A, H]`.
        permutedProbsGradOptional: `[A]`, of any floating type.
        sortedIndices: `[A]`, from the forward pass.
        routingMap: `[R, E]`, as in the forward pass.
        expertsNum: E.
        tokensNum: R.
        dropAndPad: As in the forward pass.
        tokensGradOut: `[R, H]`, of the gradient's dtype.
        probsGradOutOptional: `[R, E]`, of any floating type. If there are rows but no
            `permutedProbsGradOptional`, it is left alone.
    """
    _call("aclnnMoeTokenPermuteWithRoutingMapGrad", (permutedTokensGrad, permutedProbsGradOptional, sortedIndices, routingMap, expertsNum, tokensNum, dropAndPad, tokensGradOut, probsGradOutOptional), None)


def moe_token_unpermute(
    permutedTokens: _Tensor,
    sortedIndices: _Tensor,
    *,
    probsOptional: _Tensor | None = None,
    paddedMode: bool = False,
    restoreShapeOptional: Sequence[int] | None = None,
    out: _Tensor,
) -> None:
    """Adds up each token's rows, weighted.

    The sum is kept in f32 and rounded once. A term whose row is not there, or whose weight is 0, is
    skipped.

        out[t] = sum(probs[t, j] * permutedTokens[sortedIndices[t * K + j] - first row] for j in range(K))

    Args:
        permutedTokens: `[rows, H]`.
        sortedIndices: `[R * K]`.
        probsOptional: `[R, K]`, of any floating type. Without them every weight is 1, and K is 1 unless
            there is a range.
        paddedMode: False.
        restoreShapeOptional: Ignored, as it serves only `paddedMode`.
        out: `[R, H]`, of the rows' dtype.
    """
    _call("aclnnMoeTokenUnpermute", (permutedTokens, sortedIndices, probsOptional, paddedMode, restoreShapeOptional, out), None)


def moe_token_unpermute_grad(
    permutedTokens: _Tensor,
    unpermutedTokensGrad: _Tensor,
    sortedIndices: _Tensor,
    *,
    probsOptional: _Tensor | None = None,
    paddedMode: bool = False,
    restoreShapeOptional: Sequence[int] | None = None,
    permutedTokensGradOut: _Tensor,
    probsGradOut: _Tensor | None = None,
) -> None:
    """The gradients of adding up each token's rows, weighted.

    A row gets the gradient of the last slot that names it, and is left alone if none does.

    It follows `aclnnMoeTokenUnpermute`, so the first row is 0, and without weights K is 1.

        row = sortedIndices[t * K + j] - first row
        permutedTokensGrad[row] = probs[t, j] * grad[t]
        probsGrad[t, j] = dot(grad[t], permutedTokens[row]), or 0 if there is no such row

    Args:
        permutedTokens: Like their gradient. `probsOptional` needs them.
        unpermutedTokensGrad: `[R, H]`.
        sortedIndices: `[R * K]`.
        probsOptional: `[R, K]`, of any floating type. Without them every weight is 1.
        paddedMode: False.
        restoreShapeOptional: Ignored, as it serves only `paddedMode`.
        permutedTokensGradOut: `[rows, H]`, of the gradient's dtype.
        probsGradOut: Like the weights. Without them it is left alone.
    """
    _call("aclnnMoeTokenUnpermuteGrad", (permutedTokens, unpermutedTokensGrad, sortedIndices, probsOptional, paddedMode, restoreShapeOptional, permutedTokensGradOut, probsGradOut), None)


def moe_token_unpermute_with_ep(
    permutedTokens: _Tensor,
    sortedIndices: _Tensor,
    *,
    probsOptional: _Tensor | None = None,
    numTopk: int = 1,
    rangeOptional: Sequence[int] | None = None,
    paddedMode: bool = False,
    restoreShapeOptional: Sequence[int] | None = None,
    out: _Tensor,
) -> None:
    """Adds up each token's rows, weighted.

    The sum is kept in f32 and rounded once. A term whose row is not there, or whose weight is 0, is
    skipped.

    It has only a range of the sorted rows, as one rank does.

        out[t] = sum(probs[t, j] * permutedTokens[sortedIndices[t * K + j] - first row] for j in range(K))

    Args:
        permutedTokens: `[rows, H]`.
        sortedIndices: `[R * K]`.
        probsOptional: `[R, K]`, of any floating type. Without them every weight is 1, and K is 1 unless
            there is a range.
        numTopk: K, if there is a range.
        rangeOptional: The first of the sorted rows that `permutedTokens` holds, and the one after its
            last.
        paddedMode: False.
        restoreShapeOptional: Ignored, as it serves only `paddedMode`.
        out: `[R, H]`, of the rows' dtype.
    """
    _call("aclnnMoeTokenUnpermuteWithEp", (permutedTokens, sortedIndices, probsOptional, numTopk, rangeOptional, paddedMode, restoreShapeOptional, out), None)


def moe_token_unpermute_with_ep_grad(
    unpermutedTokensGrad: _Tensor,
    sortedIndices: _Tensor,
    *,
    permutedTokensOptional: _Tensor | None = None,
    probsOptional: _Tensor | None = None,
    paddedMode: bool = False,
    restoreShapeOptional: Sequence[int] | None = None,
    rangeOptional: Sequence[int] | None = None,
    topkNum: int = 1,
    permutedTokensGradOut: _Tensor,
    probsGradOut: _Tensor | None = None,
) -> None:
    """The gradients of adding up each token's rows, weighted.

    A row gets the gradient of the last slot that names it, and is left alone if none does.

    It follows `aclnnMoeTokenUnpermuteWithEp`.

        row = sortedIndices[t * K + j] - first row
        permutedTokensGrad[row] = probs[t, j] * grad[t]
        probsGrad[t, j] = dot(grad[t], permutedTokens[row]), or 0 if there is no such row

    Args:
        unpermutedTokensGrad: `[R, H]`.
        sortedIndices: `[R * K]`.
        permutedTokensOptional: Like their gradient. `probsOptional` needs them.
        probsOptional: `[R, K]`, of any floating type. Without them every weight is 1.
        paddedMode: False.
        restoreShapeOptional: Ignored, as it serves only `paddedMode`.
        rangeOptional: The first row and the one after the last, by default all that have a gradient. A
            negative one counts from `R * K`.
        topkNum: K, if there are no weights.
        permutedTokensGradOut: `[rows, H]`, of the gradient's dtype.
        probsGradOut: Like the weights. Without them it is left alone.
    """
    _call("aclnnMoeTokenUnpermuteWithEpGrad", (unpermutedTokensGrad, sortedIndices, permutedTokensOptional, probsOptional, paddedMode, restoreShapeOptional, rangeOptional, topkNum, permutedTokensGradOut, probsGradOut), None)


def moe_token_unpermute_with_routing_map(
    permutedTokens: _Tensor,
    sortedIndices: _Tensor,
    *,
    routingMapOptional: _Tensor | None = None,
    probsOptional: _Tensor | None = None,
    dropAndPad: bool = False,
    restoreShapeOptional: Sequence[int] | None = None,
    unpermutedTokensOut: _Tensor,
    outIndexOut: _Tensor,
    permuteTokenIdOut: _Tensor,
    permuteProbsOutOptional: _Tensor | None = None,
) -> None:
    """Adds up each token's rows, weighted, after `aclnnMoeTokenPermuteWithRoutingMap`.

    The sum is kept in f32 and rounded once. Rows that pad an expert count like any other.

        unpermutedTokens[t] = sum(probs[t, expert(r)] * permutedTokens[r] where token(r) = t)

    Args:
        permutedTokens: `[A, H]`.
        sortedIndices: `[A]`: the row of each token's marks in turn, or with `dropAndPad` the token of
            each row.
        routingMapOptional: `[R, E]`, with `A / R` marks for every token. It is read only with
            `probsOptional` and without `dropAndPad`.
        probsOptional: `[R, E]`, of any floating type. Without them every weight is 1.
        dropAndPad: Whether each expert has `A / E` rows.
        restoreShapeOptional: R and H.
        unpermutedTokensOut: `[R, H]`, of the rows' dtype.
        outIndexOut: `[A]`: the rows of each token in turn. With `dropAndPad` that is a stable argsort
            of `sortedIndices`.
        permuteTokenIdOut: `[A]`: the token of each of those.
        permuteProbsOutOptional: `[A]`: the weight for each element of `sortedIndices`, of the dtype of
            `probsOptional`. Without those it is left alone.
    """
    _call("aclnnMoeTokenUnpermuteWithRoutingMap", (permutedTokens, sortedIndices, routingMapOptional, probsOptional, dropAndPad, restoreShapeOptional, unpermutedTokensOut, outIndexOut, permuteTokenIdOut, permuteProbsOutOptional), None)


def moe_token_unpermute_with_routing_map_grad(
    unpermutedTokensGrad: _Tensor,
    outIndex: _Tensor,
    permuteTokenId: _Tensor,
    *,
    routingMapOptional: _Tensor | None = None,
    permutedTokensOptional: _Tensor | None = None,
    probsOptional: _Tensor | None = None,
    dropAndPad: bool = False,
    restoreShapeOptional: Sequence[int] | None = None,
    permutedTokensGradOut: _Tensor,
    probsGradOutOptional: _Tensor | None = None,
) -> None:
    """The gradients of `aclnnMoeTokenUnpermuteWithRoutingMap`.

        permutedTokensGrad[r] = probs[token(r), expert(r)] * grad[token(r)]
        probsGrad[token(r), expert(r)] = dot(grad[token(r)], permutedTokens[r]), and 0 elsewhere

    Args:
        unpermutedTokensGrad: `[R, H]`.
        outIndex: `[A]`, from the forward pass. Without `dropAndPad`, it is the same as `sortedIndices`
            there.
        permuteTokenId: `[A]`, from the forward pass. It is read only with `dropAndPad`.
        routingMapOptional: As in the forward pass.
        permutedTokensOptional: Like their gradient. `probsOptional` needs them.
        probsOptional: As in the forward pass.
        dropAndPad: As in the forward pass.
        restoreShapeOptional: R and H.
        permutedTokensGradOut: `[A, H]`, of the gradient's dtype.
        probsGradOutOptional: `[R, E]`, of any floating type. Without `probsOptional` it is left alone.
    """
    _call("aclnnMoeTokenUnpermuteWithRoutingMapGrad", (unpermutedTokensGrad, outIndex, permuteTokenId, routingMapOptional, permutedTokensOptional, probsOptional, dropAndPad, restoreShapeOptional, permutedTokensGradOut, probsGradOutOptional), None)


def ffn(
    x: _Tensor,
    weight1: _Tensor,
    weight2: _Tensor,
    *,
    expertTokens: Sequence[int] | None = None,
    bias1: _Tensor | None = None,
    bias2: _Tensor | None = None,
    scale: _Tensor | None = None,
    offset: _Tensor | None = None,
    deqScale1: _Tensor | None = None,
    deqScale2: _Tensor | None = None,
    antiquantScale1: _Tensor | None = None,
    antiquantScale2: _Tensor | None = None,
    antiquantOffset1: _Tensor | None = None,
    antiquantOffset2: _Tensor | None = None,
    activation: str,
    innerPrecise: int = 0,
    y: _Tensor,
) -> None:
    """A feed-forward network, perhaps with experts that each own a run of the rows.

    With floats for x, a weight may be codes that stand for `(code + antiquantOffset) * antiquantScale`.
    Such a weight's elements, and the hidden row, may be rounded to x's dtype. Sums are always kept in f32
    or i32. `E?` is the axis of the experts, which is there exactly if their tokens are given.

        y = activation(x @ weight1 + bias1) @ weight2 + bias2
        for x of i8:
          h = activation((x @ weight1 + bias1) * deqScale1)
          y = (i8(h * scale + offset) @ weight2 + bias2) * deqScale2

    Args:
        x: `[..., K1]`, with M rows.
        weight1: `[E?, K1, N1]`, with any strides: of x's dtype, i8 or i4.
        weight2: `[E?, K2, K1]`, of the same dtype. K2 is N1, or half of it for a gated function.
        expertTokens: `[E]`: the rows of each expert, which add up to M.
        bias1: `[E?, N1]`: f16 for x of f16, f32 for bf16, i32 for i8.
        bias2: `[E?, K1]`, likewise.
        scale: For x of i8: `[1]`, `[E]` or `[E?, K2]`.
        offset: For x of i8: `[1]` or `[E]`.
        deqScale1: For x of i8: `[E?, N1]`. It is bf16 for y of bf16, and otherwise f32 or packed.
        deqScale2: `[E?, K1]`, likewise.
        antiquantScale1: `[E?, N1]`, or `[E?, Q, N1]` for Q equal runs of the weight's rows, of x's
            dtype.
        antiquantScale2: The same for `weight2`.
        antiquantOffset1: Like the first scales. It is added to the codes.
        antiquantOffset2: The same for `weight2`.
        activation: `gelu` is the tanh form, and `fastgelu` is `h * sigmoid(1.702 h)`. The gated ones
            multiply the first half of the hidden row by the gelu, silu or relu of its second half. One
            of "relu", "silu", "gelu", "fastgelu", "geglu", "swiglu", "reglu".
        innerPrecise: 0 or 1. It changes nothing.
        y: Of x's shape, and of its dtype unless that is i8. It may be x.
    """
    _call("aclnnFFN", (x, weight1, weight2, expertTokens, bias1, bias2, scale, offset, deqScale1, deqScale2, antiquantScale1, antiquantScale2, antiquantOffset1, antiquantOffset2, activation, innerPrecise, y), None)


def ffn_v2(
    x: _Tensor,
    weight1: _Tensor,
    weight2: _Tensor,
    *,
    expertTokens: Sequence[int] | None = None,
    bias1: _Tensor | None = None,
    bias2: _Tensor | None = None,
    scale: _Tensor | None = None,
    offset: _Tensor | None = None,
    deqScale1: _Tensor | None = None,
    deqScale2: _Tensor | None = None,
    antiquantScale1: _Tensor | None = None,
    antiquantScale2: _Tensor | None = None,
    antiquantOffset1: _Tensor | None = None,
    antiquantOffset2: _Tensor | None = None,
    activation: str,
    innerPrecise: int = 0,
    tokensIndexFlag: bool = False,
    y: _Tensor,
) -> None:
    """A feed-forward network, perhaps with experts that each own a run of the rows.

    With floats for x, a weight may be codes that stand for `(code + antiquantOffset) * antiquantScale`.
    Such a weight's elements, and the hidden row, may be rounded to x's dtype. Sums are always kept in f32
    or i32. `E?` is the axis of the experts, which is there exactly if their tokens are given.

        y = activation(x @ weight1 + bias1) @ weight2 + bias2
        for x of i8:
          h = activation((x @ weight1 + bias1) * deqScale1)
          y = (i8(h * scale + offset) @ weight2 + bias2) * deqScale2

    Args:
        x: `[..., K1]`, with M rows.
        weight1: `[E?, K1, N1]`, with any strides: of x's dtype, i8 or i4.
        weight2: `[E?, K2, K1]`, of the same dtype. K2 is N1, or half of it for a gated function.
        expertTokens: `[E]`: the rows of each expert, which add up to M.
        bias1: `[E?, N1]`: f16 for x of f16, f32 for bf16, i32 for i8.
        bias2: `[E?, K1]`, likewise.
        scale: For x of i8: `[1]`, `[E]` or `[E?, K2]`.
        offset: For x of i8: `[1]` or `[E]`.
        deqScale1: For x of i8: `[E?, N1]`. It is bf16 for y of bf16, and otherwise f32 or packed.
        deqScale2: `[E?, K1]`, likewise.
        antiquantScale1: `[E?, N1]`, or `[E?, Q, N1]` for Q equal runs of the weight's rows, of x's
            dtype.
        antiquantScale2: The same for `weight2`.
        antiquantOffset1: Like the first scales. It is added to the codes.
        antiquantOffset2: The same for `weight2`.
        activation: `gelu` is the tanh form, and `fastgelu` is `h * sigmoid(1.702 h)`. The gated ones
            multiply the first half of the hidden row by the gelu, silu or relu of its second half. One
            of "relu", "silu", "gelu", "fastgelu", "geglu", "swiglu", "reglu".
        innerPrecise: 0 or 1. It changes nothing.
        tokensIndexFlag: Whether the experts' tokens are cumulative ends instead of counts.
        y: Of x's shape, and of its dtype unless that is i8. It may be x.
    """
    _call("aclnnFFNV2", (x, weight1, weight2, expertTokens, bias1, bias2, scale, offset, deqScale1, deqScale2, antiquantScale1, antiquantScale2, antiquantOffset1, antiquantOffset2, activation, innerPrecise, tokensIndexFlag, y), None)


def ffn_v3(
    x: _Tensor,
    weight1: _Tensor,
    weight2: _Tensor,
    *,
    expertTokensOptional: _Tensor | None = None,
    bias1Optional: _Tensor | None = None,
    bias2Optional: _Tensor | None = None,
    scaleOptional: _Tensor | None = None,
    offsetOptional: _Tensor | None = None,
    deqScale1Optional: _Tensor | None = None,
    deqScale2Optional: _Tensor | None = None,
    antiquantScale1Optional: _Tensor | None = None,
    antiquantScale2Optional: _Tensor | None = None,
    antiquantOffset1Optional: _Tensor | None = None,
    antiquantOffset2Optional: _Tensor | None = None,
    activation: str,
    innerPrecise: int = 0,
    tokensIndexFlag: bool = False,
    y: _Tensor,
) -> None:
    """A feed-forward network, perhaps with experts that each own a run of the rows.

    With floats for x, a weight may be codes that stand for `(code + antiquantOffset) * antiquantScale`.
    Such a weight's elements, and the hidden row, may be rounded to x's dtype. Sums are always kept in f32
    or i32. `E?` is the axis of the experts, which is there exactly if their tokens are given.

        y = activation(x @ weight1 + bias1) @ weight2 + bias2
        for x of i8:
          h = activation((x @ weight1 + bias1) * deqScale1)
          y = (i8(h * scale + offset) @ weight2 + bias2) * deqScale2

    Args:
        x: `[..., K1]`, with M rows.
        weight1: `[E?, K1, N1]`, with any strides: of x's dtype, i8 or i4.
        weight2: `[E?, K2, K1]`, of the same dtype. K2 is N1, or half of it for a gated function.
        expertTokensOptional: `[E]`: the rows of each expert, which add up to M.
        bias1Optional: `[E?, N1]`: f16 for x of f16, f32 for bf16, i32 for i8.
        bias2Optional: `[E?, K1]`, likewise.
        scaleOptional: For x of i8: `[1]`, `[E]` or `[E?, K2]`.
        offsetOptional: For x of i8: `[1]` or `[E]`.
        deqScale1Optional: For x of i8: `[E?, N1]`. It is bf16 for y of bf16, and otherwise f32 or
            packed.
        deqScale2Optional: `[E?, K1]`, likewise.
        antiquantScale1Optional: `[E?, N1]`, or `[E?, Q, N1]` for Q equal runs of the weight's rows, of
            x's dtype.
        antiquantScale2Optional: The same for `weight2`.
        antiquantOffset1Optional: Like the first scales. It is added to the codes.
        antiquantOffset2Optional: The same for `weight2`.
        activation: `gelu` is the tanh form, and `fastgelu` is `h * sigmoid(1.702 h)`. The gated ones
            multiply the first half of the hidden row by the gelu, silu or relu of its second half. One
            of "relu", "silu", "gelu", "fastgelu", "geglu", "swiglu", "reglu".
        innerPrecise: 0 or 1. It changes nothing.
        tokensIndexFlag: Whether the experts' tokens are cumulative ends instead of counts.
        y: Of x's shape, and of its dtype unless that is i8. It may be x.
    """
    _call("aclnnFFNV3", (x, weight1, weight2, expertTokensOptional, bias1Optional, bias2Optional, scaleOptional, offsetOptional, deqScale1Optional, deqScale2Optional, antiquantScale1Optional, antiquantScale2Optional, antiquantOffset1Optional, antiquantOffset2Optional, activation, innerPrecise, tokensIndexFlag, y), None)


def grouped_matmul_v4(
    x: Sequence[_Tensor],
    weight: Sequence[_Tensor],
    *,
    biasOptional: Sequence[_Tensor] | None = None,
    scaleOptional: Sequence[_Tensor] | None = None,
    offsetOptional: Sequence[_Tensor] | None = None,
    antiquantScaleOptional: Sequence[_Tensor] | None = None,
    antiquantOffsetOptional: Sequence[_Tensor] | None = None,
    perTokenScaleOptional: Sequence[_Tensor] | None = None,
    groupListOptional: _Tensor | None = None,
    activationInputOptional: Sequence[_Tensor] | None = None,
    activationQuantScaleOptional: Sequence[_Tensor] | None = None,
    activationQuantOffsetOptional: Sequence[_Tensor] | None = None,
    splitItem: int,
    groupType: int,
    groupListType: int = 0,
    actType: int = 0,
    out: Sequence[_Tensor],
    activationFeatureOutOptional: Sequence[_Tensor] | None = None,
    dynQuantScaleOutOptional: Sequence[_Tensor] | None = None,
) -> None:
    """Many matrix products in one call.

    A list with something for each group mirrors the weights: one tensor with the axis G in front, or G
    tensors without it (`G?`). With floats for x, a weight may be codes that stand for `(code +
    antiquantOffset) * antiquantScale`, which may be rounded to x's dtype. Rows that `groupListOptional`
    does not cover are not written.

    | `groupType` | x | weight | out | `groupListOptional` |
    |---|---|---|---|---|
    | -1 | G of `[..., K]` | G of `[K, N]` | G of `[..., N]` | null |
    | 0 | `[M, K]` | `[G, K, N]`, or G of `[K, N]` | `[M, N]` | cuts M |
    | 0 | G of `[rows, K]` | G of `[K, N]` | `[all rows, N]` | null, or agrees |
    | 2 | `[M, K]` | `[K, N]` | `[G, M, N]` | cuts K |
    | 2 | `[M, K]` | G of `[part of K, N]` | G of `[M, N]` | null |

        out = x @ weight + bias
        for x of i8, into f16 or bf16: activation((x @ weight + bias) * scale * perTokenScale)
        into i8: i8((x @ weight + bias) * scale + its packed offset)
        into i32: x @ weight + bias
        for x of i8 and a weight of i4: activation(((x - 8) @ (weight * scale) + bias) * perTokenScale)

    Args:
        x: The rows.
        weight: With any strides: of x's dtype, i8 or i4. An element of i32 holds eight of i4.
        biasOptional: `[G?, N]`: of x's dtype, f32 for bf16, or i32 for i8. A floating one for i8 is
            added after the scales. For i8 times i4 it is f32.
        scaleOptional: For x of i8: `[G?, N]`. It is f32 for f16, bf16 or f32 for bf16, packed for i8,
            and null for i32. For a weight of i4 it may be `[G?, Q, N]` too, and has an f32 in the low
            half of each word.
        offsetOptional: Null.
        antiquantScaleOptional: `[G?, N]`, or `[G?, Q, N]` for Q equal runs of the weight's rows, of x's
            dtype.
        antiquantOffsetOptional: Like those scales. It is added to the codes.
        perTokenScaleOptional: For x of i8 into f16 or bf16: one tensor, with a number for each row of
            all groups.
        groupListOptional: `[G]`, or `[G, 2]` for pairs.
        activationInputOptional: Null.
        activationQuantScaleOptional: Null.
        activationQuantOffsetOptional: Null.
        splitItem: Whether `out` has a tensor for each group (0 or 1), or one for all (2 or 3).
        groupType: Whether the groups cut nothing (-1), M (0) or K (2).
        groupListType: Whether the list has cumulative ends (0), sizes (1), or pairs of a group and its
            size (2).
        actType: For x of i8 into f16 or bf16: none (0), relu, gelu by tanh, gelu by erf, fastgelu or
            silu (5).
        out: Of x's dtype, unless that is i8.
        activationFeatureOutOptional: Null.
        dynQuantScaleOutOptional: Null.
    """
    _call("aclnnGroupedMatmulV4", (x, weight, biasOptional, scaleOptional, offsetOptional, antiquantScaleOptional, antiquantOffsetOptional, perTokenScaleOptional, groupListOptional, activationInputOptional, activationQuantScaleOptional, activationQuantOffsetOptional, splitItem, groupType, groupListType, actType, out, activationFeatureOutOptional, dynQuantScaleOutOptional), None)


def grouped_matmul_v5(
    x: Sequence[_Tensor],
    weight: Sequence[_Tensor],
    *,
    biasOptional: Sequence[_Tensor] | None = None,
    scaleOptional: Sequence[_Tensor] | None = None,
    offsetOptional: Sequence[_Tensor] | None = None,
    antiquantScaleOptional: Sequence[_Tensor] | None = None,
    antiquantOffsetOptional: Sequence[_Tensor] | None = None,
    perTokenScaleOptional: Sequence[_Tensor] | None = None,
    groupListOptional: _Tensor | None = None,
    activationInputOptional: Sequence[_Tensor] | None = None,
    activationQuantScaleOptional: Sequence[_Tensor] | None = None,
    activationQuantOffsetOptional: Sequence[_Tensor] | None = None,
    splitItem: int,
    groupType: int,
    groupListType: int = 0,
    actType: int = 0,
    tuningConfigOptional: Sequence[int] | None = None,
    out: Sequence[_Tensor],
    activationFeatureOutOptional: Sequence[_Tensor] | None = None,
    dynQuantScaleOutOptional: Sequence[_Tensor] | None = None,
) -> None:
    """Many matrix products in one call.

    A list with something for each group mirrors the weights: one tensor with the axis G in front, or G
    tensors without it (`G?`). With floats for x, a weight may be codes that stand for `(code +
    antiquantOffset) * antiquantScale`, which may be rounded to x's dtype. Rows that `groupListOptional`
    does not cover are not written.

    | `groupType` | x | weight | out | `groupListOptional` |
    |---|---|---|---|---|
    | -1 | G of `[..., K]` | G of `[K, N]` | G of `[..., N]` | null |
    | 0 | `[M, K]` | `[G, K, N]`, or G of `[K, N]` | `[M, N]` | cuts M |
    | 0 | G of `[rows, K]` | G of `[K, N]` | `[all rows, N]` | null, or agrees |
    | 2 | `[M, K]` | `[K, N]` | `[G, M, N]` | cuts K |
    | 2 | `[M, K]` | G of `[part of K, N]` | G of `[M, N]` | null |

        out = x @ weight + bias
        for x of i8, into f16 or bf16: activation((x @ weight + bias) * scale * perTokenScale)
        into i8: i8((x @ weight + bias) * scale + its packed offset)
        into i32: x @ weight + bias
        for x of i8 and a weight of i4: activation(((x - 8) @ (weight * scale) + bias) * perTokenScale)

    Args:
        x: The rows.
        weight: With any strides: of x's dtype, i8 or i4. An element of i32 holds eight of i4.
        biasOptional: `[G?, N]`: of x's dtype, f32 for bf16, or i32 for i8. A floating one for i8 is
            added after the scales. For i8 times i4 it is f32.
        scaleOptional: For x of i8: `[G?, N]`. It is f32 for f16, bf16 or f32 for bf16, packed for i8,
            and null for i32. For a weight of i4 it may be `[G?, Q, N]` too, and has an f32 in the low
            half of each word.
        offsetOptional: Null.
        antiquantScaleOptional: `[G?, N]`, or `[G?, Q, N]` for Q equal runs of the weight's rows, of x's
            dtype.
        antiquantOffsetOptional: Like those scales. It is added to the codes.
        perTokenScaleOptional: For x of i8 into f16 or bf16: one tensor, with a number for each row of
            all groups.
        groupListOptional: `[G]`, or `[G, 2]` for pairs.
        activationInputOptional: Null.
        activationQuantScaleOptional: Null.
        activationQuantOffsetOptional: Null.
        splitItem: Whether `out` has a tensor for each group (0 or 1), or one for all (2 or 3).
        groupType: Whether the groups cut nothing (-1), M (0) or K (2).
        groupListType: Whether the list has cumulative ends (0), sizes (1), or pairs of a group and its
            size (2).
        actType: For x of i8 into f16 or bf16: none (0), relu, gelu by tanh, gelu by erf, fastgelu or
            silu (5).
        tuningConfigOptional: A hint, which is not needed.
        out: Of x's dtype, unless that is i8.
        activationFeatureOutOptional: Null.
        dynQuantScaleOutOptional: Null.
    """
    _call("aclnnGroupedMatmulV5", (x, weight, biasOptional, scaleOptional, offsetOptional, antiquantScaleOptional, antiquantOffsetOptional, perTokenScaleOptional, groupListOptional, activationInputOptional, activationQuantScaleOptional, activationQuantOffsetOptional, splitItem, groupType, groupListType, actType, tuningConfigOptional, out, activationFeatureOutOptional, dynQuantScaleOutOptional), None)


def grouped_matmul_swiglu_quant(
    x: _Tensor,
    weight: _Tensor,
    *,
    bias: _Tensor | None = None,
    offset: _Tensor | None = None,
    weightScale: _Tensor,
    xScale: _Tensor,
    groupList: _Tensor,
    output: _Tensor,
    outputScale: _Tensor,
    outputOffset: _Tensor | None = None,
) -> None:
    """A grouped product of integers, a SwiGLU of its result, and a new quantisation of each row.

    Rows past the last group are not written.

        gate, up = split((x @ weight[g]) * xScale * weightScale[g])
        s = silu(gate) * up
        outputScale = max(abs(s)) / 127
        output = i8(s / outputScale)

    Args:
        x: `[M, K]`.
        weight: `[G, K, N]` with N even, or as `FRACTAL_NZ` stores it, `[G, N / 32, K / 16, 16, 32]`.
        bias: Null.
        offset: Null.
        weightScale: `[G, N]`.
        xScale: `[M]`.
        groupList: `[G]`: cumulative ends.
        output: `[M, N / 2]`.
        outputScale: `[M]`.
        outputOffset: Null.
    """
    _call("aclnnGroupedMatmulSwigluQuant", (x, weight, bias, offset, weightScale, xScale, groupList, output, outputScale, outputOffset), None)


def grouped_matmul_finalize_routing_v2(
    x: _Tensor,
    weight: _Tensor,
    scale: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    offsetOptional: _Tensor | None = None,
    antiquantScaleOptional: _Tensor | None = None,
    antiquantOffsetOptional: _Tensor | None = None,
    perTokenScaleOptional: _Tensor | None = None,
    groupList: _Tensor,
    sharedInputOptional: _Tensor | None = None,
    logit: _Tensor,
    rowIndex: _Tensor,
    dtype: int = 0,
    sharedInputWeight: float = 1.0,
    sharedInputOffset: int = 0,
    transposeX: bool = False,
    transposeW: bool = False,
    groupListType: int = 1,
    out: _Tensor,
) -> None:
    """A grouped product of integers, whose rows are weighted and added up for their tokens.

    A token's sum is kept in f32, in the order of the rows. Rows past the last group do not count, and neither do
    their indices. Every version takes weights in either format.

        c[m] = (x[m] @ weight[g]) * scale[g] * perTokenScale[m]
        for i4: c[m] = ((x[m] - 8) @ (weight[g] * scale[g]) + bias[g] + sum(x[m]) * offset[g]) * perTokenScale[m]
        out = 0
        out[sharedInputOffset + i] += sharedInputWeight * sharedInput[i]
        out[rowIndex[m]] += logit[m] * c[m]

    Args:
        x: `[M, K]`.
        weight: `[G, K, N]` of i8, which may be `FRACTAL_NZ`, or of i4. An element of i32 holds eight of
            i4.
        scale: `[G, N]` or `[G, 1, N]`. For i4 it has an f32 in the low half of each word, and may be
            `[G, Q, N]` for Q equal runs of K.
        biasOptional: For i4: `[G, N]`.
        offsetOptional: For i4: `[G, N]` or `[G, 1, N]`.
        antiquantScaleOptional: Null.
        antiquantOffsetOptional: Null.
        perTokenScaleOptional: `[M]`.
        groupList: `[G]`.
        sharedInputOptional: `[Bs, N]`: the results of shared experts, for some consecutive tokens.
        logit: `[M]`: the weight of each row.
        rowIndex: `[M]`: the token of each row.
        dtype: 0, for an output of f32.
        sharedInputWeight: The factor of the shared results.
        sharedInputOffset: Their first token.
        transposeX: False.
        transposeW: False. The weight may have any strides.
        groupListType: Whether the list has cumulative ends (0) or sizes (1).
        out: `[B, N]`.
    """
    _call("aclnnGroupedMatmulFinalizeRoutingV2", (x, weight, scale, biasOptional, offsetOptional, antiquantScaleOptional, antiquantOffsetOptional, perTokenScaleOptional, groupList, sharedInputOptional, logit, rowIndex, dtype, sharedInputWeight, sharedInputOffset, transposeX, transposeW, groupListType, out), None)


def grouped_matmul_finalize_routing_v3(
    x: _Tensor,
    weight: _Tensor,
    scale: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    offsetOptional: _Tensor | None = None,
    antiquantScaleOptional: _Tensor | None = None,
    antiquantOffsetOptional: _Tensor | None = None,
    perTokenScaleOptional: _Tensor | None = None,
    groupList: _Tensor,
    sharedInputOptional: _Tensor | None = None,
    logit: _Tensor,
    rowIndex: _Tensor,
    dtype: int = 0,
    sharedInputWeight: float = 1.0,
    sharedInputOffset: int = 0,
    transposeX: bool = False,
    transposeW: bool = False,
    groupListType: int = 1,
    tuningConfigOptional: Sequence[int] | None = None,
    out: _Tensor,
) -> None:
    """A grouped product of integers, whose rows are weighted and added up for their tokens.

    A token's sum is kept in f32, in the order of the rows. Rows past the last group do not count, and neither do
    their indices. Every version takes weights in either format.

        c[m] = (x[m] @ weight[g]) * scale[g] * perTokenScale[m]
        for i4: c[m] = ((x[m] - 8) @ (weight[g] * scale[g]) + bias[g] + sum(x[m]) * offset[g]) * perTokenScale[m]
        out = 0
        out[sharedInputOffset + i] += sharedInputWeight * sharedInput[i]
        out[rowIndex[m]] += logit[m] * c[m]

    Args:
        x: `[M, K]`.
        weight: `[G, K, N]` of i8, which may be `FRACTAL_NZ`, or of i4. An element of i32 holds eight of
            i4.
        scale: `[G, N]` or `[G, 1, N]`. For i4 it has an f32 in the low half of each word, and may be
            `[G, Q, N]` for Q equal runs of K.
        biasOptional: For i4: `[G, N]`.
        offsetOptional: For i4: `[G, N]` or `[G, 1, N]`.
        antiquantScaleOptional: Null.
        antiquantOffsetOptional: Null.
        perTokenScaleOptional: `[M]`.
        groupList: `[G]`.
        sharedInputOptional: `[Bs, N]`: the results of shared experts, for some consecutive tokens.
        logit: `[M]`: the weight of each row.
        rowIndex: `[M]`: the token of each row.
        dtype: 0, for an output of f32.
        sharedInputWeight: The factor of the shared results.
        sharedInputOffset: Their first token.
        transposeX: False.
        transposeW: False. The weight may have any strides.
        groupListType: Whether the list has cumulative ends (0) or sizes (1).
        tuningConfigOptional: A hint, which is not needed.
        out: `[B, N]`.
    """
    _call("aclnnGroupedMatmulFinalizeRoutingV3", (x, weight, scale, biasOptional, offsetOptional, antiquantScaleOptional, antiquantOffsetOptional, perTokenScaleOptional, groupList, sharedInputOptional, logit, rowIndex, dtype, sharedInputWeight, sharedInputOffset, transposeX, transposeW, groupListType, tuningConfigOptional, out), None)


def grouped_matmul_finalize_routing_weight_nz(
    x: _Tensor,
    weight: _Tensor,
    scale: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    perTokenScaleOptional: _Tensor | None = None,
    groupList: _Tensor,
    sharedInputOptional: _Tensor | None = None,
    logit: _Tensor,
    rowIndex: _Tensor,
    dtype: int = 0,
    sharedInputWeight: float = 1.0,
    sharedInputOffset: int = 0,
    transposeX: bool = False,
    transposeW: bool = False,
    groupListType: int = 1,
    out: _Tensor,
) -> None:
    """A grouped product of integers, whose rows are weighted and added up for their tokens.

    A token's sum is kept in f32, in the order of the rows. Rows past the last group do not count, and neither do
    their indices. Every version takes weights in either format.

        c[m] = (x[m] @ weight[g]) * scale[g] * perTokenScale[m]
        for i4: c[m] = ((x[m] - 8) @ (weight[g] * scale[g]) + bias[g] + sum(x[m]) * offset[g]) * perTokenScale[m]
        out = 0
        out[sharedInputOffset + i] += sharedInputWeight * sharedInput[i]
        out[rowIndex[m]] += logit[m] * c[m]

    Args:
        x: `[M, K]`.
        weight: `[G, K, N]` of i8, which may be `FRACTAL_NZ`, or of i4. An element of i32 holds eight of
            i4.
        scale: `[G, N]` or `[G, 1, N]`. For i4 it has an f32 in the low half of each word, and may be
            `[G, Q, N]` for Q equal runs of K.
        biasOptional: For i4: `[G, N]`.
        perTokenScaleOptional: `[M]`.
        groupList: `[G]`.
        sharedInputOptional: `[Bs, N]`: the results of shared experts, for some consecutive tokens.
        logit: `[M]`: the weight of each row.
        rowIndex: `[M]`: the token of each row.
        dtype: 0, for an output of f32.
        sharedInputWeight: The factor of the shared results.
        sharedInputOffset: Their first token.
        transposeX: False.
        transposeW: False. The weight may have any strides.
        groupListType: Whether the list has cumulative ends (0) or sizes (1).
        out: `[B, N]`.
    """
    _call("aclnnGroupedMatmulFinalizeRoutingWeightNz", (x, weight, scale, biasOptional, perTokenScaleOptional, groupList, sharedInputOptional, logit, rowIndex, dtype, sharedInputWeight, sharedInputOffset, transposeX, transposeW, groupListType, out), None)


def grouped_matmul_finalize_routing_weight_nz_v2(
    x: _Tensor,
    weight: _Tensor,
    scale: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    offsetOptional: _Tensor | None = None,
    antiquantScaleOptional: _Tensor | None = None,
    antiquantOffsetOptional: _Tensor | None = None,
    perTokenScaleOptional: _Tensor | None = None,
    groupList: _Tensor,
    sharedInputOptional: _Tensor | None = None,
    logit: _Tensor,
    rowIndex: _Tensor,
    dtype: int = 0,
    sharedInputWeight: float = 1.0,
    sharedInputOffset: int = 0,
    transposeX: bool = False,
    transposeW: bool = False,
    groupListType: int = 1,
    tuningConfigOptional: Sequence[int] | None = None,
    out: _Tensor,
) -> None:
    """A grouped product of integers, whose rows are weighted and added up for their tokens.

    A token's sum is kept in f32, in the order of the rows. Rows past the last group do not count, and neither do
    their indices. Every version takes weights in either format.

        c[m] = (x[m] @ weight[g]) * scale[g] * perTokenScale[m]
        for i4: c[m] = ((x[m] - 8) @ (weight[g] * scale[g]) + bias[g] + sum(x[m]) * offset[g]) * perTokenScale[m]
        out = 0
        out[sharedInputOffset + i] += sharedInputWeight * sharedInput[i]
        out[rowIndex[m]] += logit[m] * c[m]

    Args:
        x: `[M, K]`.
        weight: `[G, K, N]` of i8, which may be `FRACTAL_NZ`, or of i4. An element of i32 holds eight of
            i4.
        scale: `[G, N]` or `[G, 1, N]`. For i4 it has an f32 in the low half of each word, and may be
            `[G, Q, N]` for Q equal runs of K.
        biasOptional: For i4: `[G, N]`.
        offsetOptional: For i4: `[G, N]` or `[G, 1, N]`.
        antiquantScaleOptional: Null.
        antiquantOffsetOptional: Null.
        perTokenScaleOptional: `[M]`.
        groupList: `[G]`.
        sharedInputOptional: `[Bs, N]`: the results of shared experts, for some consecutive tokens.
        logit: `[M]`: the weight of each row.
        rowIndex: `[M]`: the token of each row.
        dtype: 0, for an output of f32.
        sharedInputWeight: The factor of the shared results.
        sharedInputOffset: Their first token.
        transposeX: False.
        transposeW: False. The weight may have any strides.
        groupListType: Whether the list has cumulative ends (0) or sizes (1).
        tuningConfigOptional: A hint, which is not needed.
        out: `[B, N]`.
    """
    _call("aclnnGroupedMatmulFinalizeRoutingWeightNzV2", (x, weight, scale, biasOptional, offsetOptional, antiquantScaleOptional, antiquantOffsetOptional, perTokenScaleOptional, groupList, sharedInputOptional, logit, rowIndex, dtype, sharedInputWeight, sharedInputOffset, transposeX, transposeW, groupListType, tuningConfigOptional, out), None)


def grouped_matmul_add(
    x: _Tensor,
    weight: _Tensor,
    groupList: _Tensor,
    yRef: _Tensor,
    *,
    transposeX: bool = True,
    transposeWeight: bool = False,
    groupType: int = 2,
) -> None:
    """Adds a weight's gradient for each group of rows to what is there.

        yRef[g] += x[rows of g]^T @ weight[rows of g]

    Args:
        x: `[K, M]`.
        weight: `[K, N]`, of x's dtype.
        groupList: `[G]`: cumulative ends along K.
        yRef: `[G, M, N]` or `[G * M, N]`.
        transposeX: True.
        transposeWeight: False.
        groupType: 2.
    """
    _call("aclnnGroupedMatmulAdd", (x, weight, groupList, yRef, transposeX, transposeWeight, groupType), None)


def flash_attention_score(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    realShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    prefixOptional: Sequence[int] | None = None,
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    softmaxMaxOut: _Tensor,
    softmaxSumOut: _Tensor,
    softmaxOutOut: _Tensor | None = None,
    attentionOutOut: _Tensor,
) -> None:
    """Attention for training, which keeps the statistics of its softmax for the backward pass.

    Nothing scales the scores but `scaleValue`. The probabilities may be rounded to the query's dtype. A
    query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics. With
    `d = Skv - Sq`, query i sees key j if there is no mask, and otherwise:

    | `sparseMode` | If | The mask is |
    |---|---|---|
    | 0 | the mask is 0, and `i - preTokens <= j <= i + nextTokens` | full |
    | 1 | the mask is 0 | full |
    | 2 | `j <= i` | `[2048, 2048]`, or empty; not read |
    | 3 | `j <= i + d` | as for 2 |
    | 4 | `i + d - preTokens <= j <= i + d + nextTokens` | as for 2 |
    | 5 | the mask is 0, and `j <= i + d` or `j < prefix[b]` | full |
    | 6 | `j <= i + d` or `j < prefix[b]` | `[3072, 2048]`, or empty; not read |
    | 7 | as for 4 in the last sequence that has queries, and as for 3 in the others | as for 2 |
    | 8 | as for 4 in the first sequence that has queries, and as for 2 in the others | as for 2 |

    The pse has one of three forms:

    | Form | Shape | `pse[i, j]` is |
    |---|---|---|
    | Full | `[B or 1, N, Sq or 1, Skv]` | that element |
    | ALiBi's last rows | `[B or 1, N, 1024, S]` | `j - i + S - 1` of the last row |
    | Slopes of f32 | `[N]` or `[B, N]` | `-slope * abs(i + qStartIdx - j - kvStartIdx)` |

    The second needs a causal rule and an Sq of Skv. Packed sequences take no other, with an S of at least the
    longest length, and S rows if that is fewer. Slopes go with `pseType` 2, or with 3, which takes the square
    root of the distance.

        P = softmax((query @ key^T + pse) * scaleValue)
        out = (P * dropMask / keepProb) @ value

    Args:
        query: As the layout says.
        key: Of the query's dtype, with a number of heads that divides N.
        value: Like the keys, with Dv for D.
        realShiftOptional: The pse. Unless it is slopes, it has the query's dtype.
        dropMaskOptional: A bit for each sequence, head, query and key, from the lowest of each byte. 1
            keeps the probability.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: Not 0 where a key is hidden. A full one is `[Sq, Skv]` or `[B or 1, N or 1,
            Sq, Skv]`, and for packed sequences `[longest Sq, longest Skv]`. If that is empty, there is
            no mask.
        prefixOptional: `[B]`. Only sparse modes 5 and 6 with a mask read it.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: For sparse modes 0, 4, 7 and 8.
        nextTokens: For sparse modes 0, 4, 7 and 8.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: 0 to 6; for packed sequences, 0 to 4 or 6 to 8.
        softmaxMaxOut: `[B, N, Sq, 8]`: each query's greatest score, eight times. For packed sequences
            the shape is `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]` for each.
        softmaxSumOut: Likewise: the sum of `exp(score - greatest)`, before dropout.
        softmaxOutOut: Null or empty.
        attentionOutOut: Like the query, with Dv for D.
    """
    _call("aclnnFlashAttentionScore", (query, key, value, realShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, prefixOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, softmaxMaxOut, softmaxSumOut, softmaxOutOut, attentionOutOut), None)


def flash_attention_score_v2(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    realShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    prefixOptional: Sequence[int] | None = None,
    qStartIdxOptional: Sequence[int] | None = None,
    kvStartIdxOptional: Sequence[int] | None = None,
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    pseType: int = 1,
    softmaxMaxOut: _Tensor,
    softmaxSumOut: _Tensor,
    softmaxOutOut: _Tensor | None = None,
    attentionOutOut: _Tensor,
) -> None:
    """Attention for training, which keeps the statistics of its softmax for the backward pass.

    Nothing scales the scores but `scaleValue`. The probabilities may be rounded to the query's dtype. A
    query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics. With
    `d = Skv - Sq`, query i sees key j if there is no mask, and otherwise:

    | `sparseMode` | If | The mask is |
    |---|---|---|
    | 0 | the mask is 0, and `i - preTokens <= j <= i + nextTokens` | full |
    | 1 | the mask is 0 | full |
    | 2 | `j <= i` | `[2048, 2048]`, or empty; not read |
    | 3 | `j <= i + d` | as for 2 |
    | 4 | `i + d - preTokens <= j <= i + d + nextTokens` | as for 2 |
    | 5 | the mask is 0, and `j <= i + d` or `j < prefix[b]` | full |
    | 6 | `j <= i + d` or `j < prefix[b]` | `[3072, 2048]`, or empty; not read |
    | 7 | as for 4 in the last sequence that has queries, and as for 3 in the others | as for 2 |
    | 8 | as for 4 in the first sequence that has queries, and as for 2 in the others | as for 2 |

    The pse has one of three forms:

    | Form | Shape | `pse[i, j]` is |
    |---|---|---|
    | Full | `[B or 1, N, Sq or 1, Skv]` | that element |
    | ALiBi's last rows | `[B or 1, N, 1024, S]` | `j - i + S - 1` of the last row |
    | Slopes of f32 | `[N]` or `[B, N]` | `-slope * abs(i + qStartIdx - j - kvStartIdx)` |

    The second needs a causal rule and an Sq of Skv. Packed sequences take no other, with an S of at least the
    longest length, and S rows if that is fewer. Slopes go with `pseType` 2, or with 3, which takes the square
    root of the distance.

        P = softmax((query @ key^T + pse) * scaleValue)
        out = (P * dropMask / keepProb) @ value

    Args:
        query: As the layout says.
        key: Of the query's dtype, with a number of heads that divides N.
        value: Like the keys, with Dv for D.
        realShiftOptional: The pse. Unless it is slopes, it has the query's dtype.
        dropMaskOptional: A bit for each sequence, head, query and key, from the lowest of each byte. 1
            keeps the probability.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: Not 0 where a key is hidden. A full one is `[Sq, Skv]` or `[B or 1, N or 1,
            Sq, Skv]`, and for packed sequences `[longest Sq, longest Skv]`. If that is empty, there is
            no mask.
        prefixOptional: `[B]`. Only sparse modes 5 and 6 with a mask read it.
        qStartIdxOptional: One number, by default 0: the position of the first query. Only slopes read
            it.
        kvStartIdxOptional: Likewise for the first key.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: For sparse modes 0, 4, 7 and 8.
        nextTokens: For sparse modes 0, 4, 7 and 8.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: 0 to 6; for packed sequences, 0 to 4 or 6 to 8.
        pseType: The pse is added before the scores are scaled (1), or after (0, and for slopes 2 and
            3).
        softmaxMaxOut: `[B, N, Sq, 8]`: each query's greatest score, eight times. For packed sequences
            the shape is `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]` for each.
        softmaxSumOut: Likewise: the sum of `exp(score - greatest)`, before dropout.
        softmaxOutOut: Null or empty.
        attentionOutOut: Like the query, with Dv for D.
    """
    _call("aclnnFlashAttentionScoreV2", (query, key, value, realShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, prefixOptional, qStartIdxOptional, kvStartIdxOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, pseType, softmaxMaxOut, softmaxSumOut, softmaxOutOut, attentionOutOut), None)


def flash_attention_var_len_score(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    realShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    prefixOptional: Sequence[int] | None = None,
    actualSeqQLenOptional: Sequence[int],
    actualSeqKvLenOptional: Sequence[int],
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    softmaxMaxOut: _Tensor,
    softmaxSumOut: _Tensor,
    softmaxOutOut: _Tensor | None = None,
    attentionOutOut: _Tensor,
) -> None:
    """Attention for training, which keeps the statistics of its softmax for the backward pass.

    Nothing scales the scores but `scaleValue`. The probabilities may be rounded to the query's dtype. A
    query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics. With
    `d = Skv - Sq`, query i sees key j if there is no mask, and otherwise:

    | `sparseMode` | If | The mask is |
    |---|---|---|
    | 0 | the mask is 0, and `i - preTokens <= j <= i + nextTokens` | full |
    | 1 | the mask is 0 | full |
    | 2 | `j <= i` | `[2048, 2048]`, or empty; not read |
    | 3 | `j <= i + d` | as for 2 |
    | 4 | `i + d - preTokens <= j <= i + d + nextTokens` | as for 2 |
    | 5 | the mask is 0, and `j <= i + d` or `j < prefix[b]` | full |
    | 6 | `j <= i + d` or `j < prefix[b]` | `[3072, 2048]`, or empty; not read |
    | 7 | as for 4 in the last sequence that has queries, and as for 3 in the others | as for 2 |
    | 8 | as for 4 in the first sequence that has queries, and as for 2 in the others | as for 2 |

    The pse has one of three forms:

    | Form | Shape | `pse[i, j]` is |
    |---|---|---|
    | Full | `[B or 1, N, Sq or 1, Skv]` | that element |
    | ALiBi's last rows | `[B or 1, N, 1024, S]` | `j - i + S - 1` of the last row |
    | Slopes of f32 | `[N]` or `[B, N]` | `-slope * abs(i + qStartIdx - j - kvStartIdx)` |

    The second needs a causal rule and an Sq of Skv. Packed sequences take no other, with an S of at least the
    longest length, and S rows if that is fewer. Slopes go with `pseType` 2, or with 3, which takes the square
    root of the distance.

    The sequences lie end to end. One that has no keys gets zeros as its statistics.

        P = softmax((query @ key^T + pse) * scaleValue)
        out = (P * dropMask / keepProb) @ value

    Args:
        query: As the layout says.
        key: Of the query's dtype, with a number of heads that divides N.
        value: Like the keys, with Dv for D.
        realShiftOptional: The pse. Unless it is slopes, it has the query's dtype.
        dropMaskOptional: A bit for each sequence, head, query and key, from the lowest of each byte. 1
            keeps the probability.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: Not 0 where a key is hidden. A full one is `[Sq, Skv]` or `[B or 1, N or 1,
            Sq, Skv]`, and for packed sequences `[longest Sq, longest Skv]`. If that is empty, there is
            no mask.
        prefixOptional: `[B]`. Only sparse modes 5 and 6 with a mask read it.
        actualSeqQLenOptional: Where each sequence's queries end. Zeros at the end of both lists are
            sequences that take no part.
        actualSeqKvLenOptional: Where each sequence's keys end.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: For sparse modes 0, 4, 7 and 8.
        nextTokens: For sparse modes 0, 4, 7 and 8.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: 0 to 6; for packed sequences, 0 to 4 or 6 to 8.
        softmaxMaxOut: `[B, N, Sq, 8]`: each query's greatest score, eight times. For packed sequences
            the shape is `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]` for each.
        softmaxSumOut: Likewise: the sum of `exp(score - greatest)`, before dropout.
        softmaxOutOut: Null or empty.
        attentionOutOut: Like the query, with Dv for D.
    """
    _call("aclnnFlashAttentionVarLenScore", (query, key, value, realShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, prefixOptional, actualSeqQLenOptional, actualSeqKvLenOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, softmaxMaxOut, softmaxSumOut, softmaxOutOut, attentionOutOut), None)


def flash_attention_var_len_score_v4(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    realShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    prefixOptional: Sequence[int] | None = None,
    actualSeqQLenOptional: Sequence[int],
    actualSeqKvLenOptional: Sequence[int],
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    softmaxOutLayout: str = "",
    softmaxMaxOut: _Tensor,
    softmaxSumOut: _Tensor,
    softmaxOutOut: _Tensor | None = None,
    attentionOutOut: _Tensor,
) -> None:
    """Attention for training, which keeps the statistics of its softmax for the backward pass.

    Nothing scales the scores but `scaleValue`. The probabilities may be rounded to the query's dtype. A
    query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics. With
    `d = Skv - Sq`, query i sees key j if there is no mask, and otherwise:

    | `sparseMode` | If | The mask is |
    |---|---|---|
    | 0 | the mask is 0, and `i - preTokens <= j <= i + nextTokens` | full |
    | 1 | the mask is 0 | full |
    | 2 | `j <= i` | `[2048, 2048]`, or empty; not read |
    | 3 | `j <= i + d` | as for 2 |
    | 4 | `i + d - preTokens <= j <= i + d + nextTokens` | as for 2 |
    | 5 | the mask is 0, and `j <= i + d` or `j < prefix[b]` | full |
    | 6 | `j <= i + d` or `j < prefix[b]` | `[3072, 2048]`, or empty; not read |
    | 7 | as for 4 in the last sequence that has queries, and as for 3 in the others | as for 2 |
    | 8 | as for 4 in the first sequence that has queries, and as for 2 in the others | as for 2 |

    The pse has one of three forms:

    | Form | Shape | `pse[i, j]` is |
    |---|---|---|
    | Full | `[B or 1, N, Sq or 1, Skv]` | that element |
    | ALiBi's last rows | `[B or 1, N, 1024, S]` | `j - i + S - 1` of the last row |
    | Slopes of f32 | `[N]` or `[B, N]` | `-slope * abs(i + qStartIdx - j - kvStartIdx)` |

    The second needs a causal rule and an Sq of Skv. Packed sequences take no other, with an S of at least the
    longest length, and S rows if that is fewer. Slopes go with `pseType` 2, or with 3, which takes the square
    root of the distance.

    The sequences lie end to end. One that has no keys gets zeros as its statistics.

        P = softmax((query @ key^T + pse) * scaleValue)
        out = (P * dropMask / keepProb) @ value

    Args:
        query: As the layout says.
        key: Of the query's dtype, with a number of heads that divides N.
        value: Like the keys, with Dv for D.
        realShiftOptional: The pse. Unless it is slopes, it has the query's dtype.
        dropMaskOptional: A bit for each sequence, head, query and key, from the lowest of each byte. 1
            keeps the probability.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: Not 0 where a key is hidden. A full one is `[Sq, Skv]` or `[B or 1, N or 1,
            Sq, Skv]`, and for packed sequences `[longest Sq, longest Skv]`. If that is empty, there is
            no mask.
        prefixOptional: `[B]`. Only sparse modes 5 and 6 with a mask read it.
        actualSeqQLenOptional: Where each sequence's queries end. Zeros at the end of both lists are
            sequences that take no part.
        actualSeqKvLenOptional: Where each sequence's keys end.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: For sparse modes 0, 4, 7 and 8.
        nextTokens: For sparse modes 0, 4, 7 and 8.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: 0 to 6; for packed sequences, 0 to 4 or 6 to 8.
        softmaxOutLayout: `same_as_input` stores the statistics in the order of their shape. One of "",
            "same_as_input".
        softmaxMaxOut: `[B, N, Sq, 8]`: each query's greatest score, eight times. For packed sequences
            the shape is `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]` for each.
        softmaxSumOut: Likewise: the sum of `exp(score - greatest)`, before dropout.
        softmaxOutOut: Null or empty.
        attentionOutOut: Like the query, with Dv for D.
    """
    _call("aclnnFlashAttentionVarLenScoreV4", (query, key, value, realShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, prefixOptional, actualSeqQLenOptional, actualSeqKvLenOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, softmaxOutLayout, softmaxMaxOut, softmaxSumOut, softmaxOutOut, attentionOutOut), None)


def flash_attention_score_grad(
    query: _Tensor,
    keyIn: _Tensor,
    value: _Tensor,
    dy: _Tensor,
    *,
    pseShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    softmaxMaxOptional: _Tensor,
    softmaxSumOptional: _Tensor,
    softmaxInOptional: _Tensor | None = None,
    attentionInOptional: _Tensor,
    prefixOptional: Sequence[int] | None = None,
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    dqOut: _Tensor,
    dkOut: _Tensor,
    dvOut: _Tensor,
    dpseOut: _Tensor | None = None,
) -> None:
    """The backward pass of `aclnnFlashAttentionScore`, whose page has the sparse modes and the forms of the pse.

    The probabilities and their gradients may be rounded to the query's dtype.

        P = exp((query @ key^T + pse) * scaleValue - softmaxMax) / softmaxSum
        Z = dropMask / keepProb
        dv = (P * Z)^T @ dy
        dS = P * (Z * (dy @ value^T) - rowsum(dy * out)) * scaleValue
        dq = dS @ key
        dk = dS^T @ query

    Args:
        query: As in the forward call.
        keyIn: As in the forward call.
        value: As in the forward call.
        dy: The gradient of the result.
        pseShiftOptional: The forward call's `realShiftOptional`.
        dropMaskOptional: As in the forward call.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: As in the forward call.
        softmaxMaxOptional: The forward call's `softmaxMaxOut`.
        softmaxSumOptional: The forward call's `softmaxSumOut`.
        softmaxInOptional: Null or empty.
        attentionInOptional: The forward call's result.
        prefixOptional: As in the forward call.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: As in the forward call.
        nextTokens: As in the forward call.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: As in the forward call.
        dqOut: Like the query.
        dkOut: Like the keys.
        dvOut: Like the values.
        dpseOut: Like the pse. For ALiBi, as slopes or as its last rows, it gets NaN: that is a
            constant.
    """
    _call("aclnnFlashAttentionScoreGrad", (query, keyIn, value, dy, pseShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, softmaxMaxOptional, softmaxSumOptional, softmaxInOptional, attentionInOptional, prefixOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, dqOut, dkOut, dvOut, dpseOut), None)


def flash_attention_score_grad_v2(
    query: _Tensor,
    keyIn: _Tensor,
    value: _Tensor,
    dy: _Tensor,
    *,
    pseShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    softmaxMaxOptional: _Tensor,
    softmaxSumOptional: _Tensor,
    softmaxInOptional: _Tensor | None = None,
    attentionInOptional: _Tensor,
    prefixOptional: Sequence[int] | None = None,
    qStartIdxOptional: Sequence[int] | None = None,
    kvStartIdxOptional: Sequence[int] | None = None,
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    pseType: int = 1,
    dqOut: _Tensor,
    dkOut: _Tensor,
    dvOut: _Tensor,
    dpseOut: _Tensor | None = None,
) -> None:
    """The backward pass of `aclnnFlashAttentionScore`, whose page has the sparse modes and the forms of the pse.

    The probabilities and their gradients may be rounded to the query's dtype.

        P = exp((query @ key^T + pse) * scaleValue - softmaxMax) / softmaxSum
        Z = dropMask / keepProb
        dv = (P * Z)^T @ dy
        dS = P * (Z * (dy @ value^T) - rowsum(dy * out)) * scaleValue
        dq = dS @ key
        dk = dS^T @ query

    Args:
        query: As in the forward call.
        keyIn: As in the forward call.
        value: As in the forward call.
        dy: The gradient of the result.
        pseShiftOptional: The forward call's `realShiftOptional`.
        dropMaskOptional: As in the forward call.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: As in the forward call.
        softmaxMaxOptional: The forward call's `softmaxMaxOut`.
        softmaxSumOptional: The forward call's `softmaxSumOut`.
        softmaxInOptional: Null or empty.
        attentionInOptional: The forward call's result.
        prefixOptional: As in the forward call.
        qStartIdxOptional: As in the forward call.
        kvStartIdxOptional: As in the forward call.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: As in the forward call.
        nextTokens: As in the forward call.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: As in the forward call.
        pseType: As in the forward call.
        dqOut: Like the query.
        dkOut: Like the keys.
        dvOut: Like the values.
        dpseOut: Like the pse. For ALiBi, as slopes or as its last rows, it gets NaN: that is a
            constant.
    """
    _call("aclnnFlashAttentionScoreGradV2", (query, keyIn, value, dy, pseShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, softmaxMaxOptional, softmaxSumOptional, softmaxInOptional, attentionInOptional, prefixOptional, qStartIdxOptional, kvStartIdxOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, pseType, dqOut, dkOut, dvOut, dpseOut), None)


def flash_attention_unpadding_score_grad(
    query: _Tensor,
    keyIn: _Tensor,
    value: _Tensor,
    dy: _Tensor,
    *,
    pseShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    softmaxMaxOptional: _Tensor,
    softmaxSumOptional: _Tensor,
    softmaxInOptional: _Tensor | None = None,
    attentionInOptional: _Tensor,
    prefixOptional: Sequence[int] | None = None,
    actualSeqQLenOptional: Sequence[int],
    actualSeqKvLenOptional: Sequence[int],
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    dqOut: _Tensor,
    dkOut: _Tensor,
    dvOut: _Tensor,
    dpseOut: _Tensor | None = None,
) -> None:
    """The backward pass of `aclnnFlashAttentionScore`, whose page has the sparse modes and the forms of the pse.

    The probabilities and their gradients may be rounded to the query's dtype.

    The sequences lie end to end.

        P = exp((query @ key^T + pse) * scaleValue - softmaxMax) / softmaxSum
        Z = dropMask / keepProb
        dv = (P * Z)^T @ dy
        dS = P * (Z * (dy @ value^T) - rowsum(dy * out)) * scaleValue
        dq = dS @ key
        dk = dS^T @ query

    Args:
        query: As in the forward call.
        keyIn: As in the forward call.
        value: As in the forward call.
        dy: The gradient of the result.
        pseShiftOptional: The forward call's `realShiftOptional`.
        dropMaskOptional: As in the forward call.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: As in the forward call.
        softmaxMaxOptional: The forward call's `softmaxMaxOut`.
        softmaxSumOptional: The forward call's `softmaxSumOut`.
        softmaxInOptional: Null or empty.
        attentionInOptional: The forward call's result.
        prefixOptional: As in the forward call.
        actualSeqQLenOptional: Where each sequence's queries end.
        actualSeqKvLenOptional: Where each sequence's keys end.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: As in the forward call.
        nextTokens: As in the forward call.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: As in the forward call.
        dqOut: Like the query.
        dkOut: Like the keys.
        dvOut: Like the values.
        dpseOut: Like the pse. For ALiBi, as slopes or as its last rows, it gets NaN: that is a
            constant.
    """
    _call("aclnnFlashAttentionUnpaddingScoreGrad", (query, keyIn, value, dy, pseShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, softmaxMaxOptional, softmaxSumOptional, softmaxInOptional, attentionInOptional, prefixOptional, actualSeqQLenOptional, actualSeqKvLenOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, dqOut, dkOut, dvOut, dpseOut), None)


def flash_attention_unpadding_score_grad_v4(
    query: _Tensor,
    keyIn: _Tensor,
    value: _Tensor,
    dy: _Tensor,
    *,
    pseShiftOptional: _Tensor | None = None,
    dropMaskOptional: _Tensor | None = None,
    paddingMaskOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    softmaxMaxOptional: _Tensor,
    softmaxSumOptional: _Tensor,
    softmaxInOptional: _Tensor | None = None,
    attentionInOptional: _Tensor,
    prefixOptional: Sequence[int] | None = None,
    actualSeqQLenOptional: Sequence[int],
    actualSeqKvLenOptional: Sequence[int],
    scaleValue: float,
    keepProb: float = 1.0,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    headNum: int,
    inputLayout: str,
    innerPrecise: int = 0,
    sparseMode: int = 0,
    dqOut: _Tensor,
    dkOut: _Tensor,
    dvOut: _Tensor,
    dpseOut: _Tensor | None = None,
    softmaxInLayout: str = "",
) -> None:
    """The backward pass of `aclnnFlashAttentionScore`, whose page has the sparse modes and the forms of the pse.

    The probabilities and their gradients may be rounded to the query's dtype.

    The sequences lie end to end.

        P = exp((query @ key^T + pse) * scaleValue - softmaxMax) / softmaxSum
        Z = dropMask / keepProb
        dv = (P * Z)^T @ dy
        dS = P * (Z * (dy @ value^T) - rowsum(dy * out)) * scaleValue
        dq = dS @ key
        dk = dS^T @ query

    Args:
        query: As in the forward call.
        keyIn: As in the forward call.
        value: As in the forward call.
        dy: The gradient of the result.
        pseShiftOptional: The forward call's `realShiftOptional`.
        dropMaskOptional: As in the forward call.
        paddingMaskOptional: Null or empty.
        attenMaskOptional: As in the forward call.
        softmaxMaxOptional: The forward call's `softmaxMaxOut`.
        softmaxSumOptional: The forward call's `softmaxSumOut`.
        softmaxInOptional: Null or empty.
        attentionInOptional: The forward call's result.
        prefixOptional: As in the forward call.
        actualSeqQLenOptional: Where each sequence's queries end.
        actualSeqKvLenOptional: Where each sequence's keys end.
        scaleValue: The factor of the scores.
        keepProb: Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        preTokens: As in the forward call.
        nextTokens: As in the forward call.
        headNum: N.
        inputLayout: `TND` exactly for the versions that take the sequences' lengths. H is `N * D`. One
            of "BSH", "SBH", "BSND", "BNSD", "TND".
        innerPrecise: It changes nothing.
        sparseMode: As in the forward call.
        dqOut: Like the query.
        dkOut: Like the keys.
        dvOut: Like the values.
        dpseOut: Like the pse. For ALiBi, as slopes or as its last rows, it gets NaN: that is a
            constant.
        softmaxInLayout: The forward call's `softmaxOutLayout`. One of "", "same_as_input".
    """
    _call("aclnnFlashAttentionUnpaddingScoreGradV4", (query, keyIn, value, dy, pseShiftOptional, dropMaskOptional, paddingMaskOptional, attenMaskOptional, softmaxMaxOptional, softmaxSumOptional, softmaxInOptional, attentionInOptional, prefixOptional, actualSeqQLenOptional, actualSeqKvLenOptional, scaleValue, keepProb, preTokens, nextTokens, headNum, inputLayout, innerPrecise, sparseMode, dqOut, dkOut, dvOut, dpseOut, softmaxInLayout), None)


def prompt_flash_attention_v3(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    pseShift: _Tensor | None = None,
    attenMask: _Tensor | None = None,
    actualSeqLengths: Sequence[int] | None = None,
    actualSeqLengthsKv: Sequence[int] | None = None,
    deqScale1: _Tensor | None = None,
    quantScale1: _Tensor | None = None,
    deqScale2: _Tensor | None = None,
    quantScale2: _Tensor | None = None,
    quantOffset2: _Tensor | None = None,
    numHeads: int,
    scaleValue: float,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    inputLayout: str,
    numKeyValueHeads: int = 0,
    sparseMode: int = 0,
    innerPrecise: int = 0,
    attentionOut: _Tensor,
) -> None:
    """Attention for inference.

    Nothing scales the scores but `scaleValue`. The probabilities, and keys and values that come from `i8`
    as `(code + offset) * scale`, may be rounded to the query's dtype. A query that sees no key gives
    zeros, and so does a row past its sequence's length. Sparse modes 0 to 4 are those of
    `aclnnFlashAttentionScore`, but 2 and 4 need a mask, and so does 3 if a sequence has several queries.
    Masks and the pse may be larger than the sequences. A call with no queries does nothing.

    This one is for whole prompts.

        out = softmax(query @ key^T * scaleValue + pse) @ value

    Args:
        query: As the layout says. One of i8 is not for decoding alone, and with rope inputs needs its
            scales.
        key: Of the query's dtype.
        value: Like the keys, with Dv for D.
        pseShift: `[B or 1, N, Sq, Skv]`.
        attenMask: Not 0 where a key is hidden: `[Sq, Skv]`, `[B or 1, Sq, Skv]` or `[B or 1, 1, Sq,
            Skv]`. In decoding, one of two axes is `[B, Skv]`. An empty one stands for a template, or
            else for null.
        actualSeqLengths: The queries of each sequence, or one number for all. For `TND` and `NTD` they
            are cumulative.
        actualSeqLengthsKv: The keys of each sequence, or one number for all. For `TND` and `NTD`
            without pages they are cumulative.
        deqScale1: For a query of i8: `[1]`, of f32 or packed. It multiplies the product with the keys.
        quantScale1: For a query of i8: `[1]`. It multiplies the probabilities, which are not rounded to
            i8.
        deqScale2: For a query of i8: `[1]`, of f32 or packed. It multiplies the product with the
            values.
        quantScale2: For an output of `i8(out * scale + offset)`: 1 or `N * Dv` numbers, of f32 or for
            such a query bf16.
        quantOffset2: Like that scale.
        numHeads: N.
        scaleValue: The factor of the scores.
        preTokens: For sparse modes 0 and 4.
        nextTokens: For sparse modes 0 and 4.
        inputLayout: H is `N * D`. Decoding alone takes the first three, and prompts alone the first
            five. One of "BSH", "BSND", "BNSD", "TND", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD",
            "BNSD_NBSD", "TND_NTD", "NTD_TND", "NTD", "BSH_BNSD", "BSND_BNSD".
        numKeyValueHeads: A divisor of N. 0 means N.
        sparseMode: 0 to 4.
        innerPrecise: It changes nothing.
        attentionOut: In the output's layout, with Dv for D: of a floating query's dtype, or i8.
    """
    _call("aclnnPromptFlashAttentionV3", (query, key, value, pseShift, attenMask, actualSeqLengths, actualSeqLengthsKv, deqScale1, quantScale1, deqScale2, quantScale2, quantOffset2, numHeads, scaleValue, preTokens, nextTokens, inputLayout, numKeyValueHeads, sparseMode, innerPrecise, attentionOut), None)


def incre_flash_attention_v4(
    query: _Tensor,
    key: Sequence[_Tensor],
    value: Sequence[_Tensor],
    *,
    pseShift: _Tensor | None = None,
    attenMask: _Tensor | None = None,
    actualSeqLengths: Sequence[int] | None = None,
    dequantScale1: _Tensor | None = None,
    quantScale1: _Tensor | None = None,
    dequantScale2: _Tensor | None = None,
    quantScale2: _Tensor | None = None,
    quantOffset2: _Tensor | None = None,
    antiquantScale: _Tensor | None = None,
    antiquantOffset: _Tensor | None = None,
    blocktable: _Tensor | None = None,
    kvPaddingSize: _Tensor | None = None,
    numHeads: int,
    scaleValue: float,
    inputLayout: str,
    numKeyValueHeads: int = 0,
    blockSize: int = 0,
    innerPrecise: int = 0,
    attentionOut: _Tensor,
) -> None:
    """Attention for inference.

    Nothing scales the scores but `scaleValue`. The probabilities, and keys and values that come from `i8`
    as `(code + offset) * scale`, may be rounded to the query's dtype. A query that sees no key gives
    zeros, and so does a row past its sequence's length. Sparse modes 0 to 4 are those of
    `aclnnFlashAttentionScore`, but 2 and 4 need a mask, and so does 3 if a sequence has several queries.
    Masks and the pse may be larger than the sequences. A call with no queries does nothing.

    This one decodes: Sq is 1, and there is no sparse mode.

        out = softmax(query @ key^T * scaleValue + pse) @ value

    Args:
        query: As the layout says. One of i8 is not for decoding alone, and with rope inputs needs its
            scales.
        key: Of the query's dtype or i8: one tensor in the layout; one for each sequence, with a B of 1;
            or with a block table one pool, `[blocks, blockSize, heads * D]`, `[blocks, heads,
            blockSize, D]` or in NZ `[blocks, heads, D / c, blockSize, c]`, where c is usually 16, or 32
            for i8.
        value: Like the keys, with Dv for D.
        pseShift: `[B or 1, N, Sq, Skv]`.
        attenMask: Not 0 where a key is hidden: `[Sq, Skv]`, `[B or 1, Sq, Skv]` or `[B or 1, 1, Sq,
            Skv]`. In decoding, one of two axes is `[B, Skv]`. An empty one stands for a template, or
            else for null.
        actualSeqLengths: The keys of each sequence, or one number for all. For `TND` and `NTD` without
            pages they are cumulative.
        dequantScale1: For a query of i8: `[1]`, of f32 or packed. It multiplies the product with the
            keys.
        quantScale1: For a query of i8: `[1]`. It multiplies the probabilities, which are not rounded to
            i8.
        dequantScale2: For a query of i8: `[1]`, of f32 or packed. It multiplies the product with the
            values.
        quantScale2: For an output of `i8(out * scale + offset)`: 1 or `N * Dv` numbers, of f32 or for
            such a query bf16.
        quantOffset2: Like that scale.
        antiquantScale: For a cache of i8: the keys' scales and then the values', along a first axis of
            2. Each has one number, or one for each feature of each head, of the query's dtype; or in
            mode 1 is `[B, Skv]` of f32.
        antiquantOffset: Like those scales.
        blocktable: `[B, blocks of a sequence]`. Entries past a sequence's last block, and rows past B,
            may hold anything.
        kvPaddingSize: One number: the gap after every sequence's keys, which are then padded on the
            left.
        numHeads: N.
        scaleValue: The factor of the scores.
        inputLayout: H is `N * D`. Decoding alone takes the first three, and prompts alone the first
            five. One of "BSH", "BSND", "BNSD", "TND", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD",
            "BNSD_NBSD", "TND_NTD", "NTD_TND", "NTD", "BSH_BNSD", "BSND_BNSD".
        numKeyValueHeads: A divisor of N. 0 means N.
        blockSize: The tokens in a block of the pool. Without a block table it is not read.
        innerPrecise: It changes nothing.
        attentionOut: In the output's layout, with Dv for D: of a floating query's dtype, or i8.
    """
    _call("aclnnIncreFlashAttentionV4", (query, key, value, pseShift, attenMask, actualSeqLengths, dequantScale1, quantScale1, dequantScale2, quantScale2, quantOffset2, antiquantScale, antiquantOffset, blocktable, kvPaddingSize, numHeads, scaleValue, inputLayout, numKeyValueHeads, blockSize, innerPrecise, attentionOut), None)


def fused_infer_attention_score_v4(
    query: _Tensor,
    key: Sequence[_Tensor],
    value: Sequence[_Tensor],
    *,
    pseShiftOptional: _Tensor | None = None,
    attenMaskOptional: _Tensor | None = None,
    actualSeqLengthsOptional: Sequence[int] | None = None,
    actualSeqLengthsKvOptional: Sequence[int] | None = None,
    deqScale1Optional: _Tensor | None = None,
    quantScale1Optional: _Tensor | None = None,
    deqScale2Optional: _Tensor | None = None,
    quantScale2Optional: _Tensor | None = None,
    quantOffset2Optional: _Tensor | None = None,
    antiquantScaleOptional: _Tensor | None = None,
    antiquantOffsetOptional: _Tensor | None = None,
    blockTableOptional: _Tensor | None = None,
    queryPaddingSizeOptional: _Tensor | None = None,
    kvPaddingSizeOptional: _Tensor | None = None,
    keyAntiquantScaleOptional: _Tensor | None = None,
    keyAntiquantOffsetOptional: _Tensor | None = None,
    valueAntiquantScaleOptional: _Tensor | None = None,
    valueAntiquantOffsetOptional: _Tensor | None = None,
    keySharedPrefixOptional: _Tensor | None = None,
    valueSharedPrefixOptional: _Tensor | None = None,
    actualSharedPrefixLenOptional: Sequence[int] | None = None,
    queryRopeOptional: _Tensor | None = None,
    keyRopeOptional: _Tensor | None = None,
    keyRopeAntiquantScaleOptional: _Tensor | None = None,
    dequantScaleQueryOptional: _Tensor | None = None,
    learnableSinkOptional: _Tensor | None = None,
    numHeads: int,
    scaleValue: float,
    preTokens: int = 2147483647,
    nextTokens: int = 2147483647,
    inputLayout: str,
    numKeyValueHeads: int = 0,
    sparseMode: int = 0,
    innerPrecise: int = 0,
    blockSize: int = 0,
    antiquantMode: int = 0,
    softmaxLseFlag: bool = False,
    keyAntiquantMode: int = 0,
    valueAntiquantMode: int = 0,
    queryQuantMode: int = 0,
    attentionOut: _Tensor,
    softmaxLse: _Tensor | None = None,
) -> None:
    """Attention for inference.

    Nothing scales the scores but `scaleValue`. The probabilities, and keys and values that come from `i8`
    as `(code + offset) * scale`, may be rounded to the query's dtype. A query that sees no key gives
    zeros, and so does a row past its sequence's length. Sparse modes 0 to 4 are those of
    `aclnnFlashAttentionScore`, but 2 and 4 need a mask, and so does 3 if a sequence has several queries.
    Masks and the pse may be larger than the sequences. A call with no queries does nothing.

    This one does both prompts and decoding. With an Sq of 1 in a padded layout and no rope inputs, it
    is `aclnnIncreFlashAttentionV4`: the sparse mode and the queries' lengths and padding do not
    count.

    | The mode of a cache's scales | One for each | Their shape | Their dtype |
    |---|---|---|---|
    | 0 | cache, or feature of a head | 1 or `heads * D` numbers | the query's |
    | 1 | token | `[B, Skv]` | f32 |
    | 2 | head | `[heads]` | any |
    | 3 | token and head | `[B, heads, Skv]` | f32 |
    | 4 | slot of the pool | `[blocks, blockSize]` | f32 |
    | 5 | slot and head | `[blocks, heads, blockSize]` | f32 |

    A query of i8 with `dequantScaleQueryOptional` is multiplied by that, and so are its rope features,
    which are bf16; with those, the products may be rounded to bf16. The cache is then i8 too, with
    one scale of f32 for the keys and one for the values, and no offsets. The keys' scale multiplies
    the whole score, the rope's part included.

        out = softmax(query @ key^T * scaleValue + pse) @ value

    Args:
        query: As the layout says. One of i8 is not for decoding alone, and with rope inputs needs its
            scales.
        key: Of the query's dtype or i8: one tensor in the layout; one for each sequence, with a B of 1;
            or with a block table one pool, `[blocks, blockSize, heads * D]`, `[blocks, heads,
            blockSize, D]` or in NZ `[blocks, heads, D / c, blockSize, c]`, where c is usually 16, or 32
            for i8.
        value: Like the keys, with Dv for D.
        pseShiftOptional: `[B or 1, N, Sq, Skv]`.
        attenMaskOptional: Not 0 where a key is hidden: `[Sq, Skv]`, `[B or 1, Sq, Skv]` or `[B or 1, 1,
            Sq, Skv]`. In decoding, one of two axes is `[B, Skv]`. An empty one stands for a template,
            or else for null.
        actualSeqLengthsOptional: The queries of each sequence, or one number for all. For `TND` and
            `NTD` they are cumulative.
        actualSeqLengthsKvOptional: The keys of each sequence, or one number for all. For `TND` and
            `NTD` without pages they are cumulative.
        deqScale1Optional: For a query of i8: `[1]`, of f32 or packed. It multiplies the product with
            the keys.
        quantScale1Optional: For a query of i8: `[1]`. It multiplies the probabilities, which are not
            rounded to i8.
        deqScale2Optional: For a query of i8: `[1]`, of f32 or packed. It multiplies the product with
            the values.
        quantScale2Optional: For an output of `i8(out * scale + offset)`: 1 or `N * Dv` numbers, of f32
            or for such a query bf16.
        quantOffset2Optional: Like that scale.
        antiquantScaleOptional: For a cache of i8: the keys' scales and then the values', along a first
            axis of 2. Each has one number, or one for each feature of each head, of the query's dtype;
            or in mode 1 is `[B, Skv]` of f32.
        antiquantOffsetOptional: Like those scales.
        blockTableOptional: `[B, blocks of a sequence]`. Entries past a sequence's last block, and rows
            past B, may hold anything.
        queryPaddingSizeOptional: One number: the gap after every sequence's queries, which are then
            padded on the left.
        kvPaddingSizeOptional: One number: the gap after every sequence's keys, which are then padded on
            the left.
        keyAntiquantScaleOptional: The keys' own scales, which override the stacked ones.
        keyAntiquantOffsetOptional: Like those scales.
        valueAntiquantScaleOptional: The values' own scales.
        valueAntiquantOffsetOptional: Like those scales.
        keySharedPrefixOptional: Keys that come before every sequence's own, in the layout with a B of
            1.
        valueSharedPrefixOptional: Their values.
        actualSharedPrefixLenOptional: One number: how many of them count.
        queryRopeOptional: More features of the queries, already rotated.
        keyRopeOptional: As many more of the keys, stored as those are.
        keyRopeAntiquantScaleOptional: Null or empty.
        dequantScaleQueryOptional: For a query of i8: a factor for each token and head, in the query's
            order of axes.
        learnableSinkOptional: `[N]`: a score for each head, not scaled, that joins the softmax and has
            no value.
        numHeads: N.
        scaleValue: The factor of the scores.
        preTokens: For sparse modes 0 and 4.
        nextTokens: For sparse modes 0 and 4.
        inputLayout: H is `N * D`. Decoding alone takes the first three, and prompts alone the first
            five. One of "BSH", "BSND", "BNSD", "TND", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD",
            "BNSD_NBSD", "TND_NTD", "NTD_TND", "NTD", "BSH_BNSD", "BSND_BNSD".
        numKeyValueHeads: A divisor of N. 0 means N.
        sparseMode: 0 to 4.
        innerPrecise: It changes nothing.
        blockSize: The tokens in a block of the pool. Without a block table it is not read.
        antiquantMode: For the stacked scales: 0 or 1.
        softmaxLseFlag: Whether `softmaxLse` is written.
        keyAntiquantMode: For the keys' own scales: 0 to 5. A mode is read only with its scales.
        valueAntiquantMode: The same for the values. It is the keys' mode, or 1 with their 0.
        queryQuantMode: 3, with `dequantScaleQueryOptional`.
        attentionOut: In the output's layout, with Dv for D: of a floating query's dtype, or i8.
        softmaxLse: `[B, N, Sq, 1]` or `[T, N, 1]`, of f32: the log-sum-exp of each query's scores and
            sink, or +inf over nothing. Without the flag it may have any shape and floating dtype.
    """
    _call("aclnnFusedInferAttentionScoreV4", (query, key, value, pseShiftOptional, attenMaskOptional, actualSeqLengthsOptional, actualSeqLengthsKvOptional, deqScale1Optional, quantScale1Optional, deqScale2Optional, quantScale2Optional, quantOffset2Optional, antiquantScaleOptional, antiquantOffsetOptional, blockTableOptional, queryPaddingSizeOptional, kvPaddingSizeOptional, keyAntiquantScaleOptional, keyAntiquantOffsetOptional, valueAntiquantScaleOptional, valueAntiquantOffsetOptional, keySharedPrefixOptional, valueSharedPrefixOptional, actualSharedPrefixLenOptional, queryRopeOptional, keyRopeOptional, keyRopeAntiquantScaleOptional, dequantScaleQueryOptional, learnableSinkOptional, numHeads, scaleValue, preTokens, nextTokens, inputLayout, numKeyValueHeads, sparseMode, innerPrecise, blockSize, antiquantMode, softmaxLseFlag, keyAntiquantMode, valueAntiquantMode, queryQuantMode, attentionOut, softmaxLse), None)


def mla_prolog_v2_weight_nz(
    tokenX: _Tensor,
    weightDq: _Tensor,
    weightUqQr: _Tensor,
    weightUk: _Tensor,
    weightDkvKr: _Tensor,
    rmsnormGammaCq: _Tensor,
    rmsnormGammaCkv: _Tensor,
    ropeSin: _Tensor,
    ropeCos: _Tensor,
    cacheIndex: _Tensor,
    kvCacheRef: _Tensor,
    krCacheRef: _Tensor,
    *,
    dequantScaleXOptional: _Tensor | None = None,
    dequantScaleWDqOptional: _Tensor | None = None,
    dequantScaleWUqQrOptional: _Tensor | None = None,
    dequantScaleWDkvKrOptional: _Tensor | None = None,
    quantScaleCkvOptional: _Tensor | None = None,
    quantScaleCkrOptional: _Tensor | None = None,
    smoothScalesCqOptional: _Tensor | None = None,
    rmsnormEpsilonCq: float = 1e-5,
    rmsnormEpsilonCkv: float = 1e-5,
    cacheModeOptional: str = "PA_BSND",
    queryOut: _Tensor,
    queryRopeOut: _Tensor,
    dequantScaleQNopeOutOptional: _Tensor | None = None,
) -> None:
    """Projects, normalises and rotates the queries of multi-head latent attention, and fills its two caches.

    `[T]` may be `[B, S]` throughout. The rotation reads neighbouring pairs and writes halves. cq is rounded to the
    floating type unless it is quantised, and qc may be. All else between the products stays in f32.

    | Of i8 | Mode | Then |
    |---|---|---|
    | `weightUqQr` | weights 1 | `cq * smoothScalesCq` is rounded to i8 with a scale for each token |
    | that, `tokenX` and the two other NZ weights | weights 2 | their products are scaled too |
    | `kvCache` | cache 1 | it holds `i8(v * quantScaleCkv)` |
    | both caches | cache 2 | `krCache` holds `i8(v * quantScaleCkr)` too |
    | `queryOut`, with cache mode 1 | query 1 | it has a scale for each token and head, and `queryRopeOut` is multiplied by the first of `quantScaleCkv` over that scale |

    With W for Hkv or Dr, and P tokens in a page:

    | `cacheMode` | A cache is | A token's place |
    |---|---|---|
    | `PA_BSND` | `[pages, P, 1, W]` | `cacheIndex[t]` is its page times P plus its row. A negative one skips it |
    | `PA_NZ` | declared so, but stored as `[pages, W / c, P, c]`, where c elements are 32 bytes | the same |
    | `PA_BLK_BSND`, `PA_BLK_NZ` | as those two | `cacheIndex` has a page for every P tokens of each sequence |
    | `BSND`, `TND` | `[T, 1, W]` | its own |

    In this version the dtypes alone choose the modes, and both factors are 1.

        cq = qcQrScale * rms_norm(tokenX @ weightDq, rmsnormGammaCq)
        qc, qr = split(cq @ weightUqQr), for each head
        query[t, n] = qc[t, n] @ weightUk[n]
        queryRope = rope(qr)
        c, kr = split(tokenX @ weightDkvKr)
        kvCache[place(t)] = kcScale * rms_norm(c[t], rmsnormGammaCkv)
        krCache[place(t)] = rope(kr[t])

    Args:
        tokenX: `[T, He]`.
        weightDq: `[He, Hq]`, as `FRACTAL_NZ` or with any strides.
        weightUqQr: `[Hq, N * (D + Dr)]`, likewise.
        weightUk: `[N, D, Hkv]`, with any strides.
        weightDkvKr: `[He, Hkv + Dr]`, as `FRACTAL_NZ` or with any strides.
        rmsnormGammaCq: `[Hq]`. Its dtype is that of every floating tensor but the scales.
        rmsnormGammaCkv: `[Hkv]`.
        ropeSin: `[T, Dr]`.
        ropeCos: `[T, Dr]`.
        cacheIndex: For the modes with pages.
        kvCacheRef: The latents.
        krCacheRef: The rotary keys.
        dequantScaleXOptional: For tokens of i8: a scale for each, `[T, 1]`.
        dequantScaleWDqOptional: For that weight of i8: `[1, Hq]`.
        dequantScaleWUqQrOptional: For that weight of i8: `[1, N * (D + Dr)]`.
        dequantScaleWDkvKrOptional: For that weight of i8: `[1, Hkv + Dr]`.
        quantScaleCkvOptional: For that cache of i8: `[1, Hkv]`, or one number.
        quantScaleCkrOptional: For that cache of i8: `[1, Dr]`, or one number.
        smoothScalesCqOptional: For a `weightUqQr` of i8: `[1, Hq]`. Without them each is 1.
        rmsnormEpsilonCq: Added to the mean square of cq.
        rmsnormEpsilonCkv: Added to the mean square of c.
        cacheModeOptional: See above. One of "PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND",
            "TND".
        queryOut: `[T, N, Hkv]`.
        queryRopeOut: `[T, N, Dr]`.
        dequantScaleQNopeOutOptional: For queries of i8: `[T, N, 1]`. Otherwise it is left alone.
    """
    _call("aclnnMlaPrologV2WeightNz", (tokenX, weightDq, weightUqQr, weightUk, weightDkvKr, rmsnormGammaCq, rmsnormGammaCkv, ropeSin, ropeCos, cacheIndex, kvCacheRef, krCacheRef, dequantScaleXOptional, dequantScaleWDqOptional, dequantScaleWUqQrOptional, dequantScaleWDkvKrOptional, quantScaleCkvOptional, quantScaleCkrOptional, smoothScalesCqOptional, rmsnormEpsilonCq, rmsnormEpsilonCkv, cacheModeOptional, queryOut, queryRopeOut, dequantScaleQNopeOutOptional), None)


def mla_prolog_v3_weight_nz(
    tokenX: _Tensor,
    weightDq: _Tensor,
    weightUqQr: _Tensor,
    weightUk: _Tensor,
    weightDkvKr: _Tensor,
    rmsnormGammaCq: _Tensor,
    rmsnormGammaCkv: _Tensor,
    ropeSin: _Tensor,
    ropeCos: _Tensor,
    kvCacheRef: _Tensor,
    krCacheRef: _Tensor,
    *,
    cacheIndexOptional: _Tensor | None = None,
    dequantScaleXOptional: _Tensor | None = None,
    dequantScaleWDqOptional: _Tensor | None = None,
    dequantScaleWUqQrOptional: _Tensor | None = None,
    dequantScaleWDkvKrOptional: _Tensor | None = None,
    quantScaleCkvOptional: _Tensor | None = None,
    quantScaleCkrOptional: _Tensor | None = None,
    smoothScalesCqOptional: _Tensor | None = None,
    actualSeqLenOptional: _Tensor | None = None,
    kNopeClipAlphaOptional: _Tensor | None = None,
    rmsnormEpsilonCq: float = 1e-5,
    rmsnormEpsilonCkv: float = 1e-5,
    cacheModeOptional: str = "PA_BSND",
    weightQuantMode: int,
    kvCacheQuantMode: int,
    queryQuantMode: int,
    ckvkrRepoMode: int = 0,
    quantScaleRepoMode: int = 0,
    tileSize: int = 128,
    qcQrScale: float = 1.0,
    kcScale: float = 1.0,
    queryOut: _Tensor,
    queryRopeOut: _Tensor,
    dequantScaleQNopeOutOptional: _Tensor | None = None,
    queryNormOutOptional: _Tensor | None = None,
    dequantScaleQNormOutOptional: _Tensor | None = None,
) -> None:
    """Projects, normalises and rotates the queries of multi-head latent attention, and fills its two caches.

    `[T]` may be `[B, S]` throughout. The rotation reads neighbouring pairs and writes halves. cq is rounded to the
    floating type unless it is quantised, and qc may be. All else between the products stays in f32.

    | Of i8 | Mode | Then |
    |---|---|---|
    | `weightUqQr` | weights 1 | `cq * smoothScalesCq` is rounded to i8 with a scale for each token |
    | that, `tokenX` and the two other NZ weights | weights 2 | their products are scaled too |
    | `kvCache` | cache 1 | it holds `i8(v * quantScaleCkv)` |
    | both caches | cache 2 | `krCache` holds `i8(v * quantScaleCkr)` too |
    | `queryOut`, with cache mode 1 | query 1 | it has a scale for each token and head, and `queryRopeOut` is multiplied by the first of `quantScaleCkv` over that scale |

    With W for Hkv or Dr, and P tokens in a page:

    | `cacheMode` | A cache is | A token's place |
    |---|---|---|
    | `PA_BSND` | `[pages, P, 1, W]` | `cacheIndex[t]` is its page times P plus its row. A negative one skips it |
    | `PA_NZ` | declared so, but stored as `[pages, W / c, P, c]`, where c elements are 32 bytes | the same |
    | `PA_BLK_BSND`, `PA_BLK_NZ` | as those two | `cacheIndex` has a page for every P tokens of each sequence |
    | `BSND`, `TND` | `[T, 1, W]` | its own |

        cq = qcQrScale * rms_norm(tokenX @ weightDq, rmsnormGammaCq)
        qc, qr = split(cq @ weightUqQr), for each head
        query[t, n] = qc[t, n] @ weightUk[n]
        queryRope = rope(qr)
        c, kr = split(tokenX @ weightDkvKr)
        kvCache[place(t)] = kcScale * rms_norm(c[t], rmsnormGammaCkv)
        krCache[place(t)] = rope(kr[t])

    Args:
        tokenX: `[T, He]`.
        weightDq: `[He, Hq]`, as `FRACTAL_NZ` or with any strides.
        weightUqQr: `[Hq, N * (D + Dr)]`, likewise.
        weightUk: `[N, D, Hkv]`, with any strides.
        weightDkvKr: `[He, Hkv + Dr]`, as `FRACTAL_NZ` or with any strides.
        rmsnormGammaCq: `[Hq]`. Its dtype is that of every floating tensor but the scales.
        rmsnormGammaCkv: `[Hkv]`.
        ropeSin: `[T, Dr]`.
        ropeCos: `[T, Dr]`.
        kvCacheRef: The latents.
        krCacheRef: The rotary keys.
        cacheIndexOptional: For the modes with pages.
        dequantScaleXOptional: For tokens of i8: a scale for each, `[T, 1]`.
        dequantScaleWDqOptional: For that weight of i8: `[1, Hq]`.
        dequantScaleWUqQrOptional: For that weight of i8: `[1, N * (D + Dr)]`.
        dequantScaleWDkvKrOptional: For that weight of i8: `[1, Hkv + Dr]`.
        quantScaleCkvOptional: For that cache of i8: `[1, Hkv]`, or one number.
        quantScaleCkrOptional: For that cache of i8: `[1, Dr]`, or one number.
        smoothScalesCqOptional: For a `weightUqQr` of i8: `[1, Hq]`. Without them each is 1.
        actualSeqLenOptional: Where each sequence ends. Only `PA_BLK` modes read it, and need it if the
            tokens have one axis.
        kNopeClipAlphaOptional: Null.
        rmsnormEpsilonCq: Added to the mean square of cq.
        rmsnormEpsilonCkv: Added to the mean square of c.
        cacheModeOptional: See above. One of "PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND",
            "TND".
        weightQuantMode: 0 to 2, as the dtypes say. With cache mode 2, a 2 may stand for 1.
        kvCacheQuantMode: 0 to 2, as the dtypes say.
        queryQuantMode: 0 or 1, as the dtypes say.
        ckvkrRepoMode: 0: the caches lie apart.
        quantScaleRepoMode: 0: so do their scales.
        tileSize: It is for cache mode 3 alone.
        qcQrScale: The factor of cq.
        kcScale: The factor of the latents.
        queryOut: `[T, N, Hkv]`.
        queryRopeOut: `[T, N, Dr]`.
        dequantScaleQNopeOutOptional: For queries of i8: `[T, N, 1]`. Otherwise it is left alone.
        queryNormOutOptional: `[T, Hq]`: cq, of the dtype of `weightUqQr`. It is written if it is given.
        dequantScaleQNormOutOptional: For that output of i8: `[T, 1]`. Otherwise it is left alone.
    """
    _call("aclnnMlaPrologV3WeightNz", (tokenX, weightDq, weightUqQr, weightUk, weightDkvKr, rmsnormGammaCq, rmsnormGammaCkv, ropeSin, ropeCos, kvCacheRef, krCacheRef, cacheIndexOptional, dequantScaleXOptional, dequantScaleWDqOptional, dequantScaleWUqQrOptional, dequantScaleWDkvKrOptional, quantScaleCkvOptional, quantScaleCkrOptional, smoothScalesCqOptional, actualSeqLenOptional, kNopeClipAlphaOptional, rmsnormEpsilonCq, rmsnormEpsilonCkv, cacheModeOptional, weightQuantMode, kvCacheQuantMode, queryQuantMode, ckvkrRepoMode, quantScaleRepoMode, tileSize, qcQrScale, kcScale, queryOut, queryRopeOut, dequantScaleQNopeOutOptional, queryNormOutOptional, dequantScaleQNormOutOptional), None)


def nsa_compress(
    input: _Tensor,
    weight: _Tensor,
    actSeqLenOptional: Sequence[int],
    *,
    layoutOptional: str = "TND",
    compressBlockSize: int,
    compressStride: int,
    actSeqLenType: int = 0,
    output: _Tensor,
) -> None:
    """Compresses keys or values for Native Sparse Attention, by a weighted sum over each window of l tokens.

    A sequence of L tokens gives `(L - l) / d + 1` rows, or none if it is shorter than l. The rows of all sequences
    lie end to end.

        output[c, h] = sum(weight[i, h] * input[c * d + i, h] for i < l), within each sequence

    Args:
        input: `[T, N, D]`.
        weight: `[l, N]`, of the input's dtype.
        actSeqLenOptional: Where each sequence ends.
        layoutOptional: `TND`. One of "TND", "BSND", "BSH".
        compressBlockSize: l.
        compressStride: d, the tokens from one window to the next.
        actSeqLenType: 0: the lengths are cumulative.
        output: `[Tc, N, D]`, of the input's dtype. Rows past the last window get zeros.
    """
    _call("aclnnNsaCompress", (input, weight, actSeqLenOptional, layoutOptional, compressBlockSize, compressStride, actSeqLenType, output), None)


def nsa_compress_attention(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    attenMaskOptional: _Tensor | None = None,
    topkMaskOptional: _Tensor | None = None,
    actualSeqQLenOptional: Sequence[int],
    actualCmpSeqKvLenOptional: Sequence[int],
    actualSelSeqKvLenOptional: Sequence[int],
    scaleValue: float,
    headNum: int,
    inputLayout: str = "TND",
    sparseMode: int = 1,
    compressBlockSize: int,
    compressStride: int,
    selectBlockSize: int,
    selectBlockCount: int,
    softmaxMaxOut: _Tensor,
    softmaxSumOut: _Tensor,
    attentionOutOut: _Tensor,
    topkIndicesOut: _Tensor,
) -> None:
    """Attention over compressed keys for training, which also chooses each query's blocks of the uncompressed keys.

    Nothing is causal but by the mask. The result and the statistics are those of `aclnnFlashAttentionVarLenScore` in
    sparse mode 1, so `aclnnFlashAttentionUnpaddingScoreGrad` is the backward pass. d must divide s, with `d <= l <= s`.

        P = softmax(query @ key^T * scaleValue), and 0 outside the sequence
        attentionOut = P @ value
        score[j] = sum(P[(j + 1) * s / d - a - b] for the heads of the group, a < s / d and b < l / d)
        topkIndices = the first n of: the j of topkMask, ascending; the others, by descending score

    Args:
        query: `[T, N, D]`.
        key: `[Tc, Nkv, D]`, of the query's dtype, where Nkv divides N.
        value: `[Tc, Nkv, Dv]`, of the query's dtype.
        attenMaskOptional: `[most queries, most compressed keys]`, or larger, for all sequences: not 0
            where a key is hidden.
        topkMaskOptional: `[most queries, most blocks]`, or larger, for all sequences: not 0 where a
            block is chosen whatever its score.
        actualSeqQLenOptional: Where each sequence's queries end.
        actualCmpSeqKvLenOptional: Where its compressed keys end.
        actualSelSeqKvLenOptional: Where its blocks end: it counts blocks, and not tokens.
        scaleValue: The factor of the scores.
        headNum: N.
        inputLayout: `TND`. One of "TND", "BSND", "BSH".
        sparseMode: 0 or 1. Either applies the mask and nothing else.
        compressBlockSize: l.
        compressStride: d.
        selectBlockSize: s.
        selectBlockCount: n.
        softmaxMaxOut: Each query's greatest score, eight times. The shape is `[T, N, 8]`, but the
            memory holds a block `[N, Sq, 8]` for each sequence.
        softmaxSumOut: Likewise: the sum of `exp(score - greatest)`.
        attentionOutOut: `[T, N, Dv]`, of the query's dtype.
        topkIndicesOut: `[T, Nkv, n]`: blocks of the query's own sequence, and then -1 if it has fewer
            than n. Ties go to the lower.
    """
    _call("aclnnNsaCompressAttention", (query, key, value, attenMaskOptional, topkMaskOptional, actualSeqQLenOptional, actualCmpSeqKvLenOptional, actualSelSeqKvLenOptional, scaleValue, headNum, inputLayout, sparseMode, compressBlockSize, compressStride, selectBlockSize, selectBlockCount, softmaxMaxOut, softmaxSumOut, attentionOutOut, topkIndicesOut), None)


def nsa_compress_attention_infer(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    *,
    attentionMaskOptional: _Tensor | None = None,
    blockTableOptional: _Tensor,
    actualQSeqLenOptional: Sequence[int] | None = None,
    actualCmpKvSeqLenOptional: Sequence[int],
    actualSelKvSeqLenOptional: Sequence[int] | None = None,
    topKMaskOptional: _Tensor | None = None,
    numHeads: int,
    numKeyValueHeads: int,
    selectBlockSize: int,
    selectBlockCount: int,
    compressBlockSize: int,
    compressBlockStride: int,
    scaleValue: float,
    layoutOptional: str = "TND",
    pageBlockSize: int,
    sparseMode: int = 0,
    output: _Tensor,
    topKOutput: _Tensor,
) -> None:
    """Attention over a paged cache of compressed keys, which also chooses each sequence's blocks of the uncompressed keys.

    Each sequence has one query. With Lc compressed keys it has `J = ceil(((Lc - 1) * d + l) / s)` blocks. d must
    divide s, with `d <= l <= s`.

        P = softmax(query @ key^T * scaleValue), and 0 outside the sequence
        output = P @ value
        score[j] = sum(P[(j + 1) * s / d - a - b] for the heads of the group, a < s / d and b < l / d)
        topKOutput = the first n of: 0, J - 2 and J - 1; the others, by descending score

    Args:
        query: `[B, N, D]`, `[B, 1, N, D]` or `[B, 1, N * D]`, as the layout says.
        key: `[pages, P, Nkv * D]` or `[pages, P, Nkv, D]`, of the query's dtype.
        value: Like the keys, with Dv for D.
        attentionMaskOptional: Ignored.
        blockTableOptional: `[B, most pages]`: the pages of each sequence, in order.
        actualQSeqLenOptional: Ignored.
        actualCmpKvSeqLenOptional: Each sequence's own Lc.
        actualSelKvSeqLenOptional: Ignored.
        topKMaskOptional: Ignored.
        numHeads: N.
        numKeyValueHeads: Nkv, which divides N.
        selectBlockSize: s.
        selectBlockCount: n.
        compressBlockSize: l.
        compressBlockStride: d.
        scaleValue: The factor of the scores.
        layoutOptional: That of the query and of the output. One of "TND", "BSND", "BSH".
        pageBlockSize: P.
        sparseMode: 0.
        output: Like the query, with Dv for D.
        topKOutput: `[B, Nkv, n]` or `[B, 1, Nkv, n]`: distinct blocks, and then -1 if J is below n.
            Ties go to the lower.
    """
    _call("aclnnNsaCompressAttentionInfer", (query, key, value, attentionMaskOptional, blockTableOptional, actualQSeqLenOptional, actualCmpKvSeqLenOptional, actualSelKvSeqLenOptional, topKMaskOptional, numHeads, numKeyValueHeads, selectBlockSize, selectBlockCount, compressBlockSize, compressBlockStride, scaleValue, layoutOptional, pageBlockSize, sparseMode, output, topKOutput), None)


def nsa_compress_grad(
    outputGrad: _Tensor,
    input: _Tensor,
    weight: _Tensor,
    actSeqLenOptional: Sequence[int],
    compressBlockSize: int,
    compressStride: int,
    *,
    actSeqLenType: int = 0,
    layoutOptional: str = "TND",
    inputGradOut: _Tensor,
    weightGradOut: _Tensor,
) -> None:
    """The gradients of `aclnnNsaCompress`.

    Tokens that are in no window get zeros.

        inputGrad[c * d + i, h] += weight[i, h] * outputGrad[c, h]
        weightGrad[i, h] += outputGrad[c, h] . input[c * d + i, h]

    Args:
        outputGrad: `[Tc, N, D]`, of the input's dtype.
        input: `[T, N, D]`.
        weight: `[l, N]`, of the input's dtype.
        actSeqLenOptional: Where each sequence ends. A leading zero is an empty sequence.
        compressBlockSize: l.
        compressStride: d, the tokens from one window to the next.
        actSeqLenType: 0: the lengths are cumulative.
        layoutOptional: `TND`. One of "TND", "BSND", "BSH".
        inputGradOut: Like the input.
        weightGradOut: Like the weight.
    """
    _call("aclnnNsaCompressGrad", (outputGrad, input, weight, actSeqLenOptional, compressBlockSize, compressStride, actSeqLenType, layoutOptional, inputGradOut, weightGradOut), None)


def nsa_compress_with_cache(
    input: _Tensor,
    weight: _Tensor,
    slotMapping: _Tensor,
    actSeqLenOptional: Sequence[int],
    blockTableOptional: _Tensor,
    *,
    layoutOptional: str = "TND",
    compressBlockSize: int,
    compressStride: int,
    actSeqLenType: int = 1,
    pageBlockSize: int,
    outputCache: _Tensor,
) -> None:
    """Compresses the window that each sequence's last token has completed, from a paged cache.

    A sequence of L tokens has completed one if `L >= l` and d divides `L - l`. The others write nothing.

        x[j] = input[blockTable[b, j / P], j % P]
        outputCache[slotMapping[b], h] = sum(weight[i, h] * x[L - l + i, h] for i < l)

    Args:
        input: `[pages, P, N, D]`.
        weight: `[l, N]`, of the input's dtype.
        slotMapping: `[B]`: the slot of each sequence that writes, or -1 to skip it. If two name one
            slot, the later wins.
        actSeqLenOptional: Each sequence's own length, L.
        blockTableOptional: `[B, most pages]`: the pages of each sequence, in order.
        layoutOptional: `TND`. One of "TND", "BSND", "BSH".
        compressBlockSize: l.
        compressStride: d, the tokens from one window to the next.
        actSeqLenType: 1: the lengths are not cumulative.
        pageBlockSize: P.
        outputCache: `[slots, N, D]`, of the input's dtype.
    """
    _call("aclnnNsaCompressWithCache", (input, weight, slotMapping, actSeqLenOptional, blockTableOptional, layoutOptional, compressBlockSize, compressStride, actSeqLenType, pageBlockSize, outputCache), None)


def nsa_selected_attention(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    topkIndices: _Tensor,
    *,
    attenMaskOptional: _Tensor | None = None,
    actualSeqQLenOptional: Sequence[int],
    actualSeqKvLenOptional: Sequence[int],
    scaleValue: float,
    headNum: int,
    inputLayout: str = "TND",
    sparseMode: int = 2,
    selectedBlockSize: int,
    selectedBlockCount: int,
    softmaxMaxOut: _Tensor,
    softmaxSumOut: _Tensor,
    attentionOut: _Tensor,
) -> None:
    """Attention for training, in which each query sees only the blocks of keys that are listed for its key head.

    Nothing in those blocks is hidden, not even the keys after the query. A block that is listed twice counts twice. A
    query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its statistics.

        seen = the keys j * s to (j + 1) * s - 1 of the sequence, for each j in topkIndices[t, h / (N / Nkv)]
        attentionOut[t, h] = softmax(query[t, h] @ key[seen]^T * scaleValue) @ value[seen]

    Args:
        query: `[T, N, D]`.
        key: `[Tk, Nkv, D]`, of the query's dtype, where Nkv divides N.
        value: `[Tk, Nkv, Dv]`, of the query's dtype.
        topkIndices: `[T, Nkv, n]`: blocks of the query's own sequence, or -1 for none. A sequence's
            last block may be short.
        attenMaskOptional: Null or empty.
        actualSeqQLenOptional: Where each sequence's queries end.
        actualSeqKvLenOptional: Where its keys end.
        scaleValue: The factor of the scores.
        headNum: N.
        inputLayout: `TND`. One of "TND", "BSND", "BSH".
        sparseMode: 0 or 2. Without a mask neither hides a key.
        selectedBlockSize: s.
        selectedBlockCount: n.
        softmaxMaxOut: `[T, N, 8]`, in that order: each query's greatest score, eight times.
        softmaxSumOut: Likewise: the sum of `exp(score - greatest)`.
        attentionOut: `[T, N, Dv]`, of the query's dtype.
    """
    _call("aclnnNsaSelectedAttention", (query, key, value, topkIndices, attenMaskOptional, actualSeqQLenOptional, actualSeqKvLenOptional, scaleValue, headNum, inputLayout, sparseMode, selectedBlockSize, selectedBlockCount, softmaxMaxOut, softmaxSumOut, attentionOut), None)


def nsa_selected_attention_grad(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    attentionOut: _Tensor,
    attentionOutGrad: _Tensor,
    softmaxMax: _Tensor,
    softmaxSum: _Tensor,
    topkIndices: _Tensor,
    actualSeqQLenOptional: Sequence[int],
    actualSeqKvLenOptional: Sequence[int],
    *,
    attenMaskOptional: _Tensor | None = None,
    scaleValue: float,
    selectedBlockSize: int,
    selectedBlockCount: int,
    headNum: int,
    inputLayout: str = "TND",
    sparseMode: int = 2,
    dqOut: _Tensor,
    dkOut: _Tensor,
    dvOut: _Tensor,
) -> None:
    """The gradients of `aclnnNsaSelectedAttention`.

    It hides no key in a listed block either. The probabilities and their gradients may be rounded to the query's dtype.

        P = exp(query @ key^T * scaleValue - softmaxMax) / softmaxSum, over the keys that each query sees
        dv = P^T @ attentionOutGrad
        dS = P * (attentionOutGrad @ value^T - rowsum(attentionOutGrad * attentionOut)) * scaleValue
        dq = dS @ key
        dk = dS^T @ query

    Args:
        query: As in the forward call.
        key: As in the forward call.
        value: As in the forward call.
        attentionOut: The forward call's result.
        attentionOutGrad: Its gradient.
        softmaxMax: From the forward call.
        softmaxSum: From the forward call.
        topkIndices: As in the forward call.
        actualSeqQLenOptional: Where each sequence's queries end.
        actualSeqKvLenOptional: Where its keys end.
        attenMaskOptional: Null or empty.
        scaleValue: The factor of the scores.
        selectedBlockSize: s.
        selectedBlockCount: n.
        headNum: N.
        inputLayout: `TND`. One of "TND", "BSND", "BSH".
        sparseMode: 0 or 2. Without a mask neither hides a key.
        dqOut: Like the query.
        dkOut: Like the keys. Those that no query sees get zeros.
        dvOut: Like the values.
    """
    _call("aclnnNsaSelectedAttentionGrad", (query, key, value, attentionOut, attentionOutGrad, softmaxMax, softmaxSum, topkIndices, actualSeqQLenOptional, actualSeqKvLenOptional, attenMaskOptional, scaleValue, selectedBlockSize, selectedBlockCount, headNum, inputLayout, sparseMode, dqOut, dkOut, dvOut), None)


def nsa_selected_attention_infer(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    topkIndices: _Tensor,
    *,
    attenMaskOptional: _Tensor | None = None,
    blockTableOptional: _Tensor,
    actualQSeqLenOptional: Sequence[int] | None = None,
    actualKvSeqLenOptional: Sequence[int],
    layoutOptional: str = "BSND",
    numHeads: int,
    numKeyValueHeads: int,
    selectBlockSize: int,
    selectBlockCount: int,
    pageBlockSize: int,
    scaleValue: float,
    sparseMode: int = 0,
    output: _Tensor,
) -> None:
    """Attention over listed blocks of a paged cache, with one query for each sequence.

    A block that is listed twice counts twice. A query that sees no key gives zeros.

        seen = the keys j * s to (j + 1) * s - 1 of the sequence, for each j in topkIndices[b, h / (N / Nkv)]
        output[b, h] = softmax(query[b, h] @ key[seen]^T * scaleValue) @ value[seen]

    Args:
        query: `[B, N, D]`, `[B, 1, N, D]` or `[B, 1, N * D]`, as the layout says.
        key: `[pages, P, Nkv * D]` or `[pages, P, Nkv, D]`, of the query's dtype.
        value: Like the keys, with Dv for D.
        topkIndices: `[B, Nkv, n]` or `[B, 1, Nkv, n]`: blocks of the sequence, whose last may be short.
            -1 ends a list.
        attenMaskOptional: Ignored.
        blockTableOptional: `[B, most pages]`: the pages of each sequence, in order.
        actualQSeqLenOptional: Ignored.
        actualKvSeqLenOptional: Each sequence's own number of keys.
        layoutOptional: That of the query and of the output. One of "TND", "BSND", "BSH".
        numHeads: N.
        numKeyValueHeads: Nkv, which divides N.
        selectBlockSize: s.
        selectBlockCount: n.
        pageBlockSize: P.
        scaleValue: The factor of the scores.
        sparseMode: 0.
        output: Like the query, with Dv for D.
    """
    _call("aclnnNsaSelectedAttentionInfer", (query, key, value, topkIndices, attenMaskOptional, blockTableOptional, actualQSeqLenOptional, actualKvSeqLenOptional, layoutOptional, numHeads, numKeyValueHeads, selectBlockSize, selectBlockCount, pageBlockSize, scaleValue, sparseMode, output), None)


def rotary_position_embedding(
    x: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    *,
    mode: int = 0,
    out: _Tensor,
) -> None:
    """Rotates pairs of features.

    The tables have an entry for every feature, and the two of a pair may differ.

        out[a] = x[a] * cos[a] - x[b] * sin[a]
        out[b] = x[b] * cos[b] + x[a] * sin[b]

    Args:
        x: Four axes, the last of them D.
        cos: Of x's dtype and shape, but any axis before D may be 1.
        sin: Like `cos`.
        mode: The pairs (a, b): (i, i + D/2) for 0, (2i, 2i + 1) for 1, and for 2 as 0 within each half.
            3 puts the even features before the odd ones, and is then as 0.
        out: Like x. It may be x.
    """
    _call("aclnnRotaryPositionEmbedding", (x, cos, sin, mode, out), None)


def rotary_position_embedding_grad(
    dy: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    *,
    xOptional: _Tensor | None = None,
    mode: int = 0,
    dxOut: _Tensor,
    dcosOut: _Tensor | None = None,
    dsinOut: _Tensor | None = None,
) -> None:
    """The gradients of `aclnnRotaryPositionEmbedding`.

        dx[a] = dy[a] * cos[a] + dy[b] * sin[b]
        dx[b] = dy[b] * cos[b] - dy[a] * sin[a]
        dcos = sum(dy * x)
        dsin[a] = -sum(dy[a] * x[b])
        dsin[b] = sum(dy[b] * x[a])

    Args:
        dy: The gradient of the result.
        cos: As in the forward call.
        sin: As in the forward call.
        xOptional: As in the forward call. Without it the tables get no gradients.
        mode: As in the forward call.
        dxOut: Like dy.
        dcosOut: Like `cos`. Without x it is left alone.
        dsinOut: Likewise.
    """
    _call("aclnnRotaryPositionEmbeddingGrad", (dy, cos, sin, xOptional, mode, dxOut, dcosOut, dsinOut), None)


def interleave_rope(
    x: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    out: _Tensor,
) -> None:
    """`aclnnRotaryPositionEmbedding` in mode 3: it reads neighbouring pairs, and writes halves.

        out[i] = x[2i] * cos[i] - x[2i + 1] * sin[i]
        out[D/2 + i] = x[2i + 1] * cos[D/2 + i] + x[2i] * sin[D/2 + i]

    Args:
        x: `[B, N, S, D]`.
        cos: Of x's dtype and shape, but any axis before D may be 1.
        sin: Like `cos`.
        out: Like x. It may be x.
    """
    _call("aclnnInterleaveRope", (x, cos, sin, out), None)


def apply_rotary_pos_emb(
    queryRef: _Tensor,
    keyRef: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    *,
    layout: int = 1,
) -> None:
    """Rotates queries and keys in place.

    The pairs (a, b) are (i, i + D/2).

        x[a], x[b] = x[a] * cos[a] - x[b] * sin[a], x[b] * cos[b] + x[a] * sin[b]

    Args:
        queryRef: `[B, S, heads, D]`, or as the layout says.
        keyRef: Likewise, with heads of its own.
        cos: Likewise, with one head. B and S may be 1.
        sin: Like `cos`.
        layout: 1 for BSND, 2 for SBND, 3 for BNSD.
    """
    _call("aclnnApplyRotaryPosEmb", (queryRef, keyRef, cos, sin, layout), None)


def apply_rotary_pos_emb_v2(
    queryRef: _Tensor,
    keyRef: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    *,
    layout: int = 1,
    rotaryMode: str = "half",
) -> None:
    """Rotates queries and keys in place.

        x[a], x[b] = x[a] * cos[a] - x[b] * sin[a], x[b] * cos[b] + x[a] * sin[b]

    Args:
        queryRef: `[B, S, heads, D]`, or as the layout says.
        keyRef: Likewise, with heads of its own.
        cos: Likewise, with one head. B and S may be 1.
        sin: Like `cos`.
        layout: 1 for BSND, 2 for SBND, 3 for BNSD.
        rotaryMode: The pairs (a, b): (i, i + D/2), (2i, 2i + 1), or the first within each half. One of
            "half", "interleave", "quarter".
    """
    _call("aclnnApplyRotaryPosEmbV2", (queryRef, keyRef, cos, sin, layout, rotaryMode), None)


def rope_with_sin_cos_cache(
    positions: _Tensor,
    queryIn: _Tensor,
    keyIn: _Tensor,
    cosSinCache: _Tensor,
    *,
    mropeSection: Sequence[int] | None = None,
    headSize: int,
    isNeoxStyle: bool = True,
    queryOut: _Tensor,
    keyOut: _Tensor,
) -> None:
    """Rotates queries and keys by the angles that a table has for each token's position.

    Only the first `rot` features of each head rotate. The rest are copied.

        cos, sin = split(cosSinCache[positions[t]])
        x[a], x[b] = x[a] * cos[i] - x[b] * sin[i], x[b] * cos[i] + x[a] * sin[i]

    Args:
        positions: `[T]`, or `[3, T]` with sections.
        queryIn: `[T, heads * headSize]`.
        keyIn: Likewise, with heads of its own.
        cosSinCache: `[positions, rot]`, of the queries' dtype: rot/2 cosines, and then as many sines.
        mropeSection: How many pairs take their position from each row of `positions`. A first one of 0
            is as null.
        headSize: At least rot.
        isNeoxStyle: Whether pair i is (i, i + rot/2), or else (2i, 2i + 1).
        queryOut: Like `queryIn`. It may be that.
        keyOut: Like `keyIn`. It may be that.
    """
    _call("aclnnRopeWithSinCosCache", (positions, queryIn, keyIn, cosSinCache, mropeSection, headSize, isNeoxStyle, queryOut, keyOut), None)


def dequant_rope_quant_kvcache(
    x: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    kCacheRef: _Tensor,
    vCacheRef: _Tensor,
    indices: _Tensor,
    scaleK: _Tensor,
    scaleV: _Tensor,
    *,
    offsetKOptional: _Tensor | None = None,
    offsetVOptional: _Tensor | None = None,
    weightScaleOptional: _Tensor | None = None,
    activationScaleOptional: _Tensor | None = None,
    biasOptional: _Tensor | None = None,
    sizeSplits: Sequence[int],
    quantModeOptional: str = "static",
    layoutOptional: str = "BSND",
    kvOutput: bool = False,
    cacheModeOptional: str = "contiguous",
    qOut: _Tensor,
    kOut: _Tensor | None = None,
    vOut: _Tensor | None = None,
) -> None:
    """Cuts the result of a fused projection into queries, keys and values, rotates the first two, and stores the last
    two in caches of i8.

    The pairs are (i, i + D/2). A dequantised x, and the keys before they are quantised, are rounded to the tables'
    dtype. `[B, S]` may be `[B]` throughout.

        for x of i32: x = (x + bias of i32) * weightScale * activationScale + floating bias
        q, k, v = split(x, sizeSplits)
        q, k = rope(q), rope(k)
        kCache[place] = i8(k * scaleK + offsetK), and v likewise

    Args:
        x: `[B, S, (Nq + 2 * Nkv) * D]`, of the tables' dtype or i32.
        cos: `[B, S, 1, D]`, or `[B, D]`.
        sin: Like `cos`.
        kCacheRef: `[C1, C2, Nkv, D]`.
        vCacheRef: Like that cache.
        indices: If `contiguous`, one for each sequence, whose token s goes to `[b, indices[b] + s]`.
            With `page`, each token's row among all `C1 * C2`, or a negative number to skip it.
        scaleK: `Nkv * D` numbers, or one.
        scaleV: Likewise.
        offsetKOptional: Likewise.
        offsetVOptional: Likewise.
        weightScaleOptional: One for each column. Only an x of i32 reads it, and needs it.
        activationScaleOptional: For an x of i32: one for each token.
        biasOptional: For an x of i32: one for each column.
        sizeSplits: `Nq * D`, and twice `Nkv * D`.
        quantModeOptional: `static`. One of "static", "dynamic".
        layoutOptional: `BSND`. One of "BSND", "BNSD".
        kvOutput: Whether `kOut` and `vOut` are written.
        cacheModeOptional: See `indices`. One of "contiguous", "page".
        qOut: `[B, S, Nq, D]`, of the tables' dtype.
        kOut: `[B, S, Nkv, D]`, likewise.
        vOut: Likewise.
    """
    _call("aclnnDequantRopeQuantKvcache", (x, cos, sin, kCacheRef, vCacheRef, indices, scaleK, scaleV, offsetKOptional, offsetVOptional, weightScaleOptional, activationScaleOptional, biasOptional, sizeSplits, quantModeOptional, layoutOptional, kvOutput, cacheModeOptional, qOut, kOut, vOut), None)


@collective
def matmul_all_reduce(
    x1: _Tensor,
    x2: _Tensor,
    *,
    bias: _Tensor | None = None,
    group: _native.Group,
    reduceOp: str = "sum",
    commTurn: int = 0,
    streamMode: int = 1,
    output: _Tensor,
) -> None:
    """Multiplies on every rank, and gives every rank the sum.

    Each rank adds its own bias, so the same one on all counts W times. The sum is kept in f32, in rank
    order.

        output = sum(x1[r] @ x2[r] + bias[r] for r in ranks)

    Args:
        x1: `[m, k]` or `[b, s, k]`.
        x2: `[k, n]` of that dtype, with any strides.
        bias: `[n]`, of that dtype.
        group: The ranks.
        reduceOp: How the products are joined. One of "sum".
        commTurn: A hint, which is not needed.
        streamMode: 1.
        output: Like x1, with n for k.
    """
    _call("aclnnMatmulAllReduce", (x1, x2, bias, group, reduceOp, commTurn, streamMode, output), None)


@collective
def all_gather_matmul(
    x1: _Tensor,
    x2: _Tensor,
    *,
    bias: _Tensor | None = None,
    group: _native.Group,
    gatherIndex: int = 0,
    commTurn: int = 0,
    streamMode: int = 1,
    output: _Tensor,
    gatherOut: _Tensor | None = None,
) -> None:
    """Stacks the rows of every rank, and multiplies them by this rank's weight.

        gatherOut = concat(x1[r] for r in ranks)
        output = gatherOut @ x2 + bias

    Args:
        x1: `[m, k]`.
        x2: `[k, n]` of that dtype, with any strides.
        bias: `[n]`, of that dtype.
        group: The ranks.
        gatherIndex: 0.
        commTurn: A hint, which is not needed.
        streamMode: 1.
        output: `[W * m, n]`.
        gatherOut: `[W * m, k]`. An empty one is as null.
    """
    _call("aclnnAllGatherMatmul", (x1, x2, bias, group, gatherIndex, commTurn, streamMode, output, gatherOut), None)


@collective
def matmul_reduce_scatter(
    x1: _Tensor,
    x2: _Tensor,
    *,
    bias: _Tensor | None = None,
    group: _native.Group,
    reduceOp: str = "sum",
    commTurn: int = 0,
    streamMode: int = 1,
    output: _Tensor,
) -> None:
    """Multiplies on every rank, and gives each rank its block of the rows of the sum.

    Each rank adds its own bias, so the same one on all counts W times. The sum is kept in f32, in rank
    order.

        output = split(sum(x1[r] @ x2[r] + bias[r] for r in ranks), W)[rank]

    Args:
        x1: `[m, k]`, where W divides m.
        x2: `[k, n]` of that dtype, with any strides.
        bias: `[n]`, of that dtype.
        group: The ranks.
        reduceOp: How the products are joined. One of "sum".
        commTurn: A hint, which is not needed.
        streamMode: 1.
        output: `[m / W, n]`.
    """
    _call("aclnnMatmulReduceScatter", (x1, x2, bias, group, reduceOp, commTurn, streamMode, output), None)


@collective
def matmul_all_reduce_add_rms_norm(
    x1: _Tensor,
    x2: _Tensor,
    *,
    bias: _Tensor | None = None,
    residual: _Tensor,
    gamma: _Tensor,
    epsilon: float = 1e-6,
    group: _native.Group,
    reduceOp: str = "sum",
    commTurn: int = 0,
    streamMode: int = 1,
    y: _Tensor,
    normOut: _Tensor,
) -> None:
    """`aclnnMatmulAllReduce`, a residual and an RMS norm.

    The sum over the ranks is rounded to x1's dtype, and so is y before it is normalised.

        y = sum(x1[r] @ x2[r] + bias[r] for r in ranks) + residual
        normOut = y * gamma / sqrt(mean(y^2) + epsilon)

    Args:
        x1: `[b, s, k]` or `[b * s, k]`.
        x2: `[k, n]` of that dtype, with any strides.
        bias: `[n]`, of that dtype.
        residual: `[b, s, n]`, of that dtype.
        gamma: `[n]`, of that dtype.
        epsilon: Between 0 and 1.
        group: The ranks.
        reduceOp: How the products are joined. One of "sum".
        commTurn: A hint, which is not needed.
        streamMode: 1.
        y: Like the residual. It may be that.
        normOut: Like the residual.
    """
    _call("aclnnMatmulAllReduceAddRmsNorm", (x1, x2, bias, residual, gamma, epsilon, group, reduceOp, commTurn, streamMode, y, normOut), None)


@collective
def inplace_matmul_all_reduce_add_rms_norm(
    x1: _Tensor,
    x2: _Tensor,
    *,
    bias: _Tensor | None = None,
    residual: _Tensor,
    gamma: _Tensor,
    epsilon: float = 1e-6,
    group: _native.Group,
    reduceOp: str = "sum",
    commTurn: int = 0,
    streamMode: int = 1,
    normOut: _Tensor,
) -> None:
    """`aclnnMatmulAllReduceAddRmsNorm`, with y written over the residual.

        residual += sum(x1[r] @ x2[r] + bias[r] for r in ranks)
        normOut = residual * gamma / sqrt(mean(residual^2) + epsilon)

    Args:
        x1: `[b, s, k]` or `[b * s, k]`.
        x2: `[k, n]` of that dtype, with any strides.
        bias: `[n]`, of that dtype.
        residual: `[b, s, n]`, of that dtype. The sum is added to it.
        gamma: `[n]`, of that dtype.
        epsilon: Between 0 and 1.
        group: The ranks.
        reduceOp: How the products are joined. One of "sum".
        commTurn: A hint, which is not needed.
        streamMode: 1.
        normOut: Like the residual.
    """
    _call("aclnnInplaceMatmulAllReduceAddRmsNorm", (x1, x2, bias, residual, gamma, epsilon, group, reduceOp, commTurn, streamMode, normOut), None)


@collective
def moe_distribute_dispatch(
    x: _Tensor,
    expertIds: _Tensor,
    *,
    scalesOptional: _Tensor | None = None,
    xActiveMaskOptional: _Tensor | None = None,
    expertScalesOptional: _Tensor | None = None,
    groupEp: _native.Group,
    epWorldSize: int,
    epRankId: int,
    moeExpertNum: int,
    groupTp: _native.Group | None = None,
    tpWorldSize: int = 0,
    tpRankId: int = 0,
    expertShardType: int = 0,
    sharedExpertNum: int = 0,
    sharedExpertRankNum: int = 0,
    quantMode: int = 0,
    globalBs: int = 0,
    expertTokenNumsType: int = 1,
    expandXOut: _Tensor,
    dynamicScalesOut: _Tensor | None = None,
    expandIdxOut: _Tensor | None = None,
    expertTokenNumsOut: _Tensor,
    epRecvCountsOut: _Tensor | None = None,
    tpRecvCountsOut: _Tensor | None = None,
    expandScalesOut: _Tensor | None = None,
) -> None:
    """Sends each token's row to the ranks of its experts, and to those of the shared experts.

    With P ranks, of which the first Ps have shared experts, each other rank has `L = moeExpertNum / (P -
    Ps)` experts. Rows arrive by expert, then by the rank that sent them, then by token, and the rows
    after them are not written. With a second rank in `groupTp`, L must be 1, and its rows follow this
    rank's.

        expert e is on rank Ps + e // L
        shared expert j of rank r is on rank j * c + r % c, where c = Ps // sharedExpertNum
        with quantMode 2: v = x[t] * scales[expert], dynamicScale = max(abs(v)) / 127, row = i8(v / dynamicScale)

    Args:
        x: `[Bs, H]`.
        expertIds: `[Bs, K]`, below `moeExpertNum`.
        scalesOptional: For quantising: `[sharedExpertNum + moeExpertNum, H]`, the shared experts first.
        xActiveMaskOptional: `[Bs]` or `[Bs, K]`, true for what takes part.
        expertScalesOptional: Not used: the combine applies the weights.
        groupEp: The ranks that share the experts.
        epWorldSize: P, the size of that group.
        epRankId: The caller's rank in it.
        moeExpertNum: The experts that are not shared.
        groupTp: The two ranks that share each expert's weights, if there are two.
        tpWorldSize: 2, or 0 or 1 without that group.
        tpRankId: The caller's rank in it.
        expertShardType: 0.
        sharedExpertNum: How many shared experts there are. It divides Ps.
        sharedExpertRankNum: Ps, below P.
        quantMode: 0, or 2 for rows of i8.
        globalBs: 0, or P times the most tokens that any rank has. The rows of `expandXOut` are the
            capacity either way.
        expertTokenNumsType: Whether `expertTokenNumsOut` is cumulative (0), or has each expert's own
            count (1).
        expandXOut: `[capacity, H]`, of x's dtype or i8. If the rows do not fit, every rank gets an
            error.
        dynamicScalesOut: For quantising: a scale for each row. Otherwise it gets ones.
        expandIdxOut: Opaque. It gets zeros, as the combine finds the routes again from the ids.
        expertTokenNumsOut: `[L]`, or `[1]` on a rank of shared experts.
        epRecvCountsOut: Where the rows from `groupEp` end, for each expert and then each sender. The
            last repeats to the end.
        tpRecvCountsOut: The rows that each rank of `groupTp` has had from its `groupEp`, and then
            zeros.
        expandScalesOut: Opaque. It gets zeros, as the combine applies the weights on the token's own
            rank.
    """
    _call("aclnnMoeDistributeDispatch", (x, expertIds, scalesOptional, xActiveMaskOptional, expertScalesOptional, groupEp, epWorldSize, epRankId, moeExpertNum, groupTp, tpWorldSize, tpRankId, expertShardType, sharedExpertNum, sharedExpertRankNum, quantMode, globalBs, expertTokenNumsType, expandXOut, dynamicScalesOut, expandIdxOut, expertTokenNumsOut, epRecvCountsOut, tpRecvCountsOut, expandScalesOut), None)


@collective
def moe_distribute_dispatch_v2(
    x: _Tensor,
    expertIds: _Tensor,
    *,
    scalesOptional: _Tensor | None = None,
    xActiveMaskOptional: _Tensor | None = None,
    expertScalesOptional: _Tensor | None = None,
    groupEp: _native.Group,
    epWorldSize: int,
    epRankId: int,
    moeExpertNum: int,
    groupTp: _native.Group | None = None,
    tpWorldSize: int = 0,
    tpRankId: int = 0,
    expertShardType: int = 0,
    sharedExpertNum: int = 0,
    sharedExpertRankNum: int = 0,
    quantMode: int = 0,
    globalBs: int = 0,
    expertTokenNumsType: int = 1,
    commAlg: str | None = None,
    expandXOut: _Tensor,
    dynamicScalesOut: _Tensor | None = None,
    assistInfoForCombineOut: _Tensor | None = None,
    expertTokenNumsOut: _Tensor,
    epRecvCountsOut: _Tensor | None = None,
    tpRecvCountsOut: _Tensor | None = None,
    expandScalesOut: _Tensor | None = None,
) -> None:
    """Sends each token's row to the ranks of its experts, and to those of the shared experts.

    With P ranks, of which the first Ps have shared experts, each other rank has `L = moeExpertNum / (P -
    Ps)` experts. Rows arrive by expert, then by the rank that sent them, then by token, and the rows
    after them are not written. With a second rank in `groupTp`, L must be 1, and its rows follow this
    rank's.

        expert e is on rank Ps + e // L
        shared expert j of rank r is on rank j * c + r % c, where c = Ps // sharedExpertNum
        with quantMode 2: v = x[t] * scales[expert], dynamicScale = max(abs(v)) / 127, row = i8(v / dynamicScale)

    Args:
        x: `[Bs, H]`.
        expertIds: `[Bs, K]`, below `moeExpertNum`.
        scalesOptional: For quantising: `[sharedExpertNum + moeExpertNum, H]`, the shared experts first.
        xActiveMaskOptional: `[Bs]` or `[Bs, K]`, true for what takes part.
        expertScalesOptional: Not used: the combine applies the weights.
        groupEp: The ranks that share the experts.
        epWorldSize: P, the size of that group.
        epRankId: The caller's rank in it.
        moeExpertNum: The experts that are not shared.
        groupTp: The two ranks that share each expert's weights, if there are two.
        tpWorldSize: 2, or 0 or 1 without that group.
        tpRankId: The caller's rank in it.
        expertShardType: 0.
        sharedExpertNum: How many shared experts there are. It divides Ps.
        sharedExpertRankNum: Ps, below P.
        quantMode: 0, or 2 for rows of i8.
        globalBs: 0, or P times the most tokens that any rank has. The rows of `expandXOut` are the
            capacity either way.
        expertTokenNumsType: Whether `expertTokenNumsOut` is cumulative (0), or has each expert's own
            count (1).
        commAlg: A hint, which is not needed. One of "", "fullmesh", "hierarchy", "fullmesh_v1",
            "fullmesh_v2", "0".
        expandXOut: `[capacity, H]`, of x's dtype or i8. If the rows do not fit, every rank gets an
            error.
        dynamicScalesOut: For quantising: a scale for each row. Otherwise it gets ones.
        assistInfoForCombineOut: Opaque. It gets zeros, as the combine finds the routes again from the
            ids.
        expertTokenNumsOut: `[L]`, or `[1]` on a rank of shared experts.
        epRecvCountsOut: Where the rows from `groupEp` end, for each expert and then each sender. The
            last repeats to the end.
        tpRecvCountsOut: The rows that each rank of `groupTp` has had from its `groupEp`, and then
            zeros.
        expandScalesOut: Opaque. It gets zeros, as the combine applies the weights on the token's own
            rank.
    """
    _call("aclnnMoeDistributeDispatchV2", (x, expertIds, scalesOptional, xActiveMaskOptional, expertScalesOptional, groupEp, epWorldSize, epRankId, moeExpertNum, groupTp, tpWorldSize, tpRankId, expertShardType, sharedExpertNum, sharedExpertRankNum, quantMode, globalBs, expertTokenNumsType, commAlg, expandXOut, dynamicScalesOut, assistInfoForCombineOut, expertTokenNumsOut, epRecvCountsOut, tpRecvCountsOut, expandScalesOut), None)


@collective
def moe_distribute_combine(
    expandX: _Tensor,
    expertIds: _Tensor,
    *,
    expandIdx: _Tensor | None = None,
    epSendCounts: _Tensor | None = None,
    expertScales: _Tensor,
    tpSendCountsOptional: _Tensor | None = None,
    xActiveMaskOptional: _Tensor | None = None,
    activationScaleOptional: _Tensor | None = None,
    weightScaleOptional: _Tensor | None = None,
    groupListOptional: _Tensor | None = None,
    expandScalesOptional: _Tensor | None = None,
    groupEp: _native.Group,
    epWorldSize: int,
    epRankId: int,
    moeExpertNum: int,
    groupTp: _native.Group | None = None,
    tpWorldSize: int = 0,
    tpRankId: int = 0,
    expertShardType: int = 0,
    sharedExpertNum: int = 0,
    sharedExpertRankNum: int = 0,
    globalBs: int = 0,
    outDtype: int = 0,
    commQuantMode: int = 0,
    groupListType: int = 0,
    xOut: _Tensor,
) -> None:
    """Sends the experts' results back the way that their rows came, and adds up each token's.

    The sum is kept in f32. The two results of a row with a second rank in `groupTp` are added and rounded
    first. A token that takes no part gets zeros.

        xOut[t] = sum(expertScales[t, j] * result(t, j) for j in range(K)) + sum(shared results of t) + sharedExpertX[t]

    Args:
        expandX: `[capacity, H]`: a result for each row that arrived.
        expertIds: As they were dispatched.
        expandIdx: Not needed: the routes follow from `expertIds` and the mask.
        epSendCounts: Not needed.
        expertScales: `[Bs, K]`.
        tpSendCountsOptional: Not needed.
        xActiveMaskOptional: As it was for the dispatch.
        activationScaleOptional: Null.
        weightScaleOptional: Null.
        groupListOptional: Null.
        expandScalesOptional: Not needed.
        groupEp: As for the dispatch.
        epWorldSize: Likewise.
        epRankId: Likewise.
        moeExpertNum: Likewise.
        groupTp: Likewise.
        tpWorldSize: Likewise.
        tpRankId: Likewise.
        expertShardType: 0.
        sharedExpertNum: As for the dispatch.
        sharedExpertRankNum: Likewise.
        globalBs: Likewise.
        outDtype: 0.
        commQuantMode: 0, or 2 to allow a lossy transport. The rows travel exactly either way.
        groupListType: Not used.
        xOut: The sum, of the results' dtype: `[Bs, H]`, or like the residual if there is one.
    """
    _call("aclnnMoeDistributeCombine", (expandX, expertIds, expandIdx, epSendCounts, expertScales, tpSendCountsOptional, xActiveMaskOptional, activationScaleOptional, weightScaleOptional, groupListOptional, expandScalesOptional, groupEp, epWorldSize, epRankId, moeExpertNum, groupTp, tpWorldSize, tpRankId, expertShardType, sharedExpertNum, sharedExpertRankNum, globalBs, outDtype, commQuantMode, groupListType, xOut), None)


@collective
def moe_distribute_combine_v2(
    expandX: _Tensor,
    expertIds: _Tensor,
    *,
    assistInfoForCombine: _Tensor | None = None,
    epSendCounts: _Tensor | None = None,
    expertScales: _Tensor,
    tpSendCountsOptional: _Tensor | None = None,
    xActiveMaskOptional: _Tensor | None = None,
    activationScaleOptional: _Tensor | None = None,
    weightScaleOptional: _Tensor | None = None,
    groupListOptional: _Tensor | None = None,
    expandScalesOptional: _Tensor | None = None,
    sharedExpertXOptional: _Tensor | None = None,
    groupEp: _native.Group,
    epWorldSize: int,
    epRankId: int,
    moeExpertNum: int,
    groupTp: _native.Group | None = None,
    tpWorldSize: int = 0,
    tpRankId: int = 0,
    expertShardType: int = 0,
    sharedExpertNum: int = 0,
    sharedExpertRankNum: int = 0,
    globalBs: int = 0,
    outDtype: int = 0,
    commQuantMode: int = 0,
    groupListType: int = 0,
    commAlg: str | None = None,
    xOut: _Tensor,
) -> None:
    """Sends the experts' results back the way that their rows came, and adds up each token's.

    The sum is kept in f32. The two results of a row with a second rank in `groupTp` are added and rounded
    first. A token that takes no part gets zeros.

        xOut[t] = sum(expertScales[t, j] * result(t, j) for j in range(K)) + sum(shared results of t) + sharedExpertX[t]

    Args:
        expandX: `[capacity, H]`: a result for each row that arrived.
        expertIds: As they were dispatched.
        assistInfoForCombine: Not needed: the routes follow from `expertIds` and the mask.
        epSendCounts: Not needed.
        expertScales: `[Bs, K]`.
        tpSendCountsOptional: Not needed.
        xActiveMaskOptional: As it was for the dispatch.
        activationScaleOptional: Null.
        weightScaleOptional: Null.
        groupListOptional: Null.
        expandScalesOptional: Not needed.
        sharedExpertXOptional: `[Bs, H]` or `[b, s, H]`, if no rank has shared experts.
        groupEp: As for the dispatch.
        epWorldSize: Likewise.
        epRankId: Likewise.
        moeExpertNum: Likewise.
        groupTp: Likewise.
        tpWorldSize: Likewise.
        tpRankId: Likewise.
        expertShardType: 0.
        sharedExpertNum: As for the dispatch.
        sharedExpertRankNum: Likewise.
        globalBs: Likewise.
        outDtype: 0.
        commQuantMode: 0, or 2 to allow a lossy transport. The rows travel exactly either way.
        groupListType: Not used.
        commAlg: A hint, which is not needed. One of "", "fullmesh", "hierarchy", "fullmesh_v1",
            "fullmesh_v2", "0".
        xOut: The sum, of the results' dtype: `[Bs, H]`, or like the residual if there is one.
    """
    _call("aclnnMoeDistributeCombineV2", (expandX, expertIds, assistInfoForCombine, epSendCounts, expertScales, tpSendCountsOptional, xActiveMaskOptional, activationScaleOptional, weightScaleOptional, groupListOptional, expandScalesOptional, sharedExpertXOptional, groupEp, epWorldSize, epRankId, moeExpertNum, groupTp, tpWorldSize, tpRankId, expertShardType, sharedExpertNum, sharedExpertRankNum, globalBs, outDtype, commQuantMode, groupListType, commAlg, xOut), None)


@collective
def moe_distribute_combine_add_rms_norm(
    expandX: _Tensor,
    expertIds: _Tensor,
    *,
    assistInfoForCombine: _Tensor | None = None,
    epSendCounts: _Tensor | None = None,
    expertScales: _Tensor,
    residualX: _Tensor,
    gamma: _Tensor,
    tpSendCountsOptional: _Tensor | None = None,
    xActiveMaskOptional: _Tensor | None = None,
    activationScaleOptional: _Tensor | None = None,
    weightScaleOptional: _Tensor | None = None,
    groupListOptional: _Tensor | None = None,
    expandScalesOptional: _Tensor | None = None,
    sharedExpertXOptional: _Tensor | None = None,
    groupEp: _native.Group,
    epWorldSize: int,
    epRankId: int,
    moeExpertNum: int,
    groupTp: _native.Group | None = None,
    tpWorldSize: int = 0,
    tpRankId: int = 0,
    expertShardType: int = 0,
    sharedExpertNum: int = 0,
    sharedExpertRankNum: int = 0,
    globalBs: int = 0,
    outDtype: int = 0,
    commQuantMode: int = 0,
    groupListType: int = 0,
    commAlg: str | None = None,
    normEps: float = 1e-6,
    yOut: _Tensor,
    rstdOut: _Tensor | None = None,
    xOut: _Tensor,
) -> None:
    """Sends the experts' results back the way that their rows came, and adds up each token's.

    The sum is kept in f32. The two results of a row with a second rank in `groupTp` are added and rounded
    first. A token that takes no part gets zeros.

    This version adds `residualX` to the sum before it is rounded, so a token that takes no part gets its
    residual. Then `rstdOut = 1 / sqrt(mean(xOut^2) + normEps)` and `yOut = xOut * rstdOut * gamma`.

        xOut[t] = sum(expertScales[t, j] * result(t, j) for j in range(K)) + sum(shared results of t) + sharedExpertX[t]

    Args:
        expandX: `[capacity, H]`: a result for each row that arrived.
        expertIds: As they were dispatched.
        assistInfoForCombine: Not needed: the routes follow from `expertIds` and the mask.
        epSendCounts: Not needed.
        expertScales: `[Bs, K]`.
        residualX: `[Bs, 1, H]`, of the results' dtype.
        gamma: `[H]`, of that dtype.
        tpSendCountsOptional: Not needed.
        xActiveMaskOptional: As it was for the dispatch.
        activationScaleOptional: Null.
        weightScaleOptional: Null.
        groupListOptional: Null.
        expandScalesOptional: Not needed.
        sharedExpertXOptional: `[Bs, H]` or `[b, s, H]`, if no rank has shared experts.
        groupEp: As for the dispatch.
        epWorldSize: Likewise.
        epRankId: Likewise.
        moeExpertNum: Likewise.
        groupTp: Likewise.
        tpWorldSize: Likewise.
        tpRankId: Likewise.
        expertShardType: 0.
        sharedExpertNum: As for the dispatch.
        sharedExpertRankNum: Likewise.
        globalBs: Likewise.
        outDtype: 0.
        commQuantMode: 0, or 2 to allow a lossy transport. The rows travel exactly either way.
        groupListType: Not used.
        commAlg: A hint, which is not needed. One of "", "fullmesh", "hierarchy", "fullmesh_v1",
            "fullmesh_v2", "0".
        normEps: Added to the mean square. It must not be negative.
        yOut: The normalised sum, like `residualX`.
        rstdOut: `[Bs, 1, 1]`: the factor that normalises each token.
        xOut: The sum, of the results' dtype: `[Bs, H]`, or like the residual if there is one.
    """
    _call("aclnnMoeDistributeCombineAddRmsNorm", (expandX, expertIds, assistInfoForCombine, epSendCounts, expertScales, residualX, gamma, tpSendCountsOptional, xActiveMaskOptional, activationScaleOptional, weightScaleOptional, groupListOptional, expandScalesOptional, sharedExpertXOptional, groupEp, epWorldSize, epRankId, moeExpertNum, groupTp, tpWorldSize, tpRankId, expertShardType, sharedExpertNum, sharedExpertRankNum, globalBs, outDtype, commQuantMode, groupListType, commAlg, normEps, yOut, rstdOut, xOut), None)


def moe_update_expert(
    expertIds: _Tensor,
    eplbTable: _Tensor,
    *,
    expertScalesOptional: _Tensor | None = None,
    pruningThresholdOptional: _Tensor | None = None,
    activeMaskOptional: _Tensor | None = None,
    localRankId: int = -1,
    worldSize: int = -1,
    balanceMode: int = 0,
    balancedExpertIds: _Tensor,
    balancedActiveMask: _Tensor | None = None,
) -> None:
    """Replaces each logical expert by one of its replicas, and prunes the slots that have little weight.

    It does not communicate. Its outputs are the ids and the mask of a dispatch. Without thresholds, every slot of an
    active token is kept.

        n, *replicas = eplbTable[expertIds[t, j]]
        balancedExpertIds[t, j] = replicas[localRankId // ceil(worldSize / n) if balanceMode == 0 else t % n]
        balancedActiveMask[t, j] = activeMask[t] and expertScales[t, j] >= pruningThreshold[j] * sum(expertScales[t])

    Args:
        expertIds: `[Bs, K]`, below E.
        eplbTable: `[E, F]`: for each expert a count n, from 1 to F - 1, and then the ids of its n
            replicas.
        expertScalesOptional: `[Bs, K]`, for pruning.
        pruningThresholdOptional: `[K]` or `[1, K]`: the least share of a token's weight that keeps each
            slot. It comes with the scales.
        activeMaskOptional: `[Bs]`, true for the tokens that take part.
        localRankId: For mode 0: the caller's rank.
        worldSize: For mode 0: the number of ranks.
        balanceMode: Whether the replica is chosen by the rank (0) or by the token (1).
        balancedExpertIds: Like `expertIds`.
        balancedActiveMask: `[Bs, K]`, true for the slots that are kept.
    """
    _call("aclnnMoeUpdateExpert", (expertIds, eplbTable, expertScalesOptional, pruningThresholdOptional, activeMaskOptional, localRankId, worldSize, balanceMode, balancedExpertIds, balancedActiveMask), None)


@collective
def allto_allv_grouped_mat_mul(
    gmmX: _Tensor,
    gmmWeight: _Tensor,
    *,
    sendCountsTensorOptional: _Tensor | None = None,
    recvCountsTensorOptional: _Tensor | None = None,
    mmXOptional: _Tensor | None = None,
    mmWeightOptional: _Tensor | None = None,
    group: _native.Group,
    epWorldSize: int,
    sendCounts: Sequence[int],
    recvCounts: Sequence[int],
    transGmmWeight: bool = False,
    transMmWeight: bool = False,
    permuteOutFlag: bool = False,
    gmmY: _Tensor,
    mmYOptional: _Tensor | None = None,
    permuteOutOptional: _Tensor | None = None,
) -> None:
    """Sends rows to the ranks of their experts, and multiplies those that arrive by their experts' weights.

    Rows arrive by expert, and then by the rank that sent them. If a rank expects another count than it is sent,
    every rank gets an error.

        permuteOut = concat(rows from rank p for expert e, for e in range(L) for p in range(P))
        gmmY[i] = permuteOut[i] @ gmmWeight[expert of row i]
        mmY = mmX @ mmWeight

    Args:
        gmmX: `[sum(sendCounts), H]`, sorted by expert among all P * L.
        gmmWeight: `[L, H, N]` of that dtype, with any strides.
        sendCountsTensorOptional: Null.
        recvCountsTensorOptional: Null.
        mmXOptional: `[Bs, H2]` of that dtype: the rows for a shared expert, which stay on this rank.
        mmWeightOptional: `[H2, N2]` of that dtype, with any strides.
        group: The ranks that share the experts.
        epWorldSize: P, the size of that group.
        sendCounts: P * L counts: entry `p * L + e` is the rows for expert e of rank p.
        recvCounts: P * L counts: entry `p * L + e` is the rows from rank p for this rank's expert e.
        transGmmWeight: Whether `gmmWeight` is `[L, N, H]`.
        transMmWeight: Whether `mmWeightOptional` is `[N2, H2]`.
        permuteOutFlag: Whether `permuteOutOptional` is written.
        gmmY: `[sum(recvCounts), N]`.
        mmYOptional: `[Bs, N2]`, if there is an `mmXOptional`.
        permuteOutOptional: `[sum(recvCounts), H]`: the rows that arrived.
    """
    _call("aclnnAlltoAllvGroupedMatMul", (gmmX, gmmWeight, sendCountsTensorOptional, recvCountsTensorOptional, mmXOptional, mmWeightOptional, group, epWorldSize, sendCounts, recvCounts, transGmmWeight, transMmWeight, permuteOutFlag, gmmY, mmYOptional, permuteOutOptional), None)


@collective
def grouped_mat_mul_allto_allv(
    gmmX: _Tensor,
    gmmWeight: _Tensor,
    *,
    sendCountsTensorOptional: _Tensor | None = None,
    recvCountsTensorOptional: _Tensor | None = None,
    mmXOptional: _Tensor | None = None,
    mmWeightOptional: _Tensor | None = None,
    group: _native.Group,
    epWorldSize: int,
    sendCounts: Sequence[int],
    recvCounts: Sequence[int],
    transGmmWeight: bool = False,
    transMmWeight: bool = False,
    gmmY: _Tensor,
    mmYOptional: _Tensor | None = None,
) -> None:
    """Multiplies rows by their experts' weights, and sends the results to the ranks that the rows came from.

    It undoes the exchange of `aclnnAlltoAllvGroupedMatMul`, and takes that call's two lists swapped. Results arrive
    sorted by expert among all P * L, and nothing is summed.

        results[i] = gmmX[i] @ gmmWeight[expert of row i]
        gmmY = concat(results from rank p of expert e, for p in range(P) for e in range(L))
        mmY = mmX @ mmWeight

    Args:
        gmmX: `[sum(sendCounts), H]`, sorted by expert and then by the rank that each row goes to.
        gmmWeight: `[L, H, N]` of that dtype, with any strides.
        sendCountsTensorOptional: Null.
        recvCountsTensorOptional: Null.
        mmXOptional: `[Bs, H2]` of that dtype: the rows for a shared expert, which stay on this rank.
        mmWeightOptional: `[H2, N2]` of that dtype, with any strides.
        group: The ranks that share the experts.
        epWorldSize: P, the size of that group.
        sendCounts: P * L counts: entry `p * L + e` is the rows of this rank's expert e for rank p.
        recvCounts: P * L counts: entry `p * L + e` is the rows from expert e of rank p.
        transGmmWeight: Whether `gmmWeight` is `[L, N, H]`.
        transMmWeight: Whether `mmWeightOptional` is `[N2, H2]`.
        gmmY: `[sum(recvCounts), N]`.
        mmYOptional: `[Bs, N2]`, if there is an `mmXOptional`.
    """
    _call("aclnnGroupedMatMulAlltoAllv", (gmmX, gmmWeight, sendCountsTensorOptional, recvCountsTensorOptional, mmXOptional, mmWeightOptional, group, epWorldSize, sendCounts, recvCounts, transGmmWeight, transMmWeight, gmmY, mmYOptional), None)


@collective
def allto_all_all_gather_batch_mat_mul(
    x: _Tensor,
    weight: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    groupEp: _native.Group,
    groupTp: _native.Group | None = None,
    epWorldSize: int,
    tpWorldSize: int = 1,
    shardType: int = 0,
    actType: int = 0,
    y1: _Tensor,
    y2Optional: _Tensor | None = None,
    y3Optional: _Tensor | None = None,
) -> None:
    """Sends equally many rows to each expert, joins the shards of them, and multiplies them by the experts' weights.

    `x(p, q)` is the x of the rank that is p in `groupEp` and q in `groupTp`, and r is the caller's rank in `groupEp`.
    The product is rounded before it is activated.

        shardType 0: y2[e, p * C + i, q * h + j] = x(p, q)[r * L + e, i, j]
        shardType 1: y2[e, (p * Tp + q) * c + i] = x(p, q)[r * L + e, i]
        y3[e] = y2[e] @ weight[e] + bias[e]
        y1 = act(y3)

    Args:
        x: `[P * L, C, h]` with h = H / Tp, or for `shardType` 1 `[P * L, c, H]` with c = C / Tp.
        weight: `[L, H, M]` of that dtype, with any strides.
        biasOptional: `[L, M]` or `[L, 1, M]`, of that dtype or f32.
        groupEp: The ranks that share the experts.
        groupTp: The ranks that share each expert's weight, if there are several.
        epWorldSize: P, the size of `groupEp`.
        tpWorldSize: Tp, the size of `groupTp`, or 0 or 1 without it.
        shardType: Whether the ranks of `groupTp` share the tokens' columns (0) or their rows (1).
        actType: 0 for none, 1 for gelu, 2 for silu, 3 for relu, or 4 for fastgelu, which is `x *
            sigmoid(1.702 x)`.
        y1: `[L, P * C, M]`.
        y2Optional: `[L, P * C, H]`: the experts' rows.
        y3Optional: `[L, P * C, M]`: the product before the activation.
    """
    _call("aclnnAlltoAllAllGatherBatchMatMul", (x, weight, biasOptional, groupEp, groupTp, epWorldSize, tpWorldSize, shardType, actType, y1, y2Optional, y3Optional), None)


@collective
def batch_mat_mul_reduce_scatter_allto_all(
    x: _Tensor,
    weight: _Tensor,
    *,
    biasOptional: _Tensor | None = None,
    groupEp: _native.Group,
    groupTp: _native.Group | None = None,
    epWorldSize: int,
    tpWorldSize: int = 1,
    shardType: int = 0,
    out: _Tensor,
) -> None:
    """Multiplies the experts' rows, sums the products over `groupTp`, and sends each shard of the sum home.

    Each element goes back the way that `aclnnAlltoAllAllGatherBatchMatMul` brings it. With several ranks in
    `groupTp`, each one's product is rounded, and so is their sum. The rank that keeps an element adds the bias, once.

        y[e] = sum(x[e] @ weight[e] over groupTp)
        shardType 0: out(p, q)[r * L + e, i, j] = y[e, p * C + i, q * h + j] + bias(r, q)[e, j]
        shardType 1: out(p, q)[r * L + e, i] = y[e, (p * Tp + q) * c + i] + bias(r, q)[e]

    Args:
        x: `[L, P * C, M]`.
        weight: `[L, M, H]` of that dtype, with any strides.
        biasOptional: `[L, n]` or `[L, 1, n]`, where n is the width of `out`. It has x's dtype or is
            f32.
        groupEp: The ranks that share the experts.
        groupTp: The ranks that share each expert's weight, if there are several.
        epWorldSize: P, the size of `groupEp`.
        tpWorldSize: Tp, the size of `groupTp`, or 0 or 1 without it.
        shardType: Whether the ranks of `groupTp` share the tokens' columns (0) or their rows (1).
        out: `[P * L, C, h]` with h = H / Tp, or for `shardType` 1 `[P * L, c, H]` with c = C / Tp.
    """
    _call("aclnnBatchMatMulReduceScatterAlltoAll", (x, weight, biasOptional, groupEp, groupTp, epWorldSize, tpWorldSize, shardType, out), None)


@collective
def distribute_barrier(
    xRef: _Tensor,
    group: _native.Group,
    worldSize: int,
) -> None:
    """Ends once every rank of the group has begun it.

        wait for all ranks

    Args:
        xRef: Any tensor that could be written. It gives the barrier a place in a graph, and is left as
            it is.
        group: The ranks.
        worldSize: The size of that group.
    """
    _call("aclnnDistributeBarrier", (xRef, group, worldSize), None)
