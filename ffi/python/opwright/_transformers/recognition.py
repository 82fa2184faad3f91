"""Decides whether a module computes what a replacement does. Its class name plays no part.

Two tests must pass. A small f32 copy with random weights, its twin, may perform only the operations that the
replacement accounts for: `trace` sees to that. And the twin must give the replacement's results, which shows
that it combines those operations in the expected way.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Unrecognised(Exception):
    """Says why a module stays on torch."""


class Probe:
    """Random modules and inputs that are the same on every run, and leave torch's own generator alone."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(
            self._dtype
        )

    def miniature(self, module: nn.Module, shapes: Mapping[str, Sequence[int]] = {}, prefix: str = "") -> Any:
        """A `shell` of the module and of each descendant. ``shapes`` shrinks the parameters that it names."""
        twin = self.shell(module, shapes, prefix)
        for name, child in module._modules.items():
            twin._modules[name] = (
                child if child is None else self.miniature(child, shapes, f"{prefix}{name}.")
            )
        return twin

    def shell(self, module: nn.Module, shapes: Mapping[str, Sequence[int]] = {}, prefix: str = "") -> Any:
        """A stock copy in eval mode, with random tensors and no children."""
        twin = type(module).__new__(type(module))
        state = vars(twin)
        state.update(vars(module))
        for own in ("forward", "__reduce_ex__", "_apply", "_compiled_call_impl"):
            state.pop(own, None)
        state.update(
            {key: OrderedDict() for key in state if "_hooks" in key and isinstance(state[key], dict)}
        )
        state["training"] = False

        def redraw(name: str, tensor: Tensor | None) -> Tensor | None:
            if tensor is None or not tensor.is_floating_point():
                return tensor
            return self.random(*shapes.get(prefix + name, tensor.shape))

        state["_buffers"] = {name: redraw(name, buffer) for name, buffer in module._buffers.items()}
        drawn = {name: redraw(name, parameter) for name, parameter in module._parameters.items()}
        state["_parameters"] = {name: p if p is None else nn.Parameter(p, False) for name, p in drawn.items()}
        state["_modules"] = {}
        return twin


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of code that was never promised these arguments, or None if it refuses them."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        # That is no refusal, and a later call with more memory would decide otherwise.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise
        return None


def agree(expected: Any, got: Any) -> bool:
    """Whether two results differ by no more than the rounding of f32."""
    if isinstance(expected, tuple) and isinstance(got, tuple):
        return len(expected) == len(got) and all(map(agree, expected, got))
    if not (isinstance(expected, Tensor) and isinstance(got, Tensor)):
        return False
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    return bool((expected - got).abs().max() <= 1e-4 * expected.abs().max())


def require_agreement(expected: Any, got: Any) -> None:
    if not agree(expected, got):
        raise Unrecognised("it gives other results than its replacement would")
