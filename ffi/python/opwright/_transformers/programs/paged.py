"""A decoder for a server: sequences of any lengths share each run, and the caller deals out the blocks."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._native import advise_huge_pages
from ..invariance import is_invariant
from .batch import CHUNK, Ints
from .decoder import Decoder
from .holdings import CPU, IndexKeys, States, form_of
from .lowering import Arguments
from .recordings import Recordings

# Each number of sequences that decode has a program, and so has each size of a step with a prompt.
_MOST_PROGRAMS = 64
# A table has room for at least so many keys, and doubles, so that a growing sequence seldom needs a program.
_FEWEST_KEYS = 1024
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 1024


class Work(NamedTuple):
    """The new tokens of one sequence."""

    tokens: Sequence[int]
    past: int
    """The tokens before these. With recurrent layers, it is where a block or the last call has ended."""
    blocks: Sequence[int]
    """Those of all its tokens, in order. Sequences may share the blocks that are full."""
    first_wanted: int
    """The logits of this position and of the later ones are returned."""


class Logits(NamedTuple):
    rows: Tensor
    spans: list[tuple[int, range]]
    """Whose the rows are, in order: the index of a `Work`, and some of its positions."""


class _Piece(NamedTuple):
    """The part of a `Work` that one run takes."""

    owner: int
    work: Work
    start: int
    stop: int


class PagedDecoder:
    """A block has the keys of its tokens in every layer, and the recurrent states after its last token.

    So a sequence can go on from any full block, whoever has filled it. The model must not change meanwhile.
    """

    def __init__(self, decoder: Decoder, longest: int, key_dtype: torch.dtype | None = None) -> None:
        """Rotary frequencies that depend on the length are always those for ``longest`` tokens."""
        # A replacement does not keep its module alive.
        self.model, graph = decoder.module, decoder.graph
        decoder.choose_frequencies(torch.tensor([longest - 1]))
        self._recordings = Recordings(graph, is_invariant(decoder.module), _MOST_PROGRAMS)
        self._has_positions = "positions" in graph.arguments()
        (self._result,) = (graph.values[value] for value in graph.results.values())

        forms = {node.detail: form_of(graph, node, 0) for node in graph.having("store")}
        self._forms = {key: form._replace(dtype=key_dtype or form.dtype) for key, form in forms.items()}
        indexers, states = IndexKeys(graph), States(graph)
        self._index_keys = {
            ("index keys", layer): ((width,), dtype)
            for layer, (width, dtype) in zip(indexers.layers, indexers.forms, strict=True)
        }
        self._states = {("conv", layer): form for layer, form in states.convolutions.items()}
        self._states |= {("state", layer): (shape, torch.float32) for layer, shape in states.scans.items()}

        rows = [(form.row(), form.dtype) for form in self._forms.values()]
        self._token_bytes = _size([*rows, *self._index_keys.values()])
        self._state_bytes = _size(self._states.values())
        self._block_size = 0
        self._memory: dict[Any, Tensor] = {}

    def best_block_size(self) -> int:
        """Small ones share more of a prefix. But a block's states should take no more than its keys."""
        size = _SMALLEST_BLOCK
        while size < _LARGEST_BLOCK and size * self._token_bytes < self._state_bytes:
            size *= 2
        return size

    def block_bytes(self, block_size: int) -> int:
        return block_size * self._token_bytes + self._state_bytes

    def allocate(self, blocks: int, block_size: int) -> None:
        """All its pages are touched, so the memory in use never grows afterwards."""
        self._block_size = block_size
        for key, form in self._forms.items():
            heads, width = form.row()
            self._memory[key] = _zeros((heads, blocks * block_size, width), form.dtype)
        for key, (shape, dtype) in self._index_keys.items():
            self._memory[key] = _zeros((blocks, block_size, *shape), dtype)
        for key, (shape, dtype) in self._states.items():
            self._memory[key] = _zeros((blocks, *shape), dtype)

    def run(self, works: Sequence[Work]) -> Iterator[Logits]:
        """Computes as it is iterated. A work may read the blocks that an earlier one fills."""
        for pieces in self._runs(works):
            spans = [(one.owner, range(max(one.start, one.work.first_wanted), one.stop)) for one in pieces]
            arguments = self._arguments(pieces, [positions for _, positions in spans])
            count, (_, width, dtype) = len(arguments.read["kept"]), self._result
            rows = torch.empty(count, width, dtype=dtype, device=CPU)
            self._recordings.run_or_raise(arguments, [rows] if count else [])
            if count:
                yield Logits(rows, [span for span in spans if span[1]])

    def _runs(self, works: Sequence[Work]) -> Iterator[list[_Piece]]:
        """Nearly equal ones. A recurrent state is stored where a block ends, and read in a later run."""
        size, total = self._block_size, sum(len(work.tokens) for work in works)
        if not total:
            return
        most = -(-total // -(-total // CHUNK))
        pieces: list[_Piece] = []
        room, written = most, set[int]()
        for owner, work in enumerate(works):
            start, end = work.past, work.past + len(work.tokens)
            while start < end:
                if not room or (start and work.blocks[(start - 1) // size] in written):
                    yield pieces
                    pieces, room, written = [], most, set()
                stop = min(end, start + room)
                if self._states:
                    stop = min(stop, (start // size + 1) * size)
                    written.add(work.blocks[start // size])
                pieces.append(_Piece(owner, work, start, stop))
                room, start = room - (stop - start), stop
        yield pieces

    def _arguments(self, pieces: list[_Piece], wanted: list[range]) -> Arguments:
        size = self._block_size
        starts, stops = np.array([(one.start, one.stop) for one in pieces]).T.copy()
        most_keys = max(1 << (int(stops.max()) - 1).bit_length(), _FEWEST_KEYS)
        table = np.zeros((len(pieces), -(-most_keys // size)), np.int64)
        ids: list[int] = []
        for row, (_, work, start, stop) in zip(table, pieces, strict=True):
            used = -(-stop // size)
            row[:used] = work.blocks[:used]
            ids += work.tokens[start - work.past : stop - work.past]

        ends = np.cumsum(stops - starts)
        sequences, positions = _ranges(stops, stops - starts)
        slots = table[sequences, positions // size] * size + positions % size
        counts = np.array([len(one) for one in wanted])
        read: dict[Any, Any] = {"input_ids": np.array(ids), "lengths": stops, "q_ends": ends}
        read |= {"kept": _ranges(ends, counts)[1], "kept_ends": np.cumsum(counts)}
        if self._has_positions:
            read["positions"] = positions
        for paging in (0, "index") if self._index_keys else (0,):
            read |= {("table", paging): table, ("slots", paging): slots}
        if self._states:
            each = np.arange(len(pieces))
            read["state slots"] = table[each, starts // size]
            read["initial slots"] = np.where(starts > 0, table[each, (starts - 1) // size], -1)
        return Arguments(read, self._memory, {key: (0, size, form) for key, form in self._forms.items()})


def _ranges(stops: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """The numbers of some ranges, end to end, after the index of each one's range."""
    owners = np.repeat(np.arange(len(stops)), counts)
    return owners, np.arange(len(owners)) + (stops - np.cumsum(counts))[owners]


def _size(tensors: Iterable[tuple[Sequence[int], torch.dtype]]) -> int:
    return sum(prod(shape) * dtype.itemsize for shape, dtype in tensors)


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        memory = torch.empty(shape, dtype=dtype, device=CPU)
        advise_huge_pages(memory)
        return memory.zero_()
