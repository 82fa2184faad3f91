"""Checks, before each call, that a replacement still means what the modules that it skips would do."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from operator import contains, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks
from transformers.utils import output_capturing

from .recognition import bindings
from .weights import matrix_of

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


class _Columns:
    """Things that must remain the same objects, as lists that ``map`` checks with no Python for each."""

    def __init__(self) -> None:
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.values: list[Any] = []
        self._seen: set[tuple[int, str]] = set()

    def add(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            self.owners.append(owner)
            self.names.append(name)
            self.values.append(value)

    def rows(self) -> Iterator[tuple[Any, str, Any]]:
        return zip(self.owners, self.names, self.values, strict=True)


class Guard:
    """It holds neither the module that it serves nor a weight, so each is freed as soon as in stock."""

    def __init__(self, module: nn.Module) -> None:
        self.skipped: list[nn.Module] = []
        self._class = type(module)
        # Entries of the module's own ``__dict__``, of other dictionaries, and attributes of other objects.
        self._own, self._entries, self._attributes = _Columns(), _Columns(), _Columns()
        # For each parameter: its table, its name, and an attribute that it must have with that value.
        self._tables: list[dict[str, Any]] = []
        self._parameters: list[str] = []
        self._traits: list[str] = []
        self._expected: list[Any] = []
        # The ``__dict__`` of each module that is skipped.
        self._states: list[dict[str, Any]] = []
        # And that of its class, which must not get a ``__call__``.
        self._classes: list[Mapping[str, Any]] = []
        self.keep_own(module, "_modules", "_parameters", *self._keep_code(type(module)))

    def keep(self, table: dict[str, Any], *keys: str) -> None:
        """Each entry must remain the same object, or remain absent."""
        for key in keys:
            self._entries.add(table, key, table.get(key))

    def keep_own(self, module: nn.Module, *names: str) -> None:
        """Likewise for attributes of the module that the guard serves."""
        for name in names:
            self._own.add(None, name, vars(module).get(name))

    def keep_attribute(self, owner: Any, name: str) -> None:
        self._attributes.add(owner, name, getattr(owner, name, None))

    def keep_parameter(self, owner: nn.Module, name: str) -> None:
        """A packed parameter must keep its place. A plain one, read on each call, its class and dtype."""
        parameter = owner._parameters.get(name)
        for trait in ("place",) if matrix_of(parameter) else ("__class__", "dtype"):
            self._tables.append(owner._parameters)
            self._parameters.append(name)
            self._traits.append(trait)
            self._expected.append(getattr(parameter, trait, None))

    def _keep_code(self, owner: type[nn.Module]) -> list[str]:
        """Nothing that ``forward`` runs may be patched. Returns the methods that an instance could hide."""
        methods = []
        for scope, name in bindings(owner):
            if isinstance(scope, dict):
                self.keep(scope, name)
            else:
                self.keep_attribute(scope, name)
                methods += [name] if scope is owner and name != "forward" else []
        return methods

    def skip(self, parent: nn.Module, name: str) -> Any:
        """A child is not called. Returns the child."""
        child: Any = parent._modules[name]
        self.keep(parent._modules, name)
        self.keep(vars(child), "forward", "_modules", "_parameters", *self._keep_code(type(child)))
        self.keep_attribute(child, "__class__")
        if "__call__" not in vars(type(child)):
            self._classes.append(vars(type(child)))
        self._states.append(vars(child))
        self.skipped.append(child)
        return child

    def include(self, other: "Guard", module: nn.Module) -> None:
        """Takes over the checks of the guard that serves a skipped ``module``."""
        for _, name, value in other._own.rows():
            self._entries.add(vars(module), name, value)
        for row in other._entries.rows():
            self._entries.add(*row)
        for row in other._attributes.rows():
            self._attributes.add(*row)
        for column in ("skipped", "_tables", "_parameters", "_traits", "_expected", "_states", "_classes"):
            getattr(self, column).extend(getattr(other, column))

    def holds(self, module: nn.Module) -> bool:
        if is_dynamo_compiling():
            # The compiler traces these loops, and so makes each check a guard of its graph.
            return self.obstacle(module) is None
        own, entries, attributes, none = self._own, self._entries, self._attributes, repeat(None)
        parameters = map(dict.get, self._tables, self._parameters)
        return (
            type(module) is self._class
            and all(map(is_, map(getattr, parameters, self._traits, none), self._expected))
            and all(map(is_, map(vars(module).get, own.names), own.values))
            and all(map(is_, map(dict.get, entries.owners, entries.names), entries.values))
            and all(map(is_, map(getattr, attributes.owners, attributes.names, none), attributes.values))
            and not (self._states and self._is_hooked())
        )

    def obstacle(self, module: nn.Module) -> str | None:
        """What has changed, if anything has."""
        if type(module) is not self._class:
            return "its class has changed"
        for table, name, trait, expected in zip(
            self._tables, self._parameters, self._traits, self._expected, strict=True
        ):
            if getattr(table.get(name), trait, None) is not expected:
                return f"a parameter named {name} was replaced or converted"
        for _, name, value in self._own.rows():
            if module.__dict__.get(name) is not value:
                return f"its {name} was replaced"
        for table, name, value in self._entries.rows():
            if table.get(name) is not value:
                return f"the {name} that it relies on was replaced"
        for owner, name, value in self._attributes.rows():
            if getattr(owner, name, None) is not value:
                return f"the {name} that it relies on was replaced"
        return "a module inside it has a hook" if self._states and self._is_hooked() else None

    def _is_hooked(self) -> bool:
        backward = torch.is_grad_enabled()
        if any(map(contains, self._classes, repeat("__call__"))):
            return True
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
            parameter: Tensor | None = table[name]
            if parameter is not None and (trait == "place" or not packed_only) and parameter.requires_grad:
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
