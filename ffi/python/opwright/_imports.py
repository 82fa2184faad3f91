"""Runs code when another package is imported, so that the order of imports never matters."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Calls ``action`` as soon as the module ``name`` is loaded, which may be now. Imports nothing."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def too_old(package: ModuleType, oldest: tuple[int, int]) -> str | None:
    """What to tell the user, if the package is older than this release."""
    if tuple(map(int, package.__version__.split(".")[:2])) >= oldest:
        return None
    return f"opwright needs {package.__name__} {oldest[0]}.{oldest[1]} or later, found {package.__version__}"


class _Watcher(MetaPathFinder):
    """Stays in place after a search, since libraries look for torch without importing it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.listening = name, action, True

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self.name or not self.listening:
            return None
        self.listening = False
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.listening = True
        if spec is not None and spec.loader is not None:
            spec.loader = _Notifier(spec.loader, self)
        return spec


class _Notifier(Loader):
    def __init__(self, loader: Loader, watcher: _Watcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        if self.watcher.listening:
            self.watcher.listening = False
            self.watcher.action()
