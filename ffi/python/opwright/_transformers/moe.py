"""The router and the experts of a mixture of experts."""

import copy
import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import _operators as ops
from . import interfaces
from .linear import check_operand, skip_activation
from .packer import Packer
from .patches import callees, is_patch, is_patched
from .recognition import Probe, Unrecognised, agree, attempt, require_agreement
from .replacement import Replacement
from .trace import Allowed, Trace, trace
from .weights import floating_parameter, operand_of, up_operand_of

_SOFTMAX_OPERATIONS = ("_softmax", "addmm", "div", "mm", "sum", "topk")
# DeepSeek-V3's, whose logits are f32.
_GROUPED_OPERATIONS = (
    *("_to_copy", "add", "bitwise_not", "div", "gather", "masked_fill", "mm", "mul", "scatter", "sigmoid"),
    *("sum", "topk", "zeros_like"),
)
_GROUPED_SETTINGS = ("e_score_correction_bias", "num_group", "routed_scaling_factor", "topk_group")
# Mixtral's loop over the experts, which other classes repeat.
_EXPERTS_OPERATIONS = ("index", "index_add", "mm", "mul", "zeros_like")
_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated", "_apply_gate")


class Router(Replacement):
    """Returns logits, weights and ids. Its small weight stays plain."""

    kind = "router"

    def __init__(self, module: Any, reads: Collection[str], flattens: bool) -> None:
        """``reads`` names the attributes that the module's own ``forward`` reads."""
        super().__init__(module, floating_parameter(module, "weight").dtype)
        self.grouped, self.has_bias = "num_group" in reads, "bias" in reads
        self.flattens, self.may_renormalize = flattens, "norm_topk_prob" in reads
        sample = attempt(type(module).forward, module, module.weight.new_zeros(1, module.weight.shape[1]))
        if not isinstance(sample, tuple) or len(sample) != 3:
            raise Unrecognised("it does not return logits, weights and ids")
        self.logits_dtype, self.weights_dtype, self.ids_dtype = (tensor.dtype for tensor in sample)
        self.guard.keep_parameter(module, "weight")
        self.summary = "linear, route"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        weight = module._parameters.get("weight")
        return weight is not None and weight.dim() == 2 and hasattr(module, "top_k")

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        dtype, probe = floating_parameter(module, "weight").dtype, Probe()
        experts, hidden = module.weight.shape
        twin, x = probe.miniature(module), probe.random(8, hidden) * hidden**-0.5
        allowed = Allowed(dtype, _SOFTMAX_OPERATIONS, other_dtypes=True)
        if hasattr(module, "num_group"):
            constants = 1e-20, -torch.inf, getattr(module, "routed_scaling_factor", 1)
            allowed = Allowed(dtype, _GROUPED_OPERATIONS, constants, other_dtypes=True)

        def by_expert(result: Any) -> tuple[Tensor, Tensor]:
            logits, weights, ids = result
            return logits, weights.new_zeros(len(x), experts).scatter(1, ids, weights)

        traces = [trace(module, twin, (x,), allowed, packer)]
        reads = traces[0].accesses.names(module)
        flattens = agree(traces[0].result, attempt(twin, x.view(2, 4, hidden)))
        candidate = cls(twin, reads, flattens)
        require_agreement(attempt(by_expert, traces[0].result), attempt(lambda: by_expert(candidate(x))))
        # The replacement reads this flag on each call, so it must be right for both values.
        if candidate.may_renormalize:
            twin.norm_topk_prob = not twin.norm_topk_prob
            traces.append(trace(module, twin, (x,), allowed, packer))
            require_agreement(attempt(by_expert, traces[1].result), attempt(lambda: by_expert(candidate(x))))

        live = {"top_k", *(_GROUPED_SETTINGS if candidate.grouped else ())}
        if missing := live - reads:
            raise Unrecognised(f"it does not heed its {min(missing)}")
        replacement = cls(module, reads, flattens)
        for traced in traces:
            traced.guard(replacement.guard, module, {*live, "norm_topk_prob"})
        return replacement

    def renormalizes(self) -> bool:
        return bool(self.module.norm_topk_prob) if self.may_renormalize else True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.takes(args[0]) or not (self.flattens or args[0].dim() == 2):
            return self.stock(*args, **kwargs)
        module, weight, renormalize = self.module, self.module.weight, self.renormalizes()
        x = args[0] if args[0].dim() == 2 else args[0].reshape(-1, weight.shape[1])
        if self.grouped:
            logits = ops.linear(x.float(), weight.float())
            bias, scale = module.e_score_correction_bias.float(), module.routed_scaling_factor
            weights, ids = ops.route(
                logits, module.top_k, "sigmoid", renormalize, bias, module.num_group, module.topk_group, scale
            )
        else:
            logits = ops.linear(x, weight, module.bias if self.has_bias else None)
            weights, ids = ops.route(logits, module.top_k, "softmax", renormalize)
        return logits.type(self.logits_dtype), weights.type(self.weights_dtype), ids.type(self.ids_dtype)


class Experts(Replacement):
    """The experts interface on packed weights. A class declares its meaning to that by its flags."""

    kind = "experts"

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
        self._parameters, self._names = module._parameters, names
        self.guard.keep_own(module, "config", "act_fn", *_FLAGS)
        self.guard.keep_attribute(type(module), "_apply_gate")
        self.guard.keep(vars(module.config), "_experts_implementation_internal")
        for registry in (ALL_EXPERTS_FUNCTIONS._global_mapping, ALL_EXPERTS_FUNCTIONS._local_mapping):
            self.guard.keep_global(registry, str(module.config._experts_implementation))
        for scope, callee in callees(ALL_EXPERTS_FUNCTIONS.get(module.config._experts_implementation)):
            self.guard.keep_global(scope, callee)
        fused = interfaces.fused_activation(module)
        if fused and "act_fn" in module._modules:
            skip_activation(self.guard, module, "act_fn")
        self.summary = "fused_moe" if fused else "permute, grouped_linear, unpermute (the gate on torch)"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return hasattr(module, "is_transposed") and hasattr(module, "has_gate")

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        # The outermost forward must be the decorator's, which hands every argument to the interface.
        forward = type(module).forward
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

    def operands(self) -> interfaces.ExpertWeights:
        first, down = self._parameters[self._names[0]], self._parameters[self._names[1]]
        return operand_of(first), operand_of(down), up_operand_of(first)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 3 and not kwargs else None
        if not (isinstance(x, Tensor) and (x.dtype is self.dtype or self.autocasts()) and self.reaches(x)):
            return self.stock(*args, **kwargs)
        result = interfaces.run_experts(self.module, self.operands(), x.to(self.dtype), *args[1:])
        return self.fenced(result).to(x.dtype)
