"""Appending to a ``DynamicCache`` in place. Its own ``update`` copies the whole cache on every step."""

import weakref
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._torch import is_watched
from .patches import is_patch

_BUFFER = "_opwright_buffer"


class Form(NamedTuple):
    """All that keys have but their length."""

    batch: int
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device


class _Buffer(NamedTuple):
    memory: Tensor
    """``[batch, 2 * heads, capacity, width]``: the keys' heads, then the values', as projected."""
    form: Form
    capacity: int
    length: int
    owner: weakref.ref[Any]
    """The one layer that may write past ``length``."""

    @classmethod
    def empty(cls, layer: Any, form: Form, length: int, capacity: int) -> "_Buffer":
        shape = (form.batch, 2 * form.heads, capacity, form.width)
        with torch.inference_mode(False):
            memory = torch.empty(shape, dtype=form.dtype, device=form.device)
        return cls(memory, form, capacity, length, weakref.ref(layer))

    def filled(self) -> Tensor:
        return self.memory[:, :, : self.length]


def _capacity(length: int, is_growing: bool = False) -> int:
    """Spare positions in proportion: a quarter more for a short sequence, a sixteenth for a long one.

    One that has outgrown a buffer is being decoded, and a short one would soon outgrow the next.
    """
    return length + min(length if is_growing else length // 4, length // 16 + 32)


class _EqualToItsBase(ABCMeta):
    """transformers asks whether ``type(layer) in (DynamicLayer, ...)`` before it exports or wraps a cache."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is DynamicLayer

    __hash__ = ABCMeta.__hash__


class GrowingLayer(DynamicLayer, metaclass=_EqualToItsBase):  # type: ignore[misc]
    """What a ``DynamicLayer`` is while its keys and values lie in a buffer with spare positions.

    Nothing but the kernels ever sees that buffer. To read or set ``keys`` or ``values``, or to copy or pickle
    the layer, turns it back into a ``DynamicLayer`` with tensors of its own, as stock would have them.
    """

    @property
    def keys(self) -> Any:
        return _settle(self)["keys"]

    @keys.setter
    def keys(self, keys: Any) -> None:
        _settle(self)["keys"] = keys

    @property
    def values(self) -> Any:
        return _settle(self)["values"]

    @values.setter
    def values(self, values: Any) -> None:
        _settle(self)["values"] = values

    def __reduce_ex__(self, protocol: Any) -> Any:
        _settle(self)
        return self.__reduce_ex__(protocol)

    def get_seq_length(self) -> Any:
        buffer = _buffer_of(self)
        return DynamicLayer.get_seq_length(self) if buffer is None else buffer.length

    def reset(self) -> None:
        self.__dict__[_BUFFER] = None
        DynamicLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        buffer = _buffer_of(self)
        if buffer is None or is_patch(DynamicLayer.crop) or not -buffer.length < tokens_to_remove <= 0:
            DynamicLayer.crop(self, tokens_to_remove)
        elif tokens_to_remove:
            length = buffer.length + int(tokens_to_remove)
            cropped = _Buffer.empty(self, buffer.form, length, _capacity(buffer.length))
            cropped.filled().copy_(buffer.memory[:, :, :length])
            self.__dict__[_BUFFER] = cropped

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if (buffer := _buffer_of(self)) is None or is_patch(DynamicLayer.reorder_cache):
            return DynamicLayer.reorder_cache(self, beam_idx)  # type: ignore[no-any-return]
        # A beam search reorders again after one more token.
        form = buffer.form._replace(batch=beam_idx.numel())
        reordered = _Buffer.empty(self, form, buffer.length, buffer.length + 1)
        torch.index_select(buffer.filled(), 0, beam_idx.to(form.device), out=reordered.filled())
        self.__dict__[_BUFFER] = reordered


# These two are no methods: threads that copy one prompt's cache change its layers' class under each other.
def _settle(layer: Any) -> dict[str, Any]:
    state: dict[str, Any] = layer.__dict__
    while (buffer := state.get(_BUFFER)) is not None:
        keys, values = _split(buffer)
        if state.get(_BUFFER) is buffer:
            state.update({_BUFFER: None, "keys": keys, "values": values})
    if not is_dynamo_compiling():
        state.pop(_BUFFER, None)
        layer.__class__ = DynamicLayer
    return state


def _buffer_of(layer: Any) -> _Buffer | None:
    return layer.__dict__.get(_BUFFER) if layer.is_initialized else None


def _split(buffer: _Buffer) -> list[Tensor]:
    def copies() -> list[Tensor]:
        return [half.clone(memory_format=torch.contiguous_format) for half in buffer.filled().chunk(2, 1)]

    if is_dynamo_compiling():
        return copies()
    with torch.inference_mode(False):
        return copies()


# The methods whose work `append` does, unless they were patched before this ran.
_CACHE_UPDATE, _LAYER_UPDATE = (
    None if is_patch(owner.update) else owner.update for owner in (DynamicCache, DynamicLayer)
)


def append(
    cache: Any, index: int, form: Form, added: int, fill: Callable[[Tensor], Any]
) -> tuple[Tensor, Tensor] | None:
    """Lengthens one layer of a plain dynamic cache, or else does nothing and returns None.

    ``fill`` writes the new positions, ``[batch, 2 * heads, added, width]``. Returns all the keys and values,
    which the caller may show to nothing but a kernel.
    """
    if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers) or not added:
        return None
    layer = cache.layers[index]
    if (
        type(layer) not in (GrowingLayer, DynamicLayer)
        or getattr(cache.update, "__func__", False) is not _CACHE_UPDATE
        or getattr(layer.update, "__func__", False) is not _LAYER_UPDATE
    ):
        return None
    state = layer.__dict__
    buffer = state.get(_BUFFER) if state["is_initialized"] else None
    if is_new := (
        buffer is None
        or buffer.form != form
        or buffer.length + added > buffer.capacity
        or buffer.owner() is not layer
    ):
        if (buffer := _grown(layer, buffer, form, added)) is None:
            return None
        layer.__class__ = GrowingLayer

    # One kind of view for all three: between kernels each new path through torch misses the caches.
    memory, _, capacity, start, owner = buffer
    batch, heads, width, _, device = form
    view, strides = memory.as_strided, memory.stride()
    fill(view((batch, 2 * heads, added, width), strides, start * width))
    # One step, and the last, so that an interrupted call leaves the layer as it was.
    longer = tuple.__new__(_Buffer, (memory, form, capacity, start + added, owner))
    if is_new:
        state.update(
            {_BUFFER: longer, "keys": None, "values": None, "device": device, "is_initialized": True}
        )
    else:
        state[_BUFFER] = longer
    # Another thread may have read the layer meanwhile.
    if type(layer) is not GrowingLayer:
        layer.__class__ = GrowingLayer
    shape = (batch, heads, start + added, width)
    return view(shape, strides, 0), view(shape, strides, heads * strides[1])


def _grown(layer: Any, old: _Buffer | None, form: Form, added: int) -> _Buffer | None:
    """A new buffer with the layer's contents and room for more, if they have this form."""
    length = layer.get_seq_length()
    if old is not None and old.form == form:
        buffer = _Buffer.empty(layer, form, length, _capacity(length + added, is_growing=added == 1))
        buffer.filled().copy_(old.filled())
        return buffer

    # Assignment would broadcast or convert what concatenation refuses or promotes.
    held = (layer.keys, layer.values) if layer.is_initialized else ()
    expected = (Tensor, form.dtype, form.device, False)
    if any((type(one), one.dtype, one.device, one.requires_grad) != expected for one in held):
        return None
    if any(
        one.shape != (form.batch, form.heads, length, form.width) and (length or one.numel()) for one in held
    ):
        return None
    buffer = _Buffer.empty(layer, form, length, _capacity(length + added))
    if length:
        for half, one in zip(buffer.filled().chunk(2, 1), held, strict=True):
            half.copy_(one)
    return buffer


def update(
    cache: Any, keys: Tensor, values: Tensor, index: int, recorded: bool, kwargs: dict[str, Any]
) -> Any:
    """``cache.update``, in place where `append` can. Autograd must not save a buffer that will change."""
    batch, heads, added, width = keys.shape

    def fill(place: Tensor) -> None:
        place[:, :heads] = keys
        place[:, heads:] = values

    ordinary = not (is_watched() or recorded or keys.requires_grad or values.requires_grad)
    form = Form(batch, heads, width, keys.dtype, keys.device)
    if ordinary and type(keys) is Tensor and (appended := append(cache, index, form, added, fill)):
        return appended
    # They are views of a projection that has the queries too.
    return cache.update(keys.clone(), values.clone(), index, kwargs=kwargs)


class _Room:
    """Pickled caches of format 1 hold one in each layer, beside keys and values that are complete."""

    def __setstate__(self, state: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return tuple, ()
