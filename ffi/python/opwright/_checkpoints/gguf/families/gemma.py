"""Gemma 2, 3 and 4."""

from dataclasses import replace
from typing import Any

import torch

from ...stored import Stored
from ..family import Family, windows
from ..keys import Keys
from ..layer import Layer
from ..rope import divisors, rope_parameters, unscaled

# A frequency that is divided by 1e30 rotates nothing.
_UNROTATED = 1e29


def _gemma(keys: Keys, period: int, layers_of_27b: int) -> dict[str, Any]:
    # No key says that the largest model scales its scores by another width.
    largest = keys.layers == layers_of_27b
    width = (
        keys["embedding_length"] // keys["attention.head_count"] if largest else keys["attention.key_length"]
    )
    return windows(keys, period) | {
        "query_pre_attn_scalar": width,
        "attn_logit_softcapping": keys.get("attn_logit_softcapping"),
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }


def _with_local_rope(keys: Keys, full: dict[str, Any]) -> dict[str, Any]:
    return {"full_attention": full, "sliding_attention": unscaled(keys, "rope.freq_base_swa")}


def _proportional_rope(keys: Keys) -> dict[str, Any]:
    """Gemma 4's full attention leaves out the lowest frequencies."""
    keys.expect("rope.dimension_count", keys.head_size)
    keys.expect("rope.dimension_count_swa", keys["attention.key_length_swa"])
    factors = divisors(keys, "rope_freqs", keys.head_size) or []
    kept = factors.count(1)
    if not kept or not all(factor > _UNROTATED for factor in factors[kept:]):
        raise keys.error("expected ones in rope_freqs.weight, and after them only 1e30")
    full = {"rope_type": "proportional", "partial_rotary_factor": kept / len(factors)}
    return _with_local_rope(keys, unscaled(keys, "rope.freq_base") | full)


def _gemma_4_attention(keys: Keys) -> dict[str, Any]:
    settings = windows(keys, period=6)
    full = [layer for layer, kind in enumerate(settings["layer_types"]) if kind == "full_attention"]
    if keys.layers - 1 not in full[-1:]:
        raise keys.error("expected full attention in its last layer")
    heads = keys.for_each_layer(key := "attention.head_count_kv")
    local_heads = keys.common(key, (count for layer, count in enumerate(heads) if layer not in full))
    keys.expect("attention.value_length_swa", keys["attention.key_length_swa"])
    return settings | {
        "num_key_value_heads": local_heads or heads[0],
        "per_layer_config": {
            layer: {"head_dim": keys.head_size, "num_key_value_heads": heads[layer]} for layer in full
        },
        "attention_k_eq_v": not any(keys.has_tensor(f"attn_{part}.weight", full[0]) for part in ("v", "qkv")),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
    }


def _gemma_4(keys: Keys) -> dict[str, Any]:
    widths = keys.for_each_layer("feed_forward_length")
    table = keys.file.tensors.get("per_layer_token_embd.weight", keys.file.tensors["token_embd.weight"])
    return _gemma_4_attention(keys) | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "enable_moe_block": keys.has_tensor("ffn_gate_inp.weight"),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }


def _complete_gemma_4(layer: Layer) -> None:
    # Some files have these for the layers that read another's cache.
    if layer.wanted("attn_k.weight") is None:
        layer.drop("attn_k", "attn_v", "attn_k_norm")
    # A factor that is absent is 1. Those of NVFP4 and FP8 experts have gone into their weights' scales.
    for name in ("layer_output_scale.weight", "ffn_down_exps.scale"):
        if (factors := layer.wanted(name)) is not None:
            layer.tensors.setdefault(name, [Stored.of_floats(name, torch.ones(len(factors), 1))])


_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

GEMMA_2 = Family("gemma2", {}, lambda keys: _gemma(keys, 2, 46), _FOUR_NORMS, norms_plus_one=True)
GEMMA_3 = replace(
    GEMMA_2,
    model_type="gemma3_text",
    settings={"rope_parameters": lambda keys: _with_local_rope(keys, rope_parameters(keys))},
    derived=lambda keys: _gemma(keys, 6, 62),
)
GEMMA_4 = Family(
    "gemma4_text",
    {
        "head_dim": "attention.key_length_swa",
        "rope_parameters": _proportional_rope,
        "intermediate_size": None,
        "num_key_value_heads": None,
    },
    _gemma_4,
    _FOUR_NORMS
    | {
        "layer_output_scale": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_gate_up_exps": "experts.gate_up_proj",
        "ffn_down_exps": "experts.down_proj",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
    _complete_gemma_4,
    {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
)
