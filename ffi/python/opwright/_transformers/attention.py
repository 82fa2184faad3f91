"""Self-attention in Llama's pattern: project, perhaps normalise, rotate, cache, attend and project."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import _operators as ops
from . import interfaces
from .cache import update
from .linear import Stack, check_stacks
from .packer import Packer
from .recognition import (
    Probe,
    Unrecognised,
    attempt,
    callees,
    check_vocabulary,
    is_patched,
    require_agreement,
)
from .replacement import Replacement

_SEPARATE, _JOINED = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
_WORDS = (
    *_SEPARATE,
    *_JOINED,
    *("o_proj", "q_norm", "k_norm", "head_dim", "layer_idx", "scaling", "update"),
    *(
        "ALL_ATTENTION_FUNCTIONS",
        "_attn_implementation",
        "config",
        "eager_attention_forward",
        "get_interface",
    ),
    *("attention_dropout", "attn_logit_softcapping", "getattr", "sinks", "sliding_window", "training"),
    *(
        "cat",
        "chunk",
        "contiguous",
        "dtype",
        "reshape",
        "shape",
        "to",
        "torch",
        "transpose",
        "unsqueeze",
        "view",
    ),
    *("num_attention_heads", "num_key_value_heads"),
)
# OLMoE's, which does nothing unless the configuration asks.
_CLIP_WORDS = ("clip_qkv", "clamp_")


@dataclass(frozen=True)
class _Variant:
    projections: tuple[str, ...]
    norms: bool
    softcap: bool
    sinks: bool
    half_tables: bool = False
    """Whether the rotary tables hold each angle once."""


class Attention(Replacement):
    kind = "attention"

    def __init__(self, module: Any, variant: _Variant, packer: Packer) -> None:
        super().__init__(module, check_stacks(module, [variant.projections, ["o_proj"]], packer))
        self.variant = variant
        self.guard.keep_own(module, "config", "head_dim")
        self.guard.keep(vars(module.config), "clip_qkv")
        self.heads = module.o_proj.weight.shape[1] // module.head_dim
        outputs = sum(module._modules[name].weight.shape[0] for name in variant.projections)
        self.kv_heads = (outputs // module.head_dim - self.heads) // 2
        self.norms_by_head = variant.norms and all(
            p.shape[-1] == module.head_dim for p in module.q_norm.parameters()
        )
        self.qkv = Stack.several(self, variant.projections, packer)
        self.output = Stack(self, ["o_proj"], packer)
        products = "as one" if len(self.qkv) == 1 else f"in {len(self.qkv)} formats"
        self.summary = f"linear (Q, K and V {products}), rope, cache in place, attention, linear"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return hasattr(module, "is_causal") and any(
            isinstance(child, nn.Linear) for child in module.children()
        )

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        variant = cls.examine(module, packer)
        functions = _attention_functions(module)
        replacement = cls(module, variant, packer)
        for scope, name in functions:
            replacement.guard.keep_global(scope, name)
        return replacement

    @classmethod
    def examine(cls, module: Any, packer: Packer) -> _Variant:
        """Compares with the model's own eager attention, over a prompt and a further step."""
        clips = getattr(getattr(module, "config", None), "clip_qkv", True) is not None
        used = check_vocabulary(module, _WORDS if clips else _WORDS + _CLIP_WORDS)
        projections = _JOINED if "qkv_proj" in used else _SEPARATE
        if not all(name in used for name in (*projections, "o_proj", "head_dim", "update", "get_interface")):
            raise Unrecognised("it is not a decoder's self-attention")
        check_stacks(module, [projections, ["o_proj"]], packer)
        variant = _Variant(projections, "q_norm" in used, "attn_logit_softcapping" in used, "sinks" in used)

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
            forward = twin if variant is None else cls(twin, variant, Packer(twin)).run
            history, results = DynamicCache(), []
            for past, length in ((0, 4), (4, 1)):
                x, mask = probe.random(2, length, 8), probe.random(2, 1, length, past + length)
                tables = probe.random(2, length, table_width), probe.random(2, length, table_width)
                results.append(forward(x, position_embeddings=tables, attention_mask=mask, cache=history)[0])
            return (*results, history.layers[-1].keys, history.layers[-1].values)

        full, half = (attempt(converse, None, table_width) for table_width in (width, width // 2))
        if full is None:
            variant = replace(variant, half_tables=True)
        else:
            require_agreement(full, attempt(converse, variant, width))
        # Narrow tables either hold each angle once or rotate part of a head, if they are taken at all.
        if full is None or half is not None:
            require_agreement(half, attempt(converse, variant, width // 2))
        return variant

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
        if fits and self.takes(x) and self.module.config._attn_implementation == interfaces.NAME:
            return self.run(*args, **kwargs)
        return self.stock(*args, **kwargs)

    def run(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        module, variant, heads, kv_heads = self.module, self.variant, self.heads, self.kv_heads
        batch, length, _ = hidden_states.shape
        cos, sin = self.tables(*position_embeddings)
        parts = [ops.linear(hidden_states, stack.weight(), stack.bias()) for stack in self.qkv]
        qkv = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        qkv = qkv.view(batch, length, heads + 2 * kv_heads, module.head_dim)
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

        if variant.softcap:
            kwargs["softcap"] = module.attn_logit_softcapping
        if variant.sinks:
            kwargs["s_aux"] = module.sinks
        dropout = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
        attended = interfaces.attend(module, q, k, v, attention_mask, dropout, module.scaling, **kwargs)
        return self.fenced(ops.linear(attended.flatten(2), self.output.weight(), self.output.bias())), None

    def tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The model's rotary tables as ``rope`` takes them for ``[batch, heads, length, width]``."""
        if self.variant.half_tables:
            cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
        return (cos, sin) if cos.shape[0] == 1 else (cos.unsqueeze(1), sin.unsqueeze(1))

    def _normalise(self, norm: nn.Module, x: Tensor) -> Any:
        return norm(x) if self.norms_by_head else norm(x.flatten(2)).view(x.shape)


def _attention_functions(module: Any) -> list[tuple[dict[str, Any], str]]:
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
        if is_patched(scope[name], scope.get("__file__")):
            raise Unrecognised(
                f"its {replaced} attention function is patched; undo that and call accelerate again"
            )
        places += [(scope, name), *((registry, replaced) for registry in registries)]
        places += callees(scope[name])
    return places
