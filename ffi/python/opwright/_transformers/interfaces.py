"""``attn_implementation="opwright"`` and ``experts_implementation="opwright"``.

transformers may be only partly imported when this is, so nothing here imports it at the top.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .._gradients.elementwise import Gating
from .._gradients.routing import groups_of
from .._native import Slot
from .._torch import is_watched
from . import masks
from .activations import activation_name
from .invariance import invariantly, is_invariant
from .masks import Terms
from .patches import is_patched
from .training.recomputation import recomputable

NAME = "opwright"
# On a module: the name of the attention function that `accelerate` has put ours in place of.
REPLACED = "_opwright_replaced_attention"
# On the twin that a trace runs: what stands for the attention function.
STUB = "_opwright_attention_stub"

# Options that change the result and that no mask expresses.
_UNSUPPORTED = ("block_indices", "head_mask", "sinks")
# Every keyword that `attention` heeds.
OPTIONS = frozenset({*_UNSUPPORTED, "is_causal", "output_attentions", "position_bias", "s_aux", "softcap"})

#: The first projection, the second, and the first one's up half if that is held apart. Each is ``[E, out,
#: in]``, plain or packed.
ExpertWeights = tuple[Tensor, Tensor, Tensor | None]


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """transformers' attention interface. It stands aside for a patch of the function that it has replaced."""
    if (stub := getattr(module, STUB, None)) is not None:
        return stub(query, key, value, attention_mask, *args, **kwargs)
    replaced = getattr(module, REPLACED, None)
    if replaced in ("eager", "sdpa"):
        scope, name = home_of(type(module), replaced)
        if name in scope and (query.dtype is torch.float64 or is_patched(scope[name], scope.get("__file__"))):
            mask = attention_mask.exposed() if isinstance(attention_mask, masks.Mask) else attention_mask
            if replaced == "eager" and mask is not None and mask.dtype is torch.bool:
                mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
            return scope[name](module, query, key, value, mask, *args, **kwargs)
    if is_invariant(module):
        return invariantly(attend, module, query, key, value, attention_mask, *args, **kwargs), None
    return attend(module, query, key, value, attention_mask, *args, **kwargs), None


def home_of(owner: type[nn.Module], implementation: str) -> tuple[dict[str, Any], str]:
    """Where a class of attention finds its ``"eager"`` or ``"sdpa"`` function."""
    if implementation == "eager":
        return _scope_of(owner), "eager_attention_forward"
    registry = _modeling.ALL_ATTENTION_FUNCTIONS
    return (
        registry._local_mapping if implementation in registry._local_mapping else registry._global_mapping,
        implementation,
    )


def _scope_of(owner: type[nn.Module]) -> Any:
    return getattr(inspect.unwrap(owner.forward), "__globals__", {})


