"""A whole decoder layer with as little Python as can be.

Each kernel streams megabytes of weights, which empties the processor's caches. The Python between two
kernels then runs several times slower than when warm, and module calls, views and allocations add up
to a third of decoding. So this calls the native operators in a row, on buffers whose views exist already.
"""

import weakref
from collections import defaultdict
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._native import OPERATORS
from .._torch import is_watched
from . import interfaces
from .attention import Attention
from .cache import Form, append
from .guard import Guard
from .linear import Mlp
from .moe import Experts, Router, mixture_parts
from .norm import Norm
from .recognition import Unrecognised
from .replacement import Replacement, replacement_of

_add, _add_rms_norm, _attention, _fused_moe, _gated_ffn, _linear, _rms_norm, _rope, _route = (
    OPERATORS[name].run_in_scratch
    for name in (
        "add",
        "add_rms_norm",
        "attention",
        "fused_moe",
        "gated_ffn",
        "linear",
        "rms_norm",
        "rope",
        "route",
    )
)


class _Sizes(NamedTuple):
    dtype: torch.dtype
    hidden: int
    heads: int
    kv_heads: int
    width: int
    experts: int
    top_k: int


class _Splits(dict[tuple[int, ...], tuple[Tensor, ...]]):
    """A tensor's columns in parts of given widths. Each split is made once."""

    def __init__(self, whole: Tensor) -> None:
        self._whole = whole

    def __missing__(self, widths: tuple[int, ...]) -> tuple[Tensor, ...]:
        return self.setdefault(widths, self._whole.split(widths, -1))


class _Buffers:
    """The intermediate results of a step. Nothing that outlives the step may refer to them."""

    def __init__(self, batch: int, length: int, sizes: _Sizes, device: torch.device) -> None:
        dtype, hidden, heads, kv_heads, width, experts, top_k = sizes

        def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.form, self.length = Form(batch, kv_heads, width, dtype, device), length
        self.normed, self.branch, self.residual = (new(batch, length, hidden) for _ in range(3))
        self.normed_rows, self.branch_rows = self.normed.flatten(0, 1), self.branch.flatten(0, 1)
        self.normed_and_residual = self.normed, self.residual

        qkv, attended = new(batch, length, heads + 2 * kv_heads, width), new(batch, length, heads, width)
        self.qkv, self.attended = qkv.flatten(2), attended.flatten(2)
        by_head, self.attended_heads = qkv.transpose(1, 2), attended.transpose(1, 2)
        self.q, self.k, self.v = by_head.split((heads, kv_heads, kv_heads), 1)
        self.qk, self.kv = by_head[:, : heads + kv_heads], by_head[:, heads:]
        self.flat_q, self.flat_k, _ = self.qkv.split((heads * width, kv_heads * width, kv_heads * width), 2)
        self.qkv_parts = _Splits(self.qkv)
        # Adding it copies every bit.
        self.minus_zero = torch.full((), -0.0, dtype=dtype, device=device)

        # The latest step's result, and its `Step.likeness`.
        self.output: Tensor | None = None
        self.producer = 0

        tokens = batch * length
        self.logits = new(tokens, experts)
        self.routing = new(tokens, top_k, dtype=torch.float32), new(tokens, top_k, dtype=torch.int32)

    def copy_keys_and_values(self, place: Tensor) -> None:
        _add((self.kv, self.minus_zero, 1.0), place)


class _Pass:
    """What the layers of one forward pass share, on one thread."""

    def __init__(self) -> None:
        self.buffers: dict[Any, _Buffers] = {}
        self.latest: _Buffers | None = None


# By the ``id`` of a rotary table, which all the layers of one pass share and which dies with the pass.
_passes: dict[int, defaultdict[int, _Pass]] = {}


def _pass_of(cos: Tensor) -> _Pass:
    if (by_thread := _passes.get(id(cos))) is None:
        weakref.finalize(cos, _passes.pop, id(cos), None)
        by_thread = _passes[id(cos)] = defaultdict(_Pass)
    return by_thread[get_ident()]


