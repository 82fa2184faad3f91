"""The keys of cross-attention. They are made once for each source, whose beams read them together."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicLayer

from .. import cache as caches
from .batch import Batch, Chunk, Ints
from .graph import Graph, Node
from .holdings import Held, form_of
from .lowering import Arguments
from .recordings import Recordings

_PAGING = "source"


class Source(NamedTuple):
    """An encoder's result, for each sequence of the decoder."""

    rows: Tensor
    real: NDArray[np.bool_] | None
    cache: Any
    """The ``EncoderDecoderCache``."""


def stores_source(node: Node) -> bool:
    return node.operation == "store" and node.detail.is_source


class SourceKeys:
    def __init__(self, graph: Graph, invariant: bool) -> None:
        stores = list(filter(stores_source, graph.nodes))
        self._keys = [node.detail for node in stores]
        self.layers: list[int] = [key.layer for key in self._keys]
        self._forms = [form_of(graph, node, 0) for node in stores]
        self._recordings = Recordings(graph.pruned([], stores_source), invariant, 16)

    def hold(self, source: Source) -> Held | None:
        """Fills the layers, if this is their first step."""
        sequences, length, _ = source.rows.shape
        layers = caches.layers_of(source.cache.cross_attention_cache, self.layers)
        are_filled = {bool(source.cache.is_updated.get(index)) for index in self.layers}
        if layers is None or len(are_filled) > 1 or not (are_filled.pop() or self._fill(source, layers)):
            return None
        found: list[Any] = [
            caches.shared(layer, form._replace(batch=sequences))
            for layer, form in zip(layers, self._forms, strict=True)
        ]
        if (
            None in found
            or len({(one.capacity, one.length, rows.numpy().tobytes()) for one, rows in found}) > 1
        ):
            return None
        first, rows = found[0][0], found[0][1].numpy()
        if first.length != length:
            return None

        # Neighbours that have the same source and mask are the queries of one sequence.
        differs = rows[1:] != rows[:-1]
        if source.real is not None:
            differs |= (source.real[1:] != source.real[:-1]).any(1)
        lasts = np.flatnonzero(np.append(differs, True))
        groups = Batch(len(lasts), 0, length, None if source.real is None else source.real[lasts])
        page_size, table = groups.pages(first.capacity)
        table += ((rows[lasts] - np.arange(len(lasts))) * (first.capacity // page_size))[:, None]

        arguments = Arguments({("table", _PAGING): table, (_PAGING, "lengths"): groups.lengths()}, {}, {})
        for key, (buffer, _) in zip(self._keys, found, strict=True):
            arguments.read[key], arguments.notes[key] = buffer.by_head, (_PAGING, page_size, buffer.form)

        def for_chunk(chunk: Chunk) -> dict[Any, Ints]:
            return {(_PAGING, "q_ends"): chunk.q_ends[lasts], (_PAGING, "kept_ends"): chunk.kept_ends[lasts]}

        return Held(arguments, for_chunk, lambda _: None)

    def _fill(self, source: Source, layers: list[Any]) -> bool:
        rows, real, cache = source
        if any(type(layer) is not DynamicLayer or layer.get_seq_length() for layer in layers):
            return False
        is_new = [
            not (
                index
                and (real is None or np.array_equal(real[index], real[index - 1]))
                and one.equal(rows[index - 1])
            )
            for index, one in enumerate(rows)
        ]
        distinct, length = np.flatnonzero(is_new), rows.shape[1]
        batch = Batch(len(distinct), 0, length, None if real is None else real[distinct])
        capacity = caches.capacity_for(length)
        forms = (form._replace(batch=batch.sequences) for form in self._forms)
        buffers = [caches.Buffer.empty(*pair, length, capacity) for pair in zip(layers, forms, strict=True)]
        for buffer in buffers if batch.has_new_padding else ():
            buffer.memory.zero_()

        sequence, position = np.divmod(batch.tokens, length)
        slots = batch.slots(capacity)
        for chunk in batch.chunks(0):
            tokens = rows[
                torch.from_numpy(distinct[sequence[chunk.tokens]]), torch.from_numpy(position[chunk.tokens])
            ]
            arguments = Arguments({"source": tokens, ("slots", _PAGING): slots[chunk.tokens]}, {}, {})
            for key, buffer in zip(self._keys, buffers, strict=True):
                arguments.updated[key], arguments.notes[key] = (
                    buffer.by_head,
                    (_PAGING, capacity, buffer.form),
                )
            if not self._recordings.run(arguments, ()):
                return False
        for index, layer, buffer in zip(self.layers, layers, buffers, strict=True):
            caches.share(layer, buffer, torch.from_numpy(np.cumsum(is_new) - 1))
            cache.is_updated[index] = True
        return True
