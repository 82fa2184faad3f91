"""Decides whether a module computes what a replacement does. Its class name plays no part.

Two tests must pass. The module's code may use only names and numbers that the replacement knows
of, which rules out a clamp, a position or a setting that matters only on other inputs. And a small
f32 copy with random weights must give the replacement's results, which shows that the code combines
those names in the expected way.
"""

import copy
import dis
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# Axes, halves and the like.
_PLAIN_NUMBERS = frozenset({-2, -1, 0, 1, 2, 3})
# The attention function is exchanged as a whole.
_NOT_FOLLOWED = ("eager_attention_forward",)


class Unrecognised(Exception):
    """Says why a module stays on torch."""


def check_vocabulary(module: nn.Module, known: Iterable[Any]) -> frozenset[Any]:
    """The names and numbers in the module's ``forward``, if all of them are known."""
    used = _vocabulary(type(module))
    if unknown := used.difference(known, _PLAIN_NUMBERS):
        raise Unrecognised(f"its forward uses {', '.join(sorted(map(str, unknown))[:4])}")
    return used


def _vocabulary(owner: type[nn.Module]) -> frozenset[Any]:
    """Follows calls of the class's own methods, and of functions in the same file."""
    forward = _function_of(owner.forward)
    if forward is None:
        raise Unrecognised("its forward is not written in Python")
    words: set[Any] = set()
    functions = [forward]
    for function in functions:
        scope = function.__globals__
        for word, is_global in _reads(function.__code__):
            helper = _function_of(scope.get(word) if is_global else getattr(owner, str(word), None))
            if helper is None or helper.__globals__ is not scope or word in _NOT_FOLLOWED:
                words.add(word)
            elif helper not in functions:
                functions.append(helper)
    return frozenset(words)


def _function_of(named: Any) -> FunctionType | None:
    if isinstance(named, nn.Module):
        # With the `kernels` package installed, a decorator turns some functions into modules.
        named = inspect.getclosurevars(type(named).forward).nonlocals.get("func")
    return inspect.unwrap(named) if isinstance(named, FunctionType) else None


@cache
def _reads(code: CodeType) -> frozenset[tuple[Any, bool]]:
    """Each name or number in the code, and whether it is a global."""
    reads: set[tuple[Any, bool]] = set()
    for instruction in dis.get_instructions(code):
        operation, word = instruction.opname, instruction.argval
        if isinstance(word, CodeType):
            reads |= _reads(word)
        elif instruction.opcode in dis.hasname:
            reads.add((word, operation == "LOAD_GLOBAL"))
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT") and type(word) in (int, float):
            reads.add((word, False))
    return frozenset(reads)


class Probe:
    """Random modules and inputs that are the same on every run, and leave torch's own generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def miniature(self, module: nn.Module, shapes: Mapping[str, Sequence[int]] = {}, prefix: str = "") -> Any:
        """A `shell` of the module and of each descendant. ``shapes`` shrinks the parameters that it names."""
        twin = self.shell(module, shapes, prefix)
        for name, child in module.named_children():
            twin._modules[name] = self.miniature(child, shapes, f"{prefix}{name}.")
        return twin

    def shell(self, module: nn.Module, shapes: Mapping[str, Sequence[int]] = {}, prefix: str = "") -> Any:
        """A stock copy in eval mode, with random f32 tensors and no children."""
        twin = copy.copy(module)
        state = vars(twin)
        state.pop("forward", None)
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
    except Exception:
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
