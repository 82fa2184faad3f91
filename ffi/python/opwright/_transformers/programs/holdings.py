"""The parts of a cache, as a program reads and writes them: keys, recurrent states and an indexer's keys.

Each class knows one kind of layer of a graph. Its ``hold`` returns None if no program takes the cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from .. import cache as caches
from ..patches import is_patch
from ..recognition import Unrecognised
from .batch import CHUNK, Batch, Chunk, Ints
from .graph import Graph, Node
from .lowering import Arguments
from .recurrent import ignores_padding

CPU = torch.device("cpu")
_INDEXER = "indexer"


class Held(NamedTuple):
    """Some layers of a cache, for one call."""

    arguments: Arguments
    for_chunk: Callable[[Chunk], dict[Any, Ints]]
    """More to read. Each step of decoding adds one to those whose key starts with "slots"."""
    commit: Callable[[int], None]
    """Tells the layers how many positions have been added."""


class Call(NamedTuple):
    batch: Batch
    steps: int = 1
    """The most runs that will follow each other, each with one more token."""
    is_kept: bool = True
    """Whether anything will read the cache afterwards."""


def form_of(graph: Graph, store: Node, sequences: int) -> caches.Form:
    keys: Any
    values: Any
    keys, values = store.inputs
    (heads, width), value_width = keys.shape, values.shape[1]
    is_latent = any(
        node.detail.expansion and node.detail.keys == store.detail for node in graph.having("attend")
    )
    joint_width = value_width if is_latent or value_width != width else 0
    return caches.Form(sequences, heads, width, graph.values[keys.value].dtype, CPU, joint_width)


class Keys:
    """Those of self-attention."""

    def __init__(self, graph: Graph) -> None:
        stores = [node for node in graph.having("store") if not node.detail.is_source]
        self._keys = [node.detail for node in stores]
        self.layers: list[int] = [key.layer for key in self._keys]
        self._forms = [form_of(graph, node, 0) for node in stores]
        self.windows: list[int | None] = []
        for key in self._keys:
            bands = {node.detail.band for node in graph.having("attend") if node.detail.keys == key}
            if len(bands) != 1:
                raise Unrecognised("it reads a layer of the cache through several windows, or not at all")
            self.windows.append(bands.pop().window())
        self._counts_distances = graph.counts_distances()

    def reserve(self, cache: Any, batch: Batch) -> list[caches.Buffer] | None:
        if self._counts_distances and batch.has_gaps():
            return None
        forms = self._forms
        if forms and forms[0].batch != batch.sequences:
            forms = self._forms = [form._replace(batch=batch.sequences) for form in forms]
        return caches.reserve(cache, self.layers, forms, self.windows, batch.past, batch.length)

    def hold(self, cache: Any, call: Call, buffers: list[caches.Buffer]) -> Held:
        batch = call.batch
        kinds = dict.fromkeys((buffer.capacity, buffer.first) for buffer in buffers)
        # The tables of the last step serve the earlier ones.
        last = batch if call.steps == 1 else batch.after(call.steps - 1)
        pagings = {kind: (index, *last.pages(*kind), batch.slots(*kind)) for index, kind in enumerate(kinds)}
        arguments = Arguments({("table", index): table for index, _, table, _ in pagings.values()}, {}, {})
        for key, buffer in zip(self._keys, buffers, strict=True):
            arguments.updated[key] = buffer.by_head
            arguments.notes[key] = (*pagings[buffer.capacity, buffer.first][:2], buffer.form)
            if batch.has_new_padding:
                buffer.memory[:, :, buffer.length : buffer.length + batch.length].zero_()
        return Held(
            arguments,
            lambda chunk: {("slots", index): slots[chunk.tokens] for index, _, _, slots in pagings.values()},
            lambda added: caches.commit(cache, self.layers, buffers, added),
        )


class IndexKeys:
    """Those of sparse attention's indexers. A layer has its real tokens' alone, one after another."""

    def __init__(self, graph: Graph) -> None:
        stores: list[Any] = list(graph.having("store_index_keys"))
        self.layers: list[int] = [node.detail for node in stores]
        self.forms = [(node.inputs[0].shape[0], graph.values[node.inputs[0].value].dtype) for node in stores]

    def hold(self, cache: Any, call: Call) -> Held | None:
        """They are copied for each call, which is little beside the scoring of them all."""
        batch, layers = call.batch, caches.layers_of(cache, self.layers)
        if layers is None or not all(hasattr(layer, "compressed_states") for layer in layers):
            return None
        capacity, memories = batch.after(call.steps - 1).table_width(), {}
        for index, layer, (width, dtype) in zip(self.layers, layers, self.forms, strict=True):
            old = layer.compressed_states.get(_INDEXER)
            if batch.past and (
                old is None or (old.shape, old.dtype) != ((batch.sequences, batch.past, width), dtype)
            ):
                return None
            with torch.inference_mode(False):
                memory = torch.zeros(batch.sequences, capacity, width, dtype=dtype, device=CPU)
            if batch.past:
                memory[:, : batch.past] = old
            memories["index keys", index] = memory
        sequences = np.arange(batch.sequences)
        counts = np.bincount(batch.tokens // batch.length, minlength=batch.sequences)
        slots = np.repeat(sequences * capacity + batch.lengths() - counts.cumsum(), counts) + np.arange(
            counts.sum()
        )

        def commit(added: int) -> None:
            for layer, memory in zip(layers, memories.values(), strict=True):
                layer.compressed_states[_INDEXER] = _own(memory[:, : batch.past + added])

        arguments = Arguments({("table", "index"): sequences[:, None]}, memories, {})
        return Held(arguments, lambda chunk: {("slots", "index"): slots[chunk.tokens]}, commit)


# By the ``id`` of each class of layer that holds states.
_RECURRENT = {
    id(kind) for kind in (LinearAttentionLayer, LinearAttentionAndFullAttentionLayer, caches.HybridLayer)
}
_METHODS = ("update_conv_state", "update_recurrent_state")


class States:
    """Those of convolutions and scans. They stay the layers' own tensors, and are written in place."""

    def __init__(self, graph: Graph) -> None:
        self.convolutions = {
            node.detail.layer: (node.detail.state, graph.values[node.outputs[0]].dtype)
            for node in graph.having("convolve")
        }
        self.scans = {node.detail.layer: node.detail.state for node in graph.having("delta_rule", "scan")}
        self.layers: list[int] = sorted({*self.convolutions, *self.scans})
        if self.scans.keys() - self.convolutions.keys():
            raise Unrecognised("it has a scan with no convolution")
        self._ignores_padding = ignores_padding(graph)

    def _takes(self, layers: list[Any], call: Call) -> bool:
        batch, first = call.batch, layers[0]
        if any(id(type(one)) not in _RECURRENT or vars(one).keys() & _METHODS for one in layers):
            return False
        if any(is_patch(getattr(type(first), name)) for name in _METHODS):
            return False
        if len({(one.record_past, one.has_previous_state[0]) for one in layers}) > 1:
            return False
        if first.record_past and (call.steps > 1 or batch.has_new_padding):
            return False
        if not batch.has_new_padding:
            return True
        # In stock, padding that follows a token moves the states on.
        moves = batch.has_padding_after_tokens(batch.length) and (call.is_kept or batch.has_gaps())
        return self._ignores_padding and batch.length > 1 and not moves

    def hold(self, cache: Any, call: Call) -> Held | None:
        batch, layers = call.batch, caches.layers_of(cache, self.layers)
        if layers is None or not self._takes(layers, call):
            return None
        sequences = batch.sequences
        is_recording, has_past = layers[0].record_past, layers[0].has_previous_state[0]
        # To undo speculation, a layer keeps all its inputs, its first state, and those after its last tokens.
        history = min(layers[0].recurrent_states_to_keep, batch.length - 1) if is_recording else 0
        copies = 2 + history if is_recording else 1
        # A later chunk could be refused after an earlier one has written.
        is_in_place = len(batch.tokens) <= CHUNK

        memories = {}
        for index, layer in zip(self.layers, layers, strict=True):
            (width, channels), dtype = self.convolutions[index]
            old = layer.conv_states[0].mT if has_past else None
            length = max(width, 0 if old is None else old.shape[1]) + batch.length if is_recording else width
            memories["conv", index] = _memory(old, (sequences, length, channels), dtype, is_in_place)
            if index in self.scans:
                old = layer.recurrent_states[0] if has_past else None
                state = _memory(old, (sequences, *self.scans[index]), torch.float32, is_in_place)
                memories["state", index] = state if copies == 1 or state is None else _repeated(state, copies)
        if any(memory is None for memory in memories.values()):
            return None

        arguments = Arguments({"state slots": np.arange(sequences)}, memories, {})
        arguments.notes["is decoding"] = has_past and batch.length == 1
        slots = np.full((sequences, batch.length), -1)
        slots[:, batch.length - 1 - history : -1] = (
            np.arange(2 * sequences, copies * sequences).reshape(-1, sequences).T
        )

        def commit(added: int) -> None:
            for index, layer in zip(self.layers, layers, strict=True):
                (width, _), _ = self.convolutions[index]
                _commit(layer, memories["conv", index], memories.get(("state", index)), width)
                layer.cumulative_length_linear.add_(added)

        return Held(
            arguments, lambda chunk: {"history slots": slots.ravel()[chunk.tokens]} if history else {}, commit
        )


