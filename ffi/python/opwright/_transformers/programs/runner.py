"""Runs a graph on a batch: finds room in the cache, and records a program for each new size of call."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import cache as caches
from .batch import Batch, Ints
from .graph import Graph
from .lowering import Recorded, Sizes, record

# Enough for the chunks of a prompt and for decoding, in a few conversations by turns.
_MOST_PROGRAMS = 16
# The seconds for which decoding goes on unchecked, and so the latest that another thread's change is seen.
_UNCHECKED = 0.25
_CPU = torch.device("cpu")

Windows = tuple[int | None, ...]
#: From logits ``[sequences, vocabulary]``, which the next step overwrites, to tokens ``[sequences, 1]``.
Choose = Callable[[Tensor], Ints | None]


class Runner:
    def __init__(self, graph: Graph, invariant: bool) -> None:
        self.graph, self.invariant = graph, invariant
        attentions = [node.detail for node in graph.nodes if node.operation == "attend"]
        self.layers: list[int] = [attention.layer for attention in attentions]
        self.windows: Windows = tuple(attention.window for attention in attentions)
        self._heads = [(one.part.kv_heads, one.part.module.head_dim, one.part.dtype) for one in attentions]
        self._lookup = next((node.detail for node in graph.nodes if node.operation == "look_up"), None)
        self._forms: dict[int, list[caches.Form]] = {}
        self._programs: dict[Sizes, Recorded] = {}

    def __call__(
        self, rows: Sequence[Tensor], batch: Batch, cache: Any, windows: Windows, last: int
    ) -> Tensor | None:
        """The results of each sequence's ``last`` positions, which are zeros for padding.

        ``rows`` are dense, with a row for each token. It returns None, having changed nothing, if the cache
        or an argument is not what a program takes. The module's own code then says what is wrong.
        """
        if (buffers := self._reserve(batch, cache, windows)) is None:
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

    def decode(self, rows: Sequence[Tensor], batch: Batch, cache: Any, choose: Choose) -> bool:
        """Runs a model on one token of each sequence, and again on each that ``choose`` returns.

        Nothing is checked or looked up between these steps, so ``choose`` must leave the model and the cache
        alone. They end when it returns None, when the cache or its table is full, or after `_UNCHECKED`. It
        returns False, having changed nothing, where a call would return None.
        """
        if batch.has_new_padding or (buffers := self._reserve(batch, cache, self.windows)) is None:
            return False
        most = min(batch.table_width() - batch.past, *(one.capacity - one.length for one in buffers))
        # The tables of the last step serve the earlier ones.
        layers, pagings, slots, tables = _page(batch.after(most - 1), buffers)
        counters = np.stack([rows[1].numpy(), batch.lengths(), *(one - (most - 1) for one in slots)])
        ids, (positions, lengths, *slots) = rows[0].numpy().astype(np.int64), counters
        kept, sequences = batch.tokens, batch.sequences
        arguments = (ids, positions, lengths, kept + 1, kept, *_interleaved(slots, tables))
        arguments += tuple(buffer.by_head for buffer in buffers)
        sizes = self._sizes(
            [((sequences,), torch.int64)] * 2, batch, sequences, pagings, layers, self.windows
        )
        logits = torch.empty(sequences, self.graph.width, dtype=self.graph.dtype, device=_CPU)
        steps, deadline = 0, time.monotonic() + _UNCHECKED

        def advance() -> bool:
            nonlocal steps
            steps += 1
            if (tokens := choose(logits)) is None or steps == most or time.monotonic() > deadline:
                return False
            ids[:] = tokens[:, 0]
            np.add(counters, 1, out=counters)
            return True

        try:
            self._run(sizes, arguments, logits, advance)
        finally:
            if steps:
                caches.commit(cache, self.layers, buffers, steps)
        return steps > 0

    def _reserve(self, batch: Batch, cache: Any, windows: Windows) -> list[caches.Buffer] | None:
        if not len(batch.tokens) or (any(windows) and batch.has_gaps()):
            return None
        if (forms := self._forms.get(batch.sequences)) is None:
            forms = [caches.Form(batch.sequences, *heads, _CPU) for heads in self._heads]
            self._forms = {batch.sequences: forms}
        return caches.reserve(cache, self.layers, forms, windows, batch.past, batch.length)

    def _sizes(
        self,
        rows: list[Any],
        batch: Batch,
        kept: int,
        pagings: Any,
        layers: tuple[int, ...],
        windows: Windows,
    ) -> Sizes:
        scale = 1.0 if self._lookup is None else self._lookup.scale(self.graph.dtype)
        return Sizes(
            tuple(rows), batch.sequences, kept, pagings, layers, windows, scale, torch.get_num_threads()
        )

    def _run_chunks(
        self, rows: Sequence[Tensor], batch: Batch, buffers: list[caches.Buffer], windows: Windows, last: int
    ) -> Tensor | None:
        graph = self.graph
        layers, pagings, slots, tables = _page(batch, buffers)
        memories = [buffer.by_head for buffer in buffers]

        allocate = torch.zeros if batch.has_new_padding else torch.empty
        result = allocate(batch.sequences * last, graph.width, dtype=graph.dtype, device=_CPU)
        places = torch.from_numpy(batch.result_rows(last)) if batch.has_new_padding else None
        for tokens, lengths, q_ends, kept, results in batch.chunks(last):
            is_whole = tokens.stop - tokens.start == len(batch.tokens)
            own = rows if is_whole else [one[tokens] for one in rows]
            shapes = [(tuple(one.shape), one.dtype) for one in own]
            sizes = self._sizes(shapes, batch, len(kept), pagings, layers, windows)
            paged = _interleaved([one[tokens] for one in slots], tables)
            out = None
            if len(kept) and places is None:
                out = result if is_whole else result[results]
            elif len(kept):
                out = result.new_empty(len(kept), graph.width)
            if self._run(sizes, (*own, lengths, q_ends, kept, *paged, *memories), out) is NotImplemented:
                return None
            if places is not None and out is not None:
                result[places[results]] = out
        return result.view(batch.sequences, last, graph.width)

    def _run(self, sizes: Sizes, arguments: tuple[Any, ...], out: Tensor | None, again: Any = None) -> Any:
        """NotImplemented if the first run is refused. ``again`` tells after each whether another follows."""
        recorded, has_run = self._programs.pop(sizes, None), False

        def after_a_run() -> Any:
            nonlocal has_run
            has_run = True
            return again()

        try:
            recorded = recorded or record(self.graph, sizes, self.invariant)
            self._programs[sizes] = recorded
            for oldest in list(self._programs)[:-_MOST_PROGRAMS]:
                self._programs.pop(oldest, None)
            return recorded.program._run((*arguments, *recorded.weights()), out, None, again and after_a_run)
        except (TypeError, ValueError):
            if has_run:
                raise
            if recorded is None or not recorded.is_stale():
                return NotImplemented
        self._programs.clear()
        return self._run(sizes, arguments, out, again)


def _page(batch: Batch, buffers: list[caches.Buffer]) -> tuple[tuple[int, ...], Any, Any, Any]:
    """Each layer's index among the distinct pagings; and those, with their slots and their tables."""
    kinds: dict[tuple[int, int], int] = {}
    layers = tuple([kinds.setdefault((buffer.capacity, buffer.first), len(kinds)) for buffer in buffers])
    pagings, slots, tables = zip(*[batch.paging(*kind) for kind in kinds], strict=True)
    return layers, pagings, slots, tables


def _interleaved(slots: Sequence[Ints], tables: Sequence[Ints]) -> list[Ints]:
    return [one for pair in zip(slots, tables, strict=True) for one in pair]
