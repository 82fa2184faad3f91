"""The tensors in which each method of quantising keeps one weight."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..stored import Blocks, Codes, Parts, Stored
from .bits import along_columns, along_rows, awq_codes, mxfp4_blocks, nvfp4_blocks
from .settings import Settings

# Activations and caches get their scales as they come, or stay floats. Either is more exact than a fixed
# scale.
_OF_ACTIVATIONS = {
    f"{what}_{kind}"
    for what in ("input", "input_global", "output", "activation", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "zero_point")
}
_BLOCK = 32
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_T = TypeVar("_T")


class Decoded(NamedTuple):
    weight: Stored
    transposed: bool = False
    """Whether the model's parameter is ``[..., K, N]``."""


def take_quantised(tensors: dict[str, Tensor], settings: Settings) -> dict[str, Decoded]:
    """Takes each quantised weight's tensors out. Returns the weights by their names as floats."""
    weights = {}
    for name in list(tensors):
        module, _, own = name.rpartition(".")
        if name not in tensors:
            continue
        try:
            if own in _OF_ACTIVATIONS:
                del tensors[name]
            elif own == "qweight":
                decode = _awq if settings.method == "awq" else _gptq
                weights[f"{module}.weight"] = Decoded(decode(_Module(tensors, module), settings))
            elif own == "weight_packed" or (own == "weight" and tensors[name].dtype is torch.uint8):
                decode = _packed_integers if tensors[name].dtype is torch.int32 else _fp4
                weights[f"{module}.weight"] = Decoded(decode(_Module(tensors, module, own), settings))
            elif own.endswith("_blocks") and settings.method == "mxfp4":
                stem = name.removesuffix("_blocks")
                blocks, scales = tensors.pop(name).flatten(-2), tensors.pop(f"{stem}_scales")
                weights[stem] = Decoded(_mxfp4(stem, blocks, scales), transposed=True)
            elif tensors[name].dtype in (torch.float8_e4m3fn, torch.int8) and not _is_scale(own):
                weights[name] = Decoded(_bytes(_Module(tensors, module, own), settings))
        except KeyError as error:
            raise ValueError(f"it has {name}, but no {error.args[0]}") from None
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return weights


def _is_scale(name: str) -> bool:
    return "scale" in name or "zero_point" in name


class _Module:
    """Takes one module's tensors out of a checkpoint's."""

    def __init__(self, tensors: dict[str, Tensor], path: str, own: str = "qweight") -> None:
        self._tensors, self._path, self.own = tensors, path, own
        self.name = f"{path}.{own}"
        self.codes = self.take(own)

    def take(self, name: str) -> Tensor:
        return self._tensors.pop(f"{self._path}.{name}")

    def take_if_there(self, name: str) -> Tensor | None:
        return self._tensors.pop(f"{self._path}.{name}", None)


