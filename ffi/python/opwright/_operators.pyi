# Written by `cargo run -p opwright-codegen` from the operators' definitions.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from . import _native

__all__ = [
    "activate",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_to_all",
    "attention",
    "attention_backward",
    "barrier",
    "block_sparse_attention",
    "block_sparse_attention_backward",
    "cast",
    "causal_conv",
    "embedding",
    "ffn",
    "fused_moe",
    "gate",
    "gate_backward",
    "gated_delta_rule",
    "gated_ffn",
    "gated_rms_norm",
    "grouped_linear",
    "grouped_linear_backward",
    "latent_attention",
    "layer_norm",
    "linear",
    "linear_backward",
    "linear_cross_entropy",
    "mamba2_scan",
    "matmul_all_reduce",
    "matmul_all_reduce_add_rms_norm",
    "matmul_reduce_scatter",
    "mla_prologue",
    "moe_combine",
    "moe_dispatch",
    "multiply",
    "pack",
    "pack_blocks",
    "paged_attention",
    "paged_block_sparse_attention",
    "paged_top_blocks",
    "paged_window_pool",
    "permute",
    "permute_by_map",
    "quantize",
    "quantized_permute",
    "reduce_scatter",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "rope_in_place",
    "rope_tables",
    "route",
    "sample",
    "scan_backward",
    "top_blocks",
    "top_keys",
    "unpack",
    "unpacked_linear",
    "unpermute",
    "unpermute_backward",
    "varlen_attention",
    "varlen_attention_backward",
    "window_pool",
    "window_pool_backward",
    "write_cache",
]

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

_T = TypeVar("_T", bound=_Tensor)
# torch's or NumPy's, neither of which need be installed.
_DType = Any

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

