"""RMS norms, with and without a gate, and layer norms."""

import inspect
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from .. import _operators as ops
from .gpu_kernels import has_kernel
from .packer import Packer
from .parts import Fetch, Part, fetch_now, in_f32, ones, plus_one
from .patches import bindings, is_patch
from .recognition import Probe, Unrecognised, agree, attempt, require_agreement
from .replacement import Replacement
from .trace import Allowed, Trace, trace
from .training.recomputation import recomputable
from .weights import FLOATS, floating_parameter, is_reachable

_OPERATIONS = ("_fused_rms_norm", "add", "div", "mean", "mul", "pow", "rsqrt", "sqrt")
# What ``nn.RMSNorm`` takes for an epsilon of None.
_DEFAULT_EPSILON = torch.finfo(torch.float32).eps
# Of the probe of a norm that takes any width. It is prime, so that a norm in groups fails on it.
_ANY_WIDTH = 19


def _has_epsilon(module: nn.Module) -> bool:
    return any("eps" in name for name in vars(module))


def _has_gate(module: nn.Module) -> bool:
    signature = attempt(inspect.signature, type(module).forward)
    return signature is not None and list(signature.parameters)[2:3] == ["gate"]


def _rows(probe: Probe, width: int) -> Tensor:
    """In some of them epsilon outweighs the mean square."""
    x = probe.random(2, 3, width)
    return x * x.new_tensor([[1e-3], [1.0], [1e3]])


def _epsilons(module: nn.Module) -> dict[str, float]:
    """The attributes that may be its epsilon."""
    if isinstance(module, nn.RMSNorm) and module.eps is None:
        return {"eps": _DEFAULT_EPSILON}
    found = {name: value for name, value in vars(module).items() if "eps" in name and type(value) is float}
    if not found:
        raise Unrecognised("it has no fixed epsilon")
    return found


def _constants(module: nn.Module) -> tuple[float, ...]:
    """torch's own norms round epsilon to f32."""
    epsilons = [*_epsilons(module).values()]
    return *epsilons, *torch.tensor(epsilons, dtype=torch.float32, device="cpu").tolist(), 0.5, -0.5


def _epsilon_read(module: nn.Module, traced: Trace) -> str:
    used = traced.accesses.names(module) & _epsilons(module).keys()
    if len(used) != 1:
        raise Unrecognised("it has no fixed epsilon")
    return used.pop()


def _suits_gpu(norm: Part, *inputs: Tensor) -> bool:
    """A GPU has no kernels for backward passes, and its autocast makes some norms return f32."""
    return not (norm.wants_gradient(*inputs) or torch.is_autocast_enabled("cuda"))


def _reaches_gpu(norm: Part, x: Tensor) -> bool:
    """For a norm that has no weight, and so no device."""
    return is_reachable(x) and norm.guard.holds(norm.module) and _suits_gpu(norm, x)


def _require_kernel(norm: "GatedNorm | LayerNorm", weight: Tensor, inputs: int) -> None:
    if weight.is_cuda:
        rows: list[Any] = [weight.new_zeros(1, len(weight))] * inputs
        if not has_kernel(weight.device, lambda: norm.compute(fetch_now, *rows)):
            raise Unrecognised(f"no GPU kernel of {norm.summary} has this form")


