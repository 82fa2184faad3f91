"""DeepSeek-V3 and V3.2."""

from dataclasses import replace
from typing import Any

import torch

from ...stored import Floats, Stored
from ..family import SIGMOID, Family, experts, shared_expert
from ..keys import Keys
from ..layer import Layer
from ..rope import frequencies


def _rope(keys: Keys) -> dict[str, Any]:
    rope = frequencies(keys, keys["rope.dimension_count"])
    if rope["rope_type"] == "yarn" and (tenth := keys.get("rope.scaling.yarn_log_multiplier")):
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * tenth, 6)
    return rope


def _deepseek(keys: Keys) -> dict[str, Any]:
    if keys.get("expert_gating_func") != SIGMOID:
        raise keys.error("its router is not DeepSeek-V3's; DeepSeek-V2 is not supported")
    # Newer files give the plain sizes to the latent keys and values.
    key, value = (keys.get(f"attention.{kind}_length") for kind in ("key", "value"))
    keys.get("attention.head_count_kv")
    return {
        "qk_nope_head_dim": keys.get("attention.key_length_mla", key) - keys["rope.dimension_count"],
        "v_head_dim": keys.get("attention.value_length_mla", value),
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
        # Older files leave out the groups, which all models with 256 experts had.
        "n_group": keys.get("expert_group_count", 8 if keys["expert_count"] == 256 else 1),
        "topk_group": keys.get("expert_group_used_count", 4 if keys["expert_count"] == 256 else 1),
    }


def _expansion_as_floats(layer: Layer) -> None:
    """Latent attention multiplies by ``kv_b_proj`` and by its transpose, and blocks allow only one."""
    keys, values, both = (f"attn_{part}_b.weight" for part in ("k", "v", "kv"))
    if keys in layer.tensors and values in layer.tensors:
        halves = layer.tensors.pop(keys)[0], layer.tensors.pop(values)[0]
        # Some files have both forms.
        layer.tensors.setdefault(both, [_expansion(*halves)])
    layer.change(
        "attn_kv_b", lambda weight: replace(weight, format=Floats(), read=lambda: (weight.floats(),))
    )


def _expansion(keys: Stored, values: Stored) -> Stored:
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise ValueError(f"{keys.name} and {values.name} do not go together")
    heads, rank, size = keys.shape
    return Stored(
        keys.name,
        (heads * (size + values.shape[1]), rank),
        Floats(),
        lambda: (torch.cat((keys.floats().mT, values.floats()), 1).flatten(0, 1),),
        keys.nbytes + values.nbytes,
    )


V3 = Family(
    "deepseek_v3",
    {
        **experts("n_routed_experts"),
        "head_dim": "rope.dimension_count",
        "qk_rope_head_dim": "rope.dimension_count",
        "num_key_value_heads": "attention.head_count",
        "kv_lora_rank": "attention.kv_lora_rank",
        "moe_intermediate_size": "expert_feed_forward_length",
        "n_shared_experts": "expert_shared_count",
        "rope_parameters": _rope,
    },
    _deepseek,
    {
        **shared_expert("mlp.shared_experts"),
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    },
    _expansion_as_floats,
)
V3_2 = replace(
    V3,
    model_type="deepseek_v32",
    settings={
        **V3.settings,
        "index_n_heads": "attention.indexer.head_count",
        "index_head_dim": "attention.indexer.key_length",
        "index_topk": "attention.indexer.top_k",
    },
    tensors={
        **V3.tensors,
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    },
)
