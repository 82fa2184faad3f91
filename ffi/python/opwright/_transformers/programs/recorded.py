"""What a decoder layer and a whole model have in common as programs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._torch import is_watched
from ..invariance import is_invariant
from ..recognition import Unrecognised
from ..replacement import Replacement
from .graph import Graph, Tracer
from .runner import Runner
from .stubs import Surroundings, stub_for


class Recorded(Replacement):
    """A module whose ``forward`` is a graph of parts. It runs as it is where no program serves."""

    summary = "one run of native calls"
    runner: Runner

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, torch.float32, on_cpu=True)

    def tracer(self, surroundings: Surroundings) -> Tracer:
        return Tracer(self.guard, partial(stub_for, surroundings))

    def adopt(self, *traces: Callable[[], Graph]) -> None:
        """Takes the graph, which must be the same however the module is called."""
        graph, *others = (trace() for trace in traces)
        if any(other != graph for other in others):
            raise Unrecognised("what it does depends on its arguments")
        layers = [node.detail.layer for node in graph.nodes if node.operation == "attend"]
        if not layers or len(set(layers)) < len(layers):
            raise Unrecognised("it does not give each attention a layer of the cache")
        self.dtype = graph.dtype
        self.runner = Runner(graph, is_invariant(self.module))

    def can_run(self) -> bool:
        """Whether a program means the same as the module at this moment."""
        return not (is_watched() or torch.is_grad_enabled() or self.autocasts()) and self.guard.holds(
            self.module
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
