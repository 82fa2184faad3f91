"""Each definition's own sample arguments, so that a new operator joins these tests by itself."""

import os

import torch

import opwright
from opwright._native import OPERATORS, Handle
from opwright._schemas import SCHEMAS

# A barrier has no tensor for these tests to look at.
NAMES = [name for name in SCHEMAS if name != "barrier"]
ALONE = opwright.Group.local(f"samples {os.getpid()}", 0, 1)


def samples(name, dtype="float32", convert=torch.from_dlpack):
    def own(arg):
        if isinstance(arg, list):
            return [own(item) for item in arg]
        if isinstance(arg, Handle):
            return ALONE
        return convert(arg) if isinstance(arg, opwright.Array) else arg

    return [tuple(map(own, case)) for case in OPERATORS[name].samples(dtype, 7)]


def substantial(name, count):
    """The first and the last cases in which no tensor is empty, and some evenly between."""
    cases = [c for c in samples(name) if all(a.numel() > 1 for a in c if isinstance(a, torch.Tensor))]
    return [cases[i * (len(cases) - 1) // (count - 1)] for i in range(count)]


def for_torch(args):
    """As the torch operator takes them."""
    return tuple(arg.key if arg is ALONE else arg for arg in args)


def fresh(name, args):
    """The arguments with copies of those that are updated in place, for a call that is to be repeated."""
    roles = [role for _, role in OPERATORS[name].parameters]
    is_written = [role == "written" and arg is not None for role, arg in zip(roles, args, strict=True)]
    return [arg.clone() if written else arg for arg, written in zip(args, is_written, strict=True)]


def as_tuple(result):
    return result if isinstance(result, tuple) else () if result is None else (result,)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
