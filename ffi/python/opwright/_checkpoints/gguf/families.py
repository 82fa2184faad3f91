"""The architectures of GGUF files, in transformers' terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .keys import Keys

#: The settings of every family: a configuration's attribute, and the key after ``ARCHITECTURE.``.
SETTINGS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
#: The tensors of a layer: the name after ``blk.N.``, and the module after ``model.layers.N.``.
TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: Mapping[str, str] = field(default_factory=dict)
    """Beside `SETTINGS`."""
    derived: Callable[[Keys], dict[str, Any]] = lambda keys: {}
    """The attributes that are no one key's value."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """Beside `TENSORS`, or in their place."""
    interleaves_halves: bool = False
    """Whether a head of Q or K has the rows of its two halves by turns. transformers has them apart."""
    norms_plus_one: bool = False
    """Whether the file has one more than transformers for each weight of a norm."""
    interleaves_experts: bool = False
    """Whether transformers has experts as ``[E, K, N]``, with the outputs of gate and up by turns."""


def _biases(keys: Keys) -> dict[str, Any]:
    return {
        "attention_bias": keys.has_tensor("attn_output.bias"),
        "mlp_bias": keys.has_tensor("ffn_down.bias"),
    }


def _windows(keys: Keys, period: int) -> dict[str, Any]:
    """All but the last of each ``period`` layers have a sliding window, unless the file has a pattern."""
    window = keys.get("attention.sliding_window", 0)
    pattern = keys.get("attention.sliding_window_pattern", period)
    slides = (
        pattern
        if isinstance(pattern, list)
        else [not pattern or (i + 1) % pattern for i in range(keys.layers)]
    )
    kinds = ["sliding_attention" if window and one else "full_attention" for one in slides]
    return {"sliding_window": window or keys["context_length"], "layer_types": kinds}


def _gemma(keys: Keys, period: int, layers_of_27b: int) -> dict[str, Any]:
    # No key says that the largest model scales its scores by another width.
    largest = keys.layers == layers_of_27b
    width = (
        keys["embedding_length"] // keys["attention.head_count"] if largest else keys["attention.key_length"]
    )
    return _windows(keys, period) | {
        "query_pre_attn_scalar": width,
        "attn_logit_softcapping": keys.get("attn_logit_softcapping"),
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }


def _phi3(keys: Keys) -> dict[str, Any]:
    return {
        "sliding_window": keys.get("attention.sliding_window") or None,
        "original_max_position_embeddings": keys.original_length,
    }


