"""Stacks the linear layers that read the same rows, in the modules that no replacement has claimed.

They are known by their names. A wrong guess would cost time, but change no result.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from .linear import Linear, check_linear
from .packer import Packer
from .parallel.layers import RowParallelLinear
from .recognition import Unrecognised

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    # Gemma 4, where the keys serve as values.
    ("q_proj", "k_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
)
# An MLP is one operator, unless its sum is over ranks.
_GATE_AND_UP = (("gate_proj", "up_proj"), ("w1", "w3"))


def stack_projections(module: nn.Module, packer: Packer) -> list[nn.Module]:
    """Returns the children that it has packed and replaced."""
    is_split = any(isinstance(child, RowParallelLinear) for child in module.children())
    names = _present(module, _GATE_AND_UP) if is_split else ()
    if not (names or ((names := _present(module, _SIBLINGS)) and _attends_to_itself(module))):
        return []
    layers: list[Any] = [module._modules[name] for name in names]
    try:
        for layer in layers:
            check_linear(layer)
    except Unrecognised:
        return []
    weights = [layer.weight for layer in layers]
    if (
        len({(weight.shape[1], weight.dtype, weight.is_cpu) for weight in weights}) > 1
        or not weights[0].is_cpu
    ):
        return []
    stacked = []
    for run in packer.runs(weights):
        if len(layers[run]) > 1 and not packer.obstacle(weights[run]):
            packer.pack([(layer, "weight") for layer in layers[run]])
            for layer in layers[run]:
                Linear(layer).install()
            stacked += layers[run]
    return stacked


def _present(module: nn.Module, choices: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return next(
        (names for names in choices if all(module._modules.get(one) is not None for one in names)), ()
    )


def _attends_to_itself(module: Any) -> bool:
    """A class that serves as cross-attention too is given the source as another argument."""
    parameters = inspect.signature(type(module).forward).parameters
    if "key_value_states" in parameters:
        return getattr(module, "is_causal", None) is getattr(module, "is_decoder", NotImplemented)
    has_usual_rows = list(parameters)[1:2] == ["hidden_states"]
    return has_usual_rows and not any(
        word in name for name in parameters for word in ("encoder", "cross", "key_", "context")
    )
