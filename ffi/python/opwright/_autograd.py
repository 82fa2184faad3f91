"""Ties the backward passes to autograd. A gradient that has no rule is an error, and never zero."""

from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from ._gradients import RULES, Pass

# The same gradients for `torch.func`, which cannot use those that are registered with an operator.
FUNCTIONS: dict[str, Any] = {}


def tensors_in(args: Iterable[Any]) -> Iterator[Tensor]:
    for arg in args:
        for item in arg if isinstance(arg, (tuple, list)) else (arg,):
            if isinstance(item, Tensor):
                yield item


def no_gradient(name: str, of_what: str = "") -> NotImplementedError:
    advice = "call it under torch.no_grad(), or detach what needs no gradient"
    return NotImplementedError(f"opwright.{name} has no gradient{of_what}; {advice}")


def refuse_gradients(name: str, tensors: Iterable[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise no_gradient(name)


def define_missing_gradient(library: Library) -> None:
    """An operator that raises. A compiler traces backward passes that may never run, so the error
    has to be a step of the pass and not of the tracing."""

    def kernel(
        upstream: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, name: str, parameter: str
    ) -> Tensor:
        raise no_gradient(name, f" for {parameter}")

    def fake(upstream: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: str) -> Tensor:
        return upstream[0].new_empty(shape, dtype=dtype)

    library.define(
        "_missing_gradient(Tensor[] upstream, SymInt[] shape, ScalarType dtype, str name, str of) -> Tensor"
    )
    library.impl("_missing_gradient", kernel, "CompositeExplicitAutograd")
    torch.library.register_fake("opwright::_missing_gradient", fake, lib=library)


def define_gradients(library: Library, name: str, overload: Any, is_collective: bool) -> None:
    if is_collective or overload._schema.is_mutable or name in ("pack", "quantize", "quantized_permute"):
        _refuse_at_once(library, name, overload)
        return
    parameters, rule = [argument.name for argument in overload._schema.arguments], RULES.get(name)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.outlines = [[(tensor.shape, tensor.dtype) for tensor in tensors_in((arg,))] for arg in inputs]
        if rule:
            named = dict(zip(parameters, inputs, strict=True))
            ctx.options = {key: arg for key, arg in named.items() if not isinstance(arg, Tensor)}
            named |= {f"out{index}": tensor for index, tensor in enumerate(tensors_in((output,)))}
            ctx.set_materialize_grads(not rule.takes_none)
            ctx.save_for_backward(*(named[key] for key in rule.keeps))

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        found = {}
        if rule:
            given = SimpleNamespace(**ctx.options | dict(zip(rule.keeps, ctx.saved_tensors, strict=True)))
            needed = {key for key, wanted in zip(parameters, ctx.needs_input_grad, strict=False) if wanted}
            found = rule.differentiate(Pass(given, needed), *gradients)

        # If this called itself, its cycle would keep every gradient until the next garbage collection.
        def gradient(key: str, outline: Any) -> Any:
            if key in found:
                return found[key]
            return torch.ops.opwright._missing_gradient(list(tensors_in(gradients)), *outline, name, key)

        return tuple(
            [gradient(key, outline) if one else None for outline, one in zip(outlines, needed, strict=True)]
            if isinstance(needed, list)
            else (gradient(key, outlines[0]) if needed else None)
            for key, outlines, needed in zip(parameters, ctx.outlines, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(overload, backward, setup_context=remember, lib=library)
    members = {
        "forward": staticmethod(lambda *args: overload(*args)),
        "setup_context": staticmethod(remember),
        "backward": staticmethod(backward),
        "generate_vmap_rule": True,
    }
    FUNCTIONS[name] = type(f"opwright_{name}", (torch.autograd.Function,), members)


def _refuse_at_once(library: Library, name: str, overload: Any) -> None:
    """For an operator that writes in place, or whose result is integers, on which no error could wait.

    Likewise for a collective, whose result may need a gradient on other ranks than its input does.
    """
    below_autograd = torch._C._AutoDispatchBelowAutograd

    def kernel(*args: Any) -> Any:
        refuse_gradients(name, tensors_in(args))
        with below_autograd():
            return overload(*args)

    library.impl(name, kernel, "Autograd")