def _awq(module: _Module, settings: Settings) -> Stored:
    words, scales, zeros = module.codes, module.take("scales"), module.take("qzeros")
    _expect("qweight", words, torch.int32, (len(words), scales.shape[-1] // 8))
    _expect("qzeros", zeros, torch.int32, (len(scales), words.shape[1]))
    shape = (8 * words.shape[1], len(words))
    return _integers(
        module, settings, shape, 4, lambda: awq_codes(words).T, scales.T, lambda: awq_codes(zeros).T
    )


def _gptq(module: _Module, settings: Settings) -> Stored:
    words, scales, zeros = module.codes, module.take("scales"), module.take("qzeros")
    columns = scales.shape[-1]
    # GPTQModel lays out other widths in planes.
    widths = [bits for bits in settings.bits if bits in (2, 3, 4, 8)]
    bits = _one_of("number of bits", [bits for bits in widths if -(-columns * bits // 32) == zeros.shape[-1]])
    group_indices = module.take_if_there("g_idx")
    inner = len(words) * 32 // bits if group_indices is None else len(group_indices)
    _expect("qweight", words, torch.int32, (-(-inner * bits // 32), columns))
    _expect("qzeros", zeros, torch.int32, (len(scales), zeros.shape[-1]))

    def zero_points() -> Tensor:
        if not settings.zeros_less_one:
            return along_rows(zeros, bits, columns).T
        if 32 % bits:
            return (along_rows(zeros, bits, columns) + 1 & (1 << bits) - 1).T
        # The ones were taken off the whole word, so a zero has borrowed from its neighbour.
        return along_rows(zeros + sum(1 << shift for shift in range(0, 32, bits)), bits, columns).T

    def codes() -> Tensor:
        return along_columns(words, bits, inner).T

    return _integers(module, settings, (columns, inner), bits, codes, scales.T, zero_points, group_indices)


def _packed_integers(module: _Module, settings: Settings) -> Stored:
    words, scales, zeros = (
        module.codes,
        module.take("weight_scale"),
        module.take_if_there("weight_zero_point"),
    )
    shape = tuple(module.take("weight_shape").tolist())
    if len(shape) != 2:
        raise ValueError(f"expected a matrix, got the shape {list(shape)}")
    columns, inner = shape
    bits = _one_of(
        "number of bits", [bits for bits in settings.bits if -(-inner * bits // 32) == words.shape[-1]]
    )
    _expect("weight_packed", words, torch.int32, (columns, words.shape[-1]))

    def zero_points() -> Tensor:
        assert zeros is not None
        if zeros.dtype is torch.int32:
            return along_columns(zeros, bits, columns)
        return (zeros.short() + (1 << bits - 1)).to(torch.uint8)

    group_indices = module.take_if_there("weight_g_idx")
    return _integers(
        module,
        settings,
        shape,
        bits,
        lambda: along_rows(words, bits, inner),
        scales,
        None if zeros is None else zero_points,
        group_indices,
    )


def _integers(
    module: _Module,
    settings: Settings,
    shape: tuple[int, ...],
    bits: int,
    codes: Callable[[], Tensor],
    scales: Tensor,
    zero_points: Callable[[], Tensor] | None,
    group_indices: Tensor | None = None,
) -> Stored:
    """Codes and zero points are unsigned. Without the latter, each is the middle code."""
    middle, grid = 1 << bits - 1, _Grid(shape, scales, settings)
    if zero_points is not None:
        _expect("the zero points", points := zero_points(), torch.uint8, scales.shape)
        # Kernels are faster without them.
        zero_points = None if (points == middle).all() else zero_points
    if group_indices is not None:
        _expect("g_idx", group_indices, group_indices.dtype, shape[-1:])
        in_order = torch.arange(shape[-1]) // grid.group_size
        group_indices = None if (group_indices == in_order).all() else group_indices.to(torch.int32)

    def read() -> Parts:
        if zero_points is None:
            return codes().sub_(middle).view(torch.int8), grid.by_row(scales)
        return codes(), grid.by_row(scales), grid.by_row(zero_points())

    dtypes = (torch.int8, scales.dtype) if zero_points is None else (torch.uint8, scales.dtype, torch.uint8)
    format = Codes("w4a8" if bits <= 4 else "w8a8", grid.group_size, dtypes)
    return Stored(module.name, shape, format, read, module.codes.nbytes, group_indices)


def _bytes(module: _Module, settings: Settings) -> Stored:
    """FP8 or i8, with a code in each element."""
    codes, own, is_fp8 = module.codes, module.own, module.codes.is_floating_point()
    scales = module.take_if_there(f"{own}_scale_inv")
    scales = _as_floats(module.take(f"{own}_scale") if scales is None else scales)
    zeros = module.take_if_there(f"{own}_zero_point")
    zeros = zeros if zeros is not None and zeros.float().any() else None
    if codes.ndim not in (2, 3) or (is_fp8 and zeros is not None):
        raise ValueError("expected a matrix or a stack of them, and no zero points for FP8")
    quant, codes = ("fp8", codes.view(torch.uint8)) if is_fp8 else ("w8a8", codes)

    def weight(codes: Tensor, *others: Tensor) -> Stored:
        grid = _Grid(tuple(codes.shape), others[0], settings)
        format = Codes(quant, grid.group_size, tuple(part.dtype for part in (codes, *others)))
        return Stored(
            module.name, tuple(codes.shape), format, lambda: (codes, *map(grid.by_row, others)), codes.nbytes
        )

    if zeros is not None:
        return weight(codes, scales, zeros)
    is_square = scales.ndim == codes.ndim and all(rows == size for rows, size in settings.blocks)
    return replace(
        weight(codes, scales),
        transpose=(lambda: weight(codes.mT, scales.mT)) if is_square and settings.blocks else None,
    )


def _fp4(module: _Module, settings: Settings) -> Stored:
    data, scales = module.codes, module.take("weight_scale")
    if scales.dtype in _EXPONENTS:
        return _mxfp4(module.name, data, scales.view(torch.uint8))
    _expect("weight_scale", scales, torch.float8_e4m3fn, (*data.shape[:-1], data.shape[-1] // 8))
    if data.dtype is not torch.uint8 or data.shape[-1] % 32:
        raise ValueError(
            f"expected bytes for a multiple of 64 values in each row, got {data.dtype}{list(data.shape)}"
        )

    # ModelOpt's multiplies, and that of compressed-tensors divides.
    factor = module.take_if_there("weight_scale_2")
    factor = module.take("weight_global_scale").float().reciprocal() if factor is None else factor
    if factor.numel() not in (1, *data.shape[:-2]):
        raise ValueError(f"expected one scale for each matrix, got {list(factor.shape)}")
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    return Stored(
        module.name, shape, Blocks("nvfp4f32", 64), lambda: (nvfp4_blocks(data, scales, factor),), data.nbytes
    )


def _mxfp4(name: str, data: Tensor, exponents: Tensor) -> Stored:
    _expect("the codes", data, torch.uint8, (*exponents.shape[:-1], 16 * exponents.shape[-1]))
    _expect("the scales", exponents, torch.uint8, exponents.shape)
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    return Stored(name, shape, Blocks("mxfp4", 32), lambda: (mxfp4_blocks(data, exponents),), data.nbytes)


class _Grid:
    """Which of a weight's elements share a scale."""

    def __init__(self, shape: tuple[int, ...], scales: Tensor, settings: Settings) -> None:
        *self._leading, self._columns, inner = shape
        matrices = self._leading[0] if self._leading else 1
        has_groups = scales.shape[len(shape) - 1 :] not in ((), (1,))
        if not has_groups and scales.numel() in (matrices, matrices * self._columns):
            self._rows, self.group_size = self._columns * matrices // scales.numel(), inner
        else:
            fitting = [
                (rows, size)
                for rows, size in settings.blocks
                if scales.shape == (*self._leading, -(-self._columns // rows), -(-inner // size))
            ]
            self._rows, self.group_size = _one_of(
                f"size of groups for scales of {list(scales.shape)}", fitting
            )
        if self.group_size % _BLOCK and self.group_size < inner:
            raise ValueError(f"expected groups of a multiple of {_BLOCK} values, got {self.group_size}")

    def by_row(self, scales: Tensor) -> Tensor:
        """``[..., N, groups]``, from scales or zero points."""
        scales = scales.reshape(*self._leading, -(-self._columns // self._rows), -1)
        return (
            scales if self._rows == 1 else scales.repeat_interleave(self._rows, -2)[..., : self._columns, :]
        )


def _as_floats(scales: Tensor) -> Tensor:
    """Some are exponents of two."""
    return scales.view(torch.float8_e8m0fnu).bfloat16() if scales.dtype in _EXPONENTS else scales


def _one_of(what: str, fitting: list[_T]) -> _T:
    if len(fitting) != 1:
        raise ValueError(
            f"its shape fits {'more than one' if fitting else 'no'} {what} in quantization_config"
        )
    return fitting[0]


def _expect(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(f"expected {dtype}{list(shape)} for {name}, got {tensor.dtype}{list(tensor.shape)}")