def _granite(keys: Keys) -> dict[str, Any]:
    # This key turns the rotary embedding off.
    keys.expect("rope.scaling.finetuned", True)
    # Granite 4's files have the sizes of its hybrids' layers. Any tensor of such a layer is refused by its
    # name.
    for size in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        keys.get(f"ssm.{size}")
    shared = keys.get("expert_shared_feed_forward_length")
    dense = {"intermediate_size": shared} if shared and keys.has_tensor("ffn_down.weight") else {}
    return {
        **_biases(keys),
        **dense,
        "attention_multiplier": keys.get("attention.scale") or keys.head_size**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


def _qwen_moe(keys: Keys, renormalizes: bool) -> dict[str, Any]:
    dense = [layer for layer in range(keys.layers) if not keys.has_tensor("ffn_gate_inp.weight", layer)]
    inner = keys.get("expert_feed_forward_length") or keys["feed_forward_length"] // keys["expert_used_count"]
    return {"mlp_only_layers": dense, "moe_intermediate_size": inner, "norm_topk_prob": renormalizes}


def _qwen2_moe(keys: Keys) -> dict[str, Any]:
    shared = keys.get("expert_shared_feed_forward_length") or keys["feed_forward_length"]
    return _qwen_moe(keys, False) | {"shared_expert_intermediate_size": shared}


def _qwen3_moe(keys: Keys) -> dict[str, Any]:
    keys.expect("expert_shared_feed_forward_length", 0)
    return _qwen_moe(keys, True)


def _deepseek(keys: Keys) -> dict[str, Any]:
    sigmoid = 2
    if keys.get("expert_gating_func") != sigmoid:
        raise keys.error("its router is not DeepSeek-V3's; DeepSeek-V2 is not supported")
    rotary = keys["rope.dimension_count"]
    # Newer files give the plain sizes to the latent keys and values.
    key, value = (keys.get(f"attention.{kind}_length") for kind in ("key", "value"))
    keys.get("attention.head_count_kv")
    return {
        "head_dim": rotary,
        "num_key_value_heads": keys["attention.head_count"],
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", key) - rotary,
        "v_head_dim": keys.get("attention.value_length_mla", value),
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
        # Older files leave out the groups, which all models with 256 experts had.
        "n_group": keys.get("expert_group_count", 8 if keys["expert_count"] == 256 else 1),
        "topk_group": keys.get("expert_group_used_count", 4 if keys["expert_count"] == 256 else 1),
    }


def _experts(count: str) -> dict[str, str]:
    return {count: "expert_count", "num_experts_per_tok": "expert_used_count"}


def _shared(module: str) -> dict[str, str]:
    return {f"ffn_{part}_shexp": f"mlp.{module}.{part}_proj" for part in ("gate", "up", "down")}


_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

#: By ``general.architecture``.
FAMILIES = {
    "llama": Family("llama", derived=_biases, interleaves_halves=True),
    "mistral3": Family("mistral", derived=lambda keys: {"sliding_window": None}, interleaves_halves=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen2moe": Family(
        "qwen2_moe",
        _experts("num_experts"),
        _qwen2_moe,
        _shared("shared_expert") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    ),
    "qwen3moe": Family("qwen3_moe", _experts("num_experts"), _qwen3_moe),
    "gemma2": Family("gemma2", {}, lambda keys: _gemma(keys, 2, 46), _FOUR_NORMS, norms_plus_one=True),
    "gemma3": Family("gemma3_text", {}, lambda keys: _gemma(keys, 6, 62), _FOUR_NORMS, norms_plus_one=True),
    "phi3": Family(
        "phi3",
        derived=_phi3,
        tensors={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    ),
    "granite": Family("granite", derived=_granite, interleaves_halves=True),
    "granitemoe": Family(
        "granitemoe",
        _experts("num_local_experts"),
        _granite,
        {
            "ffn_gate_inp": "block_sparse_moe.router",
            "ffn_gate_up_exps": "block_sparse_moe.experts.gate_up_proj",
            "ffn_down_exps": "block_sparse_moe.experts.down_proj",
        },
        interleaves_halves=True,
    ),
    "olmoe": Family("olmoe", _experts("num_experts")),
    "gpt-oss": Family(
        "gpt_oss",
        _experts("num_local_experts") | {"intermediate_size": "expert_feed_forward_length"},
        lambda keys: _windows(keys, 2),
        {
            "attn_sinks": "self_attn.sinks",
            "post_attention_norm": "post_attention_layernorm",
            "ffn_gate_inp": "mlp.router",
        },
        interleaves_experts=True,
    ),
    "deepseek2": Family(
        "deepseek_v3",
        _experts("n_routed_experts")
        | {
            "kv_lora_rank": "attention.kv_lora_rank",
            "moe_intermediate_size": "expert_feed_forward_length",
            "n_shared_experts": "expert_shared_count",
        },
        _deepseek,
        _shared("shared_experts")
        | {
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "exp_probs_b": "mlp.gate.e_score_correction",
        },
    ),
}
_MIXTRAL = Family("mixtral", _experts("num_local_experts"), interleaves_halves=True)


def family_of(keys: Keys) -> Family:
    if keys.architecture not in FAMILIES:
        raise keys.error(f"its architecture is {keys.architecture!r}, and not one of {', '.join(FAMILIES)}")
    # Most of Mistral's models are Llamas to GGUF.
    if keys.architecture == "llama" and keys.has_tensor("ffn_gate_inp.weight"):
        return _MIXTRAL
    if keys.architecture == "llama" and "mistral" in str(keys.file.get("general.name")).lower():
        return FAMILIES["llama" if any(_biases(keys).values()) else "mistral3"]
    return FAMILIES[keys.architecture]