def note_replaced_attention(module: nn.Module) -> None:
    """transformers shows the mask function a configuration, and no module."""
    if (replaced := vars(module).get(REPLACED)) is not None:
        masks.note_replaced(module.config, replaced)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """``[batch, queries, heads, width]``."""
    for option in (*_UNSUPPORTED, "cache"):
        if others.get(option) is not None:
            raise ValueError(f"opwright's attention does not support `{option}` of {type(module).__name__}")
    if others.get("output_attentions"):
        warnings.warn(
            "opwright keeps no attention weights; call model.set_attn_implementation('eager')", stacklevel=1
        )

    device = query.device.type
    if torch.is_autocast_enabled(device):
        query, key, value = (one.to(torch.get_autocast_dtype(device)) for one in (query, key, value))
    if s_aux is not None and s_aux.dtype is not query.dtype:
        s_aux = s_aux.float()
    # Any of these may have one sequence for all.
    batch = max(query.shape[0], key.shape[0], mask.shape[0] if mask is not None and mask.ndim == 4 else 1)
    if query.shape[0] != batch or key.shape[0] != batch:
        query, key, value = (one.expand(batch, -1, -1, -1) for one in (query, key, value))

    _, heads, queries, _ = query.shape
    if key.shape[1] != value.shape[1]:
        key, value = (one.repeat_interleave(heads // one.shape[1], 1) for one in (key, value))
    terms = terms_of(module, mask, queries, key.shape[2], query.dtype, is_causal)
    if terms is None:
        blocks = []
        for start in range(0, queries, mask.block()):
            stop = min(start + mask.block(), queries)
            bias = position_bias
            if bias is not None and bias.shape[-2] > 1:
                bias = bias[..., start:stop, :]
            arguments = module, query[:, :, start:stop], key, value, mask.rows(start, stop), dropout, scaling
            blocks.append(attend(*arguments, softcap=softcap, s_aux=s_aux, position_bias=bias))
        return torch.cat(blocks, 1)
    visible = terms.mask
    if position_bias is not None:
        visible = masks.usable(_with_bias(visible, position_bias), query.dtype)

    # Written straight into the order of the next projection, where that differs.
    out = None
    is_recorded = torch.is_grad_enabled() and any(one.requires_grad for one in (query, key, value))
    if queries > 1 and not (is_recorded or torch.compiler.is_compiling()):
        out = query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2)
    options: dict[str, Any] = {
        "causal": terms.causal,
        "scale": scaling,
        "window": terms.window,
        "softcap": softcap,
        "sinks": s_aux,
    }
    if dropout:
        # From torch's generator, which a checkpoint of the activations restores.
        options |= {"dropout": dropout, "seed": torch.randint(1 << 62, [1], device=query.device)}
    is_padding = visible is not None and visible.dtype is torch.bool and visible.shape[:-1] == (batch, 1, 1)
    if is_padding and is_invariant(module) and not (dropout or torch.compiler.is_compiling()):
        result = _without_left_padding(query, key, value, terms, options)
    else:
        result = ops.attention(
            query, key, value, visible, causal_offset=terms.causal_offset, out=out, **options
        )
    by_token = _by_token(result)
    return recomputable(by_token, _by_token, result) if by_token._base is None else by_token


def _by_token(result: Tensor) -> Tensor:
    by_token = result.transpose(1, 2)
    if result.requires_grad and result.is_cpu and not (by_token.is_contiguous() or is_watched()):
        # In glibc, torch's copy would leave a hole between the kept tensors of every layer.
        return ops.cast(by_token, result.dtype)
    return by_token.contiguous()


def _without_left_padding(query: Tensor, key: Tensor, value: Tensor, terms: Any, options: Any) -> Tensor:
    """Keys are summed in blocks from the first, so each sequence must start at its own."""
    results = []
    for index, start in enumerate(terms.mask.flatten(1).int().argmax(1).tolist()):
        own = slice(index, index + 1)
        offset = None if terms.causal_offset is None else terms.causal_offset - start
        operands = query[own], key[own, :, start:], value[own, :, start:], terms.mask[own, ..., start:]
        results.append(ops.attention(*operands, causal_offset=offset, **options))
    return torch.cat(results)


def terms_of(
    module: nn.Module, mask: Any, queries: int, keys: int, dtype: torch.dtype, is_causal: bool | None = None
) -> Terms | None:
    """Our mask function never leaves a causal mask out, so no mask means that every key is visible.

    A caller may ask for causality by name. In a model that ran on SDPA, so does a module's ``is_causal``.
    """
    ran_on_sdpa = getattr(module, REPLACED, "eager") != "eager"
    if mask is not None:
        terms = masks.terms_of(mask, queries, keys, dtype)
        # SDPA would have been given no mask, and would have asked the module. Code that passes
        # ``is_causal`` passes false because it has a mask.
        is_implied = ran_on_sdpa and terms is not None and terms.is_implied and is_causal is None
        return Terms() if is_implied and not getattr(module, "is_causal", True) else terms
    if is_causal is None and ran_on_sdpa:
        is_causal = getattr(module, "is_causal", False)
    return Terms(None, True, 0) if is_causal and queries > 1 else Terms()


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


class ExpertForm(Gating):
    """What an expert computes."""

    def is_basic(self, module: Any) -> bool:
        """Whether every device has a kernel for such experts."""
        return self == ExpertForm(self.activation) and not module.has_bias


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Runs any class that transformers decorates with ``use_experts_implementation``."""
    up, down = getattr(module, up_name(module)), module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    x = hidden_states.to(up.dtype) if torch.is_autocast_enabled(hidden_states.device.type) else hidden_states
    ids, weights = choices(module, x, top_k_index, top_k_weights)
    form = declared_form(module)
    up_bias, down_bias = (getattr(module, name) if module.has_bias else None for name in bias_names(module))
    if (
        form is not None
        and (form.is_basic(module) or x.is_cpu)
        and not wants_gradient(x, weights, *module.parameters())
    ):
        result = ops.fused_moe(
            x, up, down, ids, weights, gate_up_bias=up_bias, down_bias=down_bias, **form._asdict()
        )
    else:
        result = experts_in_steps(
            module, x, ids, weights, partial(project, [up], up_bias), partial(project, [down], down_bias)
        )
    return result.to(hidden_states.dtype)


def is_experts(module: nn.Module) -> bool:
    """Whether it has the flags of transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def up_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def bias_names(module: Any) -> tuple[str, str]:
    return up_name(module) + "_bias", "down_proj_bias"


def choices(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A router's ids and weights, as the operators take them. Another rank's experts become empty slots."""
    if module._is_expert_parallel:
        ids = ids.masked_fill(ids >= module.down_proj.shape[0], -1)
    return ids, weights if weights.dtype is x.dtype else weights.float()


def wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(one.requires_grad for one in tensors)


def project(halves: Sequence[Any], bias: Any, rows: Any, ends: Any) -> Any:
    """A grouped product with one weight, or with two of equal size side by side. Tensors, or slots."""
    if len(halves) == 1:
        return ops.grouped_linear(rows, halves[0], ends, bias)
    width = halves[0].shape[1]
    biases = [None if bias is None else bias.narrow(1, start, width) for start in (0, width)]
    if type(rows) is not Slot:
        return torch.cat(
            [ops.grouped_linear(rows, half, ends, own) for half, own in zip(halves, biases, strict=True)], -1
        )
    sums = rows.program.buffer([rows.shape[0], 2 * width], rows.dtype)
    for start, half, own in zip((0, width), halves, biases, strict=True):
        ops.grouped_linear(rows, half, ends, own, out=sums.narrow(1, start, width))
    return sums


def experts_in_steps(
    module: Any,
    x: Any,
    ids: Any,
    weights: Any,
    up: Callable[..., Any],
    down: Callable[..., Any],
    gate: Callable[..., Any] | None = None,
) -> Any:
    """``up`` and ``down`` are given rows and their ends. The default ``gate`` is the module's own.

    Unlike ``fused_moe``, this keeps what a backward pass needs, and so multiplies nothing twice.
    """
    count = module.down_proj.shape[0]
    gate = gate or (module._apply_gate if module.has_gate else module.act_fn)
    rows, slots, ends = ops.permute(x, ids, count)
    rows = down(gate(up(rows, ends)), ends)
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, groups_of(rows.shape[0], ends).clamp_max(count - 1))
    return ops.unpermute(rows, slots, weights)


def has_own_gate(module: Any) -> bool:
    return bool(module.has_gate) and getattr(module._apply_gate, "__func__", None) is not _default_gate


def declared_form(module: Any) -> ExpertForm | None:
    """The form that its flags and its ``act_fn`` give these experts, if ``fused_moe`` has it."""
    if module.has_post_expert_norm or has_own_gate(module):
        return None
    activation = unhooked_activation(module)
    return ExpertForm(activation, bool(module.has_gate)) if activation else None


def unhooked_activation(module: Any) -> str | None:
    activation = module.act_fn
    is_hooked = isinstance(activation, nn.Module) and (
        activation._forward_hooks or activation._forward_pre_hooks or nn.modules.module._has_any_global_hook()
    )
    return None if is_hooked else activation_name(activation)


_default_gate: Any = object()
_modeling: Any = None


def register(module: Any) -> None:
    """Adds ``"opwright"`` to whichever interface this module of transformers defines."""
    global _default_gate, _modeling
    if hasattr(module, "AttentionInterface"):
        _modeling = module
        module.AttentionInterface.register(NAME, attention)
    if hasattr(module, "AttentionMaskInterface"):
        module.AttentionMaskInterface.register(NAME, masks.make_mask)
    if hasattr(module, "ExpertsInterface") and hasattr(module, "_default_apply_gate"):
        _default_gate = module._default_apply_gate
        module.ExpertsInterface.register(NAME, experts)
