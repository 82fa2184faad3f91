"""Runs a graph on a batch: finds room in the cache, and records a program for each new size of call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import cache as caches
from .batch import Batch
from .graph import Graph
from .lowering import Recorded, Sizes, record

# Enough for the chunks of a prompt and for decoding, in a few conversations by turns.
_MOST_PROGRAMS = 16
_CPU = torch.device("cpu")


class Runner:
    def __init__(self, graph: Graph, invariant: bool) -> None:
        self.graph, self.invariant = graph, invariant
        attentions = [node.detail for node in graph.nodes if node.operation == "attend"]
        self.layers: list[int] = [attention.layer for attention in attentions]
        self.windows: tuple[int | None, ...] = tuple(attention.window for attention in attentions)
        self._heads = [(one.part.kv_heads, one.part.module.head_dim, one.part.dtype) for one in attentions]
        self._lookup = next((node.detail for node in graph.nodes if node.operation == "look_up"), None)
        self._forms: dict[int, list[caches.Form]] = {}
        self._programs: dict[Sizes, Recorded] = {}

    def __call__(
        self, rows: Sequence[Tensor], batch: Batch, cache: Any, windows: tuple[int | None, ...], last: int
    ) -> Tensor | None:
        """The results of each sequence's ``last`` positions, which are zeros for padding.

        ``rows`` are dense, with a row for each token. It returns None, having changed nothing, if the cache
        or an argument is not what a program takes. The module's own code then says what is wrong.
        """
        if not len(batch.tokens) or (any(windows) and batch.has_gaps()):
            return None
        if (forms := self._forms.get(batch.sequences)) is None:
            forms = [caches.Form(batch.sequences, *heads, _CPU) for heads in self._heads]
            self._forms = {batch.sequences: forms}
        buffers = caches.reserve(cache, self.layers, forms, windows, batch.past, batch.length)
        if buffers is None:
            return None
        if batch.has_new_padding:
            tokens = torch.from_numpy(batch.tokens)
            rows = [one[tokens] for one in rows]
            for buffer in buffers:
                buffer.memory[:, :, buffer.length : buffer.length + batch.length].zero_()

        result = self._run_chunks(rows, batch, buffers, windows, last)
        if result is not None:
            caches.commit(cache, self.layers, buffers, batch.length)
        return result

    def _run_chunks(
        self, rows: Sequence[Tensor], batch: Batch, buffers: list[Any], windows: tuple[Any, ...], last: int
    ) -> Tensor | None:
        graph, lookup = self.graph, self._lookup
        kinds: dict[tuple[int, int], int] = {}
        layers = tuple([kinds.setdefault((buffer.capacity, buffer.first), len(kinds)) for buffer in buffers])
        pagings, slots, tables = zip(*[batch.paging(*kind) for kind in kinds], strict=True)
        memories = [buffer.by_head for buffer in buffers]
        scale = 1.0 if lookup is None else lookup.scale(graph.dtype)

        allocate = torch.zeros if batch.has_new_padding else torch.empty
        result = allocate(batch.sequences * last, graph.width, dtype=graph.dtype, device=_CPU)
        places = torch.from_numpy(batch.result_rows(last)) if batch.has_new_padding else None
        for tokens, lengths, q_ends, kept, results in batch.chunks(last):
            is_whole = tokens.stop - tokens.start == len(batch.tokens)
            own = rows if is_whole else [one[tokens] for one in rows]
            shapes = tuple([(tuple(one.shape), one.dtype) for one in own])
            sizes = Sizes(
                shapes, batch.sequences, len(kept), pagings, layers, windows, scale, torch.get_num_threads()
            )
            paged = [one for pair in zip(slots, tables, strict=True) for one in (pair[0][tokens], pair[1])]
            out = None
            if places is None and len(kept):
                out = result if is_whole else result[results]
            computed = self._run(sizes, (*own, lengths, q_ends, kept, *paged, *memories), out)
            if computed is NotImplemented:
                return None
            if places is not None and len(kept):
                result[places[results]] = computed
        return result.view(batch.sequences, last, graph.width)

    def _run(self, sizes: Sizes, arguments: tuple[Any, ...], out: Tensor | None) -> Any:
        recorded = self._programs.pop(sizes, None)
        try:
            recorded = recorded or record(self.graph, sizes, self.invariant)
            self._programs[sizes] = recorded
            for oldest in list(self._programs)[:-_MOST_PROGRAMS]:
                self._programs.pop(oldest, None)
            return recorded.program._run((*arguments, *recorded.weights()), out)
        except (TypeError, ValueError):
            if recorded is None or not recorded.is_stale():
                return NotImplemented
        self._programs.clear()
        return self._run(sizes, arguments, out)
