"""Tells activations apart by what they compute: transformers has several classes for each."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from .compiling import settled_when_compiling
from .recognition import attempt

_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": torch.ops.aten.gelu,
    "gelu_tanh": lambda x: torch.ops.aten.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: torch.relu(x).square(),
}

# With the code and the settings that each was identified under.
_names: WeakKeyDictionary[Any, tuple[Any, str | None]] = WeakKeyDictionary()


@settled_when_compiling
def activation_name(function: Any) -> str | None:
    """opwright's name for a module or function, if it is an activation that the kernels have."""
    state = None
    if isinstance(function, torch.nn.Module):
        code = [vars(functional).get(name) for name in _FORMULAS]
        state = type(function).forward, code, [id(vars(function)[name]) for name in settings(function)]
    known = _names.get(function)
    if known is None or known[0] != state:
        known = _names[function] = state, _identify(function)
    return known[1]


def settings(activation: torch.nn.Module) -> list[str]:
    """The attributes that its result may depend on."""
    return [name for name in vars(activation) if not name.startswith("_") and name != "training"]


def _identify(function: Any) -> str | None:
    # One that learns may equal another today and differ tomorrow.
    if isinstance(function, torch.nn.Module) and function.state_dict():
        return None
    # Out to 1e6, so that a clipped variant shows itself.
    magnitudes = torch.logspace(-3, 6, 256, dtype=torch.float64, device="cpu")
    x = torch.stack([-magnitudes, magnitudes])
    # Its hooks are not for these numbers.
    if not isinstance(y := attempt(getattr(function, "forward", function), x.clone()), Tensor):
        return None
    alike = (name for name, formula in _FORMULAS.items() if torch.allclose(y, formula(x), 1e-7, 1e-7))
    return next(alike, None) if (y.shape, y.dtype) == (x.shape, x.dtype) else None
