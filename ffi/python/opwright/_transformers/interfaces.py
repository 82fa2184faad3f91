"""``attn_implementation="opwright"`` and ``experts_implementation="opwright"``.

transformers may be only partly imported when this is, so nothing here imports it at the top.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .activations import activation_name
from .compiling import settled_when_compiling

NAME = "opwright"

# Options that change the result and that no mask expresses.
_UNSUPPORTED = ("block_indices", "head_mask", "sinks")
# Every keyword that `attention` heeds.
OPTIONS = frozenset({*_UNSUPPORTED, "is_causal", "output_attentions", "position_bias", "s_aux", "softcap"})


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes the masks that transformers makes for SDPA, which include any sliding window."""
    if dropout:
        raise ValueError("opwright's attention has no dropout; call model.eval()")
    for option in (*_UNSUPPORTED, "cache"):
        if others.get(option) is not None:
            raise ValueError(f"opwright's attention does not support `{option}` of {type(module).__name__}")
    if others.get("output_attentions"):
        warnings.warn(
            "opwright keeps no attention weights; call model.set_attn_implementation('eager')", stacklevel=1
        )

    batch, heads, queries, _ = query.shape
    if batch != key.shape[0]:
        batch = key.shape[0]
        query = query.expand(batch, -1, -1, -1)
    causal = is_causal_call(module, attention_mask, queries, is_causal)
    mask = attention_mask if position_bias is None else _with_bias(attention_mask, position_bias)
    mask = usable_mask(mask, query.dtype)

    # Written straight into the order of the next projection, where that differs.
    out = None
    if queries > 1 and not torch.compiler.is_compiling():
        out = query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2)
    offset = 0 if causal else None
    result = ops.attention(
        query, key, value, mask, causal, offset, scale=scaling, softcap=softcap, sinks=s_aux, out=out
    )
    return result.transpose(1, 2).contiguous(), None


def is_causal_call(module: nn.Module, mask: Tensor | None, queries: int, asked: bool | None = None) -> bool:
    """If so, the first query lines up with the first key: a static cache has unused keys at its end."""
    if mask is not None or queries == 1:
        return False
    return bool(getattr(module, "is_causal", True) if asked is None else asked)


def usable_mask(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return mask if mask is None or mask.dtype in (torch.bool, dtype, torch.float32) else mask.float()


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Runs any class that transformers decorates with ``use_experts_implementation``."""
    up, down = getattr(module, up_name(module)), module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    return run_experts(module, up, down, hidden_states, top_k_index, top_k_weights)


def up_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def run_experts(module: Any, up: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """`experts`, given the weights as ``[E, out, in]``, plain or packed."""
    count = up.shape[0]
    if module._is_expert_parallel:
        ids = ids.masked_fill(ids >= count, -1)
    if weights.dtype is not x.dtype:
        weights = weights.float()
    if activation := fused_activation(module):
        return ops.fused_moe(x, up, down, ids, weights, activation)

    up_bias = down_bias = None
    if module.has_bias:
        up_bias, down_bias = getattr(module, up_name(module) + "_bias"), module.down_proj_bias
    rows, slots, ends = ops.permute(x, ids, count)
    rows = ops.grouped_linear(rows, up, ends, up_bias)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = ops.grouped_linear(rows, down, ends, down_bias)
    if module.has_post_expert_norm:
        owners = torch.searchsorted(ends, torch.arange(rows.shape[0], device=x.device), right=True)
        rows = module._apply_post_expert_norm(rows, owners.clamp_max(count - 1))
    return ops.unpermute(rows, slots, weights)


@settled_when_compiling
def fused_activation(module: Any) -> str | None:
    """The activation with which ``fused_moe`` computes these experts, if it can."""
    gate = getattr(module._apply_gate, "__func__", None)
    if gate is _default_gate and module.has_gate and not (module.has_bias or module.has_post_expert_norm):
        return activation_name(module.act_fn)
    return None


_default_gate: Any = object()


def register(module: Any) -> None:
    """Adds ``"opwright"`` to whichever interface this module of transformers defines."""
    global _default_gate
    if hasattr(module, "AttentionInterface"):
        module.AttentionInterface.register(NAME, attention)
    if hasattr(module, "AttentionMaskInterface"):
        module.AttentionMaskInterface.register(NAME, module.sdpa_mask)
    if hasattr(module, "ExpertsInterface") and hasattr(module, "_default_apply_gate"):
        _default_gate = module._default_apply_gate
        module.ExpertsInterface.register(NAME, experts)
