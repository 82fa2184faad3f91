"""RMS norms."""

from typing import Any

from torch import Tensor, nn

from .. import _operators as ops
from .packer import Packer
from .recognition import Probe, Unrecognised, agree, require_agreement
from .replacement import Replacement
from .trace import Allowed, trace
from .weights import floating_parameter

_OPERATIONS = ("_fused_rms_norm", "add", "div", "mean", "mul", "pow", "rsqrt", "sqrt")


class Norm(Replacement):
    kind = "norm"

    def __init__(self, module: nn.Module, epsilon: str, centred: bool) -> None:
        """``epsilon`` names the attribute. A ``centred`` weight is stored less one, as Gemma's is."""
        super().__init__(module, floating_parameter(module, "weight").dtype)
        self.epsilon, self.centred = epsilon, centred
        self.guard.keep_parameter(module, "weight")
        self.summary = "rms_norm"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        weight = module._parameters.get("weight")
        return weight is not None and weight.dim() == 1 and any("eps" in name for name in vars(module))

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        weight, probe = floating_parameter(module, "weight"), Probe()
        epsilons = {
            name: value for name, value in vars(module).items() if "eps" in name and type(value) is float
        }
        if not epsilons:
            raise Unrecognised("it has no fixed epsilon")
        # In some rows epsilon outweighs the mean square.
        x = probe.random(2, 3, weight.shape[0])
        x = x * x.new_tensor([[1e-3], [1.0], [1e3]])
        # torch's own norm rounds it to f32.
        rounded = x.new_tensor([*epsilons.values()]).tolist()
        allowed = Allowed(weight.dtype, _OPERATIONS, (*epsilons.values(), *rounded, 0.5, -0.5))
        twin = probe.miniature(module)
        traced = trace(module, twin, (x,), allowed, packer)
        used = traced.accesses.names(module) & epsilons.keys()
        if len(used) != 1:
            raise Unrecognised("it has no fixed epsilon")

        epsilon = used.pop()
        centred = not agree(traced.result, cls(twin, epsilon, False)(x))
        require_agreement(traced.result, cls(twin, epsilon, centred)(x))
        replacement = cls(module, epsilon, centred)
        traced.guard(replacement.guard, module, live=[epsilon])
        return replacement

    def operands(self) -> tuple[Tensor, float]:
        """The weight and epsilon, as they are now."""
        module: Any = self._module()
        weight = module._parameters["weight"]
        return weight.float() + 1 if self.centred else weight, getattr(module, self.epsilon)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.takes(args[0]):
            return self.stock(*args, **kwargs)
        return ops.rms_norm(args[0], *self.operands())
