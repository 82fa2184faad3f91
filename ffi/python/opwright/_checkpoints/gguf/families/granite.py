"""Granite, with and without experts and Mamba-2 layers."""

from typing import Any

from ..family import Family, Settings, biases, experts, layer_types, separate_halves, state_space
from ..keys import Keys

_MULTIPLIERS: Settings = {
    "attention_multiplier": lambda keys: keys.get("attention.scale") or keys.head_size**-0.5,
    "embedding_multiplier": lambda keys: keys.get("embedding_scale") or 1.0,
    "residual_multiplier": lambda keys: keys.get("residual_scale") or 1.0,
    "logits_scaling": lambda keys: keys.get("logit_scale") or 1.0,
}
_EXPERT_TENSORS = {
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_up_exps": "block_sparse_moe.experts.gate_up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.down_proj",
}
# This key turns the rotary embedding on and off.
_HAS_ROPE = "rope.scaling.finetuned"


def _without_mamba(keys: Keys) -> dict[str, Any]:
    keys.expect(_HAS_ROPE, True)
    # Granite 4's files have the sizes of its hybrids' layers. Any tensor of such a layer is refused by its
    # name.
    for size in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        keys.get(f"ssm.{size}")
    shared = keys.get("expert_shared_feed_forward_length")
    dense = {"intermediate_size": shared} if shared and keys.has_tensor("ffn_down.weight") else {}
    return biases(keys) | dense


def _hybrid(keys: Keys) -> dict[str, Any]:
    shared = keys.get("expert_shared_feed_forward_length") or keys["feed_forward_length"]
    return {
        "layer_types": layer_types(keys, {"ssm_in.weight": "linear_attention"}),
        "position_embedding_type": "rope" if keys.get(_HAS_ROPE, True) else "nope",
        "attention_bias": keys.has_tensor("attn_output.bias"),
        "num_local_experts": keys.get("expert_count", 0),
        "num_experts_per_tok": keys.get("expert_used_count", 0),
        "shared_intermediate_size": shared,
        "mamba_expand": keys["ssm.inner_size"] // keys["embedding_length"],
        "mamba_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has_tensor("ssm_in.bias"),
    }


DENSE = Family("granite", _MULTIPLIERS, _without_mamba, rearrange=separate_halves)
MOE = Family(
    "granitemoe",
    {**_MULTIPLIERS, **experts("num_local_experts")},
    _without_mamba,
    _EXPERT_TENSORS,
    separate_halves,
)
HYBRID = Family(
    "granitemoehybrid",
    {
        **_MULTIPLIERS,
        "mamba_n_heads": "ssm.time_step_rank",
        "mamba_n_groups": "ssm.group_count",
        "mamba_d_state": "ssm.state_size",
        "mamba_d_conv": "ssm.conv_kernel",
    },
    _hybrid,
    {
        **_EXPERT_TENSORS,
        **state_space("mamba"),
        "ssm_in": "mamba.in_proj",
        "ssm_d": "mamba.D",
        # Without experts, the file has the shared one as an ordinary MLP.
        **dict.fromkeys(("ffn_gate_up", "ffn_gate_up_shexp"), "shared_mlp.input_linear"),
        **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
    },
    separate_halves,
)
