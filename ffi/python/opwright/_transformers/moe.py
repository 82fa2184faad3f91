"""The router and the experts of a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from . import interfaces
from .recognition import Probe, Unrecognised, agree, attempt, check_vocabulary, require_agreement
from .replacement import Replacement, replacement_of
from .weights import Packer, floating_parameter

_SOFTMAX_WORDS = (
    *("F", "bias", "dtype", "float", "float32", "functional", "hidden_dim", "linear", "nn", "norm_topk_prob"),
    *("reshape", "softmax", "sum", "to", "top_k", "topk", "torch", "type_as", "view", "weight"),
)
# DeepSeek-V3's, whose logits are f32.
_GROUPED_WORDS = (
    *_SOFTMAX_WORDS,
    *("e_score_correction_bias", "num_experts", "num_group", "routed_scaling_factor", "topk_group", 1e-20),
    *("bool", "expand", "gather", "masked_fill", "scatter_", "sigmoid", "type", "unsqueeze", "zeros_like"),
)
# Mixtral's jitter applies in training alone.
_BLOCK_WORDS = (
    "input_size",
    "reshape",
    "shape",
    "size",
    "view",
    "empty_like",
    "jitter_noise",
    "torch",
    "training",
    "uniform_",
)


class Router(Replacement):
    """Returns logits, weights and ids. Its small weight stays plain."""

    kind = "router"

    def __init__(self, module: Any, used: frozenset[Any]) -> None:
        super().__init__(module, floating_parameter(module, "weight").dtype)
        self.grouped, self.has_bias = "sigmoid" in used, "bias" in used
        self.flattens, self.may_renormalize = "hidden_dim" in used, "norm_topk_prob" in used
        sample = attempt(type(module).forward, module, module.weight.new_zeros(1, module.weight.shape[1]))
        if not isinstance(sample, tuple) or len(sample) != 3:
            raise Unrecognised("it does not return logits, weights and ids")
        self.logits_dtype, self.weights_dtype, self.ids_dtype = (tensor.dtype for tensor in sample)
        self.guard.keep(module._parameters, "weight")
        self.summary = "linear, route"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        weight = module._parameters.get("weight")
        return weight is not None and weight.dim() == 2 and hasattr(module, "top_k")

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        used = check_vocabulary(module, _GROUPED_WORDS if hasattr(module, "num_group") else _SOFTMAX_WORDS)
        replacement, probe = cls(module, used), Probe()
        experts, hidden = module.weight.shape
        twin, x = probe.miniature(module), probe.random(8, hidden) * hidden**-0.5

        def by_expert(forward: Any) -> tuple[Tensor, Tensor]:
            logits, weights, ids = forward(x)
            return logits, weights.new_zeros(len(x), experts).scatter(1, ids, weights)

        require_agreement(attempt(by_expert, twin), attempt(by_expert, cls(twin, used)))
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
        self.up, self.down = (packer.matrix([(module, name)], module.is_transposed) for name in names)
        for name in names:
            self.guard.keep_parameter(module, name)
        fused = interfaces.fused_activation(module)
        if fused and "act_fn" in module._modules:
            self.guard.skip(module, "act_fn")
        self.summary = "fused_moe" if fused else "permute, grouped_linear, unpermute (the gate on torch)"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return hasattr(module, "is_transposed") and hasattr(module, "has_gate")

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        # The outermost forward must be the decorator's, which hands every argument to the interface.
        if "_experts_implementation" not in type(module).forward.__code__.co_names:
            raise Unrecognised("it does not use the experts interface")
        return cls(module, packer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3 or kwargs or not self.takes(args[0]):
            return self.stock(*args, **kwargs)
        return self.fenced(interfaces.run_experts(self.module, self.up.operand, self.down.operand, *args))


def mixture_parts(block: nn.Module, dtype: torch.dtype) -> tuple[str, str] | None:
    """The names of its router and experts, if the block is ``route`` and ``fused_moe`` and nothing else."""
    names = {type(replacement_of(child)): name for name, child in block.named_children()}
    if names.keys() != {Router, Experts} or "forward" in vars(block):
        return None
    parts = names[Router], names[Experts]
    router: Any = replacement_of(block._modules[parts[0]])
    experts: Any = replacement_of(block._modules[parts[1]])
    fusable = interfaces.fused_activation(experts.module) and not experts.module._is_expert_parallel
    if router.grouped or not fusable or {router.dtype, experts.dtype} != {dtype}:
        return None
    if attempt(check_vocabulary, block, (*parts, *_BLOCK_WORDS)) is None:
        return None

    probe = Probe()
    twin, x = probe.shell(block), probe.random(3, 2, router.module.weight.shape[1])
    twin._modules[parts[0]] = lambda rows: (None, rows.sin(), rows.cos())
    twin._modules[parts[1]] = lambda rows, ids, weights: rows * ids + weights
    return parts if agree(x * x.cos() + x.sin(), attempt(twin, x)) else None
