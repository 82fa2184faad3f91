"""``torch.ops.opwright``: the route for calls that torch has to see."""

from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.dlpack import from_dlpack

from . import _native
from ._gradients import RULES, Pass
from ._schema import Schema
from ._schemas import SCHEMAS

_library = torch.library.Library("opwright", "DEF")


def is_watched() -> bool:
    """Whether a compiler, a tracer or a transform would miss a call that bypassed the dispatcher."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def call(name: str, args: tuple[Any, ...], out: Any) -> Any:
    """``opwright.<name>`` by way of the torch operator."""
    tensors = list(_tensors((*args, out)))
    if name not in SCHEMAS or not tensors:
        _refuse_gradients(name, tensors)
        return _native.OPERATORS[name].run(args, out)

    schema = SCHEMAS[name]
    given = [_as_torch(arg) for arg in args]
    if name in RULES and torch.is_grad_enabled():
        # The backward pass of attention needs the log-sum-exp.
        given = [True if index in schema.flags and arg is False else arg for index, arg in enumerate(given)]
    returned = getattr(torch.ops.opwright, name).default(*given)
    results = [returned] if isinstance(returned, Tensor) else list(returned or ())
    results = [result for result, wanted in zip(results, schema.wanted(args), strict=True) if wanted]
    if out is not None:
        results = _copy_into(name, results, list(out) if isinstance(out, (tuple, list)) else [out])
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _tensors(args: Iterable[Any]) -> Iterator[Tensor]:
    for arg in args:
        for item in arg if isinstance(arg, (tuple, list)) else (arg,):
            if isinstance(item, Tensor):
                yield item


def _as_torch(arg: Any) -> Any:
    foreign = not (is_dynamo_compiling() or isinstance(arg, Tensor)) and hasattr(arg, "__dlpack__")
    return from_dlpack(arg) if foreign else arg


def _copy_into(name: str, results: list[Tensor], outs: list[Any]) -> list[Tensor]:
    if len(outs) != len(results) or not all(isinstance(out, Tensor) for out in outs):
        raise TypeError(f"{name}: out: expected a torch tensor for each of {len(results)} outputs")
    for out, result in zip(outs, results, strict=True):
        if out.dtype != result.dtype:
            raise TypeError(f"{name}: out: expected {result.dtype}, got {out.dtype}")
        if out.shape != result.shape:
            raise ValueError(f"{name}: out: expected the shape {[*result.shape]}, got {[*out.shape]}")
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]


def _no_gradient(name: str, of_what: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"opwright.{name} has no gradient{of_what}; keep it out of what is differentiated"
    )


def _refuse_gradients(name: str, tensors: Iterable[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise _no_gradient(name)


def register() -> None:
    """Lets the extension reach this torch, and defines every operator in it."""
    _native.attach_torch(torch)
    _define_missing_gradient()
    for name, schema in SCHEMAS.items():
        _define(name, schema)


def _define_missing_gradient() -> None:
    """An operator that raises. A compiler traces backward passes that may never run, so the error
    has to be a step of the pass and not of the tracing."""

    def kernel(
        upstream: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, name: str, parameter: str
    ) -> Tensor:
        raise _no_gradient(name, f" for {parameter}")

    def fake(upstream: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: str) -> Tensor:
        return upstream[0].new_empty(shape, dtype=dtype)

    _library.define(
        "_missing_gradient(Tensor[] upstream, SymInt[] shape, ScalarType dtype, str name, str of) -> Tensor"
    )
    _library.impl("_missing_gradient", kernel, "CompositeExplicitAutograd")
    torch.library.register_fake("opwright::_missing_gradient", fake, lib=_library)


def _define(name: str, schema: Schema) -> None:
    _library.define(name + schema.text, tags=(torch.Tag.pt2_compliant_tag,))
    native, overload = _native.OPERATORS[name], getattr(torch.ops.opwright, name).default
    defaults = tuple(argument.default_value for argument in overload._schema.arguments)
    mutates, has_optional_outputs = (
        overload._schema.is_mutable,
        any(flag is not None for flag in schema.flags),
    )

    def with_placeholders(args: tuple[Any, ...], results: Iterable[Tensor]) -> Any:
        """A schema has a fixed number of outputs, so one that was not asked for is an empty tensor."""
        like, remaining = next(_tensors(args)), iter(results)
        every = tuple(next(remaining) if wanted else like.new_empty(0) for wanted in schema.wanted(args))
        return every if len(every) > 1 else every[0] if every else None

    def kernel(*given: Any) -> Any:
        args = given + defaults[len(given) :]
        if forward_ad._current_level >= 0:
            raise _no_gradient(name, " in forward mode")
        if mutates:
            _refuse_gradients(name, _tensors(args))
        result = native.run(args, None)
        return with_placeholders(args, _tensors((result,))) if has_optional_outputs else result

    def fake(*given: Any) -> Any:
        args = given + defaults[len(given) :]
        like = next(_tensors(args))
        sizes = [*args, *(size for tensor in _tensors(args) for size in tensor.shape)]
        if schema.outputs and any(isinstance(size, (torch.SymInt, torch.SymFloat)) for size in sizes):
            outputs = [
                one for one, wanted in zip(schema.outputs(*args), schema.wanted(args), strict=True) if wanted
            ]
        else:
            inferred = native.infer(tuple(map(_outline, args)))
            outputs = [(shape, getattr(torch, dtype)) for shape, dtype in inferred]
        return with_placeholders(args, [like.new_empty(shape, dtype=dtype) for shape, dtype in outputs])

    # For every device, so that the definition is what refuses a tensor that it has no kernel for.
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=_library)
    if not mutates:
        _define_gradients(name, overload)


def _define_gradients(name: str, overload: Any) -> None:
    parameters, rule = [argument.name for argument in overload._schema.arguments], RULES.get(name)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.outlines = [[(tensor.shape, tensor.dtype) for tensor in _tensors((arg,))] for arg in inputs]
        if rule:
            named = dict(zip(parameters, inputs, strict=True))
            ctx.options = {key: arg for key, arg in named.items() if not isinstance(arg, Tensor)}
            named |= {f"out{index}": tensor for index, tensor in enumerate(_tensors((output,)))}
            ctx.save_for_backward(*(named[key] for key in rule.keeps))

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        found = {}
        if rule:
            given = SimpleNamespace(**ctx.options | dict(zip(rule.keeps, ctx.saved_tensors, strict=True)))
            needed = {key for key, wanted in zip(parameters, ctx.needs_input_grad, strict=False) if wanted}
            found = rule.differentiate(Pass(given, needed), *gradients)

        def gradient(key: str, outlines: Any, needed: bool | list[bool]) -> Any:
            if isinstance(needed, list):
                return [gradient(key, outlines[index:], one) for index, one in enumerate(needed)]
            if not needed or key in found:
                return found[key] if needed else None
            return torch.ops.opwright._missing_gradient(list(_tensors(gradients)), *outlines[0], name, key)

        return tuple(map(gradient, parameters, ctx.outlines, ctx.needs_input_grad))

    torch.library.register_autograd(overload, backward, setup_context=remember, lib=_library)


def _outline(arg: Any) -> Any:
    """An argument as ``Operator.infer`` takes it. A symbolic size becomes a guard on its value."""
    if isinstance(arg, Tensor):
        return [int(size) for size in arg.shape], str(arg.dtype).removeprefix("torch.")
    return [_outline(item) for item in arg] if isinstance(arg, list) else arg