def multiply(
    x: _T,
    y: _Tensor,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies two tensors element by element, broadcasting them as `add` does.

    Floats are computed in f32 and rounded once. Integers wrap around.

        out = x * y

    Args:
        x: Any shape.
        y: Of x's dtype, with a shape that broadcasts against x's.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The product.
    """

def cast(
    x: _T,
    dtype: str | _DType,
    *,
    out: _T | None = None,
) -> _T:
    """Converts a tensor to another floating type, rounding to nearest even.

    To its own type it copies every bit, and so moves rows between tensors of any strides.

        out = x

    Args:
        x: Any shape.
        dtype: f32, f16 or bf16. One of "f32", "f16", "bf16".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The converted elements.
    """

def quantize(
    x: _T,
    smooth: _Tensor | None = None,
    scale: float | None = None,
    offset: _Tensor | None = None,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Rounds rows to i8, with a scale that is given or that is computed for each row.

    Ties go to even, and the codes saturate at -128 and 127. A computed scale is at least 2^-126, so a row of zeros
    has codes of zero. It is NaN if the row is not finite.

        scales = scale, or without it max(abs(x * smooth)) / 127 over each row
        codes = round(x * smooth / scales + offset)

    Args:
        x: `[..., H]`.
        smooth: `[H]`, or `[1]` for every column: factors that are applied first, as in SmoothQuant.
        scale: The step between two codes, for every row. With 1, `smooth` is a given multiplier for
            each column.
        offset: `[H]`, or `[1]` for every column: the code of zero. It needs `scale`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        codes: The rounded rows.
        scales: The scale of each row.
    """

def activate(
    x: _T,
    activation: str,
    dtype: str | _DType | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Applies a function to each element.

    It is computed in f32 and rounded once. A result below 2^-126 may be zero.

        out = activation(x)

    Args:
        x: Any shape.
        activation: The function. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu2",
            "sigmoid", "tanh", "softplus", "exp".
        dtype: The floating type of the result. Without it, x's. One of "f32", "f16", "bf16".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The function's values.
    """

def gate(
    gate: _T,
    up: _Tensor,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float | None = None,
    alpha: float | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies one tensor by a function of another, as in SwiGLU or a gated attention.

    It is computed in f32 and rounded once.
    GPT-OSS's clamped gate is `limit=7, up_offset=1, alpha=1.702`.

        out = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)

    Args:
        gate: Any shape.
        up: Of the gate's dtype, with a shape that broadcasts against the gate's.
        activation: The function of the gate. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu",
            "relu2", "sigmoid", "tanh", "softplus", "exp".
        limit: The most that the gate may be, and the magnitude of up.
        up_offset: Added to up, after the limit.
        alpha: With SiLU, makes the function `g * sigmoid(alpha * g)`. It is from 1e-6 to 1e6.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The product.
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

def gated_rms_norm(
    x: _T,
    gate: _Tensor,
    weight: _Tensor,
    eps: float = 1e-6,
    gate_first: bool = False,
    group_size: int | None = None,
    activation: str = "silu",
    *,
    out: _T | None = None,
) -> _T:
    """An RMS norm with a gate, which follows the recurrence in a gated delta net or in Mamba2.

    The whole formula is computed in f32 and rounded once.

        rms(y) = y / sqrt(mean(y^2) + eps), in each group
        out = weight * rms(x) * activation(gate), or with gate_first: weight * rms(x * activation(gate))

    Args:
        x: `[..., H]`.
        gate: Of x's shape and dtype.
        weight: `[H]`, of x's dtype or f32.
        eps: Added to the mean square. It must not be negative.
        gate_first: Whether the gate applies before the norm, as in Mamba2, and not after it, as in
            Qwen3.5.
        group_size: How many consecutive elements of a row are normalised together: a divisor of H.
            Without it, all.
        activation: The function of the gate. One of "silu", "sigmoid".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The gated and normalised rows.
    """

def rms_norm_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    eps: float = 1e-6,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The gradients of `rms_norm`, in one pass over memory.

    For `add_rms_norm`, pass its `summed` as x, and add the gradient of `summed` to `grad_x`.

        r = 1 / sqrt(mean(x^2) + eps)
        grad_x = r * grad * weight - r^3 * x * mean(x * grad * weight)
        grad_weight = sum over rows of r * x * grad

    Args:
        grad: The gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass.
        eps: As in the forward pass.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
    """

def layer_norm(
    x: _T,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: _T | None = None,
) -> _T:
    """Brings each row to a mean of 0 and a variance of 1, then applies a weight and a bias.

    The whole formula is computed in f32 and rounded once. A mean that is far larger than the
    deviations costs no accuracy.

        out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias

    Args:
        x: `[..., H]`, normalised over the last axis.
        weight: `[H]`, of x's dtype or f32.
        bias: `[H]`, of x's dtype or f32, and of the weight's if there is one.
        eps: Added to the variance. It must not be negative.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The normalised rows.
    """

@overload
def add_layer_norm(
    x: _T,
    residual: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
    return_sum: Literal[False] = False,
    *,
    out: _T | None = None,
) -> _T:
    """Adds a residual and applies `layer_norm` to the sum, in one pass over memory.

    The sum is rounded to x's dtype before it is normalised, so the results have the same bits as
    `add` followed by `layer_norm`.

        summed = x + residual
        normed = (summed - mean(summed)) / sqrt(variance(summed) + eps) * weight + bias

    Args:
        x: `[..., H]`.
        residual: Of x's shape and dtype.
        weight: `[H]`, of x's dtype or f32.
        bias: `[H]`, of x's dtype or f32, and of the weight's if there is one.
        eps: Added to the variance. It must not be negative.
        return_sum: Whether the sum is a result too. A post-norm encoder has no use for it.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        normed: The normalised sum.
        summed: The sum, which in a pre-norm model is the next residual. Only with `return_sum`.
    """

@overload
def add_layer_norm(
    x: _T,
    residual: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
    *,
    return_sum: Literal[True],
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Adds a residual and applies `layer_norm` to the sum, in one pass over memory.

    The sum is rounded to x's dtype before it is normalised, so the results have the same bits as
    `add` followed by `layer_norm`.

        summed = x + residual
        normed = (summed - mean(summed)) / sqrt(variance(summed) + eps) * weight + bias

    Args:
        x: `[..., H]`.
        residual: Of x's shape and dtype.
        weight: `[H]`, of x's dtype or f32.
        bias: `[H]`, of x's dtype or f32, and of the weight's if there is one.
        eps: Added to the variance. It must not be negative.
        return_sum: Whether the sum is a result too. A post-norm encoder has no use for it.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        normed: The normalised sum.
        summed: The sum, which in a pre-norm model is the next residual. Only with `return_sum`.
    """

@overload
def add_layer_norm(
    x: _T,
    residual: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
    return_sum: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """Adds a residual and applies `layer_norm` to the sum, in one pass over memory.

    The sum is rounded to x's dtype before it is normalised, so the results have the same bits as
    `add` followed by `layer_norm`.

        summed = x + residual
        normed = (summed - mean(summed)) / sqrt(variance(summed) + eps) * weight + bias

    Args:
        x: `[..., H]`.
        residual: Of x's shape and dtype.
        weight: `[H]`, of x's dtype or f32.
        bias: `[H]`, of x's dtype or f32, and of the weight's if there is one.
        eps: Added to the variance. It must not be negative.
        return_sum: Whether the sum is a result too. A post-norm encoder has no use for it.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        normed: The normalised sum.
        summed: The sum, which in a pre-norm model is the next residual. Only with `return_sum`.
    """

def gate_backward(
    grad: _T,
    gate: _Tensor,
    up: _Tensor,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float | None = None,
    alpha: float | None = None,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The gradients of `gate`, in one pass over memory.

    They are computed in f32 and rounded once. A limit passes the gradient of a value that equals it.

        grad_gate = grad * activation'(gate) * (clamp(up, -limit, limit) + up_offset), or 0 above the limit
        grad_up = grad * activation(min(gate, limit)), or 0 beyond the limit

    Args:
        grad: The gradient of the forward pass's result.
        gate: As in the forward pass, with grad's shape. It may have 16 bits where grad is f32.
        up: Of the gate's shape and dtype.
        activation: As in the forward pass. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu",
            "relu2", "sigmoid", "tanh", "softplus", "exp".
        limit: As in the forward pass.
        up_offset: As in the forward pass.
        alpha: As in the forward pass.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_gate: The gradient of `gate`.
        grad_up: The gradient of `up`.
    """

def pack(
    weight: _T,
    quant: str | None = None,
    group_size: int | None = None,
    scales: _Tensor | None = None,
    offsets: _Tensor | None = None,
    group_indices: _Tensor | None = None,
    group_rows: int | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Rearranges a weight into the order in which the matrix kernels read it, and can quantise it.

    Every matrix operator takes the result in place of the weight. It is an ordinary byte tensor
    with a versioned header, the same on every processor, so it can be saved and loaded
    elsewhere. Keep its shape: it starts with the weight's E and N, and the rest encodes K and
    the type.

    A quantised weight multiplies rows of any floating type. `int8` rounds each output channel
    to 127 steps either side of zero. `int4` searches for the scale and the offset of each group
    that give the least squared error. `fp8` scales each channel's greatest magnitude to 448, and
    rounds to E4M3. With these three, a dequantised element may be rounded to the rows' dtype, and
    codes and offsets may be summed apart.

    The other modes also round the input to 127 steps either side of zero, and multiply integers.
    `w8a8` is `int8` with one scale for each row of the input; K must not exceed 131072. With a
    `group_size`, it has a scale for each group and no offsets, and the input a scale for each 32
    values. `w4a8` has the values of `int4`, and such an input. With all of these, a row's result
    on the CPU has the same bits in any batch. So it has with `fp8`, except for bf16 rows on a matrix unit.
    A channel, a group or a row that is not finite gives NaN.

    Except with `fp8`, a channel or a group that already lies on a grid `scale * (code - offset)`
    keeps it, whichever codes it uses, as after quantisation-aware training. If its values were
    rounded to a 16-bit type that tells its levels apart, those of `unpack` round to them again. The
    scale and the offset are kept in f32 for 8 bits and in bf16 for 4; pass `scales` for a grid that
    needs more.

    With `scales`, the weight is quantised already, as in a checkpoint of AWQ, GPTQ,
    compressed-tensors or FP8, and `unpack` gives exactly what f32 arithmetic does. `w4a8` and grouped
    `w8a8` keep scales and offsets in 16 bits each if the scales come so, and the offsets are
    absent, are bytes, or have the scales' type and go with i8 codes. A K that is no multiple of 32
    takes more room, since its groups' scales are stored for every 32 values. An `fp8` code for NaN
    may make all of its group NaN.

        unpack(pack(weight)) = weight
        unpack(pack(codes, quant, scales=s, offsets=z)) = s * (codes - z)

    Args:
        weight: `[N, K]`, or `[E, N, K]` for groups or experts. With `scales`, it holds codes, one in
            each element: i8 (-8 to 7 for 4 bits) or u8 (0 to 15). Those of `fp8` are its bits, as u8.
        quant: Without it, the elements are kept exactly. One of "int8", "int4", "w8a8", "w4a8", "fp8".
        group_size: How many values of k share a scale: 32 (the default for 4 bits), 64 or 128. With
            `scales`, unless for `int4`, it may be any multiple of 32, or at least K. The last group may
            be short. `int8` takes none.
        scales: For a weight that is quantised already: `[..., N, groups]`, or `[..., N]` for one in
            each channel (not for `int4`). `fp8` also takes a single one, or `[E]`. They are kept
            exactly.
        offsets: The zero points that go with `scales`, of the same shape. Without them, each is 0.
        group_indices: For `w4a8` and grouped `w8a8` with `scales`: the group of each k, as GPTQ's
            `g_idx` has it. `[K]`, or `[E, K]` for each matrix. Every group but the last must have
            `group_size` members.
        group_rows: How many consecutive channels share a scale, which is otherwise 1. `scales` then has
            `ceil(N / group_rows)` in place of N. Blocks of 128 by 128 have 128 here and in
            `group_size`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        packed: The packed weight, which must be dense.
    """

def pack_blocks(
    blocks: _T,
    format: str,
    *,
    out: _T | None = None,
) -> _T:
    """Packs a quantised tensor of a GGUF file, without loss.

    Every matrix operator takes the result in place of a weight, as it does that of `pack`, and `unpack` gives
    the very values that the blocks stand for. Its products are of integers. Each row of the input, of any
    floating type, is rounded to 127 steps either side of zero: in blocks of 256 values where the format has such
    blocks, and otherwise of 32. A row's result has the same bits in any batch. A row that is not finite gives NaN.

        unpack(pack_blocks(blocks, format)) = dequantise(blocks, format)

    Args:
        blocks: `[N, bytes]`, or `[E, N, bytes]` for groups or experts, as the file stores them. A row
            is whole blocks.
        format: The tensor's type in the file. For an NVFP4 tensor that has a scale of its own, put that
            after each block, as a little-endian f32, and pass `nvfp4f32`. One of "q2_k", "q3_k",
            "q4_k", "q5_k", "q6_k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "iq4_xs", "mxfp4",
            "nvfp4", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "nvfp4f32".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        packed: The packed weight, which must be dense.
    """

def unpack(
    packed: _T,
    *,
    out: _T | None = None,
) -> _T:
    """Recovers the weight that `pack` was given: exactly, or as its quantised values.

        unpack(pack(weight)) = weight

    Args:
        packed: What `pack` returned.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        weight: `[N, K]` or `[E, N, K]`, in the dtype that was packed, or in f32 if it was quantised.
    """

def linear(
    x: _T,
    weight: _Tensor,
    bias: _Tensor | None = None,
    activation: str | None = None,
    dtype: str | _DType | None = None,
    start: int = 0,
    stop: int | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies rows by a weight, with an optional bias and activation.

    Sums, bias and activation are computed in f32, and the result is rounded once. Rows of f32 may
    multiply a weight of f16 or bf16, which is widened: the rows are not rounded. Only the CPU takes those.

        out = activation(x @ weight^T + bias)

    Args:
        x: `[..., K]`.
        weight: `[N, K]` of x's dtype, or of any if that is f32, with any strides, or packed.
        bias: `[N]`, of x's dtype or f32.
        activation: Applied after the bias. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu",
            "relu2".
        dtype: The dtype of the result, such as f32 for the logits of a 16-bit model. Without it, x's. A
            GPU takes f32 too, and only the CPU any other. One of "f32", "f16", "bf16".
        start: With `stop`, it multiplies by `weight[start:stop]` alone, which a packed weight has no
            view for. The bias and the result then have that many columns. It is a multiple of 16. An
            NPU takes neither.
        stop: By default N.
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
    Rows of f32 may multiply weights of f16 or bf16, as in `linear`.

        out[r] = x[r] @ weight[g]^T + bias[g]   for ends[g-1] <= r < ends[g]

    Args:
        x: `[M, K]`, sorted by group.
        weight: `[E, N, K]` of x's dtype, or of any if that is f32, with any strides, or packed.
        ends: `[E]`: the rows in each group and all before it, with no leading zero.
        bias: `[E, N]`, of x's dtype or f32.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[M, N]`.
    """

@overload
def linear_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    return_grad_bias: Literal[False] = False,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The gradients of `linear` without an activation.

    The gradient of x alone is `linear(grad, weight^T)`, which takes the transposed view as it is.

        grad_x = grad @ weight
        grad_weight = grad^T @ x
        grad_bias = sum over rows of grad

    Args:
        grad: `[..., N]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass, and not packed.
        return_grad_bias: Whether `grad_bias` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
        grad_bias: The gradient of the bias, in f32. Only with `return_grad_bias`.
    """

@overload
def linear_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    *,
    return_grad_bias: Literal[True],
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """The gradients of `linear` without an activation.

    The gradient of x alone is `linear(grad, weight^T)`, which takes the transposed view as it is.

        grad_x = grad @ weight
        grad_weight = grad^T @ x
        grad_bias = sum over rows of grad

    Args:
        grad: `[..., N]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass, and not packed.
        return_grad_bias: Whether `grad_bias` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
        grad_bias: The gradient of the bias, in f32. Only with `return_grad_bias`.
    """

@overload
def linear_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    return_grad_bias: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """The gradients of `linear` without an activation.

    The gradient of x alone is `linear(grad, weight^T)`, which takes the transposed view as it is.

        grad_x = grad @ weight
        grad_weight = grad^T @ x
        grad_bias = sum over rows of grad

    Args:
        grad: `[..., N]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass, and not packed.
        return_grad_bias: Whether `grad_bias` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
        grad_bias: The gradient of the bias, in f32. Only with `return_grad_bias`.
    """

@overload
def grouped_linear_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    ends: _Tensor,
    return_grad_bias: Literal[False] = False,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The gradients of `grouped_linear`.

    An empty group's weight and bias get zeros, and so do the rows past the last group. The gradient of
    x alone is `grouped_linear(grad, weight^T, ends)`.

        grad_x[r] = grad[r] @ weight[g]   for ends[g-1] <= r < ends[g]
        grad_weight[g] = grad[those rows]^T @ x[those rows]
        grad_bias[g] = sum of grad[those rows]

    Args:
        grad: `[M, N]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass, and not packed.
        ends: As in the forward pass.
        return_grad_bias: Whether `grad_bias` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
        grad_bias: The gradient of the bias, in f32. Only with `return_grad_bias`.
    """

@overload
def grouped_linear_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    ends: _Tensor,
    *,
    return_grad_bias: Literal[True],
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """The gradients of `grouped_linear`.

    An empty group's weight and bias get zeros, and so do the rows past the last group. The gradient of
    x alone is `grouped_linear(grad, weight^T, ends)`.

        grad_x[r] = grad[r] @ weight[g]   for ends[g-1] <= r < ends[g]
        grad_weight[g] = grad[those rows]^T @ x[those rows]
        grad_bias[g] = sum of grad[those rows]

    Args:
        grad: `[M, N]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass, and not packed.
        ends: As in the forward pass.
        return_grad_bias: Whether `grad_bias` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
        grad_bias: The gradient of the bias, in f32. Only with `return_grad_bias`.
    """

@overload
def grouped_linear_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    ends: _Tensor,
    return_grad_bias: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """The gradients of `grouped_linear`.

    An empty group's weight and bias get zeros, and so do the rows past the last group. The gradient of
    x alone is `grouped_linear(grad, weight^T, ends)`.

        grad_x[r] = grad[r] @ weight[g]   for ends[g-1] <= r < ends[g]
        grad_weight[g] = grad[those rows]^T @ x[those rows]
        grad_bias[g] = sum of grad[those rows]

    Args:
        grad: `[M, N]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass, and not packed.
        ends: As in the forward pass.
        return_grad_bias: Whether `grad_bias` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
        grad_bias: The gradient of the bias, in f32. Only with `return_grad_bias`.
    """

def embedding(
    ids: _T,
    weight: _Tensor,
    dtype: str | _DType | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Looks up rows of a table, which may be packed or quantised.

    So a table that is tied to the output layer is held once, in the form that `linear` reads. Only
    the rows that are asked for are read. Their values are those of `unpack`, rounded once if
    `dtype` cannot hold them.

        out[..., :] = weight[ids[...], :]

    Args:
        ids: Of any shape. Each is from 0 to N - 1.
        weight: `[N, K]`, with any strides, or packed.
        dtype: The dtype of the result. Without it, that of the weight, or f32 if it is quantised. One
            of "f32", "f16", "bf16".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[*ids.shape, K]`.
    """

def unpacked_linear(
    x: _T,
    weight: _Tensor,
    ends: _Tensor | None = None,
    transposed: bool = False,
    addend: _Tensor | None = None,
    int16: bool = False,
    dtype: str | _DType | None = None,
    start: int = 0,
    stop: int | None = None,
    winograd: bool = False,
    *,
    out: _T | None = None,
) -> _T:
    """Multiplies rows by the values that a weight of any format stands for, or by their transpose.

    It is for training. `linear` rounds the rows to 8 bits for some formats, and this never does. With `transposed`
    it gives the gradient of the input of `linear` or `grouped_linear`. The weight is unpacked a block at a time, so
    it is slow for a few rows. With rows of bf16, a quantised weight's values may be rounded to bf16.

        out = x @ unpack(weight)^T + addend, or if transposed: x @ unpack(weight) + addend

    Args:
        x: `[..., K]`, or `[..., N]` if transposed. With `ends` it has two axes, and is sorted by group.
        weight: `[N, K]`, or with `ends` `[E, N, K]`: of x's dtype, or of any if that is f32, with any
            strides, or packed.
        ends: `[E]`, as for `grouped_linear`. Rows past the last group are multiplied by zeros.
        transposed: Whether the sum is over N.
        addend: Of the result's shape, or one row for all, and of any floating type.
        int16: Whether both operands may be rounded to 16-bit integers, which multiply up to twice as
            fast as f32. Each run of 256 values along the sum gets a step of its 2-norm over 46,300, or
            of its greatest magnitude over 21,800 for x and 10,900 for the weight. That is an error of
            about 1e-4 of its root mean square. Where the greatest magnitude is below 1e-15 or above
            1e15, 16 times that stands for the norm. An infinity then gives NaN.
        dtype: The dtype of the result. Without it, x's. One of "f32", "f16", "bf16".
        start: With `stop`, it takes the output channels `weight[start:stop]` alone. It is a multiple of
            16.
        stop: By default N.
        winograd: Whether a product in f32 may use Winograd's inner product, which is faster on AMD's
            AVX-512. It errs as if each value moved by up to 1e-6 of the 2-norm of its run of 128. An
            infinity then gives NaN.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[..., N]`, or `[..., K]` if transposed.
    """

@overload
def linear_cross_entropy(
    x: _T,
    weight: _Tensor,
    targets: _Tensor,
    bias: _Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    int16: bool = False,
    return_grad_x: Literal[False] = False,
    *,
    out: _T | None = None,
) -> _T:
    """An output layer and its cross-entropy, which never holds all the logits.

    It takes 2,048 words of the vocabulary at a time, and keeps an online softmax in f32. The gradient of x is summed
    in the same pass, so no logit is computed twice. The products are those of `unpacked_linear`. With rows of bf16,
    the probabilities may be rounded to bf16.

        logits = softcap * tanh(scale * (x @ unpack(weight)^T + bias) / softcap)
        loss[t] = log(sum(exp(logits[t]))) - logits[t, targets[t]]

    Args:
        x: `[T, H]`.
        weight: `[V, H]` of x's dtype, or of any if that is f32, with any strides, or packed.
        targets: `[T]`: each token's word. A negative one, such as torch's -100, gives zeros.
        bias: `[V]`, of x's dtype or f32.
        scale: Multiplies the logits.
        softcap: A positive bound on the scaled logits. Without it they are not capped.
        int16: As for `unpacked_linear`.
        return_grad_x: Whether `grad_x` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        loss: `[T]`: each token's loss.
        grad_x: `[T, H]`: the gradient of each token's own loss, by its row of x. Only with
            `return_grad_x`.
    """

@overload
def linear_cross_entropy(
    x: _T,
    weight: _Tensor,
    targets: _Tensor,
    bias: _Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    int16: bool = False,
    *,
    return_grad_x: Literal[True],
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """An output layer and its cross-entropy, which never holds all the logits.

    It takes 2,048 words of the vocabulary at a time, and keeps an online softmax in f32. The gradient of x is summed
    in the same pass, so no logit is computed twice. The products are those of `unpacked_linear`. With rows of bf16,
    the probabilities may be rounded to bf16.

        logits = softcap * tanh(scale * (x @ unpack(weight)^T + bias) / softcap)
        loss[t] = log(sum(exp(logits[t]))) - logits[t, targets[t]]

    Args:
        x: `[T, H]`.
        weight: `[V, H]` of x's dtype, or of any if that is f32, with any strides, or packed.
        targets: `[T]`: each token's word. A negative one, such as torch's -100, gives zeros.
        bias: `[V]`, of x's dtype or f32.
        scale: Multiplies the logits.
        softcap: A positive bound on the scaled logits. Without it they are not capped.
        int16: As for `unpacked_linear`.
        return_grad_x: Whether `grad_x` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        loss: `[T]`: each token's loss.
        grad_x: `[T, H]`: the gradient of each token's own loss, by its row of x. Only with
            `return_grad_x`.
    """

@overload
def linear_cross_entropy(
    x: _T,
    weight: _Tensor,
    targets: _Tensor,
    bias: _Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    int16: bool = False,
    return_grad_x: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """An output layer and its cross-entropy, which never holds all the logits.

    It takes 2,048 words of the vocabulary at a time, and keeps an online softmax in f32. The gradient of x is summed
    in the same pass, so no logit is computed twice. The products are those of `unpacked_linear`. With rows of bf16,
    the probabilities may be rounded to bf16.

        logits = softcap * tanh(scale * (x @ unpack(weight)^T + bias) / softcap)
        loss[t] = log(sum(exp(logits[t]))) - logits[t, targets[t]]

    Args:
        x: `[T, H]`.
        weight: `[V, H]` of x's dtype, or of any if that is f32, with any strides, or packed.
        targets: `[T]`: each token's word. A negative one, such as torch's -100, gives zeros.
        bias: `[V]`, of x's dtype or f32.
        scale: Multiplies the logits.
        softcap: A positive bound on the scaled logits. Without it they are not capped.
        int16: As for `unpacked_linear`.
        return_grad_x: Whether `grad_x` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        loss: `[T]`: each token's loss.
        grad_x: `[T, H]`: the gradient of each token's own loss, by its row of x. Only with
            `return_grad_x`.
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
    Rows of f32 may multiply weights of f16 or bf16, as in `linear`.

        out = activation(x @ up^T + up_bias) @ down^T + down_bias

    Args:
        x: `[..., H]`.
        up: `[I, H]` of x's dtype, or of any if that is f32, with any strides, or packed.
        down: `[N, I]`, likewise. N is usually H.
        up_bias: `[I]`, of x's dtype or f32.
        down_bias: `[N]`, of x's dtype or f32.
        activation: The function between the projections. One of "relu", "silu", "gelu", "gelu_tanh",
            "quick_gelu", "relu2".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[..., N]`.
    """

def gated_ffn(
    x: _T,
    gate_up: _Tensor,
    down: _Tensor,
    activation: str = "silu",
    up: _Tensor | None = None,
    gate_up_bias: _Tensor | None = None,
    down_bias: _Tensor | None = None,
    limit: float | None = None,
    up_offset: float | None = None,
    alpha: float | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """A gated feed-forward network, such as SwiGLU or GeGLU.

    Gate and up stay in f32. Their product may be rounded to x's dtype.
    Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    GPT-OSS's clamped gate is `limit=7, up_offset=1, alpha=1.702`.

        g, u = split(x @ concat(gate_up, up)^T + gate_up_bias)
        g, u = min(g, limit), clamp(u, -limit, limit) + up_offset
        out = (activation(g) * u) @ down^T + down_bias

    Args:
        x: `[..., H]`.
        gate_up: `[2I, H]` of x's dtype, or of any if that is f32, the gate's rows first, with any
            strides, or packed. With `up`, it is the gate alone: `[I, H]`.
        down: `[N, I]`, likewise. N is usually H.
        activation: The function of the gate. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu",
            "relu2".
        up: `[I, H]`, for a gate and an up projection that are kept apart. Each may be plain, or packed
            in a format of its own. An NPU refuses it.
        gate_up_bias: `[2I]`, of x's dtype or f32, the gate's half first, even with `up`. An NPU refuses
            it.
        down_bias: `[N]`, of x's dtype or f32. An NPU refuses it.
        limit: The most that the gate may be, and the up projection's magnitude. An NPU refuses it.
        up_offset: Added to the up projection, after the limit. An NPU refuses it.
        alpha: With SiLU, makes the function `g * sigmoid(alpha * g)`. It is from 1e-6 to 1e6. An NPU
            refuses it.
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
    eps: float = 0.0,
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
        eps: Added to the sum that `renormalize` divides by, as in LFM2. Only the CPU takes any but 0.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        weights: The weight of each chosen expert.
        ids: The chosen experts, best first.
    """

def permute(
    x: _T,
    ids: _Tensor,
    experts: int,
    capacity: int | None = None,
    pad: bool = False,
    first_expert: int = 0,
    local_experts: int | None = None,
    *,
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """Copies each token's row once for each of its experts, sorted by expert.

    The sort is stable: an expert's rows are in the order of their tokens. `rows` and `ends` are
    what `grouped_linear` takes, and `unpermute` undoes the move. `unpermute` is also its backward pass.

    A slot that is dropped, for its expert is full or not among the local ones, counts as empty.

        rows[slots[t, j]] = x[t]

    Args:
        x: `[T, H]`.
        ids: `[T, k]`: the experts of each token, or -1 for an empty slot.
        experts: How many experts there are.
        capacity: The most rows of an expert. It keeps its first tokens, and the others are dropped.
        pad: Whether rows of zeros fill each expert up to `capacity`, so that `rows` is `[experts,
            capacity, H]` flattened.
        first_expert: For expert parallelism, the first of the experts that are local. The outputs cover
            only those.
        local_experts: How many are local. By default, all from `first_expert` on.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        rows: The sorted rows, and then a row of zeros for each empty slot; or, with `pad`, `capacity`
            rows for each expert.
        slots: The row that each slot went to, or -1 if it is empty.
        ends: Where each expert's rows end, its padding included.
    """

def quantized_permute(
    x: _T,
    ids: _Tensor,
    experts: int,
    capacity: int | None = None,
    pad: bool = False,
    first_expert: int = 0,
    local_experts: int | None = None,
    smooth: _Tensor | None = None,
    scale: float | None = None,
    offset: _Tensor | None = None,
    *,
    out: tuple[_T, _T, _T, _T] | None = None,
) -> tuple[_T, _T, _T, _T]:
    """`permute` and `quantize` in one pass: the rows for experts with i8 activations.

    A token is rounded once, unless each expert has its own `smooth` or `offset`. The codes and scales have the same
    bits as `quantize` gives. A row that no slot has is zeros, with a scale of zero.

        e = ids[t, j] - first_expert
        codes[slots[t, j]], scales[slots[t, j]] = quantize(x[t], smooth[e], scale, offset[e])

    Args:
        x: `[T, H]`.
        ids: `[T, k]`: the experts of each token, or -1 for an empty slot.
        experts: How many experts there are.
        capacity: As in `permute`.
        pad: As in `permute`.
        first_expert: As in `permute`.
        local_experts: As in `permute`.
        smooth: `[local experts, H]`, where either may be 1: factors that are applied first.
        scale: The step between two codes. Without it, each row gets the one with which it spans -127 to
            127.
        offset: `[local experts, H]`, where either may be 1: the code of zero. It needs `scale`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        codes: The rows of `permute`, rounded.
        scales: The scale of each row.
        slots: The row that each slot went to, or -1 if it is empty.
        ends: Where each expert's rows end, its padding included.
    """

def permute_by_map(
    x: _T,
    routing_map: _Tensor,
    row_count: int,
    weights: _Tensor | None = None,
    drop_and_pad: bool = False,
    *,
    out: tuple[_T, _T, _T, _T, _T] | None = None,
) -> tuple[_T, _T, _T, _T, _T]:
    """Copies each token's row once for each expert that a routing map marks, sorted by expert and then by token.

    Tokens may have any number of experts. `unpermute` with `slots` undoes the move, and takes weights of the map's
    shape. It is also the backward pass.

        r = slots[t, e]
        rows[r] = x[t]
        tokens[r] = t
        row_weights[r] = weights[t, e]

    Args:
        x: `[T, H]`.
        routing_map: `[T, E]`. Anything but zero sends the token to the expert.
        row_count: How many rows come out: no fewer than there are marks, or with `drop_and_pad` E times
            a capacity of at most T.
        weights: `[T, E]`. Without them, every weight is 1.
        drop_and_pad: Whether every expert gets equally many rows, as in Megatron: the first of its
            marked tokens, and if those are too few, the first of the others.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        rows: The sorted rows, and then zeros.
        slots: The row of each token and expert, or -1.
        ends: Where each expert's rows end.
        tokens: The token of each row, or -1.
        row_weights: The weight of each row, or 0.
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

def unpermute_backward(
    grad: _T,
    rows: _Tensor,
    slots: _Tensor,
    weights: _Tensor | None = None,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The gradients of `unpermute`.

    A row that no slot names, and the weight of an empty slot, get zeros. So with an expert range, the
    gradients of the weights add up over the ranks.

        grad_rows[r] = sum(weights[t, j] * grad[t] where slots[t, j] = r)
        grad_weights[t, j] = grad[t] . rows[slots[t, j]]

    Args:
        grad: `[T, H]`: the gradient of the forward pass's result.
        rows: As in the forward pass.
        slots: As in the forward pass.
        weights: As in the forward pass.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_rows: The gradient of `rows`.
        grad_weights: The gradient of the weights, in f32.
    """

def fused_moe(
    x: _T,
    gate_up: _Tensor,
    down: _Tensor,
    ids: _Tensor,
    weights: _Tensor,
    activation: str = "silu",
    up: _Tensor | None = None,
    gate_up_bias: _Tensor | None = None,
    down_bias: _Tensor | None = None,
    limit: float | None = None,
    up_offset: float | None = None,
    alpha: float | None = None,
    interleaved: bool = False,
    gated: bool = True,
    shared_gate_up: _Tensor | None = None,
    shared_down: _Tensor | None = None,
    shared_weights: _Tensor | None = None,
    shared_up: _Tensor | None = None,
    experts: int | None = None,
    first_expert: int = 0,
    *,
    out: _T | None = None,
) -> _T:
    """A whole layer of experts: each token goes through its experts, and their results are
    summed with its weights.

    The tokens are never permuted. The first product gathers its rows as it loads them, and the
    second adds into each token's f32 sum, in the order of the experts. The weights of an expert with
    no tokens are not read. The gated intermediate may be rounded to x's dtype.
    Rows of f32 may multiply weights of f16 or bf16, as in `linear`.

    An expert is a `gated_ffn`, or without a gate an `ffn`. A shared expert takes every token. It has the form
    of the others, but a width of its own and no biases. Only the CPU takes it, or a range of the experts. An NPU
    takes none of the options after `activation`.

        out[t] = shared_weights[t] * shared_expert(x[t]) + sum over j of weights[t, j] * expert[ids[t, j]](x[t])

    Args:
        x: `[T, H]`.
        gate_up: `[E, 2I, H]` of x's dtype, or of any if that is f32, the gate's rows first, with any
            strides, or packed. With `up`, it holds the gates alone: `[E, I, H]`.
        down: `[E, H, I]`, likewise.
        ids: `[T, k]`: the experts of each token, or -1 for an empty slot.
        weights: `[T, k]`, of x's dtype or f32. Those of empty slots are ignored.
        activation: The function of the gate, or without one of the up projection. One of "relu",
            "silu", "gelu", "gelu_tanh", "quick_gelu", "relu2".
        up: `[E, I, H]`, for gates and up projections that are kept apart. Each of the two may be plain,
            or packed in a format of its own.
        gate_up_bias: `[E, 2I]`, of x's dtype or f32, in the order of gate_up's rows. With `up`, it
            still holds both halves.
        down_bias: `[E, H]`, of x's dtype or f32. It is added before the routing weight applies.
        limit: The most that the gate may be, and the up projection's magnitude.
        up_offset: Added to the up projection, after the limit.
        alpha: With SiLU, makes the function `g * sigmoid(alpha * g)`. It is from 1e-6 to 1e6.
        interleaved: Whether gate_up has a gate's row and its up row by turns, as GPT-OSS does.
        gated: Without a gate, gate_up is the up projection alone: `[E, I, H]`, and its bias `[E, I]`.
        shared_gate_up: The shared expert's gate_up: `[2S, H]`, or `[S, H]` with `shared_up` or without
            a gate.
        shared_down: `[H, S]`.
        shared_weights: `[T]`, of x's dtype or f32: each token's weight for the shared expert. Without
            it, 1.
        shared_up: `[S, H]`, if the shared expert's gate and up projection are kept apart.
        experts: For expert parallelism: how many experts the ids choose among. The weights are then
            those of E of them, and the slots of the others count as empty. By default it is
            `first_expert + E`.
        first_expert: The id of the first expert in the weights.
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
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.

    Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    result does not depend on the others in its batch.

        scores = softcap * tanh(scale * q @ k^T / softcap) + mask + position_bias
        out = softmax([scores, sinks]) @ [v, 0] * sigmoid(gate)
        lse = log(sum(exp([scores, sinks])))

    Args:
        q: `[B, heads, Lq, D]`, with any strides.
        k: `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        v: `[B, kv_heads, Lk, Dv]` of q's dtype.
        mask: Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
            dtype or f32 and added to the scores.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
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
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.

    Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    result does not depend on the others in its batch.

        scores = softcap * tanh(scale * q @ k^T / softcap) + mask + position_bias
        out = softmax([scores, sinks]) @ [v, 0] * sigmoid(gate)
        lse = log(sum(exp([scores, sinks])))

    Args:
        q: `[B, heads, Lq, D]`, with any strides.
        k: `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        v: `[B, kv_heads, Lk, Dv]` of q's dtype.
        mask: Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
            dtype or f32 and added to the scores.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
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
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: Any | None = None,
) -> Any:
    """Scaled dot-product attention, with grouped heads, masks, a sliding window, a soft cap and sinks.

    Scores and the softmax are computed in f32, a tile at a time, and never stored. The
    probabilities may be rounded to q's dtype before they multiply the values. A query that sees
    no key gives zeros, and a hidden key has no effect, even if it holds NaN. One sequence's
    result does not depend on the others in its batch.

        scores = softcap * tanh(scale * q @ k^T / softcap) + mask + position_bias
        out = softmax([scores, sinks]) @ [v, 0] * sigmoid(gate)
        lse = log(sum(exp([scores, sinks])))

    Args:
        q: `[B, heads, Lq, D]`, with any strides.
        k: `[B, kv_heads, Lk, D]` of q's dtype. Each serves `heads / kv_heads` consecutive heads.
        v: `[B, kv_heads, Lk, Dv]` of q's dtype.
        mask: Broadcasts to `[B, heads, Lq, Lk]`. Boolean and true where a key is visible, or of q's
            dtype or f32 and added to the scores.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[B, heads, Lq, Dv]`.
        lse: `[B, heads, Lq]`: the natural log-sum-exp of each query's scores, or -inf over nothing.
            Only with `return_lse`.
    """

@overload
def varlen_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    return_lse: Literal[False] = False,
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Attention over sequences of different lengths that lie end to end.

    Without dropout, each sequence gets the bits that `attention` would give it alone. Queries past the
    last sequence see no key.

        out[q_ends[b-1]:q_ends[b]] = attention(q[the same rows], k[kv_ends[b-1]:kv_ends[b]], v[the same rows])

    Args:
        q: `[T, heads, D]`, with any strides.
        k: `[Tk, kv_heads, D]` of q's dtype.
        v: `[Tk, kv_heads, Dv]` of q's dtype.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the keys.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def varlen_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    *,
    return_lse: Literal[True],
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Attention over sequences of different lengths that lie end to end.

    Without dropout, each sequence gets the bits that `attention` would give it alone. Queries past the
    last sequence see no key.

        out[q_ends[b-1]:q_ends[b]] = attention(q[the same rows], k[kv_ends[b-1]:kv_ends[b]], v[the same rows])

    Args:
        q: `[T, heads, D]`, with any strides.
        k: `[Tk, kv_heads, D]` of q's dtype.
        v: `[Tk, kv_heads, Dv]` of q's dtype.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the keys.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def varlen_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    return_lse: bool = False,
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: Any | None = None,
) -> Any:
    """Attention over sequences of different lengths that lie end to end.

    Without dropout, each sequence gets the bits that `attention` would give it alone. Queries past the
    last sequence see no key.

        out[q_ends[b-1]:q_ends[b]] = attention(q[the same rows], k[kv_ends[b-1]:kv_ends[b]], v[the same rows])

    Args:
        q: `[T, heads, D]`, with any strides.
        k: `[Tk, kv_heads, D]` of q's dtype.
        v: `[Tk, kv_heads, Dv]` of q's dtype.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the keys.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def paged_attention(
    q: _T,
    k_cache: _Tensor,
    v_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    return_lse: Literal[False] = False,
    k_scales: _Tensor | None = None,
    v_scales: _Tensor | None = None,
    indices: _Tensor | None = None,
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Attention over keys and values that lie in pages: decoding, chunked prefill, or both in one batch.

    Pages may have any size and order, and sequences may share them. Slots past a sequence's
    length, and the entries of `block_table` past its last page, are never used. A sequence's
    result depends neither on the others nor on where its pages are. Set `causal` if a
    sequence has more than one query.

    `v_cache` may be a slice of `k_cache`, as in `latent_attention`. Each row is then read from memory once.

    A `q` of f32 may read caches of f16 or bf16, and the result is then f32. With a cache of bf16, an
    instruction set that multiplies bf16 rounds the queries and the probabilities to it. With f16 nothing is
    rounded. Only the CPU takes these.

        k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise
        out[the queries of b] = attention(q[the queries of b], k, v)

    Args:
        q: `[T, heads, D]`, with any strides.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, of f16 or bf16 if that is f32, or of i8
            with `k_scales`.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        k_scales: `[pages, page_size, kv_heads]`: the factor of each row of an i8 `k_cache`.
        v_scales: Likewise for `v_cache`.
        indices: `[T, k]`, for sparse attention: the positions in its own sequence of the keys that each
            token may see, in any order, or -1 for none. `causal` and `window` still apply, and a key
            that is listed twice counts twice. The cost grows with k, and not with the length. Only the
            CPU takes it.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def paged_attention(
    q: _T,
    k_cache: _Tensor,
    v_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    *,
    return_lse: Literal[True],
    k_scales: _Tensor | None = None,
    v_scales: _Tensor | None = None,
    indices: _Tensor | None = None,
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Attention over keys and values that lie in pages: decoding, chunked prefill, or both in one batch.

    Pages may have any size and order, and sequences may share them. Slots past a sequence's
    length, and the entries of `block_table` past its last page, are never used. A sequence's
    result depends neither on the others nor on where its pages are. Set `causal` if a
    sequence has more than one query.

    `v_cache` may be a slice of `k_cache`, as in `latent_attention`. Each row is then read from memory once.

    A `q` of f32 may read caches of f16 or bf16, and the result is then f32. With a cache of bf16, an
    instruction set that multiplies bf16 rounds the queries and the probabilities to it. With f16 nothing is
    rounded. Only the CPU takes these.

        k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise
        out[the queries of b] = attention(q[the queries of b], k, v)

    Args:
        q: `[T, heads, D]`, with any strides.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, of f16 or bf16 if that is f32, or of i8
            with `k_scales`.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        k_scales: `[pages, page_size, kv_heads]`: the factor of each row of an i8 `k_cache`.
        v_scales: Likewise for `v_cache`.
        indices: `[T, k]`, for sparse attention: the positions in its own sequence of the keys that each
            token may see, in any order, or -1 for none. `causal` and `window` still apply, and a key
            that is listed twice counts twice. The cost grows with k, and not with the length. Only the
            CPU takes it.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def paged_attention(
    q: _T,
    k_cache: _Tensor,
    v_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    return_lse: bool = False,
    k_scales: _Tensor | None = None,
    v_scales: _Tensor | None = None,
    indices: _Tensor | None = None,
    gate: _Tensor | None = None,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    *,
    out: Any | None = None,
) -> Any:
    """Attention over keys and values that lie in pages: decoding, chunked prefill, or both in one batch.

    Pages may have any size and order, and sequences may share them. Slots past a sequence's
    length, and the entries of `block_table` past its last page, are never used. A sequence's
    result depends neither on the others nor on where its pages are. Set `causal` if a
    sequence has more than one query.

    `v_cache` may be a slice of `k_cache`, as in `latent_attention`. Each row is then read from memory once.

    A `q` of f32 may read caches of f16 or bf16, and the result is then f32. With a cache of bf16, an
    instruction set that multiplies bf16 rounds the queries and the probabilities to it. With f16 nothing is
    rounded. Only the CPU takes these.

        k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise
        out[the queries of b] = attention(q[the queries of b], k, v)

    Args:
        q: `[T, heads, D]`, with any strides.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, of f16 or bf16 if that is f32, or of i8
            with `k_scales`.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        return_lse: Whether `lse` is returned too.
        k_scales: `[pages, page_size, kv_heads]`: the factor of each row of an i8 `k_cache`.
        v_scales: Likewise for `v_cache`.
        indices: `[T, k]`, for sparse attention: the positions in its own sequence of the keys that each
            token may see, in any order, or -1 for none. `causal` and `window` still apply, and a key
            that is listed twice counts twice. The cost grows with k, and not with the length. Only the
            CPU takes it.
        gate: Of the output's shape, and of q's dtype or f32. The output is multiplied by its sigmoid.
            Only the CPU takes it.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def mla_prologue(
    x: _T,
    q_weight: _Tensor,
    kv_weight: _Tensor,
    kv_norm: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    cache: _Tensor,
    slots: _Tensor,
    heads: int,
    q_down: _Tensor | None = None,
    q_norm: _Tensor | None = None,
    key_weight: _Tensor | None = None,
    eps: float = 1e-6,
    q_scale: float = 1.0,
    kv_scale: float = 1.0,
    interleaved: bool = True,
    scales: _Tensor | None = None,
    return_compressed: Literal[False] = False,
    *,
    out: _T | None = None,
) -> _T:
    """All that DeepSeek's multi-head latent attention does before it attends: it projects, normalises and rotates the
    queries, and stores each token's latent and rotary key.

    The result and the cache are those that `latent_attention` takes. With `key_weight`, the queries are in the
    latents' space instead, for `paged_attention` over the cache as one KV head. `rotate` is `rope` with
    `deinterleave`, or without it if the pairs are not `interleaved`.

    The compressed queries are rounded to x's dtype, and what `key_weight` multiplies may be. All else between the
    products stays in f32. Tokens go in blocks, so the workspace does not grow with their number.

        c = rms_norm(x @ q_down^T, q_norm) * q_scale, or x without q_down
        p = c @ q_weight^T, as [T, heads, Dn + R]
        q[t, h] = concat(p[t, h, :Dn] @ key_weight[h]^T, rotate(p[t, h, Dn:]))
        kv = x @ kv_weight^T
        cache[slots[t]] = concat(rms_norm(kv[t, :L], kv_norm) * kv_scale, rotate(kv[t, L:]))

    Args:
        x: `[T, H]`.
        q_weight: `[heads * (Dn + R), C]`, or with no `q_down` H wide: transformers' `q_b_proj` or
            `q_proj`. Each weight has x's dtype, or any if that is f32, and any strides, or is packed.
        kv_weight: `[L + R, H]`: `kv_a_proj_with_mqa`.
        kv_norm: `[L]`, of x's dtype or f32.
        cos: `[T, R]` with R even, of x's dtype or f32, for pairs of halves.
        sin: Like `cos`.
        cache: `[pages, page_size, L + R]` of x's dtype, of f16 or bf16 if that is f32, or of i8 with
            `scales`.
        slots: `[T]`: each token's place in the cache, as in `write_cache`.
        heads: The heads of the queries, 1 or more.
        q_down: `[C, H]`: `q_a_proj`. It needs `q_norm`.
        q_norm: `[C]`, of x's dtype or f32.
        key_weight: `[heads, L, Dn]`, as in `latent_attention`.
        eps: Added to the mean square in both norms.
        q_scale: The factor of the compressed queries.
        kv_scale: The factor of the latents.
        interleaved: Whether the weights give each rotary pair as neighbours, and not in halves.
        scales: `[pages, page_size]`: for a cache of i8, as in `write_cache`.
        return_compressed: Whether `compressed` is returned. It needs `q_down`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        q: `[T, heads, Dn + R]`, or with `key_weight` `[T, heads, L + R]`.
        compressed: `[T, C]`: c, which the indexer of sparse attention reads. Only with
            `return_compressed`.
    """

@overload
def mla_prologue(
    x: _T,
    q_weight: _Tensor,
    kv_weight: _Tensor,
    kv_norm: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    cache: _Tensor,
    slots: _Tensor,
    heads: int,
    q_down: _Tensor | None = None,
    q_norm: _Tensor | None = None,
    key_weight: _Tensor | None = None,
    eps: float = 1e-6,
    q_scale: float = 1.0,
    kv_scale: float = 1.0,
    interleaved: bool = True,
    scales: _Tensor | None = None,
    *,
    return_compressed: Literal[True],
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """All that DeepSeek's multi-head latent attention does before it attends: it projects, normalises and rotates the
    queries, and stores each token's latent and rotary key.

    The result and the cache are those that `latent_attention` takes. With `key_weight`, the queries are in the
    latents' space instead, for `paged_attention` over the cache as one KV head. `rotate` is `rope` with
    `deinterleave`, or without it if the pairs are not `interleaved`.

    The compressed queries are rounded to x's dtype, and what `key_weight` multiplies may be. All else between the
    products stays in f32. Tokens go in blocks, so the workspace does not grow with their number.

        c = rms_norm(x @ q_down^T, q_norm) * q_scale, or x without q_down
        p = c @ q_weight^T, as [T, heads, Dn + R]
        q[t, h] = concat(p[t, h, :Dn] @ key_weight[h]^T, rotate(p[t, h, Dn:]))
        kv = x @ kv_weight^T
        cache[slots[t]] = concat(rms_norm(kv[t, :L], kv_norm) * kv_scale, rotate(kv[t, L:]))

    Args:
        x: `[T, H]`.
        q_weight: `[heads * (Dn + R), C]`, or with no `q_down` H wide: transformers' `q_b_proj` or
            `q_proj`. Each weight has x's dtype, or any if that is f32, and any strides, or is packed.
        kv_weight: `[L + R, H]`: `kv_a_proj_with_mqa`.
        kv_norm: `[L]`, of x's dtype or f32.
        cos: `[T, R]` with R even, of x's dtype or f32, for pairs of halves.
        sin: Like `cos`.
        cache: `[pages, page_size, L + R]` of x's dtype, of f16 or bf16 if that is f32, or of i8 with
            `scales`.
        slots: `[T]`: each token's place in the cache, as in `write_cache`.
        heads: The heads of the queries, 1 or more.
        q_down: `[C, H]`: `q_a_proj`. It needs `q_norm`.
        q_norm: `[C]`, of x's dtype or f32.
        key_weight: `[heads, L, Dn]`, as in `latent_attention`.
        eps: Added to the mean square in both norms.
        q_scale: The factor of the compressed queries.
        kv_scale: The factor of the latents.
        interleaved: Whether the weights give each rotary pair as neighbours, and not in halves.
        scales: `[pages, page_size]`: for a cache of i8, as in `write_cache`.
        return_compressed: Whether `compressed` is returned. It needs `q_down`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        q: `[T, heads, Dn + R]`, or with `key_weight` `[T, heads, L + R]`.
        compressed: `[T, C]`: c, which the indexer of sparse attention reads. Only with
            `return_compressed`.
    """

@overload
def mla_prologue(
    x: _T,
    q_weight: _Tensor,
    kv_weight: _Tensor,
    kv_norm: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    cache: _Tensor,
    slots: _Tensor,
    heads: int,
    q_down: _Tensor | None = None,
    q_norm: _Tensor | None = None,
    key_weight: _Tensor | None = None,
    eps: float = 1e-6,
    q_scale: float = 1.0,
    kv_scale: float = 1.0,
    interleaved: bool = True,
    scales: _Tensor | None = None,
    return_compressed: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """All that DeepSeek's multi-head latent attention does before it attends: it projects, normalises and rotates the
    queries, and stores each token's latent and rotary key.

    The result and the cache are those that `latent_attention` takes. With `key_weight`, the queries are in the
    latents' space instead, for `paged_attention` over the cache as one KV head. `rotate` is `rope` with
    `deinterleave`, or without it if the pairs are not `interleaved`.

    The compressed queries are rounded to x's dtype, and what `key_weight` multiplies may be. All else between the
    products stays in f32. Tokens go in blocks, so the workspace does not grow with their number.

        c = rms_norm(x @ q_down^T, q_norm) * q_scale, or x without q_down
        p = c @ q_weight^T, as [T, heads, Dn + R]
        q[t, h] = concat(p[t, h, :Dn] @ key_weight[h]^T, rotate(p[t, h, Dn:]))
        kv = x @ kv_weight^T
        cache[slots[t]] = concat(rms_norm(kv[t, :L], kv_norm) * kv_scale, rotate(kv[t, L:]))

    Args:
        x: `[T, H]`.
        q_weight: `[heads * (Dn + R), C]`, or with no `q_down` H wide: transformers' `q_b_proj` or
            `q_proj`. Each weight has x's dtype, or any if that is f32, and any strides, or is packed.
        kv_weight: `[L + R, H]`: `kv_a_proj_with_mqa`.
        kv_norm: `[L]`, of x's dtype or f32.
        cos: `[T, R]` with R even, of x's dtype or f32, for pairs of halves.
        sin: Like `cos`.
        cache: `[pages, page_size, L + R]` of x's dtype, of f16 or bf16 if that is f32, or of i8 with
            `scales`.
        slots: `[T]`: each token's place in the cache, as in `write_cache`.
        heads: The heads of the queries, 1 or more.
        q_down: `[C, H]`: `q_a_proj`. It needs `q_norm`.
        q_norm: `[C]`, of x's dtype or f32.
        key_weight: `[heads, L, Dn]`, as in `latent_attention`.
        eps: Added to the mean square in both norms.
        q_scale: The factor of the compressed queries.
        kv_scale: The factor of the latents.
        interleaved: Whether the weights give each rotary pair as neighbours, and not in halves.
        scales: `[pages, page_size]`: for a cache of i8, as in `write_cache`.
        return_compressed: Whether `compressed` is returned. It needs `q_down`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        q: `[T, heads, Dn + R]`, or with `key_weight` `[T, heads, L + R]`.
        compressed: `[T, C]`: c, which the indexer of sparse attention reads. Only with
            `return_compressed`.
    """

def latent_attention(
    q: _T,
    cache: _Tensor,
    key_weight: _Tensor,
    value_weight: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    indices: _Tensor | None = None,
    scales: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """DeepSeek's multi-head latent attention over a paged cache, which is never expanded into keys and values.

    A row of the cache is a token's latent of L features, and then the R of its rotary key, which all heads share.
    Each query is projected into that space, and the weighted sum of the latents out of it. `write_cache` fills the
    cache, viewed as one head with no values. Pages, sequences and dtypes are as in `paged_attention`.

    The projected queries and the probabilities may be rounded to bf16 if q or the cache has that type, and the sums of
    the latents to q's dtype. Tokens go in blocks, so the workspace does not grow with their number.

        k[j, h] = concat(cache[j, :L] @ key_weight[h], cache[j, L:])
        v[j, h] = cache[j, :L] @ value_weight[h]^T
        out = paged_attention(q, k, v)

    Args:
        q: `[T, heads, Dn + R]`, with the rotary features last.
        cache: `[pages, page_size, L + R]` of q's dtype, of f16 or bf16 if that is f32, or of i8 with
            `scales`.
        key_weight: `[heads, L, Dn]` of q's dtype, or of any if that is f32, with any strides, or
            packed. With transformers' `kv_b_proj.weight` viewed as `w[heads, Dn + Dv, L]`, it is `w[:,
            :Dn].mT`.
        value_weight: `[heads, Dv, L]`, likewise: `w[:, Dn:]`.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(Dn + R)`.
        indices: `[T, k]`: the keys that each token may see, as in `paged_attention`. `top_keys` chooses
            them.
        scales: `[pages, page_size]`: the factor of each row of an i8 cache.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
    """

def top_keys(
    q: _T,
    weights: _Tensor,
    k_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    k: int,
    q_ends: _Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Chooses the keys that each token attends to in sparse attention, as DeepSeek-V3.2's indexer does.

    Of equal scores the lower position wins, and NaN ranks above every number. Scores are computed in f32, for a
    block of tokens at a time. Pages, sequences and dtypes are as in `paged_attention`.

        scores[t, j] = sum(weights[t, h] * relu(scale * q[t, h] . k[j]) for each h)
        ids[t] = sorted(the positions j of the k greatest scores[t])

    Args:
        q: `[T, heads, D]`.
        weights: `[T, heads]`, of q's dtype or f32.
        k_cache: `[pages, page_size, D]` of q's dtype, or of f16 or bf16 if that is f32. All heads share
            it.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        k: How many keys are chosen for each token.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the products, by default `1 / sqrt(D)`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        ids: `[T, k]`: positions in the token's own sequence, ascending, and then -1 if it sees fewer
            than k keys.
    """

def write_cache(
    k: _T,
    v: _Tensor,
    k_cache: _Tensor,
    v_cache: _Tensor,
    slots: _Tensor,
    k_scales: _Tensor | None = None,
    v_scales: _Tensor | None = None,
    *,
    out: None = None,
) -> None:
    """Stores new keys and values in the paged caches that `paged_attention` reads.

    An i8 cache gets each head's row rounded to 127 steps either side of zero, and the step as its
    scale. A row that is not finite gets a scale of NaN. If two tokens name one slot, the later wins.
    Keys and values of f32 may go into caches of f16 or bf16, and are rounded to nearest even. Those of i8, as from
    `quantize`, are copied into caches of i8 with no scales. Only the CPU takes these two kinds.

    Where values are a slice of the keys, pass a `v` and a `v_cache` with no features.

        k_cache[slots[t] / page_size, slots[t] % page_size] = k[t], and v likewise

    Args:
        k: `[T, kv_heads, D]`.
        v: `[T, kv_heads, Dv]` of k's dtype.
        k_cache: `[pages, page_size, kv_heads, D]` of k's dtype, of f16 or bf16 if that is f32, or of i8
            with `k_scales`.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        slots: `[T]`: for each token, its page times the page size plus its place there, or -1 to skip
            it.
        k_scales: `[pages, page_size, kv_heads]`, for an i8 cache.
        v_scales: Likewise for `v_cache`.
    """

@overload
def attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    grad_lse: _Tensor | None = None,
    return_grad_sinks: Literal[False] = False,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """The gradients of `attention`, in memory that is linear in the lengths.

    Probabilities are recomputed from the log-sum-exp, and are at most 1. They and the gradients of
    the scores may be rounded to q's dtype. q, k and v must be finite, hidden keys too, and a `grad`
    that is not may spoil the gradients of hidden keys as well. A mask and a position bias have no gradient.

        p = exp(scores - lse)
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass, and so are the options.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        mask: As in the forward pass.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        grad_lse: The gradient of `lse`, if that was used.
        return_grad_sinks: Whether `grad_sinks` is returned too.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_sinks: The gradient of `sinks`, in f32. Only with `return_grad_sinks`.
    """

@overload
def attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    grad_lse: _Tensor | None = None,
    *,
    return_grad_sinks: Literal[True],
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    out: tuple[_T, _T, _T, _T] | None = None,
) -> tuple[_T, _T, _T, _T]:
    """The gradients of `attention`, in memory that is linear in the lengths.

    Probabilities are recomputed from the log-sum-exp, and are at most 1. They and the gradients of
    the scores may be rounded to q's dtype. q, k and v must be finite, hidden keys too, and a `grad`
    that is not may spoil the gradients of hidden keys as well. A mask and a position bias have no gradient.

        p = exp(scores - lse)
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass, and so are the options.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        mask: As in the forward pass.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        grad_lse: The gradient of `lse`, if that was used.
        return_grad_sinks: Whether `grad_sinks` is returned too.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_sinks: The gradient of `sinks`, in f32. Only with `return_grad_sinks`.
    """

@overload
def attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    grad_lse: _Tensor | None = None,
    return_grad_sinks: bool = False,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: Any | None = None,
) -> Any:
    """The gradients of `attention`, in memory that is linear in the lengths.

    Probabilities are recomputed from the log-sum-exp, and are at most 1. They and the gradients of
    the scores may be rounded to q's dtype. q, k and v must be finite, hidden keys too, and a `grad`
    that is not may spoil the gradients of hidden keys as well. A mask and a position bias have no gradient.

        p = exp(scores - lse)
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass, and so are the options.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        mask: As in the forward pass.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        grad_lse: The gradient of `lse`, if that was used.
        return_grad_sinks: Whether `grad_sinks` is returned too.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_sinks: The gradient of `sinks`, in f32. Only with `return_grad_sinks`.
    """

@overload
def varlen_attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    grad_lse: _Tensor | None = None,
    return_grad_sinks: Literal[False] = False,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """The gradients of `varlen_attention`, computed as by `attention_backward`.

    Rows past the last sequence get zeros.

        p = exp(scores - lse)
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass, and so are the options.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        q_ends: As in the forward pass.
        kv_ends: As in the forward pass.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        grad_lse: The gradient of `lse`, if that was used.
        return_grad_sinks: Whether `grad_sinks` is returned too.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_sinks: The gradient of `sinks`, in f32. Only with `return_grad_sinks`.
    """

@overload
def varlen_attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    grad_lse: _Tensor | None = None,
    *,
    return_grad_sinks: Literal[True],
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    out: tuple[_T, _T, _T, _T] | None = None,
) -> tuple[_T, _T, _T, _T]:
    """The gradients of `varlen_attention`, computed as by `attention_backward`.

    Rows past the last sequence get zeros.

        p = exp(scores - lse)
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass, and so are the options.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        q_ends: As in the forward pass.
        kv_ends: As in the forward pass.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        grad_lse: The gradient of `lse`, if that was used.
        return_grad_sinks: Whether `grad_sinks` is returned too.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_sinks: The gradient of `sinks`, in f32. Only with `return_grad_sinks`.
    """

@overload
def varlen_attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    causal: bool = False,
    causal_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: _Tensor | None = None,
    grad_lse: _Tensor | None = None,
    return_grad_sinks: bool = False,
    relative_bias: _Tensor | None = None,
    alibi_slopes: _Tensor | None = None,
    dropout: float = 0.0,
    seed: _Tensor | None = None,
    *,
    out: Any | None = None,
) -> Any:
    """The gradients of `varlen_attention`, computed as by `attention_backward`.

    Rows past the last sequence get zeros.

        p = exp(scores - lse)
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass, and so are the options.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        q_ends: As in the forward pass.
        kv_ends: As in the forward pass.
        causal: Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its
            sequence.
        causal_offset: By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
            `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        window: Keeps only this many of the last keys that `causal` allows. It needs `causal`.
        softcap: A positive bound on the scaled scores. Without it they are not capped.
        sinks: `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
            has no value.
        grad_lse: The gradient of `lse`, if that was used.
        return_grad_sinks: Whether `grad_sinks` is returned too.
        relative_bias: `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) +
            R]` to each score, where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its
            keys. Only the CPU takes it.
        alibi_slopes: `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score.
            Only the CPU takes it.
        dropout: The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16.
            The others are divided by the share that is kept. Only the CPU takes any but 0.
        seed: `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's
            in its sequence.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_sinks: The gradient of `sinks`, in f32. Only with `return_grad_sinks`.
    """

def window_pool(
    x: _T,
    weight: _Tensor,
    ends: _Tensor,
    stride: int,
    rows: int,
    *,
    out: _T | None = None,
) -> _T:
    """Compresses keys or values by a weighted sum over each sliding window of tokens, as Native Sparse Attention does.

    A sequence of L tokens has `(L - window) / stride + 1` windows, or none if it is shorter than one. The results of
    all sequences lie end to end.

        out[c, h] = sum(weight[i, h] * x[c * stride + i, h] for i < window), within each sequence

    Args:
        x: `[T, heads, D]`: sequences that lie end to end.
        weight: `[window, heads]`, of x's dtype or f32.
        ends: `[B]`: the tokens of each sequence and all before it, with no leading zero.
        stride: The tokens from one window to the next.
        rows: The rows of the output: at least the windows of all sequences.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[rows, heads, D]`. Rows past the last window are zero.
    """

def paged_window_pool(
    cache: _T,
    weight: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    pooled: _Tensor,
    slots: _Tensor,
    stride: int,
    *,
    out: None = None,
) -> None:
    """`window_pool` for decoding: pools the window that each sequence's last token has completed, if it has.

    A sequence that has completed none writes nothing, and its slot is not read. If two name one slot, the later wins.

        x[j] = cache[block_table[b, j / page_size], j % page_size], and first = lengths[b] - window
        pooled[slots[b], h] = sum(weight[i, h] * x[first + i, h] for i < window), if first >= 0 and first % stride == 0

    Args:
        cache: `[pages, page_size, heads, D]`: keys or values.
        weight: `[window, heads]`, of the cache's dtype or f32.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the tokens of each sequence, its newest included.
        pooled: `[slots, heads, D]`, or pages of slots as in `write_cache`, of the cache's dtype.
        slots: `[B]`: where each sequence's result goes, or -1 to skip it.
        stride: The tokens from one window to the next.
    """

def window_pool_backward(
    grad: _T,
    x: _Tensor,
    weight: _Tensor,
    ends: _Tensor,
    stride: int,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The gradients of `window_pool`.

    Tokens that are in no window get zeros.

        grad_x[t, h] = sum(weight[i, h] * grad[c, h] for each c and i with c * stride + i = t)
        grad_weight[i, h] = sum(grad[c, h] . x[c * stride + i, h] for each window c of each sequence)

    Args:
        grad: `[rows, heads, D]`: the gradient of the forward pass's result.
        x: As in the forward pass.
        weight: As in the forward pass.
        ends: As in the forward pass.
        stride: As in the forward pass.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
        grad_weight: The gradient of `weight`.
    """

def top_blocks(
    q: _T,
    k: _Tensor,
    lse: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    window: int,
    stride: int,
    block_size: int,
    count: int,
    scale: float | None = None,
    block_ends: _Tensor | None = None,
    hidden: _Tensor | None = None,
    forced: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Chooses the blocks of keys for `block_sparse_attention` from attention over compressed keys, as Native Sparse
    Attention does.

    The probabilities are computed again from that attention's log-sum-exp, and are never stored for all tokens. With a
    window of 32, a stride of 16 and blocks of 64, block j weighs `p[4j]` to `p[4j + 4]` by 1, 2, 2, 2, 1. Of equal
    scores the lower block wins, and NaN ranks above every number.

        p[t, g, c] = sum(exp(scale * q[t, h] . k[c, g] - lse[t, h]) for each h of KV head g), or 0 outside the sequence
        scores[t, g, j] = sum(p[t, g, (j + 1) * block_size / stride - a - b] for a < block_size / stride, b < window / stride)
        blocks[t, g] = the first count of: the forced j, ascending; the others, by descending score

    Args:
        q: `[T, heads, D]`.
        k: `[Tc, kv_heads, D]` of q's dtype: the compressed keys, as from `window_pool`.
        lse: `[T, heads]`: what attention over those keys returned with `return_lse`.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the compressed keys.
        window: The tokens that each compressed key stands for: from `stride` to `block_size`.
        stride: The tokens from one compressed key to the next. It divides `block_size`.
        block_size: The tokens in a block.
        count: How many blocks are chosen for each token and KV head.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        block_ends: `[B]`: the blocks of each sequence and all before it. By default a sequence has
            those that its windows reach.
        hidden: `[queries, compressed keys]`, or larger, for all sequences: not 0 where the attention
            hid a key.
        forced: `[queries, blocks]`, or larger, for all sequences: not 0 where a block is chosen
            whatever its score.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        blocks: `[T, kv_heads, count]`: blocks of the token's own sequence, and then -1 if it has too
            few.
    """

def paged_top_blocks(
    q: _T,
    k_cache: _Tensor,
    lse: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    window: int,
    stride: int,
    block_size: int,
    count: int,
    scale: float | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
    *,
    out: _T | None = None,
) -> _T:
    """`top_blocks` for decoding: one query for each sequence, whose compressed keys lie in pages.

    A sequence has the blocks that its windows reach. Pages and floating dtypes are as in `paged_attention`.

        k[c] = k_cache[block_table[b, c / page_size], c % page_size]   for c < lengths[b]
        blocks[b] = top_blocks(q[b], k, lse[b]), where the first keep_first and the last keep_last are forced

    Args:
        q: `[B, heads, D]`.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, or of f16 or bf16 if that is f32: the
            compressed keys.
        lse: `[B, heads]`: what `paged_attention` over those keys returned with `return_lse`.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the compressed keys of each sequence.
        window: The tokens that each compressed key stands for: from `stride` to `block_size`.
        stride: The tokens from one compressed key to the next. It divides `block_size`.
        block_size: The tokens in a block.
        count: How many blocks are chosen for each sequence and KV head.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        keep_first: How many of a sequence's first blocks are chosen whatever their scores.
        keep_last: Likewise of its last.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        blocks: `[B, kv_heads, count]`: blocks of the sequence, and then -1 if it has too few.
    """

@overload
def block_sparse_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    blocks: _Tensor,
    block_size: int,
    causal: bool = False,
    scale: float | None = None,
    return_lse: Literal[False] = False,
    *,
    out: _T | None = None,
) -> _T:
    """Attention in which each token sees only a list of blocks of keys for each KV head, as in Native Sparse Attention
    and MoBA.

    Sequences lie end to end, as in `varlen_attention`. Time and memory grow with the lists, and not with the square
    of the length. The order of a list changes no bit, and a block that is listed twice counts twice. A query that
    sees no key gives zeros.

        seen = the keys j of t's sequence with j / block_size in blocks[t, h / (heads / kv_heads)]
        out[t, h] = attention(q[t, h], k[seen], v[seen])

    Args:
        q: `[T, heads, D]`, with any strides.
        k: `[Tk, kv_heads, D]` of q's dtype.
        v: `[Tk, kv_heads, Dv]` of q's dtype.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the keys.
        blocks: `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none. `top_blocks`
            chooses them.
        block_size: The keys in a block. A sequence's last may have fewer.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def block_sparse_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    blocks: _Tensor,
    block_size: int,
    causal: bool = False,
    scale: float | None = None,
    *,
    return_lse: Literal[True],
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """Attention in which each token sees only a list of blocks of keys for each KV head, as in Native Sparse Attention
    and MoBA.

    Sequences lie end to end, as in `varlen_attention`. Time and memory grow with the lists, and not with the square
    of the length. The order of a list changes no bit, and a block that is listed twice counts twice. A query that
    sees no key gives zeros.

        seen = the keys j of t's sequence with j / block_size in blocks[t, h / (heads / kv_heads)]
        out[t, h] = attention(q[t, h], k[seen], v[seen])

    Args:
        q: `[T, heads, D]`, with any strides.
        k: `[Tk, kv_heads, D]` of q's dtype.
        v: `[Tk, kv_heads, Dv]` of q's dtype.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the keys.
        blocks: `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none. `top_blocks`
            chooses them.
        block_size: The keys in a block. A sequence's last may have fewer.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def block_sparse_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    blocks: _Tensor,
    block_size: int,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """Attention in which each token sees only a list of blocks of keys for each KV head, as in Native Sparse Attention
    and MoBA.

    Sequences lie end to end, as in `varlen_attention`. Time and memory grow with the lists, and not with the square
    of the length. The order of a list changes no bit, and a block that is listed twice counts twice. A query that
    sees no key gives zeros.

        seen = the keys j of t's sequence with j / block_size in blocks[t, h / (heads / kv_heads)]
        out[t, h] = attention(q[t, h], k[seen], v[seen])

    Args:
        q: `[T, heads, D]`, with any strides.
        k: `[Tk, kv_heads, D]` of q's dtype.
        v: `[Tk, kv_heads, Dv]` of q's dtype.
        q_ends: `[B]`: the queries of each sequence and all before it, with no leading zero.
        kv_ends: `[B]`: likewise for the keys.
        blocks: `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none. `top_blocks`
            chooses them.
        block_size: The keys in a block. A sequence's last may have fewer.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def paged_block_sparse_attention(
    q: _T,
    k_cache: _Tensor,
    v_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    blocks: _Tensor,
    block_size: int,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: Literal[False] = False,
    *,
    out: _T | None = None,
) -> _T:
    """`block_sparse_attention` over keys and values that lie in pages.

    Pages, sequences and floating dtypes are as in `paged_attention`. Blocks and pages need not have one size.

        k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise
        out[the queries of b] = block_sparse_attention(q[the queries of b], k, v, blocks[the same rows])

    Args:
        q: `[T, heads, D]`, with any strides.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, or of f16 or bf16 if that is f32.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        blocks: `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none.
            `paged_top_blocks` chooses them.
        block_size: The keys in a block. A sequence's last may have fewer.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def paged_block_sparse_attention(
    q: _T,
    k_cache: _Tensor,
    v_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    blocks: _Tensor,
    block_size: int,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    return_lse: Literal[True],
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """`block_sparse_attention` over keys and values that lie in pages.

    Pages, sequences and floating dtypes are as in `paged_attention`. Blocks and pages need not have one size.

        k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise
        out[the queries of b] = block_sparse_attention(q[the queries of b], k, v, blocks[the same rows])

    Args:
        q: `[T, heads, D]`, with any strides.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, or of f16 or bf16 if that is f32.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        blocks: `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none.
            `paged_top_blocks` chooses them.
        block_size: The keys in a block. A sequence's last may have fewer.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

@overload
def paged_block_sparse_attention(
    q: _T,
    k_cache: _Tensor,
    v_cache: _Tensor,
    block_table: _Tensor,
    lengths: _Tensor,
    blocks: _Tensor,
    block_size: int,
    q_ends: _Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    out: Any | None = None,
) -> Any:
    """`block_sparse_attention` over keys and values that lie in pages.

    Pages, sequences and floating dtypes are as in `paged_attention`. Blocks and pages need not have one size.

        k[j] = k_cache[block_table[b, j / page_size], j % page_size]   for j < lengths[b], and v likewise
        out[the queries of b] = block_sparse_attention(q[the queries of b], k, v, blocks[the same rows])

    Args:
        q: `[T, heads, D]`, with any strides.
        k_cache: `[pages, page_size, kv_heads, D]` of q's dtype, or of f16 or bf16 if that is f32.
        v_cache: `[pages, page_size, kv_heads, Dv]` of the same dtype.
        block_table: `[B, most_pages]`: the pages of each sequence, in order.
        lengths: `[B]`: the keys of each sequence, those of its new tokens included.
        blocks: `[T, kv_heads, n]`: blocks of the token's own sequence, or -1 for none.
            `paged_top_blocks` chooses them.
        block_size: The keys in a block. A sequence's last may have fewer.
        q_ends: `[B]`: the queries of each sequence and all before it. Without it, each has one.
        causal: Whether a query sees no later key. A sequence's last query lines up with its last key.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        return_lse: Whether `lse` is returned too.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, heads, Dv]`.
        lse: `[T, heads]`: the natural log-sum-exp of each query's scores, or -inf over nothing. Only
            with `return_lse`.
    """

def block_sparse_attention_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    result: _Tensor,
    lse: _Tensor,
    q_ends: _Tensor,
    kv_ends: _Tensor,
    blocks: _Tensor,
    block_size: int,
    causal: bool = False,
    scale: float | None = None,
    grad_lse: _Tensor | None = None,
    *,
    out: tuple[_T, _T, _T] | None = None,
) -> tuple[_T, _T, _T]:
    """The gradients of `block_sparse_attention`, computed as by `attention_backward`.

    Keys that no token sees get zeros, and so do rows past the last sequence.

        p = exp(scores - lse), over the keys that each query sees
        grad_scores = p * (grad @ v^T - sum(grad * result) + grad_lse)
        grad_v = p^T @ grad, and grad_q and grad_k follow from grad_scores by the chain rule

    Args:
        grad: The gradient of the forward pass's result.
        q: As in the forward pass.
        k: As in the forward pass.
        v: As in the forward pass.
        result: What the forward pass returned.
        lse: What it returned with `return_lse`.
        q_ends: As in the forward pass.
        kv_ends: As in the forward pass.
        blocks: As in the forward pass.
        block_size: As in the forward pass.
        causal: As in the forward pass.
        scale: As in the forward pass.
        grad_lse: The gradient of `lse`, if that was used.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
    """

def rope(
    x: _T,
    cos: _Tensor,
    sin: _Tensor,
    interleaved: bool = False,
    positions: _Tensor | None = None,
    deinterleave: bool = False,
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
        positions: Makes the tables `[positions, R]`, and picks a row of them for each row of x. It has
            all but the last one or two axes of x, each whole or 1: `[T]` for `[T, heads, D]`, and `[B,
            1, S]` for `[B, heads, S, D]`.
        deinterleave: Puts the even ones of the first R features before the odd ones, and then pairs the
            halves, as DeepSeek's models do. The result stays in that order. Only the CPU takes it, and
            not with `interleaved`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The rotated features.
    """

def rope_in_place(
    q: _T,
    k: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    interleaved: bool = False,
    positions: _Tensor | None = None,
    *,
    out: None = None,
) -> None:
    """Rotates queries and keys where they lie, to the same bits as `rope`.

    They may be slices of one projection, and have different numbers of heads.

        q = rope(q, cos, sin)
        k = rope(k, cos, sin)

    Args:
        q: `[..., D]`, such as `[T, heads, D]`.
        k: Such as `[T, kv_heads, D]`, of q's dtype.
        cos: As for `rope`. It must suit both.
        sin: Of the shape and dtype of `cos`.
        interleaved: As for `rope`.
        positions: As for `rope`, such as `[T]` with tables `[positions, R]`.
    """

def rope_backward(
    grad: _T,
    cos: _Tensor,
    sin: _Tensor,
    interleaved: bool = False,
    positions: _Tensor | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """The gradient of `rope` with respect to x: the rotation back.

        grad_x = grad * cos - rotate(grad * sin)

    Args:
        grad: The gradient of the forward pass's result.
        cos: As in the forward pass.
        sin: As in the forward pass.
        interleaved: As in the forward pass.
        positions: As in the forward pass.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_x: The gradient of `x`.
    """

def rope_tables(
    positions: _T,
    width: int,
    theta: float = 10000.0,
    interleaved: bool = False,
    frequencies: _Tensor | None = None,
    scale: float | None = None,
    dtype: str | _DType = "f32",
    scaling: str = "default",
    factor: float | None = None,
    original_max_position_embeddings: int | None = None,
    seq_len: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    truncate: bool = True,
    mscale: float = 0.0,
    mscale_all_dim: float = 0.0,
    *,
    out: tuple[_T, _T] | None = None,
) -> tuple[_T, _T]:
    """The cosines and sines of each position's angles, as `rope` takes them.

    `scaling` and its parameters mean what they do in a transformers configuration. The frequencies and
    the angles are computed in f64, so a distant position is as accurate as a near one. With `frequencies`
    an angle is instead the f32 product of position and frequency, as in transformers. Each result is
    rounded to f32, and from there to `dtype`. Its bits depend only on its own position and feature.

        frequency[i] = scaling(theta ^ (-2 i / width))
        cos = scale * cos(positions * frequency)
        sin = scale * sin(positions * frequency)

    Args:
        positions: Of any shape. `[T, 1]` gives tables that broadcast against `[T, heads, D]`.
        width: How many features of a head are rotated: an even number, up to 65,536.
        theta: The base of the frequencies, above 1.
        interleaved: Lays the tables out as `[c0, c0, c1, c1, ...]`, for `rope` with the same option.
            Otherwise they are `[c0, c1, ..., c0, c1, ...]`.
        frequencies: `[width / 2]`: a model's own `inv_freq`, such as LongRoPE's. It takes the place of
            `theta`, and does not go with a `scaling`.
        scale: Multiplies both tables, as transformers' `attention_scaling` does. Without it that is 1,
            or for `yarn`, `m(1)` with `m(s) = 1 + 0.1 s ln(factor)`.
        dtype: The dtype of the tables. One of "f32", "f16", "bf16".
        scaling: How the frequencies are changed for a longer context. One of "default", "linear",
            "dynamic", "llama3", "yarn".
        factor: By how much the context is stretched: 1 or more. Every scaling needs it.
        original_max_position_embeddings: The context before it was stretched, which `dynamic`, `llama3`
            and `yarn` need. For `dynamic` it is the configuration's `max_position_embeddings`.
        seq_len: For `dynamic`: the length of the whole sequence. Without it, the original context.
        low_freq_factor: For `llama3`: a pair that turns fewer times in the original context is slowed
            by the whole factor.
        high_freq_factor: For `llama3`: a pair that turns more times in the original context keeps its
            frequency.
        beta_fast: For `yarn`: a pair that turns more times in the original context keeps its frequency.
        beta_slow: For `yarn`: a pair that turns fewer times in the original context is slowed by the
            whole factor.
        truncate: For `yarn`: widens the blend between those two to whole pairs.
        mscale: For `yarn`: if this and `mscale_all_dim` are both above 0, the default of `scale` is
            `m(mscale) / m(mscale_all_dim)`.
        mscale_all_dim: For `yarn`: see `mscale`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        cos: The cosines, each twice.
        sin: The sines, each twice.
    """

def sample(
    logits: _T,
    random: _Tensor | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    *,
    out: _T | None = None,
) -> _T:
    """Chooses a token for each row of logits: the likeliest, or one that is drawn at random.

    Without `random`, or at a temperature of 0, it is the first of the greatest logits. Otherwise
    `temperature`, `top_k`, `top_p` and `min_p` apply in that order, as transformers' warpers do, and
    always keep the likeliest token. The probabilities of the kept tokens are then added up in the order
    of their ids, and the token at which the sum passes the row's random number is drawn. They are computed
    in f32, so a number within about 1e-5 of the boundary between two tokens may draw either.

    A logit of -inf is never chosen. A row with NaN, with +inf or with nothing but -inf is an error, and
    so is a random number out of range. Nothing is written then. A GPU finds that only as it runs: it gives
    the row an id of -2^31, and reports its number as it does a bad index.

        p = softmax(min_p(top_p(top_k(logits / temperature))))
        ids = the first i with p[0] + ... + p[i] > random

    Args:
        logits: `[..., V]`.
        random: `[...]`: a uniform random number for each row, from 0 and below 1.
        temperature: Divides the logits. It is 0 or more.
        top_k: Keeps this many of the greatest logits, and any that tie with the last of them. 0 keeps
            all.
        top_p: From 0 to 1. Keeps the fewest of the likeliest tokens that together have this share of
            what `top_k` has kept. Among equal logits, lower ids are kept first.
        min_p: From 0 to 1. Drops each token whose probability is below this share of the greatest.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        ids: The chosen tokens.
    """

def causal_conv(
    x: _T,
    weight: _Tensor,
    states: _Tensor,
    slots: _Tensor,
    ends: _Tensor | None = None,
    initial_slots: _Tensor | None = None,
    token_slots: _Tensor | None = None,
    bias: _Tensor | None = None,
    activation: str | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Convolves each channel over time, as the layers of Qwen3.5, Mamba2 and LFM2 do.

    A state holds its sequence's last L inputs, oldest first. They stand in for the tokens before the call's first.

    Sequences lie end to end, and tokens after the last one give zeros. A sequence with no tokens passes
    its initial state on to its slot. A token's bits depend neither on the batch nor on how its sequence
    is cut into calls.

    Sequences may share a slot that is only read. A slot that one writes may not be read or written by
    another: that is an error, as is a slot out of range, and nothing is written then. Within a sequence,
    the initial state is read first, and the later of two writes wins. No other slot is touched.

    A GPU finds such an error only as it runs. It gives that sequence NaN, as outputs and as states.

        out[t, c] = activation(bias[c] + sum over j of weight[c, j] * x[t - (W - 1) + j, c])

    Args:
        x: `[T, C]`.
        weight: `[C, W]` of x's dtype or f32.
        states: `[S, C, L]` of x's dtype, with L of W - 1 or more. It is fastest with consecutive
            channels, as the transpose of `[S, L, C]`.
        slots: `[B]`: the slot that gets each sequence's last state, or -1 for none.
        ends: `[B]`: the tokens of each sequence and all before it. Without it, each has one.
        initial_slots: `[B]`: the slot of each sequence's initial state, or -1 for zeros. By default it
            is `slots`.
        token_slots: `[T]`: a slot that also gets the state after each token, or -1 for none.
            Speculative decoding goes on from that of the last accepted token.
        bias: `[C]` of x's dtype or f32.
        activation: Applied to each sum. One of "relu", "silu", "gelu", "gelu_tanh", "quick_gelu",
            "relu2".
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, C]`.
    """

def gated_delta_rule(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    g: _Tensor,
    beta: _Tensor,
    states: _Tensor,
    slots: _Tensor,
    ends: _Tensor | None = None,
    initial_slots: _Tensor | None = None,
    token_slots: _Tensor | None = None,
    normalize: bool = True,
    scale: float | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Linear attention by the gated delta rule, as in Qwen3.5, Qwen3-Next and Kimi Linear.

    Each value head has a state S of `[Dk, Dv]`. A head of q and k serves consecutive value heads.

    Sequences lie end to end, and tokens after the last one give zeros. A sequence with no tokens passes
    its initial state on to its slot. A token's bits depend neither on the batch nor on how its sequence
    is cut into calls.

    Sequences may share a slot that is only read. A slot that one writes may not be read or written by
    another: that is an error, as is a slot out of range, and nothing is written then. Within a sequence,
    the initial state is read first, and the later of two writes wins. No other slot is touched.

    A GPU finds such an error only as it runs. It gives that sequence NaN, as outputs and as states.

        S = exp(g[t]) * S
        S = S + outer(k[t], beta[t] * (v[t] - k[t] @ S))
        out[t] = scale * q[t] @ S

    Args:
        q: `[T, Hk, Dk]`, where Hk divides Hv.
        k: Of q's shape and dtype.
        v: `[T, Hv, Dv]` of q's dtype.
        g: The logarithm of the decay, of q's dtype or f32: `[T, Hv]`, or `[T, Hv, Dk]` with one for
            each row of S.
        beta: `[T, Hv]` of q's dtype or f32.
        states: `[S, Hv, Dk, Dv]`.
        slots: `[B]`: the slot that gets each sequence's last state, or -1 for none.
        ends: `[B]`: the tokens of each sequence and all before it. Without it, each has one.
        initial_slots: `[B]`: the slot of each sequence's initial state, or -1 for zeros. By default it
            is `slots`.
        token_slots: `[T]`: a slot that also gets the state after each token, or -1 for none.
            Speculative decoding goes on from that of the last accepted token.
        normalize: Whether each head of q and k is first divided by `sqrt(sum of its squares + 1e-6)`.
        scale: By default `1 / sqrt(Dk)`.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, Hv, Dv]`.
    """

def mamba2_scan(
    x: _T,
    dt: _Tensor,
    a_log: _Tensor,
    b: _Tensor,
    c: _Tensor,
    states: _Tensor,
    slots: _Tensor,
    ends: _Tensor | None = None,
    initial_slots: _Tensor | None = None,
    token_slots: _Tensor | None = None,
    d: _Tensor | None = None,
    dt_bias: _Tensor | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Mamba2's selective scan, as in Granite 4 and Nemotron-H.

    Each head has a state S of `[P, N]`. A group of b and c serves consecutive heads.

    Sequences lie end to end, and tokens after the last one give zeros. A sequence with no tokens passes
    its initial state on to its slot. A token's bits depend neither on the batch nor on how its sequence
    is cut into calls.

    Sequences may share a slot that is only read. A slot that one writes may not be read or written by
    another: that is an error, as is a slot out of range, and nothing is written then. Within a sequence,
    the initial state is read first, and the later of two writes wins. No other slot is touched.

    A GPU finds such an error only as it runs. It gives that sequence NaN, as outputs and as states.

        step = clamp(softplus(dt[t] + dt_bias), dt_min, dt_max)
        S = exp(-exp(a_log) * step) * S + outer(step * x[t], b[t])
        out[t] = S @ c[t] + d * x[t]

    Args:
        x: `[T, H, P]`.
        dt: `[T, H]` of x's dtype or f32.
        a_log: `[H]` of x's dtype or f32: the logarithm of -A.
        b: `[T, G, N]` of x's dtype, where G divides H.
        c: Of b's shape and dtype.
        states: `[S, H, P, N]`.
        slots: `[B]`: the slot that gets each sequence's last state, or -1 for none.
        ends: `[B]`: the tokens of each sequence and all before it. Without it, each has one.
        initial_slots: `[B]`: the slot of each sequence's initial state, or -1 for zeros. By default it
            is `slots`.
        token_slots: `[T]`: a slot that also gets the state after each token, or -1 for none.
            Speculative decoding goes on from that of the last accepted token.
        d: `[H]` of x's dtype or f32.
        dt_bias: `[H]` of x's dtype or f32.
        dt_min: The least step.
        dt_max: The greatest step. By default there is none.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[T, H, P]`.
    """

def scan_backward(
    grad: _T,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    g: _Tensor,
    states: _Tensor,
    ends: _Tensor,
    beta: _Tensor | None = None,
    grad_last_states: _Tensor | None = None,
    *,
    out: tuple[_T, _T, _T, _T, _T, _T] | None = None,
) -> tuple[_T, _T, _T, _T, _T, _T]:
    """The gradients of the recurrence in `gated_delta_rule` and in `mamba2_scan`.

    Its inputs are what those compute for each token and head before the state is touched. For the delta rule, q and k
    are normalised, and q is scaled. For Mamba2 there is no beta: q is c, k is b, v is `step * x`, and S is transposed.

    The states are computed again, and about `2 sqrt(T)` of them exist at once for each thread. Tokens after the last
    sequence get zeros.

        S = exp(g[t]) * S
        S = S + outer(k[t], beta[t] * (v[t] - k[t] @ S)), or without beta: S + outer(k[t], v[t])
        out[t] = q[t] @ S

    Args:
        grad: `[T, H, Dv]`: the gradient of the formula's result.
        q: `[T, H, Dk]`.
        k: Of q's shape.
        v: `[T, H, Dv]`.
        g: The logarithm of the decay: `[T, H, 1]`, or `[T, H, Dk]` with one for each row of S.
        states: `[B, H, Dk, Dv]`: each sequence's initial state.
        ends: `[B]`: the tokens of each sequence and all before it.
        beta: `[T, H, 1]`.
        grad_last_states: Of the shape of `states`: the gradient of each sequence's last state, if that
            was used.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        grad_q: The gradient of `q`.
        grad_k: The gradient of `k`.
        grad_v: The gradient of `v`.
        grad_g: The gradient of `g`.
        grad_beta: `[T, H, 1]`: the gradient of `beta`, or zeros.
        grad_states: The gradient of `states`.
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

def barrier(
    group: _native.Group,
    *,
    out: None = None,
) -> None:
    """Returns once every rank has called it.

    The other collectives need none between them. It is for what the ranks share outside the group, such as
    files or a clock.

        wait for all ranks

    Args:
        group: The ranks.
    """

def all_reduce(
    x: _T,
    group: _native.Group,
    *,
    out: _T | None = None,
) -> _T:
    """Gives every rank the sum of all ranks' tensors.

    The sum is kept in f32, in rank order, and is rounded once. So every rank gets the same bits.

        out = sum(x[r] for r in ranks)

    Args:
        x: Of the same shape and dtype on every rank.
        group: The ranks.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: The sum.
    """

def all_gather(
    x: _T,
    group: _native.Group,
    axis: int = 0,
    *,
    out: _T | None = None,
) -> _T:
    """Joins all ranks' tensors in rank order, and gives every rank the whole.

        out = concat([x[r] for r in ranks], axis)

    Args:
        x: Of the same shape and dtype on every rank.
        group: The ranks.
        axis: The axis along which they are joined. A negative one counts from the last.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: Like x, but W times as long on that axis.
    """

def reduce_scatter(
    x: _T,
    group: _native.Group,
    axis: int = 0,
    *,
    out: _T | None = None,
) -> _T:
    """Sums all ranks' tensors, and gives each rank an equal block of the sum.

    The blocks have the bits that `all_reduce` gives.

        out = split(sum(x[r] for r in ranks), W, axis)[rank]

    Args:
        x: Of the same shape and dtype on every rank.
        group: The ranks.
        axis: The axis that is cut, whose length is a multiple of W. A negative one counts from the
            last.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: Like x, but with that axis divided by W.
    """

def all_to_all(
    x: _T,
    group: _native.Group,
    send_counts: Sequence[int] | None = None,
    recv_counts: Sequence[int] | None = None,
    *,
    out: _T | None = None,
) -> _T:
    """Cuts x into a block of rows for each rank, and joins the blocks that this rank is sent, in rank order.

    A row is an index of the first axis. Without counts the blocks are equal. With them, a rank may send
    and receive any number of rows, or none. If one rank expects another number than it is sent, every rank
    gets an error, and nothing is written.

        out = concat(split(x[r], send_counts[r])[rank] for r in ranks)

    Args:
        x: `[M, ...]`, with the same dtype and the same other axes on every rank. Without counts, M is
            the same too, and a multiple of W.
        group: The ranks.
        send_counts: The rows that go to each rank. They add up to M.
        recv_counts: The rows that come from each rank. Both lists are given, or neither.
        out: Where to put the result: a tensor, or a tuple with one for each output.

    Returns:
        out: `[sum(recv_counts), ...]`, or like x.
    """
