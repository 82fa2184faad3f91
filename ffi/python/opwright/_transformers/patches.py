"""Finds the code that a ``forward`` runs, and tells whether any of it is a patch."""

import dis
import inspect
import os
import sys
from collections.abc import Collection
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from .._native import checks_pass
from .compiling import settled_when_compiling
from .recognition import Unrecognised

# The attention function is exchanged as a whole.
_NOT_FOLLOWED = ("eager_attention_forward",)
_LIBRARIES = ("torch", "transformers")


def require_unpatched(module: nn.Module, tables: Collection[str] = ()) -> None:
    """A trace would not show what a patch does to globals, files and the like.

    ``tables`` names the global dictionaries whose entries the caller guards.
    """
    owner = type(module)
    code = _read(owner)
    if not code.functions:
        raise Unrecognised("its forward is not written in Python")
    homes = {base.__module__ for base in owner.__mro__}
    bound = [
        scope[name] if isinstance(scope, dict) else getattr(scope, name)
        for scope, name in code.bindings
        if name not in tables
    ]
    if any(isinstance(value, list | dict | set) for value in bound):
        raise Unrecognised("it uses a global that could change unnoticed")
    for function in (*code.functions, *(value for value in bound if isinstance(value, FunctionType))):
        if function.__globals__.get("__name__") not in homes and is_foreign(function):
            place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
            raise Unrecognised(
                f"it runs {function.__name__} from {place}; undo that patch and call accelerate again"
            )


def names(owner: type[nn.Module]) -> set[str]:
    """Every attribute that the code of ``forward`` can name."""
    return strings(owner).union(name for one in _read(owner).functions for name, _ in _reads(one.__code__))


def strings(owner: type[nn.Module]) -> set[str]:
    """The strings in the code that ``forward`` runs. It can look up no other key in its ``**kwargs``."""
    return {string for function in _read(owner).functions for string in _strings(function.__code__)}


def _strings(constant: Any) -> list[str]:
    if isinstance(constant, CodeType):
        constant = constant.co_consts
    if isinstance(constant, tuple | frozenset):
        return [string for part in constant for string in _strings(part)]
    return [constant] if isinstance(constant, str) else []


def is_patch(function: Any, home: str | None = None) -> bool:
    """Whether it was written neither in torch, nor in transformers, nor in the file ``home``."""
    if (code := getattr(function, "__code__", None)) is None:
        return str(getattr(function, "__module__", "")).partition(".")[0] not in (*_LIBRARIES, "kernels")
    return not (code.co_filename == home or code.co_filename.startswith(_library_folders()))


def is_foreign(function: Any) -> bool:
    """As `is_patch`, but for the wrappers that transformers has the `kernels` package put around its code."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return is_patch(function) and not home.startswith("kernels.")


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
    functions: list[FunctionType]
    bindings: list[tuple[Any, str]]


def _read(owner: type[nn.Module]) -> _Code:
    """Follows calls of the class's own methods, and of functions in the same file."""
    forward = function_of(owner.forward)
    code = _Code([] if forward is None else [forward], [(owner, "forward")])
    # ``super().forward`` leads to one of these.
    if forward is not None and "super" in forward.__code__.co_names:
        bases = [base for base in owner.__mro__[1:] if "forward" in vars(base) and base is not nn.Module]
        code.bindings.extend((base, "forward") for base in bases)
        code.functions.extend(filter(None, (function_of(vars(base)["forward"]) for base in bases)))
    for function in code.functions:
        scope = function.__globals__
        code.bindings.append((function, "__code__"))
        for word, is_global in _reads(function.__code__):
            named = scope.get(word) if is_global else getattr(owner, word, None)
            helper = function_of(named)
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
                continue
            if helper not in code.functions:
                code.functions.append(helper)
    return code


def function_of(named: Any) -> FunctionType | None:
    if isinstance(named, nn.Module):
        # With the `kernels` package installed, a decorator turns some functions into modules.
        named = inspect.getclosurevars(type(named).forward).nonlocals.get("func")
    return inspect.unwrap(named) if isinstance(named, FunctionType) else None


@cache
def _reads(code: CodeType) -> frozenset[tuple[str, bool]]:
    """Each name in the code, and whether it is a global."""
    reads: set[tuple[str, bool]] = set()
    for instruction in dis.get_instructions(code):
        operation, word = instruction.opname, instruction.argval
        if isinstance(word, CodeType):
            reads |= _reads(word)
        elif instruction.opcode in dis.hasname:
            reads.add((word, operation == "LOAD_GLOBAL"))
    return frozenset(reads)
