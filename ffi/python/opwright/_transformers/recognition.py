"""Decides whether a module computes what a replacement does. Its class name plays no part.

Two tests must pass. The module's code may use only names and numbers that the replacement knows
of, which rules out a clamp, a position or a setting that matters only on other inputs. And a small
f32 copy with random weights must give the replacement's results, which shows that the code combines
those names in the expected way.
"""

import dis
import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._native import checks_pass
from .compiling import settled_when_compiling

# Axes, halves and the like.
_PLAIN_NUMBERS = frozenset({-2, -1, 0, 1, 2, 3})
# The attention function is exchanged as a whole.
_NOT_FOLLOWED = ("eager_attention_forward",)
_LIBRARIES = ("torch", "transformers")


class Unrecognised(Exception):
    """Says why a module stays on torch."""


def check_vocabulary(module: nn.Module, known: Iterable[Any]) -> frozenset[Any]:
    """The names and numbers in the module's ``forward``, if all of them are known."""
    owner = type(module)
    code = _read(owner)
    if not code.functions:
        raise Unrecognised("its forward is not written in Python")
    if code.words.difference(known, _PLAIN_NUMBERS):
        raise Unrecognised(_why_other(owner, code.functions))
    return frozenset(code.words)


def _why_other(owner: type[nn.Module], functions: Iterable[FunctionType]) -> str:
    home = getattr(sys.modules.get(owner.__module__), "__file__", None)
    for function in functions:
        if is_patch(function, home):
            place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
            return f"it runs {function.__name__} from {place}; undo that patch and call accelerate again"
    return f"no one kernel does all that {owner.__name__} does, so its parts are accelerated one by one"


def is_patch(function: Any, home: str | None = None) -> bool:
    """Whether it was written neither in torch, nor in transformers, nor in the file ``home``."""
    if (code := getattr(function, "__code__", None)) is None:
        return str(getattr(function, "__module__", "")).partition(".")[0] not in (*_LIBRARIES, "kernels")
    return not (code.co_filename == home or code.co_filename.startswith(_library_folders()))


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES)


def bindings(owner: type[nn.Module]) -> list[tuple[Any, str]]:
    """Each place where a patch would change what ``forward`` runs: a scope or an object, and a name."""
    return _read(owner).bindings


def callees(function: Any) -> list[tuple[dict[str, Any], str]]:
    """Each global that a function calls, and that those in its own file call, with its scope."""
    places: list[tuple[dict[str, Any], str]] = []
    functions = [function] if isinstance(function, FunctionType) else []
    for caller in functions:
        scope = caller.__globals__
        for name, is_global in _reads(caller.__code__):
            callee = scope.get(name) if is_global else None
            if callable(callee) and not isinstance(callee, type):
                places.append((scope, name))
                if (
                    isinstance(callee, FunctionType)
                    and callee.__globals__ is scope
                    and callee not in functions
                ):
                    functions.append(callee)
    return places


# For each function that was found unpatched, with its home: the checks that its callees are still the same.
_unpatched: dict[tuple[Any, str | None], tuple[Any, ...]] = {}


@settled_when_compiling
def is_patched(function: Any, home: str | None = None) -> bool:
    """Whether the function, or one that it calls, `is_patch`."""
    if (checks := _unpatched.get((function, home))) is not None and checks_pass(checks, {}):
        return False
    if is_patch(function, home):
        return True
    places = callees(function)
    if any(is_patch(scope[name], home) for scope, name in places):
        return True
    _unpatched[function, home] = tuple(
        part for scope, name in places for part in (scope, name, None, scope[name])
    )
    return False


class _Code(NamedTuple):
    words: set[Any]
    functions: list[FunctionType]
    bindings: list[tuple[Any, str]]


def _read(owner: type[nn.Module]) -> _Code:
    """Follows calls of the class's own methods, and of functions in the same file."""
    forward = _function_of(owner.forward)
    code = _Code(set(), [] if forward is None else [forward], [(owner, "forward")])
    for function in code.functions:
        scope = function.__globals__
        code.bindings.append((function, "__code__"))
        enclosed = [attempt(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
        code.words.update(
            _numbers((function.__defaults__, *(function.__kwdefaults__ or {}).values(), *enclosed))
        )
        for word, is_global in _reads(function.__code__):
            named = scope.get(word) if is_global else getattr(owner, str(word), None)
            helper = _function_of(named)
            if (
                is_global
                and named is not None
                and not isinstance(named, ModuleType)
                and word not in _NOT_FOLLOWED
            ):
                code.bindings.append((scope, word))
            elif not is_global and helper is not None and helper.__module__ != nn.Module.__module__:
                code.bindings.append((owner, word))
            elif not is_global and word in vars(nn.functional):
                code.bindings.append((vars(nn.functional), word))
            if helper is None or helper.__globals__ is not scope or word in _NOT_FOLLOWED:
                code.words.add(word)
            elif helper not in code.functions:
                code.functions.append(helper)
    return code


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
        elif instruction.opcode in dis.hasconst or operation == "LOAD_SMALL_INT":
            reads |= {(number, False) for number in _numbers(word)}
    return frozenset(reads)


def _numbers(constant: Any) -> list[Any]:
    """The compiler folds tuples and sets into one constant, and from Python 3.14 slices too."""
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, tuple | frozenset):
        return [number for part in constant for number in _numbers(part)]
    return [constant] if type(constant) in (int, float, complex) else []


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
        twin = type(module).__new__(type(module))
        state = vars(twin)
        state.update(vars(module))
        for own in ("forward", "__reduce_ex__", "_compiled_call_impl"):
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
