"""The experts of a mixture of experts."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import _operators as ops
from . import interfaces, offload, round_trip
from .gpu_kernels import FusedKernel
from .interfaces import ExpertForm
from .linear import Mlp, check_operand, skip_activation
from .lora import LowRank
from .packer import Packer
from .parts import Fetch, Part, fetch_now
from .patches import callees, is_patch, is_patched
from .recognition import Probe, Unrecognised, attempt, require_agreement
from .replacement import REASON, Replacement
from .router import Router
from .trace import Allowed, Trace, trace
from .training import networks, products
from .weights import floating_parameter, up_operand_of

# Pickles of format 1 find `Router` here.
__all__ = ["Experts", "OtherExperts", "Router"]

# Mixtral's loop over the experts, which other classes repeat.
_EXPERTS_OPERATIONS = ("index", "index_add", "mm", "mul", "zeros_like")
_GATE_OPERATIONS = ("add", "clamp", "mul", "sigmoid", "silu")
_ON_HOST = ", on the CPU also when the model is on a GPU"
_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated", "_apply_gate")


class _UpHalves:
    """A table of parameters that gives each one's `Matrix.up`."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters

    def __getitem__(self, name: str) -> Tensor | None:
        return up_operand_of(self._parameters[name])


def _examine_gate(module: Any, packer: Packer) -> tuple[ExpertForm, Trace]:
    """Finds the clamped gate that the class's own ``_apply_gate`` computes, as GPT-OSS's does."""
    if "_apply_gate" in vars(module):
        raise Unrecognised("something else has replaced its gate")
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    limits, alphas = (
        [value for name, value in numbers.items() if word in name] for word in ("limit", "alpha")
    )
    probe = Probe()
    twin = probe.miniature(module, dict.fromkeys(module._parameters, (1,)))
    # The rows reach from far inside any limit to far beyond it.
    sums = probe.random(12, 64) * torch.logspace(-1, 4, 12, dtype=torch.float32, device="cpu")[:, None]
    constants = *limits, *(-limit for limit in limits), *alphas
    allowed = Allowed(module.down_proj.dtype, _GATE_OPERATIONS, constants, children=["act_fn"])
    traced = trace(module, twin, (sums,), allowed, packer, lambda twin, sums: twin._apply_gate(sums))

    activation = (
        interfaces.unhooked_activation(module) if "act_fn" in traced.accesses.names(module) else "silu"
    )
    for interleaved, limit, up_offset, alpha in product(
        (False, True), (None, *limits), (None, 1.0), (None, *alphas)
    ):
        halves = (sums[:, ::2], sums[:, 1::2]) if interleaved else sums.chunk(2, -1)
        result = attempt(ops.gate, *halves, activation, limit, up_offset, alpha)
        # Element by element, since a clamp of the gate from below changes only the smallest.
        if attempt(torch.allclose, result, traced.result, rtol=1e-4, atol=1e-5):
            return ExpertForm(str(activation), True, interleaved, limit, up_offset, alpha), traced
    raise Unrecognised("no kernel has its gate")


