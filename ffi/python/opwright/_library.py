"""Defines ``torch.ops.opwright``."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from . import _native
from ._autograd import define_gradients, define_missing_gradient, no_gradient, tensors_in
from ._collective import group_of
from ._schema import Schema
from ._schemas import SCHEMAS

_library = torch.library.Library("opwright", "DEF")


def register() -> None:
    """Lets the extension reach this torch, and defines every operator in it."""
    _native.attach_torch(torch)
    define_missing_gradient(_library)
    for name, schema in SCHEMAS.items():
        _define(name, schema)


def _define(name: str, schema: Schema) -> None:
    _library.define(name + schema.text, tags=(torch.Tag.pt2_compliant_tag,))
    native, overload = _native.OPERATORS[name], getattr(torch.ops.opwright, name).default
    defaults = tuple(argument.default_value for argument in overload._schema.arguments)
    symbolic = _embedding_outputs if name == "embedding" else schema.outputs
    has_optional_outputs = any(flag is not None for flag in schema.flags)
    group_index = next((index for index, (_, role) in enumerate(native.parameters) if role == "group"), None)

    def complete(given: tuple[Any, ...]) -> tuple[Any, ...]:
        # Tangents are out of sight by now, and a result without one would count as a constant.
        if forward_ad._current_level >= 0:
            raise no_gradient(name, " in forward mode")
        args = given + defaults[len(given) :]
        if group_index is None:
            return args
        return (*args[:group_index], group_of(name, args[group_index]), *args[group_index + 1 :])

    def with_placeholders(args: tuple[Any, ...], results: Iterable[Tensor]) -> Any:
        """A schema has a fixed number of outputs, so one that was not asked for is an empty tensor."""
        like, remaining = next(tensors_in(args)), iter(results)
        every = tuple(next(remaining) if wanted else like.new_empty(0) for wanted in schema.wanted(args))
        return every if len(every) > 1 else every[0] if every else None

    run = native.run_as_kernel
    if group_index is not None:
        run = lambda args: _native.call_collective(lambda *args: native.run_as_kernel(args), args, {})  # noqa: E731
        # All ranks must make the same calls in the same order, so no compiler may drop or move one.
        _library._register_effectful_op(overload, EffectType.ORDERED)

    def kernel(*given: Any) -> Any:
        args = complete(given)
        result = run(args)
        return with_placeholders(args, tensors_in((result,))) if has_optional_outputs else result

    def fake(*given: Any) -> Any:
        args = complete(given)
        if (like := next(tensors_in(args), None)) is None:
            return None
        sizes = [*args, *(size for tensor in tensors_in(args) for size in tensor.shape)]
        if symbolic and any(isinstance(size, (torch.SymInt, torch.SymFloat)) for size in sizes):
            pairs = zip(symbolic(*args), schema.wanted(args), strict=True)
            outputs = [one for one, wanted in pairs if wanted]
        else:
            inferred = native.infer(tuple(map(_outline, args)))
            outputs = [(shape, getattr(torch, dtype)) for shape, dtype in inferred]
        return with_placeholders(args, [like.new_empty(shape, dtype=dtype) for shape, dtype in outputs])

    # For every device, so that the definition is what refuses a tensor that it has no kernel for.
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=_library)
    define_gradients(_library, name, overload, is_collective=group_index is not None)


def _embedding_outputs(
    ids: Tensor, weight: Tensor, dtype: str | None
) -> list[tuple[Sequence[Any], torch.dtype]]:
    """Only the definition can read a packed table's shape. It is asked about one id, so that the sizes of
    ``ids`` stay symbols."""
    one_id = _outline(ids.new_empty([1] * ids.dim()))
    [(shape, name)] = _native.OPERATORS["embedding"].infer((one_id, _outline(weight), dtype))
    return [([*ids.shape, shape[-1]], getattr(torch, name))]


def _outline(arg: Any) -> Any:
    """An argument as ``Operator.infer`` takes it. A symbolic size becomes a guard on its value."""
    if isinstance(arg, Tensor):
        return [int(size) for size in arg.shape], str(arg.dtype).removeprefix("torch.")
    return [_outline(item) for item in arg] if isinstance(arg, list) else arg
