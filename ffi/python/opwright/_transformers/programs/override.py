"""A method that only the accelerated models of a class have."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any


@dataclass(frozen=True)
class Override:
    """To the class and its other models it is the inherited method.

    An attribute of the model would either be a cycle, which keeps the weights until the collector runs, or
    not keep the model alive in ``load().generate(...)``.
    """

    kind: Any
    name: str
    method: Callable[..., Any]
    applies: Callable[[Any], bool]

    @classmethod
    def install(
        cls, kind: Any, name: str, method: Callable[..., Any], applies: Callable[[Any], bool]
    ) -> None:
        """Unless the class itself defines the method."""
        if name not in vars(kind):
            setattr(kind, name, cls(kind, name, method, applies))

    def __get__(self, model: Any, owner: Any = None) -> Any:
        if type(model) is self.kind and self.applies(model):
            return MethodType(self.method, model)
        return getattr(super(self.kind, owner if model is None else model), self.name)
