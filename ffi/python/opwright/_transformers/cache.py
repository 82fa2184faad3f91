"""Appending to a ``DynamicCache`` in place. Its own ``update`` copies the whole cache on every step."""

import weakref
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.cache_utils import (
    DynamicCache,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
)

from .._native import advise_huge_pages
from .._torch import is_watched
from .patches import is_patch

_BUFFER = "_opwright_buffer"
# On a layer of cross-attention: for each sequence, its row of the buffer.
_SOURCES = "_opwright_sources"
# On a cache: the length that it is likely to reach.
_EXPECTED = "_opwright_expected_length"


class Form(NamedTuple):
    """All that keys have but their length."""

    batch: int
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device
    joint_width: int = 0
    """Of values that follow their keys in one row, as latents do. With 0 they have heads of their own."""

    def row(self) -> tuple[int, int]:
        """The heads and the width of one position of a buffer."""
        return (
            (self.heads, self.width + self.joint_width) if self.joint_width else (2 * self.heads, self.width)
        )

    def halves(self, memory: Tensor) -> Sequence[Tensor]:
        """The keys and the values of some positions of a buffer."""
        return memory.split((self.width, self.joint_width), -1) if self.joint_width else memory.chunk(2, 1)


class Buffer(NamedTuple):
    memory: Tensor
    """``[batch, heads, capacity, width]``, for the keys and the values together."""
    by_head: Tensor
    """The same as it lies, ``[heads, batch * capacity, width]``, which a program cuts into pages."""
    form: Form
    capacity: int
    first: int
    """The position of its first key. Only a sliding window loses any."""
    owner: weakref.ref[Any]
    """The one layer that may write past ``length``."""
    length: int

    @classmethod
    def empty(cls, layer: Any, form: Form, length: int, capacity: int, first: int = 0) -> "Buffer":
        batch, (heads, width) = form.batch, form.row()
        with torch.inference_mode(False):
            by_head = torch.empty((heads, batch * capacity, width), dtype=form.dtype, device=form.device)
            memory = by_head.view(heads, batch, capacity, width).transpose(0, 1)
        if by_head.is_cpu:
            advise_huge_pages(by_head)
        return cls(memory, by_head, form, capacity, first, weakref.ref(layer), length)

    def filled(self) -> Tensor:
        return self.memory[:, :, : self.length]


