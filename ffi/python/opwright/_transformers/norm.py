"""RMS norms."""

from typing import Any

from torch import Tensor, nn

from .. import _operators as ops
from .packer import Packer
from .recognition import Probe, Unrecognised, agree, attempt, check_vocabulary, require_agreement
from .replacement import Replacement
from .weights import floating_parameter

_EPSILONS = ("variance_epsilon", "eps")
_NORM_WORDS = (
    *_EPSILONS,
    *("F", "dtype", "float", "float32", "mean", "normalized_shape", "pow", "rms_norm", "rsqrt", "square"),
    *("to", "torch", "type_as", "weight"),
)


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
        return weight is not None and weight.dim() == 1 and any(hasattr(module, name) for name in _EPSILONS)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        used = check_vocabulary(module, _NORM_WORDS)
        epsilon = next((name for name in _EPSILONS if name in used), "")
        if not isinstance(getattr(module, epsilon, None), float):
            raise Unrecognised("it has no fixed epsilon")
        weight, probe = floating_parameter(module, "weight"), Probe()
        x = probe.random(2, 3, weight.shape[0])
        if getattr(attempt(type(module).forward, module, x.to(weight)), "dtype", None) is not weight.dtype:
            raise Unrecognised("it changes the dtype")

        # In some rows epsilon outweighs the mean square.
        twin, x = probe.miniature(module), x * x.new_tensor([[1e-3], [1.0], [1e3]])
        expected = attempt(twin, x)
        centred = not agree(expected, cls(twin, epsilon, False)(x))
        require_agreement(expected, cls(twin, epsilon, centred)(x))
        return cls(module, epsilon, centred)

    def operands(self) -> tuple[Tensor, float]:
        """The weight and epsilon, as they are now."""
        module: Any = self._module()
        weight = module._parameters["weight"]
        return weight.float() + 1 if self.centred else weight, getattr(module, self.epsilon)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.takes(args[0]):
            return self.stock(*args, **kwargs)
        return ops.rms_norm(args[0], *self.operands())
