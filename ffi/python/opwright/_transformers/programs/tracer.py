"""Finds a module's graph by running its own ``forward`` on a twin, so that no layout is written out here.

Stubs stand for the twin's parts, for the cache, and for transformers' functions in which tokens meet.
"""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from transformers import DynamicCache
from transformers.activations import ACT2FN

from ..attention import Attention
from ..guard import Guard
from ..patches import function_of, is_foreign, is_patch, names, require_unpatched
from ..recognition import Unrecognised
from ..replacement import replacement_of
from .operations import Operations

#: It is given the tracer, the module and the function that it stands for, and then that one's arguments.
#: If it returns NotImplemented, the function is followed after all.
Stub = Callable[..., Any]

# A trace's cache has an answer to each of these, which a later call's need not share.
_CACHE_QUESTIONS = {name for name in dir(DynamicCache()) if not name.startswith("_")} - {"reset", "update"}


class Stubs(NamedTuple):
    for_part: Callable[["Tracer", nn.Module], Callable[..., Any] | None]
    """A stub for a module's ``forward``, or None if that is to be followed."""
    by_name: Mapping[str, Stub]
    """For the functions and methods that a ``forward`` calls."""
    attributes: Mapping[str, Callable[..., Any]]
    """Every twin has these. Each is given the tracer and the module first."""


