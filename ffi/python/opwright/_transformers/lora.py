"""Reads the state of peft's LoRA layers. Nothing here imports peft."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from .guard import Guard
from .recognition import Probe, Unrecognised, agree, attempt
from .training.products import Update
from .weights import FLOATS

_HOME = "peft.tuners.lora.layer"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What a layer's `forward` reads besides its children. Some are changed in place.
_STATE = (
    "_active_adapter",
    "_disable_adapters",
    "cast_input_dtype_enabled",
    "lora_variant",
    "merged_adapters",
    "scaling",
)
_CHILDREN = ("lora_A", "lora_B", "lora_dropout")


class LowRank(NamedTuple):
    """One active adapter of a layer."""

    name: str
    a: nn.Linear
    b: nn.Linear
    scale: float
    dropout: float
    experts: int | None

    def factors(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Its weights as ``[r, K]`` and ``[N, r]``, or with the experts' axis first. Tensors, or slots."""
        if self.experts is None:
            return a, b
        by_expert = b.reshape(b.shape[0], -1, self.experts).transpose(0, 2).transpose(1, 2)
        return a.reshape(self.experts, -1, a.shape[1]), by_expert

    def update(self, start: int = 0) -> Update:
        return Update(*self.factors(self.a.weight, self.b.weight), self.scale, self.dropout, start)


def is_layer(module: Any) -> bool:
    """Whether it is peft's LoRA on a linear layer or on a parameter."""
    return type(module).__module__ == _HOME and type(module).__name__ in ("Linear", "ParamWrapper")


def target_of(layer: nn.Module) -> str:
    """The name of the parameter that it adapts."""
    return getattr(layer, "parameter_name", "weight")


def low_ranks(layer: Any) -> list[LowRank] | None:
    """What a call adds to the base layer's result. None if it does more than that, as DoRA does."""
    if layer.disable_adapters or layer.merged:
        return None if layer.disable_adapters and layer.merged else []
    if not layer.cast_input_dtype_enabled or nn.modules.module._has_any_global_hook():
        return None
    found = []
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        a, b, dropout = (layer._modules[child][name] for child in _CHILDREN)
        are_plain = (
            _is_plain(a, nn.Linear)
            and _is_plain(b, nn.Linear)
            and _is_plain(dropout, nn.Dropout, nn.Identity)
        )
        if not are_plain or name in layer.lora_variant or a.bias is not None or b.bias is not None:
            return None
        if not all(
            type(one.weight) is nn.Parameter and one.weight.dtype in FLOATS and one.weight.is_cpu
            for one in (a, b)
        ):
            return None
        experts = layer.num_experts if target_of(layer) != "weight" else None
        found.append(
            LowRank(name, a, b, layer.scaling[name], getattr(dropout, "p", 0.0) * dropout.training, experts)
        )
    return found


def _is_plain(module: nn.Module, *kinds: type) -> bool:
    state = vars(module)
    return type(module) in kinds and "forward" not in state and not any(map(state.get, _HOOKS))


def keep_state(guard: Guard, layer: Any) -> None:
    """For a program, which does not read it again."""
    guard.keep_equal(vars(layer), *_STATE)
    guard.keep_equal(layer.lora_A._modules, *layer.active_adapters)
    guard.keep(layer._modules, *_CHILDREN)
    for one in low_ranks(layer) or ():
        for child in _CHILDREN:
            module = guard.skip(layer._modules[child], one.name)
            if isinstance(module, nn.Dropout):
                guard.keep(vars(module), "p", "training")
            elif isinstance(module, nn.Linear):
                guard.keep_parameter(module, "weight")
                guard.keep_parameter(module, "bias")


def signature(model: nn.Module) -> list[Any]:
    """It changes when adapters are added, removed, switched, merged, scaled or converted."""
    if _HOME not in sys.modules:
        return []
    return [
        (
            id(layer),
            [repr(vars(layer).get(name)) for name in _STATE],
            [
                (id(one), one.training, getattr(vars(one)["_parameters"].get("weight"), "dtype", None))
                for child in _CHILDREN
                for one in getattr(layer, child).children()
            ],
        )
        for layer in model.modules()
        if is_layer(layer)
    ]


def check_layout(layer: Any) -> None:
    """Makes sure that this release of peft means by its factors what `LowRank.factors` does."""
    probe, experts = Probe(), layer.num_experts if target_of(layer) != "weight" else None
    rank = 2 * (experts or 1)
    a, b = (probe.shell(nn.Identity()) for _ in range(2))
    a.weight, b.weight = (probe.random(*shape).round() for shape in ((rank, 3), (5, rank)))
    twin = probe.shell(layer)
    vars(twin).update(
        scaling={"probe": 0.5}, lora_A={"probe": a}, lora_B={"probe": b}, base_layer=layer.get_base_layer()
    )
    left, right = LowRank("probe", a, b, 0.5, 0.0, experts).factors(a.weight, b.weight)
    ours = 0.5 * right @ left
    is_transposed = layer.fan_in_fan_out or getattr(layer.get_base_layer(), "is_transposed", False)
    theirs = attempt(lambda: twin.get_delta_weight("probe").float())
    if not agree(ours.mT if is_transposed else ours, theirs):
        raise Unrecognised("this release of peft lays its factors out otherwise")


@contextmanager
def taken_off(model: nn.Module) -> Iterator[None]:
    """Puts the base layer in the place of each of peft's wrappers for a while, whatever its method."""
    places = list(_wrappers(model)) if "peft" in sys.modules else []
    try:
        for parent, name, wrapper in places:
            parent._modules[name] = base_of(wrapper)
        yield
    finally:
        for parent, name, wrapper in places:
            setattr(parent, name, wrapper)


def base_of(module: Any) -> Any:
    if not type(module).__module__.startswith("peft."):
        return module
    inner = module._modules.get("base_layer", module._modules.get("original_module"))
    return module if inner is None else base_of(inner)


def _wrappers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    # In a cycle of references, a copy's child may not have its state yet.
    for name, child in vars(parent).get("_modules", {}).items():
        if child is not None and "_modules" in vars(child):
            base = base_of(child)
            if base is not child:
                yield parent, name, child
            yield from _wrappers(base)