class Experts(Part):
    """The experts interface on packed weights. A class declares its meaning to that by its flags."""

    kind = "experts"
    settings: tuple[str, ...] = ("_is_expert_parallel",)

    def __init__(self, module: Any, packer: Packer) -> None:
        names = interfaces.up_name(module), "down_proj"
        weights = [floating_parameter(module, name) for name in names]
        # The kernels would hold a transposed view, and miss a change of the parameter's memory.
        if module.is_transposed and (
            obstacle := packer.obstacle(weights[:1]) or packer.obstacle(weights[1:])
        ):
            raise Unrecognised(f"its weights are transposed and {obstacle}")
        super().__init__(module, weights[0].dtype)
        for name in names:
            packer.pack([(module, name)], module.is_transposed)
            check_operand(module._parameters[name], module.is_transposed)
            self.guard.keep_parameter(module, name)
        self._parameters, self.names = module._parameters, names
        self._up_halves = _UpHalves(module._parameters)
        self.guard.keep_own(module, "config", "act_fn", *_FLAGS)
        self.guard.keep_attribute(type(module), "_apply_gate")
        self.guard.keep(vars(module.config), "_experts_implementation_internal")
        for registry in (ALL_EXPERTS_FUNCTIONS._global_mapping, ALL_EXPERTS_FUNCTIONS._local_mapping):
            self.guard.keep_global(registry, str(module.config._experts_implementation))
        for scope, callee in callees(ALL_EXPERTS_FUNCTIONS.get(module.config._experts_implementation)):
            self.guard.keep_global(scope, callee)
        self._bias_names = interfaces.bias_names(module) if module.has_bias else ()
        self.form = self._fused_form(module, packer)
        """None if the gate stays on torch."""
        if self.form and "act_fn" in module._modules:
            skip_activation(self.guard, module, "act_fn")
        self._is_basic = self.form is not None and self.form.is_basic(module)
        self._fused_kernel = FusedKernel()
        is_fused = self.form is not None and (self.on_cpu or self._is_fused_on_gpu())
        self.summary = "fused_moe" if is_fused else "permute, grouped_linear, unpermute (the gate on torch)"
        self._is_on_host = self.on_cpu and offload.is_on_host(module)
        if self._is_on_host:
            self.summary += _ON_HOST

    def _is_fused_on_gpu(self) -> bool:
        def compute_a_row() -> Any:
            down = self._parameters["down_proj"]
            width = down.shape[-1 if self.module.is_transposed else -2]
            row = torch.zeros(1, width, dtype=self.dtype, device=down.device)
            return self.compute(fetch_now, row, row.new_zeros(1, 1, dtype=torch.int32), row.new_zeros(1, 1))

        return self._fused_kernel.takes(self._operands(fetch_now), compute_a_row)

    def _fused_form(self, module: Any, packer: Packer) -> ExpertForm | None:
        """Also guards what that relies on."""
        form = interfaces.declared_form(module)
        if form is not None and form.is_basic(module):
            return form
        if module.has_post_expert_norm:
            return None
        try:
            if any(floating_parameter(module, name).dtype is not self.dtype for name in self._bias_names):
                return None
            if interfaces.has_own_gate(module):
                form, traced = _examine_gate(module, packer)
                traced.guard(self.guard, module, live=["act_fn"])
        except Unrecognised:
            return None
        for name in self._bias_names if form else ():
            self.guard.keep_parameter(module, name)
        return form

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return interfaces.is_experts(module)

    @staticmethod
    def forward_of(module: nn.Module) -> Any:
        return type(module).forward

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        # The outermost forward must be the decorator's, which hands every argument to the interface.
        forward = cls.forward_of(module)
        if is_patch(forward) or "_experts_implementation" not in forward.__code__.co_names:
            raise Unrecognised("it has a forward of its own, outside the experts interface")
        name = module.config._experts_implementation
        function = ALL_EXPERTS_FUNCTIONS.get(name)
        if function not in (None, interfaces.experts) and is_patched(function):
            raise Unrecognised(
                f"it runs the experts function {name!r}, which is patched or not transformers' own"
            )
        # The flags of transformers' own classes are true, and its tests hold them to that.
        inner = forward
        while not is_patch(inner) and hasattr(inner, "__wrapped__"):
            inner = inner.__wrapped__
        if not is_patch(inner):
            return cls(module, packer)
        if inner is not inspect.unwrap(inner):
            raise Unrecognised("its forward is wrapped in other code")
        traced = cls.examine(module, packer)
        replacement = cls(module, packer)
        traced.guard(replacement.guard, module, live=("_experts_implementation", "act_fn"))
        return replacement

    @classmethod
    def examine(cls, module: Any, packer: Packer) -> Trace:
        probe, down = Probe(), floating_parameter(module, "down_proj")
        count = down.shape[0]
        twin = probe.miniature(module, {"gate_up_proj": (count, 12, 8), "down_proj": (count, 8, 6)})
        twin.config = copy.copy(module.config)
        twin.config._experts_implementation_internal = "eager"
        args = probe.random(5, 8), probe.random(5, count).argsort()[:, :2], probe.random(5, count)[:, :2]
        allowed = Allowed(down.dtype, _EXPERTS_OPERATIONS, [count], children=["act_fn"], indices=True)
        traced = trace(module, twin, args, allowed, packer)
        require_agreement(traced.result, attempt(interfaces.experts, twin, *args))
        return traced

    def is_fused(self) -> bool:
        """Whether `compute` is all that a call does."""
        return self.form is not None and not self.module._is_expert_parallel

    def can_share(self, mlp: Mlp) -> bool:
        """Whether `compute` takes this as its shared expert."""
        is_alike = self.form == ExpertForm(mlp.activation, mlp.gated) and mlp.dtype is self.dtype
        return is_alike and self.on_cpu and not mlp.has_biases

    def _operands(self, fetch: Fetch) -> interfaces.ExpertWeights:
        first, down = self.names
        return fetch(self._parameters, first), fetch(self._parameters, down), fetch(self._up_halves, first)

    def compute(
        self,
        fetch: Fetch,
        x: Any,
        ids: Any,
        weights: Any,
        shared: Mlp | None = None,
        shared_weights: Any = None,
        **options: Any,
    ) -> Any:
        """Adds a ``shared`` expert's result for the same rows, each times one of ``shared_weights``."""
        assert self.form is not None
        gate_up, down, up = self._operands(fetch)
        if self._is_basic and shared is None:
            return ops.fused_moe(x, gate_up, down, ids, weights, self.form.activation, up, **options)
        options |= self.form._asdict()
        for option, name in zip(("gate_up_bias", "down_bias"), self._bias_names, strict=False):
            options[option] = fetch(self._parameters, name)
        if shared is not None:
            options["shared_gate_up"], options["shared_down"], options["shared_up"] = shared.operands(fetch)
            options["shared_weights"] = None if shared_weights is None else shared_weights.reshape(-1)
        return ops.fused_moe(x, gate_up, down, ids, weights, up=up, **options)

    def in_steps(
        self, fetch: Fetch, x: Any, ids: Any, weights: Any, additions: Sequence[Callable[..., Any]] = ()
    ) -> Any:
        """Each of ``additions`` takes a product's result, its rows and their ends, and returns a new one."""
        gate_up, down, up = self._operands(fetch)
        biases = [fetch(self._parameters, name) for name in self._bias_names] or [None, None]

        def step(index: int, halves: list[Any], rows: Any, ends: Any) -> Any:
            result = interfaces.project(halves, biases[index], rows, ends)
            return additions[index](result, rows, ends) if additions else result

        steps = partial(step, 0, [gate_up] if up is None else [gate_up, up]), partial(step, 1, [down])
        gate = self.form.apply if self.form and self.on_cpu else None
        return interfaces.experts_in_steps(self.module, x, ids, weights, *steps, gate)

    def _train(self, low_ranks: Mapping[str, list[LowRank]], x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        def step(index: int, rows: Tensor, ends: Tensor) -> Any:
            name = self.names[index]
            frozen = products.Frozen.halves_of(self.module, self._parameters[name], grouped=True)
            bias = self._parameters[self._bias_names[index]] if self._bias_names else None
            return products.product(
                rows, frozen, [one.update() for one in low_ranks.get(name, ())], bias, ends
            )

        steps = partial(step, 0), partial(step, 1)
        is_quantised = products.is_quantised(self._parameters[self.names[0]])
        gate = self.form and partial(networks.gate, self.form, is_quantised)
        if gate and not self._bias_names:
            return networks.experts(x, ids, weights, self._parameters["down_proj"].shape[0], gate, *steps)
        return interfaces.experts_in_steps(self.module, x, ids, weights, *steps, gate)

    def run_adapted(self, low_ranks: Mapping[str, list[LowRank]], compute: Any, *args: Any) -> Any:
        """The result with these adapters, if any, or None for a call that is not the usual one.

        Outside training, ``compute`` stands for this one's own.
        """
        module, x = self.module, args[0]
        if len(args) != 3 or not (x.dtype is self.dtype or self.autocasts()) or not self.reaches(x):
            return None
        rows = x.to(self.dtype)
        ids, weights = interfaces.choices(module, rows, *args[1:])
        factors = (one.a.weight for own in low_ranks.values() for one in own)
        trains = self.on_cpu and products.is_training(module, x, weights, *factors)
        if trains and not any(self._parameters[name].requires_grad for name in self.names):
            return self._train(low_ranks, rows, ids, weights).to(x.dtype)
        if compute is None:
            is_fused = self.form is not None and not self.wants_gradient(x, weights)
            compute = self.compute if is_fused and (self.on_cpu or self._is_fused_on_gpu()) else self.in_steps
        return self.fenced(compute(fetch_now, rows, ids, weights)).to(x.dtype)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_on_host and (device := _gpu_of_rows(args, kwargs)) is not None:
            return self._from_gpu(device, args, kwargs)
        is_usual = args and isinstance(args[0], Tensor) and not kwargs
        result = self.run_adapted({}, None, *args) if is_usual else None
        return self.stock(*args, **kwargs) if result is None else result

    def _from_gpu(self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        if kwargs or len(args) != 3 or not all(isinstance(one, Tensor) for one in args):
            return round_trip.with_plain_copies(self, device, *args, **kwargs)
        # The GPU's autocast does not reach the CPU's operations.
        dtype = module.down_proj.dtype if torch.is_autocast_enabled("cuda") else args[0].dtype

        def compute(x: Tensor, ids: Tensor, weights: Tensor) -> Any:
            return self(x.to(dtype), ids, weights).to(x.dtype)

        return round_trip.for_rows(module, compute, args, defer=offload.has_shared_expert(module))


class OtherExperts(Replacement):
    """Offloaded experts that `Experts` has not recognised. Their own ``forward`` runs, on the CPU."""

    kind = "experts"
    summary = "its own forward" + _ON_HOST

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return offload.is_on_host(module)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        replacement = cls(module, torch.float32, on_cpu=True)
        if reason := vars(module).get(REASON):
            replacement.summary += f" ({reason})"
        return replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (device := _gpu_of_rows(args, kwargs)) is None:
            return self.stock(*args, **kwargs)
        return round_trip.with_plain_copies(self.stock, device, *args, **kwargs)


def _gpu_of_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    rows = args[0] if args else next((one for one in kwargs.values() if isinstance(one, Tensor)), None)
    return rows.device if isinstance(rows, Tensor) and rows.is_cuda else None