def capacity_for(length: int, is_growing: bool = False) -> int:
    """Spare positions in proportion: up to a quarter more for a short sequence, a sixteenth for a long one.

    One that has outgrown a buffer is being decoded, and a short one would soon outgrow the next. Nearby
    lengths get the same capacity, and so share their programs.
    """
    spare = min(length if is_growing else length // 4, length // 16 + 32)
    step = 1 << max(spare.bit_length() - 2, 0)
    return (length + spare) // step * step


def expect_length(cache: DynamicCache, length: int) -> None:
    """For a cache that nobody keeps afterwards: its buffers may have more room, so that they seldom grow."""
    vars(cache)[_EXPECTED] = length


class _EqualToItsBase(ABCMeta):
    """transformers asks whether ``type(layer) in (DynamicLayer, ...)`` before it exports or wraps a cache."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    __hash__ = ABCMeta.__hash__


class _Buffered(DynamicLayer):  # type: ignore[misc]
    """What a layer is while its keys and values lie in a buffer with spare positions.

    Nothing but the kernels ever sees that buffer. To read or set ``keys`` or ``values``, or to copy or pickle
    the layer, turns it back into one of transformers' with tensors of its own, as stock would have them.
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


class SlidingLayer(_Buffered, DynamicSlidingWindowLayer, metaclass=_EqualToItsBase):  # type: ignore[misc]
    """Only programs append to it."""


class _Whole(_Buffered):
    """One that holds every position."""

    def get_seq_length(self) -> Any:
        buffer = _buffer_of(self)
        return DynamicLayer.get_seq_length(self) if buffer is None else buffer.length


class IndexedLayer(_Whole, DynamicCompressedLayer, metaclass=_EqualToItsBase):  # type: ignore[misc]
    """That of a sparse attention, which has its indexer's keys too."""


class HybridLayer(_Whole, LinearAttentionAndFullAttentionLayer, metaclass=_EqualToItsBase):  # type: ignore[misc]
    """One that has recurrent states too."""


class SharedLayer(_Whole, DynamicLayer, metaclass=_EqualToItsBase):  # type: ignore[misc]
    """That of a cross-attention. The beams of one source have one copy of its keys, which never moves."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if _buffer_of(self) is None or is_patch(DynamicLayer.reorder_cache):
            return DynamicLayer.reorder_cache(self, beam_idx)  # type: ignore[no-any-return]
        self.__dict__[_SOURCES] = self.__dict__[_SOURCES].index_select(0, beam_idx.cpu())


class GrowingLayer(_Whole, DynamicLayer, metaclass=_EqualToItsBase):  # type: ignore[misc]
    def reset(self) -> None:
        self.__dict__[_BUFFER] = None
        DynamicLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        buffer = _buffer_of(self)
        if buffer is None or is_patch(DynamicLayer.crop) or not -buffer.length < tokens_to_remove <= 0:
            DynamicLayer.crop(self, tokens_to_remove)
        elif tokens_to_remove:
            length = buffer.length + int(tokens_to_remove)
            cropped = Buffer.empty(self, buffer.form, length, capacity_for(buffer.length))
            cropped.filled().copy_(buffer.memory[:, :, :length])
            self.__dict__[_BUFFER] = cropped

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if (buffer := _buffer_of(self)) is None or is_patch(DynamicLayer.reorder_cache):
            return DynamicLayer.reorder_cache(self, beam_idx)  # type: ignore[no-any-return]
        form = buffer.form._replace(batch=beam_idx.numel())
        reordered = Buffer.empty(self, form, buffer.length, capacity_for(buffer.length, is_growing=True))
        torch.index_select(buffer.filled(), 0, beam_idx.to(form.device), out=reordered.filled())
        self.__dict__[_BUFFER] = reordered


# These two are no methods: threads that copy one prompt's cache change its layers' class under each other.
def _settle(layer: Any) -> dict[str, Any]:
    state: dict[str, Any] = layer.__dict__
    while (buffer := state.get(_BUFFER)) is not None:
        keys, values = _split(buffer, _held(layer, buffer.length), state.get(_SOURCES))
        if state.get(_BUFFER) is buffer:
            state.update({_BUFFER: None, "keys": keys, "values": values})
    if not is_dynamo_compiling():
        state.pop(_BUFFER, None)
        state.pop(_SOURCES, None)
        if isinstance(kind := type(layer), _EqualToItsBase):
            layer.__class__ = kind.__bases__[-1]
    return state


def _buffer_of(layer: Any) -> Buffer | None:
    return layer.__dict__.get(_BUFFER) if layer.is_initialized else None


def _held(layer: Any, length: int) -> int:
    """How many of so many last positions stock would hold."""
    return min(length, layer.sliding_window - 1) if layer.is_sliding else length


def _split(buffer: Buffer, held: int, sources: Tensor | None) -> list[Tensor]:
    def copies() -> list[Tensor]:
        halves = buffer.form.halves(buffer.memory[:, :, buffer.length - held : buffer.length])
        if sources is not None:
            return [half.index_select(0, sources) for half in halves]
        return [half.clone(memory_format=torch.contiguous_format) for half in halves]

    if is_dynamo_compiling():
        return copies()
    with torch.inference_mode(False):
        return copies()


# The methods whose work is done here, unless they were patched before this ran.
_CACHE_UPDATE, _FULL_UPDATE, _SLIDING_UPDATE = (
    None if is_patch(owner.update) else owner.update
    for owner in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)
)
# By the ``id`` of each class of layer that is appended to: the class that it then has, and its own method.
_KINDS = {
    **dict.fromkeys(map(id, (DynamicLayer, GrowingLayer)), (GrowingLayer, _FULL_UPDATE)),
    **dict.fromkeys(map(id, (DynamicSlidingWindowLayer, SlidingLayer)), (SlidingLayer, _SLIDING_UPDATE)),
    **dict.fromkeys(map(id, (DynamicCompressedLayer, IndexedLayer)), (IndexedLayer, _FULL_UPDATE)),
    **dict.fromkeys(
        map(id, (LinearAttentionAndFullAttentionLayer, HybridLayer)), (HybridLayer, _FULL_UPDATE)
    ),
}


def is_plain(cache: Any) -> bool:
    has_own_update = (
        getattr(cache.update, "__func__", False) is _CACHE_UPDATE if type(cache) is DynamicCache else False
    )
    return has_own_update and not cache.offloading


def _with_room(layer: Any, form: Form, added: int, expected: int = 0) -> Buffer | None:
    """The layer's buffer, or a new one with its contents, if it is a plain layer of this form."""
    kind, state = type(layer), layer.__dict__
    if id(kind) not in _KINDS or "update" in state or kind.update is not _KINDS[id(kind)][1]:
        return None
    buffer: Buffer | None = state.get(_BUFFER) if state["is_initialized"] else None
    fits = buffer is not None and buffer.length + added <= buffer.capacity
    if kind.is_sliding:
        if state["record_past"] or state["sliding_window"] < 2:
            return None
        # What a long prompt has left goes with the next step.
        fits = fits and buffer.length <= 2 * state["sliding_window"] + 64  # type: ignore[union-attr]
    if fits and buffer.form == form and buffer.owner() is layer:  # type: ignore[union-attr]
        return buffer
    return _grown(layer, buffer, form, added, expected)


def _grown(layer: Any, old: Buffer | None, form: Form, added: int, expected: int) -> Buffer | None:
    seen = layer.get_seq_length()
    length = _held(layer, seen)
    needed = length + added
    capacity = capacity_for(needed, is_growing=old is not None and added == 1)
    if expected > seen + added and not layer.is_sliding:
        capacity = max(capacity, min(-(-expected // 64) * 64, 1 << max(needed.bit_length() + 1, 8)))
    if old is not None and old.form == form:
        buffer = Buffer.empty(layer, form, length, capacity, seen - length)
        buffer.filled().copy_(old.memory[:, :, old.length - length : old.length])
        return buffer

    # Assignment would broadcast or convert what concatenation refuses or promotes.
    held = (layer.keys, layer.values) if layer.is_initialized else ()
    plain = (Tensor, form.dtype, form.device, False)
    if any((type(one), one.dtype, one.device, one.requires_grad) != plain for one in held):
        return None
    shapes = [
        (form.batch, form.heads, length, width) for width in (form.width, form.joint_width or form.width)
    ]
    differ = (
        one.shape != shape and (length or one.numel()) for one, shape in zip(held, shapes, strict=False)
    )
    if (length and not held) or any(differ):
        return None
    buffer = Buffer.empty(layer, form, length, capacity, seen - length)
    if length:
        for half, one in zip(form.halves(buffer.filled()), held, strict=True):
            half.copy_(one)
    return buffer


def _lengthen(layers: Sequence[Any], buffers: Sequence[Buffer], added: int) -> None:
    """Makes the positions that have been written a part of the layers."""
    states, changes = [], []
    for layer, buffer in zip(layers, buffers, strict=True):
        length = buffer.length + added
        change: dict[str, Any] = {_BUFFER: tuple.__new__(Buffer, (*buffer[:-1], length))}
        state = layer.__dict__
        if state.get(_BUFFER) is not buffer:
            layer.__class__ = _KINDS[id(type(layer))][0]
            change.update(keys=None, values=None, device=buffer.form.device, is_initialized=True)
        if "cumulative_length" in state:
            change["cumulative_length"] = buffer.first + length
        states.append(state)
        changes.append(change)
    # No bytecode runs between these, so an interrupted call leaves every layer as it was.
    list(map(dict.update, states, changes))
    # Another thread may have read a layer meanwhile.
    for layer in layers:
        if not isinstance(layer, _Buffered):
            layer.__class__ = _KINDS[id(type(layer))][0]


def layers_of(cache: Any, indices: Sequence[int]) -> list[Any] | None:
    """If it is a plain dynamic cache that has them, or that adds layers as they are needed."""
    if not is_plain(cache):
        return None
    layers, count = cache.layers, max(indices, default=-1) + 1
    while cache.layer_class_to_replicate is not None and len(layers) < count:
        layers.append(cache.layer_class_to_replicate())
    return [layers[index] for index in indices] if len(layers) >= count else None


def reserve(
    cache: Any,
    indices: Sequence[int],
    forms: Sequence[Form],
    windows: Sequence[int | None],
    past: int,
    added: int,
) -> list[Buffer] | None:
    """For a program: a buffer with room for each of these layers, which all have ``past`` positions.

    It is None unless they are plain layers of a dynamic cache. They stay as they are until `commit`.
    """
    if (layers := layers_of(cache, indices)) is None:
        return None
    expected = vars(cache).get(_EXPECTED, 0)
    buffers = []
    for layer, form, window in zip(layers, forms, windows, strict=True):
        buffer = _with_room(layer, form, added, expected)
        if buffer is None or buffer.first + buffer.length != past:
            return None
        if layer.is_sliding and layer.sliding_window != window:
            return None
        buffers.append(buffer)
    return buffers


def commit(cache: Any, indices: Sequence[int], buffers: Sequence[Buffer], added: int) -> None:
    _lengthen([cache.layers[index] for index in indices], buffers, added)


def share(layer: Any, buffer: Buffer, sources: Tensor) -> None:
    """Makes a full buffer the contents of a plain layer. ``sources`` has each sequence's row in it."""
    layer.__class__ = SharedLayer
    state = {"keys": None, "values": None, "device": buffer.form.device, "is_initialized": True}
    layer.__dict__.update(state, **{_BUFFER: buffer, _SOURCES: sources})


def shared(layer: Any, form: Form) -> tuple[Buffer, Tensor] | None:
    """What `share` was given. A plain layer that has its keys from elsewhere gets a row for each sequence."""
    if type(layer) is not SharedLayer or _buffer_of(layer) is None:
        if type(layer) is not DynamicLayer or (buffer := _with_room(layer, form, 0)) is None:
            return None
        share(layer, buffer, torch.arange(form.batch, device=form.device))
    buffer, sources = layer.__dict__[_BUFFER], layer.__dict__[_SOURCES]
    return (buffer, sources) if buffer.form._replace(batch=len(sources)) == form else None


def update(
    cache: Any, keys: Tensor, values: Tensor, index: int, recorded: bool, kwargs: dict[str, Any]
) -> Any:
    """``cache.update``, in place for a plain layer. The caller may show the result to nothing but a kernel.

    Autograd must not save a buffer that will change.
    """
    batch, heads, added, width = keys.shape
    ordinary = not (is_watched() or recorded or keys.requires_grad or values.requires_grad)
    if ordinary and type(keys) is Tensor and added and is_plain(cache) and index < len(cache.layers):
        layer, form = cache.layers[index], Form(batch, heads, width, keys.dtype, keys.device)
        if not getattr(layer, "is_sliding", False) and (buffer := _with_room(layer, form, added)):
            all_keys, all_values = buffer.memory[:, :, : buffer.length + added].chunk(2, 1)
            all_keys[:, :, buffer.length :] = keys
            all_values[:, :, buffer.length :] = values
            _lengthen([layer], [buffer], added)
            return all_keys, all_values
    # They are views of a projection that has the queries too.
    return cache.update(keys.clone(), values.clone(), index, kwargs=kwargs)


class _Room:
    """Pickled caches of format 1 hold one in each layer, beside keys and values that are complete."""

    def __setstate__(self, state: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return tuple, ()
