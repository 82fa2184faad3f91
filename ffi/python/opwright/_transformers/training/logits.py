"""Logits that are computed only if something but a cross-entropy asks for them.

A model's own ``forward`` still makes its loss. It may scale and cap the logits, and then hands them to
``cross_entropy``, which becomes `linear_cross_entropy`. Any other use gets them whole, with a gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ... import _operators as ops
from .products import Frozen, Update, product

_output_layer: ContextVar[nn.Module | None] = ContextVar("opwright's deferred output layer", default=None)
# The logits that exist at once under an adapter, whose gradient needs them a second time.
_MOST_LOGITS = 1 << 23
_QUESTIONS = frozenset(
    {"device", "dim", "dtype", "is_floating_point", "ndim", "numel", "requires_grad", "shape", "size"}
)


@contextmanager
def deferring(output_layer: nn.Module | None) -> Iterator[None]:
    token = _output_layer.set(output_layer)
    try:
        yield
    finally:
        _output_layer.reset(token)


def is_deferred(layer: nn.Module) -> bool:
    return _output_layer.get() is layer


def defer(x: Tensor, weight: Frozen, updates: Sequence[Update], bias: Tensor | None) -> Any:
    """What `product` would return, for a whole weight. An optimiser's later step does not change it."""
    rows = x.flatten(0, -2)
    hidden, b = rows[:, :0], None
    if updates:
        with torch.autocast("cpu", enabled=False):
            inputs = (functional.dropout(rows.float(), one.dropout) for one in updates)
            hidden = torch.cat([own @ one.a.float().T for own, one in zip(inputs, updates, strict=True)], 1)
        b = torch.cat([one.b.float() * one.scale for one in updates], 1)
    source = _Source(rows, weight, None if bias is None else bias.clone(), hidden, b, x.dtype)
    source.versions += rows._version, weight.operand._version
    return Logits.of(source, (*x.shape[:-1], weight.stop))


@dataclass(eq=False)
class _Source:
    """``softcap * tanh(scale * (x @ weight^T + bias + hidden @ b^T) / softcap)``, shared by views."""

    x: Tensor
    weight: Frozen
    bias: Tensor | None
    hidden: Tensor
    b: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    softcap: float | None = None
    versions: list[int] = field(default_factory=list)
    whole: Tensor | None = None
    """Once it has been computed, it may have been written to."""

    def computed(self) -> Tensor:
        if self.whole is None:
            self._require_unchanged()
            with torch.inference_mode(False), torch.enable_grad():
                self.whole = self._logits(self.x, self.hidden).to(self.dtype)
        return self.whole

    def _require_unchanged(self) -> None:
        if self.versions != [self.x._version, self.weight.operand._version]:
            raise RuntimeError(
                "the output layer or its input was written to before these logits were read; read them first"
            )

    def _logits(self, x: Tensor, hidden: Tensor) -> Any:
        logits = product(x, [self.weight], bias=self.bias)
        if self.b is not None:
            logits = logits + ops.linear(hidden, self.b)
        if self.softcap is not None:
            return (logits * (self.scale / self.softcap)).tanh() * self.softcap
        return logits if self.scale == 1 else logits * self.scale

    def total_loss(self, tokens: Tensor, targets: Tensor) -> Any:
        self._require_unchanged()
        x = self.x.index_select(0, tokens)
        if self.b is None:
            int16 = self.weight.is_coarse(x.dtype)
            return ops.linear_cross_entropy(
                x, self.weight.operand, targets, self.bias, self.scale, self.softcap, int16
            ).sum()

        def loss(x: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
            return functional.cross_entropy(self._logits(x, hidden).float(), targets, reduction="sum")

        count = max(_MOST_LOGITS // self.weight.stop, 32)
        chunks = zip(*(one.split(count) for one in (x, self.hidden[tokens], targets)), strict=True)
        return sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks)


class Logits(Tensor):
    """It has no storage."""

    source: _Source
    __dlpack_c_exchange_api__ = None

    @staticmethod
    def of(source: _Source, shape: Sequence[int]) -> Any:
        return _Unseen.apply(source, shape, source.x, source.bias, source.hidden, source.b)

    def computed(self) -> Tensor:
        return self.source.computed().view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _QUESTIONS and func.__name__ != "requires_grad_":
                return func(*args, **kwargs)
            subject = args[0] if args else None
            # An operation in place has one underscore at its end, or begins with `__i`.
            is_pure = func.__name__ in (name, f"__{name}__")
            if (
                isinstance(subject, cls)
                and subject.source.whole is None
                and is_pure
                and torch.is_grad_enabled()
            ):
                result = subject._without_computing(name, args[1:], kwargs)
                if result is not None:
                    return result
            args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda one: one.computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_computing(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        source = self.source
        if name == "cross_entropy":
            return self._cross_entropy(*args, **kwargs)
        if kwargs:
            return None
        if name == "float":
            return (
                self
                if self.dtype is torch.float32
                else self.of(replace(source, dtype=torch.float32), self.shape)
            )
        if name in ("view", "reshape") and all(type(one) is int for one in args):
            shape = torch.empty(self.shape, device="meta").view(*args).shape
            return self.of(source, shape) if shape[-1:] == self.shape[-1:] else None
        if name == "tanh" and source.softcap is None:
            return self.of(replace(source, softcap=1.0), self.shape)
        if name in ("mul", "div", "truediv") and type(args[0]) in (int, float) and args[0] > 0:
            factor = args[0] if name == "mul" else 1 / args[0]
            softcap = source.softcap and source.softcap * factor
            return self.of(replace(source, scale=source.scale * factor, softcap=softcap), self.shape)
        return None

    def _cross_entropy(
        self, targets: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
    ) -> Any:
        has_options = any(isinstance(one, Tensor) or one not in (None, 0.0) for one in others.values())
        has_words = self.dim() == 2 and targets.shape == self.shape[:1] and targets.dtype is torch.int64
        if has_options or not has_words or reduction == "none":
            return None
        # The rows of a prompt or of padding are not multiplied at all.
        tokens = (targets != ignore_index).nonzero()[:, 0]
        targets = targets[tokens]
        if not len(tokens) or not 0 <= targets.min() <= targets.max() < self.shape[1]:
            return None
        total = self.source.total_loss(tokens, targets)
        return (total / len(tokens) if reduction == "mean" else total).to(self.dtype)


class _Unseen(torch.autograd.Function):
    """Another autograd function takes the logits as they are. Its gradient must not end there in silence."""

    @staticmethod
    def forward(ctx: Any, source: _Source, shape: Sequence[int], *inputs: Tensor | None) -> Tensor:
        logits = Tensor._make_wrapper_subclass(Logits, shape, dtype=source.dtype, device=source.x.device)
        logits.source = source
        return logits

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> Any:
        raise NotImplementedError(
            "these logits were not computed when an autograd function took them; pass logits.clone()"
        )
