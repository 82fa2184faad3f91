"""Taking apart the words into which checkpoints pack their codes. Each function returns new bytes."""

import torch
from torch import Tensor

from ..._native import rewrite_nibbles
from ..memory import copy_of, empty


def along_rows(words: Tensor, bits: int, count: int) -> Tensor:
    """The first ``count`` codes of each row, from its lowest bit on."""
    data = words.contiguous().view(torch.uint8)
    if bits == 8:
        return copy_of(data[..., :count])
    if bits == 4:
        return _rewritten(data, "along", 2 * data.shape[-1])[..., :count]
    # So many bytes hold eight codes.
    runs: Tensor = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
    result = runs.new_empty(*runs.shape[:-1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        result[..., index] = code & (1 << bits) - 1
    return result.flatten(-2)[..., :count]


def along_columns(words: Tensor, bits: int, count: int) -> Tensor:
    """The same for each column of a matrix of 32-bit words."""
    if bits != 4:
        return along_rows(words.T, bits, count).T
    return _rewritten(words, "across", 8 * words.shape[1]).view(-1, words.shape[1])[:count]


def awq_codes(words: Tensor) -> Tensor:
    """Eight for each word."""
    return _rewritten(words, "awq", 8 * words.shape[-1])


def mxfp4_blocks(data: Tensor, exponents: Tensor) -> Tensor:
    """For `pack_blocks`, from bytes that hold neighbouring values."""
    blocks = _rewritten(data, "mxfp4", data.shape[-1] // 16 * 17)
    blocks[..., ::17] = exponents
    return blocks


def nvfp4_blocks(data: Tensor, scales: Tensor, factor: Tensor) -> Tensor:
    """Likewise. ``factor`` is one number, or one for each expert."""
    blocks = _rewritten(data, "nvfp4f32", data.shape[-1] // 32 * 40)
    blocks.view(torch.int32)[..., ::10] = scales.view(torch.int32)
    blocks.view(torch.float32)[..., 9::10] = factor.reshape(-1, *[1] * (data.ndim - 1))
    return blocks


def _rewritten(source: Tensor, layout: str, width: int) -> Tensor:
    out = empty((*source.shape[:-1], width), torch.uint8)
    rewrite_nibbles(source.contiguous().view(torch.uint8), out, layout)
    return out