class Norm(Part):
    """One with no weight has no ``dtype`` either: it takes rows of any floating type, on any device."""

    kind = "norm"
    summary = "rms_norm"

    def __init__(self, module: nn.Module, epsilon: str, centred: bool) -> None:
        """``epsilon`` names the attribute. A ``centred`` weight is stored less one, as Gemma's is."""
        self.is_weightless = module._parameters.get("weight") is None
        dtype: Any = None if self.is_weightless else floating_parameter(module, "weight").dtype
        super().__init__(module, dtype, on_cpu=self.is_weightless or None)
        self.epsilon, self.centred = epsilon, centred
        self.settings = (epsilon,)
        self._shape = getattr(module, "normalized_shape", None) if self.is_weightless else None
        self.guard.keep_parameter(module, "weight")

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        weight = module._parameters.get("weight")
        if weight is None:
            is_alone = not (module._modules or module._buffers)
            return is_alone and "rms" in type(module).__name__.lower() and _has_epsilon(module)
        is_other = isinstance(module, nn.LayerNorm) or GatedNorm.resembles(module)
        return weight.dim() == 1 and _has_epsilon(module) and not is_other

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        dtypes: tuple[torch.dtype, ...]
        if module._parameters.get("weight") is None:
            dtypes, width = FLOATS, getattr(module, "normalized_shape", [_ANY_WIDTH])[-1]
        else:
            dtypes, width = (floating_parameter(module, "weight").dtype,), len(module.weight)
        probe = Probe()
        twin, x = probe.miniature(module), _rows(probe, width)
        constants = _constants(module)
        traces = [trace(module, twin, (x,), Allowed(one, _OPERATIONS, constants), packer) for one in dtypes]
        epsilon = _epsilon_read(module, traces[0])
        if getattr(module, epsilon) is None:
            _check_default_epsilon(dtypes)

        centred = not agree(traces[0].result, cls(twin, epsilon, False).compute(fetch_now, x))
        require_agreement(traces[0].result, cls(twin, epsilon, centred).compute(fetch_now, x))
        replacement = cls(module, epsilon, centred)
        for traced in traces:
            traced.guard(replacement.guard, module, [] if getattr(module, epsilon) is None else [epsilon])
        return replacement

    def compute(self, fetch: Fetch, x: Any, residual: Any = None) -> Any:
        """With a ``residual``, returns the normalised sum and the sum."""
        weight, epsilon = self._operands(fetch, x)
        if residual is None:
            return ops.rms_norm(x, weight, epsilon)
        return ops.add_rms_norm(x, residual, weight, epsilon)

    def _operands(self, fetch: Fetch, x: Any) -> tuple[Any, float]:
        module: Any = self._module()
        if self.is_weightless:
            weight = ones(x, x.shape[-1])
        else:
            weight = fetch(module._parameters, "weight")
            weight = plus_one(weight) if self.centred else weight
        epsilon = getattr(module, self.epsilon)
        return weight, _DEFAULT_EPSILON if epsilon is None else epsilon

    def accepts(self, dtype: torch.dtype) -> bool:
        return dtype is self.dtype or (self.is_weightless and dtype in FLOATS)

    def reaches(self, x: Tensor) -> bool:
        return _reaches_gpu(self, x) if self.is_weightless and x.is_cuda else super().reaches(x)

    def obstacle(self) -> str | None:
        return self.guard.obstacle(self.module) if self.is_weightless else super().obstacle()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.takes(args[0]):
            return self.stock(*args, **kwargs)
        if self._shape is not None and args[0].shape[-1:] != self._shape:
            return self.stock(*args)
        result = self.compute(fetch_now, args[0])
        if not result.requires_grad:
            return result
        weight, epsilon = self._operands(fetch_now, args[0])
        return recomputable(result, partial(ops.rms_norm, eps=epsilon), args[0], weight)


def _check_default_epsilon(dtypes: tuple[torch.dtype, ...]) -> None:
    """Some releases of torch take that of the input's dtype. A trace, which is in f32, would not show it."""
    for dtype in dtypes:
        x = torch.full([1], 2.0**-12, dtype=dtype, device="cpu")
        if not functional.rms_norm(x, [1]).allclose(functional.rms_norm(x, [1], eps=_DEFAULT_EPSILON)):
            raise Unrecognised("it has no fixed epsilon")


