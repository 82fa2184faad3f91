"""The functions and classes of `opwright` and `opwright.cann`, and the schemas of the torch operators."""

import dataclasses
import inspect
import sys

from products import ROOT


def function(name, callable_):
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(callable_).parameters.values()
    ]
    yield f"{name}{inspect.Signature([each for each in parameters if each.default is each.empty])}"
    for at, each in enumerate(parameters):
        if each.default is not each.empty:
            yield f"{name} {'keyword' if each.kind is each.KEYWORD_ONLY else f'argument {at}'}: {each}"


def members(name, kind):
    yield f"class {name}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        return
    for member in vars(kind):
        if not member.startswith("_") or member in (
            "__enter__",
            "__exit__",
            "__dlpack__",
            "__dlpack_device__",
        ):
            value = getattr(kind, member)
            yield from function(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def schema(name, operator):
    yield f"{name} gives ({', '.join(str(result.type) for result in operator.returns)})"
    yield f"{name}({', '.join(each.name for each in operator.arguments if not each.has_default_value())})"
    for at, each in enumerate(operator.arguments):
        default = f"={each.default_value!r}" if each.has_default_value() else ""
        yield f"{name} argument {at}: {each.type}{'!' * each.is_write} {each.name}{default}"


def items():
    sys.path.insert(0, str(ROOT / "ffi/python"))
    import torch

    import opwright

    for name in opwright.__all__:
        value = getattr(opwright, name)
        if inspect.isclass(value):
            yield from members(f"opwright.{name}", value)
        elif not inspect.ismodule(value):
            yield from function(f"opwright.{name}", value)
        if hasattr(torch.ops.opwright, name):
            yield from schema(f"torch.ops.opwright.{name}", getattr(torch.ops.opwright, name).default._schema)
    for name, value in inspect.getmembers(opwright.cann, inspect.isfunction):
        yield from function(f"opwright.cann.{name}", value)
