"""The replacements of the layers that join the ranks' results."""

from typing import Any

from torch import nn

from ..linear import check_operand
from ..moe import Experts
from ..packer import Packer
from ..parts import Fetch, Part
from ..replacement import Replacement
from ..weights import floating_parameter
from .layers import RowParallelLinear, SplitExperts, SplitLinear

# What the layers' methods read.
_SETTINGS = ("ranks", "own", "extent")


class JoinedProduct(Part):
    """The layer's own ``forward`` reads a packed weight, so only a program needs more."""

    kind = "split linear layer"
    settings = _SETTINGS

    def __init__(self, module: SplitLinear) -> None:
        super().__init__(module, module.weight.dtype)
        is_summed = isinstance(module, RowParallelLinear)
        self.summary = "matmul_all_reduce" if is_summed else "linear, all_gather"
        self.width: int = module.weight.shape[0] if is_summed else module.extent
        self.guard.keep_parameter(module, "weight")
        self.guard.keep_parameter(module, "bias")

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, SplitLinear)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        floating_parameter(module, "weight")
        packer.pack([(module, "weight")])
        check_operand(module.weight, transposed=False)
        return cls(module)

    def total(self, fetch: Fetch, x: Any) -> Any:
        parameters = self.module._parameters
        return self.module.product(x, fetch(parameters, "weight"), fetch(parameters, "bias"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


class JoinedExperts(Experts):
    """What it inherits computes this rank's share."""

    kind = "split experts"
    settings = _SETTINGS

    def __init__(self, module: Any, packer: Packer) -> None:
        super().__init__(module, packer)
        self.summary += ", all_reduce"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, SplitExperts)

    @staticmethod
    def forward_of(module: nn.Module) -> Any:
        _, own_class = type(module).__bases__
        return own_class.forward  # type: ignore[attr-defined]

    def is_fused(self) -> bool:
        return self.form is not None

    def total(self, fetch: Fetch, x: Any, ids: Any, weights: Any) -> Any:
        """From the ids among all the experts."""
        module = self.module
        own = self.compute(fetch, x, ids, weights, experts=module.extent, first_expert=module.own.start)
        return module.ranks.sum(own)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.own_forward(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.summed(super().__call__, *args, **kwargs)
