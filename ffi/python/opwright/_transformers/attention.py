"""Self-attention in Llama's pattern: project, perhaps normalise, rotate, cache, attend and project."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import _operators as ops
from . import interfaces
from .cache import update
from .extents import Opaque
from .linear import Stack, Training, check_stacks
from .packer import Packer
from .patches import callees, is_patched, strings
from .recognition import Probe, Unrecognised, agree, attempt, require_agreement
from .replacement import Replacement
from .trace import Allowed, Trace, trace

_SEPARATE, _JOINED = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
_NORMS = ("q_norm", "k_norm")
_ARGUMENTS = ("hidden_states", "position_embeddings", "attention_mask", "cache")
# The rotation's. The children and the attention function do the rest.
_OPERATIONS = ("add", "mul", "neg", "sub")
# The options that `Attention.run` passes to the attention function, and the attributes that hold them.
_SETTINGS = {"scaling": "scaling", "softcap": "attn_logit_softcapping", "s_aux": "sinks"}


@dataclass(frozen=True)
class _Variant:
    projections: tuple[str, ...]
    norms: bool
    softcap: bool
    sinks: bool
    half_tables: bool = False
    """Whether the rotary tables hold each angle once."""

    @property
    def options(self) -> list[str]:
        return ["scaling", *["softcap"] * self.softcap, *["s_aux"] * self.sinks]


class Attention(Replacement):
    kind = "attention"

    def __init__(self, module: Any, variant: _Variant, packer: Packer) -> None:
        super().__init__(module, check_stacks(module, [variant.projections, ["o_proj"]], packer))
        self.variant = variant
        self.guard.keep_own(module, "config", "head_dim")
        self.heads = module.o_proj.weight.shape[1] // module.head_dim
        outputs = sum(module._modules[name].weight.shape[0] for name in variant.projections)
        self.kv_heads = (outputs // module.head_dim - self.heads) // 2
        self.norms_by_head = variant.norms and all(
            p.shape[-1] == module.head_dim for p in module.q_norm.parameters()
        )
        self.qkv = Stack.several(self, variant.projections, packer)
        self.output = Stack(self, ["o_proj"], packer)
        self._training = Training(*self.qkv, self.output)
        products = "as one" if len(self.qkv) == 1 else f"in {len(self.qkv)} formats"
        self.summary = f"linear (Q, K and V {products}), rope, cache in place, attention, linear"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return hasattr(module, "is_causal") and any(
            isinstance(child, nn.Linear) for child in module.children()
        )

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        variant, traced = cls.examine(module, packer)
        functions = attention_functions(module)
        replacement = cls(module, variant, packer)
        live = ["_attn_implementation", "_attn_implementation_internal", "attention_dropout", "layer_idx"]
        live += [_SETTINGS[option] for option in variant.options]
        traced.guard(replacement.guard, module, (*live, *_NORMS) if variant.norms else live)
        for scope, name in functions:
            replacement.guard.keep_global(scope, name)
        return replacement

    @classmethod
    def examine(cls, module: Any, packer: Packer) -> tuple[_Variant, Trace]:
        """Compares with the model's own eager attention, over a prompt and a further step."""
        projections = _JOINED if "qkv_proj" in module._modules else _SEPARATE
        has_children = all(module._modules.get(name) is not None for name in (*projections, "o_proj"))
        if not (has_children and all(hasattr(module, name) for name in ("config", "head_dim", "layer_idx"))):
            raise Unrecognised("it is not a decoder's self-attention")
        dtype = check_stacks(module, [projections, ["o_proj"]], packer)

        width, shapes = (
            module.head_dim,
            {"o_proj.weight": (8, module.o_proj.weight.shape[1]), "o_proj.bias": (8,)},
        )
        shapes |= {f"{name}.weight": (module._modules[name].weight.shape[0], 8) for name in projections}

        def converse(variant: _Variant | None, table_width: int) -> tuple[Tensor, ...]:
            probe = Probe()
            twin = probe.miniature(module, shapes)
            twin.config = copy.copy(module.config)
            twin.config._attn_implementation_internal = "eager"
            # Scores of a few units keep the softmax sensitive to each of them.
            twin.scaling = 0.1 * width**-0.5
            if hasattr(twin, "attn_logit_softcapping"):
                twin.attn_logit_softcapping = 2.0
            forward = twin
            if variant is not None:
                ours = cls(twin, variant, Packer(twin))
                forward = partial(ours.run, ours.project)
            history, results = DynamicCache(), []
            for past, length in ((0, 4), (4, 1)):
                x, mask = probe.random(2, length, 8), probe.random(2, 1, length, past + length)
                tables = probe.random(2, length, table_width), probe.random(2, length, table_width)
                results.append(forward(x, position_embeddings=tables, attention_mask=mask, cache=history)[0])
            return (*results, history.layers[-1].keys, history.layers[-1].values)

        full, half = (attempt(converse, None, table_width) for table_width in (width, width // 2))
        table_width = width // 2 if full is None else width
        variant, traced = _trace(module, projections, shapes, table_width, dtype, packer)
        if full is None:
            variant = replace(variant, half_tables=True)
        else:
            require_agreement(full, attempt(converse, variant, width))
        # Narrow tables either hold each angle once or rotate part of a head, if they are taken at all.
        if full is None or half is not None:
            require_agreement(half, attempt(converse, variant, width // 2))
        return variant, traced

    def obstacle(self) -> str | None:
        if (name := self.module.config._attn_implementation) != interfaces.NAME:
            return f"the model's attention function is {name!r}"
        return super().obstacle()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        fits = (
            len(args) <= 1
            and "past_key_values" not in kwargs
            and kwargs.get("position_embeddings") is not None
        )
        if fits and self.module.config._attn_implementation == interfaces.NAME:
            if (project := self._training.projection(self, x)) is not None:
                return self.run(project, *args, **kwargs)
            if self.takes(x):
                return self.run(self.project, *args, **kwargs)
        return self.stock(*args, **kwargs)

    def project(self, x: Tensor, stacks: Sequence[Stack]) -> Any:
        parts = [ops.linear(x, stack.weight(), stack.bias()) for stack in stacks]
        return self.fenced(parts[0] if len(parts) == 1 else torch.cat(parts, -1))

    def run(
        self,
        project: Callable[[Tensor, Sequence[Stack]], Tensor],
        /,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        module, variant, heads, kv_heads = self.module, self.variant, self.heads, self.kv_heads
        batch, length, _ = hidden_states.shape
        cos, sin = self.tables(*position_embeddings)
        qkv = project(hidden_states, self.qkv).view(batch, length, heads + 2 * kv_heads, module.head_dim)
        if variant.norms:
            q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), 2)
            q = ops.rope(self._normalise(module.q_norm, q).transpose(1, 2), cos, sin)
            k = ops.rope(self._normalise(module.k_norm, k).transpose(1, 2), cos, sin)
            v = v.transpose(1, 2)
        else:
            qk, v = qkv.transpose(1, 2).split_with_sizes((heads + kv_heads, kv_heads), 1)
            q, k = ops.rope(qk, cos, sin).split_with_sizes((heads, kv_heads), 1)
        if cache is not None:
            recorded = q.requires_grad or (
                variant.sinks and module.sinks.requires_grad and torch.is_grad_enabled()
            )
            k, v = update(cache, k, v, module.layer_idx, recorded, kwargs)
        elif v.requires_grad:
            # A backward pass would keep all of the projection for it.
            v = v.contiguous()

        if variant.softcap:
            kwargs["softcap"] = module.attn_logit_softcapping
        if variant.sinks:
            kwargs["s_aux"] = module.sinks
        dropout = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
        attended = interfaces.attend(module, q, k, v, attention_mask, dropout, module.scaling, **kwargs)
        return project(attended.flatten(2), [self.output]), None

    def tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The model's rotary tables as ``rope`` takes them for ``[batch, heads, length, width]``."""
        if self.variant.half_tables:
            cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
        return (cos, sin) if cos.shape[0] == 1 else (cos.unsqueeze(1), sin.unsqueeze(1))

    def _normalise(self, norm: nn.Module, x: Tensor) -> Any:
        return norm(x) if self.norms_by_head else norm(x.flatten(2)).view(x.shape)


class _Surroundings:
    """Stands in for the cache and the attention function, and checks what a traced twin hands to them."""

    def __init__(self, twin: Any) -> None:
        self.options: set[str] = set()
        """What the twin passes to the attention function of its own accord."""
        self._received: dict[str, Any] = {}
        self._updates: list[Any] = []
        self._named = inspect.signature(type(twin).forward).parameters.keys() - {"self"}
        keys = {*self._named, *strings(type(twin)), *interfaces.OPTIONS}
        self._keywords = {key: Opaque() for key in keys.difference(_ARGUMENTS, ["self"])}

    def update(self, keys: Tensor, values: Tensor, layer: Any, *args: Any, **kwargs: Any) -> Any:
        self._updates.append(layer)
        return keys, values

    def attend(
        self, twin: Any, q: Tensor, k: Tensor, v: Tensor, /, attention_mask: Any, **options: Any
    ) -> Any:
        self._received = {"attention_mask": attention_mask, **options}
        return (q * k.narrow(1, 0, 1) + v.narrow(1, 0, 1)).transpose(1, 2).contiguous(), None

    def call(self, twin: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
        """The twin's result, if that is the same with every optional argument as with none."""
        bare, _ = twin(x, position_embeddings=(cos, sin), attention_mask=None)
        self.options = {
            key for key, value in self._received.items() if value is not None or key not in self._named
        }
        expected = {option: getattr(twin, _SETTINGS[option]) for option in self.options & _SETTINGS.keys()}
        # A mask holds the window, so our attention function has no use for that.
        if self.options - expected.keys() - {"dropout", "sliding_window"} or "scaling" not in expected:
            return None

        keywords = {key: value for key, value in self._keywords.items() if key not in self.options}
        keywords["attention_mask"] = Opaque()
        expected |= {key: keywords[key] for key in ("attention_mask", *interfaces.OPTIONS) if key in keywords}
        self._updates.clear()
        result, _ = twin(x, position_embeddings=(cos, sin), cache=self, **keywords)
        dropout = self._received["dropout"] if "dropout" in self.options else 0.0
        expected_dropout = getattr(twin, "attention_dropout", 0.0) if twin.training else 0.0
        is_handed_on = (
            all(self._received.get(key) is value for key, value in expected.items())
            and self._received.keys() <= {*self.options, *keywords}
            and (dropout is expected_dropout or dropout == expected_dropout)
            and [layer is twin.layer_idx for layer in self._updates] == [True]
        )
        return torch.stack([bare, result]) if is_handed_on else None


def _trace(
    module: Any,
    projections: tuple[str, ...],
    shapes: Mapping[str, Sequence[int]],
    width: int,
    dtype: torch.dtype,
    packer: Packer,
) -> tuple[_Variant, Trace]:
    """``width`` is that of the rotary tables."""
    probe = Probe()
    twin = probe.miniature(module, shapes)
    surroundings = _Surroundings(twin)
    # The replacement reads these on each call, which is right only if the module just passes them on.
    for name in vars(twin).keys() & {"attention_dropout", "layer_idx", *_SETTINGS.values()}:
        vars(twin)[name] = Opaque()
    inputs = probe.random(2, 3, 8), probe.random(2, 3, width), probe.random(2, 3, width)
    allowed = Allowed(dtype, _OPERATIONS, children=(*projections, "o_proj", *_NORMS))
    twin.config = copy.copy(module.config)
    name = twin.config._attn_implementation_internal = f"{interfaces.NAME}_{get_ident()}"
    ALL_ATTENTION_FUNCTIONS[name] = surroundings.attend
    try:
        traced = trace(module, twin, inputs, allowed, packer, surroundings.call)
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
    if not agree(*traced.result):
        raise Unrecognised("its result depends on an optional argument")
    norms = [name for name in traced.accesses.names(module) if name in _NORMS and name in module._modules]
    if len(norms) == 1:
        raise Unrecognised(f"it has only a {norms[0]}")
    options = surroundings.options
    return _Variant(projections, bool(norms), "softcap" in options, "s_aux" in options), traced


def attention_functions(module: Any) -> list[tuple[dict[str, Any], str]]:
    """Where ours is registered, and where the one that it replaces lies. Raises if either is patched."""
    if ALL_ATTENTION_FUNCTIONS[interfaces.NAME] is not interfaces.attention:
        raise Unrecognised(f"another attention function is registered as {interfaces.NAME!r}")
    registries = ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping
    places = [(registry, interfaces.NAME) for registry in registries]

    replaced = module.config._attn_implementation
    if replaced == interfaces.NAME:
        replaced = getattr(module, interfaces.REPLACED, None)
    if replaced in ("eager", "sdpa"):
        scope, name = interfaces.home_of(type(module), replaced)
        if name not in scope:
            raise Unrecognised(f"its file has no {name}")
        if is_patched(scope[name], scope.get("__file__")):
            raise Unrecognised(
                f"its {replaced} attention function is patched; undo that and call accelerate again"
            )
        places += [(scope, name), *((registry, replaced) for registry in registries)]
        places += callees(scope[name])
    return places
