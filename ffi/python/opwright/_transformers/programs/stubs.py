"""What stands for each kind of part in a trace. A stub checks its arguments, and adds the part's node."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import interfaces, lora, rotary
from ..activations import activation_name, settings
from ..adapters import Adapter
from ..guard import HOOKED
from ..linear import Linear, Mlp, adapted_children
from ..moe import Experts
from ..norm import GatedNorm, LayerNorm, Norm
from ..parallel.layers import Split
from ..parallel.parts import JoinedExperts, JoinedProduct
from ..parts import Part
from ..recognition import Unrecognised
from ..replacement import replacement_of
from ..router import Router
from .fusion import Product
from .graph import Place, Space
from .rows import BY_TOKEN, Result
from .tracer import Tracer

#: Among what a tracer has `called`: rotary tables were made from positions on several axes.
AXES = "axes"
_ACTIVATIONS = ("torch.nn.modules.activation", "transformers.activations")


class Frequencies(NamedTuple):
    """What a program makes rotary tables from."""

    place: Place
    scale: float
    form: rotary.Tables
    chooser: tuple[Any, ...] | None
    """The module and the type of layer, if its ``forward`` must first see the greatest position."""


def stub_for(tracer: Tracer, module: nn.Module) -> Callable[..., Any] | None:
    part = replacement_of(module)
    if part is None and "forward" in vars(module):
        raise Unrecognised(f"something else has replaced the forward of its {type(module).__name__}")
    if isinstance(part, rotary.Rotary | None) and rotary.makes_tables(module):
        return partial(_rotary_tables, tracer, module)
    if type(module).__module__ in _ACTIVATIONS and (function := activation_name(module)):
        tracer.guard.keep(vars(module), *settings(module))
        return partial(tracer.activate, function=function)
    # An MLP with adapters is followed like any other module.
    is_adapted = isinstance(part, Mlp) and adapted_children(module)
    if part is not None and part.kind in _STUBS and not is_adapted:
        if not part.on_cpu:
            raise Unrecognised("it is on a GPU")
        # A hook may be gone by the time that the graph runs.
        if (obstacle := part.guard.obstacle(module)) not in (None, HOOKED):
            raise Unrecognised(f"in its {type(module).__name__}, {obstacle}")
        tracer.guard.include(part.guard, module)
        tracer.guard.keep(vars(module), *part.settings if isinstance(part, Part) else ())
        return partial(_STUBS[part.kind], tracer, part)
    name = getattr(vars(module).get("config"), "_attn_implementation", interfaces.NAME)
    if "is_causal" in vars(module) and name != interfaces.NAME:
        raise Unrecognised(f"the model's attention function is {name!r}")
    if (
        isinstance(module, Split)
        or lora.base_of(module) is not module
        or ("weight" in module._parameters and not isinstance(module, nn.Embedding))
    ):
        raise Unrecognised(f"its {type(module).__name__} stays on torch")
    return None


def _rowwise(
    tracer: Tracer, node: tuple[str, Any], fits: bool, width: int, x: Tensor, *others: Tensor
) -> Any:
    """Adds a part that makes a row of this width from each of the last axis, if their dtype ``fits``."""
    view, axes = tracer.rows(x)
    if not fits:
        raise Unrecognised("its parts differ in dtype")
    if x.dim() - 1 in axes.axes:
        raise Unrecognised("a part is given its tokens along other axes than usual")
    views = [view, *(tracer.view(one, axes) for one in others)]
    return tracer.add(*node, views, Result(axes, (*x.shape[:-1], width), x.dtype))


def _norm(tracer: Tracer, norm: Part, x: Tensor, *gate: Tensor) -> Any:
    if len(gate) != isinstance(norm, GatedNorm) or any(one.shape != x.shape for one in gate):
        raise Unrecognised("a norm is given other arguments than usual")
    return _rowwise(
        tracer,
        ("part", norm),
        norm.accepts(x.dtype),
        x.shape[-1],
        x,
        *(tracer.cast(one, x.dtype) for one in gate),
    )


def _linear(tracer: Tracer, linear: Linear, x: Tensor) -> Any:
    width = linear.module.weight.shape[0 if isinstance(linear.module, nn.Linear) else 1]
    return _rowwise(tracer, ("linear", Product((linear,))), x.dtype is linear.dtype, width, x)


def _mlp(tracer: Tracer, mlp: Mlp, x: Tensor) -> Any:
    return _rowwise(tracer, ("part", mlp), mlp.accepts(x.dtype), mlp.down.width, x)


def _router(tracer: Tracer, router: Router, x: Tensor, bias: Tensor | None = None) -> Any:
    module = router.module
    x = x.flatten(0, -2) if router.flattens else x
    view, axes = tracer.rows(x)
    if x.dim() != 2 or axes.heads > 1 or not router.accepts(x.dtype):
        raise Unrecognised("its router is not given a row for each token")
    logits = Result(axes, (len(x), module.weight.shape[0]), torch.float64)
    choices = (Result(axes, (len(x), module.top_k), dtype) for dtype in (torch.float32, torch.int32))
    # No operation takes f64, so nothing can use the logits, whose dtype differs between routers.
    return tracer.add("router", router, [view, tracer.constant(bias)], logits, *choices)


def _joined_product(tracer: Tracer, product: JoinedProduct, x: Tensor) -> Any:
    return _rowwise(tracer, ("joined", product), product.accepts(x.dtype), product.width, x)


def _experts(tracer: Tracer, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    if not experts.is_fused():
        raise Unrecognised("its experts have a gate of their own, or other code spreads them over ranks")
    if x.dim() != 2 or ids.dtype is not torch.int32:
        raise Unrecognised("its experts are not given the router's choice")
    node = "joined" if isinstance(experts, JoinedExperts) else "part", experts
    return _rowwise(tracer, node, experts.accepts(x.dtype), x.shape[-1], x, ids, weights)


def _adapter(tracer: Tracer, adapter: Adapter, x: Tensor, *choices: Tensor) -> Any:
    low_ranks = adapter.low_ranks()
    if low_ranks is None or any(one.dropout for own in low_ranks.values() for one in own):
        raise Unrecognised(
            "an adapter is no plain LoRA, or has a hook, or has dropout and is in training mode"
        )
    for layer in adapter.layers():
        lora.keep_state(tracer.guard, layer)
    base = adapter.base
    tracer.guard.keep(vars(base.module), *base.settings if isinstance(base, Part) else ())
    result = _STUBS[base.kind](tracer, base, x, *choices)
    if not any(low_ranks.values()):
        return result
    # The experts' own node has checked their arguments. Nothing reads it, so it is pruned.
    inputs = (x, *choices) if choices else (result, x)
    return _rowwise(tracer, ("part", adapter), True, result.shape[-1], *inputs)


_STUBS: dict[str, Callable[..., Any]] = {
    Adapter.kind: _adapter,
    Experts.kind: _experts,
    GatedNorm.kind: _norm,
    JoinedExperts.kind: _experts,
    JoinedProduct.kind: _joined_product,
    LayerNorm.kind: _norm,
    Linear.kind: _linear,
    Mlp.kind: _mlp,
    Norm.kind: _norm,
    Router.kind: _router,
}


def _rotary_tables(tracer: Tracer, module: Any, x: Tensor, position_ids: Tensor, *layer_type: str) -> Any:
    form = rotary.examine_tables(module, x, *layer_type)
    # A multimodal model has positions for several axes, and text has the same on each.
    if position_ids.dim() == 3 and bool((position_ids == position_ids[0]).all()):
        position_ids = position_ids[0]
        tracer.called.add(AXES)
    positions = tracer.view(tracer.index_like(position_ids), BY_TOKEN)
    frequencies, scale = rotary.attribute_names(*layer_type)
    tracer.guard.keep(vars(module), "_buffers", "rope_type", scale)
    chooser = (module, *layer_type) if rotary.depends_on_length(module, *layer_type) else None
    detail = Frequencies(Place(module._buffers, frequencies), getattr(module, scale), form, chooser)
    width = len(module._buffers[frequencies]) * (1 if form.halved else 2)
    table = Result(BY_TOKEN, (*Space.TOKENS.value, width), form.dtype)
    return tracer.add("rotary_tables", detail, [positions], table, table)
