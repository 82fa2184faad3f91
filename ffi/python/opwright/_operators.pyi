# Written by `cargo run -p opwright-codegen` from the operators' definitions.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from . import _native

__all__ = [
    "add",
    "add_rms_norm",
    "all_gather_matmul",
    "attention",
    "ffn",
    "fused_moe",
    "gated_ffn",
    "grouped_linear",
    "linear",
    "matmul_all_reduce",
    "matmul_all_reduce_add_rms_norm",
    "matmul_reduce_scatter",
    "moe_combine",
    "moe_dispatch",
    "pack",
    "permute",
    "rms_norm",
    "rope",
    "route",
    "unpack",
    "unpermute",
]

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

_T = TypeVar("_T", bound=_Tensor)

def add(
    x: _T,
    y: _Tensor,
    alpha: float = 1.0,
    *,
    out: _T | None = None,
) -> _T:
    """Adds two tensors, broadcasting them against each other as NumPy does.

    Floats are computed in f32 and rounded once. Integers wrap around.

        out = x + alpha * y

    Args:
        x: Any shape.
        y: Of x's dtype, with a shape that broadcasts against x's.
        alpha: The factor of y. For integer tensors it must be whole.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The sum.
    """

def rms_norm(
    x: _T,
    weight: _Tensor,
    eps: float = 1e-6,
    *,
    out: _T | None = None,
) -> _T:
    """Divides each row by its root mean square, then multiplies by a weight.

    The whole formula is computed in f32 and rounded once.

        out = x / sqrt(mean(x^2) + eps) * weight

    Args:
        x: `[..., H]`, normalised over the last axis.
        weight: `[H]`, of x's dtype or f32.
        eps: Added to the mean square. It must not be negative.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The normalised rows.
    """

