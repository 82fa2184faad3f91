"""Where a batch's tokens lie once its padding is left out: end to end in a program, and apart in the cache.

It is NumPy, whose operations on a few numbers take a third of the time of torch's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

#: The most tokens in one run of a program, which bounds its memory. Experts want many.
CHUNK = 1024
# A table is at least so wide, and doubles, so that a growing sequence seldom needs another program.
_NARROWEST_TABLE = 256


class Chunk(NamedTuple):
    tokens: slice
    """Among the batch's real ones."""
    lengths: Ints
    q_ends: Ints
    kept: Ints
    """The tokens whose results are wanted, counted from the chunk's first."""
    kept_ends: Ints
    """How many of those each sequence and all before it have."""
    results: slice
    """Their places among all that are wanted."""


class Batch:
    """``real`` is ``[sequences, past + length]`` and false for padding, or None if there is none."""

    def __init__(self, sequences: int, past: int, length: int, real: NDArray[np.bool_] | None) -> None:
        self.sequences, self.past, self.length, self.real = sequences, past, length, real
        self.has_new_padding = real is not None and not real[:, past:].all()
        self.tokens: Ints = np.arange(sequences * length)
        """The real ones, by their indices among all that are new."""
        if real is not None and self.has_new_padding:
            self.tokens = np.flatnonzero(real[:, past:])

    def has_empty_sequence(self) -> bool:
        return self.real is not None and not self.real.any(1).all()

    def has_gaps(self) -> bool:
        """Whether there is padding between two real tokens, which a window would count."""
        if self.real is None:
            return False
        return bool((np.diff(self.real, axis=1, prepend=False, append=False).sum(1) > 2).any())

    def has_padding_after_tokens(self, last: int) -> bool:
        """Whether one of the last positions is padding that follows a real token, and so sees keys."""
        if self.real is None or not self.has_new_padding:
            return False
        return bool((np.logical_or.accumulate(self.real, 1) & ~self.real)[:, -last:].any())

    def lengths(self) -> Ints:
        """Each sequence's real tokens, old and new."""
        return np.full(self.sequences, self.past + self.length) if self.real is None else self.real.sum(1)

    def after(self, steps: int) -> "Batch":
        """The batch of a later step of decoding."""
        real = None if self.real is None else np.pad(self.real, ((0, 0), (0, steps)), constant_values=True)
        return Batch(self.sequences, self.past + steps, self.length, real)

    def table_width(self) -> int:
        return max(1 << (self.past + self.length - 1).bit_length(), _NARROWEST_TABLE)

    def slots(self, capacity: int, first: int = 0) -> Ints:
        """Each real token's place in caches that hold the positions from ``first`` on."""
        return self.tokens // self.length * (capacity - self.length) + self.tokens + (self.past - first)

    def pages(self, capacity: int, first: int = 0) -> tuple[int, Ints]:
        """The size of such a cache's pages, and the block table.

        A whole sequence is one page. One with padding, or that has lost positions, has a page for each key.
        """
        starts = np.arange(self.sequences)
        if self.real is None and not first:
            return capacity, starts[:, None]
        total = self.past + self.length
        positions = np.arange(total) if self.real is None else np.argsort(~self.real, axis=1, kind="stable")
        table = np.zeros((self.sequences, self.table_width()), np.int64)
        # The positions that are lost lie outside every window.
        table[:, :total] = np.maximum(positions - first, 0) + capacity * starts[:, None]
        return 1, table

    def kept(self, last: int) -> Ints:
        """The real tokens among each sequence's last positions, by their indices among the real ones."""
        if last == self.length:
            return np.arange(len(self.tokens))
        return np.flatnonzero(self.tokens % self.length >= self.length - last)

    def result_rows(self, last: int) -> Ints:
        """The row of each `kept` token in ``[sequences, last]``."""
        sequence, position = np.divmod(self.tokens[self.kept(last)], self.length)
        rows: Ints = sequence * last + position - (self.length - last)
        return rows

    def chunks(self, last: int) -> Iterator[Chunk]:
        """They are nearly equal, so that few programs serve them all."""
        total, kept = len(self.tokens), self.kept(last)
        ends = np.searchsorted(
            self.tokens, np.arange(self.length, (self.sequences + 1) * self.length, self.length)
        )
        if total <= CHUNK:
            yield Chunk(
                slice(0, total), self.lengths(), ends, kept, np.searchsorted(kept, ends), slice(0, len(kept))
            )
            return
        before = self.past if self.real is None else self.real[:, : self.past].sum(1)
        counts = np.diff(ends, prepend=0)
        size = -(-total // -(-total // CHUNK))
        for start in range(0, total, size):
            stop = min(start + size, total)
            lengths = before + np.clip(stop - (ends - counts), 0, counts)
            results = slice(*np.searchsorted(kept, (start, stop)))
            q_ends = np.clip(ends - start, 0, stop - start)
            own = kept[results] - start
            yield Chunk(slice(start, stop), lengths, q_ends, own, np.searchsorted(own, q_ends), results)
