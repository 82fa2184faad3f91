"""The table of rules, and what they share."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Gradients = dict[str, Tensor]


class Pass(NamedTuple):
    given: SimpleNamespace
    """The forward call's arguments, and those of its outputs that the rule keeps."""
    needed: set[str]


class Rule(NamedTuple):
    differentiate: Callable[..., Gradients]
    keeps: tuple[str, ...]
    """The tensors that it reads: parameters by name, and outputs as ``out0`` and ``out1``."""
    takes_none: bool
    """Whether an output that was not used has None for its gradient, and not zeros."""


RULES: dict[str, Rule] = {}
_Function = Callable[..., Gradients]


def rule(name: str, keeps: str = "", takes_none: bool = False) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES[name] = Rule(function, tuple(keeps.split()), takes_none)
        return function

    return register


def by_formula(formula: Callable[..., Any], grad: Any, **inputs: Tensor | None) -> Gradients:
    """For a cheap function: torch computes it again in f32, and differentiates that."""
    widened = {name: one.float() for name, one in inputs.items() if one is not None}
    with torch.autocast("cpu", enabled=False):
        pull_back = torch.func.vjp(lambda given: formula(**given), widened)[1]
        gradients: Gradients = pull_back(grad)[0]
    return gradients