def add_rms_norm(
    x: _T,
    residual: _Tensor,
    weight: _Tensor,
    eps: float = 1e-6,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Adds a residual and normalises the sum, in one pass over memory.

    The sum is rounded to x's dtype before it is normalised, so the results have the same bits as
    `add` followed by `rms_norm`.

        summed = x + residual
        normed = summed / sqrt(mean(summed^2) + eps) * weight

    Args:
        x: `[..., H]`.
        residual: Of x's shape and dtype.
        weight: `[H]`, of x's dtype or f32.
        eps: Added to the mean square. It must not be negative.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        normed: The normalised sum.
        summed: The sum, which is the next layer's residual.
    """

def pack(
    weight: _T,
    *,
    out: _T | None = None,
) -> _T:
    """Rearranges a weight into the order in which the matrix kernels read it.

    Every matrix operator takes the result in place of the weight. It is an ordinary byte tensor
    with a versioned header, the same on every processor, so it can be saved and loaded
    elsewhere. Keep its shape: it starts with the weight's E and N, and the rest encodes K and
    the dtype.

        unpack(pack(weight)) = weight

    Args:
        weight: `[N, K]`, or `[E, N, K]` for groups or experts.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        packed: The packed weight, which must be dense.
    """

def unpack(
    packed: _T,
    *,
    out: _T | None = None,
) -> _T:
    """Recovers the weight that `pack` was given, exactly.

        unpack(pack(weight)) = weight

    Args:
        packed: What `pack` returned.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        weight: `[N, K]` or `[E, N, K]`, in the dtype that was packed.
    """

def linear(
    x: _T,
    weight: _Tensor,
    bias: _Tensor | None = None,
    activation: str | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies rows by a weight, with an optional bias and activation.

    Sums, bias and activation are computed in f32, and the result is rounded once.

        out = activation(x @ weight^T + bias)

    Args:
        x: `[..., K]`.
        weight: `[N, K]` of x's dtype, with any strides, or packed.
        bias: `[N]`, of x's dtype or f32.
        activation: Applied after the bias. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[..., N]`.
    """

def grouped_linear(
    x: _T,
    weight: _Tensor,
    ends: _Tensor,
    bias: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies each run of rows by a weight of its own.

    Groups may be empty, and their weights are then not read. Rows past the last group come out zero.

        out[r] = x[r] @ weight[g]^T + bias[g]   for ends[g-1] <= r < ends[g]

    Args:
        x: `[M, K]`, sorted by group.
        weight: `[E, N, K]` of x's dtype, with any strides, or packed.
        ends: `[E]`: the rows in each group and all before it, with no leading zero.
        bias: `[E, N]`, of x's dtype or f32.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[M, N]`.
    """

def ffn(
    x: _T,
    up: _Tensor,
    down: _Tensor,
    up_bias: _Tensor | None = None,
    down_bias: _Tensor | None = None,
    activation: str = "gelu",
    *,
    out: _T | None = None,
) -> _T:
    """A feed-forward network: a projection up, an activation and a projection down.

    The activated intermediate may be rounded to x's dtype.

        out = activation(x @ up^T + up_bias) @ down^T + down_bias

    Args:
        x: `[..., H]`.
        up: `[I, H]` of x's dtype, with any strides, or packed.
        down: `[N, I]`, likewise. N is usually H.
        up_bias: `[I]`, of x's dtype or f32.
        down_bias: `[N]`, of x's dtype or f32.
        activation: The function between the projections. One of "relu", "silu", "gelu", "gelu_tanh",
            "quick_gelu".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[..., N]`.
    """

def gated_ffn(
    x: _T,
    gate_up: _Tensor,
    down: _Tensor,
    activation: str = "silu",
    *,
    out: _T | None = None,
) -> _T:
    """A gated feed-forward network, such as SwiGLU or GeGLU.

    Gate and up stay in f32. Their product may be rounded to x's dtype.

        gate, up = split(x @ gate_up^T)
        out = (activation(gate) * up) @ down^T

    Args:
        x: `[..., H]`.
        gate_up: `[2I, H]` of x's dtype, the gate's rows first, with any strides, or packed.
        down: `[N, I]`, likewise. N is usually H.
        activation: The function of the gate. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[..., N]`.
    """

def route(
    logits: _T,
    k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: _Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    scale: float = 1.0,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Chooses the `k` best experts of each token, and weighs them.

    Experts are ranked by score plus bias, best first, and ties go to the lower index. Without a
    bias the logits themselves are ranked, so scores that round to the same f32 keep their true
    order. NaN ranks last, so a token always gets `k` distinct ids, whatever its weights are.

        scores = scoring(logits)
        ids = top_k(scores + bias)
        weights = scores[ids] * scale

    Args:
        logits: `[..., E]`, a row for each token.
        k: How many experts each token gets: at least 1, and no more than the kept groups hold.
        scoring: How logits become scores. One of "softmax", "sigmoid".
        renormalize: Divides each token's weights by their sum, before `scale`. If all are zero, they
            stay so.
        bias: `[E]`, of the logits' dtype or f32. It steers the choice, and is no part of the weights.
        groups: Cuts the experts into this many equal, consecutive groups. A group counts as its best
            expert or, with a bias, as the sum of its best two.
        keep_groups: How many of its best groups a token chooses from.
        scale: Multiplies the weights.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        weights: The weight of each chosen expert.
        ids: The chosen experts, best first.
    """

def permute(
    x: _T,
    ids: _Tensor,
    experts: int,
    *,
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """Copies each token's row once for each of its experts, sorted by expert.

    The sort is stable: an expert's rows are in the order of their tokens. `rows` and `ends` are
    what `grouped_linear` takes, and `unpermute` undoes the move.

        rows[slots[t, j]] = x[t]

    Args:
        x: `[T, H]`.
        ids: `[T, k]`: the experts of each token, or -1 for an empty slot.
        experts: How many experts there are.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        rows: The sorted rows, and then a row of zeros for each empty slot.
        slots: The row that each slot went to, or -1 if it is empty.
        ends: Where each expert's rows end.
    """

def unpermute(
    rows: _T,
    slots: _Tensor,
    weights: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Adds up each token's rows, weighted, after the experts have worked on them.

    The sum is kept in f32, in the order of the slots, and rounded once. An empty slot adds nothing,
    whatever its weight, so a token with no expert comes out zero.

        out[t] = sum(weights[t, j] * rows[slots[t, j]] for j in range(k))

    Args:
        rows: `[R, H]`.
        slots: `[T, k]`, as `permute` returns them: each a row, or -1 for an empty slot.
        weights: `[T, k]`, of the rows' dtype or f32. Without them, every weight is 1.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: A row for each token.
    """

def fused_moe(
    x: _T,
    gate_up: _Tensor,
    down: _Tensor,
    ids: _Tensor,
    weights: _Tensor,
    activation: str = "silu",
    *,
    out: _T | None = None,
) -> _T:
    """A whole layer of gated experts: each token goes through its experts, and their results are
    summed with its weights.

    No row is copied. The first product gathers its rows as it loads them, and the second adds
    into each token's f32 sum, in the order of the experts. The weights of an expert with no
    tokens are not read. The gated intermediate may be rounded to x's dtype.

        out[t] = sum over j of weights[t, j] * gated_ffn(x[t], gate_up[ids[t, j]], down[ids[t, j]])

    Args:
        x: `[T, H]`.
        gate_up: `[E, 2I, H]` of x's dtype, the gate's rows first, with any strides, or packed.
        down: `[E, H, I]`, likewise.
        ids: `[T, k]`: the experts of each token, or -1 for an empty slot.
        weights: `[T, k]`, of x's dtype or f32. Those of empty slots are ignored.
        activation: The function of the gate. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, H]`.
    """

@overload
def attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    return_lse: Literal[False] = False,
    *,
    out: _T | None = None,
) -> _T:
    """Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.

    Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    result does not depend on the others in its batch.

        scores = softcap * tanh(scale * q @ k^T / softcap) + mask
        out = softmax([scores, sinks]) @ [v, 0]
        lse = log(sum(exp([scores, sinks])))

    Args:
        q: `[B, heads, Lq, D]`, with any strides.
        k: `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        v: `[B, kv_heads, Lk, Dv]` of q's dtype.
        mask: Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
            dtype or f32 and added to the scores.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[B, heads, Lq, Dv]`.
        lse: `[B, heads, Lq]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
            Only with `return_lse`.
    """

@overload
def attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    *,
    return_lse: Literal[True],
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.

    Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    result does not depend on the others in its batch.

        scores = softcap * tanh(scale * q @ k^T / softcap) + mask
        out = softmax([scores, sinks]) @ [v, 0]
        lse = log(sum(exp([scores, sinks])))

    Args:
        q: `[B, heads, Lq, D]`, with any strides.
        k: `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        v: `[B, kv_heads, Lk, Dv]` of q's dtype.
        mask: Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
            dtype or f32 and added to the scores.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[B, heads, Lq, Dv]`.
        lse: `[B, heads, Lq]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
            Only with `return_lse`.
    """

@overload
def attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    return_lse: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.

    Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    result does not depend on the others in its batch.

        scores = softcap * tanh(scale * q @ k^T / softcap) + mask
        out = softmax([scores, sinks]) @ [v, 0]
        lse = log(sum(exp([scores, sinks])))

    Args:
        q: `[B, heads, Lq, D]`, with any strides.
        k: `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        v: `[B, kv_heads, Lk, Dv]` of q's dtype.
        mask: Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
            dtype or f32 and added to the scores.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[B, heads, Lq, Dv]`.
        lse: `[B, heads, Lq]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
            Only with `return_lse`.
    """

def rope(
    x: _T,
    cos: _Tensor,
    sin: _Tensor,
    interleaved: bool = False,
    *,
    out: _T | None = None,
) -> _T:
    """Rotates pairs of features by the angles of their position.

    The tables hold each of their R/2 angles twice, once for each feature of a pair. `rotate` takes
    a pair `(a, b)` to `(-b, a)`. Features beyond the first R are copied. The formula is computed in
    f32 and rounded once. Work out the angles in f32 or better: bf16 cannot count past 256.

        out = x * cos + rotate(x) * sin

    Args:
        x: `[..., D]`, such as `[B, heads, S, D]` or `[T, heads, D]`.
        cos: `[..., R]` with R even and at most D, of x's dtype or f32. Its other axes broadcast against
            x's, so `[T, heads, D]` takes `[T, 1, R]`.
        sin: Of the shape and dtype of `cos`.
        interleaved: Pairs feature 2i with 2i + 1, for tables `[c0, c0, c1, c1, ...]`. Otherwise feature
            i pairs with i + R/2, for tables `[c0, c1, ..., c0, c1, ...]`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The rotated features.
    """

def matmul_all_reduce(
    x: _T,
    weight: _Tensor,
    group: _native.Group,
    bias: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies on every rank, and gives every rank the sum of the products.

    It is the row-parallel layer of tensor parallelism: each rank holds a slice of K, and the slices
    may differ in size. The products stay in f32, are summed in rank order and are rounded once.

        out = sum(x[r] @ weight[r]^T for r in ranks) + bias

    Args:
        x: `[..., K]`, with as many rows on every rank.
        weight: `[N, K]` of x's dtype, with any strides, or packed.
        group: The ranks.
        bias: `[N]`, of x's dtype or f32. Rank 0's is added, once; the others may pass it too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[..., N]`.
    """

def all_gather_matmul(
    x: _T,
    weight: _Tensor,
    group: _native.Group,
    bias: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Stacks every rank's rows in rank order, and multiplies them by this rank's weight.

    It is the column-parallel layer of sequence parallelism: each rank holds a slice of N, and the
    slices may differ in size.

        out = concat(x[r] for r in ranks) @ weight^T + bias

    Args:
        x: `[M, K]`, of the same shape on every rank.
        weight: `[N, K]` of x's dtype, with any strides, or packed.
        group: The ranks.
        bias: `[N]`, of x's dtype or f32. Like the weight, it is this rank's own.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[W * M, N]`, for W ranks.
    """

def matmul_reduce_scatter(
    x: _T,
    weight: _Tensor,
    group: _native.Group,
    bias: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies on every rank, and gives each rank its share of the rows of the sum.

    With W ranks, rank r gets rows `r * M / W` to `(r + 1) * M / W` of what `matmul_all_reduce` gives.

        out = split(sum(x[r] @ weight[r]^T for r in ranks) + bias)[rank]

    Args:
        x: `[M, K]`, with M the same on every rank and a multiple of W.
        weight: `[N, K]` of x's dtype, with any strides, or packed.
        group: The ranks.
        bias: `[N]`, of x's dtype or f32. Rank 0's is added, once; the others may pass it too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[M / W, N]`.
    """

def matmul_all_reduce_add_rms_norm(
    x: _T,
    weight: _Tensor,
    group: _native.Group,
    residual: _Tensor,
    norm_weight: _Tensor,
    bias: _Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """`matmul_all_reduce` and then `add_rms_norm`, with the bits that the two calls would give.

    It ends a tensor-parallel block and starts the next. The residual and the norm's weight are each
    rank's own.

        summed = sum(x[r] @ weight[r]^T for r in ranks) + bias + residual
        normed = summed / sqrt(mean(summed^2) + eps) * norm_weight

    Args:
        x: `[..., K]`, with as many rows on every rank.
        weight: `[N, K]` of x's dtype, with any strides, or packed.
        group: The ranks.
        residual: `[..., N]`, of x's dtype.
        norm_weight: `[N]`, of x's dtype or f32.
        bias: `[N]`, of x's dtype or f32. Rank 0's is added, once; the others may pass it too.
        eps: Added to the mean square. It must not be negative.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        normed: The normalised sum.
        summed: The sum, which is the next block's residual.
    """

def moe_dispatch(
    x: _T,
    ids: _Tensor,
    experts: int,
    group: _native.Group,
    capacity: int | None = None,
    *,
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """Sends each token's row to the ranks of its experts, and returns the rows for this rank's.

    With W ranks and E experts, each rank has L = E / W, and expert e is on rank `e / L`. Rows arrive
    sorted by expert, then by the rank that sent them, then by token: `rows` and `ends` are what
    `grouped_linear` takes. Ranks may have different numbers of tokens, or none. If one rank's rows
    do not fit its capacity, every rank gets an error, and no row is dropped.

        rows = concat(x[r][t] for e in own experts for r in ranks for t, j where ids[r][t, j] == e)

    Args:
        x: `[T, H]`: this rank's tokens.
        ids: `[T, k]`: the experts of each token among all E, or -1 for an empty slot.
        experts: E, a multiple of W.
        group: The ranks.
        capacity: How many rows this rank has room for. The default, `W * T * k`, is enough whenever no
            other rank has more tokens than this one.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        rows: `[capacity, H]`: the rows that arrived, and then zeros.
        ends: `[L]`: where the rows of each of this rank's experts end.
        handle: Opaque: what this rank's `moe_combine` needs to send the results back.
    """

def moe_combine(
    rows: _T,
    handle: _Tensor,
    weights: _Tensor,
    group: _native.Group,
    *,
    out: _T | None = None,
) -> _T:
    """Sends the experts' results back the way that `moe_dispatch` brought their rows, and adds up
    each token's.

    Results travel in their own dtype and are summed as by `unpermute`: in f32, in the order of the
    slots. So the bits do not depend on which rank an expert is on.

        out[t] = sum(weights[t, j] * result(t, j) for j in range(k))

    Args:
        rows: `[R, H]`: a result for each row that arrived, in the same order. Further rows are ignored.
        handle: From this rank's `moe_dispatch`.
        weights: `[T, k]`, like the ids that were dispatched, of the rows' dtype or f32.
        group: The ranks.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, H]`: a row for each of this rank's tokens.
    """
