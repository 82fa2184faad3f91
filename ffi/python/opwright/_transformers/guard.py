"""Checks, before each call, that a replacement still means what the modules that it skips would do."""

import copy
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import chain, repeat
from operator import contains
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks
from transformers.utils import output_capturing

from .._native import checks_pass
from .accesses import Accesses
from .patches import bindings
from .weights import matrix_of

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
HOOKED = "a module inside it has a hook"
_TRAINING = "it computes something else in training mode; call model.eval()"


class _Kept:
    """Things that must remain the same objects, each once."""

    def __init__(self, rows: Iterable[tuple[Any, str, Any]] = ()) -> None:
        self.rows: list[tuple[Any, str, Any]] = []
        """An owner, a name in it, and the value."""
        self._seen: set[tuple[int, str]] = set()
        for row in rows:
            self.add(*row)

    def add(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            self.rows.append((owner, name, value))


class Guard:
    """It holds neither the module that it serves nor a weight, so each is freed as soon as in stock.

    Between two kernels every look-up misses the processor's caches, so each one counts.
    """

    def __init__(self, module: nn.Module) -> None:
        self.skipped: list[nn.Module] = []
        self._class, self._served = type(module), id(module)
        self._skipped_classes: list[type] = []
        self._places: list[tuple[dict[str, Any], str]] = []
        # Entries of the module's own ``__dict__``, and of other modules' dictionaries.
        self._own, self._entries = _Kept(), _Kept()
        # For each parameter: its table, its name, and an attribute that it must have with that value.
        self._tables: list[dict[str, Any]] = []
        self._parameters: list[str] = []
        self._traits: list[str] = []
        self._expected: list[Any] = []
        # The ``__dict__`` of each module that is skipped.
        self._states: list[dict[str, Any]] = []
        # The code, which layers have in common: globals, attributes of classes and functions, and each
        # class that must not get a ``__call__``.
        self._globals, self._attributes = _Kept(), _Kept()
        self._uncallable: list[type] = []
        # Entries that are compared by value, with a copy of each.
        self._values: list[tuple[dict[str, Any], str, Any]] = []
        self._visited: set[tuple[int, str | None]] = set()
        self.keep_own(module, *self._keep_code(type(module)))
        self.keep_own(module, *(table for table in ("_modules", "_parameters") if vars(module)[table]))

    def keep(self, table: dict[str, Any], *keys: str) -> None:
        """Each entry must remain the same object, or remain absent."""
        for key in keys:
            self._entries.add(table, key, table.get(key))

    def keep_equal(self, table: dict[str, Any], *keys: str) -> None:
        """Each entry must remain equal. It may be a list or a dictionary, which can change in place."""
        for key in keys:
            value = table.get(key)
            self._values.append((table, key, value.copy() if isinstance(value, list | dict) else value))

    def keep_own(self, module: nn.Module, *names: str) -> None:
        """Likewise for attributes of the module that the guard serves."""
        for name in names:
            self._own.add(None, name, vars(module).get(name))

    def keep_settings(self, module: nn.Module, names: Collection[str]) -> None:
        """Of the module that the guard serves, or of one that it skips. ``training`` must be off."""
        kept, table = (self._own, None) if id(module) == self._served else (self._entries, vars(module))
        for name in names:
            kept.add(table, name, False if name == "training" else vars(module).get(name))

    def keep_global(self, scope: dict[str, Any], name: str) -> None:
        self._globals.add(scope, name, scope.get(name))

    def keep_attribute(self, owner: Any, name: str) -> None:
        """Of a class, a function or a buffer."""
        self._attributes.add(owner, name, getattr(owner, name, None))

    def keep_parameter(self, owner: nn.Module, name: str) -> None:
        """A packed parameter must keep its place. A plain one, read on each call, its class and dtype."""
        if (parameter := owner._parameters.get(name)) is None:
            return self.keep(owner._parameters, name)
        kept = zip(self._tables, self._parameters, strict=True)
        if any(table is owner._parameters and known == name for table, known in kept):
            return None
        for trait in ("place",) if matrix_of(parameter) else ("__class__", "dtype"):
            self._tables.append(owner._parameters)
            self._parameters.append(name)
            self._traits.append(trait)
            self._expected.append(getattr(parameter, trait))

    def keep_reads(
        self, module: nn.Module, accesses: Accesses, live: Collection[str] = (), eval_only: bool = False
    ) -> None:
        """Keeps what a twin of ``module`` has read, of itself, its descendants and their configurations.

        A child that it read is skipped. ``live`` names what the replacement itself reads on each call, of
        the module or its configuration. ``training`` may change, unless the replacement is ``eval_only``.
        """
        config = vars(module).get("config")
        for (_, name), owner in accesses.reads.items():
            state, kept = vars(owner), self._own if owner is module else self._entries
            table = None if owner is module else state
            if name == "training":
                if eval_only:
                    kept.add(table, name, False)
            elif name in live and (owner is module or owner is config):
                continue
            elif (child := state.get("_modules", {}).get(name)) is not None:
                if child not in self.skipped:
                    self.skip(owner, name)
            elif isinstance(owner, nn.Module) and name in owner._parameters:
                self.keep_parameter(owner, name)
            else:
                kept.add(table, name, state.get(name))
                if name not in state and hasattr(type(owner), name):
                    # A class method is bound anew on each look-up.
                    if not isinstance(getattr(type(owner), name), MethodType):
                        self.keep_attribute(type(owner), name)
                elif isinstance(owner, nn.Module) and state.get(name) is None:
                    # nn.Module files a new child or tensor elsewhere, and an absent entry passes for None.
                    for members in (owner._modules, owner._parameters, owner._buffers):
                        self.keep(members, name)

    def _keep_code(self, owner: type[nn.Module]) -> list[str]:
        """Nothing that ``forward`` runs may be patched. Returns the methods that an instance could hide."""
        methods = []
        for scope, name in bindings(owner):
            if isinstance(scope, dict):
                self.keep_global(scope, name)
            else:
                self.keep_attribute(scope, name)
                methods += [name] if scope is owner and name != "forward" else []
        return methods

    def skip(self, parent: nn.Module, name: str) -> Any:
        """A child is not called. Returns the child."""
        child: Any = parent._modules[name]
        if self._has_visited(parent, name):
            return child
        self.keep(parent._modules, name)
        self.keep(vars(child), "forward", *self._keep_code(type(child)))
        if child._modules:
            self.keep(vars(child), "_modules")
        if "__call__" not in vars(type(child)):
            self._uncallable.append(type(child))
        self._states.append(vars(child))
        self.skipped.append(child)
        self._skipped_classes.append(type(child))
        self._places.append((parent._modules, name))
        return child

    def include(self, other: "Guard", module: nn.Module) -> None:
        """Takes over the checks of the guard that serves a skipped ``module``."""
        if self._has_visited(module, None):
            return
        for _, name, value in other._own.rows:
            self._entries.add(vars(module), name, value)
        for kept in ("_entries", "_globals", "_attributes"):
            for row in getattr(other, kept).rows:
                getattr(self, kept).add(*row)
        for name, column in vars(other).items():
            if isinstance(column, list):
                getattr(self, name).extend(column)

    def around(self, module: nn.Module, wrappers: Mapping[str, nn.Module]) -> "Guard":
        """The same checks, once each of these children is the ``base_layer`` of a skipped wrapper."""

        def moved(table: dict[str, Any], name: str) -> tuple[dict[str, Any], str]:
            is_wrapped = table is module._modules and name in wrappers
            return (wrappers[name]._modules, "base_layer") if is_wrapped else (table, name)

        guard = Guard.__new__(Guard)
        for name, value in vars(self).items():
            if not isinstance(getattr(Guard, name, None), cached_property):
                setattr(guard, name, _Kept(value.rows) if isinstance(value, _Kept) else copy.copy(value))
        guard._entries = _Kept([(*moved(table, name), value) for table, name, value in self._entries.rows])
        guard._places = [moved(*place) for place in self._places]
        guard._visited.clear()
        for name in wrappers:
            guard.skip(module, name)
        return guard

    def _has_visited(self, module: nn.Module, name: str | None) -> bool:
        count = len(self._visited)
        self._visited.add((id(module), name))
        return len(self._visited) == count

    def holds(self, module: nn.Module) -> bool:
        if is_dynamo_compiling():
            # The compiler traces these loops, and so makes each check a guard of its graph.
            return self.obstacle(module) is None
        if not self._states:
            return type(module) is self._class and checks_pass(self._leaf_checks, module.__dict__)
        return self._modules_hold(module) and self._code_holds() and not self._changed_value()

    def _modules_hold(self, module: nn.Module) -> bool:
        if type(module) is not self._class:
            return False
        checks, with_no_hooks = self._module_checks
        if checks_pass(with_no_hooks, module.__dict__):
            return not (self._states and torch.is_grad_enabled() and self._is_hooked())
        return checks_pass(checks, module.__dict__) and not self._is_hooked()

    def _changed_value(self) -> str | None:
        for table, name, value in self._values:
            if table.get(name) != value:
                return name
        return None

    def _code_holds(self) -> bool:
        return checks_pass(self._code_checks, {}) and not any(
            map(contains, self._classes, repeat("__call__"))
        )

    # Made on first use, when the replacement has said all that it relies on.
    @cached_property
    def _module_checks(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        rows = (*self._own.rows, *self._entries.rows)
        checks: list[Any] = [(table, name, None, value) for table, name, value in rows]
        checks += zip(self._tables, self._parameters, self._traits, self._expected, strict=True)
        checks += [
            (*place, type, kind) for place, kind in zip(self._places, self._skipped_classes, strict=True)
        ]
        hooks = [(state, name, bool, state[name]) for state in self._states for name in _FORWARD_HOOKS]
        hooks += [
            (vars(global_hooks), "_global" + name, bool, None) for name in _FORWARD_HOOKS if self._states
        ]
        return tuple(chain(*checks)), tuple(chain(*checks, *hooks))

    @cached_property
    def _classes(self) -> list[Mapping[str, Any]]:
        return [vars(kind) for kind in dict.fromkeys(self._uncallable)]

    @cached_property
    def _leaf_checks(self) -> tuple[Any, ...]:
        return self._module_checks[0] + self._code_checks

    @cached_property
    def _code_checks(self) -> tuple[Any, ...]:
        checks: list[Any] = [(scope, name, None, value) for scope, name, value in self._globals.rows]
        checks += [({name: owner}, name, name, value) for owner, name, value in self._attributes.rows]
        return tuple(chain(*checks))

    def obstacle(self, module: nn.Module) -> str | None:
        """What has changed, if anything has."""
        for one, kind in zip([module, *self.skipped], [self._class, *self._skipped_classes], strict=True):
            if type(one) is not kind:
                return f"a {kind.__name__} has become another class"
        for table, name, trait, expected in zip(
            self._tables, self._parameters, self._traits, self._expected, strict=True
        ):
            if getattr(table.get(name), trait, None) is not expected:
                return f"a parameter named {name} was replaced or converted"
        for _, name, value in self._own.rows:
            if module.__dict__.get(name) is not value:
                return _TRAINING if name == "training" else f"its {name} was replaced"
        for table, name, value in [*self._entries.rows, *self._globals.rows]:
            # The compiler does not keep a tuple's identity.
            is_equal = type(value) is tuple and is_dynamo_compiling() and table.get(name) == value
            if not is_equal and table.get(name) is not value:
                return _TRAINING if name == "training" else f"the {name} that it relies on was replaced"
        for owner, name, value in self._attributes.rows:
            if getattr(owner, name, None) is not value:
                return f"the {name} that it relies on was replaced"
        if any("__call__" in vars(kind) for kind in self._uncallable):
            return "the __call__ that it relies on was replaced"
        if changed := self._changed_value():
            return f"the {changed} that it relies on was changed"
        return HOOKED if self._states and self._is_hooked() else None

    def _is_hooked(self) -> bool:
        backward = torch.is_grad_enabled()
        if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
            return True
        if backward and (global_hooks._global_backward_hooks or global_hooks._global_backward_pre_hooks):
            return True
        for name in _FORWARD_HOOKS + _BACKWARD_HOOKS if backward else _FORWARD_HOOKS:
            for hooks in filter(None, map(dict.get, self._states, repeat(name))):
                if is_dynamo_compiling() or not all(map(_is_idle, hooks.values())):
                    return True
        return False

    def trainable(self, packed_only: bool = False) -> bool:
        """Whether one of the parameters wants a gradient."""
        for table, name, trait in zip(self._tables, self._parameters, self._traits, strict=True):
            parameter: Tensor = table[name]
            if (trait == "place" or not packed_only) and parameter.requires_grad:
                return True
        return False


def _is_idle(hook: Any) -> bool:
    """transformers leaves its hooks for ``output_hidden_states`` and the like in place after the call."""
    if getattr(hook, "__globals__", None) is not vars(output_capturing):
        return False
    recorded = output_capturing._active_collector.get()
    return (
        not recorded or hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents not in recorded
    )
