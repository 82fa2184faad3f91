"""peft's LoRA layers, around a linear layer or experts that run on opwright.

The base weight stays packed: an adapter adds its low-rank product to the result, where peft would add it to
the experts' weights. A layer is recognised as peft puts it in place, so it needs no second `accelerate`.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .._gradients.products import multiply
from .._native import Slot
from . import lora
from .linear import Linear
from .lora import LowRank
from .moe import Experts
from .packer import AsTheyAre, Packer
from .parts import Fetch, Part, in_f32
from .patches import is_patch
from .recognition import Unrecognised, attempt
from .replacement import Replacement, replacement_of


def with_low_ranks(fetch: Fetch, low_ranks: Sequence[LowRank], result: Any, x: Any, ends: Any = None) -> Any:
    """Adds the adapters' products with ``x`` to a base layer's ``result``, in f32. Tensors, or slots."""
    if not low_ranks:
        return result
    total, x = in_f32(result), in_f32(x)
    for one in low_ranks:
        a, b = one.factors(*(fetch(factor._parameters, "weight") for factor in (one.a, one.b)))
        total = ops.add(total, multiply(multiply(x, a, ends), b, ends), one.scale)
    if type(total) is not Slot:
        return total.to(result.dtype)
    return total if total.dtype == result.dtype else ops.cast(total, result.dtype)


class Adapter(Part):
    """Its guard covers the layers. Which adapters are active is read on each call."""

    kind = "adapter"
    summary = "LoRA on its base layer"

    def __init__(self, module: Any) -> None:
        layers = [module]
        while lora.is_layer(layers[-1].base_layer):
            layers.append(layers[-1].base_layer)
        base = replacement_of(layers[-1].base_layer)
        if base is None or base.kind not in (Linear.kind, Experts.kind) or not base.on_cpu:
            raise Unrecognised("its base layer is on torch or on a GPU, or is split")
        targets = base.names if isinstance(base, Experts) else ("weight",)
        for layer in layers:
            if is_patch(type(layer).forward, sys.modules[type(layer).__module__].__file__):
                raise Unrecognised("its forward is patched")
            if lora.target_of(layer) not in targets or (
                layer is not module and not replacement_of(layer) and "forward" in vars(layer)
            ):
                raise Unrecognised("it adapts something other than the weights")
            lora.check_layout(layer)
        super().__init__(module, base.dtype, on_cpu=True)
        self.base: Any = base
        self._inner_layers = layers[1:]
        for layer in layers:
            self.guard.skip(layer, "base_layer")
        self.guard.include(base.guard, base.module)

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return lora.is_layer(module)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        return cls(module)

    def layers(self) -> list[Any]:
        """peft has one for each parameter that it adapts, one inside the other."""
        return [self.module, *self._inner_layers]

    def low_ranks(self) -> dict[str, list[LowRank]] | None:
        """By the names of the parameters. None if a call must be peft's own."""
        found: dict[str, list[LowRank]] = {}
        for layer in self.layers():
            if (active := lora.low_ranks(layer)) is None:
                return None
            found.setdefault(lora.target_of(layer), []).extend(active)
        return found

    def obstacle(self) -> str | None:
        is_other = self.low_ranks() is None
        return "unrecognised adapter: it is no plain LoRA, or has a hook" if is_other else super().obstacle()

    def compute(self, fetch: Fetch, *rows: Any) -> Any:
        """For experts, from their arguments. For a linear layer, from its result and its input."""
        low_ranks = self.low_ranks()
        assert low_ranks is not None
        if isinstance(self.base, Linear):
            return with_low_ranks(fetch, low_ranks["weight"], *rows)
        additions = [partial(with_low_ranks, fetch, low_ranks.get(name, ())) for name in self.base.names]
        return self.base.in_steps(fetch, *rows, additions=additions)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args and not kwargs else None
        is_usual = isinstance(x, Tensor) and x.is_cpu and self.guard.holds(self.module)
        result = None
        if is_usual and (low_ranks := self.low_ranks()) is not None and any(low_ranks.values()):
            result = self.base.run_adapted(low_ranks, self.compute, *args)
        return self.stock(*args, **kwargs) if result is None else result


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not lora.is_layer(child) or ("forward" in vars(child) and not replacement_of(child)):
        return
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        adapter = attempt(Adapter.recognise, child, AsTheyAre())
    if adapter is not None:
        adapter.install()
    elif replacement_of(child):
        del child.forward


nn.modules.module.register_module_module_registration_hook(_on_registration)
