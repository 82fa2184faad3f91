"""What every replacement of a ``forward`` has in common."""

import inspect
import weakref
from functools import partial
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from . import copies
from .guard import Guard
from .invariance import invariant_kind, is_invariant
from .packer import Packer

# On a module: why it stays on torch.
REASON = "_opwright_reason"


class Replacement:
    """A module's ``forward`` on opwright. The module keeps its class, its children and its names.

    A replacement skips children and reads weights in their packed form, so each call first makes sure that
    none of them has been swapped or hooked since. If one has, the module's own ``forward`` runs.
    """

    kind: ClassVar[str]
    """What the report calls a module that `resembles` this."""
    summary: str
    """What runs, for the report."""

    def __init__(self, module: Any, dtype: torch.dtype, on_cpu: bool | None = None) -> None:
        # The module holds this, and a cycle would keep its weights until the collector ran.
        self._module = weakref.ref(module)
        self.dtype = dtype
        self.on_cpu: bool = next(module.parameters()).is_cpu if on_cpu is None else on_cpu
        self.device_type = "cpu" if self.on_cpu else "cuda"
        self.guard = Guard(module)

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("the module of this forward has been deleted; keep the module itself")
        return module

    # Libraries that wrap a ``forward`` take it for a bound method, and bind its function anew.
    @property
    def __self__(self) -> Any:
        return self.module

    @property
    def __func__(self) -> Any:
        return type(self.module).forward

    __name__ = "forward"

    @property
    def __code__(self) -> Any:
        return self.__func__.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self.module))

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        """Whether the module is worth examining."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> "Replacement":
        """Examines a module and packs its weights, or raises `Unrecognised` having changed nothing."""
        raise NotImplementedError

    def install(self) -> None:
        module = self.module
        if is_invariant(module):
            self.__class__ = invariant_kind(self.__class__)  # type: ignore[arg-type]
        vars(module).update(forward=self, __reduce_ex__=copies.Reducer(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def obstacle(self) -> str | None:
        """Why the module's own ``forward`` would run in its place, if it would."""
        moved = not any(
            weight.is_cpu if self.on_cpu else weight.is_cuda for weight in self.module.parameters()
        )
        return "its weights were moved" if moved else self.guard.obstacle(self.module)

    def autocasts(self) -> bool:
        """Whether the module's own products would come out in another dtype."""
        device = self.device_type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is not self.dtype

    def takes(self, x: Any) -> bool:
        """Whether the replacement means the same as the module, for this input and at this moment."""
        return isinstance(x, Tensor) and x.dtype is self.dtype and not self.autocasts() and self.reaches(x)

    def reaches(self, x: Tensor) -> bool:
        """As `takes`, whatever the dtypes.

        If the input needs no gradient, a backward pass stops short of the kernels, and no error would say
        that their weights went without one. In training mode, a packed weight gets its gradient from torch.
        """
        module = self.module
        if not ((x.is_cpu if self.on_cpu else x.is_cuda) and self.guard.holds(module)):
            return False
        if not torch.is_grad_enabled() or (x.requires_grad and not module.training):
            return True
        return not self.guard.trainable(packed_only=x.requires_grad)

    def fenced(self, result: Tensor) -> Any:
        """A packed weight cannot get a gradient. If one wants it, a backward pass raises here."""
        recorded = result.requires_grad and self.guard.trainable(packed_only=True)
        return _Fence.apply(result) if recorded else result

    def __reduce__(self) -> Any:
        """Reached only where something else has kept it, as a wrapper does. Its copy is the stock one."""
        return partial, (type(self.module).forward, self.module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format 1 hold replacements whole. Their modules are recognised anew."""
        copies.recognise_when_restored(state["module"], stale=self)


class _Fence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> Any:
        why = "a packed weight in eval mode (freeze it with requires_grad_(False), or call model.train())"
        return torch.ops.opwright._missing_gradient(grad, grad[0].shape, grad[0].dtype, "accelerate", why)


def replacement_of(module: nn.Module | None) -> Replacement | None:
    own = vars(module).get("forward") if module is not None else None
    return own if isinstance(own, Replacement) and own._module() is module else None
