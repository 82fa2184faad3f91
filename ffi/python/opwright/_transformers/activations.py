"""Tells activations apart by what they compute: transformers has several classes for each."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

_names: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


def activation_name(function: Any) -> str | None:
    """opwright's name for a module or function, if it is an activation that the kernels have."""
    if function not in _names:
        _names[function] = _identify(function)
    return _names[function]


def _identify(function: Any) -> str | None:
    # One that learns may equal another today and differ tomorrow.
    if isinstance(function, torch.nn.Module) and function.state_dict():
        return None
    # Out to 1e6, so that a clipped variant shows itself.
    magnitudes = torch.logspace(-3, 6, 256, dtype=torch.float64, device="cpu")
    x = torch.stack([-magnitudes, magnitudes])
    y = function(x.clone())
    alike = (name for name, formula in _FORMULAS.items() if torch.allclose(y, formula(x), 1e-7, 1e-7))
    return next(alike, None) if (y.shape, y.dtype) == (x.shape, x.dtype) else None
