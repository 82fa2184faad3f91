"""LFM2, most of whose layers are short convolutions."""

from dataclasses import replace
from typing import Any

from ..family import SIGMOID, Family, experts, layer_types
from ..keys import Keys


def _mixture(keys: Keys) -> dict[str, Any]:
    keys.expect("expert_gating_func", SIGMOID)
    return {
        "num_dense_layers": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "use_expert_bias": keys.has_tensor("exp_probs_b.bias"),
    }


DENSE = Family(
    "lfm2",
    {
        "rms_norm_eps": None,
        "norm_eps": "attention.layer_norm_rms_epsilon",
        "conv_L_cache": "shortconv.l_cache",
        "conv_bias": lambda keys: keys.has_tensor("shortconv.conv.bias"),
        "layer_types": lambda keys: layer_types(keys, {"shortconv.conv.weight": "conv"}),
    },
    # The file has the MLP's true width.
    lambda keys: {"block_auto_adjust_ff_dim": False},
    {
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "ffn_gate_inp": "feed_forward.gate",
        "ffn_gate_up_exps": "feed_forward.experts.gate_up_proj",
        "ffn_down_exps": "feed_forward.experts.down_proj",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    outside_layers={"token_embd_norm": "model.embedding_norm"},
)
MOE = replace(
    DENSE,
    model_type="lfm2_moe",
    settings={
        **DENSE.settings,
        **experts("num_experts"),
        "moe_intermediate_size": "expert_feed_forward_length",
    },
    derived=_mixture,
)
