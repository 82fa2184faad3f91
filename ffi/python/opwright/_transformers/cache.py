"""Appending to a ``DynamicCache`` in place. Its own ``update`` copies the whole cache on every step."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._torch import is_watched

# The batch, the heads, their width, the dtype and the device.
Form = tuple[int, int, int, torch.dtype, torch.device]


class _Room:
    """A buffer with spare length, and the views of it that the layer was last given.

    Only the holder of those very views may append, and only past their end. So a tensor that the cache
    has handed out never changes, and a cache that was cropped, reordered or copied moves to a new buffer.
    """

    __slots__ = ("buffer", "capacity", "form", "keys", "length", "strides", "values")

    def __init__(self, layer: Any, form: Form, added: int) -> None:
        batch, heads, width, dtype, device = self.form = form
        self.length: int = layer.get_seq_length()
        self.capacity = self.length + added + max((self.length + added) // 4, 64)
        # The keys' heads, then the values', as a fused projection has them.
        with torch.inference_mode(False):
            self.buffer = torch.empty(batch, 2 * heads, self.capacity, width, dtype=dtype, device=device)
        self.strides = self.buffer.stride()
        self.keys, self.values = layer.keys, layer.values
        if self.length:
            self.buffer[:, :heads, : self.length] = layer.keys
            self.buffer[:, heads:, : self.length] = layer.values


def extend(cache: Any, index: int, form: Form, added: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """Lengthens one layer of a plain dynamic cache, or else does nothing and returns None.

    Returns the place that the caller must fill, ``[batch, 2 * heads, added, width]``, and all the keys
    and values.
    """
    if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    if type(layer) is not DynamicLayer:
        return None
    batch, heads, width, dtype, device = form
    room = getattr(layer, "_opwright_room", None)
    is_current = room is not None and room.keys is layer.keys and room.values is layer.values
    if room is None or not is_current or room.form != form or room.length + added > room.capacity:
        if not layer.is_initialized:
            nothing = torch.empty(batch, heads, 0, width, dtype=dtype, device=device)
            layer.lazy_initialization(nothing, nothing)
        # Assignment would broadcast or convert what concatenation refuses or promotes.
        expected = ((batch, heads, layer.get_seq_length(), width), dtype, device, False)
        if any(
            old.numel() and (old.shape, old.dtype, old.device, old.requires_grad) != expected
            for old in (layer.keys, layer.values)
        ):
            return None
        room = layer._opwright_room = _Room(layer, form, added)

    # One kind of view for all three: between kernels each new path through torch misses the caches.
    view, strides, start = room.buffer.as_strided, room.strides, room.length
    room.length += added
    shape = (batch, heads, room.length, width)
    layer.keys = room.keys = view(shape, strides, 0)
    layer.values = room.values = view(shape, strides, heads * strides[1])
    return view((batch, 2 * heads, added, width), strides, start * width), room.keys, room.values


def update(cache: Any, keys: Tensor, values: Tensor, index: int, kwargs: dict[str, Any]) -> Any:
    """``cache.update``, in place where `extend` can."""
    batch, heads, added, width = keys.shape
    ordinary = not (is_watched() or keys.requires_grad or values.requires_grad)
    if ordinary and (extended := extend(cache, index, (batch, heads, width, keys.dtype, keys.device), added)):
        extended[0][:, :heads] = keys
        extended[0][:, heads:] = values
        return extended[1:]
    return cache.update(keys, values, index, kwargs=kwargs)
