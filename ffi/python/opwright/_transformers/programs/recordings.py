"""The programs of one graph: one is recorded for each new size of call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import Graph
from .lowering import Arguments, Recording, record


class Recordings:
    def __init__(self, graph: Graph, invariant: bool, most: int) -> None:
        """It keeps the ``most`` that have run last."""
        self.graph, self._invariant, self._most = graph, invariant, most
        self._programs: dict[Any, Recording] = {}
        self._has_ranks = any(graph.having("joined"))

    def run(
        self, arguments: Arguments, out: Sequence[Tensor], again: Callable[[], bool] | None = None
    ) -> bool:
        """False if a run is refused. ``again`` tells after each whether another follows.

        With other ranks it raises instead. They have failed with this one, and would take its second attempt
        for their next call.
        """
        recorded, is_between_runs, has_run = None, False, False

        def after_a_run() -> Any:
            nonlocal has_run, is_between_runs
            has_run = is_between_runs = True
            goes_on, is_between_runs = again and again(), False
            return goes_on

        try:
            recorded = self._recording(arguments)
            if not (self._has_ranks and recorded.is_stale()):
                recorded.run(arguments, out, again and after_a_run)
                return True
        except (TypeError, ValueError):
            if is_between_runs or self._has_ranks:
                raise
            if has_run or recorded is None or not recorded.is_stale():
                return False
        self._programs.clear()
        return self.run(arguments, out, again)

    def run_or_raise(self, arguments: Arguments, out: Sequence[Tensor]) -> None:
        """For a caller that has no other way, and whose weights never change."""
        self._recording(arguments).run(arguments, out)

    def _recording(self, arguments: Arguments) -> Recording:
        given = arguments.read | arguments.updated
        forms = tuple([(one.shape, one.dtype) for one in given.values()])
        sizes = tuple(given), forms, tuple(arguments.notes.values()), torch.get_num_threads()
        recorded = self._programs.pop(sizes, None) or record(self.graph, arguments, self._invariant)
        self._programs[sizes] = recorded
        for oldest in list(self._programs)[: -self._most] if len(self._programs) > self._most else ():
            self._programs.pop(oldest, None)
        return recorded
