"""Runs a graph on a batch that has a cache: finds room in that, and feeds the programs a chunk at a time."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batch import Batch, Chunk, Ints
from .graph import Graph
from .holdings import CPU, Call, Held, IndexKeys, Keys, States
from .lowering import Arguments
from .recordings import Recordings
from .sources import Source, SourceKeys, stores_source

# Enough for the chunks of a prompt and for decoding, in a few conversations by turns.
_MOST_PROGRAMS = 16
# The seconds for which decoding goes on unchecked, and so the latest that another thread's change is seen.
_UNCHECKED = 0.25

#: From logits ``[sequences, vocabulary]``, which the next step overwrites, to tokens ``[sequences, 1]``.
Choose = Callable[[Tensor], Ints | None]


class Runner:
    def __init__(self, graph: Graph, invariant: bool) -> None:
        own = graph.pruned(graph.results, lambda node: not stores_source(node))
        self._recordings = Recordings(own, invariant, _MOST_PROGRAMS)
        (self._result,) = (graph.values[value] for value in graph.results.values())
        self.keys, self._sources = Keys(graph), SourceKeys(graph, invariant)
        self._others = [one for one in (States(graph), IndexKeys(graph)) if one.layers]

    def __call__(
        self, rows: dict[str, Tensor], call: Call, cache: Any, last: int, source: Source | None = None
    ) -> Tensor | None:
        """The results of each sequence's ``last`` positions, which are zeros for padding.

        ``rows`` are dense, with a row for each token. It returns None, having added no position, if the cache
        or an argument is not what a program takes. The module's own code then says what is wrong.
        """
        batch, (_, width, dtype) = call.batch, self._result
        if not len(batch.tokens) or (buffers := self.keys.reserve(cache, batch)) is None:
            return None
        if (held := self._hold(cache, call, buffers, source)) is None:
            return None
        places = None
        if batch.has_new_padding:
            tokens, places = torch.from_numpy(batch.tokens), torch.from_numpy(batch.result_rows(last))
            rows = {key: one[tokens] for key, one in rows.items()}

        allocate = torch.empty if places is None else torch.zeros
        result = allocate(batch.sequences * last, width, dtype=dtype, device=CPU)
        for chunk in batch.chunks(last):
            is_whole = chunk.tokens.stop - chunk.tokens.start == len(batch.tokens)
            own = rows if is_whole else {key: one[chunk.tokens] for key, one in rows.items()}
            if places is None:
                out = result if is_whole else result[chunk.results]
            else:
                out = result.new_empty(len(chunk.kept), width)
            if not self._recordings.run(_arguments(own, chunk, held), [out] if len(out) else []):
                return None
            if places is not None:
                result[places[chunk.results]] = out
        for one in held:
            one.commit(batch.length)
        return result.view(batch.sequences, last, width)

    def decode(self, rows: dict[str, Tensor], batch: Batch, cache: Any, choose: Choose) -> bool:
        """Runs a model on one token of each sequence, and again on each that ``choose`` returns.

        Nothing is checked or looked up between these steps, so ``choose`` must leave the model and the cache
        alone. They end when it returns None, when the cache or its table is full, or after `_UNCHECKED`. It
        returns False, having changed nothing, where a call would return None.
        """
        if batch.has_new_padding or (buffers := self.keys.reserve(cache, batch)) is None:
            return False
        most = min([batch.table_width() - batch.past, *(one.capacity - one.length for one in buffers)])
        if (held := self._hold(cache, Call(batch, most), buffers, None)) is None:
            return False
        own = {key: one.numpy().astype(np.int64) for key, one in rows.items()}
        arguments = _arguments(own, next(batch.chunks(1)), held)
        counters = [
            one for key, one in arguments.read.items() if key in ("positions", "lengths") or key[0] == "slots"
        ]
        logits = torch.empty(batch.sequences, self._result.width, dtype=self._result.dtype, device=CPU)
        ids, steps, deadline = own["input_ids"], 0, time.monotonic() + _UNCHECKED

        def advance() -> bool:
            nonlocal steps
            steps += 1
            if (tokens := choose(logits)) is None or steps == most or time.monotonic() > deadline:
                return False
            ids[:] = tokens[:, 0]
            for counter in counters:
                counter += 1
            return True

        try:
            self._recordings.run(arguments, [logits], advance)
        finally:
            for one in held if steps else ():
                one.commit(steps)
        return steps > 0

    def _hold(self, cache: Any, call: Call, buffers: list[Any], source: Source | None) -> list[Held] | None:
        held: list[Any] = [
            self.keys.hold(cache, call, buffers),
            *(one.hold(cache, call) for one in self._others),
        ]
        if self._sources.layers and None not in held:
            held.append(source and self._sources.hold(source))
        return None if None in held else held


def _arguments(rows: dict[str, Any], chunk: Chunk, held: list[Held]) -> Arguments:
    where = {
        "lengths": chunk.lengths,
        "q_ends": chunk.q_ends,
        "kept": chunk.kept,
        "kept_ends": chunk.kept_ends,
    }
    arguments = Arguments(rows | where, {}, {})
    for one in held:
        arguments.read.update(one.arguments.read | one.for_chunk(chunk))
        arguments.updated.update(one.arguments.updated)
        arguments.notes.update(one.arguments.notes)
    return arguments
