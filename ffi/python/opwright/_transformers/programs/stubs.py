"""What stands for each kind of part in a trace. A stub checks its arguments, and adds the part's node."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import interfaces, rotary
from ..attention import Attention
from ..embedding import Embedding
from ..linear import Linear, Mlp
from ..moe import Experts, Router
from ..norm import Norm
from ..packer import AsTheyAre
from ..recognition import Unrecognised
from ..replacement import Replacement, replacement_of
from .graph import TOKENS, Tracer
from .lowering import Attending, Lookup, Tables


class Surroundings(NamedTuple):
    """What a trace has given the module, and expects its parts to be handed."""

    cache: Any
    positions: Tensor | None
    """Of a model, which makes the rotary tables itself."""
    window_of: Callable[[Any], int | None]
    """From the mask that an attention is handed. It raises for one that is not simply causal."""


def stub_for(surroundings: Surroundings, tracer: Tracer, module: nn.Module) -> Callable[..., Any] | None:
    part = replacement_of(module)
    if part is None and "forward" in vars(module):
        raise Unrecognised(f"something else has replaced the forward of its {type(module).__name__}")
    if isinstance(module, nn.Embedding):
        return partial(_embedding, tracer, module)
    if isinstance(part, rotary.Rotary | None) and rotary.makes_tables(module):
        return partial(_rotary_tables, surroundings.positions, tracer, module)
    if part is None and module._parameters:
        raise Unrecognised(f"its {type(module).__name__} stays on torch")
    if part is None or not (part.kind in _STUBS or isinstance(part, Attention)):
        return None
    _absorb(tracer, part)
    if isinstance(part, Attention):
        return partial(_attention, surroundings, tracer, part)
    return partial(_STUBS[part.kind], tracer, part)


def _absorb(tracer: Tracer, part: Replacement) -> None:
    if not part.on_cpu:
        raise Unrecognised("it is on a GPU")
    tracer.guard.include(part.guard, part.module)


def _rows(part: Replacement, x: Tensor, width: int) -> Tensor:
    """The result of a part that takes rows of its own dtype."""
    if x.dtype is not part.dtype:
        raise Unrecognised("its parts differ in dtype")
    return x.new_zeros(*x.shape[:-1], width)


def _norm(tracer: Tracer, norm: Norm, x: Tensor) -> Any:
    tracer.guard.keep(vars(norm.module), norm.epsilon)
    return tracer.add("norm", norm, [x], _rows(norm, x, x.shape[-1]))


def _linear(tracer: Tracer, linear: Linear, x: Tensor) -> Any:
    if linear.columns is not None or not isinstance(linear.module, nn.Linear):
        raise Unrecognised("a linear layer is transposed, or a part of another module's matrix")
    return tracer.add("linear", linear, [x], _rows(linear, x, linear.module.weight.shape[0]))


def _mlp(tracer: Tracer, mlp: Mlp, x: Tensor) -> Any:
    return tracer.add("mlp", mlp, [x], _rows(mlp, x, mlp.down.width))


def _router(tracer: Tracer, router: Router, x: Tensor) -> Any:
    module = router.module
    if router.form.is_given_bias or not (router.flattens or x.dim() == 2):
        raise Unrecognised("its router is given other arguments than rows")
    tracer.guard.keep(vars(module), *router.settings)
    logits = _rows(router, x, module.weight.shape[0]).flatten(0, -2).to(router.logits_dtype)
    chosen = [logits.new_zeros(len(logits), module.top_k, dtype=dtype) for dtype in _ROUTING_DTYPES]
    return tracer.add("route", router, [x], logits, *chosen)


# Neither is a model's, so that arithmetic on them with its rows is refused.
_ROUTING_DTYPES = torch.int16, torch.int32


def _experts(tracer: Tracer, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    module = experts.module
    if not experts.is_fused():
        raise Unrecognised("its experts have a gate of their own, or are spread over ranks")
    if (weights.dtype, ids.dtype) != _ROUTING_DTYPES or x.dim() != 2:
        raise Unrecognised("its experts are not given the router's choice")
    tracer.guard.keep(vars(module), "_is_expert_parallel")
    return tracer.add("experts", experts, [x, ids, weights], _rows(experts, x, x.shape[-1]))


def _attention(
    surroundings: Surroundings,
    tracer: Tracer,
    attention: Attention,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any,
    cache: Any,
    **others: Any,
) -> Any:
    module = attention.module
    if obstacle := attention.obstacle():
        raise Unrecognised(obstacle)
    is_usual = module.is_causal is True and not attention.variant.half_tables and hidden_states.dim() == 3
    if not is_usual or cache is not surroundings.cache or not interfaces.OPTIONS.isdisjoint(others):
        raise Unrecognised("its attention is not causal, or is given more than a program takes")
    tracer.guard.keep_settings(
        module, ["attn_logit_softcapping", "is_causal", "layer_idx", "scaling", "training"]
    )
    tracer.guard.keep(vars(module.config), "_attn_implementation_internal")
    if attention.variant.sinks:
        tracer.guard.keep_parameter(module, "sinks")

    norms = []
    for name in ("q_norm", "k_norm") if attention.variant.norms else ():
        norm = replacement_of(tracer.guard.skip(module, name))
        if not isinstance(norm, Norm) or norm.dtype is not attention.dtype:
            raise Unrecognised(f"its {name} stays on torch")
        _absorb(tracer, norm)
        tracer.guard.keep(vars(norm.module), norm.epsilon)
        norms.append(norm)
    detail = Attending(attention, tuple(norms), module.layer_idx, surroundings.window_of(attention_mask))
    result = _rows(attention, hidden_states, attention.output.width)
    return tracer.add("attend", detail, [hidden_states, *position_embeddings], result), None


_STUBS: dict[str, Callable[..., Any]] = {
    Experts.kind: _experts,
    Linear.kind: _linear,
    Mlp.kind: _mlp,
    Norm.kind: _norm,
    Router.kind: _router,
}


def _embedding(tracer: Tracer, module: Any, ids: Tensor) -> Any:
    weight, part = module.weight, replacement_of(module)
    if isinstance(part, Embedding):
        _absorb(tracer, part)
    else:
        if type(weight) is not nn.Parameter or not weight.is_cpu:
            raise Unrecognised("its embedding is no ordinary table")
        part = Embedding.examine(module, AsTheyAre())
        tracer.guard.include(part.guard, module)
    rows = torch.zeros(*ids.shape, weight.shape[1], dtype=weight.dtype)
    if part.scaled and module._buffers.get("embed_scale", ids).shape:
        raise Unrecognised("its embedding's scale is no single number")
    return tracer.add(
        "look_up", Lookup(module._parameters, module._buffers if part.scaled else None), [ids], rows
    )


def _rotary_tables(
    positions: Tensor | None, tracer: Tracer, module: Any, x: Tensor, position_ids: Tensor, *layer_type: str
) -> Any:
    dtype = rotary.examine_tables(module, x, *layer_type)
    if positions is None or not position_ids.equal(positions):
        raise Unrecognised("it makes rotary tables of its own")
    frequencies, scale = rotary.attribute_names(*layer_type)
    tracer.guard.keep(vars(module), "_buffers", "rope_type", scale)
    tables = (torch.zeros(*TOKENS, 2 * len(module._buffers[frequencies]), dtype=dtype) for _ in range(2))
    detail = Tables(module._buffers, frequencies, getattr(module, scale), dtype)
    return tracer.add("rotary_tables", detail, [], *tables)
