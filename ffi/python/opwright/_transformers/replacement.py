"""What every replacement of a ``forward`` has in common."""

from collections.abc import Iterable
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from .compiling import settled_when_compiling
from .weights import PackedWeight, Packer


class Guard:
    """What must stay as it is for a shortcut to mean the same as the modules that it skips."""

    def __init__(self) -> None:
        self.skipped: list[nn.Module] = []
        self.weights: list[Tensor] = []
        # Three columns and no rows, so that `holds` runs no Python for each entry.
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._hooks: list[Any] = []

    def keep(self, table: dict[str, Any], key: str) -> None:
        """An entry must remain the same object, or remain absent."""
        self._tables.append(table)
        self._keys.append(key)
        self._values.append(table.get(key))

    def keep_parameter(self, owner: nn.Module, name: str) -> None:
        """A parameter is read from elsewhere."""
        self.keep(owner._parameters, name)
        if (weight := owner._parameters[name]) is not None:
            self.weights.append(weight)
        if isinstance(weight, PackedWeight):
            self.keep(weight.matrix.state, "abandoned")

    def skip(self, parent: nn.Module, name: str) -> Any:
        """A child is not called. Returns the child."""
        child: Any = parent._modules[name]
        self.keep(parent._modules, name)
        self.keep(vars(child), "forward")
        self._hooks += (child._forward_hooks, child._forward_pre_hooks)
        self.skipped.append(child)
        return child

    def include(self, others: Iterable["Guard"]) -> None:
        for other in others:
            for name, column in vars(other).items():
                getattr(self, name).extend(column)

    def holds(self) -> bool:
        if self._hooks and (
            any(self._hooks) or global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks
        ):
            return False
        return all(map(is_, map(dict.get, self._tables, self._keys), self._values))


class Replacement:
    """A module's ``forward`` on opwright. The module keeps its class, its children and its names.

    A replacement skips children and holds weights in its own form, so each call first makes sure that
    none of them has been swapped or hooked since. If one has, the module's own ``forward`` runs.
    """

    kind: ClassVar[str]
    """What the report calls a module that `resembles` this."""
    summary: str
    """What runs, for the report."""

    def __init__(self, module: Any, dtype: torch.dtype, on_cpu: bool | None = None) -> None:
        self.module = module
        self.dtype = dtype
        self.on_cpu: bool = next(module.parameters()).is_cpu if on_cpu is None else on_cpu
        self.guard = Guard()

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        """Whether the module is worth examining."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> "Replacement":
        """Examines a module and packs its weights, or raises `Unrecognised` having changed nothing."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def is_intact(self) -> bool:
        """Whether it would run, rather than the module's own ``forward``."""
        return self.guard.holds() and any(
            weight.dtype is self.dtype and (weight.is_cpu if self.on_cpu else weight.is_cuda)
            for weight in self.module.parameters()
        )

    def takes(self, x: Any) -> bool:
        """Whether the replacement means the same as the module, for this input and at this moment."""
        return (
            isinstance(x, Tensor)
            and x.dtype is self.dtype
            and (x.is_cpu if self.on_cpu else x.is_cuda)
            and _may_run(self.guard, torch.is_grad_enabled() and not x.requires_grad)
        )

    def fenced(self, result: Tensor) -> Any:
        """A packed weight cannot get a gradient. If one wants it, a backward pass raises here."""
        recorded = result.requires_grad and _trains_packed(self.guard)
        return _Fence.apply(result) if recorded else result


class _Fence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> Any:
        why = "a packed weight (freeze it with requires_grad_(False))"
        return torch.ops.opwright._missing_gradient(grad, grad[0].shape, grad[0].dtype, "accelerate", why)


@settled_when_compiling
def _trains_packed(guard: Guard) -> bool:
    return any(isinstance(weight, PackedWeight) and weight.requires_grad for weight in guard.weights)


@settled_when_compiling
def _may_run(guard: Guard, unrecorded: bool) -> bool:
    """``unrecorded``: a backward pass would stop short of the kernels, so no error would say that
    their weights went without gradients."""
    return guard.holds() and not (unrecorded and any(weight.requires_grad for weight in guard.weights))


def replacement_of(module: nn.Module | None) -> Replacement | None:
    own = vars(module).get("forward") if module is not None else None
    return own if isinstance(own, Replacement) else None