class Step:
    """Raises `Unrecognised` unless the layer's attention and norms are on opwright."""

    def __init__(self, layer: nn.Module, feed_forward: str) -> None:
        self.guard = Guard(layer)
        self.children, self.feed_forward = layer._modules, feed_forward
        self.first_norm: Norm = self._absorb(layer, "input_layernorm", Norm)
        self.second_norm: Norm = self._absorb(layer, "post_attention_layernorm", Norm)
        self.attention: Attention = self._absorb(layer, "self_attn", Attention)
        attention, module = self.attention, self.attention.module
        names = ("q_norm", "k_norm") if attention.variant.norms else ()
        self.head_norms: list[Norm] = [self._absorb(module, name, Norm) for name in names]
        if any(
            norm.dtype is not attention.dtype
            for norm in (self.first_norm, self.second_norm, *self.head_norms)
        ):
            raise Unrecognised("its norms have another dtype")
        self.on_cpu = attention.on_cpu
        self.qkv_widths = tuple(stack.width for stack in attention.qkv)
        self.config = vars(module.config)
        # In training these would drop out or jitter.
        self.evaluating = [vars(module)]

        self.mlp: Mlp | None = None
        self.mixture: tuple[Router, Experts, str] | None = None
        experts = top_k = 0
        block = layer._modules[feed_forward]
        if isinstance(mlp := replacement_of(block), Mlp) and mlp.gated and mlp.dtype is attention.dtype:
            self.mlp = self._absorb(layer, feed_forward, Mlp)
        elif block is not None and (parts := mixture_parts(block, attention.dtype)):
            self.evaluating.append(vars(self.guard.skip(layer, feed_forward)))
            router, bank = self._absorb(block, parts[0], Router), self._absorb(block, parts[1], Experts)
            self.mixture = router, bank, interfaces.fused_activation(bank.module) or ""
            self.guard.keep(vars(router.module), "top_k")
            self.guard.keep(vars(bank.module), "_is_expert_parallel")
            experts, top_k = router.module.weight.shape[0], router.module.top_k
        hidden = module.o_proj.weight.shape[0]
        self.sizes = _Sizes(
            attention.dtype, hidden, attention.heads, attention.kv_heads, module.head_dim, experts, top_k
        )
        self.likeness = hash((self.sizes, self.guard.code_fingerprint()))
        """Equal for steps that have the same sizes and rely on the same code."""
        self.module = module

    def _absorb(self, parent: nn.Module, name: str, kind: type[Replacement]) -> Any:
        child = replacement_of(parent._modules.get(name))
        if not isinstance(child, kind):
            raise Unrecognised(f"its {name} stays on torch")
        self.guard.include(child.guard, self.guard.skip(parent, name))
        return child

    def holds(self, layer: nn.Module) -> bool:
        return self._modules_hold(layer) and self.guard.code_holds()

    def _modules_hold(self, layer: nn.Module) -> bool:
        return (
            self.config.get("_attn_implementation_internal") == interfaces.NAME
            and not any(map(_is_training, self.evaluating))
            and self.guard.modules_hold(layer)
            and (
                self.mixture is None
                or len(self.mixture[0].module._parameters["weight"]) == self.sizes.experts
            )
        )

    def prepare(self, layer: nn.Module, x: Any, kwargs: dict[str, Any]) -> _Buffers | None:
        """The buffers for this call, if the step means the same as the layer."""
        if is_watched() or torch.is_grad_enabled() or not interfaces.OPTIONS.isdisjoint(kwargs):
            return None
        if (tables := kwargs.get("position_embeddings")) is None or not self._modules_hold(layer):
            return None
        current = _pass_of(tables[0])
        # What a layer like this one has just checked need not be checked again, unless a hook came between.
        buffers = current.latest
        if (
            buffers
            and buffers.output is x
            and buffers.producer == self.likeness
            and not layer._forward_pre_hooks
        ):
            return buffers

        attention = self.attention
        fits = type(x) is Tensor and x.dtype is attention.dtype and (x.is_cpu if self.on_cpu else x.is_cuda)
        if not fits or attention.autocasts() or not self.guard.code_holds():
            return None
        key = x.shape, x.device, self.sizes, torch.is_inference_mode_enabled()
        if key not in current.buffers:
            current.buffers[key] = _Buffers(x.shape[0], x.shape[1], self.sizes, x.device)
        current.latest = current.buffers[key]
        return current.latest

    def __call__(self, x: Tensor, scale: float, buffers: _Buffers, kwargs: dict[str, Any]) -> Any:
        """The layer's output. ``scale`` multiplies both branches."""
        _rms_norm((x, *self.first_norm.operands()), buffers.normed)
        self._attend(buffers, kwargs)
        if scale == 1.0:
            _add_rms_norm((buffers.branch, x, *self.second_norm.operands()), buffers.normed_and_residual)
        else:
            _add((x, buffers.branch, scale), buffers.residual)
            _rms_norm((buffers.residual, *self.second_norm.operands()), buffers.normed)

        if mlp := self.mlp:
            _gated_ffn((buffers.normed, *mlp.gated_operands()), buffers.branch)
        elif self.mixture:
            self._mix(buffers, *self.mixture)
        else:
            # Code of any kind runs next, and may keep its input or take another step.
            residual = buffers.residual.clone()
            return _add(
                (residual, branch_of(self.children[self.feed_forward], buffers.normed.clone()), scale), None
            )
        buffers.producer = self.likeness
        buffers.output = _add((buffers.residual, buffers.branch, scale), None)
        return buffers.output

    def _attend(self, buffers: _Buffers, kwargs: dict[str, Any]) -> None:
        attention = self.attention
        module, variant = self.module, attention.variant
        for stack, columns in zip(attention.qkv, buffers.qkv_parts[self.qkv_widths], strict=True):
            _linear((buffers.normed, stack.weight(), stack.bias(), None, None), columns)
        if self.head_norms:
            parts = (buffers.q, buffers.k) if attention.norms_by_head else (buffers.flat_q, buffers.flat_k)
            for norm, part in zip(self.head_norms, parts, strict=True):
                _rms_norm((part, *norm.operands()), part)
        _rope((buffers.qk, *attention.tables(*kwargs["position_embeddings"]), False, None), buffers.qk)

        cache, keys, values = kwargs.get("cache"), buffers.k, buffers.v
        if appended := append(
            cache, module.layer_idx, buffers.form, buffers.length, buffers.copy_keys_and_values
        ):
            keys, values = appended
        elif cache is not None:
            others = {key: value for key, value in kwargs.items() if key not in _ATTENTION_PARAMETERS}
            keys, values = cache.update(keys.clone(), values.clone(), module.layer_idx, kwargs=others)

        mask = kwargs.get("attention_mask")
        softcap = module.attn_logit_softcapping if variant.softcap else None
        sinks = module.sinks if variant.sinks else None
        if terms := interfaces.terms_of(module, mask, buffers.length, keys.shape[2], attention.dtype):
            mask, causal, offset, window, _ = terms
            options = (causal, offset, module.scaling, window, softcap, sinks, False)
            _attention((buffers.q, keys, values, mask, *options), buffers.attended_heads)
        else:
            arguments = module, buffers.q, keys, values, mask, 0.0, module.scaling
            buffers.attended.copy_(interfaces.attend(*arguments, softcap=softcap, s_aux=sinks).flatten(2))
        _linear(
            (buffers.attended, attention.output.weight(), attention.output.bias(), None, None), buffers.branch
        )

    def _mix(self, buffers: _Buffers, router: Router, experts: Experts, activation: str) -> None:
        parameters, (weights, ids) = router.module._parameters, buffers.routing
        bias = parameters["bias"] if router.has_bias else None
        _linear((buffers.normed_rows, parameters["weight"], bias, None, None), buffers.logits)
        _route(
            (buffers.logits, self.sizes.top_k, "softmax", router.renormalizes(), None, 1, 1, 1.0),
            buffers.routing,
        )
        gate_up, down, up = experts.operands()
        _fused_moe((buffers.normed_rows, gate_up, down, ids, weights, activation, up), buffers.branch_rows)


_is_training = itemgetter("training")
_ATTENTION_PARAMETERS = ("position_embeddings", "attention_mask", "cache")


def branch_of(feed_forward: Any, x: Tensor) -> Any:
    """Some blocks also return their routing. Under autocast one that is on torch changes the dtype."""
    branch = feed_forward(x)
    return (branch[0] if isinstance(branch, tuple) else branch).to(x.dtype)