class Tracer(Operations):
    def __init__(self, guard: Guard, root: nn.Module, stubs: Stubs) -> None:
        super().__init__(guard)
        self._root, self._stubs = root, stubs
        self._names: dict[type, set[str]] = {}
        self.has_foreign_code = False
        """Whether code has run that might do something else for other arguments."""
        self.called: set[str] = set()
        """The names of the functions whose stubs have run."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        twin = self._twin(self._root, None)
        try:
            with self:
                return self._run_own(self._root, twin, *args, **kwargs)
        except (MemoryError, Unrecognised):
            raise
        except Exception as error:
            if "allocate memory" in str(error):
                raise
            raise Unrecognised(f"its forward cannot be followed: {error}") from None
        finally:
            # They lead to the cache, whose stubs lead back here. A cycle would keep the modules.
            del self._stubs

    def stand_in(self, stub: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        """The stub, with no operation of its own being followed."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.paused():
                return stub(*first, *args, **kwargs)

        return call

    def _twin(self, module: nn.Module, place: tuple[nn.Module, str] | None) -> Any:
        twin = type(module).__new__(type(module))
        state = vars(twin)
        state.update(vars(module), training=False, _modules={})
        state.update({key: OrderedDict() for key in state if key.endswith("_hooks")})
        for own in ("forward", "__reduce_ex__", "_compiled_call_impl"):
            state.pop(own, None)
        if place is not None:
            # A cycle would keep the real modules until the collector ran.
            state["forward"] = partial(self._run_child, module, place, weakref.ref(twin))
        if isinstance(module, nn.ModuleList):
            # It is indexed and never called.
            self._adopt_children(module, twin)
            self.guard.keep(module._modules, str(len(module)))
            if place is not None:
                self.guard.skip(*place)
        return twin

    def _adopt_children(self, module: nn.Module, twin: nn.Module) -> None:
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self._twin(child, (module, name))
            if child is None:
                self.guard.keep(module._modules, name)

    def _run_child(
        self, module: nn.Module, place: tuple[nn.Module, str], twin: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.paused():
            self.guard.skip(*place)
            if vars(module).get("_compiled_call_impl") is not None:
                raise Unrecognised(f"its {type(module).__name__} is compiled")
            if (stub := self._stubs.for_part(self, module)) is not None:
                return stub(*args, **kwargs)
        return self._run_own(module, twin(), *args, **kwargs)

    def _run_own(self, module: nn.Module, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(module)
        forward: Any = kind.forward
        if kind not in self._names:
            require_unpatched(module, tables=["ACT2FN"])
            if inspect.unwrap(forward, stop=is_foreign) is not inspect.unwrap(forward):
                raise Unrecognised(f"the forward of {kind.__name__} is wrapped in other code")
            self._names[kind] = names(kind)
        # The test that a recognised attention has passed is stricter than a trace.
        part = replacement_of(module)
        is_trusted = not is_patch(inspect.unwrap(forward))
        is_trusted = is_trusted or (isinstance(part, Attention) and part.guard.holds(module))
        self.has_foreign_code |= not is_trusted
        self._keep_settings(module, is_trusted)
        self._keep_ids(module)
        self._adopt_children(module, twin)
        vars(twin).update(
            {name: self.stand_in(one, self, module) for name, one in self._stubs.attributes.items()}
        )
        if is_trusted:
            forward = self._with_stubs(module, twin, forward)

        before = dict(vars(twin))
        with self.inside(module, is_trusted):
            result = forward(twin, *args, **kwargs)
        if any(before.get(name, before) is not value for name, value in vars(twin).items()):
            raise Unrecognised(f"{kind.__name__} changes its attributes")
        return result

    def _with_stubs(self, module: nn.Module, twin: Any, forward: Any) -> Any:
        """Gives the twin its methods' stubs, and returns a ``forward`` whose globals are the others."""
        scope, functions = inspect.unwrap(forward).__globals__, {}
        for name in self._names[type(module)] & self._stubs.by_name.keys():
            if name in scope:
                functions[name] = partial(self._run_stub, name, module, scope[name], function_of(scope[name]))
            elif hasattr(type(module), name) and name not in vars(module):
                vars(twin)[name] = partial(self._run_stub, name, module, None, getattr(type(module), name))
        return _with_globals(forward, functions) if functions else forward

    def _run_stub(
        self, name: str, module: nn.Module, own: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.called.add(name)
        with self.paused():
            result = self._stubs.by_name[name](self, module, function, *args, **kwargs)
        return own(*args, **kwargs) if result is NotImplemented else result

    def _keep_ids(self, module: nn.Module) -> None:
        """A buffer of positions or types is known by its first elements, so the rest must go on alike."""
        for name, ids in module._buffers.items():
            if ids is None or ids.is_floating_point() or name not in self._names[type(module)]:
                continue
            with self.paused():
                if name.endswith("_ids") and ids.dim() and len(ids.diff().unique()) > 1:
                    raise Unrecognised(f"its {name} do not go up evenly")
                self.guard.keep(module._buffers, name)
                if not ids.is_inference():
                    self.guard.keep_attribute(ids, "_version")

    def _keep_settings(self, module: Any, is_trusted: bool) -> None:
        """Those that its code names, of the module and of its configuration."""
        named = self._names[type(module)]
        if not is_trusted and not named.isdisjoint(_CACHE_QUESTIONS):
            raise Unrecognised(f"{type(module).__name__} may look into the cache")
        owners = [module, module.config] if "config" in named and "config" in vars(module) else [module]
        for owner in owners:
            aliases = getattr(type(owner), "attribute_map", {})
            read = vars(owner).keys() & {aliases.get(name, name) for name in named} - {"forward"}
            if not is_trusted and any(isinstance(vars(owner)[name], list | dict | set) for name in read):
                raise Unrecognised(f"{type(module).__name__} has a setting that could change unnoticed")
            if owner is module:
                self.guard.keep_settings(module, read)
            else:
                self.guard.keep(vars(owner), *read)
            # Some code looks its activation up by name on each call.
            for name in map(vars(owner).get, read if "ACT2FN" in named else ()):
                if type(name) is str:
                    self.guard.keep_global(ACT2FN, name)


def _with_globals(function: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of a function and of its decorators' wrappers."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = {**scope, **changes}
    else:
        wrapped = CellType(_with_globals(inner, changes))
        cells = tuple(wrapped if cell == CellType(inner) else cell for cell in cells)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