class GatedNorm(Part):
    """Qwen3.5's, which gates the normalised rows, and Mamba2's, which normalises the gated ones."""

    kind = "gated norm"
    summary = "gated_rms_norm"

    def __init__(self, module: nn.Module, epsilon: str, options: dict[str, Any]) -> None:
        """``epsilon`` names the attribute. The ``options`` are the operator's others."""
        super().__init__(module, floating_parameter(module, "weight").dtype)
        self.epsilon, self.options = epsilon, options
        self.settings = (epsilon,)
        self.takes_f32 = False
        """Whether rows of f32, as a scan leaves them, may meet a 16-bit gate and weight."""
        self.guard.keep_parameter(module, "weight")

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        weight = module._parameters.get("weight")
        return weight is not None and weight.dim() == 1 and _has_epsilon(module) and _has_gate(module)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        weight, probe = floating_parameter(module, "weight"), Probe()
        twin, x, gate = probe.miniature(module), _rows(probe, len(weight)), probe.random(2, 3, len(weight))
        # Qwen's looks its function up by name on each call.
        function = ACT2FN.get(name) if type(name := vars(module).get("activation")) is str else None
        tables = ("ACT2FN",) if isinstance(function, type) and not is_patch(function.forward) else ()  # type: ignore[attr-defined]
        allowed = Allowed(weight.dtype, (*_OPERATIONS, "sigmoid", "silu"), _constants(module), tables=tables)
        traced = trace(module, twin, (x, gate), allowed, packer)
        epsilon = _epsilon_read(module, traced)
        group_size = module.group_size if "group_size" in traced.accesses.names(module) else None

        for gate_first, activation in product((False, True), ("silu", "sigmoid")):
            options = {"gate_first": gate_first, "group_size": group_size, "activation": activation}
            result = attempt(cls(twin, epsilon, options).compute, fetch_now, x, gate)
            if agree(traced.result, result):
                break
        require_agreement(traced.result, result)
        replacement = cls(module, epsilon, options)
        _require_kernel(replacement, weight, inputs=2)
        traced.guard(replacement.guard, module, live=[epsilon])
        if tables:
            replacement.guard.keep_global(ACT2FN, str(name))
            for scope, callee in bindings(function):  # type: ignore[arg-type]
                guard = replacement.guard
                (guard.keep_global if isinstance(scope, dict) else guard.keep_attribute)(scope, callee)

        narrow, gate = Probe(weight.dtype).miniature(module), gate.to(weight.dtype)
        widened = cls(narrow, epsilon, options).compute(fetch_now, x, gate)
        replacement.takes_f32 = agree(attempt(narrow, x, gate), widened)
        return replacement

    def compute(self, fetch: Fetch, x: Any, gate: Any) -> Any:
        """The gate has the dtype of the module or of ``x``. The result has that of ``x``."""
        module = self.module
        weight = fetch(module._parameters, "weight")
        if x.dtype != weight.dtype:
            gate, weight = in_f32(gate), in_f32(weight)
        return ops.gated_rms_norm(x, gate, weight, getattr(module, self.epsilon), **self.options)

    def accepts(self, dtype: torch.dtype) -> bool:
        return dtype is self.dtype or (self.takes_f32 and dtype is torch.float32)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if len(given) == 2 and kwargs.keys() <= {"gate"} and self.takes(given[0]):
            x, gate = given
            fits = (
                isinstance(gate, Tensor)
                and gate.device == x.device
                and gate.dtype is self.dtype
                and gate.shape == x.shape
            )
            if fits and (self.on_cpu or _suits_gpu(self, x, gate)):
                return self.compute(fetch_now, x, gate)
        return self.stock(*args, **kwargs)


class LayerNorm(Part):
    """``nn.LayerNorm`` over the last axis. One with no weight is like such a `Norm`."""

    kind = "layer norm"
    summary = "layer_norm"
    settings = ("eps", "normalized_shape")

    def __init__(self, module: Any) -> None:
        names = [name for name in ("weight", "bias") if module._parameters.get(name) is not None]
        parameters = [floating_parameter(module, name) for name in names]
        if len({parameter.dtype for parameter in parameters}) > 1:
            raise Unrecognised("its weight and bias differ in dtype")
        dtype: Any = parameters[0].dtype if parameters else None
        super().__init__(module, dtype, on_cpu=None if parameters else True)
        self.guard.keep_parameter(module, "weight")
        self.guard.keep_parameter(module, "bias")
        if parameters:
            _require_kernel(self, parameters[0], inputs=1)

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, nn.LayerNorm)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        if len(module.normalized_shape) != 1 or not {"weight", "bias"} <= module._parameters.keys():
            raise Unrecognised("it is over several axes, or its weight and bias are no ordinary parameters")
        replacement, probe = cls(module), Probe()
        twin, x = probe.miniature(module), _rows(probe, module.normalized_shape[0])
        for dtype in [replacement.dtype] if replacement.dtype else FLOATS:
            traced = trace(
                module, twin, (x,), Allowed(dtype, ["native_layer_norm"], _constants(module)), packer
            )
            require_agreement(traced.result, attempt(cls(twin).compute, fetch_now, x))
            traced.guard(replacement.guard, module, live=cls.settings)
        return replacement

    def compute(self, fetch: Fetch, x: Any, residual: Any = None, return_sum: bool = True) -> Any:
        """With a ``residual``, returns the normalised sum and, unless that is declined, the sum."""
        module = self.module
        weight, bias = fetch(module._parameters, "weight"), fetch(module._parameters, "bias")
        if residual is None:
            return ops.layer_norm(x, weight, bias, module.eps)
        return ops.add_layer_norm(x, residual, weight, bias, module.eps, return_sum)

    def accepts(self, dtype: torch.dtype) -> bool:
        return dtype is self.dtype or (self.dtype is None and dtype in FLOATS)

    def reaches(self, x: Tensor) -> bool:
        if not x.is_cuda:
            return super().reaches(x)
        return _reaches_gpu(self, x) if self.dtype is None else super().reaches(x) and _suits_gpu(self, x)

    def obstacle(self) -> str | None:
        return self.guard.obstacle(self.module) if self.dtype is None else super().obstacle()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        fits = self.takes(x) and not x.is_nested and x.shape[-1:] == self.module.normalized_shape
        # torch's own backward pass keeps its statistics, and is the faster.
        if not fits or self.wants_gradient(x):
            return self.stock(*args, **kwargs)
        return self.compute(fetch_now, x)
