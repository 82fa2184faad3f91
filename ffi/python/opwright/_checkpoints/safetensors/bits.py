"""Taking apart the words into which checkpoints pack their codes."""

import torch
from torch import Tensor

# For each of eight columns, its nibble in a word of AWQ.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first ``count`` fields of each row, from its lowest bit on, as new bytes."""
    data = words.contiguous().view(torch.uint8)
    if bits == 8:
        return data[..., :count].clone()
    if bits == 4:
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[..., :count]
    # So many bytes hold eight fields.
    runs = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
    result = runs.new_empty(*runs.shape[:-1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        result[..., index] = field & (1 << bits) - 1
    return result.flatten(-2)[..., :count]


def awq_rows(words: Tensor) -> Tensor:
    """From words ``[K, N / 8]`` to codes ``[N, K]``."""
    data = words.view(torch.uint8).T.contiguous().unflatten(0, (-1, 4))
    codes = data.new_empty(len(data), 8, data.shape[-1])
    for column, nibble in enumerate(_AWQ_ORDER):
        byte = data[:, nibble // 2]
        if nibble % 2:
            torch.bitwise_right_shift(byte, 4, out=codes[:, column])
        else:
            torch.bitwise_and(byte, 15, out=codes[:, column])
    return codes.flatten(0, 1)


def halves_of_groups(data: Tensor, group: int) -> Tensor:
    """From bytes that hold neighbouring nibbles to GGUF's, where byte j of a group has its values j and j + half."""
    low, high = (
        fields(data, 4, 2 * data.shape[-1]).view(torch.int64).unflatten(-1, (-1, 2, group // 16)).unbind(-2)
    )
    return (high << 4).bitwise_or_(low).flatten(-2).view(torch.uint8)