def _memory(old: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, is_in_place: bool) -> Any:
    """Dense states that end with the old ones along their second axis. None if those have another form."""
    if old is not None:
        is_plain = type(old) is Tensor and old.is_cpu and not old.requires_grad
        if not is_plain or (len(old), *old.shape[2:]) != (shape[0], *shape[2:]) or old.shape[1] > shape[1]:
            return None
        is_writable = torch.is_inference_mode_enabled() or not old.is_inference()
        if is_in_place and is_writable and (old.shape, old.dtype) == (shape, dtype) and old.is_contiguous():
            return old
    with torch.inference_mode(False):
        memory = torch.zeros(shape, dtype=dtype, device=CPU)
    if old is not None:
        memory[:, shape[1] - old.shape[1] :] = old
    return memory


@torch.inference_mode(False)
def _repeated(states: Tensor, copies: int) -> Tensor:
    return states.repeat(copies, 1, 1, 1)


def _own(view: Tensor) -> Tensor:
    """Autograd refuses a write to a view that was taken while it was off."""
    with torch.inference_mode(False):
        return view.detach()


def _commit(layer: Any, inputs: Tensor, states: Tensor | None, width: int) -> None:
    layer.conv_states[0], layer.conv_kernel_size[0] = _own(inputs.mT), width
    layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
    if layer.device is None:
        layer.dtype, layer.device = inputs.dtype, inputs.device
    if states is not None:
        layer.is_recurrent_states_initialized[0] = True
        if layer.record_past:
            states, *earlier = map(_own, states.split(len(inputs)))
            layer.recurrent_states_history[0].extend(earlier)
        layer.recurrent_states[0] = states
